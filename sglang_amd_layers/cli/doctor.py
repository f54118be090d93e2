from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import UserError
from . import options
from .output import print_json, print_table, progress_bar

if TYPE_CHECKING:
    from ..checks.model import ModelShapes
    from ..checks.runner import Outcome, Patience
    from ..machine import Machine
    from ..routing import Findings

HangTimeout = Annotated[float, typer.Option(min=1, help="Seconds after which a silent route counts as hung.")]
BuildTimeout = Annotated[float, typer.Option(min=1, help="Seconds to wait for a route's first compilation.")]


def _check(shapes: "ModelShapes", machine: "Machine", patience: "Patience", findings: "Findings") -> list["Outcome"]:
    from ..checks.runner import record, run_checks, tasks_for, verdicts

    tasks = tasks_for(shapes, machine)
    with progress_bar("Checking routes", len(tasks)) as advance:
        outcomes = run_checks(shapes, tasks, patience, on_progress=advance)
    record(outcomes, findings)
    return [outcome for _, outcome in sorted(verdicts(outcomes).items())]


def _route_rows(outcomes: list["Outcome"]) -> list[dict[str, str]]:
    def row(outcome: "Outcome") -> dict[str, str]:
        op, library = outcome.task.subject
        status = "barred" if outcome.status == "failed" and library != "torch" else outcome.status
        detail = f"{outcome.detail}, on {outcome.task.case}" if outcome.detail else ""
        return {"op": op, "library": library, "status": status, "detail": _anonymous(detail)}

    return [row(outcome) for outcome in outcomes]


def _anonymous(text: str) -> str:
    """Error messages can quote paths, and this report is meant to be shared."""
    return text.replace(str(Path.home()), "~")


def doctor(
    model: Annotated[str | None, typer.Option(help=f"{options.MODEL_HELP} By default, generic shapes.")] = None,
    tp_size: options.TpSize = 1, dtype: options.Dtype = "auto", kv_cache_dtype: options.Dtype = "auto",
    quantization: options.Quantization = None, timeout: HangTimeout = 120, build_timeout: BuildTimeout = 1200,
    json: options.Json = False,
) -> None:  # fmt: skip
    """Report on this machine and check every route on it. Exits 0 if it can serve."""
    from ..checks import plan
    from ..checks.environment import survey, versions
    from ..checks.model import FALLBACK_SHAPES, ModelShapes
    from ..checks.runner import Patience
    from ..machine import Machine

    shapes = ModelShapes.load(model, tp_size, dtype, kv_cache_dtype, quantization) if model else FALLBACK_SHAPES
    machine = Machine.detect()
    items = [{name: _anonymous(text) for name, text in vars(item).items()} for item in survey(machine)]
    if not json:
        print_table(["part", "found", "status", "fix"], (list(item.values()) for item in items))
    with plan.editing(machine, shapes) as stored:
        routes = _route_rows(_check(shapes, machine, Patience(timeout, build_timeout), stored.findings))
    can_serve = not any(row["status"] in ("error", "failed") for row in items + routes)
    if json:
        hardware = {"device": machine.device_name, "hardware": machine.hardware.name, "target": machine.target.name}
        print_json(
            {
                "format": 1,
                "can_serve": can_serve,
                **hardware,
                "versions": versions(machine),
                "environment": items,
                "shapes": shapes,
                "routes": routes,
            }
        )
    else:
        print_table(["op", "library", "status", "detail"], (list(row.values()) for row in routes))
        typer.echo(f"\nThis machine {'can' if can_serve else 'cannot'} serve. Plan: {stored.path}")
        if not model:
            typer.echo("A server follows the plan for its own model's shapes, so pass --model to bar routes for it.")
    raise typer.Exit(0 if can_serve else 1)


def tune(
    model: options.Model, tp_size: options.TpSize = 1, dtype: options.Dtype = "auto",
    kv_cache_dtype: options.Dtype = "auto", quantization: options.Quantization = None, timeout: HangTimeout = 120,
    build_timeout: BuildTimeout = 1200, json: options.Json = False,
) -> None:  # fmt: skip
    """Check the routes, time those that pass, and store the fastest in the plan that the server loads."""
    from ..checks import plan
    from ..checks import tune as tuning
    from ..checks.model import ModelShapes
    from ..checks.runner import Patience
    from ..machine import Machine

    shapes, machine = ModelShapes.load(model, tp_size, dtype, kv_cache_dtype, quantization), Machine.detect()
    if not machine.hardware.is_gpu:
        raise UserError("There is no GPU to time routes on. `sglang-amd doctor` says why.")
    with plan.editing(machine, shapes) as stored:
        routes = _route_rows(_check(shapes, machine, Patience(timeout, build_timeout), stored.findings))
    groups = tuning.groups_for(shapes, machine)
    with plan.editing(machine, shapes) as stored, progress_bar("Timing routes", len(groups)) as advance:
        contests = tuning.tune(groups, machine, stored.findings, advance)
    timed = [
        (contest, {name: round(contest.microseconds(name), 1) for name in contest.timings}) for contest in contests
    ]
    if json:
        rows = [
            {"op": c.op, "calls": c.key, "default": c.default, "chosen": c.winner, "microseconds": times}
            for c, times in timed
        ]
        return print_json(
            {
                "format": 1,
                "device": machine.device_name,
                "hardware": machine.hardware.name,
                "routes": routes,
                "timings": rows,
            }
        )
    print_table(
        ["op", "calls", "default", "chosen", f"microseconds on {machine.device_name}"],
        (
            (c.op, c.key, c.default, c.winner, "; ".join(f"{name} {time}" for name, time in times.items()))
            for c, times in timed
        ),
    )
    for row in routes:
        if row["status"] != "passed":
            typer.echo(f"Not timed: {row['op']} on {row['library']}, {row['status']}: {row['detail']}")
    typer.echo(f"\nPlan: {stored.path}")
