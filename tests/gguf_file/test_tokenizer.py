"""The tokenizer that a GGUF file describes, against llama.cpp's own test cases and its own program."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from sglang.srt.hf_transformers import get_tokenizer

from sglang_amd_layers.errors import UserError
from sglang_amd_layers.gguf_file import tokenizer
from sglang_amd_layers.gguf_file.contents import read_contents
from sglang_amd_layers.gguf_file.folder import add_tokenizer, folder_of, tokenizer_folder
from sglang_amd_layers.gguf_file.source import locate
from tests import llama_cpp
from tests.gguf_models import random_gguf, with_metadata
from tests.support import ROOT

TEXTS = (
    "  Two spaces,\ttabs\r\nand lines\n\n\n   end ",
    "I'M sure they'd've won 1234567.89 of HTTPServer's camelCase bets!!! ...",
    "naïve café, cafe\u0301; Привет мир; 你好，世界。こんにちは 한국어 مرحبا ภาษาไทย 🦙👩‍👩‍👧",  # noqa: RUF001
    (ROOT / "sglang_amd_layers/errors.py").read_text(),
)
_BETWEEN = "\n__ggml_vocab_test__\n"
# Its source has a file with each of these vocabularies.
VOCABULARIES = (
    "llama-spm", "llama-bpe", "qwen2", "qwen35", "gemma-4", "deepseek-llm", "deepseek-coder", "refact", "gpt-2",
)  # fmt: skip


def contents(path):
    return read_contents(locate(str(path))[0])


def changed(file, **keys):
    return replace(file, metadata=file.metadata | {f"tokenizer.ggml.{key}": value for key, value in keys.items()})


def vocabulary(name):
    llama_cpp.require()
    return llama_cpp.source() / f"models/ggml-vocab-{name}.gguf"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return contents(random_gguf(tmp_path_factory.mktemp("tiny") / "tiny.gguf"))


@pytest.mark.full
@pytest.mark.parametrize("name", VOCABULARIES)
def test_the_ids_are_llama_cpps(name, tmp_path):
    path = vocabulary(name)
    ours = tokenizer.tokenizer_of(file := contents(path))
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(_BETWEEN).split(_BETWEEN)
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    assert len(texts) > 40 and [ours.encode(text, add_special_tokens=False).ids for text in texts] == expected
    (copy := tmp_path / "vocabulary.gguf").symlink_to(path)
    end = file.metadata["tokenizer.ggml.tokens"][tokenizer.stop_tokens(file)[0]]
    for text in (*TEXTS, f"one{end}two {end}"):
        assert ours.encode(text).ids == llama_cpp.token_ids(copy, text)
    assert [ours.decode(ours.encode(text).ids) for text in TEXTS] == list(TEXTS)


@pytest.mark.full
@pytest.mark.parametrize("split", ["tekken", "gpt-4o", "glm4", "deepseek-v3", "smollm", "dbrx"])
def test_the_splits_that_have_no_vocabulary_there_are_llama_cpps_too(split, tmp_path):
    path = with_metadata(vocabulary("llama-bpe"), tmp_path / "other.gguf", {"tokenizer.ggml.pre": split})
    ours = tokenizer.tokenizer_of(contents(path))
    assert [ours.encode(text).ids for text in TEXTS] == [llama_cpp.token_ids(path, text) for text in TEXTS]


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3_5_text", "llama", "gemma3_text", "deepseek_v3", "granitemoe"])
def test_sglang_takes_the_tokenizer_as_it_is_whatever_the_model(tmp_path, model_type):
    keys = {"tokenizer.ggml.bos_token_id": 300, "tokenizer.ggml.add_bos_token": True, "tokenizer.chat_template": "hi"}
    add_tokenizer(folder := folder_of(str(with_metadata(random_gguf(tmp_path / "a.gguf"), tmp_path / "b.gguf", keys))))
    Path(folder, "config.json").write_text(json.dumps({"model_type": model_type}))
    served, ours = get_tokenizer(tokenizer_folder(folder)), tokenizer.tokenizer_of(contents(tmp_path / "b.gguf"))
    assert [served.encode(text) for text in TEXTS] == [ours.encode(text).ids for text in TEXTS]
    assert served.encode("he<|im_end|>") == [300, 256, 257] and served.chat_template == "hi"


def test_a_control_token_outside_the_byte_alphabet_stays_whole(tiny):
    end = "<｜end▁of▁sentence｜>"  # noqa: RUF001
    tokens = [end if token == "<|im_end|>" else token for token in tiny.metadata["tokenizer.ggml.tokens"]]
    assert tokenizer.tokenizer_of(changed(tiny, tokens=tokens)).encode(f"he{end}").ids == [256, 257]


@pytest.mark.parametrize(
    "more, stops", [(["<end_of_turn>", "<|end|>"], [257, 5, 258, 259]), (["<|return|>", "<|end|>"], [257, 5, 258])]
)
def test_a_turn_ends_at_the_named_tokens_and_at_those_known_by_their_text(tiny, more, stops):
    tokens = tiny.metadata["tokenizer.ggml.tokens"]
    assert tokenizer.stop_tokens(changed(tiny, tokens=[*tokens[:258], *more], eot_token_id=5)) == stops


def test_the_sampling_defaults_come_from_the_file(tiny):
    stored = {"temp": 0.699999988, "top_k": 20, "top_p": 0.95, "min_p": 0.0, "penalty_repeat": 1.1}
    file = replace(tiny, metadata=tiny.metadata | {f"general.sampling.{key}": value for key, value in stored.items()})
    expected = {"temperature": 0.7, "top_k": 20, "top_p": 0.95, "min_p": 0, "repetition_penalty": 1.1}
    assert tokenizer.generation_config(file) == expected | {"eos_token_id": [257], "do_sample": True}


@pytest.mark.parametrize(
    "keys, why",
    [
        ({"pre": "new-kind"}, "not known here .new-kind.*--tokenizer-path"),
        ({"model": "bert"}, "not read here .bert"),
        ({"eos_token_id": 320}, "wrong tokenizer.ggml.eos_token_id"),
        ({"token_type": [1]}, "wrong tokenizer.ggml.token_type"),
        ({"merges": ["no such"]}, "tokenizer in tiny.gguf is damaged"),
    ],
)
def test_a_tokenizer_that_would_be_misread_is_refused(tiny, keys, why):
    with pytest.raises(UserError, match=why):
        tokenizer.tokenizer_of(changed(tiny, **keys))
