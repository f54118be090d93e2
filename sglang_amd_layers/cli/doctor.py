from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import UserError
from . import options
from .explain import print_verdict
from .output import print_json, print_table, progress_bar

if TYPE_CHECKING:
    from ..checks.model import Model
    from ..checks.runner import Outcome, Patience
    from ..machine import Machine

HangTimeout = Annotated[float, typer.Option(min=1, help="Seconds after which a silent route counts as hung.")]
BuildTimeout = Annotated[float, typer.Option(min=1, help="Seconds to wait for a route's first compilation.")]


def _check(model: "Model", machine: "Machine", patience: "Patience") -> list["Outcome"]:
    """Also stores what it finds in the model's plan."""
    from ..checks import plan
    from ..checks.runner import run_checks, tasks_for, verdicts

    tasks = tasks_for(model, machine)
    with plan.editing(machine, model) as stored, progress_bar("Checking routes", len(tasks)) as advance:
        outcomes = run_checks(model, tasks, patience, on_progress=advance)
        stored.record(outcomes)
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
    json: options.Json = False, memory_gib: options.MemoryGib = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:  # fmt: skip
    """Report on this machine and check every route on it. Exits 0 if it can serve, and can serve --model."""
    from ..checks import plan
    from ..checks.dense import as_model
    from ..checks.environment import survey, versions
    from ..checks.model import FALLBACK_SHAPES
    from ..checks.runner import Patience
    from ..machine import Machine

    machine, description = Machine.detect(), None
    if model:
        flags = options.model_flags(model, tp_size, dtype, kv_cache_dtype, quantization, trust_remote_code)
        description = options.description_of(model, flags, machine, memory_gib=memory_gib)
        why = list(map(_anonymous, description.verdict.why))
        description = replace(description, verdict=replace(description.verdict, why=why))
    checked = as_model((description and description.model) or FALLBACK_SHAPES, machine)
    items = [{name: _anonymous(text) for name, text in vars(item).items()} for item in survey(machine)]
    if not json:
        if description:
            print_verdict(description)
        print_table(["part", "found", "status", "fix"], (list(item.values()) for item in items))
    routes = _route_rows(_check(checked, machine, Patience(timeout, build_timeout)))
    is_sound = not any(row["status"] in ("error", "failed") for row in items + routes)
    can_serve = is_sound and (description is None or description.verdict.serves)
    if json:
        hardware = {"device": machine.device_name, "hardware": machine.hardware.name, "target": machine.target.name}
        print_json(
            {
                "format": 1,
                "verdict": description and description.verdict,
                "can_serve": can_serve,
                **hardware,
                "versions": versions(machine),
                "environment": items,
                "shapes": checked.shapes,
                "routes": routes,
            }
        )
    else:
        print_table(["op", "library", "status", "detail"], (list(row.values()) for row in routes))
        outcome = "can serve" if can_serve else "cannot serve this model" if is_sound else "cannot serve"
        typer.echo(f"\nThis machine {outcome}. Plan: {plan.Plan.blank(machine, checked).path}")
        if not model:
            typer.echo("A server follows the plan for its own model's shapes, so pass --model to bar routes for it.")
    raise typer.Exit(0 if can_serve else 1)


def tune(
    model: options.Model, tp_size: options.TpSize = 1, dtype: options.Dtype = "auto",
    kv_cache_dtype: options.Dtype = "auto", quantization: options.Quantization = None, timeout: HangTimeout = 120,
    build_timeout: BuildTimeout = 1200, json: options.Json = False, trust_remote_code: options.TrustRemoteCode = False,
) -> None:  # fmt: skip
    """Check the routes, time those that pass, and store the fastest in the plan that the server loads."""
    from ..checks import plan
    from ..checks import tune as tuning
    from ..checks.runner import Patience
    from ..machine import Machine

    machine = Machine.detect()
    flags = options.model_flags(model, tp_size, dtype, kv_cache_dtype, quantization, trust_remote_code)
    if not machine.hardware.is_gpu:
        raise UserError("There is no GPU to time routes on. `sglang-amd doctor` says why.")
    description = options.description_of(model, flags, machine)
    if not description.verdict.starts or description.model is None:
        raise UserError(description.verdict.why[0])
    routes = _route_rows(_check(description.model, machine, Patience(timeout, build_timeout)))
    groups = tuning.groups_for(description.model, machine)
    with plan.editing(machine, description.model) as stored, progress_bar("Timing routes", len(groups)) as advance:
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
