import subprocess
import sys
import types

import pytest
import torch
import triton

from sglang_amd_layers import Machine
from sglang_amd_layers.errors import UserError
from sglang_amd_layers.hardware import machine
from sglang_amd_layers.hardware.environment import survey
from sglang_amd_layers.hardware.targets import card_memory_gib, target_named, target_typed
from sglang_amd_layers.settings import settings
from tests.servers import ON_THE_CPU


@pytest.mark.parametrize(
    "name, arch, family",
    [
        ("gfx942:sramecc+:xnack-", "gfx942", "CDNA3"),
        ("GFX90A", "gfx90a", "CDNA2"),
        ("mi300x", "gfx942", "CDNA3"),
        ("AMD Instinct MI355X", "gfx950", "CDNA4"),
        ("RX 7900 XTX", "gfx1100", "RDNA3"),
        ("Radeon RX7900xtx", "gfx1100", "RDNA3"),
        ("strix-halo", "gfx1151", "RDNA3.5"),
        ("gfx1201", "gfx1201", "RDNA4"),
        ("gfx1250", "gfx1250", "unknown"),
    ],
)
def test_d1_names_match_exactly(name, arch, family):
    assert (target_typed(name).name, target_typed(name).family) == (arch, family)


@pytest.mark.parametrize(
    "name, arch, gib",
    [
        ("AMD Radeon(TM) 8060S Graphics", "gfx1151", None),
        ("Ryzen AI Max+ 395", "gfx1151", None),
        ("AMD RYZEN AI MAX+ PRO 395 w/ Radeon 8060S", "gfx1151", None),
        ("AMD Radeon™ 780M Graphics", "gfx1103", None),
        ("MI355", "gfx950", 288),
        ("AMD Instinct MI300X VF", "gfx942", 192),
        ("AMD Instinct MI250X / MI250", "gfx90a", 64),
        ("MI250 128GB", "gfx90a", 64),
        ("MI50", "gfx906", None),
        ("MI50 32GB", "gfx906", 32),
        ("RX 6700 XT", "gfx1031", 12),
        ("rx6800m", "gfx1031", 12),
        ("9060 XT 16 GB", "gfx1200", 16),
        ("AMD Radeon AI PRO R9700", "gfx1201", 32),
        ("AMD Radeon PRO W7900 Dual Slot", "gfx1100", 48),
        ("Navi 31 [Radeon RX 7900 XT/7900 XTX/7900M]", "gfx1100", None),
        ("NVIDIA H100 80GB HBM3", "sm90", 80),
    ],
)
def test_cards_go_by_the_names_that_drivers_and_owners_give_them(name, arch, gib):
    assert (target_typed(name).name, card_memory_gib(name)) == (arch, gib)


def test_every_gfx103x_is_rdna2():
    assert {target_typed(f"gfx103{last}").family for last in range(7)} == {"RDNA2"}


@pytest.mark.parametrize("name", ["AMD Radeon Graphics", "RX 7600 XTX", "MI300X/MI355X", "16GB", ""])
def test_a_name_that_fits_no_one_target_is_not_guessed_at(name):
    with pytest.raises(UserError, match="Unknown GPU"):
        target_typed(name)


@pytest.mark.parametrize(
    "arch, gpus, protocol, shown",
    [
        ("gfx1201", 2, "", [("Simple", "ok")]),
        ("gfx1201", 2, "LL", [("LL", "warning")]),
        ("gfx1201", 1, "", []),
        ("gfx1100", 2, "", []),
    ],
)
def test_doctor_shows_rccls_protocol_between_rdna4_cards(monkeypatch, arch, gpus, protocol, shown):
    monkeypatch.setattr(machine, "_identify", lambda device: (target_named(arch), target_named(arch), "Radeon"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setenv("NCCL_PROTO", protocol)
    items = survey(Machine.detect("cuda:0"))
    assert [(item.value, item.status) for item in items if item.name == "NCCL_PROTO"] == shown


@pytest.mark.parametrize("typo, meant", [("gfx9422", "gfx942"), ("gxf1100", "gfx1100"), ("mi30x", "MI300X")])
def test_a_typo_gets_suggestions(typo, meant):
    with pytest.raises(UserError, match=f"Did you mean.*{meant}"):
        target_typed(typo)


def test_a_future_gpu_is_detected_as_unknown_and_not_refused():
    assert target_named("gfx1300").family == "unknown"


def test_d2_importing_asks_nothing_of_a_device_or_a_library():
    program = """
import sys, sglang_amd_layers.plugin, sglang_amd_layers.cli.main
assert "torch" not in sys.modules
import torch
torch.cuda.is_available = torch.cuda.get_device_properties = torch.cuda.current_device = None
from sglang_amd_layers import *
assert not {"aiter", "flashinfer", "sglang"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@ON_THE_CPU
def test_d3_each_device_has_its_own_target_and_doctor_warns(monkeypatch):
    archs, current = ["gfx1100", "gfx1036"], [0]

    class Device:
        def __init__(self, device):
            current[0] = device.index

        __enter__ = __exit__ = lambda *args: None

    cuda = {
        "device": Device,
        "device_count": lambda: 2,
        "get_device_properties": lambda device: types.SimpleNamespace(
            name="Radeon", gcnArchName=archs[device.index], multi_processor_count=48
        ),
    }
    for name, double in cuda.items():
        monkeypatch.setattr(torch.cuda, name, double)
    driver = types.SimpleNamespace(
        get_current_target=lambda: types.SimpleNamespace(backend="hip", arch=archs[current[0]], warp_size=32)
    )
    monkeypatch.setattr(triton.runtime, "driver", types.SimpleNamespace(active=driver))
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "11.0.0")
    discrete, integrated = Machine.detect("cuda:0"), Machine.detect("cuda:1")
    assert (discrete.target.name, discrete.hardware.compute_units, integrated.target.name) == ("gfx1100", 96, "gfx1036")
    assert {"Mixed GPUs", "HSA_OVERRIDE_GFX_VERSION"} <= {
        item.name for item in survey(discrete) if item.status == "warning"
    }


@pytest.mark.parametrize(
    "aiter, why", [(None, "not installed"), ("broken", "raised RuntimeError"), ("unrelated", "has no `rmsnorm2d_fwd`")]
)
def test_d6_an_unusable_aiter_is_explained(pretend, aiter, why):
    pretend("gfx942", aiter)
    assert why in Machine.detect().lacks("aiter")


def test_aiter_turned_off_is_not_used(pretend, monkeypatch):
    monkeypatch.setenv("SGLANG_USE_AITER", "0")
    pretend("gfx942", "strict")
    assert "SGLANG_USE_AITER is off" in Machine.detect().lacks("aiter")


def test_the_target_is_kept_apart_from_what_runs_the_kernels(pretend):
    real = machine.Machine.detect().hardware
    pretend("gfx950")
    assert (Machine.detect().target.name, Machine.detect().hardware) == ("gfx950", real)


def test_settings_take_any_case_and_refuse_nonsense(monkeypatch):
    monkeypatch.setenv("SGLANG_AMD_LAYERS_STOCK", "Norm, LM-head")
    assert {"norm", "lm_head", "linear"} & settings().hooks == {"linear"}
    for name, value in (("STRICT", "maybe"), ("PREFER", "linear=tritn")):
        settings.cache_clear()
        with monkeypatch.context() as patch, pytest.raises(UserError, match=f"SGLANG_AMD_LAYERS_{name}"):
            patch.setenv(f"SGLANG_AMD_LAYERS_{name}", value)
            settings()
