"""Steps along the gradient or its sign: SGD, ASGD and Rprop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hybrid.ir.base.errors import ArgumentError
from hybrid.ops.pointwise import where
from hybrid.optim.optimizer import Group, Params, check_hints
from hybrid.optim.rules import Form, Rule, RuleOptimizer, decayed
from hybrid.optim.stepwise import State, Stepwise, moved_mean
from hybrid.tensors import Tensor


class _SGDRule(Rule):
    settings = ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize")
    switches = ("maximize", "weight_decay", "momentum", "nesterov")

    def check(self, group: Group) -> None:
        super().check(group)
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ArgumentError("Nesterov momentum needs momentum > 0 and no dampening")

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

    def update(self, form: Form, numbers: Tensor, weight: Tensor, gradient: Tensor, *moments: Tensor) -> Any:
        lr, decay, momentum, intake = numbers.unbind()
        gradient = decayed(form, gradient, weight, decay)
        if not moments:
            return (weight - gradient * lr,)
        velocity = moments[0] * momentum + gradient * intake
        return weight - (gradient + velocity * momentum if "nesterov" in form else velocity) * lr, velocity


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


def _asgd(group: Group, state: State, weight: Tensor, gradient: Tensor) -> Tensor:
    lr, step = group["lr"], state["step"]
    eta = float(state["eta"]) if step > 1 else lr
    weight = weight * (1 - (group["lambd"] + group["weight_decay"]) * eta) - gradient * eta
    moved_mean(state, "ax", weight, float(state.get("mu", 1)))
    state["eta"], state["mu"] = lr / (1 + group["lambd"] * lr * step) ** group["alpha"], 1 / max(1, step - group["t0"])
    new_weight: Tensor = weight
    return new_weight


class ASGD(Stepwise):
    """SGD that keeps, as "ax" in its state, the mean of the weights from step `t0` on."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        check_hints(hints)
        super().__init__(
            _asgd, params, lr=lr, lambd=lambd, alpha=alpha, t0=t0, weight_decay=weight_decay, maximize=maximize
        )


class _RpropRule(Rule):
    settings = ("lr", "etas", "step_sizes", "maximize")
    switches = ("maximize",)

    def check(self, group: Group) -> None:
        super().check(group)
        if not 0 < group["etas"][0] < 1 < group["etas"][1]:
            raise ArgumentError(f"etas: expected one factor below 1 and one above, got {group['etas']!r}")

    def moments(self, group: Group) -> Sequence[str]:
        return "prev", "step_size"

    def numbers(self, group: Group, step: int) -> Sequence[float]:
        return group["lr"] if step == 1 else 0, *group["etas"], *group["step_sizes"]

    def update(self, form: Form, numbers: Tensor, weight: Tensor, gradient: Tensor, *moments: Tensor) -> Any:
        start, shrink, grow, least, most = numbers.unbind()
        gradient = -gradient if "maximize" in form else gradient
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
