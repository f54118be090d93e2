"""What a scenario of `start_up.py` can ask of SGLang, in its process, once it has started."""

import json
import os
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch


def identity():
    from sglang.kernels.ops.quantization.fp8_kernel import fp8_dtype
    from sglang.srt.utils.device import is_gfx115_supported

    from sglang_amd_layers import Machine

    return {"target": Machine.detect().target.name, "fp8": str(fp8_dtype), "pads_weights": is_gfx115_supported()}


def handed_down():
    """What the ranks inherit."""
    return {name: os.environ.get(name) for name in ("SGLANG_USE_AITER", "SGLANG_AMD_LAYERS_GPU")}


def rccl_protocol():
    return os.environ.get("NCCL_PROTO")


def free_gib():
    """As the code that sizes the KV pool sees it."""
    from sglang.srt.mem_cache import kv_cache_configurator

    return kv_cache_configurator.get_available_gpu_memory("cuda", 0, empty_cache=False)


def all_reduce():
    """The library of the class that tensor parallelism would use."""
    from sglang.srt.distributed.device_communicators import custom_all_reduce

    # The real AITER has this module wherever it imports at all.
    theirs = SimpleNamespace(CustomAllreduce=type("CustomAllreduce", (), {"__module__": "aiter"}))
    sys.modules["aiter.dist.device_communicators.custom_all_reduce"] = theirs
    return custom_all_reduce.dispatch_custom_allreduce(None, torch.device("cuda", 0)).func.__module__.partition(".")[0]


def jit():
    """What the first decode would do for its positions."""
    from sglang.kernels.ops.attention.clamp_position import ClampPositionOp

    backend = ClampPositionOp().auto_selected_backend()
    return {"compiles": backend is not None and backend.name == "JIT", "finds_ninja": bool(shutil.which("ninja"))}


@torch.no_grad()
def norm_errors():
    """Of each class's ROCm forward against float64, with a residual where it takes one."""
    from sglang.srt.layers import layernorm

    x, residual = torch.randn(2, 3, 2, 64, generator=torch.Generator().manual_seed(0))
    total = (x + residual).double()
    exact, errors = total * (total.square().mean(-1, keepdim=True) + 1e-6).rsqrt(), {}
    for name in ("RMSNorm", "GemmaRMSNorm", "Gemma3RMSNorm", "Gemma4RMSNorm"):
        forward = getattr(layernorm, name)(64).forward_hip
        normed = forward(x + residual) if name == "Gemma4RMSNorm" else forward(x.clone(), residual.clone())[0]
        errors[name] = (normed - exact).abs().max().item()
    return errors


def fp8_writes():
    """What pools of each format hold after a write of 600 and of 3e38, where that is not their largest value."""
    from sglang.srt.mem_cache.memory_pool import KVWriteLoc, MHATokenToKVPool, MLATokenToKVPool
    from sglang.srt.runtime_context import get_parallel

    get_parallel().override_permanently(dcp_enabled=False, attn_dcp_size=1, attn_dcp_rank=0)
    layer, slot, wrong = SimpleNamespace(layer_id=0), KVWriteLoc(torch.tensor([1]), physical=True), {}
    sizes = {"size": 4, "page_size": 1, "layer_num": 1, "device": "cpu", "enable_memory_saver": False}
    x = torch.tensor([[[600, -600, 3e38, -3e38, 1.5, 0, -2, 96]]], dtype=torch.bfloat16)
    for dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2):
        heads = MHATokenToKVPool(dtype=dtype, head_num=1, head_dim=8, enable_alt_stream=False, **sizes)
        latent = MLATokenToKVPool(dtype=dtype, kv_lora_rank=4, qk_rope_head_dim=4, **sizes)
        heads.set_kv_buffer(layer, slot, x.clone(), x.clone(), 0.5, None)
        latent.set_kv_buffer(layer, slot, x.clone(), None)
        held = {"k": heads.get_key_buffer(0), "v": heads.get_value_buffer(0), "latent": latent.get_key_buffer(0)}
        for name, buffer in held.items():
            exact = (x[0].double() * (2 if name == "k" else 1)).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
            if not torch.equal(buffer[1].double(), exact.to(dtype).double()):
                wrong[f"{name} in {dtype}"] = str(buffer[1].double().tolist())
    return wrong


def block_fp8():
    """What `doctor` says of SGLang's own block-FP8 layer, and whose that layer then is."""
    from sglang_amd_layers import Machine
    from sglang_amd_layers.checks import cases, runner, worker
    from sglang_amd_layers.models.dense import dense_model
    from sglang_amd_layers.models.model import FALLBACK_SHAPES
    from sglang_amd_layers.ops.quantization.linear import stock_fp8_reason
    from sglang_amd_layers.routing.op import Findings, adopt

    machine = Machine.detect()
    model = dense_model(replace(FALLBACK_SHAPES, quantization="fp8", fp8_blocks=True), machine)
    task = next(task for task in runner.tasks_for(model, machine) if task.subject == ("fp8_linear", "aiter"))
    worker.default_device = lambda: "cpu"
    outcome = worker.judge(task, cases.all_cases(model, machine)[task.index])
    runner.record([outcome], found := Findings())
    adopt(found)
    return {"status": outcome.status, "detail": outcome.detail, "ours": not stock_fp8_reason(machine)}


def calls_to_aiter():
    """What a check says of each call that SGLang makes to AITER for the sites in REHEARSE_SITES, by op."""
    from sglang_amd_layers import Machine
    from sglang_amd_layers.checks import cases, runner, worker
    from sglang_amd_layers.models.model import FALLBACK_SHAPES, Model
    from sglang_amd_layers.models.sites import Site

    worker.default_device, found = lambda: "cpu", {}
    for name, (op, facts) in json.loads(os.environ["REHEARSE_SITES"]).items():
        model = Model(FALLBACK_SHAPES, [Site(name, op, facts, stock="AITER", calls_aiter=True)])
        calls = cases.all_cases(model, Machine.detect())
        tasks = [task for task in runner.tasks_for(model, Machine.detect()) if task.route == "aiter"]
        outcomes = (worker.judge(task, calls[task.index]) for task in tasks)
        found[name] = [(outcome.status, outcome.detail) for outcome in outcomes]
    return found


def build_once_disabled():
    """Builds the model as a scheduler does, with AITER disabled for the ops in REHEARSE_DISABLED."""
    from sglang.srt.server_args import prepare_server_args

    from sglang_amd_layers import Machine
    from sglang_amd_layers.plugin.dry_run.meta import build
    from sglang_amd_layers.routing.op import Findings, adopt

    args = prepare_server_args(sys.argv[1:])
    args.resolve_once()
    adopt(Findings(disabled={op: {"aiter": why} for op, why in json.loads(os.environ["REHEARSE_DISABLED"]).items()}))
    build(args, Machine.detect())
    return "built"
