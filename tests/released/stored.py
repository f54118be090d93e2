"""What commit 4b65cd5 wrote: a plan, GSM8K records and each command's JSON. config.json is the model of most."""

import json
from pathlib import Path

FORMAT1 = Path(__file__).parent / "format1"
# Objects whose keys are data, such as routes or libraries, and not part of a format.
OPEN_OBJECTS = ("rejected", "planned", "microseconds", "versions")


def released(command):
    return json.loads((FORMAT1 / f"{command}.json").read_text())


def keys_and_types(value, path=""):
    if isinstance(value, dict) and not path.endswith(OPEN_OBJECTS):
        return {found for key, item in value.items() for found in keys_and_types(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {(path, "list")} | {found for item in value for found in keys_and_types(item, f"{path}[]")}
    return {(path, "number" if type(value) in (int, float) else type(value).__name__)}


def assert_keeps_the_format(command, report):
    """Every key that the command printed is still there, with a value of its type, or null."""
    now = keys_and_types(report)
    empty = [path for path, kind in now if kind in ("NoneType", "list")]
    paths = {path for path, _ in now}
    lost = {
        (path, kind)
        for path, kind in keys_and_types(released(command)) - now
        if not (path in paths and (kind == "NoneType" or path in empty)) and path.removesuffix("[]") not in empty
    }
    assert not lost and report["format"] == 1, lost
