"""Starts SGLang as far as it goes without a GPU, once for each scenario on standard input.

Each scenario runs in a fork, which saves importing torch and transformers again.
"""

import contextlib
import json
import os
import subprocess
import sys
import traceback
from functools import partial
from importlib import import_module
from pathlib import Path

import psutil
import torch
import transformers.modeling_utils  # noqa: F401
import triton

ROOT = Path(__file__).parents[2]


def as_a_launcher(flags):
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.environ import envs
    from sglang.srt.server_args import prepare_server_args

    args = prepare_server_args(flags)
    args.resolve_once()
    resolved = resolving_view(args)
    return {
        "attention": resolved.attention_backend,
        "decode_graphs": resolved.cuda_graph_config.decode.backend != "disabled",
        "max_bs": resolved.cuda_graph_config.decode.max_bs,
        "memory": [resolved.mem_fraction_static, resolved.chunked_prefill_size, resolved.max_running_requests],
        "logprob_rows": envs.SGLANG_LOGPROB_CHUNK_SIZE.get(),
    }


def probe(name):
    """One that fails spoils none of the others."""
    try:
        return getattr(import_module("tests.rehearsal.probes"), name)()
    except Exception as error:
        traceback.print_exc()
        return f"{type(error).__name__}: {error}"


def start(scenario, describing):
    os.environ.update(scenario["env"])
    sys.path[:0] = scenario["path"]
    sys.argv[1:] = scenario["argv"]
    import rocm_identity

    rocm_identity.patch_torch(torch)
    rocm_identity.patch_triton(triton)
    rocm_identity.patch_psutil(psutil)
    if "REHEARSE_PCI_DEVICES" in os.environ:
        rocm_identity.move_sysfs(import_module("sglang_amd_layers.plugin.gpus"))
    # The order of a spawned scheduler, or of sglang.Engine: the import comes before any general plugin.
    import sglang.srt.managers.scheduler
    from sglang.srt.plugins import load_plugins

    sys.path.append(str(ROOT))
    from sglang_amd_layers.preflight import ask
    from tests.describer import exchange

    ask._run_child = partial(exchange, describing)
    load_plugins()
    result = as_a_launcher(scenario["flags"])
    import sglang.srt.constrained.xgrammar_backend
    import sglang.srt.models.gemma2
    import sglang.srt.models.llama
    import sglang.srt.models.qwen3
    from sglang.srt.utils.aiter import use_aiter

    result |= {name: probe(name) for name in scenario["probes"]}
    return result | {
        "use_aiter": bool(use_aiter()),
        "norm": sglang.srt.models.qwen3.RMSNorm.__module__,
        "stand_ins": [name for name in ("aiter", "sgl_kernel") if not hasattr(sys.modules[name], "__file__")],
    }


if __name__ == "__main__":
    # One process describes the model for every scenario. It sees no GPU, and so builds as for an absent one.
    describing = subprocess.Popen(
        [sys.executable, "-P", ROOT / "tests" / "describer.py"], stdin=subprocess.PIPE, stdout=subprocess.PIPE,
        env=os.environ | {"SGLANG_AMD_LAYERS": "1", "SGLANG_AMD_LAYERS_DESCRIBING": "1"},
    )  # fmt: skip
    for line in sys.stdin:
        if os.fork() == 0:
            with contextlib.redirect_stdout(sys.stderr):
                try:
                    reply = start(json.loads(line), describing)
                except BaseException as error:
                    traceback.print_exc()
                    reply = {"error": f"{type(error).__name__}: {error}"}
            print(json.dumps(reply), flush=True)
            os._exit(0)
        os.wait()
