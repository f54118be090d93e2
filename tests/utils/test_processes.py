"""Nothing that a command started outlives it, even if it is killed outright."""

import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

# As a launcher, ninja and a nested check do: a plain child, one in its own group, one in its own session, an orphan.
SPAWNER = """
import os, subprocess, sys, time
held = open(os.environ["PIPE"], "w")
options = {}, {"process_group": 0}, {"start_new_session": True}
pids = [subprocess.Popen(["sleep", "600"], stdout=held, **option).pid for option in options]
orphan = subprocess.check_output(["sh", "-c", f"sleep 600 >{held.name} & echo $!"])
print(os.getpid(), *pids, int(orphan), file=held, flush=True)
time.sleep(600)
"""
STARTERS = {
    "server": """
from sglang_amd_layers.server.launch import running
with running([sys.executable, "-m", "spawner"], Path("server.log")):
    pass
""",
    "adopted": """
import subprocess
from sglang_amd_layers.utils.processes import adopting
with adopting():
    child = subprocess.Popen([sys.executable, "-m", "spawner"])
child.wait()
""",
    "check": """
from sglang_amd_layers.checks import runner
runner.__package__ = "spawning"
with runner._child(None, runner.Timeouts(), float("inf")) as child:
    child.reply(600)
""",
    "description": """
from sglang_amd_layers import Machine
from sglang_amd_layers.preflight import ask, description
ask._CHILD = "spawner"
ask._run_child(description.Request("model", Machine.for_arch("gfx1100")))
""",
}


@pytest.mark.parametrize(
    "starter", ["server", "adopted", *(pytest.param(name, marks=pytest.mark.full) for name in [*STARTERS][2:])]
)
def test_sigkill_of_a_command_leaves_no_descendant(tmp_path, starter):
    (tmp_path / "spawning").mkdir()
    for name in ("spawner.py", "spawning/worker.py"):
        (tmp_path / name).write_text(SPAWNER)
    os.mkfifo(tmp_path / "pipe")
    env = os.environ | {"PIPE": str(tmp_path / "pipe"), "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    program = f"import sys\nfrom pathlib import Path\n{STARTERS[starter]}"
    with (
        subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, env=env) as command,
        os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe,
    ):
        while not select.select([pipe], [], [], 0.5)[0]:
            assert command.poll() is None
        os.set_blocking(pipe.fileno(), True)
        pids = list(map(int, pipe.readline().split()))
        command.kill()
        # The pipe ends when its last holder has died. The limit only keeps a failure from hanging.
        all_died = bool(select.select([pipe], [], [], 60)[0])
        for pid in () if all_died else pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    assert all_died and len(pids) == 5
