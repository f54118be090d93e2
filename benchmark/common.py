"""The models that are benchmarked, and the file that results go to."""

import json
from pathlib import Path
from typing import Any

from sglang_amd_layers import Machine
from sglang_amd_layers.hardware.environment import versions
from sglang_amd_layers.hardware.libraries import installed_version

QWEN3_8B = Path(__file__).parent / "qwen3-8b"
QWEN3_MOE, GPT_OSS = QWEN3_8B.with_name("qwen3-30b-a3b"), QWEN3_8B.with_name("gpt-oss-20b")
# Their language models alone. The last is quantized as Qwen publishes it: the routed experts, and nothing else.
OTHER_FAMILIES = {name: QWEN3_8B.with_name(name.lower()) for name in ("Gemma-3-4B", "Qwen3.5-9B", "Qwen3.5-35B-A3B")}
QWEN3_5_27B = QWEN3_8B.with_name("qwen3.5-27b")
FORMAT = 1
# (requests, tokens in each prompt), and the tokens that each then generates.
SESSION_BATCHES = ((1, 32), (1, 512), (2, 512), (4, 512), (8, 512), (32, 512), (1, 16384))
NEW_TOKENS = 128
# The facts of Qwen3-30B-A3B's sites in each format, and of gpt-oss-20b's experts.
ROUTER = {"dtype": "bfloat16", "experts": 128, "top_k": 8, "scoring": "softmax", "renormalize": True}
_EXPERTS = {"dtype": "bfloat16", "experts": 128, "top_k": 8, "hidden": 2048, "width": 768}
_INT4 = _EXPERTS | {"format": "int4 1x128 float16 zero_point", "interleaved": True}
EXPERTS: dict[str, dict[str, Any]] = {
    "bfloat16": _EXPERTS,
    "FP8": _EXPERTS | {"format": "fp8 128x128 float32"},
    "4-bit, float16": _INT4 | {"dtype": "float16"},
    "4-bit, bfloat16": _INT4,
    "4-bit, groups of 32": _INT4 | {"format": "int4 1x32 float16"},
    "8-bit": _EXPERTS | {"format": "int8 1x0 float16", "interleaved": True},
    "gpt-oss-20b": {
        "dtype": "bfloat16", "experts": 32, "top_k": 4, "hidden": 2880, "width": 2880, "format": "mxfp4 1x32 e8m0",
        "bias": True, "activation": "clamped", "alpha": 1.702, "limit": 7.0, "interleaved": True,
    },
}  # fmt: skip
_LATENT = {"kv_heads": 1, "head": 576, "value_head": 512, "latent": True}
WIDE_HEADS: dict[str, dict[str, Any]] = {
    "DeepSeek-V2-Lite": _LATENT | {"q_heads": 16},
    "GLM-4.7-Flash": _LATENT | {"q_heads": 20},
    "Gemma 4": {"q_heads": 16, "kv_heads": 2, "head": 512},
}
VERIFIED_HEADS: dict[str, dict[str, Any]] = {
    "Qwen3-8B": {"q_heads": 32, "kv_heads": 8, "head": 128},
    "Qwen3.5-27B": {"q_heads": 24, "kv_heads": 4, "head": 256},
    "GLM-4.7-Flash": WIDE_HEADS["GLM-4.7-Flash"],
}
EXPANDED_HEADS: dict[str, dict[str, Any]] = {
    "DeepSeek-V2-Lite, expanded": {"q_heads": 16, "kv_heads": 16, "head": 192, "value_head": 128},
    "GLM-4.7-Flash, expanded": {"q_heads": 20, "kv_heads": 20, "head": 256},
}


def save(path: Path, results: dict[str, Any]) -> None:
    """Adds to the file's results if it is for the same GPU and versions, so that a long run can be made in parts."""
    machine = Machine.detect()
    found = versions(machine) | {"flashinfer": installed_version("flashinfer")}
    header = {
        "format": FORMAT,
        "device": machine.device_name,
        "hardware": machine.hardware.name,
        "routed_as": machine.target.name,
        "versions": found,
    }
    earlier = json.loads(path.read_text()) if path.exists() else header
    if any(earlier[key] != value for key, value in header.items()):
        raise SystemExit(f"{path} holds results for another GPU or other versions. Pass a new file as --output.")
    path.write_text(json.dumps(header | {"results": earlier.get("results", {}) | results}, indent=1) + "\n")
