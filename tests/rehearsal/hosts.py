"""Hosts as people have them. Each function gives the variables that add one trait to the simulated GPU."""

import os
from pathlib import Path

from tests.support import ROOT

QWEN3_8B = str(ROOT / "benchmark" / "qwen3-8b")
VLLM = ROOT / "tests" / "rehearsal" / "image"
_AGENT = """*******
Agent {number}
*******
  Name:                    {arch}
  Device Type:             GPU
  Pool Info:
    Pool 1
      Segment:                 GLOBAL; FLAGS: COARSE GRAINED
      Size:                    {kib}({kib:#x}) KB
"""


def system_rocm(folder, **gib_by_arch):
    """A `rocminfo` that lists these GPUs, a hipcc that can build nothing, and no ninja on PATH."""
    tools = Path(folder, "bin")
    tools.mkdir(parents=True)
    agents = enumerate(gib_by_arch.items(), 2)
    listing = "".join(_AGENT.format(number=number, arch=arch, kib=int(gib * 2**20)) for number, (arch, gib) in agents)
    for name, script in {"rocminfo": f"cat <<'END'\n{listing}END", "hipcc": 'touch "$0.ran"; exit 1'}.items():
        (tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (tools / name).chmod(0o755)
    for program in (program for place in os.get_exec_path() for program in Path(place).glob("*")):
        if program.name != "ninja" and not os.path.lexists(tools / program.name):
            (tools / program.name).symlink_to(program.absolute())
    return {"ROCM_HOME": str(folder), "PATH": str(tools)}


def beside(index, arch):
    """An integrated GPU of 512 MiB at this index. Only a host with no real GPU can have it."""
    return {"REHEARSE_INTEGRATED_GPU": f"{index}:{arch}"}


def shared_memory(gpu_gib, host_gib, host_free_gib, carved_out_gib=None, sysfs=None):
    """Strix Halo. With `sysfs`, a folder, the driver also tells how much the firmware set aside."""
    variables = {"REHEARSE_MEMORY_GIB": str(gpu_gib), "REHEARSE_HOST_GIB": f"{host_gib}:{host_free_gib}"}
    if sysfs:
        (sysfs / "0000:c5:00.0").mkdir(parents=True)
        (sysfs / "0000:c5:00.0" / "mem_info_vram_total").write_text(f"{int(carved_out_gib * 2**30)}\n")
        variables["REHEARSE_PCI_DEVICES"] = str(sysfs)
    return variables
