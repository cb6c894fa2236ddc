"""The parameters and buffers of the model that a graph was made from, so that it can become a module again."""

from __future__ import annotations

from typing import Literal, TypeAlias

from hybrid.ir.base.dtypes import Array
from hybrid.ir.graph.weights import Stored

# A frozen parameter needs no gradient, and a transient buffer is not in `state_dict`.
Role: TypeAlias = Literal["parameter", "frozen", "buffer", "transient"]


class Member(Stored):
    """A weight with its dotted names, of which a tied one has several. It is never merged with an equal constant."""

    def __init__(self, content: Array, names: tuple[str, ...], role: Role) -> None:
        super().__init__(content)
        self.names, self.role = names, role
