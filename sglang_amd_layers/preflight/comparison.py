"""Has a config compared with transformers in a child process, and keeps the result in the model's plan."""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from ..agreement.coverage import digest, known_of, versions
from ..agreement.miniature import Config
from ..agreement.result import AGREES, DIFFERS, DUE, NOT_COMPARED, Agreement
from ..checks import plan
from ..hardware.machine import Machine
from ..settings import DESCRIBING, ENABLE, SKIP_COMPARISON, switch
from ..utils.processes import supervised
from .description import Description

logger = logging.getLogger(__name__)

COMMAND = (sys.executable, "-P", "-m", "sglang_amd_layers.plugin.dry_run.comparer")
_PACKAGE = Path(__file__).parents[1]


def key_of(config: str) -> str:
    """A result is void once either library changes, or what mends and compares them."""
    sources = sorted([*_PACKAGE.glob("agreement/*.py"), *_PACKAGE.glob("fixes/architectures/*.py")])
    return digest([json.loads(config), versions(), [source.read_text() for source in sources]])


def environment() -> dict[str, str]:
    """On one core, so that it takes nothing from a GPU that is loading, and with none of a user's switches."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("SGLANG_", "SGL_"))}
    return inherited | {
        ENABLE: "1", DESCRIBING: "1", "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1",
        "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo",
    }  # fmt: skip


def with_what_is_known(description: Description, config: Config, machine: Machine) -> Description:
    """From the sweep, or from a comparison on this machine. It runs nothing."""
    found = known_of(config)
    if found.status == AGREES or found.why == DUE:
        description = replace(description, config=json.dumps(config))
    if description.config and description.model and machine.device_name:
        stored = plan.load(machine, description.model).comparisons.get(key_of(description.config))
        found = stored if stored and (found.why == DUE or stored.status == DIFFERS) else found
    return with_agreement(description, found)


def with_agreement(description: Description, found: Agreement) -> Description:
    verdict = replace(description.verdict, agreement=found)
    if found.status == DIFFERS and not switch(SKIP_COMPARISON):
        verdict = replace(verdict, starts=False, why=[found.sentence])
    return replace(description, verdict=verdict)


@contextmanager
def comparing(description: Description, machine: Machine) -> Iterator[Callable[[float], Agreement]]:
    """Starts at once. Yields what waits, for so many seconds at most, and keeps the result."""
    config, model = description.config, description.model
    assert config and model

    def wait(seconds: float) -> Agreement:
        try:
            reply, _ = child.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            found = Agreement(NOT_COMPARED, "it took too long. `sglang-amd doctor --model` gives it more time")
        else:
            stopped = Agreement(NOT_COMPARED, f"the comparison stopped with exit code {child.returncode}")
            found = msgspec.json.decode(reply, type=Agreement) if reply else stopped
        logger.debug("%s", log.read_text(errors="replace"))
        known = description.verdict.agreement
        if known and known.is_settled and not found.is_settled:
            return known
        with plan.editing(machine, model) as stored:
            stored.comparisons[key_of(config)] = found
        return found

    with TemporaryDirectory() as scratch:
        request, log = Path(scratch, "config.json"), Path(scratch, "log")
        request.write_text(config)
        with (
            request.open() as stdin,
            log.open("w") as stderr,
            supervised(
                COMMAND, env=environment() | {"TMPDIR": scratch}, stdin=stdin, stdout=subprocess.PIPE, stderr=stderr
            ) as child,
        ):
            yield wait
