"""Text for people. Names come from files, so they are never trusted to be harmless."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

# An ONNX node's name may look like a path too, as "model/dense/BiasAdd:0" does.
_SOURCE_LINE = re.compile(r"(?:(?:[/\\]|\.\.|[A-Za-z]:).*|.*\.(?:pyw?|ipynb)):[1-9]\d*", re.DOTALL)


def without_folders(source: str) -> str:
    """`net.py:8` for `/home/ann/net.py:8`, from any system. Folders give away users' and projects' names."""
    return re.split(r"[/\\]", source)[-1] if _SOURCE_LINE.fullmatch(source) else source


def printable(text: object) -> str:
    """Spells out control characters, which could drive a terminal or break a line."""
    spelled = str(text)
    if spelled.isprintable():
        return spelled
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in spelled)


class Text(str):
    """A string that a prompt or a notebook shows as it prints."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def quantity(value: float, unit: str = "") -> str:
    """Three digits and a decimal prefix, as in 12.3 MB or 45.6 us."""
    rounded = float(f"{value:.3g}")
    scales = (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3), ("", 1), ("m", 1e-3), ("u", 1e-6), ("n", 1e-9))
    prefix, scale = next((each for each in scales if rounded >= each[1]), ("", 1))
    return f"{rounded / scale:g} {prefix}{unit}".rstrip()


class Table:
    """Rows under headings. A heading that starts with `>` aligns its column to the right."""

    def __init__(self, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        self._right = [heading.startswith(">") for heading in headings]
        self._rows = [[heading.removeprefix(">") for heading in headings], *(list(map(printable, r)) for r in rows)]

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self._rows, strict=True)]
        pads = [str.rjust if right else str.ljust for right in self._right]
        lines = ([pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)] for row in self._rows)
        return "\n".join("  ".join(cells).rstrip() for cells in lines)

    def html(self, caption: str) -> str:
        import html

        def line(tag: str, cells: Sequence[str]) -> str:
            pairs = zip(cells, ("right" if right else "left" for right in self._right), strict=True)
            return "".join(f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>' for cell, side in pairs)

        rows = "".join(f"<tr>{line('td' if number else 'th', row)}</tr>" for number, row in enumerate(self._rows))
        return f"<table><caption>{html.escape(printable(caption))}</caption>{rows}</table>"
