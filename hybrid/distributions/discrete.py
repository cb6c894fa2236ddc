"""Distributions of choices and counts."""

from __future__ import annotations

import math
from typing import Any

from hybrid.core import tape
from hybrid.distributions import constraints
from hybrid.distributions.distribution import Distribution, Shape, Value
from hybrid.distributions.utils import broadcast_all, lazy_property, logits_to_probs, open_uniform, probs_to_logits
from hybrid.ir.base.errors import ArgumentError, ShapeError
from hybrid.nn.functional import logsigmoid, one_hot
from hybrid.ops.creation import arange, eye
from hybrid.ops.elementary import xlog1py, xlogy
from hybrid.ops.gamma_functions import lgamma
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import finfo
from hybrid.ops.sampling import multinomial, rand
from hybrid.ops.variates import binomial, poisson, standard_gamma
from hybrid.tensors import Tensor


def _either(probs: Value | None, logits: Value | None) -> tuple[str, Any]:
    if (probs is None) == (logits is None):
        raise ArgumentError("expected either probs or logits")
    return ("logits", logits) if probs is None else ("probs", probs)


def _over_batch(distribution: Distribution, values: Tensor, expand: bool) -> Tensor:
    batch, event = distribution.batch_shape, distribution.event_shape
    values = values.view(-1, *[1] * len(batch), *event)
    return values.expand(-1, *batch, *event) if expand else values


class _Trials(Distribution):
    """Of trials that succeed with `probs`, or with the log-odds `logits`."""

    arg_constraints = {"probs": constraints.unit_interval, "logits": constraints.real}  # noqa: RUF012

    def __init__(
        self, probs: Value | None = None, logits: Value | None = None, validate_args: bool | None = None
    ) -> None:
        name, given = _either(probs, logits)
        (vars(self)[name],) = broadcast_all(given)
        super().__init__(vars(self)[name].shape, (), validate_args)

    @lazy_property
    def probs(self) -> Tensor:
        return logits_to_probs(self.logits, True)

    @lazy_property
    def logits(self) -> Tensor:
        return probs_to_logits(self.probs, True)


def _log_chance(trials: _Trials, successes: Tensor, failures: Tensor) -> Tensor:
    return successes * logsigmoid(trials.logits) + failures * logsigmoid(-trials.logits)


class Bernoulli(_Trials):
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
        return (rand(self._extended_shape(sample_shape), dtype=probs.dtype, device=probs.device) < probs).to(
            probs.dtype
        )

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._validate_sample(value)
        return _log_chance(self, value, 1 - value)

    def entropy(self) -> Tensor:
        return -_log_chance(self, self.probs, 1 - self.probs)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return _over_batch(self, arange(2).to(self.probs), expand)


class Geometric(_Trials):
    """The count of failures before the first success."""

    arg_constraints = {"probs": constraints.positive, "logits": constraints.real}  # noqa: RUF012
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


class Binomial(_Trials):
    """The count of successes in `total_count` trials."""

    arg_constraints = {"total_count": constraints.nonnegative_integer, **_Trials.arg_constraints}  # noqa: RUF012

    def __init__(
        self,
        total_count: Value = 1,
        probs: Value | None = None,
        logits: Value | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name, given = _either(probs, logits)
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


class NegativeBinomial(_Trials):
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
        name, given = _either(probs, logits)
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
            return poisson(
                standard_gamma(self.total_count.expand(self._extended_shape(sample_shape))) * self.logits.exp()
            )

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


class _Choices(Distribution):
    """Among the classes along the last axis. `probs` and `logits` are normalised."""

    arg_constraints = {"probs": constraints.independent(constraints.nonnegative, 1), "logits": constraints.real_vector}  # noqa: RUF012

    def __init__(
        self, probs: Tensor | None = None, logits: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        name, given = _either(probs, logits)
        if not isinstance(given, Tensor) or not given.ndim:
            raise ShapeError(f"{type(self).__name__}: expected a tensor of 1 or more axes as {name}")
        vars(self)[name] = given.log_softmax(-1) if probs is None else given / given.sum(-1, True)
        self._num_events = given.shape[-1]
        super().__init__(given.shape[:-1], () if isinstance(self, Categorical) else given.shape[-1:], validate_args)

    @lazy_property
    def probs(self) -> Tensor:
        return logits_to_probs(self.logits)

    @lazy_property
    def logits(self) -> Tensor:
        return probs_to_logits(self.probs)

    @property
    def param_shape(self) -> Any:
        """The shape of `probs` and of `logits`."""
        return self.logits.shape


def _chosen(choices: _Choices, sample_shape: Shape) -> Tensor:
    probs: Tensor = choices.probs.detach()
    if (count := math.prod(sample_shape)) == 1:  # the first of exponential clocks to ring
        drawn = (probs / -open_uniform(probs.shape, probs).log()).argmax(-1)
    else:
        drawn = multinomial(probs.reshape(-1, probs.shape[-1]), count, True).T
    return drawn.reshape((*sample_shape, *choices.batch_shape))


def _choice_entropy(choices: _Choices) -> Any:
    return -(choices.logits.clamp(min=finfo(choices.logits.dtype).min) * choices.probs).sum(-1)


def _log_chance_of(choices: _Choices, index: Tensor) -> Tensor:
    index, logits = broadcast_all(index.long().unsqueeze(-1), choices.logits)
    return logits.gather(-1, index[..., :1]).squeeze(-1)


class Categorical(_Choices):
    """The position of one class."""

    has_enumerate_support = True

    @property
    def support(self) -> Any:
        """The set that draws lie in."""
        return constraints.integer_interval(0, self._num_events - 1)

    @property
    def mean(self) -> Any:
        return self.probs.new_full(self.batch_shape, math.nan)

    @property
    def mode(self) -> Any:
        return self.probs.argmax(-1)

    @property
    def variance(self) -> Any:
        return self.mean

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return _chosen(self, sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return _log_chance_of(self, self._validate_sample(value))

    def entropy(self) -> Any:
        return _choice_entropy(self)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return _over_batch(self, arange(self._num_events, device=self.logits.device), expand)


class OneHotCategorical(_Choices):
    """One class, as a vector with a single 1."""

    support = constraints.one_hot
    has_enumerate_support = True

    @property
    def mean(self) -> Any:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return one_hot(self.probs.argmax(-1), self._num_events).to(self.probs.dtype)

    @property
    def variance(self) -> Any:
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return one_hot(_chosen(self, sample_shape), self._num_events).to(self.probs.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        return _log_chance_of(self, self._validate_sample(value).argmax(-1))

    def entropy(self) -> Any:
        return _choice_entropy(self)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return _over_batch(self, eye(self._num_events).to(self.logits), expand)


class OneHotCategoricalStraightThrough(OneHotCategorical):
    """`OneHotCategorical` whose draws pass their gradient to the probabilities."""

    has_rsample = True

    def rsample(self, sample_shape: Shape = ()) -> Any:
        return self.sample(sample_shape) + (self.probs - self.probs.detach())


class Multinomial(_Choices):
    """How often each class comes in `total_count` draws."""

    support = constraints.independent(constraints.nonnegative, 1)

    def __init__(
        self,
        total_count: int = 1,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.total_count = total_count
        super().__init__(probs, logits, validate_args)

    @property
    def mean(self) -> Any:
        return self.total_count * self.probs

    @property
    def variance(self) -> Any:
        return self.mean * (1 - self.probs)

    def sample(self, sample_shape: Shape = ()) -> Any:
        drawn = _chosen(self, (self.total_count, *sample_shape)).movedim(0, -1)
        return self.probs.new_zeros(self._extended_shape(sample_shape)).scatter_add(
            -1, drawn, self.probs.new_ones(drawn.shape)
        )

    def log_prob(self, value: Tensor) -> Tensor:
        counts = self._validate_sample(value).to(self.logits.dtype)
        orders = lgamma(counts.sum(-1) + 1) - lgamma(counts + 1).sum(-1)
        return orders + (counts * where((counts == 0) & self.logits.isinf(), 0, self.logits)).sum(-1)
