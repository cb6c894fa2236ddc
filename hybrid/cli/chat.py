"""Chat with a language model, one message a line.

In a terminal, Ctrl-C stops an answer, /clear forgets the chat so far, and Ctrl-D ends it.

examples:
  hybrid chat model.Q4_K_M.gguf --system "Answer briefly." --temperature 0.7
  hybrid chat qwen3.gguf --variable enable_thinking=false
  echo "What is a tensor?" | hybrid chat HuggingFaceTB/SmolLM2-135M-Instruct --json
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from hybrid.cli.terminal import note
from hybrid.cli.text_models import add_model, model_for, read_text, sampling, show
from hybrid.ir.base.errors import ArgumentError


def _variable(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not name.isidentifier() or not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, as in enable_thinking=false, got {text!r}")
    try:
        return name, json.loads({"True": "true", "False": "false"}.get(value, value))
    except ValueError:
        return name, value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--system", metavar="TEXT", help="the system message (default: the template's own)")
    parser.add_argument(
        "--variable",
        type=_variable,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="give the chat template a value, as JSON or plain text; may be repeated",
    )


def run(options: argparse.Namespace) -> None:
    from hybrid.text.generation.options import ContextError

    chosen, variables, typing = sampling(options), dict(options.variable), sys.stdin.isatty()
    model = model_for(options.model, options)
    start = [] if options.system is None else [{"role": "system", "content": options.system}]
    # This stream is never read. It shows a fault of the template or the options before any typing.
    model.chat([*start, {"role": "user", "content": "Hi"}], stream=True, variables=variables, **chosen).close()
    messages, answers = start, []
    for line in filter(str.strip, _typed_lines() if typing else _piped_lines()):
        if typing and line.strip() == "/clear":
            messages = start
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            answers.append(show(model.chat(asked, stream=True, variables=variables, **chosen), model, options))
        except (KeyboardInterrupt, ArgumentError) as error:
            if not typing:
                raise
            advice = "; /clear starts a new chat" if isinstance(error, ContextError) else ""
            note(options, f"{str(error) or 'stopped'}; the message is left out{advice}")
        else:
            messages = [*asked, {"role": "assistant", "content": answers[-1]["text"]}]
    if options.json:
        print(json.dumps({"messages": messages, "answers": answers}))


def _piped_lines() -> Iterator[str]:
    while line := read_text(sys.stdin.buffer, "a line of standard input", one_line=True):
        yield line.removesuffix("\n")


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):  # Windows edits lines by itself
        import readline  # noqa: F401
    print("Ctrl-C stops an answer, /clear starts a new chat, and Ctrl-D ends.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            if not sys.stdout.isatty():  # `input` would write its prompt among the answers
                print("> ", end="", file=sys.stderr, flush=True)
            yield input("> " if sys.stdout.isatty() else "")
    print(file=sys.stderr)
