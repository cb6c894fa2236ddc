"""Finding a model's files, and opening them as settings and weights."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterable
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from hybrid.ir.base.errors import ArgumentError
from hybrid.runtime.base.files import PathLike, as_path
from hybrid.text.config import Config
from hybrid.text.files import views
from hybrid.text.files.folder_config import text_settings
from hybrid.text.files.folder_model import INDEX, WEIGHTS, open_folder, weight_files
from hybrid.text.files.gguf_file import read_gguf, shard_names
from hybrid.text.files.gguf_model import open_gguf
from hybrid.text.files.settings import read_settings
from hybrid.text.files.stored import Weights

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")

_REMOTE = re.compile(r"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*(?<!\.gguf))(?:/(?P<file>.+\.gguf))?", re.ASCII)
_SMALL_FILES = [
    *("config.json", "generation_config.json", "adapter_config.json", INDEX),
    *(*TOKENIZER_FILES, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("merges.txt", "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
]


class Opened(NamedTuple):
    """A model whose weights have been checked, but not yet read."""

    config: Config
    weights: Weights
    metadata: dict[str, Any] | None  # a GGUF file's
    stop_ids: frozenset[int]  # a folder's end tokens


def open_model(path: PathLike, *, quantize: str | None = None, context: int | None = None) -> Opened:
    """`path` is a GGUF file or a Hugging Face folder, as `locate` gives it."""
    path, kind = as_path(path), None if quantize is None else views.writable_kind(quantize)
    if context is not None:
        if isinstance(context, bool) or not isinstance(context, Integral) or context < 1:
            raise ArgumentError(f"context must be a positive whole number, got {context!r}")
        context = int(context)
    if path.is_dir():
        config, weights, stop_ids = open_folder(path, context)
        metadata = None
    else:
        file = read_gguf(path)
        config, weights = open_gguf(file, str(path), context)
        metadata, stop_ids = file.metadata, frozenset()
    if kind:
        weights = {name: views.quantised(name, tensor, kind) for name, tensor in weights.items()}
    return Opened(config, weights, metadata, stop_ids)


def locate(source: PathLike, *, weights: bool = True) -> Path:
    """The GGUF file or Hugging Face folder that a path, `owner/repository` or `owner/repository/file.gguf` names.

    Of a repository, only the files that are needed are downloaded. Without `weights`, that leaves out safetensors.
    """
    path = Path(os.path.expanduser(as_path(source)))
    if source == "":
        raise ArgumentError("expected a model's path or repository, got an empty string")
    if path.is_dir():
        if (path / WEIGHTS).exists() or (path / INDEX).exists():
            return path
        return path / (_only_gguf(os.listdir(path), str(path)) or "")
    if path.exists():
        if path.suffix in (".safetensors", ".json"):
            raise ArgumentError(f"{path} is only a part of a model; give its folder")
        return path
    remote = _REMOTE.fullmatch(source) if isinstance(source, str) else None
    if not remote or os.path.isdir(remote["owner"]):
        raise FileNotFoundError(errno.ENOENT, "No such file or folder", os.fspath(source))
    from huggingface_hub import errors

    try:
        return _downloaded(remote["repository"], remote["file"], weights)
    except (errors.HfHubHTTPError, errors.EntryNotFoundError, errors.HFValidationError, ConnectionError) as error:
        cause = " ".join(str(error).split())
        raise FileNotFoundError(f"{source} is no file or folder, and could not be downloaded: {cause}") from error


def _only_gguf(names: Iterable[str], place: str) -> str | None:
    """Shards count as one, and neither an image encoder nor a hidden file counts."""
    files = [name for name in names if name.lower().endswith(".gguf") and not re.search(r"mmproj|(\A|/)\.", name)]
    models = {shard_names(name)[0]: name for name in files}
    if len(models) > 1:
        raise ArgumentError(f"{place} has several GGUF files; add the name of one: {', '.join(sorted(models))}")
    return next(iter(models.values()), None)


def _downloaded(repository: str, file: str | None, weights: bool) -> Path:
    import huggingface_hub as hub

    if file is None:
        folder = Path(hub.snapshot_download(repository, allow_patterns=_SMALL_FILES))
        if not weights and any((folder / name).exists() for name in TOKENIZER_FILES):
            return folder
        names = weight_files(folder)
        if all((folder / name).exists() for name in names):
            return folder
        listed = hub.list_repo_files(repository)
        if "config.json" in listed and names[0] in listed:
            text_settings(read_settings(folder / "config.json"))  # refuses a family before gigabytes are fetched
            return Path(hub.snapshot_download(repository, allow_patterns=_SMALL_FILES + names))
        if (file := _only_gguf(listed, repository)) is None:
            raise ArgumentError(f"{repository} has neither a GGUF file nor config.json with {WEIGHTS}")
    paths = [hub.hf_hub_download(repository, name) for name in shard_names(file)]
    return Path(paths[0])
