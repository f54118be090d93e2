"""Compiles the kernels for an AMD target as real calls would specialise them, with no GPU.

Run as `python -m tests.kernels.amd_compiler gfx1100`, without TRITON_INTERPRET. Prints one JSON line per code object.
"""

import json
import re
import sys
import types
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget

from sglang_amd_layers import Machine, machine
from sglang_amd_layers.checks import cases
from sglang_amd_layers.checks.model import ModelShapes
from sglang_amd_layers.routing import call_of
from tests.support import ROOT

QWEN3_8B = ModelShapes.load(str(ROOT / "benchmark" / "qwen3-8b"))
OPTIONS = {"window": 1024, "logit_cap": 50.0, "sinks": True}
# Between them these reach every launch config, dtype and compile-time branch. Each names the ops it is there for.
ATTENTION = ("decode_attention", "extend_attention")
MODELS = {
    "Qwen3-8B": (QWEN3_8B, None),
    "FP8": (replace(QWEN3_8B, quantization="fp8", fp8_blocks=True, kv_dtype="fp8_e4m3"), ("fp8_linear", *ATTENTION)),
    "head 64, options": (replace(QWEN3_8B, head=64, q_heads=24, dtype="float16", **OPTIONS), ("linear", *ATTENTION)),
    "head 256": (replace(QWEN3_8B, head=256, q_heads=8, hidden=5120, activation="gelu_tanh", qk_norm=False), None),
    "head 256, e5m2, options": (replace(QWEN3_8B, head=256, kv_dtype="fp8_e5m2", **OPTIONS), ATTENTION),
    "widest": (
        replace(QWEN3_8B, hidden=16384, activation="gelu", quantization="fp8"),
        ("rms_norm", "act_and_mul", "fp8_linear"),
    ),
}


def distinct_calls(described):
    """(label, case, route), once for each launch config that our kernels are given on this machine."""
    seen = set()
    for model, (shapes, ops) in MODELS.items():
        strided = next(cases.fault_cases(shapes, described))
        for case in [*cases.model_cases(shapes, described, (1, 13, 24, 40, 2048)), strided]:
            op, call = case.call()
            route = next(
                (name for name, route in op.routes.items() if "triton" in name and not route.refusal(call, described)),
                None,
            )
            if route and (ops is None or op.name in ops):
                tiles = op.choose(call, described, route).tiles
                gemm = "linear" in op.name
                given = tuple(name for name, value in case.arguments("meta").items() if value is not None)
                key = (
                    (shapes.dtype, shapes.fp8_blocks) if gemm else model,
                    op.name,
                    route,
                    getattr(tiles, "native_fp8", None) if route != "triton" else tiles,
                    given,
                )
                if key not in seen:
                    seen.add(key)
                    yield f"{model}: {case.layer} ({case.phase})", case, route


def in_huge_storage(value):
    """Triton uses 32-bit buffer instructions for storage under 2 GiB, and other code, with more registers, above."""
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return value
    return torch.empty(2**32, dtype=value.dtype, device="meta").as_strided(value.shape, value.stride())


def facts_of(kernel):
    assembly = kernel.asm["amdgcn"]

    def number(name):
        return int(re.search(rf"\.{name}:\s+(\d+)", assembly)[1])

    return {
        "kernel": kernel.name,
        "registers": number("vgpr_count"),
        "spills": number("vgpr_spill_count"),
        "scalar_spills": number("sgpr_spill_count"),
        "scratch": number("private_segment_fixed_size"),
        "lds": kernel.metadata.shared,
        "threads": kernel.metadata.num_warps * kernel.metadata.warp_size,
        "matrix": sorted(set(re.findall(r"v_(mfma|wmma)", assembly))),
        "wide_loads": len(re.findall(r"(?:global|buffer)_load\w*_(?:dwordx4|b128)", assembly)),
        "narrow_loads": len(re.findall(r"(?:global|buffer)_load\w*_(?:[us]byte|[ui]8|u?short|u16|b16)", assembly)),
    }


def compile_all(arch, only=""):
    described = Machine.for_arch(arch)
    target = GPUTarget("hip", arch, described.target.wave_size)
    driver = types.SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(driver)
    machine._detect = lambda device: described
    compiled, run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda self, *args, **kwargs: compiled.append(
        run(self, *args, **kwargs | {"warmup": True})
    )
    for label, case, route in distinct_calls(described):
        for huge in (False, True) if re.search(only, label) else ():
            arguments = {
                name: in_huge_storage(value) if huge else value for name, value in case.arguments("meta").items()
            }
            case.function(**arguments, route=route)
            op, call = call_of(case.function, **arguments)
            tiles = str(op.choose(call, described, route).tiles)
            while compiled:
                yield {"call": label, "huge": huge, "tiles": tiles, **facts_of(compiled.pop())}


if __name__ == "__main__":
    for facts in compile_all(*sys.argv[1:]):
        print(json.dumps(facts), flush=True)
