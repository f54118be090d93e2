"""Requests that end SGLang's server, on servers of other kinds than that of test_operating.py."""

import base64
import io

import pytest
import requests

from tests import checkpoints
from tests.servers import NO_INTERPRETER, ON_THE_CPU, serve, unrepaired
from tests.serving.bad_requests import IDS, SHORT, embeddings_among_text
from tests.serving.test_images import picture
from tests.vision_checkpoints import IMAGE, seeded_with_a_tower

pytestmark = [ON_THE_CPU, pytest.mark.full]
GEMMA = "--enable-multimodal", "--skip-server-warmup", "--attention-backend", "triton", "--disable-radix-cache"


def refusal(server, path, body):
    response = requests.post(server.url + path, json=body, timeout=60)
    assert response.status_code == 400, response.text
    return response.text


def an_image():
    picture(0).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def an_image_and_text(server):
    """A prompt that is still running makes the other two wait, and so share a batch."""
    texts = ["Wait. " * 30, IMAGE["gemma3"], "Hello"]
    body = {"text": texts, "image_data": [None, an_image(), None], "sampling_params": SHORT}
    return [reply["output_ids"] for reply in server.post("/generate", **body).json()]


def test_an_embedding_server_refuses_to_generate_and_checks_its_ids(tmp_path):
    model = checkpoints.seeded(tmp_path / "model")
    with serve(model, "--is-embedding", log=tmp_path / "log", env=NO_INTERPRETER) as server:
        assert "cannot generate" in refusal(server, "/generate", IDS)
        assert "token id 320" in refusal(server, "/encode", {"input_ids": [320]})
        assert "token id 320" in refusal(server, "/v1/embeddings", {"model": "default", "input": [[1], [320]]})
        assert len(server.post("/encode", text="Hi").json()["embedding"]) == 256


def test_gemma_answers_an_image_beside_text_and_refuses_what_is_no_image(tmp_path):
    model, image = seeded_with_a_tower(tmp_path / "model", "gemma3"), an_image()
    with serve(model, *GEMMA, log=tmp_path / "log") as server:
        stray = {"text": f"{IMAGE['gemma3']} <image_soft_token>", "image_data": image}
        assert "Take it out" in refusal(server, "/generate", stray)
        assert "token id -1" in refusal(server, "/generate", {"input_ids": [257, -1], "image_data": image})
        numbers = {"input_ids": [257, 259, 258], "image_data": {"format": "precomputed_embedding", "feature": [[1.0]]}}
        assert "must hold tensors" in refusal(server, "/vertex_generate", {"instances": [numbers]})
        alone = server.post("/generate", text="Hello", sampling_params=SHORT).json()["output_ids"]
        _, seen, read = an_image_and_text(server)
        assert len(seen) == 2 and read == alone


@pytest.mark.parametrize(
    "hook, ask, error",
    [
        ("_create_tokenized_object", lambda server: server.post("/generate", input_ids=[320]), "IndexError"),
        ("should_defer", embeddings_among_text, "must match the size"),
        ("prepare_attn_masks", an_image_and_text, "no attribute 'mm_items'"),
    ],
    ids=["an id", "embeddings among text", "an image beside text"],
)
def test_without_its_hook_each_still_ends_sglang(tmp_path, hook, ask, error):
    if hook == "prepare_attn_masks":
        command, env = unrepaired(hook, seeded_with_a_tower(tmp_path / "model", "gemma3"), *GEMMA)
    else:
        flags = "--disable-radix-cache", "--chunked-prefill-size", "64"
        command, env = unrepaired(hook, checkpoints.seeded(tmp_path / "model"), *flags)
        env |= NO_INTERPRETER
    with serve(None, log=tmp_path / "log", env=env, command=command) as server:
        with pytest.raises((requests.ConnectionError, AssertionError)):
            ask(server)
        assert error in server.log.read_text().partition("Scheduler hit an exception")[2]
