"""Our router and expert kernels on a trained model's weights and activations, against transformers' own layer."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sglang_amd_layers import choose_experts, experts
from tests.support import DEVICE, assert_close

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = "Natalia has 48 clips and sells half of them. How many clips does she have left?"

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def layers():
    """(block, its input, its output) for the first, a middle and the last layer."""
    model, seen = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float16).float(), []
    for number in (0, 11, 23):
        block = model.model.layers[number].block_sparse_moe
        block.register_forward_pre_hook(lambda _, inputs: inputs[0].half().float())
        block.register_forward_hook(lambda block, inputs, output: seen.append((block, inputs[0][0], output[0])))
    with torch.no_grad():
        model(**AutoTokenizer.from_pretrained(GRANITE)(TEXT, return_tensors="pt"))
    return seen


# One token takes the kernel that needs no sort.
@pytest.mark.parametrize("tokens", [slice(None), slice(-1, None)], ids=["a prompt", "one token"])
@pytest.mark.parametrize("layer", range(3))
def test_granites_experts(layers, layer, tokens):
    block, x, expected = layers[layer]
    weights = (weight.data.half().to(DEVICE) for weight in (block.experts.gate_up_proj, block.experts.down_proj))
    chosen = choose_experts((x[tokens] @ block.router.weight.data.T).to(DEVICE), block.router.top_k, route="triton")
    result = experts(x[tokens].half().to(DEVICE), *chosen, *weights, route="triton").cpu()
    print(f"relative error {(result - expected[tokens]).norm() / expected[tokens].norm():.2g}")
    # Between the GEMMs, after the second, and the sum.
    assert_close(result, expected[tokens].double(), roundings=3)
