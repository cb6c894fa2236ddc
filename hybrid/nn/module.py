"""The base of layers: how one is called, changes its mode, gives and takes its state, converts and prints.

A subclass may use any name for itself. So a private name on a layer is either PyTorch's, with PyTorch's meaning, or
starts with two underscores, which ties it to one class.
"""

from __future__ import annotations

import importlib
import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, Self

from hybrid.core import tape
from hybrid.core.capture import active_trace, note_effect
from hybrid.ir.base import dtypes
from hybrid.ir.base.errors import ArgumentError, DTypeError, UnsupportedError
from hybrid.nn import hooks, loading
from hybrid.nn.tree import ORDER, TABLES, ModuleTree, enter, present
from hybrid.tensors import Tensor

_EXTRA_STATE = "_extra_state"


def _missing_forward(self: Module, *inputs: Any) -> Any:
    """Computes the module's result. Each subclass defines it, with any arguments."""
    raise UnsupportedError(f"{type(self).__name__} has no forward method")


class Module(ModuleTree, hooks.Hooked):
    """The base of all layers and models. A subclass assigns its layers and parameters as attributes, and defines
    `forward`.

    Call the module itself, and not `forward`, so that its hooks run.

    >>> class Residual(nn.Module):
    ...     def __init__(self, width):
    ...         super().__init__()
    ...         self.inner = nn.Linear(width, width)
    ...
    ...     def forward(self, x):
    ...         return x + self.inner(x).relu()
    >>> block = Residual(4)
    >>> block(hy.ones(2, 4)).shape
    (2, 4)
    >>> [name for name, _ in block.named_parameters()]
    ['inner.weight', 'inner.bias']
    """

    _version = 1  # `_load_from_state_dict` is told the one that a state was made with

    forward: Callable[..., Any] = _missing_forward

    def __new__(cls, *args: Any, **options: Any) -> Self:
        # Here, because a subclass need not call `__init__`.
        module = super().__new__(cls)
        if "einops" in sys.modules:  # it has no way to learn of a new kind of tensor by itself
            importlib.import_module("hybrid.einops")
        vars(module).update({name: {} for name in (*TABLES, "_forward_hooks", ORDER)})
        vars(module).update(_non_persistent_buffers_set=set(), training=True)
        return module

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)

    def __copy__(self) -> Self:
        """A module with the same members, in tables of its own."""
        twin = Module.__new__(type(self))
        names = (vars(twin).keys() - {"training"}) | (vars(self).keys() & hooks.Hooked.__annotations__.keys())
        tables = {name: vars(self)[name].copy() for name in names}
        vars(twin).update(vars(self) | tables)
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Takes what was copied or unpickled. A subclass may extend it."""
        vars(self).update(state)

    def __call__(self, *args: Any, **options: Any) -> Any:
        if trace := active_trace.get():
            trace.modules.append(self)
            try:
                return self._call_impl(*args, **options)
            finally:
                trace.modules.pop()
        return self._call_impl(*args, **options)

    def _call_impl(self, *args: Any, **options: Any) -> Any:
        if self._forward_hooks or self._forward_pre_hooks or self._backward_hooks or self._backward_pre_hooks:
            return hooks.call(self, args, options)
        return self.forward(*args, **options)

    # Modes

    @property
    def training(self) -> bool:
        """False in eval mode, and inside `hybrid.trace` and `hybrid.compile`."""
        trace = active_trace.get()
        return self.__dict__["training"] and not (trace and trace.inference)

    @training.setter
    def training(self, mode: bool) -> None:
        self.__dict__["training"] = mode

    def train(self, mode: bool = True) -> Self:
        """Puts the module and all below it in training mode, in which dropout drops and batch norm uses the batch."""
        if not isinstance(mode, bool):
            raise ArgumentError(f"train: expected True or False, got {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Leaves training mode. Gradients are still recorded: `no_grad` stops that."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Lets all the parameters be trained, or with False freezes them."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the parameters' gradients, or with `set_to_none=False` fills them with zeros."""
        tape.clear_gradients(self.parameters(), set_to_none)

    # State

    def state_dict(
        self, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """The parameters, persistent buffers and extra states by name. They share the module's memory.

        >>> list(nn.Linear(2, 3).state_dict())
        ['weight', 'bias']
        """
        if destination is None:
            destination = OrderedDict()
            vars(destination)["_metadata"] = {}
        getattr(destination, "_metadata", {})[prefix[:-1]] = {"version": self._version}
        for hook in list(self._state_dict_pre_hooks.values()):
            hook(self, prefix, keep_vars)
        self._save_to_state_dict(destination, prefix, keep_vars)
        for name, child in present(self._modules):
            child.state_dict(destination=destination, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        for hook in list(self._state_dict_hooks.values()):
            hook(self, destination, prefix, {"version": self._version})
        return destination

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, tensor in loading.persistent(self).items():
            destination[prefix + name] = tensor if keep_vars else tensor.detach()
        if type(self).get_extra_state is not Module.get_extra_state:
            destination[prefix + _EXTRA_STATE] = self.get_extra_state()

    def get_extra_state(self) -> Any:
        """Override this and `set_extra_state` to keep more than tensors in `state_dict`."""
        raise UnsupportedError(f"{type(self).__name__} has no get_extra_state method")

    def set_extra_state(self, state: Any) -> None:
        """Takes back what `get_extra_state` gave."""
        raise UnsupportedError(f"{type(self).__name__} has no set_extra_state method")

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> loading.IncompatibleKeys:
        """Copies in the values of a `state_dict`, converting their types. If anything does not fit, nothing is
        changed.

        With `strict=False`, names that are missing or unexpected are returned and not refused. With `assign`, the
        state's tensors take the place of the module's, so make the optimizer afterwards.

        >>> nn.Linear(2, 3).load_state_dict({"bias": hy.zeros(3)}, strict=False).missing_keys
        ['weight']
        """
        return loading.load(self, state_dict, strict, assign)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for hook in list(self._load_state_dict_pre_hooks.values()):
            hook(self, state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        expected = loading.load_own(self, state_dict, prefix, local_metadata, error_msgs)
        if type(self).set_extra_state is not Module.set_extra_state:
            expected.append(prefix + _EXTRA_STATE)
            if prefix + _EXTRA_STATE in state_dict:
                self.set_extra_state(state_dict[prefix + _EXTRA_STATE])
        if strict:
            missing_keys += [key for key in expected if key not in state_dict]
            children = tuple(f"{prefix}{name}." for name, _ in present(self._modules))
            ours = (key for key in state_dict if key.startswith(prefix))
            unexpected_keys += [key for key in ours if key not in expected and not key.startswith(children)]

    def to(self, *targets: Any, **options: Any) -> Self:
        """Moves every parameter and buffer, and converts the floating-point ones. Parameters keep their identity."""
        note_effect("moving or converting a module")
        layout = options.pop("memory_format", None)

        def converted(tensor: Tensor) -> Tensor:
            goal = tensor.new_zeros(0, dtype=tensor.dtype if tensor.is_floating_point() else dtypes.float32)
            goal = goal.to(*targets, **options)
            if not goal.is_floating_point():
                raise DTypeError(f"a module converts only to floating-point types, got {goal.dtype}")
            return tensor.to(goal if tensor.is_floating_point() else goal.device)

        self._apply(converted)
        if layout is not None:
            rank = 5 if str(layout).endswith("3d") else 4
            self._apply(lambda tensor: tensor.to(memory_format=layout) if tensor.ndim == rank else tensor)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for child in self.children() if recurse else ():
            child._apply(fn)
        for _, tensor in present(self._parameters):
            for each in (tensor, tensor.grad):
                if each is not None:
                    each.data = fn(each.detach())
        for name, tensor in present(self._buffers):  # whoever else holds one keeps it as it was
            enter(self, self._buffers, name, fn(tensor), Tensor)
        return self

    def cpu(self) -> Self:
        """Moves the parameters and buffers to the CPU."""
        return Module.to(self, "cpu")

    def cuda(self, device: Any = None) -> Self:
        """Refused, as `to("cuda")` is."""
        return Module.to(self, "cuda")

    def type(self, dst_type: Any) -> Self:
        """Converts every parameter and buffer, the integer ones too."""
        note_effect("moving or converting a module")
        return self._apply(lambda tensor: tensor.type(dst_type))

    def share_memory(self) -> Self:
        """Moves the parameters and buffers into memory that processes share, as `Tensor.share_memory_` does."""
        for each in (*self.parameters(), *self.buffers()):
            each.share_memory_()  # type: ignore[attr-defined]
        return self

    def half(self) -> Self:
        """Converts the floating-point parameters and buffers to float16."""
        return Module.to(self, dtypes.float16)

    def bfloat16(self) -> Self:
        """Converts the floating-point parameters and buffers to bfloat16."""
        return Module.to(self, dtypes.bfloat16)

    def float(self) -> Self:
        """Converts the floating-point parameters and buffers to float32."""
        return Module.to(self, dtypes.float32)

    def double(self) -> Self:
        """Converts the floating-point parameters and buffers to float64."""
        return Module.to(self, dtypes.float64)

    def extra_repr(self) -> str:
        """The constructor's arguments that the module kept, where they differ from their defaults."""
        shown = []
        for name, parameter in inspect.signature(type(self).__init__).parameters.items():
            value = (vars(self) | self._parameters).get(name, parameter.default)
            if isinstance(value, int | float | str | tuple) and value != parameter.default:
                shown.append(f"{name}={value!r}")
            elif name == "bias" and value is None:
                shown.append("bias=False")
        return ", ".join(shown)

    def _get_name(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        lines = [f"({name}): {child!r}".replace("\n", "\n  ") for name, child in present(self._modules)]
        if not lines:
            return f"{self._get_name()}({self.extra_repr()})"
        return "\n  ".join([f"{self._get_name()}(", *filter(None, [self.extra_repr()]), *lines]) + "\n)"
