"""What the package needs of Python, torch and Triton. `scripts/setup.sh` runs this before anything is installed."""

from __future__ import annotations

import re
import sys
from importlib import metadata, util

GET_TORCH = "Install a ROCm build of torch 2.10 or newer from pytorch.org, which brings its own Triton."


def _is_older(version: str, than: tuple[int, int]) -> bool:
    return tuple(map(int, re.findall(r"\d+", version)[:2])) < than


def python_problem() -> str | None:
    version = sys.version_info[:2]
    # A later Python does with an SGLang that was built from source.
    if version < (3, 11) or (version > (3, 13) and not util.find_spec("sglang")):
        return f"SGLang has no package for Python {version[0]}.{version[1]}. Use Python 3.11, 3.12 or 3.13."
    return None


def torch_problem(version: str) -> str | None:
    return f"torch {version} is too old. {GET_TORCH}" if _is_older(version, (2, 10)) else None


def triton_problem(version: str) -> str | None:
    if _is_older(version, (3, 6)):
        return f"Triton {version} spills registers in our kernels, which slows them; 3.6 does not. {GET_TORCH}"
    return None


def target_problem(version: str, arch: str) -> str | None:
    """Why this Triton can build nothing for a GPU. Found by compiling for each target with 3.6, 3.7, 3.8 and 3.9."""
    cause = f"Triton {version} cannot build kernels for {arch}"
    if re.fullmatch(r"gfx([678]..|90[0249c])", arch):
        return f"{cause}, and neither can that of any other torch from 2.10 on. Use another GPU, or the CPU."
    is_too_new = arch.startswith("gfx10") and not _is_older(version, (3, 9))
    is_too_old = arch == "gfx906" and _is_older(version, (3, 8))
    if is_too_new or is_too_old:
        return f"{cause}. Install a ROCm build of torch 2.14 from pytorch.org, which brings Triton 3.8."
    return None


def _main(part: str) -> str | None:
    if part == "python":
        return (problem := python_problem()) and f"{problem} Name one, as in: PYTHON=python3.12 scripts/setup.sh"
    if problem := torch_problem(metadata.version("torch")):
        return problem
    if not util.find_spec("triton"):
        return f"Triton is not installed. {GET_TORCH}"
    import triton

    if problem := triton_problem(triton.__version__):
        print(problem, file=sys.stderr)
    return None


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1]))
