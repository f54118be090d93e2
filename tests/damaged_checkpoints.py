"""One case of the property: a damaged checkpoint is served as transformers serves it, or refused by name.

`python -m tests.damaged_checkpoints 1000` runs that many, and counts their outcomes.
"""

import sys
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path
from random import Random

import torch

from sglang_amd_layers.accuracy.validation.parity import DRIFT_BOUNDS
from sglang_amd_layers.accuracy.validation.reference import load_reference
from tests import checkpoints, damage
from tests.loader import loading
from tests.quantized_checkpoints import EXPERT_NAMES, MLA_NAMES, NAMES, pair
from tests.servers import token_prompts

PROMPTS = token_prompts(5, 20, 40)
# In 16 bits every token takes every expert, so that no near tie between two can add to the drift.
_ALL_EXPERTS = {"family": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 3}
_SEEDED = {
    "qwen3": lambda folder: checkpoints.seeded(folder),
    "tied llama": lambda folder: checkpoints.seeded(folder, "llama", tie_word_embeddings=True),
    "qwen3_moe": lambda folder: checkpoints.seeded(folder, "qwen3_moe"),
    "glm4_moe": lambda folder: checkpoints.seeded(folder, "glm4_moe"),
    "fp8 block": lambda folder: checkpoints.seeded_fp8(folder, "block")[0],
    "fp8 tensor": lambda folder: checkpoints.seeded_fp8(folder, "tensor")[0],
    "fp8 experts": lambda folder: checkpoints.seeded_fp8(folder, "block", **_ALL_EXPERTS)[0],
    "gpt_oss": lambda folder: checkpoints.seeded(folder, "gpt_oss", torch.float32),
    "mxfp4": checkpoints.seeded_mxfp4,
}
FORMATS = (*_SEEDED, *NAMES, *EXPERT_NAMES, *MLA_NAMES)
_scratch = tempfile.TemporaryDirectory()


@cache
def sound(name):
    """A checkpoint in that format. Do not change it."""
    if name not in _SEEDED:
        return pair(name)[0]
    folder = _SEEDED[name](Path(_scratch.name, name))
    if name == "mxfp4":
        checkpoints.change_config(Path(folder), num_experts_per_tok=checkpoints.GPT_OSS["num_local_experts"])
    return folder


def dtype_for(name):
    return "bfloat16" if name == "mxfp4" else "float16" if name.startswith("fp8") else "float32"


def exact(model):
    twin = load_reference(model)
    with torch.no_grad():
        return torch.stack([twin(torch.tensor([prompt])).logits[0, -1].log_softmax(-1) for prompt in PROMPTS])


def drift(loaded, expected):
    """Of the worst prompt. Where transformers gives no number, there is none to miss."""
    assert not loaded.refusal and not loaded.crash, loaded.refusal or loaded.crash
    errors = (torch.tensor(loaded.logprobs) - expected).abs().mean(1)
    return errors.nan_to_num(torch.inf).where(expected.isfinite().all(1), 0).max().item()


def outcome(load, name, seed):
    random = Random(f"{name} {seed}")
    kind = random.choice(damage.KINDS)
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = damage.Checkpoint(sound(name), Path(scratch, "model"))
        what = kind(checkpoint, random)
        case = f"{name}, seed {seed}: {kind.__name__} {what}"
        loaded = load(checkpoint.save(), "--dtype", dtype_for(name), prompts=PROMPTS)
        assert not loaded.crash, f"{case}\n{loaded.crash}"
        if loaded.refusal:
            # SGLang has names of its own for a few layers, and a refusal may come before the layer's last tensor.
            words = what.split(".")[-4:-1] if kind is not damage.change_a_key else []
            assert all(word in loaded.refusal for word in words[-1:]), f"{case}\n{loaded.refusal}"
            return "refused"
        try:
            expected, how = exact(checkpoint.folder), "served as transformers serves it"
        except Exception:
            expected, how = exact(sound(name)), "served as it was, where transformers cannot load it"
    assert (error := drift(loaded, expected)) <= DRIFT_BOUNDS[dtype_for(name)], f"{case}: {how}, but {error:.2g} off"
    return how


if __name__ == "__main__":
    counts = Counter()
    with loading() as load:
        for number in range(*map(int, sys.argv[1:])):
            try:
                counts[outcome(load, FORMATS[number % len(FORMATS)], number // len(FORMATS))] += 1
            except AssertionError as error:
                counts["FAILED"] += 1
                lines = str(error).splitlines()
                print(number, *lines[:1], *lines[1:][-4:], sep="\n  ", flush=True)
    print(dict(counts))
    sys.exit(counts["FAILED"] > 0)
