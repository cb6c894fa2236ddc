"""Rare spellings of a file mean what they mean to Protocol Buffers."""

import numpy as np
import onnx
import pytest

import hybrid as hy
from hybrid.ir.graph.interpreter import interpret
from hybrid.onnx.wire import Message
from tests.fuzzing.onnx_files import DELIMITED, GROUP, VARINT, Field, decoded, encoded
from tests.onnx_.support import model_from

MODEL = model_from(
    "(float[2] x) => (float[2] y) { s = Add(x, w) y = LeakyRelu<alpha = 0.5>(s) }", w=np.array([1, -9], "f")
)
GRAPH, NODE, INPUT = 7, 1, 11


def fields():
    return decoded(MODEL.SerializeToString(), onnx.ModelProto.DESCRIPTOR)


def inside(message, *numbers):
    for number in numbers:
        message = [field.value for field in message if field.number == number][-1]
    return message


def result(message, folder):
    (folder / "model.onnx").write_bytes(encoded(message))
    return interpret(hy.onnx.load(folder / "model.onnx"), [np.ones(2, "f")])[0].tolist()


def assert_unchanged(message, folder):
    theirs = onnx.ModelProto.FromString(encoded(message))
    theirs.DiscardUnknownFields()
    assert (theirs, result(message, folder)) == (MODEL, [2, -4])


@pytest.mark.parametrize("path", [(GRAPH,), (GRAPH, INPUT, 2, 1)])
def test_the_parts_of_a_message_merge(path, tmp_path):
    message = fields()
    whole = inside(message, *path)
    inside(message, *path[:-1]).append(Field(path[-1], DELIMITED, whole[1:]))
    del whole[1:]
    assert_unchanged(message, tmp_path)


@pytest.mark.parametrize("path", [(), (GRAPH,), (GRAPH, NODE), (GRAPH, NODE, 5), (GRAPH, 5)])
def test_groups_are_skipped_with_all_that_is_in_them(path, tmp_path):
    message = fields()
    lookalikes = [Field(number, DELIMITED, b"Neg") for number in range(1, 10)]
    inside(message, *path).append(Field(99, GROUP, [*lookalikes, Field(99, GROUP, lookalikes), *lookalikes]))
    assert_unchanged(message, tmp_path)


def test_a_field_in_the_wrong_encoding_is_unknown(tmp_path):
    message = fields()
    inside(message, GRAPH, NODE, 5).extend([Field(2, DELIMITED, np.float32(9).tobytes()), Field(20, DELIMITED, b"\2")])
    inside(message, GRAPH, NODE).append(Field(4, VARINT, 1))
    assert_unchanged(message, tmp_path)


@pytest.mark.parametrize(
    ("ending", "cause"), [(b"\x7b", "still open"), (b"\x7c", "not open"), (b"\x7b\x74", "not open")]
)
def test_groups_that_do_not_match(ending, cause, tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL.SerializeToString() + ending)
    with pytest.raises(hy.FormatError, match=cause):
        hy.onnx.load(tmp_path / "model.onnx")


@pytest.mark.parametrize("count", [64, 65, 66, 67, 5000])
def test_long_lists_are_read_in_runs(count):
    integers = [(-1) ** n * 7 ** (n % 22) for n in range(count)]
    for number, values in ((8, integers), (7, [n / 4 for n in range(count)])):
        content = onnx.helper.make_attribute("list", values).SerializeToString()
        message = Message(content * 2, slice(0, 2 * len(content)))
        assert (message.integers(8) if number == 8 else message.fixed_array(7, "<f4").tolist()) == values * 2
        assert (message.integer(8) if number == 8 else message.real(7)) == values[-1]
