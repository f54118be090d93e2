"""Transformers, made to take the experts that a server chose.

In 16 bits a near tie between two experts may rightly go either way, and that token is then far off. With the same
experts on both sides only rounding is left, and a dense model's bound applies.
"""

import base64
from dataclasses import replace

import torch
from torch.overrides import TorchFunctionMode

from sglang_amd_layers.accuracy.validation import parity
from sglang_amd_layers.accuracy.validation.reference import reference_traces

REPORT_CHOICES = "--enable-return-routed-experts"
# SGLang pins the memory that holds the choices, which a host with no GPU cannot.
NOTHING_TO_PIN = {"NOTHING_TO_PIN": "1"}


class Following(TorchFunctionMode):
    """Each router of transformers ends in one `torch.topk` over the experts."""

    def __init__(self, experts, choices):
        super().__init__()
        self.experts, self.choices, self.overruled = experts, choices, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is not torch.topk or args[0].shape[-1] != self.experts:
            return result
        chosen = self.choices.pop(0)
        self.overruled += (chosen.sort().values != result.indices.sort().values).any(-1).tolist()
        return args[0].gather(-1, chosen), chosen


def _replies(server, prompts, prefix):
    # Choices are kept by KV slot, so a prompt that is in the cache and is run again would report its earlier ones.
    server.post("/flush_cache?timeout=30")
    if prefix:
        server.post("/generate", input_ids=prefix, sampling_params={"max_new_tokens": 1})
    options = parity._options(24) | {"logprob_start_len": len(prefix), "input_ids": [prefix + one for one in prompts]}
    return [reply["meta_info"] for reply in server.post("/generate", return_routed_experts=True, **options).json()]


def _choices(reply, config):
    """[tokens, top_k] for each layer that has experts."""
    ids = torch.frombuffer(bytearray(base64.b64decode(reply["routed_experts"])), dtype=torch.int32)
    by_layer = ids.view(-1, config.num_hidden_layers, config.num_experts_per_tok).long().unbind(1)
    return by_layer[getattr(config, "first_k_dense_replace", 0) :]


def traces_with_the_same_experts(server, reference, batches, prefix=()):
    """The server's traces, the reference's, and the share of choices that the reference would have made otherwise."""
    replies = [reply for prompts in batches for reply in _replies(server, prompts, list(prefix))]
    traces = [parity._trace(reply, prefix) for reply in replies]
    choices = [layer for reply in replies for layer in _choices(reply, reference.config)]
    experts = getattr(reference.config, "num_local_experts", None) or reference.config.num_experts
    with Following(experts, choices) as following:
        # The server never ran a last token, so it chose nothing for it.
        exact = reference_traces(reference, [replace(trace, tokens=trace.tokens[:-1]) for trace in traces])
    assert not following.choices
    return traces, exact, sum(following.overruled) / len(following.overruled)
