"""What all integer formats share: repacking a loaded layer for our kernels, and calling it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead
from torch import Tensor

from ...errors import UserError
from ...kernels.quantization.format import WeightFormat
from ...kernels.quantization.packing import K_MULTIPLE
from ...kernels.quantization.weight import Weight
from ...utils.layout import dtype_name
from ..base import scheme_of
from .method import multiply

# Codes unpacked at a time. Packing widens them, so this is some tens of MB of scratch.
_BLOCK_CODES = 2**23
NO_UPDATES = "Integer weights are repacked at load, and cannot be updated. Restart the server with the new checkpoint."
Loader = Callable[..., None]


@dataclass(frozen=True)
class Packing:
    """One rank's part of a weight. The config alone decides all of it, so the meta device sees the same."""

    format: WeightFormat
    n: int
    k: int
    act_order: bool
    splits_k: bool

    @property
    def group(self) -> int:
        return self.format.group or self.k

    @property
    def padded_k(self) -> int:
        return -(-self.k // K_MULTIPLE) * K_MULTIPLE

    @property
    def nbytes(self) -> int:
        return self.format.nbytes(self.n, self.padded_k) + 4 * self.k * self.act_order

    @property
    def problem(self) -> str | None:
        if why := self.format.refusal(self.padded_k):
            return why
        if self.act_order and self.splits_k:
            return (
                "it is in act-order, whose groups tensor parallelism would split unevenly. Use --tp-size 1, with "
                "--pp-size for more GPUs, or a checkpoint without act-order."
            )
        return None


def _load_head_columns(stock: Loader, param: Any, loaded: Tensor) -> None:
    """SGLang pads a head's vocabulary along the first dimension, whichever one holds it."""
    rows = param.data.T
    vars(rows)["output_dim"] = 0
    if getattr(param, "packed_dim", None) == 1:
        vars(rows).update(packed_dim=0, packed_factor=param.packed_factor)
    stock(rows, loaded.T)


def wrap_loader(param: Any, wrapper: Loader) -> None:
    param._weight_loader = partial(wrapper, param.weight_loader)


class IntScheme:
    """Goes before one of SGLang's schemes, which still creates and loads the tensors as the checkpoint has them."""

    format_name: ClassVar[str]
    codes_name: ClassVar[str]
    scale_name: ClassVar[str]
    zero_name: ClassVar[str] = ""
    index_name: ClassVar[str] = ""
    code: ClassVar[str] = "int"
    bits: int
    group_size: int = -1
    has_zeros: bool = False
    act_order: bool = False
    activation: str = ""
    """Set on an MLP's gate_up_proj, whose GEMM then applies it."""
    is_also_weight: bool = False
    """Whether the layer's `weight` is a second name of its codes."""

    def codes(self, layer: Any, rows: slice) -> Tensor:
        """Unsigned, [rows, K]."""
        raise NotImplementedError

    def scales(self, layer: Any) -> Tensor:
        """[groups, N]"""
        return getattr(layer, self.scale_name).data

    def zeros(self, layer: Any) -> Tensor:
        """uint8 [groups, N]"""
        raise NotImplementedError

    def is_symmetric(self, zeros: Tensor) -> bool:
        """Whether stored zero points all stand for the middle code."""
        return not bool(zeros.any())

    @property
    def needed_names(self) -> list[str]:
        """A checkpoint may leave out its other tensors."""
        return [
            self.codes_name,
            self.scale_name,
            *[self.zero_name] * self.has_zeros,
            *[self.index_name] * self.packing.act_order,
        ]

    def create_stock_weights(self, layer: Any, **arguments: Any) -> None:
        super().create_weights(layer=layer, **arguments)  # type: ignore[misc]

    def create_weights(
        self, layer: Any, input_size_per_partition: int, output_partition_sizes: list[int], input_size: int,
        output_size: int, params_dtype: torch.dtype, **more: Any,
    ) -> None:  # fmt: skip
        k, is_grouped = input_size_per_partition, self.group_size > 0
        if is_grouped and k % self.group_size:
            fix = "a smaller --tp-size" if input_size % self.group_size == 0 else "a checkpoint with smaller groups"
            raise UserError(
                f"{self.format_name} cannot run here: a layer has {k} inputs on each GPU, which is no whole number of "
                f"groups of {self.group_size}. Use {fix}."
            )
        others = set(layer._parameters)
        self.create_stock_weights(
            layer, input_size_per_partition=k, output_partition_sizes=output_partition_sizes, input_size=input_size,
            output_size=output_size,
            # Only scales take this. Most are stored in float16, which also holds a bfloat16 from 2^-17 up exactly.
            params_dtype=torch.float16 if params_dtype == torch.bfloat16 else params_dtype, **more,
        )  # fmt: skip
        self.stored_names = [name for name in layer._parameters if name not in others]
        self.widths = output_partition_sizes
        format = WeightFormat(
            self.code, self.bits, group=self.group_size if 0 < self.group_size < k else 0,
            scale=dtype_name(getattr(layer, self.scale_name).dtype), offset="zero_point" if self.has_zeros else None,
        )  # fmt: skip
        act_order = self.act_order and is_grouped and input_size > self.group_size
        self.packing = Packing(format, sum(output_partition_sizes), k, act_order, splits_k=k < input_size)
        self.weight_formats = [format]
        self.padding = self.packing.padded_k - k
        self.is_repacked = self._has_index = False
        if self.index_name in self.stored_names:
            index = getattr(layer, self.index_name)
            # Dummy weights leave integers as they find them.
            index.data.copy_(torch.arange(k, device=index.device) // self.packing.group)
            wrap_loader(index, self._load_index)
        if self.zero_name in self.stored_names and not self.has_zeros:
            wrap_loader(getattr(layer, self.zero_name), partial(self._load_unused, self.zero_name))
        if self.is_also_weight:
            layer.weight = getattr(layer, self.codes_name)
        if isinstance(layer, ParallelLMHead):
            for param in self.stored(layer):
                if getattr(param, "output_dim", None) == 1:
                    wrap_loader(param, _load_head_columns)

    def stored(self, layer: Any) -> list[Any]:
        """The checkpoint's tensors, until they are repacked."""
        return [getattr(layer, name) for name in self.stored_names]

    def check_unused(self, name: str, loaded: Tensor) -> None:
        """A tensor that the config makes needless must agree with it."""
        if name == self.zero_name and not self.has_zeros and not self.is_symmetric(loaded):
            raise UserError(
                f"These {self.format_name} zero points are not symmetric, though the config says so. Mend the "
                "quantization_config in config.json: in GPTQ and AutoRound, set sym to false."
            )
        if name == self.index_name and self.packing.format.group and not self.packing.act_order:
            in_order = torch.arange(loaded.numel(), dtype=loaded.dtype, device=loaded.device) // self.packing.group
            if not torch.equal(loaded, in_order):
                raise UserError(
                    f"These {self.format_name} groups are shuffled or uneven, though the config gives no act-order. "
                    "Set desc_act to true and static_groups to false in config.json."
                )

    def _load_unused(self, name: str, stock: Loader, param: Any, loaded: Tensor, *args: Any, **kwargs: Any) -> None:
        stock(param, loaded, *args, **kwargs)
        self.check_unused(name, loaded)

    def as_layer(self, meta_layer: Any, name: str, loaded: Tensor) -> Any:
        """One tensor, where `codes`, `scales` and `zeros` look for it in a layer such as `meta_layer`."""
        expected = meta_layer._parameters[name]
        if loaded.shape != expected.shape and loaded.squeeze().shape != expected.squeeze().shape:
            raise UserError(
                f"Its {name} has the shape {tuple(loaded.shape)}, where the quantization_config gives "
                f"{tuple(expected.shape)}. Check that config.json belongs to these weights."
            )
        if loaded.dtype != expected.dtype and not (loaded.is_floating_point() and expected.is_floating_point()):
            raise UserError(
                f"Its {name} is in {loaded.dtype}, where {self.format_name} has {expected.dtype}. Check that "
                "config.json belongs to these weights."
            )
        return SimpleNamespace(**{name: loaded.reshape(expected.shape)})

    def dequantized(self, meta_layer: Any, tensors: dict[str, Tensor], dtype: torch.dtype) -> Tensor:
        """[N, K]. It takes its own tensors out of `tensors`."""
        layer = SimpleNamespace()
        for name in self.stored_names:
            if name in self.needed_names:
                stored = tensors.pop(name)
                vars(layer).update(
                    vars(self.as_layer(meta_layer, name, stored.int() if name == self.index_name else stored))
                )
            elif name in tensors:
                self.check_unused(name, tensors.pop(name))
        n, k = self.packing.n, self.packing.k
        groups = getattr(layer, self.index_name) if self.packing.act_order else torch.arange(k) // self.packing.group
        scales = self.scales(layer).T.float()
        zeros = self.zeros(layer).T if self.has_zeros else torch.full_like(scales, 2 ** (self.bits - 1))
        weight = torch.empty(n, k, dtype=dtype)
        for rows in self._blocks():
            weight[rows] = (self.codes(layer, rows).float() - zeros[rows][:, groups]) * scales[rows][:, groups]
        return weight

    def _blocks(self) -> list[slice]:
        # AWQ keeps eight rows in a word.
        n, step = self.packing.n, max(8, _BLOCK_CODES // self.packing.padded_k // 8 * 8)
        return [slice(start, min(start + step, n)) for start in range(0, n, step)]

    def _load_index(self, stock: Loader, param: Any, loaded: Tensor, *args: Any, **kwargs: Any) -> None:
        """Each part of a fused projection brings its own, and SGLang would keep the last."""
        before = param.data.clone()
        stock(param, loaded, *args, **kwargs)
        self.check_unused(self.index_name, loaded)
        if self.packing.act_order and self._has_index and not torch.equal(before, param.data):
            raise UserError(
                f"The parts of a fused projection (q_proj, k_proj and v_proj, or gate_proj and up_proj) differ in "
                f"{self.index_name}, so SGLang cannot run them as one. Use a checkpoint without act-order."
            )
        self._has_index = True

    def _packed(self, layer: Any, order: Tensor | None) -> Tensor:
        n, k = self.packing.n, self.packing.padded_k
        packed = getattr(layer, self.codes_name).data.new_empty((n, k * self.bits // 32), dtype=torch.int32)
        for rows in self._blocks():
            codes = self.codes(layer, rows)
            codes = codes if order is None else codes.index_select(1, order)
            packed[rows] = self.packing.format.decoder.pack(F.pad(codes, (0, self.padding)), self.bits)
        return packed

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.is_repacked:
            return
        order = input_order(getattr(layer, self.index_name).data, self) if self.packing.act_order else None
        packed, stored_codes = self._packed(layer, order), getattr(layer, self.codes_name)
        kept = {
            "int_scale": self.scales(layer),
            "int_zero": self.zeros(layer) if self.has_zeros else None,
            "int_order": order,
        }
        # DeepseekV2MLP and `is_also_weight` give the codes a second name.
        codes_names = [name for name, param in layer._parameters.items() if param is stored_codes]
        for name, param in zip(self.stored_names, self.stored(layer), strict=True):
            # Some models keep a dict of their parameters, which would keep the memory.
            param.data = param.data.new_empty(0)
            delattr(layer, name)
        weight = torch.nn.Parameter(packed, requires_grad=False)
        for name in codes_names:
            layer.register_parameter(name, weight)
        for name, tensor in kept.items():
            layer.register_parameter(
                name, None if tensor is None else torch.nn.Parameter(tensor.contiguous(), requires_grad=False)
            )
        # SGLang gives this as its answer to any request for an update.
        layer._derived_weight_cache_error = NO_UPDATES
        self.is_repacked = True

    def rows(self, layer: Any, ids: Tensor) -> Tensor:
        """[ids, K] of a repacked layer, in float32."""
        weight = Weight(self.packing.format, getattr(layer, self.codes_name), layer.int_scale, layer.int_zero)
        values = weight.rows_at(ids).dequantize(torch.float32)[:, : self.packing.k]
        return values if layer.int_order is None else values[:, layer.int_order.argsort()]

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if layer.int_order is not None:
            x = x.index_select(-1, layer.int_order)
        if self.padding:
            x = F.pad(x, (0, self.padding))
        weight = Weight(self.packing.format, getattr(layer, self.codes_name), layer.int_scale, layer.int_zero)
        return multiply(x, [weight], bias, self.activation)


def input_order(index: Tensor, scheme: IntScheme) -> Tensor:
    """The inputs, listed group by group. `index` holds the group of each."""
    groups, order = index.sort(stable=True)
    if not torch.equal(groups.long(), torch.arange(len(order), device=order.device) // scheme.packing.group):
        raise UserError(
            f"This checkpoint's {scheme.index_name} does not put {scheme.packing.group} inputs in every group. "
            "Use a checkpoint without act-order."
        )
    return order.int()


def int_scheme(layer: Any) -> IntScheme | None:
    scheme = scheme_of(layer)
    return scheme if isinstance(scheme, IntScheme) else None
