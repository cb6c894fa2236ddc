"""The base of distributions."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, Self, TypeAlias

from hybrid.core import dispatch, tape
from hybrid.core.size import Size
from hybrid.ir.base.errors import ArgumentError, ShapeError, UnsupportedError
from hybrid.tensors import Tensor

Shape: TypeAlias = Sequence[Any]
Value: TypeAlias = Tensor | float


class Distribution:
    """A batch of distributions. Draws have the shape `sample_shape + batch_shape + event_shape`.

    >>> normal = hy.distributions.Normal(hy.zeros(3), 1.0)
    >>> normal.log_prob(normal.sample((5,))).shape
    (5, 3)
    """

    has_rsample = False
    has_enumerate_support = False
    arg_constraints: Any = {}  # noqa: RUF012  a subclass replaces it
    support: Any = None
    _validate_args = True

    def __init__(self, batch_shape: Shape = (), event_shape: Shape = (), validate_args: bool | None = None) -> None:
        self._batch_shape, self._event_shape = Size(batch_shape), Size(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args
        for name, constraint in self.arg_constraints.items() if self._validate_args else ():
            if isinstance(value := vars(self).get(name), Tensor):
                message = f"{type(self).__name__}: expected {constraint} as {name}"
                vars(self)[name] = dispatch.checked(value, constraint.check(value.detach()), message)

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Whether parameters and values are checked, where a constructor is not told."""
        Distribution._validate_args = value

    @property
    def batch_shape(self) -> Size:
        """The shape of the batch of separate distributions that this object holds."""
        return self._batch_shape

    @property
    def event_shape(self) -> Size:
        """The shape of one draw from one of the distributions."""
        return self._event_shape

    def _extended_shape(self, sample_shape: Shape = ()) -> Size:
        return Size((*sample_shape, *self._batch_shape, *self._event_shape))

    def _validate_sample(self, value: Tensor) -> Tensor:
        """The value, if it could have been drawn. A compiled step checks only the tensor that this gives back."""
        if not isinstance(value, Tensor):
            raise ArgumentError(f"{type(self).__name__}: expected a tensor as the value, got {type(value).__name__}")
        if not self._validate_args:
            return value
        if value.shape[value.ndim - len(self._event_shape) :] != self._event_shape:
            raise ShapeError(f"expected a value whose shape ends in {list(self._event_shape)}, got {list(value.shape)}")
        if (support := self.support) is None:
            return value
        message = f"{type(self).__name__}: expected {support} as the value"
        return dispatch.checked(value, support.check(value.detach()), message)

    def expand(self, batch_shape: Shape) -> Self:
        """The same distributions, repeated over a larger batch."""
        twin, rank = copy.copy(self), len(self._batch_shape)
        twin._batch_shape = Size(batch_shape)
        for name in vars(self).keys() & self.arg_constraints.keys():
            vars(twin)[name] = vars(self)[name].expand((*batch_shape, *vars(self)[name].shape[rank:]))
        return twin

    def __lacks(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"{type(self).__name__} has no {what}")

    @property
    def mean(self) -> Tensor:
        """The expected value of a draw."""
        raise self.__lacks("mean")

    @property
    def mode(self) -> Tensor:
        """The likeliest value of a draw."""
        raise self.__lacks("mode")

    @property
    def variance(self) -> Tensor:
        """The expected squared distance of a draw from the mean."""
        raise self.__lacks("variance")

    @property
    def stddev(self) -> Tensor:
        """The root of the variance."""
        return self.variance.sqrt()

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        """Draws without a gradient."""
        with tape.recording(False):
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        """Draws through which gradients reach the parameters."""
        raise self.__lacks("rsample")

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density, or of the probability."""
        raise self.__lacks("log_prob")

    def cdf(self, value: Tensor) -> Tensor:
        """The probability of a draw of at most `value`."""
        raise self.__lacks("cdf")

    def icdf(self, value: Tensor) -> Tensor:
        """The inverse of `cdf`."""
        raise self.__lacks("icdf")

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Every possible value, along a new first axis."""
        raise self.__lacks("enumerate_support")

    def entropy(self) -> Tensor:
        """The expected value of `-log_prob`, for each distribution of the batch."""
        raise self.__lacks("entropy")

    def perplexity(self) -> Tensor:
        """The exponential of the entropy."""
        return self.entropy().exp()

    def __repr__(self) -> str:
        given = {name: vars(self)[name] for name in self.arg_constraints if name in vars(self)}
        shown = (f"{name}: {x.item() if x.numel() == 1 else list(x.shape)}" for name, x in given.items())
        return f"{type(self).__name__}({', '.join(shown)})"


def over_batch(distribution: Distribution, values: Tensor, expand: bool) -> Tensor:
    """The possible values, shaped as `enumerate_support` gives them."""
    batch, event = distribution.batch_shape, distribution.event_shape
    values = values.view(-1, *[1] * len(batch), *event)
    return values.expand(-1, *batch, *event) if expand else values
