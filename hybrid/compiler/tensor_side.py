"""Tensors take longer to import than a kept program takes to start, and a call with arrays needs none."""

from functools import cache
from typing import Any


@cache
def tensor_side() -> Any:
    """The module `tensor_edges`. This costs a call a tenth of what an `import` statement would."""
    from hybrid.compiler import tensor_edges

    return tensor_edges
