"""A real encoder through the real server, with attention that also looks ahead."""

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from tests.server.test_quantized import STRICT
from tests.servers import NO_INTERPRETER, ON_THE_CPU, rehearsal, serve

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
REHEARSED = pytest.mark.gpu, pytest.mark.skipif(bool(torch.version.hip), reason="rehearses ROCm on NVIDIA")
# They share their first token, and the last is longer than a tile of keys and than the prefill chunk that is asked for.
TEXTS = ["A GPU", "Radeon cards serve language models too.", "A token attends to the ones after it as well. " * 8]


@pytest.mark.full
@pytest.mark.parametrize(
    "dtype, env, route",
    [
        pytest.param("float32", NO_INTERPRETER, "torch", marks=ON_THE_CPU, id="cpu"),
        pytest.param("float16", {}, "triton", marks=ON_THE_CPU, id="interpreted"),
        pytest.param("float16", rehearsal("gfx1100"), "triton", marks=REHEARSED, id="gfx1100"),
    ],
)
def test_an_encoders_embeddings_are_those_of_transformers(tmp_path, dtype, env, route):
    model = snapshot_download(MINILM, allow_patterns=["*.json", "model.safetensors", "*.txt"])
    flags = "--is-embedding", "--dtype", dtype, "--chunked-prefill-size", "8"
    with serve(model, *flags, log=tmp_path / "bert.log", env=env | STRICT) as server:
        served = server.post("/v1/embeddings", model="default", input=TEXTS).json()["data"]
        assert server.routes()["extend_attention"] == {route}
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    reference = transformers.AutoModel.from_pretrained(model, dtype=torch.float32)
    for text, row in zip(TEXTS, served, strict=True):
        states = reference(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].detach()
        # SGLang takes a BERT's first token, whatever pooling the checkpoint asks for.
        distance = (torch.tensor(row["embedding"]) - torch.nn.functional.normalize(states[0], dim=0)).norm()
        print(f"drift {distance:.2g}")
        # Of unit vectors. Six layers round about fifty times, which adds up to seven roundings of 2^-11 in float16.
        assert distance < (1e-5 if dtype == "float32" else 7 * 2**-11)
