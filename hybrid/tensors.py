"""The tensor: its shape, its gradient, its conversions and Python's protocols."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import Any, Self

from hybrid import autograd, catalog, numpy_protocols
from hybrid.autograd import hooks
from hybrid.core import devices, dispatch, misuse, mutation, tape
from hybrid.core.capture import active_trace
from hybrid.core.devices import Device, DeviceLike
from hybrid.core.size import Size
from hybrid.core.tensor_base import TensorBase
from hybrid.core.traced_size import for_user
from hybrid.ir.base import dtypes
from hybrid.ir.base.dtypes import Array, DType, as_dtype
from hybrid.ir.base.errors import ArgumentError, AutogradError, DTypeError
from hybrid.ir.base.sizes import Sym
from hybrid.ops import creation, formats, leaving, pointwise, promotion, sampling, shapes
from hybrid.ops.formats import MemoryFormat
from hybrid.tensor_methods import TensorMethods


def _rebuilt(kind: type[Tensor], array: Array, device: str, requires_grad: bool) -> Tensor:
    tensor = object.__new__(kind)
    tensor._adopt(creation.tensor(array, device=device))
    return tensor.requires_grad_(requires_grad)


class Tensor(TensorBase, TensorMethods):
    """An array of any number of axes, which can record what is done to it, to give gradients.

    `hybrid.tensor`, `zeros`, `randn` and their like make one. Most functions of `hybrid` are also its methods,
    and a method whose name ends in an underscore writes in place.

    >>> x = hy.tensor([1.0, 2.0], requires_grad=True)
    >>> (x * x).sum().backward()
    >>> x.grad
    tensor([2., 4.])
    """

    __slots__ = ()
    __array_ufunc__, __array_function__ = numpy_protocols.array_ufunc, numpy_protocols.array_function

    def __init__(self, *data: Any) -> None:
        self._adopt(source := creation.typed(data, promotion.get_default_dtype()))
        self._record = dispatch.record_of(source.view_as(source)) if source.requires_grad else None

    def _adopt(self, other: Tensor) -> None:
        """Starts this object off with the elements of `other`, and no history."""
        self._stand_on(other)
        self._record = self._grad = None

    def _stand_on(self, other: Tensor) -> None:
        self._storage, self._step, self._type, self._viewed = other._storage, other._step, other._type, other._viewed
        self._base = None

    @property
    def shape(self) -> Size:
        """The size of each axis, as a tuple."""
        shape = self._type.shape
        return Size(map(for_user, shape) if Sym in map(type, shape) else shape)

    @property
    def dtype(self) -> DType:
        """The type of the elements, such as `hybrid.float32`."""
        return self._type.dtype

    @property
    def ndim(self) -> int:
        """The count of axes."""
        return len(self._type.shape)

    def dim(self) -> int:
        """The count of axes."""
        return len(self._type.shape)

    def size(self, dim: int | None = None) -> Any:
        """The shape, or the size of one axis."""
        return self.shape if dim is None else for_user(self._type.shape[shapes.axis_of(dim, self.ndim)])

    def numel(self) -> Any:
        """The count of elements."""
        count = math.prod(self._type.shape)
        return count if type(count) is int else for_user(count)

    @property
    def T(self) -> Tensor:
        """A view with the axes in reverse order."""
        return dispatch.apply("permute", self, order=tuple(range(len(self._type.shape) - 1, -1, -1)))

    @property
    def mT(self) -> Tensor:
        """A view with the last two axes swapped."""
        return self.transpose(-2, -1) if self.ndim else self.T

    H, mH = T, mT
    real = property(lambda self: self, doc="The tensor itself. A complex tensor has its real parts here.")

    # Autograd

    @property
    def requires_grad(self) -> bool:
        """Whether operations on this tensor are recorded, so that `backward` can reach it."""
        return dispatch.record_of(self) is not None

    @requires_grad.setter
    def requires_grad(self, required: bool) -> None:
        self.requires_grad_(required)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Sets `requires_grad`, and returns the tensor."""
        if requires_grad == self.requires_grad:
            return self
        if not self.is_leaf:
            raise AutogradError("only a leaf tensor can stop requiring a gradient; use detach()")
        if not self.dtype.is_floating_point:
            raise DTypeError(f"only a floating-point tensor can require a gradient, got {self.dtype}")
        if not hasattr(self, "_leaf"):
            self._leaf = tape.Leaf(self)
        self._record, self._base = self._leaf if requires_grad else None, None
        return self

    @property
    def grad(self) -> Tensor | None:
        """The sum of the gradients that `backward` has given this tensor, or None before the first."""
        trace = active_trace.get()
        return trace.gradient(self) if trace else self._grad

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        if gradient is not None and getattr(gradient, "_type", None) != self._type:
            raise ArgumentError(f"expected None or a {self._type} tensor as the gradient, got {gradient!r}")
        if trace := active_trace.get():
            trace.set_gradient(self, gradient)
        else:
            self._grad = gradient

    @property
    def grad_fn(self) -> tape.Record | None:
        """The recorded operation that made this tensor, or None for a leaf."""
        record = dispatch.record_of(self)
        return None if isinstance(record, tape.Leaf) else record

    @property
    def is_leaf(self) -> bool:
        """Whether no recorded operation made this tensor. `backward` fills in the `grad` of leaves alone."""
        return self.grad_fn is None

    def detach(self) -> Tensor:
        """The same elements, shared, with no history."""
        alias = dispatch.over(self._storage, self._type, self._step)
        alias._viewed = self._viewed
        if (trace := active_trace.get()) and trace.stops:
            trace.stops.note_detached(alias)
        return alias

    @property
    def data(self) -> Tensor:
        """The same elements without history. Assigning to it gives this tensor another's elements."""
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        if not isinstance(other, Tensor):
            raise ArgumentError(f"data: expected a tensor, got {type(other).__name__}")
        if other._storage is self._storage and other._step is self._step:  # as at the end of `x.data -= y`
            return
        if (trace := active_trace.get()) and not trace.made(self._storage):
            trace.rebound.setdefault(self, self.detach())
        for each in (self, other) if trace and trace.stops else ():
            trace.stops.refuse(each, "an assignment to `data`")  # type: ignore[union-attr]
        self._stand_on(other)

    def backward(
        self,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
    ) -> None:
        """Adds this tensor's gradient to the `grad` of each leaf that it was computed from.

        A tensor of several elements needs `gradient`, a weight for each. `retain_graph` allows a second call, and
        `create_graph` gradients of gradients.
        """
        autograd.backward(self, gradient, retain_graph, create_graph, inputs=inputs)

    register_hook, register_post_accumulate_grad_hook = hooks.register_hook, hooks.register_post_accumulate_grad_hook
    retain_grad, retains_grad = hooks.retain_grad, property(hooks.retains_grad)

    # Python's protocols

    numpy, item, tolist, __array__ = leaving.numpy, leaving.item, leaving.tolist, leaving.as_array
    __repr__, __format__ = leaving.described, leaving.formatted
    __copy__, __deepcopy__ = leaving.copied, leaving.deep_copied
    __dlpack__, __dlpack_device__ = leaving.dlpack, leaving.dlpack_device

    def __reduce__(self) -> tuple[Any, ...]:
        """Serves `pickle`: the elements and `requires_grad`, without the history."""
        return _rebuilt, (type(self), self.detach().cpu().numpy(), self.device.type, self.requires_grad)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        if self.dtype.is_floating_point:
            raise DTypeError(f"expected an integer tensor as an index, got {self.dtype}")
        return int(self.item())

    def __len__(self) -> int:
        if not self.ndim:
            raise ArgumentError("a 0-d tensor has no length")
        return operator.index(for_user(self._type.shape[0]))

    def __iter__(self) -> Iterator[Tensor]:
        return iter(shapes.unbind(self) if len(self) else ())

    def __reversed__(self) -> Tensor:
        return shapes.flip(self, 0)

    def __contains__(self, element: Any) -> bool:
        return bool(pointwise.eq(self, element).any())

    # Types and devices

    @property
    def device(self) -> Device:
        """Where the elements are: "cpu" or "gpu"."""
        return devices.device_of(self)

    is_cuda = is_xpu = is_mps = is_meta = is_sparse = is_quantized = is_nested = False
    layout = formats.strided
    is_cpu = property(lambda self: self.device == devices.CPU, doc="Whether the elements are on the CPU.")
    itemsize = property(lambda self: self.dtype.itemsize, doc="The bytes of one element.")
    nbytes = property(lambda self: self.numel() * self.itemsize, doc="The bytes of all the elements.")

    def to(
        self,
        *targets: Any,
        dtype: DType | None = None,
        device: DeviceLike = None,
        memory_format: MemoryFormat | None = None,
        **options: bool,
    ) -> Tensor:
        """Converts to a type, a device, both, or those of another tensor. Copies always block.

        >>> hy.tensor([1.7]).to(hy.int64)
        tensor([1])
        """
        if not options.keys() <= {"copy", "non_blocking"}:
            raise ArgumentError(f"to: expected dtype, device, memory_format, copy or non_blocking, got {[*options]}")
        for target in targets:
            if isinstance(target, Tensor):
                dtype, device = target.dtype, target.device
            elif isinstance(target, str | Device):
                device = target
            elif type(target) is bool:
                options["copy" if "non_blocking" in options else "non_blocking"] = target
            elif target is not None:
                dtype = target
        if dtype is not None and type(dtype) is not DType and misuse.is_complex(dtype):
            return misuse.with_complex("to", self, dtype=getattr(dtype, "dtype", dtype), device=device)  # type: ignore[no-any-return]
        result = self if dtype is None else promotion.converted(self, as_dtype(dtype))
        result = result if device is None else devices.moved(result, device)
        if result is not self:
            return dispatch.laid_out(result, formats.order_for(self, memory_format))
        if options.get("copy") or not (memory_format is None or formats.counts_as(self, memory_format)):
            return self.clone(memory_format=memory_format)
        return self

    def cpu(self) -> Tensor:
        """The tensor on the CPU: itself if it is there, and else a copy."""
        return self.to(devices.CPU)

    def where(self, condition: Tensor, other: Any) -> Tensor:
        """This tensor's elements where the condition is true, and else those of `other`."""
        return pointwise.where(condition, self, other)

    def type_as(self, other: Tensor) -> Tensor:
        """The tensor with another's type and device."""
        return self.to(other)

    def is_floating_point(self) -> bool:
        """Whether the elements are floats."""
        return self.dtype.is_floating_point

    def element_size(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    def new_tensor(self, data: Any, **options: Any) -> Tensor:
        """`hybrid.tensor`, by default with this tensor's type and device."""
        return creation.tensor(data, **creation.like(self, options))

    def new_full(self, size: Any, fill_value: Any, **options: Any) -> Tensor:
        """`hybrid.full`, by default with this tensor's type and device."""
        return creation.full(size, fill_value, **creation.like(self, options))

    def new_zeros(self, *size: Any, **options: Any) -> Tensor:
        """`hybrid.zeros`, by default with this tensor's type and device."""
        return creation.zeros(*size, **creation.like(self, options))

    def new_ones(self, *size: Any, **options: Any) -> Tensor:
        """`hybrid.ones`, by default with this tensor's type and device."""
        return creation.ones(*size, **creation.like(self, options))

    # Writing in place

    def copy_(self, src: Any, non_blocking: bool = False) -> Tensor:
        """Overwrites the elements with those of `src`, which is broadcast and converted to fit."""
        dtype = self._type.dtype
        if type(src) in (int, float) and dtype in (dtypes.float32, dtypes.float64):
            src = dispatch.scalar_tensor(src, dtype)
        return mutation.write(self, src if isinstance(src, Tensor) else creation.as_tensor(src, dtype))

    def fill_(self, value: Any) -> Tensor:
        """Sets every element to `value`."""
        return self.copy_(value)

    def zero_(self) -> Tensor:
        """Sets every element to 0."""
        return self.copy_(0)

    def uniform_(self, a: float = 0.0, b: float = 1.0, *, generator: Any = None) -> Tensor:
        """Fills the tensor with even draws from `a` to below `b`."""
        if dtypes.is_number(a) and dtypes.is_number(b) and a > b:
            raise ArgumentError(f"uniform_: expected a <= b, got {a} and {b}")
        return self.copy_(sampling.rand_like(self, generator=generator) * (b - a) + a)

    def normal_(self, mean: float = 0.0, std: float = 1.0, *, generator: Any = None) -> Tensor:
        """Fills the tensor with normal draws."""
        return self.copy_(sampling.normal(mean, std, self.shape, **creation.like(self, {"generator": generator})))

    def bernoulli_(self, p: float | Tensor = 0.5, *, generator: Any = None) -> Tensor:
        """Sets each element to 1 with the probability `p`, and else to 0."""
        chances = creation.full(self.shape, p, dtype=dtypes.float32, device=self.device)
        return self.copy_(sampling.bernoulli(chances, generator=generator))


misuse.explain_methods(Tensor, "new_tensor", "new_full", "new_zeros", "new_ones")
for _name, _method in catalog.late_methods(Tensor).items():
    setattr(Tensor, _name, _method)
