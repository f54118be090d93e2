"""The calls that RoPE and the KV write are checked on, and their exact results."""

import torch
from torch import Tensor

from ...routing.examples import EPS, Arguments, Examples, Tensors

ROPE_MUTATES = ("q", "k", "v", "k_cache", "v_cache")


def _pool_to_write(make: Tensors, k: Tensor, v: Tensor) -> Arguments:
    """The middle token has a negative slot, as padding does."""
    rows, kv_heads, head = k.shape
    # V's pool follows K's, so a write before its start lands in K's last slot, which no token has.
    pools = make.caches(2 * rows + 4, kv_heads, head)["k_cache"][1:]
    (k_cache, v_cache), slots = pools.chunk(2), make.slots(rows)
    if make.has_values and rows > 2:
        slots[rows // 2] = -1
        # Such a token may be skipped or sent to slot 0. With zeros on both sides the two are the same.
        for row in (k[rows // 2], v[rows // 2], k_cache[0], v_cache[0]):
            row.zero_()
    return {"k_cache": k_cache, "v_cache": v_cache, "slots": slots}


def _written(cache: Tensor, rows: Tensor, slots: Tensor) -> Tensor:
    return cache.to(rows.dtype).index_copy(0, slots[slots >= 0], rows[slots >= 0])


def rope_example(
    make: Tensors, rows: int, q_heads: int, kv_heads: int, head: int, rotated: int, table_dtype: str,
    neox: bool = True, normed: bool = False, writes: bool = False, shift: float = 0, norm_v: bool = False,
    axes: int = 0,
) -> Arguments:  # fmt: skip
    q, k, v = make.packed_qkv(rows, q_heads, kv_heads, head)
    cos_sin = make.random(rows + 2, rotated, dtype=getattr(torch, table_dtype))
    arguments = {"q": q, "k": k, "cos_sin": cos_sin, "positions": make.slots(rows), "neox": neox}
    if normed:
        arguments |= {"q_weight": make.random(head), "k_weight": make.random(head), "eps": EPS, "shift": shift}
    if norm_v:
        arguments |= {"v": v, "norm_v": True}
    if axes:
        arguments["positions"] = torch.stack([make.slots(rows) for _ in range(axes)])
        arguments["axes"] = (torch.arange(rotated // 2) % axes).to(make.device)
    if writes:
        arguments |= {"v": v, **_pool_to_write(make, k, v)}
    return arguments


def _normed(heads: Tensor, arguments: Arguments) -> Tensor:
    return heads / (heads.pow(2).mean(-1, keepdim=True) + arguments.get("eps", 1e-6)).sqrt()


def _turned(name: str, arguments: Arguments) -> Tensor:
    """Each pair of values is a complex number, and is multiplied by that of its position."""
    heads, gain = arguments[name].double(), arguments.get(f"{name}_weight")
    if gain is not None:
        heads = _normed(heads, arguments) * (gain.double() + arguments.get("shift", 0))
    turn = torch.complex(*arguments["cos_sin"].double()[arguments["positions"], None].chunk(2, -1))
    if "axes" in arguments:
        turn = torch.stack([turn[axis, ..., pair] for pair, axis in enumerate(arguments["axes"].tolist())], -1)
    half = turn.shape[-1]
    shape, axis = ((2, half), -2) if arguments.get("neox", True) else ((half, 2), -1)
    product = turn * torch.complex(*heads[..., : 2 * half].unflatten(-1, shape).unbind(axis))
    return torch.cat([torch.stack([product.real, product.imag], axis).flatten(-2), heads[..., 2 * half :]], -1)


def _rope_oracle(arguments: Arguments) -> list[Tensor]:
    q, k, slots = _turned("q", arguments), _turned("k", arguments), arguments.get("slots")
    if "v" not in arguments:
        return [q, k]
    v = _normed(arguments["v"].double(), arguments) if arguments.get("norm_v") else arguments["v"].to(q.dtype)
    if slots is None:
        return [q, k, v]
    return [q, k, v, _written(arguments["k_cache"], k, slots), _written(arguments["v_cache"], v, slots)]


def store_example(make: Tensors, rows: int, q_heads: int, kv_heads: int, head: int) -> Arguments:
    _, k, v = make.packed_qkv(rows, q_heads, kv_heads, head)
    k, v = k.to(make.kv_dtype), v.to(make.kv_dtype)
    arguments = {"k": k, "v": v, **_pool_to_write(make, k, v)}
    # SGLang keeps an FP8 pool as bytes.
    return {name: tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor for name, tensor in arguments.items()}


def _store_oracle(arguments: Arguments) -> list[Tensor]:
    return [_written(arguments[f"{name}_cache"], arguments[name], arguments["slots"]) for name in "kv"]


def _store_bytes(arguments: Arguments) -> int:
    return 2 * (arguments["k"].nbytes + arguments["v"].nbytes)


def _rope_bytes(arguments: Arguments) -> int:
    stored = arguments["k"].nbytes + 2 * arguments["v"].nbytes if "slots" in arguments else 0
    return 2 * (arguments["q"].nbytes + arguments["k"].nbytes) + stored


_HEADS = {"q_heads": 9, "kv_heads": 3, "head": 48}
_ANGLES = _HEADS | {"rotated": 48, "table_dtype": "float32"}
ROPE_EXAMPLES = Examples(
    rope_example, decode_rows=(1, 13), mutates=ROPE_MUTATES, oracle=_rope_oracle, bytes_moved=_rope_bytes,
    options=(
        _ANGLES | {"normed": True, "writes": True},
        _ANGLES | {"rotated": 16, "neox": False},
        _ANGLES | {"rotated": 12, "normed": True, "writes": True, "shift": 1.0, "norm_v": True, "axes": 3},
    ),
)  # fmt: skip
STORE_EXAMPLES = Examples(
    store_example, decode_rows=(1, 13), mutates=("k_cache", "v_cache"), oracle=_store_oracle, bytes_moved=_store_bytes,
    options=(_HEADS, _HEADS | {"kv_dtype": "float8_e4m3fn"}),
)  # fmt: skip
