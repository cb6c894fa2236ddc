"""Functions with an inverse and a Jacobian, which turn one distribution into another."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

from hybrid.distributions import constraints
from hybrid.distributions.constraints import Constraint
from hybrid.distributions.distribution import Value
from hybrid.distributions.utils import sum_last
from hybrid.ir.base.errors import ArgumentError, UnsupportedError
from hybrid.nn.functional import softplus
from hybrid.ops.arranging import broadcast_shapes
from hybrid.ops.creation import as_tensor, zeros_like
from hybrid.ops.elementary import atanh
from hybrid.ops.promotion import finfo
from hybrid.tensors import Tensor

__all__ = [
    "AbsTransform", "AffineTransform", "ComposeTransform", "ExpTransform", "IndependentTransform", "PowerTransform",
    "SigmoidTransform", "SoftmaxTransform", "SoftplusTransform", "TanhTransform", "Transform", "identity_transform",
]  # fmt: skip


class Transform:
    """A subclass defines `_call`, `_inverse` and `log_abs_det_jacobian`. With `cache_size=1` it keeps its last pair."""

    bijective = False
    domain: Constraint = constraints.real
    codomain: Constraint = constraints.real
    sign: Any  # 1 if it rises, and -1 if it falls

    def __init__(self, cache_size: int = 0) -> None:
        if cache_size not in (0, 1):
            raise ArgumentError(f"cache_size: expected 0 or 1, got {cache_size!r}")
        self._cache_size = cache_size
        self._cached_x_y: tuple[Any, Any] = None, None

    @property
    def event_dim(self) -> int:
        """How many last axes it takes together."""
        return self.domain.event_dim

    @property
    def inv(self) -> Transform:
        """The transform that undoes this one."""
        return _Inverse(self)

    def with_cache(self, cache_size: int = 1) -> Transform:
        """A copy that keeps its last input and output, so that `inv` of that output is exact."""
        twin = copy.copy(self)
        Transform.__init__(twin, cache_size)
        return twin

    def __call__(self, x: Tensor) -> Tensor:
        y = self._cached_x_y[1] if x is self._cached_x_y[0] else self._call(x)
        if self._cache_size:
            self._cached_x_y = x, y
        return y

    def _inv_call(self, y: Tensor) -> Tensor:
        x = self._cached_x_y[0] if y is self._cached_x_y[1] else self._inverse(y)
        if self._cache_size:
            self._cached_x_y = x, y
        return x

    def _call(self, x: Tensor) -> Tensor:
        raise UnsupportedError(f"{type(self).__name__} has no _call")

    def _inverse(self, y: Tensor) -> Tensor:
        raise UnsupportedError(f"{type(self).__name__} has no inverse")

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """How much it stretches volumes at `x`, whose image is `y`, as a logarithm."""
        raise UnsupportedError(f"{type(self).__name__} has no Jacobian")

    def forward_shape(self, shape: Sequence[Any]) -> Sequence[Any]:
        """The shape that an input of this shape gives."""
        return shape

    def inverse_shape(self, shape: Sequence[Any]) -> Sequence[Any]:
        """The shape of the input that gives this shape."""
        return shape

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class _Inverse(Transform):
    def __init__(self, transform: Transform) -> None:
        super().__init__()
        self._inv, self.bijective, self.sign = transform, transform.bijective, getattr(transform, "sign", None)
        self.domain, self.codomain = transform.codomain, transform.domain

    @property
    def inv(self) -> Transform:
        return self._inv

    def _call(self, x: Tensor) -> Tensor:
        return self._inv._inv_call(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self._inv(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self._inv.log_abs_det_jacobian(y, x)

    def forward_shape(self, shape: Sequence[Any]) -> Sequence[Any]:
        return self._inv.inverse_shape(shape)

    def inverse_shape(self, shape: Sequence[Any]) -> Sequence[Any]:
        return self._inv.forward_shape(shape)


def _with_event_dim(constraint: Constraint, rank: int) -> Constraint:
    missing = rank - constraint.event_dim
    return constraints.independent(constraint, missing) if missing else constraint


class ComposeTransform(Transform):
    """Its parts in turn."""

    def __init__(self, parts: Sequence[Transform], cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.parts = [each.with_cache() if cache_size else each for each in parts]
        self.bijective = all(each.bijective for each in parts)
        needed = gained = 0  # event axes
        for each in parts:
            needed = max(needed, each.domain.event_dim - gained)
            gained += each.codomain.event_dim - each.domain.event_dim
        if parts:
            self.domain = _with_event_dim(parts[0].domain, needed)
            self.codomain = _with_event_dim(parts[-1].codomain, needed + gained)

    @property
    def sign(self) -> Any:
        """1 if it rises, and -1 if it falls."""
        return math.prod(each.sign for each in self.parts)

    def _call(self, x: Tensor) -> Tensor:
        for each in self.parts:
            x = each(x)
        return x

    def _inverse(self, y: Tensor) -> Tensor:
        for each in reversed(self.parts):
            y = each.inv(y)
        return y

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        rank = self.domain.event_dim
        total = sum_last(zeros_like(x), rank)
        for position, each in enumerate(self.parts, 1):
            image = y if position == len(self.parts) else each(x)
            total = total + sum_last(each.log_abs_det_jacobian(x, image), rank - each.domain.event_dim)
            x, rank = image, rank + each.codomain.event_dim - each.domain.event_dim
        return total

    def forward_shape(self, shape: Sequence[Any]) -> Sequence[Any]:
        for each in self.parts:
            shape = each.forward_shape(shape)
        return shape

    def inverse_shape(self, shape: Sequence[Any]) -> Sequence[Any]:
        for each in reversed(self.parts):
            shape = each.inverse_shape(shape)
        return shape


identity_transform = ComposeTransform([])


class IndependentTransform(ComposeTransform):
    """Another transform, with more axes as part of each event."""

    def __init__(self, base_transform: Transform, reinterpreted_batch_ndims: int, cache_size: int = 0) -> None:
        super().__init__([base_transform], cache_size)
        self.base_transform, self.reinterpreted_batch_ndims = base_transform, reinterpreted_batch_ndims
        self.domain = constraints.independent(self.domain, reinterpreted_batch_ndims)
        self.codomain = constraints.independent(self.codomain, reinterpreted_batch_ndims)


class _Rising(Transform):
    bijective, sign = True, 1


class ExpTransform(_Rising):
    """`exp(x)`"""

    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return x.exp()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x


def _inside_unit(y: Tensor) -> Tensor:
    return y.clamp(finfo(y.dtype).tiny, 1 - finfo(y.dtype).eps)


class SigmoidTransform(_Rising):
    """`sigmoid(x)`, kept off 0 and 1."""

    codomain = constraints.unit_interval

    def _call(self, x: Tensor) -> Tensor:
        return _inside_unit(x.sigmoid())

    def _inverse(self, y: Tensor) -> Tensor:
        y = _inside_unit(y)
        return y.log() - (-y).log1p()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -softplus(x) - softplus(-x)


class TanhTransform(_Rising):
    """`tanh(x)`. It rounds to ±1 for large `x`, so use `cache_size=1` to get the density of a draw."""

    codomain = constraints.interval(-1, 1)

    def _call(self, x: Tensor) -> Tensor:
        return x.tanh()

    def _inverse(self, y: Tensor) -> Tensor:
        return atanh(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return 2 * (math.log(2) - x - softplus(-2 * x))


class SoftplusTransform(_Rising):
    """`log(1 + exp(x))`"""

    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return softplus(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return y + (-(-y).expm1()).log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -softplus(-x)


def _sign_of(value: Value) -> Value:
    return value.sign() if isinstance(value, Tensor) else math.copysign(1, value)


def _broadcast(shape: Sequence[Any], *values: Value) -> Sequence[Any]:
    return broadcast_shapes(shape, *(getattr(each, "shape", ()) for each in values))


class AffineTransform(Transform):
    """`loc + scale * x`"""

    bijective = True

    def __init__(self, loc: Value, scale: Value, event_dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.loc, self.scale = loc, scale
        self.domain = self.codomain = _with_event_dim(constraints.real, event_dim)

    @property
    def sign(self) -> Value:
        """1 if it rises, and -1 if it falls."""
        return _sign_of(self.scale)

    def _call(self, x: Tensor) -> Tensor:
        return x * self.scale + self.loc

    def _inverse(self, y: Tensor) -> Tensor:
        return (y - self.loc) / self.scale

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return sum_last(zeros_like(x) + as_tensor(self.scale, x.dtype, x.device).abs().log(), self.event_dim)

    def forward_shape(self, shape: Sequence[Any]) -> Sequence[Any]:
        return _broadcast(shape, self.loc, self.scale)

    inverse_shape = forward_shape


class PowerTransform(Transform):
    """`x ** exponent`"""

    bijective = True
    domain = codomain = constraints.positive

    def __init__(self, exponent: Value, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.exponent = exponent

    @property
    def sign(self) -> Value:
        """1 if it rises, and -1 if it falls."""
        return _sign_of(self.exponent)

    def _call(self, x: Tensor) -> Tensor:
        return x**self.exponent

    def _inverse(self, y: Tensor) -> Tensor:
        return y ** (1 / self.exponent)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (y / x * self.exponent).abs().log()

    def forward_shape(self, shape: Sequence[Any]) -> Sequence[Any]:
        return _broadcast(shape, self.exponent)

    inverse_shape = forward_shape


class AbsTransform(Transform):
    """`|x|`"""

    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return x.abs()

    def _inverse(self, y: Tensor) -> Tensor:
        return y


class SoftmaxTransform(Transform):
    """The softmax along the last axis."""

    domain, codomain = constraints.real_vector, constraints.simplex

    def _call(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()
