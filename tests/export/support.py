"""Building and running C programs on exported libraries."""

import io
import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from hybrid.codegen.cpu.library.tables import TYPES
from tests.emulators import found, qemu, wine

HERE = Path(__file__).parent
LINUX, ARM, WINDOWS, MACOS = "linux-x86_64", "linux-aarch64", "windows-x86_64", "macos-arm64"
SANITIZED = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
on_linux = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs Linux on x86-64")
# The tests read these from the header, so that it and the library must agree.
_HEADER = (HERE.parents[1] / "runtime" / "export" / "header.h").read_text()
STATUSES = {
    int(number): name for name, number in re.findall(r"HYBRID_(\w+) = (\d+)", _HEADER.split("hybrid_status;")[0])
}
RESET = None  # in the place of a job's inputs


def execute(*command, cwd, code=0):
    environment = {**os.environ, "ASAN_OPTIONS": "allocator_may_return_null=1"}
    words = list(map(str, command))
    done = subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == code, done.stdout + done.stderr
    return done


def compiler(target=LINUX):
    if target == MACOS:
        return [sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-macos"]
    if target == ARM:
        return [found("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu and libc6-dev-arm64-cross")]
    return [found(*(("cc", "gcc") if target == LINUX else ("x86_64-w64-mingw32-gcc", "gcc-mingw-w64-x86-64-win32")))]


def emulator(target, cpu=None):
    if target == LINUX:
        return [found("qemu-x86_64", "qemu-user"), "-cpu", cpu] if cpu else []
    return wine() if target == WINDOWS else qemu(cpu or "neoverse-n1", "/usr/aarch64-linux-gnu")


def link(folder, *arguments, target=LINUX):
    """Makes `program.exe` there. Only what the manual names is linked, and so no compiler's own library is needed."""
    system = ["-lm", "-lpthread"] if target in (LINUX, ARM) else []
    execute(*compiler(target), *arguments, *system, "-o", "program.exe", cwd=folder)
    return folder / "program.exe"


def through_example(program, *arrays, options=(), before=(), code=0):
    """The outputs, or what it says if it should fail."""
    folder = program.parent
    for stale in folder.glob("output_*.npy"):
        stale.unlink()
    for number, array in enumerate(arrays):
        path = folder / f"input_{number}.npy"
        path.write_bytes(array) if isinstance(array, bytes) else np.save(path, array)
    inputs = [f"input_{number}.npy" for number in range(len(arrays))]
    done = execute(*before, program, *options, *inputs, cwd=folder, code=code)
    outputs = [np.load(folder / f"output_{number}.npy") for number in range(len(list(folder.glob("output_*.npy"))))]
    assert not done.stdout and not (code and outputs)
    return done.stderr if code else outputs


class Result(NamedTuple):
    status: str
    text: str  # the instruction set, or after a failure the message
    outputs: list


class Runner:
    """Many programs in one executable."""

    def __init__(self, folder, programs, target=LINUX):
        self.folder, self.target = folder, target
        names = [f"m{number}" for number in range(len(programs))]
        for name, program in zip(names, programs, strict=True):
            program.export(folder / name, target=target)
        listed = " ".join(f"X({number}, {name})" for number, name in enumerate(names))
        lines = [*(f'#include "{name}/{name}.h"' for name in names), f"#define MODELS(X) {listed}", ""]
        (folder / "models.h").write_text("\n".join(lines))
        self.archives = [folder / name / f"lib{name}.a" for name in names]
        self.link()

    def link(self, *flags):
        # The whole path, since zig caches objects by their command lines.
        sources = f"-I{self.folder}", HERE / "runner.c", *self.archives
        self.program = link(self.folder, *flags, *sources, target=self.target)

    def run(self, jobs, cpu=None):
        """A job is a program's number and its inputs. Each program keeps one context for all its jobs."""
        with (self.folder / "jobs").open("wb") as file:
            for number, arrays in jobs:
                file.write(np.int64([number, -1 if arrays is RESET else len(arrays)]))
                for x in arrays or ():
                    kind = [each.name for each in TYPES].index(x.dtype.name) + 1
                    file.write(np.int64([kind, x.ndim, *x.shape, x.nbytes]).tobytes() + x.tobytes())
        done = execute(*emulator(self.target, cpu), self.program, cwd=self.folder)
        assert not done.stdout and (cpu or self.target != LINUX or not done.stderr)  # an emulator may warn
        stream = io.BytesIO((self.folder / "results").read_bytes())

        def number():
            return int.from_bytes(stream.read(8), "little")

        def tensor():
            dtype, shape = TYPES[number() - 1], [number() for _ in range(number())]
            return np.frombuffer(stream.read(number()), dtype.numpy).reshape(shape)

        return [
            Result(STATUSES[number()], stream.read(number()).decode(), [tensor() for _ in range(number())])
            for _ in jobs
        ]


_C_LIBRARY = "calloc free malloc memcmp memcpy memmove memset strcmp strlen"
_MATH = " ".join(f"{name} {name}f" for name in ("pow", "atan", "sin", "cos", "sincos", "fmod", "exp2", "exp10"))
_POSIX = "close getpid lseek mmap munmap open pthread_create pthread_join sched_yield strerror"
_LINUX = f"{_POSIX} __errno_location madvise sem_destroy sem_init sem_post sem_wait"
_LINUX += " sched_getaffinity sched_getcpu sched_setaffinity read strtol"
_SYSTEM = {
    LINUX: _LINUX,
    ARM: f"{_LINUX} getauxval",
    MACOS: f"{_POSIX} __error bzero sysconf dispatch_release dispatch_semaphore_create dispatch_semaphore_signal "
    "dispatch_semaphore_wait",
    WINDOWS: "CloseHandle CreateFileMappingW CreateFileW CreateSemaphoreW CreateThread GetActiveProcessorCount "
    "GetFileSizeEx GetLastError MapViewOfFile MultiByteToWideChar ReleaseSemaphore SwitchToThread UnmapViewOfFile "
    "WaitForSingleObject",
}


def check_symbols(archive, target):
    """It gives only names of its own, and needs only the system's: nothing that prints, aborts or is a compiler's."""
    listing = execute(found("llvm-nm", "llvm"), "--extern-only", "--print-armap", archive, cwd=archive.parent).stdout
    prefix, name = "_" * (target == MACOS), archive.stem.removeprefix("lib")
    symbols = re.findall(rf" (\w) {prefix}(\S+)$", listing, re.MULTILINE)
    given, needed = ({symbol for kind, symbol in symbols if (kind == "U") == wanted} for wanted in (False, True))
    assert f"{name}_run" in given and all(each.startswith(f"{name}_") for each in given)
    assert given == set(re.findall(rf"^{prefix}(\S+) in ", listing, re.MULTILINE))
    assert given == set(re.findall(rf"({name}_\w+)\(", (archive.parent / f"{name}.h").read_text()))
    assert "malloc" in needed and needed - {*f"{_C_LIBRARY} {_MATH} {_SYSTEM[target]}".split()} == set()
