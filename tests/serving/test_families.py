"""Seeded Gemma, hybrid and MLA models through the real server, against transformers."""

import pytest
import torch

from sglang_amd_layers.accuracy.validation import parity
from sglang_amd_layers.accuracy.validation.parity import DRIFT_BOUNDS
from sglang_amd_layers.accuracy.validation.reference import load_reference, reference_traces
from tests import checkpoints
from tests.configs import FORMATS
from tests.damage import Checkpoint
from tests.expert_choices import NOTHING_TO_PIN, REPORT_CHOICES, traces_with_the_same_experts
from tests.packing import mtp_tensors
from tests.quantized_checkpoints import MLA_NAMES, pair
from tests.servers import NO_INTERPRETER, ON_THE_CPU, serve, simulated_gpu, token_prompts
from tests.serving.test_quantized import STRICT
from tests.support import doubled

NO_CHOICES = ("gemma3", "gemma4", "gemma4_shared", "gemma4_moe", "qwen3_5")
MLA = ("deepseek_v2", "glm4_moe_lite", "glm4_moe_lite fp8", "glm4_moe_lite fp8 per tensor", *MLA_NAMES)
FAMILIES = (*NO_CHOICES, "qwen3_5_moe 4-bit", "qwen3_next", *MLA)
# Three requests leave a graph of four a padded row. A hybrid keeps a prefix's state only at a multiple of 64 tokens.
PROMPTS, (PREFIX,) = token_prompts(3, 40, 300), token_prompts(256)


def checkpoint(folder, name):
    family, _, form = name.partition(" ")
    if name in MLA_NAMES:
        return pair(name)[0]
    if scheme := {"fp8": "block", "fp8 per tensor": "tensor"}.get(form):
        return checkpoints.seeded_fp8(folder, scheme, family=family)[0]
    if form == "4-bit":
        return checkpoints.seeded_gptq_experts(folder / "model", family)
    # Gemma 3 scales the angles of its global layers only.
    scaled = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "head_dim": 256}
    sizes = {"gemma3": scaled, "qwen3_5": checkpoints.GATED}.get(name, {})
    return checkpoints.seeded(folder / "model", family, **sizes)


def traces_and_exact(server, reference, prompts, prefix, has_experts):
    if has_experts:
        return traces_with_the_same_experts(server, reference, [prompts], prefix)
    if prefix:
        server.post("/generate", input_ids=prefix, sampling_params={"max_new_tokens": 1})
    traces = parity.collect_together(
        server.client, [prefix + one for one in prompts], [len(prefix)] * len(prompts), 24, 600
    )
    return traces, reference_traces(reference, traces), 0


def serve_and_compare(folder, name, dtype, *flags, env):
    """Returns the routes that ran, and the log."""
    model, has_experts, bound = checkpoint(folder, name), name not in NO_CHOICES, DRIFT_BOUNDS[dtype]
    flags = "--dtype", dtype, *flags, *[REPORT_CHOICES] * has_experts
    with serve(model, *flags, log=folder / "server.log", env=env | STRICT) as server:
        reference = load_reference(model)
        for prompts, prefix in ((PROMPTS, []), (token_prompts(30, 70), PREFIX)):
            traces, exact, overruled = traces_and_exact(server, reference, prompts, prefix, has_experts)
            drift, cached = parity.drift(traces, exact), [trace.cached_tokens for trace in traces]
            print(f"{name}: drift {drift}, {overruled:.2%} of choices differ, cached {cached}")
            assert drift.within(bound) and overruled <= bound
            assert min(cached) >= len(prefix) // 2
        return server.routes(), server.log.read_text()


@ON_THE_CPU
@pytest.mark.full
@pytest.mark.parametrize("name", ("gemma3", *MLA))
def test_on_the_cpu(tmp_path, name):
    dtype = "float16" if "fp8" in name else "float32"
    routes, _ = serve_and_compare(tmp_path, name, dtype, "--skip-server-warmup", env=NO_INTERPRETER | NOTHING_TO_PIN)
    assert routes["rms_norm"] == routes["decode_attention"] == routes["extend_attention"] == {"torch"}


@ON_THE_CPU
@pytest.mark.full
def test_qwen3_5_in_gptq_with_its_gates_and_decays_in_16_bits(tmp_path):
    source = checkpoints.seeded(tmp_path / "source", "qwen3_5", **checkpoints.GATED)
    checkpoint = Checkpoint(source, tmp_path / "model").configure(FORMATS["gptq"])
    model = checkpoint.quantize("_proj|in_proj_qkv|in_proj_z|lm_head", checkpoints.as_gptq).save()
    flags = "--dtype", "float16", "--skip-server-warmup", "--max-running-requests", "2", "--disable-radix-cache"
    with serve(model, *flags, log=tmp_path / "server.log", env=doubled(INTERPRET_HYBRIDS="1")) as server:
        assert server.error(load_reference(model), token_prompts(20), 4).within(DRIFT_BOUNDS["float16"])
        assert server.routes()["delta_step"] == {"triton"}


@ON_THE_CPU
@pytest.mark.full
def test_a_state_saved_in_decode_serves_the_next_turn(tmp_path):
    """The gates and decays are in GPTQ here, so their projection runs as a layer."""
    source = checkpoints.seeded(tmp_path / "source", "qwen3_5", linear_num_value_heads=8)
    checkpoint = Checkpoint(source, tmp_path / "model").configure(FORMATS["gptq"])
    model = checkpoint.quantize(r"_proj(_\w+)?", checkpoints.as_gptq).save()
    flags = "--dtype", "float16", "--skip-server-warmup", "--max-running-requests", "2"
    saving = "--mamba-radix-cache-strategy", "extra_buffer", "--mamba-track-interval", "64"
    with serve(model, *flags, *saving, log=tmp_path / "server.log", env=doubled(INTERPRET_HYBRIDS="1")) as server:
        (first,) = parity.collect(server.client, token_prompts(60), 8)
        (second,) = parity.collect_together(server.client, [first.tokens], [64], 4, 600)
        (step,) = (site for site in server.ranks()[0]["sites"] if site["op"] == "delta_step")
        assert "hidden" not in step["facts"] and server.routes()["delta_step"] == {"triton"}
    assert second.cached_tokens == 64
    for trace in first, second:
        assert parity.drift([trace], reference_traces(load_reference(model), [trace])).within(DRIFT_BOUNDS["float16"])


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.skipif(bool(torch.version.hip), reason="rehearses ROCm on NVIDIA")
@pytest.mark.parametrize("arch, dtype", [("gfx1100", "float16"), ("gfx1201", "bfloat16")])
@pytest.mark.parametrize("name", FAMILIES)
def test_on_a_simulated_radeon(tmp_path, name, arch, dtype):
    env = simulated_gpu(arch, TRITON_PRINT_AUTOTUNING="1")
    flags = "--decode-log-interval", "8", "--cuda-graph-bs-decode", "1", "4", "--max-total-tokens", "8192"
    routes, log = serve_and_compare(tmp_path, name, dtype, *flags, "--max-running-requests", "4", env=env)
    fused = [] if name in MLA else ["qk_rope"]
    fused += ["delta_step"] * name.startswith("qwen3_5")
    assert "not checked yet" not in log
    assert all(routes[op] == {"triton"} for op in ("rms_norm", "decode_attention", "extend_attention", *fused))
    assert "cuda graph: True" in log and "autotuning" not in log.lower()


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.skipif(bool(torch.version.hip), reason="rehearses ROCm on NVIDIA")
def test_mtp_in_16_bits_beside_a_target_and_a_head_in_gptq(tmp_path):
    checkpoint = Checkpoint(checkpoints.seeded(tmp_path / "source", "qwen3_5", **checkpoints.GATED), tmp_path / "model")
    draft = mtp_tensors(checkpoint.tensors)
    checkpoint.configure(FORMATS["gptq"]).quantize("_proj|lm_head", checkpoints.as_gptq).tensors |= draft
    flags = "--speculative-algorithm", "NEXTN", "--max-total-tokens", "8192", "--max-running-requests", "4"
    with serve(
        checkpoint.save(), "--dtype", "float16", *flags, log=tmp_path / "server.log", env=simulated_gpu("gfx1100")
    ) as server:
        assert server.error(load_reference(str(checkpoint.folder)), PROMPTS).within(DRIFT_BOUNDS["float16"])
