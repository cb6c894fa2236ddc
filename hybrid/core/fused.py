"""Eager functions that run as cached programs when their operands are large.

NumPy is slow at norms, pooling and convolution, and makes one pass over memory for each operation. A fused
function is traced once for each signature, and so is its gradient. Which way a call goes depends on its
operands alone, never on earlier calls, so a resumed run rounds exactly as the first one did.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from hybrid.core import casting, dispatch, layout, replay, shortcuts, tape
from hybrid.core.capture import Trace, active_trace
from hybrid.core.rehearsal import require
from hybrid.core.shortcuts import threshold
from hybrid.core.storage import Order, Storage
from hybrid.core.tensor_base import TensorBase, listed
from hybrid.ir.base.dtypes import Array, float32, float64
from hybrid.ir.base.errors import Error
from hybrid.ir.base.sizes import Size, dim
from hybrid.ir.base.types import TensorType, inverse_order
from hybrid.ir.graph.ports import input_shape
from hybrid.ir.ops.primitives import OPERATIONS
from hybrid.ir.passes.lowering import lower
from hybrid.runtime.base.backend import Executable, Options
from hybrid.runtime.cpu.recycling import recycled_empty
from hybrid.runtime.pipeline import compile_graph

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

# For an operand's position and rank, the axes that one program serves at every size, as it does a batch.
Varying: TypeAlias = Callable[[int, int], Sequence[int]]
F = TypeVar("F", bound=Callable[..., Any])


@contextmanager
def fusing_from(work: float) -> Iterator[None]:
    token = threshold.set(work)
    try:
        yield
    finally:
        threshold.reset(token)


def pays_off(work: float) -> bool:
    """Whether a fused function with this much work runs as a program."""
    return not active_trace.get() and work >= threshold.get()


def all_axes(position: int, rank: int) -> Sequence[int]:
    return range(rank)


def all_but_channels(position: int, rank: int) -> Sequence[int]:
    """Of a first operand of [batch, channels, *spatial]."""
    return () if position else (0, *range(2, rank))


def rows(position: int, rank: int) -> Sequence[int]:
    return () if position else range(rank - 1)


def largest(*arguments: Any) -> int:
    most = 0
    for each in arguments:
        if isinstance(each, TensorBase):
            most = max(most, math.prod(each._type.shape))  # type: ignore[type-var, assignment]
    return most


def many_passes(*arguments: Any) -> int:
    """The work of a function that NumPy would go over about eight times, such as a norm."""
    return 8 * largest(*arguments)


def fused(
    varying: Varying,
    work: Callable[..., float] = largest,
    order: Callable[..., Order] = layout.row_major,
    loops: bool = False,
) -> Callable[[F], F]:
    """Decorates a pure function of tensors and hashable values, all given by position, that gives new tensors.

    Each hashable value has programs of its own, so a number that users may vary must come as a 0-d tensor.
    `order` gives the layout of the first result from the arguments. A function that `loops` gives a tuple, and is
    called off the tape; a step then keeps it whole, and does not unroll it.
    """

    def decorate(function: F) -> F:
        def laid_out(returned: Any, arguments: Sequence[Any]) -> Any:
            if isinstance(returned, tuple):
                return dispatch.laid_out(returned[0], order(*arguments)), *returned[1:]
            return dispatch.laid_out(returned, order(*arguments))

        def plainly(*arguments: Any) -> Any:
            return laid_out(function(*arguments), arguments)

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            if casting.active.get() is not None:  # no cached program may be traced with autocast on
                return casting.call(call, "", arguments, {})
            if trace := active_trace.get():
                require(not trace.stands_for_eager or work(*arguments) < threshold.get())
                return laid_out(trace.looping_call(function, arguments), arguments) if loops else plainly(*arguments)
            if work(*arguments) >= threshold.get() and (arrays := _host_arrays(arguments)):
                return laid_out(_run(function, varying, arguments, arrays), arguments)
            return plainly(*arguments) if loops else shortcuts.call(plainly, arguments)

        return cast(F, call)

    return decorate


def setting(value: float, like: Tensor) -> Tensor:
    """A number as an operand, in the type that a function of `like` computes in."""
    return dispatch.scalar_tensor(value, float64 if like._type.dtype is float64 else float32)


def update(
    function: Callable[..., Sequence[Tensor]], arguments: Sequence[Any], targets: tuple[int, ...], work: int
) -> None:
    """Writes the results of an element-wise function into the arguments at `targets`, off the tape.

    Arguments before the first target are settings; the rest are tensors of one shape.
    """
    trace = active_trace.get()
    if trace or not _updated_on_host(function, arguments, targets, work):
        results = trace.pure_call(function, arguments) if trace else function(*arguments)
        for position, result in zip(targets, results, strict=True):
            arguments[position].copy_(result)


def _updated_on_host(
    function: Callable[..., Sequence[Tensor]], arguments: Sequence[Any], targets: tuple[int, ...], work: int
) -> bool:
    if (arrays := _host_arrays(arguments)) is None:
        return False
    for position in targets:
        if arguments[position]._step is not None or not arrays[position].flags.writeable:
            return False
        arguments[position]._storage.before_write()
    if work >= threshold.get():
        program = _updater_for(function, _given(arguments, arrays), targets)
        program.run([each for each in arrays if each is not None])
    elif values := replay.replayed(function, arguments):
        for position, value in zip(targets, values, strict=True):
            arrays[position][...] = value
    else:
        return False
    for position in targets:
        arguments[position]._storage.version += 1
    return True


def _host_arrays(arguments: Sequence[Any]) -> list[Any] | None:
    """Each tensor's array, with None for the other arguments; or None, if a tensor is on another device."""
    arrays = []
    for each in arguments:
        array = None
        if isinstance(each, TensorBase):
            storage = each._storage
            array = storage.data if each._step is None and storage.owner is None else dispatch.value_of(each)  # type: ignore[arg-type]
            if type(array) is not np.ndarray:
                return None
        arrays.append(array)
    return arrays


class Operand(NamedTuple):
    """A tensor as a program sees it. `order` lists its axes from the slowest in memory to the fastest."""

    type: TensorType
    order: tuple[int, ...]

    def stand_in(self, trace: Trace) -> Tensor:
        name, shape = f"x{len(trace.builder.parameters)}", tuple(self.type.shape[axis] for axis in self.order)
        named = input_shape(name, shape)
        stored = dispatch.from_node(trace.builder.parameter(name, TensorType(self.type.dtype, named)))
        stored = dispatch.apply("slice", stored, starts=(0,) * len(shape), steps=(1,) * len(shape), shape=shape)
        return dispatch.from_node(dispatch.value_of(stored.permute(inverse_order(self.order))))


@functools.lru_cache(maxsize=4096)
def memory_order(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """Axes of size 1, and broadcast ones, have no place of their own in memory, and stay where they are."""
    movable = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    by_stride = iter(sorted(movable, key=lambda axis: -abs(strides[axis])))
    return tuple(next(by_stride) if axis in movable else axis for axis in range(len(shape)))


@functools.cache
def _numbered_dim(number: int) -> Size:
    return dim(f"n{number}")


def _given(arguments: Sequence[Any], arrays: Sequence[Any]) -> tuple[Any, ...]:
    """Each argument in one call. A tensor has its type and strides."""
    pairs = zip(arguments, arrays, strict=True)
    return tuple([(each, None) if array is None else (each._type, array.strides) for each, array in pairs])


def _described(given: Sequence[Any], varying: Varying, by_layout: bool = True) -> tuple[Any, ...]:
    """The signature of a call. Varying sizes that are equal in this call share a name."""
    names: dict[int, Size] = {}
    described = [each for each, _ in given]
    for position, (each, strides) in enumerate(given):
        if strides is not None:
            shape: list[Any] = list(each.shape)
            for axis in varying(position, len(shape)):
                if shape[axis] > 1:
                    shape[axis] = names.setdefault(shape[axis], _numbered_dim(len(names)))
            order = memory_order(each.shape, strides) if by_layout else tuple(range(len(shape)))
            described[position] = Operand(TensorType(each.dtype, tuple(shape)), order)
    return tuple(described)


def stand_ins_for(trace: Trace, signature: Sequence[Any]) -> list[Any]:
    return [each.stand_in(trace) if isinstance(each, Operand) else each for each in signature]


def stored(array: Array, order: Sequence[int]) -> Array:
    """The array as a program takes it."""
    array = array.transpose(order)
    if array.flags.c_contiguous:
        return array
    (copy := recycled_empty(array.shape, array.dtype))[...] = array
    return copy


def wrapped(array: Array, order: Sequence[int] | None) -> Tensor:
    array = array if order is None else array.transpose(order)
    array_type = dispatch.type_for(array.dtype, array.shape)
    return dispatch.over(Storage(array, array_type), array_type)


@functools.lru_cache(maxsize=256)
def _updater(
    function: Callable[..., Sequence[Tensor]], signature: tuple[Any, ...], targets: tuple[int, ...]
) -> Executable:
    trace = Trace()
    with trace.active(), tape.recording(False):
        stand_ins = stand_ins_for(trace, signature)
        results = [each.to(stand_ins[at].dtype) for each, at in zip(function(*stand_ins), targets, strict=True)]
        graph = trace.builder.finish(list(map(dispatch.value_of, results)))
    tensors = [position for position, each in enumerate(signature) if isinstance(each, Operand)]
    return compile_graph(graph.updating({n: tensors.index(position) for n, position in enumerate(targets)}), Options())


@functools.lru_cache(maxsize=256)
def _updater_for(
    function: Callable[..., Sequence[Tensor]], given: tuple[Any, ...], targets: tuple[int, ...]
) -> Executable:
    signature = _described(given, lambda position, rank: range(rank) if position >= targets[0] else (), False)
    return _updater(function, signature, targets)


class Forward:
    def __init__(self, function: Callable[..., Any], signature: tuple[Any, ...]) -> None:
        self.function, self.signature, trace = function, signature, Trace()
        with trace.active(), tape.recording(False):
            returned = function(*(stand_ins := stand_ins_for(trace, signature)))
            nodes = [dispatch.value_of(each) for each in listed(returned)]
            graph = lower(trace.builder.finish(nodes))
            first = dispatch.value_of(stand_ins[0]) if isinstance(signature[0], Operand) else None
        self.is_relu = nodes[0].op == "relu" and nodes[0].inputs[0] is first
        self.keeps_result = "out" in "".join(tape.READS.get(nodes[0].op, "out"))
        # A result is left in the layout that it is computed in, and handed out as a transposed array.
        self.orders = [node.attrs["order"] if node.op == "permute" else None for node in graph.results]
        results = tuple(node.inputs[0] if node.op == "permute" else node for node in graph.results)
        self.program = compile_graph(dataclasses.replace(graph, results=results), Options())
        self.name = next(
            (each for each in signature if isinstance(each, str) and each in OPERATIONS), function.__name__.lstrip("_")
        )
        self.operand_orders = [each.order for each in signature if isinstance(each, Operand)]
        self.several = isinstance(returned, tuple)


_forward = functools.lru_cache(maxsize=512)(Forward)


@functools.lru_cache(maxsize=512)
def _forward_for(function: Callable[..., Any], varying: Varying, given: tuple[Any, ...]) -> Forward:
    """Describing a call takes longer than a small program, and a loop repeats its calls."""
    return _forward(function, _described(given, varying))


class FusedRecord(tape.Record):
    """Plain data: the backward pass compiles its gradient."""

    __slots__ = ("forward", "saved")

    forward: Forward
    saved: list[tape.Saved | None] | None  # the arguments, then the result if the gradient may read it

    @property
    def freed(self) -> bool:
        return self.saved is None

    def release(self) -> None:
        self.saved = None


def _run(function: Callable[..., Any], varying: Varying, arguments: Sequence[Any], arrays: Sequence[Any]) -> Any:
    """Of several results, only the first has a gradient."""
    try:
        forward = _forward_for(function, varying, _given(arguments, arrays))
        inputs = list(map(stored, [each for each in arrays if each is not None], forward.operand_orders))
        results = list(map(wrapped, forward.program.run(inputs), forward.orders))
    except Error:
        with fusing_from(math.inf):  # raises it again with the real sizes, where the program says n0 and n1
            function(*arguments)
        raise
    if tape.grad_mode.get() and results[0]._type.dtype.is_floating_point:
        parents = [
            None if array is None else dispatch.record_of(each) for each, array in zip(arguments, arrays, strict=True)
        ]
        if any(parents):
            results[0]._record = record = FusedRecord(forward.name, parents)
            record.forward = forward
            if forward.is_relu:  # it has the same gradient at its result, so its operand can go
                arguments = [results[0], *arguments[1:]]
            kept = (*arguments, results[0] if forward.keeps_result else None)
            record.saved = [tape.Saved(each) if isinstance(each, TensorBase) else None for each in kept]  # type: ignore[arg-type]
    return tuple(results) if forward.several else results[0]
