"""A Python, torch or Triton that will not do is named in one line, with the fix."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

from sglang_amd_layers import Machine
from sglang_amd_layers.hardware import environment, targets
from sglang_amd_layers.hardware.prerequisites import target_problem
from tests.servers import NO_INTERPRETER, cli
from tests.support import ROOT, doubled

PYTHON_3_14 = "import sys; sys.version_info = (3, 14, 0, 'final', 0)\n"


def python_without(folder, *absent):
    """An environment with all of this one's packages but those, and its site-packages."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name.partition("-")[0] not in absent:
            (packages / entry.name).symlink_to(entry)
    return folder / "bin" / "python", packages


def install(packages, name, version, code=""):
    (packages / f"{name}.py").write_text(f"__version__ = {version!r}\n{code}")
    (packages / f"{name}-{version}.dist-info").mkdir()
    (packages / f"{name}-{version}.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


def run(*command, **variables):
    env = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    return subprocess.run(command, env=env, capture_output=True, text=True)


@pytest.mark.parametrize("words", [["doctor"], ["explain", "--model", "x"], ["serve", "x"], ["validate", "x"]], ids=str)
def test_a_command_without_torch(tmp_path, words):
    python, _ = python_without(tmp_path, "torch")
    result = run(python, "-m", "sglang_amd_layers.cli", *words)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and line.startswith("error: torch is not installed. Install a ROCm build")


def test_a_torch_whose_libraries_are_missing(tmp_path):
    python, packages = python_without(tmp_path, "torch")
    install(packages, "torch", "2.11.0", "raise OSError('libamdhip64.so: cannot open shared object file')")
    (line,) = run(python, "-m", "sglang_amd_layers.cli", "doctor").stderr.splitlines()
    assert line.startswith("error: torch cannot be imported (libamdhip64.so")


@pytest.mark.parametrize(
    "torch_version, triton, statuses",
    [("2.9.1+rocm6.4", "3.5.1", ["error", "warning"]), ("2.10.0a0+git1", "3.6.0+rocm7.2", ["ok", "ok"])],
)
def test_doctor_judges_torch_and_triton(monkeypatch, torch_version, triton, statuses):
    installed = environment.installed_version
    monkeypatch.setattr(torch, "__version__", torch_version)
    monkeypatch.setattr(environment, "installed_version", lambda name: triton if name == "triton" else installed(name))
    items = [item for item in environment.survey(Machine.detect()) if item.name in ("torch", "Triton")]
    assert [item.status for item in items] == statuses
    assert all("torch 2.10 or newer" in item.fix for item in items if item.status != "ok")


@pytest.mark.parametrize(
    "triton, arch, fix",
    [
        ("3.9.0", "gfx1030", "torch 2.14"), ("3.10.0+rocm7.3", "gfx1010", "torch 2.14"), ("3.8.0", "gfx1036", None),
        ("3.7.1", "gfx906", "torch 2.14"), ("3.8.0", "gfx906", None), ("3.6.0", "gfx900", "another GPU"),
        ("3.9.0", "gfx90c", "another GPU"), ("3.9.0", "gfx90a", None), ("3.9.0", "gfx1100", None),
    ],
)  # fmt: skip
def test_doctor_knows_which_triton_builds_for_which_card(monkeypatch, triton, arch, fix):
    installed = environment.installed_version
    monkeypatch.setattr(environment, "installed_version", lambda name: triton if name == "triton" else installed(name))
    (item,) = (item for item in environment.survey(Machine.for_arch(arch)) if item.name == "Triton")
    assert item.status == ("error" if fix else "ok") and (fix or "") in item.fix


BUILD_FOR_EACH = """
import os, sys, triton, triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def normalize(x):
    values = tl.load(x + tl.arange(0, 256))
    tl.store(x + tl.arange(0, 256), values / tl.sum(values))

for arch in sys.argv[1:]:
    if not os.fork():
        target = GPUTarget("hip", arch, 64 if len(arch) == 6 else 32)
        triton.compile(triton.compiler.ASTSource(normalize, {"x": "*fp32"}), target=target)
        os._exit(0)
    print(os.wait()[1] == 0, flush=True)
"""


@pytest.mark.full
def test_what_is_said_of_each_card_is_true_of_the_installed_compiler(tmp_path):
    archs = [*targets.AMD_TARGETS, *targets._PORTABLE_TARGETS]
    (script := tmp_path / "build.py").write_text(BUILD_FOR_EACH)
    built = run(sys.executable, script, *archs, **NO_INTERPRETER).stdout.split()
    version = environment.installed_version("triton")
    assert dict(zip(archs, built, strict=True)) == {arch: str(not target_problem(version, arch)) for arch in archs}


def claiming(folder, name, version):
    """The variables of a process in which that version seems to be installed."""
    (folder / f"{name}-{version}.dist-info").mkdir()
    (folder / f"{name}-{version}.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    return {"PYTHONPATH": os.pathsep.join([str(folder), doubled()["PYTHONPATH"]])}


@pytest.mark.full
def test_the_verdict_refuses_a_card_that_triton_has_dropped(tmp_path):
    flags = "--arch", "RX 6800", "--dry-run"
    result = cli("serve", ROOT / "benchmark" / "qwen3-8b", *flags, env=claiming(tmp_path, "triton", "3.9.0"))
    assert result.returncode == 2 and "will not start" in result.stdout and "torch 2.14" in result.stderr


@pytest.mark.parametrize("version", ["1.0.0", "1.0.9", "1.0.2rc1", "1.0.1rc1", "1.0.1.post1", "1.1.0", "nightly"])
def test_an_untested_sglang_is_admitted_only_by_its_variable(monkeypatch, version):
    def status():
        return next(item.status for item in environment.survey(Machine.detect()) if item.name == "SGLang")

    assert status() == "ok"
    installed = environment.installed_version
    monkeypatch.setattr(environment, "installed_version", lambda name: version if name == "sglang" else installed(name))
    assert status() == "error" and f"{environment.ALLOW_UNTESTED}=1" in environment.sglang_problem()
    monkeypatch.setenv(environment.ALLOW_UNTESTED, "1")
    assert status() == "warning" and environment.sglang_problem() is None


@pytest.mark.full
def test_the_server_stops_at_an_untested_sglang(tmp_path):
    command = sys.executable, "-m", "sglang.launch_server", "--amd-layers", "--help"
    variables = claiming(tmp_path, "sglang", "1.0.9")
    refused = run(*command, **variables)
    assert refused.returncode == 1 and "SGLang 1.0.9 is untested" in refused.stderr
    assert run(*command, **variables, **{environment.ALLOW_UNTESTED: "1"}).returncode == 0


def test_doctor_blames_a_python_that_has_no_sglang(monkeypatch):
    machine = Machine.detect()
    monkeypatch.setattr(environment, "installed_version", lambda name: None)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    monkeypatch.setattr("sys.version_info", (3, 14, 0))
    (item,) = (item for item in environment.survey(machine) if item.name == "SGLang")
    assert item.status == "error" and "Use Python 3.11, 3.12 or 3.13" in item.fix


@pytest.mark.parametrize(
    "site, versions, line, goes_on",
    [
        (PYTHON_3_14, None, "SGLang has no package for Python 3.14", False),
        ("", ("2.9.1+rocm6.4", "3.5.1"), "torch 2.9.1+rocm6.4 is too old. Install", False),
        ("", ("2.10.0+rocm7.0", "3.5.1"), "Triton 3.5.1 spills", True),
        ("", None, "has no ROCm torch", True),
    ],
    ids=["Python 3.14", "torch 2.9", "Triton 3.5", "no torch"],
)
def test_setup_says_so_before_it_installs_anything(tmp_path, site, versions, line, goes_on):
    python, packages = python_without(tmp_path / "host", "torch", "triton", "sglang", "pip")
    (packages / "python_version.pth").write_text(site)
    if versions:
        install(packages, "torch", versions[0], "class version: hip = '7.0'")
        install(packages, "triton", versions[1])
    clone = tmp_path / "clone"
    shutil.copytree(ROOT / "scripts", clone / "scripts")
    for name in ("pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, clone)
    # With no pip in it, the script ends at its first install.
    venv.create(clone / ".venv", symlinks=True)
    result = run("bash", clone / "scripts" / "setup.sh", PYTHON=str(python))
    assert result.returncode == 1 and sum(line in one for one in (result.stdout + result.stderr).splitlines()) == 1
    assert ("No module named pip" in result.stderr) == goes_on
