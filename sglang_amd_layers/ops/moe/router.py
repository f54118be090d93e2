"""Chooses each token's experts, and the weight that each has in its result."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...hardware.machine import Machine
from ...kernels.moe import reference
from ...kernels.moe.router import launch_choose_experts
from ...routing.examples import Arguments, Examples, Tensors
from ...routing.op import Call, Op, Route
from ...utils.layout import Layout, dense_rows, layout_key
from ..compiling import custom_op
from ..gates import never, no_triton

SCORINGS = ("softmax", "sigmoid")
# One wave holds a token's scores.
_MOST_EXPERTS = 1024


@dataclass(frozen=True)
class RouterCall(Call):
    logits: Layout
    top_k: int
    scoring: str
    renormalize: bool
    bias: Layout | None
    groups: int
    kept_groups: int

    def validate(self) -> None:
        shape, groups = tuple(self.logits.shape), self.groups
        if len(shape) != 2 or not self.logits.dtype.is_floating_point:
            raise ValueError(f"logits must be floats [tokens, experts], not {self.logits.dtype} {shape}.")
        if self.scoring not in SCORINGS:
            raise ValueError(f"Unknown scoring {self.scoring!r}. Choose from: {', '.join(SCORINGS)}.")
        if self.bias and tuple(self.bias.shape) != shape[1:]:
            raise ValueError(f"bias must have the shape ({shape[1]},), not {tuple(self.bias.shape)}.")
        if not 1 <= self.kept_groups <= groups or shape[1] % groups or (self.bias and 1 < groups == shape[1]):
            raise ValueError(
                f"{shape[1]} experts do not make {groups} groups of which {self.kept_groups} are kept. The groups "
                "must be of one size, and with a bias hold two experts or more."
            )
        if not 1 <= self.top_k <= (most := shape[1] // groups * self.kept_groups):
            raise ValueError(f"top_k must be from 1 to {most}, not {self.top_k}.")


def _triton_refusal(call: RouterCall, machine: Machine) -> str | None:
    if call.logits.width > _MOST_EXPERTS:
        return f"our kernel takes up to {_MOST_EXPERTS} experts"
    return no_triton(machine, call.logits, call.bias)


def _fake(logits: Tensor, top_k: int, *_: object) -> tuple[Tensor, Tensor]:
    shape = len(logits), top_k
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


def _triton(
    logits: Tensor, top_k: int, scoring: str, renormalize: bool, bias: Tensor | None, groups: int, kept_groups: int
) -> tuple[Tensor, Tensor]:
    topk_weights, topk_ids = _fake(logits, top_k)
    bias = None if bias is None else bias.contiguous()
    launch_choose_experts(dense_rows(logits), bias, scoring, renormalize, groups, kept_groups, topk_weights, topk_ids)
    return topk_weights, topk_ids


def _ranked(arguments: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    """The exact weights and ids, and for each token the narrowest margin by which a place was won."""
    powers, bias, top_k = arguments["logits"].double().exp(), arguments["bias"], arguments["top_k"]
    scores = powers / (powers.sum(1, keepdim=True) if arguments["scoring"] == "softmax" else 1 + powers)
    choice = (scores if bias is None else scores + bias.double()).unflatten(1, (arguments["groups"], -1))
    merit = choice.sort(descending=True).values[..., : 1 if bias is None else 2].sum(2)
    merits, kept = merit.sort(descending=True).values, arguments["kept_groups"]
    values, topk_ids = choice.where(merit[..., None] >= merits[:, kept - 1, None, None], -1e9).flatten(1).sort(1, True)
    places = values[:, : top_k + 1], merits[:, kept - 1 : kept + 1]
    margin = torch.cat([-best.diff(prepend=best[:, :1] + 1) for best in places], 1).amin(1)
    topk_weights = scores.gather(1, topk_ids[:, :top_k])
    return (
        topk_weights / topk_weights.sum(1, keepdim=True) if arguments["renormalize"] else topk_weights,
        topk_ids[:, :top_k].int(),
        margin,
    )


def example(
    make: Tensors, rows: int, experts: int, top_k: int, scoring: str, renormalize: bool, bias_dtype: str | None = None,
    groups: int = 1, kept_groups: int = 1, logits_dtype: str | None = None,
) -> Arguments:  # fmt: skip
    logits = make.random(rows + 512, experts, dtype=getattr(torch, logits_dtype) if logits_dtype else None)
    bias = make.random(experts, dtype=getattr(torch, bias_dtype)) if bias_dtype else None
    options = {"top_k": top_k, "scoring": scoring, "renormalize": renormalize, "groups": groups}
    arguments = {"logits": logits, "bias": bias, "kept_groups": kept_groups, **options}
    if not make.has_values:
        return arguments | {"logits": logits[:rows]}
    # The last expert is often chosen, so that it cannot be lost.
    logits[::2, -1] += 3
    if bias is not None:
        bias.div_(8)[-1] = 0.25
    # A near tie may rightly go either way, so only tokens without one are used.
    clear = logits[_ranked(arguments)[2] > 1e-5]
    return arguments | {"logits": clear[torch.arange(rows) % len(clear)]}


_GROUPED = {"experts": 60, "top_k": 5, "groups": 6, "kept_groups": 2}
_OPTIONS = (
    _GROUPED | {"scoring": "sigmoid", "renormalize": True, "bias_dtype": "float32", "logits_dtype": "float32"},
    _GROUPED | {"scoring": "softmax", "renormalize": False},
    {"experts": 32, "top_k": 4, "scoring": "softmax", "renormalize": True},
)
ROUTER = Op(
    "choose_experts",
    RouterCall,
    [Route("triton", _triton_refusal, _triton), Route("torch", never, reference.choose_experts)],
    examples=Examples(example, decode_rows=(1,), oracle=lambda given: list(_ranked(given)[:2]), options=_OPTIONS),
)


@ROUTER.entry_point
@custom_op("choose_experts", fake=_fake)
def choose_experts(
    logits: Tensor, top_k: int, scoring: str = "softmax", renormalize: bool = True, bias: Tensor | None = None,
    groups: int = 1, kept_groups: int = 1, *, route: str | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The float32 weights and int32 ids of each token's `top_k` experts, best first. A tie goes to the lower id.

    `bias` is added to the scores for the choice, and not for the weights. Only the experts of the best `kept_groups`
    can be chosen. A group is as good as its best expert or, with a bias, its best two.
    """
    run = ROUTER.select(layout_key(logits), top_k, scoring, renormalize, layout_key(bias), groups, kept_groups, route)
    return run(logits, top_k, scoring, renormalize, bias, groups, kept_groups) if len(logits) else _fake(logits, top_k)
