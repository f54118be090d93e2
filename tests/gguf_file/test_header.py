"""A GGUF file's header: sound ones against the `gguf` package, and bad ones, which are refused by name."""

import struct
import time
import tracemalloc
from contextlib import suppress

import gguf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_amd_layers.errors import UserError
from sglang_amd_layers.gguf_file.config import config_of
from sglang_amd_layers.gguf_file.contents import Contents
from sglang_amd_layers.gguf_file.folder import folder_of
from sglang_amd_layers.gguf_file.header import parse
from sglang_amd_layers.gguf_file.ollama import in_llama_cpps_terms
from sglang_amd_layers.gguf_file.source import Part, is_gguf, locate
from sglang_amd_layers.gguf_file.tensors import sources_of
from sglang_amd_layers.gguf_file.tokenizer import generation_config, tokenizer_config, tokenizer_of
from tests.gguf_models import random_gguf, with_metadata


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return random_gguf(tmp_path_factory.mktemp("sound") / "sound.gguf", "qwen3_5_text")


def parsed(content, size=None):
    return parse("model.gguf", size or len(content), lambda start, count: content[start : start + count].ljust(count))


def patched(content, after, new, skip=0):
    at = content.index(after) + len(after) + skip
    return content[:at] + new + content[at + len(new) :]


def test_it_reads_what_the_formats_own_reader_does(sound):
    (metadata, tensors), theirs = parsed(sound.read_bytes()), gguf.GGUFReader(sound)
    assert metadata == {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert {name: (one.type, one.shape[::-1], one.offset, one.nbytes) for name, one in tensors.items()} == {
        one.name: (one.tensor_type.name, tuple(one.shape), one.data_offset, one.n_bytes) for one in theirs.tensors
    }


# After a matrix's name come its rank, two sizes, its type and its offset.
DAMAGE = {
    "is cut short: it has": lambda content: content[:-1],
    "its header goes on past its last byte": lambda content: content[:3000],
    "not a GGUF file": lambda content: b"version https://git-lfs.github.com/spec/v1",
    "version 50331648": lambda content: patched(content, b"GGUF", struct.pack(">I", 3)),
    "65,536 keys or tensors": lambda content: patched(content, b"GGUF", struct.pack("<Q", 2**40), 4),
    "cut short or damaged": lambda content: patched(content, b"ggml.tokens", struct.pack("<Q", 2**40), 8),
    "unknown type 9": lambda content: patched(content, b"ggml.tokens", struct.pack("<I", 9), 4),
    "overlaps": lambda content: patched(content, b"blk.0.ffn_up.weight", bytes(8), 24),
    "does not start where": lambda content: patched(content, b"blk.0.ffn_up.weight", struct.pack("<Q", 2**50), 24),
    "no whole number of blocks": lambda content: patched(content, b"blk.0.ffn_up.weight", struct.pack("<Q", 255), 4),
    "has 9 dimensions": lambda content: patched(content, b"blk.0.ffn_up.weight", struct.pack("<I", 9)),
    "blk.0.ffn_up.weight twice": lambda content: content.replace(b"blk.1.ffn_up.", b"blk.0.ffn_up."),
    "ffn_up.weight in IQ2_XXS.*Q3_K_M": lambda content: patched(content, b"blk.0.ffn_up.weight", b"\x10", 20),
}


@pytest.mark.parametrize("why", DAMAGE)
def test_a_bad_file_is_refused_by_name(sound, tmp_path, why):
    (tmp_path / "bad.gguf").write_bytes(DAMAGE[why](sound.read_bytes()))
    with pytest.raises(UserError, match=f"bad.gguf .*{why}"):
        folder_of(str(tmp_path / "bad.gguf"))


@pytest.mark.parametrize("type, count", [(0, 2**26), (8, 2**30), (10, 2**23)])
def test_a_huge_count_in_a_huge_file_takes_little_memory_or_time(type, count):
    def array(name):
        return struct.pack("<Q", 1) + name + struct.pack("<IIQ", 9, type, count)

    content = (
        b"GGUF" + struct.pack("<IQQ", 3, 0, 2) + struct.pack("<Q", 1) + b"a" + struct.pack("<IB", 0, 0) + array(b"b")
    )
    tracemalloc.start()
    started = time.monotonic()
    with pytest.raises(UserError, match="which is the limit"):
        parsed(content, size=2**36)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25 and time.monotonic() - started < 2


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.data())
def test_any_change_to_a_header_gives_a_model_or_a_refusal(sound, data):
    content = bytearray(sound.read_bytes())
    # Past the first tokens, where little would change, up to the end of the list of tensors.
    places = st.integers(0, content.index(b"ggml.tokens") + 40) | st.integers(
        content.index(b"ggml.merges"), content.index(b"shared_head_norm") + 2000
    )
    for at, new in data.draw(st.lists(st.tuples(places, st.binary(min_size=1, max_size=4)), min_size=1, max_size=2)):
        content[at : at + len(new)] = new
    with suppress(UserError):
        file = Contents([Part("model.gguf", len(content), "")], *parsed(bytes(content)))
        assert all(one.offset + one.nbytes <= len(content) for one in file.tensors.values())
        sources_of(file := in_llama_cpps_terms(file), config_of(file))
        tokenizer_of(file), tokenizer_config(file), generation_config(file)


@pytest.mark.parametrize(
    "keys, why",
    [
        ({"general.architecture": "falcon"}, "architecture falcon, and in GGUF these are served: llama"),
        ({"general.architecture": "clip"}, "projector for images"),
        ({"general.type": "adapter"}, "is an adapter"),
        ({"qwen35.pooling_type": 3}, "model for embeddings"),
        ({"prism.hadamard.size": 64}, "rotates its activations"),
        ({"qwen35.rope.scaling.type": "longrope"}, "RoPE scaling that is not read"),
        ({"qwen35.rope.scaling.alpha": 1000.0}, "qwen35.rope.scaling.alpha, which is not read"),
        ({"qwen35.rope.scaling.mscale": 0.7}, "qwen35.rope.scaling.mscale, which is not read"),
        ({"qwen35.block_count": 10**6}, "wrong qwen35.block_count"),
        ({"qwen35.embedding_length": "wide"}, "wrong qwen35.embedding_length"),
        ({"qwen35.embedding_length": 2**21}, "the limit is 1,048,576"),
    ],
)
def test_what_cannot_be_served_is_refused_from_the_header(sound, tmp_path, keys, why):
    with pytest.raises(UserError, match=why):
        folder_of(str(with_metadata(sound, tmp_path / "model.gguf", keys)))


def test_a_split_model_is_found_from_any_part_and_a_missing_one_is_named(tmp_path):
    random_gguf(tmp_path / "tiny.gguf", split_max_tensors=10)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3 and len({folder_of(str(path)) for path in (tmp_path, *parts)}) == 1
    parts[1].rename(tmp_path / "renamed.gguf")
    with pytest.raises(UserError, match=r"tiny-00002-of-00003\.gguf is missing"):
        folder_of(str(parts[0]))
    with pytest.raises(UserError, match=r"renamed\.gguf is part 2 of 3"):
        folder_of(str(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    "tag, chosen",
    [("", "m-Q4_K_M.gguf"), (":q6_k", "m.Q6_K.GGUF"), (":UD-Q4_K_M", "m-UD-Q4_K_M.gguf"), (":F16", "f/m-f16.gguf")],
)
def test_a_tag_is_a_whole_word_in_any_case(tmp_path, tag, chosen):
    (tmp_path / "f").mkdir()
    others = "a-IQ4_K_M.gguf", "m-Q6_K_L.gguf", "m-BF16.gguf", "mmproj-F16.gguf", "mtp-Q4_K_M.gguf"
    for name in ("m-Q4_K_M.gguf", "m.Q6_K.GGUF", "m-UD-Q4_K_M.gguf", "f/m-f16.gguf", *others):
        (tmp_path / name).touch()
    assert [part.name for part in locate(f"{tmp_path}{tag}")[0]] == [str(tmp_path / chosen)]
    with pytest.raises(UserError, match=r"Choose from: BF16, .*Q6_K_L"):
        locate(f"{tmp_path}:Q5_K_M")


def test_only_gguf_is_taken_for_it(sound, tmp_path):
    (tmp_path / "sha256-0123").write_bytes(sound.read_bytes())
    (tmp_path / "beside.gguf").touch()
    (tmp_path / "config.json").write_text("{}")
    assert all(map(is_gguf, (str(tmp_path / "sha256-0123"), "a/b:Q4_K_M", "a/b-GGUF", "a/b/c.gguf", "absent.gguf")))
    assert not any(map(is_gguf, (str(tmp_path), str(tmp_path / "config.json"), "Qwen/Qwen3-8B", "s3://a/b", "")))


def test_a_file_that_is_written_again_gets_a_new_folder(tmp_path):
    before = folder_of(str(random_gguf(tmp_path / "model.gguf")))
    assert folder_of(str(random_gguf(tmp_path / "model.gguf", "qwen3_moe"))) != before
