"""From the sweep's results: the manual's table, and the configs that need no comparison on a user's machine."""

import json
import re
from collections import Counter, defaultdict
from textwrap import shorten

from sglang_amd_layers.agreement.coverage import SWEPT, versions
from sglang_amd_layers.agreement.result import AGREES, DIFFERS, NEEDS_A_GPU, NOT_COMPARED, REFUSED
from sglang_amd_layers.utils.markdown import table
from tests.agreement.cases import DEFAULT
from tests.support import ROOT

MANUAL = ROOT / "docs" / "reference" / "architectures.md"
_TABLE = re.compile(r"(?<=<!-- The sweep writes what follows. -->\n).*", re.DOTALL)
VERIFIED, REPAIRED = "verified", "repaired"


def cases_judged(devices):
    """The CPU's results, or the GPU's where only that can run the model."""
    needs_a_gpu = devices["cpu"][DEFAULT]["why"] == NEEDS_A_GPU
    return devices["gpu"] if needs_a_gpu and "gpu" in devices else devices["cpu"]


def status_of(devices):
    default = cases_judged(devices)[DEFAULT]
    if default["status"] == AGREES:
        return REPAIRED if default["is_repaired"] else VERIFIED
    return REFUSED if default["status"] in (DIFFERS, REFUSED) else NOT_COMPARED


def _cause(default):
    why = re.sub(r"^\w+ miniature cannot be served as it is stored. |`?/tmp/\w+`?", "", default["why"])
    return shorten(why, 130, placeholder=" ...")


def _row(architecture, devices):
    cases = cases_judged(devices)
    ran = [name.upper() for name, found in devices.items() if found[DEFAULT]["status"] == AGREES]
    if not ran:
        return [architecture, status_of(devices), "", "", _cause(cases[DEFAULT])]
    by_status = defaultdict(list)
    for name, found in cases.items():
        by_status[REFUSED if found["status"] == DIFFERS else found["status"]].append(name)
    notes = [
        f"{status} with: {', '.join(by_status[status])}" for status in (REFUSED, NOT_COMPARED) if by_status[status]
    ]
    return [architecture, status_of(devices), ", ".join(ran), len(by_status[AGREES]), "; ".join(notes)]


def manual(results):
    counts = Counter(map(status_of, results.values()))
    summary = ", ".join(f"{counts[status]} {status}" for status in (VERIFIED, REPAIRED, REFUSED, NOT_COMPARED))
    columns = ["Architecture", "Result", "Agrees on", "Configs that agree", "Options, or the cause"]
    lines = [
        "",
        f"Of {len(results)} architectures: {summary}.",
        "",
        *table(columns, (_row(*item) for item in results.items())),
    ]
    return _TABLE.sub(lambda _: "\n".join(lines) + "\n", MANUAL.read_text())


def swept(results):
    """Alike configs count only if all of them came out alike. One that differs is listed only if no CPU can tell."""
    outcomes = defaultdict(dict)
    for devices in results.values():
        cases = cases_judged(devices)
        for found in (found for found in cases.values() if "likeness" in found):
            is_listed = found["status"] == AGREES or cases is not devices["cpu"]
            outcomes[found["likeness"]][found["status"]] = is_listed and {
                "status": found["status"],
                "why": found["why"],
            }
    alike = {likeness: next(iter(one.values())) for likeness, one in sorted(outcomes.items()) if len(one) == 1}
    lines = ",\n".join(f'  "{likeness}": {json.dumps(found)}' for likeness, found in alike.items() if found)
    return f'{{"versions": {json.dumps(versions())}, "found": {{\n{lines}\n}}}}\n'


def write(results):
    MANUAL.write_text(manual(results))
    SWEPT.write_text(swept(results))
