"""Learning-rate schedules. They set each group's "lr", which eager and compiled steps alike read afresh."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from hybrid.core.capture import active_trace, refuse_in_trace
from hybrid.ir.errors import ArgumentError
from hybrid.optim.optimizer import Optimizer

__all__ = [
    "CosineAnnealingLR", "CosineAnnealingWarmRestarts", "ExponentialLR", "LRScheduler", "LambdaLR", "LinearLR",
    "MultiStepLR", "ReduceLROnPlateau", "StepLR",
]  # fmt: skip


def _require(holds: bool, expected: str, got: object) -> None:
    if not holds:
        raise ArgumentError(f"expected {expected}, got {got!r}")


def _per_group(optimizer: Optimizer, name: str, value: Any) -> list[Any]:
    count = len(optimizer.param_groups)
    values = list(value) if isinstance(value, list | tuple) else [value] * count
    _require(len(values) == count, f"one {name}, or one for each of {count} groups", value)
    return values


class LRScheduler:
    """The base of schedules. A subclass defines `get_lr`, from `last_epoch` and `base_lrs`."""

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        _require(isinstance(optimizer, Optimizer), "an optimizer", optimizer)
        if last_epoch != -1 and not all("initial_lr" in group for group in optimizer.param_groups):
            raise ArgumentError("to resume at last_epoch, load the optimizer's state first")
        self.optimizer, self.last_epoch = optimizer, last_epoch
        self.base_lrs: list[Any] = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self._advance()

    def get_lr(self) -> list[float]:
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        def rates() -> list[float]:
            return [group["lr"] for group in self.optimizer.param_groups]

        if trace := active_trace.get():
            trace.assume("the learning rate that get_last_lr gave", rates)
        return rates()

    def step(self) -> None:
        self._advance()

    def _advance(self) -> None:
        refuse_in_trace("a scheduler's step")
        self.last_epoch += 1
        self._set(self.get_lr())

    def _set(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def _scaled(self, factor: float) -> list[float]:
        """The present rates times a factor, so that schedules on one optimizer compound."""
        return [rate * factor for rate in self.get_last_lr()]

    def state_dict(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("optimizer", "lr_lambdas")}
        return copy.deepcopy({**state, "_last_lr": self.get_last_lr()})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Also restores the learning rates, so it may come before or after the optimizer's."""
        expected = self.state_dict().keys()
        _require(state_dict.keys() >= expected, f"a state with {', '.join(expected)}", list(state_dict))
        self._set(_per_group(self.optimizer, "rate", state_dict["_last_lr"]))
        vars(self).update(copy.deepcopy({name: state_dict[name] for name in expected if name != "_last_lr"}))


class StepLR(LRScheduler):
    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        _require(step_size >= 1, "step_size >= 1", step_size)
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._scaled(self.gamma if self.last_epoch and self.last_epoch % self.step_size == 0 else 1)


class MultiStepLR(LRScheduler):
    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones, self.gamma = list(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._scaled(self.gamma ** self.milestones.count(self.last_epoch))


class ExponentialLR(LRScheduler):
    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma, self._started = gamma, False
        super().__init__(optimizer, last_epoch)
        self._started = True

    def get_lr(self) -> list[float]:
        return self._scaled(self.gamma if self._started else 1)


class LinearLR(LRScheduler):
    def __init__(
        self, optimizer: Optimizer, start_factor: float = 1 / 3, end_factor: float = 1.0, total_iters: int = 5
    ) -> None:
        _require(0 < start_factor <= 1 and 0 <= end_factor <= 1, "factors from 0 to 1", (start_factor, end_factor))
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        if not 0 < self.last_epoch <= self.total_iters:
            return self._scaled(1 if self.last_epoch else self.start_factor)
        rise = (self.end_factor - self.start_factor) / self.total_iters
        return self._scaled(1 + rise / (self.start_factor + rise * (self.last_epoch - 1)))


class LambdaLR(LRScheduler):
    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self.lr_lambdas = _per_group(optimizer, "function", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [base * factor(self.last_epoch) for base, factor in zip(self.base_lrs, self.lr_lambdas, strict=True)]


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


class CosineAnnealingLR(LRScheduler):
    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        _require(T_max >= 1, "T_max >= 1", T_max)
        self.T_max, self.eta_min, self._started = T_max, eta_min, False
        super().__init__(optimizer, last_epoch)
        self._started = True

    def get_lr(self) -> list[float]:
        now, before, floor = (
            _cosine(self.last_epoch / self.T_max),
            _cosine((self.last_epoch - 1) / self.T_max),
            self.eta_min,
        )
        rates = self.get_last_lr()
        if not self._started:
            return rates
        if (self.last_epoch - 1) % (2 * self.T_max) == self.T_max:  # rising from the floor, where no ratio exists
            return [rate + (base - floor) * now for rate, base in zip(rates, self.base_lrs, strict=True)]
        return [floor + (rate - floor) * now / before for rate in rates]


class CosineAnnealingWarmRestarts(LRScheduler):
    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        _require(all(isinstance(n, int) and n >= 1 for n in (T_0, T_mult)), "integers >= 1", (T_0, T_mult))
        self.T_0, self.T_mult, self.eta_min, self._fraction = T_0, T_mult, eta_min, 0.0
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        epoch = self.last_epoch + self._fraction
        period, into = self.T_0, epoch % self.T_0 if self.T_mult == 1 else epoch
        while into >= period:
            period, into = period * self.T_mult, into - period
        return [self.eta_min + (base - self.eta_min) * _cosine(into / period) for base in self.base_lrs]

    def step(self, epoch: float | None = None) -> None:
        """Goes one epoch on, or to `epoch`, which may be a fraction."""
        _require(epoch is None or 0 <= epoch < math.inf, "epoch >= 0", epoch)
        self._advance()
        if epoch is not None:
            self.last_epoch, self._fraction = math.floor(epoch), epoch % 1
            self._set(self.get_lr())


class ReduceLROnPlateau(LRScheduler):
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
        _require(mode in ("min", "max"), "the mode 'min' or 'max'", mode)
        _require(threshold_mode in ("rel", "abs"), "the threshold_mode 'rel' or 'abs'", threshold_mode)
        _require(0 <= factor < 1, "a factor from 0 to below 1", factor)
        _require(isinstance(optimizer, Optimizer), "an optimizer", optimizer)
        # Unlike the others it leaves no "initial_lr", so a schedule that follows starts from the lowered rate.
        self.optimizer, self.last_epoch = optimizer, 0
        self.mode, self.factor, self.patience, self.cooldown, self.eps = mode, factor, patience, cooldown, eps
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.min_lrs = _per_group(optimizer, "min_lr", min_lr)
        self.best, self.num_bad_epochs, self.cooldown_counter = math.inf if mode == "min" else -math.inf, 0, 0

    def get_lr(self) -> list[float]:
        return self.get_last_lr()

    def step(self, metrics: Any) -> None:  # type: ignore[override]
        self._advance()
        value, sign = float(metrics), 1 if self.mode == "min" else -1
        margin = sign * self.threshold
        bar = self.best * (1 - margin) if self.threshold_mode == "rel" else self.best - margin
        self.best, self.num_bad_epochs = (
            (value, 0) if sign * value < sign * bar else (self.best, self.num_bad_epochs + 1)
        )
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            rates = self.get_last_lr()
            lowered = map(max, self._scaled(self.factor), self.min_lrs)
            self._set([new if old - new > self.eps else old for old, new in zip(rates, lowered, strict=True)])
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
