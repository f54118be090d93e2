"""Changes a copy of a checkpoint, as a bad download, a careless merge or an edited config would."""

import copy
import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


class Checkpoint:
    """A copy, which `save` writes."""

    def __init__(self, source, folder):
        self.folder = Path(folder)
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*", "quantiz*_config.json"))
        self.config = json.loads((self.folder / "config.json").read_text())
        self.tensors = {
            name: one for path in Path(source).glob("*.safetensors") for name, one in load_file(path).items()
        }

    @property
    def method(self):
        return self.config["quantization_config"]

    def drop(self, *parts):
        """Every tensor whose name holds one of them."""
        kept = {name: one for name, one in self.tensors.items() if not any(part in name for part in parts)}
        assert len(kept) < len(self.tensors)
        self.tensors = kept
        return self

    def quantize(self, pattern, pack):
        """Each layer whose name ends in `pattern`. `pack` gives its tensors, by the last word of their names."""
        names = [
            name for name, one in self.tensors.items() if re.search(rf"(?:{pattern})\.weight$", name) and one.dim() == 2
        ]
        assert names
        for name in names:
            packed = pack(self.tensors.pop(name))
            self.tensors |= {name.removesuffix("weight") + part: one for part, one in packed.items()}
        return self

    def configure(self, method):
        self.config["quantization_config"] = copy.deepcopy(method)
        return self

    def save(self):
        tensors = {name: one.clone(memory_format=torch.contiguous_format) for name, one in self.tensors.items()}
        save_file(tensors, self.folder / "model.safetensors", {"format": "pt"})
        (self.folder / "config.json").write_text(json.dumps(self.config))
        return str(self.folder)


def _any_tensor(checkpoint, random):
    """Each kind is as likely as any other, though most of the tensors are experts'."""
    kinds = {}
    for name in sorted(checkpoint.tensors):
        kinds.setdefault((name.rpartition(".")[2], "experts" in name, checkpoint.tensors[name].dim()), []).append(name)
    return random.choice(random.choice(list(kinds.values())))


def drop(checkpoint, random):
    name = _any_tensor(checkpoint, random)
    layer = name.rpartition(".")[0]
    for other in (
        [other for other in checkpoint.tensors if other.startswith(f"{layer}.")] if random.random() < 0.3 else [name]
    ):
        del checkpoint.tensors[other]
    return name


def add(checkpoint, random):
    name = _any_tensor(checkpoint, random)
    layer, like = name.rpartition(".")[0], checkpoint.tensors[name]
    choices = {
        f"{layer}.bias": torch.ones(len(like) if like.dim() else 1),
        f"{layer}.weight_scale": torch.full((1,), 2.0),
        f"{layer}.weight_zero_point": torch.ones_like(like),
        f"{layer}.weight": torch.ones(like.shape),
        f"{layer}.lora_A.weight": torch.ones(4, 256),
        name.replace("layers.1.", "layers.2.").replace("layers.0.", "layers.7."): like,
        name.replace("experts.", "experts.1"): like,
        name.removeprefix("model."): like.flip(0) if like.dim() and like.itemsize > 1 else like,
    }
    added = random.choice([new for new in choices if new not in checkpoint.tensors])
    checkpoint.tensors[added] = choices[added]
    return added


def reshape(checkpoint, random):
    name = _any_tensor(checkpoint, random)
    tensor = torch.atleast_1d(checkpoint.tensors[name])
    dim = random.randrange(tensor.dim())
    size = tensor.shape[dim]
    forms = [
        lambda: tensor.narrow(dim, 0, size // 2),
        lambda: tensor.narrow(dim, 0, size - 1),
        lambda: tensor.narrow(dim, 0, 1),
        lambda: torch.cat([tensor, tensor], dim),
        lambda: torch.cat([tensor, tensor.narrow(dim, 0, 1)], dim),
        lambda: tensor.transpose(0, -1),
        lambda: tensor.flatten(),
    ]
    checkpoint.tensors[name] = random.choice(forms)()
    return name


def spoil(checkpoint, random):
    name = _any_tensor(checkpoint, random)
    tensor = checkpoint.tensors[name].clone()
    values, place = tensor.view(-1), random.randrange(tensor.numel())
    if random.random() < 0.3:
        kinds = [torch.float16, torch.float32, torch.int8, torch.int32]
        tensor = tensor.float().to(random.choice([kind for kind in kinds if kind != tensor.dtype]))
    elif tensor.is_floating_point():
        values[place] = random.choice([torch.nan, torch.inf, 0.0])
    else:
        values[place] = 255 if tensor.dtype == torch.uint8 else values[place] ^ random.choice([1, 0x55])
    checkpoint.tensors[name] = tensor
    return name


_SIZES = (
    "num_hidden_layers", "intermediate_size", "moe_intermediate_size", "num_attention_heads", "num_key_value_heads",
    "vocab_size", "num_experts", "num_local_experts", "n_routed_experts", "n_shared_experts", "q_lora_rank",
)  # fmt: skip
_SETTINGS = {
    "tie_word_embeddings": [True, False], "attention_bias": [True, False], "rms_norm_eps": [1e-2],
    "bits": [2, 4, 8], "num_bits": [4, 8], "group_size": [-1, 32, 64, 128, 256], "sym": [True, False, "false"],
    "symmetric": [True, False], "desc_act": [True, False], "static_groups": [True], "lm_head": [True, False],
    "actorder": [None, "group"], "strategy": ["channel", "tensor"], "weight_block_size": [None, [64, 64], [1, 128]],
    "checkpoint_format": ["gptq", "gptq_v2"], "version": ["gemv"], "zero_point": [False],
    "quant_method": ["awq", "gptq", "fp8"], "activation_scheme": ["static"], "quantization_config": [None],
    "ignore": [[], ["re:.*mlp.*"]], "exclude": [[], ["*mlp*"]], "modules_to_not_convert": [[], ["mlp"], ["k_proj"]],
    "dynamic": [{}, {"-:.*mlp.*": {}}, {"+:.*v_proj": {"bits": 8, "sym": True}}], "extra_config": [{}],
    "targets": [["Linear"], ["re:.*up_proj"]],
    "kv_cache_scheme": [{"type": "float", "num_bits": 8, "strategy": "tensor"}],
}  # fmt: skip


def _places(config):
    for key, value in config.items():
        if (key in _SETTINGS and (key != "dynamic" or isinstance(value, dict))) or (key in _SIZES and value):
            yield config, key
        if isinstance(value, dict):
            yield from _places(value)


def change_a_key(checkpoint, random):
    places = list(_places(checkpoint.config))
    key = random.choice(sorted({key for _, key in places}))
    holder = random.choice([holder for holder, own in places if own == key])
    now = holder[key]
    values = _SETTINGS[key] if key in _SETTINGS else [max(1, now // 2), 2 * now]
    holder[key] = random.choice([value for value in values if value != now] or values)
    if key == "num_hidden_layers" and "layer_types" in holder:
        holder["layer_types"] = (2 * holder["layer_types"])[: holder[key]]
    if key == "quantization_config":
        del holder[key]
    return f"{key} = {holder.get(key)}"


KINDS = (drop, add, reshape, spoil, change_a_key)
