"""A linear layer whose weight stays in FP8 and whose activations stay in 16 bits, so it needs no FP8 matrix unit."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...hardware.machine import Machine
from ...kernels import reference
from ...kernels.attention.configs import GemmTiles, native_fp8
from ...kernels.gemm.gemv import launch_skinny_gemm
from ...kernels.quantization.dequantize import launch_dequantize
from ...routing.examples import Arguments, Examples, Tensors
from ...routing.op import Op, Route
from ...utils.layout import FP8_DTYPES, Layout, layout_key
from ..compiling import custom_op
from ..gates import goes_to_aiter, never, no_triton_dot
from ..gemm.call import (
    GemmCall,
    exact_gemm,
    fake_gemm,
    gemm_inputs,
    not_fusable,
    sampled_rows,
    skinny_tiles,
    validate_gemm,
)
from ..gemm.chunking import Chunks
from .copying import copy_chunks, through_copy

BLOCK = 128
MLA_READS_WEIGHTS = "MLA models read their FP8 weights back"
LEFT_TO_AITER = "AITER multiplies in FP8 on this GPU's matrix units"
# Our kernel converts the weight again for each tile of rows. Past this, one passing 16-bit copy is less work:
# on an H100 the copy takes 1.3 to 1.8 times as long at 128 rows, but hardly grows, while the kernel's time doubles.
FUSED_ROWS = 128


def block_of(weight_shape: tuple[int, ...], scale_shape: tuple[int, ...]) -> tuple[int, int]:
    """The (rows, columns) of the weight that one scale covers."""
    n, k = weight_shape
    blocks = {(-(-n // BLOCK), -(-k // BLOCK)): (BLOCK, BLOCK), (n, 1): (1, k), (1, 1): (n, k)}
    if scale_shape not in blocks:
        raise ValueError(
            f"scale {tuple(scale_shape)} does not suit weight {(n, k)}. Give one scale per {BLOCK} x {BLOCK} block, "
            "one per output channel as [N, 1], or one for the tensor as [1, 1]."
        )
    return blocks[scale_shape]


@dataclass(frozen=True)
class Fp8LinearCall(GemmCall):
    scale: Layout
    bias: Layout | None
    batch_invariant: bool = False

    def validate(self) -> None:
        validate_gemm(self.x, self.weight, self.bias)
        block_of(self.weight.shape, self.scale.shape)
        if self.weight.dtype not in FP8_DTYPES or self.scale.dtype != torch.float32:
            raise ValueError(f"weight must be FP8 and scale float32, not {self.weight.dtype} and {self.scale.dtype}.")

    @property
    def timing_key(self) -> str:
        bound = next((f"up to {rows}" for rows in (8, 16, 32, FUSED_ROWS) if self.x.rows <= rows), f"over {FUSED_ROWS}")
        return f"{self.weight.rows} x {self.weight.width}, {bound} rows"


@dataclass(frozen=True)
class Copying:
    chunks: Chunks
    native_fp8: str | None


def _triton_dequantized_refusal(call: Fp8LinearCall, machine: Machine) -> str | None:
    if not (call.weight.has_unit_stride and call.scale.has_unit_stride):
        return "our kernels need a weight and scales that are packed along K"
    return no_triton_dot(machine, call.x)


def _triton_refusal(call: Fp8LinearCall, machine: Machine) -> str | None:
    why = _triton_dequantized_refusal(call, machine) or not_fusable(call, machine, FUSED_ROWS, call.batch_invariant)
    if not why and (not call.x.has_unit_stride or call.x.row_stride is None):
        return "our fused kernel needs evenly spaced rows that are packed along K"
    return why


def _triton(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, tiles: GemmTiles) -> Tensor:
    out = x.new_empty((*x.shape[:-1], len(weight)))
    bias = None if bias is None else bias.contiguous()
    launch_skinny_gemm(x.view(-1, x.shape[-1]), weight, bias, out, tiles, scale, block_of(weight.shape, scale.shape))
    return out


def _through_copy(
    dequantize: Callable[[Tensor, Tensor, tuple[int, int]], Tensor],
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, chunks: Chunks,
) -> Tensor:  # fmt: skip
    block = block_of(weight.shape, scale.shape)
    return through_copy(
        x, len(weight), bias, chunks, lambda part: dequantize(weight[part], scale[part.start // block[0] :], block)
    )


def _triton_dequantized(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, tiles: Copying) -> Tensor:
    def dequantize(part: Tensor, scales: Tensor, block: tuple[int, int]) -> Tensor:
        wide = x.new_empty(part.shape)
        launch_dequantize(part, scales, block, wide, tiles.native_fp8)
        return wide

    return _through_copy(dequantize, x, weight, scale, bias, tiles.chunks)


def _torch(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, tiles: Copying) -> Tensor:
    return _through_copy(partial(reference.dequantize, dtype=x.dtype), x, weight, scale, bias, tiles.chunks)


def _copying(call: Fp8LinearCall, machine: Machine) -> Copying:
    return Copying(copy_chunks(call, machine), native_fp8(machine.hardware))


def example(
    make: Tensors, rows: int, n: int, k: int, blocks: bool, bias: bool = False, per_tensor: bool = False,
    for_aiter: bool = False,
) -> Arguments:  # fmt: skip
    grid = (-(-n // BLOCK), -(-k // BLOCK))
    weight, scale = (
        make.random(n, k),
        make.random(*grid if blocks else (1 if per_tensor else n, 1), dtype=torch.float32),
    )
    arguments = gemm_inputs(make, rows, n, k, bias)
    if make.has_values:
        # The cube spreads the weights over all of FP8, from its subnormals to its largest value.
        weight.pow_(3).mul_(16).clamp_(-448, 448)
        scale.abs_().add_(0.5).div_(64)
        if blocks or for_aiter:
            # One size for all that share a scale. AITER's 8-bit copy is then exact, so no tolerance is wider.
            sizes = make.random(1 if per_tensor else rows, grid[1] if blocks else 1).abs() + 0.25
            sizes = sizes.repeat_interleave(BLOCK if blocks else k, 1)[:, :k]
            arguments["x"] = sizes.copysign(arguments["x"]).contiguous()
    return arguments | {"weight": weight.to(torch.float8_e4m3fn), "scale": scale}


def _exact(arguments: Arguments) -> Tensor:
    weight, scale = arguments["weight"], arguments["scale"].double()
    # Along each side there is a scale for every element, one for all of them, or one for each 128.
    of_row, of_column = (
        torch.arange(size, device=scale.device) // (1 if count == size else size if count == 1 else 128)
        for size, count in zip(weight.shape, scale.shape, strict=True)
    )
    return exact_gemm(arguments, lambda rows: weight[rows].double() * scale[of_row[rows, None], of_column])


_RAGGED = {"n": 200, "k": 328, "bias": True}
_OPTIONS = (
    {"n": 256, "k": 1024, "bias": True, "blocks": True},
    _RAGGED | {"blocks": False},
    _RAGGED | {"blocks": False, "per_tensor": True, "bias": False},
    {"n": 134, "k": 2112, "bias": True, "blocks": True, "rows": 1},
    {"n": 70, "k": 330, "blocks": False, "rows": 1},
)
FP8_LINEAR = Op(
    "fp8_linear",
    Fp8LinearCall,
    [
        Route("triton", _triton_refusal, _triton, skinny_tiles),
        Route("triton_dequantized", _triton_dequantized_refusal, _triton_dequantized, _copying, variant_of="triton"),
        Route("torch", never, _torch, _copying),
    ],
    examples=Examples(
        example, decode_rows=(1, 13, 24, 60, 120), timed=True, exact=_exact, sample=sampled_rows, options=_OPTIONS
    ),
)


def stock_fp8_reason(machine: Machine) -> str | None:
    """Why FP8 layers are better left to SGLang's own kernels on this machine, if they are."""
    if machine.target.family == "NVIDIA":
        return "SGLang has FP8 kernels for NVIDIA GPUs"
    return LEFT_TO_AITER if goes_to_aiter(FP8_LINEAR.name, machine) else None


@custom_op("fp8_linear", fake=fake_gemm)
def routed_fp8_linear(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, batch_invariant: bool, route: str | None
) -> Tensor:
    key = layout_key(x), layout_key(weight), layout_key(scale), layout_key(bias), batch_invariant, route
    run = FP8_LINEAR.select(*key)
    # An empty weight leaves nothing to convert, and the result is the bias, or has no columns.
    return run(x, weight, scale, bias) if weight.numel() else F.linear(x, weight.to(x.dtype), bias)


def fp8_linear(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None = None, *, route: str | None = None
) -> Tensor:
    """x @ (weight * scale).T + bias. `scale` is one per 128 x 128 block, per output channel [N, 1], or [1, 1]."""
    return routed_fp8_linear(x, weight, scale, bias, False, route)
