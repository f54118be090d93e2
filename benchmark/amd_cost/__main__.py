"""Estimates, from their compiled assembly, whether our kernels' loops can keep up with four AMD cards. Needs no GPU."""

import argparse
import sys
from pathlib import Path

import msgspec
import triton

from benchmark.common import FORMAT
from benchmark.report import table
from sglang_amd_layers.utils.files import write_atomically

from .cards import CARDS
from .survey import HEADROOM, Rating, shortfalls, survey

_HEADER = [
    "Loop", "Estimate", "Vector", "Matrix", "LDS", "LDS bytes", "Barriers", "Full waits", "Registers", "Programs a CU",
]  # fmt: skip


def _row(ratings: list[Rating]) -> list[str]:
    """The call that is rated lowest, with the most registers and the fewest programs of any."""
    worst = min(ratings, key=lambda rating: rating.low)
    counts, style = worst.counts, ".2f" if worst.measure == HEADROOM else ".0%"
    numbers = counts.vector, counts.matrix, counts.lds, counts.lds_bytes, counts.barriers, counts.full_waits
    return [
        worst.loop,
        f"{worst.low:{style}} to {worst.high:{style}}",
        *(f"{number:.0f}" for number in numbers),
        str(max(rating.registers for rating in ratings)),
        f"{min(rating.programs_per_cu for rating in ratings):.1f}",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmark.amd_cost", description=__doc__)
    parser.add_argument("--json", type=Path, nargs="?", const=Path("amd-cost.json"), help="write every call's figures")
    parser.add_argument("--targets", nargs="+", type=str.lower, choices=CARDS, default=list(CARDS))
    args = parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("Triton's interpreter compiles nothing. Unset TRITON_INTERPRET")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"--json needs a file in a folder that exists, not {args.json}")
    print(f"# Estimated cost on AMD GPUs\n\nMade by `{parser.prog}` with Triton {triton.__version__}.")
    print("Nothing here was timed. Read the [method](../../docs/results/amd-cost.md).")
    results, problems = [], []
    for card in (CARDS[target] for target in args.targets):
        ratings = survey(card)
        rows = [_row([one for one in ratings if one.loop == loop]) for loop in sorted({one.loop for one in ratings})]
        print(f"\n## {card.name} ({card.target.name})\n\n{table(_HEADER, rows)}", flush=True)
        results.append({"card": card, "loops": ratings})
        problems += shortfalls(card, ratings)
    if args.json:
        report = {"format": FORMAT, "triton": triton.__version__, "estimates": results, "shortfalls": problems}
        write_atomically(args.json, msgspec.json.format(msgspec.json.encode(report)))
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
