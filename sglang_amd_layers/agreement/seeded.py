"""transformers' side: it seeds a miniature, saves it, and says what it computes. For a process without SGLang."""

import gc
import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.initialization import no_init_weights

from .corrections import correct
from .miniature import PLAIN_TOKENS, Config, parsed
from .outputs import Outputs, Served, recording_inputs

_MAX_PARAMETERS = 2**28

_model: Any = None
"""The one that was saved last."""


def prepare() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def _seed(model: Any, tensors: dict[str, Tensor], seed: int) -> None:
    """So that every part counts in the result: attention is sharp, and no gain is 1 nor any bias 0."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in tensors.items():
        # xIELU saves its constants.
        if not tensor.is_floating_point() or name.endswith((".beta", ".eps")):
            continue
        owner = model.get_submodule(name.rpartition(".")[0])
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("A_log"):
            # A recurrent state then lasts for tens of tokens.
            tensor.copy_(noise / 2 - 3)
        elif isinstance(owner, torch.nn.Linear) and name.endswith(".bias"):
            tensor.copy_(0.2 * noise)
        elif (tensor.squeeze().dim() < 2 and not isinstance(owner, torch.nn.Linear)) or re.search("bias|norm", name):
            # Around transformers' own start, which is 0 or 1 for a gain as the class has it.
            tensor.add_(0.2 * noise)
        else:
            tensor.copy_(noise * 1.2 * tensor.shape[-1] ** -0.5)


def _even_out_the_scores(model: Any) -> None:
    """Training makes up for a config's own scale of the scores. Else they would magnify rounding, or not count."""
    for attention in model.modules():
        last: Any = getattr(attention, "q_norm", None) or getattr(attention, "q_proj", None)
        if (
            getattr(last, "weight", None) is not None
            and hasattr(attention, "scaling")
            and hasattr(attention, "head_dim")
        ):
            last.weight *= attention.head_dim**-0.5 / attention.scaling


def _language_model(model: Any) -> list[Any]:
    is_text_only = model.config.get_text_config() is model.config
    return (
        [model]
        if is_text_only
        else [part for part in (model.get_decoder(), model.get_output_embeddings()) if part is not None]
    )


def save(config: Config, folder: Path, seed: int) -> None:
    """A tower is left out, as no image is compared."""
    global _model
    _model = None
    gc.collect()
    settings, kind = parsed(config), getattr(transformers, config["architectures"][0])
    if not isinstance(settings, kind.config_class):
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(settings)]
    with no_init_weights():
        # Eager attention, as the fused kind skips logit caps.
        model = kind._from_config(settings, attn_implementation="eager", experts_implementation="eager").eval()
    model.tie_weights()
    parts = _language_model(model)
    if (count := sum(tensor.numel() for part in parts for tensor in part.parameters())) > _MAX_PARAMETERS:
        raise MemoryError(f"it would still have {count:,} parameters")
    torch.manual_seed(seed)
    parts[0].initialize_weights()
    own = {id(tensor) for part in parts for tensor in part.state_dict(keep_vars=True).values()}
    tensors = {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if id(tensor) in own}
    with torch.no_grad():
        _seed(model, tensors, seed)
        _even_out_the_scores(parts[0])
        for tensor in tensors.values():
            # As in a real checkpoint. SGLang keeps a few small ones in bfloat16 whatever the model is in.
            if tensor.is_floating_point():
                tensor.copy_(tensor.bfloat16())
    model.save_pretrained(folder, state_dict={name: tensor.detach() for name, tensor in tensors.items()})
    (folder / "config.json").write_text(json.dumps(config))
    correct(model)
    _model = model


@torch.no_grad()
def outputs(requests: list[Served]) -> list[Outputs]:
    """Each request in one pass, with no cache."""
    found = []
    for request in requests:
        inputs = {"input_ids": torch.tensor([request.tokens]), "use_cache": False}
        if getattr(_model.config, "prefix_lm", False):
            # Its prompt's tokens all see each other.
            inputs["token_type_ids"] = (torch.arange(len(request.tokens)) < request.prompt_length).long()[None]
        with recording_inputs(_model) as recorded:
            logits = _model(**inputs).logits[0]
        found.append(Outputs(logits[:, PLAIN_TOKENS].float().numpy(), recorded))
    return found
