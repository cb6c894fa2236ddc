"""The sets that parameters and draws lie in."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from hybrid.tensors import Tensor

__all__ = [
    "Constraint", "boolean", "greater_than", "greater_than_eq", "half_open_interval", "independent", "integer_interval",
    "interval", "less_than", "lower_cholesky", "nonnegative", "nonnegative_integer", "one_hot", "positive",
    "positive_definite", "positive_integer", "real", "real_vector", "simplex", "unit_interval",
]  # fmt: skip


class Constraint:
    """A set of events, each of which spans the last `event_dim` axes."""

    is_discrete = False
    event_dim = 0

    def check(self, value: Tensor) -> Tensor:
        """Whether each event is in the set."""
        raise NotImplementedError


class _Described(Constraint):
    def __init__(
        self, words: str, test: Callable[[Tensor], Tensor], event_dim: int = 0, discrete: bool = False
    ) -> None:
        self._words, self._test, self.event_dim, self.is_discrete = words, test, event_dim, discrete

    def check(self, value: Tensor) -> Tensor:
        return self._test(value)

    def __repr__(self) -> str:
        return self._words


class _Range(Constraint):
    def __init__(self, lower_bound: Any, upper_bound: Any, brackets: str = "[]", discrete: bool = False) -> None:
        self.lower_bound, self.upper_bound = lower_bound, upper_bound
        self._brackets, self.is_discrete = brackets, discrete

    def check(self, value: Tensor) -> Tensor:
        inside = value >= self.lower_bound if self._brackets[0] == "[" else value > self.lower_bound
        inside = inside & (value <= self.upper_bound if self._brackets[1] == "]" else value < self.upper_bound)
        result: Tensor = inside & (value == value.floor()) if self.is_discrete and value.is_floating_point() else inside
        return result

    def __repr__(self) -> str:
        low, high = ("its bound" if isinstance(x, Tensor) else x for x in (self.lower_bound, self.upper_bound))
        return f"{'integers' if self.is_discrete else 'numbers'} in {self._brackets[0]}{low}, {high}{self._brackets[1]}"


def interval(lower_bound: Any, upper_bound: Any) -> Constraint:
    """Numbers between the bounds, or at either."""
    return _Range(lower_bound, upper_bound)


def half_open_interval(lower_bound: Any, upper_bound: Any) -> Constraint:
    """Numbers from the lower bound to below the upper one."""
    return _Range(lower_bound, upper_bound, "[)")


def integer_interval(lower_bound: Any, upper_bound: Any) -> Constraint:
    """Integers between the bounds, or at either."""
    return _Range(lower_bound, upper_bound, discrete=True)


def greater_than(lower_bound: Any) -> Constraint:
    """Numbers above the bound."""
    return _Range(lower_bound, math.inf, "(]")


def greater_than_eq(lower_bound: Any) -> Constraint:
    """Numbers from the bound on."""
    return _Range(lower_bound, math.inf)


def less_than(upper_bound: Any) -> Constraint:
    """Numbers below the bound."""
    return _Range(-math.inf, upper_bound, "[)")


class independent(Constraint):
    """Another constraint, with more axes as part of each event."""

    def __init__(self, base_constraint: Constraint, reinterpreted_batch_ndims: int) -> None:
        self.base_constraint, self.reinterpreted_batch_ndims = base_constraint, reinterpreted_batch_ndims
        self.event_dim = base_constraint.event_dim + reinterpreted_batch_ndims
        self.is_discrete = base_constraint.is_discrete

    def check(self, value: Tensor) -> Tensor:
        inside, count = self.base_constraint.check(value), self.reinterpreted_batch_ndims
        return inside.all(tuple(range(-count, 0))) if count else inside

    def __repr__(self) -> str:
        return repr(self.base_constraint)


def _on_simplex(x: Tensor) -> Tensor:
    return (x >= 0).all(-1) & ((x.sum(-1) - 1).abs() < 1e-6)


def _is_one_hot(x: Tensor) -> Tensor:
    return ((x == 0) | (x == 1)).all(-1) & (x.sum(-1) == 1)


def _is_cholesky_factor(x: Tensor) -> Tensor:
    return (x == x.tril()).all((-2, -1)) & (x.diagonal(0, -2, -1) > 0).all(-1)


def _is_positive_definite(x: Tensor) -> Tensor:
    """By elimination: every pivot is positive."""
    fine, rest = x.isclose(x.mT, atol=1e-6).all((-2, -1)), x.detach()
    for _ in range(x.shape[-1]):
        fine = fine & (rest[..., 0, 0] > 0)
        rest = rest[..., 1:, 1:] - rest[..., 1:, :1] * rest[..., :1, 1:] / rest[..., :1, :1]
    return fine


real, positive, nonnegative = interval(-math.inf, math.inf), greater_than(0), greater_than_eq(0)
positive_probability: Constraint = _Range(0, 1, "(]")
unit_interval, real_vector = interval(0, 1), independent(real, 1)
boolean, nonnegative_integer, positive_integer = (integer_interval(*x) for x in ((0, 1), (0, math.inf), (1, math.inf)))
simplex: Constraint = _Described("numbers >= 0 that add up to 1", _on_simplex, 1)
one_hot: Constraint = _Described("one-hot vectors", _is_one_hot, 1, True)
lower_cholesky: Constraint = _Described("lower triangles with a positive diagonal", _is_cholesky_factor, 2)
positive_definite: Constraint = _Described("symmetric, positive definite matrices", _is_positive_definite, 2)
