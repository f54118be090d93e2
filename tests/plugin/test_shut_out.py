"""The plugin is asked for, and SGLang's own variables keep it from loading."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT, slow

PTH = "sglang_amd_layers.pth"
LAUNCH = ["-m", "sglang.launch_server", "--model-path", "dummy"]
ENGINE = ["-c", "import os; os.environ['SGLANG_AMD_LAYERS'] = '1'; import sglang; sglang.Engine(model_path='dummy')"]
LOADER = ["-c", "import sglang.srt.plugins"]
ON = {"SGLANG_AMD_LAYERS": "1"}


def built(folder, step):
    """The .pth file of the wheel that this step of the build gives."""
    shutil.copytree(ROOT / "sglang_amd_layers", folder / "sglang_amd_layers")
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    subprocess.run([sys.executable, "-c", f"from setuptools.build_meta import *; {step}('.')"], cwd=folder, check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        return wheel.read(PTH)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder whose .pth Python runs as it starts, like those of site-packages."""
    folder = tmp_path_factory.mktemp("site")
    (folder / PTH).write_bytes(built(tmp_path_factory.mktemp("source"), "build_wheel"))
    (folder / "sitecustomize.py").write_text(f"import site; site.addsitedir({str(folder)!r})")
    return folder


def python(site, words, variables):
    env = os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{ROOT}"} | variables
    return subprocess.run([sys.executable, *words], env=env, capture_output=True, text=True)


@pytest.mark.full
def test_an_editable_install_has_the_same_file(site, tmp_path):
    assert built(tmp_path, "build_editable") == (site / PTH).read_bytes()


@pytest.mark.parametrize(
    "words, variables, fix",
    [
        (LAUNCH, ON | {"SGLANG_PLUGINS": "other"}, "Set SGLANG_PLUGINS=other,amd_layers"),
        slow([*LAUNCH, "--amd-layers"], {"SGLANG_PLUGINS": "other"}, "Set SGLANG_PLUGINS=other,amd_layers"),
        slow(LAUNCH, ON | {"SGLANG_PLATFORM": "other"}, "Unset it"),
        slow(ENGINE, {"SGLANG_PLUGINS": "other"}, "Set SGLANG_PLUGINS=other,amd_layers"),
    ],
)
def test_sglang_stops_and_names_the_fix(site, words, variables, fix):
    result = python(site, words, variables)
    assert result.returncode == 1 and fix in result.stderr.splitlines()[-1] and "Traceback" not in result.stderr


@pytest.mark.full
@pytest.mark.parametrize("variables", [{"SGLANG_PLUGINS": "other"}, ON | {"SGLANG_PLUGINS": "other, amd_layers"}])
def test_sglang_goes_on_if_the_plugin_is_listed_or_not_asked_for(site, variables):
    assert python(site, LOADER, variables).returncode == 0


def test_other_programs_import_nothing_of_ours(site):
    program = ["-c", "import sys; print(*(name for name in sys.modules if name.startswith('sglang')))"]
    assert python(site, program, ON).stdout.split() == []
    watching = python(site, program, {"SGLANG_PLUGINS": "other"}).stdout.split()
    assert watching == ["sglang_amd_layers", "sglang_amd_layers.shut_out"]
