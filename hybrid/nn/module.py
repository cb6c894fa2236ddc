"""Modules: plain objects whose attributes form a tree of parameters, buffers and other modules."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from hybrid.core import tape
from hybrid.core.capture import active_trace, refuse_in_trace
from hybrid.core.tensor import Tensor
from hybrid.ir import dtypes
from hybrid.ir.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from hybrid.ops import creation


class Parameter(Tensor):
    """A tensor that a module trains. It shares the memory of `data`."""

    __slots__ = ()

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        if data is not None and not isinstance(data, Tensor):
            raise ArgumentError(f"Parameter: expected a tensor, got {type(data).__name__}")
        self._adopt(creation.zeros(0) if data is None else data)
        self.requires_grad_(requires_grad)

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Hook:
    """A function that a module calls after `forward`, until `remove`."""

    def __init__(self, module: Module, function: Callable[..., Any]) -> None:
        self._module, self._function = module, function

    def remove(self) -> None:
        self._module._hooks = tuple(hook for hook in self._module._hooks if hook is not self)


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class Module:
    """The base of all layers and models. Subclasses define `forward`."""

    _training = True
    _buffers: Mapping[str, bool] = {}  # each buffer's name, and whether state_dict has it
    _hooks: tuple[Hook, ...] = ()
    _slots: Mapping[str, type] = {}  # the names that were registered as None, which keep their place, and for what

    def _missing_forward(self, *inputs: Any) -> Any:
        raise UnsupportedError(f"{type(self).__name__} has no forward method")

    forward: Callable[..., Any] = _missing_forward

    def __call__(self, *args: Any, **options: Any) -> Any:
        if trace := active_trace.get():
            with trace.inside(self):
                output = self.forward(*args, **options)
        else:
            output = self.forward(*args, **options)
        for hook in self._hooks:
            replacement = hook._function(self, args, output)
            output = output if replacement is None else replacement
        return output

    def register_forward_hook(self, hook: Callable[..., Any]) -> Hook:
        """Calls `hook(module, inputs, output)` after each `forward`. A result other than None replaces the output."""
        self._hooks = (*self._hooks, Hook(self, hook))
        return self._hooks[-1]

    # The tree

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name)
        if isinstance(old, Parameter) and not isinstance(value, Parameter | None):
            raise ArgumentError(f"{name!r} is a parameter: expected a Parameter or None, got {type(value).__name__}")
        if name in self._buffers and not isinstance(value, Tensor | None):
            raise ArgumentError(f"{name!r} is a buffer: expected a tensor or None, got {type(value).__name__}")
        if isinstance(value, Parameter | Module) and old is None and name in vars(self) and name not in self._slots:
            delattr(self, name)  # a placeholder has no place in the order, by which optimizers number their state
        if isinstance(value, Parameter) and name in self._buffers:
            self._buffers = {other: kept for other, kept in self._buffers.items() if other != name}
        object.__setattr__(self, name, value)

    def _register(self, name: str, value: Any, kind: type) -> None:
        if not isinstance(name, str) or not name or "." in name or hasattr(type(self), name):
            raise ArgumentError(f"expected a name without dots that is no attribute of the class, got {name!r}")
        if value is not None and not isinstance(value, kind):
            raise ArgumentError(f"{name}: expected a {kind.__name__} or None, got {type(value).__name__}")
        setattr(self, name, value)
        if value is None:
            self._slots = {**self._slots, name: kind}

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self._register(name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """State that is not trained. Only a persistent buffer is in `state_dict`."""
        self._register(name, tensor, Tensor)
        self._buffers = {**self._buffers, name: persistent}

    def add_module(self, name: str, module: Module | None) -> None:
        self._register(name, module, Module)

    def _own(self, kind: type) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in vars(self).items() if isinstance(value, kind)]

    def _entries(self, kind: type) -> list[tuple[str, Any]]:
        """What a container holds, which may be None."""
        slots = self._slots
        return [(name, item) for name, item in vars(self).items() if isinstance(item, kind) or slots.get(name) is kind]

    def _own_buffers(self) -> list[tuple[str, Tensor]]:
        return [(name, value) for name, value in self._own(Tensor) if name in self._buffers]

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return _distinct(iter(self._own(Module)))

    def named_modules(self, *, prefix: str = "", remove_duplicate: bool = True) -> Iterator[tuple[str, Module]]:
        seen: set[int] = set()
        pending: list[tuple[str, Module, tuple[int, ...]]] = [(prefix, self, ())]
        while pending:
            path, module, above = pending.pop()
            if id(module) not in (seen if remove_duplicate else above):
                seen.add(id(module))
                yield path, module
                above = (*above, id(module))
                pending += [(_joined(path, name), child, above) for name, child in reversed(module._own(Module))]

    def _members(self, own: Callable[[Module], list[Any]], prefix: str, recurse: bool) -> Iterator[tuple[str, Any]]:
        modules = self.named_modules(prefix=prefix) if recurse else [(prefix, self)]
        return _distinct((_joined(path, name), value) for path, module in modules for name, value in own(module))

    def named_parameters(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        return self._members(lambda module: module._own(Parameter), prefix, recurse)

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        return self._members(Module._own_buffers, prefix, recurse)

    def children(self) -> Iterator[Module]:
        return (module for _, module in self.named_children())

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Calls `fn` on every module of the tree, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    # Modes

    @property
    def training(self) -> bool:
        """False in eval mode, and inside `hybrid.trace` and `hybrid.compile`."""
        trace = active_trace.get()
        return self._training and not (trace and trace.inference)

    @training.setter
    def training(self, mode: bool) -> None:
        self._training = mode

    def train(self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise ArgumentError(f"train: expected True or False, got {mode!r}")
        self._training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        tape.clear_gradients(self.parameters(), set_to_none)

    # State

    def _state(self) -> dict[str, Tensor]:
        return {
            _joined(path, name): tensor
            for path, module in self.named_modules(remove_duplicate=False)
            for name, tensor in module._own(Parameter) + module._own_buffers()
            if module._buffers.get(name, True)
        }

    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> dict[str, Tensor]:
        """The parameters and persistent buffers by name. They share the module's memory."""
        return {prefix + name: tensor if keep_vars else tensor.detach() for name, tensor in self._state().items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Copies values in, converting their types. If anything does not fit, nothing is changed."""
        if not isinstance(state_dict, Mapping):
            raise ArgumentError(f"load_state_dict: expected a dictionary, got {type(state_dict).__name__}")
        own = self._state()
        found = {id(own[name]) for name in own if name in state_dict}  # files keep tied weights under one name
        missing = [name for name in own if id(own[name]) not in found]
        unexpected = [name for name in state_dict if name not in own]
        if strict and (missing or unexpected):
            raise ArgumentError(f"the state does not fit {type(self).__name__}: {missing=}, {unexpected=}")
        values = {name: creation.tensor(state_dict[name]).to(own[name]) for name in own if name in state_dict}
        for name, value in values.items():
            if value.shape != own[name].shape:
                raise ShapeError(f"{name}: expected shape {list(own[name].shape)}, got {list(value.shape)}")
        for name, value in values.items():
            own[name].detach().copy_(value)
        return IncompatibleKeys(missing, unexpected)

    def to(self, *targets: Any, **options: Any) -> Self:
        """Moves every parameter and buffer, and converts the floating-point ones. Parameters keep their identity."""
        refuse_in_trace("moving or converting a module")
        for tensor in (*self.parameters(), *self.buffers()):
            goal = tensor.new_zeros(0, dtype=tensor.dtype if tensor.is_floating_point() else dtypes.float32)
            goal = goal.to(*targets, **options)
            if not goal.is_floating_point():
                raise DTypeError(f"a module converts only to floating-point types, got {goal.dtype}")
            for each in (tensor, tensor.grad):
                if each is not None:
                    each.data = each.detach().to(goal if tensor.is_floating_point() else goal.device)
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def half(self) -> Self:
        return self.to(dtypes.float16)

    def bfloat16(self) -> Self:
        return self.to(dtypes.bfloat16)

    def float(self) -> Self:
        return self.to(dtypes.float32)

    def double(self) -> Self:
        return self.to(dtypes.float64)

    def extra_repr(self) -> str:
        """The constructor's arguments that the module kept, where they differ from their defaults."""
        shown = []
        for name, parameter in inspect.signature(type(self)).parameters.items():
            value = vars(self).get(name, parameter.default)
            if isinstance(value, int | float | str | tuple) and value != parameter.default:
                shown.append(f"{name}={value!r}")
            elif name == "bias" and value is None:
                shown.append("bias=False")
        return ", ".join(shown)

    def __repr__(self) -> str:
        lines = [f"({name}): {child!r}".replace("\n", "\n  ") for name, child in self._own(Module)]
        if not lines:
            return f"{type(self).__name__}({self.extra_repr()})"
        return "\n  ".join([f"{type(self).__name__}(", *filter(None, [self.extra_repr()]), *lines]) + "\n)"


def _distinct(pairs: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen: set[int] = set()
    for name, value in pairs:
        if id(value) not in seen:
            seen.add(id(value))
            yield name, value
