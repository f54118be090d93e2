"""Finds a checkpoint's safetensors files, on disk or on the Hub, and reads their headers."""

import logging
import os
from functools import lru_cache
from pathlib import Path
from typing import Any

import huggingface_hub
from safetensors import SafetensorError, safe_open
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.model_loader.loader import DefaultModelLoader

from ...errors import UserError, one_line
from ...gguf_file.folder import contents_in
from ...settings import DESCRIBING
from .headers import Header, Headers
from .names import MTP, section_of

logger = logging.getLogger(__name__)

_FORMATS = ("auto", "safetensors", "mistral", "fastsafetensors", "instanttensor")
# Building CLIP replaces it with one that takes fewer arguments.
_prepare_weights = DefaultModelLoader._prepare_weights


def _read(path: Path) -> dict[str, Header]:
    try:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            return {name: Header(one.get_dtype(), tuple(one.get_shape())) for name, one in slices.items()}
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is cut short or damaged ({one_line(error)}). Download that file again.") from error


@lru_cache(maxsize=2)
def _read_all(paths: tuple[Path, ...]) -> dict[str, Header]:
    tensors: dict[str, Header] = {}
    for path in paths:
        more = _read(path)
        if (twice := tensors.keys() & more.keys()) and not any(path.parent.glob("*.safetensors.index.json")):
            raise UserError(
                f"{min(twice)} is in {path.name} and in another file of {path.parent}, and no index says which counts. "
                "Remove the files that are left from another checkpoint."
            )
        tensors |= more
    return tensors


def _on_disk(model: str, revision: str | None, load_config: Any) -> dict[str, Header]:
    """Of the very files that SGLang will load. It downloads them, if they are on the Hub."""
    try:
        loader = DefaultModelLoader(load_config)
        _, files, is_safetensors = _prepare_weights(loader, model, revision, True, verify_checksum=False)
    except RuntimeError as error:
        if "shard file(s) missing" in str(error):
            raise UserError(f"{one_line(error)}. Download the missing files.") from error
        return {}  # There are none, or the model has them in folders of its own.
    return _read_all(tuple(map(Path, sorted(files)))) if is_safetensors else {}


@lru_cache(maxsize=2)
def _on_the_hub(model: str, revision: str | None) -> dict[str, Header]:
    try:
        files = huggingface_hub.get_safetensors_metadata(model, revision=revision).files_metadata.values()
    except Exception as error:  # The Hub's client raises its HTTP library's errors as well as its own.
        logger.info("The tensors of %s are out of reach (%s), so its config stands in.", model, type(error).__name__)
        return {}
    return {name: Header(one.dtype, tuple(one.shape)) for file in files for name, one in file.tensors.items()}


def _without_downloading(model: str, revision: str | None, load_config: Any) -> dict[str, Header]:
    config = huggingface_hub.try_to_load_from_cache(model, "config.json", load_config.download_dir, revision)
    try:
        cached = _on_disk(str(Path(config).parent), None, load_config) if isinstance(config, str) else {}
    except UserError:
        cached = {}  # A download that is not finished yet.
    return cached or _on_the_hub(model, revision)


def tensor_names(model: str, revision: str | None, download_dir: str | None) -> list[str]:
    """Without downloading any weights. Empty if they are out of reach, or not in safetensors."""
    if contents_in(model):
        return []
    read = _on_disk if Path(model).is_dir() else _without_downloading
    return list(read(model, revision, LoadConfig(download_dir=download_dir)))


def draft_names(config: Any, tensors: dict[str, Header]) -> dict[str, str]:
    architecture = config.hf_config.architectures[0] if config.is_draft_model else ""
    if architecture.endswith("NextN"):
        return {"model.decoder.": f"model.layers.{config.num_hidden_layers}."}
    if architecture.endswith("MTP") and any(section_of(name) == MTP for name in tensors):
        return {"model.layers.": "mtp.layers."}
    return {}


def headers_of(config: Any, load_config: Any) -> Headers | None:
    """`config` is SGLang's ModelConfig. None if there are no files, or none in safetensors."""
    model, revision = config.model_path, config.revision
    if getattr(load_config.load_format, "value", None) not in _FORMATS or "://" in model:
        return None
    if Path(model).is_dir():
        tensors = _on_disk(model, revision, load_config)
    elif config.quantization is None and not config.is_multimodal:
        return None
    else:
        read = _without_downloading if os.environ.get(DESCRIBING) else _on_disk
        tensors = read(model, revision, load_config)
    return Headers(tensors, draft_names(config, tensors)) if tensors else None
