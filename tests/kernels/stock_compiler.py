"""Compiles the Triton kernels of SGLang's that a server with the plugin hands calls to, for an AMD target.

Run as `python -m tests.kernels.stock_compiler PATTERN` on a simulated GPU, without TRITON_INTERPRET. Prints one JSON
line per code object of the calls whose names match. With `--stock`, the plugin's hooks are left out.
"""

import contextlib
import json
import os
import re
import sys
from functools import partial
from itertools import product
from unittest.mock import patch

import sglang.srt.managers.scheduler  # noqa: F401
import torch
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_context

from benchmark.amd_cost.compiler import compiling_for
from sglang_amd_layers import Machine
from sglang_amd_layers.routing.examples import Tensors
from tests.kernels.amd_compiler import facts_of

HALVES = ("bfloat16", "float16")
# (keys, values): common ones, Gemma's, and MLA's before and after absorption.
HEADS = [(64, 64), (128, 128), (256, 256), (512, 512), (192, 128), (576, 512)]


def ones(*shape, dtype):
    return torch.ones(shape, dtype=getattr(torch, dtype))


def indptr(*bounds):
    return torch.tensor(bounds, dtype=torch.int32)


def attention(kind, dtype, kv_dtype, head, value_head):
    from sglang.kernels.ops.attention import extend_attention

    from sglang_amd_layers.layers.baselines.kernels import prepare_decode

    kv_heads = 1 if head == 576 else 4
    q, out = ones(32, 16, head, dtype=dtype), ones(32, 16, value_head, dtype=dtype)
    k, v = (ones(32, kv_heads, size, dtype=dtype) for size in (head, value_head))
    k_cache, v_cache = (new.to(getattr(torch, kv_dtype)) for new in (k, v))
    bounds, slots = indptr(0, 32), torch.arange(32)
    if kind == "masked attention":
        extend_attention.extend_attention_fwd(
            q, k, v, out, k_cache, v_cache, bounds, bounds, slots, ones(2048, dtype="uint8"), False, bounds.long(), 32,
            1.0, 1.0,
        )  # fmt: skip
    elif kind == "deterministic prefill":
        extend_attention.extend_attention_fwd_unified(
            q, out, k_cache, v_cache, 1.0, 1.0, bounds, bounds, slots, indptr(0), 32
        )
    else:
        prepare_decode(q, k_cache, v_cache, indptr(*range(33)), slots)()


def deterministic_gemm(dtype):
    from sglang.srt.batch_invariant_ops import batch_invariant_ops as stock

    x, weight = ones(2, 256, 1024, dtype=dtype), ones(2, 1024, 1024, dtype=dtype)
    stock.matmul_persistent(x[0], weight[0].T)
    stock.bmm_batch_invariant(x, weight.mT)


def lora(dtype, chunk):
    from sglang.kernels.ops.lora.dense.chunked_sgmv_expand import chunked_sgmv_lora_expand_forward
    from sglang.kernels.ops.lora.dense.chunked_sgmv_shrink import chunked_sgmv_lora_shrink_forward
    from sglang.srt.lora.utils import LoRABatchInfo

    batch = LoRABatchInfo(
        use_cuda_graph=False, bs=1, num_segments=1, seg_indptr=indptr(0, 128), weight_indices=indptr(0),
        lora_ranks=indptr(64), scalings=torch.ones(1), max_len=chunk, seg_lens=None, permutation=indptr(*range(128)),
    )  # fmt: skip
    x = ones(128, 4096, dtype=dtype)
    low = chunked_sgmv_lora_shrink_forward(x, ones(1, 64, 4096, dtype=dtype), batch, 1)
    chunked_sgmv_lora_expand_forward(low, ones(1, 4096, 64, dtype=dtype), batch, indptr(0, 4096), 4096, x)


def convolution(dtype):
    """Of a decode step, and of verifying a tree. A server keeps its state in bfloat16."""
    from sglang.kernels.ops.mamba.causal_conv1d_triton import causal_conv1d_update

    history, weight, slots = ones(3, 8192, 3, dtype="bfloat16"), ones(8192, 4, dtype=dtype), indptr(1, 2)
    update = partial(
        causal_conv1d_update, conv_state=history, weight=weight, activation="silu", conv_state_indices=slots
    )
    update(ones(2, 8192, dtype=dtype))
    tree = {f"retrieve_{link}": ones(2, 4, dtype="int32") for link in ("next_token", "next_sibling", "parent_token")}
    update(
        ones(2, 4, 8192, dtype=dtype).mT, intermediate_conv_window=ones(3, 4, 8192, 3, dtype="bfloat16"),
        intermediate_state_indices=slots, **tree,
    )  # fmt: skip


def delta_rule(dtype, rows):
    from sglang.kernels.ops.attention.fla import utils
    from sglang.kernels.ops.mamba.causal_conv1d_triton import CausalConv1dOp

    from sglang_amd_layers.layers.baselines.kernels import prepare_delta_rule
    from sglang_amd_layers.ops.attention.delta_rule import example

    make = Tensors(getattr(torch, dtype), getattr(torch, dtype), torch.device("cpu"))
    with (
        patch.object(utils, "custom_device_ctx", lambda index: contextlib.nullcontext()),
        patch.object(CausalConv1dOp, "forward", CausalConv1dOp.forward_triton),
    ):
        prepare_delta_rule(**example(make, rows, k_heads=16, v_heads=32, head=128, value_head=128, taps=4))()


def experts(dtype, tokens):
    from sglang_amd_layers.kernels.gemm.epilogue import Gating
    from sglang_amd_layers.kernels.quantization.weight import Weight
    from sglang_amd_layers.layers.baselines.kernels import prepare_experts

    weights = map(Weight.plain, (ones(8, 1536, 2048, dtype=dtype), ones(8, 2048, 768, dtype=dtype)))
    chosen = torch.ones(tokens, 2), ones(tokens, 2, dtype="int32")
    prepare_experts(ones(tokens, 2048, dtype=dtype), *chosen, *weights, None, None, Gating("silu"))()


def sampling():
    from sglang.kernels.ops.sampling import renorm_triton, softmax_triton

    from sglang_amd_layers.fixes.speculation import sample_tree

    probs, links = torch.ones(8, 151936), ones(2, 4, dtype="int64")
    with patch.object(torch.Tensor, "is_cuda", True):
        renorm_triton.top_k_renorm_probs_triton(probs, ones(8, dtype="int32"))
        renorm_triton.top_p_renorm_probs_triton(probs, torch.ones(8))
        softmax_triton.temperature_softmax(probs, torch.ones(8, 1))
    sample_tree(
        predicts=ones(8, dtype="int32"), accept_index=links.int(), accept_token_num=ones(2, dtype="int32"),
        candidates=links, retrive_index=links, retrive_next_token=links, retrive_next_sibling=links,
        uniform_samples=links.float(), target_probs=probs.view(2, 4, -1), threshold_single=1, threshold_acc=1,
    )  # fmt: skip


def calls(machine):
    """name -> the call"""
    fp8 = str(machine.pool_dtype(torch.float8_e4m3fn)).removeprefix("torch.")
    kinds = "masked attention", "deterministic prefill", "deterministic decode"
    found = {"sampling": sampling}
    for kind, (dtype, kv), sizes in product(kinds, [*zip(HALVES, HALVES, strict=True), ("bfloat16", fp8)], HEADS):
        found[f"{kind}, {dtype}, {kv} cache, head {sizes[0]}"] = partial(attention, kind, dtype, kv, *sizes)
    for dtype in HALVES:
        found[f"convolution, {dtype}"] = partial(convolution, dtype)
        found |= {f"LoRA, {dtype}, chunk {chunk}": partial(lora, dtype, chunk) for chunk in (16, 32, 64, 128)}
        found |= {f"delta rule, {dtype}, {rows} rows": partial(delta_rule, dtype, rows) for rows in (2, 200)}
        found |= {f"experts, {dtype}, {tokens} tokens": partial(experts, dtype, tokens) for tokens in (1, 2048)}
    return found | {
        f"deterministic GEMM, {dtype}": partial(deterministic_gemm, dtype) for dtype in (*HALVES, "float32")
    }


if __name__ == "__main__":
    if "--stock" not in sys.argv:
        load_plugins()
    get_context().override_server_args().install()
    described = Machine.for_arch(os.environ["REHEARSE_ARCH"])
    for name, call in calls(described).items():
        if re.search(sys.argv[1], name):
            with contextlib.redirect_stdout(sys.stderr), compiling_for(described) as launches:
                call()
            for launch in launches:
                print(json.dumps({"call": name, **facts_of(launch, described.target)}), flush=True)
