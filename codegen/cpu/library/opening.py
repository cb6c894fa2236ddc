"""`open` and `close`: the choice of a variant, the weights, and a context's memory and threads."""

from __future__ import annotations

from hybrid.codegen.cpu.driver.image import Context
from hybrid.codegen.cpu.driver.layout import MAX_THREADS, Pool, Seat
from hybrid.codegen.cpu.driver.pool import atomic, rousing, seat_of
from hybrid.codegen.cpu.library.processors import FEATURES
from hybrid.codegen.cpu.library.systems import System
from hybrid.codegen.cpu.library.tables import Layout, Model, Own, Piece, StateField, Tables, VariantField
from hybrid.codegen.cpu.library.writing import Body, Code, Module, Symbol
from hybrid.codegen.cpu.llvm.emitter import Int, Value, Variable

WEIGHTS = Symbol("weights")  # where they are embedded
ROW_BYTES = 64  # a piece of the weights is whole rows, each of which is summed as eight words
MAGIC_BYTES = 8  # of the weights' header; the version follows

_ALIGNMENT = 128
_SPINS = 10_000  # before an idle worker sleeps: from 50 to 500 µs, depending on the CPU
_PREFETCH_BYTES = 2048


class Opening:
    def __init__(self, module: Module, model: Model, tables: Tables, system: System) -> None:
        self.module, self.model, self.tables, self.system, self.layout = module, model, tables, system, Layout(model)

    def write(self) -> None:
        for write in (self._rooms, self._choose, self._start_workers, self._fill, self._open, self._close):
            write()
        if not self.model.embedded:
            self._map_weights()
            self._is_intact()

    def _rooms(self) -> None:
        """The word before a room's memory has the address that `malloc` gave."""
        f = self.module.define("room.free", "ptr")
        (room,) = f.parameters
        with f.when((address := f.get(room, 0, "ptr")).ne(0)):
            f.call("free", f.get(address, -1, "ptr"))
        f.put(room, 0, 0)
        f.put(room, 1, 0)

        f = self.module.define("room.enlarge", "ptr i64 i64 ptr", "i32")
        room, wanted, keeps, error = f.parameters
        size = f.maximum(wanted, (old_size := f.get(room, 1)) + old_size // 2)
        with f.when(keeps.eq(0)):
            f.call("room.free", room)
        block = f.call("malloc", size + 2 * _ALIGNMENT, result="ptr")
        f.fail(block.eq(0), error, Code.NO_MEMORY, "out of memory for ", size, " bytes")
        address = f.at(block, (-block.convert("ptrtoint", "i64") - 8 & _ALIGNMENT - 1) + 8, "i8")
        f.put(address, -1, block)
        self.system.use_huge_pages(f, address, size)
        with f.when((kept := f.get(room, 1)) > 0):
            f.copy(address, f.get(room, 0, "ptr"), kept)
        f.call("room.free", room)
        f.put(room, 0, address)
        f.put(room, 1, size)

    def _choose(self) -> None:
        f = self.module.define("context.choose", "ptr ptr", "i32")
        context, error = f.parameters
        features, lacking = self.system.features(f), f.variable(0)
        for number in f.loop(0, len(self.model.variants), carry=[lacking]):
            variant = f.get(f.address(self.tables.variants), number, "ptr")
            lacking.value = f.get(variant, VariantField.FEATURES) & ~features
            with f.when(lacking.value.eq(0)):
                f.put(context, Own.VARIANT, variant)
                f.leave(Code.OK)
        names = f.address(self.module.words(map(self.module.text, FEATURES)))
        with f.failing(lacking.value.ne(0), error, Code.BAD_CPU):
            f.say(error, f"the library needs {self.model.variants[-1].name}, and this CPU or its system lacks:")
            for bit in f.loop(0, len(FEATURES)):
                with f.when((lacking.value >> bit & 1).ne(0)):
                    f.say(error, " ", f.get(names, bit, "ptr"))

    def _map_weights(self) -> None:
        f = self.module.define("context.map", "ptr ptr ptr", "i32")
        (context, path, error), model = f.parameters, self.model
        f.fail(path.eq(0), error, Code.BAD_ARGUMENT, "the path of the weights file is NULL")
        weights, size, reason = self.system.map(f, path)
        f.put(context, Own.WEIGHTS, weights)
        f.put(context, Own.MAPPED_BYTES, size)
        header, whole = f.address(self.module.bytes(model.weights_header)), len(model.weights_header)

        def differs(count: int) -> Value:
            """As far as the file goes."""
            order: Value = f.call("memcmp", weights, header, f.minimum(size, count), result="i32")
            return order.ne(0)

        def refuse(condition: Value, *why: str | int | Value) -> None:
            f.fail(condition, error, Code.BAD_WEIGHTS, "the weights file '", path, "' ", *why)

        refuse(size.eq(0), "is empty")
        f.fail(weights.eq(0), error, Code.BAD_WEIGHTS, "cannot read the weights file '", path, "': ", *reason)
        refuse(differs(MAGIC_BYTES), "was not written by hybrid export")
        refuse(differs(MAGIC_BYTES + 8), "has another version of the format than this library")
        refuse(differs(whole), "belongs to another model, or to another export of this one")
        refuse(size.ne(model.weights_size), "has ", size, " bytes, and should have ", model.weights_size)
        pieces, words = _listed(f, f.get(context, Own.VARIANT, "ptr"), VariantField.PIECES)
        for word in f.loop(0, words, len(Piece._fields)):
            refuse(f.call("piece.is_intact", weights, f.at(pieces, word, "i64"), result="i32").eq(0), "is damaged")

    def _is_intact(self) -> None:
        """Fletcher's sums. The first call would have to bring these pages in anyway."""
        f = self.module.define("piece.is_intact", "ptr ptr", "i32", optimised=True)
        weights, piece = f.parameters
        offset, size, *expected = (f.get(piece, word) for word in range(len(Piece._fields)))
        lanes = ROW_BYTES // 8
        sums = total, weighted = f.variable(0, "i64", lanes), f.variable(0, "i64", lanes)
        for row in f.loop(offset, offset + size, ROW_BYTES, sums):
            f.prefetch(f.at(weights, row + _PREFETCH_BYTES, "i8"), level=2)
            total.value += f.load(f.at(weights, row, "i8"), "i64", lanes)
            weighted.value += total.value
        found = [f.call(f"llvm.vector.reduce.add.v{lanes}i64", each.value, result="i64") for each in sums]
        with f.when(found[0].eq(expected[0]) & found[1].eq(expected[1])):
            f.leave(1)

    def _start_workers(self) -> None:
        """All of them, so that a failure shows at opening, and the pool never has to grow."""
        module, system = self.module, self.system
        module.define("thread.yield", "").call(system.give_way, result="i32")
        system.acquire(f := module.define("lock.acquire", "ptr i32", "i32"), f.parameters[0])
        system.release(f := module.define("lock.release", "ptr"), f.parameters[0])

        f = module.define("context.start", "ptr i64 ptr", "i32")
        context, threads, error = f.parameters
        pool = _new_room(f, context, Own.POOL, size := (threads * Seat.LENGTH + Pool.SEATS) * 8, error)
        f.call("memset", pool, f.i32(0), size, result="ptr")
        f.put(pool, Pool.SPINS, _SPINS)
        own = {Pool.YIELD: "thread.yield", Pool.ACQUIRE: "lock.acquire", Pool.RELEASE: "lock.release"}
        for word, name in (own | dict(system.pool_functions)).items():
            f.put(pool, word, f.function(name))
        f.put(f.get(context, Own.REGISTERS, "ptr"), Context.POOL, pool)
        f.put(context, Own.PROCESS, system.process(f))
        for number in f.loop(1, threads):
            seat, started = seat_of(f, pool, number), f.variable(0, "i1")
            with f.when((lock := system.new_lock(f, seat)).ne(0), [started]):
                for field, value in {Seat.LOCK: lock, Seat.POOL: pool, Seat.NUMBER: number}.items():
                    f.put(seat, field, value)
                with rousing(f, pool, seat):
                    started.value = system.start(f, f.function("pool_worker"), seat)
                with f.when(~started.value):
                    system.delete_lock(f, lock)
            f.fail(~started.value, error, Code.NO_THREAD, "the system gave only ", number, " of ", threads, " threads")
            f.put(pool, Pool.WORKERS, number)

    def _fill(self) -> None:
        f = self.module.define("context.fill", "ptr ptr i64 ptr", "i32")
        (context, path, threads, error), layout = f.parameters, self.layout
        f.leave_unless_ok(f.call("context.choose", context, error, result="i32"))
        if self.model.embedded:
            f.put(context, Own.WEIGHTS, f.address(WEIGHTS))
        else:
            f.leave_unless_ok(f.call("context.map", context, path, error, result="i32"))
        variant, weights = f.get(context, Own.VARIANT, "ptr"), f.get(context, Own.WEIGHTS)
        initial, count = _listed(f, variant, VariantField.REGISTERS)
        f.copy(registers := _new_room(f, context, Own.REGISTERS, count * 8, error), initial, count * 8)
        for field, base in ((VariantField.FUNCTIONS, 0), (VariantField.CONSTANTS, weights)):
            links, count = _listed(f, variant, field)
            for word in f.loop(0, count, 2):
                f.put(registers, f.get(links, word), f.get(links, word + 1) + base)
        f.put(registers, Context.CODE, f.get(variant, VariantField.CODE))
        f.put(registers, Context.THREADS, threads)
        f.copy(f.at(context, layout.dims, "i64"), f.address(self.module.words(layout.extents)), 8 * len(layout.extents))
        for number in f.loop(0, len(self.model.states)):
            size = f.get(f.get(f.address(self.tables.states), number, "ptr"), StateField.BYTES)
            state = _new_room(f, context, number * 2 + layout.states, size, error)
            f.put(context, number + layout.buffers + 1 + len(self.model.inputs), state)
        f.call("context.set_states", context, StateField.FIRST)
        with f.when(threads > 1):
            f.leave(f.call("context.start", context, threads, error, result="i32"))

    def _open(self) -> None:
        f = self.module.define(f"{self.model.name}_open", "ptr i32 ptr ptr", "i32")
        path, asked, result, error = f.parameters
        f.call("message.start", error, f.i32(Code.OK))
        f.fail(result.eq(0), error, Code.BAD_ARGUMENT, "the place for the context is NULL")
        f.put(result, 0, 0)
        wrong = (asked < 0) | (asked > MAX_THREADS)
        f.fail(wrong, error, Code.BAD_ARGUMENT, f"threads: expected a count from 0 to {MAX_THREADS}, got ", asked)
        threads = Variable(asked.convert("sext", "i64"))
        with f.when(asked.eq(0), [threads]):
            threads.value = f.minimum(f.maximum(self.system.cores(f), 1), MAX_THREADS)
        context = f.call("calloc", self.layout.length, 8, result="ptr")
        f.fail(context.eq(0), error, Code.NO_MEMORY, "out of memory for a context")
        code = f.call("context.fill", context, path, threads.value, error, result="i32")
        with f.when(code.ne(Code.OK)):
            f.call("context.free", context)
            f.leave(code)
        f.put(result, 0, context)

    def _close(self) -> None:
        """It also undoes an opening that failed part of the way."""
        f, system = self.module.define("context.free", "ptr"), self.system
        (context,) = f.parameters
        pool, registers = f.get(context, Own.POOL, "ptr"), f.get(context, Own.REGISTERS, "ptr")
        with f.when(pool.ne(0) & system.process(f).eq(f.get(context, Own.PROCESS))):
            atomic(f, "xchg", pool, Pool.STOPPING, 1)
            for number in f.loop(1, f.get(pool, Pool.WORKERS) + 1):
                system.release(f, lock := f.get(seat := seat_of(f, pool, number), Seat.LOCK, "ptr"))
                system.join(f, seat)
                system.delete_lock(f, lock)
        with f.when(registers.ne(0)):
            rooms, count = _listed(f, f.get(context, Own.VARIANT, "ptr"), VariantField.ROOMS)
            for number in f.loop(0, count):
                f.call("room.free", f.at(registers, f.get(rooms, number), "i64"))
        for word in f.loop(Own.REGISTERS, self.layout.dims, 2):
            f.call("room.free", f.at(context, word, "i64"))
        if not self.model.embedded:
            with f.when((weights := f.get(context, Own.WEIGHTS, "ptr")).ne(0)):
                system.unmap(f, weights, f.get(context, Own.MAPPED_BYTES))
        f.call("free", context)

        f = self.module.define(f"{self.model.name}_close", "ptr")
        with f.when(f.parameters[0].ne(0)):
            f.call("context.free", f.parameters[0])


def _listed(f: Body, variant: Value, field: VariantField) -> tuple[Value, Value]:
    return f.get(variant, field, "ptr"), f.get(variant, field + 1)


def _new_room(f: Body, context: Value, word: Int, size: Value, error: Value) -> Value:
    f.leave_unless_ok(f.call("room.enlarge", f.at(context, word, "i64"), size, 0, error, result="i32"))
    return f.get(context, word, "ptr")
