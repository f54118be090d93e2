"""A model holds exactly what its checkpoint does, or the start stops: through SGLang's own loader and model runner."""

import json
import shutil
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from sglang_amd_layers.accuracy.validation.parity import DRIFT_BOUNDS
from tests import checkpoints, packing
from tests.checkpoints import as_gptq
from tests.configs import FORMATS
from tests.damage import Checkpoint
from tests.damaged_checkpoints import FORMATS as DAMAGED_FORMATS
from tests.damaged_checkpoints import PROMPTS, drift, dtype_for, exact, outcome, sound
from tests.loader import loading, without_our_repairs, without_the_audit
from tests.packing import awq, compressed, compressed_config, integers
from tests.quantized_checkpoints import EXPERT_NAMES, MLA_NAMES, NAMES, pair
from tests.servers import ON_THE_CPU
from tests.support import doubled
from tests.vision_checkpoints import seeded_with_a_tower

pytestmark = ON_THE_CPU
LAYER = "model.layers.1"
PROJECTIONS = "_proj"
UNQUANTIZED = "UnquantizedLinearMethod"
AS_AN_ENCODER = "--is-embedding", "--disable-radix-cache", "--chunked-prefill-size", "-1"
KV_SCHEME = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}


@pytest.fixture(scope="module")
def load():
    # Hybrids are only loaded here, so they need no interpreter.
    with loading(**doubled(INTERPRET_HYBRIDS="1")) as load:
        yield load


@pytest.fixture
def copy_of(tmp_path):
    """Of one of the formats that are damaged at random, or of a seeded model of any other family."""
    numbers = count()

    def copy(name, **sizes):
        folder = tmp_path / str(next(numbers))
        is_known = name in DAMAGED_FORMATS and not sizes
        return Checkpoint(
            sound(name) if is_known else checkpoints.seeded(folder / "source", name, **sizes), folder / "model"
        )

    return copy


@pytest.fixture
def served(load):
    def assert_served(checkpoint, *flags, dtype="float32", like=None):
        model = checkpoint.save()
        loaded = load(model, "--dtype", dtype, *flags, prompts=PROMPTS)
        assert drift(loaded, exact(like or model)) <= DRIFT_BOUNDS[dtype]
        return loaded

    return assert_served


@pytest.fixture
def refusal(load):
    def refusal_of(checkpoint, *flags, dtype="float16", **options):
        loaded = load(
            checkpoint.save() if isinstance(checkpoint, Checkpoint) else checkpoint, "--dtype", dtype, *flags, **options
        )
        assert loaded.refusal, loaded.crash or "it was served"
        return loaded.refusal

    return refusal_of


@pytest.mark.parametrize("name", DAMAGED_FORMATS)
@settings(max_examples=1, phases=[Phase.generate])
@given(seed=st.integers(0, 2**16))
def test_a_damaged_checkpoint_is_served_as_transformers_serves_it_or_refused_by_name(load, name, seed):
    outcome(load, name, seed)


class TestWhatIsMissing:
    @pytest.mark.parametrize(
        "name, dropped",
        [
            ("qwen3", f"{LAYER}.self_attn.k_proj.weight"),
            ("qwen3", f"{LAYER}.self_attn.q_norm.weight"),
            ("qwen3", "lm_head.weight"),
            ("qwen3_moe", f"{LAYER}.mlp.experts.5.up_proj.weight"),
            ("fp8 tensor", f"{LAYER}.mlp.up_proj.weight_scale"),
            ("moe-awq", f"{LAYER}.mlp.experts.4.up_proj.qweight"),
            ("compressed", "model.layers.0.self_attn.o_proj.weight_zero_point"),
            ("gptq-act-order", f"{LAYER}.self_attn.o_proj.g_idx"),
            ("moe-act-order", f"{LAYER}.mlp.experts.0.down_proj.g_idx"),
        ],
    )
    def test_a_tensor(self, copy_of, refusal, name, dropped):
        assert dropped in refusal(copy_of(name).drop(dropped))

    @pytest.mark.parametrize("name", ["gptq-act-order", "moe-act-order"])
    def test_every_g_idx_of_an_act_order_model(self, copy_of, refusal, name):
        assert "g_idx" in refusal(copy_of(name).drop("g_idx"))

    @pytest.mark.parametrize("part", ["gate_up_proj_blocks", "down_proj_scales", "down_proj_bias"])
    def test_a_stack_of_gpt_oss(self, copy_of, refusal, part):
        stack = f"{LAYER}.mlp.experts.{part.rpartition('_')[0]}"
        assert stack in refusal(copy_of("mxfp4").drop(f"{LAYER}.mlp.experts.{part}"), dtype="bfloat16")

    def test_a_shard_where_there_is_no_index(self, copy_of, refusal):
        assert f"{LAYER}." in refusal(copy_of("qwen3").drop(f"{LAYER}."))

    def test_the_end_of_a_file(self, copy_of, refusal):
        path = Path(copy_of("qwen3").save(), "model.safetensors")
        path.write_bytes(path.read_bytes()[:-100])
        assert f"{path} is cut short" in refusal(path.parent)

    def test_a_shard_that_the_index_lists(self, copy_of, refusal):
        folder = Path(copy_of("qwen3").save())
        files = {"a": "model.safetensors", "b": "model-2.safetensors"}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        assert "model-2.safetensors" in refusal(folder)

    def test_the_quantization_config(self, copy_of, refusal):
        checkpoint = copy_of("awq")
        (checkpoint.folder / "quantize_config.json").write_text(
            json.dumps(checkpoint.config.pop("quantization_config"))
        )
        assert ".qweight is quantized, but config.json has no quantization_config" in refusal(checkpoint)


class TestWhatContradictsTheConfig:
    def test_gpt_oss_in_the_other_format(self, copy_of, refusal):
        packed, wide = copy_of("mxfp4"), copy_of("mxfp4")
        wide.tensors = {name: one.bfloat16() for name, one in copy_of("gpt_oss").tensors.items()}
        del packed.config["quantization_config"]
        assert all("mlp.experts." in refusal(checkpoint, dtype="bfloat16") for checkpoint in (packed, wide))

    @pytest.mark.parametrize("name", ["gptq", "moe-gptq"])
    def test_zero_points_that_are_not_symmetric(self, copy_of, refusal, name):
        checkpoint = copy_of(name)
        checkpoint.method.update(sym=True, dynamic={})
        assert "qzeros: These GPTQ zero points are not symmetric" in refusal(checkpoint)

    def test_sym_as_a_string(self, copy_of, served):
        checkpoint = copy_of("moe-gptq")
        checkpoint.method["sym"] = "false"
        served(checkpoint, like=sound("moe-gptq"))

    @pytest.mark.parametrize("name", ["compressed", "moe-compressed"])
    def test_zero_points_beside_symmetric_weights_are_used(self, copy_of, served, name):
        checkpoint = copy_of(name)
        for group in checkpoint.method["config_groups"].values():
            group["weights"]["symmetric"] = True
        served(checkpoint, like=sound(name))

    @pytest.mark.parametrize("name, layer", [("gptq", "self_attn.q_proj"), ("moe-gptq", "mlp.experts.3.up_proj")])
    def test_uneven_groups(self, copy_of, refusal, name, layer):
        checkpoint = copy_of(name)
        checkpoint.tensors[f"{LAYER}.{layer}.g_idx"][-140:] = checkpoint.tensors[f"{LAYER}.{layer}.g_idx"][-1]
        assert f"{LAYER}.{layer}.g_idx: These GPTQ groups are shuffled or uneven" in refusal(checkpoint)

    @pytest.mark.parametrize(
        "name, tensor, dim",
        [
            ("qwen3", "mlp.down_proj.weight", 1),
            ("qwen3", "self_attn.v_proj.weight", 0),
            ("qwen3_moe", "mlp.experts.2.down_proj.weight", 1),
            ("compressed", "mlp.down_proj.weight_scale", 1),
            ("fp8 experts", "mlp.experts.1.up_proj.weight_scale_inv", 0),
            ("mxfp4", "mlp.experts.down_proj_scales", 2),
            ("mxfp4", "self_attn.sinks", 0),
        ],
    )
    def test_a_tensor_that_sglang_would_cut_to_fit(self, copy_of, refusal, name, tensor, dim):
        checkpoint, tensor = copy_of(name), f"{LAYER}.{tensor}"
        checkpoint.tensors[tensor] = torch.cat(2 * [checkpoint.tensors[tensor]], dim)
        why = refusal(checkpoint, dtype=dtype_for(name))
        assert tensor in why and "has the shape" in why

    @pytest.mark.parametrize(
        "name, tensor, value",
        [
            ("awq", "mlp.up_proj.scales", torch.nan),
            ("fp8 block", "mlp.down_proj.weight_scale_inv", torch.inf),
            ("moe-awq", "mlp.experts.3.down_proj.scales", torch.nan),
            ("mla-awq", "self_attn.kv_b_proj.scales", torch.nan),
            ("mxfp4", "mlp.experts.down_proj_scales", 255),
        ],
    )
    def test_a_scale_that_is_no_number(self, copy_of, refusal, name, tensor, value):
        checkpoint = copy_of(name)
        checkpoint.tensors[f"{LAYER}.{tensor}"].view(-1)[5] = value
        assert f"NaN or an infinity in {LAYER}.{tensor}." in refusal(checkpoint, dtype=dtype_for(name))

    @pytest.mark.parametrize("form, part", [("awq", "qzeros"), ("fp8 block", "weight_scale_inv")])
    def test_another_kind_of_number(self, copy_of, refusal, form, part):
        checkpoint, name = copy_of(form), f"{LAYER}.mlp.up_proj.{part}"
        checkpoint.tensors[name] = checkpoint.tensors[name].to(torch.int8)
        assert f"{name} is stored in torch.int8" in refusal(checkpoint)

    @pytest.mark.parametrize(
        "name", ["layers.1.input_layernorm.weight", "layers.1.mlp.up_proj.weight", "embed_tokens.weight"]
    )
    def test_a_tensor_under_two_names(self, copy_of, refusal, name):
        checkpoint = copy_of("qwen3")
        checkpoint.tensors[name] = checkpoint.tensors[f"model.{name}"].flip(0)
        assert f"stored twice, as {name} and model.{name}" in refusal(checkpoint)

    def test_a_tied_head_must_be_the_embedding(self, copy_of, served, refusal):
        checkpoint = copy_of("tied llama")
        checkpoint.tensors["lm_head.weight"] = checkpoint.tensors["model.embed_tokens.weight"]
        served(checkpoint)
        checkpoint.tensors["lm_head.weight"] = checkpoint.tensors["lm_head.weight"].flip(0)
        assert "set tie_word_embeddings to false" in refusal(checkpoint)

    def test_a_file_left_from_another_checkpoint(self, copy_of, refusal):
        folder = Path(copy_of("qwen3").save())
        shutil.copy(folder / "model.safetensors", folder / "old.safetensors")
        assert "is in old.safetensors and in another file" in refusal(folder)

    def test_what_is_known_to_be_harmless_is_passed_over(self, copy_of, served):
        checkpoint = copy_of("gptq-act-order")
        checkpoint.tensors |= {
            f"{LAYER}.self_attn.rotary_emb.inv_freq": torch.ones(32),
            f"{LAYER}.mlp.down_proj.bias": torch.zeros(256),
            "mtp.fc.weight": torch.ones(256, 512),
        }
        served(checkpoint, like=sound("gptq-act-order"))


class TestTheTensorsDecide:
    def test_the_librarys_order_of_targets(self, copy_of, served):
        from compressed_tensors.utils.match import match_targets

        groups = {
            "re:.*_proj": integers(128),
            "re:.*0.self_attn.*": integers(64),
            f"{LAYER}.mlp.down_proj": integers(32),
        }
        checkpoint = copy_of("qwen3").configure(compressed_config(groups))
        for layer in [name.removesuffix(".weight") for name in checkpoint.tensors if name.endswith("_proj.weight")]:
            checkpoint.quantize(layer, compressed(groups[match_targets(layer, torch.nn.Linear(1, 1), groups)[0]]))
        assert UNQUANTIZED not in served(checkpoint).methods.values()

    def test_a_rule_for_one_part_of_a_fused_projection(self, copy_of, served):
        method = compressed_config({"re:.*up_proj": integers(32)})
        served(copy_of("qwen3").configure(method).quantize("up_proj", compressed(integers(32))))

    def test_parts_that_differ_in_symmetry(self, copy_of, served):
        checkpoint = copy_of("gptq")
        checkpoint.method["dynamic"] = {"+:.*v_proj": {"sym": True}}
        for name in (name for name in checkpoint.tensors if name.endswith("v_proj.qzeros")):
            checkpoint.tensors[name].fill_(0x77777777)
        served(checkpoint)

    def test_bits_and_groups_that_the_config_does_not_give(self, copy_of, served):
        checkpoint = copy_of("gptq")
        checkpoint.method.update(dynamic={}, lm_head=False)
        assert served(checkpoint, like=sound("gptq")).methods["lm_head"] == "GPTQTritonLinearScheme"

    def test_linear_layers_with_a_config_of_their_own(self, copy_of, served, refusal):
        """SGLang's own rules choose these, and the audit still holds."""
        checkpoint = copy_of("fp8 block")
        experts = compressed_config({"re:.*experts.*": integers(32)})
        checkpoint.configure(experts | {"linear_fp8_config": FORMATS["fp8"]})
        served(checkpoint, dtype="float16", like=sound("fp8 block"))
        del checkpoint.tensors[f"{LAYER}.mlp.up_proj.weight_scale_inv"]
        assert f"{LAYER}.mlp.up_proj.weight_scale_inv" in refusal(checkpoint)

    def test_settings_for_one_expert(self, copy_of, refusal):
        checkpoint = copy_of("moe-gptq")
        checkpoint.method["dynamic"] = {r"+:.*experts\.3\.": {"sym": True}}
        assert ".mlp.experts.3.gate_proj is not in the format of" in refusal(checkpoint)

    @pytest.mark.parametrize("family, form", [("qwen3_moe", "auto-round"), ("glm4_moe", "compressed int4")])
    def test_a_quantized_router(self, copy_of, served, family, form):
        checkpoint = copy_of(family, num_experts=8).configure(FORMATS[form])
        served(checkpoint.quantize(r"_proj|mlp\.gate", as_gptq if form == "auto-round" else compressed(integers(32))))

    def test_a_head_and_an_embedding_by_their_classes(self, copy_of, served):
        checkpoint = copy_of("qwen3").configure(compressed_config({"Linear": integers(128), "Embedding": integers(64)}))
        checkpoint.quantize("_proj|lm_head", compressed(integers(128))).quantize(
            "embed_tokens", compressed(integers(64))
        )
        assert served(checkpoint).methods["lm_head"] == "CompressedTensorsWNA16"

    @pytest.mark.parametrize("family", ["qwen3", "llama"])
    def test_fp8_in_blocks_with_a_head_and_a_layer_that_the_config_does_not_name(self, copy_of, served, family):
        checkpoint = copy_of(family).configure(FORMATS["fp8"])
        served(checkpoint.quantize("[qkv]_proj|gate_proj|down_proj|lm_head", packing.fp8_blocks), dtype="float16")

    def test_glm_in_awq_that_skips_its_shared_experts(self, copy_of, served):
        checkpoint = copy_of("glm4_moe").configure(FORMATS["awq"] | {"modules_to_not_convert": ["shared_expert"]})
        served(checkpoint.quantize(r"(self_attn|\.experts\.\d+)\.\w+_proj", awq))

    @pytest.mark.parametrize("form, pack", [("gptq", as_gptq), ("compressed int4", compressed(integers(32)))])
    def test_glm_with_quantized_shared_experts(self, copy_of, served, form, pack):
        loaded = served(copy_of("glm4_moe").configure(FORMATS[form]).quantize(PROJECTIONS, pack))
        assert loaded.methods[f"{LAYER}.mlp.shared_experts.gate_up_proj"] != UNQUANTIZED

    def test_act_order_experts_that_are_one_group_wide(self, copy_of, served):
        checkpoint = copy_of("qwen3_moe", moe_intermediate_size=128).configure(FORMATS["gptq act-order"])
        checkpoint.quantize(PROJECTIONS, as_gptq)
        for name in (name for name in checkpoint.tensors if name.endswith("g_idx")):
            checkpoint.tensors[name] = checkpoint.tensors[name].roll(7)
        served(checkpoint)

    def test_a_method_in_capitals(self, copy_of, served):
        checkpoint = copy_of("mxfp4")
        checkpoint.method["quant_method"] = "MXFP4"
        served(checkpoint, dtype="bfloat16", like=sound("mxfp4"))

    @pytest.mark.parametrize(
        "family, form", [("gemma3", "compressed fp8"), ("gemma3", "compressed int4"), ("gemma4", "compressed int4")]
    )
    def test_a_tower_whose_layers_are_ignored_by_name(self, tmp_path, load, family, form):
        loaded = load(packing.with_a_plain_tower(tmp_path, family, form)[0], "--dtype", "float16")
        assert not loaded.refusal and not loaded.crash, loaded.refusal or loaded.crash
        in_the_tower = {method for path, method in loaded.methods.items() if "vision_tower" in path and "proj" in path}
        assert (
            in_the_tower == {UNQUANTIZED}
            and "CompressedTensors"
            in loaded.methods["language_model" + ".model" * (family == "gemma3") + ".layers.0.mlp.down_proj"]
        )

    def test_a_kv_scheme_whose_scales_the_model_would_drop(self, copy_of, served, refusal):
        checkpoint = copy_of("qwen3").configure(FORMATS["compressed int4"] | {"kv_cache_scheme": KV_SCHEME})
        for layer in range(2):
            attention = f"model.layers.{layer}.self_attn"
            checkpoint.tensors[f"{attention}.v_proj.weight"] *= 1024
            checkpoint.tensors[f"{attention}.o_proj.weight"] = (
                checkpoint.tensors[f"{attention}.o_proj.weight"].float() / 1024
            )
            checkpoint.tensors |= {
                f"{attention}.k_scale": torch.ones(1),
                f"{attention}.v_scale": torch.full((1,), 32.0),
            }
        assert served(checkpoint.quantize("mlp.*_proj", compressed(integers(32)))).kv_dtype == torch.float32
        assert "v_scale" in refusal(checkpoint, "--kv-cache-dtype", "fp8_e4m3")


class TestTheFaultsAreStillUpstream:
    def test_a_missing_weight_is_served(self, copy_of, load):
        model = copy_of("qwen3").drop(f"{LAYER}.self_attn.q_norm").save()
        assert drift(load(model, prompts=PROMPTS, first=without_the_audit), exact(sound("qwen3"))) > 0.05

    def test_llama_drops_its_block_scales(self, copy_of, refusal):
        checkpoint = copy_of("llama").configure(FORMATS["fp8"]).quantize("o_proj", packing.fp8_blocks)
        assert "o_proj.weight_scale_inv" in refusal(checkpoint, first=without_our_repairs)

    def test_qwen3_5_drops_a_quantized_head(self, copy_of, load, refusal):
        checkpoint = copy_of("qwen3_5", **checkpoints.GATED).configure(FORMATS["gptq"]).quantize("lm_head", as_gptq)
        assert "lm_head.qweight" in refusal(checkpoint, first=without_our_repairs)
        assert load(checkpoint.folder).methods["lm_head"] == "GPTQTritonLinearScheme"


class TestDrafts:
    def test_mtp_needs_its_tensors(self, copy_of, load, refusal):
        checkpoint = copy_of("qwen3_5", **checkpoints.GATED)
        mtp = partial(dict, draft=(checkpoint.folder, "EAGLE"))
        assert "leave speculation out" in refusal(checkpoint, **mtp())
        checkpoint.tensors |= packing.mtp_tensors(checkpoint.tensors)
        checkpoint.configure(FORMATS["gptq"]).quantize(r"model\.layers.*mlp\.\w+_proj", as_gptq)
        loaded = load(checkpoint.save(), "--dtype", "float16", **mtp())
        assert loaded.methods.get("model.layers.0.mlp.down_proj") == UNQUANTIZED, loaded
        assert "layers.0.mlp.up_proj.weight" in refusal(checkpoint.drop("mtp.layers.0.mlp.up_proj"), **mtp())

    def test_an_eagle3_draft_takes_only_the_targets_embedding(self, copy_of, load, refusal):
        draft = copy_of("llama", num_hidden_layers=1)
        draft.config |= {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 320}
        draft.tensors = {
            name.replace("model.layers.0", "midlayer").removeprefix("model."): one
            for name, one in draft.tensors.items()
        }
        draft.tensors |= {
            name: one.repeat(1, 2)
            for name, one in draft.tensors.items()
            if name[-13:] in ("q_proj.weight", "k_proj.weight", "v_proj.weight")
        }
        draft.tensors |= {
            "fc.weight": torch.ones(256, 768), "midlayer.hidden_norm.weight": torch.ones(256),
            "d2t": torch.zeros(320).long(), "t2d": torch.ones(320).bool(),
        }  # fmt: skip
        loaded = load(sound("qwen3"), draft=(draft.drop("embed_tokens").save(), "EAGLE3"))
        assert loaded.methods, loaded
        assert "lm_head.weight" in refusal(sound("qwen3"), draft=(draft.drop("lm_head").save(), "EAGLE3"))

    def test_gemma_4s_drafter_has_no_keys_but_an_embedding(self, tmp_path, copy_of, load, refusal):
        text = checkpoints.CONFIGS["gemma4"](**checkpoints.SMALL, vocab_size_per_layer_input=0)
        config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=text.hidden_size)
        transformers.Gemma4AssistantForCausalLM(config).save_pretrained(tmp_path / "source")
        draft, target = Checkpoint(tmp_path / "source", tmp_path / "draft"), copy_of("gemma4").save()
        draft.config["text_config"] |= checkpoints.PUBLISHED_KEYS["gemma4"]
        assert not any("k_proj" in name for name in draft.tensors)
        assert (loaded := load(target, draft=(draft.save(), "FROZEN_KV_MTP"))).methods, loaded
        assert "embed_tokens" in refusal(target, draft=(draft.drop("embed_tokens").save(), "FROZEN_KV_MTP"))

    def test_glms_mtp_layer_follows_its_others(self, copy_of, load, refusal):
        checkpoint = copy_of("glm4_moe", num_hidden_layers=3)
        checkpoint.config |= {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
        own = {name: torch.ones(256) for name in ("enorm", "hnorm", "shared_head.norm")}
        own |= {
            "eh_proj": torch.ones(256, 512),
            "embed_tokens": torch.ones(320, 256),
            "shared_head.head": torch.ones(320, 256),
        }
        checkpoint.tensors |= {f"model.layers.2.{name}.weight": one for name, one in own.items()}
        assert (loaded := load(checkpoint.save(), draft=(checkpoint.folder, "EAGLE"))).methods, loaded
        assert "enorm" in refusal(checkpoint.drop("enorm"), draft=(checkpoint.folder, "EAGLE"))

    def test_a_dflash_draft(self, copy_of, load):
        draft = copy_of("qwen3").drop("embed_tokens", "lm_head")
        own = {
            "block_size": 4,
            "num_target_layers": 2,
            "dflash_config": {"mask_token_id": 1, "target_layer_ids": [0, 1]},
        }
        draft.config |= own | {"architectures": ["DFlashDraftModel"]}
        draft.tensors = {name.removeprefix("model."): one for name, one in draft.tensors.items()}
        draft.tensors |= {"fc.weight": torch.ones(256, 512), "hidden_norm.weight": torch.ones(256)}
        assert (loaded := load(sound("qwen3"), draft=(draft.save(), "DFLASH"))).methods, loaded

    def test_a_standalone_draft_takes_nothing(self, copy_of, refusal):
        draft = copy_of("qwen3").drop("embed_tokens").save()
        assert "embed_tokens.weight" in refusal(sound("qwen3"), draft=(draft, "STANDALONE"))


class TestSoundCheckpoints:
    @pytest.mark.parametrize("name", [*NAMES, *EXPERT_NAMES, *MLA_NAMES])
    def test_each_tools_own_agrees_with_its_float_copy(self, load, name):
        model, twin = pair(name)
        assert drift(load(model, "--dtype", "float32", prompts=PROMPTS), exact(twin)) <= DRIFT_BOUNDS["float32"]

    @pytest.mark.parametrize("family", sorted(checkpoints.CONFIGS))
    def test_every_seeded_family(self, tmp_path, load, family):
        loaded = load(checkpoints.seeded(tmp_path, family), "--dtype", "float16")
        assert loaded.methods, loaded

    @pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3", "gemma4"])
    def test_every_seeded_tower(self, tmp_path, load, family):
        loaded = load(seeded_with_a_tower(tmp_path, family), "--dtype", "float16")
        assert loaded.methods, loaded

    def test_parameters_that_only_sglang_has(self, tmp_path, load, refusal):
        """Its Falcon-H1 has norms for q and k, and never calls them."""
        sizes = checkpoints.SMALL | {"mamba_d_ssm": 256, "mamba_n_heads": 8, "mamba_d_state": 16}
        transformers.FalconH1ForCausalLM(transformers.FalconH1Config(**sizes)).save_pretrained(tmp_path / "source")
        assert (loaded := load(tmp_path / "source", "--dtype", "float16")).methods, loaded
        assert "final_layernorm" in refusal(Checkpoint(tmp_path / "source", tmp_path / "model").drop("final_layernorm"))

    @pytest.mark.parametrize("kind", ["BertModel", "BertForSequenceClassification", "XLMRobertaModel"])
    def test_an_encoder_as_transformers_saves_it_today(self, tmp_path, load, kind):
        """Published ones are older, and hold their position ids."""
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
        kind = getattr(transformers, kind)
        kind(kind.config_class(vocab_size=320, position_embedding_type="absolute", **sizes)).save_pretrained(tmp_path)
        assert (loaded := load(tmp_path, "--dtype", "float16", *AS_AN_ENCODER)).methods, loaded

    @pytest.mark.parametrize("family", ["llama", "qwen3"])
    def test_transformers_classes_are_not_taken_for_sglangs_of_the_same_name(self, copy_of, served, family):
        served(copy_of(family), "--model-impl", "transformers")

    @pytest.mark.full
    @pytest.mark.parametrize("model", packing.PUBLISHED)
    def test_published_ones(self, load, model):
        from huggingface_hub import snapshot_download

        folder = snapshot_download(model, allow_patterns=["*.json", "model*.safetensors"])
        loaded = load(folder, "--dtype", "bfloat16", *AS_AN_ENCODER * ("MiniLM" in model or "e5" in model))
        assert loaded.methods, loaded
