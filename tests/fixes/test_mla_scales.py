"""Per-tensor scales of MLA's joined projection, through SGLang's own layer, join and FP8 method."""

import pytest
import torch

from tests.servers import ON_THE_CPU

pytestmark = ON_THE_CPU
ROWS = {"q_a_proj": 32, "kv_a_proj_with_mqa": 48}
INPUTS = 64


class Attention(torch.nn.Module):
    q_lora_rank = ROWS["q_a_proj"]

    def __init__(self):
        from sglang.srt.layers.linear import ReplicatedLinear
        from sglang.srt.layers.quantization.fp8 import Fp8Config

        super().__init__()
        config = Fp8Config(is_checkpoint_fp8_serialized=True, activation_scheme="static")
        self.fused_qkv_a_proj_with_mqa = ReplicatedLinear(INPUTS, sum(ROWS.values()), bias=False, quant_config=config)

    def load_weights(self, weights):
        from sglang.srt.models.deepseek_common.utils import fuse_qkv_a_proj_tensors

        stored = dict(weights)
        for name, param in self.fused_qkv_a_proj_with_mqa.named_parameters():
            q_a, kv_a = (stored[f"self_attn.{half}.{name}"] for half in ROWS)
            param.weight_loader(param, fuse_qkv_a_proj_tensors(name, q_a=q_a, kv_a=kv_a))


@pytest.mark.parametrize("shape", [(), (1,)], ids=["scalars", "vectors"])
def test_each_half_keeps_its_scale(shape):
    from sglang_amd_layers.fixes.mla_scales import keep_both_scales

    stored, exact = {}, []
    for (half, rows), scale in zip(ROWS.items(), (0.25, 1.0), strict=True):
        # Whole numbers, so that SGLang's rounding to the larger scale is exact.
        codes = torch.randint(-8, 9, (rows, INPUTS)).float()
        stored[f"self_attn.{half}.weight"] = codes.to(torch.float8_e4m3fn)
        stored[f"self_attn.{half}.weight_scale"] = torch.full(shape, scale)
        stored[f"self_attn.{half}.input_scale"] = torch.full(shape, 0.5)
        exact.append(codes * scale)
    attention = Attention()
    keep_both_scales(attention)
    attention.load_weights(stored.items())
    layer = attention.fused_qkv_a_proj_with_mqa
    layer.quant_method.process_weights_after_loading(layer)
    assert torch.equal(layer.weight.T.float() * layer.weight_scale, torch.cat(exact))
    assert layer.input_scale.item() == 0.5
