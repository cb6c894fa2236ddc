"""What all optimizers share: parameter groups, state, and numbers that may change between compiled steps."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from hybrid.core import devices, dispatch, fused, tape
from hybrid.core.capture import active_trace, outside_trace, refuse_in_trace, refuse_python_value
from hybrid.core.tensor import Tensor
from hybrid.ir.dtypes import Array, float32, float64
from hybrid.ir.errors import ArgumentError, ShapeError
from hybrid.ir.types import TensorType
from hybrid.ops.creation import zeros_like

Group: TypeAlias = dict[str, Any]
Params: TypeAlias = Iterable[Tensor] | Iterable[Group]


class _State(dict[str, Any]):
    """What an optimizer keeps for one parameter."""

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        if name == "step" and isinstance(value, int) and active_trace.get():
            refuse_python_value("an optimizer's count of steps")
        return value


class Optimizer:
    """The base of optimizers. A subclass defines `step`, from `param_groups` and `state`."""

    def __init__(self, params: Params, defaults: Mapping[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise ArgumentError("expected an iterable of tensors or of parameter groups, got one tensor")
        given: list[Any] = list(params)
        if not given:
            raise ArgumentError("the optimizer got no parameters")
        self.defaults = dict(defaults)
        self.state: dict[Tensor, dict[str, Any]] = defaultdict(_State)
        self.param_groups: list[Group] = []
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Group) -> None:
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise ArgumentError(f"expected a dictionary with 'params' as a parameter group, got {param_group!r}")
        given = param_group["params"]
        if isinstance(given, set):
            raise ArgumentError("expected parameters in a fixed order, got a set")
        params = [given] if isinstance(given, Tensor) else list(given)
        for each in params:
            if not isinstance(each, Tensor) or not each.is_leaf:
                raise ArgumentError(f"expected leaf tensors to optimize, got {each!r}")
        known = [*self._parameters(), *params]
        if len(set(known)) != len(known):
            raise ArgumentError("a parameter is given to the optimizer twice")
        group = {**self.defaults, **param_group, "params": params}
        self._check(group)
        self.param_groups.append(group)

    def _check(self, group: Group) -> None:
        """Refuses settings that are out of range."""

    def _parameters(self) -> list[Tensor]:
        return [each for group in self.param_groups for each in group["params"]]

    def zero_grad(self, set_to_none: bool = True) -> None:
        if trace := active_trace.get():
            trace.assume("the optimizer's parameters", self._parameters)
        tape.clear_gradients(self._parameters(), set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """In PyTorch's layout: parameters are numbered in the order of the groups."""
        numbers = {each: number for number, each in enumerate(self._parameters())}
        return {
            "state": {number: dict(self.state[each]) for each, number in numbers.items() if self.state.get(each)},
            "param_groups": [{**group, "params": [numbers[p] for p in group["params"]]} for group in self.param_groups],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """If anything does not fit, nothing is changed."""
        refuse_in_trace("loading an optimizer's state")
        try:
            saved_groups, saved_state = state_dict["param_groups"], state_dict["state"]
            numbers = [number for group in saved_groups for number in group["params"]]
        except (KeyError, TypeError):
            raise ArgumentError("expected an optimizer's state, with 'state' and 'param_groups'") from None
        ours, theirs = ([len(group["params"]) for group in groups] for groups in (self.param_groups, saved_groups))
        if ours != theirs:
            raise ArgumentError(f"expected parameter groups of sizes {ours}, got {theirs}")
        groups = [
            {**copy.deepcopy(b), "params": a["params"]} for a, b in zip(self.param_groups, saved_groups, strict=True)
        ]
        for group in groups:
            if missing := [name for name in self.defaults if name not in group]:
                raise ArgumentError(f"this is no state of {type(self).__name__}: it lacks {', '.join(missing)}")
            self._check(group)
        state = {
            parameter: {name: self._restored(name, value, parameter) for name, value in saved_state[number].items()}
            for number, parameter in zip(numbers, self._parameters(), strict=True)
            if number in saved_state
        }
        self.state = defaultdict(_State, {parameter: _State(each) for parameter, each in state.items()})
        for group, loaded in zip(self.param_groups, groups, strict=True):
            group.clear()
            group.update(loaded)

    def _restored(self, name: str, value: Any, parameter: Tensor) -> Any:
        if isinstance(value, Tensor) and value.is_floating_point():
            return value.detach().to(parameter, copy=True)
        return copy.deepcopy(value)

    def __repr__(self) -> str:
        groups = [{**group, "params": len(group["params"])} for group in self.param_groups]
        return f"{type(self).__name__}({', '.join(map(str, groups))})"


class RuleOptimizer(Optimizer):
    """An optimizer whose update has the same form at every step, with numbers that Python works out beforehand.

    Those numbers enter as a tensor, so a compiled step follows learning rates and step counts without recompiling.
    """

    def _form(self, group: Group) -> tuple[bool, ...]:
        """The settings that change which operations the update is made of."""
        raise NotImplementedError

    def _moments(self, group: Group) -> Sequence[str]:
        """The names of the state's tensors, which start as zeros."""
        raise NotImplementedError

    def _numbers(self, group: Group, step: int) -> Sequence[float]:
        """The coefficients of a parameter's update number `step`, counting from 1."""
        raise NotImplementedError

    @staticmethod
    def _rule(form: tuple[bool, ...], numbers: Tensor, weight: Tensor, gradient: Tensor, *moments: Tensor) -> Any:
        """The new weight and the new moments."""
        raise NotImplementedError

    def _check(self, group: Group) -> None:
        for name in self.defaults:
            values = group[name] if isinstance(group[name], tuple | list) else [group[name]]
            if not all(isinstance(value, int | float | np.number) and value >= 0 for value in values):
                raise ArgumentError(f"{name}: expected a number >= 0, got {group[name]!r}")

    def _restored(self, name: str, value: Any, parameter: Tensor) -> Any:
        if name == "step":
            return int(value)
        if isinstance(value, Tensor) and value.shape != parameter.shape:
            raise ShapeError(f"{name}: expected shape {list(parameter.shape)}, got {list(value.shape)}")
        return super()._restored(name, value, parameter)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient."""
        with tape.recording(True):
            loss = closure() if closure else None
        with tape.recording(False):
            for group in self.param_groups:
                if params := [each for each in group["params"] if each.grad is not None]:
                    self._update(group, params)
        if trace := active_trace.get():
            trace.assume("the optimizer's parameters", self._parameters)
            trace.assume("the optimizer's groups", lambda: list(self.param_groups))
            trace.assume("the optimizer's settings", lambda: list(map(self._form, self.param_groups)))
        return loss

    def _update(self, group: Group, params: Sequence[Tensor]) -> None:
        form, names, states = self._form(group), self._moments(group), [self.state[each] for each in params]
        with outside_trace():
            for parameter, state in zip(params, states, strict=True):
                for name in names:
                    if state.get(name) is None:
                        state[name] = zeros_like(parameter)
                    elif state[name].dtype is not parameter.dtype or state[name].device != parameter.device:
                        state[name] = state[name].to(parameter)

        def cohorts() -> list[int]:
            """For each parameter, the position of the first that has taken as many steps."""
            first: dict[int, int] = {}
            return [first.setdefault(state.get("step", 0), position) for position, state in enumerate(states)]

        if trace := active_trace.get():
            trace.assume("the optimizer's state", lambda: list(map(self.state.get, params)))
            trace.assume("the optimizer's state", lambda: [state.get(name) for name in names for state in states])
            trace.assume("which parameters have taken equally many steps", cohorts)
        leaders, work = cohorts(), sum(each.numel() for each in params)
        for leader in dict.fromkeys(leaders):
            members = [each for each, own in zip(params, leaders, strict=True) if own == leader]
            numbers = self._next_numbers(group, members)
            for each in members:
                moments = (self.state[each][name] for name in names)
                operands = (form, devices.moved(numbers, each.device), each, each.grad, *moments)
                fused.update(self._rule, operands, (2, *range(4, len(operands))), work)

    def _next_numbers(self, group: Group, params: Sequence[Tensor]) -> Tensor:
        """Counts a step for parameters that have taken equally many, and gives that step's coefficients."""
        states = [self.state[each] for each in params]
        dtype = float64 if any(each.dtype is float64 for each in params) else float32

        def count(steps: int) -> None:
            for state in states:
                state["step"] = state.get("step", 0) + steps

        def advance() -> Array:
            count(1)
            return np.array(self._numbers(group, states[0]["step"]), dtype.numpy)

        numbers_type = TensorType(dtype, (len(self._numbers(group, 1)),))
        return dispatch.fed(advance, numbers_type, "an optimizer's step", lambda: count(-1))
