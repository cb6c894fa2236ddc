"""Limited-memory BFGS."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from hybrid.core import tape
from hybrid.core.capture import note_effect
from hybrid.ir.base.errors import ArgumentError
from hybrid.ops.promotion import widened
from hybrid.ops.shapes import cat
from hybrid.optim.optimizer import Optimizer, Params
from hybrid.optim.stepwise import master_of, set_weight
from hybrid.tensors import Tensor

_DECREASE, _CURVATURE = 1e-4, 0.9  # the constants of Wolfe's two conditions
_NARROWEST = 1e-9


class _Point(NamedTuple):
    """A place on the line that is searched."""

    t: float
    loss: float
    gradient: Tensor
    slope: float


def _cubic_minimum(a: _Point, b: _Point, low: float, high: float) -> float:
    """Of the cubic with both points' values and slopes."""
    a, b = (a, b) if a.t <= b.t else (b, a)
    bend = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.t - b.t) if a.t != b.t else math.nan
    square = bend * bend - a.slope * b.slope
    if not square >= 0 or not (divisor := b.slope - a.slope + 2 * math.sqrt(square)):
        return (low + high) / 2
    return min(max(b.t - (b.t - a.t) * (b.slope + math.sqrt(square) - bend) / divisor, low), high)


def _strong_wolfe(at: Callable[[float], _Point], start: _Point, t: float, reach: float, tries: int) -> _Point:
    """Widens an interval until it holds an acceptable point, then narrows it (Nocedal and Wright, 3.5 and 3.6)."""

    def too_high(point: _Point) -> bool:
        return point.loss > start.loss + _DECREASE * point.t * start.slope

    def flat(point: _Point) -> bool:
        return abs(point.slope) <= -_CURVATURE * start.slope

    before, new, used = start, at(t), 0
    while used < tries:
        if too_high(new) or (used > 1 and new.loss >= before.loss):
            break
        if flat(new):
            return new
        if new.slope >= 0:
            break
        before, new = new, at(_cubic_minimum(before, new, new.t + (new.t - before.t) / 100, 10 * new.t))
        used += 1
    best, other = sorted([before if used < tries else start, new], key=lambda point: point.loss)
    crawling = False
    for _ in range(used, tries):
        low, high = sorted([best.t, other.t])
        if (high - low) * reach < _NARROWEST:
            break
        t, margin = _cubic_minimum(best, other, low, high), (high - low) / 10
        at_edge = min(high - t, t - low) < margin
        if at_edge and (crawling or not low < t < high):
            t, at_edge = high - margin if high - t < t - low else low + margin, False
        new, crawling = at(t), at_edge
        if too_high(new) or new.loss >= best.loss:
            best, other = sorted([best, new], key=lambda point: point.loss)
        elif flat(new):
            return new
        else:
            best, other = new, best if new.slope * (other.t - best.t) >= 0 else other
    return best


def _direction(state: dict[str, Any], gradient: Tensor, history_size: int) -> Any:
    """Learns from the last step, and applies the estimate of the inverse Hessian."""
    if state["n_iter"] == 1:
        state.update(old_dirs=[], old_stps=[], ro=[], H_diag=1)
        return -gradient
    change, step = gradient - state["prev_flat_grad"], state["d"] * state["t"]
    if (curvature := float(change.dot(step))) > 1e-10:
        for name, value in (("old_dirs", change), ("old_stps", step), ("ro", 1 / curvature)):
            state[name] = [*state[name], value][-history_size:]
        state["H_diag"] = curvature / float(change.dot(change))
    history = list(zip(state["old_dirs"], state["old_stps"], state["ro"], strict=True))
    direction, shares = -gradient, []
    for change, step, inverse in reversed(history):
        shares.append(step.dot(direction) * inverse)
        direction = direction - change * shares[-1]
    direction = direction * state["H_diag"]
    for (change, step, inverse), share in zip(history, reversed(shares), strict=True):
        direction = direction + step * (share - change.dot(direction) * inverse)
    return direction


class _Objective:
    """A closure's loss and gradient, with all parameters as one vector."""

    def __init__(self, params: list[Tensor], masters: list[Tensor], closure: Callable[[], Any]) -> None:
        self.params, self.masters, self.closure, self.calls = params, masters, closure, 0

    def __call__(self) -> tuple[Any, Tensor]:
        with tape.recording(True):
            loss = self.closure()
        self.calls += 1
        gradients = (x.new_zeros(x.shape) if x.grad is None else x.grad for x in self.params)
        return loss, cat([widened(each).reshape(-1) for each in gradients])

    def move(self, step: Tensor) -> None:
        parts = step.split([each.numel() for each in self.params])
        self.place([master + part.view_as(master) for master, part in zip(self.masters, parts, strict=True)])

    def place(self, values: list[Tensor]) -> None:
        for weight, master, value in zip(self.params, self.masters, values, strict=True):
            set_weight(weight, master, value)

    def search(self, start: _Point, direction: Tensor, t: float, tries: int) -> _Point:
        origins = [each.clone() for each in self.masters]

        def at(t: float) -> _Point:
            self.move(direction * t)
            loss, gradient = self()
            self.place(origins)
            return _Point(t, float(loss), gradient, float(gradient.dot(direction)))

        return _strong_wolfe(at, start, t, float(direction.abs().max()), tries)


class LBFGS(Optimizer):
    """A quasi-Newton method. Each `step(closure)` makes up to `max_iter` moves, and calls the closure for each.

    >>> x = nn.Parameter(hy.zeros(1))
    >>> optimizer = hy.optim.LBFGS([x])
    >>> def closure():
    ...     optimizer.zero_grad()
    ...     loss = ((x - 3) ** 2).sum()
    ...     loss.backward()
    ...     return loss
    >>> first_loss = optimizer.step(closure)
    >>> round(x.item(), 2)
    3.0
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        if not (lr >= 0 and history_size >= 1):
            raise ArgumentError(f"LBFGS: expected lr >= 0 and history_size >= 1, got {lr} and {history_size}")
        if line_search_fn not in (None, "strong_wolfe"):
            raise ArgumentError(f"line_search_fn: expected None or 'strong_wolfe', got {line_search_fn!r}")
        limits = {"max_iter": max_iter, "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval}
        tolerances = {"tolerance_grad": tolerance_grad, "tolerance_change": tolerance_change}
        search = {"history_size": history_size, "line_search_fn": line_search_fn}
        super().__init__(params, {"lr": lr, **limits, **tolerances, **search})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """The closure clears the gradients, calls `backward` and returns the loss. Gives the first loss."""
        if closure is None or len(self.param_groups) != 1:
            raise ArgumentError("LBFGS needs a closure, and takes one parameter group")
        note_effect("a step of LBFGS")
        group = self.param_groups[0]
        state = self.state[group["params"][0]]
        with tape.recording(False):
            objective = _Objective(group["params"], [master_of(self, each) for each in group["params"]], closure)
            first, gradient = objective()
            _descend(group, state, objective, float(first), gradient)
        state["func_evals"] = state.get("func_evals", 0) + objective.calls
        return first


def _descend(
    group: dict[str, Any], state: dict[str, Any], objective: _Objective, loss: float, gradient: Tensor
) -> None:
    state.setdefault("n_iter", 0)
    for moves_left in reversed(range(group["max_iter"])):
        if gradient.abs().max() <= group["tolerance_grad"]:
            return
        state["n_iter"] += 1
        direction = _direction(state, gradient, group["history_size"])
        t = group["lr"] * (min(1, 1 / float(gradient.abs().sum())) if state["n_iter"] == 1 else 1)
        state.update(d=direction, t=t, prev_flat_grad=gradient, prev_loss=loss)
        if (slope := float(gradient.dot(direction))) > -group["tolerance_change"]:
            return
        if group["line_search_fn"]:
            tries = group["max_eval"] - objective.calls
            state["t"], loss, gradient, _ = objective.search(_Point(0, loss, gradient, slope), direction, t, tries)
        objective.move(step := direction * state["t"])
        if moves_left and not group["line_search_fn"]:
            value, gradient = objective()
            loss = float(value)
        stalled = (
            step.abs().max() <= group["tolerance_change"] or abs(loss - state["prev_loss"]) < group["tolerance_change"]
        )
        if stalled or objective.calls >= group["max_eval"]:
            return
