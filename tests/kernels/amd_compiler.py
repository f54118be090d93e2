"""Compiles the kernels for an AMD target as real calls would specialise them, with no GPU.

Run as `python -m tests.kernels.amd_compiler gfx1100`, without TRITON_INTERPRET. Prints one JSON line per code object.
It reads the sites as JSON on standard input, or else has SGLang build the models.
"""

import json
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import msgspec
import torch
from torch.utils._pytree import tree_map

from benchmark.amd_cost.compiler import compiling_for, our_routes
from benchmark.common import EXPERTS
from sglang_amd_layers import Machine
from sglang_amd_layers.checks.cases import site_cases
from sglang_amd_layers.gguf_file.repack import format_of
from sglang_amd_layers.models.sites import Site
from sglang_amd_layers.preflight.ask import describe
from sglang_amd_layers.preflight.description import Request
from tests import configs

# (model, format, changes to its config, flags). Every site of theirs that our ops run is compiled.
MODELS = {
    "Qwen3-8B": ("Qwen3-8B", None, {}, []),
    "FP8": ("Qwen3-8B", "fp8", {}, ["--kv-cache-dtype", "fp8_e4m3"]),
    "AWQ": ("Qwen3-8B", "awq", {}, []),
    "4 bits in groups of 32": ("Qwen3-8B", "compressed int4", {}, []),
    "8 bits": ("Qwen3-8B", "compressed int8", {}, []),
    "head 64, biases": ("gpt-oss-20b", None, {"quantization_config": None, "dtype": "float16"}, []),
    "head 256, q/k norms": ("Gemma-4", None, {}, []),
    "experts": ("Qwen3-30B-A3B", "awq", {}, []),
    "MXFP4 experts": ("gpt-oss-20b", None, {}, []),
    "FP8 experts": ("Qwen3-30B-A3B", "fp8", {}, []),
    "8-bit experts": ("Qwen3-30B-A3B", "gptq 8-bit", {"moe_intermediate_size": 1408}, []),
    "16-bit experts": ("DeepSeek-V3-like", None, {"n_routed_experts": 256, "n_group": 8, "topk_group": 4}, []),
    "ungated experts": ("Nemotron-3-Nano", "compressed int4", {}, []),
    "16-bit ungated experts": ("Nemotron-3-Nano", None, {}, []),
    "MLA": ("DeepSeek-V2-Lite", None, {}, []),
    "MLA, FP8 KV": ("GLM-4.7-Flash", None, {}, ["--kv-cache-dtype", "fp8_e4m3"]),
    "Gemma 3 with its tower": ("Gemma-3-4B", None, {}, []),
    "hybrid": ("Qwen3.5-9B", None, {}, []),
    "delta net": ("Qwen3.5-text", None, {"hidden_size": 5120, "linear_num_value_heads": 48}, []),
    "delta net in 16 bits": ("Qwen3.5-text", "compressed int8", {}, ["--mamba-ssm-dtype", "bfloat16"]),
    "drafts, MTP": ("Qwen3.5-text", None, {"mtp_num_hidden_layers": 1}, ["--speculate"]),
    "drafts, MLA": ("GLM-4.7-Flash", None, {}, ["--speculate", "--kv-cache-dtype", "fp8_e4m3"]),
    "drafts, MLA tree": ("GLM-4.7-Flash", None, {}, ["--speculative-algorithm=NGRAM", "--kv-cache-dtype=fp8_e4m3"]),
    "drafts, chains": ("Qwen3-8B", None, {}, ["--speculate"]),
    "drafts, a tree": ("Qwen3-8B", None, {}, ["--speculative-algorithm", "NGRAM"]),
    "a head over 2 GiB": ("Qwen3-8B", None, {"vocab_size": 248320, "hidden_size": 5120}, []),
    "widest": ("Llama-70B", "fp8 tensor", {"hidden_size": 16384, "num_attention_heads": 128}, []),
}
_NO_GEMMS = ("MLA", "MLA, FP8 KV", "Gemma 3 with its tower", "hybrid")
# Few enough for CI, and they reach every kernel.
QUICK_MODELS = ["Qwen3-8B", "FP8", "AWQ", "experts", "delta net"]
# The ops also take what these models do not ask for: the facts to change in a model's sites, where they have them.
OPTIONS = {"window": 1024, "logit_cap": 50.0, "sinks": "bfloat16"}
VARIANTS = {
    "head 64, biases": OPTIONS | {"q_heads": 24, "sinks": "float16"},
    "head 256, q/k norms": OPTIONS | {"kv_dtype": "float8_e5m2"},
    "drafts, chains": OPTIONS,
    "drafts, a tree": OPTIONS,
    "widest": {"kind": "gelu", "head": 96},
    # Rows that do not start on 16 bytes.
    "Qwen3-8B": {"n": 1000, "k": 1000},
    "FP8": {"n": 1000, "k": 1000},
    # Ragged tiles, and the other kinds of scale and zero point.
    "4 bits in groups of 32": {"n": 1000, "k": 2880, "bias": True, "format": "int4 1x64 float16 zero_point"},
    "8 bits": {"n": 1000, "k": 2880, "dtype": "float16", "format": "int8 1x32 float32 zero_point"},
}


def varied(site, changes):
    # Only attention takes another head size: RoPE's other facts would have to follow it.
    changes = {name: fact for name, fact in changes.items() if name != "head" or "sinks" in site.facts}
    facts = {name: changes.get(name, fact) for name, fact in site.facts.items()}
    # A server never hands decode a window, but its public function takes one.
    return replace(
        site, facts=facts | ({"window": changes["window"]} if "sinks" in facts and "window" in changes else {})
    )


def sites_on(arch, labels=MODELS):
    found = {}
    for label in labels:
        model, form, changes, flags = MODELS[label]
        with tempfile.TemporaryDirectory() as folder:
            path = configs.write(Path(folder), model, form, **changes)
            found[label] = [
                site for site in describe(Request(path, Machine.for_arch(arch), flags)).model.sites if not site.stock
            ]
        if label.endswith("experts"):
            found[label] = [site for site in found[label] if site.op.endswith("experts")]
        if label.startswith("delta net"):
            found[label] = [site for site in found[label] if site.op == "delta_step"]
        if label.startswith("drafts"):
            found[label] = [site for site in found[label] if "drafts" in site.facts]
        if "head over" in label:
            found[label] = [site for site in found[label] if site.layer in ("lm_head", "sampler")]
        if label in _NO_GEMMS:
            found[label] = [site for site in found[label] if not site.op.endswith(("linear", "lm_head", "experts"))]
        if any(site.op == "int_linear" for site in found[label]):
            # The other sites are Qwen3-8B's.
            found[label] = [site for site in found[label] if site.op == "int_linear"]
        if label in VARIANTS:
            found[f"{label}, varied"] = [varied(site, VARIANTS[label]) for site in found[label]]
    return found


def odd_heads_on(arch):
    """Attention at head sizes that no model above has, and that have launch configs of their own."""
    attention = [site for site in sites_on(arch, ["widest"])["widest"] if "sinks" in site.facts]
    return {f"head {head}": [varied(site, OPTIONS | {"head": head}) for site in attention] for head in (112, 192)}


def bfloat16_scales_on(arch):
    """A server keeps scales in float16, but the public ops also take these."""
    format = "int4 1x128 bfloat16 zero_point"
    changes, sites = {"dtype": "bfloat16", "format": format, "down_format": format}, sites_on(arch, ["AWQ", "experts"])
    return {
        label: [varied(next(site for site in found if "format" in site.facts), changes)]
        for label, found in sites.items()
    }


def gguf_sites(types):
    """At Qwen3-8B's and Qwen3-30B-A3B's sizes. Gemma 3's and gpt-oss's hidden sizes leave ragged tiles."""
    found = {}
    for type in types:
        format = format_of(type)
        facts = {"dtype": "bfloat16", "format": format.name}
        sizes = {"n": 4096, "k": 12288}
        found[type] = [Site("down_proj", "int_linear", facts | sizes), Site("table", "packed_embedding", facts | sizes)]
        if type in ("Q4_K", "Q6_K", "Q5_0"):
            ragged = {"n": 1000, "k": 5376 if format.group == 256 else 2880, "activation": "silu"}
            experts = EXPERTS["4-bit, bfloat16"] | facts
            found[type] += [Site("gate_up_proj", "int_linear", facts | ragged), Site("experts", "experts", experts)]
        if type in ("Q2_K", "Q3_K", "Q4_K", "Q6_K", "IQ4_XS"):
            # RDNA2, and IQ4's levels anywhere, have the packed dot product only in float16.
            found[type] += [Site("down_proj in float16", "int_linear", facts | sizes | {"dtype": "float16"})]
    return found


def distinct_calls(described, sites):
    """(label, case, route), once for each launch config and set of compile-time branches on this machine."""
    seen = set()
    for model, site in ((label, one) for label in sites for one in sites[label]):
        for case in site_cases(site):
            op, call = case.op, case.call()
            for route in our_routes(case, described):
                config = op.choose(call, described, route).config
                # A GEMM's sizes only set how often its loop runs, unless they leave a ragged tile.
                facts = {name: fact % 512 > 0 if name in ("n", "k") else fact for name, fact in site.facts.items()}
                key = op.name, route, str(facts), None if route == "triton_dequantized" else config
                if key not in seen:
                    seen.add(key)
                    yield f"{model}: {case.layer} ({case.phase})", case, route


def in_huge_storage(arguments):
    """Triton uses 32-bit buffer instructions for storage under 2 GiB, and other code, with more registers, above."""
    storages = {}

    def moved(value):
        if not isinstance(value, torch.Tensor) or not (value.is_floating_point() or value.dim() > 1):
            return value
        # What shared its storage still does, as the keys and values of a latent cache.
        huge = storages.setdefault(value.untyped_storage()._cdata, torch.empty(2**32, dtype=value.dtype, device="meta"))
        return huge.as_strided(value.shape, value.stride(), value.storage_offset())

    return tree_map(moved, arguments)


def facts_of(launch, target):
    assembly = launch.assembly
    decode = launch.arguments.get("DOT_VECTOR") or launch.arguments.get("LOAD_TILE")
    return {
        "kernel": launch.kernel,
        "packed": decode is not None and not decode.__module__.endswith("floats"),
        "registers": launch.resource("vgpr_count"),
        "spills": launch.spills,
        "lds": launch.lds_bytes,
        "threads": launch.waves * target.wave_size,
        "matrix": sorted(set(re.findall(r"v_(mfma|wmma)", assembly))),
        "has_tree": launch.arguments.get("tree") is not None,
        "packed_dot": "v_dot2_f32" in assembly and decode is not None and decode.__name__ == "dot_pairs",
        "truncates": "v_dot2_bf16_bf16" in assembly,
        "keeps_subnormals": ".amdhsa_float_denorm_mode_32 3" in assembly,
        "wide_loads": len(re.findall(r"(?:global|buffer)_load\w*_(?:dwordx4|b128)", assembly)),
        "wide_stores": len(re.findall(r"(?:global|buffer)_store\w*_(?:dwordx4|b128)", assembly)),
        "narrow_loads": len(re.findall(r"(?:global|buffer)_load\w*_(?:[us]byte|[ui]8|u?short|u16|b16)", assembly)),
    }


def compile_all(arch, sites, only=""):
    described = Machine.for_arch(arch)
    for label, case, route in distinct_calls(described, sites):
        for huge in (False, True) if re.search(only, label) else ():
            arguments = in_huge_storage(case.arguments("meta")) if huge else case.arguments("meta")
            with compiling_for(described) as launches:
                case.op.function(**arguments, route=route)
            op, call = case.op, case.op.call(**arguments)
            config = str(op.choose(call, described, route).config)
            for launch in launches:
                aligned = all(value.shape[-1] % 16 == 0 for name, value in arguments.items() if name in ("x", "q"))
                yield {
                    "call": label,
                    "aligned": aligned,
                    "huge": huge,
                    "config": config,
                    **facts_of(launch, described.target),
                }


if __name__ == "__main__":
    arch, *only = sys.argv[1:]
    piped = b"" if sys.stdin.isatty() else sys.stdin.buffer.read()
    sites = msgspec.json.decode(piped, type=dict[str, list[Site]]) if piped else sites_on(arch)
    for facts in compile_all(arch, sites, *only):
        print(json.dumps(facts), flush=True)
