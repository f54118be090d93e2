"""Times our kernels beside every installed peer, each after its result has been checked."""

import argparse
import os
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmark.common import save
from benchmark.kernels.grids import GRIDS, Row
from sglang_amd_layers import Machine
from sglang_amd_layers.checks.candidates import eligible, prepare
from sglang_amd_layers.checks.compare import expected_of, mismatch, outputs_of
from sglang_amd_layers.checks.first_timings import rivals_of
from sglang_amd_layers.checks.timing import memory_bandwidth, rotating_arguments, time_replays
from sglang_amd_layers.checks.tune import rank
from sglang_amd_layers.ops.attention.attention import DECODE
from sglang_amd_layers.ops.gemm.linear import LINEAR
from sglang_amd_layers.ops.norm import RMS_NORM
from sglang_amd_layers.settings import ENABLE
from sglang_amd_layers.utils.layout import layout_key


def measure(row: Row) -> dict[str, Any]:
    case = row.case
    can_run = [*eligible(case, Machine.detect()), "stock", "stock_lean"]
    candidates = {route: partial(prepare, case, route) for route in row.routes if route in can_run} | row.others
    copies = rotating_arguments(case)
    expected = expected_of(case.op, copies[0])
    result: dict[str, Any] = {
        "shape": case.layer,
        "bytes": row.bytes_moved,
        "microseconds": {},
        "noise": {},
        "skipped": {},
    }
    for name, plan in candidates.items():
        try:
            runs = [plan(arguments) for arguments in copies]
            problem = mismatch(case.op, outputs_of(case.op, runs[0](), copies[0]), expected)
        except Exception as error:  # A peer that is not installed, or does not take this shape.
            problem = f"{type(error).__name__}: {error}"[:160]
        if problem and name.startswith("triton"):
            raise SystemExit(f"{case.layer}: our kernel failed: {problem}")
        if problem:
            result["skipped"][name] = problem
        else:
            timing = time_replays(runs)
            result["microseconds"][name], result["noise"][name] = round(timing.microseconds, 2), round(timing.noise, 4)
    if row.is_tuned:
        routes = [route for route in reversed(row.routes) if route in can_run]
        ranking = rank([case], [routes[0], *rivals_of(case, routes, Machine.detect())], routes[0])
        result["microseconds"]["triton, tuned"] = round(ranking.microseconds(ranking.winner), 2)
    print(case.layer, result["microseconds"], result["skipped"] or "", flush=True)
    return result


def routing_microseconds() -> dict[str, float]:
    """Host time to find the route of a call that was seen before, building its key included."""
    x, q, pool = (
        torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in ((8, 4096), (8, 32, 128), (99, 8, 128))
    )
    gain, weight = (torch.nn.Parameter(x.new_empty(shape), requires_grad=False) for shape in ((4096,), (4096, 4096)))
    lookups = {
        "rms_norm": lambda: RMS_NORM.select(layout_key(x), layout_key(gain), layout_key(x), False, None),
        "linear": lambda: LINEAR.select(layout_key(x), layout_key(weight), layout_key(None), None, None),
        "decode_attention": lambda: DECODE.select(
            layout_key(q), layout_key(pool), layout_key(pool), None, None, None, True, None
        ),
    }
    return {
        name: round(sorted(timeit.repeat(lookup, number=10_000, repeat=9))[4] * 100, 2)
        for name, lookup in lookups.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.kernels", description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--grids", nargs="+", choices=GRIDS, default=list(GRIDS))
    parser.add_argument("--seed", type=int, default=0, help="of the inputs, and of the shapes of gemm_int4_shapes")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU to time kernels on")
    torch.manual_seed(args.seed)
    # On a Radeon, SGLang's kernels for experts need the plugin's stand-ins.
    os.environ[ENABLE] = "1"
    save(
        args.output,
        {"copy_bytes_per_second": round(memory_bandwidth()), "routing_microseconds": routing_microseconds()},
    )
    for name in args.grids:
        save(args.output, {name: [measure(row) for row in GRIDS[name]()]})


if __name__ == "__main__":
    main()
