"""The base of optimizers that follow no `Rule`, as they keep numbers of their own or look at whole rows.

A compiled step runs their Python at every call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hybrid.core import tape
from hybrid.core.capture import note_effect, outside_trace
from hybrid.optim.optimizer import (
    MASTER,
    Group,
    Optimizer,
    Params,
    check_numbers,
    complete_loaded,
    current_master,
    working_type,
)
from hybrid.tensors import Tensor

State = dict[str, Any]
_Update = Callable[..., Tensor]
_CHECKED = ("lr", "betas", "weight_decay", "momentum", "momentum_decay")


class Stepwise(Optimizer):
    """Its `update(group, state, weight, gradient)` gives the new weight, and changes the state in place."""

    def __init__(self, update: _Update, params: Params, **defaults: Any) -> None:
        super().__init__(params, defaults)
        self.__update = update

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            check_numbers(self.defaults | param_group, [name for name in _CHECKED if name in self.defaults])
        super().add_param_group(param_group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        for group in state["param_groups"]:
            complete_loaded(self, group, getattr(self, "defaults", ()))  # a copy has none yet
        super().__setstate__(state)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient."""
        note_effect(f"a step of {type(self).__name__}")
        with tape.recording(True):
            loss = closure() if closure else None
        with tape.recording(False):
            for group in self.param_groups:
                for weight in (each for each in group["params"] if each.grad is not None):
                    self.__move(group, weight, weight.grad)
        return loss

    def __move(self, group: Group, weight: Tensor, gradient: Tensor) -> None:
        state, master = self.state[weight], master_of(self, weight)
        state["step"] = int(state.get("step", 0)) + 1
        gradient = (-gradient if group.get("maximize") else gradient).to(master.dtype)
        moved = self.__update(group, state, master, gradient, *self._more_operands(weight, gradient))
        set_weight(weight, master, moved)

    def _more_operands(self, weight: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
        """What `update` takes after the gradient."""
        return ()


def _kept(state: State, name: str, like: Tensor) -> Tensor:
    """The state's tensor of that name, which starts as zeros."""
    if name not in state:
        with outside_trace():
            state[name] = like.new_zeros(like.shape, dtype=working_type(like.dtype))
    tensor: Tensor = state[name]
    return tensor


def master_of(optimizer: Optimizer, weight: Tensor) -> Tensor:
    """The weight itself, or for one of 16 bits its float32 copy."""
    if not weight.dtype.is_half:
        return weight
    master = _kept(optimizer.state[weight], MASTER, weight)
    return master.copy_(current_master(master, weight))


def set_weight(weight: Tensor, master: Tensor, value: Tensor) -> None:
    master.copy_(value)
    if master is not weight:
        weight.copy_(value)


def moved_mean(state: State, name: str, value: Tensor, intake: float | Tensor) -> Tensor:
    """Moves the state's running mean towards `value`."""
    mean = _kept(state, name, value)
    return mean.add_((value - mean) * intake)
