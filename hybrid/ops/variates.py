"""Draws from distributions other than the uniform and the normal."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hybrid.core import dispatch, tape
from hybrid.core.generator import Generator
from hybrid.ir.base.dtypes import DType, float32, float64
from hybrid.ir.base.errors import ArgumentError, DTypeError
from hybrid.ops import sampling
from hybrid.ops.gamma_functions import draw_slope, lgamma
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import finfo
from hybrid.ops.shapes import broadcast_tensors
from hybrid.ops.slopes import sloped

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

# A graph cannot retry until it succeeds, so each rejection method makes all its tries at once. With these counts,
# under one draw in ten million finds none accepted, and takes a central value.
_GAMMA_TRIES, _COUNT_TRIES = 6, 14
_SMALL_MEAN, _SMALL_COUNTS = 10, 44


def _working_type(name: str, x: Tensor) -> DType:
    if not x.dtype.is_floating_point:
        raise DTypeError(f"{name}: expected a floating-point tensor, got {x.dtype}")
    return float64 if x.dtype is float64 else float32


def _uniform(like: Tensor, dtype: DType, generator: Generator | None, *tries: int) -> Tensor:
    """Above 0 and below 1."""
    drawn = sampling.rand((*tries, *like._type.shape), generator=generator, dtype=dtype, device=like.device)
    return drawn.clamp(min=finfo(dtype).eps / 4)


def _first_accepted(candidates: Tensor, accepted: Tensor, otherwise: Tensor) -> Tensor:
    for number in reversed(range(candidates.shape[0])):
        otherwise = where(accepted[number], candidates[number], otherwise)
    return otherwise


def standard_gamma(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Gamma draws of these concentrations and scale 1, by Marsaglia and Tsang's method. They have a gradient."""
    dtype = _working_type("gamma", input)
    with tape.recording(False):
        a = dispatch.checked(input.to(dtype), input >= 0, "gamma: expected concentrations >= 0")
        mode = where(a < 1, a + 1, a) - 1 / 3
        normal = sampling.randn((_GAMMA_TRIES, *a._type.shape), generator=generator, dtype=dtype, device=a.device)
        step = normal / (9 * mode).sqrt()
        excess = step * (3 + step * (3 + step))  # the cube of 1 + step, less 1
        bound = normal * normal / 2 + mode * (3 * step.log1p() - excess)
        accepted = (step > -1) & (_uniform(a, dtype, generator, _GAMMA_TRIES).log() < bound)
        draw = _first_accepted(mode * (1 + step) ** 3, accepted, mode)
        draw = where(a < 1, draw * _uniform(a, dtype, generator) ** (1 / a), draw)
        draw = draw.to(input.dtype).clamp(min=finfo(input.dtype).tiny)
        kept = draw.clone()
    return sloped("gamma", draw, [input], lambda concentration: draw_slope(concentration.detach(), kept))


def _by_inversion(first: Tensor, ratio: Callable[[int], Tensor], generator: Generator | None) -> Tensor:
    """A small count, from the chance of 0 and the ratio of each later count's chance to the one before."""
    left, chance = _uniform(first, float64, generator) - first, first
    count = (left > 0).double()
    for number in range(1, _SMALL_COUNTS):
        chance = chance * ratio(number)
        left = left - chance
        count = count + (left > 0)
    return count


def _by_rejection(
    hat: tuple[Tensor, Tensor, Tensor], log_height: Callable[[Tensor], Tensor], generator: Generator | None
) -> Tensor:
    """Hörmann's transformed rejection. `log_height` is the logarithm of a count's chance over the hat's scale."""
    a, b, centre = hat
    u, v = (_uniform(a, float64, generator, _COUNT_TRIES) for _ in range(2))
    edge = 0.5 - (u - 0.5).abs()
    counts = ((2 * a / edge + b) * (u - 0.5) + centre).floor()
    accepted = (counts >= 0) & ((v / (a / (edge * edge) + b)).log() <= log_height(counts))
    return _first_accepted(counts, accepted, centre.floor())


def poisson(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Poisson draws at these rates."""
    _working_type("poisson", input)
    rate = dispatch.checked(input.detach().double(), input >= 0, "poisson: expected rates >= 0")
    b = 0.931 + 2.53 * rate.sqrt()
    base = -rate - (1.1239 + 1.1328 / (b - 3.4)).log()
    hat = -0.059 + 0.02483 * b, b, rate + 0.43
    large = _by_rejection(hat, lambda k: base + k * rate.log() - lgamma(k + 1), generator)
    return where(rate < _SMALL_MEAN, _by_inversion((-rate).exp(), lambda k: rate / k, generator), large).to(input.dtype)


def binomial(count: Tensor, prob: Tensor, generator: Generator | None = None) -> Tensor:
    """How many of `count` trials succeed, each with the chance `prob`."""
    _working_type("binomial", count)
    n, chance = broadcast_tensors(count.detach().double(), prob.detach().double())
    n = dispatch.checked(n, (n >= 0) & (chance >= 0) & (chance <= 1), "binomial: expected counts >= 0, chances in 0..1")
    p = chance.minimum(1 - chance)
    odds, spread, mode = p / (1 - p), (n * p * (1 - p)).sqrt(), ((n + 1) * p).floor()
    b = 1.15 + 2.53 * spread
    base = lgamma(mode + 1) + lgamma(n - mode + 1) - ((2.83 + 5.1 / b) * spread).log()

    def log_height(k: Tensor) -> Tensor:
        return where(k > n, -math.inf, base - lgamma(k + 1) - lgamma(n - k + 1) + (k - mode) * odds.log())

    large = _by_rejection((-0.0873 + 0.0248 * b + 0.01 * p, b, n * p + 0.5), log_height, generator)
    small = _by_inversion((n * (-p).log1p()).exp(), lambda k: odds * (n - k + 1) / k, generator).minimum(n)
    rarer = where(n * p < _SMALL_MEAN, small, large)
    return where(chance > 0.5, n - rarer, rarer).to(count.dtype)


def exponential_(input: Tensor, lambd: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fills the tensor with exponential draws at the rate `lambd`."""
    if not lambd > 0:
        raise ArgumentError(f"exponential_: expected lambd > 0, got {lambd}")
    return input.copy_(_uniform(input, _working_type("exponential_", input), generator).log() / -lambd)


def geometric_(input: Tensor, p: float, *, generator: Generator | None = None) -> Tensor:
    """Fills the tensor with counts of trials up to the first success."""
    if not 0 < p < 1:
        raise ArgumentError(f"geometric_: expected 0 < p < 1, got {p}")
    return input.copy_((_uniform(input, float32, generator).log() / math.log1p(-p)).ceil())


def cauchy_(input: Tensor, median: float = 0.0, sigma: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fills the tensor with Cauchy draws."""
    if not sigma > 0:
        raise ArgumentError(f"cauchy_: expected sigma > 0, got {sigma}")
    angles = math.pi * (_uniform(input, _working_type("cauchy_", input), generator) - 0.5)
    return input.copy_(median + sigma * angles.tan())


def log_normal_(input: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Generator | None = None) -> Tensor:
    """Fills the tensor with draws whose logarithms have this mean and deviation."""
    return input.normal_(mean, std, generator=generator).exp_()


def random_(input: Tensor, *bounds: Any, to: int | None = None, generator: Generator | None = None) -> Tensor:
    """Fills the tensor with integers: `random_(to)`, `random_(from, to)`, or any from 0 that its type holds exactly."""
    dtype, given = input.dtype, [*bounds] if to is None else [*bounds, to]
    if len(given) > 2:
        raise ArgumentError(f"random_: expected at most two bounds, got {len(given)}")
    largest = int(2 / finfo(dtype).eps if dtype.is_floating_point else dtype.limits[1])
    low, high = given if len(given) == 2 else (0, given[0] if given else None)
    high = largest + 1 if high is None else high
    held = None if dtype.is_floating_point else dtype
    return input.copy_(sampling.randint(low, high, input.shape, generator=generator, dtype=held, device=input.device))
