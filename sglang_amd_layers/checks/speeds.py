"""What `report` times: each call of a model, by each route, beside the bytes that the call must move."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..hardware.machine import Machine
from ..kernels.quantization.format import FP8_BLOCKS
from ..models.dense import dense_sites
from ..models.model import Model, ModelShapes
from ..models.sites import DECODE_PHASE, Site
from ..routing.examples import PREFILL_TOKENS, Arguments, tensors_in
from .candidates import prepare
from .cases import Case, model_cases
from .compare import expected_of
from .runner import Timeouts, each_outcome
from .tasks import PASSED, SPEED, Speed, Task
from .timing import rotating_arguments
from .tune import as_timed, candidates_for, time_candidate

_ROWS = (1, 32, PREFILL_TOKENS)
_QWEN3_8B = ModelShapes(hidden=4096, intermediate=12288, q_heads=32, kv_heads=8, head=128, vocab=151936, qk_norm=True)
_DOWN_PROJ = {"dtype": "bfloat16", "n": 4096, "k": 12288}
_Q4_K = {"dtype": "float16", "format": "q4_k 1x256 float16"}
_INT4 = {"dtype": "float16", "format": "int4 1x128 float16 zero_point"}
# Those of Qwen3-30B-A3B.
_CHOICE = {"dtype": "bfloat16", "experts": 128, "top_k": 8}
_EXPERTS = _CHOICE | {"hidden": 2048, "width": 768}
# That of Qwen3.5-9B.
_DELTA_NET = {
    "dtype": "bfloat16", "k_heads": 16, "v_heads": 32, "head": 128, "value_head": 128, "state_dtype": "float32",
    "hidden": 4096,
}  # fmt: skip


def sampler(machine: Machine) -> Model:
    """Layers of published sizes that between them use each of our ops."""
    others = [
        Site("down_proj in FP8", "fp8_linear", _DOWN_PROJ | {"format": FP8_BLOCKS.name}),
        Site("down_proj in 4 bits", "int_linear", _DOWN_PROJ | _INT4),
        Site("down_proj in Q4_K", "int_linear", _DOWN_PROJ | _Q4_K),
        Site("embedding in Q4_K", "packed_embedding", _Q4_K | {"n": 32000, "k": 4096}),
        Site("MoE router", "choose_experts", _CHOICE | {"scoring": "softmax", "renormalize": True}),
        Site("MoE experts", "experts", _EXPERTS),
        Site("MoE experts in 4 bits", "experts", _EXPERTS | _INT4 | {"interleaved": True}),
        Site("delta net step", "delta_step", _DELTA_NET, phases=(DECODE_PHASE,)),
    ]
    return Model(_QWEN3_8B, [*dense_sites(_QWEN3_8B, machine), *others])


def speed_cases(model: Model, machine: Machine) -> list[Case]:
    return list(model_cases(as_timed(model), machine, _ROWS))


def bytes_moved(case: Case, arguments: Arguments, result: Any) -> int:
    """Each input read once and each result written once."""
    if count := case.op.examples.bytes_moved:
        return count(arguments)
    values = [*tensors_in(arguments).values(), *(result if isinstance(result, tuple) else [result])]
    # Of those that start at one address, such as MLA's keys and values, the largest holds the rest.
    tensors = sorted((value for value in values if isinstance(value, Tensor)), key=lambda tensor: tensor.nbytes)
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


def measure(case: Case, candidate: str) -> Speed | None:
    copies = rotating_arguments(case)
    if timing := time_candidate(case, candidate, copies, expected_of(case.op, copies[0])):
        return Speed(*timing, bytes_moved(case, copies[0], prepare(case, candidate, copies[0])()))
    return None


def timing_tasks(model: Model, machine: Machine, passed: set[tuple[str, str]]) -> list[Task]:
    """`passed` holds the (op, library) pairs that have passed their checks."""
    tasks = []
    for index, case in enumerate(speed_cases(model, machine)):
        op = case.op.name
        libraries = [library for checked, library in passed if checked == op]
        candidates = dict.fromkeys(candidates_for(case, machine, libraries, with_configs=False))
        tasks += [Task(index, op, case.layer, candidate, kind=SPEED) for candidate in candidates]
    return tasks


def speed_rows(
    model: Model, machine: Machine, tasks: list[Task], timeouts: Timeouts, on_progress: Callable[[int], None]
) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [
        {"layer": case.layer, "op": case.op.name, "rows": case.rows, "facts": case.site and case.site.facts}
        | {"bytes": None, "microseconds": {}, "noise": {}, "not_timed": {}}
        for case in speed_cases(model, machine)
    ]
    for count, outcome in enumerate(each_outcome(model, tasks, timeouts), 1):
        on_progress(count)
        row, candidate = rows[outcome.task.index], outcome.task.route
        if outcome.status != PASSED:
            row["not_timed"][candidate] = outcome.detail
        elif speed := outcome.speed:
            row["bytes"] = speed.bytes_moved
            row["microseconds"][candidate] = round(speed.microseconds, 1)
            row["noise"][candidate] = round(speed.noise, 3)
    return rows
