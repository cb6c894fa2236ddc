"""Serve models over HTTP, with the Open Inference Protocol v2, and OpenAI's for text models.

Each model is named by its file's stem, its folder or its repository, unless it is given as NAME=FILE.
SIGTERM or Ctrl-C stops the server, once the requests in flight have their replies.

examples:
  hybrid serve model.hyb --port 8000
  hybrid serve chat=model.Q4_K_M.gguf --context 8192
  hybrid serve small=small/model.onnx large=large/model.onnx
  hybrid serve encoder.hyb ranker.onnx --host 0.0.0.0 --token-file /run/secrets/token
"""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from hybrid.cli.arguments import count, named_file
from hybrid.cli.models import add_running, program_for
from hybrid.cli.terminal import report
from hybrid.cli.text_models import add_loading, model_for
from hybrid.ir.base.errors import ArgumentError, UnsupportedError
from hybrid.model_files import by_name, is_text_model

if TYPE_CHECKING:
    from hybrid.compiler.program import Program
    from hybrid.text import Model

_LIMITS = {
    "max_batch": "rows or texts that are computed together; 1 turns batching off (default: 32)",
    "max_queue": "requests in progress for each model, past which the reply is 503 (default: 256)",
    "max_body_bytes": "of a request, also after decompression (default: 64 MiB)",
    "max_tensor_bytes": "of the largest tensor that a request makes the model compute (default: 1 GiB)",
    "max_run_seconds": "after which a model's loop is ended, and the reply is 504 (default: 60)",
    "max_sequences": "that are open on each model with state (default: 1024)",
    "max_state_bytes": "of the states of each model's open sequences, or of a text model's caches (default: 1 GiB)",
    "max_idle_seconds": "after which a sequence without a request ends (default: 60)",
}


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"expected a port from 0 to 65535, got {text!r}")
    return int(text)


def _host(text: str) -> str:
    if not text:  # to a socket it means every interface, which an unset shell variable must not open
        raise argparse.ArgumentTypeError("expected an address, such as 127.0.0.1 or 0.0.0.0")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        type=named_file,
        nargs="+",
        metavar="model",
        help=".hyb, .onnx, .pt2 or .gguf files, folders or repositories, or NAME=FILE",
    )
    parser.add_argument("--host", type=_host, default="127.0.0.1", help="default: 127.0.0.1, this machine only")
    parser.add_argument("--port", type=_port, default=8000, help="0 takes any free one (default: 8000)")
    parser.add_argument("--token-file", type=Path, metavar="FILE", help="require the bearer token that this file holds")
    for name, help in _LIMITS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=count, metavar="COUNT", help=help)
    add_running(parser)
    add_loading(parser)


def _check_all_apply(paths: Iterable[Path], options: argparse.Namespace) -> None:
    kinds = set(map(is_text_model, paths))
    for name in ("context", "quantize", "precision", "seed"):
        for_text = name in ("context", "quantize")
        if getattr(options, name) is not None and for_text not in kinds:
            raise ArgumentError(
                f"--{name} applies only to {'text models' if for_text else '.hyb, .onnx and .pt2 files'}"
            )


def _loaded(path: Path, options: argparse.Namespace) -> Program | Model:
    return model_for(path.as_posix(), options) if is_text_model(path) else program_for(path, options)


def run(options: argparse.Namespace) -> None:
    try:
        from hybrid.serve import Limits, create_app
        from hybrid.serve.listening import listen
    except ModuleNotFoundError as error:
        raise UnsupportedError(f'{error.name} is missing; pip install ".[serve]" in a clone brings it') from None
    token = options.token_file and options.token_file.read_text("utf-8-sig", "replace").strip()
    limits = Limits(**{name: value for name in _LIMITS if (value := getattr(options, name))})
    paths = by_name(options.models)
    _check_all_apply(paths.values(), options)
    app = create_app({name: _loaded(path, options) for name, path in paths.items()}, token=token, limits=limits)

    def announce(url: str) -> None:
        unbatched = app.state.unbatched
        models = [{"name": name, "batched": name not in unbatched, "reason": unbatched.get(name)} for name in paths]
        rows = [
            ("model", f"{name}, not batched: {unbatched[name]}" if name in unbatched else f"{name}, batched")
            for name in paths
        ]
        report(options, {"url": url, "models": models}, [*rows, ("serving", url)])

    listen(app, options.host, options.port, announce)
