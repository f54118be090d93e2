"""Flags as SGLang's 0.5 releases spelt them, which recipes on the web still do and SGLang 1.0 refuses."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from ..settings import FLAG
from .flags import DP_SIZE, read_flags

# old -> new. Any values follow as they were.
RENAMED = {
    "--cuda-graph-max-bs": "--cuda-graph-max-bs-decode",
    "--cuda-graph-bs": "--cuda-graph-bs-decode",
    "--piecewise-cuda-graph-max-tokens": "--cuda-graph-max-bs-prefill",
    "--piecewise-cuda-graph-tokens": "--cuda-graph-bs-prefill",
    "--nsa-prefill-backend": "--dsa-prefill-backend",
    "--nsa-decode-backend": "--dsa-decode-backend",
    "--mamba-scheduler-strategy": "--mamba-radix-cache-strategy",
    "--max-micro-batch-size": "--pp-max-micro-batch-size",
    "--speculative-dflash-draft-window-size": "--speculative-draft-window-size",
    "--stream-output": "--incremental-streaming-output",
    "--enable-gdn-replayssm-spec": "--enable-linear-replayssm-spec",
}
# An old switch -> the words for it. Those with none had no effect by the last release that took them.
REPLACED = {
    "--disable-cuda-graph": "--disable-decode-cuda-graph --disable-prefill-cuda-graph",
    "--disable-piecewise-cuda-graph": "--disable-prefill-cuda-graph",
    "--enable-breakable-cuda-graph": "--cuda-graph-backend-prefill breakable",
    "--disable-fast-image-processor": "--image-processor-backend pil",
    "--enable-deepep-moe": "--moe-a2a-backend deepep",
    "--enable-ep-moe": "--ep-size {tp_size}",
    "--enable-dp-attention": "--attn-dp-size {dp_size}",
    **dict.fromkeys(
        (
            "--enable-piecewise-cuda-graph", "--triton-attention-reduce-in-fp32", "--show-time-cost",
            "--disable-outlines-disk-cache", "--prefill-round-robin-balance", "--collect-tokens-histogram",
        ),
        "",
    ),
}  # fmt: skip
# flag -> old value -> new value
VALUES = {
    "--tool-call-parser": {"qwen25": "qwen", "glm45": "glm"},
    **{f"--{phase}attention-backend": {"nsa": "dsa", "compressed": "dsv4"} for phase in ("", "prefill-", "decode-")},
}


def _each_flag(words: Sequence[str]) -> Iterator[list[str]]:
    starts = [at for at, word in enumerate(words) if at == 0 or word.startswith("--")]
    return (list(words[start:end]) for start, end in pairwise([*starts, len(words)]))


def _current(typed: list[str], all_words: list[str]) -> list[str]:
    (name, equals, joined), values = typed[0].partition("="), typed[1:]
    if name in REPLACED and not equals:
        return [*REPLACED[name].format(**vars(read_flags(all_words))).split(), *values]
    if name in DP_SIZE and "--enable-dp-attention" in all_words:
        return []
    renewed = VALUES.get(name, {})
    return [RENAMED.get(name, name) + equals + renewed.get(joined, joined), *(renewed.get(v, v) for v in values)]


def spellings(words: Sequence[str]) -> list[tuple[list[str], list[str]]]:
    """Each flag with its values, as it was typed and as it is spelt now."""
    return [(typed, _current(typed, list(words))) for typed in _each_flag(words)]


def current_spellings(words: Sequence[str]) -> list[str]:
    return [word for _, current in spellings(words) for word in current if word != FLAG]
