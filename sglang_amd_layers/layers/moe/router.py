"""SGLang's choice of experts, routed. On ROCm its own needs sgl_kernel for softmax, and torch.compile for groups."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.layers.moe import topk
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from torch import Tensor

from ...hardware.machine import Machine
from ...models.sites import Site
from ...ops.gates import goes_to_aiter, no_aiter, only_aiter_refusal
from ...ops.moe.router import ROUTER, SCORINGS, choose_experts
from ...utils.layout import dtype_name
from ..base import AROUND, LAYERS, BuiltModel, Hook, Override, child_of

_NAME = "MoE router"


def _machine_reason(machine: Machine) -> str | None:
    if machine.target.family == "NVIDIA":
        return "SGLang has routers for NVIDIA GPUs"
    is_forced = topk._use_aiter and no_aiter(machine)  # By the user, on a GPU for which we have no check of it.
    is_chosen = machine.is_rocm and goes_to_aiter(ROUTER.name, machine)
    return "AITER has routers of its own" if is_forced or is_chosen else None


def _is_the_models_own(config: Any) -> bool:
    return bool(config.custom_routing_function) or config.scoring_func not in SCORINGS


def _stock_reason(config: Any) -> str | None:
    if _is_the_models_own(config):
        return "the model has a router of its own"
    return "the shared experts are among the routed ones" if config.num_shared_topk_slots else None


def _options(config: Any) -> dict[str, Any]:
    top_k = config.top_k - config.num_shared_topk_slots
    options = {"top_k": top_k, "scoring": config.scoring_func, "renormalize": bool(config.renormalize)}
    if not config.use_grouped_topk:
        return options
    # With groups and a bias SGLang takes the sigmoid, and models leave `scoring_func` at its default.
    scoring = config.scoring_func if config.correction_bias is None else "sigmoid"
    return options | {"scoring": scoring, "groups": config.num_expert_group, "kept_groups": config.topk_group}


def select_experts(
    stock: Callable[..., Any], hidden_states: Tensor, router_logits: Tensor, topk_config: Any, **more: Any
) -> Any:
    """Ours goes in as a model's own router would, so SGLang still scales, maps, masks and records the choice."""

    def choose(gating_output: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
        return choose_experts(gating_output, bias=topk_config.correction_bias, **_options(topk_config))

    has_token_bias = more.get("dynamic_expert_bias") is not None
    if why := "each token has a bias of its own" if has_token_bias else _stock_reason(topk_config):
        ROUTER.count_stock(why)
        return stock(hidden_states, router_logits, topk_config, **more)
    # Beside AITER a model may count on its router for routed_scaling_factor, without asking for that.
    scales = topk.is_routed_scaling_factor_fused_in_topk(topk_config)
    ours = replace(
        topk_config,
        use_grouped_topk=False,
        custom_routing_function=choose,
        apply_routed_scaling_factor_on_output=scales,
    )
    return stock(hidden_states, router_logits, ours, **more)


def _refusal(config: Any, machine: Machine) -> str | None:
    if not config.num_shared_topk_slots or _is_the_models_own(config):
        return None
    fix = "Pass --disable-shared-experts-fusion, and leave --enforce-shared-experts-fusion out."
    return only_aiter_refusal("routers, which also choose its shared experts,", ROUTER.name, machine, fix)


def sites(built: BuiltModel) -> Iterator[Site]:
    any_experts = next((named.module for named in built.modules(FusedMoE)), None)
    for named in built.modules(topk.TopK):
        config = named.module.topk_config
        why, refusal = _machine_reason(built.machine) or _stock_reason(config), _refusal(config, built.machine)
        calls_aiter = built.machine.is_rocm and not no_aiter(built.machine) and not _is_the_models_own(config)
        if why and not calls_aiter:
            yield Site(_NAME, ROUTER.name, stock=why)
            continue
        # Some models keep their experts apart from the router.
        bias, experts = config.correction_bias, child_of(named.parent, FusedMoE) or any_experts
        count = len(bias) if bias is not None else getattr(experts, "num_global_routed_experts", config.top_k)
        facts = {"dtype": built.dtype, "experts": count, **_options(config)}
        facts["bias_dtype"] = None if bias is None else dtype_name(bias.dtype)
        # A module does not show whether its gate gives logits in float32.
        for dtype in dict.fromkeys([built.dtype, dtype_name(torch.float32)]):
            yield Site(
                _NAME, ROUTER.name, facts | {"logits_dtype": dtype}, stock=why, optional=True, refusal=refusal,
                calls_aiter=calls_aiter,
            )  # fmt: skip


def hooks(machine: Machine) -> list[Hook]:
    return [] if _machine_reason(machine) else [Hook(f"{LAYERS}.moe.topk.select_experts", AROUND, select_experts)]


OVERRIDE = Override("router", sites, hooks)
