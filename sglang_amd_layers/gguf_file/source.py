"""Finds the GGUF file that a model's name stands for, with all its parts, on disk or on the Hugging Face Hub."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError, one_line
from .header import AGAIN, MAGIC

_SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# Projectors for images, drafts and the like, which lie beside a model.
_NOT_A_MODEL = re.compile(r"mmproj|imatrix|(^|/)(mtp|dflash|eagle3|dspark)-", re.IGNORECASE)
_ON_THE_HUB = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]+)|/(.+\.gguf))?", re.IGNORECASE)
_PREFERRED = ("Q4_K_M", "Q8_0")
# llama.cpp's own recipes that have only types that we serve. Unsloth's, named UD, mix others in.
_SERVED = re.compile(r"(?<!UD-)(?<![a-z0-9])(Q[2-6]_K(_[SML])?|Q[458]_[01]|IQ4_(XS|NL)|IQ3_[SM])(?!\w)", re.IGNORECASE)
_TAG = re.compile(r"(?:UD-)?(?:[IT]?Q\d|MXFP|B?F\d\d)\w*", re.IGNORECASE)


class Part(NamedTuple):
    """A file. Most models have one."""

    name: str
    """A path, or a name within `repo`."""
    size: int
    version: str
    """The time at which it was written, or the commit of `repo`."""
    repo: str | None = None

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The Hub's client raises its HTTP library's errors as well as its own.
            where = f"{self.name} of {self.repo}" if self.repo else self.name
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise UserError(f"Cannot read {where} ({cause}). Check that it is within reach, and try again.") from error

    def _on_disk(self, cache: str | None = None) -> str | None:
        if self.repo is None:
            return self.name
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.repo, self.name, cache, self.version)
        return found if isinstance(found, str) else None

    def _from_the_hub(self, start: int, count: int) -> bytes:
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        url = hf_hub_url(str(self.repo), self.name, revision=self.version)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + count - 1}"}
        with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response:
            response.raise_for_status()
            if response.status_code != 206 and count < self.size:
                raise OSError(0, "the server does not send parts of a file")
            return response.read()

    def read(self, start: int, count: int) -> bytes:
        """Downloads nothing more."""
        with self._reaching():
            if path := self._on_disk():
                with Path(path).open("rb") as file:
                    content = os.pread(file.fileno(), count, start)
            else:
                content = self._from_the_hub(start, count)
        if len(content) != count:
            raise UserError(f"{self.name} is cut short. {AGAIN}")
        return content

    def download(self, cache: str | None = None) -> Path:
        from huggingface_hub import hf_hub_download

        with self._reaching():
            path = Path(
                self._on_disk(cache)
                or hf_hub_download(str(self.repo), self.name, revision=self.version, cache_dir=cache)
            )
            found = path.stat()
        if found.st_size != self.size or (self.repo is None and str(found.st_mtime_ns) != self.version):
            raise UserError(f"{path} has changed since its header was read. Start again once it is whole.")
        return path


def _has_magic(path: Path) -> bool:
    """Ollama keeps its files under names with no suffix."""
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def _files_in(folder: Path) -> list[Path]:
    """Repositories keep each split model in a folder of its own."""
    found = (path for pattern in ("*", "*/*") for path in folder.glob(pattern))
    return [path for path in found if path.suffix.lower() == ".gguf" and path.is_file()]


def _as_local(model: str) -> tuple[Path, str | None]:
    """A folder may be followed by a tag, as a repository is."""
    path, (folder, _, tag) = Path(model).expanduser(), model.rpartition(":")
    if not path.exists() and folder and Path(folder).expanduser().is_dir():
        return Path(folder).expanduser(), tag
    return path, None


def is_gguf(model: str) -> bool:
    path, tag = _as_local(model)
    if path.is_dir():
        return bool(tag) or (not (path / "config.json").exists() and bool(_files_in(path)))
    if path.is_file():
        return path.suffix.lower() == ".gguf" or (os.access(path, os.R_OK) and _has_magic(path))
    named = _ON_THE_HUB.fullmatch(model)
    return bool(named and named[2]) or (bool(re.search(r"[._-]gguf$", model, re.IGNORECASE)) and "://" not in model)


def _local(name: str | Path) -> Part:
    found = Path(name).stat()
    return Part(str(name), found.st_size, str(found.st_mtime_ns))


def _in_the_cache(repo: str, revision: str | None, cache: str | None) -> list[Part]:
    from huggingface_hub import constants, file_download

    root = Path(cache or constants.HF_HUB_CACHE, file_download.repo_folder_name(repo_id=repo, repo_type="model"))
    snapshots = sorted(root.glob("snapshots/*"), key=lambda path: path.stat().st_mtime)
    if revision:
        ref = root / "refs" / revision
        snapshots = [path for path in snapshots if path.name == (ref.read_text() if ref.is_file() else revision)]
    newest = {str(path.relative_to(one)): (path, one.name) for one in snapshots for path in _files_in(one)}
    return [Part(name, path.stat().st_size, commit, repo) for name, (path, commit) in newest.items()]


def _on_the_hub(repo: str, revision: str | None, cache: str | None) -> list[Part]:
    from huggingface_hub import model_info

    try:
        info = model_info(repo, revision=revision, files_metadata=True, timeout=30)
    except Exception as error:  # The Hub's client raises its HTTP library's errors as well as its own.
        if cached := _in_the_cache(repo, revision, cache):
            return cached
        raise UserError(
            f"{repo} is no local path, and its files could not be listed on the Hugging Face Hub "
            f"({type(error).__name__}). Check the name, or pass the GGUF file's path."
        ) from error
    files = (file for file in info.siblings or () if file.rfilename.lower().endswith(".gguf"))
    return [Part(file.rfilename, file.size or 0, str(info.sha), repo) for file in files]


def _models_among(files: list[Part]) -> list[Part]:
    """A split model stands for its first part."""
    whole = (file for file in files if not (split := _SPLIT.search(file.name)) or int(split[1]) == 1)
    return sorted(file for file in whole if not _NOT_A_MODEL.search(Path(file.name).name))


def _chosen(model: str, files: list[Part], tag: str | None) -> Part:
    """As llama.cpp chooses, but for Q4_K_M a plain one goes before UD-Q4_K_M."""
    models = _models_among(files)
    for wanted in [tag] if tag else _PREFERRED:
        word = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}[.-]", re.IGNORECASE)
        if found := [file for file in models if word.search(Path(file.name).name)]:
            return min(found, key=lambda file: len(Path(file.name).name))
    if models and not tag:
        return models[0]
    tags = sorted({tag for file in models for tag in _TAG.findall(Path(file.name).name)[-1:]})
    fix = f"Choose from: {', '.join(tags)}." if tags else "Check the name, or pass a GGUF file's path."
    raise UserError(f"{model} has no such GGUF file. {fix}")


def _with_its_parts(model: str, chosen: Part, files: list[Part]) -> list[Part]:
    if not (split := _SPLIT.search(chosen.name)):
        return [chosen]
    by_name = {file.name: file for file in files}
    names = [_SPLIT.sub(f"-{part + 1:05}-of-{split[2]}", chosen.name) for part in range(max(1, int(split[2])))]
    if missing := [name for name in names if name not in by_name]:
        raise UserError(
            f"{model} is in {len(names)} parts, and {missing[0]} is missing. Download it beside the others."
        )
    return [by_name[name] for name in names]


def _instead(chosen: Part, files: list[Part]) -> str:
    served = [file for file in _models_among(files) if file != chosen and _SERVED.search(Path(file.name).name)]
    if chosen.repo and served:
        nearest = min(served, key=lambda file: abs(file.size - chosen.size))
        return f"Use {chosen.repo}:{_SERVED.findall(Path(nearest.name).name)[-1][0]}, which is nearest in size."
    return "Use the same model in Q2_K, IQ3_S or Q3_K_M, which are the smallest that serve, or in Q4_K_M."


def locate(model: str, revision: str | None = None, cache: str | None = None) -> tuple[list[Part], str]:
    """The parts, and what to say if they turn out to have a type that we do not serve."""
    (path, tag), named = _as_local(model), _ON_THE_HUB.fullmatch(model)
    path = path.absolute()
    try:
        if path.is_file():
            chosen = _local(path)
            files = [_local(one) for one in path.parent.glob("*-of-*") if one.is_file()]
        elif path.is_dir():
            chosen = _chosen(model, files := [_local(one) for one in _files_in(path)], tag)
        elif not named or (model.lower().endswith(".gguf") and Path(model).parent.is_dir()):
            raise UserError(
                f"{model} does not exist. Pass a GGUF file's path, or a name such as owner/model-GGUF:Q4_K_M."
            )
        else:
            files = _on_the_hub(named[1], revision, cache)
            chosen = next((file for file in files if file.name == named[3]), None) or _chosen(
                model, files, named[2] or named[3]
            )
    except OSError as error:
        raise UserError(f"Cannot read {model} ({one_line(error)}). Check its permissions.") from error
    return _with_its_parts(model, chosen, files), _instead(chosen, files)
