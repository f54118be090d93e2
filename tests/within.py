"""Holds every call that a real server makes to what `explain` said and `doctor` checked."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sglang_amd_layers.accuracy.validation.reference import load_reference
from sglang_amd_layers.checks.tune import GEMM_OPS
from sglang_amd_layers.routing.op import is_ours
from tests import checkpoints
from tests.rehearsal.site import call_log
from tests.servers import cli, serve, token_prompts
from tests.support import DEVICE, ROOT, launched_kernels

FAMILIES = [
    "qwen3",
    "llama with biases",
    "gemma3",
    "qwen3_5",
    "starcoder2",
    "awq",
    "qwen3_moe",
    "gemma4",
    "glm4_moe_lite",
]


def checkpoint(folder, family, **sizes):
    """The model, and its twin for transformers."""
    if family == "awq":
        return checkpoints.seeded_awq(folder, **sizes)
    if family == "fp8":
        return checkpoints.seeded_fp8(folder, "block", attention_bias=True, **sizes)
    if family == "qwen3_moe":
        # Every token takes every expert, so that no near tie between two can add to the drift.
        sizes |= {"num_experts": 3, "num_experts_per_tok": 3}
    if family == "glm4_moe_lite":
        sizes |= {"n_routed_experts": 3}
    if family == "gemma4":
        # Triton's interpreter lacks the function that SGLang caps logits with.
        sizes |= {"final_logit_softcapping": None}
    if family == "llama with biases":
        family, sizes = "llama", sizes | {"attention_bias": True}
    return (checkpoints.seeded(folder / "model", family, **sizes),) * 2


def answer(command, model, *flags, env):
    result = cli(command, "--model", model, "--json", *flags, env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)


def routes_said(explained):
    return {(op, route) for layer in explained["layers"] for op, routes in layer["routes"].items() for route in routes}


def compiled_files(env):
    """Triton's own record of each time that it has built one of our kernels. The interpreter builds none."""
    ours = launched_kernels()
    cache = Path(env["TRITON_CACHE_DIR"]).rglob("*.ttgir") if "TRITON_CACHE_DIR" in env else ()
    return {path for path in cache if path.stem in ours}


def compiled_kernels(env):
    """By their code, as Triton 3.6 files one form under several keys, by which kernel first called its helpers."""
    return {(path.stem, hash(path.read_text())) for path in compiled_files(env)}


def assert_serves_within(folder, model, reference, flags, env, batches, *also_explained_as):
    """`batches` are lists of prompt lengths. Returns each rank's report, and each batch's drift."""
    logs = {name: folder / name for name in ("doctor", "server")}
    for log in logs.values():
        log.mkdir()
    examined = answer("doctor", model, *flags, env=env | {"CALL_LOG": str(logs["doctor"])})
    assert {row["status"] for row in examined["routes"]} == {"passed"}

    # They try other launch configs than `doctor`, and check each.
    timing = [sys.executable, "-m", "tests.first_timings", model, *flags]
    subprocess.run(timing, cwd=ROOT, env=os.environ | env | {"CALL_LOG": str(logs["doctor"])}, check=True)
    checked = compiled_kernels(env)

    strict = {"CALL_LOG": str(logs["server"]), "SGLANG_AMD_LAYERS_STRICT": "1"}
    with ThreadPoolExecutor() as pool:
        explanations = [
            pool.submit(answer, "explain", model, *flags, *more, env=env) for more in ([], *also_explained_as)
        ]
    with serve(model, *flags, log=folder / "server.log", env=env | strict) as server:
        twin = load_reference(reference).to(DEVICE)
        errors = [server.error(twin, token_prompts(*lengths), 4) for lengths in batches]
        ranks = server.ranks()

    # The plan covers every site, so the launcher finds nothing left to check or to time.
    assert not any(words in server.log.read_text() for words in ("Checking our kernels", "Tuning this model"))
    ran = {(route["op"], route["route"]) for rank in ranks for route in rank["routes"]}
    here, *elsewhere = (explanation.result() for explanation in explanations)
    # A GPU that is only described has no timings, which may give a GEMM to another of our routes.
    timed = {(op, route) for op, route in routes_said(here) if op in (*GEMM_OPS, "lm_head") and is_ours(route)}
    for explained in (here, *elsewhere):
        assert explained["verdict"]["starts"] and ran <= routes_said(explained) | timed
        assert ranks[0]["sites"] == explained["sites"]
    for kind in ("call", "kernel"):
        served = call_log.read(logs["server"], kind)
        unchecked = served - call_log.read(logs["doctor"], kind)
        assert served and not unchecked, unchecked
    unchecked = compiled_kernels(env) - checked
    assert not unchecked and bool(checked) == (DEVICE == "cuda"), unchecked
    assert all(set(rank["due"]) <= {route["op"] for route in rank["routes"]} for rank in ranks)
    return ranks, errors
