"""A model on one rank: its sites, and the headline sizes that name its plan."""

from dataclasses import dataclass, field
from typing import Any

from ..errors import UserError, suggest
from .config_file import read_config
from .sites import Site

_DTYPES = {"half": "float16", "float16": "float16", "bfloat16": "bfloat16", "float": "float32", "float32": "float32"}
_KV_DTYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")


@dataclass(frozen=True)
class ModelShapes:
    """Stored in plans, so a field can be neither changed nor removed, and a new one needs a default."""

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
        config = read_config(model, revision) | (overrides or {})
        return cls.of(config, model, tp_size, dtype, kv_dtype, quantization)

    @classmethod
    def of(
        cls, outer: dict[str, Any], model: str, tp_size: int, dtype: str, kv_dtype: str, quantization: str | None
    ) -> "ModelShapes":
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
        if not heads_split(q_heads, kv_heads, tp_size):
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


@dataclass(frozen=True)
class Model:
    shapes: ModelShapes
    sites: list[Site] = field(default_factory=list)
    huge_pool: bool = False
    """Whether a layer's KV pool may be of the size for which Triton compiles other code on AMD."""
    bare_shapes: ModelShapes | None = None
    """From config.json without the defaults that it leaves out. A stored plan may be named after these."""
    is_encoder: bool = False
    """Whether it embeds or classifies a prompt whose tokens also attend to the ones after them."""


def heads_split(q_heads: int, kv_heads: int, tp_size: int) -> bool:
    return tp_size >= 1 and not q_heads % tp_size and not max(kv_heads, tp_size) % min(kv_heads, tp_size)


def check_dtypes(dtype: str, kv_dtype: str) -> None:
    _served_dtype(dtype.lower(), {})
    _kv_dtype(kv_dtype.lower())


def _quantization(config: dict[str, Any]) -> tuple[str | None, list[int] | None]:
    """The method, which is "fp8" for whatever our FP8 layers take, and the block that one scale covers."""
    method, block = config.get("quant_method"), config.get("weight_block_size")
    if method == "compressed-tensors" and config.get("format") == "float-quantized":
        group: dict[str, Any] = next(filter(None, (config.get("config_groups") or {}).values()), {})
        if group.get("input_activations"):
            method, block = "fp8", (group.get("weights") or {}).get("block_structure")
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
