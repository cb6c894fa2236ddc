"""Distributions whose draws are a function of another's."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

from hybrid.core import tape
from hybrid.core.size import Size
from hybrid.distributions import constraints
from hybrid.distributions.distribution import Distribution, Shape, Value
from hybrid.distributions.location_scale import Cauchy, Normal
from hybrid.distributions.multivariate import Independent
from hybrid.distributions.transforms import AbsTransform, ComposeTransform, ExpTransform, Transform
from hybrid.distributions.utils import sum_last
from hybrid.ir.base.errors import ArgumentError, ShapeError
from hybrid.tensors import Tensor


class TransformedDistribution(Distribution):
    """Draws of `base_distribution`, sent through the transforms in turn."""

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | Sequence[Transform],
        validate_args: bool | None = None,
    ) -> None:
        self.transforms = [transforms] if isinstance(transforms, Transform) else list(transforms)
        if not all(isinstance(each, Transform) for each in self.transforms):
            raise ArgumentError(f"expected a Transform or a list of them, got {transforms!r}")
        base, whole = base_distribution, ComposeTransform(self.transforms)
        shape, rank = base._extended_shape(), len(base.event_shape)
        if len(shape) < whole.domain.event_dim:
            raise ShapeError(f"the transforms need {whole.domain.event_dim} axes, got draws of shape {list(shape)}")
        image = tuple(whole.forward_shape(shape))
        if (needed := tuple(whole.inverse_shape(image))) != shape:
            base = base.expand(needed[: len(needed) - rank])
        self.base_dist = Independent(base, whole.domain.event_dim - rank) if whole.domain.event_dim > rank else base
        split = len(image) - (len(self.base_dist.event_shape) + whole.codomain.event_dim - whole.domain.event_dim)
        super().__init__(image[:split], image[split:], validate_args)

    def expand(self, batch_shape: Shape) -> Self:
        twin = copy.copy(self)
        twin.base_dist, twin._batch_shape = self.base_dist.expand(batch_shape), Size(batch_shape)
        return twin

    @property
    def has_rsample(self) -> bool:  # type: ignore[override]
        """Whether `rsample` works, as it does if the base distribution's does."""
        return self.base_dist.has_rsample

    @property
    def support(self) -> Any:
        """The set that draws lie in."""
        return self.transforms[-1].codomain if self.transforms else self.base_dist.support

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        with tape.recording(False):
            return ComposeTransform(self.transforms)(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return ComposeTransform(self.transforms)(self.base_dist.rsample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        # A transform's cache knows the draw by its identity, so the checked value serves only the Jacobian.
        checked, rank, stretches = self._validate_sample(value), len(self.event_shape), []
        for each in reversed(self.transforms):
            source, rank = each.inv(value), rank + each.domain.event_dim - each.codomain.event_dim
            stretches.append(sum_last(each.log_abs_det_jacobian(source, checked), rank - each.domain.event_dim))
            value = checked = source
        return self.base_dist.log_prob(value) - sum(stretches)

    def __mirrored(self, chance: Tensor) -> Any:
        sign = ComposeTransform(self.transforms).sign
        return chance if isinstance(sign, int) and sign == 1 else (chance - 0.5) * sign + 0.5

    def cdf(self, value: Tensor) -> Any:
        return self.__mirrored(self.base_dist.cdf(ComposeTransform(self.transforms).inv(value)))

    def icdf(self, value: Tensor) -> Tensor:
        return ComposeTransform(self.transforms)(self.base_dist.icdf(self.__mirrored(value)))


class _OfScaled(TransformedDistribution):
    base_dist: Normal | Cauchy

    @property
    def scale(self) -> Tensor:
        """The scale of the distribution that this one is made from."""
        return self.base_dist.scale


class LogNormal(_OfScaled):
    """The exponential of a normal draw."""

    def __init__(self, loc: Value, scale: Value, validate_args: bool | None = None) -> None:
        super().__init__(Normal(loc, scale, validate_args), ExpTransform(), validate_args)

    @property
    def loc(self) -> Tensor:
        """The mean of a draw's logarithm."""
        return self.base_dist.loc

    @property
    def mean(self) -> Tensor:
        return (self.loc + self.scale.square() / 2).exp()

    @property
    def mode(self) -> Tensor:
        return (self.loc - self.scale.square()).exp()

    @property
    def variance(self) -> Tensor:
        return self.scale.square().expm1() * self.mean.square()

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() + self.loc


class _Folded(_OfScaled):
    support = constraints.nonnegative

    @property
    def mode(self) -> Tensor:
        return self.base_dist.loc

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.base_dist.log_prob(self._validate_sample(value)) + math.log(2)).masked_fill(value < 0, -math.inf)

    def cdf(self, value: Tensor) -> Tensor:
        return 2 * self.base_dist.cdf(self._validate_sample(value)) - 1

    def icdf(self, value: Tensor) -> Tensor:
        return self.base_dist.icdf((value + 1) / 2)

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() - math.log(2)


class HalfNormal(_Folded):
    """The size of a normal draw round 0."""

    def __init__(self, scale: Value, validate_args: bool | None = None) -> None:
        super().__init__(Normal(0, scale, validate_args), AbsTransform(), validate_args)

    @property
    def mean(self) -> Tensor:
        return self.scale * math.sqrt(2 / math.pi)

    @property
    def variance(self) -> Tensor:
        return self.scale.square() * (1 - 2 / math.pi)


class HalfCauchy(_Folded):
    """The size of a Cauchy draw round 0."""

    def __init__(self, scale: Value, validate_args: bool | None = None) -> None:
        super().__init__(Cauchy(0, scale, validate_args), AbsTransform(), validate_args)

    @property
    def mean(self) -> Tensor:
        return self.variance

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance
