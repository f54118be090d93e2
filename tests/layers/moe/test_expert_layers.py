"""SGLang's `FusedMoE` with our methods, loaded through its own loaders."""

import pytest
import torch

from tests.servers import ON_THE_CPU

pytestmark = ON_THE_CPU
HIDDEN, WIDTH, RANKS, RANK = 64, 128, 2, 1


def loaded_layer(weights, presharded):
    """One expert on the last rank, made FP8 as it is read."""
    from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
    from sglang.srt.layers.quantization.fp8 import Fp8Config
    from sglang.srt.runtime_context import get_context, get_parallel

    from sglang_amd_layers.layers.moe.experts import _as_linears
    from sglang_amd_layers.layers.moe.formats import Fp8Experts

    options = {
        "hidden_size": HIDDEN, "intermediate_size": WIDTH, "params_dtype": torch.bfloat16, "prefix": "experts",
        "quant_config": Fp8Config(), "use_presharded_weights": presharded,
    }  # fmt: skip
    ranks = dict.fromkeys(("tp_rank", "attn_tp_rank", "moe_tp_rank"), RANK) | {"moe_ep_rank": 0}
    with get_context().override_server_args(tp_size=RANKS), get_parallel().override(**ranks):
        layer = FusedMoE(
            1,
            layer_id=0,
            top_k=1,
            quant_method=Fp8Experts(_as_linears(options, dict.fromkeys(weights, "expert")), False),
            **options,
        )
        for shard, weight in weights.items():
            param = layer.w2_weight if shard == "w2" else layer.w13_weight
            share = weight.chunk(RANKS, int(shard == "w2"))[RANK] if presharded else weight
            param.weight_loader(param, share, "weight", shard, 0)
    return layer


@pytest.mark.parametrize("presharded", [False, True], ids=["one file for all", "a file for each rank, as Grok has"])
def test_a_rank_keeps_its_share_of_an_expert(presharded):
    shapes = {"w1": (WIDTH, HIDDEN), "w3": (WIDTH, HIDDEN), "w2": (HIDDEN, WIDTH)}
    # Rows differ in size, so a row with another's scale shows.
    weights = {shard: (torch.randn(n, k) * torch.rand(n, 1)).bfloat16() for shard, (n, k) in shapes.items()}
    layer = loaded_layer(weights, presharded)
    gate_up = torch.cat([weights[shard].chunk(RANKS)[RANK] for shard in ("w1", "w3")])
    for name, expected in (("w13", gate_up), ("w2", weights["w2"].chunk(RANKS, 1)[RANK])):
        _, weight, scale, _ = layer.quant_method.weight(layer, name)
        # FP8 has three bits of mantissa.
        torch.testing.assert_close(weight[0].float() * scale[0].T, expected.float(), rtol=2**-4, atol=1e-4)
