"""How each integer format stores its codes, scales and zero points."""

import copy
from typing import Any

import torch
from sglang.srt.layers.quantization import w8a8_int8
from sglang.srt.layers.quantization.awq import schemes as awq
from sglang.srt.layers.quantization.compressed_tensors import schemes as compressed
from sglang.srt.layers.quantization.gptq import schemes as gptq
from sglang.srt.layers.quantization.quark import schemes as quark
from torch import Tensor

from ...errors import UserError
from .int_weights import IntScheme, Loader, wrap_loader


def unpack_fields(words: Tensor, bits: int) -> Tensor:
    """Each row of words or bytes as its fields in uint8, from the lowest bits up."""
    octets = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return octets if bits == 8 else torch.stack((octets & 15, octets >> 4), -1).flatten(1)


def _unpack_awq(words: Tensor) -> Tensor:
    """A word's nibbles hold columns 0, 2, 4, 6, 1, 3, 5, 7."""
    return unpack_fields(words, 4).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1)


def _awq_rows(words: Tensor, rows: slice) -> Tensor:
    """Of a weight that is stored as [K, N / 8]."""
    return _unpack_awq(words[:, rows.start // 8 : rows.stop // 8]).T


class AWQLinearScheme(IntScheme, awq.AWQLinearScheme):
    format_name, codes_name, scale_name, zero_name = "AWQ", "qweight", "scales", "qzeros"
    bits, has_zeros = 4, True

    def __init__(self, quant_config: Any) -> None:
        super().__init__(copy.copy(quant_config))
        self.group_size = quant_config.group_size

    def create_stock_weights(self, layer: Any, **arguments: Any) -> None:
        k, whole_k = arguments["input_size_per_partition"], arguments["input_size"]
        # SGLang's AWQ has no notion of whole rows: they are one group, which every rank that splits K needs.
        self.quant_config.group_size = self.group_size if self.group_size > 0 else k
        super().create_stock_weights(layer, **arguments)

        def load_on_each_rank(stock: Loader, param: Any, loaded: Tensor) -> None:
            stock(param, loaded.expand(whole_k // k, -1))

        if self.group_size < 0 and k < whole_k:
            for param in (layer.scales, layer.qzeros):
                wrap_loader(param, load_on_each_rank)
                param.is_on_each_rank = True

    def codes(self, layer: Any, rows: slice) -> Tensor:
        return _awq_rows(layer.qweight.data, rows)

    def zeros(self, layer: Any) -> Tensor:
        return _unpack_awq(layer.qzeros.data)


class GPTQTritonLinearScheme(IntScheme, gptq.GPTQTritonLinearScheme):
    format_name, codes_name, scale_name, zero_name, index_name = "GPTQ", "qweight", "scales", "qzeros", "g_idx"

    def __init__(self, quant_config: Any) -> None:
        super().__init__(quant_config)
        self.bits, self.group_size = quant_config.weight_bits, quant_config.group_size
        self.has_zeros, self.act_order = not quant_config.is_sym, quant_config.desc_act

    def is_symmetric(self, zeros: Tensor) -> bool:
        # Some exports of version 1 store the middle code itself, and not one less.
        middle, (least, most) = 2 ** (self.bits - 1), map(int, zeros.aminmax())
        fields = {least >> shift & 2**self.bits - 1 for shift in range(0, 32, self.bits)}
        return least == most and fields in ({middle}, {middle - (not self.use_v2_format)})

    def codes(self, layer: Any, rows: slice) -> Tensor:
        return unpack_fields(layer.qweight.data[:, rows].T, self.bits)

    def zeros(self, layer: Any) -> Tensor:
        stored = unpack_fields(layer.qzeros.data, self.bits)
        # Version 1 stores one less, so a zero point of 0 is all ones.
        return stored if self.use_v2_format else (stored + 1) & (2**self.bits - 1)


class CompressedTensorsWNA16(IntScheme, compressed.CompressedTensorsWNA16):
    format_name = "compressed-tensors INT4 or INT8"
    codes_name, scale_name, zero_name, index_name = "weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.bits, self.has_zeros, self.act_order = 32 // self.pack_factor, not self.symmetric, self.has_g_idx

    def create_stock_weights(self, layer: Any, **arguments: Any) -> None:
        super().create_stock_weights(layer, **arguments)
        # Qwen3-Next shards a projection its own way, and names the scales but not these among the tensors to do it to.
        for name in layer._parameters.keys() & {"weight_packed", "weight_zero_point"}:
            wrap_loader(getattr(layer, name), lambda _, *args, **more: layer.weight_scale.weight_loader(*args, **more))

    def codes(self, layer: Any, rows: slice) -> Tensor:
        return unpack_fields(layer.weight_packed.data[rows], self.bits)

    def scales(self, layer: Any) -> Tensor:
        return layer.weight_scale.data.T

    def zeros(self, layer: Any) -> Tensor:
        return unpack_fields(layer.weight_zero_point.data.T, self.bits)

    def process_weights_after_loading(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)
        layer.wna16_repacked = True


class QuarkW4A16Int4(IntScheme, quark.QuarkW4A16Int4):
    format_name, codes_name, scale_name, zero_name = "Quark INT4", "weight", "weight_scale", "weight_zero_point"
    bits = 4

    def codes(self, layer: Any, rows: slice) -> Tensor:
        # Flipping the sign bit adds 8 to a signed nibble.
        return _awq_rows(layer.weight.data, rows) ^ 8


def _load_int8(stock: Loader, param: Any, loaded: Tensor, *args: Any, **kwargs: Any) -> None:
    if loaded.dtype != torch.int8:
        raise UserError(
            f"A layer that should be in W8A8 INT8 is stored in {loaded.dtype}. Leave --quantization out, or add the "
            "layer to `ignore` in the quantization_config."
        )
    stock(param, loaded, *args, **kwargs)


class _Int8(IntScheme):
    """Activations stay in 16 bits, so their scales and zero points are dropped."""

    format_name, codes_name, scale_name = "W8A8 INT8", "weight", "weight_scale"
    bits = 8

    def create_stock_weights(self, layer: Any, **arguments: Any) -> None:
        super().create_stock_weights(layer, **arguments)
        wrap_loader(layer.weight, _load_int8)
        for name in layer._parameters.keys() & {"input_scale", "input_zero_point"}:
            # SGLang makes room for one, where each part of a fused projection brings its own.
            wrap_loader(getattr(layer, name), lambda *args, **kwargs: None)

    def codes(self, layer: Any, rows: slice) -> Tensor:
        return layer.weight.data[rows].view(torch.uint8) ^ 128

    def scales(self, layer: Any) -> Tensor:
        scale = layer.weight_scale.data
        if scale.dim() == 1:
            scale = torch.cat([one.expand(width) for one, width in zip(scale, self.widths, strict=True)])
        return scale.view(1, -1)


class CompressedTensorsW8A8Int8(_Int8, compressed.CompressedTensorsW8A8Int8):
    pass


class W8A8Int8LinearMethod(_Int8, w8a8_int8.W8A8Int8LinearMethod):
    apply = IntScheme.apply_weights
