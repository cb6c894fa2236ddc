"""The gamma distribution, and those that are made from its draws."""

from __future__ import annotations

from hybrid.distributions import constraints
from hybrid.distributions.distribution import Distribution, Shape, Value
from hybrid.distributions.utils import broadcast_all, open_uniform
from hybrid.ir.base.errors import ShapeError
from hybrid.nn.functional import one_hot
from hybrid.ops.creation import zeros_like
from hybrid.ops.elementary import xlogy
from hybrid.ops.gamma_functions import digamma, igamma, lgamma
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import finfo
from hybrid.ops.shapes import stack
from hybrid.ops.variates import standard_gamma
from hybrid.tensors import Tensor


class Exponential(Distribution):
    """The wait for an event that comes at a constant `rate`."""

    arg_constraints = {"rate": constraints.positive}  # noqa: RUF012
    support = constraints.nonnegative
    has_rsample = True

    def __init__(self, rate: Value, validate_args: bool | None = None) -> None:
        (self.rate,) = broadcast_all(rate)
        super().__init__(self.rate.shape, (), validate_args)

    @property
    def mean(self) -> Tensor:
        return 1 / self.rate

    @property
    def mode(self) -> Tensor:
        return zeros_like(self.rate)

    @property
    def variance(self) -> Tensor:
        return self.mean.square()

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.icdf(open_uniform(self._extended_shape(sample_shape), self.rate))

    def log_prob(self, value: Tensor) -> Tensor:
        return self.rate.log() - self.rate * self._validate_sample(value)

    def cdf(self, value: Tensor) -> Tensor:
        return -(-self.rate * self._validate_sample(value)).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return -(-value).log1p() / self.rate

    def entropy(self) -> Tensor:
        return 1 - self.rate.log()


class Gamma(Distribution):
    """The wait for `concentration` events that come at a constant `rate`."""

    arg_constraints = {"concentration": constraints.positive, "rate": constraints.positive}  # noqa: RUF012
    support = constraints.nonnegative
    has_rsample = True

    def __init__(self, concentration: Value, rate: Value, validate_args: bool | None = None) -> None:
        self.concentration, self.rate = broadcast_all(concentration, rate)
        super().__init__(self.rate.shape, (), validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.rate

    @property
    def mode(self) -> Tensor:
        return ((self.concentration - 1) / self.rate).clamp(min=0)

    @property
    def variance(self) -> Tensor:
        return self.mean / self.rate

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        drawn = standard_gamma(self.concentration.expand(self._extended_shape(sample_shape))) / self.rate
        return drawn.clamp(min=finfo(drawn.dtype).tiny)

    def log_prob(self, value: Tensor) -> Tensor:
        value, shape = self._validate_sample(value), self.concentration
        return xlogy(shape, self.rate) + xlogy(shape - 1, value) - self.rate * value - lgamma(shape)

    def cdf(self, value: Tensor) -> Tensor:
        return igamma(self.concentration, self.rate * self._validate_sample(value))

    def entropy(self) -> Tensor:
        shape = self.concentration
        return shape - self.rate.log() + lgamma(shape) + (1 - shape) * digamma(shape)


class Chi2(Gamma):
    """The sum of the squares of `df` normal draws."""

    def __init__(self, df: Value, validate_args: bool | None = None) -> None:
        super().__init__(df / 2, 0.5, validate_args)

    @property
    def df(self) -> Tensor:
        """The degrees of freedom."""
        return self.concentration * 2


def log_beta(concentration: Tensor) -> Tensor:
    return lgamma(concentration).sum(-1) - lgamma(concentration.sum(-1))


def mean_logarithms(concentration: Tensor) -> Tensor:
    return digamma(concentration) - digamma(concentration.sum(-1, True))


class Dirichlet(Distribution):
    """Shares that add up to 1, along the last axis."""

    arg_constraints = {"concentration": constraints.independent(constraints.positive, 1)}  # noqa: RUF012
    support = constraints.simplex
    has_rsample = True

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        (self.concentration,) = broadcast_all(concentration)
        if not self.concentration.ndim:
            raise ShapeError("Dirichlet: expected a concentration of 1 or more axes")
        super().__init__(concentration.shape[:-1], concentration.shape[-1:], validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.concentration.sum(-1, True)

    @property
    def mode(self) -> Tensor:
        excess = (self.concentration - 1).clamp(min=0)
        peak = excess / excess.sum(-1, True)
        return where((self.concentration < 1).all(-1, True), one_hot(peak.argmax(-1), peak.shape[-1]), peak)

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.mean) / (self.concentration.sum(-1, True) + 1)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        # In logarithms, since gamma draws of a small concentration underflow.
        shape = self.concentration.expand(self._extended_shape(sample_shape))
        logs = standard_gamma(shape + 1).log() + open_uniform(shape.shape, shape).log() / shape
        limits = finfo(shape.dtype)
        return logs.softmax(-1).clamp(limits.tiny, 1 - limits.eps / 2)

    def log_prob(self, value: Tensor) -> Tensor:
        return xlogy(self.concentration - 1, self._validate_sample(value)).sum(-1) - log_beta(self.concentration)

    def entropy(self) -> Tensor:
        return log_beta(self.concentration) - ((self.concentration - 1) * mean_logarithms(self.concentration)).sum(-1)


class Beta(Distribution):
    """The first of two shares that add up to 1."""

    arg_constraints = {"concentration1": constraints.positive, "concentration0": constraints.positive}  # noqa: RUF012
    support = constraints.unit_interval
    has_rsample = True

    def __init__(self, concentration1: Value, concentration0: Value, validate_args: bool | None = None) -> None:
        self.concentration1, self.concentration0 = broadcast_all(concentration1, concentration0)
        super().__init__(self.concentration1.shape, (), validate_args)

    @property
    def _dirichlet(self) -> Dirichlet:
        return Dirichlet(stack([self.concentration1, self.concentration0], -1), False)

    @property
    def mean(self) -> Tensor:
        return self._dirichlet.mean[..., 0]

    @property
    def mode(self) -> Tensor:
        return self._dirichlet.mode[..., 0]

    @property
    def variance(self) -> Tensor:
        return self._dirichlet.variance[..., 0]

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self._dirichlet.rsample(sample_shape)[..., 0]

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._validate_sample(value)
        return self._dirichlet.log_prob(stack([value, 1 - value], -1))

    def entropy(self) -> Tensor:
        return self._dirichlet.entropy()
