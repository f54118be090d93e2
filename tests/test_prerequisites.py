"""A Python, torch or Triton that will not do is named in one line, with the fix."""

import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

from sglang_amd_layers import Machine
from sglang_amd_layers.checks import environment
from tests.support import ROOT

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
    shutil.copy(ROOT / "pyproject.toml", clone)
    # With no pip in it, the script ends at its first install.
    venv.create(clone / ".venv", symlinks=True)
    result = run("bash", clone / "scripts" / "setup.sh", PYTHON=str(python))
    assert result.returncode == 1 and sum(line in one for one in (result.stdout + result.stderr).splitlines()) == 1
    assert ("No module named pip" in result.stderr) == goes_on
