"""SGLang's launcher, with routers that spread the tokens. With its dummy weights they all pick the same experts."""

import runpy
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

# About the size of what a norm with dummy weights gives.
_INPUT_SIZE = 1 / 2000


def _randomize_routers(result: None, model: Any, *args: Any, **kwargs: Any) -> None:
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith((".mlp.gate.weight", ".mlp.router.weight")):
            weight.data.normal_(std=weight.shape[1] ** -0.5 / _INPUT_SIZE)


# Each process that SGLang starts imports this module too.
HookRegistry.register("sglang.srt.model_loader.loader.initialize_dummy_weights", _randomize_routers, HookType.AFTER)

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
