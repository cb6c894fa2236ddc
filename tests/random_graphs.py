"""Seeded random functions of tensors, for comparing any back end with eager execution.

    function, arrays = random_function(seed)

The first axis of the first input may be dynamic: the function also takes `random_function(seed, rows)`'s arrays.
"""

import random

import numpy as np

import hybrid as hy
import hybrid.nn.functional as F

SIZES = (1, 2, 3, 4, 6, 8, 15, 16, 17, 32, 33)


def _weights(rng, *shape):
    return hy.tensor(np.random.default_rng(rng.randrange(1 << 30)).uniform(-1, 1, shape), dtype=hy.float32)


def _axis(rng, x):
    """Any but the first, which keeps its size throughout."""
    return rng.randrange(1, x.ndim)


def _pointwise(rng, x, _):
    return rng.choice([hy.tanh, hy.sigmoid, hy.relu, hy.erf, hy.abs, hy.neg, F.gelu, lambda x: x.clamp(-0.5, 2) ** 3])(
        x
    )


def _with_constant(rng, x, _):
    constant = _weights(rng, *(size if rng.random() < 0.6 else 1 for size in x.shape[1:]))
    return rng.choice([hy.add, hy.sub, hy.mul, hy.maximum])(*rng.sample([x, constant], 2))


def _with_earlier(rng, x, earlier):
    fitting = [
        y
        for y in earlier
        if y.ndim == x.ndim and all(b in (a, 1) for a, b in zip(x.shape[1:], y.shape[1:], strict=True))
    ]
    return rng.choice([hy.add, hy.sub, hy.minimum, lambda a, b: a * b.tanh()])(x, rng.choice(fitting))


def _permute(rng, x, _):
    return x.permute(0, *rng.sample(range(1, x.ndim), x.ndim - 1))


def _regroup(rng, x, _):
    axis = _axis(rng, x)
    if x.ndim > 3 or (x.ndim > 2 and rng.random() < 0.5):
        axis = min(axis, x.ndim - 2)
        return x.flatten(axis, axis + 1)
    return x.unflatten(axis, (rng.choice([n for n in range(1, 35) if x.shape[axis] % n == 0]), -1))


def _slice(rng, x, _):
    axis = _axis(rng, x)
    return x[(slice(None),) * axis + (slice(rng.randrange(x.shape[axis]), None, rng.choice([1, 1, 2, 3, -1, -2])),)]


def _pad(rng, x, _):
    return F.pad(x, [rng.randrange(3) for _ in range(2 * rng.randrange(1, x.ndim))], value=rng.choice([0.0, 0.5]))


def _concatenate(rng, x, _):
    return hy.cat([rng.choice([x, -x, x * 0.5]) for _ in range(rng.choice([2, 2, 3, 5]))], _axis(rng, x))


def _reduce(rng, x, _):
    axes = rng.sample(range(1, x.ndim), rng.randrange(1, x.ndim))
    result = rng.choice([hy.mean, hy.amax, hy.amin])(x, axes, True)
    return rng.choice([result, x - result])


def _over_rows(rng, x, _):
    return x - x.mean(0, True) * 0.5 + x.flip(0) / (x.shape[0] + 1)


def _normalise(rng, x, _):
    axis = _axis(rng, x)
    return rng.choice(
        [lambda: x.softmax(axis), lambda: x.log_softmax(axis), lambda: F.layer_norm(x, x.shape[-1:], eps=0.1)]
    )()


def _linear(rng, x, _):
    return x @ _weights(rng, rng.choice(SIZES), x.shape[-1]).T / x.shape[-1] ** 0.5


def _attend(rng, x, _):
    if x.ndim < 3:
        return (x.unsqueeze(2).tanh() @ x.unsqueeze(1))[:, :8]
    return F.scaled_dot_product_attention(x.tanh(), x, x * 0.5, is_causal=rng.random() < 0.5)


def _convolve(rng, x, _):
    if x.ndim < 3:
        return x.unsqueeze(1)
    channels, rank = x.shape[1], x.ndim - 2
    groups, kernel = rng.choice([n for n in (1, 1, 2, channels) if channels % n == 0]), rng.choice([1, 2, 3])
    weight = _weights(rng, groups * rng.choice([1, 1, 3, 16]), channels // groups, *[kernel] * rank) / channels**0.5
    options = {"stride": rng.choice([1, 2]), "padding": kernel - 1, "groups": groups}
    return (F.conv1d, F.conv2d)[rank - 1](x, weight, _weights(rng, len(weight)), **options)


def _pool(rng, x, _):
    return rng.choice([F.max_pool2d, F.avg_pool2d])(x, 3, rng.choice([1, 2]), 1) if x.ndim == 4 else x.unsqueeze(-1)


def _index(rng, x, _):
    axis = _axis(rng, x)
    picks = [rng.randrange(-x.shape[axis], x.shape[axis]) for _ in range(rng.choice(SIZES))]
    return x[(slice(None),) * axis + (picks,)]


def _assign(rng, x, _):
    y = x.clone()
    y[:, rng.choice([0, slice(None, None, 2), [-1]])] *= 0.5
    return y


def _in_order(rng, x, _):
    axis = _axis(rng, x)
    return x.cumsum(axis) / x.shape[axis] if rng.random() < 0.5 else x.sort(axis, rng.random() < 0.5).values


STEPS = [_pointwise, _with_constant, _with_earlier] * 3 + [_permute, _regroup, _linear, _convolve] * 2
STEPS += [_slice, _pad, _concatenate, _reduce, _over_rows, _normalise, _attend, _pool, _index, _assign, _in_order]


def random_function(seed, rows=None):
    shaper = random.Random(seed)
    shape = [shaper.choice(SIZES[:6])] + [shaper.choice(SIZES) for _ in range(shaper.randrange(1, 4))]
    shape[0] = shape[0] if rows is None else rows

    def function(x):
        rng, values = random.Random(seed), [x]
        for _ in range(rng.randrange(2, 12)):
            x = rng.choice(values[-2:])
            if max(x.shape[1:]) > 150 or np.prod(x.shape[1:]) > 30_000:
                x = x[(slice(None), *(slice(12) for _ in x.shape[1:]))]
            values.append(rng.choice(STEPS)(rng, x, [*values, x]))
        return values[-1], rng.choice(values)

    return function, [np.random.default_rng(seed).standard_normal(shape).astype(np.float32)]
