"""The tensors that become members of a module when they are assigned to it."""

from __future__ import annotations

from typing import Any

from hybrid.complex_numbers.pairs import ComplexTensor, view_as_real
from hybrid.ir.base.errors import ArgumentError
from hybrid.ops import creation
from hybrid.tensors import Tensor

__all__ = ["Buffer", "Parameter"]


def _elements(name: str, data: Tensor | None) -> Tensor:
    if data is not None and not isinstance(data, Tensor):
        raise ArgumentError(f"{name}: expected a tensor, got {type(data).__name__}")
    return creation.zeros(0) if data is None else data


class Parameter(Tensor):
    """A tensor that a module trains. It shares the memory of `data`, and takes attributes of any name.

    >>> model = nn.Module()
    >>> model.scale = nn.Parameter(hy.ones(3))
    >>> list(model.state_dict())
    ['scale']
    """

    def __new__(cls, data: Any = None, requires_grad: bool = True, *args: Any, **options: Any) -> Any:
        if isinstance(data, ComplexTensor):
            return ComplexParameter(Parameter(view_as_real(data).detach().clone(), requires_grad))
        return super().__new__(cls)

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        self._adopt(_elements("Parameter", data))
        self.requires_grad_(requires_grad)

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), vars(self)

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class ComplexParameter(ComplexTensor):
    """A module trains and saves its `parts`: a real parameter with a last axis of size 2."""

    parts: Parameter

    def __init__(self, parts: Parameter) -> None:
        vars(self).update(real=parts[..., 0], imag=parts[..., 1], parts=parts)


class Buffer(Tensor):
    """State that a module keeps but does not train. Assigning it does what `register_buffer` does."""

    __slots__ = ("persistent",)

    def __init__(self, data: Tensor | None = None, *, persistent: bool = True) -> None:
        self._adopt(_elements("Buffer", data))
        self.persistent = persistent
