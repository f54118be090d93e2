"""Pools and normalizes an embedding as the checkpoint's sentence-transformers files ask. SGLang goes by the class."""

from pathlib import Path
from typing import Any

import msgspec
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from sglang.srt.layers.pooler import Pooler, PoolingType
from sglang.srt.runtime_context import get_model

from ...errors import UserError
from ...utils.limits import load_json

# As sentence-transformers names them today, and as its older files do.
_MODES = {
    "cls": PoolingType.CLS, "cls_token": PoolingType.CLS, "mean": PoolingType.MEAN, "mean_tokens": PoolingType.MEAN,
    "lasttoken": PoolingType.LAST,
}  # fmt: skip
_INSTEAD = "Serve it with sentence-transformers, or use another model."


class _Module(msgspec.Struct):
    type: str
    path: str


def _folder_with(config: Any, name: str) -> Path:
    if Path(config.model_path).exists():
        return Path(config.model_path)
    try:
        return Path(snapshot_download(config.model_path, revision=config.revision, allow_patterns=name))
    except LocalEntryNotFoundError as error:
        raise UserError(
            f"{config.model_path}'s {name}, which says how to pool its tokens, is not in the cache, and the Hub is out "
            f"of reach. Once online, run: hf download {config.model_path} --include '*.json'"
        ) from error


def _read(config: Any, name: str, kind: Any) -> Any:
    """None if the checkpoint has no such file."""
    path = _folder_with(config, name) / name
    if not path.exists():
        return None
    try:
        return msgspec.convert(load_json(path.read_bytes(), path), kind)
    except (ValueError, msgspec.ValidationError) as error:
        raise UserError(f"{path} is damaged: {error}. Download it again.") from error


def _mode(config: Any, folder: str) -> Any:
    if not (asked := _read(config, f"{folder}/config.json", dict[str, Any])):
        raise UserError(f"modules.json names {folder}, but the checkpoint has no {folder}/config.json. Download it.")
    flagged = [key.removeprefix("pooling_mode_") for key, is_on in asked.items() if "_mode_" in key and is_on]
    named = asked.get("pooling_mode") or flagged
    mode = named if isinstance(named, str) else " and ".join(named)
    if mode not in _MODES:
        raise UserError(f"This model's tokens are pooled by {mode or 'no mode'}, which SGLang lacks. {_INSTEAD}")
    return _MODES[mode]


def pool_as_asked(model: Any, config: Any) -> None:
    """`config` is SGLang's ModelConfig."""
    pooler = getattr(model, "pooler", None)
    if config.is_generation or not isinstance(pooler, Pooler):
        return
    modules = _read(config, "modules.json", list[_Module]) or ()
    folders = {module.type.rpartition(".")[2]: module.path for module in modules}
    # Only EmbeddingGemma's class loads the Dense modules.
    known = {"Transformer", "Pooling", "Normalize", *["Dense"] * (getattr(model, "projector", None) is not None)}
    if unknown := sorted(folders.keys() - known):
        raise UserError(f"This model's modules.json has a {unknown[0]} module, which SGLang would skip. {_INSTEAD}")
    if "Pooling" in folders and "Dense" not in folders:
        pooler.pooling_type = _mode(config, folders["Pooling"])
        pooler.normalize = "Normalize" in folders and not get_model().disable_normalize_embedding
