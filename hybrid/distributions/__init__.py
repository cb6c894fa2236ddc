"""Probability distributions: draws, densities and divergences, with gradients."""

import re as _re
import sys as _sys

from hybrid.distributions import constraints, transforms, utils
from hybrid.distributions.choices import Categorical, Multinomial, OneHotCategorical, OneHotCategoricalStraightThrough
from hybrid.distributions.counts import Bernoulli, Binomial, Geometric, NegativeBinomial, Poisson
from hybrid.distributions.distribution import Distribution
from hybrid.distributions.gamma_family import Beta, Chi2, Dirichlet, Exponential, Gamma
from hybrid.distributions.kl import kl_divergence, register_kl
from hybrid.distributions.location_scale import Cauchy, Gumbel, Laplace, Normal, StudentT, Uniform
from hybrid.distributions.multivariate import Independent, MixtureSameFamily, MultivariateNormal
from hybrid.distributions.relaxed import RelaxedBernoulli, RelaxedOneHotCategorical
from hybrid.distributions.transformed import HalfCauchy, HalfNormal, LogNormal, TransformedDistribution
from hybrid.distributions.transforms import (
    AbsTransform,
    AffineTransform,
    ComposeTransform,
    ExpTransform,
    IndependentTransform,
    PowerTransform,
    SigmoidTransform,
    SoftmaxTransform,
    SoftplusTransform,
    TanhTransform,
    Transform,
    identity_transform,
)

__all__ = [
    "AbsTransform", "AffineTransform", "Bernoulli", "Beta", "Binomial", "Categorical", "Cauchy", "Chi2",
    "ComposeTransform", "Dirichlet", "Distribution", "ExpTransform", "Exponential", "Gamma", "Geometric", "Gumbel",
    "HalfCauchy", "HalfNormal", "Independent", "IndependentTransform", "Laplace", "LogNormal", "MixtureSameFamily",
    "Multinomial", "MultivariateNormal", "NegativeBinomial", "Normal", "OneHotCategorical",
    "OneHotCategoricalStraightThrough", "Poisson", "PowerTransform", "RelaxedBernoulli", "RelaxedOneHotCategorical",
    "SigmoidTransform", "SoftmaxTransform", "SoftplusTransform", "StudentT", "TanhTransform", "Transform",
    "TransformedDistribution", "Uniform", "constraints", "identity_transform", "kl_divergence", "register_kl",
    "transforms", "utils",
]  # fmt: skip

# PyTorch has a module for each, as in `from torch.distributions.log_normal import LogNormal`.
for _kind in [globals()[_name] for _name in __all__]:
    if isinstance(_kind, type) and issubclass(_kind, Distribution):
        _path = _re.sub(r"(?<=.)([A-Z][a-z])", r"_\1", _kind.__name__).lower().replace("studentt", "studentT")
        globals()[_path] = _sys.modules[f"{__name__}.{_path}"] = _sys.modules[_kind.__module__]
