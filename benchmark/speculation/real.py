"""A real model on code and on prose: how many drafts it accepts, and what that gains."""

import statistics
import time
from pathlib import Path
from typing import Any

from sglang_amd_layers.server.client import Client
from sglang_amd_layers.server.launch import launch_command, running

_SOURCE = """def read_scores(path):
    scores = {}
    with open(path) as file:
        for line in file:
            name, points = line.strip().split(",")
            scores.setdefault(name, []).append(float(points))
    return scores


def best_players(scores, count):
    means = {name: sum(points) / len(points) for name, points in scores.items()}
    ranked = sorted(means, key=means.get, reverse=True)
    return [(name, means[name]) for name in ranked[:count]]


def print_table(rows):
    width = max(len(name) for name, mean in rows)
    for place, (name, mean) in enumerate(rows, 1):
        print(f"{place:>2}. {name:<{width}} {mean:6.1f}")
"""
# Model-written, before any was run.
PROMPTS = {
    "editing code": [
        f"{task} Reply with the whole file.\n\n```python\n{_SOURCE}```"
        for task in (
            "Add type annotations to this code.",
            "Rename `scores` to `results`.",
            "Give each function a docstring.",
        )
    ],
    "new code": [
        "Write a Python class for a least-recently-used cache, with tests.",
        "Write a C function that reverses a linked list, and a main that shows it.",
        "Write a JavaScript function that merges overlapping intervals, with examples.",
    ],
    "prose": [
        "Write a short story about a lighthouse keeper who finds a letter.",
        "Explain to a child why the sky is blue and why sunsets are red.",
        "What should someone think about before moving to another country?",
    ],
}
_NEW_TOKENS = 256


def arms(draft: str | None) -> dict[str, list[str]]:
    found = {"plain": [], "n-grams": ["--speculate"], "SGLang's n-grams": ["--speculative-algorithm", "NGRAM"]}
    if draft:
        found["draft model"] = ["--speculate", "--speculative-draft-model-path", draft]
        # It shows the acceptance even where drafting does not pay, and would stop.
        found["draft model, always 3 drafts"] = [
            *found["draft model"], "--speculative-num-steps", "3", "--speculative-eagle-topk", "1",
            "--speculative-num-draft-tokens", "4",
        ]  # fmt: skip
    return found


def time_prompts(url: str, model: str) -> dict[str, Any]:
    """Greedy, one at a time and each once, so that no answer is drafted from itself. The time includes prefill."""
    from transformers import AutoTokenizer

    client, tokenizer, results = Client(url), AutoTokenizer.from_pretrained(model), {}

    def answer(prompt: str) -> tuple[float, dict[str, Any]]:
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
        )
        started = time.perf_counter()
        reply = client.post(
            "/generate", {"text": text, "sampling_params": {"temperature": 0, "max_new_tokens": _NEW_TOKENS}}, 600
        )
        return time.perf_counter() - started, reply

    # Untimed, for what a server compiles or records on first use: a long prompt and a short one.
    answer("Repeat this list exactly: " + ", ".join(map(str, range(100, 160))))
    answer("Name twenty rivers, and say where each one flows.")
    for kind, prompts in PROMPTS.items():
        seconds, replies = zip(*map(answer, prompts), strict=True)
        tokens = [len(reply["output_ids"]) for reply in replies]
        steps = [
            reply["meta_info"].get("spec_verify_ct") or count - 1 for reply, count in zip(replies, tokens, strict=True)
        ]
        results[kind] = {
            "tokens_a_second": round(sum(tokens) / sum(seconds), 1),
            "tokens_a_step": round((statistics.mean(tokens) - 1) / statistics.mean(steps), 2),
            "output_ids": [reply["output_ids"] for reply in replies],
        }
    return results


def measure(model: str, flags: list[str], log: Path) -> dict[str, Any]:
    with running(launch_command(model, flags), log) as url:
        return time_prompts(url, model)


def with_agreement(results: dict[str, Any]) -> dict[str, Any]:
    """In place of its tokens, each arm gets the number of its answers that equal those of the plain one."""
    plain = {kind: got["output_ids"] for kind, got in results["plain"].items()}
    for kinds in results.values():
        for kind, got in kinds.items():
            got["same_answers"] = sum(
                ours == theirs for ours, theirs in zip(got.pop("output_ids"), plain[kind], strict=True)
            )
    return results
