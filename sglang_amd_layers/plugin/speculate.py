"""What --speculate stands for: the method that suits the checkpoint, and its settings, as SGLang's own arguments."""

import json
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view

from ..hardware.machine import Machine
from ..layers.base import AROUND, Hook
from ..layers.drafting import FIRST_LENGTH, LENGTHS, has_our_lengths
from ..models.config_file import read_config
from ..settings import settings

# Those for whose MTP layer SGLang has a draft, and we a cheap one.
_WITH_MTP = (
    "Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM", "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForConditionalGeneration", "Qwen3NextForCausalLM", "DeepseekV3ForCausalLM", "Glm4MoeForCausalLM",
    "Glm4MoeLiteForCausalLM",
)  # fmt: skip
# A word in the name of a draft's architecture -> its algorithm. The first that matches counts.
_DRAFTS = {"eagle3": "EAGLE3", "dflash": "DFLASH", "assistant": "FROZEN_KV_MTP", "eagle": "EAGLE", "nextn": "EAGLE"}
_CAN_CHANGE_LENGTH = ("NEXTN", "EAGLE", "EAGLE3", "STANDALONE", "NGRAM")
# With another value of any of these, the drafts' length and shape are left to the user and to SGLang.
_PLAIN_FLAGS = {
    "speculative_num_steps": None, "speculative_num_draft_tokens": None, "speculative_eagle_topk": None,
    "speculative_adaptive": False, "speculative_adaptive_config": None, "speculative_ngram_external_corpus_path": None,
    "enable_multi_layer_eagle": False, "enable_deterministic_inference": False, "enable_two_batch_overlap": False,
    "pp_size": 1, "dp_size": 1, "attn_dp_size": 1, "disaggregation_mode": "null",
}  # fmt: skip


def _architecture(config: dict[str, Any]) -> str:
    return str((config.get("architectures") or [""])[0])


def has_mtp(args: Any) -> bool:
    """Many quantizers drop the layer's tensors, and leave it in the config."""
    config = read_config(args.model_path, args.revision) | json.loads(args.json_model_override_args)
    text = config.get("text_config") or config
    is_declared = text.get("mtp_num_hidden_layers") or text.get("num_nextn_predict_layers")
    if not is_declared or _architecture(config) not in _WITH_MTP:
        return False
    from ..layers.checkpoint.files import tensor_names
    from ..layers.checkpoint.names import MTP, layer_number, section_of

    names = () if args.load_format == "dummy" else tensor_names(args.model_path, args.revision, args.download_dir)
    return not names or any(
        section_of(name) == MTP or layer_number(name) == text["num_hidden_layers"] for name in names
    )


def _method(args: Any) -> str:
    if args.speculative_draft_model_path:
        draft = read_config(args.speculative_draft_model_path, args.speculative_draft_model_revision)
        return next((method for word, method in _DRAFTS.items() if word in _architecture(draft).lower()), "STANDALONE")
    return "NEXTN" if has_mtp(args) else "NGRAM"


def as_arguments(args: Any, machine: Machine) -> dict[str, Any]:
    """`args` are as typed, and whatever they set stays."""
    method = (args.speculative_algorithm or _method(args)).upper()
    chosen: dict[str, Any] = {"speculative_algorithm": method}
    backends = {args.attention_backend, args.prefill_attention_backend, args.decode_attention_backend} - {None}
    is_ours = "attention" in settings().hooks and backends <= {"triton"}
    if is_ours:
        # No check covers the kernels with which AITER's backend verifies.
        chosen["attention_backend"] = "triton"
    if method == "NGRAM" and (args.speculative_algorithm or not is_ours):
        return chosen
    if method in _CAN_CHANGE_LENGTH and all(
        (getattr(args, flag) or plain) == plain for flag, plain in _PLAIN_FLAGS.items()
    ):
        chosen |= {
            "speculative_adaptive": True, "speculative_adaptive_config": LENGTHS, "speculative_num_steps": FIRST_LENGTH,
        }  # fmt: skip
        chosen |= {"speculative_ngram_max_bfs_breadth": 1} if method == "NGRAM" else {}
    return chosen


def in_words(typed: Any, chosen: Any) -> str:
    """Both are SGLang's arguments: without `as_arguments`, and with them."""
    sources = {"NEXTN": "the checkpoint's MTP layer", "NGRAM": "n-grams, as there is no MTP layer or draft model"}
    method = chosen.speculative_algorithm
    source = typed.speculative_draft_model_path or (None if typed.speculative_algorithm else sources[method])
    length = ", at whichever length proves fastest" if has_our_lengths(chosen) else ""
    return f"Drafts come from {f'{source} ({method})' if source else method}{length}."


def _may_change_length(stock: Callable[[Any], str | None], server_args: Any) -> str | None:
    """SGLang has only EAGLE's worker do so."""
    return None if has_our_lengths(resolving_view(server_args)) else stock(server_args)


def _no_rejection_sampling(stock: Callable[..., bool], **facts: Any) -> bool:
    """SGLang turns it on for want of another sampler on ROCm. It sorts the vocabulary at every drafted position."""
    return False


HOOKS = [
    Hook("sglang.srt.speculative.adaptive_spec_params.adaptive_unsupported_reason", AROUND, _may_change_length),
    Hook(
        "sglang.srt.arg_groups.speculative_hook._should_auto_enable_hip_rejection_sampling", AROUND,
        _no_rejection_sampling,
    ),
]  # fmt: skip
