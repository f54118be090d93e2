"""The model in transformers, in float32 on the CPU: what a server should give, and how near a sound one can come."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import psutil
import torch
from torch import Tensor

from ...agreement.corrections import correct
from ...errors import UserError
from ...gguf_file.folder import contents_in, folder_of
from ...layers.checkpoint.names import TOWER, section_of
from .gguf import gguf_weights
from .parity import Trace
from .quantized import dequantized

# Bounds the attention scores and the logits of a long prompt.
_TOKENS_AT_ONCE = 512


def load_reference(model: str, trust_remote_code: bool = False, revision: str | None = None) -> Any:
    """With eager attention, as the fused kind skips logit caps."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    model = folder_of(model, revision)
    source: dict[str, Any] = {"trust_remote_code": trust_remote_code, "revision": revision}
    config = AutoConfig.from_pretrained(model, **source)
    method = vars(config).pop("quantization_config", None)
    has_a_tower = type(config) in AutoModelForImageTextToText._model_mapping
    auto = AutoModelForImageTextToText if has_a_tower else AutoModelForCausalLM
    with torch.device("meta"):
        outline = auto.from_config(config, trust_remote_code=trust_remote_code)
    if (size := 4 * outline.num_parameters()) > (free := psutil.virtual_memory().available):
        raise UserError(f"it takes {size / 2**30:.0f} GiB in float32, and the host has {free / 2**30:.0f} free")
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    if method or contents_in(model):
        weights = dequantized(model, revision, method) if method else gguf_weights(model, config.model_type)
        reference, loading = type(outline).from_pretrained(None, config=outline.config, state_dict=weights, **options)
    else:
        reference, loading = auto.from_pretrained(model, **source, **options)
    # transformers would fill them with random values. No prompt reaches a tower.
    if missing := sorted(name for name in loading["missing_keys"] if section_of(name) != TOWER):
        raise UserError(f"the checkpoint has no {missing[0]}")
    correct(reference)
    return reference


def _rounded(value: Any, dtype: torch.dtype) -> Any:
    if type(value) is tuple:
        return tuple(_rounded(part, dtype) for part in value)
    return value.to(dtype).float() if isinstance(value, Tensor) and value.is_floating_point() else value


def _in_fp8(values: Tensor) -> Tensor:
    scale = values.abs().amax(-1, keepdim=True).clamp(min=1e-12) / torch.finfo(torch.float8_e4m3fn).max
    return _rounded(values / scale, torch.float8_e4m3fn) * scale


@contextmanager
def rounding(reference: Any, dtype: str, fp8_kv: bool = False, fp8_activations: bool = False) -> Iterator[None]:
    """Makes every module round its output as a server in `dtype` does. A CPU is far quicker in float32 than in that."""
    narrow = getattr(torch, dtype)
    with ExitStack() as hooks:
        for name, module in reference.named_modules():
            hooks.enter_context(module.register_forward_hook(lambda _, inputs, output: _rounded(output, narrow)))
            if fp8_kv and name.endswith((".k_proj", ".v_proj")):
                hooks.enter_context(module.register_forward_hook(lambda _, inputs, output: _in_fp8(output)))
            if fp8_activations and name.endswith("_proj"):
                hooks.enter_context(module.register_forward_pre_hook(lambda _, inputs: _in_fp8(inputs[0])))
        yield


def _rows(reference: Any, tokens: list[int]) -> Iterator[Tensor]:
    """The log-probabilities of the token after each of `tokens`."""
    cache = None
    for part in torch.tensor([tokens], device=reference.device).split(_TOKENS_AT_ONCE, dim=1):
        with torch.no_grad():
            output = reference(part, past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        yield from output.logits[0].float().log_softmax(-1).cpu()


def reference_traces(reference: Any, traces: Sequence[Trace]) -> list[Trace]:
    """What transformers gives for the same tokens."""

    def logprobs(trace: Trace) -> list[dict[int, float]]:
        pairs = zip(trace.logprobs, _rows(reference, trace.tokens), strict=False)
        return [{token: row[token].item() for token in entry} for entry, row in pairs]

    return [replace(trace, logprobs=logprobs(trace)) for trace in traces]
