"""Says where each of a checkpoint's tensors is in a GGUF file, and how to undo what the converter did to it."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError
from .config import Config
from .contents import Contents
from .header import Stored
from .rope import FREQUENCIES

_OUTSIDE_THE_LAYERS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_PROJECTIONS = ("gate", "up", "down")
# A name with no ending stands for its weight and its bias. A stack of experts is [experts, N, K].
_IN_A_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_sinks.weight": "self_attn.sinks",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_k_b": "self_attn.kv_b_proj",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in _PROJECTIONS},
    **{f"ffn_{name}_shexp": f"mlp.shared_experts.{name}_proj" for name in _PROJECTIONS},
    **{f"ffn_{name}_exps.weight": f"mlp.experts.{name}_proj" for name in _PROJECTIONS},
    **{f"ffn_{name}_exps.bias": f"mlp.experts.{name}_proj_bias" for name in _PROJECTIONS},
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"nextn.{name}": name for name in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    "nextn.shared_head_norm": "shared_head.norm",
    "nextn.shared_head_head": "shared_head.head",
}
_QWEN3_5 = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in _PROJECTIONS},
}
_QWEN3_5_MTP = {
    "eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "shared_head.norm": "norm",
}  # fmt: skip
_GEMMA = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA4 = _GEMMA | {
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **{f"ffn_{name}_exps.weight": f"experts.{name}_proj" for name in _PROJECTIONS},
}
_SPARSE_BLOCK = {f"ffn_{name}_exps.weight": f"block_sparse_moe.experts.{name}_proj" for name in _PROJECTIONS}
# By model_type.
_OWN_NAMES = {
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
    "gemma3_text": _GEMMA,
    "gemma4_text": _GEMMA4,
    "gpt_oss": {"ffn_gate_inp": "mlp.router"},
    "mixtral": _SPARSE_BLOCK | {"ffn_gate_inp": "block_sparse_moe.gate"},
    "granitemoe": _SPARSE_BLOCK | {"ffn_gate_inp": "block_sparse_moe.router.layer"},
}
_ROTATE_NEIGHBOURS = ("llama", "mistral3", "granitemoe")


class Source(NamedTuple):
    name: str
    """In the file."""
    stored: Stored
    rows: Any = None
    columns: Any = None
    """Arrays: which of the stored ones the checkpoint has, in its order. The entries of a vector count as rows."""
    restore: Callable[..., Tensor] | None = None
    """What else it takes, on floats. Such a tensor cannot stay packed."""
    partner: "Source | None" = None
    """A second argument of `restore`."""

    @property
    def row_axis(self) -> int:
        return max(0, len(self.stored.shape) - 2)

    @property
    def shape(self) -> tuple[int, ...]:
        """Before `restore`."""
        shape, axis = self.stored.shape, self.row_axis
        return shape if self.rows is None else (*shape[:axis], len(self.rows), *shape[axis + 1 :])

    def row_numbers(self) -> Any:
        return np.arange(self.shape[self.row_axis]) if self.rows is None else self.rows

    def undone(self, read: Callable[["Source"], Tensor]) -> Tensor:
        """The checkpoint's tensor. `read` gives a stored one as floats."""
        values = read(self)
        if self.rows is not None:
            values = values.index_select(self.row_axis, torch.as_tensor(self.rows, device=values.device))
        if self.columns is not None:
            values = values[..., self.columns]
        if self.restore is None:
            return values
        return self.restore(values, read(self.partner)) if self.partner else self.restore(values)


def _rows_of(source: Source, count: int, file: Contents) -> Any:
    if (found := source.shape[source.row_axis]) != count:
        raise UserError(
            f"{source.name} has {found} rows, where the sizes in {file.name} give {count}. Convert it again."
        )
    return source.row_numbers()


def _fused_parts(kind: str, config: Config, rows: int) -> dict[str, int]:
    """The rows of each tensor that newer converters join to another."""
    if "linear_num_value_heads" in config and kind in ("attn_qkv_gate", "ssm_beta_alpha", "attn_qkv"):
        gate = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        by_kind = {
            "attn_qkv_gate": {"attn_qkv": max(0, rows - gate), "attn_gate": gate},
            "ssm_beta_alpha": {"ssm_beta": rows // 2, "ssm_alpha": rows // 2},
        }
        return by_kind.get(kind, {})
    if kind == "attn_qkv":
        keys = config["num_key_value_heads"] * config["head_dim"]
        return {"attn_q": max(0, rows - 2 * keys), "attn_k": keys, "attn_v": keys}
    return {"ffn_gate_exps": rows // 2, "ffn_up_exps": rows // 2} if kind == "ffn_gate_up_exps" else {}


def _unfused(kind: str, source: Source, file: Contents, config: Config) -> Iterator[tuple[str, Source]]:
    if not (parts := _fused_parts(kind, config, source.shape[source.row_axis])):
        yield kind, source
        return
    rows = np.split(_rows_of(source, sum(parts.values()), file), np.cumsum(list(parts.values()))[:-1])
    yield from ((name, source._replace(rows=own)) for name, own in zip(parts, rows, strict=True))


def _by_key_heads(indices: Any, config: Config) -> Any:
    """The converter puts the first value head of every key head first, then the second of each, and so on."""
    keys = config["linear_num_key_heads"]
    return indices.reshape(config["linear_num_value_heads"] // keys, keys, -1).swapaxes(0, 1).ravel()


def _undo_the_delta_net(kind: str, source: Source, file: Contents, config: Config) -> Source:
    heads, key_heads = config["linear_num_value_heads"], config["linear_num_key_heads"]
    values, keys = heads * config["linear_value_head_dim"], 2 * key_heads * config["linear_key_head_dim"]
    if heads % key_heads or not values or (kind == "ssm_out" and source.shape[-1] != values):
        raise UserError(f"{source.name} does not suit the heads that {file.name} gives. Convert it again.")
    if kind == "ssm_out":
        return source._replace(columns=_by_key_heads(np.arange(values), config))
    if kind in ("attn_qkv", "ssm_conv1d"):
        rows = _rows_of(source, keys + values, file)
        rows = np.concatenate([rows[:keys], _by_key_heads(rows[keys:], config)])
    else:
        rows = _by_key_heads(_rows_of(source, values if kind == "attn_gate" else heads, file), config)
    restore = {"ssm_a": lambda decay: decay.float().neg().log(), "ssm_conv1d": lambda taps: taps[:, None]}.get(kind)
    return source._replace(rows=rows, restore=restore)


def _joined_per_head(keys: Tensor, values: Tensor) -> Tensor:
    return torch.cat([keys.mT.float(), values.float()], 1).flatten(0, 1)


def _undo(kind: str, source: Source, file: Contents, config: Config) -> Source:
    is_qwen3_5 = file.architecture.startswith("qwen35")
    if "norm" in kind and kind != "ssm_norm" and (is_qwen3_5 or file.architecture == "gemma3"):
        return source._replace(restore=lambda gain: gain.float() - 1)
    if kind in ("attn_q", "attn_k") and file.architecture in _ROTATE_NEIGHBOURS:
        heads, size = config["num_attention_heads" if kind == "attn_q" else "num_key_value_heads"], config["head_dim"]
        rows = _rows_of(source, heads * (size - size % 2), file)
        return source._replace(rows=rows.reshape(heads, -1, 2).swapaxes(1, 2).ravel())
    if is_qwen3_5 and kind != "ssm_norm" and (kind.startswith("ssm_") or kind in ("attn_qkv", "attn_gate")):
        return _undo_the_delta_net(kind, source, file, config)
    if kind == "ffn_gate_inp_shexp":
        return source._replace(restore=lambda weight: weight.reshape(1, -1))
    if kind == "attn_k_b":
        name = source.name.replace("k_b", "v_b")
        values = file.tensors.get(name)
        if not values or len(source.shape) != 3 or values.shape[::2] != source.shape[:2]:
            raise UserError(f"{file.name} has no {name} that suits {source.name}. Convert it again.")
        return source._replace(restore=_joined_per_head, partner=Source(name, values))
    return source


def _checkpoints_name(layer: int | None, kind: str, ending: str, config: Config) -> str | None:
    names = _OUTSIDE_THE_LAYERS if layer is None else _IN_A_LAYER | _OWN_NAMES.get(config["model_type"], {})
    name = names.get(kind + ending) or (names[kind] + ending if kind in names else None)
    if name is None or layer is None:
        return name
    past_the_last = layer - config["num_hidden_layers"]
    if past_the_last < 0 or "mtp_num_hidden_layers" not in config:
        return f"model.layers.{layer}.{name}"
    own = _QWEN3_5_MTP.get(name.removesuffix(ending))
    return f"mtp.{own}{ending}" if own else f"mtp.layers.{past_the_last}.{name}"


def sources_of(file: Contents, config: Config) -> dict[str, Source]:
    """By the checkpoint's names."""
    found: dict[str, Source] = {}
    for name, stored in file.tensors.items():
        if name == FREQUENCIES or (name.endswith("attn_v_b.weight") and name.replace("v_b", "k_b") in file.tensors):
            continue
        words = re.fullmatch(r"(?:blk\.([0-9]{1,4})\.)?(.+?)(\.weight|\.bias|\.scale|)", name, re.DOTALL)
        assert words
        layer = None if words[1] is None else int(words[1])
        for kind, source in _unfused(words[2], Source(name, stored), file, config):
            own = _checkpoints_name(layer, kind, words[3], config)
            if own is None or own in found or (layer or 0) >= file.own("block_count"):
                raise UserError(
                    f"Nothing in the model reads {name} of {file.name}. Use the model's safetensors checkpoint."
                )
            found[own] = _undo(kind, source, file, config)
    return found
