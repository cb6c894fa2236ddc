"""Schedules that raise the rate and lower it again, with the momentum going the other way."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hybrid.optim.lr_base import LRScheduler, cosine, per_group, require
from hybrid.optim.optimizer import Group, Optimizer

_Rates = float | Sequence[float]


def _store_in_groups(optimizer: Optimizer, **settings: Any) -> None:
    for name, value in settings.items():
        for group, own in zip(optimizer.param_groups, per_group(optimizer, name, value), strict=True):
            group[name] = own


def _require_momentum(optimizer: Optimizer) -> None:
    coasts = "momentum" in optimizer.defaults or "betas" in optimizer.defaults
    require(coasts, "an optimizer with momentum or betas, or cycle_momentum=False", type(optimizer).__name__)


def _set_momentum(group: Group, height: float) -> None:
    momentum = group["max_momentum"] + (group["base_momentum"] - group["max_momentum"]) * height
    group.update({"betas": (momentum, *group["betas"][1:])} if "betas" in group else {"momentum": momentum})


class CyclicLR(LRScheduler):
    """Goes from `base_lr` to `max_lr` and back in straight lines, again and again."""

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: _Rates,
        max_lr: _Rates,
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: _Rates = 0.8,
        max_momentum: _Rates = 0.9,
        last_epoch: int = -1,
    ) -> None:
        require(isinstance(optimizer, Optimizer), "an optimizer", optimizer)
        known = mode in ("triangular", "triangular2", "exp_range")
        require(known or scale_fn is not None, "the mode 'triangular', 'triangular2' or 'exp_range'", mode)
        self.total_size = float(step_size_up + (step_size_up if step_size_down is None else step_size_down))
        require(0 < step_size_up <= self.total_size, "positive step sizes", (step_size_up, step_size_down))
        self.step_ratio, self.max_lrs = step_size_up / self.total_size, per_group(optimizer, "max_lr", max_lr)
        self.mode, self.gamma, self.cycle_momentum, self._scale_fn_custom = mode, gamma, cycle_momentum, scale_fn
        self.scale_mode = scale_mode if scale_fn else "iterations" if mode == "exp_range" else "cycle"
        if cycle_momentum:
            _require_momentum(optimizer)
            _store_in_groups(optimizer, base_momentum=base_momentum, max_momentum=max_momentum)
        if last_epoch == -1:
            _store_in_groups(optimizer, lr=base_lr)
        super().__init__(optimizer, last_epoch)
        self.base_lrs = per_group(optimizer, "base_lr", base_lr)

    def scale_fn(self, x: float) -> float:
        """The height of the peak, in that cycle or iteration."""
        if self._scale_fn_custom:
            return self._scale_fn_custom(x)
        if self.mode == "exp_range":
            return math.pow(self.gamma, x)
        return math.pow(0.5, x - 1) if self.mode == "triangular2" else 1.0

    def get_lr(self) -> list[float]:
        done, into = divmod(self.last_epoch / self.total_size, 1)
        height = into / self.step_ratio if into <= self.step_ratio else (1 - into) / (1 - self.step_ratio)
        height *= self.scale_fn(int(done) + 1 if self.scale_mode == "cycle" else self.last_epoch)
        for group in self.optimizer.param_groups if self.cycle_momentum else ():
            _set_momentum(group, height)
        return [low + (high - low) * height for low, high in zip(self.base_lrs, self.max_lrs, strict=True)]

    def state_dict(self) -> dict[str, Any]:
        """It includes the attributes of a `scale_fn` that is an object, and not a plain function."""
        function = self._scale_fn_custom
        own = dict(vars(function)) if hasattr(function, "__dict__") and not inspect.isroutine(function) else None
        return super().state_dict() | {"_scale_fn_custom": own}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict({name: value for name, value in state_dict.items() if name != "_scale_fn_custom"})
        if own := state_dict.get("_scale_fn_custom"):
            vars(self._scale_fn_custom).update(own)


class OneCycleLR(LRScheduler):
    """Rises to `max_lr`, then falls far below where it started. It steps after each batch."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: _Rates,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: _Rates = 0.85,
        max_momentum: _Rates = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        require(isinstance(optimizer, Optimizer), "an optimizer", optimizer)
        self.total_steps = (epochs or 0) * (steps_per_epoch or 0) if total_steps is None else total_steps
        require(self.total_steps > 0, "a positive total_steps, or epochs and steps_per_epoch", self.total_steps)
        require(0 <= pct_start <= 1, "pct_start from 0 to 1", pct_start)
        require(anneal_strategy in ("cos", "linear"), "the anneal_strategy 'cos' or 'linear'", anneal_strategy)
        self.cycle_momentum, self._anneal_func_type = cycle_momentum, anneal_strategy
        peak = pct_start * self.total_steps - 1
        turns = [(0, "initial_lr"), (peak, "max_lr"), *[(2 * peak, "initial_lr")] * three_phase]
        self._turns = [*turns, (self.total_steps - 1, "min_lr")]  # steps, each with the name of its rate
        if cycle_momentum:
            _require_momentum(optimizer)
        if last_epoch == -1:
            starts = [each / div_factor for each in per_group(optimizer, "max_lr", max_lr)]
            _store_in_groups(
                optimizer, initial_lr=starts, max_lr=max_lr, min_lr=[each / final_div_factor for each in starts]
            )
            if cycle_momentum:
                _store_in_groups(optimizer, base_momentum=base_momentum, max_momentum=max_momentum)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        require(self.last_epoch <= self.total_steps, f"at most {self.total_steps} steps", self.last_epoch)
        leg = next((n for n, (end, _) in enumerate(self._turns[1:]) if self.last_epoch <= end), len(self._turns) - 2)
        (start, source), (end, goal) = self._turns[leg : leg + 2]
        progress = (self.last_epoch - start) / (end - start) if end != start else 1
        left = cosine(progress) if self._anneal_func_type == "cos" else 1 - progress
        for group in self.optimizer.param_groups if self.cycle_momentum else ():
            _set_momentum(group, (source == "max_lr") * left + (goal == "max_lr") * (1 - left))
        return [group[goal] + (group[source] - group[goal]) * left for group in self.optimizer.param_groups]
