"""The Kullback-Leibler divergence between two distributions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

from hybrid.distributions.choices import Categorical, OneHotCategorical
from hybrid.distributions.counts import Bernoulli, Geometric, Poisson
from hybrid.distributions.distribution import Distribution
from hybrid.distributions.gamma_family import Beta, Dirichlet, Exponential, Gamma, log_beta, mean_logarithms
from hybrid.distributions.location_scale import LOG_ROOT_TAU, Cauchy, Gumbel, Laplace, Normal, Uniform
from hybrid.distributions.multivariate import Independent, MultivariateNormal, log_volume, whitened
from hybrid.distributions.transformed import HalfCauchy, HalfNormal, LogNormal, TransformedDistribution
from hybrid.distributions.utils import sum_last
from hybrid.ir.base.errors import ShapeError, UnsupportedError
from hybrid.nn.functional import logsigmoid
from hybrid.ops.gamma_functions import digamma, lgamma
from hybrid.ops.pointwise import where
from hybrid.tensors import Tensor

_Formula = TypeVar("_Formula", bound=Callable[[Any, Any], Any])
_FORMULAS: dict[tuple[type, type], Callable[[Any, Any], Tensor]] = {}


def register_kl(type_p: type, type_q: type) -> Callable[[_Formula], _Formula]:
    """Decorates the function that gives `kl_divergence` for these two classes and their subclasses."""

    def register(formula: _Formula) -> _Formula:
        _FORMULAS[type_p, type_q] = formula
        return formula

    return register


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The mean of `p.log_prob(x) - q.log_prob(x)` over draws of `p`, in closed form."""
    for first in type(p).__mro__:
        for second in type(q).__mro__:
            if formula := _FORMULAS.get((first, second)):
                return formula(p, q)
    raise UnsupportedError(f"there is no formula for the divergence of {type(p).__name__} from {type(q).__name__}")


@register_kl(Normal, Normal)
@register_kl(Laplace, Normal)
@register_kl(Gumbel, Normal)
@register_kl(Uniform, Normal)
@register_kl(Exponential, Normal)
@register_kl(Gamma, Normal)
@register_kl(Beta, Normal)
def _from_normal(p: Distribution, q: Normal) -> Tensor:
    spread, offset = p.stddev / q.scale, (p.mean - q.loc) / q.scale  # ratios first, as a small scale's square is 0
    return (spread.square() + offset.square()) / 2 + (q.scale.log() + LOG_ROOT_TAU - p.entropy())


def _terms(p: Tensor, q: Tensor, log_ratio: Tensor) -> Tensor:
    return (p * log_ratio.masked_fill((p == 0) | (q == 0), 0)).masked_fill((q == 0) & (p != 0), math.inf)


@register_kl(Categorical, Categorical)
@register_kl(OneHotCategorical, OneHotCategorical)
def _choices(p: Categorical, q: Categorical) -> Tensor:
    return _terms(p.probs, q.probs, p.logits - q.logits).sum(-1)


@register_kl(Bernoulli, Bernoulli)
def _trials(p: Any, q: Any) -> Tensor:
    successes = _terms(p.probs, q.probs, logsigmoid(p.logits) - logsigmoid(q.logits))
    return successes + _terms(1 - p.probs, 1 - q.probs, logsigmoid(-p.logits) - logsigmoid(-q.logits))


@register_kl(Geometric, Geometric)
def _geometric(p: Geometric, q: Geometric) -> Any:
    return _trials(p, q) / p.probs


@register_kl(Poisson, Poisson)
def _poisson(p: Poisson, q: Poisson) -> Tensor:
    return p.rate * (p.rate / q.rate).log() - p.rate + q.rate


@register_kl(Uniform, Uniform)
def _uniform(p: Uniform, q: Uniform) -> Tensor:
    return where((q.low > p.low) | (q.high < p.high), math.inf, q.entropy() - p.entropy())


@register_kl(Laplace, Laplace)
def _laplace(p: Laplace, q: Laplace) -> Tensor:
    gap = (p.loc - q.loc).abs()
    return (gap + p.scale * (-gap / p.scale).exp()) / q.scale - 1 - (p.scale / q.scale).log()


@register_kl(Cauchy, Cauchy)
def _cauchy(p: Cauchy, q: Cauchy) -> Tensor:
    return (((p.scale + q.scale).square() + (p.loc - q.loc).square()) / (4 * p.scale * q.scale)).log()


@register_kl(Exponential, Exponential)
@register_kl(Gamma, Exponential)
def _from_exponential(p: Distribution, q: Exponential) -> Tensor:
    return q.rate * p.mean - q.rate.log() - p.entropy()


@register_kl(Gamma, Gamma)
def _gamma(p: Gamma, q: Gamma) -> Tensor:
    a, b = p.concentration, q.concentration
    return (a - b) * digamma(a) - lgamma(a) + lgamma(b) + b * (p.rate / q.rate).log() + a * (q.rate / p.rate - 1)


@register_kl(Dirichlet, Dirichlet)
def _dirichlet(p: Dirichlet, q: Dirichlet) -> Tensor:
    a, b = p.concentration, q.concentration
    return log_beta(b) - log_beta(a) + ((a - b) * mean_logarithms(a)).sum(-1)


@register_kl(Beta, Beta)
def _beta(p: Beta, q: Beta) -> Tensor:
    return _dirichlet(p._dirichlet, q._dirichlet)


def _require_same_events(p: Distribution, q: Distribution) -> None:
    if p.event_shape != q.event_shape:
        raise ShapeError(f"kl_divergence: the events have shapes {list(p.event_shape)} and {list(q.event_shape)}")


@register_kl(MultivariateNormal, MultivariateNormal)
def _vectors(p: MultivariateNormal, q: MultivariateNormal) -> Tensor:
    _require_same_events(p, q)
    own, other = p._unbroadcasted_scale_tril, q._unbroadcasted_scale_tril
    spread, offset = (whitened(other, each).square().sum((-2, -1)) for each in (own, (q.loc - p.loc).unsqueeze(-1)))
    result: Tensor = (spread + offset - p.event_shape[0]) / 2 + log_volume(other) - log_volume(own)
    return result


@register_kl(Independent, Independent)
def _independent(p: Independent, q: Independent) -> Tensor:
    if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
        raise UnsupportedError("kl_divergence: the two Independent distributions gather different counts of axes")
    return sum_last(kl_divergence(p.base_dist, q.base_dist), p.reinterpreted_batch_ndims)


@register_kl(LogNormal, LogNormal)
@register_kl(HalfNormal, HalfNormal)
@register_kl(HalfCauchy, HalfCauchy)
def _of_bases(p: TransformedDistribution, q: TransformedDistribution) -> Tensor:
    return kl_divergence(p.base_dist, q.base_dist)


def _same(a: Any, b: Any) -> bool:
    """Transforms of one class are the same if they have no settings."""
    return bool(
        a == b or (type(a) is type(b) and all(vars(x).keys() <= {"_cache_size", "_cached_x_y"} for x in (a, b)))
    )


@register_kl(TransformedDistribution, TransformedDistribution)
def _transformed(p: TransformedDistribution, q: TransformedDistribution) -> Tensor:
    _require_same_events(p, q)
    if len(p.transforms) != len(q.transforms) or not all(map(_same, p.transforms, q.transforms)):
        raise UnsupportedError("kl_divergence: the two distributions must share their transforms")
    return _of_bases(p, q)
