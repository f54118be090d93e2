"""Every override, and the one list of a model's sites."""

from dataclasses import replace
from itertools import chain

from ..models.sites import Site, merged, under_hook
from . import linear, norm, sampler, stand_in_sites, unrouted
from .attention import backend, linear_attention, qk_rope
from .base import BuiltModel, Override
from .gguf import loading as gguf
from .moe import experts, router
from .quantization import fp8, int_linear
from .speculation import draft

# In the order of the start-up table and of `explain`.
OVERRIDES = (
    norm.OVERRIDE,
    linear.OVERRIDE,
    fp8.OVERRIDE,
    # With this switch off a GGUF file is still read, but its layers are built in 16 bits.
    replace(int_linear.OVERRIDE, sites=lambda built: chain(gguf.sites(built), int_linear.sites(built))),
    router.OVERRIDE,
    experts.OVERRIDE,
    linear.HEAD_OVERRIDE,
    stand_in_sites.OVERRIDE,
    qk_rope.OVERRIDE,
    backend.OVERRIDE,
    linear_attention.OVERRIDE,
    sampler.OVERRIDE,
    draft.OVERRIDE,
    # `plugin.step_graphs` makes no calls of its own.
    Override("step_graphs", lambda built: ()),
)


def sites_of(built: BuiltModel) -> list[Site]:
    ours = [site for override in OVERRIDES for site in under_hook(override.name, override.sites(built))]
    return merged([*ours, *unrouted.sites(built)])
