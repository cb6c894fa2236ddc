"""The header, the example and the CMake file, from the templates beside this module."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator, Mapping
from importlib.resources import files

from hybrid.codegen.cpu.library.tables import Model
from hybrid.ir.base.errors import ArgumentError
from hybrid.ir.graph.interface import Labels

MARK = "Written by hybrid export"
_LONGEST_NAME = 100
_SHOWN_CHARACTERS = 2000  # of a line in the header's comment; compilers limit lines
_TAKEN = ("hybrid", "dbm", "fts", "iconv", "mq", "pidfd", "sem", "shm")  # with `_open`, functions that exist


def c_name(wanted: str) -> str:
    """A name for the files, which is also safe at the start of C identifiers."""
    if not isinstance(wanted, str):
        raise ArgumentError(f"name: expected a string, got {type(wanted).__name__}")
    name = re.sub(r"\W+", "_", wanted, flags=re.ASCII)[:_LONGEST_NAME].strip("_")
    return f"model_{name}".rstrip("_") if not name or name[0].isdigit() or name.lower() in _TAKEN else name


def _in_comment(text: str) -> str:
    """ASCII that cannot end a comment, start one, join lines or make a trigraph."""
    shown = text[:_SHOWN_CHARACTERS].encode("unicode_escape").decode() + "..." * (len(text) > _SHOWN_CHARACTERS)
    return re.sub(r"(?<=\*)/|(?<=/)\*|(?<=\?)\?|\\$", lambda found: f"\\x{ord(found[0]):02x}", shown)


def _summary(model: Model, target: str, labels: Mapping[str, Labels]) -> Iterator[str]:
    yield f"For {target}, with code for {', '.join(variant.name for variant in model.variants)}."
    yield "The weights are in the library." if model.embedded else f"The weights are in {model.name}.weights."
    roles = {"input": model.inputs, "output": model.outputs, "state": [state.port for state in model.states]}
    for role, ports in roles.items():
        for number, port in enumerate(ports):
            yield f'{role} {number} "{port.name}": {port.dtype}[{", ".join(map(str, port.shape))}]'
            if port.name in labels:
                yield f"  with the columns {', '.join(map(str, labels[port.name]))}"


def sources(model: Model, target: str, labels: Mapping[str, Labels]) -> dict[str, bytes]:
    """By their files' names."""
    values = {
        "NAME": model.name,
        "SUMMARY": "\n * ".join(map(_in_comment, _summary(model, target, labels))),
        "INPUTS": len(model.inputs),
        "OUTPUTS": len(model.outputs),
        "STATES": len(model.states),
        "STRINGS": len(model.strings),
    }

    def filled(template: str, comment: str) -> bytes:
        text = files(__package__).joinpath(template).read_text("ascii")
        content = re.sub(r"@([A-Z]+)@", lambda found: str(values[found[1]]), text).encode()
        return comment.format(_stamp(content)).encode() + b"\n" + content

    return {
        f"{model.name}.h": filled("header.h", "/* {} */"),
        "example.c": filled("example.c", "/* {} */"),
        "CMakeLists.txt": filled("CMakeLists.txt", "# {}"),
    }


def _stamp(content: bytes) -> str:
    return f"{MARK} ({zlib.crc32(content):08x})."


def is_unchanged(source: bytes) -> bool:
    """Whether it is as an export wrote it, so that replacing it loses nobody's work."""
    first, _, content = source.replace(b"\r\n", b"\n").partition(b"\n")
    return _stamp(content).encode() in first
