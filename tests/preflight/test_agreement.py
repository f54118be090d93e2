"""A model is described alike for an absent GPU, on a ROCm host, and by the estimate that needs no SGLang."""

import json
from dataclasses import replace

import pytest

from sglang_amd_layers.checks.cases import routed_sites
from sglang_amd_layers.cli.options import description_of, machine_for
from sglang_amd_layers.hardware import environment
from sglang_amd_layers.preflight.route_table import route_table
from tests import configs
from tests.servers import ON_THE_CPU, in_process, simulated_gpu
from tests.support import slow

pytestmark = pytest.mark.usefixtures("forked_describer")


@pytest.fixture
def hide_sglang(monkeypatch):
    installed = environment.installed_version
    return lambda: monkeypatch.setattr(
        environment, "installed_version", lambda name: None if name == "sglang" else installed(name)
    )


@ON_THE_CPU
@pytest.mark.full
@pytest.mark.parametrize(
    "model, form",
    [
        *(
            ("Qwen3-8B", form)
            for form in (None, "gptq", "auto-round", "quark int4", "compressed int4", "compressed fp8")
        ),
        *((model, None) for model in ("Gemma-3-4B", "Qwen3.5-9B", "DeepSeek-V3-like", "gpt-oss-20b")),
        ("Qwen3-30B-A3B", "compressed int4"),
    ],
)
def test_sglangs_rocm_branches_build_the_same_model(tmp_path, monkeypatch, model, form):
    model, absent = configs.write(tmp_path, model, form), machine_for("gfx1151", aiter=False)
    described = description_of(model, [], absent, memory_gib=24)
    for name, value in simulated_gpu("gfx1151").items():
        monkeypatch.setenv(name, value)
    simulated = description_of(model, [], replace(absent, device_name="Simulated GPU"), memory_gib=24)
    assert described.model and simulated == described


@pytest.mark.parametrize(
    "model, form, card, flags",
    [
        ("Qwen3-8B", None, "RX 7900 XTX", []),
        ("Qwen3-8B", "fp8", "RX 9070 XT", ["--kv-cache-dtype", "fp8_e5m2"]),
        ("Qwen3-32B", "awq", "RX 7900 XTX", []),
        slow("Qwen2.5-7B", "gptq act-order", "RX 7600", []),
        slow("Llama-3.2-3B", "gptq 8-bit", "RX 9070 XT", ["--tp-size", "2"]),
        slow("Qwen3-8B", "compressed int4", "RX 9070 XT", []),
        ("Qwen3-32B", None, "MI300X", ["--tp-size", "2"]),
        ("Qwen2.5-7B", None, "MI210", []),
        ("Llama-3.2-3B", None, "Strix Halo", []),
        ("Llama-70B", None, "R9700", []),
    ],
)
def test_the_estimate_agrees_with_sglang(tmp_path, hide_sglang, model, form, card, flags):
    model, machine = configs.write(tmp_path, model, form), machine_for(card, aiter=True)
    built = description_of(model, flags, machine, card)
    hide_sglang()
    estimated = description_of(model, flags, machine, card)
    assert estimated.estimated and not built.estimated
    assert route_table(estimated.model, machine) == route_table(built.model, machine)
    assert [site.digest for site in routed_sites(estimated.model)] == [
        site.digest for site in routed_sites(built.model)
    ]
    assert estimated.verdict.fits == built.verdict.fits
    assert estimated.verdict.weights_gib == pytest.approx(built.verdict.weights_gib, rel=0.01)
    assert (estimated.verdict.kv_tokens or 0) == pytest.approx(built.verdict.kv_tokens or 0, rel=0.02)


def test_the_estimate_says_that_it_is_one(tmp_path, hide_sglang):
    hide_sglang()
    words = "explain", "--model", configs.write(tmp_path), "--arch", "gfx1201"
    assert "Verdict (estimated)" in in_process(*words).stdout
    assert json.loads(in_process(*words, "--json").stdout)["estimated"]


@pytest.mark.parametrize(
    "model, form, changes",
    [
        *((model, None, {}) for model in ("Gemma-3-4B", "Qwen3.5-9B", "StarCoder2-3B", "Qwen3-30B-A3B")),
        *(("Qwen3-8B", form, {}) for form in ("awq gemv", "gptq 3-bit", "gptq, MLP only")),
        ("Qwen3-8B", None, {"head_dim": None}),
    ],
)
def test_the_estimate_refuses_what_it_cannot_know(tmp_path, hide_sglang, model, form, changes):
    hide_sglang()
    result = in_process("explain", "--model", configs.write(tmp_path, model, form, **changes), "--arch", "gfx1201")
    assert result.exit_code == 2 and "Only SGLang can describe" in result.stderr and "pip install" in result.stderr
