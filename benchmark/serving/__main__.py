"""Serves published models' shapes with random weights, and times fixed batches and SGLang's own benchmark client."""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmark.common import (
    GPT_OSS,
    NEW_TOKENS,
    OTHER_FAMILIES,
    QWEN3_5_27B,
    QWEN3_8B,
    QWEN3_MOE,
    SESSION_BATCHES,
    save,
)
from benchmark.random_gguf import write_random_gguf
from benchmark.serving.workload import write_conversations, write_dummy_model
from sglang_amd_layers.server.client import Client, rank_reports
from sglang_amd_layers.server.keys import from_variable
from sglang_amd_layers.server.launch import launch_command, running
from sglang_amd_layers.settings import API_KEY, CACHE, PREFER, STOCK
from sglang_amd_layers.utils.processes import supervised, unwind_on_sigterm

# What an owner of a Radeon runs. These are timed with no flag but ours, at the sizes of one user's session.
FOUR_BITS = {"awq": QWEN3_8B, "Qwen3-30B-A3B awq": QWEN3_MOE, "gpt-oss-20b": GPT_OSS, "Qwen3.5-27B awq": QWEN3_5_27B}
# The same sizes, from the files that --gguf-folder holds. `benchmark.llama_cpp` times those too.
GGUF = {
    "Qwen3-8B-Q4_K_M": QWEN3_8B, "Qwen3-30B-A3B-Q4_K_M": QWEN3_MOE, "Qwen3.5-27B-Q4_K_M": QWEN3_5_27B,
}  # fmt: skip
FOUR_BITS |= GGUF
ARMS = {
    "stock": {STOCK: "all"},
    "default": {},
    "our linear": {PREFER: "linear=triton"},
    "tuned": {},
    "fp8": {},
    "Qwen3-30B-A3B": {},
    **{arm: {} for arm in FOUR_BITS | OTHER_FAMILIES},
}
GRAPH_SIZES = (1, 8, 16, 32, 64, 128)
BATCHES = ((1, 1024), (32, 1024), (1, 16384), (128, 512))
# Qwen3-30B-A3B in 16 bits leaves little room for a KV cache.
SMALL_BATCHES = ((1, 1024), (16, 512))
# With the prefix cache, a hybrid's request takes five states. By default, 56 GiB has room for 21 requests.
STATES_FOR_32_REQUESTS = ["--max-mamba-cache-size", "160"]
_LAUNCHER = "benchmark.serving.launch"
METRICS = ("output_throughput", "request_throughput", "median_ttft_ms", "median_tpot_ms", "median_itl_ms", "p99_itl_ms")
GREEDY = {"temperature": 0}
# What Qwen's model cards ask for.
SAMPLED = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "presence_penalty": 1.5}


def time_batch(url: str, batch: int, prompt: int, repeats: int, sampling: dict[str, Any] = GREEDY) -> dict[str, Any]:
    """Prefill is the time to one token. A decode step is what each further token adds, HTTP and scheduling included."""

    def seconds(new_tokens: int) -> float:
        # New ones each time, or the prefix cache would answer.
        prompts = [[random.randrange(100_000) for _ in range(prompt)] for _ in range(batch)]
        options = sampling | {"max_new_tokens": new_tokens, "ignore_eos": True}
        started = time.perf_counter()
        replies = Client(url).post("/generate", {"input_ids": prompts, "sampling_params": options}, 600)
        elapsed = time.perf_counter() - started
        if [reply["meta_info"]["completion_tokens"] for reply in replies] != [new_tokens] * batch:
            raise SystemExit("The server did not generate every token that was asked for.")
        # SGLang has launched one more step by then, which the next request should not wait for.
        time.sleep(0.05)
        return elapsed

    seconds(2)
    prefills = [seconds(1) for _ in range(repeats)]
    prefill = statistics.median(prefills)
    steps = [1000 * (seconds(1 + NEW_TOKENS) - prefill) / NEW_TOKENS for _ in range(repeats)]
    return {
        "shape": f"{batch} x {prompt}" + ", sampled" * (sampling != GREEDY),
        "prefill_s": round(prefill, 4),
        "decode_step_ms": round(statistics.median(steps), 2),
        "decode_steps_ms": [round(step, 2) for step in steps],
    }


def run_client(url: str, model: Path, lengths: str) -> dict[str, float]:
    datasets = {
        "fixed": [
            "random-ids",
            "--random-input-len",
            "1024",
            "--random-output-len",
            "128",
            "--random-range-ratio",
            "1",
            "--num-prompts",
            "64",
        ],
        "mixed": [
            "sharegpt",
            "--dataset-path",
            str(write_conversations(model / "conversations.json", 128)),
            "--num-prompts",
            "128",
        ],
    }
    output = model / f"{time.time_ns()}.jsonl"
    command = [
        sys.executable,
        "-m",
        "sglang.benchmark.server_traffic",
        "--backend",
        "sglang",
        "--base-url",
        url,
        "--model",
        str(model),
    ]
    options = [
        "--max-concurrency",
        "64",
        "--output-file",
        str(output),
        "--disable-tqdm",
        "--dataset-name",
        *datasets[lengths],
    ]
    # SGLang's client sends what it finds in the first two, or in .netrc, and goes through any proxy.
    only_our_key = {"OPENAI_API_KEY": from_variable(API_KEY), "API_KEY": "", "NETRC": os.devnull, "no_proxy": "*"}
    with supervised([*command, *options], env=os.environ | only_our_key, stdout=subprocess.DEVNULL) as client:
        if client.wait():
            raise SystemExit(f"SGLang's client exited with code {client.returncode}.")
    result = json.loads(output.read_text())
    return {metric: round(result[metric], 2) for metric in METRICS}


def time_client(url: str, model: Path, repeats: int) -> dict[str, Any]:
    """Medians of several passes, as the first on a server has up to 20% more time per token than the later ones."""
    passes = {lengths: [run_client(url, model, lengths) for _ in range(repeats)] for lengths in ("fixed", "mixed")}
    medians = {
        lengths: {metric: round(statistics.median(run[metric] for run in runs), 2) for metric in METRICS}
        for lengths, runs in passes.items()
    }
    return {"client": medians, "client_passes": passes}


def _setting(arm: str) -> tuple[Path, Sequence[tuple[int, int]], list[str]]:
    """An arm's shapes, its batches and its flags."""
    if arm in FOUR_BITS:
        return FOUR_BITS[arm], SESSION_BATCHES, STATES_FOR_32_REQUESTS if FOUR_BITS[arm] == QWEN3_5_27B else []
    shapes, batches = (QWEN3_MOE, SMALL_BATCHES) if arm == "Qwen3-30B-A3B" else (QWEN3_8B, BATCHES)
    if arm in OTHER_FAMILIES:
        shapes, batches = OTHER_FAMILIES[arm], BATCHES[:2]
    sizes = (str(size) for size in GRAPH_SIZES if size <= batches[-1][0])
    return shapes, batches, ["--disable-radix-cache", "--cuda-graph-bs-decode", *sizes]


def require_room(state: dict[str, Any], batches: Sequence[tuple[int, int]]) -> None:
    """A batch that does not fit runs in turns, and their sum would pass for one step."""
    requests, tokens = state["effective_max_running_requests_per_dp"], state["memory_usage"]["token_capacity"]
    for batch, prompt in batches:
        if batch > requests or batch * (prompt + 1 + NEW_TOKENS) > tokens:
            raise SystemExit(
                f"The server has room for {requests} requests and {tokens:,} tokens, too few for {batch} x {prompt}. "
                "Time this arm on a GPU with more memory."
            )


def time_batches(url: str, arm: str, repeats: int) -> list[dict[str, Any]]:
    _, batches, _ = _setting(arm)
    require_room(Client(url).get("/server_info")["internal_states"][0], batches)
    timed = [time_batch(url, batch, prompt, repeats) for batch, prompt in batches]
    return timed + ([time_batch(url, 1, 512, repeats, SAMPLED)] if arm in FOUR_BITS else [])


def gguf_file(folder: Path, name: str) -> Path:
    """One of random blocks, unless the folder has it already."""
    path = folder / f"{name}.gguf"
    return path if path.exists() else write_random_gguf(path, json.loads((GGUF[name] / "config.json").read_text()))


def with_random_weights(model: Path, flags: Sequence[str]) -> list[str]:
    command = launch_command(str(model), [*["--load-format", "dummy"] * model.is_dir(), *flags])
    return [_LAUNCHER if word == "sglang.launch_server" else word for word in command]


def measure(arm: str, folder: Path, repeats: int, client: bool, gguf_folder: Path | None = None) -> dict[str, Any]:
    shapes, _, flags = _setting(arm)
    if arm in GGUF:
        model, client = gguf_file(gguf_folder or folder, arm), False
    else:
        model = write_dummy_model(folder / "model", fp8=arm == "fp8", awq=arm.endswith("awq"), shapes=shapes)
    command = with_random_weights(model, flags)
    # Only the tuned arm sees the plan that `sglang-amd tune --model benchmark/qwen3-8b` stored.
    env = ARMS[arm] | ({} if arm == "tuned" else {CACHE: str(folder)})
    with running(command, folder / f"{arm}.log", env) as url:
        result: dict[str, Any] = {"batches": time_batches(url, arm, repeats)}
        info = Client(url).get("/server_info")
        memory = info["internal_states"][0]["memory_usage"]
        routes = sorted({f"{used['op']}: {used['route']}" for used in rank_reports(info)[0]["routes"]})
        result |= {"kv_tokens": memory["token_capacity"], "weights_gib": memory["weight"], "routes": routes}
        print(arm, result, flush=True)
        if client:
            result |= time_client(url, model, repeats)
            print(arm, result["client"], flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.serving", description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=["stock", "default", "our linear"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--client", action=argparse.BooleanOptionalAction, default=True, help="also run SGLang's client"
    )
    parser.add_argument("--gguf-folder", type=Path, help="keeps the GGUF arms' files, which are written if absent")
    args = parser.parse_args()
    if args.client and not find_spec("datasets"):
        parser.error("SGLang's client needs the datasets package. Install the benchmark extra, or pass --no-client.")
    random.seed(0)
    unwind_on_sigterm()
    results = {}
    try:
        with tempfile.TemporaryDirectory() as folder:
            for arm in args.arms:
                results[arm] = measure(arm, Path(folder), args.repeats, args.client, args.gguf_folder)
    finally:
        # Last, because asking for the GPU's name takes memory that the servers' KV pools are sized from.
        if results:
            save(args.output, results)


if __name__ == "__main__":
    main()
