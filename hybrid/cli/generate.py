"""Continue a text with a language model.

The continuation goes to standard output as it comes, and its speed to standard error afterwards.

examples:
  hybrid generate model.Q4_K_M.gguf "Once upon" --max-tokens 64 --temperature 0.8
  hybrid generate HuggingFaceTB/SmolLM2-135M-Instruct --quantize Q8_0 --json < prompt.txt
"""

from __future__ import annotations

import argparse
import json
import sys

from hybrid.cli.text_models import add_model, model_for, read_text, sampling, show
from hybrid.ir.base.errors import ArgumentError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("prompt", nargs="?", help="default: standard input, without its last line end")


def run(options: argparse.Namespace) -> None:
    chosen, prompt = sampling(options), options.prompt
    if prompt is None and (sys.stdin is None or sys.stdin.isatty()):
        raise ArgumentError("expected a prompt after the model, or piped to standard input")
    if prompt in (None, "-"):
        prompt = read_text(sys.stdin.buffer, "standard input").removesuffix("\n")
    model = model_for(options.model, options)
    result = show(model.generate(prompt, stream=True, **chosen), model, options)
    if options.json:
        print(json.dumps(result))
