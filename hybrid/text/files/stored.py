"""A model's tensors as its files hold them, under the decoder's names."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.ops.gguf_types import FLOATS


class StoredTensor(NamedTuple):
    """Nothing is read until `rows` is called, which any thread may do. All axes but the last count as rows."""

    kind: str  # GGUF's name of its type, such as "F16" or "Q4_K"
    shape: tuple[int, ...]  # as the decoder's parameter has it
    rows: Callable[[int, int], Array]  # from a start to a stop, as contiguous uint8 [rows, bytes] in GGUF's encoding

    @property
    def row_count(self) -> int:
        return int(np.prod(self.shape[:-1]))

    def floats(self) -> Array:
        """All of it, in float32."""
        return decoded(self.rows(0, self.row_count), self.kind).reshape(self.shape)


Weights: TypeAlias = Mapping[str, StoredTensor]  # by the names in `Decoder.state_dict`


def decoded(rows: Array, kind: str) -> Array:
    """Rows of bytes as rows of float32."""
    if kind in FLOATS:
        return rows.view(FLOATS[kind].numpy).astype(np.float32)
    import gguf  # slow to import, and generation on the CPU does without

    return gguf.dequantize(rows, gguf.GGMLQuantizationType[kind])
