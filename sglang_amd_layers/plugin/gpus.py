"""Which of the host's GPUs a server uses, and how much memory they can give."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from ..errors import UserError
from ..hardware.machine import GPU_IN_USE, Machine, missing_gpu
from ..server.flags import FlagParser

_PCI_DEVICES = Path("/sys/bus/pci/devices")

in_use: list[int] = []
"""Those of this host's ranks, once the launcher has read its arguments."""


def _first() -> int:
    """Known before SGLang is imported: the launcher hands it down, and has it on its command line."""
    parser = FlagParser()
    parser.add_argument("--base-gpu-id", type=int, default=0)
    with suppress(UserError):
        return int(os.environ.get(GPU_IN_USE) or parser.parse_known_args(sys.argv[1:])[0].base_gpu_id)
    return 0


def enter_first() -> None:
    """A rank moves on to its own GPU later, which `refusal` has made sure is of the same kind."""
    gpu = _first()
    if not gpu or missing_gpu(gpu):
        return
    torch.cuda.set_device(gpu)
    if Machine.detect().target.name != Machine.detect("cuda:0").target.name:
        # SGLang picks its FP8 format and its kernels by asking about GPU 0, whichever it serves on.
        properties = torch.cuda.get_device_properties
        vars(torch.cuda)["get_device_properties"] = lambda device=None: properties(gpu if device == 0 else device)


def of_ranks(args: Any) -> list[int]:
    from sglang.srt.utils.device import local_worker_gpu_id

    if min(args.nnodes, args.pp_size) < 1:
        return []  # SGLang refuses these itself.
    stages = max(1, args.pp_size // args.nnodes)
    ranks = max(1, args.tp_size // max(1, args.nnodes // args.pp_size))
    # Under the older spelling of attention DP, the replicas share the ranks.
    replicas = 1 if getattr(args, "enable_dp_attention", False) else args.dp_size
    stride = args.tp_size * args.pp_size * args.gpu_id_step
    gpus = {
        local_worker_gpu_id(args.base_gpu_id, args.gpu_id_step, ranks, rank, stage, stages, replica * stride)
        for replica in range(replicas)
        for stage in range(stages)
        for rank in range(ranks)
    }
    return sorted(gpu for gpu in gpus if not missing_gpu(gpu))


def refusal(args: Any) -> str | None:
    if why := missing_gpu(args.base_gpu_id):
        return why
    targets = {gpu: Machine.detect(f"cuda:{gpu}").target.name for gpu in of_ranks(args)}
    if len(set(targets.values())) > 1 and torch.version.hip:
        listed = ", ".join(f"GPU {gpu} is {target}" for gpu, target in targets.items())
        return f"A server's GPUs must be of one kind, but {listed}. Pick the cards with HIP_VISIBLE_DEVICES."
    return None


def capacity_mib() -> float:
    """Stock takes the smallest GPU that `rocminfo` lists, used or not, such as the one inside a Ryzen."""
    gpus = in_use or [torch.cuda.current_device()]
    return min(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus) / 2**20


def _is_carved_out(properties: Any) -> bool:
    """Whether an integrated GPU's memory was set aside by the firmware, so that it is no part of the host's."""
    address = f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}.0"
    try:
        return int((_PCI_DEVICES / address / "mem_info_vram_total").read_text()) > 0.9 * properties.total_memory
    except OSError:
        return properties.total_memory > psutil.virtual_memory().total


def available_gib(
    stock: Callable[..., float], device: str, gpu_id: int, distributed: bool = False, empty_cache: bool = True,
    cpu_group: Any = None,
) -> float:  # fmt: skip
    """For an integrated GPU stock takes the host's free memory, which can be far more or far less than the GPU's."""
    if device != "cuda" or not (properties := torch.cuda.get_device_properties(gpu_id)).is_integrated:
        return stock(device, gpu_id, distributed=distributed, empty_cache=empty_cache, cpu_group=cpu_group)
    host_gib = stock(device, gpu_id, distributed=False, empty_cache=empty_cache)
    gib = torch.cuda.mem_get_info(gpu_id)[0] / 2**30
    least = torch.tensor(gib if _is_carved_out(properties) else min(gib, host_gib), device="cpu")
    if distributed:
        torch.distributed.all_reduce(least, op=torch.distributed.ReduceOp.MIN, group=cpu_group)
    return least.item()
