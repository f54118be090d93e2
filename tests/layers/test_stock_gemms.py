"""What SGLang's own kernels are given near the size limit, which these tests lower."""

import pytest
import torch

from sglang_amd_layers import Machine
from sglang_amd_layers.ops.gemm import chunking
from tests.layers.quantization.test_int_layers import as_rank
from tests.servers import ON_THE_CPU

pytestmark = ON_THE_CPU
LIMIT = 2**16


@pytest.fixture(autouse=True)
def mi300x(pretend, monkeypatch):
    pretend("gfx942")
    monkeypatch.setattr(chunking, "LIMIT_BYTES", LIMIT)


def quark_layer(k, n):
    from sglang.srt.layers.linear import ReplicatedLinear
    from sglang.srt.layers.quantization.quark.quark import QuarkConfig

    from tests.configs import FORMATS

    config = QuarkConfig.from_config(FORMATS["quark fp8"] | {"packed_modules_mapping": {}})
    config._check_scheme_supported = lambda *args, **kwargs: True
    with as_rank(0, 1):
        return ReplicatedLinear(k, n, bias=False, params_dtype=torch.float32, quant_config=config, prefix="o_proj")


def test_a_quark_layer_is_given_its_rows_in_parts():
    from sglang_amd_layers.layers.stock_gemms import split_at_the_limit

    layer, weight, x, rows = quark_layer(64, 128), torch.randn(128, 64), torch.randn(3, 100, 64), []
    # Its kernel needs a GPU.
    layer.scheme.apply_weights = lambda layer, part, bias: rows.append(len(part)) or part @ weight.T
    split_at_the_limit(layer, Machine.detect())
    torch.testing.assert_close(layer(x)[0], x @ weight.T)
    assert sum(rows) == 300 and max(rows) * 128 * 4 < LIMIT


def test_a_quark_weight_past_the_limit_is_refused():
    from sglang_amd_layers.layers.stock_gemms import size_refusal

    assert size_refusal(quark_layer(256, 255), Machine.detect()) is None
    assert "larger --tp-size" in size_refusal(quark_layer(256, 256), Machine.detect())


def test_sglangs_own_experts_are_given_their_tokens_in_parts():
    from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
    from sglang.srt.layers.moe.topk import StandardTopKOutput
    from sglang.srt.runtime_context import get_context, get_parallel

    from sglang_amd_layers.layers.stock_gemms import split_at_the_limit

    ranks = dict.fromkeys(("tp_rank", "attn_tp_rank", "moe_tp_rank", "moe_ep_rank"), 0)
    with get_context().override_server_args(), get_parallel().override(**ranks):
        layer, tokens = FusedMoE(4, 32, 64, layer_id=0, top_k=2, params_dtype=torch.float32), []
        for param in layer.parameters():
            param.data.normal_(std=0.1)
        x, logits = torch.randn(200, 32), torch.randn(200, 4)
        dispatched = layer.dispatcher.dispatch(x, StandardTopKOutput(*logits.softmax(-1).topk(2), logits))
        stock = layer.quant_method.forward_cpu
        expected = stock(layer, dispatched).hidden_states
        layer.quant_method.apply = lambda layer, part: tokens.append(len(part.hidden_states)) or stock(layer, part)
        split_at_the_limit(layer, Machine.detect())
        torch.testing.assert_close(
            layer.quant_method.apply(layer=layer, dispatch_output=dispatched).hidden_states, expected
        )
    assert sum(tokens) == 200 and max(tokens) * 2 * 128 * 4 < LIMIT
