"""The base of optimizers whose update is a `Rule`: the same operations at each step, with numbers from Python.

Those numbers enter as a tensor, so a compiled step follows learning rates and step counts without recompiling.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from hybrid.core import devices, dispatch, fused, gpu_tensors, tape
from hybrid.core.capture import active_trace, outside_trace
from hybrid.ir.base.dtypes import Array, float32, float64
from hybrid.ir.base.errors import ShapeError
from hybrid.ir.base.types import TensorType
from hybrid.ops.creation import zeros_like
from hybrid.optim.optimizer import (
    MASTER,
    Group,
    Optimizer,
    check_numbers,
    complete_loaded,
    current_master,
    parameters_of,
    working_type,
)
from hybrid.tensors import Tensor

Form: TypeAlias = tuple[str, ...]  # the switches that are on


class Rule:
    """One kind of update. It stands apart from the optimizer, whose subclasses may use any private name."""

    settings: tuple[str, ...]  # that each group must have
    switches: tuple[str, ...] = ("maximize", "weight_decay")  # the settings that add operations, unless 0 or False

    def check(self, group: Group) -> None:
        """Refuses settings that are out of range."""
        check_numbers(group, self.settings)

    def form(self, group: Group) -> Form:
        return tuple([name for name in self.switches if group.get(name)])

    def moments(self, group: Group) -> Sequence[str]:
        """The names of the state's tensors, which start as zeros."""
        raise NotImplementedError

    def prepare(self, group: Group, state: dict[str, Any]) -> None:
        """Sees a parameter's state before the moments that it lacks are made."""

    def numbers(self, group: Group, step: int) -> Sequence[float]:
        """The coefficients of a parameter's update number `step`, counting from 1."""
        raise NotImplementedError

    def update(self, form: Form, numbers: Tensor, weight: Tensor, gradient: Tensor, *moments: Tensor) -> Any:
        """The new weight and the new moments."""
        raise NotImplementedError

    def widened_update(
        self, form: Form, numbers: Tensor, weight: Tensor, gradient: Tensor, master: Tensor, *moments: Tensor
    ) -> Any:
        """`update` for a 16-bit weight."""
        master, *new_moments = self.update(form, numbers, current_master(master, weight), gradient.float(), *moments)
        return master.to(weight.dtype), master, *new_moments


def decayed(form: Form, gradient: Tensor, weight: Tensor, decay: Tensor) -> Tensor:
    """The gradient, turned round for `maximize`, and with a share of the weight for `weight_decay`."""
    gradient = -gradient if "maximize" in form else gradient
    return gradient + weight * decay if "weight_decay" in form else gradient


class RuleOptimizer(Optimizer):
    """An optimizer that follows a `Rule`."""

    __rule: Rule

    def __init_subclass__(cls, rule: Rule | None = None, **others: Any) -> None:
        super().__init_subclass__(**others)
        if rule is not None:
            cls.__rule = rule

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self.__rule.check(self.defaults | param_group)
        super().add_param_group(param_group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        for group in state["param_groups"]:
            complete_loaded(self, group, self.__rule.settings)
            self.__rule.check(group | {"lr": abs(group["lr"])})  # a schedule may have taken it below 0
            for parameter in group["params"]:
                own = state["state"].get(parameter, {})
                if "step" in own:
                    own["step"] = int(own["step"])
                for name in (*self.__rule.moments(group), MASTER):
                    if own.get(name) is not None and own[name].shape != parameter.shape:
                        raise ShapeError(f"{name}: expected shape {list(parameter.shape)}, got {list(own[name].shape)}")
        super().__setstate__(state)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient."""
        rule = self.__rule
        with tape.recording(True):
            loss = closure() if closure else None
        with tape.recording(False):
            for group in self.param_groups:
                if params := [each for each in group["params"] if each.grad is not None]:
                    _update(self, rule, group, params)
        if trace := active_trace.get():
            trace.assume("the optimizer's parameters", lambda: tuple(parameters_of(self)))
            trace.assume("the optimizer's groups", lambda: tuple(self.param_groups))
            trace.assume("the optimizer's groups", lambda: tuple([len(each["params"]) for each in self.param_groups]))
            trace.assume("the optimizer's settings", lambda: tuple(map(rule.form, self.param_groups)))
        return loss


def _kept_names(moments: Sequence[str], parameter: Tensor) -> Sequence[str]:
    return moments if working_type(dtype := parameter._type.dtype) is dtype else (MASTER, *moments)


def _update(optimizer: Optimizer, rule: Rule, group: Group, params: Sequence[Tensor]) -> None:
    form, moments, states = rule.form(group), rule.moments(group), [optimizer.state[each] for each in params]
    names = [_kept_names(moments, each) for each in params]
    with outside_trace():
        for parameter, state, kept in zip(params, states, names, strict=True):
            rule.prepare(group, state)
            dtype, on_gpu = working_type(parameter._type.dtype), gpu_tensors.holds(parameter)
            for name in kept:
                if (moment := state.get(name)) is None:
                    state[name] = zeros_like(parameter, dtype=dtype)
                elif moment._type.dtype is not dtype or gpu_tensors.holds(moment) != on_gpu:
                    state[name] = moment.to(parameter.device, dtype)

    def cohorts() -> tuple[int, ...]:
        """For each parameter, the position of the first that has taken as many steps."""
        first: dict[int, int] = {}
        return tuple([first.setdefault(state.get("step", 0), position) for position, state in enumerate(states)])

    if trace := active_trace.get():
        held = [(state, name) for state, kept in zip(states, names, strict=True) for name in kept]
        trace.assume("the optimizer's state", lambda: tuple(map(optimizer.state.get, params)))
        trace.assume("the optimizer's state", lambda: tuple([state.get(name) for state, name in held]))
        trace.assume("which parameters have taken equally many steps", cohorts)
    leaders, work = cohorts(), sum(each.numel() for each in params)
    for leader in dict.fromkeys(leaders):
        members = [position for position, own in enumerate(leaders) if own == leader]
        wide = any(params[at].dtype is float64 for at in members)
        numbers = _next_numbers(rule, group, [states[at] for at in members], wide)
        for at in members:
            weight, tensors = params[at], map(states[at].get, names[at])
            operands = (form, devices.moved_to(numbers, gpu_tensors.holds(weight)), weight, weight.grad, *tensors)
            function = rule.widened_update if MASTER in names[at] else rule.update
            fused.update(function, operands, (2, *range(4, len(operands))), work)


def _next_numbers(rule: Rule, group: Group, states: Sequence[dict[str, Any]], wide: bool) -> Tensor:
    """Counts a step for parameters that have taken equally many, and gives that step's coefficients."""
    dtype = float64 if wide else float32

    def count(steps: int) -> None:
        for state in states:
            state["step"] = state.get("step", 0) + steps

    def advance() -> Array:
        count(1)
        return np.array(rule.numbers(group, states[0]["step"]), dtype.numpy)

    numbers_type = TensorType(dtype, (len(rule.numbers(group, 1)),))
    return dispatch.fed(advance, numbers_type, "an optimizer's step", lambda: count(-1))
