"""Whether a model starts and fits, from its config alone."""

import json

import pytest
import transformers

from tests import configs
from tests.servers import ON_THE_CPU, in_process

pytestmark = pytest.mark.usefixtures("forked_describer")


def explain(model, arch, *flags):
    result = in_process("explain", "--model", model, "--json", *(["--arch", arch] if arch else []), *flags)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def routes(answer):
    return {layer["name"]: layer["decode"]["route"] for layer in answer["layers"]}


@pytest.mark.parametrize(
    "model, form, arch, refusal",
    [
        ("Qwen3-8B", "awq", "gfx1201", None),
        ("Qwen3-8B", "gptq", "gfx1201", None),
        ("Qwen3-8B", "auto-round", "gfx1201", None),
        ("Qwen3-8B", "quark int4", "gfx1100", None),
        ("Qwen3-8B", "compressed fp8", "gfx1100", None),
        ("Qwen3-8B", "quark mxfp4", "gfx950", None),
        ("Qwen3-8B", "quark mxfp4", "gfx1201", "Quark MXFP4"),
        ("Qwen3-8B", "quark fp8", "gfx1100", "multiplies in FP8"),
        ("Qwen3-8B", "compressed int4", "gfx942", None),
        ("Qwen3-8B", "compressed int8", "gfx1201", None),
        ("Qwen3-8B", "compressed fp8 weights", "gfx942", None),
        ("Qwen3-8B", "gptq act-order", "gfx1201", None),
        ("Qwen3-8B", "gptq 3-bit", "gfx1201", "3 bits"),
        ("Qwen3-8B", "awq gemv", "gfx1201", "gemv"),
        ("Qwen3-8B", "bitsandbytes", "gfx1201", "bitsandbytes"),
        ("Qwen3-30B-A3B", None, "gfx1201", None),
        ("Qwen3-30B-A3B", "fp8", "gfx942", None),
        ("Qwen3-30B-A3B", "awq", "gfx1201", None),
        ("Qwen3-Next", None, "gfx942", None),
        ("DeepSeek-V3-like", None, "gfx942", None),
        ("gpt-oss-20b", None, "gfx950", None),
        ("gpt-oss-20b", None, "gfx1201", None),
    ],
)
def test_a_checkpoint_starts_or_is_refused_by_name(tmp_path, model, form, arch, refusal):
    verdict = explain(configs.write(tmp_path, model, form), arch)["verdict"]
    assert (verdict["starts"], verdict["fits"], verdict["kv_tokens"]) == (refusal is None, None, None)
    assert refusal in verdict["why"][0] if refusal else verdict["why"] == []
    assert "build AITER" not in str(verdict["why"])


@pytest.mark.parametrize(
    "model, form, refusal",
    [
        ("DeepSeek-V2-Lite", None, None),
        ("DeepSeek-V3-like", None, None),
        ("DeepSeek-V2-Lite", "fp8", None),
        ("DeepSeek-V2-Lite", "awq", None),
    ],
)
def test_with_sgl_kernel_but_no_aiter(tmp_path, monkeypatch, model, form, refusal):
    monkeypatch.setenv("SGLANG_USE_AITER", "0")
    why = explain(configs.write(tmp_path, model, form, intermediate_size=11008), "gfx950")["verdict"]["why"]
    assert refusal in " ".join(why) if refusal else not why


def test_integer_mla_is_refused_where_sglang_reads_its_weights_for_aiter(tmp_path):
    verdict = explain(configs.write(tmp_path, "GLM-4.7-Flash", "awq"), "gfx950")["verdict"]
    assert not verdict["starts"] and "Set SGLANG_USE_AITER=0" in verdict["why"][0]


def test_a_config_that_sglang_rejects_still_gets_estimated_routes(tmp_path):
    answer = explain(configs.write(tmp_path, quantization_config={"quant_method": "fp8"}), "gfx1100")
    assert not answer["verdict"]["starts"] and "activation_scheme" in answer["verdict"]["why"][0]
    assert answer["estimated"] and routes(answer)["o_proj"] == "triton"


def test_awq_starts_in_bfloat16(tmp_path):
    answer = explain(configs.write(tmp_path, form="awq", dtype="bfloat16", num_hidden_layers=1), "gfx1100")
    assert answer["verdict"]["starts"] and "int_linear" in str(answer["layers"])


@pytest.mark.parametrize("name", ["model.gguf", "MODEL.GGUF", "no-suffix", ""])
def test_a_bad_gguf_file_gets_a_plain_refusal(tmp_path, name):
    (tmp_path / (name or "in-a-folder.gguf")).write_bytes(b"GGUF\3\0\0\0")
    verdict = explain(tmp_path / name, "RX 9070 XT")["verdict"]
    assert not verdict["starts"] and "is cut short or damaged" in verdict["why"][0]
    result = in_process("serve", tmp_path / name, "--dry-run", "--arch", "gfx1201")
    assert result.exit_code == 2 and "is cut short or damaged" in result.stderr


@pytest.mark.parametrize("model, code", [("Llama-70B", 2), ("Qwen3-30B-A3B", 2), ("gpt-oss-20b", 0)])
def test_a_dry_run_exits_2_where_the_start_would_fail(tmp_path, model, code):
    result = in_process("serve", configs.write(tmp_path, model), "--dry-run", "--arch", "RX 9070 XT")
    assert result.exit_code == code and result.stdout.splitlines()[1].startswith("Verdict: ")


def test_the_published_weights_and_pool_of_qwen3_8b():
    """The server of benchmark/results was given 64 GiB."""
    served = json.loads((configs.ROOT / "benchmark/results/h100-serving.json").read_text())["results"]["stock"]
    verdict = explain(configs.ROOT / "benchmark/qwen3-8b", "gfx1100", "--memory-gib", 64)["verdict"]
    assert verdict["weights_gib"] == pytest.approx(served["weights_gib"], rel=0.02)
    assert verdict["kv_tokens"] == pytest.approx(served["kv_tokens"], rel=0.1)


def test_what_is_said_to_fit_does(tmp_path):
    verdict = explain(configs.write(tmp_path, "Qwen3-32B"), "RX 7900 XTX")["verdict"]
    assert (verdict["starts"], verdict["fits"]) == (True, False)
    assert verdict["why"][1] == (
        "What would fit: tensor parallelism over 4 such GPUs (--tp-size 4); an FP8 checkpoint with tensor parallelism "
        "over 2 such GPUs (--tp-size 2); a 4-bit checkpoint (AWQ or GPTQ)."
    )
    for form, ranks in ((None, 4), ("fp8", 2), ("awq", 1)):
        assert explain(configs.write(tmp_path, "Qwen3-32B", form), "RX 7900 XTX", "--tp", ranks)["verdict"]["fits"]


def test_an_fp8_kv_cache_is_advised_where_it_is_enough(tmp_path):
    model, card = configs.write(tmp_path), ("gfx1100", "--memory-gib", 16.93)
    assert "What would fit: an FP8 KV cache" in explain(model, *card)["verdict"]["why"][1]
    assert explain(model, *card, "--kv-cache-dtype", "fp8_e4m3")["verdict"]["fits"]


def test_weights_that_are_quantized_at_load_must_fit_in_16_bits_first(tmp_path):
    verdict = explain(configs.write(tmp_path), "RX 7700 XT", "--quantization", "fp8")["verdict"]
    assert verdict["fits"] is False and verdict["weights_gib"] < 9 and "loaded in 16 bits" in verdict["why"][0]


def test_a_hybrids_recurrent_state_is_counted(tmp_path):
    # In each of 24 layers, 32 heads of 128 x 128 in float32, and the last 3 inputs of 8,192 channels in 16 bits.
    mib = 24 * (32 * 128 * 128 * 4 + 3 * 8192 * 2) / 2**20
    verdict = explain(configs.write(tmp_path, "Qwen3.5-9B"), "RX 7900 XTX")["verdict"]
    assert verdict["fits"] and f"keeps {mib:.3g} MiB of recurrent state, so up to" in " ".join(verdict["why"])


def test_memory_is_not_guessed_where_weights_are_offloaded(tmp_path):
    result = in_process("serve", configs.write(tmp_path), "--dry-run", "--arch", "RX 7600", "--cpu-offload-gb", 12)
    assert result.exit_code == 0 and "not estimated with --cpu-offload-gb" in result.stdout


def test_a_config_that_leaves_out_its_defaults_gives_the_same_answer(tmp_path):
    sparse = configs.write(tmp_path / "sparse", "Gemma-3-4B")
    transformers.AutoConfig.from_pretrained(sparse).save_pretrained(tmp_path / "full")
    assert "num_attention_heads" in json.loads((tmp_path / "full/config.json").read_text())["text_config"]
    first, second = (explain(model, "RX 9070 XT") | {"model": None} for model in (sparse, tmp_path / "full"))
    assert first == second and first["verdict"]["fits"] and first["shapes"]["q_heads"] == 8


@pytest.mark.parametrize(
    "model, expected, absent",
    [
        ("Qwen3.5-9B", {"norm": "triton", "encoder attention": "triton", "linear attention": "stock"}, ["RoPE"]),
        ("Qwen3-Next", {"q/k norm + RoPE": "triton", "MoE experts": "triton"}, ["conv1d"]),
        ("Gemma-4", {"norm": "triton", "attention": "triton", "attention, heads of 512": "triton"}, []),
        ("StarCoder2-3B", {"norm": "stock", "c_fc": "torch"}, ["gate_up_proj", "activation"]),
        ("DeepSeek-V2-Lite", {"kv_b_proj": "torch", "down_proj": "torch", "MLA attention": "triton"}, ["KV write"]),
    ],
)  # fmt: skip
def test_the_layers_are_those_that_sglang_builds(tmp_path, model, expected, absent):
    found = routes(explain(configs.write(tmp_path, model), "gfx1100"))
    assert found.items() >= expected.items() and not found.keys() & absent


@pytest.mark.parametrize(
    "architecture, family, backend",
    [
        ("BertModel", "bert", "triton"),
        ("XLMRobertaForSequenceClassification", "xlm-roberta", "triton"),
        ("Qwen3ForSequenceClassification", "qwen3", "aiter"),
    ],
)
def test_an_encoder_is_kept_off_aiters_causal_attention(tmp_path, architecture, family, backend):
    sizes = {"num_key_value_heads": 32, "num_hidden_layers": 1, "position_embedding_type": "absolute"}
    activation = "silu" if family == "qwen3" else "gelu"
    model = configs.write(tmp_path, architectures=[architecture], model_type=family, hidden_act=activation, **sizes)
    command = "serve", model, "--dry-run", "--arch", "MI300X"
    assert f"Attention backend: {backend}" in in_process(*command).stdout
    asked = in_process(*command, "--attention-backend", "aiter")
    assert (asked.exit_code, "hides later tokens" in asked.output) == ((0, False) if backend == "aiter" else (2, True))


def test_an_encoder_fits_a_small_card_though_its_prompts_are_not_split(tmp_path):
    transformers.BertConfig(architectures=["BertModel"], position_embedding_type="absolute").save_pretrained(tmp_path)
    answer = explain(str(tmp_path), "gfx1201", "--memory-gib", "8")
    assert answer["verdict"]["fits"] and "chunked_prefill_size" not in answer["budget"]


def test_layers_that_a_checkpoint_leaves_in_16_bits_are_routed(tmp_path):
    layers = explain(configs.write(tmp_path, form="gptq, MLP only"), "gfx1100")["layers"]
    found = {layer["name"]: layer["routes"] for layer in layers}
    assert (list(found["qkv_proj"]), list(found["down_proj"])) == (["linear"], ["int_linear"])


def test_a_pool_of_2_gib_a_layer_is_checked_in_its_own_compiled_form(tmp_path):
    from sglang_amd_layers.checks.cases import model_cases
    from sglang_amd_layers.cli.options import description_of, machine_for

    for card, huge in (("RX 7900 XTX", False), ("MI325X", True)):
        machine = machine_for(card, aiter=False)
        cases = model_cases(description_of(configs.write(tmp_path), [], machine, card).model, machine)
        pools = [case.arguments("meta").get("k_cache") for case in cases]
        assert {pool.untyped_storage().nbytes() >= 2**31 for pool in pools if pool is not None} == {False, huge}


@ON_THE_CPU
@pytest.mark.parametrize("hooks_off", ["", "fp8"])
def test_block_fp8_on_a_cpu_needs_our_layer(tmp_path, monkeypatch, hooks_off):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("SGLANG_AMD_LAYERS_STOCK", hooks_off)
    verdict = explain(configs.write(tmp_path, form="fp8"), None)["verdict"]
    assert (verdict["starts"], "needs a GPU" in str(verdict["why"])) == (not hooks_off, bool(hooks_off))


@ON_THE_CPU
def test_doctor_leads_with_the_verdict_and_exits_1_on_a_refusal(tmp_path):
    model = configs.write(tmp_path, form="gptq 3-bit", hidden_size=128, intermediate_size=128, vocab_size=64)
    result = in_process("doctor", "--model", model, TRITON_INTERPRET="0")
    assert result.exit_code == 1 and result.stdout.startswith("Verdict: will not start.")
