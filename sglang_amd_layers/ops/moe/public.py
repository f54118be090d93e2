"""The public function for experts, whose callers pass bare tensors."""

from typing import Any

import torch
from torch import Tensor

from ...kernels.gemm.epilogue import Gating
from ...kernels.quantization.format import CODES
from ...kernels.quantization.packing import K_MULTIPLE
from ...kernels.quantization.weight import Weight
from ...routing.examples import Arguments
from ...utils.layout import FP8_DTYPES, shown
from ..compiling import custom_op
from ..quantization.public import inferred
from .experts import EXPERTS, fake_experts, routed_experts


def _weight(name: str, n: int, k: int, given: Arguments) -> Weight:
    codes, scale, zero, first = given[name], given[f"{name}_scale"], given[f"{name}_zero"], given["gate_up"]
    widths = [k * bits // 32 for bits in CODES["int"].bits] if first.dtype == torch.int32 else [k]
    if codes.dtype != first.dtype or codes.shape not in [(len(first), n, width) for width in widths]:
        raise ValueError(f"{name} is {shown(codes)}, which is not {len(first)} weights [{n}, {k}] in one format.")
    if codes.dtype == given["x"].dtype:
        if scale is not None or zero is not None:
            raise ValueError(f"{name} is not quantized, so leave out its scale and zero points.")
        return Weight.plain(codes)
    if k % K_MULTIPLE:
        raise ValueError(f"A quantized weight needs a multiple of {K_MULTIPLE} inputs, and {name} has {k}.")
    return inferred(k, codes, scale, zero, prefix=f"{name}_")


def _arguments(**given: Any) -> Arguments:
    x, gate_up = given["x"], given["gate_up"]
    if x.dim() != 2 or not x.shape[1] or not x.is_floating_point():
        raise ValueError(f"x must be floats [tokens, hidden], not {shown(x)}.")
    if gate_up.dim() != 3 or not gate_up.numel() or gate_up.dtype not in (x.dtype, torch.int32, *FP8_DTYPES):
        raise ValueError(
            "gate_up must be [experts, 2 * width, hidden] in x's dtype or FP8, or come from pack_int_weight, "
            f"not {shown(gate_up)}."
        )
    gating = Gating(given["activation"], given["alpha"], given["limit"], given["interleaved"])
    hidden, width = x.shape[1], gate_up.shape[1] // gating.rows_per_output
    return {
        "x": x, "topk_weights": given["shares"], "topk_ids": given["ids"],
        "gate_up": _weight("gate_up", gating.rows_per_output * width, hidden, given),
        "down": _weight("down", hidden, width, given),
        "gate_up_bias": given["gate_up_bias"], "down_bias": given["down_bias"], "gating": gating,
        "route": given["route"],
    }  # fmt: skip


@EXPERTS.adapted(_arguments)
@custom_op("experts", fake=fake_experts)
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
    return routed_experts(**_arguments(**locals()))
