"""SGLang's launcher, with random weights of a real size in place of its dummy ones.

Those are nearly all zero. Zeros multiply faster, and they send every token to the same experts.
"""

import os
import runpy
from pathlib import Path
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch import Tensor

# What a layer makes of an input of size 1. Much more, and every request's hidden state would drift the same way.
_LAYER_GAIN = 0.25
# About the size of a random 4-bit code, and of a random FP8 value.
_CODE_SIZE = 4
_ZERO_POINT = 7
# The variable names a file. Once that exists, it holds the tokens that each verify step is made to emit.
ACCEPTANCE_FILE = "BENCHMARK_ACCEPTANCE_FILE"


def _randomize(name: str, tensor: Tensor, size: float) -> None:
    """`size` is that of a weight that keeps the size of its input."""
    if name.endswith("qzeros"):
        # Experts keep one in a byte, and linear layers eight in a word.
        tensor.fill_(_ZERO_POINT * (1 if tensor.dtype == torch.uint8 else 0x11111111))
    elif "scale" in name and tensor.dtype == torch.uint8:
        tensor.fill_(127 + round(torch.tensor(_LAYER_GAIN * size / _CODE_SIZE).log2().item()))
    elif name.endswith(("scales", "scale_inv")):
        # Both signs for integers, or the half step between their middle and their zero would add up along a row.
        tensor.uniform_(-1 if name.endswith("scales") else 1, 1).sign_().mul_(_LAYER_GAIN * size / _CODE_SIZE)
    elif tensor.dtype in (torch.int32, torch.uint8) and not name.endswith("g_idx"):
        tensor.view(torch.uint8).random_()
    elif tensor.is_floating_point() and tensor.itemsize == 1:
        tensor.copy_(_CODE_SIZE * torch.randn(tensor.shape, device=tensor.device, dtype=torch.float16))
    elif "norm" in name:
        tensor.fill_(1)
    elif "embed_tokens" in name:
        tensor.normal_()
    elif name.endswith(("lm_head.weight", ".mlp.gate.weight", ".mlp.router.weight")):
        tensor.normal_(std=size)
    elif tensor.is_floating_point() and tensor.dim() > 1:
        tensor.normal_(std=_LAYER_GAIN * size)


def _randomize_all(result: None, model: Any, *args: Any, **kwargs: Any) -> None:
    torch.manual_seed(0)
    hidden = next(weight for name, weight in model.named_parameters() if "embed_tokens" in name).shape[1]
    for name, weight in model.named_parameters():
        _randomize(name, weight.data, hidden**-0.5)


def _simulate_acceptance(*args: Any, **kwargs: Any) -> None:
    """Comes before each prompt's step. SGLang's own variable for this is read only once."""
    from sglang.srt.speculative import spec_utils

    if (path := Path(os.environ[ACCEPTANCE_FILE])).exists():
        spec_utils.SIMULATE_ACC_LEN = float(path.read_text())


# Each process that SGLang starts imports this module too.
HookRegistry.register("sglang.srt.model_loader.loader.initialize_dummy_weights", _randomize_all, HookType.AFTER)
if os.environ.get(ACCEPTANCE_FILE):
    HookRegistry.register(
        "sglang.srt.managers.schedule_batch.ScheduleBatch.prepare_for_extend", _simulate_acceptance, HookType.BEFORE
    )

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
