"""The gated delta net of Qwen3.5 and Qwen3-Next. SGLang's kernels serve it; this is what `doctor` holds them to."""

from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ...hardware.machine import Machine
from ...routing.examples import Arguments, Examples, Tensors
from ...routing.op import Call, Op, Route, hand_over
from ...utils.layout import Layout, layout_key
from ..gates import never

Results = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class DeltaRuleCall(Call):
    qkv: Layout
    state: Layout
    in_backend: bool = False


def _unit(heads: Tensor) -> Tensor:
    return heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def follow_delta_rule(qkv: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor, state: Tensor) -> Tensor:
    """One request's convolved tokens, one by one and in the dtype of its `state`, which is changed in place."""
    (v_heads, value_head, head), wide = state.shape, state.dtype
    k_width = (qkv.shape[1] - v_heads * value_head) // 2
    decays, rates = (-a_log.to(wide).exp() * F.softplus(a.to(wide) + dt_bias)).exp(), b.to(wide).sigmoid()
    q, k, v = qkv.split([k_width, k_width, v_heads * value_head], 1)
    q, k = (_unit(x.unflatten(1, (-1, head))).repeat_interleave(v_heads * head // k_width, 1) for x in (q, k))
    reads = []
    for query, key, value, decay, rate in zip(q, k, v.unflatten(1, (v_heads, -1)), decays, rates, strict=True):
        state *= decay[:, None, None]
        surprise = value[..., None] - state @ key[..., None]
        state += rate[:, None, None] * surprise * key[:, None]
        reads.append((state @ query[..., None])[..., 0] * head**-0.5)
    return torch.stack(reads)


def _by_definition(
    qkv: Tensor, a: Tensor, b: Tensor, conv_weight: Tensor, a_log: Tensor, dt_bias: Tensor, history: Tensor,
    state: Tensor, indptr: Tensor,
) -> Results:  # fmt: skip
    out, history, state = qkv.new_zeros(len(qkv), *state.shape[1:3]), history.clone(), state.clone()
    for request, (begin, end) in enumerate(pairwise(indptr.tolist())):
        line = torch.cat([history[request], qkv[begin:end].T], 1)
        history[request] = line[:, end - begin :]
        mixed = F.silu((line.to(state.dtype).unfold(1, conv_weight.shape[1], 1) * conv_weight[:, None]).sum(-1)).T
        out[begin:end] = follow_delta_rule(mixed, a[begin:end], b[begin:end], a_log, dt_bias, state[request])
    return out, history, state


def example(make: Tensors, rows: int, k_heads: int, v_heads: int, head: int, value_head: int, taps: int) -> Arguments:
    """Up to 40 rows are a decode step. More are three prompts, of which each goes on from a state."""
    lengths = [1] * rows if rows <= 40 else [rows - rows // 4 - 2, 2, rows // 4]
    width = 2 * k_heads * head + v_heads * value_head
    return {
        "qkv": make.random(rows, width), "a": make.random(rows, v_heads), "b": make.random(rows, v_heads),
        "conv_weight": make.random(width, taps) / 2,
        # Most heads then remember tens of tokens, so that what one chunk hands the next counts.
        "a_log": make.random(v_heads, dtype=torch.float32) - 3, "dt_bias": make.random(v_heads),
        "history": make.random(len(lengths), width, taps - 1),
        "state": make.random(len(lengths), v_heads, value_head, head, dtype=torch.float32) / 8,
        "indptr": make.indptr(lengths),
    }  # fmt: skip


def _oracle(arguments: Arguments) -> list[Tensor]:
    wide = {name: value.double() if value.is_floating_point() else value for name, value in arguments.items()}
    return list(_by_definition(**wide))


def _stock_refusal(call: DeltaRuleCall, machine: Machine) -> str | None:
    return None if call.in_backend else "SGLang's kernels run only inside its backend"


_SMALL = {"k_heads": 1, "v_heads": 2, "head": 64, "value_head": 64, "taps": 4}
DELTA_RULE = Op(
    "delta_rule",
    DeltaRuleCall,
    [Route("stock", _stock_refusal, hand_over), Route("torch", never, _by_definition)],
    # SGLang's prefill rounds fourteen steps to 16 bits between its launches.
    examples=Examples(
        example, (1, 13), (1200,), oracle=_oracle, options=(_SMALL, _SMALL | {"rows": 100}), rounded_steps=14
    ),
)


@DELTA_RULE.entry_point
def delta_rule(
    qkv: Tensor, a: Tensor, b: Tensor, conv_weight: Tensor, a_log: Tensor, dt_bias: Tensor, history: Tensor,
    state: Tensor, indptr: Tensor, *, route: str | None = None,
) -> Results:  # fmt: skip
    """A short causal convolution and then the delta rule, on request i's tokens indptr[i]:indptr[i + 1].

    Returns the output, and each request's next `history` [width, taps - 1] and `state` [v_heads, d_v, d].
    """
    run = DELTA_RULE.select_by_name(route, qkv=layout_key(qkv), state=layout_key(state))
    return run(qkv, a, b, conv_weight, a_log, dt_bias, history, state, indptr)
