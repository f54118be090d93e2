import os
import sys

# Tests run side by side, and OpenMP threads that spin for a busy core made servers ten times slower.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support import DOUBLES, doubled

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    # Triton reads this when a kernel is defined, so it must be set before the package is imported.
    os.environ["TRITON_INTERPRET"] = "1"
# For the processes that tests start. A test of GPU memory turns it off, since late collections change what it measures.
os.environ.update(doubled(COLLECT_RARELY="1"))
# Each server has a fresh cache, and would compare its config anew. tests/agreement turns that on again.
os.environ["SGLANG_AMD_LAYERS_SKIP_COMPARISON"] = "1"

from sglang_amd_layers import settings as package_settings
from sglang_amd_layers.hardware import libraries, machine
from sglang_amd_layers.hardware.targets import target_named
from sglang_amd_layers.preflight import ask
from sglang_amd_layers.routing import op as routing
from tests.describer import Describers

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slow tests")


def pytest_collection_modifyitems(items):
    """The longest files first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.parent.name not in ("kernels", "mutation", "serving"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("full") and not item.config.getoption("--full"):
        pytest.skip("slow: run scripts/test.sh --full")


CACHED = (machine._detect, libraries.probe, package_settings.settings)


def forget_the_machine():
    for cached in CACHED:
        cached.cache_clear()
    routing.adopt(routing.Findings())
    for op in routing.OPS.values():
        op.planned = None


@pytest.fixture(autouse=True)
def clean_slate(tmp_path_factory, monkeypatch):
    monkeypatch.setenv(package_settings.CACHE, str(tmp_path_factory.mktemp("cache")))
    torch.manual_seed(0)
    forget_the_machine()
    yield
    forget_the_machine()


@pytest.fixture(autouse=True)
def within_its_gpu_memory(request):
    """A test marked `gpu(gib=N)` is skipped on a card with less free, and fails on any if it takes more."""
    if not (gib := next((mark.kwargs.get("gib") for mark in request.node.iter_markers("gpu")), None)):
        yield
        return
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gib * 2**30:
        pytest.skip(f"needs {gib} GiB of free GPU memory")
    torch.cuda.reset_peak_memory_stats()
    yield
    torch.cuda.empty_cache()
    assert torch.cuda.max_memory_allocated() <= gib * 2**30


@pytest.fixture(scope="session")
def describers():
    with Describers() as running:
        yield running


@pytest.fixture
def forked_describer(describers, monkeypatch):
    """For commands that run in the test's own process."""
    monkeypatch.setattr(ask, "_run_child", describers)


@pytest.fixture
def pretend(monkeypatch):
    """Makes the test device report an AMD target, with one of the AITER doubles or none."""
    identify = machine._identify

    def as_target(arch, aiter=None):
        monkeypatch.setattr(machine, "_identify", lambda device: (target_named(arch), *identify(device)[1:]))
        for name in [name for name in sys.modules if name.partition(".")[0] == "aiter"]:
            monkeypatch.delitem(sys.modules, name)
        if aiter:
            monkeypatch.setenv("AITER_DOUBLE_ARCH", arch)
            monkeypatch.syspath_prepend(DOUBLES / aiter)
        forget_the_machine()
        return __import__("aiter") if aiter == "strict" else None

    meta_path = list(sys.meta_path)
    yield as_target
    sys.meta_path[:] = meta_path
    for name in [name for name in sys.modules if name.partition(".")[0] == "aiter"]:
        del sys.modules[name]
