"""Seeded mixture-of-experts models through the real server, against transformers."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from sglang_amd_layers.accuracy.validation import parity
from sglang_amd_layers.accuracy.validation.parity import DRIFT_BOUNDS
from sglang_amd_layers.accuracy.validation.reference import load_reference
from sglang_amd_layers.server.launch import ServerFailed
from tests import checkpoints
from tests.expert_choices import NOTHING_TO_PIN, REPORT_CHOICES, traces_with_the_same_experts
from tests.quantized_checkpoints import EXPERT_NAMES, pair
from tests.servers import NO_INTERPRETER, ON_THE_CPU, serve, simulated_gpu, token_prompts
from tests.serving.test_quantized import on_a_radeon, on_the_cpu
from tests.support import DEVICE

# Seven requests leave a graph of eight a padded row.
PROMPTS = token_prompts(3, 20, 40, 50, 60, 70, 100)
FP8 = ("fp8 block", "fp8 channel", "fp8 tensor")
EVERY_KIND = ("qwen3_moe", "mixtral", "mixtral awq", "gpt_oss", "glm4_moe", "mxfp4", *FP8, *EXPERT_NAMES)
ONE_RANK = NO_INTERPRETER | NOTHING_TO_PIN
TWO_RANKS = ONE_RANK | {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}


def checkpoint(folder, name):
    """The tests of `accuracy.reference` hold its reading of a quantized one to that of the format's own tool."""
    if name in EXPERT_NAMES:
        return pair(name)[0]
    if name in FP8:
        return checkpoints.seeded_fp8(folder, name.split()[1], family="qwen3_moe", num_key_value_heads=4)[0]
    if name == "mixtral awq":
        return checkpoints.seeded_awq(folder, family="mixtral")[0]
    if name == "mxfp4":
        return checkpoints.seeded_mxfp4(folder / "model")
    return checkpoints.seeded(folder / "model", name)


def dtype_of(name):
    """SGLang serves MXFP4, and MLA on ROCm, in bfloat16 only, FP8 in 16 bits, and gpt-oss as it is stored."""
    if DEVICE == "cpu":
        return "bfloat16" if name == "mxfp4" else "float16" if name in (*FP8, "gpt_oss") else "float32"
    return "bfloat16" if name in ("mxfp4", "deepseek_v3") else "float16"


def assert_agrees(server, model, name, batches=(PROMPTS,)):
    traces, exact, overruled = traces_with_the_same_experts(server, load_reference(model), batches)
    drift, bound = parity.drift(traces, exact), DRIFT_BOUNDS[dtype_of(name)]
    print(f"{name}: drift {drift}, {overruled:.2%} of choices differ")
    # Rounding moves a router's logits about as far as it moves the head's, and few gaps are that narrow.
    assert drift.within(bound) and overruled <= bound


def expert_routes(server, rank=0):
    return [server.routes(rank).get(op) for op in ("choose_experts", "experts")]


@ON_THE_CPU
class TestOnTheCpu:
    @pytest.mark.full
    @pytest.mark.parametrize("name", EVERY_KIND)
    def test_a_checkpoint_agrees_with_transformers(self, tmp_path, name):
        model = checkpoint(tmp_path, name)
        with on_the_cpu(model, tmp_path, REPORT_CHOICES, dtype=dtype_of(name), env=ONE_RANK) as server:
            assert_agrees(server, model, name)
            assert expert_routes(server) == [{"torch"}] * 2

    @pytest.mark.full
    @pytest.mark.parametrize(
        "name, ep_size",
        [("moe-awq", 1), ("moe-compressed", 2), ("fp8 block", 1), ("mxfp4", 1), ("mxfp4", 2), ("glm4_moe", 2)],
    )
    def test_two_ranks(self, tmp_path, name, ep_size):
        model, flags = checkpoint(tmp_path, name), ("--tp-size", "2", "--ep-size", str(ep_size))
        with on_the_cpu(model, tmp_path, REPORT_CHOICES, *flags, dtype=dtype_of(name), env=TWO_RANKS) as server:
            assert_agrees(server, model, name)
            assert expert_routes(server, 0) == expert_routes(server, 1) == [{"torch"}] * 2

    @pytest.mark.full
    def test_fp8_made_at_load(self, tmp_path):
        """It rounds as the checkpoint with a scale for each channel was rounded."""
        rounded, source = checkpoint(tmp_path, "fp8 channel"), tmp_path / "source"
        checkpoints.seeded(source, "qwen3_moe", num_key_value_heads=4)
        with on_the_cpu(str(source), tmp_path, REPORT_CHOICES, "--quantization", "fp8", env=ONE_RANK) as server:
            assert_agrees(server, rounded, "fp8 channel")

    @pytest.mark.full
    def test_experts_that_are_not_stored_as_the_config_says_stop_the_start(self, tmp_path):
        path = shutil.copytree(pair("moe-awq")[0], tmp_path / "model") / "model.safetensors"
        kept = {name: one for name, one in load_file(path).items() if "1.mlp.experts.4.up_proj" not in name}
        save_file(kept, path, {"format": "pt"})
        with pytest.raises(ServerFailed), on_the_cpu(str(path.parent), tmp_path):
            pass
        assert "no model.layers.1.mlp.experts.4.up_proj.qweight" in next(tmp_path.glob("*.log")).read_text()


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.skipif(bool(torch.version.hip), reason="rehearses ROCm on NVIDIA")
class TestOnASimulatedRadeon:
    @pytest.mark.parametrize("name", [*EVERY_KIND, "deepseek_v3"])
    def test_a_checkpoint_agrees_with_transformers(self, tmp_path, name):
        model, flags = checkpoint(tmp_path, name), (REPORT_CHOICES, "--decode-log-interval", "8")
        with on_a_radeon(model, tmp_path, *flags, dtype=dtype_of(name)) as server:
            assert_agrees(server, model, name)
            # One request alone decodes with the kernel for a single row.
            assert_agrees(server, model, name, [[prompt] for prompt in PROMPTS[:5]])
            assert expert_routes(server) == [{"triton"}] * 2
        assert "cuda graph: True" in server.log.read_text()

    def test_sglangs_own_kernels_scale_once_too(self, tmp_path):
        model = checkpoint(tmp_path, "glm4_moe")
        with on_a_radeon(model, tmp_path, REPORT_CHOICES, SGLANG_AMD_LAYERS_STOCK="experts,router") as server:
            assert_agrees(server, model, "glm4_moe")
            assert expert_routes(server) == [None, None]

    def test_the_stand_ins_serve_with_every_hook_off(self, tmp_path):
        model = checkpoint(tmp_path, "qwen3_moe")
        with on_a_radeon(model, tmp_path, REPORT_CHOICES, SGLANG_AMD_LAYERS_STOCK="all") as server:
            assert_agrees(server, model, "qwen3_moe")

    def test_deterministic_mode(self, tmp_path):
        with on_a_radeon(checkpoint(tmp_path, "moe-awq"), tmp_path, "--enable-deterministic-inference") as server:
            assert parity.collect(server.client, PROMPTS[2:3])[0] == parity.collect(server.client, PROMPTS)[2]
            assert expert_routes(server) == [{"triton"}] * 2

    def test_torch_compile(self, tmp_path):
        model, flags = checkpoint(tmp_path, "moe-awq"), ("--enable-torch-compile", "--cuda-graph-bs-decode", "8")
        env = {"SGLANG_TORCH_COMPILE_MODE": "default", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        with on_a_radeon(model, tmp_path, REPORT_CHOICES, *flags, **env) as server:
            assert_agrees(server, model, "moe-awq")
            assert expert_routes(server) == [{"triton"}] * 2


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.skipif(bool(torch.version.hip), reason="rehearses ROCm on NVIDIA")
class TestOnASimulatedInstinct:
    """No `doctor` has run. A planted fault would show in the numbers, if its kernel served."""

    @staticmethod
    def serving(tmp_path, model, dtype, fault=""):
        env = simulated_gpu("gfx950", "strict", AITER_DOUBLE_FAULT=fault)
        flags = REPORT_CHOICES, "--dtype", dtype, "--attention-backend", "triton"
        return serve(model, *flags, log=tmp_path / "instinct.log", env=env)

    @pytest.mark.parametrize(
        "name, fault, routes",
        [
            ("glm4_moe", "", [None, {"stock"}]),
            ("glm4_moe", "router:halved", [{"triton"}, {"stock"}]),
            ("glm4_moe", "experts:wrong", [None, {"triton"}]),
            ("mxfp4", "experts:halved", [None, {"triton"}]),
            ("fp8 block", "experts+fp8:halved", [None, {"triton"}]),
        ],
    )
    def test_ours_takes_the_place_of_a_faulty_kernel_of_aiters(self, tmp_path, name, fault, routes):
        model = checkpoint(tmp_path, name)
        with self.serving(tmp_path, model, dtype_of(name), fault) as server:
            assert_agrees(server, model, name)
            assert expert_routes(server) == routes
        assert ("Not using" in server.log.read_text()) == bool(fault)
