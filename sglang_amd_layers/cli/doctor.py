import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import UserError
from ..settings import ENABLE, SKIP_COMPARISON, STOCK, switch
from ..utils.redaction import anonymous, without_homes
from . import options
from .explain import print_verdict
from .output import print_json, print_table, progress_bar

if TYPE_CHECKING:
    from ..checks.runner import Timeouts
    from ..checks.tasks import Outcome
    from ..hardware.machine import Machine
    from ..models.model import Model
    from ..preflight.description import Description

HangTimeout = Annotated[float, typer.Option(min=1, help="Seconds after which a silent route counts as hung.")]
BuildTimeout = Annotated[float, typer.Option(min=1, help="Seconds to wait for a route's first compilation.")]


def check_routes(model: "Model", machine: "Machine", timeouts: "Timeouts", losses: list[str]) -> list[dict[str, Any]]:
    """A row for each op and library. What is found goes into the model's plan, or else `losses` says why not."""
    from ..checks import plan, retry
    from ..checks.runner import tasks_for, verdicts
    from ..preflight.route_table import default_libraries

    # AITER goes last, so that its first builds, which take minutes, hold up nothing else.
    tasks = sorted(tasks_for(model, machine), key=lambda task: task.subject[1] == "aiter")
    defaults, deadline = default_libraries(model, machine), time.monotonic() + timeouts.total
    with progress_bar("Checking routes", len(tasks)) as advance:
        outcomes = plan.check_and_keep(machine, model, tasks, timeouts, advance, losses.append)
    found = verdicts(outcomes)
    unsound = {subject for subject, outcome in found.items() if outcome.status != "passed"}
    retry.retry(machine, model, unsound, replace(timeouts, total=deadline - time.monotonic()), losses.append)
    rows = {subject: _route_row(outcome, subject in defaults) for subject, outcome in found.items()}
    for stored in plan.of_this_gpu(machine):
        for op, library, why in retry.disabled_in(stored):
            if (op, library) in rows and rows[op, library]["status"] != "barred":
                detail = f"it has yet to pass the calls that it failed before ({why}), which are kept in {stored.path}"
                rows[op, library] |= {"status": "barred", "detail": without_homes(detail)}
    return [row for _, row in sorted(rows.items())]


def compared(description: "Description", machine: "Machine", seconds: float) -> "Description":
    """With transformers, now, whatever is known already."""
    from ..preflight.comparison import comparing, with_agreement

    if not description.config or switch(SKIP_COMPARISON):
        return description
    with comparing(description, machine) as wait:
        found = wait(seconds)
    return with_agreement(description, replace(found, why=anonymous(found.why)))


def _route_row(outcome: "Outcome", is_default: bool) -> dict[str, Any]:
    op, library = outcome.task.subject
    status = "barred" if outcome.status == "failed" and library != "torch" else outcome.status
    detail = f"{outcome.detail}, on {outcome.task.case}" if outcome.detail else ""
    return {"op": op, "library": library, "status": status, "detail": without_homes(detail), "default": is_default}


def _why_not_judged(routes: list[dict[str, Any]], strict: bool) -> str | None:
    """A slow first build leaves a route as it would be without `doctor`. Any other gap leaves the machine unjudged."""
    from ..checks.runner import STILL_COMPILING

    checked = {row["op"] for row in routes if row["status"] == "passed"}
    for row in routes:
        is_excused = not strict and row["op"] in checked and row["detail"].startswith(STILL_COMPILING)
        if row["status"] == "not judged" and not is_excused:
            return f"{row['op']} on {row['library']} was not checked: {row['detail']}. Run this again."
    return None if routes else f"No route was checked, since every hook is off. Unset {STOCK}."


def _is_outdated(description: "Description", routes: list[dict[str, Any]]) -> bool:
    """Only SGLang's kernels run the delta rule, so their check decides whether the model starts."""
    contrary = "barred" if description.verdict.starts else "passed"
    return any((row["op"], row["status"]) == ("delta_rule", contrary) for row in routes)


def _environment(machine: "Machine", clean: Callable[[str], str]) -> list[dict[str, str]]:
    from ..hardware.environment import survey

    return [vars(item) | {"value": clean(item.value), "fix": clean(item.fix)} for item in survey(machine)]


def _is_sound(found: dict[str, Any]) -> bool:
    return not any(row["status"] in ("error", "failed") for row in found["environment"] + found["routes"])


def _is_refused(found: dict[str, Any]) -> bool:
    return not _is_sound(found) or (found["verdict"] is not None and not found["verdict"].serves)


def findings_of(
    machine: "Machine", description: "Description | None", checked: "Model", routes: list[dict[str, Any]],
    clean: Callable[[str], str] = without_homes, strict: bool = False,
    environment: list[dict[str, str]] | None = None,
) -> dict[str, Any]:  # fmt: skip
    """What `doctor --json` prints. It is meant to be shared, so `clean` gets each text that may quote a path."""
    from ..hardware.environment import versions

    found = {
        "format": 1,
        "verdict": description and replace(description.verdict, why=list(map(clean, description.verdict.why))),
        "device": machine.device_name,
        "hardware": machine.hardware.name,
        "target": machine.target.name,
        "versions": versions(machine),
        "environment": environment or _environment(machine, clean),
        "shapes": checked.shapes,
        "routes": [row | {"detail": clean(row["detail"])} for row in routes],
    }
    return found | {"can_serve": not _is_refused(found) and not _why_not_judged(routes, strict)}


def conclusion(found: dict[str, Any]) -> str:
    if _is_refused(found):
        return f"This machine cannot serve{' this model' if _is_sound(found) else ''}."
    return f"This machine {'can serve' if found['can_serve'] else 'could not be judged'}."


def doctor(
    model: Annotated[str | None, typer.Option(help=f"{options.MODEL_HELP} By default, generic shapes.")] = None,
    tp_size: options.TpSize = 1, dtype: options.Dtype = "auto", kv_cache_dtype: options.Dtype = "auto",
    quantization: options.Quantization = None, timeout: HangTimeout = 120, build_timeout: BuildTimeout = 1200,
    json: options.Json = False, memory_gib: options.MemoryGib = None,
    trust_remote_code: options.TrustRemoteCode = False,
    strict: Annotated[bool, typer.Option("--strict", help="Also exit 1 if a default route is disabled.")] = False,
) -> None:  # fmt: skip
    """Report on this machine and check every route on it.

    Exits 0 if it can serve, and can serve --model; 1 if not; and 2 if the checks could not be finished or kept.
    """
    from ..checks import plan
    from ..checks.runner import Timeouts
    from ..hardware.machine import Machine
    from ..models.dense import dense_model
    from ..models.model import FALLBACK_SHAPES

    machine = Machine.detect()

    def described(model: str) -> "Description":
        flags = options.model_flags(model, tp_size, dtype, kv_cache_dtype, quantization, trust_remote_code)
        found = options.description_of(model, flags, machine, memory_gib=memory_gib)
        return replace(found, verdict=replace(found.verdict, why=list(map(without_homes, found.verdict.why))))

    description = compared(described(model), machine, timeout) if model else None
    checked = (description and description.model) or dense_model(FALLBACK_SHAPES, machine)
    environment = _environment(machine, without_homes)
    if not json:
        if description:
            print_verdict(description)
        print_table(["part", "found", "status", "fix"], (list(item.values()) for item in environment))
    losses: list[str] = []
    routes = check_routes(checked, machine, Timeouts(timeout, build_timeout), losses)
    if model and description and _is_outdated(description, routes):
        description = described(model)
        if not json:
            print_verdict(description)
    found = findings_of(machine, description, checked, routes, strict=strict, environment=environment)
    is_refused = _is_refused(found)
    not_judged = None if is_refused else _why_not_judged(routes, strict)
    if json:
        print_json(found)
    else:
        columns = ["op", "library", "status", "detail"]
        print_table(columns, ([row[column] for column in columns] for row in routes))
        typer.echo(f"\n{conclusion(found)} Plan: {plan.Plan.blank(machine, checked.shapes).path}")
        if not model:
            typer.echo("These were generic shapes. Pass --model to check the calls that your model makes.")
    if problem := not_judged or next(iter(losses), None):
        raise UserError(problem)
    lost_defaults = [
        f"{row['op']} on {row['library']}" for row in routes if row["default"] and row["status"] == "barred"
    ]
    if lost_defaults:
        typer.echo(f"Disabled, though a default here: {', '.join(lost_defaults)}.", err=True)
    raise typer.Exit(1 if is_refused or (strict and lost_defaults) else 0)


def tune(
    model: options.Model, tp_size: options.TpSize = 1, dtype: options.Dtype = "auto",
    kv_cache_dtype: options.Dtype = "auto", quantization: options.Quantization = None, timeout: HangTimeout = 120,
    build_timeout: BuildTimeout = 1200, json: options.Json = False, trust_remote_code: options.TrustRemoteCode = False,
) -> None:  # fmt: skip
    """Check the routes, time those that pass, and store the fastest in the plan that the server loads."""
    from ..checks import plan
    from ..checks import tune as tuning
    from ..checks.runner import Timeouts
    from ..hardware.machine import Machine

    machine = Machine.detect()
    flags = options.model_flags(model, tp_size, dtype, kv_cache_dtype, quantization, trust_remote_code)
    if not machine.hardware.is_gpu:
        raise UserError("There is no GPU to time routes on. `sglang-amd doctor` says why.")
    description = options.description_of(model, flags, machine)
    if not description.verdict.starts or description.model is None:
        raise UserError(description.verdict.why[0])
    model_here, losses = description.model, list[str]()
    routes = check_routes(model_here, machine, Timeouts(timeout, build_timeout), losses)
    if problem := _why_not_judged(routes, strict=False) or next(iter(losses), None):
        raise UserError(problem)
    # SGLang's own kernels are timed too, and must find it set up as in a server.
    os.environ[ENABLE] = "1"
    groups = tuning.groups_for(model_here, machine)
    with progress_bar("Timing routes", len(groups)) as advance:
        rankings = tuning.tune(groups, machine, plan.load(machine, model_here).findings, advance)
    with plan.editing(machine, model_here, losses.append) as stored:
        tuning.record_winners(rankings, stored.findings)
        stored.timed = {one.op: [other.key for other in rankings if other.op == one.op] for one in rankings}
    if losses:
        raise UserError(losses[0])
    rows: list[dict[str, Any]] = [
        {"op": ranking.op, "calls": ranking.key, "default": ranking.default, "chosen": ranking.winner}
        | {"microseconds": {name: round(ranking.microseconds(name), 1) for name in ranking.timings}}
        for ranking in rankings
    ]
    if json:
        header = {"format": 1, "device": machine.device_name, "hardware": machine.hardware.name}
        return print_json(header | {"routes": routes, "timings": rows})
    for row in rows:
        row["microseconds"] = "; ".join(f"{name} {time}" for name, time in row["microseconds"].items())
    columns = ["op", "calls", "default", "chosen", f"microseconds on {machine.device_name}"]
    print_table(columns, (list(row.values()) for row in rows))
    for row in routes:
        if row["status"] != "passed":
            typer.echo(f"Not timed: {row['op']} on {row['library']}, {row['status']}: {row['detail']}")
    typer.echo(f"\nPlan: {stored.path}")
