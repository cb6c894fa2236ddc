"""The native driver: each entry of the plan language in plans that are put together here, and the C ABI."""

import _thread
import ctypes
import pickle
import re
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import hybrid as hy
from hybrid.codegen.cpu.counts import OPERATIONS, Count
from hybrid.codegen.cpu.driver.bytecode import LARGEST, Assembler
from hybrid.codegen.cpu.driver.image import Context, Status
from hybrid.codegen.cpu.driver.interpreter import Driver
from hybrid.ir.base import sizes
from hybrid.ir.base.sizes import dim
from hybrid.ir.base.types import Condition
from hybrid.ir.plan.steps import Assign, Branch, Check, HostCall, Loop, Plan, ReadSize
from hybrid.runtime.base.backend import Options
from hybrid.runtime.cpu import loader, runner
from hybrid.runtime.cpu.executable import CpuExecutable
from hybrid.runtime.cpu.host import host_target
from hybrid.runtime.cpu.native import native
from tests.compiler.guarded import assert_close, normal, run_guarded, workspace_bytes
from tests.plans import WIDTH, buffer, copy, counting_down, step

ROW = np.arange(WIDTH, dtype=np.float32)


def built(source, result, *schedule):
    """A second input has no elements, and gives the dimension n."""
    return CpuExecutable(Plan((source, buffer(dim("n"), 0)), (result,), schedule), Options(threads=2))


def run(executable, x, n=0):
    (result,) = executable.run(inputs := [x, np.empty((n, 0), np.float32)])
    np.testing.assert_array_equal(run_guarded(executable, *inputs)[0], result)
    return result


@pytest.fixture(scope="module")
def countdown():
    return built(*counting_down())


def test_a_loop_stacks_rows_until_its_data_ends_it(countdown):
    cases = [(0, 9), (1, 9), (1500, 9999), (1400, 9999), (70, 33), (5, 0)]
    results = [run(countdown, ROW + first, most) for first, most in cases]
    for result, (first, most) in zip(results, cases, strict=True):
        np.testing.assert_array_equal(result, ROW + first - np.arange(min(first, most))[:, None])


def test_threads_keep_their_own_sizes_and_rooms(countdown):
    def right(turns):
        (result,) = countdown.run([ROW + turns, np.empty((10_000 + turns, 0), np.float32)])
        return np.array_equal(result, ROW + turns - np.arange(turns)[:, None])

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(right, range(0, 3000, 13)))


def test_a_profile_counts_the_launches_that_the_data_asked_for(countdown):
    profile = countdown.profile([ROW + 7, np.empty((99, 0), np.float32)])
    assert [each.launches for each in profile.kernels] == [1, 8, 7, 7, 7]
    assert all(each.seconds > 0 for each in profile.kernels)


def test_memory_that_cannot_be_had_is_an_error_and_the_next_call_works(countdown, monkeypatch):
    def scarce(shape, dtype):
        return np.empty(shape if shape[0] < 20_000 else 1 << 60, dtype)

    countdown = CpuExecutable(countdown.plan, countdown.options)  # which has no room yet
    monkeypatch.setattr(runner, "recycled_empty", scarce)
    with pytest.raises(MemoryError, match="out of memory for a tensor of 16,480 bytes"):
        run(countdown, ROW + 500, 500)
    assert len(run(countdown, ROW + 3, 500)) == 3
    x, late = buffer(WIDTH), buffer(dim("length"))
    for power, need in [(3, "a tensor of 4000000000000000000 bytes"), (4, "a count past 64 bits")]:
        with pytest.raises(hy.ShapeError, match=need):
            run(built(x, late, Assign({"length": sizes.product([dim("n")] * power)}), copy(x, late)), ROW, 10**6)


def test_a_loop_takes_the_same_memory_for_any_number_of_turns():
    x, state, after, result = (buffer(WIDTH) for _ in range(4))
    body = step(lambda x: x + 1, state, after), copy(after, state)
    counting = built(x, result, copy(x, state), Loop("turn", dim("n"), body), copy(state, result))
    run(counting, ROW, 3)
    tracemalloc.start()
    (counted,) = counting.run([ROW, np.empty((3_000_000, 0), np.float32)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(counted, ROW + 3_000_000)
    assert peak < 10_000


def test_ctrl_c_ends_an_endless_loop():
    x, result = buffer(WIDTH), buffer(WIDTH)
    for body in [(), (copy(x, result),)]:
        endless = built(x, result, copy(x, result), Loop("turn", None, body, dim("n")))
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, _thread.interrupt_main).start()
            run(endless, ROW, 1)
        np.testing.assert_array_equal(run(endless, ROW, 0), ROW)


def test_only_the_branch_that_is_taken_runs_is_checked_and_takes_memory():
    x, result, huge = buffer(WIDTH), buffer(WIDTH), buffer(dim("n") * dim("n") * WIDTH)
    check = Check({Condition(dim("n") - 5, ">="): "n is too small"})
    then = check, copy(x, huge), step(hy.neg, x, result)
    executable = built(x, result, Branch(dim("n") % 2, then, (step(hy.square, x, result),)))
    for n, expected in [(0, ROW * ROW), (5, -ROW), (10**7, ROW * ROW)]:
        np.testing.assert_array_equal(run(executable, ROW, n), expected)
    with pytest.raises(hy.ShapeError, match="n is too small, with n=3"):
        run(executable, ROW, 3)


def test_all_values_of_an_assignment_come_from_before_it():
    x, result = buffer(0), buffer(dim("a"), dim("b"), 0)
    fibonacci = Loop("turn", dim("n"), (Assign({"a": dim("b"), "b": dim("a") + dim("b")}),))
    nested = built(x, result, Assign({"a": 0, "b": 1}), Loop("outer", 2, (fibonacci,)))
    assert [run(nested, ROW[:0], n).shape for n in (5, 0, 1)] == [(55, 89, 0), (0, 1, 0), (1, 2, 0)]


def test_a_kernel_divides_its_work_and_gets_its_scratch_memory_by_a_size_from_data():
    x, length, late = buffer(dim("all")), buffer(dtype=hy.int64), buffer(dim("kept"))
    order = buffer(dim("kept"), dtype=hy.int64)
    count = step(lambda x: (x > 0).sum(), x, length), ReadSize("kept", length)
    first = replace(step(lambda x: x.tanh(), late, late), buffers=(x, late))
    executable = built(x, order, *count, first, step(hy.argsort, late, order))
    for size in (10, 50_000, 0, 300):
        values = np.random.default_rng(size).permutation(np.linspace(-1, 1, size, dtype=np.float32))
        np.testing.assert_array_equal(run(executable, values), np.argsort(values[: size // 2]))


def test_a_host_function_runs_between_kernels_and_may_call_the_same_program():
    x, operand, answer, result = (buffer(WIDTH) for _ in range(4))

    def host(array):
        if array[0] > 0:
            raise LookupError("the host's own")
        return array if array[0] == 0 else executable.run([ROW, np.empty((0, 0), np.float32)])[0] + array

    schedule = step(hy.neg, x, operand), HostCall(host, operand, answer), step(lambda x: x + 1, answer, result)
    executable = built(x, result, *schedule)
    with pytest.raises(LookupError, match="the host's own"):
        run(executable, ROW - 1)
    np.testing.assert_array_equal(run(executable, ROW + 5), -2 * ROW - 3)


def test_any_array_of_the_right_type_will_do():
    program = hy.compile(hy.add, np.arange(3), np.arange(3), dynamic=[{0: "n"}] * 2)
    x = np.arange(8)
    for same in (pickle.loads(pickle.dumps(x)), x.astype(np.longlong), x.astype(">i8"), x.repeat(2)[::2], x.tolist()):
        np.testing.assert_array_equal(program(x, same), 2 * x)
    for wrong, problem in [(x[:4], "n is already 8"), (x[None], r"expected shape \[n\], got \[1, 8\]")]:
        with pytest.raises(hy.ShapeError, match=problem):
            program(x, wrong)
        np.testing.assert_array_equal(program(x, x), 2 * x)


def function(name, count):
    native()
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * count)(loader.address(name))


@pytest.mark.parametrize("op", OPERATIONS)
def test_arithmetic_is_pythons_or_stops(op):
    code = Assembler()
    a, b = (Count(code, code.new(), late=True) for _ in range(2))
    result = code.compute(op, a, b)
    code.stop(Status.DONE)
    words, context = np.array(code.body), np.array(code.registers)
    numbers = [0, 1, 2, 7, 12, 1 << 32, LARGEST]
    for pair in product([*numbers, *(-n for n in numbers)], repeat=2):
        context[[Context.CODE, Context.POSITION, a.register, b.register]] = words.ctypes.data, 0, *pair
        status, expected = function("hybrid_resume", 1)(context.ctypes.data), OPERATIONS[op](*pair)
        if -LARGEST - 1 <= expected <= LARGEST:
            assert (status, context[result.register]) == (Status.DONE, expected)
        else:
            assert status == Status.TOO_LARGE


def context_of(linked):
    """As a program in C would make it, with one thread."""
    image = linked.image
    context, code = np.array(image.registers), np.array(image.code)
    context[[Context.CODE, Context.THREADS]] = code.ctypes.data, 1
    context[list(image.functions.values())] = list(map(loader.address, image.functions))
    context[[register for register, _, _ in image.constants]] = linked.constants
    return context, code


def test_the_c_abi_runs_a_model_at_any_shape():
    model = hy.nn.Sequential(hy.nn.Linear(8, 64), hy.nn.GELU(), hy.nn.Linear(64, 5))
    program = hy.compile(model, normal(2, 8), dynamic=[{0: "rows"}], threads=1)
    context, _code = context_of(linked := program._executable.runner.linked)
    ((place, _),) = linked.image.outputs
    for rows in (3, 3, 900, 0, 1):
        x, dims = normal(rows, 8), (ctypes.c_int64 * 2)(rows, 8)
        assert function("hybrid_prepare", 2)(context.ctypes.data, dims) == Status.DONE
        assert context[Context.WORKSPACE_BYTES] == workspace_bytes(program, x.shape)
        workspace = np.empty(context[Context.WORKSPACE_BYTES], np.uint8)
        result = np.empty(context[place.shape :][: place.rank], place.dtype)
        buffers = (ctypes.c_void_p * 3)(*(each.ctypes.data for each in (workspace, x, result)))
        assert function("hybrid_run", 3)(context.ctypes.data, dims, buffers) == Status.DONE
        assert_close(result, model(hy.tensor(x)))
    for dims in [(1, 9), (1, 9), (-1, 8)]:
        assert function("hybrid_run", 3)(context.ctypes.data, (ctypes.c_int64 * 2)(*dims), None) == Status.WRONG_SHAPE


def test_the_c_abi_asks_for_room_and_resumes(countdown):
    context, _code = context_of(countdown.runner.linked)
    ((place, _),) = countdown.runner.image.outputs
    x, workspace, rooms = ROW + 6, np.empty(4096, np.uint8), {}
    buffers = (ctypes.c_void_p * 3)(workspace.ctypes.data, x.ctypes.data, None)
    status = function("hybrid_run", 3)(context.ctypes.data, (ctypes.c_int64 * 3)(WIDTH, 99, 0), buffers)
    while status == Status.NEEDS_ROOM:
        register, size = context[[Context.SUBJECT, Context.DETAIL]]
        rooms[register] = np.resize(rooms.get(register, workspace[:0]), size)
        context[register : register + 2] = rooms[register].ctypes.data, size
        status = function("hybrid_resume", 1)(context.ctypes.data)
    assert status == Status.DONE
    result = rooms[place.base].view(np.float32).reshape(context[place.shape :][: place.rank])
    np.testing.assert_array_equal(result, x - np.arange(6)[:, None])


def test_the_driver_needs_no_symbol_from_outside():
    declared = re.findall(r"^declare .*?@([\w.]+)", Driver(host_target("generic")).text(), re.MULTILINE)
    assert declared and all(name.startswith("llvm.") for name in declared)
