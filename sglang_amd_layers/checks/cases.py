"""The calls that a model makes, with its real shapes and strides, and the calls on which known faults show."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..machine import Machine
from ..ops.activation import act_and_mul
from ..ops.attention import decode_attention, extend_attention
from ..ops.fp8_linear import BLOCK, fp8_linear
from ..ops.linear import linear
from ..ops.norm import rms_norm
from ..ops.rope import qk_rope, store_kv
from ..routing import Call, Op, call_of
from .model import ModelShapes

Arguments = dict[str, Any]
PREFILL_TOKENS = 2048
KNOWN_FAULT = "known fault"


@dataclass(frozen=True)
class Tensors:
    """Makes a case's inputs. On the meta device that costs nothing."""

    dtype: torch.dtype
    kv_dtype: torch.dtype
    device: torch.device = field(default_factory=lambda: torch.device("meta"))

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        if self.device.type == "meta":
            return torch.empty(shape, dtype=dtype, device=self.device)
        return torch.randn(shape, dtype=dtype if dtype.itemsize > 1 else self.dtype, device=self.device).to(dtype)

    def slots(self, count: int) -> Tensor:
        """Slots 1 to `count`, shuffled."""
        return (torch.randperm(count) + 1).to(self.device)

    def indptr(self, lengths: Sequence[int], dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor([0, *accumulate(lengths)], dtype=dtype).to(self.device)


@dataclass(frozen=True)
class Case:
    layer: str
    phase: str
    function: Callable[..., Any]
    build: Callable[[Tensors], Arguments]
    tensors: Tensors

    def arguments(self, device: torch.device | str) -> Arguments:
        return self.build(replace(self.tensors, device=torch.device(device)))

    def call(self) -> tuple[Op[Any], Call]:
        return call_of(self.function, **self.arguments("meta"))


def kv_dtype_of(shapes: ModelShapes, machine: Machine) -> torch.dtype:
    if shapes.kv_dtype == "fp8_e4m3":
        return torch.float8_e4m3fnuz if machine.target.fp8_format == "e4m3fnuz" else torch.float8_e4m3fn
    return torch.float8_e5m2 if shapes.kv_dtype == "fp8_e5m2" else getattr(torch, shapes.dtype)


def norm_arguments(make: Tensors, shape: tuple[int, ...], residual: bool = False) -> Arguments:
    return {
        "x": make.random(*shape),
        "weight": make.random(shape[-1]),
        "residual": make.random(*shape) if residual else None,
    }


def _packed_qkv(make: Tensors, shapes: ModelShapes, tokens: int) -> list[Tensor]:
    heads = [shapes.q_heads, shapes.kv_heads, shapes.kv_heads]
    return list(make.random(tokens, sum(heads), shapes.head).split(heads, dim=1))


def q_norm_arguments(make: Tensors, shapes: ModelShapes, tokens: int) -> Arguments:
    return {"x": _packed_qkv(make, shapes, tokens)[0], "weight": make.random(shapes.head)}


def linear_arguments(make: Tensors, m: int, n: int, k: int, padding: int = 0) -> Arguments:
    return {"x": make.random(m, k), "weight": make.random(n, k + padding)[:, :k]}


def fp8_arguments(make: Tensors, m: int, n: int, k: int, blocks: bool = True) -> Arguments:
    scale = make.random(*((-(-n // BLOCK), -(-k // BLOCK)) if blocks else (n, 1)), dtype=torch.float32)
    return {"x": make.random(m, k), "weight": make.random(n, k, dtype=torch.float8_e4m3fn), "scale": scale}


def _caches(make: Tensors, shapes: ModelShapes, slots: int, dtype: torch.dtype) -> Arguments:
    return {name: make.random(slots + 1, shapes.kv_heads, shapes.head, dtype=dtype) for name in ("k_cache", "v_cache")}


def _pool(make: Tensors, shapes: ModelShapes, lengths: Sequence[int]) -> Arguments:
    options = {
        "window": shapes.window,
        "logit_cap": shapes.logit_cap,
        "sinks": make.random(shapes.q_heads) if shapes.sinks else None,
    }
    return (
        _caches(make, shapes, sum(lengths), make.kv_dtype)
        | {"kv_indptr": make.indptr(lengths), "kv_indices": make.slots(sum(lengths))}
        | {name: value for name, value in options.items() if isinstance(value, Tensor) or value}
    )


def decode_arguments(make: Tensors, shapes: ModelShapes, lengths: Sequence[int]) -> Arguments:
    return {"q": make.random(len(lengths), shapes.q_heads, shapes.head)} | _pool(make, shapes, lengths)


def extend_arguments(make: Tensors, shapes: ModelShapes, new: Sequence[int], prefixes: Sequence[int]) -> Arguments:
    fresh = {
        name: make.random(sum(new), heads, shapes.head)
        for name, heads in zip("qkv", (shapes.q_heads, shapes.kv_heads, shapes.kv_heads), strict=True)
    }
    return fresh | _pool(make, shapes, prefixes) | {"qo_indptr": make.indptr(new, torch.int64)}


def _store_arguments(make: Tensors, shapes: ModelShapes, tokens: int) -> Arguments:
    _, k, v = _packed_qkv(make, shapes, tokens)
    return {"k": k, "v": v, "slots": make.slots(tokens)} | _caches(make, shapes, tokens, make.dtype)


def _rope_arguments(make: Tensors, shapes: ModelShapes, tokens: int, write: bool) -> Arguments:
    q, k, _ = _packed_qkv(make, shapes, tokens)
    arguments = {
        "q": q,
        "k": k,
        "cos_sin": make.random(tokens + 1, shapes.head, dtype=torch.float32),
        "positions": make.slots(tokens),
    }
    if shapes.qk_norm:
        arguments |= {"q_weight": make.random(shapes.head), "k_weight": make.random(shapes.head)}
    return arguments | (_store_arguments(make, shapes, tokens) if write else {})


def _activation_arguments(make: Tensors, shapes: ModelShapes, tokens: int) -> Arguments:
    return {
        "x": make.random(tokens, 2 * shapes.intermediate),
        "kind": shapes.activation,
        "out": make.random(tokens, shapes.intermediate),
    }


def _case_maker(shapes: ModelShapes, machine: Machine) -> Callable[..., Case]:
    tensors = Tensors(getattr(torch, shapes.dtype), kv_dtype_of(shapes, machine))

    def case(
        layer: str, phase: str, function: Callable[..., Any], build: Callable[..., Arguments], **sizes: Any
    ) -> Case:
        return Case(layer, phase, function, partial(build, **sizes), tensors)

    return case


def model_cases(shapes: ModelShapes, machine: Machine, rows: Sequence[int] = (1, PREFILL_TOKENS)) -> Iterator[Case]:
    """Every layer at each number of rows, of which the last stands for prefill."""
    case = _case_maker(shapes, machine)
    # The interpreter runs one program at a time, in Python.
    scale = 1 if machine.hardware.is_gpu else 16
    for count in rows:
        prefill = count == rows[-1]
        phase, tokens = ("prefill", count // scale) if prefill else ("decode", count)
        yield case("norm", phase, rms_norm, norm_arguments, shape=(tokens, shapes.hidden))
        yield case("norm + residual", phase, rms_norm, norm_arguments, shape=(tokens, shapes.hidden), residual=True)
        for name, (n, k) in shapes.projections.items():
            if shapes.quantization == "fp8":
                yield case(name, phase, fp8_linear, fp8_arguments, m=tokens, n=n, k=k, blocks=shapes.fp8_blocks)
            elif not shapes.quantization:
                yield case(name, phase, linear, linear_arguments, m=tokens, n=n, k=k, padding=_padding(machine, k))
        # Prefill computes logits for each request's last token only.
        logits = {"m": min(tokens, 256), "n": shapes.vocab, "k": shapes.hidden}
        yield case("lm_head", phase, linear, linear_arguments, **logits, padding=_padding(machine, shapes.hidden))
        if not shapes.moe:
            yield case("activation", phase, act_and_mul, _activation_arguments, shapes=shapes, tokens=tokens)
        if shapes.mla:
            continue
        write = shapes.qk_norm and not prefill and shapes.kv_dtype == "auto"
        yield case(
            "q/k norm + RoPE" if shapes.qk_norm else "RoPE",
            phase,
            qk_rope,
            _rope_arguments,
            shapes=shapes,
            tokens=tokens,
            write=write,
        )
        yield case("KV write", phase, store_kv, _store_arguments, shapes=shapes, tokens=tokens)
        if prefill:
            new, prefixes = [tokens // 2, tokens // 4, tokens // 4], [0, 0, tokens]
            yield case(
                "attention", phase, extend_attention, extend_arguments, shapes=shapes, new=new, prefixes=prefixes
            )
        else:
            lengths = [4096 // scale] + [1000 // scale] * (tokens - 1)
            yield case("attention", phase, decode_attention, decode_arguments, shapes=shapes, lengths=lengths)


def _padding(machine: Machine, k: int) -> int:
    """On gfx115x SGLang adds 128 bytes to weight rows that are a multiple of 2 KiB."""
    return 64 if machine.target.family == "RDNA3.5" and k % 1024 == 0 else 0


def _sliced_rows(make: Tensors) -> Arguments:
    return {"x": make.random(4, 6288)[:, 6144:6272], "weight": make.random(1536, 128)}


def _stray_stride(make: Tensors) -> Arguments:
    return {"x": make.random(64 * 128).as_strided((64, 1, 128), (128, 4194304, 1)), "weight": make.random(128)}


def _unwritten_slots(make: Tensors, shapes: ModelShapes) -> Arguments:
    arguments = decode_arguments(make, shapes, [17, 0, 3])
    for cache in (arguments["k_cache"], arguments["v_cache"]):
        cache[0].copy_(torch.full(cache.shape[1:], torch.nan))
    return arguments


def fault_cases(shapes: ModelShapes, machine: Machine) -> Iterator[Case]:
    case = _case_maker(shapes, machine)
    yield case("q sliced from packed QKV", KNOWN_FAULT, rms_norm, q_norm_arguments, shapes=shapes, tokens=64)
    yield case("stray stride", KNOWN_FAULT, rms_norm, _stray_stride)
    yield case("odd width", KNOWN_FAULT, rms_norm, norm_arguments, shape=(7, 769))
    yield case("sliced rows", KNOWN_FAULT, linear, _sliced_rows)
    yield case("eight columns", KNOWN_FAULT, linear, linear_arguments, m=1, n=8, k=5120)
    yield case("NaN in slot 0, empty request", KNOWN_FAULT, decode_attention, _unwritten_slots, shapes=shapes)
    if machine.hardware.is_gpu and machine.target.is_amd:
        yield case("output over 2 GiB", KNOWN_FAULT, linear, linear_arguments, m=43700, n=24576, k=256)
