"""What `report` times: each call of a model, by each contender, beside the bytes that the call must move."""

from typing import Any

from torch import Tensor

from ..hardware.machine import Machine
from ..models.dense import dense_sites
from ..models.model import Model, ModelShapes
from ..models.sites import Site
from ..routing.examples import PREFILL_TOKENS, Arguments
from .candidates import prepare
from .cases import Case, model_cases
from .compare import expected_of
from .timing import rotating_arguments
from .tune import as_timed, time_contender

_ROWS = (1, 32, PREFILL_TOKENS)
_QWEN3_8B = ModelShapes(hidden=4096, intermediate=12288, q_heads=32, kv_heads=8, head=128, vocab=151936, qk_norm=True)
_DOWN_PROJ = {"dtype": "bfloat16", "n": 4096, "k": 12288}
_INT4 = {"dtype": "float16", "zeros": True, "scale_dtype": "float16"}
# Those of Qwen3-30B-A3B.
_CHOICE = {"dtype": "bfloat16", "experts": 128, "top_k": 8}
_EXPERTS = _CHOICE | {"hidden": 2048, "width": 768}


def sampler(machine: Machine) -> Model:
    """Layers of published sizes that between them use each of our ops."""
    int4_experts = _EXPERTS | _INT4 | {"weights": "int4", "groups": 16, "down_groups": 6, "interleaved": True}
    others = [
        Site("down_proj in FP8", "fp8_linear", _DOWN_PROJ | {"blocks": True}),
        Site("down_proj in 4 bits", "int_linear", _DOWN_PROJ | _INT4 | {"bits": 4, "group": 128}),
        Site("MoE router", "choose_experts", _CHOICE | {"scoring": "softmax", "renormalize": True}),
        Site("MoE experts", "experts", _EXPERTS),
        Site("MoE experts in 4 bits", "experts", int4_experts),
    ]
    return Model(_QWEN3_8B, [*dense_sites(_QWEN3_8B, machine), *others])


def speed_cases(model: Model, machine: Machine) -> list[Case]:
    return list(model_cases(as_timed(model), machine, _ROWS))


def bytes_moved(case: Case, arguments: Arguments, result: Any) -> int:
    """Each input read once and each result written once."""
    if count := case.call()[0].examples.bytes_moved:
        return count(arguments)
    values = [*arguments.values(), *(result if isinstance(result, tuple) else [result])]
    # Of those that start at one address, such as MLA's keys and values, the largest holds the rest.
    tensors = sorted((value for value in values if isinstance(value, Tensor)), key=lambda tensor: tensor.nbytes)
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


def measure(case: Case, contender: str) -> dict[str, float]:
    """Empty if the contender does not take the call, or is not right on it."""
    copies = rotating_arguments(case)
    if timing := time_contender(case, contender, copies, expected_of(case.function, copies[0])):
        return timing._asdict() | {"bytes": bytes_moved(case, copies[0], prepare(case, contender, copies[0])())}
    return {}
