"""A linear layer whose weight stays in 4- or 8-bit integers, with a scale and a zero point for each group of inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...hardware.machine import Machine
from ...kernels import reference
from ...kernels.configs import IntGemmTiles
from ...kernels.gemm.configs import int_gemm_tiles
from ...kernels.gemm.gemm import launch_int_gemm
from ...kernels.quantization import integers
from ...kernels.quantization.dequantize import launch_dequantize_integers
from ...kernels.quantization.integers import K_MULTIPLE
from ...routing.examples import Arguments, Examples, Tensors
from ...routing.op import Op, Route
from ...utils.layout import HALF_DTYPES, Layout, dense_rows, layout_key
from ..compiling import custom_op
from ..gates import never, no_triton_dot
from ..gemm.call import GemmCall, exact_gemm, fake_gemm, gemm_inputs, not_fusable, sampled_rows, validate_bias
from ..gemm.chunking import Chunks
from .copying import copy_chunks, through_copy

BITS = (4, 8)
# Our kernels decode the weight again for each tile of rows. Past this, one passing 16-bit copy is less work.
FUSED_ROWS = 256


def pack_int_weight(codes: Tensor, bits: int) -> Tensor:
    """Codes [N, K], from 0 to 2^bits - 1, as `int_linear` takes them: int32 [N, K * bits / 32]."""
    if bits not in BITS:
        raise ValueError(f"bits must be 4 or 8, not {bits}.")
    if codes.dim() != 2 or codes.is_floating_point() or codes.shape[1] % K_MULTIPLE:
        raise ValueError(
            f"codes must be integers of shape [N, K], with K a multiple of {K_MULTIPLE}, "
            f"not {codes.dtype} {tuple(codes.shape)}."
        )
    if codes.numel() and not codes.is_meta and not (int(codes.min()) >= 0 and int(codes.max()) < 2**bits):
        raise ValueError(f"{bits}-bit codes run from 0 to {2**bits - 1}. Add {2 ** (bits - 1)} to signed ones.")
    return integers.pack(codes, bits)


def validate_groups(groups: int, k: int) -> None:
    if not any(groups * size == k for size in (k, *(2**power for power in range(5, k.bit_length())))):
        raise ValueError(f"{groups} groups do not suit K = {k}. A group is a whole row, or a power of two from 32 up.")


@dataclass(frozen=True)
class IntLinearCall(GemmCall):
    scale: Layout
    zero: Layout | None
    bias: Layout | None
    batch_invariant: bool = False

    @property
    def bits(self) -> int:
        return 32 * self.weight.width // self.x.width

    @property
    def group(self) -> int:
        return self.x.width // self.scale.rows

    def validate(self) -> None:
        x, weight, scale, zero = self.x, self.weight, self.scale, self.zero
        if not x.shape or not x.width or x.width % K_MULTIPLE or not x.dtype.is_floating_point:
            raise ValueError(f"x {tuple(x.shape)} must be floats [..., K], with K a positive multiple of {K_MULTIPLE}.")
        if weight.dtype != torch.int32 or weight.shape[1:] not in [(x.width * bits // 32,) for bits in BITS]:
            raise ValueError(
                f"weight {weight.dtype} {tuple(weight.shape)} does not suit x {tuple(x.shape)}. "
                "Make it from [N, K] codes with pack_int_weight."
            )
        if scale.shape[1:] != (weight.rows,) or scale.dtype not in (*HALF_DTYPES, torch.float32):
            raise ValueError(
                f"scale must be 16- or 32-bit floats [groups, {weight.rows}], not {scale.dtype} {tuple(scale.shape)}."
            )
        validate_groups(scale.rows, x.width)
        if zero and (zero.shape, zero.dtype) != (scale.shape, torch.uint8):
            raise ValueError(f"zero must be uint8 {tuple(scale.shape)}, not {zero.dtype} {tuple(zero.shape)}.")
        validate_bias(x, weight, self.bias)

    @property
    def timing_key(self) -> str:
        bounds = (f"up to {rows}" for rows in (1, 2, 16, 32, 64, FUSED_ROWS) if self.x.rows <= rows)
        weight = f"{self.weight.rows} x {self.x.width} in {self.bits} bits, groups of {self.group}"
        return f"{weight}, {next(bounds, f'over {FUSED_ROWS}')} rows"


def _triton_dequantized_refusal(call: IntLinearCall, machine: Machine) -> str | None:
    if not all(tensor.is_dense for tensor in (call.weight, call.scale, call.zero) if tensor):
        return "our kernels need a weight, scales and zero points that are contiguous, and start on 16 bytes"
    return no_triton_dot(machine, call.x)


def _triton_refusal(call: IntLinearCall, machine: Machine) -> str | None:
    return _triton_dequantized_refusal(call, machine) or not_fusable(call, machine, FUSED_ROWS, call.batch_invariant)


def _tiles(call: IntLinearCall, machine: Machine) -> IntGemmTiles:
    return int_gemm_tiles(machine.hardware, call.x.rows, call.weight.rows, call.x.width, call.bits, call.group)


def _triton(
    x: Tensor, weight: Tensor, scale: Tensor, zero: Tensor | None, bias: Tensor | None, tiles: IntGemmTiles
) -> Tensor:
    out, bias = fake_gemm(x, weight), None if bias is None else bias.contiguous()
    launch_int_gemm(dense_rows(x), weight, scale, zero, bias, out.view(-1, len(weight)), tiles)
    return out


def _dequantize(weight: Tensor, scale: Tensor, zero: Tensor | None, bits: int, dtype: torch.dtype) -> Tensor:
    wide = weight.new_empty((len(weight), 32 * weight.shape[1] // bits), dtype=dtype)
    launch_dequantize_integers(weight, scale, zero, wide, Machine.detect(weight.device).hardware.wave_size)
    return wide


def _through_copy(
    dequantize: Callable[..., Tensor],
    x: Tensor, weight: Tensor, scale: Tensor, zero: Tensor | None, bias: Tensor | None, tiles: Chunks,
) -> Tensor:  # fmt: skip
    def copy(part: slice) -> Tensor:
        zeros = None if zero is None else zero[:, part]
        return dequantize(weight[part], scale[:, part], zeros, 32 * weight.shape[1] // x.shape[-1], x.dtype)

    return through_copy(x, len(weight), bias, tiles, copy)


def example(
    make: Tensors, rows: int, n: int, k: int, bits: int, group: int, zeros: bool, scale_dtype: str, bias: bool = False
) -> Arguments:
    scale = make.random(k // group + 1, n, dtype=torch.float32)
    if make.has_values:
        # Of both signs, as symmetric checkpoints have them. The weights are about 1, like the other ops'.
        scale = (scale + scale.sign()) / 2**bits
        # For a kernel that reads past the last group.
        scale[-1] = torch.nan
    return gemm_inputs(make, rows, n, k, bias) | {
        "weight": make.random_bytes(n, k * bits // 8).view(torch.int32),
        "scale": scale.to(getattr(torch, scale_dtype))[:-1],
        "zero": make.random_bytes(k // group, n, below=2**bits) if zeros else None,
    }


def exact_codes(weight: Tensor, inputs: int) -> Tensor:
    """[N, words] -> [N, inputs], each code from the place that the layout gives it."""
    k, bits = torch.arange(inputs, device=weight.device), 32 * weight.shape[1] // inputs
    run, place = k // (128 // bits), k % (128 // bits)
    bit = 128 * run + 16 * (place % 8) + bits * (place // 8)
    return weight[:, bit // 32] >> (bit % 32).int() & 2**bits - 1


def exact_integers(weight: Tensor, scale: Tensor, zero: Tensor | None, inputs: int) -> Tensor:
    group = torch.arange(inputs, device=weight.device) * len(scale) // inputs
    zeros = 2 ** (32 * weight.shape[1] // inputs - 1) if zero is None else zero[group].T
    return (exact_codes(weight, inputs) - zeros).double() * scale[group].T


def _exact(arguments: Arguments) -> Tensor:
    weight, scale, zero, k = arguments["weight"], arguments["scale"], arguments.get("zero"), arguments["x"].shape[-1]

    def weight_rows(rows: slice) -> Tensor:
        return exact_integers(weight[rows], scale[:, rows], None if zero is None else zero[:, rows], k)

    return exact_gemm(arguments, weight_rows)


# The split of K halves as the tiles of rows double, so from 24 on each has twice the tiles of the last.
_ROWS = (1, 2, 13, 24, 40, 100, 250)
_PLAIN = {"n": 256, "k": 1024, "bits": 4, "group": 128, "zeros": True, "scale_dtype": "float16", "bias": True}
_RAGGED = _PLAIN | {"n": 200, "k": 352, "group": 32}
_BYTES = _RAGGED | {"bits": 8, "group": 352, "zeros": False, "scale_dtype": "float32", "bias": False}
_OPTIONS = (_PLAIN, _RAGGED, _BYTES, _RAGGED | {"n": 134, "k": 2112, "group": 64, "rows": 2}, _BYTES | {"rows": 1})
INT_LINEAR = Op(
    "int_linear",
    IntLinearCall,
    [
        Route("triton", _triton_refusal, _triton, _tiles),
        Route(
            "triton_dequantized", _triton_dequantized_refusal, partial(_through_copy, _dequantize), copy_chunks,
            variant_of="triton",
        ),
        Route("torch", never, partial(_through_copy, reference.dequantize_integers), copy_chunks),
    ],
    examples=Examples(
        example, decode_rows=_ROWS, timed=True, exact=_exact, sample=sampled_rows, options=_OPTIONS
    ),
)  # fmt: skip


@custom_op("int_linear", fake=fake_gemm)
def routed_int_linear(
    x: Tensor, weight: Tensor, scale: Tensor, zero: Tensor | None, bias: Tensor | None, batch_invariant: bool,
    route: str | None,
) -> Tensor:  # fmt: skip
    key = layout_key(x), layout_key(weight), layout_key(scale), layout_key(zero), layout_key(bias)
    run = INT_LINEAR.select(*key, batch_invariant, route)
    return run(x, weight, scale, zero, bias) if len(weight) else fake_gemm(x, weight)


def int_linear(
    x: Tensor, weight: Tensor, scale: Tensor, zero: Tensor | None = None, bias: Tensor | None = None, *,
    route: str | None = None,
) -> Tensor:  # fmt: skip
    """x @ ((codes - zero) * scale).T + bias, where `weight` is `pack_int_weight(codes, bits)`.

    `scale` and the uint8 `zero` are [groups, N]. Without `zero` the middle code, 2^(bits - 1), stands for 0.
    """
    return routed_int_linear(x, weight, scale, zero, bias, False, route)
