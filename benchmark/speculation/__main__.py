"""Times speculative decoding: on published shapes at a simulated acceptance, or with --model on real weights."""

import argparse
import random
import tempfile
from pathlib import Path

from benchmark.common import save
from benchmark.speculation import real, simulated
from sglang_amd_layers.utils.processes import unwind_on_sigterm


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.speculation", description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--arms", nargs="+", choices=simulated.ARMS, default=list(simulated.ARMS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--model", help="a chat model's folder or name")
    parser.add_argument("--draft", help="a smaller model with the same tokenizer")
    args = parser.parse_args()
    random.seed(0)
    unwind_on_sigterm()
    with tempfile.TemporaryDirectory() as scratch:
        if args.model:
            log = Path(scratch) / "server.log"
            timed = {arm: real.measure(args.model, flags, log) for arm, flags in real.arms(args.draft).items()}
            results = {"real": {Path(args.model).name: real.with_agreement(timed)}}
        else:
            folders = {arm: Path(tempfile.mkdtemp(dir=scratch)) for arm in args.arms}
            results = {arm: simulated.measure(arm, folder, args.repeats) for arm, folder in folders.items()}
    save(args.output, results)


if __name__ == "__main__":
    main()
