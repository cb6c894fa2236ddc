"""Adam and its variants, which keep running means of the gradient and of its size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from hybrid.autograd import looked_up
from hybrid.ops.pointwise import where
from hybrid.optim.optimizer import Group, Params, check_hints
from hybrid.optim.rules import Form, Rule, RuleOptimizer, decayed
from hybrid.optim.stepwise import State, Stepwise, moved_mean
from hybrid.tensors import Tensor


class _AdamRule(Rule):
    settings = ("lr", "betas", "eps", "weight_decay", "amsgrad", "maximize", "decoupled_weight_decay")
    switches = ("maximize", "weight_decay", "decoupled_weight_decay", "amsgrad")

    def moments(self, group: Group) -> Sequence[str]:
        return ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 2 + bool(group["amsgrad"])]

    def numbers(self, group: Group, step: int) -> Sequence[float]:
        (beta1, beta2), lr, decay = group["betas"], group["lr"], group["weight_decay"]
        # Both bias corrections move into the step size and epsilon, which saves a division for each element.
        root = math.sqrt(1 - beta2**step)
        decay = 1 - lr * decay if group["decoupled_weight_decay"] else decay
        return lr * root / (1 - beta1**step), group["eps"] * root, decay, 1 - beta1, beta2, 1 - beta2

    def update(self, form: Form, numbers: Tensor, weight: Tensor, gradient: Tensor, *moments: Tensor) -> Any:
        size, eps, decay, intake1, beta2, intake2 = numbers.unbind()
        gradient = -gradient if "maximize" in form else gradient
        if "weight_decay" in form and "decoupled_weight_decay" in form:
            weight = weight * decay
        elif "weight_decay" in form:
            gradient = gradient + weight * decay
        mean = moments[0] + (gradient - moments[0]) * intake1
        squares = [moments[1] * beta2 + gradient * gradient * intake2]
        squares += [peak.maximum(squares[0]) for peak in moments[2:]]
        return weight - mean * size / (squares[-1].sqrt() + eps), mean, *squares


class Adam(RuleOptimizer, rule=_AdamRule()):
    """Steps along the gradient's running mean, divided by the root of its running mean square.

    >>> weight = nn.Parameter(hy.tensor(0.0))
    >>> optimizer = hy.optim.Adam([weight], lr=0.3)
    >>> for _ in range(80):
    ...     optimizer.zero_grad()
    ...     ((weight - 2) ** 2).backward()
    ...     optimizer.step()
    >>> round(weight.item())
    2
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        **hints: bool | None,
    ) -> None:
        check_hints(hints)
        numbers = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        switches = {"amsgrad": amsgrad, "maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, {**numbers, **switches})


class AdamW(Adam):
    """Adam, with weight decay that shrinks the weights and stays out of the gradient."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        check_hints(hints)
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        for group in state["param_groups"]:  # Adam's state must not turn this into Adam
            group["decoupled_weight_decay"] = True
        super().__setstate__(state)


class _AdamaxRule(Rule):
    settings = ("lr", "betas", "eps", "weight_decay", "maximize")

    def moments(self, group: Group) -> Sequence[str]:
        return "exp_avg", "exp_inf"

    def numbers(self, group: Group, step: int) -> Sequence[float]:
        beta1, beta2 = group["betas"]
        return group["lr"] / (1 - beta1**step), group["eps"], group["weight_decay"], 1 - beta1, beta2

    def update(self, form: Form, numbers: Tensor, weight: Tensor, gradient: Tensor, *moments: Tensor) -> Any:
        size, eps, decay, intake, beta2 = numbers.unbind()
        gradient = decayed(form, gradient, weight, decay)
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


class _RAdamRule(Rule):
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

    def update(self, form: Form, numbers: Tensor, weight: Tensor, gradient: Tensor, *moments: Tensor) -> Any:
        size, adapts, eps, decay, shrink, intake1, beta2, intake2 = numbers.unbind()
        gradient = decayed(form, gradient, weight, decay)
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


def _nadam(group: Group, state: State, weight: Tensor, gradient: Tensor) -> Tensor:
    (beta1, beta2), lr, step = group["betas"], group["lr"], state["step"]
    if group["decoupled_weight_decay"]:
        weight = weight * (1 - lr * group["weight_decay"])
    elif group["weight_decay"]:
        gradient = gradient + weight * group["weight_decay"]
    now, following = (beta1 * (1 - 0.96 ** (each * group["momentum_decay"]) / 2) for each in (step, step + 1))
    state["mu_product"] = product = float(state.get("mu_product", 1)) * now
    mean = moved_mean(state, "exp_avg", gradient, 1 - beta1)
    square = moved_mean(state, "exp_avg_sq", gradient**2, 1 - beta2)
    move = gradient * (lr * (1 - now) / (1 - product)) + mean * (lr * following / (1 - product * following))
    new_weight: Tensor = weight - move / ((square / (1 - beta2**step)).sqrt() + group["eps"])
    return new_weight


class NAdam(Stepwise):
    """Adam with Nesterov's momentum."""

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        check_hints(hints)
        decays = {"momentum_decay": momentum_decay, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(
            _nadam, params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize, **decays
        )


def _sparse_adam(group: Group, state: State, weight: Tensor, gradient: Tensor, used: Tensor) -> Tensor:
    (beta1, beta2), step = group["betas"], state["step"]
    mean = moved_mean(state, "exp_avg", gradient, used.to(gradient.dtype) * (1 - beta1))
    square = moved_mean(state, "exp_avg_sq", gradient**2, used.to(gradient.dtype) * (1 - beta2))
    size = group["lr"] * math.sqrt(1 - beta2**step) / (1 - beta1**step)
    return where(used, weight - mean * size / (square.sqrt() + group["eps"]), weight)


class SparseAdam(Stepwise):
    """Adam for embedding tables. A row that was not looked up stays as it is, and so do its moments."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(_sparse_adam, params, lr=lr, betas=betas, eps=eps, maximize=maximize)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        for table in self.param_groups[-1]["params"]:
            looked_up.watch(table)

    def _more_operands(self, weight: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
        return (looked_up.take_rows(weight, gradient),)
