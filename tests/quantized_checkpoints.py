"""Checkpoints that the formats' own tools wrote, as `tests/quantizers.py` describes them."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from tests.support import ROOT

# For a host without the tools: a copy of the folder that `python -m tests.quantized_checkpoints` prints.
WRITTEN_BEFOREHAND = "QUANTIZED_CHECKPOINTS"
NAMES = (
    "awq", "gptq", "gptq-act-order", "gptq-v2", "auto-round", "auto-round-gptq", "auto-round-awq",
    "auto-round-compressed", "compressed", "compressed-mixed", "w8a8", "fp8-weights", "quark",
)  # fmt: skip
EXPERT_NAMES = ("moe-awq", "moe-gptq", "moe-act-order", "moe-auto-round", "moe-compressed", "moe-8-bit", "moe-quark")
MLA_NAMES = ("mla-awq", "mla-gptq", "mla-compressed", "mla-w8a8", "mla-per-tensor", "mla-quark")
QUANTIZERS = ROOT / ".venv" / "quantizers"
_INPUTS = ("tests/quantizers.py", "tests/checkpoints.py", "scripts/setup.sh", "scripts/constraints.txt")


def _write(folder):
    # The same bytes on every host, and no GPU kernels for Quark to compile.
    env = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "PYTHONPATH": str(QUANTIZERS)}
    unfinished = folder.with_suffix(".unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    command = [sys.executable, "-m", "tests.quantizers", unfinished, *NAMES, *EXPERT_NAMES, *MLA_NAMES]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    unfinished.rename(folder)


def written():
    """The folder of them all. The tools take longer to import than to run, so one process writes them, once."""
    if given := os.environ.get(WRITTEN_BEFOREHAND):
        return Path(given).resolve()
    digest = hashlib.sha256(b"".join((ROOT / path).read_bytes() for path in _INPUTS)).hexdigest()
    folder = ROOT / ".venv" / "quantized-checkpoints" / digest[:16]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            _write(folder)
    return folder


def pair(name):
    """A checkpoint, and a float32 one that holds its weights as the format's own reader gives them. Change neither."""
    return tuple(str(written() / name / part) for part in ("model", "twin"))


if __name__ == "__main__":
    print(written())
