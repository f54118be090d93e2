"""The norm and the activations in plain torch. Every reference computes in float32, or in float64 when given it."""

import torch
import torch.nn.functional as F

from .norm import PLAIN, NormForm


def wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor, eps: float, residual: torch.Tensor | None = None, form: NormForm = PLAIN
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    values = wide(x) if residual is None else wide(x) + wide(residual)
    values = wide(values.to(x.dtype)) if form.rounds_sum else values
    normed = values * torch.rsqrt(values[..., : form.measured or None].square().mean(-1, keepdim=True) + eps)
    normed = wide(normed.to(x.dtype)) if form.rounds_before_gain else normed
    out = (normed * (wide(weight) + form.shift)).to(x.dtype).contiguous()
    return out if residual is None else (out, values.to(x.dtype).contiguous())


def activated(gate: torch.Tensor, kind: str) -> torch.Tensor:
    return F.silu(gate) if kind == "silu" else F.gelu(gate, approximate="tanh" if kind == "gelu_tanh" else "none")


def act_and_mul(x: torch.Tensor, kind: str, out: torch.Tensor) -> None:
    gate, up = x.chunk(2, dim=-1)
    torch.mul(activated(gate, kind), up, out=out)
