"""The few of SGLang's flags that can be read without it."""

import argparse
import re
from decimal import Decimal
from typing import NoReturn

from ..errors import UserError
from ..utils.limits import parse_config

DP_SIZE = ("--dp-size", "--dp", "--data-parallel-size")
_OVERRIDES = "--json-model-override-args"
_UNITS = {"k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}


class FlagParser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def token_count(text: str) -> int:
    """As SGLang takes it: 32000, 32k, 25.6k or 32Ki."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kMGT])", text) or re.fullmatch(r"(\d+)([KMGT]i)", text)
    return int(Decimal(match[1]) * _UNITS[match[2]]) if match else int(text)


def read_flags(flags: list[str]) -> argparse.Namespace:
    parser = FlagParser()
    parser.add_argument("--tp-size", "--tp", "--tensor-parallel-size", type=int, default=1)
    parser.add_argument(*DP_SIZE, type=int, default=1)
    parser.add_argument("--base-gpu-id", type=int, default=0)
    for name in ("dtype", "kv-cache-dtype"):
        parser.add_argument(f"--{name}", default="auto")
    for name in ("quantization", "revision", "speculative-draft-model-path"):
        parser.add_argument(f"--{name}")
    for phase in ("", "prefill-", "decode-"):
        parser.add_argument(f"--{phase}attention-backend")
    for name in ("chunked-prefill-size", "cuda-graph-max-bs-decode", "max-running-requests"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--max-total-tokens", type=token_count)
    parser.add_argument("--mem-fraction-static", type=float)
    parser.add_argument(_OVERRIDES, default="{}")
    read = parser.parse_known_args(flags)[0]
    read.json_model_override_args = parse_config(read.json_model_override_args, _OVERRIDES, "Check its quotes.")
    return read
