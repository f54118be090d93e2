"""A quantized GEMM that also applies an MLP's activation."""

import pytest
import torch

from sglang_amd_layers.checks.compare import expected_of, mismatch, outputs_of
from sglang_amd_layers.kernels.gemm.configs import GemmConfig
from sglang_amd_layers.ops.quantization.examples import example
from sglang_amd_layers.ops.quantization.linear import INT_LINEAR, quantized_linear
from sglang_amd_layers.routing.examples import Tensors
from tests.support import DEVICE

FORMAT = "int4 1x32 float16 zero_point"
SMALL = {"warps": 1, "stages": 1, "is_packed": True}
CONFIGS = {
    "vector": GemmConfig(block_m=2, block_n=16, block_k=1024, **SMALL),
    "pairs": GemmConfig(block_m=4, block_n=16, block_k=1024, in_pairs=True, **SMALL),
    "matrix": GemmConfig(block_m=16, block_n=32, block_k=128, mask_rows=True, **SMALL),
    # The last two splits have none of K.
    "split": GemmConfig(block_m=16, block_n=32, block_k=64, split_k=8, **SMALL),
}


def arguments_of(n, **facts):
    return example(Tensors(torch.float16, torch.float16, torch.device(DEVICE)), 3, n, 352, FORMAT, True, **facts)


@pytest.mark.parametrize("n", [64, 44])
@pytest.mark.parametrize("kernel", CONFIGS)
def test_each_kernel_gates_each_output_by_its_own_row(kernel, n):
    arguments = arguments_of(n, activation="silu")
    with INT_LINEAR.trying(CONFIGS[kernel]):
        result = quantized_linear(**arguments, route="triton")
    assert mismatch(INT_LINEAR, outputs_of(INT_LINEAR, result, arguments), expected_of(INT_LINEAR, arguments)) is None


@pytest.mark.parametrize("n, activation", [(64, "tanh"), (63, "silu")])
def test_an_activation_that_has_no_meaning_is_refused(n, activation):
    with pytest.raises(ValueError, match="one of silu, gelu, gelu_tanh, and needs a weight with an even N"):
        quantized_linear(**arguments_of(n, activation=activation))
