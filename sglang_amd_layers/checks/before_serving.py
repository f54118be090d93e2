"""The check before serving, so that no route runs unchecked on a GPU, and no GEMM untimed."""

import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace

import msgspec
from filelock import FileLock

from ..hardware.machine import Machine
from ..models.dense import dense_model
from ..models.model import FALLBACK_SHAPES, Model
from ..models.sites import PHASES, Site
from ..ops.attention.aiter_attention import ATTENTION_OPS
from ..ops.gates import no_aiter
from ..routing.op import NOT_CHECKED, Findings, adopt, is_ours
from ..server.defaults import attention_backend
from ..settings import SKIP_CHECK, settings
from . import plan
from .candidates import CALLS_TO_AITER
from .cases import Case, all_cases, as_checked, option_sites, routed_sites
from .first_timings import due_timings, record_timings
from .runner import Timeouts, compiling_ahead, each_outcome, tasks_for, verdicts
from .tasks import NOT_JUDGED, PASSED, Outcome, Task

logger = logging.getLogger(__name__)

# Not for users: it tells the schedulers that the launcher has not seen the model's calls.
UNDESCRIBED = "SGLANG_AMD_LAYERS_UNDESCRIBED"
# With the wait for the plan's lock, it all stays under a minute.
_TIMEOUTS = Timeouts(task=45, total=52)
# A model with more calls gets as much more time. A GGUF file that mixes many types has several times as many.
_USUAL_CALLS = 150
# AITER's first builds take minutes. A server would wait for the same ones, and stopping one can leave its lock behind.
_LIBRARY_TIMEOUTS = Timeouts(total=1800)
# With the wait for the plan's lock, it stays under 45 s.
_TIMING_TIMEOUTS = Timeouts(task=30, total=39)
_PROGRESS_SECONDS = 5
_AITERS_OPS = ("rms_norm", "linear", *CALLS_TO_AITER, *ATTENTION_OPS)


def _is_anothers(library: str) -> bool:
    return not is_ours(library) and library != "torch"


def _is_due(task: Task, stored: plan.Plan) -> bool:
    op, library = task.subject
    if library in stored.findings.disabled.get(op, ()):
        return False
    return library not in stored.findings.passed.get(op, ()) or task.mark not in stored.checked


def due_tasks(model: Model, machine: Machine, stored: plan.Plan) -> tuple[list[Task], list[Task]]:
    """Of our kernels: those at the model's own sites, without which one does not serve, and those on other options."""
    sites = routed_sites(as_checked(model, machine))
    served = {site.digest for site in sites}
    options = {other.digest for site in sites for other in option_sites(site.op, site.facts["dtype"])}
    ours = (task for task in tasks_for(model, machine) if is_ours(task.subject[1]) and _is_due(task, stored))
    # One op at a time, so that running out of time still settles most of them.
    due = sorted(ours, key=lambda task: task.op)
    return [task for task in due if task.site in served], [task for task in due if task.site in options - served]


def _needs_check(task: Task, case: Case, machine: Machine) -> bool:
    op, call = case.op, case.call()
    return task.route in op.routes and bool(op.routes[task.route].needs_check(call, machine))


def due_library_tasks(
    model: Model, machine: Machine, stored: plan.Plan, asked_backends: Mapping[str, str]
) -> tuple[list[Task], list[Task]]:
    """As `due_tasks`, for AITER, FlashInfer and SGLang's kernels. The second list also has their known faults."""
    cases, served = all_cases(model, machine), {site.digest for site in routed_sites(as_checked(model, machine))}
    default = attention_backend(replace(machine, hardware=machine.target), model).backend
    backends = {asked_backends.get(phase, default) for phase in PHASES}

    def may_serve(task: Task) -> bool:
        if task.op in ATTENTION_OPS:
            return task.subject[1] == "aiter" and "aiter" in backends
        # One that needs a check serves only after `doctor`. A failure here would disable it for the models it suits.
        is_trusted = task.subject[1] in stored.findings.passed.get(task.op, ())
        return is_trusted or not _needs_check(task, cases[task.index], machine)

    due = [task for task in tasks_for(model, machine) if _is_anothers(task.subject[1]) and _is_due(task, stored)]
    subjects = {task.subject for task in due if task.site in served and may_serve(task)}
    due = [task for task in due if task.subject in subjects]
    return [task for task in due if task.site in served], [t for t in due if t.site not in served and may_serve(t)]


def _check(
    machine: Machine, model: Model, needed: list[Task], others: list[Task], timeouts: Timeouts, gpu: int
) -> tuple[plan.Plan, list[Outcome]]:
    """The plan afterwards, even if it could not be saved, and the outcomes of the checks."""
    started = time.monotonic()
    arriving = each_outcome(model, needed + others, timeouts, gpu)
    outcomes = [outcome for outcome in arriving if outcome.status != NOT_JUDGED or outcome.task in needed]
    with plan.editing(machine, model) as own:
        own.record(outcomes, model)
    logger.info("Checked %d calls in %.0f s.", len(outcomes), time.monotonic() - started)
    return plan.with_all_disabled(machine, own), outcomes


def _check_libraries(
    machine: Machine, model: Model, stored: plan.Plan, gpu: int, asked_backends: Mapping[str, str]
) -> tuple[plan.Plan, list[Outcome]]:
    needed, _ = due_library_tasks(model, machine, stored, asked_backends)
    if not needed:
        return stored, []
    logger.info(
        "Checking %s on %s, once for this model. A first build can take minutes. %s=1 skips this.",
        ", ".join(sorted({" on ".join(task.subject) for task in needed})), machine.device_name, SKIP_CHECK,
    )  # fmt: skip
    with ExitStack() as held:
        # Servers that start together take turns: one that waited for another's build would seem to hang.
        with suppress(OSError):
            held.enter_context(FileLock(settings().cache / "building.lock", timeout=_LIBRARY_TIMEOUTS.total))
        # The one before may have checked the same calls.
        needed, optional = due_library_tasks(model, machine, plan.load(machine, model), asked_backends)
        return _check(machine, model, needed, optional, _LIBRARY_TIMEOUTS, gpu)


def _tune(machine: Machine, model: Model, stored: plan.Plan, gpu: int) -> None:
    """Keeps the winners in the model's plan, and in `stored`."""
    if not (tasks := list(due_timings(model, machine, stored))):
        return
    logger.info("Tuning this model's %d GEMM shapes on %s, once, for up to 45 s.", len(tasks), machine.device_name)
    started = told = time.monotonic()
    outcomes: list[Outcome] = []
    for outcome in each_outcome(model, tasks, _TIMING_TIMEOUTS, gpu):
        outcomes.append(outcome)
        if time.monotonic() - told > _PROGRESS_SECONDS:
            told = time.monotonic()
            logger.info("Tuning: %d of %d shapes.", len(outcomes), len(tasks))
    with plan.editing(machine, model) as own:
        record_timings(outcomes, own)
    record_timings(outcomes, stored)
    logger.info(
        "Tuned %d of %d shapes in %.0f s, and found a faster way for %d. `sglang-amd tune` tries more.",
        sum(outcome.status == PASSED for outcome in outcomes), len(tasks), time.monotonic() - started,
        sum(bool(outcome.winner) for outcome in outcomes),
    )  # fmt: skip


def _check_ours(machine: Machine, model: Model, stored: plan.Plan, gpu: int, earlier: list[Outcome]) -> Findings:
    needed, optional = due_tasks(model, machine, stored)
    outcomes: list[Outcome] = []
    if needed or optional:
        logger.info(
            "Checking our kernels on %s, once for this model. %s=1 skips this.", machine.device_name, SKIP_CHECK
        )
        # The checks from the last back, so that the helper meets them half way, and then what is to be timed.
        ahead = [*reversed(needed + optional), *due_timings(model, machine, stored)]
        with compiling_ahead(model, ahead, gpu):
            timeouts = replace(_TIMEOUTS, total=_TIMEOUTS.total * max(1, len(needed) / _USUAL_CALLS))
            stored, outcomes = _check(machine, model, needed, optional, timeouts, gpu)
        # The plan was read again, and lacks these if it could not be saved.
        stored.record(earlier, model)
    for_this_run = stored.findings
    for (op, library), outcome in verdicts(earlier + outcomes).items():
        if outcome.status == NOT_JUDGED:
            for_this_run.disabled.setdefault(op, {}).setdefault(library, f"{NOT_CHECKED} ({outcome.detail})")
    for op, libraries in for_this_run.disabled.items():
        for library, why in libraries.items():
            logger.warning("Not using %s on %s: %s. `sglang-amd doctor --model` checks it again.", op, library, why)
    _tune(machine, model, stored, gpu)
    return for_this_run


def findings_for_serving(
    machine: Machine, model: Model, gpu: int = 0, asked_backends: Mapping[str, str] | None = None
) -> Findings:
    """The plan's findings, after checking the routes that it says nothing of, and timing our GEMMs.

    A route whose check did not finish is disabled for this run only. `asked_backends` is by phase. It changes
    the findings that this process follows.
    """
    stored = plan.load(machine, model)
    if settings().skip_check:
        return stored.findings
    # The choice of an attention backend reads them.
    adopt(stored.findings)
    # Theirs first, since our GEMMs are timed only against a route that has passed.
    stored, outcomes = _check_libraries(machine, model, stored, gpu, asked_backends or {})
    return _check_ours(machine, model, stored, gpu, outcomes)


def findings_without_a_model(machine: Machine, gpu: int = 0, sites: list[Site] | None = None) -> Findings:
    """For a model that could not be described. Ours are checked at generic shapes, or at `sites` once it is built.

    AITER's do not serve: the attention backend and each layer's method are settled before the model's calls are known.
    """
    stored = plan.load(machine, Model(FALLBACK_SHAPES))
    if settings().skip_check:
        return stored.findings
    why = "the model could not be described"
    unknown = [] if no_aiter(machine) else [Outcome(Task(0, op, "", "aiter"), NOT_JUDGED, why) for op in _AITERS_OPS]
    model = dense_model(FALLBACK_SHAPES, machine) if sites is None else Model(FALLBACK_SHAPES, sites)
    found = _check_ours(machine, model, stored, gpu, unknown)
    passed = {op: [name for name in names if not _is_anothers(name)] for op, names in found.passed.items()}
    return msgspec.structs.replace(found, passed=passed)
