"""The normal distribution of vectors, and distributions that gather or mix others."""

from __future__ import annotations

import copy
from typing import Any, Self

from hybrid import linalg
from hybrid.core.size import Size
from hybrid.distributions import constraints
from hybrid.distributions.choices import Categorical
from hybrid.distributions.distribution import Distribution, Shape
from hybrid.distributions.location_scale import LOG_ROOT_TAU
from hybrid.distributions.utils import lazy_property, sum_last
from hybrid.ir.base.errors import ArgumentError, ShapeError
from hybrid.ops.arranging import broadcast_shapes
from hybrid.ops.creation import eye
from hybrid.ops.sampling import randn
from hybrid.ops.shapes import require_shape
from hybrid.tensors import Tensor


def whitened(factor: Tensor, columns: Tensor) -> Tensor:
    return linalg.solve_triangular(factor, columns, upper=False)


def log_volume(factor: Tensor) -> Tensor:
    return factor.diagonal(0, -2, -1).log().sum(-1)


def _inverse(factor: Tensor) -> Tensor:
    return whitened(factor, eye(factor.shape[-1]).to(factor))


class MultivariateNormal(Distribution):
    """Normal vectors, with a covariance, its inverse, or its lower Cholesky factor."""

    arg_constraints = {  # noqa: RUF012
        "loc": constraints.real_vector,
        "covariance_matrix": constraints.positive_definite,
        "precision_matrix": constraints.positive_definite,
        "scale_tril": constraints.lower_cholesky,
    }
    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        named = {"covariance_matrix": covariance_matrix, "precision_matrix": precision_matrix, "scale_tril": scale_tril}
        given = [(name, each) for name, each in named.items() if each is not None]
        if len(given) != 1:
            raise ArgumentError(f"MultivariateNormal: expected just one of {', '.join(named)}")
        if not loc.ndim:
            raise ShapeError("MultivariateNormal: expected a loc of 1 or more axes")
        (name, matrix), size = given[0], loc.shape[-1]
        require_shape(f"MultivariateNormal: {name}", matrix, (*matrix.shape[:-2], size, size))
        batch = broadcast_shapes(loc.shape[:-1], matrix.shape[:-2])
        self.loc, vars(self)[name] = loc, matrix
        super().__init__(batch, (size,), validate_args)  # before broadcasting, so each matrix is checked once
        matrix = vars(self)[name]
        self.loc, vars(self)[name] = self.loc.expand(*batch, size), matrix.expand(*batch, size, size)
        if precision_matrix is not None:  # mirroring makes the inverse's factor a lower one
            matrix = _inverse(linalg.cholesky(matrix.flip(-2, -1)).flip(-2, -1).mT)
        self._unbroadcasted_scale_tril: Tensor = matrix if covariance_matrix is None else linalg.cholesky(matrix)

    def __over_batch(self, matrix: Tensor) -> Tensor:
        return matrix.expand(*self.batch_shape, -1, -1)

    @lazy_property
    def scale_tril(self) -> Tensor:
        return self.__over_batch(self._unbroadcasted_scale_tril)

    @lazy_property
    def covariance_matrix(self) -> Tensor:
        return self.__over_batch(self._unbroadcasted_scale_tril @ self._unbroadcasted_scale_tril.mT)

    @lazy_property
    def precision_matrix(self) -> Tensor:
        inverse = _inverse(self._unbroadcasted_scale_tril)
        return self.__over_batch(inverse.mT @ inverse)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self._unbroadcasted_scale_tril.square().sum(-1).expand_as(self.loc)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise = randn(self._extended_shape(sample_shape), dtype=self.loc.dtype, device=self.loc.device)
        result: Tensor = self.loc + (noise.unsqueeze(-2) @ self._unbroadcasted_scale_tril.mT).squeeze(-2)
        return result

    def log_prob(self, value: Tensor) -> Tensor:
        factor, offset = self._unbroadcasted_scale_tril, self._validate_sample(value) - self.loc
        distance = (offset.unsqueeze(-2) @ _inverse(factor).mT).square().sum((-2, -1))
        result: Tensor = distance * -0.5 - log_volume(factor) - LOG_ROOT_TAU * offset.shape[-1]
        return result

    def entropy(self) -> Tensor:
        each = log_volume(self._unbroadcasted_scale_tril) + (0.5 + LOG_ROOT_TAU) * self.loc.shape[-1]
        result: Tensor = each.expand(self.batch_shape)
        return result


class Independent(Distribution):
    """Another distribution, with its last batch axes as part of each event."""

    def __init__(
        self, base_distribution: Distribution, reinterpreted_batch_ndims: int, validate_args: bool | None = None
    ) -> None:
        batch, count = base_distribution.batch_shape, reinterpreted_batch_ndims
        if not 0 <= count <= len(batch):
            raise ArgumentError(f"Independent: cannot take {count} axes from a batch of shape {list(batch)}")
        self.base_dist, self.reinterpreted_batch_ndims = base_distribution, count
        self.has_rsample = base_distribution.has_rsample
        split = len(batch) - count
        super().__init__(batch[:split], (*batch[split:], *base_distribution.event_shape), validate_args)

    def expand(self, batch_shape: Shape) -> Self:
        twin = copy.copy(self)
        twin.base_dist = self.base_dist.expand((*batch_shape, *self.event_shape[: self.reinterpreted_batch_ndims]))
        twin._batch_shape = Size(batch_shape)
        return twin

    @property
    def support(self) -> Any:
        """The set that draws lie in."""
        base = self.base_dist.support
        return base and constraints.independent(base, self.reinterpreted_batch_ndims)

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean

    @property
    def mode(self) -> Tensor:
        return self.base_dist.mode

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return sum_last(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        return sum_last(self.base_dist.entropy(), self.reinterpreted_batch_ndims)

    def __repr__(self) -> str:
        return f"Independent({self.base_dist}, {self.reinterpreted_batch_ndims})"


class MixtureSameFamily(Distribution):
    """Draws from one of the components along their last batch axis, which a `Categorical` chooses."""

    def __init__(
        self, mixture_distribution: Categorical, component_distribution: Distribution, validate_args: bool | None = None
    ) -> None:
        if not isinstance(mixture_distribution, Categorical):
            raise ArgumentError(f"MixtureSameFamily: expected a Categorical, got {type(mixture_distribution).__name__}")
        weights, batch = mixture_distribution.param_shape, component_distribution.batch_shape
        if weights[-1:] != batch[-1:]:
            raise ShapeError(f"MixtureSameFamily: weights of shape {list(weights)} do not fit a batch of {list(batch)}")
        self.mixture_distribution, self.component_distribution = mixture_distribution, component_distribution
        super().__init__(broadcast_shapes(weights, batch)[:-1], component_distribution.event_shape, validate_args)

    def expand(self, batch_shape: Shape) -> Self:
        components = self.component_distribution.expand((*batch_shape, self.component_distribution.batch_shape[-1]))
        return type(self)(self.mixture_distribution.expand(batch_shape), components, self._validate_args)

    def __averaged(self, values: Tensor) -> Tensor:
        weights, rank = self.mixture_distribution.probs, len(self.event_shape)
        result: Tensor = (values * weights.view(*weights.shape, *[1] * rank)).sum(-1 - rank)
        return result

    def __for_each_component(self, value: Tensor) -> Tensor:
        return value.unsqueeze(-1 - len(self.event_shape))

    @property
    def mean(self) -> Tensor:
        return self.__averaged(self.component_distribution.mean)

    @property
    def variance(self) -> Tensor:
        parts = self.component_distribution
        return self.__averaged(parts.variance + (parts.mean - self.__for_each_component(self.mean)).square())

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        whole, axis = self.expand(self.batch_shape), len(sample_shape) + len(self.batch_shape)
        drawn = whole.component_distribution.sample(sample_shape)
        chosen = whole.mixture_distribution.sample(sample_shape)
        index = chosen.view(*chosen.shape, *[1] * (drawn.ndim - axis)).expand(*chosen.shape, 1, *self.event_shape)
        return drawn.gather(axis, index).squeeze(axis)

    def log_prob(self, value: Tensor) -> Tensor:
        each = self.component_distribution.log_prob(self.__for_each_component(value))
        return (each + self.mixture_distribution.logits.log_softmax(-1)).logsumexp(-1)  # type: ignore[no-any-return]

    def cdf(self, value: Tensor) -> Tensor:
        return self.__averaged(self.component_distribution.cdf(self.__for_each_component(value)))
