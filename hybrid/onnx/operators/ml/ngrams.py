"""TfIdfVectorizer: counts of a vocabulary's n-grams in rows of tokens."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from hybrid.core.dispatch import from_array
from hybrid.ir.base.dtypes import Array, float32, int64
from hybrid.ir.base.errors import FormatError
from hybrid.onnx.known import shape_of
from hybrid.onnx.operators.ml.features import keys_for
from hybrid.onnx.operators.ml.tables import array_of, filled, looked_up, rows_of
from hybrid.onnx.operators.registry import one_of, operator
from hybrid.onnx.values import Strings, plain
from hybrid.ops import padding
from hybrid.ops.creation import ones_like, zeros
from hybrid.ops.shapes import strided, view
from hybrid.tensors import Tensor

_MAX_SPAN = 32


def _matches(tokens: Tensor, grams: Array, columns: Array, stride: int, unknown: int, default: int) -> Tensor:
    """The column of the n-gram that starts at each token. A prefix's number and the next token find a longer prefix."""
    length, prefixes, numbers = shape_of(tokens)[1], grams[:, 0], tokens
    padded = padding.pad(tokens, [(0, 0), (0, (grams.shape[1] - 1) * stride)], unknown)
    for place in range(1, grams.shape[1]):
        keys, prefixes = np.unique(prefixes * (unknown + 1) + grams[:, place], return_inverse=True)
        longer = numbers * (unknown + 1) + strided(padded, 1, place * stride, length)
        numbers = looked_up(longer, keys, np.arange(len(keys)), len(keys))
    return looked_up(numbers, prefixes, columns, default)


@operator("TfIdfVectorizer", any_values=True, limits=f"n-grams and skips of up to {_MAX_SPAN} tokens")
def tf_idf_vectorizer(
    x: Tensor | Strings,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Tensor:
    one_of("mode", mode, "TF", "IDF", "TFIDF")
    if not (1 <= min_gram_length <= max_gram_length <= _MAX_SPAN and 0 <= max_skip_count <= _MAX_SPAN):
        raise FormatError(f"expected lengths from 1 to {_MAX_SPAN}, and as many skips at most")
    vocabulary, pool = np.unique(keys_for(x, pool_int64s, pool_strings), return_inverse=True)
    unknown, columns = len(vocabulary), array_of(ngram_indexes, int64)
    width, rows = int(columns.max()) + 1, rows_of(plain(x), int64)
    tokens = looked_up(rows, vocabulary, np.arange(unknown), unknown)
    counts = zeros(shape_of(rows)[0], width + 1, dtype=float32)  # the last column takes all other n-grams
    for size, (start, end) in enumerate(pairwise([*ngram_counts, len(pool)]), 1):
        grams = pool[start:end].reshape(-1, size)
        own, columns = columns[: len(grams)], columns[len(grams) :]
        if min_gram_length <= size <= max_gram_length and len(grams):
            for stride in range(1, 2 + max_skip_count * (size > 1)):
                found = _matches(tokens, grams, own, stride, unknown, width)
                counts = counts.scatter_add(1, found, ones_like(found, dtype=float32))
    counts = strided(counts, 1, 0, width)
    factors = filled((width,), 1, float32)
    factors[list(ngram_indexes)] = weights or 1
    y = counts if mode == "TF" else (counts.minimum(1) if mode == "IDF" else counts) * from_array(factors)
    return view(y, *shape_of(plain(x))[:-1], width)
