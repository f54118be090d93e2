"""The model that is benchmarked, and the file that results go to."""

import json
from pathlib import Path
from typing import Any

from sglang_amd_layers import Machine
from sglang_amd_layers.checks.environment import versions
from sglang_amd_layers.libraries import installed_version

QWEN3_8B = Path(__file__).parent / "qwen3-8b"
FORMAT = 1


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
