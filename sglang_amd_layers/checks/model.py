"""The shapes of a model's layers on one rank, read from its config.json alone."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import UserError, suggest

_DTYPES = {"half": "float16", "float16": "float16", "bfloat16": "bfloat16", "float": "float32", "float32": "float32"}
_KV_DTYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")


@dataclass(frozen=True)
class ModelShapes:
    hidden: int
    intermediate: int
    q_heads: int
    kv_heads: int
    head: int
    vocab: int
    dtype: str = "bfloat16"
    kv_dtype: str = "auto"
    activation: str = "silu"
    qk_norm: bool = False
    gemma_norms: bool = False
    window: int = 0
    logit_cap: float = 0.0
    sinks: bool = False
    quantization: str | None = None
    fp8_blocks: bool = False
    moe: bool = False
    mla: bool = False

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """Each weight as (N, K)."""
        attention = {
            "qkv_proj": ((self.q_heads + 2 * self.kv_heads) * self.head, self.hidden),
            "o_proj": (self.hidden, self.q_heads * self.head),
        }
        mlp = {"gate_up_proj": (2 * self.intermediate, self.hidden), "down_proj": (self.hidden, self.intermediate)}
        return ({} if self.mla else attention) | ({} if self.moe else mlp)

    @classmethod
    def load(
        cls, model: str, tp_size: int = 1, dtype: str = "auto", kv_dtype: str = "auto", quantization: str | None = None,
        revision: str | None = None, overrides: dict[str, Any] | None = None,
    ) -> "ModelShapes":  # fmt: skip
        """`model` is a folder, a config.json or a name on the Hugging Face Hub. The rest are SGLang's flags."""
        outer = read_config(model, revision) | (overrides or {})
        nested = outer.get("text_config")
        config = {
            key: value
            for key, value in (outer | (nested if isinstance(nested, dict) else {})).items()
            if value is not None
        }

        def size(name: str, default: int | None = None) -> int:
            value = config.get(name, default)
            if not isinstance(value, int) or value < 1:
                raise UserError(f"The config of {model} needs a positive whole number for `{name}`, not {value!r}.")
            return value

        hidden, q_heads = size("hidden_size"), size("num_attention_heads")
        kv_heads = size("num_key_value_heads", q_heads)
        if tp_size < 1 or q_heads % tp_size or max(kv_heads, tp_size) % min(kv_heads, tp_size):
            raise UserError(
                f"{q_heads} query and {kv_heads} KV heads cannot be split over {tp_size} ranks. Choose a divisor."
            )
        family = str(config.get("model_type", ""))
        activation = str(config.get("hidden_activation") or config.get("hidden_act", "silu"))
        windowed = config.get("use_sliding_window", True) and "sliding_attention" in config.get(
            "layer_types", ["sliding_attention"]
        )
        method, block = _quantization(config.get("quantization_config") or {"quant_method": quantization})
        return cls(
            hidden=hidden,
            intermediate=size("intermediate_size", 4 * hidden) // tp_size,
            q_heads=q_heads // tp_size,
            kv_heads=max(1, kv_heads // tp_size),
            head=size("head_dim", hidden // q_heads),
            # SGLang pads the vocabulary to a multiple of 64.
            vocab=-(-size("vocab_size") // 64) * 64 // tp_size,
            dtype=_served_dtype(dtype.lower(), config),
            kv_dtype=_kv_dtype(kv_dtype.lower()),
            activation="gelu" if activation == "gelu" else "gelu_tanh" if "gelu" in activation else "silu",
            qk_norm=family.startswith("qwen3"),
            gemma_norms=family.startswith("gemma"),
            window=size("sliding_window") if windowed and config.get("sliding_window") else 0,
            logit_cap=float(config.get("attn_logit_softcapping", 0)),
            sinks=family == "gpt_oss",
            quantization=method,
            fp8_blocks=bool(block),
            moe=any(config.get(name) for name in ("num_experts", "num_local_experts", "n_routed_experts")),
            mla="kv_lora_rank" in config,
        )


FALLBACK_SHAPES = ModelShapes(
    hidden=1024, intermediate=3072, q_heads=16, kv_heads=4, head=128, vocab=8192, qk_norm=True
)


def _quantization(config: dict[str, Any]) -> tuple[str | None, list[int] | None]:
    """The method, which is "fp8" for whatever our FP8 layers take, and the block that one scale covers."""
    method, block = config.get("quant_method"), config.get("weight_block_size")
    if method == "compressed-tensors" and config.get("format") == "float-quantized":
        group: dict[str, Any] = next(iter(config.get("config_groups", {}).values()), {})
        if group.get("input_activations"):
            method, block = "fp8", group.get("weights", {}).get("block_structure")
    return f"{method} in {block} blocks" if block not in (None, [128, 128]) else method, block


def _served_dtype(asked: str, config: dict[str, Any]) -> str:
    if asked in _DTYPES:
        return _DTYPES[asked]
    if asked != "auto":
        raise UserError(f"Unknown dtype {asked!r}. {suggest(asked, ['auto', *_DTYPES])}")
    stored = config.get("dtype") or config.get("torch_dtype")
    if stored in ("float16", "bfloat16"):
        return stored
    # SGLang serves a float32 checkpoint in 16 bits.
    return "bfloat16" if str(config.get("model_type")).startswith("gemma") else "float16"


def _kv_dtype(asked: str) -> str:
    if asked not in _KV_DTYPES:
        raise UserError(f"Our kernels do not read a {asked!r} KV cache. {suggest(asked, _KV_DTYPES)}")
    return asked if asked.startswith("fp8") else "auto"


def _config_path(model: str, revision: str | None) -> Path:
    local = Path(model).expanduser()
    if local.exists():
        return local / "config.json" if local.is_dir() else local
    if model.startswith(("/", ".", "~")) or model.endswith(".json"):
        raise UserError(f"{model} does not exist. Pass a model's folder, its config.json, or its name on the Hub.")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model, "config.json", revision=revision)
        return Path(cached if isinstance(cached, str) else hf_hub_download(model, "config.json", revision=revision))
    except Exception as error:  # The Hub's client raises its HTTP library's errors as well as its own.
        raise UserError(
            f"{model} is no local path, and its config.json could not be had from the Hugging Face Hub "
            f"({type(error).__name__}). Check the name, or pass the model's folder."
        ) from error


def read_config(model: str, revision: str | None = None) -> dict[str, Any]:
    path = _config_path(model, revision)
    try:
        if path.stat().st_size > 2**24:
            raise UserError(f"{path} is too large to be a config.json. Pass the model's folder.")
        # From bytes, json works out the encoding and drops a byte-order mark.
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Pass a folder that holds a config.json.") from error
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not valid JSON: {error}. Download the model's config again.") from error
    if not isinstance(config, dict):
        raise UserError(f"{path} must hold one JSON object, as a model's config.json does.")
    return config
