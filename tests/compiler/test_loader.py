"""Our own loader of object code, and our own reading of the CPU's features."""

import ctypes
import math
from typing import NamedTuple

import pytest
from llvmlite import binding

import hybrid as hy
from hybrid.codegen.cpu.schedules.tiles import Tiles
from hybrid.codegen.cpu.targets import EXTENSIONS, VECTOR_TARGETS
from hybrid.ir.base.dtypes import float32
from hybrid.runtime.cpu import features, jit, loader
from hybrid.runtime.cpu.host import host_arch, host_target


class Text(NamedTuple):
    symbol: str
    source: str

    def text(self):
        return self.source


def loaded(symbol, source):
    jit.load([Text(symbol, source)], host_target("generic"))
    return ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double, ctypes.c_int64)(loader.address(symbol))


def test_constants_tables_large_frames_and_calls_of_other_modules_and_of_the_c_library():
    loaded("loader_half", "define double @loader_half(double %x, i64 %n) { %y = fmul double %x, 0.5\n ret double %y }")
    cases = [
        f"case{n}:\n %r{n} = {op} double %p, {n}.25\n ret double %r{n}"
        for n, op in enumerate(["fadd", "fmul", "frem"] * 4)
    ]
    function = loaded(
        "loader_all",
        f"""
        declare double @loader_half(double, i64)
        declare double @llvm.pow.f64(double, double)
        @table = private constant [2 x double] [double 1.5, double 2.5]
        define double @loader_all(double %x, i64 %n) {{
          %frame = alloca double, i32 20000
          store volatile double %x, ptr %frame
          %odd = and i64 %n, 1
          %place = getelementptr double, ptr @table, i64 %odd
          %exponent = load double, ptr %place
          %half = call double @loader_half(double %x, i64 0)
          %p = call double @llvm.pow.f64(double %half, double %exponent)
          switch i64 %n, label %case0 [{" ".join(f"i64 {n}, label %case{n}" for n in range(1, 12))}]
          {chr(10).join(cases)}
        }}""",
    )
    for n in range(12):
        power, constant = 4 ** (1.5 + n % 2), n + 0.25
        assert function(8, n) == (power + constant, power * constant, math.fmod(power, constant))[n % 3]


def test_a_function_that_is_nowhere_is_an_error_and_no_crash():
    source = "declare void @nowhere()\n define void @loader_lacking() { call void @nowhere()\n ret void }"
    for _ in range(2):
        with pytest.raises(hy.DeviceError, match="calls nowhere"):
            loaded("loader_lacking", source)


@pytest.mark.skipif(host_arch() != "x86_64", reason="LLVM lists no features of this architecture")
def test_the_features_are_those_that_llvm_finds():
    ours, theirs = features.x86_features(), binding.get_host_cpu_features()
    targets = [each for each in VECTOR_TARGETS if each.arch == "x86_64"]
    assert {name for each in targets for name in (*each.features, *EXTENSIONS.get(each.isa, ()))} <= ours.keys()
    assert ours == {name: theirs[name] for name in ours}


def test_modules_that_compile_side_by_side_give_the_same_code(monkeypatch):
    monkeypatch.setenv("HYBRID_CACHE_BYTES", "0")
    modules, results = [Tiles(host_target(None), float32, float32, vectors) for vectors in (1, 2)], []
    for threads in (1, 3):
        monkeypatch.setattr(jit, "default_threads", lambda threads=threads: threads)
        results.append(list(jit.objects_of(modules, modules[0].target).items()))
    assert results[0] == results[1] and len(results[0]) == 2


def test_a_fault_in_any_module_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(jit, "default_threads", lambda: 4)
    modules = [Text(f"faulty{n}", "nonsense" * (n == 5)) for n in range(8)]
    with pytest.raises(RuntimeError, match="parsing"):
        jit.objects_of(modules, host_target(None))
