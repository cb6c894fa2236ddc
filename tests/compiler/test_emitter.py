"""The emitter refuses what would be valid LLVM with a wrong meaning."""

import pytest

from hybrid.codegen.cpu.llvm.emitter import Function


@pytest.mark.parametrize(("outer", "inner"), [(False, False), (False, True), (True, False)])
def test_each_loop_around_an_assignment_must_carry_the_variable(outer, inner):
    f = Function("total", ["i64"])
    total = f.variable(0)
    with pytest.raises(AssertionError, match="carry"):
        for _ in f.loop(0, f.parameters[0], carry=[total] if outer else []):
            for number in f.loop(0, 9, carry=[total] if inner else []):
                total.value += number
