"""Every GGUF type through every kernel, against the `gguf` package's own dequantizer."""

import gguf
import numpy as np
import pytest
import torch

from sglang_amd_layers import Machine
from sglang_amd_layers.gguf_file.repack import as_floats, format_of, repacked
from sglang_amd_layers.gguf_file.types import FLOATS, TYPES
from sglang_amd_layers.kernels.gemm.epilogue import Gating
from sglang_amd_layers.kernels.quantization.weight import Weight
from sglang_amd_layers.ops.moe.experts import EXPERTS, routed_experts
from sglang_amd_layers.ops.quantization.embedding import packed_embedding
from sglang_amd_layers.ops.quantization.examples import weight_oracle
from sglang_amd_layers.ops.quantization.linear import INT_LINEAR, quantized_linear
from tests.support import DEVICE, assert_close, linear_oracle, randn, slow

QUANTIZED = [name for name in TYPES if name not in FLOATS]
COMMON_FIRST = [name if name in ("Q4_K", "Q6_K", "IQ4_XS") else slow(name) for name in QUANTIZED]


def stored(type, n, k):
    """Random blocks whose values are finite and under 4, and those values."""
    _, weights, nbytes = TYPES[type]
    generator, kept = np.random.default_rng(0), np.empty((0, nbytes), np.uint8)
    while len(kept) < n * k // weights:
        blocks = generator.integers(256, size=(4096, nbytes), dtype=np.uint8)
        with np.errstate(all="ignore"):
            largest = np.abs(gguf.dequantize(blocks, gguf.GGMLQuantizationType[type])).max(1)
        kept = np.concatenate([kept, blocks[(largest < 4) & (largest > 2**-6)]])
    rows = kept[: n * k // weights].reshape(n, -1)
    values = gguf.dequantize(rows, gguf.GGMLQuantizationType[type])
    return torch.tensor(rows, device=DEVICE), torch.tensor(values, device=DEVICE)


def dense(weight):
    return Weight(weight.format, *(None if tensor is None else tensor.contiguous() for tensor in weight.tensors))


def ragged(type):
    return 768 if TYPES[type].weights == 256 else 352


def test_our_table_of_types_is_the_formats_own():
    sizes = {type.name: (type.value, *size) for type, size in gguf.GGML_QUANT_SIZES.items()}
    assert {name: sizes[name] for name in TYPES} == TYPES


@pytest.mark.parametrize("type", QUANTIZED)
def test_every_value_is_the_files_own(type):
    rows, values = stored(type, 24, ragged(type))
    weight = dense(repacked(type, rows))
    assert torch.equal(as_floats(type, rows), values)
    assert torch.equal(weight_oracle(weight).float(), values)
    ids = torch.tensor([23, 0, 7, 7], device=DEVICE)
    for route in ("triton", "torch"):
        out = values.new_full((4, weight.k), torch.nan)
        packed_embedding(out, ids, weight, route)
        assert torch.equal(out, values[ids])


@pytest.mark.parametrize("type", [name for name in QUANTIZED if name != "IQ3_S"])
@pytest.mark.parametrize("k", [512, 768, 4096, 17408])
def test_a_weight_is_hardly_larger_than_in_the_file(type, k):
    _, weights, nbytes = TYPES[type]
    assert 0 <= format_of(type).nbytes(1, k) - k // weights * nbytes < 16 + (k // 128 if type == "IQ4_XS" else 0)


@pytest.mark.parametrize("type", QUANTIZED)
@pytest.mark.parametrize("heads", [[5, 0, 3], [2, 3]])
def test_columns_that_cut_the_blocks_keep_their_values(type, heads):
    rows, values = stored(type, 8, 768)
    columns = np.arange(768).reshape(-1, 128)[heads].ravel()
    weight = repacked(type, rows, columns, format_of(type, columns))
    assert weight.format.group == min(TYPES[type].weights, 128 if len(heads) == 3 else 256)
    assert torch.equal(weight.dequantize(torch.float32), values[:, columns])


def test_columns_that_cut_a_run_have_no_format():
    assert format_of("Q4_K", np.arange(16, 272)) is None


@pytest.mark.parametrize("type", COMMON_FIRST)
@pytest.mark.parametrize("count", [1, 2, 5, 20, 260])
def test_a_linear_layer_on_each_route(type, count):
    rows, values = stored(type, 40, ragged(type))
    weight, x = dense(repacked(type, rows)), randn(count, ragged(type))
    machine, call = Machine.detect(x.device), INT_LINEAR.call(x=x, weight=weight)
    routes = [name for name, route in INT_LINEAR.routes.items() if not route.refusal(call, machine)]
    assert "triton_dequantized" in routes and ("triton" in routes) == (count < 260)
    for route in routes:
        assert_close(quantized_linear(x, weight, route=route), linear_oracle(x, values, None), 2)


@pytest.mark.parametrize("type", COMMON_FIRST)
@pytest.mark.parametrize("tokens", [1, 9])
def test_experts(type, tokens):
    def stack(n, k):
        weights = [repacked(type, rows) for rows in stored(type, 3 * n, k)[0].split(n)]
        tensors = zip(*(weight.tensors for weight in weights), strict=True)
        return Weight(weights[0].format, *(None if each[0] is None else torch.stack(each) for each in tensors))

    arguments = {
        "x": randn(tokens, 256) / 16, "topk_weights": torch.rand(tokens, 2, device=DEVICE),
        "topk_ids": torch.rand(tokens, 3, device=DEVICE).argsort()[:, :2].int(), "gate_up": stack(512, 256),
        "down": stack(256, 256), "gate_up_bias": None, "down_bias": None, "gating": Gating("silu"),
    }  # fmt: skip
    assert_close(routed_experts(**arguments, route="triton"), EXPERTS.examples.oracle(arguments), 4)
