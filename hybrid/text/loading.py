"""From a model's files to a `Model`, with the runner of the device that was asked for."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from hybrid.ir.base.errors import ArgumentError
from hybrid.runtime.base.files import PathLike
from hybrid.runtime.base.parallel import in_parallel
from hybrid.runtime.model_copies import Original
from hybrid.text.config import Config
from hybrid.text.files.gguf_file import shard_names
from hybrid.text.files.sources import TOKENIZER_FILES, locate, open_model
from hybrid.text.files.stored import Weights
from hybrid.text.model import Model
from hybrid.text.runner import Runner
from hybrid.text.tokens.tokenizer import Tokenizer, tokenizer_of


def load(
    source: PathLike,
    *,
    quantize: str | None = None,
    context: int | None = None,
    threads: int | None = None,
    device: str = "cpu",
    isa: str | None = None,
) -> Model:
    """A model from a GGUF file, a Hugging Face folder, or the name of a repository.

    `quantize` packs the weights into a type such as "Q8_0". `context` limits the tokens of a sequence.
    """
    device = str(device)
    if device not in ("cpu", "gpu"):
        raise ArgumentError(f"device: expected 'cpu' or 'gpu', got {device!r}")
    if device == "gpu" and (threads is not None or isa is not None):
        raise ArgumentError("threads and isa apply only to device='cpu'")
    path = locate(source)
    files = _gguf_files(path) if device == "cpu" and path.is_file() else None
    opened = open_model(path, quantize=quantize, context=context)
    # The tokenizer's tables are made in Python while the weights are checked or packed, which needs no GIL.
    jobs: list[Callable[[], Any]] = [
        partial(_runner_maker(device, threads, isa, files), opened.config, opened.weights),
        partial(_tokenizer_if_any, path, opened.metadata),
    ]
    runner, tokenizer = in_parallel(lambda job: job(), jobs, threads=2)
    return Model(opened.config, runner, tokenizer, opened.stop_ids, device)


def _gguf_files(path: Path) -> Original:
    files = Original(str(path.absolute()))
    files.note(name for name in shard_names(path.name) if name != path.name)
    return files


def _tokenizer_if_any(path: Path, metadata: dict[str, Any] | None) -> Tokenizer | None:
    if metadata is None:
        present = any((path / name).exists() for name in TOKENIZER_FILES)
    else:
        present = "tokenizer.ggml.tokens" in metadata
    return tokenizer_of(path, metadata) if present else None


def _runner_maker(
    device: str, threads: int | None, isa: str | None, files: Original | None
) -> Callable[[Config, Weights], Runner]:
    """Imported late, since each loads a large library."""
    if device == "gpu":
        from hybrid.text.gpu.runner import GpuRunner

        return GpuRunner
    from hybrid.text.cpu.runner import CpuRunner

    return partial(CpuRunner, threads=threads, isa=isa, files=files)
