"""A decoder's cache in pages, and the CPU's operations on it.

A page holds 64 positions of one sequence in float16: for each layer and key head, the keys as [element, position], and
then the values as [position, element]. Writing and reading work on *runs*, rows of an int64 table with the fields of
`Run`: a few neighbouring tokens of one sequence. The caller answers for these, and for the table of page numbers.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple

from hybrid.ir.base.dtypes import float32, uint8
from hybrid.ir.base.types import TensorType

PAGE = 64
SEGMENT = 4  # pages that get a softmax of their own
_LINE = 16  # floats
_RUN_QUERIES = 48


class Run(IntEnum):
    ROW = 0  # of its first token in the step
    COUNT = 1
    POSITION = 2  # of that token in its sequence
    PAGES = 3  # where its sequence's page numbers start in their table


class PageLayout(NamedTuple):
    layers: int
    heads: int
    key_heads: int
    size: int  # of a head

    @property
    def room(self) -> int:
        """A head's size, in whole vectors."""
        return -(-self.size // _LINE) * _LINE

    @property
    def head_bytes(self) -> int:
        return 2 * PAGE * (self.size + self.room)

    @property
    def page_bytes(self) -> int:
        return self.layers * self.key_heads * self.head_bytes

    @property
    def run_tokens(self) -> int:
        """The most in a run. The queries that share a key head are worked on together."""
        return max(_RUN_QUERIES * self.key_heads // self.heads, 1)


def remember_type(*operands: TensorType, layout: PageLayout) -> TensorType:
    """Of the cache, the layer, runs, page numbers, keys and values.

    It writes to the cache, which no other operation does to an operand. Its result only puts its readers after it.
    """
    return TensorType(uint8, (2,))


def recall_type(*operands: TensorType, layout: PageLayout, parts: Any, **_: Any) -> TensorType:
    """Of the cache, the layer, runs, page numbers, queries, and the result of `remember`.

    Each of the `parts` gives a mix of values that is still to be divided, and from `room` on the sum of its weights and
    the score that has the weight 1. There is one part, or for threads to share a query one for each segment. Segments
    are joined in the same way either way, so a token's result has the same bits whatever else is in its step.
    """
    return TensorType(float32, (operands[4].shape[0], layout.heads, parts, layout.room + _LINE))


def join_type(parts: TensorType, *, layout: PageLayout) -> TensorType:
    """Attention's result, from that of `recall`."""
    return TensorType(float32, (parts.shape[0], layout.heads, layout.size))
