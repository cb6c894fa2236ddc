"""The patterns that rewrites are written with."""

import pytest

from hybrid.ir.base.dtypes import float32
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.builder import Builder, emit, rewrite
from hybrid.ir.passes.patterns import ANY, LITERAL, X, op, rule


@pytest.fixture
def builder():
    with Builder().active() as builder:
        yield builder


def test_operands_match_in_either_order_only_where_they_commute(builder):
    a = builder.parameter("a", TensorType(float32, (3,)))
    assert (X * 2).match(emit("mul", 2, a)) == {"x": a}
    assert (X * 2).match(emit("mul", 3, a)) is None
    assert (X / 2).match(emit("div", 2, a)) is None
    assert set((op.exp(X) | X + LITERAL.named("term")).match(emit("add", a, 1))) == {"x", "term"}


def test_a_repeated_name_is_one_node_and_earlier_choices_are_undone_for_it(builder):
    a, b = (builder.parameter(name, TensorType(float32, (3,))) for name in "ab")
    pattern = (X + ANY) / X
    assert pattern.match(emit("div", emit("add", a, b), b)) == {"x": b}
    assert pattern.match(emit("div", emit("add", a, a), b)) is None


@pytest.mark.parametrize("shared", [False, True])
def test_once_leaves_shared_values_alone(builder, shared):
    inner = emit("exp", builder.parameter("a", TensorType(float32, (3,))))
    graph = builder.finish([emit("log", inner), inner] if shared else [emit("log", inner)])
    cancel = rule(op.log(op.exp(X).once()))(lambda node, x: x)
    assert rewrite(graph, [cancel]).results[0].op == ("log" if shared else "input")


def test_mistakes_in_a_rule_fail_where_it_is_defined():
    with pytest.raises(AttributeError, match="no operation is named exq"):
        op.exq(X)
    with pytest.raises(TypeError, match="'y'"):
        rule(op.exp(X))(lambda node, y: y)
    with pytest.raises(TypeError, match="operation at its root"):
        rule(X)(lambda node, x: x)
