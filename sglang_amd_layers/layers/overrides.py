"""Every override, and the one list of a model's sites."""

from ..sites import Site, merged, under_hook
from . import (
    attention,
    experts,
    fp8,
    int_linear,
    linear,
    linear_attention,
    norm,
    qk_rope,
    router,
    stand_in_sites,
    unrouted,
)
from .override import Built

# In the order of the start-up table and of `explain`.
OVERRIDES = (
    norm.OVERRIDE,
    linear.OVERRIDE,
    fp8.OVERRIDE,
    int_linear.OVERRIDE,
    router.OVERRIDE,
    experts.OVERRIDE,
    linear.HEAD_OVERRIDE,
    stand_in_sites.OVERRIDE,
    qk_rope.OVERRIDE,
    attention.OVERRIDE,
    linear_attention.OVERRIDE,
)


def sites_of(built: Built) -> list[Site]:
    ours = [site for override in OVERRIDES for site in under_hook(override.name, override.sites(built))]
    return merged([*ours, *unrouted.sites(built)])
