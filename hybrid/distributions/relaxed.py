"""Smooth stand-ins for choices, which sharpen as the temperature falls."""

from __future__ import annotations

import math
from typing import Any

from hybrid.distributions import constraints
from hybrid.distributions.choices import Choices
from hybrid.distributions.counts import Trials
from hybrid.distributions.distribution import Shape, Value
from hybrid.distributions.transforms import SigmoidTransform
from hybrid.distributions.utils import open_uniform
from hybrid.nn.functional import logsigmoid
from hybrid.ops.creation import as_tensor
from hybrid.tensors import Tensor


class RelaxedBernoulli(Trials):
    """The sigmoid of noisy log-odds over the temperature."""

    support = constraints.unit_interval
    has_rsample = True

    def __init__(
        self,
        temperature: Value,
        probs: Value | None = None,
        logits: Value | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(probs, logits, validate_args)
        self.temperature = as_tensor(temperature, self.logits.dtype, self.logits.device)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise = SigmoidTransform().inv(open_uniform(self._extended_shape(sample_shape), self.logits))
        return SigmoidTransform()((self.logits + noise) / self.temperature)

    def log_prob(self, value: Tensor) -> Tensor:
        odds = SigmoidTransform().inv(self._validate_sample(value))
        noise = odds * self.temperature - self.logits
        return self.temperature.log() + logsigmoid(noise) + logsigmoid(-noise) - logsigmoid(odds) - logsigmoid(-odds)


class RelaxedOneHotCategorical(Choices):
    """The softmax of noisy logits over the temperature."""

    support = constraints.simplex
    has_rsample = True

    def __init__(
        self,
        temperature: Value,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(probs, logits, validate_args)
        self.temperature = as_tensor(temperature, self.logits.dtype, self.logits.device)

    def rsample(self, sample_shape: Shape = ()) -> Any:
        noise = (-open_uniform(self._extended_shape(sample_shape), self.logits).log()).log()
        return ((self.logits - noise) / self.temperature).softmax(-1)

    def log_prob(self, value: Tensor) -> Any:
        logs, count = self._validate_sample(value).log(), self._num_events
        scores = (self.logits - logs * self.temperature).log_softmax(-1)
        return (scores - logs).sum(-1) + math.lgamma(count) + (count - 1) * self.temperature.log()
