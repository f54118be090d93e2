"""llama.cpp as a peer. The timing runs where LLAMA_CPP names a folder of its binaries."""

import json
import os
import sys

import gguf
import numpy as np
import pytest

from benchmark import llama_cpp
from benchmark.report import serving_sections

HIDDEN, VOCAB = 64, 128


def write_tiny_llama(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(1024)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(VOCAB)
    writer.add_tokenizer_model("no_vocab")
    squares = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {"token_embd": (VOCAB, HIDDEN), "output_norm": HIDDEN, "blk.0.attn_norm": HIDDEN, "blk.0.ffn_norm": HIDDEN}
    for name, shape in (shapes | {f"blk.0.{name}": (HIDDEN, HIDDEN) for name in squares}).items():
        writer.add_tensor(f"{name}.weight", np.random.default_rng(0).normal(0, 0.1, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(monkeypatch, folder, binaries):
    words = [folder / "tiny.gguf", "--binaries", binaries, "--output", folder / "serving.json", "--repeats", 2]
    monkeypatch.setattr(sys, "argv", ["llama_cpp", *map(str, words)])
    llama_cpp.main()


@pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="set LLAMA_CPP to the folder of llama.cpp's binaries")
def test_its_times_share_a_table_with_ours(tmp_path, monkeypatch):
    write_tiny_llama(tmp_path / "tiny.gguf")
    monkeypatch.setattr(llama_cpp, "SESSION_BATCHES", ((1, 32), (4, 64)))
    run(monkeypatch, tmp_path, os.environ["LLAMA_CPP"])
    results = json.loads((tmp_path / "serving.json").read_text())["results"]
    batches = results["llama.cpp, tiny"]["batches"]
    assert [(batch["shape"], len(batch["decode_steps_ms"])) for batch in batches] == [("1 x 32", 2), ("4 x 64", 2)]
    assert all(batch["decode_step_ms"] > 0 for batch in batches)
    ours = {"batches": [*batches, batches[0] | {"shape": "1 x 32, sampled"}], "weights_gib": 1, "kv_tokens": 1}
    assert serving_sections(results | {"awq": ours}).count("| Arm |") == 1


def test_missing_binaries_are_named(tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        run(monkeypatch, tmp_path, tmp_path)
    assert f"there is no file {tmp_path / 'llama-batched-bench'}" in capsys.readouterr().err
