"""Where transformers 5.19 itself departs from the model as it was trained, and SGLang does not."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor


def _scale_the_logits(model: Any) -> None:
    """The language model's own class applies logit_scale, and the one with a tower does not."""
    model.lm_head.register_forward_hook(lambda _, inputs, logits: logits * model.config.text_config.logit_scale)


def _read_the_ropes_base(model: Any) -> None:
    """DBRX's config has it in attn_config, which the RoPE passes over."""
    model.config.rope_parameters["rope_theta"] = model.config.attn_config.rope_theta
    model.transformer.rotary_emb = type(model.transformer.rotary_emb)(model.config)


def _norm_each_group(model: Any) -> None:
    """The kernels that Mamba 2 is trained with do, and transformers' torch form takes all groups as one."""

    def forward(norm: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
        groups = (hidden_states * F.silu(gate)).unflatten(-1, (model.config.n_groups, -1))
        return F.rms_norm(groups, groups.shape[-1:], eps=norm.variance_epsilon).flatten(-2) * norm.weight

    for layer in model.backbone.layers:
        layer.mixer.norm.forward = partial(forward, layer.mixer.norm)


def _leave_the_time_step(model: Any) -> None:
    """time_step_min is for initialization, and transformers also makes it a floor."""
    for mixer in (module for module in model.modules() if hasattr(module, "time_step_limit")):
        mixer.time_step_limit = tuple(model.config.time_step_limit)


_CORRECTIONS = {
    "cohere2_vision": _scale_the_logits,
    "dbrx": _read_the_ropes_base,
    "mamba2": _norm_each_group,
    "nemotron_h": _leave_the_time_step,
}


def correct(model: Any) -> None:
    is_transformers_own = type(model).__module__.startswith("transformers.")
    if is_transformers_own and (correction := _CORRECTIONS.get(model.config.model_type)):
        correction(model)
