"""What llama.cpp's converter did to a checkpoint is undone: transformers computes the same from either."""

import pytest
import torch

from sglang_amd_layers.accuracy.validation.reference import load_reference
from sglang_amd_layers.gguf_file.folder import config_in, folder_of
from sglang_amd_layers.gguf_file.weights import WeightFile
from tests import gguf_models, llama_cpp, speculating
from tests.damage import Checkpoint
from tests.packing import mtp_tensors
from tests.servers import token_prompts

pytestmark = pytest.mark.full


@pytest.fixture(autouse=True)
def needs_llama_cpp():
    llama_cpp.require()


@pytest.mark.parametrize(
    "name, flag, fused",
    [
        ("qwen3_5", None, "attn_qkv_gate"),
        ("llama", "--fuse-qkv", "attn_qkv"),
        ("qwen2", "--fuse-qkv", "attn_qkv"),
        ("qwen3_5_moe", "--fuse-gate-up-exps", "ffn_gate_up_exps"),
    ],
)
def test_the_tensors_that_newer_converters_fuse(tmp_path, name, flag, fused):
    path = str(gguf_models.seeded_gguf(tmp_path, name, *filter(None, [flag]), recipe=None, fuses=True))
    assert f"blk.0.{fused}.weight" in WeightFile(folder_of(path)).contents.tensors
    ours, theirs = (load_reference(one)(torch.tensor(token_prompts(40))).logits for one in (path, str(tmp_path / name)))
    assert (ours - theirs).abs().max() < 1e-4


def with_qwens_mtp(folder):
    checkpoint = Checkpoint(gguf_models.seeded(folder / "source", "qwen3_5", mtp_num_hidden_layers=1), folder / "model")
    checkpoint.tensors |= {name: torch.randn(one.shape) for name, one in mtp_tensors(checkpoint.tensors).items()}
    return checkpoint.save()


@pytest.mark.parametrize(
    "write, split, key, section",
    [
        (with_qwens_mtp, "smollm", "mtp_num_hidden_layers", "mtp."),
        (speculating.with_nextn, "glm4", "num_nextn_predict_layers", "model.layers.2."),
    ],
)
def test_an_mtp_layer_has_its_checkpoints_names_and_values(tmp_path, write, split, key, section):
    gguf_models.fill_the_tokenizer(checkpoint := write(tmp_path))
    folder = folder_of(str(llama_cpp.converted(checkpoint, tmp_path / "model.gguf", split=split)))
    file, stored = WeightFile(folder), Checkpoint(checkpoint, tmp_path / "copy").tensors
    assert (config_in(folder)[key], config_in(folder)["num_hidden_layers"]) == (1, 2)
    expected = {name: one for name, one in stored.items() if name.startswith(section) and ".experts." not in name}
    for name, tensor in expected.items():
        undone = file.sources[name].undone(lambda source: file.floats(source, torch.float32, torch.device("cpu")))
        torch.testing.assert_close(undone, tensor.float(), rtol=0, atol=1e-6)
    assert len(expected) > 12
