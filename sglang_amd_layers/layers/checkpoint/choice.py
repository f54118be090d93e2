"""Gives each of SGLang's layers the method for the tensors that it will be loaded from."""

from collections.abc import Callable, Iterator
from typing import Any

from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization import unquant
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead
from sglang.srt.runtime_context import get_spec

from ...errors import UserError, one_line
from ...hardware.machine import Machine
from ...settings import settings
from ..base import AROUND, LAYERS, Hook
from ..drafting import building_a_draft, has_cheap_draft
from ..quantization.int_weights import int_scheme
from . import names
from .files import headers_of
from .formats import Formats, formats_for
from .headers import Headers, is_quantized

INSTEAD = "Use a 16-bit, FP8, AWQ or GPTQ checkpoint of the model."
_INTEGER_CONFIGS = (
    "awq.AWQConfig", "gptq.GPTQConfig", "auto_round.AutoRoundConfig", "quark.quark.QuarkConfig",
    "compressed_tensors.compressed_tensors.CompressedTensorsConfig",
)  # fmt: skip


def headers_in(config: Any) -> Headers | None:
    """`config` is a quantization config, here and below."""
    return getattr(config, "stored_headers", None)


def formats_in(config: Any) -> Formats | None:
    if config is not None and "layer_formats" not in vars(config):
        try:
            config.layer_formats = formats_for(config)
        except (AttributeError, TypeError) as error:
            raise UserError(
                f"The quantization_config is malformed ({one_line(error)}). Mend it in config.json."
            ) from error
    return getattr(config, "layer_formats", None)


def stored_format(config: Any, name: str, is_head: bool = False) -> Any:
    """Of one of the checkpoint's layers. None for 16 bits."""
    headers, formats = headers_in(config), config.layer_formats
    if headers is None:
        return formats.guess(name, is_head)
    if tensors := headers.layers.get(name):
        return formats.of(name, tensors) if is_quantized(tensors) else None
    may_be_quantized = not is_head and names.section_of(name) in headers.quantized_sections
    return formats.guess(name, is_head) if may_be_quantized else None


def stored_layers(config: Any, path: str) -> list[str]:
    headers = headers_in(config)
    return headers.layers_of(path, config.packed_modules_mapping or {}) if headers else []


def _head_must_be_wide(layer: Any) -> bool:
    """Most drafts take the head's `weight` for their own, and multiply by it as if it were in 16 bits."""
    if get_spec().speculative_algorithm in (None, "NGRAM", "STANDALONE"):
        return False
    return building_a_draft.get() or not (has_cheap_draft() and int_scheme(layer))


def _method(stock: Callable[..., Any], config: Any, layer: Any, prefix: str) -> Any:
    """A layer that gets no quantized method is built in 16 bits, and its tensors are dequantized as they load."""
    is_head = isinstance(layer, ParallelLMHead)
    if not (is_head or isinstance(layer, LinearBase)) or (formats := formats_in(config)) is None:
        return stock(config, layer, prefix)
    path = prefix or ("lm_head" if is_head else "")
    layer.stored_layers = stored_layers(config, path)
    parts = layer.stored_layers or names.parts_of(path, config.packed_modules_mapping or {})
    try:
        first, *others = (stored_format(config, name, is_head) for name in parts)
        if first is None or any(other != first for other in others):
            return None if is_head else unquant.UnquantizedLinearMethod()
        method = formats.method(first, layer)
    except (NotImplementedError, ValueError, ImportError) as error:
        raise UserError(f"SGLang has no kernel here for {parts[0]} ({one_line(error)}). {INSTEAD}") from error
    if is_head and _head_must_be_wide(layer):
        layer.scheme = None
        return None
    if (scheme := int_scheme(layer)) and (".shared_experts." in path or (is_head and has_cheap_draft())):
        # GLM asks for the dtype of their `weight`, and a draft for the head's, whatever the format calls its codes.
        scheme.is_also_weight = True
    return method


def expert_layers(config: Any, prefix: str, count: int, is_gated: bool) -> dict[str, str]:
    """By shard, one of the checkpoint's layers that stands for that projection of every expert."""
    headers, expected = headers_in(config), names.expert_names(prefix, max(count, 1))
    by_shard = expected | (headers.experts_of(prefix) if headers else {})
    if not is_gated:
        by_shard = {"w1": by_shard["w3"], "w2": by_shard["w2"]}
    for first, *others in by_shard.values() if formats_in(config) else ():
        format = stored_format(config, first)
        if odd := next((name for name in others if stored_format(config, name) != format), None):
            raise UserError(
                f"{odd} is not in the format of {first}, and a layer's experts run as one. Use a checkpoint whose "
                "experts are all in one format."
            )
    return {shard: layers[0] for shard, layers in by_shard.items()}


def with_headers(stock: Callable[..., Any], model_config: Any, load_config: Any) -> Any:
    try:
        config = stock(model_config, load_config)
    except UserError:
        raise
    except ValueError as error:
        is_dtype = "Supported dtypes: [torch.float16]" in str(error)
        fix = "Pass --dtype float16." if is_dtype else "Mend its quantization_config, or use another checkpoint."
        raise UserError(
            f"SGLang refuses this {model_config.quantization} checkpoint: {one_line(error)}. {fix}"
        ) from error
    headers = headers_of(model_config, load_config)
    if config is not None:
        config.stored_headers = headers
    elif headers and (layer := next((name for name, parts in headers.layers.items() if "qweight" in parts), None)):
        raise UserError(
            f"{layer}.qweight is quantized, but config.json has no quantization_config. Add it there, with its "
            "quant_method. Older tools wrote the settings to quantize_config.json or quant_config.json."
        )
    return config


def hooks(machine: Machine) -> Iterator[Hook]:
    configs = ["fp8.Fp8Config"] if "fp8" in settings().hooks else []
    if "int" in settings().hooks and machine.target.family != "NVIDIA":
        configs += _INTEGER_CONFIGS
    yield from (Hook(f"{LAYERS}.quantization.{config}.get_quant_method", AROUND, _method) for config in configs)
