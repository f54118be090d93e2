"""Mends a model once SGLang has built it."""

from collections.abc import Callable
from typing import Any

from sglang.srt.layers.activation import XIELU, GeluAndMul
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.rotary_embedding import RotaryEmbedding
from sglang.srt.layers.rotary_embedding.rope_variant import Phi3LongRoPEScaledRotaryEmbedding
from torch import Tensor

from .configs import SLIDING
from .pooling import pool_as_asked


def _parts(model: Any, kind: type) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, kind)]


def slide_the_window(model: Any, config: Any) -> None:
    """SGLang's class leaves the window out, or makes it one key too long."""
    text = config.hf_text_config
    window, kinds = getattr(text, "sliding_window", None), getattr(text, "layer_types", None)
    # A draft only proposes tokens, and may borrow its config's type.
    if not window or config.is_draft_model or (kinds and SLIDING not in kinds):
        return
    layers = [layer for layer in _parts(model, RadixAttention) if not kinds or kinds[layer.layer_id] == SLIDING]
    # SGLang counts the keys before the query. A window that no request can pass is left out, unless it has a pool.
    is_reached = window < config.context_len or config.is_hybrid_swa
    for layer in layers:
        layer.sliding_window_size = window - 1 if is_reached else -1
    model.get_attention_sliding_window_size = lambda: window - 1 if is_reached else None


def add_the_heads_bias(model: Any, config: Any) -> None:
    """It is loaded, and never used."""
    product, head = model.logits_processor._compute_lm_head, model.lm_head

    def with_bias(*args: Any, **kwargs: Any) -> Tensor:
        return product(*args, **kwargs).add_(head.bias)

    model.logits_processor._compute_lm_head = with_bias


def approximate_the_gelu(model: Any, config: Any) -> None:
    """The model was trained with the tanh form."""
    for activation in _parts(model, GeluAndMul):
        activation.approximate = "tanh"


def give_every_norm_its_epsilon(model: Any, config: Any) -> None:
    """The norms of q and k keep a default."""
    for norm in _parts(model, RMSNorm):
        norm.variance_epsilon = config.hf_text_config.rms_norm_eps


def cast_the_xielu(model: Any, config: Any) -> None:
    """It is in bfloat16 whatever the model is in."""
    for activation in _parts(model, XIELU):
        activation.to(config.dtype)


def flatten_the_routers_bias(model: Any, config: Any) -> None:
    """It is [1, experts], which only NVIDIA's routers take."""
    for router in _parts(model, TopK):
        router.topk_config.correction_bias = router.topk_config.correction_bias.view(-1)


def scale_the_zero_experts(model: Any, config: Any) -> None:
    """LongCat's experts that return their input miss routed_scaling_factor. So the router applies it, for all."""
    factor = config.hf_text_config.routed_scaling_factor
    for block in (module for module in model.modules() if hasattr(module, "zero_expert_type")):
        block.routed_scaling_factor = 1.0
        block.topk.register_forward_hook(lambda _, inputs, chosen: chosen._replace(topk_weights=chosen[0] * factor))


def _write_back(rope: Any, inputs: tuple[Tensor, ...], rotated: tuple[Tensor, Tensor]) -> None:
    for given, result in zip(inputs[1:3], rotated, strict=True):
        if result is not given:
            given.copy_(result)


def mend_llama4s_rope(model: Any, config: Any) -> None:
    """It drops the result, which only a kernel leaves in place. And it pairs neighbours, for which only the class with
    a tower reorders the weights.
    """
    for rope in _parts(model, RotaryEmbedding):
        rope.register_forward_hook(_write_back)
        if type(model).__name__ == "Llama4ForCausalLM":
            rope.is_neox_style = False


def rotate_a_copy(model: Any, config: Any) -> None:
    """It copies RoPE's result to where k was, which torch refuses if a kernel has already put it there."""
    for rope in {module.rotary_emb for module in model.modules() if getattr(module, "rotary_emb", None)}:
        rope.register_forward_pre_hook(lambda _, inputs: (*inputs[:2], inputs[2].clone()))


def join_the_heads(model: Any, config: Any) -> None:
    """After its norm, q is still split into heads, which only some backends take."""
    for layer in _parts(model, RadixAttention):
        layer.register_forward_pre_hook(
            lambda layer, inputs: (inputs[0].view(-1, layer.tp_q_head_num * layer.qk_head_dim), *inputs[1:])
        )


def _read_one_table(model: Any) -> None:
    """LongRoPE has two, which `lengths` has made alike. Exactly at the end of the first, it reads a wrong row."""
    for rope in _parts(model, Phi3LongRoPEScaledRotaryEmbedding):
        if (rope.short_factor, rope.short_mscale) == (rope.long_factor, rope.long_mscale):
            rope.long_short_cos_sin_cache, rope.original_max_position_embeddings = rope.long_cos_sin_cache, 0


_REPAIRS: dict[Callable[[Any, Any], None], tuple[str, ...]] = {
    slide_the_window: (
        "cohere2", "cohere2_moe", "exaone_moe", "gemma3n_text", "mimo_v2_flash", "ministral", "ministral3", "mistral",
        "mixtral", "phi3", "qwen2", "qwen2_5_vl_text", "qwen2_moe", "qwen2_vl_text", "qwen3", "qwen3_moe", "starcoder2",
    ),
    add_the_heads_bias: ("gptj", "phi"),
    approximate_the_gelu: ("gemma",),
    give_every_norm_its_epsilon: ("exaone4",),
    cast_the_xielu: ("apertus",),
    flatten_the_routers_bias: ("ernie4_5_moe",),
    scale_the_zero_experts: ("longcat_flash",),
    mend_llama4s_rope: ("llama4_text",),
    rotate_a_copy: ("minicpm3",),
    join_the_heads: ("gemma3n_text", "hunyuan_v1_dense", "hunyuan_v1_moe"),
}  # fmt: skip


def mend(model: Any, config: Any) -> None:
    """`config` is SGLang's ModelConfig."""
    runs_transformers_code = type(model).__module__ == "sglang.srt.models.transformers"
    for repair, model_types in _REPAIRS.items():
        if config.hf_text_config.model_type in model_types and not runs_transformers_code:
            repair(model, config)
    _read_one_table(model)
    pool_as_asked(model, config)
