"""Checkpoints from the formats' own tools through the real server, against transformers on their twins."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from sglang_amd_layers.accuracy.validation.parity import DRIFT_BOUNDS
from sglang_amd_layers.accuracy.validation.reference import load_reference
from sglang_amd_layers.server.launch import ServerFailed
from tests.damage import Checkpoint
from tests.quantized_checkpoints import pair
from tests.rehearsal.test_production import write_adapter
from tests.servers import NO_INTERPRETER, ON_THE_CPU, serve, simulated_gpu, token_prompts
from tests.support import slow

STRICT = {"SGLANG_AMD_LAYERS_STRICT": "1"}
FP16 = DRIFT_BOUNDS["float16"]
SHORT = token_prompts(5, 40)
# The last is past the rows that the fused kernel takes.
LONG = token_prompts(3, 40, 300)
WITH_FP8 = {"compressed-mixed": {"int_linear", "fp8_linear"}, "fp8-weights": {"fp8_linear"}}


@contextmanager
def on_the_cpu(model, folder, *flags, dtype="float16", env=NO_INTERPRETER):
    flags = "--dtype", dtype, "--skip-server-warmup", *flags
    with serve(model, *flags, log=folder / f"{Path(model).parent.name}-{dtype}.log", env=STRICT | env) as server:
        yield server


@contextmanager
def on_a_radeon(model, folder, *flags, dtype="float16", **variables):
    log = folder / f"{Path(model).parent.name}-{dtype}.log"
    with serve(model, "--dtype", dtype, *flags, log=log, env=simulated_gpu("gfx1100", **STRICT, **variables)) as server:
        yield server


def quantized_routes(server, rank=0):
    return {op: routes for op, routes in server.routes(rank).items() if op in ("int_linear", "fp8_linear")}


def assert_the_adapter_applies(server, merged):
    """Both ways: the base model must be far from the merged one, or the adapter would prove nothing."""

    def error(adapter):
        scoring = {"return_logprob": True, "logprob_start_len": 0, "sampling_params": {"max_new_tokens": 8}}
        meta = server.post("/generate", input_ids=SHORT[1], lora_path=adapter, **scoring).json()["meta_info"]
        values, tokens, _ = zip(*meta["input_token_logprobs"], *meta["output_token_logprobs"], strict=True)
        rows = merged(torch.tensor([tokens[:-1]])).logits[0].detach().log_softmax(-1)
        return (rows[range(len(rows)), tokens[1:]] - torch.tensor(values[1:])).abs().mean().item()

    adapted, base = error("tuned"), error(None)
    print(f"with the adapter {adapted:.2g}, without {base:.2g}")
    assert adapted < FP16 and base > 10 * FP16


@ON_THE_CPU
class TestOnTheCpu:
    @pytest.mark.parametrize(
        "name, dtype",
        [
            ("awq", "bfloat16"),
            slow("gptq", "float16"),
            slow("auto-round", "float16"),
            slow("compressed-mixed", "float16"),
            slow("quark", "float16"),
            slow("awq", "float16"),
            slow("gptq-act-order", "float16"),
            slow("gptq-v2", "float16"),
            slow("gptq", "bfloat16"),
            slow("auto-round-gptq", "float16"),
            slow("auto-round-awq", "float16"),
            slow("auto-round-compressed", "bfloat16"),
            slow("compressed", "float16"),
            slow("w8a8", "bfloat16"),
            slow("fp8-weights", "float16"),
        ],
    )
    def test_a_checkpoint_agrees_with_its_float_copy(self, tmp_path, name, dtype):
        model, twin = pair(name)
        with on_the_cpu(model, tmp_path, dtype=dtype) as server:
            assert server.error(load_reference(twin), SHORT).within(DRIFT_BOUNDS[dtype])
            assert quantized_routes(server) == {op: {"torch"} for op in WITH_FP8.get(name, ["int_linear"])}

    @pytest.mark.full
    def test_our_triton_kernels_agree_too(self, tmp_path):
        model, twin = pair("compressed")
        with on_the_cpu(model, tmp_path, env={}) as server:
            assert server.error(load_reference(twin), SHORT, 4).within(FP16)
            assert "triton" in server.routes()["int_linear"]

    @pytest.mark.full
    def test_one_layers_zero_points_off_by_one_would_fail(self, tmp_path):
        model, twin = pair("awq")
        path = shutil.copytree(model, tmp_path / "model") / "model.safetensors"
        weights = load_file(path)
        weights["model.layers.1.mlp.up_proj.qzeros"] ^= 0x11111111
        save_file(weights, path, {"format": "pt"})
        with on_the_cpu(str(path.parent), tmp_path) as server:
            error = server.error(load_reference(twin), SHORT)
        assert min(error.prefill, error.decode) > max(DRIFT_BOUNDS.values())

    @pytest.mark.full
    def test_a_tensor_too_long_for_its_two_ranks_stops_the_start(self, tmp_path):
        checkpoint, name = Checkpoint(pair("awq")[0], tmp_path / "model"), "model.layers.0.mlp.down_proj.qweight"
        checkpoint.tensors[name] = checkpoint.tensors[name].repeat(2, 1)
        env = NO_INTERPRETER | {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
        with pytest.raises(ServerFailed), on_the_cpu(checkpoint.save(), tmp_path, "--tp-size", "2", env=env):
            pass
        assert (
            f"{name} has the shape (1024, 32), where the model needs (512, 32)"
            in next(tmp_path.glob("*.log")).read_text()
        )

    @pytest.mark.full
    def test_two_pipeline_stages_each_answer_for_their_own_layers(self, tmp_path):
        model, twin = pair("gptq")
        env = NO_INTERPRETER | {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
        with on_the_cpu(model, tmp_path, "--pp-size", "2", env=env) as server:
            assert server.error(load_reference(twin), SHORT).within(FP16)

    @pytest.mark.full
    @pytest.mark.parametrize("name", ["awq", "gptq", "compressed", "quark", "w8a8"])
    def test_tensor_parallel_2(self, tmp_path, name):
        model, twin = pair(name)
        env = NO_INTERPRETER | {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
        with on_the_cpu(model, tmp_path, "--tp-size", "2", env=env) as server:
            assert server.error(load_reference(twin), SHORT).within(FP16)
            assert all(quantized_routes(server, rank) == {"int_linear": {"torch"}} for rank in (0, 1))


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.skipif(bool(torch.version.hip), reason="rehearses ROCm on NVIDIA")
class TestOnASimulatedRadeon:
    @pytest.mark.parametrize(
        "name, dtype",
        [
            ("awq", "bfloat16"),
            ("gptq", "float16"),
            ("auto-round-gptq", "bfloat16"),
            ("compressed", "float16"),
            ("compressed-mixed", "float16"),
            ("quark", "float16"),
        ],
    )
    def test_a_checkpoint_agrees_with_its_float_copy(self, tmp_path, name, dtype):
        model, twin = pair(name)
        reference = load_reference(twin)
        with on_a_radeon(model, tmp_path, dtype=dtype) as server:
            # One request alone decodes with the kernel for a single row.
            for prompts in (LONG, LONG[1:2]):
                assert server.error(reference, prompts, 48).within(DRIFT_BOUNDS[dtype])
            routes = quantized_routes(server)
        assert routes == {op: {"triton", "triton_dequantized"} for op in WITH_FP8.get(name, ["int_linear"])}
        assert "cuda graph: True" in server.log.read_text()

    def test_lora(self, tmp_path):
        model, twin = pair("awq")
        write_adapter(tmp_path / "adapter", merged := load_reference(twin))
        with on_a_radeon(model, tmp_path, "--lora-paths", f"tuned={tmp_path / 'adapter'}") as server:
            assert_the_adapter_applies(server, merged)
            assert "triton" in server.routes()["int_linear"]

    def test_torch_compile(self, tmp_path):
        model, twin = pair("compressed-mixed")
        flags = "--enable-torch-compile", "--cuda-graph-bs-decode", "4"
        env = {"SGLANG_TORCH_COMPILE_MODE": "default", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        with on_a_radeon(model, tmp_path, *flags, **env) as server:
            assert server.error(load_reference(twin), LONG).within(FP16)
            assert "triton" in server.routes()["int_linear"]
