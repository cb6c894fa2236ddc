"""Finds stop strings in text that arrives in pieces."""

from __future__ import annotations

from collections.abc import Sequence


class Stops:
    """Holds back what may turn out to be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held, self.found = stops, "", False

    def push(self, piece: str) -> str:
        """The text that is now sure to come before any stop string."""
        if not self._stops:
            return piece
        text = self._held + piece
        # The one that is complete first wins, so that the result does not depend on where the pieces end.
        if hits := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self._held, self.found = "", True
            return text[: min(hits)[1]]
        safe = min(_start_of_part(stop, text) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        return self._held


def _start_of_part(stop: str, text: str) -> int:
    start = text.find(stop[0], max(len(text) - len(stop), 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
