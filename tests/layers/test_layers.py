"""Our subclasses, built on the real SGLang's classes and called as it calls them."""

import types

import pytest
import torch

from sglang_amd_layers.ops.gemm import chunking
from sglang_amd_layers.ops.gemm.linear import LINEAR, LM_HEAD
from sglang_amd_layers.ops.norm import RMS_NORM
from tests.servers import ON_THE_CPU
from tests.support import assert_close, linear_oracle, randn

pytestmark = ON_THE_CPU
NORM_OPTIONS = [
    {},
    {"eps": 0.1},
    {"has_weight": False},
    {"weight_dtype": torch.float32},
    {"var_hidden_size": 128},
    {"var_hidden_size": 32},
    {"cast_x_before_out_mul": True},
    {"fp32_residual": True},
    {"override_orig_dtype": torch.float32},
    {"x_pad_to_multiple": 256},
    {"force_native": True},
]


@pytest.fixture(scope="module")
def layers():
    from sglang_amd_layers.layers import linear, norm
    from sglang_amd_layers.stand_ins import sgl_kernel

    return types.SimpleNamespace(linear=linear, norm=norm, sgl_kernel=sgl_kernel)


def layer_of(weight, **attributes):
    return types.SimpleNamespace(weight=torch.nn.Parameter(weight, requires_grad=False), **attributes)


@pytest.mark.parametrize("options", NORM_OPTIONS, ids=str)
@pytest.mark.parametrize("inputs", [1, 2, 3], ids=["plain", "residual", "addition"])
@pytest.mark.parametrize("shape", [(5, 128), (3, 2, 128), (0, 128)], ids=str)
@torch.no_grad()
def test_n8_n9_every_norm_option_gives_what_forward_native_gives(layers, pretend, options, inputs, shape):
    pretend("gfx942", "strict")
    norm = layers.norm.RMSNorm(128, **{"weight_dtype": torch.float16} | options)
    norm.weight.normal_()
    arguments = [randn(*shape) for _ in range(inputs)]
    expected = norm.forward_native(*arguments)
    for actual in (norm(*arguments, quant_linear=None), norm.forward_hip(*arguments)):
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-6)
    routed = options in NORM_OPTIONS[:7]
    assert ("stock" not in RMS_NORM.counts) == routed


@pytest.mark.parametrize(
    "name, options, inputs",
    [
        ("RMSNorm", {}, 2), ("RMSNorm", {"cast_x_before_out_mul": True}, 2), ("RMSNorm", {"var_hidden_size": 48}, 1),
        ("GemmaRMSNorm", {}, 1), ("GemmaRMSNorm", {}, 2), ("GemmaRMSNorm", {}, 3), ("Gemma3RMSNorm", {}, 2),
        ("Gemma4RMSNorm", {}, 1), ("Gemma4RMSNorm", {"scale_shift": 1.0}, 1),
        ("Gemma4RMSNorm", {"scale_shift": 1.0, "with_scale": False}, 1),
    ],
    ids=str,
)  # fmt: skip
@torch.no_grad()
def test_each_norm_class_rounds_where_its_torch_form_does(layers, pretend, name, options, inputs):
    """One rounding more or less would change about a quarter of the values."""
    pretend("gfx1100")
    norm, arguments = getattr(layers.norm, name)(128, **options).half(), [randn(40, 128) for _ in range(inputs)]
    for weight in norm.parameters():
        weight.normal_()
    results = norm(*arguments), norm.forward_native(*arguments)
    actual, expected = results if inputs == 1 else (normed for normed, _ in results)
    assert (actual != expected).float().mean() < 0.01 and list(RMS_NORM.counts) == ["triton"]


@torch.no_grad()
def test_gemma_4s_router_keeps_the_scale_that_it_folds_into_a_weightless_norm(layers):
    """SGLang's torch form, which ROCm gets, drops it."""
    norm, x = layers.norm.Gemma4RMSNorm(128, with_scale=False), randn(4, 128).float()
    norm.weight.normal_()
    torch.testing.assert_close(norm(x), norm.forward_native(x) * norm.weight)


def test_subclasses_keep_the_names_that_sglang_tests_for(layers):
    for subclass in (layers.norm.RMSNorm, layers.norm.GemmaRMSNorm, layers.linear.UnquantizedLinearMethod):
        stock = subclass.__bases__[-1]
        assert subclass.__name__ == stock.__name__ and stock.__module__.startswith("sglang.")


def test_every_way_into_a_linear_layer_is_split(layers, pretend, monkeypatch):
    pretend("gfx950", "strict")
    monkeypatch.setattr(chunking, "LIMIT_BYTES", 2**14)
    method, layer, x, bias = layers.linear.UnquantizedLinearMethod(), layer_of(randn(96, 64)), randn(200, 64), randn(96)
    expected, output = linear_oracle(x, layer.weight, bias), randn(200, 96)
    assert_close(method.apply(layer, x, bias), expected, 2)
    assert method.apply_into(layer, x, output, bias) is output
    assert_close(output, expected, 2)
    assert_close(method.apply_with_addend(layer, x, output, bias), 2 * expected, 2)
    assert {route: count.calls for route, count in LINEAR.counts.items()} == {"aiter_chunked": 3}


@pytest.mark.parametrize("biased", [False, True])
def test_apply_into_within_the_limit(layers, pretend, biased):
    pretend("gfx1100")
    layer, x, bias, output = layer_of(randn(96, 64)), randn(20, 64), randn(96) if biased else None, randn(20, 96)
    assert layers.linear.UnquantizedLinearMethod().apply_into(layer, x, output, bias) is output
    assert_close(output, linear_oracle(x, layer.weight, bias), 2)


def test_a_layer_that_opts_out_of_aiter_stays_off_it(layers, pretend):
    aiter = pretend("gfx950", "strict")
    layers.linear.UnquantizedLinearMethod().apply(layer_of(randn(96, 64), skip_aiter_gemm=True), randn(2, 64))
    assert not aiter.calls and list(LINEAR.counts) == ["torch"]


@pytest.mark.parametrize("fp32, route", [(False, "torch_chunked"), (True, "stock")])
def test_the_lm_head_is_split_too(layers, pretend, monkeypatch, fp32, route):
    from sglang.srt.layers.logits_processor import LogitsProcessor

    pretend("gfx1100")
    monkeypatch.setattr(chunking, "LIMIT_BYTES", 2**14)
    processor = LogitsProcessor.__new__(LogitsProcessor)
    vars(processor).update(
        use_fp32_lm_head=fp32, use_fp32_lm_head_output=False, rl_on_policy_target=None, vocab_size=96
    )
    head, x, rows = layer_of(randn(96, 64)), randn(200, 64), []

    def stock(processor, part, *rest, **options):
        rows.append(len(part))
        return LogitsProcessor._compute_lm_head(processor, part, *rest, **options)

    assert_close(layers.linear.compute_lm_head(stock, processor, x, head), linear_oracle(x, head.weight), 2)
    assert list(LM_HEAD.counts) == [route] and max(rows, default=0) * 96 * 4 < 2**14


def test_a_weak_reference_shares_memory_without_owning_it(layers):
    tensor = randn(4, 8)[1:, 2:5]
    weak = layers.sgl_kernel.weak_ref_tensor(tensor)
    assert (weak.data_ptr(), weak.stride()) == (tensor.data_ptr(), tensor.stride()) and torch.equal(weak, tensor)
    assert weak.untyped_storage()._cdata != tensor.untyped_storage()._cdata
