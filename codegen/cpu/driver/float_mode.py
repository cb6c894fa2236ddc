"""Denormals can make a multiplication a hundred times slower, so most contractions treat them as 0."""

from __future__ import annotations

from hybrid.codegen.cpu.llvm.emitter import Function, Value, Variable
from hybrid.codegen.cpu.targets import Target

_FLUSH_BITS = {"x86_64": 0x8040, "aarch64": 1 << 24}


class FloatMode:
    """A thread's mode within one function. Loops and branches that change it must carry `current`."""

    def __init__(self, f: Function, target: Target) -> None:
        self._f, self._arch, self._bits = f, target.arch, _FLUSH_BITS.get(target.arch, 0)
        self._own = f.constant(0, "i64")
        if self._arch == "x86_64":
            self._word = f.stack("i32", 1)
            f.call("llvm.x86.sse.stmxcsr", self._word)
            self._own = f.load(self._word, "i32").convert("zext", "i64")
        elif self._arch == "aarch64":
            self._own = f.call("llvm.aarch64.get.fpcr", result="i64")
        self.current = Variable(self._own)

    def flush(self, wanted: Value) -> None:
        """If `wanted` is 0, the mode is again the one that the function found."""
        mode = self._f.select(wanted.ne(0), self._own | self._bits, self._own)
        with self._f.when(mode.ne(self.current.value)):
            self._set(mode)
        self.current.value = mode

    def keep_denormals(self) -> None:
        self._set(self._own & ~self._bits)

    def _set(self, mode: Value) -> None:
        if self._arch == "x86_64":
            self._f.store(mode.convert("trunc", "i32"), self._word)
            self._f.call("llvm.x86.sse.ldmxcsr", self._word)
        elif self._arch == "aarch64":
            self._f.call("llvm.aarch64.set.fpcr", mode)
