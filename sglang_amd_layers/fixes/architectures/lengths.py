"""Caps the context of the models that SGLang computes rightly only up to a length.

LongRoPE and dynamic NTK change their frequencies, for the whole sequence, once it passes a length. A KV cache cannot
follow that. SGLang changes LongRoPE's for a whole batch if one request is long, and takes dynamic NTK's last ones at
every length. Here a server has one set: the first, unless it is asked for a longer context than they hold for.
"""

from collections.abc import Callable
from typing import Any

from ...errors import UserError
from ...hardware.machine import Machine
from ...layers.base import AROUND, Hook

# LongRoPE has a short and a long one of each.
_PARTS = ("factor", "mscale")


def _first_rope_length(text: Any) -> int | None:
    """Up to which the first frequencies hold. None if they always do."""
    rope = getattr(text, "rope_parameters", None) or {}
    kind = rope.get("rope_type") or rope.get("type")
    if kind == "longrope" and any(rope.get(f"short_{part}") != rope.get(f"long_{part}") for part in _PARTS):
        return rope.get("original_max_position_embeddings") or text.original_max_position_embeddings
    # With alpha, the base is fixed.
    return text.max_position_embeddings if kind == "dynamic" and "alpha" not in rope else None


def _keep_one_rope(rope: dict[str, Any], is_long: bool) -> None:
    kept, dropped = ("long", "short") if is_long else ("short", "long")
    for part in _PARTS:
        if f"{kept}_{part}" in rope:
            rope[f"{dropped}_{part}"] = rope[f"{kept}_{part}"]
    if "short_factor" not in rope and not is_long:
        rope["factor"] = 1.0


def _ignored_chunk(text: Any) -> int | None:
    """Llama 4's tokens attend within chunks, which only NVIDIA's backends know."""
    is_ignored = text.model_type == "llama4_text" and Machine.detect().target.family != "NVIDIA"
    return text.attention_chunk_size if is_ignored else None


def _derive_context_length(stock: Callable[[Any, int | None], None], config: Any, asked: int | None) -> None:
    text = config.hf_text_config
    if chunk := _ignored_chunk(text):
        if asked and asked > chunk:
            raise UserError(
                f"SGLang's attention here does not keep to this model's attention_chunk_size, so it is wrong past "
                f"{chunk:,} tokens. Leave --context-length out."
            )
        config.length_notice = f"SGLang is right for it only up to {chunk:,} tokens, so the context ends there."
        asked = asked or min(chunk, text.max_position_embeddings)
    elif length := _first_rope_length(text):
        asked = asked or length
        _keep_one_rope(text.rope_parameters, is_long=asked > length)
        config.length_notice = (
            f"Its RoPE is that of a long sequence, so one of up to {length:,} tokens differs from transformers'."
            if asked > length
            else f"Its RoPE changes past {length:,} tokens, so the context ends there. --context-length goes further."
        )
    stock(config, asked)


def notice(config: Any) -> list[str]:
    """`config` is SGLang's ModelConfig."""
    return [config.length_notice] if hasattr(config, "length_notice") else []


HOOK = Hook("sglang.srt.configs.model_config.ModelConfig._derive_context_length", AROUND, _derive_context_length)
