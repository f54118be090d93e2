"""What the server's arguments say about its drafts."""

from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

from sglang.srt.runtime_context import get_parallel, get_server_args, get_spec
from sglang.srt.speculative.adaptive_spec_params import resolve_candidate_steps_from_config

from ..settings import settings

# In SGLang's format for adaptive speculation: from each size of batch up, the drafts that a step may have.
# Seven suit one or two requests, whose 16 rows take a GEMM no longer than three do.
LENGTHS = str(Path(__file__).with_name("draft_lengths.json"))
FIRST_LENGTH = 3
EAGLE3 = "LlamaForCausalLMEagle3"
# Each takes its target's embedding and head in place of `model.embed_tokens` and `lm_head`, and reads its projections
# only through their methods. Read a class before adding it here.
_MTP_DRAFTS = (
    "Qwen3_5ForCausalLMMTP", "Qwen3NextForCausalLMMTP", "DeepseekV3ForCausalLMNextN", "Glm4MoeForCausalLMNextN",
    "Glm4MoeLiteForCausalLMNextN",
)  # fmt: skip

building_a_draft = ContextVar("building_a_draft", default=False)


def has_our_lengths(args: Any) -> bool:
    return bool(args.speculative_adaptive) and args.speculative_adaptive_config == LENGTHS


def looks_up() -> bool:
    """Whether n-grams are looked up by our worker, on the GPU, and not by SGLang's on the host."""
    return get_spec().speculative_algorithm == "NGRAM" and has_our_lengths(get_spec())


def widths() -> list[int]:
    """The tokens that a step may verify for each request: its drafts, and the last token that it emitted."""
    spec = get_spec()
    if spec.speculative_adaptive:
        return [steps + 1 for steps in resolve_candidate_steps_from_config(spec.speculative_adaptive_config)]
    return [spec.speculative_num_draft_tokens] if spec.speculative_algorithm else []


def draft_config() -> Any:
    """SGLang's ModelConfig of the draft model. Without a path of its own, that is the target's MTP layer."""
    spec = get_spec()
    return _draft_config(spec.speculative_draft_model_path, spec.speculative_draft_model_revision)


@cache
def _draft_config(path: str | None, revision: str | None) -> Any:
    from sglang.srt.configs.model_config import ModelConfig

    return ModelConfig.from_server_args(
        get_server_args(), model_path=path, model_revision=revision, is_draft_model=True
    )


def has_cheap_draft() -> bool:
    """Whether the draft borrows its target's tables as it is built, and then runs in 4 bits."""
    spec, parallel, args = get_spec(), get_parallel(), get_server_args()
    if spec.speculative_algorithm not in ("EAGLE", "EAGLE3") or "draft" not in settings().hooks:
        return False
    if parallel.tp_size * parallel.pp_size > 1 or spec.enable_multi_layer_eagle or args.enable_lora or args.lora_paths:
        return False
    config = draft_config().hf_config
    if config.architectures[0] != EAGLE3:
        return config.architectures[0] in _MTP_DRAFTS
    has_own_head = getattr(config, "draft_vocab_size", None) and not config.tie_word_embeddings
    return bool(has_own_head) and getattr(config, "target_hidden_size", config.hidden_size) == config.hidden_size
