"""Keeps, in the cache, a folder that stands for a GGUF file: what SGLang expects beside a checkpoint's weights."""

import hashlib
import json
import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from ..errors import UserError
from ..settings import settings
from ..utils.files import write_atomically
from ..utils.limits import parse_config
from .config import config_of
from .contents import Contents, read_contents
from .ollama import in_llama_cpps_terms
from .source import is_gguf, locate

_CONTENTS = "gguf.json"


class BadFile(UserError):
    """The model is named as a GGUF file, and that cannot be served."""


def _write(path: Path, content: Any) -> None:
    try:
        write_atomically(path, content if isinstance(content, bytes) else json.dumps(content, indent=2).encode())
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror}. Set SGLANG_AMD_LAYERS_CACHE to another folder."
        ) from error


def _made(model: str, revision: str | None, download_dir: str | None) -> str:
    parts, instead = locate(model, revision, download_dir)
    # What an older release wrote is written again.
    code = [path.read_text() for path in sorted(Path(__file__).parent.glob("*.py"))]
    digest = hashlib.sha256(json.dumps([parts, code]).encode()).hexdigest()[:16]
    stem = re.sub(r"\W+", "-", Path(parts[0].name).name.lower().removesuffix(".gguf"))[:64]
    folder = settings().cache.absolute() / "gguf" / f"{stem}-{digest}"
    if not (folder / _CONTENTS).exists():
        file = in_llama_cpps_terms(read_contents(parts, instead))
        _write(folder / "config.json", parse_config(json.dumps(config_of(file)), file.name, ""))
        own = {key: value for key, value in file.metadata.items() if not key.startswith("tokenizer.")}
        _write(folder / _CONTENTS, msgspec.json.encode(replace(file, metadata=own)))
    return str(folder)


def folder_of(model: str | Path, revision: str | None = None, download_dir: str | None = None) -> str:
    """With its config.json. It reads only the header, and any other model is returned as it is."""
    model = str(model)
    try:
        return _made(model, revision, download_dir) if is_gguf(model) else model
    except UserError as error:
        raise BadFile(*error.args) from error


@cache
def contents_in(folder: str) -> Contents | None:
    """Without the tokenizer's keys. None for a model that is not in GGUF."""
    path = Path(folder, _CONTENTS)
    return msgspec.json.decode(path.read_bytes(), type=Contents) if path.is_file() else None


def config_in(folder: str) -> dict[str, Any]:
    """As the file has it, whatever a flag overrides."""
    return json.loads(Path(folder, "config.json").read_bytes())


def tokenizer_folder(folder: str) -> str:
    """Beside the config.json of some models, transformers would put another split in place of the file's."""
    return str(Path(folder, "tokenizer"))


def add_tokenizer(folder: str, is_needed: bool = True) -> None:
    """Apart, since it takes transformers. Where the user names another, only the stop tokens and the sampling are."""
    wanted = Path(tokenizer_folder(folder), "tokenizer.json") if is_needed else Path(folder, "generation_config.json")
    if wanted.exists() or not (known := contents_in(folder)):
        return
    from . import tokenizer

    file = in_llama_cpps_terms(read_contents(known.parts))
    if not is_needed and "tokenizer.ggml.tokens" not in file.metadata:
        return
    if len(file.get("tokenizer.ggml.tokens", list[str])) > config_in(folder)["vocab_size"]:
        raise UserError(f"{file.name} has more tokens than its embedding has rows. Convert it again.")
    _write(Path(folder, "generation_config.json"), tokenizer.generation_config(file))
    if is_needed:
        content = tokenizer.tokenizer_of(file).to_str().encode()
        _write(wanted.with_name("tokenizer_config.json"), tokenizer.tokenizer_config(file))
        _write(wanted, content)
