"""Adagrad and its variants, which divide the gradient by the root of its past squares."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hybrid.ir.base.errors import ArgumentError
from hybrid.ops.promotion import finfo
from hybrid.optim.optimizer import Group, Params, check_hints
from hybrid.optim.rules import Form, Rule, RuleOptimizer, decayed
from hybrid.optim.stepwise import State, Stepwise, moved_mean
from hybrid.tensors import Tensor


class _AdagradRule(Rule):
    settings = ("lr", "lr_decay", "weight_decay", "initial_accumulator_value", "eps", "maximize")

    def moments(self, group: Group) -> Sequence[str]:
        return ("sum",)

    def numbers(self, group: Group, step: int) -> Sequence[float]:
        lr, start = group["lr"] / (1 + (step - 1) * group["lr_decay"]), group["initial_accumulator_value"]
        return lr, group["eps"], group["weight_decay"], start if step == 1 else 0

    def update(self, form: Form, numbers: Tensor, weight: Tensor, gradient: Tensor, *moments: Tensor) -> Any:
        lr, eps, decay, start = numbers.unbind()
        gradient = decayed(form, gradient, weight, decay)
        total = moments[0].maximum(start) + gradient * gradient
        return weight - gradient * lr / (total.sqrt() + eps), total


class Adagrad(RuleOptimizer, rule=_AdagradRule()):
    """Steps along the gradient, divided by the root of the sum of all its squares so far."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        check_hints(hints)
        values = lr, lr_decay, weight_decay, initial_accumulator_value, eps, maximize
        super().__init__(params, dict(zip(_AdagradRule.settings, values, strict=True)))


class _AdadeltaRule(Rule):
    settings = ("lr", "rho", "eps", "weight_decay", "maximize")

    def check(self, group: Group) -> None:
        super().check(group)
        if group["rho"] > 1:
            raise ArgumentError(f"rho: expected a number from 0 to 1, got {group['rho']}")

    def moments(self, group: Group) -> Sequence[str]:
        return "square_avg", "acc_delta"

    def numbers(self, group: Group, step: int) -> Sequence[float]:
        return group["lr"], group["eps"], group["weight_decay"], group["rho"], 1 - group["rho"]

    def update(self, form: Form, numbers: Tensor, weight: Tensor, gradient: Tensor, *moments: Tensor) -> Any:
        lr, eps, decay, rho, intake = numbers.unbind()
        gradient = decayed(form, gradient, weight, decay)
        square = moments[0] * rho + gradient * gradient * intake
        move = (moments[1] + eps).sqrt() / (square + eps).sqrt() * gradient
        return weight - move * lr, square, moments[1] * rho + move * move * intake


class Adadelta(RuleOptimizer, rule=_AdadeltaRule()):
    """Scales the gradient by the ratio of the recent steps' size to the recent gradients'."""

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        check_hints(hints)
        super().__init__(params, {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay, "maximize": maximize})


class _RMSpropRule(Rule):
    settings = ("lr", "alpha", "eps", "weight_decay", "momentum")
    switches = ("maximize", "weight_decay", "momentum", "centered")

    def moments(self, group: Group) -> Sequence[str]:
        return [
            "square_avg",
            *["momentum_buffer"] * bool(group["momentum"]),
            *["grad_avg"] * bool(group.get("centered")),
        ]

    def numbers(self, group: Group, step: int) -> Sequence[float]:
        return group["lr"], group["eps"], group["weight_decay"], group["momentum"], group["alpha"], 1 - group["alpha"]

    def update(self, form: Form, numbers: Tensor, weight: Tensor, gradient: Tensor, *moments: Tensor) -> Any:
        lr, eps, decay, momentum, alpha, intake = numbers.unbind()
        coasts, centered = "momentum" in form, "centered" in form
        gradient = decayed(form, gradient, weight, decay)
        square = moments[0] * alpha + gradient * gradient * intake
        means = [moments[-1] + (gradient - moments[-1]) * intake] if centered else []
        move = gradient / ((square - means[0] * means[0] if centered else square).sqrt() + eps)
        move = moments[1] * momentum + move if coasts else move
        return weight - move * lr, square, *[move] * coasts, *means


class RMSprop(RuleOptimizer, rule=_RMSpropRule()):
    """Steps along the gradient, divided by the root of its running mean square."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        check_hints(hints)
        numbers = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay, "momentum": momentum}
        super().__init__(params, {**numbers, "centered": centered, "maximize": maximize})


def _adafactor(group: Group, state: State, weight: Tensor, gradient: Tensor) -> Tensor:
    (floor, least_scale), lr, step = group["eps"], group["lr"], state["step"]
    floor = finfo(weight.dtype).eps if floor is None else floor
    intake, squares = step ** group["beta2_decay"], gradient**2
    if gradient.ndim > 1:
        rows = moved_mean(state, "row_var", squares.mean(-1, True), intake)
        columns = moved_mean(state, "col_var", squares.mean(-2, True), intake)
        variance = rows * columns / rows.mean(-2, True).clamp(min=floor)
    else:
        variance = moved_mean(state, "variance", squares, intake)
    move = gradient * variance.clamp(min=floor**2).rsqrt()
    size = weight.square().mean().sqrt().clamp(min=least_scale) * min(lr, step**-0.5)
    excess = (move.square().mean().sqrt() / group["d"]).clamp(min=1)
    new_weight: Tensor = weight * (1 - lr * group["weight_decay"]) - move * (size / excess)
    return new_weight


class Adafactor(Stepwise):
    """Keeps a matrix's mean squares by rows and by columns alone, and steps in proportion to the weight's size."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        check_hints(hints)
        if not (beta2_decay <= 0 and d >= 1):
            raise ArgumentError(f"Adafactor: expected beta2_decay <= 0 and d >= 1, got {beta2_decay} and {d}")
        if any(each is not None and each < 0 for each in eps):
            raise ArgumentError(f"Adafactor: expected eps >= 0, got {eps}")
        decays = {"beta2_decay": beta2_decay, "weight_decay": weight_decay}
        super().__init__(_adafactor, params, lr=lr, eps=eps, d=d, maximize=maximize, **decays)
