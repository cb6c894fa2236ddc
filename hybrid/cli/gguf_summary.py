"""What `inspect` shows of a GGUF file. It reads only the header, and takes files that hybrid cannot run."""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import hybrid
from hybrid.cli.terminal import json_number
from hybrid.ir.base.errors import Error
from hybrid.ir.base.text import Table, printable
from hybrid.text.files.gguf_file import GgufFile, read_gguf
from hybrid.text.files.gguf_model import open_gguf
from hybrid.text.files.tensor_data import stored_bytes

_LISTED_ITEMS = 16  # of a longer list, only the length shows
_CELL = 100  # characters


def show_gguf(options: argparse.Namespace) -> None:
    _ = hybrid.text.Tokenizer  # says so if the extra is missing
    from hybrid.text.tokens.gguf_vocabulary import TEMPLATE_KEY, gguf_templates

    file = read_gguf(options.model)
    tensors: list[dict[str, Any]] = [
        {"name": name, "type": each.kind, "shape": each.shape, "bytes": stored_bytes(each)}
        for name, each in file.tensors.items()
    ]
    result: dict[str, Any] = {
        "model": _model(file, str(options.model)),
        "tokenizer": _tokenizer(file, options),
        "types": _types(file),
        "metadata": {key: _brief(value) for key, value in file.metadata.items()},
        "tensors": tensors,
        "templates": gguf_templates(file.metadata),
    }
    if options.json:
        print(json.dumps(result, allow_nan=False))
        return
    metadata = {key: value for key, value in result["metadata"].items() if not key.startswith(TEMPLATE_KEY)}
    sections = [_pairs("model", result["model"]), _pairs("tokenizer", result["tokenizer"])]
    if tensors:
        rows = ([kind, *(f"{number:,}" for number in each.values())] for kind, each in result["types"].items())
        sections.append(str(Table(("type", ">tensors", ">weights", ">bytes"), rows)))
    sections.append(_pairs("metadata", metadata))
    for name, source in result["templates"].items():
        sections.append("\n".join(map(printable, [f"chat template ({name})", *source.splitlines()])))
    if "tensors" in options.show:
        rows = ([each["name"], each["type"], list(each["shape"]), f"{each['bytes']:,}"] for each in tensors)
        sections.append(str(Table(("tensor", "type", "shape", ">bytes"), rows)))
    print("\n\n".join(sections))


def _pairs(heading: str, values: Mapping[str, Any]) -> str:
    def cell(key: str, value: Any) -> str:
        text = f"{value:.7g}" if isinstance(value, float) else str(value)
        return text if len(text) <= _CELL or key == "unsupported" else f"{text[:_CELL]}..."

    return str(Table((heading, ""), ((key, cell(key, value)) for key, value in values.items())))


def _brief(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_brief, value)) if len(value) <= _LISTED_ITEMS else f"({len(value):,} items)"
    return json_number(value) if isinstance(value, float) else value


def _model(file: GgufFile, source: str) -> dict[str, Any]:
    summary = {
        "family": _brief(file.metadata.get("general.architecture")),
        "weights": sum(math.prod(each.shape) for each in file.tensors.values()),
        "bytes": sum(map(stored_bytes, file.tensors.values())),
    }
    if not file.tensors:
        return summary | {"unsupported": "the file holds no tensors"}
    try:
        config, _ = open_gguf(file, source, None)
    except Error as error:
        return summary | {"unsupported": str(error)}
    settings = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    settings["layers"] = len(config.layers)
    for name in ("inner", "window", "experts"):
        values = list(dict.fromkeys(getattr(layer, name) for layer in config.layers))
        settings[name] = values[0] if len(values) == 1 else values
    return summary | dict(_flat(settings))


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if hasattr(value, "_asdict"):
            yield from _flat(value._asdict(), f"{prefix}{name}.")
        elif value not in (None, ()):
            yield prefix + name, _brief(list(value) if isinstance(value, tuple) else value)


def _tokenizer(file: GgufFile, options: argparse.Namespace) -> dict[str, Any]:
    from hybrid.text.tokens.tokenizer import tokenizer_of

    summary = {key: _brief(file.metadata.get(f"tokenizer.ggml.{key}")) for key in ("model", "pre")}
    try:
        tokenizer = tokenizer_of(options.model, file.metadata)
    except Error as error:
        return summary | {"unsupported": str(error)}
    return summary | {
        "tokens": len(tokenizer),
        "start": tokenizer.decode(() if tokenizer.bos_id is None else [tokenizer.bos_id], False) or None,
        "ends": [tokenizer.decode([id], False) for id in sorted(tokenizer.stop_ids)],
        "tools": tokenizer.tool_format and tokenizer.tool_format.name,
    }


def _types(file: GgufFile) -> dict[str, Counter[str]]:
    types: dict[str, Counter[str]] = {}
    for each in file.tensors.values():
        counts = types.setdefault(each.kind, Counter())
        counts.update(tensors=1, weights=math.prod(each.shape), bytes=stored_bytes(each))
    return types
