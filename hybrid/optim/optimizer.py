"""What all optimizers share: parameter groups and state."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from hybrid.core import tape
from hybrid.core.capture import active_trace, note_effect
from hybrid.ir.base.dtypes import DType, float32
from hybrid.ir.base.errors import ArgumentError
from hybrid.tensors import Tensor

Group: TypeAlias = dict[str, Any]
Params: TypeAlias = Iterable[Tensor] | Iterable[Group]

required = object()  # in PyTorch's optimizers, a default that each group must replace
MASTER = "master_weight"  # a 16-bit weight in float32, where updates too small for it add up


def check_hints(hints: Mapping[str, Any]) -> None:
    """PyTorch's choices among kernels change no result, so they are accepted."""
    for name, value in hints.items():
        if name not in ("foreach", "fused", "capturable") and (name != "differentiable" or value):
            raise ArgumentError(f"this optimizer does not take {name}={value!r}")


def check_numbers(group: Group, names: Iterable[str]) -> None:
    """Refuses those of the named settings that are out of range."""
    for name in names:
        values = group[name] if isinstance(group[name], tuple | list) else [group[name]]
        if not all(isinstance(value, int | float | np.number) and value >= 0 for value in values):
            raise ArgumentError(f"{name}: expected a number >= 0, got {group[name]!r}")
        if name == "betas" and (len(values) != 2 or max(values) >= 1):
            raise ArgumentError(f"betas: expected two numbers from 0 to below 1, got {group[name]!r}")


def complete_loaded(optimizer: Optimizer, group: Group, settings: Collection[str]) -> None:
    """Refuses a loaded group that lacks one of the settings, but for the switches that PyTorch added late."""
    for name in ("maximize", "decoupled_weight_decay"):
        if name in settings:
            group.setdefault(name, False)
    if missing := [name for name in settings if name not in group]:
        raise ArgumentError(f"this is no state of {type(optimizer).__name__}: it lacks {', '.join(missing)}")


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def working_type(dtype: DType) -> DType:
    """The type of sums and squares of `dtype`. In 16 bits they overflow, or lose their small terms."""
    return float32 if dtype.itemsize < 4 else dtype


def current_master(master: Tensor, weight: Tensor) -> Tensor:
    """Where something else has written to a 16-bit weight, its master is out of date."""
    return master.where(master.to(weight.dtype) == weight, weight.float())


def _restored(value: Any, parameter: Tensor) -> Any:
    """A copy of a parameter's saved state, on its device and in its type, but never narrowed to 16 bits."""
    if isinstance(value, Tensor):
        dtype = value.dtype
        if dtype.is_floating_point and dtype is not parameter.dtype:
            dtype = working_type(parameter.dtype)
        return value.detach().to(parameter.device, dtype, copy=True)
    if type(value) in (list, tuple):
        return type(value)(_restored(item, parameter) for item in value)
    if type(value) is dict:
        return {name: _restored(item, parameter) for name, item in value.items()}
    return copy.deepcopy(value)


class Optimizer:
    """The base of optimizers. A subclass defines `step`, from `param_groups` and `state`.

    `params` are parameters, or groups of them with settings of their own.

    >>> model = nn.Linear(2, 1)
    >>> optimizer = hy.optim.SGD([{"params": [model.weight]}, {"params": [model.bias], "lr": 0.5}], lr=0.1)
    >>> [group["lr"] for group in optimizer.param_groups]
    [0.1, 0.5]
    """

    def __init__(self, params: Params, defaults: Mapping[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise ArgumentError("expected an iterable of tensors or of parameter groups, got one tensor")
        given: list[Any] = list(params)
        if not given:
            raise ArgumentError("the optimizer got no parameters")
        self.defaults = dict(defaults)
        self.state: dict[Any, Any] = defaultdict(dict)
        self.param_groups: list[Group] = []
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Group) -> None:
        """Adds parameters with settings of their own. The dictionary itself is kept, so later changes to it count."""
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise ArgumentError(f"expected a dictionary with 'params' as a parameter group, got {param_group!r}")
        given = param_group["params"]
        if isinstance(given, set):
            raise ArgumentError("expected parameters in a fixed order, got a set")
        params = param_group["params"] = [given] if isinstance(given, Tensor) else list(given)
        if params and all(isinstance(each, tuple) and len(each) == 2 for each in params):  # from `named_parameters`
            param_group["param_names"], params[:] = map(list, zip(*params, strict=True))
        for each in params:
            if not isinstance(each, Tensor) or not each.is_leaf:
                raise ArgumentError(f"expected leaf tensors to optimize, got {each!r}")
        known = [*parameters_of(self), *params]
        if len(set(known)) != len(known):
            raise ArgumentError("a parameter is given to the optimizer twice")
        if missing := [name for name, value in (self.defaults | param_group).items() if value is required]:
            raise ArgumentError(f"a parameter group needs {', '.join(missing)}")
        param_group.update(self.defaults | param_group)
        self.param_groups.append(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the parameters' gradients. Call it before each `backward`, which adds to them."""
        if trace := active_trace.get():
            trace.assume("the optimizer's parameters", lambda: tuple(parameters_of(self)))
        tape.clear_gradients(parameters_of(self), set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient. A `closure` is called first, and its loss is returned."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """The settings and each parameter's state, for `hybrid.save`. Parameters go by number, and the states are
        not copied.
        """
        numbers = {each: number for number, each in enumerate(parameters_of(self))}
        states = {number: self.state[each] for each, number in numbers.items() if self.state.get(each)}
        return {
            "state": states | {key: value for key, value in self.state.items() if not isinstance(key, Tensor)},
            "param_groups": [{**group, "params": [numbers[p] for p in group["params"]]} for group in self.param_groups],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes back what `state_dict` gave. If anything does not fit, nothing is changed."""
        note_effect("loading an optimizer's state")
        try:
            saved_groups, saved_state = state_dict["param_groups"], dict(state_dict["state"])
            numbers = [number for group in saved_groups for number in group["params"]]
        except (KeyError, TypeError):
            raise ArgumentError("expected an optimizer's state, with 'state' and 'param_groups'") from None
        groups, old_state = self.param_groups, self.state
        ours, theirs = ([len(group["params"]) for group in each] for each in (groups, saved_groups))
        if ours != theirs:
            raise ArgumentError(f"expected parameter groups of sizes {ours}, got {theirs}")
        state: dict[Any, Any] = defaultdict(dict)
        for number, parameter in zip(numbers, parameters_of(self), strict=True):
            for name, value in saved_state.pop(number, {}).items():
                state[parameter][name] = copy.deepcopy(value) if name == "step" else _restored(value, parameter)
        state.update(copy.deepcopy(saved_state))
        loaded = [{**copy.deepcopy(b), "params": a["params"]} for a, b in zip(groups, saved_groups, strict=True)]
        try:
            self.__setstate__({"state": state, "param_groups": loaded})
        except BaseException:
            self.param_groups, self.state = groups, old_state
            raise
        # Whoever holds the list or one of its groups goes on holding the live one.
        loaded, self.param_groups = self.param_groups, groups
        for group, settings in zip(groups, loaded, strict=True):
            group.clear()
            group.update(settings)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Takes what was loaded or unpickled. A subclass may extend it, to fill in settings that an old state lacks."""
        vars(self).update(state)

    def __repr__(self) -> str:
        groups = [{**group, "params": len(group["params"])} for group in self.param_groups]
        return f"{type(self).__name__}({', '.join(map(str, groups))})"
