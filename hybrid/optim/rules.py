"""SGD, Adam, AdamW and RMSprop."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from hybrid.ir.base.errors import ArgumentError
from hybrid.optim.optimizer import Group, Params, check_hints
from hybrid.optim.updates import Rule, RuleOptimizer
from hybrid.tensors import Tensor


class _SGDRule(Rule):
    settings = ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize")

    def check(self, group: Group) -> None:
        super().check(group)
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ArgumentError("Nesterov momentum needs momentum > 0 and no dampening")

    def form(self, group: Group) -> tuple[bool, ...]:
        return tuple(bool(group[name]) for name in ("maximize", "weight_decay", "momentum", "nesterov"))

    def moments(self, group: Group) -> Sequence[str]:
        return ["momentum_buffer"] if group["momentum"] else []

    def prepare(self, group: Group, state: dict[str, Any]) -> None:
        # The gradient that starts the momentum is undamped, whenever that is. PyTorch's state has no count.
        if group["momentum"] and state.get("momentum_buffer") is None:
            state["step"] = 0
        elif group["momentum"]:
            state.setdefault("step", 1)

    def numbers(self, group: Group, step: int) -> Sequence[float]:
        return group["lr"], group["weight_decay"], group["momentum"], 1 - group["dampening"] * (step > 1)

    def update(
        self, form: tuple[bool, ...], numbers: Tensor, weight: Tensor, gradient: Tensor, *moments: Tensor
    ) -> Any:
        (maximize, decays, _, nesterov), (lr, decay, momentum, intake) = form, numbers.unbind()
        gradient = -gradient if maximize else gradient
        gradient = gradient + weight * decay if decays else gradient
        if not moments:
            return (weight - gradient * lr,)
        velocity = moments[0] * momentum + gradient * intake
        return weight - (gradient + velocity * momentum if nesterov else velocity) * lr, velocity


class SGD(RuleOptimizer, rule=_SGDRule()):
    """Stochastic gradient descent, with optional momentum.

    >>> weight = nn.Parameter(hy.tensor(3.0))
    >>> optimizer = hy.optim.SGD([weight], lr=0.25)
    >>> (weight**2).backward()
    >>> optimizer.step()
    >>> weight.item()
    1.5
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        check_hints(hints)
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "nesterov": nesterov, "maximize": maximize})


def check_betas(group: Group) -> None:
    betas = group["betas"]
    if not isinstance(betas, tuple | list) or len(betas) != 2 or not all(0 <= each < 1 for each in betas):
        raise ArgumentError(f"betas: expected two numbers from 0 to below 1, got {betas!r}")


class _AdamRule(Rule):
    settings = ("lr", "betas", "eps", "weight_decay", "amsgrad", "maximize", "decoupled_weight_decay")

    def check(self, group: Group) -> None:
        super().check(group)
        check_betas(group)

    def form(self, group: Group) -> tuple[bool, ...]:
        return tuple(bool(group[name]) for name in ("maximize", "weight_decay", "decoupled_weight_decay", "amsgrad"))

    def moments(self, group: Group) -> Sequence[str]:
        return ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 2 + bool(group["amsgrad"])]

    def numbers(self, group: Group, step: int) -> Sequence[float]:
        (beta1, beta2), lr, decay = group["betas"], group["lr"], group["weight_decay"]
        # Both bias corrections move into the step size and epsilon, which saves a division for each element.
        root = math.sqrt(1 - beta2**step)
        decay = 1 - lr * decay if group["decoupled_weight_decay"] else decay
        return lr * root / (1 - beta1**step), group["eps"] * root, decay, 1 - beta1, beta2, 1 - beta2

    def update(
        self, form: tuple[bool, ...], numbers: Tensor, weight: Tensor, gradient: Tensor, *moments: Tensor
    ) -> Any:
        (maximize, decays, decoupled, _), (size, eps, decay, intake1, beta2, intake2) = form, numbers.unbind()
        gradient = -gradient if maximize else gradient
        if decays and decoupled:
            weight = weight * decay
        elif decays:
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


class _RMSpropRule(Rule):
    settings = ("lr", "alpha", "eps", "weight_decay", "momentum")

    def form(self, group: Group) -> tuple[bool, ...]:
        return tuple(bool(group.get(name)) for name in ("maximize", "weight_decay", "momentum", "centered"))

    def moments(self, group: Group) -> Sequence[str]:
        return [
            "square_avg",
            *["momentum_buffer"] * bool(group["momentum"]),
            *["grad_avg"] * bool(group.get("centered")),
        ]

    def numbers(self, group: Group, step: int) -> Sequence[float]:
        return group["lr"], group["eps"], group["weight_decay"], group["momentum"], group["alpha"], 1 - group["alpha"]

    def update(
        self, form: tuple[bool, ...], numbers: Tensor, weight: Tensor, gradient: Tensor, *moments: Tensor
    ) -> Any:
        (maximize, decays, coasts, centered), (lr, eps, decay, momentum, alpha, intake) = form, numbers.unbind()
        gradient = -gradient if maximize else gradient
        gradient = gradient + weight * decay if decays else gradient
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
