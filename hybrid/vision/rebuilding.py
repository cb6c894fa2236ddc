"""A PyTorch model as a tree of our modules. Its own classes keep their code, in which `torch` then means hybrid."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, cast

import torch

import hybrid
from hybrid.ir.base.errors import UnsupportedError
from hybrid.nn.module import Module
from hybrid.nn.parameter import Parameter
from hybrid.utils.nests import from_pytorch
from hybrid.vision.calls import pass_on_seed

_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training"}
_CONTAINERS = (torch.nn.Module, torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict)


def _package(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _namesake(owner: Any, path: list[str]) -> Any:
    try:
        return functools.reduce(getattr, path, owner)
    except AttributeError:
        raise UnsupportedError(f"the model uses PyTorch's {'.'.join(path)}, which hybrid lacks") from None


class _Globals(dict[str, Any]):
    """Another function's globals, each translated when it is first used."""

    def __init__(self, original: dict[str, Any]) -> None:
        super().__init__(__name__=original["__name__"], __file__=original.get("__file__"))
        self._original = original

    def __missing__(self, name: str) -> Any:
        value = self._original[name]
        self[name] = value if name == "_log_api_usage_once" else _translated(value, self["__name__"].partition(".")[0])
        return self[name]


def _translated(value: Any, package: str) -> Any:
    """What stands for a value that the code of `package` refers to."""
    if isinstance(value, types.ModuleType):
        top, *path = value.__name__.split(".")
        return _namesake(hybrid, path) if top == "torch" else value
    if isinstance(value, type) and issubclass(value, torch.nn.Module):
        return _class(cast(Any, value))
    if callable(value) and _package(value) == "torch":
        functional = value.__module__ in ("torch.nn.functional", "torch._C._nn")
        return _namesake(hybrid, [*(["nn", "functional"] if functional else []), value.__name__])
    return _function(value, {}) if isinstance(value, types.FunctionType) and _package(value) == package else value


def _function(original: types.FunctionType, cells: dict[str, types.CellType]) -> types.FunctionType:
    code, closure = original.__code__, original.__closure__ or ()
    closure = tuple(cells.get(name, cell) for name, cell in zip(code.co_freevars, closure, strict=True))
    twin = types.FunctionType(code, _Globals(original.__globals__), None, original.__defaults__, closure)
    twin.__kwdefaults__ = original.__kwdefaults__
    return twin


@functools.cache
def _class(kind: type) -> Any:
    if _package(kind) == "torch":
        return _namesake(hybrid, ["nn", kind.__name__])
    cell = types.CellType()  # what `super()` reads
    members = {
        name: _function(each, {"__class__": cell}) if isinstance(each, types.FunctionType) else each
        for name, each in vars(kind).items()
        if name not in ("__dict__", "__weakref__")
    }
    cell.cell_contents = type(kind.__name__, tuple(map(_class, kind.__bases__)), members)
    return cell.cell_contents


def _settings(layer: torch.nn.Module, kind: type) -> dict[str, Any]:
    """The arguments, other than defaults, that one of PyTorch's layers was made with. It keeps them by name."""
    settings = {}
    for name, parameter in inspect.signature(kind).parameters.items():
        value = getattr(layer, name, parameter.default)
        value = value is not None and value is not False if name == "bias" else value
        if value != parameter.default:
            settings[name] = value
    return settings


def rebuilt(model: torch.nn.Module) -> Module:
    """The model as one of ours, with the same names, on the same memory."""

    @functools.cache  # what is shared stays so
    def tensor(original: torch.Tensor) -> Any:
        ours = from_pytorch(original)
        return Parameter(ours, original.requires_grad) if isinstance(original, torch.nn.Parameter) else ours

    @functools.cache
    def module(original: torch.nn.Module) -> Module:
        kind: Any = type(original)
        base: Any = next(each for each in kind.__mro__ if _package(each) == "torch")
        base = torch.nn.Linear if issubclass(base, torch.nn.Linear) else base
        ours: Module = _class(base)(**{} if base in _CONTAINERS else _settings(original, base))
        if _package(kind) != "torch":
            ours.__class__ = _class(kind)
            for name in vars(original).keys() - _BOOKKEEPING - vars(ours).keys():
                setattr(ours, name, _translated(from_pytorch(getattr(original, name)), _package(kind)))
        ours.training = original.training
        for name, child in original._modules.items():
            ours.add_module(name, None if child is None else module(child))
        for name, each in original._parameters.items():
            ours.register_parameter(name, None if each is None else tensor(each))
        for name, buffer in original._buffers.items():
            persistent = name not in original._non_persistent_buffers_set
            ours.register_buffer(name, None if buffer is None else tensor(buffer), persistent)
        return ours

    return module(model)


def building_ours(builder: Callable[..., torch.nn.Module]) -> Callable[..., Module]:
    @functools.wraps(builder)
    def build(*args: Any, **options: Any) -> Module:
        pass_on_seed()
        return rebuilt(builder(*args, **options))

    return build
