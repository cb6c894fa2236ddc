"""The rarer functions and methods that ask about a tensor, or change the object itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hybrid.core import devices, dispatch, misuse, mutation, tape
from hybrid.core.capture import note_effect
from hybrid.core.devices import DeviceLike
from hybrid.core.stops import active_stops
from hybrid.core.traced_size import as_shape
from hybrid.ir.base.errors import AutogradError, ShapeError, UnsupportedError
from hybrid.ir.base.sizes import minimum, product
from hybrid.ops import creation, gamma_functions, indexing, shapes

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


def numel(input: Tensor) -> Any:
    """The count of elements."""
    return input.numel()


def dim(input: Tensor) -> int:
    """The count of axes."""
    return input.ndim


def detach(input: Tensor) -> Tensor:
    """The same elements, shared, with no history."""
    return input.detach()


def is_floating_point(input: Tensor) -> bool:
    """Whether the elements are floats."""
    return input.dtype.is_floating_point


def is_complex(input: Tensor) -> bool:
    """Whether the elements are complex numbers."""
    return misuse.is_complex(input)


def is_nonzero(input: Tensor) -> bool:
    """Whether the one element is not 0."""
    return bool(input)


def assert_true(condition: Any, message: str) -> None:
    """Python's `assert`, as a function."""
    if not condition:
        raise AssertionError(message)


def relu_(input: Tensor) -> Tensor:
    """`relu`, in place."""
    return input.relu_()


def polygamma(input: Tensor, n: int) -> Tensor:
    """The nth derivative of `digamma`."""
    return gamma_functions.polygamma(n, input)


def is_signed(input: Tensor) -> bool:
    """Whether the type holds negative numbers."""
    return input.dtype.kind in ("int", "float")


def is_same_size(input: Tensor, other: Tensor) -> bool:
    """Whether the shapes are equal."""
    return input.shape == other.shape


def cuda(input: Tensor, device: Any = None, non_blocking: bool = False) -> Tensor:
    """Raises the error that the device "cuda" does."""
    return input.to("cuda")


def get_device(input: Tensor) -> int:
    """-1 on the CPU, and 0 on the GPU."""
    return -1 if input.device == devices.CPU else 0


def pin_memory(input: Tensor) -> Tensor:
    """The tensor itself: no transfer gains from pinned memory."""
    return input


def is_pinned(input: Tensor) -> bool:
    """False: see `pin_memory`."""
    return False


def data_ptr(input: Tensor) -> int:
    """The address of the first element, by which scripts tell whether tensors share memory."""
    note_effect("reading a tensor's address")
    array = dispatch.shared_array(input)
    if not dispatch.revealed(input, lambda x: dispatch.on_host(x) and dispatch.window_of(x) is not None, ""):
        raise UnsupportedError("data_ptr: this tensor's elements have no address on the host")
    return int(array.ctypes.data)


def new(input: Tensor, *data: Any, device: DeviceLike = None) -> Tensor:
    """A tensor of this one's type and device, from sizes or from one sequence of elements."""
    return creation.typed(data, input.dtype, device or input.device)


def new_empty(input: Tensor, *size: Any, **options: Any) -> Tensor:
    """`empty`, with this tensor's type and device."""
    return input.new_zeros(*size, **options)


def detach_(input: Tensor) -> Tensor:
    """Makes the tensor a leaf that requires no gradient."""
    if input._base is not None and input.requires_grad:
        raise AutogradError("a view cannot be detached in place; use detach()")
    input._record = input._base = None
    if stops := active_stops():
        stops.note_detached(input)
    return input


def fill_diagonal_(input: Tensor, fill_value: Any, wrap: bool = False) -> Tensor:
    """Fills the main diagonal. With `wrap`, that of a tall matrix starts again one row below its end."""
    shape = input._type.shape
    if len(shape) < 2 or (len(shape) > 2 and len(set(shape)) > 1):
        raise ShapeError(f"fill_diagonal_: expected a matrix, or axes of one size, got shape {list(shape)}")
    first, *others = (indexing.positions(shape, axis) for axis in range(len(shape)))
    first = first % (shape[1] + 1) if wrap else first
    chosen = first == others[0]
    for other in others[1:]:
        chosen = chosen & (first == other)
    return input.masked_fill_(chosen.to(input.device), fill_value)


def _become(name: str, x: Tensor, other: Tensor) -> Tensor:
    """Earlier views of `x` still share its elements, but `storage.route` refuses them a gradient."""
    if x.requires_grad and (x.is_leaf == tape.grad_mode.get() or (x.is_leaf and x.grad is not None)):
        raise AutogradError(f"{name}_ cannot change the shape of this tensor, which requires a gradient; use {name}")
    base, history = x._base if other._storage is x._storage else None, x._record if x.is_leaf else other._record
    x.data = other
    x._base = base
    mutation.set_history(x, history)
    return x


def squeeze_(input: Tensor, dim: Any = None) -> Tensor:
    """`squeeze`, in place."""
    return _become("squeeze", input, shapes.squeeze(input, dim))


def unsqueeze_(input: Tensor, dim: int) -> Tensor:
    """`unsqueeze`, in place."""
    return _become("unsqueeze", input, shapes.unsqueeze(input, dim))


def transpose_(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """`transpose`, in place."""
    return _become("transpose", input, shapes.transpose(input, dim0, dim1))


def t_(input: Tensor) -> Tensor:
    """`t`, in place."""
    return _become("t", input, shapes.t(input))


def resize_(input: Tensor, *sizes: Any) -> Tensor:
    """Gives a contiguous tensor a new shape. It keeps its first elements, and any more are 0."""
    shape = as_shape(sizes)
    if shape == input._type.shape:
        return input
    if not input.is_contiguous():
        raise UnsupportedError("resize_ takes a contiguous tensor")
    count = minimum(product(shape), input._type.numel)
    kept = shapes.strided(input.flatten(), 0, 0, count)
    grown = kept if count == product(shape) else shapes.cat([kept, input.new_zeros(product(shape) - count)])
    return _become("resize", input, shapes.view(grown, shape))


def resize_as_(input: Tensor, tensor: Tensor) -> Tensor:
    """`resize_` to another tensor's shape."""
    return resize_(input, tensor._type.shape)


def resize(input: Tensor, *sizes: Any) -> Tensor:
    """An older name of `reshape`."""
    return shapes.reshape(input, *sizes)


def fill(input: Tensor, value: Any) -> Tensor:
    """A tensor like the input, with one value throughout."""
    return input.clone().fill_(value)


def apply_(input: Tensor, callable: Callable[[Any], Any]) -> Tensor:
    """Replaces each element with what a Python function gives for it."""
    results = [callable(each) for each in input.numpy().ravel().tolist()]
    return input.copy_(input.new_tensor(results).view(input._type.shape))


def typename(obj: Any) -> str:
    """A tensor's `type()`, or the name of any other value's class."""
    return obj.type() if dispatch.is_tensor(obj) else type(obj).__qualname__


def record_stream(input: Tensor, stream: Any) -> None:
    """Changes nothing, since operations run one at a time."""
