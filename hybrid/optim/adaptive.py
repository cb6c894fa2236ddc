"""Adadelta, Adagrad, Adamax, RAdam and Rprop."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from hybrid.ir.base.errors import ArgumentError
from hybrid.ops.pointwise import where
from hybrid.optim.optimizer import Group, Params, check_hints
from hybrid.optim.rules import check_betas
from hybrid.optim.updates import Rule, RuleOptimizer
from hybrid.tensors import Tensor

_Form = tuple[bool, ...]


class _Decaying(Rule):
    """A rule that may turn the gradient round, and add a share of the weight to it."""

    def check(self, group: Group) -> None:
        super().check(group)
        if "betas" in self.settings:
            check_betas(group)

    def form(self, group: Group) -> _Form:
        return bool(group["maximize"]), bool(group["weight_decay"])


def _decayed(form: _Form, gradient: Tensor, weight: Tensor, decay: Tensor) -> Tensor:
    gradient = -gradient if form[0] else gradient
    return gradient + weight * decay if form[1] else gradient


class _AdadeltaRule(_Decaying):
    settings = ("lr", "rho", "eps", "weight_decay", "maximize")

    def check(self, group: Group) -> None:
        super().check(group)
        if group["rho"] > 1:
            raise ArgumentError(f"rho: expected a number from 0 to 1, got {group['rho']}")

    def moments(self, group: Group) -> Sequence[str]:
        return "square_avg", "acc_delta"

    def numbers(self, group: Group, step: int) -> Sequence[float]:
        return group["lr"], group["eps"], group["weight_decay"], group["rho"], 1 - group["rho"]

    def update(self, form: _Form, numbers: Tensor, weight: Tensor, gradient: Tensor, *moments: Tensor) -> Any:
        lr, eps, decay, rho, intake = numbers.unbind()
        gradient = _decayed(form, gradient, weight, decay)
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


class _AdagradRule(_Decaying):
    settings = ("lr", "lr_decay", "weight_decay", "initial_accumulator_value", "eps", "maximize")

    def moments(self, group: Group) -> Sequence[str]:
        return ("sum",)

    def numbers(self, group: Group, step: int) -> Sequence[float]:
        lr, start = group["lr"] / (1 + (step - 1) * group["lr_decay"]), group["initial_accumulator_value"]
        return lr, group["eps"], group["weight_decay"], start if step == 1 else 0

    def update(self, form: _Form, numbers: Tensor, weight: Tensor, gradient: Tensor, *moments: Tensor) -> Any:
        lr, eps, decay, start = numbers.unbind()
        gradient = _decayed(form, gradient, weight, decay)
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


class _AdamaxRule(_Decaying):
    settings = ("lr", "betas", "eps", "weight_decay", "maximize")

    def moments(self, group: Group) -> Sequence[str]:
        return "exp_avg", "exp_inf"

    def numbers(self, group: Group, step: int) -> Sequence[float]:
        beta1, beta2 = group["betas"]
        return group["lr"] / (1 - beta1**step), group["eps"], group["weight_decay"], 1 - beta1, beta2

    def update(self, form: _Form, numbers: Tensor, weight: Tensor, gradient: Tensor, *moments: Tensor) -> Any:
        size, eps, decay, intake, beta2 = numbers.unbind()
        gradient = _decayed(form, gradient, weight, decay)
        mean, peak = moments[0] + (gradient - moments[0]) * intake, (moments[1] * beta2).maximum(gradient.abs() + eps)
        return weight - mean * size / peak, mean, peak


class Adamax(RuleOptimizer, rule=_AdamaxRule()):
    """Adam, with a fading maximum in place of the root mean square."""

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        check_hints(hints)
        super().__init__(params, dict(zip(_AdamaxRule.settings, (lr, betas, eps, weight_decay, maximize), strict=True)))


class _RAdamRule(_Decaying):
    settings = ("lr", "betas", "eps", "weight_decay", "decoupled_weight_decay", "maximize")

    def moments(self, group: Group) -> Sequence[str]:
        return "exp_avg", "exp_avg_sq"

    def numbers(self, group: Group, step: int) -> Sequence[float]:
        (beta1, beta2), lr, decay = group["betas"], group["lr"], group["weight_decay"]
        limit = 2 / (1 - beta2) - 1
        span, size = limit - 2 * step * beta2**step / (1 - beta2**step), lr / (1 - beta1**step)
        if adapts := span > 5:  # before that, too few squares have been seen
            trust = (span - 4) * (span - 2) * limit / ((limit - 4) * (limit - 2) * span)
            size *= math.sqrt(trust * (1 - beta2**step))
        decays = (0, 1 - lr * decay) if group["decoupled_weight_decay"] else (decay, 1)
        return size, adapts, group["eps"], *decays, 1 - beta1, beta2, 1 - beta2

    def update(self, form: _Form, numbers: Tensor, weight: Tensor, gradient: Tensor, *moments: Tensor) -> Any:
        size, adapts, eps, decay, shrink, intake1, beta2, intake2 = numbers.unbind()
        gradient = _decayed(form, gradient, weight, decay)
        mean = moments[0] + (gradient - moments[0]) * intake1
        square = moments[1] * beta2 + gradient * gradient * intake2
        return weight * shrink - mean * size / where(adapts > 0, square.sqrt() + eps, 1), mean, square


class RAdam(RuleOptimizer, rule=_RAdamRule()):
    """Adam that trusts its mean square only as far as it has seen enough gradients."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        check_hints(hints)
        values = lr, betas, eps, weight_decay, decoupled_weight_decay, maximize
        super().__init__(params, dict(zip(_RAdamRule.settings, values, strict=True)))


class _RpropRule(Rule):
    settings = ("lr", "etas", "step_sizes", "maximize")

    def check(self, group: Group) -> None:
        super().check(group)
        if not 0 < group["etas"][0] < 1 < group["etas"][1]:
            raise ArgumentError(f"etas: expected one factor below 1 and one above, got {group['etas']!r}")

    def form(self, group: Group) -> _Form:
        return (bool(group["maximize"]),)

    def moments(self, group: Group) -> Sequence[str]:
        return "prev", "step_size"

    def numbers(self, group: Group, step: int) -> Sequence[float]:
        return group["lr"] if step == 1 else 0, *group["etas"], *group["step_sizes"]

    def update(self, form: _Form, numbers: Tensor, weight: Tensor, gradient: Tensor, *moments: Tensor) -> Any:
        start, shrink, grow, least, most = numbers.unbind()
        gradient = -gradient if form[0] else gradient
        agreement = gradient * moments[0]
        size = (moments[1] + start) * where(agreement > 0, grow, where(agreement < 0, shrink, 1))
        size, gradient = size.clamp(least, most), where(agreement < 0, 0, gradient)
        return weight - gradient.sign() * size, gradient, size


class Rprop(RuleOptimizer, rule=_RpropRule()):
    """Steps along the gradient's sign, by a size that grows while that sign holds."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        check_hints(hints)
        super().__init__(params, {"lr": lr, "etas": etas, "step_sizes": step_sizes, "maximize": maximize})
