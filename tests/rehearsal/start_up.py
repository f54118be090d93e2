"""Starts SGLang as far as it goes without a GPU, once for each scenario on standard input.

Each scenario runs in a fork, which saves importing torch and transformers again.
"""

import contextlib
import json
import os
import sys
import traceback

import torch
import transformers.modeling_utils  # noqa: F401
import triton


def as_a_launcher(flags):
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.server_args import prepare_server_args

    args = prepare_server_args(flags)
    args.resolve_once()
    resolved = resolving_view(args)
    return {
        "attention": resolved.attention_backend,
        "decode_graphs": resolved.cuda_graph_config.decode.backend != "disabled",
        "max_bs": resolved.cuda_graph_config.decode.max_bs,
    }


def start(scenario):
    os.environ.update(scenario["env"])
    sys.path[:0] = scenario["path"]
    sys.argv[1:] = scenario["flags"]
    import rocm_identity

    rocm_identity.patch_torch(torch)
    rocm_identity.patch_triton(triton)
    # The order of a spawned scheduler, or of sglang.Engine: the import comes before any general plugin.
    import sglang.srt.managers.scheduler
    from sglang.srt.plugins import load_plugins

    load_plugins()
    result = as_a_launcher(scenario["flags"])
    import sglang.srt.constrained.xgrammar_backend
    import sglang.srt.models.gemma2
    import sglang.srt.models.llama
    import sglang.srt.models.qwen3
    from sglang.srt.utils.aiter import use_aiter

    return result | {
        "use_aiter": bool(use_aiter()),
        "norm": sglang.srt.models.qwen3.RMSNorm.__module__,
        "stand_ins": [name for name in ("aiter", "sgl_kernel") if not hasattr(sys.modules[name], "__file__")],
    }


if __name__ == "__main__":
    for line in sys.stdin:
        if os.fork() == 0:
            with contextlib.redirect_stdout(sys.stderr):
                try:
                    reply = start(json.loads(line))
                except BaseException as error:
                    traceback.print_exc()
                    reply = {"error": f"{type(error).__name__}: {error}"}
            print(json.dumps(reply), flush=True)
            os._exit(0)
        os.wait()
