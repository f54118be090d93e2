"""Times llama.cpp on a GGUF file, at the batches that `benchmark.serving` times our 4-bit servers at."""

import argparse
import json
import statistics
import subprocess
from pathlib import Path
from typing import Any

from benchmark.common import NEW_TOKENS, SESSION_BATCHES, save

_PROGRAM = "llama-batched-bench"
# Every layer on the GPU, flash attention, and the largest step of prefill that it gains from.
_FLAGS = ("-ngl", "999", "-fa", "on", "-b", "2048", "-ub", "2048", "--output-format", "jsonl")


def time_batch(program: Path, model: Path, batch: int, prompt: int, repeats: int) -> dict[str, Any]:
    """With no HTTP and no sampling, both of which our servers' figures include. The first run only warms it up."""
    sizes = {"-c": batch * (prompt + NEW_TOKENS + 256), "-npp": prompt, "-ntg": NEW_TOKENS}
    sizes_as_flags = [str(word) for pair in sizes.items() for word in pair]
    command = [program, "-m", model, *_FLAGS, *sizes_as_flags, "-npl", ",".join([str(batch)] * (1 + repeats))]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    runs = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")][1:]
    if done.returncode or len(runs) != repeats:
        raise SystemExit(f"{_PROGRAM} did not time {batch} x {prompt}. It ended with:\n{done.stderr[-1000:]}")
    steps = [1000 * run["t_tg"] / NEW_TOKENS for run in runs]
    return {
        "shape": f"{batch} x {prompt}",
        "prefill_s": round(statistics.median(run["t_pp"] for run in runs), 4),
        "decode_step_ms": round(statistics.median(steps), 2),
        "decode_steps_ms": [round(step, 2) for step in steps],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.llama_cpp", description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", metavar="GGUF")
    parser.add_argument("--binaries", type=Path, required=True, help=f"the folder that holds {_PROGRAM}")
    parser.add_argument("--output", type=Path, required=True, help="the file that `benchmark.serving` writes")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    program = args.binaries.absolute() / _PROGRAM
    if missing := next((path for path in (program, *args.models) if not path.is_file()), None):
        parser.error(f"there is no file {missing}")
    for model in args.models:
        batches = [time_batch(program, model, batch, prompt, args.repeats) for batch, prompt in SESSION_BATCHES]
        weights_gib = round(model.stat().st_size / 2**30, 2)
        save(args.output, {f"llama.cpp, {model.stem}": {"batches": batches, "weights_gib": weights_gib}})


if __name__ == "__main__":
    main()
