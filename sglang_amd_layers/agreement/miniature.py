"""Shrinks a config: few layers but one of each kind, few heads and experts, and lengths that a short prompt crosses.

It works on the keys of config.json, since SGLang reads some that transformers does not. Flags, scales, activations and
the sizes of heads stay as they are.
"""

import copy
import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

Config = dict[str, Any]

VOCABULARY = 320
# The ids above these stand for the config's special tokens.
PLAIN_TOKENS = range(4, 280)
CONTEXT = 160

_TEXT = ("text_config", "llm_config")
_TOWER = re.compile(r"(vision|audio|sound)_config")
_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth", "num_layers_per_stack")
HIDDEN = ("hidden_size", "n_embd", "d_model")
HEADS = ("num_attention_heads", "n_head", "n_heads")
CONTEXTS = ("max_position_embeddings", "n_positions", "max_seq_len", "model_max_length")
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_WINDOWS = re.compile(r"sliding_window(_size)?|attention_chunk_size|floor_scale|log_scaling_n_floor|rel_extent")
_WIDTHS = re.compile(
    r".*intermediate_size(_mlp)?|(expert_)?ffn_hidden_size|ffn_dim|n_inner|share_expert_dim|block_ff_dim"
)
_KV_HEADS = re.compile(r"(swa_)?num_(global_)?key_value_heads|kv_n_heads|num_attention_groups")
_MORE_HEADS = ("swa_num_attention_heads", "num_sliding_attention_heads", "num_attention_heads_per_layer")
# These must keep their ratio to the hidden size.
_WITH_HIDDEN = re.compile(
    r"mamba_(n|num)_heads|mamba_d_ssm|word_embed_proj_dim|ple_embed_dim|block_dim|conv_dim(_out)?"
)
_TOKEN = re.compile(r".*_token_(ids?|index)")
_CEILINGS = {
    r"(moe_)?num_(local_)?experts|n_routed_experts": 8,
    r"num_experts_per_tok(en)?|experts_per_token|moe_(k|topk|top_k)|top_k_experts|topk_group": 2,
    r"n_group|num_expert_group|zero_expert_num|linear_num_value_heads": 4,
    r"linear_num_(key_)?heads|(mamba_)?n_groups": 2,
    r"(unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"ngram_vocab_size_base": 1024,
    r"(mamba_)?chunk_size": 32,
    # Triton's interpreter takes a step for each small block of a recurrent state.
    r"linear_(key|value)_head_dim|(ssm_)?state_size|mamba_d_state": 16,
}
# The layer of this number differs from those before it.
_FIRST_OF_A_KIND = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
_PERIODS = ("decoder_sparse_step", "moe_layer_interval", "moe_layer_freq")
# Lists of layers' numbers, and the number that each gives the first layer.
_NUMBERED = {
    "mlp_only_layers": 0, "moe_layers": 0, "full_attn_idxs": 0, "cross_attention_layers": 0, "local_layer_ids": 0,
    "per_layer_config": 0, "kda_layers": 1, "full_attn_layers": 1, "ple_layer_ids": 1,
}  # fmt: skip
_PER_LAYER = re.compile(r".*(layer|pattern|types|limits|intermediate_size|experts|topk).*")


def text_of(config: Config) -> Config:
    return next((config[name] for name in _TEXT if isinstance(config.get(name), dict)), config)


def parsed(config: Config) -> Any:
    """By transformers' own class, whichever one SGLang has registered in its place."""
    import transformers
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    # As AutoConfig does.
    is_ministral = config["model_type"] == "mistral" and "layer_types" in config
    kind = getattr(transformers, CONFIG_MAPPING_NAMES["ministral" if is_ministral else config["model_type"]])
    return kind.from_dict(kind._decode_special_floats(copy.deepcopy(config)))


def as_parsed(config: Config) -> Config:
    """With every default filled in."""
    return json.loads(parsed(config).to_json_string(use_diff=False))


def _entries(config: Config) -> Iterator[tuple[Config, str]]:
    """Each key at any depth, with the dict that holds it."""
    for key, value in list(config.items()):
        yield config, key
        if isinstance(value, dict) and not _TOWER.fullmatch(key):
            yield from _entries(value)


def _numbers(value: Any) -> list[int]:
    return [one for one in (value if isinstance(value, list) else [value]) if type(one) is int and one > 0]


def _change(config: Config, keys: re.Pattern[str] | str, shrink: Callable[[int], int]) -> None:
    def shrunk(value: Any) -> Any:
        return list(map(shrunk, value)) if isinstance(value, list) else shrink(value) if _numbers(value) else value

    for holder, key in _entries(config):
        if re.fullmatch(keys, key):
            holder[key] = shrunk(holder[key])


def _distinct(config: Config, keys: re.Pattern[str] | str) -> list[int]:
    return sorted({one for holder, key in _entries(config) if re.fullmatch(keys, key) for one in _numbers(holder[key])})


def lengths_in(config: Config) -> dict[str, int]:
    """By key, those past which a model's arithmetic changes, and that are inside its context."""
    text = text_of(config)
    longest = first_of(text, CONTEXTS) or math.inf
    keys = [key for _, key in _entries(text) if _WINDOWS.fullmatch(key) or key == _ORIGINAL_LENGTH]
    is_unused = text.get("use_sliding_window") is False
    lengths = {key: length for key in keys for length in _distinct(text, key) if length < longest}
    return {key: length for key, length in lengths.items() if not (is_unused and key == "sliding_window")}


def first_of(config: Config, keys: tuple[str, ...]) -> int | None:
    return next((config[key] for key in keys if _numbers(config.get(key))), None)


def _fill_in(config: Config, defaults: Config) -> None:
    """A size that the file leaves to transformers' default must be shrunk too."""
    sizes = "|".join([*_LAYERS, *HIDDEN, *HEADS, *CONTEXTS, *_CEILINGS, "num_key_value_heads", "sliding_window"])
    for key, value in defaults.items():
        is_size = re.fullmatch(sizes, key) or _WIDTHS.fullmatch(key) or _WITH_HIDDEN.fullmatch(key)
        if (is_size or _TOKEN.fullmatch(key)) and _numbers(value):
            config.setdefault(key, value)
        elif key in _TEXT and value:
            # Older files have the language model's keys at the top.
            if not first_of(config, HIDDEN):
                config.setdefault(key, value)
            _fill_in(text_of(config), value)


def _is_per_layer(key: str, value: Any, layers: int) -> bool:
    """Some lists go on past the last layer, for those that predict further tokens."""
    is_list = isinstance(value, list) or key == "hybrid_override_pattern"
    return is_list and len(value) >= layers and key not in _NUMBERED and bool(_PER_LAYER.fullmatch(key))


def _layers_to_keep(text: Config, layers: int) -> int:
    """The shortest run from the first layer that has every kind. Every rule that goes by number then still holds."""
    columns = [holder[key] for holder, key in _entries(text) if _is_per_layer(key, holder[key], layers)]
    for holder, key in _entries(text):
        if key in _NUMBERED:
            listed = {int(number) - _NUMBERED[key] for number in holder[key] or ()}
            columns.append([layer in listed for layer in range(layers)])
    kinds = [str([column[layer] for column in columns]) for layer in range(layers)]
    firsts = [number for key in (*_FIRST_OF_A_KIND, *_PERIODS) for number in _numbers(text.get(key))]
    return min(layers, 1 + max(1, *map(kinds.index, kinds), *firsts))


def _shrink_layers(text: Config, filled: Config) -> None:
    layers = first_of(filled, _LAYERS) or len(filled.get("layers_block_type", ()))
    if not layers:
        raise ValueError("it has no layers of its own")
    kept = _layers_to_keep(filled, layers)
    if filled.get("full_attention_interval", 0) > 2:
        # The layers between two full ones are alike, and slow to interpret.
        kept, text["full_attention_interval"] = 2, 2
        text["layer_types"] = ["linear_attention", "full_attention"]
    if filled.get("num_kv_shared_layers"):
        if 2 * kept >= layers:
            return
        text["num_kv_shared_layers"], kept = kept, 2 * kept
    for holder, key in list(_entries(text)):
        value = holder[key]
        if key in _NUMBERED and value:
            numbers = [number for number in value if int(number) - _NUMBERED[key] < kept]
            holder[key] = {number: value[number] for number in numbers} if isinstance(value, dict) else numbers
        elif _is_per_layer(key, value, layers):
            holder[key] = value[:kept]
    _change(text, "|".join(_LAYERS), lambda count: kept)
    _change(text, "moe_layer_end_index", lambda last: min(last, kept - 1))
    if cycles := text.get("H_cycles"):
        text["num_hidden_layers"] = kept * cycles * (text["L_cycles"] + 1)


def _shrink_widths(text: Config) -> None:
    hidden, heads = first_of(text, HIDDEN), first_of(text, HEADS)
    assert hidden, "the config has no hidden size"
    kv_heads = _distinct(text, _KV_HEADS)
    few_heads = min(heads, 2 if kv_heads in ([], [heads]) else 4) if heads else 0
    # With the same width for each head, a head's size stays as it is whether the config gives it or not.
    narrow = hidden // heads * few_heads if heads and hidden % heads == 0 else 0
    if not heads:
        narrow = min(hidden, 2 * text.get("head_dim", 16))
    elif not narrow or ("kv_lora_rank" in text and narrow % 128):
        # Some kernels that go with MLA take whole blocks.
        narrow = 256

    def kv_count(count: int) -> int:
        return few_heads if count == heads else 1 if count < kv_heads[-1] else min(count, 2)

    widths = _distinct(text, _WIDTHS)

    def width(size: int) -> int:
        # Sizes that differ still do, so that it shows if SGLang reads the wrong one.
        return size // hidden * narrow if size in (2 * hidden, 4 * hidden) else 96 + 64 * widths.index(size)

    def in_proportion(size: int) -> int:
        return max(2, size * narrow // hidden)

    _change(text, _KV_HEADS, kv_count)
    _change(text, "|".join([*HEADS, *_MORE_HEADS]), lambda count: few_heads if count == heads else 2 * few_heads)
    _change(text, _WIDTHS, width)
    _change(text, _WITH_HIDDEN, in_proportion)
    _change(text, "num_heads", in_proportion)
    _change(text, "|".join(HIDDEN), lambda size: narrow)


def _shrink_lengths(text: Config, filled: Config) -> None:
    longest = first_of(filled, CONTEXTS) or math.inf
    context = CONTEXT
    if originals := _distinct(filled, _ORIGINAL_LENGTH):
        # The ratio of the two sets the scale of some kinds of RoPE.
        ratio = max(1, longest / originals[0])
        # LongRoPE is served only up to its original length.
        original = CONTEXT if "long_factor" in str(filled) else max(32, math.ceil(CONTEXT / ratio))
        context = round(original * ratio)
        for name in ("rope_parameters", "rope_scaling"):
            if filled.get(name) and not text.get("rope_parameters") and not text.get("rope_scaling"):
                text[name] = copy.deepcopy(filled[name])
        _change(text, _ORIGINAL_LENGTH, lambda length: round(length * original / originals[0]))
    windows = _distinct(text, _WINDOWS)
    _change(text, _WINDOWS, lambda size: context if size >= longest else min(size, 12 + 8 * windows.index(size)))
    if filled["model_type"] == "llama4_text" and filled["attention_chunk_size"]:
        # It is served only up to that.
        text["attention_chunk_size"] = CONTEXT
    _change(text, "|".join(CONTEXTS), lambda length: context)


def miniature(config: Config) -> Config:
    small, filled = copy.deepcopy(config), as_parsed(config)
    for holder, key in list(_entries(small)):
        if key in ("quantization_config", "compression_config", "auto_map"):
            del holder[key]
        elif key.endswith("dtype") and holder[key]:
            holder[key] = "float32"
    _fill_in(small, filled)
    text = text_of(small)
    repeated = [key for key, value in text.items() if small.get(key) == value]
    _shrink_layers(text, text_of(filled))
    _shrink_widths(text)
    _shrink_lengths(text, text_of(filled))
    for keys, ceiling in _CEILINGS.items():
        _change(text, keys, lambda count, ceiling=ceiling: min(count, ceiling))  # type: ignore[misc]
    small |= {key: text[key] for key in repeated}
    special = [token for token in _distinct(small, _TOKEN) if token >= PLAIN_TOKENS.start]
    _change(small, _TOKEN, lambda token: PLAIN_TOKENS.stop + special.index(token) if token in special else token)
    for tower in (small[key] for key in small if _TOWER.fullmatch(key) and small[key]):
        # It is built, but gets no weights and never runs.
        _change(tower, "|".join(_LAYERS), lambda count: min(count, 2))
        if tower.get("layer_types"):
            tower["layer_types"] = tower["layer_types"][:2]
    text["dtype"] = small["dtype"] = "float32"
    return small
