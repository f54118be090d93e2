"""The definition that `doctor` holds SGLang's gated delta net to."""

import torch
import torch.nn.functional as F
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from sglang_amd_layers.ops.attention.delta_rule import delta_rule, example
from sglang_amd_layers.routing.examples import Tensors

SIZES = {"k_heads": 2, "v_heads": 4, "head": 32, "value_head": 16, "taps": 4}


def test_the_definition_is_that_of_transformers():
    call = example(Tensors(torch.float32, torch.float32, torch.device("cpu")), 60, **SIZES)
    out, history, state = delta_rule(**call)
    tokens = slice(*call["indptr"][-2:].tolist())
    line = torch.cat([call["history"][-1], call["qkv"][tokens].T], 1)
    mixed = F.silu(F.conv1d(line, call["conv_weight"][:, None], groups=len(line))).T[None]
    q, k, v = mixed.chunk(3, -1)
    q, k = (heads.unflatten(-1, (2, 32)).repeat_interleave(2, 2) for heads in (q, k))
    decay = -call["a_log"].exp() * F.softplus(call["a"][None, tokens] + call["dt_bias"])
    expected, last = torch_recurrent_gated_delta_rule(
        q, k, v.unflatten(-1, (4, 16)), g=decay, beta=call["b"][None, tokens].sigmoid(),
        initial_state=call["state"][-1:].mT, output_final_state=True, use_qk_l2norm_in_kernel=True,
    )  # fmt: skip
    torch.testing.assert_close((out[tokens], state[-1], history[-1]), (expected[0], last[0].mT, line[:, -3:]))
