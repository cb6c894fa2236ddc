"""Muon, which makes the step of each matrix nearly orthogonal."""

from __future__ import annotations

import math

from hybrid.ir.base.dtypes import bfloat16
from hybrid.ir.base.errors import ArgumentError, ShapeError
from hybrid.optim.optimizer import Group, Params, parameters_of
from hybrid.optim.stepwise import State, Stepwise, moved_mean
from hybrid.tensors import Tensor


def _rounded(x: Tensor) -> Tensor:
    return x.to(bfloat16).float()


def _muon(group: Group, state: State, weight: Tensor, gradient: Tensor) -> Tensor:
    (rows, columns), (a, b, c), lr = weight.shape, group["ns_coefficients"], group["lr"]
    mean = moved_mean(state, "momentum_buffer", gradient, 1 - group["momentum"])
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


class Muon(Stepwise):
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
