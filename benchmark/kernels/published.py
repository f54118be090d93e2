"""The projections of published models, from which a seed draws shapes that no rule was fitted to."""

import random

# (hidden, intermediate, query heads, KV heads, head), from each model's config.json.
MODELS = {
    "Llama-3.1-8B": (4096, 14336, 32, 8, 128),
    "Llama-3.3-70B": (8192, 28672, 64, 8, 128),
    "Mistral-Nemo-12B": (5120, 14336, 32, 8, 128),
    "Mistral-Small-24B": (5120, 32768, 32, 8, 128),
    "Qwen2.5-7B": (3584, 18944, 28, 4, 128),
    "Qwen2.5-14B": (5120, 13824, 40, 8, 128),
    "Qwen2.5-32B": (5120, 27648, 40, 8, 128),
    "Qwen3-14B": (5120, 17408, 40, 8, 128),
    "Qwen3-32B": (5120, 25600, 64, 8, 128),
    "Gemma-3-12B": (3840, 15360, 16, 8, 256),
    "Gemma-3-27B": (5376, 21504, 32, 16, 128),
    "Phi-4": (5120, 17920, 40, 10, 128),
}
# In a smaller GEMM on an H100, the launch takes a quarter of the time or more.
_FEWEST_WEIGHTS = 50_000_000


def drawn_shapes(count: int, seed: int) -> dict[str, tuple[int, int]]:
    """A projection's name -> (N, K)"""
    named = {}
    for model, (hidden, intermediate, q_heads, kv_heads, head) in MODELS.items():
        projections = {
            "qkv_proj": ((q_heads + 2 * kv_heads) * head, hidden),
            "o_proj": (hidden, q_heads * head),
            "gate_up_proj": (2 * intermediate, hidden),
            "down_proj": (hidden, intermediate),
        }
        named |= {(n, k): f"{model} {name}" for name, (n, k) in projections.items() if n * k >= _FEWEST_WEIGHTS}
    return {named[shape]: shape for shape in random.Random(seed).sample(sorted(named), count)}
