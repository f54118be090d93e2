"""What the plugin hooks, subclasses, patches or copies. `python -m tests.upstream.fingerprints` stores it anew."""

import json
import os
import pkgutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from tests.upstream.sources import digests, place_of

STORED = Path(__file__).with_suffix(".json")
_OUTSIDE = ("sglang.", "transformers.")
_DEEPSEEK = "srt.models.deepseek_common"
# What no `Hook` and no base class names: each file of ours, and what it patches, copies or works around in SGLang.
UNHOOKED = {
    "fixes/architectures": [
        "srt.layers.pooler.Pooler",
        "srt.layers.rotary_embedding.rope_variant.DynamicNTKScalingRotaryEmbedding",
        "srt.layers.rotary_embedding.rope_variant.Phi3LongRoPEScaledRotaryEmbedding",
        # Were SGLang to mend these, our repair would be applied on top.
        "srt.models.gpt_j.GPTJForCausalLM",
        "srt.models.llama4.Llama4ForCausalLM",
        "srt.models.phi.PhiForCausalLM",
        "srt.models.qwen3_vl_moe.Qwen3VLMoeForConditionalGeneration",
    ],
    "layers/attention/backend.py": [
        "kernels.ops.attention.decode_attention.decode_attention_fwd",
        "kernels.ops.attention.extend_attention.extend_attention_fwd",
        "kernels.ops.attention.extend_attention._fwd_kernel",
    ],
    "layers/speculation": [
        "srt.speculative.eagle_worker_v2.EagleDraftWorker",
        "srt.speculative.eagle_worker_v2.EAGLEWorkerV2",
        "srt.speculative.adaptive_spec_params.AdaptiveSpeculativeParams",
        "srt.models.qwen3_5_mtp.Qwen3_5ForCausalLMMTP",
        "srt.models.llama_eagle3.LlamaForCausalLMEagle3",
    ],
    # A recording replays whatever these launched, so they must read nothing that the stand-in for the batch lacks.
    "plugin/step_graphs.py": [
        "srt.speculative.eagle_worker_common.run_eagle_verify",
        "srt.speculative.eagle_utils.eagle_sample",
        "srt.speculative.spec_utils.prepare_mamba_track_for_verify",
        "srt.sampling.sampling_batch_info.SamplingFacts",
    ],
    "layers/quantization/gated_mlp.py": [
        "srt.models.qwen2.Qwen2MLP",
        "srt.models.qwen2_moe.Qwen2MoeMLP",
        "srt.models.llama.LlamaMLP",
        "srt.models.gemma3_causal.Gemma3MLP",
    ],
    "plugin/prefill_graphs.py": [
        "srt.arg_groups.cuda_graph_hook.handle_cuda_graph_config",
        "srt.layers.attention.linear.gdn_backend.GDNAttnBackend.supports_prefill_graph_extend",
        "srt.layers.attention.linear.gdn_backend.GDNAttnBackend._prefill_graph_extend_supported",
        "srt.layers.attention.triton_backend_hip.init_full_cg_extend_metadata",
    ],
    "layers/attention/block.py": [
        "srt.models.qwen3.Qwen3Attention",
        "srt.models.qwen3_moe.Qwen3MoeAttention",
        "srt.models.gemma3_causal.Gemma3Attention",
        "srt.models.gemma4_causal.Gemma4Attention",
        "srt.models.qwen3_5.Qwen3_5AttentionDecoderLayer",
        "srt.models.qwen3_next.Qwen3HybridAttentionDecoderLayer",
        "srt.layers.attention.triton_backend_hip.fused_kv_write_buffers",
    ],
    "layers/checkpoint": [
        "srt.layers.linear.ColumnParallelLinear.weight_loader",
        "srt.layers.linear.MergedColumnParallelLinear.weight_loader",
        "srt.layers.linear.QKVParallelLinear.weight_loader",
        "srt.layers.linear.RowParallelLinear.weight_loader",
        "srt.layers.moe.fused_moe_triton.layer.FusedMoE.weight_loader",
        "srt.layers.moe.fused_moe_triton.layer.FusedMoE._weight_loader_expert_ids",
        "srt.model_loader.loader.DefaultModelLoader._prepare_weights",
        "srt.models.llama.LlamaForCausalLM._legacy_load_weights",
    ],
    "layers/attention/decode_windows.py": ["srt.layers.attention.triton_backend.update_sliding_window_buffer"],
    "layers/moe/scaling.py": [
        "srt.models.deepseek_v2.DeepseekV2MoE",
        "srt.models.glm4_moe.Glm4MoeSparseMoeBlock",
        "srt.models.glm4_moe_lite.Glm4MoeLiteSparseMoeBlock",
        "srt.models.minicpm5.MiniCPM5Moe",
        "srt.layers.moe.topk.is_routed_scaling_factor_fused_in_topk",
    ],
    "plugin/dry_run/meta.py": [
        "srt.batch_invariant_ops.batch_invariant_ops.enable_batch_invariant_mode",
        "srt.mem_cache.kv_cache_configurator.KVCacheConfigurator._resolve_memory_pool_config",
    ],
    "layers/attention/mla.py": [
        f"{_DEEPSEEK}.attention_forward_methods.forward_mla_rocm.rocm_absorb_q_bmm",
        f"{_DEEPSEEK}.attention_forward_methods.forward_mla_rocm.rocm_absorb_v_bmm",
        f"{_DEEPSEEK}.deepseek_weight_loader.DeepseekV2WeightLoaderMixin.post_load_weights",
    ],
    "fixes/mla_scales.py": [
        f"{_DEEPSEEK}.utils.fuse_qkv_a_proj_tensors",
        f"{_DEEPSEEK}.deepseek_weight_loader.DeepseekV2WeightLoaderMixin.do_load_weights",
    ],
    "layers/attention/delta_net.py": [
        "srt.models.qwen3_5.Qwen3_5GatedDeltaNet.forward",
        "srt.layers.attention.linear.gdn_backend.GDNAttnBackend.forward_decode",
    ],
    "layers/baselines/kernels.py": [
        "kernels.ops.attention.fla.chunk_fwd.chunk_gated_delta_rule_fwd_kkt_solve_kernel",
        "srt.layers.attention.linear.gdn_backend.GDNAttnBackend.forward_decode",
        "srt.layers.attention.linear.gdn_backend.GDNAttnBackend.forward_extend",
    ],
    "layers/baselines/experts.py": [
        "srt.layers.moe.moe_runner.aiter.AiterRunnerCore.run",
        "srt.layers.moe.token_dispatcher.standard.StandardDispatcher.dispatch",
        "srt.layers.quantization.compressed_tensors.schemes.CompressedTensorsW8A8Fp8MoE.create_moe_runner",
        "srt.layers.quantization.fp8.Fp8MoEMethod._resolve_moe_runner_backend",
    ],
    "layers/baselines/qk_rope.py": ["srt.models.qwen3.aiter_fused_qk_norm_rope_set_kv"],
    "layers/baselines/fp8.py": ["srt.layers.layer_boundary.residual.add_norm.NormQuantReadout"],
    "fixes/kernel_configs.py": [
        "srt.batch_invariant_ops.batch_invariant_ops.matmul_kernel_persistent",
        "srt.batch_invariant_ops.batch_invariant_ops.bmm_kernel_persistent",
    ],
    "layers/attention/vision.py": [
        "srt.layers.attention.vision.VisionTritonAttention",
        "srt.models.gemma4_vision.Gemma4VisionAttention",
    ],
    "ops/attention/aiter_attention.py": [
        "srt.layers.attention.aiter_backend.AiterAttnBackend.forward_decode",
        "srt.layers.attention.aiter_backend.AiterAttnBackend.forward_extend",
    ],
    "plugin/dry_run/absent_gpu.py": [
        "srt.layers.quantization.compressed_tensors.compressed_tensors.CompressedTensorsConfig._check_scheme_supported",
        "srt.layers.quantization.quark.quark.QuarkConfig._check_scheme_supported",
    ],
    "plugin/comparing.py": ["srt.entrypoints.engine._wait_for_scheduler_ready"],
    "plugin/dry_run/dry_launch.py": ["srt.arg_groups.memory_hook.get_device_memory_capacity"],
    "plugin/flag.py": ["srt.server_args.ServerArgs.add_cli_args", "srt.server_args.ServerArgs.from_cli_args"],
    "plugin/hooks.py": [
        "srt.plugins.hook_registry.HookRegistry",
        "srt.arg_groups.resolution_hooks.register_resolution_hook",
        "srt.arg_groups.model_path_hook.handle_model_source_paths",
    ],
    "plugin/dry_run/miniature_run.py": ["srt.managers.scheduler.Scheduler.event_loop_normal"],
    "plugin/loading.py": [
        "srt.runtime_context.publish",
        "srt.plugins.load_plugins",
        "srt.arg_groups.validation_hook.validate_removed_options",
    ],
    "plugin/locking.py": ["srt.server_args.ServerArgs.url"],
    "fixes/speculation.py": [
        "kernels.ops.speculative.target_only_sampling.tree_speculative_sampling_target_only_triton",
        "kernels.ops.speculative.spec_tree.verify_tree_greedy_triton",
        "srt.speculative.dflash_utils._DFLASH_SAMPLING_VERIFY_AVAILABLE",
    ],
    "fixes/models.py": [
        "srt.layers.layernorm._has_vllm_rms_norm",
        "srt.layers.rotary_embedding.base.RotaryEmbedding.forward_native",
    ],
}


def _hooked():
    from sglang_amd_layers import Machine
    from sglang_amd_layers.fixes.requests import batching
    from sglang_amd_layers.hardware import machine
    from sglang_amd_layers.plugin import hooks

    hosts = [("cpu", ()), ("gfx1100", ()), ("gfx1201", ()), ("sm90", ())]
    hosts += [(arch, libraries) for arch in ("gfx942", "gfx950") for libraries in ((), ("aiter",))]
    found = list(batching.HOOKS)
    hooks.apply, hooks.install_for_a_model = found.extend, lambda: None
    hooks.register_resolution_hook = lambda step: lambda function: None
    for arch, libraries in hosts:
        machine.assume(host := Machine.for_arch(arch, libraries))
        hooks.install()
        found.extend(hooks._scheduler_hooks(host))
    return {hook.target for hook in found}


def _subclassed():
    for package in (import_module(f"sglang_amd_layers.{name}") for name in ("layers", "fixes", "stand_ins", "plugin")):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            ours = (one for one in vars(import_module(module.name)).values() if isinstance(one, type))
            bases = (base for one in ours if one.__module__ == module.name for base in one.__bases__)
            yield from (f"{base.__module__}.{base.__qualname__}" for base in bases)


def _print_places():
    from sglang_amd_layers.utils.processes import private_stdout

    replies, listed = private_stdout(), (f"sglang.{name}" for names in UNHOOKED.values() for name in names)
    names = {name for name in (*_subclassed(), *_hooked(), *listed) if name.startswith(_OUTSIDE)}
    json.dump(sorted(set(map(place_of, names))), replies)
    replies.flush()


def places():
    """From a process that sees no GPU and has no hook applied, so that every host gives the same list."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("SGLANG_")}
    env |= {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", f"from {__spec__.name} import _print_places; _print_places()"]
    return json.loads(subprocess.check_output(command, env=env, cwd=STORED.parents[2]))


def changes(stored):
    """name -> what the installed release did to it"""
    found = {}
    for place, before in stored.items():
        now = digests(place)
        for name in sorted(before.keys() | now.keys()):
            if before.get(name) != now.get(name):
                found[name] = "removed" if name not in now else "changed" if name in before else "added"
    return found


if __name__ == "__main__":
    before, now = json.loads(STORED.read_text()), {place: digests(place) for place in places()}
    told = changes(before) | dict.fromkeys(now.keys() - before.keys(), "now followed")
    for name, change in sorted((told | dict.fromkeys(before.keys() - now.keys(), "no longer followed")).items()):
        print(f"{change}: {name}")
    STORED.write_text(json.dumps(now, indent=1, sort_keys=True) + "\n")
