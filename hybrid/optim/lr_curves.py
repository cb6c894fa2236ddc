"""Schedules that follow one curve or one metric."""

from __future__ import annotations

import copy
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from hybrid.core.capture import note_effect
from hybrid.optim.lr_base import LRScheduler, cosine, per_group, present_rates, require, scaled_rates, set_rates
from hybrid.optim.optimizer import Optimizer


class StepLR(LRScheduler):
    """Scales the rates by `gamma` every `step_size` epochs.

    >>> optimizer = hy.optim.SGD(nn.Linear(1, 1).parameters(), lr=1.0)
    >>> schedule = hy.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)
    >>> for epoch in range(4):
    ...     schedule.step()
    >>> schedule.get_last_lr()
    [0.25]
    """

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        require(step_size >= 1, "step_size >= 1", step_size)
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return scaled_rates(self, self.gamma if self.last_epoch and self.last_epoch % self.step_size == 0 else 1)

    def _get_closed_form_lr(self) -> list[float]:
        return [base * self.gamma ** (self.last_epoch // self.step_size) for base in self.base_lrs]


class MultiStepLR(LRScheduler):
    """Scales the rates by `gamma` at each milestone."""

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones, self.gamma = list(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        # A state from PyTorch has them as a Counter.
        return scaled_rates(self, self.gamma ** Counter(self.milestones)[self.last_epoch])

    def _get_closed_form_lr(self) -> list[float]:
        passed = sum(each <= self.last_epoch for each in Counter(self.milestones).elements())
        return [base * self.gamma**passed for base in self.base_lrs]


class ExponentialLR(LRScheduler):
    """Scales the rates by `gamma` at every epoch."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return scaled_rates(self, 1 if self._is_initial else self.gamma)

    def _get_closed_form_lr(self) -> list[float]:
        return [base * self.gamma**self.last_epoch for base in self.base_lrs]


class LinearLR(LRScheduler):
    """Scales the rates by a factor that goes in a straight line from `start_factor` to `end_factor`."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        require(0 < start_factor <= 1 and 0 <= end_factor <= 1, "factors from 0 to 1", (start_factor, end_factor))
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self._is_initial or not 0 < self.last_epoch <= self.total_iters:
            return scaled_rates(self, 1 if self.last_epoch else self.start_factor)
        rise = (self.end_factor - self.start_factor) / self.total_iters
        return scaled_rates(self, 1 + rise / (self.start_factor + rise * (self.last_epoch - 1)))

    def _get_closed_form_lr(self) -> list[float]:
        progress = min(self.last_epoch / self.total_iters, 1)
        return [base * (self.start_factor + (self.end_factor - self.start_factor) * progress) for base in self.base_lrs]


class ConstantLR(LRScheduler):
    """Scales the rates by `factor` for the first `total_iters` epochs."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        require(0 <= factor <= 1, "a factor from 0 to 1", factor)
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch == 0:
            return scaled_rates(self, self.factor)
        return scaled_rates(self, 1 / self.factor if self.last_epoch == self.total_iters else 1)

    def _get_closed_form_lr(self) -> list[float]:
        return [base * (self.factor if self.last_epoch < self.total_iters else 1) for base in self.base_lrs]


class PolynomialLR(LRScheduler):
    """Lowers the rates to 0 over `total_iters` epochs, as a power of the time that is left."""

    def __init__(self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1) -> None:
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        left = self.total_iters - self.last_epoch
        return scaled_rates(self, 1 if self._is_initial or left < 0 else (left / (left + 1)) ** self.power)

    def _get_closed_form_lr(self) -> list[float]:
        return [base * max(1 - self.last_epoch / self.total_iters, 0) ** self.power for base in self.base_lrs]


class _ByFunctions(LRScheduler):
    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self.lr_lambdas = per_group(optimizer, "function", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def state_dict(self) -> dict[str, Any]:
        """It includes the attributes of each `lr_lambda` that is an object, and not a plain function."""
        states = [None if inspect.isroutine(each) else getattr(each, "__dict__", None) for each in self.lr_lambdas]
        return copy.deepcopy(
            {name: value for name, value in vars(self).items() if name != "optimizer"} | {"lr_lambdas": states}
        )

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict({name: value for name, value in state_dict.items() if name != "lr_lambdas"})
        for function, state in zip(self.lr_lambdas, state_dict.get("lr_lambdas", ()), strict=False):
            if state:
                vars(function).update(copy.deepcopy(state))


class LambdaLR(_ByFunctions):
    """Each rate is the first one times a function of the epoch.

    >>> optimizer = hy.optim.SGD(nn.Linear(1, 1).parameters(), lr=2.0)
    >>> warm_up = hy.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 4, 1))
    >>> warm_up.get_last_lr()
    [0.5]
    """

    def get_lr(self) -> list[float]:
        return [base * factor(self.last_epoch) for base, factor in zip(self.base_lrs, self.lr_lambdas, strict=True)]


class MultiplicativeLR(_ByFunctions):
    """Each rate is the last one times a function of the epoch."""

    def get_lr(self) -> list[float]:
        pairs = zip(present_rates(self), self.lr_lambdas, strict=True)
        return [rate if self._is_initial else rate * factor(self.last_epoch) for rate, factor in pairs]


class CosineAnnealingLR(LRScheduler):
    """Lowers the rates to `eta_min` along half a cosine wave of `T_max` epochs."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        require(T_max >= 1, "T_max >= 1", T_max)
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        now, before = cosine(self.last_epoch / self.T_max), cosine((self.last_epoch - 1) / self.T_max)
        rates, floor = present_rates(self), self.eta_min
        if self._is_initial:
            return rates
        if (self.last_epoch - 1) % (2 * self.T_max) == self.T_max:  # rising from the floor, where no ratio exists
            return [rate + (base - floor) * now for rate, base in zip(rates, self.base_lrs, strict=False)]
        return [floor + (rate - floor) * now / before for rate in rates]

    def _get_closed_form_lr(self) -> list[float]:
        return [self.eta_min + (base - self.eta_min) * cosine(self.last_epoch / self.T_max) for base in self.base_lrs]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Cosine annealing that starts again after `T_0` epochs, each time `T_mult` times as long."""

    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        require(all(isinstance(n, int) and n >= 1 for n in (T_0, T_mult)), "integers >= 1", (T_0, T_mult))
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        self.T_i, self.T_cur = T_0, float(last_epoch)  # the length of the present period, and the epochs into it
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [self.eta_min + (base - self.eta_min) * cosine(self.T_cur / self.T_i) for base in self.base_lrs]

    def step(self, epoch: float | None = None) -> None:
        """Goes one epoch on, or to `epoch`, which may be a fraction."""
        require(epoch is None or 0 <= epoch < math.inf, "epoch >= 0", epoch)
        note_effect("a scheduler's step")
        if epoch is None:
            self.last_epoch += 1
            self.__settle(self.T_i, self.T_cur + 1)
        else:
            self.last_epoch = math.floor(epoch)
            self.__settle(self.T_0, epoch)
        set_rates(self, self.get_lr())

    def __settle(self, period: int, into: float) -> None:
        while into >= period:
            period, into = period * self.T_mult, into % period if self.T_mult == 1 else into - period
        self.T_i, self.T_cur = period, into

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict({name: value for name, value in state_dict.items() if name != "_fraction"})
        if "T_cur" not in state_dict:  # earlier checkpoints count from the first epoch
            self.__settle(self.T_0, self.last_epoch + state_dict.get("_fraction", 0))


class ReduceLROnPlateau(LRScheduler):
    """Scales the rates by `factor` when a metric has stopped improving.

    >>> optimizer = hy.optim.SGD(nn.Linear(1, 1).parameters(), lr=1.0)
    >>> schedule = hy.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
    >>> for loss in [3.0, 3.0, 3.0]:
    ...     schedule.step(loss)
    >>> schedule.get_last_lr()
    [0.5]
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        require(mode in ("min", "max"), "the mode 'min' or 'max'", mode)
        require(threshold_mode in ("rel", "abs"), "the threshold_mode 'rel' or 'abs'", threshold_mode)
        require(0 <= factor < 1, "a factor from 0 to below 1", factor)
        require(isinstance(optimizer, Optimizer), "an optimizer", optimizer)
        # Unlike the others it leaves no "initial_lr", so a schedule that follows starts from the lowered rate.
        self.optimizer, self.last_epoch = optimizer, 0
        self.mode, self.factor, self.patience, self.cooldown, self.eps = mode, factor, patience, cooldown, eps
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.min_lrs = per_group(optimizer, "min_lr", min_lr)
        self.default_min_lr = None if isinstance(min_lr, Sequence) else min_lr
        self._last_lr = present_rates(self)
        self._reset()

    def _reset(self) -> None:
        self.best, self.num_bad_epochs, self.cooldown_counter = math.inf if self.mode == "min" else -math.inf, 0, 0

    def get_lr(self) -> list[float]:
        return present_rates(self)

    def _is_better(self, a: float, best: float) -> bool:
        sign = 1 if self.mode == "min" else -1
        margin = sign * self.threshold
        return sign * a < sign * (best * (1 - margin) if self.threshold_mode == "rel" else best - margin)

    def step(self, metrics: Any) -> None:  # type: ignore[override]
        """Lowers the rates once `metrics` has not improved for more than `patience` steps."""
        note_effect("a scheduler's step")
        value = float(metrics)
        self.last_epoch += 1
        better = self._is_better(value, self.best)
        self.best, self.num_bad_epochs = (value, 0) if better else (self.best, self.num_bad_epochs + 1)
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self._reduce_lr(self.last_epoch)
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
        self._last_lr = present_rates(self)

    def _reduce_lr(self, epoch: int) -> None:
        if len(self.min_lrs) != len(self.optimizer.param_groups):
            floor = self.min_lrs if self.default_min_lr is None else self.default_min_lr
            self.min_lrs = per_group(self.optimizer, "min_lr", floor)
        lowered = map(max, scaled_rates(self, self.factor), self.min_lrs)
        set_rates(
            self, [new if old - new > self.eps else old for old, new in zip(present_rates(self), lowered, strict=True)]
        )
