import re
from unittest import mock

import pytest

import hybrid as hy
from hybrid import nn
from hybrid.codegen.cpu.driver.interpreter import Driver
from hybrid.codegen.cpu.targets import VECTOR_TARGETS, generic_target
from hybrid.ir.passes.lowering import lower
from hybrid.ir.plan.fusion import fuse
from hybrid.runtime.cpu import host, jit
from hybrid.runtime.cpu.executable import modules_of, schedules_of
from tests.compiler.guarded import ISAS, normal

# What each target's assembly must hold, and what it must not.
MARKS = {
    "avx512": (r"vfmadd\d+p[sd]\s.*%zmm", r"$^"),
    "avx2": (r"vfmadd\d+p[sd]\s.*%ymm", r"%zmm|%k[0-7]|%[xy]mm(1[6-9]|[23]\d)"),
    "sse": (r"\tmulp[sd]\s.*%xmm", r"%[yz]mm|\tv[a-z]+\d*[a-z]*\t|\t(blendvp|roundp|pmulld|pshufb|insertps|movddup)"),
    "neon": (r"\tfmla\sv\d+\.(4s|2d)", r"\sz\d+\.[bhsd]"),
    "generic": (r"\t(muls[sd]|fmadd|fmul)\s", r"%[yz]mm|\t(mul|add)p[sd]|\tfmla\sv"),
}


def network(dtype):
    model = nn.Sequential(
        nn.Conv1d(5, 32, 3, padding=1),
        nn.GELU(),
        nn.MaxPool1d(2),
        nn.TransformerEncoderLayer(16, 2, 32, batch_first=True),
    ).to(dtype)
    return hy.trace(
        lambda x: model(x).tanh().log_softmax(-1).cumsum(1).sort(-1).values, hy.zeros(2, 5, 32, dtype=dtype)
    )


@pytest.mark.parametrize("dtype", [hy.float32, pytest.param(hy.float64, marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("target", [*VECTOR_TARGETS, generic_target(host.host_arch())], ids=lambda target: target.isa)
def test_each_target_uses_its_own_registers_and_no_wider_ones(target, dtype):
    """Targets that this machine lacks are cross-compiled."""
    modules = modules_of(schedules_of(fuse(lower(network(dtype))), target))
    assembly = "\n".join(jit.assembly(module, target) for module in modules)
    required, forbidden = MARKS[target.isa]
    assert re.search(required, assembly)
    assert not re.search(forbidden, assembly)
    assert not re.search(r"\b(expf?|logf?|tanhf?|erff?)\b", assembly), "a call to libm"


@pytest.mark.parametrize(("arch", "instruction"), [("x86_64", "ldmxcsr"), ("aarch64", "FPCR")])
def test_the_driver_compiles_for_both_architectures(arch, instruction):
    target = generic_target(arch)
    assert instruction in jit.assembly(Driver(target), target)


def test_the_default_is_the_best_that_the_host_has():
    program = hy.compile(hy.exp, normal(64))
    assert program.isa == hy.cpu.default_isa() == ISAS[0]
    assert ISAS[-1] == "generic"
    assert "define void @" in program.source("llvm")
    assert "\tret" in program.source("asm")
    with pytest.raises(hy.ArgumentError, match="'llvm' and 'asm'"):
        program.source("wgsl")


def test_a_target_that_the_host_lacks_is_refused():
    for isa in {target.isa for target in VECTOR_TARGETS} - set(ISAS):
        with pytest.raises(hy.DeviceError, match=f"cannot run {isa}; it has {ISAS[0]}"):
            hy.compile(hy.exp, normal(4), isa=isa)
    with pytest.raises(hy.ArgumentError, match="avx512, avx2, sse, neon, generic"):
        hy.compile(hy.exp, normal(4), isa="mmx")


def test_one_missing_feature_rules_a_target_out():
    features = {name: name != "fma" for target in VECTOR_TARGETS for name in target.features}
    with (
        mock.patch.object(host, "host_arch", lambda: "x86_64"),
        mock.patch.object(host, "x86_features", lambda: features),
    ):
        assert [target.isa for target in host.host_targets.__wrapped__()] == ["sse", "generic"]
