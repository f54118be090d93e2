"""A layer's routed experts: the weighted sum of the gated MLPs that were chosen for each token."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...hardware.machine import Machine
from ...kernels.configs import ExpertTiles, IntGemmTiles
from ...kernels.moe import reference
from ...kernels.moe.configs import Gemm, expert_tiles, rows_for
from ...kernels.moe.experts import Gating, Matrices, launch_experts, width_of
from ...kernels.quantization.integers import K_MULTIPLE
from ...kernels.quantization.mxfp4 import trade_bits
from ...routing.op import Call, Op, Route
from ...utils.layout import FP8_DTYPES, HALF_DTYPES, Layout, dense_rows, dtype_name, layout_key
from ..activation import KINDS
from ..attention.attention import hand_over
from ..compiling import custom_op
from ..gates import never, no_triton_dot
from ..quantization.fp8_linear import BLOCK
from ..quantization.int_linear import BITS, pack_int_weight, validate_groups
from .examples import EXAMPLES

ACTIVATIONS = (*KINDS, "clamped", "relu2")


def pack_mxfp4_weight(codes: Tensor) -> Tensor:
    """E2M1 codes [N, K], from 0 to 15, as `experts` takes them: int32 [N, K / 8]."""
    return trade_bits(pack_int_weight(codes, 4))


def _shown(tensor: Layout | None) -> str:
    return f"{dtype_name(tensor.dtype)} {tuple(tensor.shape)}" if tensor else "None"


@dataclass(frozen=True)
class ExpertsCall(Call):
    x: Layout
    shares: Layout
    ids: Layout
    gate_up: Layout
    down: Layout
    gate_up_scale: Layout | None
    down_scale: Layout | None
    gate_up_zero: Layout | None
    down_zero: Layout | None
    gate_up_bias: Layout | None
    down_bias: Layout | None
    activation: str
    batch_invariant: bool = False
    has_stock: bool = False
    """Whether the caller is a layer that can hand the call to SGLang's own kernels."""

    @property
    def is_packed(self) -> bool:
        return self.down.dtype == torch.int32

    @property
    def bits(self) -> int:
        return 32 * self.gate_up.width // self.x.width if self.is_packed else 8 * self.down.dtype.itemsize

    @property
    def width(self) -> int:
        return width_of(self.gate_up.shape[1], self.activation)

    @property
    def tile_rows(self) -> int:
        """In deterministic mode, the same at every batch size."""
        tokens, top_k = self.ids.shape
        return rows_for(2**20 if self.batch_invariant else tokens, top_k, self.down.shape[0], self.bits)

    @property
    def timing_key(self) -> str:
        weights = f"{self.down.shape[0]} x {self.x.width} x {self.width} in {dtype_name(self.down.dtype)}"
        return f"{weights}, {self.bits} bits, {self.ids.width} a token, tiles of {self.tile_rows} rows"

    def validate(self) -> None:
        x, shares, ids = self.x, self.shares, self.ids
        if len(x.shape) != 2 or not x.width or not x.dtype.is_floating_point:
            raise ValueError(f"x must be floats [tokens, hidden], not {_shown(x)}.")
        shapes_suit = len(ids.shape) == 2 and ids.shape == shares.shape and ids.rows == x.rows and ids.width
        if not shapes_suit or (shares.dtype, ids.dtype) != (torch.float32, torch.int32):
            raise ValueError(
                f"shares and ids must be float32 and int32 [{x.rows}, top_k], not {_shown(shares)} and {_shown(ids)}."
            )
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"Unknown activation {self.activation!r}. Choose from: {', '.join(ACTIVATIONS)}.")
        dtypes = (x.dtype, torch.int32, *FP8_DTYPES)
        if len(self.gate_up.shape) != 3 or not self.gate_up.rows or self.gate_up.dtype not in dtypes:
            raise ValueError(
                f"gate_up must be [experts, 2 * width, hidden] in x's dtype or FP8, or come from pack_int_weight, "
                f"not {_shown(self.gate_up)}."
            )
        self._validate_matrices("gate_up", self.width if self.activation == "relu2" else 2 * self.width, x.width)
        self._validate_matrices("down", x.width, self.width)

    def _validate_matrices(self, name: str, n: int, k: int) -> None:
        weight, scale, zero, bias = (getattr(self, name + part) for part in ("", "_scale", "_zero", "_bias"))
        experts, dtype, is_plain = self.gate_up.shape[0], self.gate_up.dtype, weight.dtype == self.x.dtype
        shape = experts, n, k * self.bits // 32 if self.is_packed else k
        if (weight.shape, weight.dtype) != (shape, dtype) or (self.is_packed and self.bits not in BITS):
            raise ValueError(f"{name} is {_shown(weight)}, which is not {experts} weights [{n}, {k}] in one format.")
        if bias and (bias.shape, bias.dtype) != ((experts, n), torch.float32):
            raise ValueError(f"{name}_bias must be float32 {(experts, n)}, not {_shown(bias)}.")
        if is_plain and (scale or zero):
            raise ValueError(f"{name} is not quantized, so leave out its scale and zero points.")
        if is_plain:
            return
        dtypes = (torch.float32, *HALF_DTYPES * self.is_packed, *[torch.uint8] * (self.bits == 4))
        shapes = [(experts, n), *[(experts, n / BLOCK)] * (not self.is_packed)]
        if not scale or len(scale.shape) != 3 or scale.shape[::2] not in shapes or scale.dtype not in dtypes:
            kinds = " or ".join(map(dtype_name, dtypes))
            raise ValueError(f"{name}_scale must be {kinds} [{experts}, groups, {n}], not {_shown(scale)}.")
        if k % K_MULTIPLE:
            raise ValueError(f"A quantized weight needs a multiple of {K_MULTIPLE} inputs, and {name} has {k}.")
        validate_groups(scale.shape[1], k)
        has_integers = self.is_packed and scale.dtype != torch.uint8
        if zero and not (has_integers and (zero.shape, zero.dtype) == (scale.shape, torch.uint8)):
            raise ValueError(f"{name}_zero is for integers only, as uint8 {tuple(scale.shape)}, not {_shown(zero)}.")


def _triton_refusal(call: ExpertsCall, machine: Machine) -> str | None:
    stored = (value for name, value in vars(call).items() if name.startswith(("gate_up", "down")))
    if not all(tensor.is_dense for tensor in stored if tensor):
        return "our kernels need weights, scales and biases that are contiguous, and start on 16 bytes"
    if call.x.width % 8 or call.width % 8:
        return "our kernels need a hidden size and an expert width that are multiples of 8"
    return no_triton_dot(machine, call.x)


def _stock_refusal(call: ExpertsCall, machine: Machine) -> str | None:
    if not (call.has_stock and machine.hardware.is_gpu):
        return "SGLang's kernels take only a server's 16-bit experts, on a GPU"
    return None


def _tiles(call: ExpertsCall, machine: Machine) -> ExpertTiles:
    def tiles(k: int, scale: Layout | None, slots: int) -> IntGemmTiles:
        gemm = Gemm(k, k // scale.shape[1] if scale else k, slots)
        return expert_tiles(machine.hardware, call.tile_rows, call.bits, call.is_packed, gemm)

    return ExpertTiles(tiles(call.x.width, call.gate_up_scale, 1), tiles(call.width, call.down_scale, call.ids.width))


def _triton(
    x: Tensor, shares: Tensor, ids: Tensor, gate_up: Matrices, down: Matrices, gating: Gating, tiles: ExpertTiles
) -> Tensor:
    out = _fake(x)
    launch_experts(dense_rows(x), dense_rows(shares), dense_rows(ids), gate_up, down, gating, out, tiles)
    return out


def _fake(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


EXPERTS = Op(
    "experts",
    ExpertsCall,
    [
        Route("triton", _triton_refusal, _triton, _tiles),
        Route("stock", _stock_refusal, hand_over),
        Route("torch", never, reference.experts),
    ],
    examples=EXAMPLES,
)


def select(
    x: Tensor, shares: Tensor, ids: Tensor, gate_up: Matrices, down: Matrices, gating: Gating,
    batch_invariant: bool, has_stock: bool = False, route: str | None = None,
) -> Callable[..., Any]:  # fmt: skip
    """The function that takes the first six of these."""
    stored = (tensor for pair in zip(gate_up, down, strict=True) for tensor in pair)
    return EXPERTS.select(*map(layout_key, (x, shares, ids, *stored)), gating.kind, batch_invariant, has_stock, route)


@custom_op("experts", fake=_fake)
def routed_experts(
    x: Tensor, shares: Tensor, ids: Tensor, gate_up: list[Tensor | None], down: list[Tensor | None],
    activation: str, alpha: float, limit: float, interleaved: bool, batch_invariant: bool, route: str | None,
) -> Tensor:  # fmt: skip
    """The lists hold the fields of `Matrices`."""
    operands = Matrices._make(gate_up), Matrices._make(down), Gating(activation, alpha, limit, interleaved)
    run = select(x, shares, ids, *operands, batch_invariant, route=route)
    return run(x, shares, ids, *operands) if len(x) else _fake(x)


def experts(
    x: Tensor, shares: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor, *,
    gate_up_scale: Tensor | None = None, down_scale: Tensor | None = None,
    gate_up_zero: Tensor | None = None, down_zero: Tensor | None = None,
    gate_up_bias: Tensor | None = None, down_bias: Tensor | None = None,
    activation: str = "silu", alpha: float = 1.702, limit: float = 7.0, interleaved: bool = False,
    route: str | None = None,
) -> Tensor:  # fmt: skip
    """For each token, the sum over its `ids` of share * down(activation(gate) * up). An id of -1 adds nothing.

    `gate_up` is [experts, 2 * width, hidden], with the gate rows first or `interleaved`, and `down` is
    [experts, hidden, width]. Both are in x's dtype, in FP8, or from `pack_int_weight` or `pack_mxfp4_weight`. Scales
    and zero points are [experts, groups, N]. FP8 may have one scale for each 128 of N, and MXFP4's are uint8.
    The "clamped" activation is gpt-oss's, and the only one to use `alpha` and `limit`. "relu2" is Nemotron's, which
    has no gate: `gate_up` is then [experts, width, hidden].
    """
    first: list[Tensor | None] = [gate_up, gate_up_scale, gate_up_zero, gate_up_bias]
    second: list[Tensor | None] = [down, down_scale, down_zero, down_bias]
    return routed_experts(x, shares, ids, first, second, activation, alpha, limit, interleaved, False, route)
