"""The operating systems that a library is written for: how each maps a file, and starts and wakes a thread."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Literal

from hybrid.codegen.cpu.driver.layout import LINUX_FUNCTIONS, Pool, Seat
from hybrid.codegen.cpu.library import processors
from hybrid.codegen.cpu.library.writing import Body, Module, Part
from hybrid.codegen.cpu.llvm.emitter import Value, Variable

_THREAD, _SEMAPHORE = Seat.OWNER, Seat.OWNER + 1  # a sem_t takes four words


class System(ABC):
    """Each method writes its calls into `f`. A lock is a semaphore, so a release is never lost."""

    container: Literal["elf", "coff", "macho"]
    give_way: str  # a function that lets another thread have the core
    pool_functions: Mapping[Pool, str] = {}  # those that the pool calls as they are
    certain: tuple[str, ...] = ()  # extensions that all its CPUs have
    attributes = ""  # of every function

    def __init__(self, arch: str, triple: str) -> None:
        self.arch, self.triple = arch, triple

    def features(self, f: Body) -> Value:
        return processors.x86_features(f) if self.arch == "x86_64" else processors.linux_arm_features(f)

    def define_support(self, module: Module) -> None:  # noqa: B027
        """What compiled code would otherwise need from a compiler's own library."""

    def use_huge_pages(self, f: Body, address: Value, size: Value) -> None:  # noqa: B027
        """A hint."""

    @abstractmethod
    def cores(self, f: Body) -> Value: ...

    @abstractmethod
    def process(self, f: Body) -> Value:
        """A number that changes with a fork, after which the workers are gone."""

    @abstractmethod
    def map(self, f: Body, path: Value) -> tuple[Value, Value, list[Part]]:
        """The address, or null; the size, which is -1 if the file does not open; and the reason for a failure."""

    @abstractmethod
    def unmap(self, f: Body, address: Value, size: Value) -> None: ...

    @abstractmethod
    def new_lock(self, f: Body, seat: Value) -> Value:
        """One that is held, or null."""

    @abstractmethod
    def acquire(self, f: Body, lock: Value) -> None: ...

    @abstractmethod
    def release(self, f: Body, lock: Value) -> None: ...

    @abstractmethod
    def delete_lock(self, f: Body, lock: Value) -> None: ...

    @abstractmethod
    def start(self, f: Body, function: Value, seat: Value) -> Value:
        """Whether the thread has started."""

    @abstractmethod
    def join(self, f: Body, seat: Value) -> None: ...


class _Posix(System):
    give_way = "sched_yield"
    _errno: str
    _open_flags: int  # O_RDONLY, O_CLOEXEC, and O_NONBLOCK so that a pipe fails at once

    def process(self, f: Body) -> Value:
        return _widened(f.call("getpid", result="i32"))

    def map(self, f: Body, path: Value) -> tuple[Value, Value, list[Part]]:
        seek_end, read, private = f.i32(2), f.i32(1), f.i32(2)
        address, size, errno = Variable(f.null), f.variable(-1), f.call(self._errno, result="ptr")
        file = f.call("open", path, f.i32(self._open_flags), result="i32")
        reason = Variable(f.load(errno, "i32"))
        with f.when(file >= 0, [address, size, reason]):
            size.value = f.call("lseek", file, 0, seek_end, result="i64")
            mapped = f.call("mmap", f.null, size.value, read, private, file, 0, result="ptr")
            address.value = f.select(mapped.convert("ptrtoint", "i64").eq(-1), f.null, mapped)
            reason.value = f.load(errno, "i32")
            f.call("close", file, result="i32")
        text = Variable(f.null)
        with f.when(address.value.eq(0), [text]):
            text.value = f.call("strerror", reason.value, result="ptr")
        return address.value, size.value, [text.value]

    def unmap(self, f: Body, address: Value, size: Value) -> None:
        f.call("munmap", address, size, result="i32")

    def start(self, f: Body, function: Value, seat: Value) -> Value:
        thread = f.at(seat, _THREAD, "i64")
        return _widened(f.call("pthread_create", thread, f.null, function, seat, result="i32")).eq(0)

    def join(self, f: Body, seat: Value) -> None:
        f.call("pthread_join", f.get(seat, _THREAD), f.null, result="i32")


class _Linux(_Posix):
    container, _errno, _open_flags = "elf", "__errno_location", 0o2000000 | 0o4000
    pool_functions = LINUX_FUNCTIONS
    _MASK_WORDS, _MADV_HUGEPAGE, _HUGE_PAGE, _TEXT_BYTES = 128, 14, 2 << 20, 64

    def cores(self, f: Body) -> Value:
        """Those that the process's affinity and its container's quota allow."""
        mask, count = f.stack("i64", self._MASK_WORDS), f.variable(0)
        with f.when(f.call("sched_getaffinity", f.i32(0), 8 * self._MASK_WORDS, mask, result="i32").eq(0), [count]):
            for word in f.loop(0, self._MASK_WORDS, carry=[count]):
                count.value += f.intrinsic("ctpop", f.get(mask, word))
        quota, period = self._numbers_in(f, "/sys/fs/cgroup/cpu.max")
        old_quota, _ = self._numbers_in(f, "/sys/fs/cgroup/cpu/cpu.cfs_quota_us")  # version 1 of control groups
        old_period, _ = self._numbers_in(f, "/sys/fs/cgroup/cpu/cpu.cfs_period_us")
        for allowed, length in ((quota, period), (old_quota, old_period)):
            whole = f.minimum(count.value, allowed // length)
            count.value = f.select((allowed > 0) & (length > 0), whole, count.value)
        return count.value

    def _numbers_in(self, f: Body, path: str) -> tuple[Value, Value]:
        """The first two in a short file. They are 0 if it is absent, or starts with a word such as "max"."""
        text, rest, length = f.stack("i8", self._TEXT_BYTES), f.stack("ptr", 1), f.variable(0)
        file = f.call("open", f.address(path), f.i32(self._open_flags), result="i32")
        with f.when(file >= 0, [length]):
            length.value = f.maximum(f.call("read", file, text, self._TEXT_BYTES - 1, result="i64"), 0)
            f.call("close", file, result="i32")
        f.put(text, length.value, f.constant(0, "i8"))
        first = f.call("strtol", text, rest, f.i32(10), result="i64")
        return first, f.call("strtol", f.get(rest, 0, "ptr"), f.null, f.i32(10), result="i64")

    def use_huge_pages(self, f: Body, address: Value, size: Value) -> None:
        skipped = -address.convert("ptrtoint", "i64") & self._HUGE_PAGE - 1
        whole = (size - skipped) & -self._HUGE_PAGE
        with f.when(whole > 0):
            f.call("madvise", f.at(address, skipped, "i8"), whole, f.i32(self._MADV_HUGEPAGE), result="i32")

    def new_lock(self, f: Body, seat: Value) -> Value:
        lock = f.at(seat, _SEMAPHORE, "i64")
        return f.select(f.call("sem_init", lock, f.i32(0), f.i32(0), result="i32").eq(0), lock, f.null)

    def acquire(self, f: Body, lock: Value) -> None:
        with f.repeat() as again:  # a signal ends the wait
            again.value = f.call("sem_wait", lock, result="i32").ne(0)

    def release(self, f: Body, lock: Value) -> None:
        f.call("sem_post", lock, result="i32")

    def delete_lock(self, f: Body, lock: Value) -> None:
        f.call("sem_destroy", lock, result="i32")


class _MacOS(_Posix):
    container, _errno, _open_flags = "macho", "__error", 0x1000000 | 0x4
    certain = ("dotprod",)
    attributes = '"frame-pointer"="non-leaf"'  # Apple's ABI asks for it
    _SC_NPROCESSORS_ONLN = 58

    def features(self, f: Body) -> Value:
        return f.constant(-1, "i64")

    def cores(self, f: Body) -> Value:
        return _widened(f.call("sysconf", f.i32(self._SC_NPROCESSORS_ONLN), result="i64"))

    def new_lock(self, f: Body, seat: Value) -> Value:
        lock: Value = f.call("dispatch_semaphore_create", 0, result="ptr")
        return lock

    def acquire(self, f: Body, lock: Value) -> None:
        f.call("dispatch_semaphore_wait", lock, -1, result="i64")

    def release(self, f: Body, lock: Value) -> None:
        f.call("dispatch_semaphore_signal", lock, result="i64")

    def delete_lock(self, f: Body, lock: Value) -> None:
        f.call("dispatch_release", lock)


class _Windows(System):
    container, give_way = "coff", "SwitchToThread"
    attributes = '"probe-stack"="probe_stack"'  # Microsoft's compiler and MinGW name theirs differently
    _PROBE = (  # touches each page of the rax bytes below the stack, in order, and keeps all registers
        "51 50 488d4c2418"  # push rcx; push rax; lea rcx, [rsp + 24]
        "483d00100000 7211"  # next: cmp rax, 4096; jb last
        "4881e900100000 8401 482d00100000 ebe7"  # sub rcx, 4096; test [rcx], al; sub rax, 4096; jmp next
        "4829c1 8401"  # last: sub rcx, rax; test [rcx], al
        "58 59 c3"  # pop rax; pop rcx; ret
    )
    _LONGEST_PATH = 4096

    def define_support(self, module: Module) -> None:
        processors.define_in_bytes(module, "void @probe_stack()", self._PROBE)

    def cores(self, f: Body) -> Value:
        all_groups = f.constant(0xFFFF, "i16")
        return _widened(f.call("GetActiveProcessorCount", all_groups, result="i32"))

    def process(self, f: Body) -> Value:
        return f.constant(0, "i64")

    def map(self, f: Body, path: Value) -> tuple[Value, Value, list[Part]]:
        utf8, reading, read_or_delete, existing, read_only, map_read = map(f.i32, (65001, 1 << 31, 5, 3, 2, 4))
        wide, size, address, zero = f.stack("i16", self._LONGEST_PATH), f.stack("i64", 1), Variable(f.null), f.i32(0)
        f.put(size, 0, -1)
        room = f.i32(self._LONGEST_PATH)
        with f.when(f.call("MultiByteToWideChar", utf8, zero, path, f.i32(-1), wide, room, result="i32").eq(0)):
            f.put(wide, 0, 0)  # which names no file
        file = f.call("CreateFileW", wide, reading, read_or_delete, f.null, existing, zero, f.null, result="ptr")
        reason = Variable(f.call("GetLastError", result="i32"))
        with f.when(file.convert("ptrtoint", "i64").ne(-1), [address, reason]):
            f.call("GetFileSizeEx", file, size, result="i32")
            mapping = f.call("CreateFileMappingW", file, f.null, read_only, zero, zero, f.null, result="ptr")
            with f.when(mapping.ne(0), [address]):
                address.value = f.call("MapViewOfFile", mapping, map_read, zero, zero, 0, result="ptr")
                f.call("CloseHandle", mapping, result="i32")
            reason.value = f.call("GetLastError", result="i32")
            f.call("CloseHandle", file, result="i32")
        return address.value, f.get(size, 0), ["Windows error ", reason.value]

    def unmap(self, f: Body, address: Value, size: Value) -> None:
        f.call("UnmapViewOfFile", address, result="i32")

    def new_lock(self, f: Body, seat: Value) -> Value:
        lock: Value = f.call("CreateSemaphoreW", f.null, f.i32(0), f.i32(2), f.null, result="ptr")
        return lock

    def acquire(self, f: Body, lock: Value) -> None:
        f.call("WaitForSingleObject", lock, f.i32(-1), result="i32")

    def release(self, f: Body, lock: Value) -> None:
        f.call("ReleaseSemaphore", lock, f.i32(1), f.null, result="i32")

    def delete_lock(self, f: Body, lock: Value) -> None:
        f.call("CloseHandle", lock, result="i32")

    def start(self, f: Body, function: Value, seat: Value) -> Value:
        thread: Value = f.call("CreateThread", f.null, 0, function, seat, f.i32(0), f.null, result="ptr")
        f.put(seat, _THREAD, thread)
        return thread.ne(0)

    def join(self, f: Body, seat: Value) -> None:
        self.acquire(f, thread := f.get(seat, _THREAD, "ptr"))
        f.call("CloseHandle", thread, result="i32")


def _widened(number: Value) -> Value:
    return number.convert("sext", "i64")


SYSTEMS: dict[str, System] = {
    "linux-x86_64": _Linux("x86_64", "x86_64-unknown-linux-gnu"),
    "linux-aarch64": _Linux("aarch64", "aarch64-unknown-linux-gnu"),
    "windows-x86_64": _Windows("x86_64", "x86_64-pc-windows-gnu"),
    "macos-arm64": _MacOS("aarch64", "arm64-apple-macosx11.0.0"),
}
