"""A validation's report, as JSON and as Markdown."""

from dataclasses import asdict
from typing import Any

from ...errors import printable
from ...settings import STOCK
from ...utils.markdown import as_text, table
from ...utils.redaction import hide, secrets_in, without_secrets
from .validate import Validation

FORMAT = 1


def _item(check: dict[str, str]) -> list[str]:
    head, lines = f"- **{check['name']}**, {check['verdict']}:", check["detail"].splitlines()
    if len(lines) == 1:
        return [f"{head} {as_text(lines[0])}"]
    # A blank line and six spaces make a code block inside the item, which nothing in a log can end.
    return [head, "", *(f"      {printable(line)}" for line in lines), ""]


def routes_of(ranks: list[dict[str, Any]]) -> str:
    used = sorted({f"{route['op']}: {route['route']}" for rank in ranks for route in rank["routes"]})
    return ", ".join(used or ["SGLang's own"])


def as_dict(validation: Validation, versions: dict[str, str], notes: list[str]) -> dict[str, Any]:
    cuts = (
        f"In {name}, {server.score.warning}"
        for name, server in validation.servers.items()
        if server.score and server.score.cut
    )
    secrets = secrets_in(validation.flags)
    return {
        "format": FORMAT,
        "model": hide(validation.model),
        "flags": without_secrets(validation.flags),
        "verdict": validation.verdict.label,
        "hook_at_fault": validation.hook_at_fault,
        "checks": [
            {"name": check.name, "verdict": check.verdict.label, "detail": hide(check.detail, secrets)}
            for check in validation.checks
        ],
        "protocol": asdict(validation.protocol),
        "arms": {
            name: {"score": server.score and asdict(server.score), "ranks": server.ranks}
            for name, server in validation.servers.items()
        },
        "versions": versions,
        "notes": [*notes, *dict.fromkeys(validation.notes), *cuts],
    }


def as_markdown(report: dict[str, Any]) -> str:
    lines = [f"# {as_text(report['model'])}: {report['verdict']}", ""]
    if hook := report["hook_at_fault"]:
        lines += [f"The `{hook}` hook is at fault: the failure goes away with `{STOCK}={hook}`.", ""]
    lines += [line for check in report["checks"] for line in _item(check)]
    rows = []
    for name, server in report["arms"].items():
        score = server["score"]
        strict = "none" if score["strict_accuracy"] is None else f"{score['strict_accuracy']:.3f}"
        cells = (
            name,
            f"{score['accuracy']:.3f}",
            strict,
            score["truncated"],
            score["errors"],
            routes_of(server["ranks"]),
        )
        rows.append(cells)
    lines += ["", *table(["Server", "Classic", "Strict", "Truncated", "Errors", "Routes"], rows)]
    places = {
        f"Routed for {rank['target']} and run on {rank['device']}."
        for server in report["arms"].values()
        for rank in server["ranks"]
    }
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    return "\n".join([*lines, "", *map(as_text, [*sorted(places), f"Versions: {versions}.", *report["notes"]]), ""])
