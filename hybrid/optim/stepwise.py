"""Optimizers that follow no `Rule`, as they keep numbers of their own or look at whole rows.

A compiled step runs their Python at every call.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from hybrid.autograd import looked_up
from hybrid.core import tape
from hybrid.core.capture import note_effect, outside_trace
from hybrid.ir.base.dtypes import DType, bfloat16
from hybrid.ir.base.errors import ArgumentError, ShapeError
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import finfo
from hybrid.optim.optimizer import Group, Optimizer, Params, check_hints, parameters_of, working_type
from hybrid.optim.rules import check_betas
from hybrid.tensors import Tensor

_State = dict[str, Any]
_Update = Callable[[Group, _State, Tensor, Tensor], Tensor]


class _Stepwise(Optimizer):
    """Its `update(group, state, weight, gradient)` gives the new weight, and changes the state in place."""

    def __init__(self, update: _Update, params: Params, **defaults: Any) -> None:
        for name in defaults.keys() & {"lr", "weight_decay", "momentum", "momentum_decay"}:
            if not defaults[name] >= 0:
                raise ArgumentError(f"{name}: expected a number >= 0, got {defaults[name]!r}")
        if "betas" in defaults:
            check_betas(defaults)
        super().__init__(params, defaults)
        self.__update = update

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient."""
        note_effect(f"a step of {type(self).__name__}")
        with tape.recording(True):
            loss = closure() if closure else None
        with tape.recording(False):
            for group in self.param_groups:
                for weight in (each for each in group["params"] if each.grad is not None):
                    state, dtype = self.state[weight], working_type(weight.dtype)
                    state["step"] = int(state.get("step", 0)) + 1
                    gradient = (-weight.grad if group.get("maximize") else weight.grad).to(dtype)
                    weight.copy_(self.__update(group, state, self._operand(weight, dtype), gradient))
        return loss

    def _operand(self, weight: Tensor, dtype: DType) -> Tensor:
        return weight.to(dtype)


def _kept(state: _State, name: str, like: Tensor) -> Tensor:
    """A tensor of the state, which starts as zeros."""
    if name not in state:
        with outside_trace():
            state[name] = like.new_zeros(like.shape)
    kept: Tensor = state[name]
    return kept


def _mean(state: _State, name: str, value: Tensor, intake: float | Tensor) -> Tensor:
    """Moves a running mean towards `value`."""
    mean = _kept(state, name, value)
    return mean.add_((value - mean) * intake)


def _nadam(group: Group, state: _State, weight: Tensor, gradient: Tensor) -> Tensor:
    (beta1, beta2), lr, step = group["betas"], group["lr"], state["step"]
    if group["decoupled_weight_decay"]:
        weight = weight * (1 - lr * group["weight_decay"])
    elif group["weight_decay"]:
        gradient = gradient + weight * group["weight_decay"]
    now, following = (beta1 * (1 - 0.96 ** (each * group["momentum_decay"]) / 2) for each in (step, step + 1))
    state["mu_product"] = product = float(state.get("mu_product", 1)) * now
    mean, square = _mean(state, "exp_avg", gradient, 1 - beta1), _mean(state, "exp_avg_sq", gradient**2, 1 - beta2)
    move = gradient * (lr * (1 - now) / (1 - product)) + mean * (lr * following / (1 - product * following))
    new_weight: Tensor = weight - move / ((square / (1 - beta2**step)).sqrt() + group["eps"])
    return new_weight


class NAdam(_Stepwise):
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


def _asgd(group: Group, state: _State, weight: Tensor, gradient: Tensor) -> Tensor:
    lr, step = group["lr"], state["step"]
    eta = float(state["eta"]) if step > 1 else lr
    weight = weight * (1 - (group["lambd"] + group["weight_decay"]) * eta) - gradient * eta
    _mean(state, "ax", weight, float(state.get("mu", 1)))
    state["eta"], state["mu"] = lr / (1 + group["lambd"] * lr * step) ** group["alpha"], 1 / max(1, step - group["t0"])
    new_weight: Tensor = weight
    return new_weight


class ASGD(_Stepwise):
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


def _sparse_adam(group: Group, state: _State, weight: Tensor, gradient: Tensor) -> Tensor:
    (beta1, beta2), step = group["betas"], state["step"]
    used = looked_up.take_rows(weight, gradient)
    mean = _mean(state, "exp_avg", gradient, used.to(gradient.dtype) * (1 - beta1))
    square = _mean(state, "exp_avg_sq", gradient**2, used.to(gradient.dtype) * (1 - beta2))
    size = group["lr"] * math.sqrt(1 - beta2**step) / (1 - beta1**step)
    return where(used, weight - mean * size / (square.sqrt() + group["eps"]), weight)


class SparseAdam(_Stepwise):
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

    def _operand(self, weight: Tensor, dtype: DType) -> Tensor:
        return weight  # its lookups are found by its identity


def _adafactor(group: Group, state: _State, weight: Tensor, gradient: Tensor) -> Tensor:
    (floor, least_scale), lr, step = group["eps"], group["lr"], state["step"]
    floor, intake, squares = (
        finfo(weight.dtype).eps if floor is None else floor,
        step ** group["beta2_decay"],
        gradient**2,
    )
    if gradient.ndim > 1:
        rows = _mean(state, "row_var", squares.mean(-1, True), intake)
        columns = _mean(state, "col_var", squares.mean(-2, True), intake)
        variance = rows * columns / rows.mean(-2, True).clamp(min=floor)
    else:
        variance = _mean(state, "variance", squares, intake)
    move = gradient * variance.clamp(min=floor**2).rsqrt()
    size = weight.square().mean().sqrt().clamp(min=least_scale) * min(lr, step**-0.5)
    excess = (move.square().mean().sqrt() / group["d"]).clamp(min=1)
    new_weight: Tensor = weight * (1 - lr * group["weight_decay"]) - move * (size / excess)
    return new_weight


class Adafactor(_Stepwise):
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
        decays = {"beta2_decay": beta2_decay, "weight_decay": weight_decay}
        super().__init__(_adafactor, params, lr=lr, eps=eps, d=d, maximize=maximize, **decays)


def _rounded(x: Tensor) -> Tensor:
    return x.to(bfloat16).float()


def _muon(group: Group, state: _State, weight: Tensor, gradient: Tensor) -> Tensor:
    (rows, columns), (a, b, c), lr = weight.shape, group["ns_coefficients"], group["lr"]
    mean = _mean(state, "momentum_buffer", gradient, 1 - group["momentum"])
    move = gradient.lerp(mean, group["momentum"]) if group["nesterov"] else mean
    move = _rounded(move.T if rows > columns else move)
    move = _rounded(move / _rounded(move.norm()).clamp(min=group["eps"]))
    for _ in range(group["ns_steps"]):  # Newton and Schulz's iteration takes the singular values towards 1
        gram = _rounded(move @ move.T)
        move = _rounded(a * move + _rounded(b * gram + c * (gram @ gram)) @ move)
    like_adam = group["adjust_lr_fn"] == "match_rms_adamw"
    scale = 0.2 * math.sqrt(max(rows, columns)) if like_adam else math.sqrt(max(1, rows / columns))
    new_weight: Tensor = weight * (1 - lr * group["weight_decay"]) - (move.T if rows > columns else move) * (lr * scale)
    return new_weight


class Muon(_Stepwise):
    """For matrices: steps along the momentum, made nearly orthogonal. As in PyTorch, that part is in bfloat16."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        if adjust_lr_fn not in (None, "original", "match_rms_adamw"):
            raise ArgumentError(f"adjust_lr_fn: expected 'original' or 'match_rms_adamw', got {adjust_lr_fn!r}")
        shaping = {"ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
        super().__init__(
            _muon, params, lr=lr, weight_decay=weight_decay, momentum=momentum, nesterov=nesterov, **shaping
        )
        if others := [list(each.shape) for each in parameters_of(self) if each.ndim != 2]:
            raise ShapeError(f"Muon takes only matrices, got shapes {others}; give those to another optimizer")
