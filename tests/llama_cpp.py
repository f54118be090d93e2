"""GGUF files that llama.cpp's own converter and quantizer write, and what llama.cpp computes from them.

LLAMA_CPP names the folder of its binaries, and LLAMA_CPP_SOURCE a copy of its source.
As a script, it converts a folder.
"""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest


def require():
    if not {"LLAMA_CPP", "LLAMA_CPP_SOURCE"} <= os.environ.keys():
        pytest.skip("set LLAMA_CPP and LLAMA_CPP_SOURCE")


def source():
    return Path(os.environ["LLAMA_CPP_SOURCE"])


def _run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def run(program, *words):
    return _run(Path(os.environ["LLAMA_CPP"], f"llama-{program}"), *words)


def converted(checkpoint, path, *flags, split="", fuses=False):
    """With a `split`, the tokenizer is taken for a byte-level one of that kind, whatever the architecture."""
    _run(sys.executable, "-P", __file__, split, int(fuses), checkpoint, "--outtype", "f32", "--outfile", path, *flags)
    return path


def quantized(path, recipe, *flags):
    result = path.with_name(f"{path.stem}-{recipe}.gguf")
    run("quantize", "--allow-requantize", *flags, path, result, recipe)
    return result


def token_ids(path, text):
    prompt = path.with_suffix(".txt")
    prompt.write_bytes(text.encode())
    return json.loads(run("tokenize", "-m", path, "-f", prompt, "--ids", "--no-escape", "--log-disable"))


def logprobs(path, text):
    """(the text, its tokens, [tokens, vocabulary]). From a copy in F32, as on others it rounds the activations."""
    import gguf

    exact, results = quantized(path, "F32"), path.with_suffix(".results")
    # It can abort unless the tokens are a multiple of 4.
    text = next(text + digits for digits in ("", "1", "12", "123") if len(token_ids(path, text + digits)) % 4 == 0)
    run("results", "-m", exact, "-p", text, "-o", results, "-c", 256, "-fa", "off", "-ctk", "f32", "-ctv", "f32")
    exact.unlink()
    found = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(results).tensors}
    logits = found["logits"].reshape(len(found["tokens"]), -1).astype(np.float64)
    return text, found["tokens"].tolist(), logits - np.logaddexp.reduce(logits, 1, keepdims=True)


def _convert(split, fuses, *words):
    sys.path[:0] = [str(source()), str(source() / "gguf-py")]
    import conversion
    from conversion import base, qwen

    if split:
        model = conversion.get_model_class(json.loads(Path(words[0], "config.json").read_text())["architectures"][0])
        model.set_vocab = base.TextModel._set_vocab_gpt2
        base.TextModel.get_vocab_base_pre = lambda model, tokenizer: split
    if fuses == "0":
        # Released binaries cannot read these fusions yet.
        qwen.Qwen3_5TextModel._SHARED_INPUT_MERGES = ()
    sys.argv[1:] = words
    runpy.run_path(str(source() / "convert_hf_to_gguf.py"), run_name="__main__")


if __name__ == "__main__":
    _convert(*sys.argv[1:])
