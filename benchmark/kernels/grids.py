"""The shapes that are timed, and who runs each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from benchmark.common import EXPANDED_HEADS, EXPERTS, QWEN3_8B, ROUTER, VERIFIED_HEADS, WIDE_HEADS
from benchmark.kernels import expert_peers, int_peers, peers, sized
from benchmark.kernels.published import drawn_shapes
from sglang_amd_layers.checks.cases import Case, site_cases
from sglang_amd_layers.kernels.quantization.format import FP8_BLOCKS, WeightFormat
from sglang_amd_layers.models.model import ModelShapes
from sglang_amd_layers.models.sites import Site
from sglang_amd_layers.ops.attention.attention import DECODE, EXTEND
from sglang_amd_layers.ops.attention.examples import decode_at, drafts_at, extend_at
from sglang_amd_layers.ops.gemm.linear import LINEAR
from sglang_amd_layers.ops.norm import RMS_NORM
from sglang_amd_layers.ops.quantization.examples import example as quantized_arguments
from sglang_amd_layers.ops.quantization.linear import FP8_LINEAR, INT_LINEAR
from sglang_amd_layers.routing.examples import Tensors, tensors_in
from sglang_amd_layers.routing.op import Op
from sglang_amd_layers.utils.layout import dtype_name

SHAPES = ModelShapes.load(str(QWEN3_8B))
BF16 = Tensors(torch.bfloat16, torch.bfloat16)
FP16 = Tensors(torch.float16, torch.float16)
DECODE_LENGTHS = {
    "1 x 1024": [1024], "1 x 8192": [8192], "1 x 32768": [32768], "8 x 2048": [2048] * 8, "64 x 1024": [1024] * 64,
    "64 x 4096": [4096] * 64, "256 x 1024": [1024] * 256, "32768 + 31 x 512": [32768] + [512] * 31,
}  # fmt: skip


@dataclass(frozen=True)
class Row:
    case: Case
    routes: tuple[str, ...]
    """Ours first."""
    bytes_moved: int | None = None
    others: dict[str, peers.Peer] = field(default_factory=dict)
    is_tuned: bool = False
    """Whether what a first start would choose is timed too."""


def _case(name: str, op: Op[Any], build: Callable[..., Any], tensors: Tensors = BF16, **sizes: Any) -> Case:
    return Case(name, "", op, partial(build, **sizes), tensors)


def _decode(name: str, shapes: ModelShapes, lengths: str, tensors: Tensors = BF16, **others: peers.Peer) -> Row:
    case = _case(
        f"{lengths}, {name}",
        DECODE,
        sized.decode_arguments,
        tensors,
        shapes=shapes,
        lengths=DECODE_LENGTHS[lengths],
    )
    kv_bytes = 2 * sum(DECODE_LENGTHS[lengths]) * shapes.kv_heads * shapes.head * tensors.kv_dtype.itemsize
    return Row(case, ("triton", "stock", "stock_lean", "aiter"), kv_bytes, others)


def decode() -> Iterator[Row]:
    for kv_heads in (8, 2):
        for lengths in DECODE_LENGTHS:
            yield _decode(
                f"{kv_heads} KV heads", replace(SHAPES, kv_heads=kv_heads), lengths, flashinfer=peers.flashinfer_decode
            )


def decode_other_heads() -> Iterator[Row]:
    variants = {
        "GQA 1": (32, 32, 128),
        "GQA 3": (24, 8, 128),
        "GQA 8": (64, 8, 128),
        "head 64": (32, 8, 64),
        "head 256": (16, 8, 256),
    }
    for name, (q_heads, kv_heads, head) in variants.items():
        for lengths in ("1 x 1024", "1 x 8192", "8 x 2048", "64 x 1024", "32768 + 31 x 512"):
            yield _decode(name, replace(SHAPES, q_heads=q_heads, kv_heads=kv_heads, head=head), lengths)


def decode_fp8() -> Iterator[Row]:
    for dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2):
        row = _decode(str(dtype).removeprefix("torch.float8_"), SHAPES, "64 x 4096", replace(BF16, kv_dtype=dtype))
        yield replace(row, routes=("triton", "aiter"))


def extend() -> Iterator[Row]:
    for batch, new, prefix in ((1, 4096, 0), (8, 1024, 0), (1, 16384, 0), (8, 512, 4096), (64, 96, 704)):
        name = f"{batch} x {new}" + (f" + {prefix}" if prefix else "")
        case = _case(name, EXTEND, sized.extend_arguments, shapes=SHAPES, new=[new] * batch, prefixes=[prefix] * batch)
        yield Row(
            case,
            ("triton", "stock", "aiter"),
            None,
            {"flashinfer": peers.flashinfer_extend, "torch": peers.torch_dense_attention},
        )


def decode_wide() -> Iterator[Row]:
    for name, facts in WIDE_HEADS.items():
        row_bytes = 2 * facts["kv_heads"] * facts["head"] * (1 if "latent" in facts else 2)
        for label in ("1 x 1024", "1 x 8192", "8 x 2048", "64 x 1024", "32768 + 31 x 512"):
            case = _case(f"{label}, {name}", DECODE, decode_at, lengths=DECODE_LENGTHS[label], **facts)
            yield Row(case, ("triton", "stock"), row_bytes * sum(DECODE_LENGTHS[label]))


def extend_wide() -> Iterator[Row]:
    """MLA reads its latent cache only where there is a prefix, and expands its heads otherwise."""
    fresh, cached = ((1, 4096, 0), (8, 1024, 0)), ((1, 512, 4096), (8, 512, 4096), (64, 96, 704))
    for name, facts in (WIDE_HEADS | EXPANDED_HEADS).items():
        for batch, new, prefix in cached if "latent" in facts else fresh if name in EXPANDED_HEADS else fresh + cached:
            label = f"{batch} x {new}" + (f" + {prefix}" if prefix else "") + f", {name}"
            case = _case(label, EXTEND, extend_at, new=[new] * batch, prefixes=[prefix] * batch, **facts)
            yield Row(case, ("triton", "stock"))


def verify() -> Iterator[Row]:
    for name, facts in VERIFIED_HEADS.items():
        row_bytes = 2 * facts["kv_heads"] * facts["head"] * (1 if "latent" in facts else 2)
        chains = [(label, 4, False) for label in ("1 x 1024", "1 x 32768", "8 x 2048", "32768 + 31 x 512")]
        for label, drafts, tree in (*chains, ("1 x 8192", 8, False), ("1 x 8192", 12, True)):
            shape, lengths = f"{label}, {'tree' if tree else 'chain'} of {drafts}, {name}", DECODE_LENGTHS[label]
            case = _case(shape, EXTEND, drafts_at, prefixes=lengths, drafts=drafts, tree=tree, **facts)
            # Our call to SGLang's kernel passes no mask.
            routes = ("triton",) if tree else ("triton", "stock")
            yield Row(case, routes, row_bytes * sum(lengths), {"verify_splitkv": peers.stock_split_verify})


def short_turns() -> Iterator[Row]:
    for name, facts in VERIFIED_HEADS.items():
        for new, prefix in ((20, 1024), (20, 32768), (150, 16384), (500, 16384)):
            case = _case(f"{new} + {prefix}, {name}", EXTEND, extend_at, new=[new], prefixes=[prefix], **facts)
            yield Row(
                case, ("triton", "stock"), None, {} if "latent" in facts else {"flashinfer": peers.flashinfer_extend}
            )


def norm() -> Iterator[Row]:
    for tokens in (16, 2048, 16384):
        case = _case(f"strided q, {tokens} tokens", RMS_NORM, sized.q_norm_arguments, shapes=SHAPES, tokens=tokens)
        yield Row(
            case, ("triton", "aiter_copy", "torch"), 2 * tokens * 4096 * 2, {"copy then norm": peers.copy_then_norm}
        )
    for rows in (16, 2048, 16384):
        case = _case(f"residual, {rows} x 4096", RMS_NORM, sized.norm_arguments, shape=(rows, 4096), residual=True)
        yield Row(case, ("triton", "aiter", "torch"), 4 * rows * 4096 * 2, {"flashinfer": peers.flashinfer_in_place})


def gemm() -> Iterator[Row]:
    for m in (1, 4, 16, 32):
        for name, (n, k) in (SHAPES.projections | {"lm_head": (SHAPES.vocab, SHAPES.hidden)}).items():
            yield Row(
                _case(f"{name}, M = {m}", LINEAR, sized.linear_arguments, m=m, n=n, k=k),
                ("triton", "torch", "aiter"),
                2 * n * k,
            )


def gemm_fp8() -> Iterator[Row]:
    for m in (1, 4, 16, 128, 2048):
        for name, (n, k) in SHAPES.projections.items():
            case = _case(f"{name}, M = {m}", FP8_LINEAR, quantized_arguments, rows=m, n=n, k=k, format=FP8_BLOCKS.name)
            yield Row(
                case,
                ("triton", "triton_dequantized"),
                n * k if m <= 16 else None,
                {"16-bit torch": peers.sixteen_bit_gemm},
            )


def _int_gemm(
    rows: tuple[int, ...], tensors: Tensors, bits: int, group: int, others: dict[str, peers.Peer]
) -> Iterator[Row]:
    format = WeightFormat("int", bits, group, scale=dtype_name(tensors.dtype), offset="zero_point")
    for m in rows:
        for name, (n, k) in SHAPES.projections.items():
            case = _case(
                f"{name}, M = {m}", INT_LINEAR, quantized_arguments, tensors, rows=m, n=n, k=k, format=format.name
            )
            size = format.nbytes(n, k) if m <= 16 else None
            yield Row(case, ("triton", "triton_dequantized"), size, {"16-bit torch": peers.sixteen_bit_gemm} | others)


def gemm_int4() -> Iterator[Row]:
    stock = {"SGLang AWQ": int_peers.stock_awq, "SGLang GPTQ": int_peers.stock_gptq}
    return _int_gemm((1, 2, 16, 32, 64, 256, 2048), FP16, 4, 128, stock | {"torch INT4": int_peers.torch_int4})


def gemm_int4_shapes() -> Iterator[Row]:
    """The shapes follow from the seed that torch was given."""
    format = WeightFormat("int", 4, 128, scale="float16", offset="zero_point")
    for name, (n, k) in drawn_shapes(8, torch.initial_seed()).items():
        for m in (1, 2, 4, 8):
            label = f"{name}, {n} x {k}, M = {m}"
            case = _case(label, INT_LINEAR, quantized_arguments, FP16, rows=m, n=n, k=k, format=format.name)
            yield Row(replace(case, rows=m), ("triton", "triton_dot2"), format.nbytes(n, k), is_tuned=True)


def gemm_int4_small_groups() -> Iterator[Row]:
    return _int_gemm((1, 16, 64, 2048), FP16, 4, 32, {})


def gemm_int4_bfloat16() -> Iterator[Row]:
    return _int_gemm((1, 16, 64, 2048), BF16, 4, 128, {})


def gemm_int8() -> Iterator[Row]:
    return _int_gemm((1, 16, 64, 2048), FP16, 8, 128, {})


def _at_site(name: str, op: str, facts: dict[str, Any], tokens: int) -> Case:
    return site_cases(Site(name, op, facts), (tokens, tokens))[0]


def _experts(form: str, counts: tuple[int, ...], label: str = "", **others: peers.Peer) -> Iterator[Row]:
    facts = EXPERTS[form]
    for tokens in counts:
        case = _at_site(f"{label}{tokens} token{'s' * (tokens > 1)}", "experts", facts, tokens)
        stored = [
            tensor
            for name, tensor in tensors_in(case.arguments("meta")).items()
            if name.startswith(("gate_up", "down"))
        ]
        # The limit counts the experts that uniform routing is expected to use.
        used = 1 - (1 - facts["top_k"] / facts["experts"]) ** tokens
        size = round(used * sum(tensor.nbytes for tensor in stored))
        yield Row(case, ("triton",) if "format" in facts else ("triton", "stock"), size, others)


_TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 512, 2048)
_TWO_GEMMS = {"stock's two GEMMs": expert_peers.stock_gemms}


def experts_bfloat16() -> Iterator[Row]:
    return _experts("bfloat16", _TOKENS, **_TWO_GEMMS)


def experts_int4() -> Iterator[Row]:
    return _experts("4-bit, bfloat16", _TOKENS, **_TWO_GEMMS)


def experts_others() -> Iterator[Row]:
    for form in ("4-bit, float16", "4-bit, groups of 32", "8-bit", "FP8", "gpt-oss-20b"):
        yield from _experts(form, (1, 8, 32, 128, 2048), f"{form}: ")


def router() -> Iterator[Row]:
    for tokens in (1, 128, 2048):
        case = _at_site(f"{tokens} token{'s' * (tokens > 1)}", "choose_experts", ROUTER, tokens)
        yield Row(case, ("triton", "torch"), None, {"SGLang's Triton router": expert_peers.stock_router})


_INT_GRIDS = gemm_int4, gemm_int4_shapes, gemm_int4_small_groups, gemm_int4_bfloat16, gemm_int8
_DENSE_GRIDS = (
    decode,
    decode_other_heads,
    decode_fp8,
    decode_wide,
    extend,
    extend_wide,
    verify,
    short_turns,
    norm,
    gemm,
    gemm_fp8,
    *_INT_GRIDS,
)
GRIDS = {grid.__name__: grid for grid in (*_DENSE_GRIDS, experts_bfloat16, experts_int4, experts_others, router)}
