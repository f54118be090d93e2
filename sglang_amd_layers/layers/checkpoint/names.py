"""What the words of a tensor's or a module's name say, in a checkpoint and in SGLang alike."""

import re
from collections.abc import Mapping, Sequence

TEXT, TOWER, MTP = "text", "tower", "mtp"
_TOWER = re.compile(r"vision|visual|audio|multi_modal|(^|\.)(vpm|resampler|mlp_AR)\.")
_MTP = re.compile(r"(^|\.)mtp[._]")
_LAYER = re.compile(r"(?:^|\.)(?:layers|layer|h|blocks)\.(\d+)\.")

# The projections that SGLang runs as one, in the order of their shards.
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
}
# SGLang's shard, which is also Mixtral's name -> what most checkpoints call that projection of an expert
EXPERT_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def section_of(name: str) -> str:
    """A tower reads images or sound. MTP layers predict further tokens, for speculation."""
    return TOWER if _TOWER.search(name) else MTP if _MTP.search(name) else TEXT


def layer_number(name: str) -> int | None:
    found = _LAYER.search(name)
    return int(found[1]) if found else None


def parts_of(path: str, more: Mapping[str, Sequence[str]]) -> list[str]:
    """The layers that a fused one is made of, or else the layer itself. `more` has a model's own fusions."""
    leaf = path.rpartition(".")[2]
    return [path.removesuffix(leaf) + part for part in more.get(leaf) or FUSED.get(leaf) or [leaf]]


def expert_names(prefix: str, count: int) -> dict[str, list[str]]:
    """By shard, what a checkpoint would call the projections of these experts."""
    is_mixtral = "block_sparse_moe" in prefix
    return {
        shard: [f"{prefix}.{expert}.{shard if is_mixtral else name}" for expert in range(count)]
        for shard, name in EXPERT_PROJECTIONS.items()
    }
