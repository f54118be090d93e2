"""Describes a Llama- or Qwen3-like dense model from its config's sizes, where there is no SGLang to build it."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

import torch

from ..errors import UserError
from ..hardware.machine import Machine
from ..kernels.quantization.format import WeightFormat
from ..models.config_file import read_config
from ..models.dense import dense_sites, kv_dtype_of
from ..models.model import Model, ModelShapes
from ..models.sites import Site
from ..ops.quantization.linear import COPY_BYTES, INT_LINEAR
from ..server.defaults import PREFILL_GRAPH_TOKENS, asked_backends, attention_backend, prefill_graphs
from ..server.flags import read_flags
from ..settings import settings
from . import memory
from .description import Description, Request, Verdict

# family -> the sizes for which it has a default of its own, which only transformers knows
_FAMILIES = {
    "llama": (),
    "mistral": ("num_key_value_heads",),
    "qwen2": ("num_key_value_heads",),
    "qwen3": ("num_key_value_heads", "head_dim"),
}
_SIZES = ("num_hidden_layers", "intermediate_size", "max_position_embeddings")
_GROUPS = (32, 64, 128, 256)
# llm-compressor's recipes skip routers, which these families do not have.
_NO_PROJECTION = {"lm_head", "re:.*lm_head", "re:.*mlp.gate$"}
# With any of these, only SGLang can say which layers are quantized, or whether they run.
_EXCEPTIONS = ("dynamic", "modules_to_not_convert", "lm_head", "sparsity_config", "transform_config", "kv_cache_scheme")


def _quantized_site(plain: Site, format: WeightFormat, activation: str) -> Site:
    facts = {name: plain.facts[name] for name in ("dtype", "n", "k", "bias")}
    if plain.layer == "gate_up_proj":
        facts["activation"] = activation
    own = replace(format, group=format.group if format.group < facts["k"] else 0)
    return Site(plain.layer, INT_LINEAR.name, facts | {"format": own.name})


def _compressed_format(stored: dict[str, Any], tp_size: int) -> WeightFormat | None:
    groups = list((stored.get("config_groups") or {}).values())
    if len(groups) != 1 or not groups[0] or groups[0].get("targets") != ["Linear"]:
        return None
    weights = groups[0].get("weights") or {}
    if groups[0].get("input_activations") or not _NO_PROJECTION.issuperset(stored.get("ignore") or ()):
        return None
    if tp_size > 1 and weights.get("actorder") in ("group", "dynamic", True):
        return None
    offset = None if weights.get("symmetric", True) else "zero_point"
    return WeightFormat("int", weights.get("num_bits", 8), weights.get("group_size", -1), offset=offset)


def _integer_format(stored: dict[str, Any], tp_size: int) -> WeightFormat | None:
    method, bits, group = stored.get("quant_method"), stored.get("bits", 0), stored.get("group_size", -1)
    if method == "awq" and bits == 4 and str(stored.get("version") or "gemm").lower() == "gemm":
        return WeightFormat("int", bits, group, offset="zero_point")
    if method == "gptq" and stored.get("checkpoint_format", "gptq") in ("gptq", "gptq_v2"):
        if tp_size > 1 and stored.get("desc_act"):
            return None
        return WeightFormat("int", bits, group, offset=None if stored.get("sym") else "zero_point")
    is_compressed = (method, stored.get("format")) == ("compressed-tensors", "pack-quantized")
    return _compressed_format(stored, tp_size) if is_compressed else None


def _uniform_integers(
    config: dict[str, Any], shapes: ModelShapes, machine: Machine, tp_size: int
) -> WeightFormat | None:
    """None unless the config says that all projections, and only they, are stored alike, in a format of ours."""
    stored = config.get("quantization_config") or {}
    if machine.target.family == "NVIDIA" or "int" not in settings().hooks or any(map(stored.get, _EXCEPTIONS)):
        return None
    found = _integer_format(stored, tp_size)
    if found is None or found.group not in _GROUPS:
        return None
    format = replace(found, scale="float32" if shapes.dtype == "float32" else "float16")
    return None if any(k % found.group or format.refusal(k) for _, k in shapes.projections.values()) else format


def _unknowable(config: dict[str, Any], shapes: ModelShapes, integers: WeightFormat | None) -> str | None:
    family = str(config.get("model_type"))
    if family not in _FAMILIES or shapes.moe or shapes.mla:
        return f"its layers ({family}) are not those of a dense {', '.join(_FAMILIES)} model"
    if shapes.quantization not in (None, "fp8") and integers is None:
        return f"its {shapes.quantization} quantization may differ from layer to layer, or not run"
    missing = [
        name for name in (*_SIZES, *_FAMILIES[family]) if not isinstance(config.get(name), int) or config[name] < 1
    ]
    return f"its config gives no {' or '.join(missing)}" if missing else None


def _biased(config: dict[str, Any]) -> set[str]:
    names = {"qkv_proj"} if config["model_type"] == "qwen2" else set()
    names |= {"qkv_proj", "o_proj"} if config.get("attention_bias") else set()
    return names


def _needs(
    config: dict[str, Any], shapes: ModelShapes, sites: list[Site], machine: Machine, tp_size: int, has_graphs: bool
) -> memory.Needs:
    layers, itemsize = config["num_hidden_layers"], getattr(torch, shapes.dtype).itemsize
    elements = {
        site.layer: site.facts["n"] * (site.facts["k"] + site.facts.get("padding", 0))
        for site in sites
        if "n" in site.facts
    }
    tables = elements.pop("lm_head") + (0 if config.get("tie_word_embeddings") else shapes.vocab * shapes.hidden)
    linear_elements = layers * sum(elements.values())
    packed = [site.facts for site in sites if site.op == "int_linear"]
    in_integers = sum(WeightFormat.named(facts["format"]).nbytes(facts["n"], facts["k"]) for facts in packed)
    linear_bytes = layers * in_integers or linear_elements * (1 if shapes.quantization else itemsize)
    copy_bytes = max(elements.values()) * itemsize if shapes.quantization else 0
    angles = config["max_position_embeddings"] * shapes.head * 4
    weights = linear_bytes + tables * itemsize + angles
    quantized_at_load = shapes.quantization and "quantization_config" not in config
    passing_bytes = min(copy_bytes, COPY_BYTES) if in_integers else copy_bytes
    token_bytes = memory.token_bytes(shapes.hidden, 2 * shapes.intermediate, itemsize)
    graph_sizes = PREFILL_GRAPH_TOKENS if has_graphs else ()
    return memory.Needs(
        weight_bytes=weights,
        loading_bytes=weights + (linear_elements if quantized_at_load else 0),
        linear_bytes=linear_bytes,
        linear_elements=linear_elements,
        passing_bytes=passing_bytes,
        token_bytes=token_bytes,
        kv_bytes=2 * layers * shapes.kv_heads * shapes.head * kv_dtype_of(shapes, machine).itemsize,
        fp8_kv=shapes.kv_dtype != "auto",
        vocab=config["vocab_size"],
        context=config["max_position_embeddings"],
        q_heads=config["num_attention_heads"],
        kv_heads=config.get("num_key_value_heads") or config["num_attention_heads"],
        tp_size=tp_size,
        graph_bytes=memory.graph_bytes(graph_sizes, token_bytes, shapes.hidden * itemsize, passing_bytes),
        may_drop_graphs=True,
    )


def _default_chunk_and_graph_batch(gib: float) -> tuple[int, int]:
    """SGLang 1.0's, for a GPU of this size."""
    return (2048, 8) if gib < 20 else (4096, 128) if gib < 60 else (8192, 256) if gib < 160 else (16384, 512)


def _default_fraction(gib: float, needs: memory.Needs) -> float:
    chunk, batch = _default_chunk_and_graph_batch(gib)
    graphs = len(PREFILL_GRAPH_TOKENS) if needs.graph_bytes else 0
    reserved_gib = (512 + 1.5 * chunk + 128 * needs.tp_size + 2 * batch + 8 * graphs) / 1024
    return 1 - max(reserved_gib, 10 if gib > 60 else 0) / gib


def _fit(needs: memory.Needs, flags: Namespace, request: Request, gib: float, backend: str | None) -> memory.Fit:
    given = memory.Given(
        fraction=flags.mem_fraction_static, chunk=flags.chunked_prefill_size, tokens=flags.max_total_tokens,
        graph_batch=flags.cuda_graph_max_bs_decode, requests=flags.max_running_requests,
    )  # fmt: skip

    def tokens_under(budget: dict[str, Any]) -> int:
        fraction = budget.get("mem_fraction_static") or given.fraction or _default_fraction(gib, needs)
        # SGLang holds back room for AITER's workspace.
        fraction *= 0.85 if backend == "aiter" and needs.context > 8192 else 1
        tokens = max(0, int((fraction * gib * memory.GIB - needs.weight_bytes) / needs.kv_bytes))
        return min(tokens, given.tokens or tokens)

    needs = replace(needs, default_graph_batch=_default_chunk_and_graph_batch(gib)[1])
    return memory.fit(needs, given, gib * memory.GIB, tokens_under, request.machine.is_rocm)


def estimate(request: Request, no_sglang: str) -> Description:
    flags, machine = read_flags(request.flags), request.machine
    config = read_config(request.model, flags.revision) | flags.json_model_override_args
    try:
        shapes = ModelShapes.of(
            config, request.model, flags.tp_size, flags.dtype, flags.kv_cache_dtype, flags.quantization
        )
    except UserError as error:
        if config.get("model_type") in _FAMILIES:
            raise
        raise UserError(f"Only SGLang can describe {request.model}. {no_sglang}") from error
    integers = _uniform_integers(config, shapes, machine, flags.tp_size) if flags.quantization is None else None
    if why := _unknowable(config, shapes, integers):
        raise UserError(f"Only SGLang can describe {request.model}: {why}. {no_sglang}")
    # SGLang's models of these families ignore a sliding window.
    plain = replace(shapes, window=0, quantization=None if integers else shapes.quantization)
    sites = list(dense_sites(plain, machine, _biased(config), config["vocab_size"]))
    if integers:
        sites = [site for site in sites if site.op != "act_and_mul"]
        sites = [_quantized_site(site, integers, shapes.activation) if site.op == "linear" else site for site in sites]
    model = Model(shapes, sites)
    backend = attention_backend(machine, model, flags.attention_backend).backend
    has_graphs = flags.tp_size == 1 and prefill_graphs(machine, (config.get("architectures") or [""])[0], backend)
    needs = _needs(config, shapes, sites, machine, flags.tp_size, bool(has_graphs))
    fit = _fit(needs, flags, request, request.memory_gib, backend) if request.memory_gib else memory.UNKNOWN
    why_estimated = f"This is estimated from the config's sizes. {no_sglang}"
    verdict = Verdict(True, fit.fits, memory.gib(needs.weight_bytes), fit.kv_tokens, [*fit.why, why_estimated])
    return Description(verdict, model, request.memory_gib, fit.budget, asked_backends(flags), estimated=True)
