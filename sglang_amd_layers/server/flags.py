"""The few of SGLang's flags that can be read without it."""

import argparse

from ..errors import UserError
from ..utils.limits import parse_config

DP_SIZE = ("--dp-size", "--dp", "--data-parallel-size")
_OVERRIDES = "--json-model-override-args"


def read_flags(flags: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--tp-size", "--tp", "--tensor-parallel-size", type=int, default=1)
    parser.add_argument(*DP_SIZE, type=int, default=1)
    parser.add_argument("--base-gpu-id", type=int, default=0)
    for name in ("dtype", "kv-cache-dtype"):
        parser.add_argument(f"--{name}", default="auto")
    for name in (
        "quantization",
        "revision",
        "speculative-draft-model-path",
        "attention-backend",
        "prefill-attention-backend",
        "decode-attention-backend",
    ):
        parser.add_argument(f"--{name}")
    for name in ("chunked-prefill-size", "cuda-graph-max-bs-decode", "max-running-requests", "max-total-tokens"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--mem-fraction-static", type=float)
    parser.add_argument(_OVERRIDES, default="{}")
    try:
        read = parser.parse_known_args(flags)[0]
    except argparse.ArgumentError as error:
        raise UserError(str(error)) from None
    read.json_model_override_args = parse_config(read.json_model_override_args, _OVERRIDES, "Check its quotes.")
    return read
