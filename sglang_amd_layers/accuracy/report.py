"""A validation's report, as JSON and as Markdown."""

import html
import re
from dataclasses import asdict
from typing import Any

import msgspec

from ..files import write_atomically
from ..settings import STOCK
from .criteria import Arm
from .validate import Validation

FORMAT = 1
_SECRET_FLAG = re.compile(r"--[\w-]*(key|secret|password|-token)")


def _without_secrets(flags: list[str]) -> list[str]:
    shown = []
    for previous, flag in zip(["", *flags], flags, strict=False):
        name, equals, _ = flag.partition("=")
        if _SECRET_FLAG.fullmatch(previous):
            flag = "***"
        elif equals and _SECRET_FLAG.fullmatch(name):
            flag = f"{name}=***"
        shown.append(flag)
    return shown


def _hiding(flags: list[str], text: str) -> str:
    """A server's log may quote its flags."""
    for flag, shown in zip(flags, _without_secrets(flags), strict=True):
        if flag != shown and (secret := flag if shown == "***" else flag.partition("=")[2]):
            text = text.replace(secret, "***")
    return text


def _as_text(text: object) -> str:
    """For Markdown, in which an underscore inside a word is no markup."""
    marked = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(text).split()))
    return html.escape(marked, quote=False)


def _item(check: dict[str, str]) -> list[str]:
    head, lines = f"- **{check['name']}**, {check['verdict']}:", check["detail"].splitlines()
    if len(lines) == 1:
        return [f"{head} {_as_text(lines[0])}"]
    # A blank line and six spaces make a code block inside the item, which nothing in a log can end.
    return [head, "", *(f"      {line}" for line in lines), ""]


def routes_of(ranks: list[dict[str, Any]]) -> str:
    used = sorted({f"{route['op']}: {route['route']}" for rank in ranks for route in rank["routes"]})
    return ", ".join(used or ["SGLang's own"])


def _arm(arm: Arm) -> dict[str, Any]:
    return {"score": arm.score and asdict(arm.score), "ranks": arm.ranks}


def as_dict(validation: Validation, versions: dict[str, str], notes: list[str]) -> dict[str, Any]:
    cuts = (f"In {name}, {arm.score.warning}" for name, arm in validation.arms.items() if arm.score and arm.score.cut)
    return {
        "format": FORMAT,
        "model": validation.model,
        "flags": _without_secrets(validation.flags),
        "verdict": validation.verdict.label,
        "hook_at_fault": validation.hook_at_fault,
        "checks": [
            {"name": check.name, "verdict": check.verdict.label, "detail": _hiding(validation.flags, check.detail)}
            for check in validation.checks
        ],
        "protocol": asdict(validation.protocol),
        "arms": {name: _arm(arm) for name, arm in validation.arms.items()},
        "versions": versions,
        "notes": [*notes, *validation.notes, *cuts],
    }


def as_markdown(report: dict[str, Any]) -> str:
    lines = [f"# {_as_text(report['model'])}: {report['verdict']}", ""]
    if hook := report["hook_at_fault"]:
        lines += [f"The `{hook}` hook is at fault: the failure goes away with `{STOCK}={hook}`.", ""]
    lines += [line for check in report["checks"] for line in _item(check)]
    lines += ["", "| Arm | Classic | Strict | Truncated | Errors | Routes |", "|---|---|---|---|---|---|"]
    for name, arm in report["arms"].items():
        score = arm["score"]
        strict = "none" if score["strict_accuracy"] is None else f"{score['strict_accuracy']:.3f}"
        cells = name, f"{score['accuracy']:.3f}", strict, score["truncated"], score["errors"], routes_of(arm["ranks"])
        lines.append(f"| {' | '.join(map(_as_text, cells))} |")
    places = {
        f"Routed for {rank['target']} and run on {rank['device']}."
        for arm in report["arms"].values()
        for rank in arm["ranks"]
    }
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    return "\n".join([*lines, "", *map(_as_text, [*sorted(places), f"Versions: {versions}.", *report["notes"]]), ""])


def write(validation: Validation, report: dict[str, Any]) -> None:
    write_atomically(validation.folder / "report.json", msgspec.json.format(msgspec.json.encode(report)))
    write_atomically(validation.folder / "report.md", as_markdown(report).encode())
