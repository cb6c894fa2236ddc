"""The one place where operations run: on NumPy, on the GPU or into the active trace, and onto the tape."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from hybrid.core import gpu_tensors, layout, tape
from hybrid.core.capture import Trace, active_trace, outside_trace, settled, unknown
from hybrid.core.storage import Order, Storage, ViewStep, route, shortened, steps_between
from hybrid.core.tensor_base import is_tensor as is_tensor
from hybrid.core.tensor_base import over as over
from hybrid.ir.base.dtypes import DTYPES, Array, DType, Number, as_dtype, scalar_array
from hybrid.ir.base.errors import ArgumentError
from hybrid.ir.base.sizes import Sym
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.builder import infer
from hybrid.ir.graph.composites import body_of
from hybrid.ir.graph.interpreter import run_operation, walk
from hybrid.ir.graph.nodes import Node
from hybrid.ir.graph.recipes import QUIET, Call, call_for
from hybrid.ir.ops.primitives import OPERATIONS
from hybrid.runtime.cpu.recycling import recycled_empty
from hybrid.runtime.gpu.resident import Resident

if TYPE_CHECKING:
    from hybrid.core.traced_size import TracedSize
    from hybrid.tensors import Tensor

Scalar: TypeAlias = "Number | Sym | TracedSize"
Value = TypeVar("Value")

_WORTH_RECYCLING = 1 << 18  # bytes; the system would give such a result fresh pages, which are slow to touch
_HELD_BY_ALL = 1 << 15  # no signed type of two bytes or more overflows below this
_SIGNED_SCALARS = {each: TensorType(each, ()) for each in DTYPES.values() if each.itemsize > 1 and each.kind != "uint"}


def from_array(array: Array) -> Tensor:
    """A tensor that shares the array's memory. In a trace it is a constant, so the array must stay as it is."""
    if trace := active_trace.get():
        node = trace.emit("constant", (), {"value": array})
        return over(Storage(node, node.type, trace, not array.ndim), node.type)
    array_type = type_for(array.dtype, array.shape)
    return over(Storage(array, array_type, None, not array.ndim), array_type)


@lru_cache(maxsize=1024)
def type_for(dtype: np.dtype[Any], shape: tuple[int, ...]) -> TensorType:
    return TensorType(as_dtype(dtype), shape)


def from_node(node: Node) -> Tensor:
    return over(Storage(node, node.type, active_trace.get()), node.type)


def fed(source: Callable[[], Array], type: TensorType, what: str, undo: Callable[[], None]) -> Tensor:
    """The array that `source` gives: called now, or before each run of the step that is being traced."""
    trace = active_trace.get()
    return from_node(trace.feed(source, type, what, undo)) if trace else from_array(source())


def checked(x: Tensor, valid: Tensor, message: str) -> Tensor:
    """`x`, if `valid` is true throughout. A compiled program finds out as it runs, and raises an IndexError."""
    fine = valid.all()
    if known_array(fine) is None:
        return apply("where", apply("bounded", (~fine).long(), limit=1) == 0, x, scalar_tensor(0, x.dtype))
    if not fine:
        raise ArgumentError(message)
    return x


def scalar_tensor(value: Scalar, dtype: DType) -> Tensor:
    """A number, a size, or a number that a user made of dynamic sizes."""
    is_modest = type(value) in (int, float) and -_HELD_BY_ALL < value < _HELD_BY_ALL  # type: ignore[operator]
    if is_modest and (scalar_type := _SIGNED_SCALARS.get(dtype)) and not active_trace.get():
        return over(Storage(np.array(value, dtype.numpy), scalar_type, None, True), scalar_type)
    size: Tensor | None = apply("size", value=value) if isinstance(value, Sym) else getattr(value, "_tensor", None)
    if size is None:
        return from_array(scalar_array(value, dtype))  # type: ignore[arg-type]
    return size if dtype is size.dtype else apply("cast", size, dtype=dtype)


def value_of(tensor: Tensor) -> Any:
    """The tensor's present value: a node while a trace is active, and otherwise an array."""
    storage, trace = tensor._storage, active_trace.get()
    if trace:
        return trace.stops.read(tensor, _node_of(tensor, trace)) if trace.stops else _node_of(tensor, trace)
    root = storage.data if storage.owner is None else settled(storage)
    if tensor._step is None:
        return root
    viewed = tensor._viewed
    if (
        viewed is None
        or viewed[0] is not root
        or ((viewed[1] != storage.version or storage.shared) and not _is_window(viewed[2], root))
    ):
        viewed = tensor._viewed = (root, storage.version, _stepped(root, None, tensor._step))
    return viewed[2]


def _node_of(tensor: Tensor, trace: Trace) -> Any:
    storage, (root, start) = tensor._storage, trace.root(tensor)
    for doubt in storage.doubts:
        doubt.settle()
    if tensor._step is start:
        return root
    viewed, stamp = tensor._viewed, storage.version + trace.epoch
    if viewed is None or viewed[0] is not root or viewed[1] != stamp:
        viewed = tensor._viewed = (root, stamp, _stepped(root, start, tensor._step))
    return viewed[2]


def _stepped(value: Any, first: ViewStep | None, last: ViewStep | None) -> Any:
    for step in steps_between(first, last):
        value = _execute(step.op, [value, *map(value_of, step.indices)], step.attrs)
    return value


def _is_window(view: Any, root: Any) -> bool:
    """Whether a view shows later writes by itself, and is not the copy that some reshapes need."""
    return type(view) is np.ndarray and (view.size == 0 or np.may_share_memory(view, root))


def window_of(tensor: Tensor) -> Array | None:
    """A host array through which the tensor can be written, if its layout allows one."""
    if not _is_window(value_of(tensor), tensor._storage.data):
        tensor._storage.arrange()
    view = value_of(tensor)
    return view if _is_window(view, tensor._storage.data) else None


def shared_array(tensor: Tensor) -> Array:
    """The elements for use outside: in the tensor's own memory, or else read-only, so that no write is lost."""
    if (trace := active_trace.get()) and not trace.inference:
        return revealed(tensor, shared_array, "")
    if on_host(tensor):
        tensor._storage.arrange()
        if (window := window_of(tensor)) is not None:
            return tensor._storage.lend(window)
    array = array_of(tensor).view()
    array.flags.writeable = False
    return array


def known_array(tensor: Tensor) -> Array | None:
    """The tensor's elements, or None if they depend on the inputs of the active trace."""
    value, trace = value_of(tensor), active_trace.get()
    return trace.constant_value(value) if trace else gpu_tensors.host_copy(value) if type(value) is Resident else value


def array_of(tensor: Tensor, refusal: str = unknown("this tensor's value")) -> Array:
    """The tensor's elements. A step computes them, and a trace for inference has to refuse."""
    array = known_array(tensor)
    return revealed(tensor, array_of, refusal) if array is None else array


def revealed(tensor: Tensor, read: Callable[[Tensor], Value], refusal: str) -> Value:
    """`read(tensor)` as in eager mode, once the active trace has caught up with the tensor."""
    if trace := active_trace.get():
        trace.reveal(tensor._storage, refusal)
    with outside_trace():
        return read(tensor)


def _execute(op: str, values: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    if trace := active_trace.get():
        return trace.emit(op, tuple(values), attrs)
    return gpu_tensors.view(op, values[0], attrs) if type(values[0]) is Resident else run_operation(op, values, attrs)


def apply(op: str, *operands: Tensor, **attrs: Any) -> Tensor:
    """Runs one primitive or composite. A view's result shares its operand's storage."""
    kind, trace, recording = OPERATIONS[op].kind, active_trace.get(), tape.grad_mode.get()
    parents = [x._record if x._base is None else record_of(x) for x in operands] if recording else ()
    recorded = recording and any(parents)
    if recorded and kind == "composite" and op not in tape.READS:
        return apply_body(op, *operands, **attrs)
    # One loop with few calls, since it is most of what a small operation costs.
    values, types, placeless, on_gpu, turned = [], [], True, False, False
    for operand in operands:
        storage, step = operand._storage, operand._step
        value = storage.data if step is None and trace is None and storage.owner is None else value_of(operand)
        values.append(value)
        types.append(operand._type)
        placeless = placeless and storage.placeless
        on_gpu = on_gpu or type(value) is Resident
        turned = turned or storage.order is not None or (step is not None and step.turned)
    if trace:
        value = trace.emit(op, tuple(values), attrs)
        result_type = value.type
    elif on_gpu:
        value = gpu_tensors.run(op, operands, values, attrs, result_type := _eager_type(op, *types, **attrs))
    else:
        result_type, call = _prepared(op, *types, **attrs)
        value = call(*values) if kind == "view" else QUIET.copy().run(call, *values)
        if not result_type.shape:
            value = np.asarray(value)
    if kind == "view":
        result = _view(operands[0], ViewStep(operands[0]._step, op, attrs, types[0]), result_type, value)
    else:
        result = over(Storage(value, result_type, trace, placeless), result_type)
        if turned and kind == "pointwise" and len(result_type.shape) > 1:
            result._storage.order = layout.preserved(operands[0]) if op == "cast" else layout.elementwise(*operands)
    if recorded and result_type.dtype.kind == "float":
        result._record = tape.record(op, operands, tuple(types), parents, attrs, result)
    return result


def record_of(tensor: Tensor) -> tape.Record | None:
    """The tensor's record. A view's is made anew after a write gave its base another history."""
    if tensor._base is not None and tensor._base[0]._record is not tensor._base[1]:
        view = base = tensor._base[0]
        with tape.recording(True):
            for step in route(base, tensor) if base._record else ():
                view = apply(step.op, view, *step.indices, **step.attrs)
        tensor._record, tensor._base = view._record, (base, base._record)
    return tensor._record


def picked(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """The view of `x` at distinct positions that are not known while tracing."""
    taken = apply("take", x, index, axis=axis)
    view = _view(x, ViewStep(x._step, "take", {"axis": axis}, x._type, (index,)), taken._type, value_of(taken))
    view._record = taken._record
    return view


@lru_cache(maxsize=4096)
def _eager_type(op: str, *types: TensorType, **attrs: Any) -> TensorType:
    """A loop meets the same operations in every turn, and a type rule takes longer than a small one's arithmetic."""
    return infer(op, types, attrs)


@lru_cache(maxsize=4096)
def _prepared(op: str, *types: TensorType, **attrs: Any) -> tuple[TensorType, Call]:
    """The result's type, and the function of host arrays."""
    result, call = infer(op, types, attrs), call_for(op, types, attrs)
    if result.nbytes < _WORTH_RECYCLING or not (op == "concat" or isinstance(call, np.ufunc)):  # type: ignore[operator]
        return result, call

    def recycling(*arrays: Array) -> Any:
        if not all(each.flags.c_contiguous for each in arrays):  # NumPy then chooses the result's layout
            return call(*arrays)
        out = recycled_empty(result.shape, result.dtype.numpy)  # type: ignore[arg-type]
        return np.concatenate(arrays, attrs["axis"], out) if op == "concat" else call(*arrays, out=out)

    return result, recycling


def _view(source: Tensor, step: ViewStep, type: TensorType, value: Any) -> Tensor:
    storage, trace, last = source._storage, active_trace.get(), source._step
    root, start = trace.root(source) if trace else (storage.data, None)
    base = source._base[0] if source._base else source
    recording = tape.grad_mode.get()
    if last is not None:  # the base's own step stays, since writes and gradients find their way from there
        step = shortened(step, (start, base._step if recording else None))
    step.turned = step.op in ("permute", "window") or (last is not None and last.turned)
    result = over(storage, type, step)
    result._viewed = (root, storage.version + trace.epoch if trace else storage.version, value)
    if recording:
        result._base = (base, base._record)
    if trace and trace.stops:
        trace.stops.note_view(source, result)
    return result


def apply_body(op: str, *operands: Tensor, **attrs: Any) -> Tensor:
    """Runs a formula, or a composite without a gradient rule of its own, piece by piece."""
    body = body_of(op, [operand._type for operand in operands], attrs)

    def step(node: Node, inputs: list[Tensor]) -> Tensor:
        return from_array(node.weight.read()) if node.op == "constant" else apply(node.op, *inputs, **node.attrs)

    return walk(body, operands, step)[0]


def laid_out(result: Tensor, order: Order) -> Tensor:
    """A function's new result, which nothing else refers to, as a tensor of that layout."""
    if result._step is not None:
        if result._type.numel == result._storage.type.numel and layout.has_strides_of(result, order):
            return result
        result = unlinked(result)
    result._storage.order = order
    return result


def unlinked(view: Tensor) -> Tensor:
    """A view's elements on a row-major storage of their own, so that writes to one no longer reach the other."""
    value, storage = value_of(view), view._storage
    if type(value) is np.ndarray and (_is_window(value, storage.data) or not value.flags.writeable):
        value = value.copy()
    elif (trace := active_trace.get()) and trace.stands_for_eager:
        value = trace.emit("copy", (value,), {})
    result = over(Storage(value, view._type, active_trace.get(), storage.placeless), view._type)
    result._record = record_of(view)
    return result


def on_host(tensor: Tensor) -> bool:
    """Whether `value_of` gives a NumPy array."""
    return isinstance(value_of(tensor), np.ndarray)
