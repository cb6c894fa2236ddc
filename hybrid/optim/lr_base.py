"""The base of learning-rate schedules, and what they share."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Iterable, Mapping
from typing import Any

from hybrid.core.capture import note_effect
from hybrid.ir.base.errors import ArgumentError
from hybrid.optim.optimizer import Optimizer


def require(holds: bool, expected: str, got: object) -> None:
    if not holds:
        raise ArgumentError(f"expected {expected}, got {got!r}")


def per_group(optimizer: Optimizer, name: str, value: Any) -> list[Any]:
    count = len(optimizer.param_groups)
    values = list(value) if isinstance(value, list | tuple) else [value] * count
    require(len(values) == count, f"one {name}, or one for each of {count} groups", value)
    return values


def cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def present_rates(schedule: LRScheduler) -> list[float]:
    return [group["lr"] for group in schedule.optimizer.param_groups]


def scaled_rates(schedule: LRScheduler, factor: float) -> list[float]:
    """The present rates times a factor, so that schedules on one optimizer compound."""
    return [rate * factor for rate in present_rates(schedule)]


def set_rates(schedule: LRScheduler, rates: Iterable[float]) -> None:
    groups, rates = schedule.optimizer.param_groups, list(rates)
    if len(rates) != len(groups):
        raise ArgumentError(
            f"{type(schedule).__name__} has {len(rates)} rates for {len(groups)} parameter groups; "
            "make a new schedule after adding a group"
        )
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = rate
    schedule._last_lr = present_rates(schedule)


class LRScheduler:
    """The base of schedules. A subclass defines `get_lr`, from `last_epoch` and `base_lrs`."""

    _last_lr: list[float]
    _step_count: int
    _is_initial = False

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        require(isinstance(optimizer, Optimizer), "an optimizer", optimizer)
        if last_epoch != -1 and not all("initial_lr" in group for group in optimizer.param_groups):
            raise ArgumentError("to resume at last_epoch, load the optimizer's state first")
        self.optimizer, self.last_epoch = optimizer, last_epoch
        self.base_lrs: list[Any] = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self._initial_step()

    def _initial_step(self) -> None:
        self._step_count, self._is_initial = 0, True
        try:
            self.step()
        finally:
            self._is_initial = False

    def get_lr(self) -> list[float]:
        """Computes each group's rate for the present epoch, for `step`. To read the rates, use `get_last_lr`."""
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        """The rates that this schedule last set."""
        return list(vars(self).get("_last_lr") or present_rates(self))

    def step(self, epoch: int | None = None) -> None:
        """Goes one epoch on. With `epoch`, goes there, and sets the rates that this schedule alone would have."""
        self._update_lr(epoch)

    def _update_lr(self, epoch: int | None = None) -> None:
        note_effect("a scheduler's step")
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._step_count += 1
        set_rates(self, self.get_lr() if epoch is None else getattr(self, "_get_closed_form_lr", self.get_lr)())

    def state_dict(self) -> dict[str, Any]:
        """The schedule's settings and position, for `hybrid.save`."""
        return copy.deepcopy({name: value for name, value in vars(self).items() if name != "optimizer"})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores the schedule's position. The present learning rates are part of the optimizer's state."""
        fits = isinstance(state_dict, Mapping) and "last_epoch" in state_dict
        require(fits, "a schedule's state", state_dict)
        settings = [name for name in inspect.signature(type(self)).parameters if name in vars(self)]
        if type(self).__module__.startswith("hybrid.") and (missing := set(settings) - {"optimizer", *state_dict}):
            raise ArgumentError(f"this is no state of {type(self).__name__}: it lacks {', '.join(sorted(missing))}")
        vars(self).update(copy.deepcopy(dict(state_dict)))
