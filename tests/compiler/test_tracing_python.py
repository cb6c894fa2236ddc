"""A graph stands for every call of its function, so what Python would do differently next time is refused."""

import functools
import itertools
import math
import numbers
import random
import time
import types

import numpy as np
import pytest
import torch

import hybrid as hy
from hybrid import nn

X = hy.ones(2)


class Stateful(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.register_buffer("h", hy.zeros(2))
        self.act, self.count, self.past, self.cache = act, 0, [], None

    def forward(self, x):
        return self.act(self, x)


def count(self, x):
    self.count += 1
    return x * (self.count > 100)


def count_in_a_tensor(self, x):
    self.cache = hy.zeros(()) if self.cache is None else self.cache + 1
    return x * 2 if self.cache > 100 else x


def remember(self, x):
    self.past.append(x)
    return hy.stack(self.past).sum(0)


def keep_the_first(self, x):
    self.cache = x * 2 if self.cache is None else self.cache
    return self.cache + x


def accumulate(self, x):
    self.cache = hy.zeros(2) if self.cache is None else self.cache
    return self.cache.add_(x) * 1


def untouched(module, h):
    return module.h is h and h.tolist() == [0, 0] and (module.count, module.past, module.cache) == (0, [], None)


@pytest.mark.parametrize("act", [count, count_in_a_tensor, remember, keep_the_first, accumulate])
def test_a_module_with_state_outside_its_buffers_is_refused_and_untouched(act):
    module = Stateful(act)
    h = module.h
    with pytest.raises(hy.TraceError, match=r"changes Stateful\.(count|past|cache)\b.*register_buffer"):
        hy.compile(module, X)
    assert untouched(module, h)


def test_a_module_may_keep_what_does_not_affect_later_calls():
    def act(self, x):
        self.cache = hy.arange(2.0) if self.cache is None else self.cache
        self.h = x * self.cache + hy.tensor(np.ones((2, 1000))).mean(1)
        self.past.append(self.h)
        return self.h

    module, calls, features = Stateful(act), [], []
    module.register_forward_hook(lambda *given: calls.append(1) or features.append(given[2]))
    h = module.h
    assert hy.compile(module, X)(X * 3).tolist() == [1, 4]
    assert untouched(module, h) and (calls, features) == ([1], [])


def delay_line(self, x):
    self.past.append(x)
    return x if len(self.past) < 5 else x + self.past[-5]


def warm_ups():
    calls, counts, holder = 0, {"n": 0}, types.SimpleNamespace(n=0)

    def variable(x):
        nonlocal calls
        calls += 1
        return x * (calls > 100)

    def entry(x):
        counts["n"] += 1
        return x * (counts["n"] % 100 == 0)

    def attribute(x):
        holder.n = holder.n + 1
        return x * (holder.n > 100)

    return {"calls": variable, "counts.n": entry, "holder.n": attribute, "Stateful.past": Stateful(delay_line)}


@pytest.mark.parametrize("state", warm_ups())
def test_state_that_shows_only_after_many_calls_is_refused(state):
    with pytest.raises(hy.TraceError, match=f"as it changes {state};"):
        hy.trace(warm_ups()[state], X)


def test_a_count_that_the_function_never_looks_at_is_allowed():
    calls, counts, cells = 0, {"n": 0}, [0]

    def function(x):
        nonlocal calls
        calls += 1
        counts["n"] += 1
        cells[0] += 1
        return x * 2

    assert hy.compile(function, X)(X).tolist() == [2, 2]


def thrice(act):
    return hy.while_loop(lambda turn, y: turn < 3, lambda turn, y: (turn + 1, act(y)), (0, X))[1]


def untaken(act, x):
    return hy.cond(x.sum() < 0, lambda y: act(y) or y, lambda y: y, (x,))


def counting_turns(self, x):
    turns = 0

    def act(y):
        nonlocal turns
        turns += 1
        return y * turns + x

    return thrice(act)


def listing_turns(self, x):
    seen = []
    return thrice(lambda y: seen.append(1) or y + x) * len(seen)


def flagging(self, x):
    return untaken(lambda y: setattr(self, "count", 5), x) * self.count


def assigning(self, x):
    return untaken(lambda y: setattr(self, "h", hy.ones(2)), x)


@pytest.mark.parametrize("act", [counting_turns, listing_turns, flagging, assigning])
def test_python_state_that_a_branch_or_a_loop_changes_is_refused(act):
    module = Stateful(act)
    h = module.h
    with pytest.raises(hy.TraceError, match=r"a branch or a loop changes \S*(turns|seen|count|h),"):
        hy.trace(module, X)
    assert untouched(module, h)


def test_a_loop_may_fill_a_list_that_it_never_looks_at():
    def act(self, x):
        def turn(y):
            self.past.append(y)
            return y + x

        return thrice(turn)

    assert hy.compile(Stateful(act), X)(X).tolist() == [4, 4]


def test_a_refusal_that_the_function_catches_still_counts():
    def function(x):
        try:
            return x / x.max().item()
        except RuntimeError:
            return x

    with pytest.raises(hy.TraceError, match=r"not known while tracing.*catches this error"):
        hy.trace(function, X)


def test_the_type_of_a_dynamic_size_decides_nothing():
    def is_int(size):
        return type(size) is int

    for function in (lambda x: x * (2 if type(x.shape[0]) in (int, float) else 3), lambda x: x * is_int(x.size(0))):
        with pytest.raises(hy.TraceError, match="isinstance"):
            hy.trace(function, X, dynamic=[{0: "n"}])
    program = hy.compile(lambda x: x * (2 if type(x) is hy.Tensor else 3), X, dynamic=[{0: "n"}])
    assert program(hy.ones(3)).tolist() == [2] * 3


def test_a_write_that_is_meant_for_the_caller_is_refused():
    def cached(cache, key):
        cache[0] = key[0]
        return cache.sum()

    for function in (cached, lambda cache, key: (cache.add_(1), key * 2)[1]):
        with pytest.raises(hy.TraceError, match="writes to its input 'cache'"):
            hy.trace(function, X, X)
    program = hy.compile(lambda cache, key: (cached(cache, key.mul_(3)), cache), X, X)
    assert [each.tolist() for each in program(X, X)] == [4, [3, 1]] and X.tolist() == [1, 1]


def draws():
    rng, python, generator = np.random.default_rng(0), random.Random(0), torch.Generator()
    return {
        "NumPy's random state": lambda x: x * (np.random.rand() < 2),
        "NumPy's": lambda x: x * (np.random.randn() < 99),  # every second one is left over from the one before
        "Python's random state": lambda x: x * (random.random() < 2),
        "PyTorch's random state": lambda x: x * bool(torch.rand(1) < 2),
        "the operating system": lambda x: x * (np.random.default_rng().random() < 2),
        "operating system": lambda x: x * (random.Random().random() < 2),
        "rng": lambda x: x * (rng.random() < 2),
        "python": lambda x: x * (python.random() < 2),
        "generator": lambda x: x * bool(torch.rand(1, generator=generator) < 2),
    }


@pytest.mark.parametrize("source", draws())
def test_a_draw_is_refused_even_if_it_repeats_its_effect(source):
    with pytest.raises(hy.TraceError, match=f"draws random numbers from (the )?{source}"):
        hy.trace(draws()[source], X)


@pytest.mark.parametrize("read", [time.perf_counter_ns, functools.partial(next, itertools.count())])
def test_a_clock_or_an_iterator_is_refused(read):
    with pytest.raises(hy.TraceError, match="does not do the same at each call"):
        hy.trace(lambda x: x.long() * read(), X)


def test_a_seeded_generator_gives_constants():
    default_rng = np.random.default_rng  # in the closure, where the search for state meets a function of Cython's
    program = hy.compile(lambda x: x * default_rng(0).random(), X)
    assert program(X)[0].item() == pytest.approx(np.random.default_rng(0).random())


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x * (2 if isinstance(n, int) else 3),
        lambda x, n: x * (2 if isinstance(n, numbers.Integral) and isinstance(n / 2, float) else 3),
        lambda x, n: x * (2 if isinstance(n / 2, int) or isinstance(n, hy.Tensor) else 3),
        lambda x, n: x * abs(n - 4) + abs(2.5 - n) + round(n) + +n,
        lambda x, n: x[: round(n / 2)],
        lambda x, n: x[: round(0.75 * n)][math.floor(n / 4) :],
        lambda x, n: x[: math.ceil(n / 3)],
        lambda x, n: x.long() * round(n * 0.1 + 1) + math.trunc(2.5 - n) + round(3 * n, -1),
        lambda x, n: x.long() * n**2 + divmod(n, 3)[1] + math.ceil(n**0.5) // 2,
    ],
)
def test_a_dynamic_size_gives_pythons_answers(function):
    program = hy.compile(lambda x: function(x, x.shape[0]), hy.ones(5), dynamic=[{0: "n"}])
    for n in range(1, 27):
        x = hy.arange(float(n))
        result, expected = program(x), function(x, n)
        assert (result.dtype, result.tolist()) == (expected.dtype, expected.tolist())
