"""Distributions that are a standard one, moved and stretched."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from hybrid.distributions import constraints
from hybrid.distributions.distribution import Distribution, Shape, Value
from hybrid.distributions.utils import broadcast_all, open_uniform
from hybrid.ops.creation import full_like
from hybrid.ops.error_functions import erfinv
from hybrid.ops.gamma_functions import digamma, lgamma
from hybrid.ops.pointwise import where
from hybrid.ops.sampling import rand, randn
from hybrid.ops.variates import standard_gamma
from hybrid.tensors import Tensor

LOG_ROOT_TAU = math.log(math.tau) / 2


class _LocationScale(Distribution):
    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}  # noqa: RUF012
    support = constraints.real
    has_rsample = True

    def __init__(self, loc: Value, scale: Value, validate_args: bool | None = None) -> None:
        self.loc, self.scale = broadcast_all(loc, scale)
        super().__init__(self.loc.shape, (), validate_args)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.icdf(open_uniform(self._extended_shape(sample_shape), self.scale))


def _standardised(distribution: _LocationScale, value: Tensor) -> Tensor:
    return (distribution._validate_sample(value) - distribution.loc) / distribution.scale


def _normal_noise(distribution: _LocationScale, sample_shape: Shape) -> Tensor:
    like = distribution.loc if distribution.loc.is_floating_point() else distribution.scale
    return randn(distribution._extended_shape(sample_shape), dtype=like.dtype, device=like.device)


class Normal(_LocationScale):
    """The bell curve with mean `loc` and standard deviation `scale`."""

    @property
    def stddev(self) -> Tensor:
        return self.scale

    @property
    def variance(self) -> Tensor:
        return self.scale.square()

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.loc + _normal_noise(self, sample_shape) * self.scale

    def log_prob(self, value: Tensor) -> Tensor:
        return _standardised(self, value).square() * -0.5 - self.scale.log() - LOG_ROOT_TAU

    def cdf(self, value: Tensor) -> Tensor:
        return (1 + (_standardised(self, value) / math.sqrt(2)).erf()) / 2

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * erfinv(2 * value - 1) * math.sqrt(2)

    def entropy(self) -> Tensor:
        return self.scale.log() + (0.5 + LOG_ROOT_TAU)


class Laplace(_LocationScale):
    """An exponential fall to both sides of `loc`."""

    @property
    def variance(self) -> Tensor:
        return 2 * self.scale.square()

    def log_prob(self, value: Tensor) -> Tensor:
        return -_standardised(self, value).abs() - (2 * self.scale).log()

    def cdf(self, value: Tensor) -> Tensor:
        z = _standardised(self, value)
        return (1 - z.sign() * (-z.abs()).expm1()) / 2

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc - self.scale * (value - 0.5).sign() * (-2 * (value - 0.5).abs()).log1p()

    def entropy(self) -> Tensor:
        return 1 + (2 * self.scale).log()


class Cauchy(_LocationScale):
    """The ratio of two normal draws, which has no mean."""

    @property
    def mean(self) -> Tensor:
        return full_like(self.loc, math.nan)

    @property
    def variance(self) -> Tensor:
        return full_like(self.loc, math.inf)

    def log_prob(self, value: Tensor) -> Tensor:
        return -_standardised(self, value).square().log1p() - (math.pi * self.scale).log()

    def cdf(self, value: Tensor) -> Tensor:
        return _standardised(self, value).atan() / math.pi + 0.5

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * (math.pi * (value - 0.5)).tan()

    def entropy(self) -> Tensor:
        return (4 * math.pi * self.scale).log()


class Gumbel(_LocationScale):
    """The limit of the largest of many draws."""

    @property
    def mean(self) -> Tensor:
        return self.loc + self.scale * np.euler_gamma

    @property
    def variance(self) -> Tensor:
        return (math.pi * self.scale).square() / 6

    def log_prob(self, value: Tensor) -> Tensor:
        z = _standardised(self, value)
        return -z - (-z).exp() - self.scale.log()

    def cdf(self, value: Tensor) -> Tensor:
        return (-(-_standardised(self, value)).exp()).exp()

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc - self.scale * (-value.log()).log()

    def entropy(self) -> Tensor:
        return self.scale.log() + (1 + np.euler_gamma)


class StudentT(_LocationScale):
    """A bell curve with heavy tails, and `df` degrees of freedom."""

    arg_constraints = {"df": constraints.positive, **_LocationScale.arg_constraints}  # noqa: RUF012

    def __init__(self, df: Value, loc: Value = 0.0, scale: Value = 1.0, validate_args: bool | None = None) -> None:
        self.df, loc, scale = broadcast_all(df, loc, scale)
        super().__init__(loc, scale, validate_args)

    @property
    def mean(self) -> Tensor:
        return where(self.df > 1, self.loc, math.nan)

    @property
    def variance(self) -> Tensor:
        finite = self.scale.square() * self.df / where(self.df > 2, self.df - 2, 1)
        return where(self.df > 2, finite, math.inf).masked_fill(self.df <= 1, math.nan)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise, half = _normal_noise(self, sample_shape), self.df / 2
        return self.loc + self.scale * noise * (half / standard_gamma(half.expand_as(noise))).sqrt()

    def __log_width(self) -> Tensor:
        return self.scale.log() + (math.pi * self.df).log() / 2 + lgamma(self.df / 2) - lgamma((self.df + 1) / 2)

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.df + 1) / -2 * (_standardised(self, value).square() / self.df).log1p() - self.__log_width()

    def entropy(self) -> Tensor:
        return self.__log_width() + (self.df + 1) / 2 * (digamma((self.df + 1) / 2) - digamma(self.df / 2))


class Uniform(Distribution):
    """Even from `low` to below `high`."""

    has_rsample = True

    def __init__(self, low: Value, high: Value, validate_args: bool | None = None) -> None:
        self.low, self.high = broadcast_all(low, high)
        super().__init__(self.low.shape, (), validate_args)

    @property
    def arg_constraints(self) -> Any:
        """The set that each parameter must lie in."""
        return {"low": constraints.less_than(self.high), "high": constraints.greater_than(self.low)}

    @property
    def support(self) -> Any:
        """The set that draws lie in."""
        return constraints.interval(self.low, self.high)

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def mode(self) -> Tensor:
        return self.high * math.nan

    @property
    def variance(self) -> Tensor:
        return (self.high - self.low).square() / 12

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.icdf(rand(self._extended_shape(sample_shape), dtype=self.low.dtype, device=self.low.device))

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._validate_sample(value)
        return ((self.low <= value) & (value < self.high)).to(self.low.dtype).log() - self.entropy()

    def cdf(self, value: Tensor) -> Tensor:
        return ((self._validate_sample(value) - self.low) / (self.high - self.low)).clamp(0, 1)

    def icdf(self, value: Tensor) -> Tensor:
        return self.low + value * (self.high - self.low)

    def entropy(self) -> Tensor:
        return (self.high - self.low).log()
