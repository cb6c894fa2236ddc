"""`compile` without examples, as scripts call `torch.compile`: the model stays itself, and runs compiled where it can.

A compiled step gives no gradient to its caller. So a call that may be followed by `backward` runs on the tape.
"""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, cast

from hybrid.compiler.steps import histories, nests
from hybrid.compiler.steps.jit import CompiledStep, jit
from hybrid.core import dispatch, tape
from hybrid.core.capture import active_trace
from hybrid.nn.module import Module

MAX_PROGRAMS = 8  # past these, compiling for ever new shapes would cost more than it saves
_CHAINED = ("train", "eval", "to", "cpu", "cuda", "half", "bfloat16", "float", "double", "apply", "requires_grad_")


class CompiledFunction:
    """`step` is the function under `jit`, with its `programs` and `reasons`."""

    def __init__(self, function: Callable[..., Any], settings: dict[str, Any]) -> None:
        functools.update_wrapper(self, getattr(function, "forward", function), updated=())
        self._function, self._settings = function, settings
        self.step: CompiledStep = jit(function, **settings)
        self._is_whole_step: bool | None = None  # until its first call with gradients

    def __call__(self, *args: Any, **options: Any) -> Any:
        if active_trace.get() or len(self.step.programs) >= MAX_PROGRAMS:
            return self._function(*args, **options)
        if not tape.grad_mode.get() or self._is_whole_step:
            return self.step(*args, **options)
        returned = self._function(*args, **options)
        if self._is_whole_step is None:
            records = [record for x in nests.leaves(returned) if dispatch.is_tensor(x) and (record := x.grad_fn)]
            self._is_whole_step = bool(records) and all(map(histories.is_used_up, records))
        return returned

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledFunction, (self._function, self._settings)


class CompiledModule(Module):
    """Stands for `_orig_mod`: all its attributes but `forward` are that module's own."""

    __slots__ = ("_orig_mod", "forward")

    def __new__(cls, *args: Any) -> CompiledModule:
        return object.__new__(cls)  # without tables of its own

    def __init__(self, module: Any, settings: dict[str, Any]) -> None:
        object.__setattr__(self, "_orig_mod", module)
        object.__setattr__(self, "forward", CompiledFunction(module, settings))

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.forward(*args, **options)

    def __getattribute__(self, name: str) -> Any:
        if name in CompiledModule.__slots__ or (name.startswith("__") and name != "__dict__"):
            return object.__getattribute__(self, name)
        found = getattr(self._orig_mod, name)
        if name not in _CHAINED:
            return found
        return lambda *args, **options: self if (result := found(*args, **options)) is self._orig_mod else result

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._orig_mod, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._orig_mod, name)

    def __getitem__(self, key: Any) -> Any:
        return self._orig_mod[key]

    def __iter__(self) -> Iterator[Any]:
        yield from self._orig_mod

    def __len__(self) -> int:
        return len(self._orig_mod)

    def __bool__(self) -> bool:
        return bool(self._orig_mod)

    def __copy__(self) -> CompiledModule:
        return CompiledModule(copy.copy(self._orig_mod), cast(CompiledFunction, self.forward)._settings)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledModule, (self._orig_mod, cast(CompiledFunction, self.forward)._settings)

    def __repr__(self) -> str:
        return f"CompiledModule({self._orig_mod!r})"
