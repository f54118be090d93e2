"""What a scheduler says of its routes: a table at start-up, and live counts in /server_info."""

import logging
from collections.abc import Iterator
from typing import Any

import msgspec
import torch
from sglang.srt.runtime_context import get_parallel

from ..checks.cases import site_cases
from ..errors import UserError, printable
from ..hardware.machine import Machine
from ..layers import unrouted
from ..layers.attention import linear_attention
from ..layers.base import BuiltModel
from ..layers.moe import experts, router
from ..layers.quantization import fp8, int_linear
from ..layers.registry import OVERRIDES, sites_of
from ..models.sites import PREFILL_PHASE, TURNED_OFF, Site
from ..ops import all_ops
from ..settings import HOOKS, settings
from ..stand_ins import modules as stand_ins
from . import late_checks
from .replay import gathered

logger = logging.getLogger(__name__)

_backends: list[str] = []
_sites: list[Site] = []
_due: set[str] = set()


def refuse_before_loading(model: Any, model_config: Any, *args: Any, **kwargs: Any) -> None:
    """Follows `_initialize_model`. It catches what the launcher has not seen, such as a draft model."""
    built = BuiltModel(model, model_config, Machine.detect(), model_config.dtype)
    late_checks.check_the_delta_net(built)
    if why := late_checks.refusal(built):
        raise UserError(why)
    parts = unrouted, int_linear, fp8, experts, router, linear_attention
    sites = (site for part in parts for site in part.sites(built))
    if why := next((site.refusal for site in sites if site.refusal), None):
        raise UserError(why)


def _refuse_stock_instances(runner: Any) -> None:
    modules = list(runner.model.modules())
    parts = (getattr(module, name, None) for module in modules for name in ("quant_method", "scheme"))
    built = {type(part) for part in (runner.attn_backend, *modules, *parts)}
    for override in (override for override in OVERRIDES if override.name in settings().hooks):
        for subclass in (hook.replacement for hook in override.hooks(Machine.detect())):
            if isinstance(subclass, type) and built.intersection(subclass.__bases__):
                raise UserError(
                    f"The model was built with SGLang's own {subclass.__name__}: the {override.name} hook did not take."
                )


def _routes(site: Site) -> list[tuple[str, str]]:
    if site.stock:
        return [("stock", site.stock)]
    decisions = (case.served(Machine.detect()) for case in site_cases(site))
    return [(decision.route, decision.why) for decision in decisions]


def _plan_routes(sites: list[Site]) -> dict[tuple[str, str], str]:
    """Tells every op which routes to expect, and returns the reason for each (op, route)."""
    reasons: dict[tuple[str, str], str] = {}
    for site in sites:
        for route, why in _routes(site):
            reasons.setdefault((site.op, route), why)
    for op in all_ops().values():
        # A draft model's routes join those of its target.
        op.planned = {*(op.planned or ()), *(route for name, route in reasons if name == op.name)}
    return reasons


def _rows(sites: list[Site]) -> Iterator[tuple[str, str, str]]:
    yield from ((op, route, why) for (op, route), why in _plan_routes(sites).items() if why != TURNED_OFF)
    for library, problem in stand_ins.installed.items():
        yield library, "stand-in", problem
    if off := [hook for hook in HOOKS if hook not in settings().hooks]:
        yield ", ".join(off) if settings().hooks else "all", "stock", TURNED_OFF


def announce(result: None, runner: Any) -> None:
    """Follows `ModelRunner.init_attention_backends`, when the model, its KV pool and its backend all exist."""
    _refuse_stock_instances(runner)
    _backends.append(runner.decode_attention_backend_str)
    machine = Machine.detect()
    built = BuiltModel(runner.model, runner.model_config, machine, runner.kv_cache_dtype, runner)
    if why := late_checks.backend_refusal(built):
        raise UserError(why)
    sites = sites_of(built)
    late_checks.check_our_kernels(machine, sites)
    _sites.extend(sites)
    _due.update(site.op for site in sites if _is_due(site))
    rows = [("layer", "route", "why"), *_rows(sites)]
    widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
    table = "\n".join(f"  {layer:{widths[0]}}  {route:{widths[1]}}  {printable(why)}" for layer, route, why in rows)
    if get_parallel().tp_rank == 0:
        logger.info("AMD layers: routes for %s, run on %s\n%s", machine.target.name, machine.device_name, table)


def _is_due(site: Site) -> bool:
    """Whether any prompt reaches our op there. Decode is left out, since speculative decoding may never use it."""
    return PREFILL_PHASE in site.phases and not site.optional and all(route != "stock" for route, _ in _routes(site))


def _rank_report() -> dict[str, Any]:
    machine, parallel = Machine.detect(), get_parallel()
    routes = [
        {
            "op": op.name,
            "route": route,
            "calls": count.calls,
            "why": count.why,
            "fallback": not op.is_planned(route),
            "copies": route in op.routes and op.routes[route].copies,
        }
        for op in all_ops().values()
        for route, count in op.counts.items()
    ]
    return {
        "tp_rank": parallel.tp_rank,
        "target": machine.target.name,
        "hardware": machine.hardware.name,
        "device": machine.device_name,
        "hooks": sorted(settings().hooks),
        "attention_backend": _backends[0],
        "allocated_bytes": torch.cuda.memory_allocated() if machine.hardware.is_gpu else None,
        "planned": {op.name: sorted(op.planned) for op in all_ops().values() if op.planned},
        "due": sorted(_due),
        "sites": msgspec.to_builtins(_sites),
        "routes": routes,
    }


def add_routes(reply: Any, scheduler: Any, request: Any) -> None:
    """Follows `Scheduler.get_internal_state`, which every rank of a group runs, though only its first one answers."""
    ranks = gathered(_rank_report(), get_parallel().attn_tp_group)
    reply.internal_state["amd_layers"] = {"format": 1, "ranks": ranks}
