"""Finds and reads a model's config.json, and downloads nothing else."""

import json
from pathlib import Path
from typing import Any

from .errors import UserError


def _config_path(model: str, revision: str | None) -> Path:
    local = Path(model).expanduser()
    if local.exists():
        return local / "config.json" if local.is_dir() else local
    if model.startswith(("/", ".", "~")) or model.endswith(".json"):
        raise UserError(f"{model} does not exist. Pass a model's folder, its config.json, or its name on the Hub.")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model, "config.json", revision=revision)
        return Path(cached if isinstance(cached, str) else hf_hub_download(model, "config.json", revision=revision))
    except Exception as error:  # The Hub's client raises its HTTP library's errors as well as its own.
        raise UserError(
            f"{model} is no local path, and its config.json could not be had from the Hugging Face Hub "
            f"({type(error).__name__}). Check the name, or pass the model's folder."
        ) from error


def read_config(model: str, revision: str | None = None) -> dict[str, Any]:
    path = _config_path(model, revision)
    try:
        if path.stat().st_size > 2**24:
            raise UserError(f"{path} is too large to be a config.json. Pass the model's folder.")
        # From bytes, json works out the encoding and drops a byte-order mark.
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Pass a folder that holds a config.json.") from error
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not valid JSON: {error}. Download the model's config again.") from error
    if not isinstance(config, dict):
        raise UserError(f"{path} must hold one JSON object, as a model's config.json does.")
    return config
