"""A launcher that is killed just after it has started its children, while they are still importing SGLang."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from sglang_amd_layers.server.launch import launch_command
from sglang_amd_layers.utils.processes import supervised
from tests import checkpoints
from tests.servers import NO_INTERPRETER, ON_THE_CPU, free_port, unrepaired

pytestmark = [ON_THE_CPU, pytest.mark.full]


def command_lines(processes):
    lines = {}
    for process in processes:
        with suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                lines[process] = " ".join(process.cmdline())
    return lines


def survivors(command, env, stop, child="spawn_main", count=2):
    """Their command lines, three seconds after the launcher was stopped with `count` such children."""
    command, env = [*command, "--port", str(free_port())], os.environ | NO_INTERPRETER | env
    with supervised(command, env=env, stdout=subprocess.DEVNULL) as launcher:
        started = {}
        while sum(child in line for line in started.values()) < count:
            assert launcher.poll() is None
            time.sleep(0.05)
            started = command_lines(psutil.Process(launcher.pid).children(recursive=True))
        launcher.send_signal(stop)
        launcher.wait(30)
        time.sleep(3)
        return list(command_lines(started).values())


def test_sigterm_of_sglangs_launcher_leaves_nothing(tmp_path):
    assert survivors(launch_command(checkpoints.seeded(tmp_path), []), {}, signal.SIGTERM) == []


@pytest.mark.parametrize("child, count", [("dry_run.describer", 1), ("spawn_main", 2)], ids=["describing", "starting"])
def test_sigkill_of_serve_leaves_nothing(tmp_path, child, count):
    command = [sys.executable, "-m", "sglang_amd_layers.cli", "serve", checkpoints.seeded(tmp_path)]
    assert survivors(command, {}, signal.SIGKILL, child, count) == []


def test_without_the_hook_sglangs_children_still_live_on(tmp_path):
    left = survivors(*unrepaired("BaseProcess.start", checkpoints.seeded(tmp_path)), signal.SIGKILL)
    assert any("spawn_main" in line or "sglang::" in line for line in left)
