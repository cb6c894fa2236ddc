"""How a module's attributes form a tree of parameters, buffers and other modules, and the walks over it."""

from __future__ import annotations

import importlib
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from hybrid.complex_numbers.pairs import ComplexTensor, view_as_complex, view_as_real
from hybrid.ir.base.errors import ArgumentError
from hybrid.nn.parameter import Buffer, ComplexParameter, Parameter
from hybrid.tensors import Tensor

if TYPE_CHECKING:
    from hybrid.nn.module import Module

TABLES = ("_parameters", "_buffers", "_modules")
ORDER = "_Module__order"  # saved modules have it under this name
_COMPLEX = "_Module__complex"  # the names of the members that hold the parts of complex numbers
_Member = TypeVar("_Member")


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _noun(kind: type) -> str:
    return "Module" if kind is ModuleTree else kind.__name__


def _at(root: ModuleTree, path: str, kind: type[_Member]) -> _Member:
    found = operator.attrgetter(path)(root)
    if not isinstance(found, kind):
        raise AttributeError(f"{path!r} is not a {_noun(kind)}")
    return found


def _refuse_pytorch(name: str, value: object) -> None:
    torch_nn = sys.modules.get("torch.nn")
    if isinstance(value, (getattr(torch_nn, "Module", ()), getattr(torch_nn, "Parameter", ()))):
        raise ArgumentError(
            f"{name!r} is PyTorch's {type(value).__name__}, which would be neither trained nor saved; "
            "build it from hybrid.nn"
        )


def _adopted(value: Any) -> Any:
    """A complex tensor as its parts, and a layer of einops for PyTorch as ours."""
    if isinstance(value, ComplexTensor):
        return value.parts if isinstance(value, ComplexParameter) else view_as_real(value).clone()
    if _is_einops_layer(value):
        texts = [getattr(value, name) for name in ("pattern", "reduction") if hasattr(value, name)]
        return getattr(importlib.import_module("hybrid.einops.layers.torch"), type(value).__name__)(
            *texts, **value.axes_lengths
        )
    return value


def _is_einops_layer(value: object) -> bool:
    return type(value).__module__ == "einops.layers.torch" and type(value).__name__ in ("Rearrange", "Reduce")


def enter(module: ModuleTree, table: dict[str, Any], name: str, value: object, kind: type) -> None:
    """Makes `value` a member of the module, in one of its three tables."""
    if not isinstance(name, str) or not name or "." in name:
        raise ArgumentError(f"expected a name without dots, got {name!r}")
    value, is_complex = _adopted(value), isinstance(value, ComplexTensor)
    if value is not None and not isinstance(value, kind):
        _refuse_pytorch(name, value)
        raise ArgumentError(f"{name}: expected a {_noun(kind)} or None, got {type(value).__name__}")
    if name not in table:
        if hasattr(type(module), name) or any(name in getattr(module, other) for other in TABLES):
            raise ArgumentError(f"{type(module).__name__} already has an attribute {name!r}")
        vars(module).pop(name, None)
    table[name] = value
    vars(module)[ORDER][name] = None
    if is_complex or _COMPLEX in vars(module):
        others = tuple(each for each in vars(module).get(_COMPLEX, ()) if each != name)
        vars(module)[_COMPLEX] = (*others, name) if is_complex else others
    if hasattr(type(module), name) and not isinstance(getattr(type(module), name), property):
        object.__setattr__(module, name, value)  # or the class's default would hide it


def in_order_of_assignment(module: Module) -> list[tuple[str, Any]]:
    """The module's own parameters and children."""
    members = module._parameters | module._modules
    return [(name, members[name]) for name in vars(module)[ORDER] | members if members.get(name) is not None]


class ModuleTree:
    """The part of `Module` that holds its members. It has no other subclass."""

    _parameters: dict[str, Any]
    _buffers: dict[str, Any]
    _modules: dict[str, Any]
    _non_persistent_buffers_set: set[str]

    def __getattr__(self, name: str) -> Any:
        own = self.__dict__
        for table in TABLES:
            if name in own.get(table, ()):
                member = own[table][name]
                return member if name not in own.get(_COMPLEX, ()) else view_as_complex(member)
        return object.__getattribute__(self, name)  # raises the true cause, even from inside a property

    def __setattr__(self, name: str, value: Any) -> None:
        default = getattr(type(self), name, None)
        if isinstance(default, property) and default.fset:
            object.__setattr__(self, name, value)
        elif isinstance(value, Parameter | ComplexParameter) or name in self._parameters:
            if isinstance(value, Parameter | ComplexParameter):
                self.__make_room(name, self._parameters)
            self.register_parameter(name, cast(Parameter, value))
        elif isinstance(value, ModuleTree) or name in self._modules or _is_einops_layer(value):
            self.__make_room(name, self._modules)
            enter(self, self._modules, name, value, ModuleTree)
        elif isinstance(value, Buffer):
            self.__make_room(name, self._buffers)
            self.register_buffer(name, value.detach(), getattr(value, "persistent", True))
        elif name in self._buffers:
            enter(self, self._buffers, name, value, Tensor)
        else:
            _refuse_pytorch(name, value)
            object.__setattr__(self, name, value)

    def __make_room(self, name: str, table: dict[str, Any]) -> None:
        if name not in table:
            self.__forget(name)
        if hasattr(type(self), name):
            table.setdefault(name, None)
        vars(self).pop(name, None)

    def __forget(self, name: str) -> None:
        for table in (*TABLES, ORDER):
            vars(self)[table].pop(name, None)
        self._non_persistent_buffers_set.discard(name)

    def __delattr__(self, name: str) -> None:
        if name in vars(self) or not any(name in vars(self)[table] for table in TABLES):
            object.__delattr__(self, name)
        self.__forget(name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(name for table in TABLES for name in vars(self)[table] if name.isidentifier())]

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Adds a parameter. None keeps a place in the order."""
        enter(self, self._parameters, name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Adds a tensor that is kept but not trained, such as a running mean. Only a persistent one is in
        `state_dict`.
        """
        enter(self, self._buffers, name, tensor, Tensor)
        if persistent:
            self._non_persistent_buffers_set.discard(name)
        else:
            self._non_persistent_buffers_set.add(name)

    def add_module(self, name: str, module: Module | None) -> None:
        """Adds a child. None keeps a place in the order."""
        enter(self, self._modules, name, module, ModuleTree)

    def register_module(self, name: str, module: Module | None) -> None:
        """Another name of `add_module`."""
        self.add_module(name, module)

    def get_submodule(self, target: str) -> Module:
        """The module at a dotted path."""
        return cast("Module", _at(self, target, ModuleTree) if target else self)

    def set_submodule(self, target: str, module: Module, strict: bool = False) -> None:
        """Puts a module at a dotted path. With `strict`, one must be there already."""
        path, _, name = target.rpartition(".")
        if strict or hasattr(self.get_submodule(path), name):
            _at(self, target, ModuleTree)
        self.get_submodule(path).add_module(name, module)

    def get_parameter(self, target: str) -> Parameter:
        """The parameter at a dotted path."""
        return _at(self, target, Parameter)

    def get_buffer(self, target: str) -> Tensor:
        """The buffer at a dotted path."""
        path, _, name = target.rpartition(".")
        if name not in self.get_submodule(path)._buffers:
            raise AttributeError(f"{target!r} is not a buffer")
        return _at(self, target, Tensor)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """Each module directly inside this one, with its name."""
        return _distinct(present(self._modules))

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        """This module and all below it, each with its dotted path, but for those in `memo`."""
        memo = _Identities() if memo is None else memo
        if self not in memo:
            memo.add(module := cast("Module", self))
            yield prefix, module
            for name, child in present(self._modules):
                yield from child.named_modules(memo, _joined(prefix, name), remove_duplicate)
            if not remove_duplicate:
                memo.discard(module)

    def __members(self, table: str, prefix: str, recurse: bool, distinct: bool) -> Iterator[tuple[str, Any]]:
        modules = self.named_modules(prefix=prefix, remove_duplicate=distinct) if recurse else [(prefix, self)]
        pairs = ((_joined(path, name), each) for path, owner in modules for name, each in present(vars(owner)[table]))
        return _distinct(pairs) if distinct else pairs

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Each parameter of this module and of those below it, with its dotted path. A shared one comes once."""
        return self.__members("_parameters", prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Each buffer of this module and of those below it, with its dotted path."""
        return self.__members("_buffers", prefix, recurse, remove_duplicate)

    def children(self) -> Iterator[Module]:
        """Each module directly inside this one."""
        return (module for _, module in self.named_children())

    def modules(self) -> Iterator[Module]:
        """This module and all below it."""
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Each parameter of this module and of those below it, as an optimizer takes them."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Each buffer of this module and of those below it."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Calls `fn` on every module of the tree, children first.

        >>> model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
        >>> _ = model.apply(lambda module: print(type(module).__name__))
        Linear
        ReLU
        Sequential
        """
        for child in self.children():
            child.apply(fn)
        fn(cast("Module", self))
        return self


class _Identities(set[Any]):
    """A set of modules by identity, since one that is a data class has no hash."""

    def __contains__(self, module: object) -> bool:
        return super().__contains__(id(module))

    def add(self, module: object) -> None:
        super().add(id(module))

    def discard(self, module: object) -> None:
        super().discard(id(module))


def present(table: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in table.items() if value is not None]


def _distinct(pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen: set[int] = set()
    for name, value in pairs:
        if id(value) not in seen:
            seen.add(id(value))
            yield name, value
