"""A request's JSON. The parser holds the interpreter's lock, so it gets a large text only in short pieces."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import orjson

from hybrid.serve.limits import MAX_JSON_MARKS
from hybrid.serve.refusals import Refusal

PIECE_BYTES = 64 << 10

_MARK = re.compile(rb'["\[\]{},]')
_STRING_MARK = re.compile(rb'["\\]')
_STRING_OR_NOT_FINITE = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|(NaN|-?Infinity)')
_NO_PUNCTUATION = bytes(set(range(256)) - set(b"[],"))
_TENSOR = b"{[{"  # what is open inside an entry of "inputs"


def parsed(text: bytes | bytearray) -> Any:
    """Takes the bare `NaN` and `Infinity` of Triton's client and Python's `json` for the strings that we use."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        problem = error
    if b"NaN" in text or b"Infinity" in text:
        try:
            return orjson.loads(_STRING_OR_NOT_FINITE.sub(lambda x: b'"%s"' % x[1] if x[1] else x[0], text))
        except orjson.JSONDecodeError as error:
            problem = error
    raise Refusal(f"the body is no valid JSON: {problem}")


def let_others_run() -> None:
    time.sleep(0)


class ListText(NamedTuple):
    """A tensor's data, not yet parsed."""

    text: bytearray
    start: int
    end: int

    def pieces(self) -> Iterator[bytearray]:
        """Cut at commas, which are left out."""
        start = self.start
        while start < self.end:
            comma = self.text.find(b",", start + PIECE_BYTES, self.end)
            end = self.end if comma < 0 else comma
            yield self.text[start:end]
            start = end + 1
            let_others_run()

    def punctuation(self) -> bytes:
        """Its brackets and commas alone, which spell its shape."""
        return b",".join(piece.translate(None, _NO_PUNCTUATION) for piece in self.pieces())

    def lists(self) -> Iterator[Any]:
        """Each piece, parsed inside the brackets that are open around it."""
        before = 0
        for piece in self.pieces():
            after = before + piece.count(b"[") - piece.count(b"]")
            yield parsed(b"[" * before + piece + b"]" * after)
            before = after


def parsed_without_data(text: bytearray, start: int, end: int) -> Any:
    """The request, with a `ListText` for each input's list of data."""
    kept, position = bytearray(), start
    for first, last in _data_spans(text, start, end):
        kept += text[position:first] + b"[%d,%d]" % (first, last)
        position = last
    request = parsed(kept + text[position:end])
    entries = request.get("inputs") if isinstance(request, dict) else None
    for entry in entries if isinstance(entries, list) else ():
        if isinstance(entry, dict) and isinstance(entry.get("data"), list):
            entry["data"] = ListText(text, *entry["data"])
    return request


def _data_spans(text: bytearray, position: int, end: int) -> Iterator[tuple[int, int]]:
    """Where the lists under the key "data" lie. Whatever is malformed is left for the parser to name."""
    opened, string, in_string = bytearray(), slice(0), False
    for _ in range(MAX_JSON_MARKS):
        found = _search(_STRING_MARK if in_string else _MARK, text, position, end)
        if found is None:
            return
        mark, position = found[0], found.end()
        if mark == b"\\":
            position += 1
        elif mark == b'"':
            string, in_string = slice(string.start, position) if in_string else slice(position - 1, 0), not in_string
        elif mark == b"[" and opened == _TENSOR and parsed(text[string]) == "data":
            position = _end_of_list(text, position, end)
            yield found.start(), position
        elif mark in b"[{":
            opened += mark
        elif mark in b"]}":
            del opened[-1:]
    raise Refusal(f"beside its tensors' data, the JSON is past the limit of {MAX_JSON_MARKS:,} punctuation marks", 413)


def _search(mark: re.Pattern[bytes], text: bytearray, start: int, end: int) -> re.Match[bytes] | None:
    for position in range(start, end, PIECE_BYTES):
        if found := mark.search(text, position, min(position + PIECE_BYTES, end)):
            return found
        let_others_run()
    return None


def _end_of_list(text: bytearray, start: int, end: int) -> int:
    depth = 1
    for position in range(start, end, PIECE_BYTES):
        piece = np.frombuffer(text[position : min(position + PIECE_BYTES, end)], np.uint8)
        brackets = np.flatnonzero((piece == ord("[")) | (piece == ord("]")))
        depths = depth + np.cumsum(np.where(piece[brackets] == ord("["), 1, -1))
        if not depths.all():
            return position + int(brackets[np.argmax(depths == 0)]) + 1
        depth = int(depths[-1]) if len(depths) else depth
        let_others_run()
    raise Refusal("the body is no valid JSON: a list of data has no end")
