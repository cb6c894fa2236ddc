"""Distributions of choices among classes."""

from __future__ import annotations

import math
from typing import Any

from hybrid.distributions import constraints
from hybrid.distributions.distribution import Distribution, Shape, over_batch
from hybrid.distributions.utils import (
    broadcast_all,
    lazy_property,
    logits_to_probs,
    open_uniform,
    probs_or_logits,
    probs_to_logits,
)
from hybrid.ir.base.errors import ShapeError
from hybrid.nn.functional import one_hot
from hybrid.ops.creation import arange, eye
from hybrid.ops.gamma_functions import lgamma
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import finfo
from hybrid.ops.sampling import multinomial
from hybrid.tensors import Tensor


class Choices(Distribution):
    """Among the classes along the last axis. `probs` and `logits` are normalised."""

    arg_constraints = {"probs": constraints.independent(constraints.nonnegative, 1), "logits": constraints.real_vector}  # noqa: RUF012

    def __init__(
        self, probs: Tensor | None = None, logits: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        name, given = probs_or_logits(probs, logits)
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


def _chosen(choices: Choices, sample_shape: Shape) -> Tensor:
    probs: Tensor = choices.probs.detach()
    if (count := math.prod(sample_shape)) == 1:  # the first of exponential clocks to ring
        drawn = (probs / -open_uniform(probs.shape, probs).log()).argmax(-1)
    else:
        drawn = multinomial(probs.reshape(-1, probs.shape[-1]), count, True).T
    return drawn.reshape((*sample_shape, *choices.batch_shape))


def _choice_entropy(choices: Choices) -> Any:
    return -(choices.logits.clamp(min=finfo(choices.logits.dtype).min) * choices.probs).sum(-1)


def _log_chance_of(choices: Choices, index: Tensor) -> Tensor:
    index, logits = broadcast_all(index.long().unsqueeze(-1), choices.logits)
    return logits.gather(-1, index[..., :1]).squeeze(-1)


class Categorical(Choices):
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
        return over_batch(self, arange(self._num_events, device=self.logits.device), expand)


class OneHotCategorical(Choices):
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
        return over_batch(self, eye(self._num_events).to(self.logits), expand)


class OneHotCategoricalStraightThrough(OneHotCategorical):
    """`OneHotCategorical` whose draws pass their gradient to the probabilities."""

    has_rsample = True

    def rsample(self, sample_shape: Shape = ()) -> Any:
        return self.sample(sample_shape) + (self.probs - self.probs.detach())


class Multinomial(Choices):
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
        counts = self.probs.new_zeros(self._extended_shape(sample_shape))
        return counts.scatter_add(-1, drawn, self.probs.new_ones(drawn.shape))

    def log_prob(self, value: Tensor) -> Tensor:
        counts = self._validate_sample(value).to(self.logits.dtype)
        orders = lgamma(counts.sum(-1) + 1) - lgamma(counts + 1).sum(-1)
        return orders + (counts * where((counts == 0) & self.logits.isinf(), 0, self.logits)).sum(-1)
