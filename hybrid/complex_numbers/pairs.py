"""The complex tensor, its two types, and the ways between it and real tensors."""

from __future__ import annotations

import builtins
import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from hybrid.core import dispatch
from hybrid.ir.base.dtypes import Array, DType, float32, float64
from hybrid.ir.base.errors import DTypeError, ShapeError, UnsupportedError
from hybrid.ops import creation, shapes
from hybrid.ops.promotion import get_default_dtype

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

_OF_THE_REAL_PART = ("device", "dim", "is_cuda", "is_sparse", "ndim", "numel", "shape", "size")


@dataclasses.dataclass(frozen=True, repr=False)
class ComplexType:
    """The type of complex numbers whose two parts have the type `part`."""

    part: DType

    is_complex, is_floating_point, kind = True, False, "c"  # as NumPy's

    def __repr__(self) -> str:
        return f"hybrid.complex{16 * self.part.itemsize}"


complex64, complex128 = ComplexType(float32), ComplexType(float64)
cfloat, cdouble = complex64, complex128


@dataclasses.dataclass(frozen=True, eq=False, repr=False)  # as a record, it can be an argument of a compiled step
class ComplexTensor:
    """Two real tensors of one shape. `hybrid.complex`, `polar`, `view_as_complex` and `hybrid.fft` make one."""

    real: Tensor
    imag: Tensor

    __array_ufunc__ = None

    def __post_init__(self) -> None:
        if self.real.dtype not in (float32, float64) or self.imag.dtype is not self.real.dtype:
            raise DTypeError(
                f"expected two parts of float32 or of float64, got {self.real.dtype} and {self.imag.dtype}"
            )

    def __getattr__(self, name: str) -> Any:
        if name not in _OF_THE_REAL_PART:
            raise AttributeError(f"a complex tensor has no {name!r}; use view_as_real, or its real and imag")
        return getattr(self.real, name)

    def each(self, function: Callable[[Tensor], Tensor]) -> ComplexTensor:
        """A linear function with real coefficients, which acts on each part alone."""
        return ComplexTensor(function(self.real), function(self.imag))

    @property
    def dtype(self) -> ComplexType:
        return complex64 if self.real.dtype is float32 else complex128

    @property
    def requires_grad(self) -> bool:
        return self.real.requires_grad or self.imag.requires_grad

    data, T = property(lambda z: z.each(lambda x: x.data)), property(lambda z: z.each(lambda x: x.T))
    mT, mH, H = property(lambda z: z.transpose(-2, -1)), property(lambda z: z.mT.conj()), property(lambda z: z.T.conj())

    def __len__(self) -> int:
        return len(self.real)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __iter__(self) -> Iterator[ComplexTensor]:
        return map(ComplexTensor, self.real, self.imag)

    def __getitem__(self, key: Any) -> ComplexTensor:
        return self.each(lambda x: x[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        value = as_complex(value, self.dtype).clone()  # its parts may be this tensor's own, swapped
        self.real[key], self.imag[key] = value.real, value.imag

    def copy_(self, src: Any) -> ComplexTensor:
        self[...] = src
        return self

    def numpy(self, *, force: bool = False) -> Array:
        """A copy, which is read-only, since a write would not reach the tensor."""
        array = np.empty(self.shape, np.complex64 if self.real.dtype is float32 else np.complex128)
        array.real, array.imag = self.real.numpy(force=force), self.imag.numpy(force=force)
        array.flags.writeable = False
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype)

    def tolist(self) -> Any:
        return self.numpy(force=True).tolist()

    def item(self) -> builtins.complex:
        return builtins.complex(self.real.item(), self.imag.item())

    def __repr__(self) -> str:
        return f"complex({self.real!r}, {self.imag!r})"


def as_complex(value: Any, like: ComplexType | None = None) -> ComplexTensor:
    """A tensor, an array or a number as a complex tensor. Integers, numbers and lists take the type `like`."""
    if isinstance(value, ComplexTensor):
        return value
    dtype = get_default_dtype() if like is None else like.part
    if dispatch.is_tensor(value):
        real = value if value.dtype in (float32, float64) else value.to(dtype)
        return ComplexTensor(real, creation.zeros_like(real))
    if isinstance(value, int | float | builtins.complex):
        return ComplexTensor(*(dispatch.scalar_tensor(float(part), dtype) for part in (value.real, value.imag)))
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise DTypeError(f"expected a tensor or numbers, got {type(value).__name__}")
    keeps_type = isinstance(value, np.ndarray) and array.dtype.kind in "fc"
    return ComplexTensor(*(creation.tensor(x, dtype=None if keeps_type else dtype) for x in (array.real, array.imag)))


def complex(real: Tensor, imag: Tensor) -> ComplexTensor:
    """The complex numbers with these parts, which broadcast against each other.

    >>> hy.complex(hy.tensor([3.0]), hy.tensor([4.0])).abs()
    tensor([5.])
    """
    return ComplexTensor(*(each.clone() for each in shapes.broadcast_tensors(real, imag)))


def polar(abs: Tensor, angle: Tensor) -> ComplexTensor:
    """The complex numbers with these magnitudes, and these angles in radians."""
    return ComplexTensor(abs * angle.cos(), abs * angle.sin())


def view_as_complex(input: Tensor) -> ComplexTensor:
    """A view in which a last axis of size 2 holds the real and the imaginary part."""
    if input._type.shape[-1:] != (2,):
        raise ShapeError(f"view_as_complex: expected a last axis of size 2, got shape {list(input.shape)}")
    return ComplexTensor(input[..., 0], input[..., 1])


def view_as_real(input: ComplexTensor) -> Tensor:
    """The two parts along a new last axis, as a copy that refuses writes."""
    if not isinstance(input, ComplexTensor):
        raise DTypeError(
            f"view_as_real: expected a complex tensor, got {getattr(input, 'dtype', type(input).__name__)}"
        )
    return shapes.read_only(shapes.stack([input.real, input.imag], -1))


def imag(input: ComplexTensor) -> Tensor:
    """The imaginary parts of a complex tensor, as a view."""
    return input.imag


def refuse_gradient(requires_grad: bool) -> None:
    if requires_grad:
        raise UnsupportedError(
            "a complex tensor has no grad of its own; make it an nn.Parameter, or view_as_complex of a real tensor"
        )
