"""Attention and rotary embeddings."""

from __future__ import annotations

from functools import reduce

from hybrid.core.dispatch import apply, apply_body, scalar_tensor
from hybrid.ir.base.dtypes import bool_
from hybrid.ir.base.errors import FormatError, ShapeError
from hybrid.ir.base.sizes import Size
from hybrid.ir.base.types import require_at_least, require_equal
from hybrid.onnx.known import shape_of
from hybrid.onnx.operators.indexing import gather
from hybrid.onnx.operators.registry import one_of, operator
from hybrid.onnx.operators.shapes import concat, sections
from hybrid.ops import padding, pointwise
from hybrid.ops.indexing import positions
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import converted
from hybrid.ops.shapes import repeated, stack, unbind, view
from hybrid.tensors import Tensor


def split_heads(x: Tensor, heads: int | None) -> Tensor:
    """[batch, heads, sequence, size]."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or not heads:
        raise ShapeError(f"expected 4 axes, or 3 and a number of heads, got shape {list(shape_of(x))}")
    batch, length, width = shape_of(x)
    return view(x, batch, length, heads, width // heads).transpose(1, 2)


def joined_heads(x: Tensor) -> Tensor:
    batch, heads, length, size = shape_of(x)
    return view(x.transpose(1, 2), batch, length, heads * size)


def both_or_neither(key: Tensor | None, value: Tensor | None) -> list[Tensor]:
    given = [x for x in (key, value) if x is not None]
    if len(given) == 1:
        raise FormatError("expected both keys and values, or neither")
    return given


@operator("Attention", widened=True)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    outputs: int,
) -> tuple[Tensor, ...]:
    """The softmax runs in float32 at least, whatever `softmax_precision` asks for."""
    one_of("qk_matmul_output_mode", qk_matmul_output_mode, 0, 1, 2, 3)
    q, k, v = split_heads(query, q_num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    _, heads, queries, size = shape_of(q)
    offset: Size | Tensor = 0
    if past := both_or_neither(past_key, past_value):
        k, v, offset = concat(past[0], k, axis=2), concat(past[1], v, axis=2), shape_of(past[0])[2]
    present, (_, shared_heads, keys, _) = (k, v), shape_of(k)
    if heads != shared_heads:
        sharing = heads // shared_heads
        require_equal(sharing * shared_heads, heads, lambda: f"{heads} heads cannot share {shared_heads} equally")
        k, v = repeated(k, 1, sharing), repeated(v, 1, sharing)
    if scale is None:
        q, scale = (q, size**-0.5) if isinstance(size, int) else (q / scalar_tensor(size, q.dtype).sqrt(), 1.0)

    row, column = (positions((queries, keys), axis) for axis in range(2))
    allowed = []
    if lengths is not None:
        lengths = view(lengths, -1, 1, 1, 1)
        allowed, offset = [column < lengths], lengths - queries
    plain = not softcap and outputs < 4
    triangular = bool(is_causal) and plain and isinstance(offset, int) and offset == 0
    if is_causal and not triangular:
        allowed.append(column <= row + offset)
    if left_window_size >= 0:
        allowed.append(column >= row + offset - left_window_size)
    if right_window_size >= 0:
        allowed.append(column <= row + offset + right_window_size)
    mask = _combined(None if mask is None else _covering(mask, keys, q), allowed)

    masks, debug = [] if mask is None else [mask], []
    if plain:
        y = apply("attention", q, k, converted(v, q.dtype), *masks, scale=scale, causal=triangular)
    else:
        scores = q @ k.mT * scale
        capped = (scores / softcap).tanh() * softcap if softcap else scores
        masked, weights = (
            apply_body(op, capped, *masks, causal=False) for op in ("masked_scores", "attention_weights")
        )
        y, debug = weights @ converted(v, q.dtype), [(scores, capped, masked, weights)[qk_matmul_output_mode]]
    return y if query.ndim == 4 else joined_heads(y), *present, *debug


def _covering(mask: Tensor, keys: Size, query: Tensor) -> Tensor:
    """A mask that is too short hides the keys past its end."""
    mask = mask if mask.dtype is bool_ else converted(mask, query.dtype)
    covered = shape_of(mask)[-1]
    require_at_least(keys, covered, lambda: f"a mask for {covered} keys does not fit {keys}")
    if not (isinstance(keys, int) and isinstance(covered, int)):
        require_equal(keys, covered, lambda: f"a mask of a dynamic size must cover all {keys} keys, not {covered}")
        return mask
    return padding.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, keys - covered)], mask.dtype.limits[0])


def _combined(mask: Tensor | None, allowed: list[Tensor]) -> Tensor | None:
    if not allowed:
        return mask
    visible = reduce(pointwise.bitwise_and, allowed)
    return visible if mask is None else where(visible, mask, scalar_tensor(mask.dtype.limits[0], mask.dtype))


@operator("RotaryEmbedding", widened=True)
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = split_heads(x, num_heads)
    *outer, size = shape_of(heads)
    turning = rotary_embedding_dim or size
    rotated, rest = sections(heads, 3, [turning, size - turning])
    cos, sin = ((table if position_ids is None else gather(table, position_ids)).unsqueeze(1) for table in (cos, sin))
    pair_axis, pairs = (4, (turning // 2, 2)) if interleaved else (3, (2, turning // 2))
    a, b = unbind(view(rotated, *outer, *pairs), pair_axis)
    y = concat(view(stack([a * cos - b * sin, a * sin + b * cos], pair_axis), *outer, turning), rest, axis=3)
    return y if x.ndim == 4 else joined_heads(y)
