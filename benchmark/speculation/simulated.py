"""Published shapes with random weights, whose drafts are accepted by decree: the cost of speculation at a real size."""

import random
import statistics
import time
from pathlib import Path
from typing import Any

from benchmark.common import QWEN3_5_27B, QWEN3_8B
from benchmark.serving.__main__ import (
    GGUF,
    GREEDY,
    SAMPLED,
    STATES_FOR_32_REQUESTS,
    gguf_file,
    require_room,
    with_random_weights,
)
from benchmark.serving.launch import ACCEPTANCE_FILE
from benchmark.serving.workload import write_dummy_model, write_eagle3_draft
from sglang_amd_layers.server.client import Client
from sglang_amd_layers.server.launch import running

# arm -> its shapes, and where its drafts come from
ARMS = {
    "Qwen3.5-27B": (QWEN3_5_27B, None),
    "Qwen3.5-27B, MTP": (QWEN3_5_27B, "MTP"),
    "Qwen3.5-27B-Q4_K_M, MTP": (QWEN3_5_27B, "MTP"),
    "Qwen3-8B": (QWEN3_8B, None),
    "Qwen3-8B, EAGLE3": (QWEN3_8B, "EAGLE3"),
    "Qwen3-8B, n-grams": (QWEN3_8B, "n-grams"),
}
# (requests, tokens in each prompt, sampling)
_WORK = ((1, 1024, GREEDY), (1, 16384, GREEDY), (1, 1024, SAMPLED), (32, 512, GREEDY))
# With every draft rejected, a step emits one token.
_ACCEPTANCES = (3, 1)
_NEW_TOKENS = 256


def time_tokens(client: Client, batch: int, prompt: int, sampling: dict[str, Any], repeats: int) -> dict[str, Any]:
    """The prompts are cached first, so that the time of their prefill adds no noise."""
    prompts = [[random.randrange(100_000) for _ in range(prompt)] for _ in range(batch)]

    client.post("/generate", {"input_ids": prompts, "sampling_params": {"max_new_tokens": 1}}, 600)
    # A hybrid has kept the state after each whole prompt, which only a longer one can start from.
    prompts = [[*tokens, 0] for tokens in prompts]

    def generate(new_tokens: int) -> tuple[float, list[dict[str, Any]]]:
        options = sampling | {"max_new_tokens": new_tokens, "ignore_eos": True}
        started = time.perf_counter()
        replies = client.post("/generate", {"input_ids": prompts, "sampling_params": options}, 600)
        elapsed = time.perf_counter() - started
        # SGLang has launched one more step by then, which the next request should not wait for.
        time.sleep(0.05)
        return elapsed, replies

    # Long enough for the server to have tried the lengths of draft on this work.
    generate(_NEW_TOKENS // 2)
    first_token = statistics.median(generate(1)[0] for _ in range(repeats))
    runs = [generate(1 + _NEW_TOKENS) for _ in range(repeats)]
    steps = [reply["meta_info"].get("spec_verify_ct") or _NEW_TOKENS for _, replies in runs for reply in replies]
    each = [round(1000 * (seconds - first_token) / _NEW_TOKENS, 2) for seconds, _ in runs]
    return {
        "shape": f"{batch} x {prompt}" + ", sampled" * (sampling != GREEDY),
        "first_token_s": round(first_token, 4),
        "token_ms": round(statistics.mean(each), 2),
        "tokens_ms": each,
        "tokens_a_step": round(_NEW_TOKENS / statistics.mean(steps), 2),
    }


def time_work(url: str, acceptance_file: Path | None, repeats: int) -> list[dict[str, Any]]:
    client, rows = Client(url), []
    require_room(client.get("/server_info")["internal_states"][0], [work[:2] for work in _WORK])
    for acceptance in _ACCEPTANCES if acceptance_file else (None,):
        if acceptance_file:
            acceptance_file.write_text(str(acceptance))
        for batch, prompt, sampling in _WORK:
            if acceptance != 1 or (prompt <= 1024 and sampling == GREEDY):
                rows.append({"acceptance": acceptance} | time_tokens(client, batch, prompt, sampling, repeats))
                print(rows[-1], flush=True)
    return rows


def measure(arm: str, folder: Path, repeats: int) -> list[dict[str, Any]]:
    shapes, drafts = ARMS[arm]
    flags = ["--max-running-requests", "32", *STATES_FOR_32_REQUESTS * (shapes == QWEN3_5_27B)]
    flags += ["--speculate"] if drafts else []
    if drafts == "EAGLE3":
        flags += ["--speculative-draft-model-path", str(write_eagle3_draft(folder / "draft", shapes))]
    name = arm.partition(",")[0]
    model = gguf_file(folder, name) if name in GGUF else write_dummy_model(folder / "model", awq=True, shapes=shapes)
    command = with_random_weights(model, flags)
    acceptance_file = folder / "acceptance"
    with running(command, folder / "server.log", {ACCEPTANCE_FILE: str(acceptance_file)}) as url:
        return time_work(url, acceptance_file if drafts else None, repeats)
