"""SGLang's linear layers with each integer scheme of ours, loaded through its own loaders, against the plain weight."""

import weakref
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch

from sglang_amd_layers.errors import UserError
from tests.servers import ON_THE_CPU

pytestmark = ON_THE_CPU
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


@dataclass(frozen=True)
class Form:
    kind: str
    bits: int = 4
    group: int = 32
    symmetric: bool = False
    act_order: bool = False

    def __str__(self):
        return "-".join(str(value) for value in vars(self).values())


AWQ, GPTQ, COMPRESSED = Form("awq"), Form("gptq"), Form("compressed")
W8A8 = Form("w8a8", 8, -1, symmetric=True)
ACT_ORDER = [replace(GPTQ, act_order=True), replace(COMPRESSED, act_order=True)]
IN_ORDER = [
    AWQ,
    replace(AWQ, group=-1),
    *(replace(form, bits=bits) for form in (GPTQ, Form("gptq_v2"), COMPRESSED) for bits in (4, 8)),
    *(replace(form, symmetric=True, group=64) for form in (GPTQ, COMPRESSED, Form("quark"))),
    *(replace(form, group=-1) for form in (GPTQ, COMPRESSED)),
    *(replace(W8A8, kind=kind) for kind in ("w8a8", "compressed w8a8", "static w8a8")),
]


def pack(codes, bits, order=None):
    """Along the last dimension, from each word's lowest bits up."""
    runs = codes.long().unflatten(-1, (-1, 32 // bits))
    return (runs[..., order or slice(None)] << torch.arange(0, 32, bits)).sum(-1).int()


def stored(form, n, k, index=None):
    """A checkpoint's tensors for one projection, and the weight that they stand for."""
    bits, top, group = form.bits, 2**form.bits, form.group if form.group > 0 else k
    index = torch.arange(k) // group if index is None else index
    codes, zeros = torch.randint(top, (n, k)), torch.randint(top, (n, k // group))
    zeros[:2] = torch.tensor([[0], [top - 1]])
    zeros = torch.full_like(zeros, top // 2) if form.symmetric else zeros
    scales = (torch.randn(zeros.shape) / top).half()
    if form.kind == "static w8a8":
        scales = scales[:1].expand(n, 1)
    weight = (codes - zeros[:, index]) * scales[:, index].double()
    if form.kind == "awq":
        tensors = {"qweight": pack(codes.T, 4, AWQ_ORDER), "qzeros": pack(zeros.T, 4, AWQ_ORDER), "scales": scales.T}
    elif form.kind.startswith("gptq"):
        # Some symmetric exports store the middle code itself.
        zeros = zeros if form.symmetric else (zeros - int(form.kind == "gptq")) % top
        tensors = {"qweight": pack(codes, bits).T, "qzeros": pack(zeros.T, bits), "scales": scales.T, "g_idx": index}
    elif form.kind == "compressed":
        tensors = {"weight_packed": pack(codes, bits), "weight_scale": scales}
        tensors |= {} if form.symmetric else {"weight_zero_point": pack(zeros.T, bits).T}
        tensors |= {"weight_g_idx": index} if form.act_order else {}
    elif form.kind == "quark":
        tensors = {"weight": pack((codes.T - 8) % 16, 4, AWQ_ORDER), "weight_scale": scales.T}
    else:
        tensors = {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}
    if form.kind == "static w8a8":
        tensors |= {"weight_scale": scales[0], "input_scale": torch.ones(1), "input_zero_point": torch.ones(1).char()}
    return tensors, weight


def method_for(form, layer):
    """What the form's config gives a layer once our hooks are in, which would outlast these tests."""
    from sglang.srt.layers.quantization import awq, gptq
    from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsLinearMethod
    from sglang.srt.layers.quantization.quark.quark import QuarkLinearMethod

    from sglang_amd_layers.layers.quantization import int_formats

    if form.kind == "w8a8":
        return int_formats.W8A8Int8LinearMethod(None)
    if form.kind == "awq":
        layer.scheme = int_formats.AWQLinearScheme(awq.AWQConfig(4, form.group, True))
        return awq.AWQLinearMethod(None)
    if form.kind.startswith("gptq"):
        config = gptq.GPTQConfig(form.bits, form.group, form.act_order, True, {}, form.kind, is_sym=form.symmetric)
        layer.scheme = int_formats.GPTQTritonLinearScheme(config)
        return gptq.GPTQLinearMethod(config)
    if form.kind == "quark":
        layer.scheme = int_formats.QuarkW4A16Int4({"group_size": form.group}, None)
        return QuarkLinearMethod(None)
    if form.kind == "compressed":
        strategy, order = "group" if form.group > 0 else "channel", "dynamic" if form.act_order else "static"
        layer.scheme = int_formats.CompressedTensorsWNA16(strategy, form.bits, form.group, form.symmetric, order)
    else:
        is_static = form.kind == "static w8a8"
        layer.scheme = int_formats.CompressedTensorsW8A8Int8("tensor" if is_static else "channel", is_static, False)
    return CompressedTensorsLinearMethod(None)


@contextmanager
def as_rank(rank, ranks):
    from sglang.srt.runtime_context import get_parallel

    group = SimpleNamespace(rank_in_group=rank, world_size=ranks)
    with get_parallel().override(tp_size=ranks, tp_rank=rank, tp_group=group):
        yield


def build(kind, form, *sizes, dtype=torch.float32, rank=0, ranks=1, **options):
    from sglang.srt.layers import linear, vocab_parallel_embedding

    cls = getattr(linear, kind, None) or getattr(vocab_parallel_embedding, kind)
    config = SimpleNamespace(get_quant_method=lambda layer, prefix: method_for(form, layer))
    with as_rank(rank, ranks):
        return cls(*sizes, params_dtype=dtype, quant_config=config, **{"bias": False} | options)


def load(layer, tensors, *shard):
    for name, tensor in tensors.items():
        param = layer.get_parameter(name)
        param.weight_loader(param, tensor, *shard)
    return layer


def multiply(layer, x, bias=None):
    layer.quant_method.process_weights_after_loading(layer)
    return layer.quant_method.apply(layer, x, bias).double()


def assert_multiplies_by(layer, weight):
    x, bias = torch.randn(3, weight.shape[1]), torch.randn(len(weight))
    torch.testing.assert_close(multiply(layer, x, bias), x.double() @ weight.T + bias, rtol=0, atol=1e-4)


def shuffled(form, k):
    return torch.randperm(k) // form.group if form.act_order else None


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    from sglang_amd_layers.layers.quantization import int_weights

    monkeypatch.setattr(int_weights, "_BLOCK_CODES", 3000)


@pytest.mark.parametrize("form", IN_ORDER + ACT_ORDER, ids=str)
@pytest.mark.parametrize("rank, ranks", [(0, 1), (1, 2)])
def test_a_fused_projection_is_its_parts_side_by_side(form, rank, ranks):
    layer = build("QKVParallelLinear", form, 128, 16, 4, 2, rank=rank, ranks=ranks)
    index, weights = shuffled(form, 128), []
    for shard, n in (("q", 64), ("k", 32), ("v", 32)):
        tensors, weight = stored(form, n, 128, index)
        load(layer, tensors, shard)
        weights.append(weight.chunk(ranks)[rank])
    assert_multiplies_by(layer, torch.cat(weights))


@pytest.mark.parametrize("form", IN_ORDER, ids=str)
@pytest.mark.parametrize("rank", [0, 1])
def test_each_rank_of_a_row_parallel_layer_has_its_own_inputs(form, rank):
    tensors, weight = stored(form, 40, 256)
    layer = load(build("RowParallelLinear", form, 256, 40, rank=rank, ranks=2), tensors)
    assert_multiplies_by(layer, weight.chunk(2, 1)[rank])


@pytest.mark.parametrize("form", [AWQ, GPTQ, COMPRESSED], ids=str)
def test_qwen3_next_gives_each_rank_a_run_of_whole_heads(form):
    from sglang.srt.models.qwen3_next import Qwen3GatedDeltaNet

    layer = build("MergedColumnParallelLinear", form, 64, [16, 16, 32, 32], rank=1, ranks=2)
    Qwen3GatedDeltaNet._bind_packed_weight_loaders(layer)
    tensors, weight = stored(form, 96, 64)
    assert_multiplies_by(load(layer, tensors), weight[48:])


@pytest.mark.parametrize("form", [AWQ, COMPRESSED, *ACT_ORDER], ids=str)
@pytest.mark.parametrize("rank, ranks", [(0, 1), (1, 2)])
def test_a_head_whose_vocabulary_is_padded(form, rank, ranks):
    tensors, weight = stored(form, 104, 64, shuffled(form, 64))
    head = load(build("ParallelLMHead", form, 104, 64, rank=rank, ranks=ranks), tensors)
    assert_multiplies_by(head, torch.cat([weight, weight.new_zeros(24, 64)]).chunk(ranks)[rank])


@pytest.mark.parametrize("form", [W8A8, replace(GPTQ, group=-1)], ids=str)
def test_whole_rows_of_any_length(form):
    tensors, weight = stored(form, 16, 72)
    assert_multiplies_by(load(build("ReplicatedLinear", form, 72, 16), tensors), weight)


@pytest.mark.parametrize("form", [AWQ, GPTQ, COMPRESSED], ids=str)
def test_a_bfloat16_model_keeps_float16_scales(form):
    tensors, _ = stored(form, 16, 64)
    layer = load(build("ReplicatedLinear", form, 64, 16, dtype=torch.bfloat16), tensors)
    multiply(layer, torch.ones(1, 64, dtype=torch.bfloat16))
    assert torch.equal(layer.int_scale, tensors["scales"] if "scales" in tensors else tensors["weight_scale"].T)


@pytest.mark.parametrize("form", [AWQ, W8A8, replace(GPTQ, symmetric=True), *ACT_ORDER], ids=str)
def test_repacking_frees_the_checkpoint_and_leaves_the_bytes_that_were_predicted(form):
    """With nothing loaded, as under --load-format dummy."""
    from sglang_amd_layers.layers.quantization.int_weights import int_scheme

    layer = build("ReplicatedLinear", form, 64, 16)
    layer.alias, cached = layer.get_parameter(int_scheme(layer).codes_name), dict(layer.named_parameters())
    codes = weakref.ref(layer.alias.untyped_storage())
    layer.quant_method.process_weights_after_loading(layer)
    assert codes() is None and not any(param.numel() for param in cached.values())
    assert layer.alias is layer.get_parameter(int_scheme(layer).codes_name)
    assert sum(param.nbytes for param in layer.parameters()) == int_scheme(layer).packing.nbytes


def test_a_second_post_load_step_changes_nothing_and_an_update_is_refused():
    from sglang.srt.model_executor.model_runner_components.weight_updater import (
        _unsupported_derived_weight_cache_error as why_not_update,
    )

    tensors, weight = stored(W8A8, 16, 64)
    layer = load(build("ReplicatedLinear", W8A8, 64, 16), tensors)
    assert_multiplies_by(layer, weight)
    assert_multiplies_by(layer, weight)
    assert "Restart the server" in why_not_update(layer)


def test_an_act_order_layer_compiles_whole():
    tensors, _ = stored(ACT_ORDER[0], 16, 64, shuffled(ACT_ORDER[0], 64))
    layer, x = load(build("ReplicatedLinear", ACT_ORDER[0], 64, 16), tensors), torch.randn(3, 64)
    expected = multiply(layer, x)
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x)[0].double(), expected)


@pytest.mark.parametrize("form", ACT_ORDER, ids=str)
def test_parts_in_different_orders_are_refused(form):
    layer = load(build("MergedColumnParallelLinear", form, 64, [16, 16]), stored(form, 16, 64)[0], 0)
    with pytest.raises(UserError, match=r"differ in .*g_idx"):
        load(layer, stored(form, 16, 64, shuffled(form, 64))[0], 1)


@pytest.mark.parametrize(
    "form, index, message",
    [
        (ACT_ORDER[0], (torch.arange(64) < 33).int(), "32 inputs in every group"),
        (GPTQ, torch.arange(64) % 2, "config gives no act-order"),
    ],
)
def test_a_g_idx_that_cannot_be_followed_is_refused(form, index, message):
    layer = build("ReplicatedLinear", form, 64, 16)
    with pytest.raises(UserError, match=message):
        multiply(load(layer, stored(form, 16, 64, index)[0]), torch.ones(1, 64))


def test_lora_on_a_quantized_head_is_refused():
    from sglang.srt.lora.layers import ParallelLMHeadWithLoRA as Wrapper

    from sglang_amd_layers.fixes.models import _refuse_lora_on_integers

    with pytest.raises(UserError, match="without lm_head"):
        _refuse_lora_on_integers(Wrapper.__init__, Wrapper.__new__(Wrapper), build("ParallelLMHead", AWQ, 64, 64), None)


def test_a_16_bit_weight_is_not_truncated_to_int8():
    with pytest.raises(UserError, match=r"stored in torch\.float16"):
        load(build("ReplicatedLinear", W8A8, 64, 16), {"weight": torch.ones(16, 64).half()})


@pytest.mark.parametrize("strategy, scales", [("tensor", (1,)), ("channel", (16, 1))])
def test_fp8_with_no_activation_scheme(strategy, scales):
    from sglang.srt.layers.linear import MergedColumnParallelLinear
    from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsLinearMethod

    from sglang_amd_layers.layers.quantization.fp8 import CompressedTensorsW8A16Fp8

    def method(layer, prefix):
        layer.scheme = CompressedTensorsW8A16Fp8(strategy, False)
        return CompressedTensorsLinearMethod(None)

    with as_rank(0, 1):
        layer = MergedColumnParallelLinear(64, [16, 16], False, quant_config=SimpleNamespace(get_quant_method=method))
    parts = [(torch.randn(16, 64).to(torch.float8_e4m3fn), torch.randn(scales)) for _ in range(2)]
    for shard, (weight, scale) in enumerate(parts):
        load(layer, {"weight": weight, "weight_scale": scale}, shard)
    assert_multiplies_by(layer, torch.cat([weight.double() * scale for weight, scale in parts]))
