"""Requests with an image through the real server, against transformers."""

import base64
import io

import pytest
import requests
import torch
import transformers
from PIL import Image

from sglang_amd_layers.accuracy.validation import parity
from sglang_amd_layers.accuracy.validation.parity import DRIFT_BOUNDS
from sglang_amd_layers.accuracy.validation.reference import reference_traces
from tests.damage import Checkpoint
from tests.packing import with_a_plain_tower
from tests.servers import ON_THE_CPU, serve, token_prompts, unrepaired
from tests.serving.test_quantized import on_a_radeon, on_the_cpu
from tests.vision_checkpoints import IMAGE, seeded_with_a_tower

QUESTION = " What does this picture show, and why? "
# The seeded Gemma's window is shorter than the prompt, whose first tokens would otherwise leave the cache.
WHOLE_CACHE = "--mm-attention-backend", "triton_attn", "--disable-hybrid-swa-memory"


def picture(seed):
    """Blocks of colour, which every library resizes alike."""
    blocks = torch.randint(256, (7, 7, 3), generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)
    return Image.fromarray(blocks.repeat_interleave(32, 0).repeat_interleave(32, 1).numpy())


class WithAnImage:
    """Transformers' model, called as a text model is."""

    def __init__(self, folder, text, image):
        options = {"dtype": torch.float32, "attn_implementation": "eager"}
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder, **options)
        self.device = self.model.device
        self.inputs = dict(transformers.AutoProcessor.from_pretrained(folder)(image, text, return_tensors="pt"))
        self.prompt = self.inputs.pop("input_ids")[0].tolist()
        del self.inputs["attention_mask"]

    def __call__(self, tokens, **options):
        added = (0, tokens.shape[1] - len(self.prompt))
        kinds = {name: torch.nn.functional.pad(one, added) for name, one in self.inputs.items() if "type_ids" in name}
        return self.model(tokens, **self.inputs | kinds, **options)


def assert_sees_the_image(server, model, family, earlier=0):
    """Both ways: another picture must give other answers, or the agreement would prove nothing.

    Logprobs are asked for from `earlier` tokens before the question, which is the most that the cache may then give.
    """
    text, file = f"Look: {IMAGE[family]}{QUESTION}", io.BytesIO()
    picture(0).save(file, "PNG")
    references = [WithAnImage(model, text, picture(seed)) for seed in (0, 1)]
    unscored = references[0].prompt[: -len(QUESTION)]
    options = parity._options(24) | {"logprob_start_len": len(unscored) - earlier}
    reply = server.post("/generate", text=text, image_data=base64.b64encode(file.getvalue()).decode(), **options)
    meta = reply.json()["meta_info"]
    traces = [parity._trace(meta | {"input_token_logprobs": meta["input_token_logprobs"][earlier:]}, unscored)]
    assert traces[0].tokens[: traces[0].prompt_length] == references[0].prompt
    same, other = (parity.drift(traces, reference_traces(reference, traces)) for reference in references)
    print(f"{family}: drift {same}; from another picture {other}")
    assert same.within(DRIFT_BOUNDS["float16"]) and other.worst > 5 * DRIFT_BOUNDS["float16"]


@ON_THE_CPU
@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3_vl", "mistral3"])
def test_on_the_cpu(tmp_path, family):
    model = seeded_with_a_tower(tmp_path / "model", family)
    with on_the_cpu(model, tmp_path, "--mm-attention-backend", "sdpa") as server:
        assert_sees_the_image(server, model, family)


@ON_THE_CPU
@pytest.mark.full
@pytest.mark.parametrize("chunk", [128, 260])
def test_no_chunk_cuts_gemmas_image(tmp_path, chunk):
    """Its 256 tokens are longer than one chunk, and would cross the end of the other. No flag asks for images.

    They see each other through SGLang's kernel, which needs the interpreter.
    """
    model = seeded_with_a_tower(tmp_path / "model", "gemma3")
    flags = "--mm-attention-backend", "triton_attn", "--chunked-prefill-size", str(chunk)
    with on_the_cpu(model, tmp_path, *flags, env={}) as server:
        assert_sees_the_image(server, model, "gemma3")


@ON_THE_CPU
@pytest.mark.full
def test_sglang_still_cuts_gemmas_image(tmp_path):
    """When this fails, remove the hooks on `PrefillAdder` from `plugin/whole_images.py`."""
    model = seeded_with_a_tower(tmp_path / "model", "gemma3")
    flags = "--dtype", "float16", "--mm-attention-backend", "triton_attn", "--chunked-prefill-size", "128"
    command, env = unrepaired("add_one_req,add_chunked_req,_cuts_bidir_prompt", model, *flags, "--skip-server-warmup")
    with (
        serve(model, log=tmp_path / "log", command=command, env=env) as server,
        pytest.raises(AssertionError, match="within"),
    ):
        assert_sees_the_image(server, model, "gemma3")


@ON_THE_CPU
@pytest.mark.full
def test_no_cached_prefix_ends_inside_gemmas_image(tmp_path):
    model = seeded_with_a_tower(tmp_path / "model", "gemma3")
    with on_the_cpu(model, tmp_path, *WHOLE_CACHE, env={}) as server:
        assert_sees_the_image(server, model, "gemma3")
        assert_sees_the_image(server, model, "gemma3", earlier=200)


@ON_THE_CPU
@pytest.mark.full
def test_sglang_still_goes_on_from_inside_gemmas_image(tmp_path):
    """When this fails, remove the hook on `match_kv_cache`."""
    model = seeded_with_a_tower(tmp_path / "model", "gemma3")
    command, env = unrepaired("match_kv_cache", model, "--dtype", "float16", "--skip-server-warmup", *WHOLE_CACHE)
    with serve(model, log=tmp_path / "log", command=command, env=env) as server:
        assert_sees_the_image(server, model, "gemma3")
        with pytest.raises(AssertionError, match="within"):
            assert_sees_the_image(server, model, "gemma3", earlier=200)


@ON_THE_CPU
@pytest.mark.full
@pytest.mark.parametrize("form", ["compressed fp8", "compressed int4"])
def test_a_quantized_model_whose_tower_is_ignored_layer_by_layer(tmp_path, form):
    model, twin = with_a_plain_tower(tmp_path, "gemma3", form)
    with on_the_cpu(model, tmp_path, "--mm-attention-backend", "triton_attn", "--enable-multimodal", env={}) as server:
        assert_sees_the_image(server, twin, "gemma3")


@ON_THE_CPU
@pytest.mark.full
def test_a_checkpoint_without_its_tower_serves_text_alone(tmp_path):
    source, prompts = seeded_with_a_tower(tmp_path / "source", "qwen3_vl"), token_prompts(20)
    model = Checkpoint(source, tmp_path / "model").drop("visual").save()
    with on_the_cpu(model, tmp_path) as server:
        reference = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
        assert server.error(reference, prompts).within(DRIFT_BOUNDS["float16"])
        request = {"input_ids": prompts[0], "image_data": "AAAA"}
        assert requests.post(f"{server.url}/generate", json=request, timeout=60).status_code == 400


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.skipif(bool(torch.version.hip), reason="rehearses ROCm on NVIDIA")
@pytest.mark.parametrize("family", IMAGE)
def test_on_a_simulated_radeon(tmp_path, family):
    model = seeded_with_a_tower(tmp_path / "model", family)
    # A chunk is shorter than Gemma's image.
    flags = "--max-total-tokens", "8192", "--max-running-requests", "4", "--chunked-prefill-size", "128"
    with on_a_radeon(model, tmp_path, *flags) as server:
        assert_sees_the_image(server, model, family)
        (tower,) = (site for site in server.ranks()[0]["sites"] if site["layer"] == "encoder attention")
        assert not tower["stock"] and server.routes()["rms_norm"] == {"triton"}
