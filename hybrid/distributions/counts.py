"""Distributions of counts."""

from __future__ import annotations

import math
from typing import Any

from hybrid.core import tape
from hybrid.distributions import constraints
from hybrid.distributions.distribution import Distribution, Shape, Value, over_batch
from hybrid.distributions.utils import (
    broadcast_all,
    lazy_property,
    logits_to_probs,
    open_uniform,
    probs_or_logits,
    probs_to_logits,
)
from hybrid.nn.functional import logsigmoid
from hybrid.ops.creation import arange
from hybrid.ops.elementary import xlog1py, xlogy
from hybrid.ops.gamma_functions import lgamma
from hybrid.ops.sampling import rand
from hybrid.ops.variates import binomial, poisson, standard_gamma
from hybrid.tensors import Tensor


class Trials(Distribution):
    """Of trials that succeed with `probs`, or with the log-odds `logits`."""

    arg_constraints = {"probs": constraints.unit_interval, "logits": constraints.real}  # noqa: RUF012

    def __init__(
        self, probs: Value | None = None, logits: Value | None = None, validate_args: bool | None = None
    ) -> None:
        name, given = probs_or_logits(probs, logits)
        (vars(self)[name],) = broadcast_all(given)
        super().__init__(vars(self)[name].shape, (), validate_args)

    @lazy_property
    def probs(self) -> Tensor:
        return logits_to_probs(self.logits, True)

    @lazy_property
    def logits(self) -> Tensor:
        return probs_to_logits(self.probs, True)


def _log_chance(trials: Trials, successes: Tensor, failures: Tensor) -> Tensor:
    return successes * logsigmoid(trials.logits) + failures * logsigmoid(-trials.logits)


class Bernoulli(Trials):
    """1 with the probability `probs`, and else 0."""

    support = constraints.boolean
    has_enumerate_support = True

    @property
    def mean(self) -> Any:
        return self.probs

    @property
    def mode(self) -> Any:
        return (self.probs > 0.5).to(self.probs.dtype).masked_fill(self.probs == 0.5, math.nan)

    @property
    def variance(self) -> Any:
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        probs: Tensor = self.probs
        noise = rand(self._extended_shape(sample_shape), dtype=probs.dtype, device=probs.device)
        return (noise < probs).to(probs.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._validate_sample(value)
        return _log_chance(self, value, 1 - value)

    def entropy(self) -> Tensor:
        return -_log_chance(self, self.probs, 1 - self.probs)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return over_batch(self, arange(2).to(self.probs), expand)


class Geometric(Trials):
    """The count of failures before the first success."""

    arg_constraints = {"probs": constraints.positive_probability, "logits": constraints.real}  # noqa: RUF012
    support = constraints.nonnegative_integer

    @property
    def mean(self) -> Any:
        return 1 / self.probs - 1

    @property
    def mode(self) -> Any:
        return self.probs.new_zeros(self.batch_shape)

    @property
    def variance(self) -> Any:
        return self.mean / self.probs

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        probs: Tensor = self.probs.detach()
        return (open_uniform(self._extended_shape(sample_shape), probs).log() / (-probs).log1p()).floor()

    def log_prob(self, value: Tensor) -> Any:
        return xlog1py(self._validate_sample(value), -self.probs) + self.probs.log()

    def entropy(self) -> Any:
        return -_log_chance(self, self.probs, 1 - self.probs) / self.probs


class Binomial(Trials):
    """The count of successes in `total_count` trials."""

    arg_constraints = {"total_count": constraints.nonnegative_integer, **Trials.arg_constraints}  # noqa: RUF012

    def __init__(
        self,
        total_count: Value = 1,
        probs: Value | None = None,
        logits: Value | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name, given = probs_or_logits(probs, logits)
        count, given = broadcast_all(total_count, given)
        self.total_count = count.to(given)
        super().__init__(**{name: given}, validate_args=validate_args)

    @property
    def support(self) -> Any:
        """The set that draws lie in."""
        return constraints.integer_interval(0, self.total_count)

    @property
    def mean(self) -> Any:
        return self.total_count * self.probs

    @property
    def mode(self) -> Any:
        return ((self.total_count + 1) * self.probs).floor().minimum(self.total_count)

    @property
    def variance(self) -> Any:
        return self.mean * (1 - self.probs)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        return binomial(self.total_count.detach().expand(shape), self.probs.detach().expand(shape))

    def log_prob(self, value: Tensor) -> Tensor:
        successes = self._validate_sample(value).to(self.total_count.dtype)
        failures = self.total_count - successes
        orders = lgamma(self.total_count + 1) - lgamma(successes + 1) - lgamma(failures + 1)
        return orders + _log_chance(self, successes, failures)


class NegativeBinomial(Trials):
    """The count of successes before `total_count` failures."""

    arg_constraints = {  # noqa: RUF012
        "total_count": constraints.positive,
        "probs": constraints.half_open_interval(0, 1),
        "logits": constraints.real,
    }
    support = constraints.nonnegative_integer

    def __init__(
        self,
        total_count: Value,
        probs: Value | None = None,
        logits: Value | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name, given = probs_or_logits(probs, logits)
        count, given = broadcast_all(total_count, given)
        self.total_count = count.to(given)
        super().__init__(**{name: given}, validate_args=validate_args)

    @property
    def mean(self) -> Any:
        return self.total_count * self.logits.exp()

    @property
    def mode(self) -> Any:
        return ((self.total_count - 1) * self.logits.exp()).floor().clamp(min=0)

    @property
    def variance(self) -> Any:
        return self.mean / (-self.logits).sigmoid()

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        with tape.recording(False):
            rate = standard_gamma(self.total_count.expand(self._extended_shape(sample_shape))) * self.logits.exp()
            return poisson(rate)

    def log_prob(self, value: Tensor) -> Tensor:
        successes = self._validate_sample(value).to(self.total_count.dtype)
        orders = lgamma(self.total_count + successes) - lgamma(successes + 1) - lgamma(self.total_count)
        return orders + _log_chance(self, successes, self.total_count)


class Poisson(Distribution):
    """The count of events that come at a constant `rate`."""

    arg_constraints = {"rate": constraints.nonnegative}  # noqa: RUF012
    support = constraints.nonnegative_integer

    def __init__(self, rate: Value, validate_args: bool | None = None) -> None:
        (self.rate,) = broadcast_all(rate)
        super().__init__(self.rate.shape, (), validate_args)

    @property
    def mean(self) -> Tensor:
        return self.rate

    @property
    def mode(self) -> Tensor:
        return self.rate.floor()

    @property
    def variance(self) -> Tensor:
        return self.rate

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return poisson(self.rate.detach().expand(self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._validate_sample(value).to(self.rate.dtype)
        return xlogy(value, self.rate) - self.rate - lgamma(value + 1)
