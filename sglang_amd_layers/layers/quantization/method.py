"""What the readers of all quantized linear layers share: the call, and the site that describes it."""

from collections.abc import Sequence
from typing import Any

from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from torch import Tensor

from ...kernels.quantization.format import WeightFormat
from ...kernels.quantization.weight import Weight
from ...models.sites import Site
from ...ops.quantization.linear import op_for, sharded_linear


def multiply(x: Tensor, shards: Sequence[Weight], bias: Tensor | None, activation: str = "") -> Tensor:
    return sharded_linear(x, shards, bias, is_batch_invariant_mode_enabled(), activation)


def shard_site(name: str, format: WeightFormat, facts: dict[str, Any], **more: Any) -> Site:
    """`facts` are `dtype`, `n`, `k`, `bias` and perhaps `activation`."""
    conditions = {"batch_invariant": is_batch_invariant_mode_enabled()}
    return Site(name, op_for(format).name, facts | {"format": format.name}, conditions=conditions, **more)
