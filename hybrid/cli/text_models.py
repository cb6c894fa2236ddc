"""What the commands for text models share: their options, and how an answer is shown."""

from __future__ import annotations

import argparse
import json
import re
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import hybrid
from hybrid.cli.arguments import add_cpu, count
from hybrid.cli.terminal import note, progress
from hybrid.ir.base.errors import FormatError
from hybrid.ir.base.text import printable

if TYPE_CHECKING:
    from hybrid.text import Completion, Model
    from hybrid.text.generation.jobs import Stream

MAX_INPUT_BYTES = 1 << 24

_SAMPLING = {
    "max_tokens": (count, "the most tokens of an answer (default: until the context is full)"),
    "temperature": (float, "0 takes the likeliest token (default: 0, or 1 with --top-k, --top-p, --min-p or --seed)"),
    "top_k": (int, "draw from this many of the likeliest tokens"),
    "top_p": (float, "draw from the likeliest tokens that together have this probability"),
    "min_p": (float, "draw from the tokens that have this share of the likeliest one's probability"),
    "repetition_penalty": (float, "above 1, makes the tokens that have occurred less likely"),
    "presence_penalty": (float, "is taken from the logit of each token that has been generated"),
    "frequency_penalty": (float, "the same, for each time that it has been generated"),
    "seed": (int, "fixes the draws"),
}
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a .gguf file, or a Hugging Face folder or repository")
    for name, (kind, help) in _SAMPLING.items():
        add(f"--{name.replace('_', '-')}", type=kind, metavar="NUMBER", help=help)
    add("--stop", action="append", metavar="TEXT", help="end an answer before this text; may be repeated")
    add("--schema", type=Path, metavar="FILE", help="answer with JSON that fits this JSON schema")
    add_loading(parser)
    add("--device", choices=("cpu", "gpu"), help="default: cpu")
    add_cpu(parser)


def add_loading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--quantize", metavar="TYPE", help="pack a text model's weights, as in Q8_0 or Q4_0 (default: as stored)")
    add("--context", type=count, metavar="COUNT", help="the most tokens of prompt and answer (default: the model's)")


def sampling(options: argparse.Namespace) -> dict[str, Any]:
    """The options of `Model.generate`, checked before the long work of loading."""
    from hybrid.text.generation.options import checked_options

    chosen = {name: getattr(options, name) for name in (*_SAMPLING, "stop")}
    if options.schema:
        with options.schema.open("rb") as stream:
            text = read_text(stream, str(options.schema))
        try:
            chosen["schema"] = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{options.schema} is not JSON: {error}") from None
    checked_options(chosen, vocabulary=0)
    return chosen


def model_for(source: str, options: argparse.Namespace) -> Model:
    settings = {name: getattr(options, name) for name in ("quantize", "context", "threads", "isa")}
    with progress(f"loading {source}"):
        return hybrid.text.load(source, device=options.device or "cpu", **settings)


def read_text(stream: BinaryIO, name: str, *, one_line: bool = False) -> str:
    """UTF-8 without its byte order mark, and with plain line ends."""
    data = (stream.readline if one_line else stream.read)(MAX_INPUT_BYTES + 1)
    if len(data) > MAX_INPUT_BYTES:
        raise FormatError(f"{name} is over the limit of {MAX_INPUT_BYTES:,} bytes")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise FormatError(f"{name} is not UTF-8 text") from None


def _for_display(text: str) -> str:
    """A terminal would obey control characters, so it gets them spelled out. A pipe gets the text as it is."""
    return _CONTROLS.sub(lambda found: printable(found[0]), text) if sys.stdout.isatty() else text


def show(stream: Stream, model: Model, options: argparse.Namespace) -> dict[str, Any]:
    """Prints the answer as it comes, and then the speed. Gives what `--json` reports."""
    with closing(stream):
        try:
            for piece in stream:
                if not options.json:
                    print(_for_display(piece), end="", flush=True)
        finally:
            if not options.json:
                print(flush=True)
    answer = stream.completion
    assert answer is not None
    usage = answer.usage
    if answer.finish_reason == "length" and usage.prompt_tokens + usage.completion_tokens >= model.context:
        note(options, f"the answer is cut short, since the context of {model.context:,} tokens is full")
    print(_speed(answer), file=sys.stderr)
    return {"text": answer, "ids": answer.ids, "finish_reason": answer.finish_reason, "usage": usage._asdict()}


def _speed(answer: Completion) -> str:
    def rate(tokens: int, seconds: float) -> str:
        return f", {tokens / seconds:,.1f} tokens/s" if tokens > 0 and seconds > 0 else ""

    prompt, cached, drawn, prompt_seconds, decode_seconds = answer.usage
    reused = f" ({cached:,} cached)" if cached else ""
    return (  # the prompt's pass gives the first token
        f"prompt: {prompt:,} tokens{reused}{rate(prompt - cached, prompt_seconds)}; "
        f"answer: {drawn:,} tokens{rate(drawn - 1, decode_seconds)}"
    )
