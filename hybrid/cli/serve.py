"""Serve models over HTTP, with the Open Inference Protocol v2.

Each model is named by its file's stem, unless it is given as NAME=FILE. SIGTERM or Ctrl-C stops the
server, once the requests in flight have their replies.

examples:
  hybrid serve model.hyb --port 8000
  hybrid serve small=small/model.onnx large=large/model.onnx
  hybrid serve encoder.hyb ranker.onnx --host 0.0.0.0 --token-file /run/secrets/token
"""

from __future__ import annotations

import argparse
from pathlib import Path

from hybrid.cli.arguments import count, named_file
from hybrid.cli.models import add_running, program_for
from hybrid.cli.terminal import report
from hybrid.ir.base.errors import UnsupportedError
from hybrid.model_files import by_name

_LIMITS = {
    "max_batch": "rows that waiting requests are joined up to; 1 turns batching off (default: 32)",
    "max_queue": "requests in progress for each model, past which the reply is 503 (default: 256)",
    "max_body_bytes": "of a request, also after decompression (default: 64 MiB)",
    "max_tensor_bytes": "of the largest tensor that a request makes the model compute (default: 1 GiB)",
    "max_run_seconds": "after which a model's loop is ended, and the reply is 504 (default: 60)",
    "max_sequences": "that are open on each model with state (default: 1024)",
    "max_state_bytes": "of the states of each model's open sequences (default: 1 GiB)",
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
    parser.add_argument("models", type=named_file, nargs="+", metavar="model", help=".hyb or .onnx files, or NAME=FILE")
    parser.add_argument("--host", type=_host, default="127.0.0.1", help="default: 127.0.0.1, this machine only")
    parser.add_argument("--port", type=_port, default=8000, help="0 takes any free one (default: 8000)")
    parser.add_argument("--token-file", type=Path, metavar="FILE", help="require the bearer token that this file holds")
    for name, help in _LIMITS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=count, metavar="COUNT", help=help)
    add_running(parser)


def run(options: argparse.Namespace) -> None:
    try:
        from hybrid.serve import Limits, create_app
        from hybrid.serve.listening import listen
    except ModuleNotFoundError as error:
        raise UnsupportedError(f'{error.name} is missing; pip install ".[serve]" in a clone brings it') from None
    token = options.token_file and options.token_file.read_text("utf-8-sig", "replace").strip()
    limits = Limits(**{name: value for name in _LIMITS if (value := getattr(options, name))})
    programs = {name: program_for(path, options) for name, path in by_name(options.models).items()}
    app = create_app(programs, token=token, limits=limits)

    def announce(url: str) -> None:
        unbatched = app.state.unbatched
        models = [{"name": name, "batched": name not in unbatched, "reason": unbatched.get(name)} for name in programs]
        rows = [
            ("model", f"{name}, not batched: {unbatched[name]}" if name in unbatched else f"{name}, batched")
            for name in programs
        ]
        report(options, {"url": url, "models": models}, [*rows, ("serving", url)])

    listen(app, options.host, options.port, announce)
