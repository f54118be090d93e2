"""`sglang-amd report`, and the rest of the product from a wheel."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from sglang_amd_layers.cli.report import as_markdown
from sglang_amd_layers.ops import all_ops
from tests import checkpoints
from tests.released.stored import assert_keeps_the_format
from tests.servers import NO_INTERPRETER, ON_THE_CPU, cli, serve, simulated_gpu
from tests.support import ROOT, doubled


def report(folder, *flags, env):
    result = cli("report", "--output", folder, "--json", *flags, env=env, cwd=folder.parent)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == json.loads((folder / "report.json").read_text())
    return json.loads(result.stdout), (folder / "report.md").read_text()


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """A folder with the package, as pip installs it from a wheel."""
    folder = tmp_path_factory.mktemp("wheel")
    shutil.copytree(ROOT / "sglang_amd_layers", folder / "source" / "sglang_amd_layers")
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")
    # A GPU host may be offline.
    isolation = ["--no-build-isolation"] if os.environ.get("PIP_NO_INDEX") else []
    install = "install", "--quiet", "--no-deps", *isolation, "--target", folder / "site", folder / "source"
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return folder / "site"


def from_the_wheel(wheel, env, cwd):
    env = env | {"PYTHONPATH": f"{wheel}{os.pathsep}{env['PYTHONPATH']}"}
    where = [sys.executable, "-c", "import sglang_amd_layers as ours; print(ours.__file__)"]
    assert subprocess.check_output(where, env=os.environ | env, cwd=cwd, text=True).startswith(str(wheel))
    return env


@ON_THE_CPU
def test_a_report_tells_of_faults_but_not_of_its_owner(tmp_path):
    model = checkpoints.seeded(tmp_path / "ada" / "my_model_")
    private = {"HOME": str(tmp_path / "ada"), "LOGNAME": "ada", "HF_TOKEN": "hf_abcdefgh"}
    env = doubled(PLANTED_FAULT="a talkative error", **NO_INTERPRETER, **private)
    found, markdown = report(tmp_path / "out", "--model", model, env=env)
    assert_keeps_the_format("doctor", found["doctor"])
    assert (found["model"], found["conclusion"]) == ("my_model_", "This machine cannot serve.")
    assert r"| rms_norm | torch | failed | OSError: &lt;b&gt; \| \~/x /tmp/of_USER \*\*\*, on " in markdown
    assert not [word for word in ("ada", "hf_abcdefgh", str(tmp_path)) if word in markdown + json.dumps(found)]
    assert found["timings"] == [] and "Nothing was timed" in markdown


@ON_THE_CPU
def test_out_of_time_it_still_writes_and_passes_nothing(tmp_path):
    found, markdown = report(tmp_path / "out", "--time-limit", 1, env=NO_INTERPRETER)
    assert {row["status"] for row in found["doctor"]["routes"]} == {"not judged"}
    assert "could not be judged" in markdown and "raise --time-limit" in markdown

    times = {"triton_dequantized": 9.0, "triton": 4.0, "stock": 8.0, "stock_lean": 7.0}
    row = {"layer": "a", "op": "b", "rows": 1, "bytes": 3000, "microseconds": times, "not_timed": {"aiter": "hung"}}
    markdown = as_markdown(found | {"bytes_per_second": 1e9, "timings": [row]})
    assert "| a | b | 1 | 4.0 | 7.0 |  |  |  | 3.0 |" in markdown and "Not timed: b on aiter: hung" in markdown


@ON_THE_CPU
@pytest.mark.full
def test_a_wheel_reports_and_serves_outside_the_checkout(wheel, tmp_path, monkeypatch):
    env, model = from_the_wheel(wheel, doubled(**NO_INTERPRETER), tmp_path), checkpoints.seeded(tmp_path / "model")
    assert report(tmp_path / "out", env=env)[0]["conclusion"] == "This machine can serve."
    monkeypatch.chdir(tmp_path)
    command = [str(wheel / "bin" / "sglang-amd"), "serve", model, "--enable-metrics", "--api-key", "sk-of-a-wheel"]
    with serve(model, log=tmp_path / "server.log", env=env, command=command) as server:
        asked = cli("routes", "--port", server.url.rpartition(":")[2], "--api-key", "sk-of-a-wheel", env=env)
    assert asked.returncode == 0 and "rms_norm" in asked.stdout


@pytest.mark.gpu
@pytest.mark.full
def test_on_a_gpu_a_wheel_times_every_op(wheel, tmp_path):
    env = from_the_wheel(wheel, simulated_gpu("gfx1100", REHEARSE_ENFORCE_MEMORY="1"), tmp_path)
    found, markdown = report(tmp_path / "out", env=env)
    print(found["seconds"], markdown)
    assert found["conclusion"] == "This machine can serve." and not found["notes"]
    ours = {row["op"] for row in found["timings"] if "triton" in row["microseconds"]}
    # The LM head is judged as a linear layer, and the delta rule has no kernel of ours.
    assert ours == all_ops().keys() - {"lm_head", "delta_rule"}
    for row in found["timings"]:
        assert row["bytes"] and not row["not_timed"]
        assert row["microseconds"].keys() & {"torch", "stock"} or row["layer"] == "MoE experts in 4 bits"


@pytest.mark.gpu
@pytest.mark.full
def test_aiter_is_timed_where_it_passed(tmp_path):
    model = checkpoints.seeded(tmp_path / "model")
    env = simulated_gpu("gfx950", "strict", AITER_DOUBLE_FAULT="rmsnorm:wrong")
    found, markdown = report(tmp_path / "out", "--model", model, env=env)
    print(found["seconds"], markdown)
    timed = {row["op"] for row in found["timings"] if "aiter" in row["microseconds"]}
    assert "linear" in timed and "rms_norm" not in timed and "| rms_norm | aiter | barred |" in markdown
