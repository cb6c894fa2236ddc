"""ONNX files, mutated field by field. Where Protocol Buffers reads one, its plain spelling must load the same."""

import copy
import struct
from dataclasses import dataclass

import numpy as np
import onnx
from google.protobuf.message import DecodeError

import hybrid as hy
from hybrid.ir.formats import write_graph
from hybrid.ir.graph.verify import verify
from hybrid.onnx.operators import OPERATORS
from tests.fuzzing.mutations import damaged_bytes, nearby
from tests.random_graphs import random_function

VARINT, FIXED64, DELIMITED, GROUP, GROUP_END, FIXED32 = range(6)

TEXTS = [
    """(float16[n, 4] x) => (float16[n, 4] y) <float16[4] w = {1, 2, 3, 4}, int64[1] axes = {1}> {
        s = Mul(x, w)  m = ReduceMean(s, axes)  c = Sub(s, m)  y = local.twice<slope = 0.5>(c) }
    <domain: "local", opset_import: ["": 21]>
    twice <slope> (a) => (b) { l = LeakyRelu<alpha: float = @slope>(a)  b = Add(l, l) }""",
    """(float[1, 2, h, 6] x) => (float[1, 1, a, b] y) <float[1, 2, 1, 2] w = {1, 2, 3, 4}, float[4] by = {1, 1, 2, 2},
        int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}> {
        p = Pad<mode = "reflect">(x, pads)  c = Conv<strides = [1, 2], pads = [0, 1, 0, 1], group = 1>(p, w)
        m = MaxPool<kernel_shape = [2, 2], ceil_mode = 1>(c)  a = AveragePool<kernel_shape = [1, 2]>(m)
        t = ConvTranspose<strides = [2, 1]>(a, w)  r = Resize<mode = "linear">(t, , by)  y = LRN<size = 3>(r) }""",
    """(float[n, 3] x, bool go) => (float[n, 3] y, float[3, n, 3] all) <int64 turns = {3}> {
        z = If(go) <then_branch = a () => (float[n, 3] r) { r = Neg(x) },
                    else_branch = b () => (float[n, 3] r) { r = Relu(x) }>
        y, all = Loop(turns, , z) <body = c (int64 i, bool on, float[n, 3] s)
            => (bool on, float[n, 3] t, float[n, 3] u) { t = Add(s, x)  u = Identity(t) }> }""",
    """(int64[n, 4] x) => (int64[m] y, int64[n, 2] top, float[n, 4, 3] hot) <int64[1] one = {1}, int64[1] two = {2},
        int64[1] flat = {-1}, int64 depth = {3}, float[2] levels = {0, 1}, int64[2] times = {2, 1}> {
        top, at = TopK(x, two)  s = Slice(x, one, two, one, one)  g = GatherElements<axis = 1>(x, at)
        a, b = Split<axis = 1, num_outputs = 2>(g)  j = Concat<axis = 0>(a, s, b)  t = Tile(j, times)
        r = Range(depth, depth, depth)  f = Reshape(t, flat)  y = Concat<axis = 0>(f, r)
        hot = OneHot(x, depth, levels) }""",
    """(float[t, 1, 2] x) => (float[t, 1, 1, 1] y, uint8[t, 1, 2] q, float[t, 2] e)
        <float[1, 3, 2] w = {1, 2, 3, 4, 5, 6},
        float[1, 3, 1] r = {1, 2, 3}, float scale = {0.5}, uint8 zero = {3}> {
        y = GRU<hidden_size = 1, activations = ["Sigmoid", "Tanh"]>(x, w, r)  q = QuantizeLinear(x, scale, zero)
        s = Shrink<bias = 1.5>(x)  e = Einsum<equation = "abc,abc->ac">(s, x) }""",
]


@dataclass
class Field:
    number: int
    encoding: int
    value: object  # an integer, bytes, or a list of fields


def varint(value):
    value &= (1 << 64) - 1
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def encoded(fields):
    parts = []
    for field in fields:
        body = encoded(field.value) if isinstance(field.value, list) else field.value
        body = varint(body) if field.encoding == VARINT else body
        parts.append(varint(field.number << 3 | field.encoding))
        parts.append(varint(len(body)) + body if field.encoding == DELIMITED else body)
        if field.encoding == GROUP:
            parts.append(varint(field.number << 3 | GROUP_END))
    return b"".join(parts)


def decoded(content, descriptor):
    fields, rest = [], iter(content)

    def number(byte):
        return byte if byte < 128 else byte & 127 | number(next(rest)) << 7

    for first in rest:
        field_number, encoding = divmod(number(first), 8)
        value = {FIXED32: 4, FIXED64: 8}.get(encoding) or number(next(rest))
        if encoding != VARINT:
            value = bytes(next(rest) for _ in range(value))
        inner = descriptor.fields_by_number[field_number].message_type
        fields.append(Field(field_number, encoding, decoded(value, inner) if inner else value))
    return fields


def places(fields):
    for position, field in enumerate(fields):
        yield fields, position
        if isinstance(field.value, list):
            yield from places(field.value)


def mutate(message, rng):
    everywhere = list(places(message))
    holder, position = rng.choice(everywhere)
    field = holder[position]
    alike = [each[n] for each, n in everywhere if (each[n].number, each[n].encoding) == (field.number, field.encoding)]
    match rng.randrange(12), field.value:
        case 0, _:
            del holder[position]
        case 1, _:
            holder.insert(rng.randrange(len(holder) + 1), copy.deepcopy(rng.choice(alike)))
        case 2, _:
            holder.append(Field(rng.choice([field.number, 77]), GROUP, [copy.deepcopy(field)]))
        case 3, _:
            encoding, value = rng.choice([(VARINT, 1), (DELIMITED, b"\1"), (FIXED32, bytes(4)), (FIXED64, bytes(8))])
            holder.append(Field(field.number, encoding, value))
        case 4, _:
            field.value = copy.deepcopy(rng.choice(alike).value)
        case _, list(inner):
            cut = rng.randrange(len(inner) + 1)
            holder[position : position + 1] = (
                Field(field.number, field.encoding, x) for x in (inner[:cut], inner[cut:])
            )
        case _, int(value):
            field.value = nearby(value, rng)
        case _, bytes() if field.encoding == FIXED32:
            field.value = struct.pack("<f", rng.choice([0, -0.0, -1, 1e-40, 1e38, np.inf, np.nan]))
        case _, bytes(value) if field.encoding == DELIMITED:
            if value.decode(errors="replace") in OPERATORS:
                field.value = rng.choice(sorted(OPERATORS)).encode()
            elif value and field.number in (5, 7, 9) and rng.random() < 0.7:  # a tensor's integers, packed or raw
                number, at = nearby(1, rng), rng.randrange(0, len(value), 8 if field.number == 9 else 1)
                new = (number % (1 << 64)).to_bytes(8, "little") if field.number == 9 else varint(number)
                field.value = value[:at] + new + value[at + (8 if field.number == 9 else 1) :]
            else:
                field.value = damaged_bytes(value, rng)


def outcome(content, path):
    path.write_bytes(content)
    try:
        graph = hy.onnx.load(path, seed=0)  # a mutation can add a random operator
    except hy.Error:
        return None
    verify(graph)
    document, tensors = write_graph(graph)
    return repr(document), [each.tobytes() for each in tensors.values()]


def prepare(folder):
    header, path = '<ir_version: 10, opset_import: ["": 21, "local": 1]> main ', folder / "model.onnx"
    originals = [onnx.parser.parse_model(header + text).SerializeToString() for text in TEXTS] * 3
    for seed in range(5):
        function, arrays = random_function(seed)
        hy.onnx.save(hy.trace(function, *arrays, dynamic=[{0: "rows"}]), path)
        originals.append(path.read_bytes())
    assert all(outcome(content, path) for content in originals)

    def attempt(rng):
        message = decoded(rng.choice(originals), onnx.ModelProto.DESCRIPTOR)
        for _ in range(rng.choice([1, 1, 2, 3])):
            mutate(message, rng)
        content = damaged_bytes(encoded(message), rng) if rng.random() < 0.1 else encoded(message)
        ours = outcome(content, path)
        try:
            plain = onnx.ModelProto.FromString(content)
        except DecodeError:  # perhaps in a field that we have no need to read
            return "loaded" if ours else "refused"
        plain.DiscardUnknownFields()
        assert ours == outcome(plain.SerializeToString(), path), "Protocol Buffers reads it differently"
        return "loaded" if ours else "refused"

    return attempt
