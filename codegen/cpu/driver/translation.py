"""From a plan to the driver's bytecode.

The prelude checks the inputs' shapes and works out all that follows from them: sizes, tasks and offsets. The body
launches, branches and loops. A buffer whose size comes from data, or which only a branch needs, lies outside the
workspace in a room: two registers with an address and a size, which the caller enlarges on request.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, assert_never

from hybrid.codegen.cpu.counts import Count, Dims, Number, choose, counted, maximum, minimum
from hybrid.codegen.cpu.driver.arena import plan_arena, share_rooms
from hybrid.codegen.cpu.driver.bytecode import ARITHMETIC, LARGEST, Assembler, Op, is_late
from hybrid.codegen.cpu.driver.image import Context, Image, Output, Place, Status
from hybrid.codegen.cpu.driver.layout import MAX_ARGUMENTS, MAX_BUFFER_BYTES
from hybrid.codegen.cpu.schedules.openings import Opening
from hybrid.codegen.cpu.schedules.schedule import SCRATCH_HEADER, Schedule, padded
from hybrid.ir.base.errors import UnsupportedError
from hybrid.ir.base.sizes import Size, as_atom
from hybrid.ir.base.types import Condition
from hybrid.ir.graph.nodes import Node
from hybrid.ir.plan.buffers import overwritten
from hybrid.ir.plan.steps import Assign, Branch, Check, Entry, HostCall, Loop, Plan, ReadSize, Step, buffers_of

_CYCLES_PER_THREAD = 4_000  # less work than this does not repay handing it over
_CYCLES_PER_TASK = 40_000
_TASKS_PER_THREAD = 8  # enough for the fast to relieve the slow, and few enough to keep each one's data warm
_STEPS_AHEAD = 3  # past these, weights that were fetched early would have left the cache again
_TYPICAL_DIM = 64
_SMALL_BYTES = 1 << 16


class _Work(NamedTuple):
    cycles: Number
    units: Number
    tasks: Number
    scratch_bytes: Number
    threads: Number
    parameters: tuple[Number, ...]
    opening: Opening | None


def translate(plan: Plan, schedules: Mapping[Step, Schedule]) -> Image:
    return _Translator(plan, schedules).image()


def arena_of(plan: Plan, dims: Dims) -> tuple[dict[Node, Number], Number]:
    """The offsets of the temporaries that lie in the workspace, and the bytes that they need."""
    certain = set(_surely_used(plan.schedule))
    nbytes = {node: node.type.nbytes for node in plan.lifetimes if not _has_late_shape(plan, node)}
    nbytes = {node: n for node, n in nbytes.items() if node in certain or (isinstance(n, int) and n <= _SMALL_BYTES)}

    def sizes(dims: Dims) -> dict[Node, Any]:
        distinct = {size: padded(maximum(counted(size, dims), 1)) for size in dict.fromkeys(nbytes.values())}
        return {node: distinct[size] for node, size in nbytes.items()}

    taken = overwritten(plan)
    owners: dict[Node, Node] = {}
    lifetimes = {}
    for node in nbytes:  # in the order of first use
        owners[node] = owner = owners.get(taken.get(node, node), node)
        lifetimes[owner] = plan.lifetimes[owner][0], plan.lifetimes[node][1]
    offsets, total = plan_arena(lifetimes, sizes(dict.fromkeys(dims, _TYPICAL_DIM)), sizes(dims))
    return {node: offsets[owner] for node, owner in owners.items()}, total


def _surely_used(schedule: Sequence[Entry]) -> Iterator[Node]:
    """Without those of code that may be skipped, perhaps just because they would be too large."""
    for entry in schedule:
        yield from _surely_used(entry.body) if isinstance(entry, Loop) and entry.going == 1 else buffers_of(entry)


def _has_late_shape(plan: Plan, node: Node) -> bool:
    return bool(plan.late_dims) and any(map(plan.is_late, node.shape))


class _Translator:
    def __init__(self, plan: Plan, schedules: Mapping[Step, Schedule]) -> None:
        self.plan, self.schedules = plan, schedules
        self.code = code = Assembler()
        self.threads = Count(code, Context.THREADS)
        self.numbers = {step: number for number, step in enumerate(plan.steps)}
        self.dims: dict[str, Count] = {}
        self.rooms: dict[Node, int] = {}
        self.functions: dict[str, int] = defaultdict(code.new)
        self.constants: list[tuple[int, int, int]] = []
        self.host_calls: list[tuple[Place, Place]] = []
        self.messages: list[str] = []
        self.early_work: dict[Schedule, _Work] = {}  # what the prelude works out, from the inputs' shapes alone
        self.written: set[Node] = set()  # by the entries so far

        shapes = [size for node in plan.inputs for size in node.shape]
        passed = [*plan.inputs, *(node for node in plan.outputs if not _has_late_shape(plan, node))]
        code.registers[Context.EXTENT_COUNT], code.registers[Context.BUFFER_COUNT] = len(shapes), 1 + len(passed)
        code.new(len(shapes))
        self.workspace = code.new()
        self.bases = {node: code.new() for node in passed}
        self.scratch_room, self.scratch_bytes = code.new(2), code.new()
        self._bind(shapes)
        self._check(plan.conditions, early=True)
        self.dims |= {name: code.variable() for name in sorted(plan.late_dims)}
        self._place_buffers()

    def _bind(self, shapes: Sequence[Size]) -> None:
        extents = [Count(self.code, Context.EXTENTS + position) for position in range(len(shapes))]
        for declared, given in zip(shapes, extents, strict=True):
            if (atom := as_atom(declared)) and atom.kind == "dim" and atom.args[0] not in self.dims:
                self.dims[atom.args[0]] = given
                self.code.stop(Status.WRONG_SHAPE, given < 0, early=True)
        for declared, given in zip(shapes, extents, strict=True):
            if (expected := self._value(declared)) is not given:
                self.code.stop(Status.WRONG_SHAPE, given - expected if expected != 0 else given, early=True)

    def _place_buffers(self) -> None:
        plan, code = self.plan, self.code
        self.offsets, self.arena_bytes = arena_of(plan, self.dims)
        late = {node: span for node, span in plan.lifetimes.items() if node not in self.offsets}
        registers: dict[int, int] = defaultdict(lambda: code.new(2))
        self.rooms = {node: registers[room] for node, room in share_rooms(late).items()}
        self.rooms |= {node: code.new(2) for node in plan.outputs if node not in self.bases}
        for name in sorted(plan.late_dims):
            code.move(self.dims[name].register, 0)
        sizes = {node.type.nbytes: None for node in (*plan.lifetimes, *plan.outputs) if node not in self.rooms}
        largest = maximum(0, *map(self._value, sizes))
        code.stop(Status.TOO_LARGE, largest > MAX_BUFFER_BYTES, detail=largest, early=True)

    def image(self) -> Image:
        plan, code = self.plan, self.code
        self._entries(plan.schedule)
        outputs = []
        for node in plan.outputs:
            self._make_room(node)
            early = node not in self.rooms
            outputs.append(
                Output(self._place(node, early), code.register(self._value(node.type.nbytes)) if early else None)
            )
        code.stop(Status.DONE)

        works = [work for work in self.early_work.values() if work.units != 0]
        scratch_bytes = maximum(0, *dict.fromkeys(work.scratch_bytes for work in works))
        threads = minimum(maximum(1, *dict.fromkeys(work.tasks for work in works)), self.threads)
        code.move(self.scratch_bytes, scratch_bytes, early=True)
        code.move(Context.WORKSPACE_BYTES, self.arena_bytes + threads * scratch_bytes, early=True)
        code.stop(Status.DONE, early=True)
        code.registers[Context.PRELUDE], code.registers[Context.BUDGET] = len(code.body), LARGEST
        return Image(
            code.body + code.prelude,
            code.registers,
            dict(self.functions),
            self.constants,
            outputs,
            [position for position, node in enumerate(plan.inputs) if node in self.written],
            self.host_calls,
            {name: count.register for name, count in self.dims.items()},
            self.messages,
            [_index_checks(step) for step in plan.steps],
            sorted({self.scratch_room, *self.rooms.values()}),
        )

    def _value(self, size: Size) -> Number:
        return counted(size, self.dims)

    def _entries(self, schedule: Sequence[Entry]) -> None:
        code = self.code
        for position, entry in enumerate(schedule, 1):
            match entry:
                case Step():
                    self._launch(entry, schedule[position : position + _STEPS_AHEAD])
                case Assign(values):
                    first = code.row(map(self._value, values.values()))
                    for register, name in enumerate(values, first):
                        code.move(self.dims[name].register, Count(code, register))
                case ReadSize(name, buffer):
                    code.body += (Op.READ, self.dims[name].register, *self._address(buffer))
                    code.forget()
                case Check(conditions):
                    self._check(conditions, early=False)
                case HostCall(_, operand, result):
                    self._make_room(result)
                    self.host_calls.append((self._place(operand), self._place(result)))
                    code.stop(Status.CALLS_HOST, subject=len(self.host_calls) - 1)
                case Branch(test, then, otherwise):
                    to_otherwise = code.jump_unless(self._value(test))
                    self._entries(then)
                    to_end = code.jump_unless(0)
                    code.land(to_otherwise)
                    self._entries(otherwise)
                    code.land(to_end)
                case Loop():
                    self._loop(entry)
                case _:
                    assert_never(entry)

    def _check(self, conditions: Mapping[Condition, str], early: bool) -> None:
        for (size, relation), message in conditions.items():
            value = self._value(size)
            self.code.stop(Status.FAILED_CHECK, value if relation == "==" else value < 0, len(self.messages), 0, early)
            self.messages.append(message)

    def _loop(self, loop: Loop) -> None:
        code, turn = self.code, self.code.variable()
        code.move(turn.register, 0)
        to_test, head = code.jump_unless(0), code.land()
        self._entries(loop.body)
        code.land(to_test)
        exits = [] if loop.going == 1 else [code.jump_unless(self._value(loop.going))]
        # A Ctrl-C must not leave state half updated, so a loop that is sure to end then runs on.
        finishes = loop.count is not None and loop.going == 1 and not self.written.isdisjoint(self.plan.inputs)
        code.emit(Op.TURN, head, turn, LARGEST if loop.count is None else self._value(loop.count))
        code.body += (self.dims[loop.counter].register, int(not finishes))
        code.land(*exits)

    def _work(self, schedule: Schedule) -> _Work:
        if schedule in self.early_work:
            return self.early_work[schedule]
        cycles = schedule.cycles(self.dims)
        worthwhile = maximum(cycles // _CYCLES_PER_THREAD, 1)
        sharing = 1 if worthwhile == 1 else minimum(worthwhile, self.threads)
        units, scratch_bytes, parameters, opening = schedule.launch(self.dims, sharing)
        rounds = choose(sharing > 1, maximum(minimum(cycles // sharing // _CYCLES_PER_TASK, _TASKS_PER_THREAD), 1), 1)
        scratch_bytes = SCRATCH_HEADER + (0 if scratch_bytes == 0 else (units > 0) * padded(scratch_bytes))
        tasks = minimum(units, sharing * rounds)
        work = _Work(cycles, units, tasks, scratch_bytes, sharing, parameters, opening)
        if not any(map(is_late, (cycles, units, tasks, scratch_bytes, sharing, *parameters))):
            self.early_work[schedule] = work
        return work

    def _launch(self, step: Step, upcoming: Sequence[Entry]) -> None:
        code, schedule, zero = self.code, self.schedules[step], self.code.register(0)
        for node in step.written:
            self._make_room(node)
            self.written.add(node)
        work = self._work(schedule)
        scratch = (self.workspace, code.register(self.arena_bytes), self.scratch_bytes)
        if schedule not in self.early_work:
            self._require_room(self.scratch_room, minimum(work.tasks, self.threads) * work.scratch_bytes)
            scratch = (self.scratch_room, zero, code.register(work.scratch_bytes))
        addresses = []
        for slot, node in enumerate(step.buffers):
            if node.op == "constant":
                self.constants.append((code.new(), self.numbers[step], slot))
            addresses.append((self.constants[-1][0], zero) if node.op == "constant" else self._address(node))
        addresses += [(self.functions[helper.symbol], zero) for helper in schedule.helpers]
        integers = [*(self.dims[atom.args[0]] for atom in step.kernel.dims), *work.parameters]
        if schedule.streamed is not None:
            integers += (work.threads, *self._first_weights(upcoming))
        arguments = [*addresses, *((code.register(each), zero) for each in integers)]
        if len(arguments) > MAX_ARGUMENTS:
            raise UnsupportedError(f"a kernel would need more than {MAX_ARGUMENTS} tensors and sizes")
        code.emit(Op.LAUNCH, self.numbers[step], Count(code, self.functions[schedule.symbol]), work.cycles)
        code.body += (len(addresses), len(arguments), int(schedule.flushes_denormals))
        code.body += (code.register(work.units), code.register(work.tasks), *scratch)
        code.body += (register for pair in arguments for register in pair)

    def _first_weights(self, upcoming: Sequence[Entry]) -> tuple[Number, ...]:
        """The address and the `Opening` of the first of these to stream weights, if its sizes are known by now."""
        for step in takewhile(lambda entry: isinstance(entry, Step), upcoming):
            assert isinstance(step, Step)
            schedule, sizes = self.schedules[step], (self.dims[atom.args[0]] for atom in step.kernel.dims)
            if (
                schedule.streamed is not None
                and not any(map(is_late, sizes))
                and (opening := self._work(schedule).opening)
            ):
                self.constants.append((register := self.code.new(), self.numbers[step], schedule.streamed))
                return Count(self.code, register), *opening
        return (0,) * (1 + len(Opening._fields))

    def _address(self, node: Node) -> tuple[int, int]:
        if node in self.offsets:
            return self.workspace, self.code.register(self.offsets[node])
        return self.rooms[node] if node in self.rooms else self.bases[node], self.code.register(0)

    def _place(self, node: Node, early: bool = False) -> Place:
        shape = self.code.row(map(self._value, node.shape), early=early)
        return Place(*self._address(node), node.dtype.name, shape, len(node.shape))

    def _make_room(self, node: Node) -> None:
        if node in self.rooms:
            self._require_room(self.rooms[node], maximum(self._value(node.type.nbytes), 1))

    def _require_room(self, room: int, nbytes: Number) -> None:
        short = self.code.variable()  # not shared with an equal test, as the room may have grown since
        self.code.emit(ARITHMETIC["less"], short.register, Count(self.code, room + 1), nbytes)
        self.code.stop(Status.NEEDS_ROOM, short, room, nbytes)


def _index_checks(step: Step) -> str:
    return " or ".join({str(node.origin): None for node in step.nodes if node.op in ("take", "scatter", "bounded")})
