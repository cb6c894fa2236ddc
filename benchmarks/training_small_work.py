"""Eager work that is too small to hide the cost of a call. Each function makes a callable that gives a checksum."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.training_models import make_step

Work = Callable[[], Any]


def _normal(lib: ModuleType, *shape: int, requires_grad: bool = False) -> Any:
    return lib.tensor(np.random.default_rng(0).standard_normal(shape, np.float32), requires_grad=requires_grad)


def _seeded(lib: ModuleType, model: Any) -> Any:
    model.load_state_dict({name: _normal(lib, *each.shape) / 8 for name, each in model.state_dict().items()})
    return model


def _with_backward(x: Any, function: Callable[[Any], Any]) -> Work:
    def work() -> Any:
        x.grad = None
        function(x).sum().backward()
        return x.grad

    return work


def tiny_mlp(lib: ModuleType) -> Work:
    nn = lib.nn
    step = make_step(lib, _seeded(lib, nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))))
    x, y = _normal(lib, 32, 16), lib.arange(32) % 4
    return lambda: step(x, y)


def policy(lib: ModuleType) -> Work:
    nn, x = lib.nn, _normal(lib, 1, 8)
    model = _seeded(lib, nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4)))

    def act() -> Any:
        with lib.no_grad():
            return model(x).softmax(-1).argmax(-1)

    return act


def gru(lib: ModuleType) -> Work:
    model = _seeded(lib, lib.nn.GRU(16, 32))
    return _with_backward(_normal(lib, 20, 8, 16, requires_grad=True), lambda x: model(x)[0])


def topk(lib: ModuleType) -> Work:
    x = _normal(lib, 64, 1000)
    return lambda: x.topk(5)[0]


def unbind(lib: ModuleType) -> Work:
    return _with_backward(_normal(lib, 100, 16, 32, requires_grad=True), lambda x: lib.stack(x.unbind()))


def reflect_pad(lib: ModuleType) -> Work:
    x = _normal(lib, 8, 16, 32, 32, requires_grad=True)
    return _with_backward(x, lambda x: lib.nn.functional.pad(x, (2, 2, 2, 2), "reflect"))


def _picks(lib: ModuleType) -> Any:
    return lib.tensor(np.random.default_rng(1).integers(0, 256, (256, 64)))


def gather(lib: ModuleType) -> Work:
    index = _picks(lib)
    return _with_backward(_normal(lib, 256, 256, requires_grad=True), lambda x: x.gather(1, index))


def scatter(lib: ModuleType) -> Work:
    base, index, source = _normal(lib, 256, 256), _picks(lib), _normal(lib, 256, 64)
    return lambda: base.scatter_add(1, index, source)


SMALL_WORK = {each.__name__: each for each in (tiny_mlp, policy, gru, topk, unbind, reflect_pad, gather, scatter)}
