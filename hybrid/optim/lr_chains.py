"""Schedules that are made of other schedules."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

from hybrid.optim.lr_base import LRScheduler, require
from hybrid.optim.lr_curves import ReduceLROnPlateau
from hybrid.optim.optimizer import Optimizer


class _Combined(LRScheduler):
    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None) -> None:
        require(len(schedulers) > 0, "one or more schedules", schedulers)
        self.optimizer, self._schedulers = optimizer or schedulers[0].optimizer, list(schedulers)
        for each in schedulers:
            require(not isinstance(each, ReduceLROnPlateau), "schedules that step without a metric", each)
            require(each.optimizer is self.optimizer, "schedules of one optimizer", each.optimizer)

    def state_dict(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "optimizer"}
        return own | {"_schedulers": [each.state_dict() for each in self._schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        states = state_dict.get("_schedulers", ())
        require(len(states) == len(self._schedulers), f"the states of {len(self._schedulers)} schedules", len(states))
        for each, state in zip(self._schedulers, states, strict=True):
            each.load_state_dict(state)
        vars(self).update({name: value for name, value in state_dict.items() if name != "_schedulers"})


class ChainedScheduler(_Combined):
    """Steps all of its schedules each time, so that they compound."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        super().__init__(schedulers, optimizer)
        self._last_lr = [group["lr"] for group in self.optimizer.param_groups]

    def step(self) -> None:  # type: ignore[override]
        for each in self._schedulers:
            each.step()
        self._last_lr = self._schedulers[-1].get_last_lr()


def _rewind(schedule: LRScheduler) -> None:
    """Takes back the step that making a schedule takes."""
    if isinstance(schedule, _Combined):
        for each in schedule._schedulers:
            _rewind(each)
    else:
        schedule.last_epoch -= 1


class SequentialLR(_Combined):
    """Follows one schedule at a time, and starts the next at each milestone."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        super().__init__(schedulers, optimizer)
        require(len(milestones) == len(schedulers) - 1, "a milestone between each two schedules", milestones)
        self._milestones, self.last_epoch = list(milestones), last_epoch + 1
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"]
        _rewind(self)
        schedulers[0]._initial_step()
        self._last_lr = schedulers[0].get_last_lr()

    def step(self) -> None:  # type: ignore[override]
        self.last_epoch += 1
        schedule = self._schedulers[bisect.bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch in self._milestones:
            schedule._update_lr(0)
        else:
            schedule.step()
        self._last_lr = schedule.get_last_lr()
