"""`WeightFormat`, and a layer whose shards differ in it."""

import pytest
import torch

from sglang_amd_layers.kernels.quantization.format import FP8_BLOCKS, FP8_CHANNELS, FP8_TENSOR, MXFP4, WeightFormat
from sglang_amd_layers.ops.quantization.examples import example, weight_oracle
from sglang_amd_layers.ops.quantization.linear import FP8_LINEAR, INT_LINEAR, sharded_linear
from sglang_amd_layers.routing.examples import Tensors
from tests.support import DEVICE, assert_close, linear_oracle, randn

INT4 = WeightFormat("int", 4, group=64, scale="float16", offset="zero_point")
INT8 = WeightFormat("int", 8, scale="float32")
K = 1024


@pytest.mark.parametrize(
    "format, name, nbytes",
    [
        (WeightFormat.plain(torch.bfloat16), "float16", 256 * K * 2),
        (FP8_BLOCKS, "fp8 128x128 float32", 256 * K + 2 * 8 * 4),
        (FP8_CHANNELS, "fp8 1x0 float32", 256 * K + 256 * 4),
        (FP8_TENSOR, "fp8 0x0 float32", 256 * K + 4),
        (INT4, "int4 1x64 float16 zero_point", 256 * K // 2 + 256 * 16 * 3),
        (MXFP4, "mxfp4 1x32 e8m0", 256 * K // 2 + 256 * 32),
    ],
)
def test_a_format_keeps_the_name_that_plans_store_and_knows_its_size(format, name, nbytes):
    assert (format.name, WeightFormat.named(name), format.nbytes(256, K)) == (name, format, nbytes)
    assert format.refusal(K) is None


@pytest.mark.parametrize(
    "name, k, why",
    [("int3 1x32 float16", K, "3 bits"), ("int4 1x48 float16", 960, "groups of 48"), (INT8.name, 40, "40 inputs")],
)
def test_a_format_that_no_kernel_reads_says_why(name, k, why):
    assert why in WeightFormat.named(name).refusal(k)


@pytest.mark.parametrize("name", ["", "q4_k", "table4 1x32 float16"])
def test_an_unknown_name_is_refused(name):
    with pytest.raises(ValueError, match="names no weight format"):
        WeightFormat.named(name)


def mixed_shards():
    make = Tensors(torch.float16, torch.float16, torch.device(DEVICE))
    widths = {INT4: 136, FP8_BLOCKS: 128, INT8: 40, MXFP4: 24}
    return [example(make, 1, n, K, format.name)["weight"] for format, n in widths.items()]


@pytest.mark.parametrize("rows, route", [(1, "triton"), (2, "triton"), (20, "triton"), (260, "triton_dequantized")])
def test_each_shard_of_a_layer_writes_its_own_columns(rows, route):
    shards = mixed_shards()
    exact = torch.cat([weight_oracle(shard) for shard in shards])
    x, bias = randn(rows, K), randn(len(exact)) * K**0.5
    assert_close(sharded_linear(x, shards, bias, False), linear_oracle(x, exact, bias), 2)
    assert (INT_LINEAR.counts[route].calls, FP8_LINEAR.counts[route].calls) == (3, 1)


def test_shards_pass_through_torch_compile():
    shards, x = mixed_shards(), randn(3, K)

    def layer(x):
        return sharded_linear(x, shards, None, False)

    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x))
