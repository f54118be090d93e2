"""A GGUF file's RoPE, as transformers' `rope_parameters`."""

import math
from typing import Any

from ..errors import UserError
from .contents import Contents, Positive

FREQUENCIES = "rope_freqs.weight"
_LLAMA3_CONTEXT = 8192
# What may follow `rope.` in a key. Any other would change the numbers unseen.
_READ = (
    "dimension_count", "freq_base", "freq_base_swa", "scale_linear", "scaling.type", "scaling.factor",
    "scaling.attn_factor", "scaling.original_context_length", "scaling.yarn_beta_fast", "scaling.yarn_beta_slow",
    "scaling.yarn_truncate", "scaling.yarn_log_multiplier", "scaling.finetuned",
)  # fmt: skip
# The first repeats the size of a head, the next two concern images, and llama.cpp passes over the others too.
_PASSED_OVER = (
    "dimension_count_swa", "dimension_sections", "section_order", "scaling.yarn_ext_factor", "scaling.yarn_attn_factor",
)  # fmt: skip


def _yarn(file: Contents, factor: float) -> dict[str, Any]:
    context = file.own("rope.scaling.original_context_length", default=None) or file.own("context_length")
    found = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": context}
    for name, default in (("beta_fast", 32.0), ("beta_slow", 1.0)):
        found[name] = file.own(f"rope.scaling.yarn_{name}", Positive, default)
    if not file.own("rope.scaling.yarn_truncate", bool, file.architecture != "gpt-oss"):
        found["truncate"] = False
    if multiplier := file.own("rope.scaling.yarn_log_multiplier", float, 0):
        # DeepSeek's converter stores a tenth of it. Its two scales are equal in every published model.
        is_deepseek = file.architecture == "deepseek2"
        found["mscale_all_dim"] = round(10 * multiplier, 6) if is_deepseek else multiplier
        found["mscale"] = found["mscale_all_dim"] if is_deepseek else 1.0
    return found


def _llama3(file: Contents, theta: float, size: int) -> dict[str, Any]:
    """The file has only what each frequency is divided by. Its inverse falls along a line between two wavelengths."""
    divisors = file.vector(FREQUENCIES, size // 2)
    turns = [_LLAMA3_CONTEXT * theta ** (-2 * index / size) / (2 * math.pi) for index in range(size // 2)]
    factor, low, high = max(divisors), 1.0, 4.0
    if 1 < factor < math.inf and min(divisors) >= 1:
        shares = [(1 / divisor - 1 / factor) / (1 - 1 / factor) for divisor in divisors]
        between = [(turn, share) for turn, share in zip(turns, shares, strict=True) if 0 < share < 1]
        if len(between) > 1 and between[0][1] > between[-1][1] and between[0][0] > between[-1][0]:
            (fast, most), (slow, least) = between[0], between[-1]
            width = (fast - slow) / (most - least)
            low, high = round(slow - least * width, 4), round(slow + (1 - least) * width, 4)
        expected = (min(1, max(0, (turn - low) / max(high - low, 1e-9))) for turn in turns)
        if low > 0 and all(abs(one - other) < 1e-4 for one, other in zip(shares, expected, strict=True)):
            return {
                "rope_type": "llama3", "factor": factor, "low_freq_factor": low, "high_freq_factor": high,
                "original_max_position_embeddings": _LLAMA3_CONTEXT,
            }  # fmt: skip
    raise UserError(
        f"The {FREQUENCIES} of {file.name} is not Llama 3's scaling, and SGLang has no other. Use the model's "
        "safetensors checkpoint."
    )


def rope_of(file: Contents, size: int) -> dict[str, Any]:
    """`size` is that of a head."""
    prefix = f"{file.architecture}.rope."
    for key in file.metadata:
        if key.startswith(prefix) and key.removeprefix(prefix) not in (*_READ, *_PASSED_OVER):
            raise UserError(f"{file.name} has {key}, which is not read here. Use the model's safetensors checkpoint.")
    theta = file.own("rope.freq_base", Positive, 10000.0)
    factor = file.own("rope.scaling.factor", float, 0) or file.own("rope.scale_linear", float, 0) or 1.0
    kind = file.own("rope.scaling.type", str, "linear")
    if (
        kind not in ("none", "linear", "yarn")
        or not 1 <= factor < 1e6
        or file.own("rope.scaling.attn_factor", float, 1) != 1
    ):
        raise UserError(
            f"{file.name} has a RoPE scaling that is not read here. Use the model's safetensors checkpoint."
        )
    if FREQUENCIES in file.tensors and file.architecture != "gemma4":
        scaling = _llama3(file, theta, size)
    elif kind == "none" or factor == 1:
        scaling = {"rope_type": "default"}
    else:
        scaling = _yarn(file, factor) if kind == "yarn" else {"rope_type": "linear", "factor": factor}
    return {"rope_theta": theta} | scaling
