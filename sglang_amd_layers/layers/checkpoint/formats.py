"""How each layer of a checkpoint is stored, and the method that reads it.

The tensors say whether a layer is quantized, and all that their shapes can tell. The config's rules say the rest, and
stand in while there are no files. A format is any value that is equal for layers which can run as one.
"""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

from sglang.srt.layers.quantization import awq, fp8, gptq
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsLinearMethod
from sglang.srt.layers.quantization.quark import quark

from ...kernels.quantization.format import CODES, WeightFormat
from ..quantization import int_formats
from .headers import Tensors
from .rules import Rules, bare


def _is_true(value: Any) -> bool:
    return value.strip().lower() == "true" if isinstance(value, str) else bool(value)


class Formats:
    """Of one of SGLang's quantization configs."""

    def __init__(self, config: Any) -> None:
        self.config = config

    def of(self, name: str, tensors: Tensors) -> Any:
        """The format of a layer whose tensors are quantized."""
        raise NotImplementedError

    def guess(self, name: str, is_head: bool) -> Any:
        """The format that the config gives a layer. None if it leaves the layer in 16 bits."""
        raise NotImplementedError

    def method(self, format: Any, layer: Any) -> Any:
        """None for a head that has no kernel."""
        raise NotImplementedError


@dataclass(frozen=True)
class Packed:
    """AWQ's and GPTQ's integers."""

    packing: str
    """awq, gptq or gptq_v2"""
    bits: int
    group: int
    symmetric: bool = False
    act_order: bool = False

    def changed_by(self, settings: dict[str, Any]) -> "Packed":
        return replace(
            self, bits=settings.get("bits", self.bits), group=settings.get("group_size", self.group),
            symmetric=_is_true(settings.get("sym", self.symmetric)) and self.packing != "awq",
            act_order=_is_true(settings.get("desc_act", self.act_order)),
        )  # fmt: skip

    def as_shaped(self, tensors: Tensors) -> "Packed":
        """Shapes that no kernel takes change nothing, and the audit then names the tensor."""
        shapes = [tensors[part].shape if part in tensors else () for part in ("qweight", "qzeros", "scales")]
        if any(len(shape) != 2 or 0 in shape for shape in shapes):
            return self
        (code_rows, _), (zero_rows, zero_words), (groups, n) = shapes
        bits = next((bits for bits in CODES["int"].bits if 32 * zero_words == n * bits), None)
        if bits is None or zero_rows != groups:
            return self
        k = code_rows if self.packing == "awq" else code_rows * 32 // bits
        if groups == (math.ceil(k / self.group) if self.group > 0 else 1):
            return replace(self, bits=bits)
        if groups == 1:
            return replace(self, bits=bits, group=-1)
        group, left_over = divmod(k, groups)
        is_readable = not left_over and group and not WeightFormat("int", bits, group).refusal(k)
        return replace(self, bits=bits, group=group) if is_readable else self


class PackedFormats(Formats):
    default: Packed

    def of(self, name: str, tensors: Tensors) -> Packed:
        return (self.guess(name, is_head=False) or self.default).as_shaped(tensors)

    def method(self, format: Packed, layer: Any) -> Any:
        if format.packing == "awq":
            config = awq.AWQConfig(format.bits, format.group, zero_point=True)
            layer.scheme = int_formats.AWQLinearScheme(config)
            return awq.AWQLinearMethod(config)
        config = gptq.GPTQConfig(
            format.bits, format.group, format.act_order, lm_head_quantized=True, dynamic={},
            checkpoint_format=format.packing, is_sym=format.symmetric,
        )  # fmt: skip
        layer.scheme = int_formats.GPTQTritonLinearScheme(config)
        return gptq.GPTQLinearMethod(config)


class AwqFormats(PackedFormats):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.default = Packed("awq", config.weight_bits, config.group_size)
        # Any part of a name will do. A router's "gate" is not meant to take gate_proj with it.
        skipped = "|".join(re.escape(bare(name)) for name in config.modules_to_not_convert)
        self.skipped = re.compile(f"(?:{skipped})(?!_proj)") if skipped else None

    def of(self, name: str, tensors: Tensors) -> Packed:
        return self.default.as_shaped(tensors)

    def guess(self, name: str, is_head: bool) -> Packed | None:
        if is_head and not getattr(self.config, "lm_head_quantized", False):
            return None
        return None if self.skipped and self.skipped.search(name) else self.default


class GptqFormats(PackedFormats):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        packing = "gptq_v2" if config.checkpoint_format == "gptq_v2" else "gptq"
        self.default = Packed(
            packing, config.weight_bits, config.group_size, _is_true(config.is_sym), _is_true(config.desc_act)
        )
        self.dynamic: Rules[Any] = Rules([], (
            (key[2:], False) if key.startswith("-:") else (key.removeprefix("+:"), self.default.changed_by(settings))
            for key, settings in config.dynamic.items()
        ))  # fmt: skip

    def guess(self, name: str, is_head: bool) -> Packed | None:
        own = self.dynamic.get(name)
        if own is False or (is_head and not self.config.lm_head_quantized):
            return None
        format = own or self.default
        # Static groups are fixed before the inputs are reordered, so they are stored in order.
        return replace(format, act_order=False) if _is_true(self.config.static_groups) else format


class AutoRoundFormats(PackedFormats):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        packing = "awq" if "awq" in config.packing_format else config.checkpoint_format or "gptq"
        self.default = Packed(packing, config.weight_bits, config.group_size).changed_by({"sym": config.sym})
        own = {key: self.default.changed_by(settings) for key, settings in (config.extra_config or {}).items()}
        patterns = ((f".*(?:{key})", format) for key, format in own.items() if re.search(r"[^\w.]", key))
        self.extra = Rules(own.items(), patterns)
        self.blocks = tuple(map(bare, config.block_name_to_quantize or ()))

    def guess(self, name: str, is_head: bool) -> Packed | None:
        if own := self.extra.get(name):
            return own if own.bits < 16 else None
        return None if is_head or (self.blocks and not bare(name).startswith(self.blocks)) else self.default


@dataclass(frozen=True)
class Group:
    """One of compressed-tensors' config groups."""

    layout: tuple[Any, ...]
    zeros: bool
    act_order: bool
    scheme: dict[str, Any] = field(compare=False)
    """As SGLang parses it."""

    @classmethod
    def parsed(cls, scheme: dict[str, Any]) -> "Group":
        weights, inputs = scheme["weights"], scheme["input_activations"]
        layout = weights.type, weights.num_bits, weights.strategy, weights.group_size, weights.block_structure
        activations = inputs and (inputs.type, inputs.num_bits, inputs.strategy, inputs.dynamic, inputs.symmetric)
        return cls((*layout, activations), not weights.symmetric, weights.actorder == "group", scheme)

    def suits(self, tensors: Tensors) -> bool:
        weights, codes = self.scheme["weights"], tensors.get("weight_packed") or tensors.get("weight")
        if codes is None or "weight_scale" not in tensors or len(codes.shape) != 2:
            return False
        if codes.dtype != "I32":
            return weights.num_bits == 8 and (weights.type == "int") == (codes.dtype == "I8")
        k, groups = codes.shape[1] * 32 // weights.num_bits, math.prod(tensors["weight_scale"].shape[1:])
        return weights.type == "int" and k == groups * (weights.group_size or k)


class CompressedFormats(Formats):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        # Parsed again, because SGLang has changed the names in its own copy to those of its modules.
        schemes = config._quantization_scheme_map_from_config(config.config) | config.target_scheme_map
        self.groups = {target: Group.parsed(scheme) for target, scheme in schemes.items()}
        self.targets = self._rules(self.groups)
        self.ignored = self._rules(dict.fromkeys([*(config.config.get("ignore") or ()), *(config.ignore or ())], True))

    @staticmethod
    def _rules(targets: dict[str, Any]) -> Rules[Any]:
        """The library tries names, then patterns in alphabetical order, then classes."""
        patterns = sorted(target for target in targets if target.startswith("re:"))
        return Rules(targets.items(), ((target[3:], targets[target]) for target in patterns))

    def of(self, name: str, tensors: Tensors) -> Group:
        kinds = ["Embedding", "Linear"] if "embed" in name.rpartition(".")[2] else ["Linear"]
        group = self.targets.get(name) or next((self.groups[kind] for kind in kinds if kind in self.groups), None)
        group = group or next((group for group in self.groups.values() if group.suits(tensors)), None)
        if group is None:
            raise ValueError(f"no group of the quantization_config describes the tensors of {name}")
        # Early releases stored unpacked zeros beside symmetric weights.
        has_zeros = "weight_zero_point" in tensors and tensors["weight_zero_point"].dtype == "I32"
        return replace(group, zeros=group.zeros or has_zeros, act_order=group.act_order or "weight_g_idx" in tensors)

    def guess(self, name: str, is_head: bool) -> Group | None:
        return None if self.ignored.get(name) else self.targets.get(name) or self.groups.get("Linear")

    def method(self, format: Group, layer: Any) -> Any:
        changes = {"symmetric": not format.zeros, "actorder": "group" if format.act_order else None}
        weights = format.scheme["weights"].model_copy(update=changes)
        if weights.block_structure and hasattr(layer, "num_embeddings"):
            return None
        layer.scheme = self.config._get_scheme_from_parts(
            weights, format.scheme["input_activations"], format.scheme["format"]
        )
        self.config._check_scheme_supported(layer.scheme.get_min_capability())
        return CompressedTensorsLinearMethod(self.config)


class QuarkFormats(Formats):
    """A format is the layer's own part of the config."""

    def of(self, name: str, tensors: Tensors) -> dict[str, Any]:
        return self.config._find_matched_config(name, None)

    def guess(self, name: str, is_head: bool) -> dict[str, Any] | None:
        return None if is_head or quark.should_ignore_layer(name, self.config.exclude_layers) else self.of(name, {})

    def method(self, format: dict[str, Any], layer: Any) -> Any:
        if hasattr(layer, "num_embeddings"):
            return None
        if in_blocks := self.config._get_block_fp8_config(format, self.config.packed_modules_mapping):
            return fp8.Fp8LinearMethod(in_blocks)
        layer.scheme = self.config._get_scheme_from_config(format)
        self.config._check_scheme_supported(layer.scheme.get_min_capability())
        return quark.QuarkLinearMethod(self.config)


class Fp8Formats(Formats):
    """There is only one."""

    def of(self, name: str, tensors: Tensors) -> bool:
        return True

    def guess(self, name: str, is_head: bool) -> bool | None:
        return None if is_head or fp8.is_layer_skipped(name, self.config.ignored_layers) else True

    def method(self, format: bool, layer: Any) -> Any:
        return None if hasattr(layer, "num_embeddings") else fp8.Fp8LinearMethod(self.config)


def formats_for(config: Any) -> Formats | None:
    """None for other methods, and for those that quantize as they load: their tensors tell nothing."""
    match type(config).__name__:
        case "AWQConfig":
            return AwqFormats(config)
        case "GPTQConfig":
            return GptqFormats(config)
        case "AutoRoundConfig" if config.packing_format.endswith(("gptq", "awq")) and not config.mx_delegate:
            return AutoRoundFormats(config)
        case "CompressedTensorsConfig" if config.config and not config.linear_fp8_config:
            return CompressedFormats(config)
        case "QuarkConfig" if config.is_prequantized and not config.excluded_fp8_config:
            return QuarkFormats(config)
        case "Fp8Config" if config.is_checkpoint_fp8_serialized and not (config.use_mxfp8 or config.is_fp4_experts):
            return Fp8Formats(config)
    return None
