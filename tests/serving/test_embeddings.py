"""Real encoders through the real server, against sentence-transformers."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from huggingface_hub import snapshot_download

from tests import checkpoints
from tests.servers import NO_INTERPRETER, ON_THE_CPU, cli, in_process, serve, simulated_gpu
from tests.serving.test_quantized import STRICT
from tests.support import ROOT

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SIMULATED = pytest.mark.gpu, pytest.mark.skipif(bool(torch.version.hip), reason="rehearses ROCm on NVIDIA")
# They share their first token, and the last is longer than a tile of keys and than the prefill chunk that is asked for.
TEXTS = ["A GPU", "Radeon cards serve language models too.", "A token attends to the ones after it as well. " * 8]


def as_sentence_transformers_embeds(model):
    script = (
        "import json, sys; from sentence_transformers import SentenceTransformer as Model\n"
        "print(json.dumps(Model(sys.argv[1], device='cpu').encode(sys.argv[2:]).tolist()))"
    )
    env = os.environ | {"PYTHONPATH": str(ROOT / ".venv" / "embedders")}
    reply = subprocess.run([sys.executable, "-c", script, model, *TEXTS], env=env, capture_output=True, check=True)
    return torch.tensor(json.loads(reply.stdout))


def downloaded(name):
    return snapshot_download(name, allow_patterns=["*.json", "model.safetensors", "*.txt"], ignore_patterns=["*nx/*"])


def pooled_otherwise(folder, source, *modules, **pooling):
    shutil.copytree(source, folder)
    listed = [("", "Transformer"), ("1_Pooling", "Pooling"), *((f"2_{name}", name) for name in modules)]
    entries = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(listed)
    ]
    (folder / "modules.json").write_text(json.dumps(entries))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    return str(folder)


def a_decoder(folder):
    source = checkpoints.seeded(folder.with_name("source"), "llama", torch.float32)
    checkpoints.byte_tokenizer(pad_token="<eos>").save_pretrained(source)
    return pooled_otherwise(folder, source, embedding_dimension=256, pooling_mode="mean")


MODELS = {
    "mean": lambda folder: downloaded(MINILM),
    "mean, not normalized": lambda folder: downloaded("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"),
    "first token": lambda folder: pooled_otherwise(
        folder, downloaded(MINILM), "Normalize", embedding_dimension=384, pooling_mode="cls"
    ),
    "a decoder's mean": a_decoder,
}


@pytest.mark.full
@pytest.mark.parametrize(
    "pooling, dtype, env, route",
    [
        *(pytest.param(name, "float32", NO_INTERPRETER, "torch", marks=ON_THE_CPU, id=name) for name in MODELS),
        pytest.param("mean", "float16", {}, "triton", marks=ON_THE_CPU, id="interpreted"),
        pytest.param("mean", "float16", simulated_gpu("gfx1100"), "triton", marks=SIMULATED, id="gfx1100"),
    ],
)
def test_embeddings_are_those_of_sentence_transformers(tmp_path, pooling, dtype, env, route):
    model = MODELS[pooling](tmp_path / "model")
    flags = "--is-embedding", "--dtype", dtype, "--chunked-prefill-size", "8"
    with serve(model, *flags, log=tmp_path / "bert.log", env=env | STRICT) as server:
        served = server.post("/v1/embeddings", model="default", input=TEXTS).json()["data"]
        assert server.routes()["extend_attention"] == {route}
    expected = as_sentence_transformers_embeds(model)
    distances = (torch.tensor([row["embedding"] for row in served]) - expected).norm(dim=1) / expected.norm(dim=1)
    print(f"drift {distances.max():.2g}")
    # Six layers round about fifty times, which adds up to seven roundings of 2^-11 in float16.
    assert distances.max() < (1e-5 if dtype == "float32" else 7 * 2**-11)


@ON_THE_CPU
@pytest.mark.usefixtures("forked_describer")
@pytest.mark.parametrize(
    "modules, pooling, cause",
    [
        ((), {"pooling_mode_max_tokens": True, "pooling_mode_mean_tokens": False}, "pooled by max_tokens"),
        ((), {"pooling_mode": ["cls", "mean"]}, "pooled by cls and mean"),
        (("Dense",), {"pooling_mode": "mean"}, "has a Dense module"),
    ],
)
def test_pooling_that_sglang_lacks_is_refused(tmp_path, modules, pooling, cause):
    model = pooled_otherwise(tmp_path / "model", checkpoints.seeded(tmp_path / "source", "llama"), *modules, **pooling)
    result = in_process("serve", model, "--dry-run", "--is-embedding")
    assert result.exit_code == 2 and cause in result.output


@ON_THE_CPU
@pytest.mark.full
def test_offline_a_model_whose_modules_were_never_downloaded_is_refused(tmp_path):
    snapshot_download(MINILM, cache_dir=tmp_path, allow_patterns=["config.json", "tokenizer*", "vocab.txt"])
    offline = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    result = cli("serve", MINILM, "--dry-run", "--is-embedding", env=offline)
    assert result.returncode == 2 and "modules.json" in result.stdout + result.stderr

    snapshot_download(MINILM, cache_dir=tmp_path, allow_patterns="*.json")
    assert cli("serve", MINILM, "--dry-run", "--is-embedding", env=offline).returncode == 0
