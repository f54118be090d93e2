"""Faults to plant on SGLang's side of a comparison, before it builds the miniature."""

import torch


def _once_loaded(change):
    from sglang.srt.model_executor.model_runner import ModelRunner

    load = ModelRunner.load_model
    ModelRunner.load_model = lambda runner: (load(runner), change(runner.model))


def _before_each_pass(change):
    def wrap(model):
        forward = model.forward
        model.forward = lambda ids, positions, batch, **more: forward(ids, change(positions, batch), batch, **more)

    _once_loaded(wrap)


def window_one_too_long():
    def widen(model):
        for layer in model.model.layers:
            layer.self_attn.attn.sliding_window_size += 1

    _once_loaded(widen)


def dropped_bias():
    _once_loaded(lambda model: model.model.layers[1].self_attn.qkv_proj.bias.data.zero_())


def gain_of_one_plus_the_weight():
    _once_loaded(lambda model: model.model.layers[1].post_attention_layernorm.weight.data.add_(1))


def another_epsilon():
    _once_loaded(lambda model: setattr(model.model.layers[0].input_layernorm, "variance_epsilon", 1e-5))


def rope_length_doubled():
    from sglang.srt.layers.rotary_embedding import factory

    read = factory._get_rope_param
    factory._get_rope_param = lambda rope, key, *rest: read(rope, key, *rest) * (2 if "original" in key else 1)


def no_routing_factor():
    from sglang_amd_layers.fixes.architectures import configs

    configs.MISREAD["exaone_moe"] = {"routed_scaling_factor": 1.0}


def decode_one_position_late():
    _before_each_pass(lambda positions, batch: positions + batch.forward_mode.is_decode())


def prefix_forgotten(length):
    """Only a prefix of this length, so the fault shows only if the comparison really has one."""

    def restart(positions, batch):
        return positions - length if batch.forward_mode.is_extend() and positions[0] == length else positions

    _before_each_pass(restart)


def positions_run_on():
    """From one request of a batch into the next."""
    _before_each_pass(lambda positions, batch: positions[0] + torch.arange(len(positions)))
