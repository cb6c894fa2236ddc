"""The driver as a CPython builtin, since a call through ctypes would take longer than a small model.

`enter(frame, workspace, results, inputs)` reads a tuple of arrays, appends the outputs to a list, and gives a status.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from hybrid.codegen.cpu.driver.bytecode import LARGEST
from hybrid.codegen.cpu.driver.image import Context, Status
from hybrid.codegen.cpu.driver.layout import NEEDS_WORKSPACE, UNFIT, Frame, Signature
from hybrid.codegen.cpu.llvm.emitter import Function, Value, Variable, module

_ALIGNED_OUTPUT_BYTES = 1 << 15
_RAISED = -3


class _Array(IntEnum):
    """Words after the object's header, as NumPy's public C ABI fixes them."""

    DATA = 0
    RANK = 1
    SHAPE = 2
    DTYPE = 5
    FLAGS = 6


class Builtin(NamedTuple):
    object_header_bytes: int

    @property
    def symbol(self) -> str:
        return f"enter_driver_{self.object_header_bytes}"

    def text(self) -> str:
        f = Function(self.symbol, ["ptr", "ptr", "i64"], "ptr", optimised=False)
        frame, workspace, results, inputs = (f.get(f.parameters[1], position, "ptr") for position in range(4))
        frame = self._field(frame, _Array.DATA)
        context, dims, buffers = (f.get(frame, each, "ptr") for each in (Frame.CONTEXT, Frame.DIMS, Frame.BUFFERS))
        status, result = f.variable(UNFIT), f.variable(0, "ptr")
        with f.when(self._read_inputs(f, frame, inputs, dims, buffers), [status]):
            status.value = f.call("hybrid_prepare", context, dims, result="i64")
            short = f.get(self._field(workspace, _Array.SHAPE), 0) < f.get(context, Context.WORKSPACE_BYTES)
            status.value = f.select(status.value.eq(Status.DONE) & short, NEEDS_WORKSPACE, status.value)
        for number in f.loop(0, f.get(frame, Frame.OUTPUTS), carry=[status]):
            with f.when(status.value.eq(Status.DONE), [status]):
                self._add_output(f, frame, number + f.get(frame, Frame.INPUTS), results, status)
        with f.when(status.value.eq(Status.DONE), [status]):
            f.put(buffers, 0, self._field(workspace, _Array.DATA))
            f.put(context, Context.BUDGET, budget := f.get(frame, Frame.BUDGET))
            status.value = f.call("hybrid_run", context, dims, buffers, result="i64")
            with f.when(status.value.eq(Status.OVER_BUDGET) & budget.ne(0), [status]):
                f.put(context, Context.BUDGET, LARGEST)
                thread = f.call("PyEval_SaveThread", result="ptr")
                status.value = f.call("hybrid_resume", context, result="i64")
                f.call("PyEval_RestoreThread", thread)
        with f.when(status.value.ne(_RAISED), [result]):
            result.value = f.call("PyLong_FromLongLong", status.value, result="ptr")
        return module([(f, result.value)], 0)

    def _field(self, instance: Value, word: int, element: str = "ptr") -> Value:
        f = instance.function
        return f.load(f.at(instance, self.object_header_bytes + 8 * word, "i8"), element)

    def _read_inputs(self, f: Function, frame: Value, inputs: Value, dims: Value, buffers: Value) -> Value:
        """Whether they fit."""
        count, extents = f.get(frame, Frame.INPUTS), Variable(dims)
        fits = Variable(f.call("PyTuple_Size", inputs, result="i64").eq(count))
        for number in f.loop(0, f.select(fits.value, count, 0), carry=[fits, extents]):
            array, signature = f.call("PyTuple_GetItem", inputs, number, result="ptr"), _signature(f, frame, number)
            fits.value &= self._field(array, -1).eq(f.get(frame, Frame.ARRAY_TYPE, "ptr"))
            with f.when(fits.value, [fits, extents]):
                rank, flags = f.get(signature, Signature.RANK), f.get(signature, Signature.FLAGS, "i64")
                # This word of a dtype has its kind, byte order and number. An unpickled dtype is an object of its own.
                given, wanted = self._field(array, _Array.DTYPE), f.get(signature, Signature.DTYPE, "ptr")
                fits.value = self._field(given, 1, "i64").eq(self._field(wanted, 1, "i64"))
                fits.value &= self._field(array, _Array.RANK, "i32").convert("zext", "i64").eq(rank)
                fits.value &= (self._field(array, _Array.FLAGS, "i32").convert("zext", "i64") & flags).eq(flags)
                for axis in f.loop(0, f.select(fits.value, rank, 0)):
                    f.put(extents.value, axis, f.get(self._field(array, _Array.SHAPE), axis))
                extents.value = f.at(extents.value, rank, "i64")
                f.put(buffers, number + 1, self._field(array, _Array.DATA))
        return fits.value

    def _add_output(self, f: Function, frame: Value, number: Value, results: Value, status: Variable) -> None:
        context, signature = f.get(frame, Frame.CONTEXT, "ptr"), _signature(f, frame, number)
        rank, arguments = f.get(signature, Signature.RANK), f.stack("ptr", 2)
        shape = f.call("PyTuple_New", rank, result="ptr")
        for axis in f.loop(0, rank):
            extent = f.call(
                "PyLong_FromLongLong", f.get(context, f.get(signature, Signature.SHAPE) + axis), result="ptr"
            )
            f.call("PyTuple_SetItem", shape, axis, extent, result="i32")
        f.put(arguments, 0, shape)
        f.put(arguments, 1, f.get(signature, Signature.DTYPE, "ptr"))
        large = f.get(context, f.get(signature, Signature.BYTES)) >= _ALIGNED_OUTPUT_BYTES
        allocator = f.get(frame, large.convert("zext", "i64") + Frame.ALLOCATORS, "ptr")
        array = f.call("PyObject_Vectorcall", allocator, arguments, 2, f.constant(0, "ptr"), result="ptr")
        f.call("Py_DecRef", shape)
        status.value = f.constant(_RAISED, "i64")
        with f.when(array.ne(0), [status]):
            f.put(f.get(frame, Frame.BUFFERS, "ptr"), number + 1, self._field(array, _Array.DATA))
            status.value = f.select(f.call("PyList_Append", results, array, result="i32").eq(0), Status.DONE, _RAISED)
            f.call("Py_DecRef", array)


def _signature(f: Function, frame: Value, number: Value) -> Value:
    return f.at(frame, number * int(Signature.LENGTH) + int(Frame.HEADER), "i64")
