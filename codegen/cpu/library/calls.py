"""What a C program does with an open context: `run`, the state, and questions about the model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hybrid.codegen.cpu.driver.bytecode import LARGEST
from hybrid.codegen.cpu.driver.image import Context, Status
from hybrid.codegen.cpu.driver.layout import MAX_BUFFER_BYTES
from hybrid.codegen.cpu.driver.pool import atomic
from hybrid.codegen.cpu.library.tables import (
    TYPES,
    ZEROS,
    Layout,
    Model,
    OutputField,
    Own,
    PortField,
    StateField,
    Tables,
    Tensor,
    VariantField,
)
from hybrid.codegen.cpu.library.writing import Body, Code, Extents, Module
from hybrid.codegen.cpu.llvm.emitter import Int, Value, Variable
from hybrid.ir.base.dtypes import bool_

_EMPTY_BYTES = 128  # an input with no elements still gets an address that can be read


class Calls:
    def __init__(self, module: Module, model: Model, tables: Tables) -> None:
        self.module, self.model, self.tables, self.layout = module, model, tables, Layout(model)

    def write(self) -> None:
        running = self._run, self._call, self._check_input, self._check_bools, self._explain
        for write in (*running, self._state, self._questions, self._string_number):
            write()

    def _public(self, name: str, parameters: str, result: str = "i32") -> Body:
        return self.module.define(f"{self.model.name}_{name}", parameters, result)

    def _port(self, f: Body, role: str, number: Int) -> Value:
        return f.get(f.address(self.tables.ports[role]), number, "ptr")

    def _run(self) -> None:
        f = self._public("run", "ptr ptr i64 ptr i64 ptr")
        context, inputs, input_count, outputs, output_count, error = f.parameters
        _begin(f, context, error)
        for role, tensors, given in (("input", inputs, input_count), ("output", outputs, output_count)):
            count = self.tables.counts[role]
            f.fail(given.ne(count), error, Code.BAD_ARGUMENT, f"the count of {role}s: expected {count}, got ", given)
            f.fail(tensors.eq(0) & (given > 0), error, Code.BAD_ARGUMENT, f"the array of {role}s is NULL")
        with _alone(f, context, error):
            code = f.call("context.call", context, inputs, outputs, error, result="i32")
        f.leave_unless_ok(code)

    def _call(self) -> None:
        f, layout = self.module.define("context.call", "ptr ptr ptr ptr", "i32"), self.layout
        context, inputs, outputs, error = f.parameters
        dims, buffers = f.at(context, layout.dims, "i64"), f.at(context, layout.buffers, "i64")
        registers, variant = f.get(context, Own.REGISTERS, "ptr"), f.get(context, Own.VARIANT, "ptr")
        axes = f.variable(0)
        for number in f.loop(0, len(self.model.inputs), carry=[axes]):
            tensor, extents = f.at(inputs, number * Tensor.LENGTH, "i64"), f.at(dims, axes.value, "i64")
            port = self._port(f, "input", number)
            f.leave_unless_ok(f.call("input.check", port, tensor, extents, error, result="i32"))
            data = f.select(f.get(tensor, Tensor.BYTES).eq(0), f.zeros(_EMPTY_BYTES), f.get(tensor, Tensor.DATA, "ptr"))
            f.put(buffers, number + 1, data)
            axes.value += _rank(f, port)

        def go_on_if(passed: Value, status: Value) -> None:
            with f.when(~passed):
                f.leave(f.call("context.explain", context, status, error, result="i32"))

        def address_of(room: Value, size: Value) -> Value:
            with f.when(f.get(room, 1) < f.maximum(size, 1)):
                f.leave_unless_ok(f.call("room.enlarge", room, f.maximum(size, 1), 0, error, result="i32"))
            return f.get(room, 0)

        prepared = f.call("hybrid_prepare", registers, dims, result="i64")
        go_on_if(prepared.eq(Status.DONE), prepared)
        f.put(buffers, 0, address_of(f.at(context, Own.WORKSPACE, "i64"), f.get(registers, Context.WORKSPACE_BYTES)))
        slot = f.variable(1 + len(self.model.inputs) + len(self.model.states))
        for number in f.loop(0, len(self.model.outputs), carry=[slot]):
            record, room = self._output(f, context, variant, number)
            self._spare_the_inputs(f, buffers, room, f.at(context, number * 4 + layout.outputs + 2, "i64"))
            with f.when((size := f.get(record, OutputField.BYTES)).ne(0), [slot]):
                f.put(buffers, slot.value, address_of(room, f.get(registers, size)))
                slot.value += 1

        status = Variable(f.call("hybrid_run", registers, dims, buffers, result="i64"))
        with f.when(status.value.ne(Status.DONE), [status]), f.repeat([status]) as again:
            needs_room, size = status.value.eq(Status.NEEDS_ROOM), f.get(registers, Context.DETAIL)
            pauses = status.value.eq(Status.TURNING) | status.value.eq(Status.OVER_BUDGET)
            go_on_if(pauses | needs_room & (size <= MAX_BUFFER_BYTES), status.value)
            with f.when(needs_room):
                room = f.at(registers, f.get(registers, Context.SUBJECT), "i64")
                f.leave_unless_ok(f.call("room.enlarge", room, size, 1, error, result="i32"))
            f.put(registers, Context.BUDGET, LARGEST)
            status.value = f.call("hybrid_resume", registers, result="i64")
            again.value = status.value.ne(Status.DONE)

        for number in f.loop(0, len(self.model.outputs)):
            record, room = self._output(f, context, variant, number)
            tensor, port = f.at(outputs, number * Tensor.LENGTH, "i64"), self._port(f, "output", number)
            shape = f.at(registers, f.get(record, OutputField.SHAPE), "i64")
            f.put(tensor, Tensor.KIND, f.get(port, PortField.KIND))
            f.put(tensor, Tensor.SHAPE, shape)
            f.put(tensor, Tensor.DATA, f.get(room, 0))
            f.put(tensor, Tensor.BYTES, _bytes_of(f, port, shape))

    def _output(self, f: Body, context: Value, variant: Value, number: Int) -> tuple[Value, Value]:
        """Its record, and its room: the driver's if its size comes from data, and else the context's."""
        record = f.at(f.get(variant, VariantField.OUTPUTS, "ptr"), number * int(OutputField.LENGTH), "i64")
        late, own = f.get(record, OutputField.ROOM), f.at(context, number * 4 + self.layout.outputs, "i64")
        return record, f.select(late.eq(0), own, f.at(f.get(context, Own.REGISTERS, "ptr"), late, "i64"))

    def _spare_the_inputs(self, f: Body, buffers: Value, room: Value, spare: Value) -> None:
        """The last call's result may be an input of this one. Then this one writes to the other room."""
        start, size, is_read = f.get(room, 0), f.get(room, 1), f.variable(0, "i1")
        for slot in f.loop(1, 1 + len(self.model.inputs), carry=[is_read]):
            is_read.value |= f.compare("ult", f.get(buffers, slot) - start, size)
        with f.when(is_read.value):
            for word, value in enumerate((start, size)):
                f.put(room, word, f.get(spare, word))
                f.put(spare, word, value)

    def _check_input(self) -> None:
        """All that one input decides alone. It copies the shape to `extents`."""
        f = self.module.define("input.check", "ptr ptr ptr ptr", "i32")
        port, tensor, extents, error = f.parameters
        expected, rank, kind = f.get(port, PortField.DESCRIPTION, "ptr"), _rank(f, port), f.load(tensor, "i32")
        known = (kind >= 1) & (kind <= len(TYPES))
        f.fail(~known, error, Code.BAD_TYPE, expected, ", got the unknown type ", kind)
        name = f.get(f.address(self.tables.type_names), kind.convert("sext", "i64") - 1, "ptr")
        f.fail(kind.ne(f.load(port, "i32")), error, Code.BAD_TYPE, expected, ", got ", name)
        f.fail((given := _rank(f, tensor)).ne(rank), error, Code.BAD_SHAPE, expected, ", got a rank of ", given)
        shape, wrong = f.get(tensor, Tensor.SHAPE, "ptr"), f.variable(0, "i1")
        f.fail(shape.eq(0) & (rank > 0), error, Code.BAD_ARGUMENT, expected, ", got a shape that is NULL")
        for axis in f.loop(0, rank, carry=[wrong]):
            extent, declared = f.get(shape, axis), f.get(f.get(port, PortField.SHAPE, "ptr"), axis)
            wrong.value |= (extent < 0) | (declared >= 0) & extent.ne(declared)
            f.put(extents, axis, extent)
        got = expected, ", got ", Extents(extents, rank)
        f.fail(wrong.value, error, Code.BAD_SHAPE, *got)
        needed, size = _bytes_of(f, port, extents), f.get(tensor, Tensor.BYTES)
        f.fail(f.compare("ugt", needed, MAX_BUFFER_BYTES), error, Code.BAD_SHAPE, *got, ", which is too large")
        f.fail(size.ne(needed), error, Code.BAD_SHAPE, *got, ", which takes ", needed, " bytes, and not ", size)
        f.fail(f.get(tensor, Tensor.DATA).eq(0) & (size > 0), error, Code.BAD_ARGUMENT, *got, " with NULL for data")
        f.leave_unless_ok(f.call("bools.check", port, f.get(tensor, Tensor.DATA, "ptr"), size, error, result="i32"))

    def _check_bools(self) -> None:
        """Kernels rely on 0 and 1, and a mask in C often holds 255."""
        f = self.module.define("bools.check", "ptr ptr i64 ptr", "i32", optimised=True)
        port, data, size, error = f.parameters
        with f.when(f.load(port, "i32").eq(TYPES.index(bool_) + 1)):
            bits, whole = f.variable(0), size & -8
            for start, stop, step, element in ((0, whole, 8, "i64"), (whole, size, 1, "i8")):
                for offset in f.loop(start, stop, step, [bits]):
                    bits.value |= f.load(f.at(data, offset, "i8"), element).convert("zext", "i64")
            wrong, expected = (bits.value & ~0x0101010101010101).ne(0), f.get(port, PortField.DESCRIPTION, "ptr")
            f.fail(wrong, error, Code.BAD_TYPE, expected, ", got a byte that is neither 0 nor 1")

    def _explain(self) -> None:
        """The error for a status of the driver."""
        f = self.module.define("context.explain", "ptr i64 ptr", "i32")
        context, status, error = f.parameters
        registers, variant = f.get(context, Own.REGISTERS, "ptr"), f.get(context, Own.VARIANT, "ptr")
        subject, detail = f.get(registers, Context.SUBJECT), f.get(registers, Context.DETAIL)
        with f.failing(status.eq(Status.WRONG_SHAPE), error, Code.BAD_SHAPE):
            f.say(error, "the inputs' sizes do not fit each other")
            extents = Variable(f.at(context, self.layout.dims, "i64"))
            for number in f.loop(0, len(self.model.inputs), carry=[extents]):
                rank = _rank(f, port := self._port(f, "input", number))
                f.say(error, "; ", f.get(port, PortField.DESCRIPTION, "ptr"), ", got ", Extents(extents.value, rank))
                extents.value = f.at(extents.value, rank, "i64")
        with f.failing(status.eq(Status.FAILED_CHECK), error, Code.BAD_SHAPE):
            check, word = f.get(f.get(variant, VariantField.CHECKS, "ptr"), subject, "ptr"), f.variable(1)
            f.say(error, f.get(check, 0, "ptr"))
            with f.when(f.get(check, 1).ne(0), [word]), f.repeat([word]) as again:
                f.say(error, f.get(check, word.value, "ptr"), f.get(registers, f.get(check, word.value + 1)))
                word.value += 2
                again.value = f.get(check, word.value).ne(0)
        with f.failing(status.eq(Status.BAD_INDEX), error, Code.BAD_INDEX):
            index, limit = f.get(registers, Context.INDEX), f.get(registers, Context.LIMIT)
            places = f.get(f.get(variant, VariantField.INDEX_CHECKS, "ptr"), subject, "ptr")
            f.say(error, "index ", index, " is out of range for a size of ", limit, " (at ", places, ")")
        most = f"; the limit is {MAX_BUFFER_BYTES} bytes for a tensor"
        f.fail(detail.ne(0), error, Code.BAD_SHAPE, "these sizes need a tensor of ", detail, " bytes", most)
        f.fail(detail.eq(0), error, Code.BAD_SHAPE, "these sizes need a count past 64 bits", most)

    def _state(self) -> None:
        count, states = len(self.model.states), self.tables.states
        f = self.module.define("context.set_states", "ptr i64")
        context, field = f.parameters
        for number in f.loop(0, count):
            record = f.get(f.address(states), number, "ptr")
            state, size = f.get(context, number * 2 + self.layout.states, "ptr"), f.get(record, StateField.BYTES)
            with f.when((offset := f.get(record, field)).eq(ZEROS)):
                f.call("memset", state, f.i32(0), size, result="ptr")
            with f.when(offset.ne(ZEROS)):
                f.copy(state, f.at(f.get(context, Own.WEIGHTS, "ptr"), offset, "i8"), size)

        f = self._public("reset", "ptr ptr")
        context, error = f.parameters
        _begin(f, context, error)
        with _alone(f, context, error):
            f.call("context.set_states", context, StateField.AFTER_RESET)

        for name in ("get_state", "set_state"):
            f = self._public(name, "ptr i64 ptr i64 ptr")
            context, number, data, size, error = f.parameters
            _begin(f, context, error)
            absent = f.compare("uge", number, count)
            f.fail(absent, error, Code.BAD_ARGUMENT, f"the model has {count} states, so none has the number ", number)
            expected = f.get(port := self._port(f, "state", number), PortField.DESCRIPTION, "ptr")
            needed = f.get(f.get(f.address(states), number, "ptr"), StateField.BYTES)
            f.fail(size.ne(needed), error, Code.BAD_SHAPE, expected, ", which takes ", needed, " bytes, and not ", size)
            f.fail(data.eq(0) & (size > 0), error, Code.BAD_ARGUMENT, expected, ", got NULL for data")
            if name == "set_state":
                f.leave_unless_ok(f.call("bools.check", port, data, size, error, result="i32"))
            state = f.get(context, number * 2 + self.layout.states, "ptr")
            with _alone(f, context, error), f.when(size > 0):
                f.copy(*((data, state) if name == "get_state" else (state, data)), size)

    def _questions(self) -> None:
        lists = {role: (self.tables.ports[role], count) for role, count in self.tables.counts.items()}
        for name, (table, count) in (lists | {"string": (self.tables.strings, len(self.model.strings))}).items():
            f = self._public(name, "i64", "ptr")
            with f.when(f.compare("ult", f.parameters[0], count)):
                f.leave(f.get(f.address(table), f.parameters[0], "ptr"))
        for name, (word, field, result) in {
            "isa": (Own.VARIANT, VariantField.NAME, "ptr"),
            "threads": (Own.REGISTERS, Context.THREADS, "i64"),
            "workspace_bytes": (Own.REGISTERS, Context.WORKSPACE_BYTES, "i64"),
        }.items():
            f = self._public(name, "ptr", result)
            with f.when(f.parameters[0].ne(0)):
                f.leave(f.get(f.get(f.parameters[0], word, "ptr"), field, result))

    def _string_number(self) -> None:
        """A binary search."""
        count = len(self.model.strings)
        f = self.module.define(f"{self.model.name}_string_number", "ptr", "i64", otherwise=count)
        (text,) = f.parameters
        low, high = f.variable(0), f.variable(count)
        with f.when(text.ne(0) & (high.value > 0), [low, high]), f.repeat([low, high]) as again:
            middle = (low.value + high.value) >> 1
            number = f.get(f.address(self.tables.string_order), middle)
            order = f.call("strcmp", text, f.get(f.address(self.tables.strings), number, "ptr"), result="i32")
            with f.when(order.eq(0)):
                f.leave(number)
            low.value, high.value = f.select(order > 0, middle + 1, low.value), f.select(order > 0, high.value, middle)
            again.value = low.value < high.value


def _begin(f: Body, context: Value, error: Value) -> None:
    f.call("message.start", error, f.i32(Code.OK))
    f.fail(context.eq(0), error, Code.BAD_ARGUMENT, "the context is NULL")


@contextmanager
def _alone(f: Body, context: Value, error: Value) -> Iterator[None]:
    taken = atomic(f, "xchg", context, Own.BUSY, 1).ne(0)
    f.fail(taken, error, Code.BUSY, "another thread is using this context; open one for each thread")
    yield
    f.do(f"store atomic i64 0, {f.at(context, Own.BUSY, 'i64')} release, align 8")


def _rank(f: Body, port_or_tensor: Value) -> Value:
    return f.get(port_or_tensor, 1, "i32").convert("sext", "i64")


def _bytes_of(f: Body, port: Value, shape: Value) -> Value:
    """All ones where it would pass 64 bits."""
    size = Variable(f.get(port, PortField.ITEM_BYTES))
    for axis in f.loop(0, _rank(f, port), carry=[size]):
        pair = f.call("llvm.umul.with.overflow.i64", size.value, f.get(shape, axis), result="{ i64, i1 }")
        size.value = f.select(f.here(f"extractvalue {pair}, 1", "i1"), -1, f.here(f"extractvalue {pair}, 0", "i64"))
    return size.value
