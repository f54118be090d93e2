"""Small faults to plant in the package, so that a validation has something to find."""

import inspect
import os
import signal
import sys
from dataclasses import replace


def wrap_routes(op, wrap):
    op.routes = {
        name: replace(route, run=wrap(route.run)) if name != "stock" else route for name, route in op.routes.items()
    }


def norm_one_percent_off(module):
    def with_a_larger_gain(run):
        return lambda x, weight, *rest, **config: run(x, weight * 1.01, *rest, **config)

    wrap_routes(module.RMS_NORM, with_a_larger_gain)


def attention_drops_a_key(module):
    def without_the_first_key(run):
        def decode(q, k_cache, v_cache, indptr, indices, *rest, **config):
            indices = indices.clone()
            firsts = indptr[: len(q)].long()
            indices[firsts] = indices[(firsts + 1).minimum(indptr[1 : len(q) + 1] - 1)]
            return run(q, k_cache, v_cache, indptr, indices, *rest, **config)

        return decode

    wrap_routes(module.DECODE, without_the_first_key)


def extend_forgets_the_prefix(module):
    def without_it(run):
        def extend(q, k, v, k_cache, v_cache, qo_indptr, kv_indptr, *rest, **config):
            return run(q, k, v, k_cache, v_cache, qo_indptr, kv_indptr * 0, *rest, **config)

        return extend

    wrap_routes(module.EXTEND, without_it)


def rope_one_position_late(module):
    def late_in_decode(run):
        # Attention sees only differences of position, so a shift of every token alike would be no fault.
        def rope(q, k, cos_sin, positions, *rest):
            slots = inspect.signature(run).bind(q, k, cos_sin, positions, *rest).arguments["slots"]
            return run(q, k, cos_sin, positions + (slots is not None), *rest)

        return rope

    wrap_routes(module.QK_ROPE, late_in_decode)


def delta_rule_forgets_too_fast(module):
    gating = module.fused_gdn_gating
    module.fused_gdn_gating = lambda a_log, *rest: gating(a_log + 0.1, *rest)


def one_graph_reads_stale_tokens(module):
    """The graph for four requests reads token 0 for the third. A draft's graph ends the server."""
    replay = module.FullCudaGraphBackend.replay

    def wrongly(backend, key, *args, **kwargs):
        runner = backend._cuda_graph_runner
        assert not runner.model_runner.is_draft_worker
        if key.size == 4:
            runner.buffers.input_ids[2 * runner.captured_req_width : 3 * runner.captured_req_width].zero_()
        return replay(backend, key, *args, **kwargs)

    module.FullCudaGraphBackend.replay = wrongly


def one_prefill_graph_reads_stale_tokens(module):
    replay = module.FullCudaGraphBackend.replay

    def wrongly(backend, key, *args, **kwargs):
        if key.size == 64:
            backend._cuda_graph_runner.buffers.input_ids[32:].zero_()
        return replay(backend, key, *args, **kwargs)

    module.FullCudaGraphBackend.replay = wrongly


def hooks_never_installed(module):
    module._scheduler_hooks = lambda machine: []


def head_left_out_of_the_table(module):
    module.LM_HEAD.is_planned = lambda route: False


def norm_quotes_private_things(module):
    def fail(*args, **kwargs):
        raise OSError("<b> | {HOME}/x /tmp/of_{LOGNAME} {HF_TOKEN}".format(**os.environ))

    wrap_routes(module.RMS_NORM, lambda run: fail)


def describer_crashes(module):
    module.describe = None


def kill_the_worker(*args):
    if sys.orig_argv[-1].endswith(".worker"):
        os.kill(os.getpid(), signal.SIGKILL)


FAULTS = {
    "worker killed at once": {"sglang_amd_layers": kill_the_worker},
    "worker killed in a check": {
        "sglang_amd_layers.ops.attention.rope": lambda module: wrap_routes(module.STORE_KV, lambda run: kill_the_worker)
    },
    "prefix": {"sglang_amd_layers.ops.attention.attention": extend_forgets_the_prefix},
    "no description": {"sglang_amd_layers.plugin.dry_run.dry_launch": describer_crashes},
    "norm": {"sglang_amd_layers.ops.norm": norm_one_percent_off},
    "attention": {"sglang_amd_layers.ops.attention.attention": attention_drops_a_key},
    "qk_rope": {"sglang_amd_layers.ops.attention.rope": rope_one_position_late},
    "delta rule": {"sglang.kernels.ops.attention.linear.fused_gdn_gating": delta_rule_forgets_too_fast},
    "stale replay": {"sglang.srt.model_executor.runner_backend.full_cuda_graph_backend": one_graph_reads_stale_tokens},
    "stale prefill": {
        "sglang.srt.model_executor.runner_backend.full_cuda_graph_backend": one_prefill_graph_reads_stale_tokens
    },
    "unplanned head": {"sglang_amd_layers.ops.gemm.linear": head_left_out_of_the_table},
    "a talkative error": {"sglang_amd_layers.ops.norm": norm_quotes_private_things},
    "not loaded": {"sglang_amd_layers.plugin.hooks": hooks_never_installed},
}
