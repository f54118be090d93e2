"""Holds the double, which every adapter is tested against, to the signatures in a real checkout of AITER."""

import ast
import inspect
import os
from pathlib import Path

import pytest

HOMES = {
    "rmsnorm2d_fwd": "ops/rmsnorm.py",
    "rmsnorm2d_fwd_with_add": "ops/rmsnorm.py",
    "paged_attention_ragged": "ops/attention.py",
    "mha_batch_prefill_func": "ops/mha.py",
    "mm": "tuned_gemm.py",
    "fused_moe": "fused_moe.py",
    "fused_topk": "fused_moe.py",
    "topk_gating": "ops/topk.py",
    "biased_grouped_topk": "ops/topk.py",
    "per_token_quant_hip": "ops/quant.py",
    "dynamic_per_tensor_quant": "ops/quant.py",
    "gemm_a8w8_bpreshuffle": "ops/gemm_op_a8w8.py",
}


@pytest.mark.parametrize("name", HOMES)
def test_the_double_takes_what_the_real_function_takes(pretend, name):
    if "AITER_SOURCE" not in os.environ:
        pytest.skip("set AITER_SOURCE to a checkout of ROCm/aiter")
    tree = ast.parse(Path(os.environ["AITER_SOURCE"], "aiter", HOMES[name]).read_text())
    real = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == name][-1].args
    real_names = [argument.arg for argument in real.args if argument.arg != "self"]
    aiter = pretend("gfx942", "strict")
    home = {"tuned_gemm.py": aiter.tuned_gemm.tgemm, "fused_moe.py": aiter.fused_moe}.get(HOMES[name], aiter)
    ours = inspect.signature(getattr(home, name)).parameters.values()
    positional = [
        parameter.name
        for parameter in ours
        if parameter.default is parameter.empty and parameter.kind != parameter.VAR_KEYWORD
    ]
    assert positional == real_names[: len(positional)] and len(positional) >= len(real_names) - len(real.defaults)
    assert {parameter.name for parameter in ours if parameter.default is not parameter.empty} <= set(real_names)
