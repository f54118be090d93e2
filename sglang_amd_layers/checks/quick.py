"""The check before serving, so that no kernel of ours runs unchecked on a GPU."""

import copy
import logging
import time

from ..machine import Machine
from ..routing import Findings
from ..settings import SKIP_CHECK, settings
from . import plan
from .model import Model, ModelShapes
from .runner import Patience, Task, run_checks, tasks_for, verdicts
from .worker import NOT_JUDGED

logger = logging.getLogger(__name__)

_PATIENCE = Patience(task=45, total=55)


def _is_due(task: Task, stored: plan.Plan) -> bool:
    op, library = task.subject
    if library != "triton" or task.site is None or library in stored.findings.barred.get(op, ()):
        return False
    return library not in stored.findings.passed.get(op, ()) or task.site not in stored.checked


def findings_for_serving(machine: Machine, shapes: Model | ModelShapes, gpu: int = 0) -> Findings:
    """The plan's findings, after checking those of our kernels that it says nothing of.

    AITER is left to `doctor`: its first build takes minutes, and stopping one can leave its lock behind.
    """
    if settings().skip_check:
        return plan.load(machine, shapes).findings
    with plan.editing(machine, shapes) as stored:
        known = stored.findings
        tasks = [task for task in tasks_for(shapes, machine) if _is_due(task, stored)]
        if not tasks:
            return known
        logger.info(
            "Checking our kernels on %s, once for this model. %s=1 skips this.", machine.device_name, SKIP_CHECK
        )
        started = time.monotonic()
        # One op at a time, so that running out of time still settles most of them.
        outcomes = run_checks(shapes, sorted(tasks, key=lambda task: task.op), _PATIENCE, gpu)
        stored.record(outcomes)
    logger.info("Checked %d calls in %.0f s.", len(outcomes), time.monotonic() - started)
    for_this_run = copy.deepcopy(known)
    for (op, library), outcome in verdicts(outcomes).items():
        if outcome.status == NOT_JUDGED:
            for_this_run.barred.setdefault(op, {})[library] = (
                f"not checked yet ({outcome.detail}); run `sglang-amd doctor --model`"
            )
        if why := for_this_run.barred.get(op, {}).get(library):
            logger.warning("Not using our %s kernel: %s", op, why)
    return for_this_run
