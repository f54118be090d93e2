"""Finds and reads a model's config.json, and downloads nothing else."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..gguf_file.folder import folder_of
from ..utils.limits import PastLimit, parse_config, read_up_to

MAX_BYTES = 2**24


def _config_path(model: str, revision: str | None) -> Path:
    local = Path(folder_of(model, revision)).expanduser()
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


def _read(path: Path) -> dict[str, Any]:
    content = read_up_to(path, MAX_BYTES, "Pass the model's folder, which holds its config.json.")
    return parse_config(content, path, "Download the model's config again.")


def read_config(model: str, revision: str | None = None) -> dict[str, Any]:
    return _read(_config_path(model, revision))


def check_limits(model: str, revision: str | None = None) -> None:
    """Raises PastLimit for any of a model's configs. What else is wrong with them is for SGLang to judge.

    A GGUF file's header is judged whole, and raises BadFile.
    """
    model = folder_of(model, revision)
    paths, local = [], Path(model).expanduser()
    with suppress(UserError):
        paths.append(_config_path(model, revision))
    if paths and paths[0].name == "config.json":
        paths += sorted({*paths[0].parent.glob("*_config.json"), *paths[0].parent.glob("params.json")})
    # A file of weights is no config.
    for path in (path for path in paths if path != local or path.suffix == ".json"):
        try:
            _read(path)
        except PastLimit:
            raise
        except UserError:
            continue
