"""Faults in SGLang 1.0.1's models that would stop a server whose verdict is that it starts."""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_exec, get_parallel

from ..errors import UserError
from ..layers.base import AFTER, AROUND, Hook, is_packed


def _run_every_layer(result: None, model: Any, *args: Any, **kwargs: Any) -> None:
    """These models take a process's rank for its pipeline stage, so under tensor parallelism all ranks but one fail."""
    if get_parallel().pp_size == 1:
        model.start_layer, model.end_layer = 0, len(model.layers)


def keep_norms_off_vllm() -> None:
    """Wherever vLLM imports, SGLang's norms call its kernel on ROCm, with arguments that it does not take."""
    from sglang.srt.layers import layernorm

    if not layernorm._use_aiter:
        layernorm._has_vllm_rms_norm = False


def _refuse_lora_on_integers(
    stock: Callable[..., None], wrapper: Any, base_layer: Any, *args: Any, **kwargs: Any
) -> None:
    """SGLang's LoRA for a head multiplies by the weight itself, as if it were in 16 bits."""
    if is_packed(base_layer):
        raise UserError(
            "LoRA cannot adapt a quantized LM head. Name --lora-target-modules without lm_head, or use a checkpoint "
            "whose head is in 16 bits."
        )
    stock(wrapper, base_layer, *args, **kwargs)


def _fuses_the_kv_write(stock: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    """Under torch.compile SGLang takes the torch form of RoPE, which fails if a model asks it to write KV too."""
    return not get_exec().graph.enable_torch_compile and stock(*args, **kwargs)


ROCM_HOOKS = [
    Hook("sglang.srt.layers.attention.fused_set_kv_buffer.enable_fused_set_kv_buffer", AROUND, _fuses_the_kv_write)
]
HOOKS = [
    *(
        Hook(f"sglang.srt.models.{model}.__init__", AFTER, _run_every_layer)
        for model in ("starcoder2.Starcoder2Model", "phi.PhiModel")
    ),
    Hook("sglang.srt.lora.layers.ParallelLMHeadWithLoRA.__init__", AROUND, _refuse_lora_on_integers),
]
