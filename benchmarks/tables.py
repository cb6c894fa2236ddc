"""Results as Markdown tables, printed a row at a time."""

from __future__ import annotations


def duration(seconds: float) -> str:
    from hybrid.ir.base.text import quantity

    return quantity(seconds, "s").replace("us", "µs")


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def header(*titles: str) -> None:
    print()
    row(*titles)
    print("|---" * len(titles) + "|")
