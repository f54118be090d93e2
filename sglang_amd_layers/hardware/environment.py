"""The installed software, and what is wrong with it."""

import os
import platform
import shutil
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from importlib import util
from pathlib import Path

import torch
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion

from ..settings import FLAG, switch
from .libraries import HOW_TO_INSTALL, installed_version, probe
from .machine import Machine
from .prerequisites import python_problem, target_problem, torch_problem, triton_problem
from .targets import COMPILED_TARGETS

# The releases whose source `tests/upstream` holds our hooks to.
SUPPORTED_SGLANG = "==1.0.1"
ALLOW_UNTESTED = "SGLANG_AMD_LAYERS_ALLOW_UNTESTED"
ENTRY_POINT = "amd_layers"
INSTALL_SGLANG = "pip install --no-deps sglang==1.0.1 xgrammar==0.2.9 compressed-tensors==0.18.0"
NO_DEVICE = (
    "This is a ROCm build of torch, but it sees no GPU. Check that you may open /dev/kfd and /dev/dri (groups render "
    "and video), and that HIP_VISIBLE_DEVICES does not hide the card."
)
GET_NINJA = "Run `pip install ninja`."


@dataclass(frozen=True)
class Item:
    name: str
    value: str
    status: str = "ok"
    """ok, warning, or error if it keeps the machine from serving."""
    fix: str = ""


def versions(machine: Machine) -> dict[str, str]:
    found = {name: installed_version(name) for name in ("sglang-amd-layers", "sglang", "triton", "transformers")}
    found |= {"python": platform.python_version(), "torch": str(torch.__version__), **machine.libraries}
    if machine.hardware.is_amd:
        found["rocm"] = torch.version.hip
    return {name: version for name, version in found.items() if version}


def find_hipcc() -> Path | None:
    """Where SGLang looks for it, which is not PATH."""
    path = Path(os.environ.get("ROCM_HOME") or os.environ.get("ROCM_PATH") or "/opt/rocm", "bin", "hipcc")
    return path if path.exists() else None


def find_ninja() -> str | None:
    """Also where pip puts it, which is not on PATH unless the environment is activated."""
    return shutil.which("ninja") or shutil.which("ninja", path=sysconfig.get_path("scripts"))


def needs_simple_protocol(machine: Machine, gpus: int) -> bool:
    """RCCL's other protocols are reported to hang between RDNA4 cards."""
    return gpus > 1 and machine.target.family == "RDNA4"


def triton_refusal(machine: Machine) -> str | None:
    version = installed_version("triton")
    return version and target_problem(version, machine.hardware.name)


def untested_sglang() -> str | None:
    version = installed_version("sglang")
    with suppress(InvalidVersion):
        if version is None or SpecifierSet(SUPPORTED_SGLANG).contains(version, prereleases=True):
            return None
    return (
        f"SGLang {version} is untested: this plugin hooks the internals of {SUPPORTED_SGLANG.lstrip('=')}, and may "
        f"give wrong numbers with another release. Run `{INSTALL_SGLANG}`."
    )


def sglang_problem() -> str | None:
    if installed_version("sglang") is None:
        return python_problem() or f"SGLang is not installed. Run `{INSTALL_SGLANG}`."
    if (why := untested_sglang()) and not switch(ALLOW_UNTESTED):
        return f"{why} To try it all the same, set {ALLOW_UNTESTED}=1, and run `sglang-amd validate`."
    return None


def shut_out_problem() -> str | None:
    """Whether SGLang's own variables would keep it from loading the plugin."""
    allowed = os.environ.get("SGLANG_PLUGINS", "")
    if allowed and ENTRY_POINT not in map(str.strip, allowed.split(",")):
        return f"SGLANG_PLUGINS={allowed} leaves this plugin out. Set SGLANG_PLUGINS={allowed},{ENTRY_POINT}."
    if os.environ.get("SGLANG_PLATFORM"):
        return f"With SGLANG_PLATFORM set, SGLang does not run the start-up step that {FLAG} needs. Unset it."
    return None


def _gpu(machine: Machine) -> Item:
    if not machine.hardware.is_gpu:
        if torch.version.hip:
            return Item("GPU", "none", "error", NO_DEVICE)
        fix = "SGLang will serve on the CPU. For an AMD GPU, install a ROCm build of torch from pytorch.org."
        return Item("GPU", "none", "warning", fix)
    value = f"{machine.device_name} ({machine.hardware.name}, {machine.hardware.compute_units} CUs)"
    if machine.target != machine.hardware:
        return Item(
            "GPU", f"{value}, routed as {machine.target.name}", "warning", "Results here say nothing of that target."
        )
    if machine.target.is_amd and machine.target.name not in COMPILED_TARGETS:
        return Item(
            "GPU", value, "warning", "Our kernels were not compiled for this target in advance; trust the checks below."
        )
    return Item("GPU", value)


def _rocm(machine: Machine) -> list[Item]:
    items = [Item("ROCm", str(torch.version.hip))]
    if override := os.environ.get("HSA_OVERRIDE_GFX_VERSION"):
        fix = (
            "Kernels are built for the target that this names, not for the real one. Unset it unless the GPU needs it."
        )
        items.append(Item("HSA_OVERRIDE_GFX_VERSION", override, "warning", fix))
    targets = [Machine.detect(f"cuda:{index}").target.name for index in range(torch.cuda.device_count())]
    if len(set(targets)) > 1:
        fix = "This report is of the first, and a server uses one kind. Pick the cards with HIP_VISIBLE_DEVICES."
        items.append(Item("Mixed GPUs", ", ".join(sorted(set(targets))), "warning", fix))
    if needs_simple_protocol(machine, targets.count(machine.target.name)):
        protocol = os.environ.get("NCCL_PROTO") or "Simple"
        fix = f"RCCL is reported to hang between {machine.target.name} cards. Unset it, and a server uses Simple."
        items.append(_judged("NCCL_PROTO", protocol, warning=None if protocol.lower() == "simple" else fix))
    if problem := probe("sgl_kernel").problem:
        items.append(
            Item(
                "sgl_kernel",
                problem,
                "warning",
                f"Dense models serve without it. For more, {HOW_TO_INSTALL['sgl_kernel']}.",
            )
        )
    if not find_hipcc():
        items.append(
            Item("hipcc", "not found", "warning", "Dense models serve without it. For more, install the ROCm SDK.")
        )
    if not find_ninja():
        items.append(Item("ninja", "not found", "warning", f"N-gram speculation needs it. {GET_NINJA}"))
    return items


def _library(label: str, name: str, machine: Machine, useful: bool) -> Item:
    if name in machine.libraries:
        return Item(label, machine.libraries[name])
    if not useful:
        return Item(label, f"not needed on {machine.target.name}")
    return Item(
        label, machine.unusable[name], "warning", f"Our kernels are used instead. To get it, {HOW_TO_INSTALL[name]}."
    )


def _judged(name: str, value: str, error: str | None = None, warning: str | None = None) -> Item:
    problem = error or warning
    return Item(name, value, "error" if error else "warning", problem) if problem else Item(name, value)


def survey(machine: Machine) -> list[Item]:
    found = versions(machine)
    triton = found.get("triton")
    items = [
        _gpu(machine),
        *(_rocm(machine) if torch.version.hip else [Item("ROCm", "none")]),
        _judged("torch", found["torch"], torch_problem(found["torch"])),
        _judged("Triton", triton or "unknown", triton_refusal(machine), triton and triton_problem(triton)),
        _judged("SGLang", found.get("sglang", "not installed"), sglang_problem(), untested_sglang()),
    ]
    fixes = {
        "torchvision": "Install it from the index that your torch came from.",
        "transformers": "Install this package's `runtime` extra.",
        "xgrammar": f"Run `{INSTALL_SGLANG}`.",
        "compressed_tensors": f"Run `{INSTALL_SGLANG}`.",
    }
    items += [Item(name, "not installed", "error", fix) for name, fix in fixes.items() if not util.find_spec(name)]
    items.append(_library("AITER", "aiter", machine, machine.target.suits_aiter))
    items.append(_library("FlashInfer", "flashinfer", machine, machine.target.family == "NVIDIA"))
    if problem := shut_out_problem():
        items.append(Item("Plugin loading", "blocked", "error", problem))
    return items
