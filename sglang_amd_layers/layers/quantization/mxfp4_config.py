"""gpt-oss's quantization config, where SGLang's own refuses the platform. Only the experts are quantized."""

from typing import Any

from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization import mxfp4, unquant


class Mxfp4Config(mxfp4.Mxfp4Config):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Mxfp4Config":
        return cls(is_checkpoint_mxfp4_serialized="mxfp4" in config["quant_method"].lower())

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, LinearBase):
            return unquant.UnquantizedLinearMethod()
        return super().get_quant_method(layer, prefix)
