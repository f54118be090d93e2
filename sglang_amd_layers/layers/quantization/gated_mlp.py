"""Has an MLP's first GEMM apply the activation, which saves a launch and a pass over its output."""

from typing import Any

from ...hardware.machine import Machine
from ..base import formats_of, is_packed, model_class, scheme_of
from ..linear import has_adapters

# Each hands the output of gate_up_proj to act_fn, and to nothing else. Read a class before adding it here.
MLPS = ("qwen2.Qwen2MLP", "qwen2_moe.Qwen2MoeMLP", "llama.LlamaMLP", "gemma3_causal.Gemma3MLP")


def kind_of(activation: Any) -> str:
    """Of SGLang's SiluAndMul or GeluAndMul."""
    return {None: "silu", "none": "gelu", "tanh": "gelu_tanh"}[getattr(activation, "approximate", None)]


def fused_activation(mlp: Any) -> str | None:
    # An adapter adds to the gate before the activation, and SGLang fuses it into some other kinds of down_proj.
    if model_class(mlp) not in MLPS or has_adapters():
        return None
    is_one_launch = len(formats_of(mlp.gate_up_proj)) == 1
    return kind_of(mlp.act_fn) if is_one_launch and is_packed(mlp.gate_up_proj) and is_packed(mlp.down_proj) else None


def fuse_activations(model: Any, machine: Machine) -> None:
    for mlp in model.modules():
        if kind := fused_activation(mlp):
            scheme_of(mlp.gate_up_proj).activation = kind
            mlp.act_fn.forward = lambda activated: activated
