"""What a scheduler says of its routes: a table at start-up, and live counts in /server_info."""

import logging
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel

from ..errors import UserError
from ..layers import attention, fp8, linear, norm, qk_rope
from ..layers.planned import Planned
from ..machine import Machine
from ..routing import OPS
from ..settings import HOOKS, settings
from . import stand_ins

logger = logging.getLogger(__name__)

_PLANNERS = {
    "norm": norm.plan,
    "linear": linear.plan,
    "lm_head": linear.plan_lm_head,
    "fp8": fp8.plan,
    "attention": attention.plan,
    "qk_rope": qk_rope.plan,
}
_SUBCLASSES = {
    "norm": norm.RMSNorm,
    "linear": linear.UnquantizedLinearMethod,
    "fp8": fp8.Fp8LinearMethod,
    "attention": attention.TritonAttnBackend,
}
_backends: list[str] = []


def _refuse_stock_instances(runner: Any) -> None:
    modules = list(runner.model.modules())
    built = {
        type(part) for part in (runner.attn_backend, *modules, *(getattr(m, "quant_method", None) for m in modules))
    }
    for hook, subclass in _SUBCLASSES.items():
        if hook in settings().hooks and subclass.__bases__[0] in built:
            raise UserError(f"The model was built with SGLang's own {subclass.__name__}: the {hook} hook did not take.")


def _rows(runner: Any) -> Iterator[tuple[str, str, str]]:
    planned: list[Planned] = []
    for hook, plan in _PLANNERS.items():
        if hook in settings().hooks:
            planned += plan(runner)
    first_of_each: dict[tuple[str, str], Planned] = {}
    for row in planned:
        first_of_each.setdefault((row.op.name, row.route), row)
    for op, route, why in first_of_each.values():
        op.planned = {route, *(op.planned or ())}
        yield op.name, route, why
    if runner.decode_attention_backend_str != "triton":
        yield "attention", runner.decode_attention_backend_str, "SGLang's backend of that name"
    for library, problem in stand_ins.installed.items():
        yield library, "stand-in", problem
    if off := [hook for hook in HOOKS if hook not in settings().hooks]:
        yield ", ".join(off) if settings().hooks else "all", "stock", "turned off by a setting"


def announce(result: None, runner: Any) -> None:
    """Follows `ModelRunner.init_attention_backends`, when the model, its KV pool and its backend all exist."""
    _refuse_stock_instances(runner)
    _backends.append(runner.decode_attention_backend_str)
    rows = [("layer", "route", "why"), *_rows(runner)]
    widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
    table = "\n".join(f"  {layer:{widths[0]}}  {route:{widths[1]}}  {why}" for layer, route, why in rows)
    if get_parallel().tp_rank == 0:
        machine = Machine.detect()
        logger.info("AMD layers: routes for %s, run on %s\n%s", machine.target.name, machine.device_name, table)


def _rank_report() -> dict[str, Any]:
    machine, parallel = Machine.detect(), get_parallel()
    routes = [
        {
            "op": op.name,
            "route": route,
            "calls": tally.calls,
            "why": tally.why,
            "fallback": not op.is_planned(route),
            "copies": route.endswith("_copy"),
        }
        for op in OPS.values()
        for route, tally in op.tallies.items()
    ]
    return {
        "tp_rank": parallel.tp_rank,
        "target": machine.target.name,
        "hardware": machine.hardware.name,
        "device": machine.device_name,
        "hooks": sorted(settings().hooks),
        "attention_backend": _backends[0],
        "allocated_bytes": torch.cuda.memory_allocated() if machine.hardware.is_gpu else None,
        "planned": {op.name: sorted(op.planned) for op in OPS.values() if op.planned},
        "routes": routes,
    }


def add_routes(reply: Any, scheduler: Any, request: Any) -> None:
    """Follows `Scheduler.get_internal_state`, which every rank of a group runs, though only its first one answers."""
    group = get_parallel().attn_tp_group
    ranks = group.all_gather_object(_rank_report()) if group.world_size > 1 else [_rank_report()]
    reply.internal_state["amd_layers"] = {"format": 1, "ranks": ranks}
