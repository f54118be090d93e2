"""The quantization config of a GGUF file, which gives each of SGLang's layers the method for its tensors."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.layers.linear import LinearBase, QKVParallelLinear
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.quantization import unquant
from sglang.srt.layers.quantization.base_config import QuantizationConfig
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from sglang.srt.runtime_context import get_spec

from ...errors import UserError
from ...gguf_file.repack import format_of
from ...gguf_file.tensors import Source
from ...gguf_file.weights import WeightFile
from ...settings import STOCK, settings
from ..checkpoint import names
from ..checkpoint.files import draft_names
from ..checkpoint.headers import Header, Headers
from ..drafting import has_cheap_draft
from ..linear import has_adapters
from .experts import GgufExperts
from .linear import GgufLinear

EMBEDDING, HEAD, PER_LAYER = "model.embed_tokens", "lm_head", "model.embed_tokens_per_layer"
# These are small, and code other than their method reads their weights.
_IN_16_BITS = ("in_proj_ba", "kv_b_proj", "conv1d", "gate", "router", "proj", "layer", "shared_expert_gate")
_GEMMA_TABLES = {
    "gemma3_text": "gemma3_causal.Gemma3TextScaledWordEmbedding",
    "gemma4_text": "gemma4_causal.Gemma4TextScaledWordEmbedding",
}


class GgufConfig(QuantizationConfig):
    """Not SGLang's class, nor its name: some models change what they compute when they meet either."""

    def __init__(self, model_config: Any, download_dir: str | None) -> None:
        super().__init__()
        self.file, self.text = WeightFile(model_config.model_path, download_dir), model_config.hf_text_config
        tensors = {name: Header(source.stored.type, source.shape) for name, source in self.file.sources.items()}
        self.headers = Headers(tensors, draft_names(model_config, tensors))
        self.is_mtp_draft = model_config.is_draft_model and model_config.hf_config.architectures[0].endswith(
            ("MTP", "NextN")
        )
        self.expert_count = self.file.contents.own("expert_count", int, 0)
        self.taken: set[str] = set()
        """The tensors that a layer reads for itself."""

    def __deepcopy__(self, memo: Any) -> "GgufConfig":
        return self

    def get_name(self) -> str:
        return "amd_layers_file"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "GgufConfig":
        raise TypeError("It is made from a GGUF file's header.")

    def get_scaled_act_names(self) -> list[str]:
        return []

    def can_fuse_shared_expert(self) -> bool:
        return False

    def _packed(self, layers: list[str], may_lack_rows: bool = False) -> GgufLinear | None:
        """None where any of them is in floats, and then all are."""
        stored = [f"{layer}.weight" for layer in layers]
        sources: list[Source] = [self.file.sources[name] for name in stored if name in self.file.sources]
        stays_packed = (not one.restore and format_of(one.stored.type, one.columns) for one in sources)
        if "int" not in settings().hooks or not 0 < len(sources) == len(stored) or not all(stays_packed):
            return None
        self.taken.update(stored)
        return GgufLinear(self, sources, may_lack_rows)

    def _linear_method(self, layer: Any, prefix: str) -> GgufLinear | None:
        if prefix.rpartition(".")[2] in _IN_16_BITS:
            return None
        layers, parts = self.headers.layers_of(prefix, {}), names.parts_of(prefix, {})
        if len(layers) == len(parts):
            return self._packed(layers)
        if self.text.model_type == "gemma4_text" and isinstance(layer, QKVParallelLinear) and layers:
            # Its last layers read the keys and values of earlier ones, and in some others the values are the keys.
            if (names.layer_number(prefix) or 0) >= self.text.num_hidden_layers - self.text.num_kv_shared_layers:
                return self._packed(layers, may_lack_rows=True)
            if self.text.attention_k_eq_v and layers[-1].endswith("k_proj"):
                return self._packed([*layers, layers[-1]])
        return None

    def _table_method(self, layer: Any, prefix: str) -> GgufLinear | None:
        # An adapter, and most drafts, take a table's `weight` for one in 16 bits.
        is_borrowed = get_spec().speculative_algorithm not in (None, "NGRAM", "STANDALONE") and not has_cheap_draft()
        if self.is_mtp_draft or is_borrowed or has_adapters():
            return None
        if isinstance(layer, ParallelLMHead) and not self.text.tie_word_embeddings:
            return self._packed([HEAD])
        return self._packed([PER_LAYER if prefix == PER_LAYER else EMBEDDING])

    def _experts_method(self, prefix: str) -> GgufExperts:
        if "experts" not in settings().hooks:
            raise UserError(f"SGLang cannot read the experts of a GGUF file. Take `experts` out of {STOCK}.")
        stack = next(iter(self.headers.experts_of(prefix).get("w2", ())), prefix)
        found = self.headers.layers.get(stack, {})
        endings = ("", "_bias") if self.text.model_type == "gpt_oss" else ("",)
        parts = [projection + ending for projection in names.EXPERT_PROJECTIONS.values() for ending in endings]
        if missing := next((part for part in parts if part not in found), None):
            raise UserError(f"{self.file.contents.name} gives the model no {stack}.{missing}. Download it again.")
        self.taken.update(f"{stack}.{part}" for part in parts)
        return GgufExperts(self, {part: self.file.sources[f"{stack}.{part}"] for part in parts})

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, FusedMoE):
            return self._experts_method(prefix)
        if isinstance(layer, VocabParallelEmbedding):
            return self._table_method(layer, prefix)
        if isinstance(layer, LinearBase):
            return self._linear_method(layer, prefix) or unquant.UnquantizedLinearMethod()
        return None


def _with_config(table: Any, stock: Callable[..., None], config: GgufConfig, *args: Any, **kwargs: Any) -> None:
    stock(table, *args, **kwargs | {"quant_config": config})


class _ScaledTable(VocabParallelEmbedding):
    embed_scale: float

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return super().forward(ids) * self.embed_scale


def _gemma_table(made: list[str], rows: int, width: int, padding_idx: int, embed_scale: float) -> _ScaledTable:
    """Gemma 4 builds its table for each layer's inputs second."""
    made.append(PER_LAYER if made else EMBEDDING)
    table = _ScaledTable(rows, width, prefix=made[-1])
    table.embed_scale = embed_scale
    return table


@contextmanager
def with_packed_tables(config: Any) -> Iterator[None]:
    """Many models build their embedding with no quantization config, and Gemma's is torch's own."""
    with ExitStack() as patches:
        if isinstance(config, GgufConfig):
            build = partialmethod(_with_config, VocabParallelEmbedding.__init__, config)
            patches.enter_context(patch.object(VocabParallelEmbedding, "__init__", build))
            if table := _GEMMA_TABLES.get(config.text.model_type):
                module, name = table.split(".")
                made = partial(_gemma_table, [])
                patches.enter_context(patch.object(import_module(f"sglang.srt.models.{module}"), name, made))
        yield
