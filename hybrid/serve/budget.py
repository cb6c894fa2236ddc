"""The memory that the bodies and replies of all requests in progress share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hybrid.serve.refusals import Refusal


class Budget:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.held = max_bytes, 0

    @contextmanager
    def share(self) -> Iterator[Share]:
        """One request's part, which is free again when the block ends."""
        share = Share(self)
        try:
            yield share
        finally:
            share.settle(0)


class Share:
    def __init__(self, budget: Budget) -> None:
        self._budget, self._bytes = budget, 0

    def claim(self, count: int) -> None:
        """Refuses bytes for which others leave no room. A lone request always gets them."""
        budget = self._budget
        if budget.held + count > budget.max_bytes and budget.held > self._bytes:
            raise Refusal("the server holds too many large requests and replies; try again later", 503)
        self.settle(self._bytes + count)

    def settle(self, count: int) -> None:
        """Replaces what was claimed with what the request holds in fact."""
        self._budget.held += count - self._bytes
        self._bytes = count
