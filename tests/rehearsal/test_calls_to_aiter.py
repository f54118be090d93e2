"""The calls that SGLang itself makes to AITER, as a check runs them: through SGLang's own layers, into the double."""

import json

import pytest
import transformers

from sglang_amd_layers.routing.op import NOT_CHECKED
from tests.servers import ON_THE_CPU

pytestmark = ON_THE_CPU
EXPERTS = {"experts": 4, "top_k": 2, "hidden": 256, "width": 128}
GPT_OSS = {"activation": "clamped", "alpha": 1.702, "limit": 7.0, "interleaved": True, "bias": True}
MXFP4 = {"format": "mxfp4 1x32 e8m0", "hidden": 288, "width": 96}
GROUPED = {"scoring": "sigmoid", "bias_dtype": "float32", "groups": 4, "kept_groups": 2}
ROUTER = {"experts": 32, "top_k": 4, "scoring": "softmax", "renormalize": True}
HEADS = {"q_heads": 4, "kv_heads": 2, "head": 64, "rotated": 64, "table_dtype": "bfloat16"}
LINEAR = {"n": 256, "k": 384, "bias": True, "format": "fp8 1x0 float32", "for_aiter": True}
# name -> the double's kernel, the op and the site's facts
SITES = {
    "16 bits": ("experts", "experts", EXPERTS | {"experts": 12, "top_k": 8}),
    "two ranks": ("experts", "experts", EXPERTS | {"ranks": 2}),
    "blocks": ("experts", "experts", EXPERTS | {"format": "fp8 128x128 float32"}),
    "channels": ("experts", "experts", EXPERTS | {"format": "fp8 1x0 float32"}),
    "MXFP4": ("experts", "experts", EXPERTS | MXFP4 | GPT_OSS),
    "softmax": ("router", "choose_experts", ROUTER),
    "groups": ("router", "choose_experts", ROUTER | GROUPED),
    "q and k": ("qk_rope", "qk_rope", HEADS | {"normed": True, "writes": True}),
    "FP8 by channel": ("fp8", "fp8_linear", LINEAR),
    "FP8 by tensor": ("fp8", "fp8_linear", LINEAR | {"format": "fp8 0x0 float32"}),
}


def checked(start, arch, names, fault=""):
    sites = {name: (SITES[name][1], {"dtype": "bfloat16"} | SITES[name][2]) for name in names}
    variables = {"REHEARSE_SITES": json.dumps(sites), "AITER_DOUBLE_FAULT": fault}
    found = start(arch, "strict", probes=["calls_to_aiter"], **variables)["calls_to_aiter"]
    assert isinstance(found, dict) and all(found.values()), found
    return {name: {(status, detail.partition(":")[0]) for status, detail in found[name]} for name in names}, found


@pytest.mark.parametrize("arch", [pytest.param("gfx942", marks=pytest.mark.full), "gfx950"])
def test_sound_kernels_pass(start, arch):
    # MXFP4 is ours on gfx942, and a CPU has no GEMM for that GPU's form of FP8.
    names = [name for name in SITES if arch == "gfx950" or name not in ("MXFP4", "FP8 by tensor")]
    outcomes, details = checked(start, arch, names)
    assert outcomes == {name: {("passed", "")} for name in names}, details


@pytest.mark.full
@pytest.mark.parametrize("fault", ["experts:halved", "router:wrong", "qk_rope:wrong", "fp8:halved"])
def test_a_faulty_kernel_fails_on_every_call(start, fault):
    names = [name for name, (kernel, *_) in SITES.items() if fault.startswith(kernel)]
    outcomes, details = checked(start, "gfx950", names, fault)
    assert outcomes == {name: {("failed", "wrong numbers")} for name in names}, details


def saved(folder, architecture, config):
    config.architectures, config.dtype = [architecture], "bfloat16"
    config.save_pretrained(folder)
    return str(folder)


def built(start, model, bars, *flags):
    asked = {"probes": ["build_once_disabled"], "REHEARSE_DISABLED": json.dumps(bars)}
    return start("gfx950", "strict", "--model-path", model, *flags, **asked)["build_once_disabled"]


@pytest.mark.full
def test_a_disabled_router_is_refused_only_where_ours_cannot_take_its_place(start, tmp_path):
    model = saved(tmp_path, "Glm4MoeForCausalLM", transformers.Glm4MoeConfig(num_hidden_layers=2, head_dim=128))
    bars = {"choose_experts": "it hung"}
    assert built(start, model, bars, "--disable-shared-experts-fusion") == "built"
    assert "it hung. Pass --disable-shared-experts-fusion" in built(start, model, bars)


@pytest.mark.full
def test_experts_in_a_form_that_we_lack_are_refused_once_aiters_have_failed(start, tmp_path):
    """Llama 4 weighs an expert's input, where ours weigh its result."""
    model = saved(tmp_path, "Llama4ForCausalLM", transformers.Llama4TextConfig(num_hidden_layers=2))
    assert "it hung. Set SGLANG_USE_AITER=0" in built(start, model, {"experts": "it hung"})
    assert built(start, model, {"experts": f"{NOT_CHECKED} (it was still building)"}) == "built"
