"""Models with published shapes that need no download, and prompts with ShareGPT-like lengths for them."""

import json
import random
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmark.common import QWEN3_8B

FP8_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}


def write_dummy_model(folder: Path, fp8: bool = False, awq: bool = False, shapes: Path = QWEN3_8B) -> Path:
    """For --load-format dummy. Every token is a word, so that the client sees text for each one it times."""
    config = json.loads((shapes / "config.json").read_text())
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(config["vocab_size"])}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    if fp8:
        config["quantization_config"] = FP8_BLOCKS
    if awq:
        config |= {"quantization_config": AWQ, "dtype": "float16"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_eagle3_draft(folder: Path, shapes: Path = QWEN3_8B) -> Path:
    """As published for Qwen3-8B: one layer of the target's sizes, and a head for 32,000 of its tokens."""
    config = json.loads((shapes / "config.json").read_text())
    config |= {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "dtype": "float16"}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1, "draft_vocab_size": 32000}))
    return folder


def write_conversations(path: Path, count: int) -> Path:
    """Log-normal lengths: prompts with a median of 150 tokens and a long tail, answers with a median of 120."""
    draw = random.Random(0)

    def turn(median: int, spread: float, longest: int) -> dict[str, str]:
        length = min(longest, 4 + int(median * draw.lognormvariate(0, spread)))
        return {"value": " ".join(f"w{draw.randrange(1, 100_000)}" for _ in range(length))}

    path.write_text(json.dumps([{"conversations": [turn(150, 1.2, 4096), turn(120, 0.8, 512)]} for _ in range(count)]))
    return path
