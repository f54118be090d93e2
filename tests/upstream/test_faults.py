"""Each fault that we repair is still in SGLang. When one of these fails, remove the repair that it names."""

import ast
import inspect
from contextlib import contextmanager
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
import transformers

from sglang_amd_layers import Machine
from sglang_amd_layers.errors import UserError
from tests import checkpoints
from tests.servers import ON_THE_CPU
from tests.support import attention_oracle, indptr, randn

pytestmark = ON_THE_CPU
WINDOW, FACTOR = 8, 2.5
EXPERT_BLOCKS = {
    "DeepseekV2MoE": "deepseek_v2",
    "Glm4MoeSparseMoeBlock": "glm4_moe",
    "Glm4MoeLiteSparseMoeBlock": "glm4_moe_lite",
    "MiniCPM5Moe": "minicpm5",
}


@contextmanager
def as_a_rank(rank=0, ranks=1):
    """Of tensor parallelism, so the only stage of its pipeline. Building layers sends nothing to the others."""
    from sglang.srt.runtime_context import get_context, get_parallel

    from sglang_amd_layers.plugin.dry_run.meta import _Group

    place = dict.fromkeys(("tp_rank", "attn_tp_rank", "moe_tp_rank"), rank) | {"moe_ep_rank": 0, "pp_rank": 0}
    stage = SimpleNamespace(world_size=1, rank=rank, rank_in_group=0, is_first_rank=True, is_last_rank=True)
    groups = dict.fromkeys(("tp_group", "attn_tp_group", "moe_tp_group"), _Group(ranks)) | {"pp_group": stage}
    with get_context().override_server_args(tp_size=ranks), get_parallel().override(**place, **groups):
        yield


def short_windows(window_length=WINDOW - 1):
    from sglang.srt.layers.attention.triton_backend import TritonAttnBackend
    from sglang.srt.layers.radix_attention import RadixAttention

    from sglang_amd_layers.layers.attention import decode_windows

    backend = object.__new__(TritonAttnBackend)
    vars(backend).update(window_lengths={"window": window_length}, token_to_kv_pool=None)
    with as_a_rank():
        layer = RadixAttention(1, 64, 1.0, 1, 0, sliding_window_size=WINDOW - 1)
    return decode_windows.short_windows(backend, TritonAttnBackend, layer)


class TestDecodeWindows:
    """layers/decode_windows.py"""

    def test_decode_lists_one_key_too_few(self):
        from sglang.srt.models.gemma2 import get_attention_sliding_window_size

        assert get_attention_sliding_window_size(SimpleNamespace(sliding_window=WINDOW)) == WINDOW - 1
        assert short_windows() == ({"window"}, {"window"})

    def test_no_key_is_added_once_the_windows_are_longer(self):
        assert short_windows(WINDOW) == (set(), set())

    def test_a_mend_of_one_path_is_told_from_the_other(self, monkeypatch):
        from sglang.srt.layers.attention.triton_backend import TritonAttnBackend

        stock = TritonAttnBackend._window_rails

        def mended_for_graphs(backend, *args, **kwargs):
            backend.window_lengths = {"window": WINDOW - 1 + kwargs.get("graph", False)}
            return stock(backend, *args, **kwargs)

        monkeypatch.setattr(TritonAttnBackend, "_window_rails", mended_for_graphs)
        assert short_windows() == ({"window"}, set())

    def test_code_that_cannot_be_asked_stops_the_start(self, monkeypatch):
        monkeypatch.setattr("sglang.srt.layers.attention.triton_backend.TritonAttnBackend._window_rails", None)
        with pytest.raises(UserError, match="Cannot tell how many keys"):
            short_windows()


def stock_extend(q, k, v, mask=None, causal=True, **options):
    """One prompt, with no prefix."""
    from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd

    out, mask_indptr = torch.empty_like(q), None if mask is None else indptr([mask.numel()], torch.int64)
    no_prefix = indptr([0]), torch.zeros(0, dtype=torch.int64)
    extend_attention_fwd(
        q, k, v, out, k, v, indptr([len(q)]), *no_prefix, mask, causal, mask_indptr, len(q), 1.0, 1.0, **options
    )
    return out.double()


def is_near(actual, expected):
    return bool((actual - expected).norm() < 0.01 * expected.norm())


class TestExtend:
    """layers/attention.py"""

    def test_its_window_counts_the_keys_before_the_query(self):
        q, k, v = randn(3, 20, 1, 16)
        out = stock_extend(q, k, v, sliding_window_size=WINDOW - 1)
        assert [is_near(out, attention_oracle(q, k, v, window=keys)) for keys in (WINDOW - 1, WINDOW)] == [False, True]

    def test_told_to_be_causal_it_misses_keys_that_a_mask_shows(self):
        (q, k, v), everything = randn(3, 130, 1, 16), torch.ones(130**2, dtype=torch.bool)
        exact = ((q[:, 0].double() @ k[:, 0].double().T / 4).softmax(-1) @ v[:, 0].double())[:, None]
        assert [is_near(stock_extend(q, k, v, everything, causal), exact) for causal in (True, False)] == [False, True]


def expert_block(name):
    config = transformers.DeepseekV3Config(
        **checkpoints.SMALL | checkpoints.GROUPED | checkpoints.PUBLISHED_KEYS["deepseek_v3"]
    )
    return getattr(import_module(f"sglang.srt.models.{EXPERT_BLOCKS[name]}"), name)(config, 0)


@pytest.mark.parametrize("name", EXPERT_BLOCKS)
class TestTheExpertsFactor:
    """layers/expert_scaling.py"""

    def test_the_block_applies_it_and_also_gives_it_to_its_experts(self, name):
        from sglang_amd_layers.layers.moe import scaling

        with as_a_rank():
            block = expert_block(name)
            assert scaling.own_factor(block) == block.experts.moe_runner_config.routed_scaling_factor == FACTOR
            scaling.scale_once(block, Machine.detect())
        assert block.experts.moe_runner_config.routed_scaling_factor is None
        assert set(scaling.SCALING_THEMSELVES) == set(EXPERT_BLOCKS)

    def test_the_experts_keep_it_once_the_block_does_as_on_nvidia(self, name, monkeypatch):
        from sglang_amd_layers.layers.moe.scaling import scale_once

        with as_a_rank():
            block = expert_block(name)
            monkeypatch.setattr(f"{type(block).__module__}._is_cuda", True)
            scale_once(block, Machine.detect())
        assert block.experts.moe_runner_config.routed_scaling_factor == FACTOR


class TestRepairs:
    """plugin/repairs.py"""

    @pytest.mark.parametrize("family, name", [("starcoder2", "Starcoder2"), ("phi", "Phi")])
    def test_a_second_rank_takes_itself_for_a_second_stage(self, monkeypatch, family, name):
        # SGLang cannot build its RoPE on a plain CPU.
        monkeypatch.setattr(f"sglang.srt.models.{family}.get_rope", lambda *args, **kwargs: None)
        config = getattr(transformers, f"{name}Config")(**checkpoints.SMALL | {"head_dim": 32})
        with as_a_rank(1, 2):
            model = getattr(import_module(f"sglang.srt.models.{family}"), f"{name}Model")(config)
        assert model.start_layer == len(model.layers)

    def test_the_norm_gives_vllms_kernel_six_arguments(self, monkeypatch):
        from sglang.srt.layers import layernorm

        from tests.rehearsal.image.vllm._custom_ops import fused_add_rms_norm

        monkeypatch.setattr(layernorm, "_has_vllm_rms_norm", True)
        monkeypatch.setattr(layernorm, "fused_add_rms_norm", fused_add_rms_norm, raising=False)
        with as_a_rank(), pytest.raises(TypeError, match="takes 4 positional arguments but 6"):
            layernorm.RMSNorm(64).forward_hip(randn(2, 64), randn(2, 64))

    def test_lora_multiplies_by_a_heads_weight_whatever_its_method(self, monkeypatch):
        from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead
        from sglang.srt.lora.layers import ParallelLMHeadWithLoRA

        tensor = torch.tensor
        monkeypatch.setattr(torch, "tensor", lambda *args, pin_memory=False, **kwargs: tensor(*args, **kwargs))
        with as_a_rank():
            head, x = ParallelLMHead(64, 32), torch.randn(2, 32)
            head.weight.data.normal_()
            head.quant_method = None
            adapted = ParallelLMHeadWithLoRA(head, SimpleNamespace(get_batch_info=lambda: None))
            assert torch.equal(adapted(x), x @ head.weight.T)

    def test_rope_in_torch_is_asked_to_write_kv_and_cannot(self, monkeypatch):
        from sglang.srt.layers.attention import fused_set_kv_buffer as fused
        from sglang.srt.layers.rotary_embedding import RotaryEmbedding
        from sglang.srt.runtime_context import get_context, get_parallel

        monkeypatch.setattr(fused, "_is_hip", True)
        monkeypatch.setattr(fused, "get_token_to_kv_pool", lambda: heads_pool(torch.float16))
        with get_context().override_server_args(enable_torch_compile=True), get_parallel().override(dcp_enabled=False):
            assert fused.enable_fused_set_kv_buffer(SimpleNamespace())
        with pytest.raises(AssertionError, match="not supported for native"):
            RotaryEmbedding.forward_native(None, None, None, None, fused_set_kv_buffer_arg=object())


POOL = {"size": 4, "page_size": 1, "layer_num": 1, "device": "cpu", "enable_memory_saver": False}


def heads_pool(dtype):
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

    return MHATokenToKVPool(dtype=dtype, head_num=1, head_dim=8, enable_alt_stream=False, **POOL)


def read_back(pool, value, *rest):
    from sglang.srt.mem_cache.memory_pool import KVWriteLoc

    x = torch.full((1, 1, 8), value, dtype=torch.bfloat16)
    pool.set_kv_buffer(SimpleNamespace(layer_id=0), KVWriteLoc(torch.tensor([1]), physical=True), x, x.clone(), *rest)
    return pool.get_key_buffer(0)[1].float()


class TestKvCache:
    """layers/kv_cache.py"""

    def test_a_write_past_the_range_of_fp8_is_not_finite(self):
        from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool

        with as_a_rank():
            latent = MLATokenToKVPool(dtype=torch.float8_e4m3fnuz, kv_lora_rank=4, qk_rope_head_dim=4, **POOL)
            for pool in (heads_pool(torch.float8_e4m3fnuz), latent):
                assert read_back(pool, 96).isfinite().all() and not read_back(pool, 600).isfinite().any()

    def test_a_scale_is_left_out_of_a_write_in_16_bits_but_not_out_of_the_read(self):
        from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd

        with as_a_rank():
            assert (read_back(heads_pool(torch.bfloat16), 2, 0.5, 0.5) == 2).all()
        # One cached token and one new one, with equal scores.
        zeros, out = torch.zeros(2, 1, 1, 16, dtype=torch.float16)
        one, slot = indptr([1]), torch.tensor([0])
        extend_attention_fwd(zeros, zeros, zeros, out, zeros, zeros + 2, one, one, slot, None, True, None, 1, 1.0, 0.5)
        assert (out == 0.5).all()


class TestMla:
    """layers/mla.py and layers/mla_scales.py"""

    def test_on_rocm_the_absorbed_products_are_in_bfloat16_whatever_the_dtype(self):
        from sglang.srt.models.deepseek_common.attention_forward_methods import forward_mla_rocm as rocm

        weight, x = randn(2, 8, 8), randn(3, 2, 8)
        attention = SimpleNamespace(
            w_kc=weight, w_vc=weight, w_scale=1.0, num_local_heads=2, o_proj=torch.nn.Linear(8, 8)
        )
        with as_a_rank():
            assert rocm.rocm_absorb_q_bmm(attention, x, is_capture_mode=False).dtype == torch.bfloat16
            assert rocm.rocm_absorb_v_bmm(attention, x).dtype == torch.bfloat16

    @staticmethod
    def absorbed(**kv_b_proj):
        from sglang.srt.models.deepseek_common.deepseek_weight_loader import DeepseekV2WeightLoaderMixin

        attention = SimpleNamespace(
            kv_b_proj=SimpleNamespace(quant_method=None, **kv_b_proj), qk_nope_head_dim=8, v_head_dim=8, w_kc=None,
            w_vc=None, w_scale=1.0,
        )  # fmt: skip
        loader = DeepseekV2WeightLoaderMixin()
        loader.model = SimpleNamespace(start_layer=0, end_layer=1, layers=[SimpleNamespace(self_attn=attention)])
        loader.quant_config = None
        with as_a_rank():
            loader.post_load_weights()
        return attention

    def test_gptq_is_taken_for_awq(self, monkeypatch):
        loader, tensors = "sglang.srt.models.deepseek_common.deepseek_weight_loader", []
        as_awq = lambda *given: tensors.extend(given) or randn(8, 16)  # noqa: E731
        monkeypatch.setattr(f"{loader}.awq_dequantize_func", lambda: as_awq)
        self.absorbed(qweight="codes", scales="scales", qzeros="zeros", g_idx="only GPTQ has this")
        assert tensors == ["codes", "scales", "zeros"]

    def test_fp8_is_rounded_again(self):
        weight, scale = randn(16, 8).to(torch.float8_e4m3fn), torch.rand(16, 1) + 0.5
        attention = self.absorbed(weight=weight, weight_scale=scale)
        assert not is_near(attention.w_kc[0].float() * attention.w_scale, (weight.float() * scale)[:8])

    def test_of_two_scales_the_first_is_kept(self):
        from sglang.srt.models.deepseek_common.utils import fuse_qkv_a_proj_tensors

        assert fuse_qkv_a_proj_tensors(".weight_scale", q_a=torch.tensor(1.0), kv_a=torch.tensor(2.0)).tolist() == 1


class TestVision:
    """layers/vision.py"""

    def test_the_triton_backend_ignores_the_mask_that_gemma_4_gives_it(self):
        from sglang.srt.layers.attention.vision import VisionTritonAttention
        from sglang.srt.models.gemma4_vision import Gemma4VisionAttention

        assert "attention_mask=attn_mask_4d" in inspect.getsource(Gemma4VisionAttention.forward)
        (q, k, v), real = randn(3, 20, 1, 16), torch.arange(20) < 10
        with as_a_rank():
            masked, plain = (
                VisionTritonAttention()(q, k, v, indptr([20]), 1, 20, attention_mask=mask)
                for mask in ((real[:, None] & real)[None, None], None)
            )
        assert torch.equal(masked, plain)


def test_sglang_autotunes_a_kernel_of_the_delta_net():
    """layers/stock_delta_rule.py. It is read from the source, since our repair changes the kernel for good."""
    from sglang.kernels.ops.attention.fla import chunk_fwd

    name = "chunk_gated_delta_rule_fwd_kkt_solve_kernel"
    (kernel,) = (node for node in ast.parse(inspect.getsource(chunk_fwd)).body if getattr(node, "name", "") == name)
    assert any("autotune" in ast.unparse(decorator) for decorator in kernel.decorator_list)


def test_sglang_takes_a_chat_template_from_a_word_in_the_path():
    """fixes/chat_template.py"""
    from sglang.srt.parser.conversation import get_conv_template_by_model_path

    assert get_conv_template_by_model_path("owner/Qwen3.5-27B-Unlimited") == "unlimited-ocr"
