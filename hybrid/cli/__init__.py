"""The `hybrid` command. Each subcommand is a module with a docstring, `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import io
import json
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from inspect import getdoc  # the name `inspect` belongs to the subcommand here
from typing import NoReturn

import hybrid
from hybrid.ir.base.errors import Error
from hybrid.ir.base.text import printable

__all__ = ["main"]

_COMMANDS = ("compile", "export", "run", "bench", "generate", "chat", "serve", "inspect", "info")
_FAILED, _MISUSED, _INTERRUPTED = 1, 2, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_MISUSED, f"{self.prog}: error: {printable(message)} (see {self.prog} --help)\n")


def _parsed(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="hybrid", description="Compile, run, measure and serve neural networks.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"hybrid {hybrid.__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    chosen = arguments[0] if arguments and arguments[0] in _COMMANDS else None
    for name in [chosen] if chosen else _COMMANDS:  # a command does not wait for the others' imports
        module = import_module(f"hybrid.cli.{name}")
        description = getdoc(module) or ""
        command = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result, or the error, as one JSON object")
        command.set_defaults(command=name, run=module.run)
    if chosen:  # options may then stand between the files
        return commands.choices[chosen].parse_intermixed_args(arguments[1:])
    return parser.parse_args(arguments)


def _complain(options: argparse.Namespace, kind: str, message: object) -> None:
    print(f"hybrid {options.command}: {kind}: {printable(' '.join(str(message).split()))}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    """Gives the exit code: 0 for success, 1 for a failure, 2 for a wrong command line and 130 after Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows takes only its code page's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    options = _parsed(sys.argv[1:] if arguments is None else arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain(options, "warning", message)
            return options.run(options) or 0
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # the reader has had enough, as `head` does; Python's last flush must not fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAILED
    except (Error, OSError, MemoryError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename is not None:
            message = f"{error.filename}: {error.strerror}"
        if options.json:
            print(json.dumps({"error": message, "type": type(error).__name__}))
        _complain(options, "error", message)
        return _FAILED
