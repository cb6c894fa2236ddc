"""Writes LLVM IR with Python's own syntax: `for i in f.loop(...)`, `with f.when(...)`, `a * b + c`.

No LLVM pass runs on the result. Instead, an instruction without side effects is written once, in the
outermost block that has its operands, and `Variable`s become phi nodes.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

BITS = {"i1": 1, "i8": 8, "i16": 16, "bfloat": 16, "i32": 32, "i64": 64, "float": 32, "double": 64, "ptr": 64}
_MANGLED = {"float": "f32", "double": "f64", "ptr": "p0"}
_FLOAT_PREDICATES = {"eq": "oeq", "ne": "une", "slt": "olt", "sle": "ole", "sgt": "ogt", "sge": "oge"}


@dataclass(eq=False, slots=True)
class Value:
    """A scalar or a vector. Operators treat integers as signed, and spread scalars and numbers over lanes."""

    function: Function
    name: str
    element: str
    lanes: int = 1
    depth: int = 0  # of the block that defines it

    @property
    def type(self) -> str:
        return vector_type(self.element, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def _arithmetic(self, op: str, a: Operand, b: Operand) -> Value:
        return self.function.binary("f" + op if self.is_float else op, a, b)

    def __add__(self, other: Operand) -> Value:
        return self if other == 0 and not self.is_float else self._arithmetic("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self if other == 0 and not self.is_float else self._arithmetic("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self._arithmetic("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self if other == 1 else self._arithmetic("mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Operand) -> Value:
        return self.function.binary("fdiv", self, other)

    def __floordiv__(self, other: Operand) -> Value:
        """For counts: the dividend is at least 0, and a divisor of 0 counts as 1."""
        return self if other == 1 else self.function.binary("udiv", self, self.function.maximum(other, 1))

    def __divmod__(self, other: Int) -> tuple[Value, Value]:
        return self // other, self - self // other * other

    def __rfloordiv__(self, other: int) -> Value:
        return self.function.constant(other, self.element) // self

    def __neg__(self) -> Value:
        return self.function.pure(f"fneg {self}", self.element, self.lanes, [self]) if self.is_float else 0 - self

    def __and__(self, other: Operand) -> Value:
        return self.function.binary("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return self.function.binary("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return self.function.binary("xor", self, other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Value:
        return self.function.binary("shl", self, other)

    def __rshift__(self, other: Operand) -> Value:
        return self.function.binary("ashr", self, other)

    def __lt__(self, other: Operand) -> Value:
        return self.function.compare("slt", self, other)

    def __le__(self, other: Operand) -> Value:
        return self.function.compare("sle", self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.function.compare("sgt", self, other)

    def __ge__(self, other: Operand) -> Value:
        return self.function.compare("sge", self, other)

    def eq(self, other: Operand) -> Value:
        return self.function.compare("eq", self, other)

    def ne(self, other: Operand) -> Value:
        return self.function.compare("ne", self, other)

    def convert(self, op: str, element: str) -> Value:
        if element == self.element:
            return self
        return self.function.pure(f"{op} {self} to {vector_type(element, self.lanes)}", element, self.lanes, [self])


Operand: TypeAlias = Value | int | float
Int: TypeAlias = Value | int


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _mangled(value: Value) -> str:
    return (f"v{value.lanes}" if value.lanes > 1 else "") + _MANGLED.get(value.element, value.element)


def _literal(number: float, element: str) -> str:
    if element == "ptr":
        return "null"
    if element in ("float", "double"):
        with np.errstate(over="ignore"):
            exact = float(np.float32(number)) if element == "float" else float(number)
        return "0x" + struct.pack(">d", exact).hex()
    half = 1 << (BITS[element] - 1)
    return str(bool(number)).lower() if element == "i1" else str((int(number) + half) % (2 * half) - half)


class Variable:
    """A value that changes. Each loop or branch that assigns to it must list it in `carry`."""

    def __init__(self, value: Value) -> None:
        self._value, self._home = value, list(value.function._blocks)

    @property
    def value(self) -> Value:
        return self._value

    @value.setter
    def value(self, value: Value) -> None:
        # Without its phi the LLVM may still verify, and each turn would start from the first value.
        if any(block not in self._home and self not in block.carry for block in value.function._blocks):
            raise AssertionError("a variable is assigned in a loop or branch that does not list it in `carry`")
        self._value = value


@dataclass(eq=False)
class _Block:
    label: str  # of the basic block that its lines end in
    carry: Sequence[Variable] = ()
    lines: list[str] = field(default_factory=list)
    known: dict[str, Value] = field(default_factory=dict)


class Function:
    def __init__(self, name: str, parameters: Sequence[str], result: str = "void", optimised: bool = True) -> None:
        """Unless it is `optimised`, it compiles several times as fast."""
        self.name, self._result = name, result
        self._attributes = "#0" if optimised else "#0 noinline optnone"
        self.parameters = [Value(self, f"%p{number}", element) for number, element in enumerate(parameters)]
        self.declarations: dict[str, str] = {}
        self._blocks = [_Block("entry")]
        self._numbers = itertools.count()

    def text(self, result: Operand | None = None) -> str:
        """The definition, which returns `result`."""
        returned = "void" if result is None else self.like(result, self._result)
        body = "\n  ".join([*self._blocks[0].lines, f"ret {returned}"])
        parameters = ", ".join(map(str, self.parameters))
        return f"define {self._result} @{self.name}({parameters}) {self._attributes} {{\nentry:\n  {body}\n}}"

    # Values

    def constant(self, number: float, element: str, lanes: int = 1) -> Value:
        literal = _literal(number, element)
        return Value(self, literal if lanes == 1 else f"splat ({element} {literal})", element, lanes)

    def constants(self, numbers: Sequence[int], element: str = "i32") -> Value:
        return Value(self, f"<{', '.join(f'{element} {number}' for number in numbers)}>", element, len(numbers))

    def like(self, operand: Operand, element: str, lanes: int = 1) -> Value:
        """The operand as a value of at least `lanes` lanes. A number gets the type `element`."""
        if not isinstance(operand, Value):
            return self.constant(operand, element, lanes)
        if operand.lanes >= lanes:
            return operand
        if not operand.name.startswith(("%", "@")):
            return Value(self, f"splat ({operand})", operand.element, lanes)
        vector = vector_type(operand.element, lanes)
        first = self.pure(f"insertelement {vector} poison, {operand}, i32 0", operand.element, lanes, [operand])
        return self.shuffle(first, first, [0] * lanes)

    def _alike(self, *operands: Operand) -> list[Value]:
        values = [each for each in operands if isinstance(each, Value)]
        element, lanes = values[0].element if values else "i64", max((each.lanes for each in values), default=1)
        return [self.like(each, element, lanes) for each in operands]

    def pure(self, text: str, element: str, lanes: int, operands: Sequence[Value]) -> Value:
        depth = max((operand.depth for operand in operands), default=0)
        block = self._blocks[depth]
        if text not in block.known:
            block.known[text] = Value(self, f"%v{next(self._numbers)}", element, lanes, depth)
            block.lines.append(f"{block.known[text].name} = {text}")
        return block.known[text]

    def here(self, text: str, element: str, lanes: int = 1) -> Value:
        """An instruction that stays where it is written."""
        value = self._fresh(element, lanes)
        self.do(f"{value.name} = {text}")
        return value

    def do(self, text: str) -> None:
        self._blocks[-1].lines.append(text)

    def _fresh(self, element: str, lanes: int) -> Value:
        return Value(self, f"%v{next(self._numbers)}", element, lanes, len(self._blocks) - 1)

    def binary(self, op: str, a: Operand, b: Operand) -> Value:
        a, b = self._alike(a, b)
        return self.pure(f"{op} {a}, {b.name}", a.element, a.lanes, [a, b])

    def compare(self, predicate: str, a: Operand, b: Operand) -> Value:
        a, b = self._alike(a, b)
        op = f"fcmp {_FLOAT_PREDICATES[predicate]}" if a.is_float else f"icmp {predicate}"
        return self.pure(f"{op} {a}, {b.name}", "i1", a.lanes, [a, b])

    def select(self, condition: Value, a: Operand, b: Operand) -> Value:
        a, b = (self.like(each, each.element, condition.lanes) for each in self._alike(a, b))
        return self.pure(f"select {condition}, {a}, {b}", a.element, a.lanes, [condition, a, b])

    def minimum(self, a: Any, b: Any) -> Any:
        """Of two signed integers."""
        return min(a, b) if isinstance(a, int) and isinstance(b, int) else self.intrinsic("smin", a, b)

    def maximum(self, a: Any, b: Any) -> Any:
        return max(a, b) if isinstance(a, int) and isinstance(b, int) else self.intrinsic("smax", a, b)

    def shuffle(self, a: Value, b: Value, picks: Sequence[int]) -> Value:
        if len(picks) == 1:
            return self.pure(f"extractelement {a}, i32 {picks[0]}", a.element, 1, [a])
        return self.pure(f"shufflevector {a}, {b}, {self.constants(picks)}", a.element, len(picks), [a, b])

    def any(self, mask: Value) -> Value:
        if mask.lanes == 1:
            return mask
        packed = self.bits(mask)
        return self.pure(f"icmp ne {packed}, 0", "i1", 1, [packed])

    def bits(self, mask: Value) -> Value:
        """An integer with a bit for each lane."""
        return self.pure(f"bitcast {mask} to i{mask.lanes}", f"i{mask.lanes}", 1, [mask])

    def _call_text(self, callee: str | Value, result: str, arguments: Sequence[Value]) -> str:
        if isinstance(callee, str):
            self.declarations[callee] = f"declare {result} @{callee}({', '.join(each.type for each in arguments)})"
        name = f"@{callee}" if isinstance(callee, str) else callee.name
        return f"call {result} {name}({', '.join(map(str, arguments))})"

    def call(self, callee: str | Value, *arguments: Operand, result: str = "void") -> Any:
        """Calls a function for its effect or its scalar result. Numbers are passed as i64."""
        text = self._call_text(callee, result, [self.like(each, "i64") for each in arguments])
        return self.do(text) if result == "void" else self.here(text, result)

    def intrinsic(self, name: str, *operands: Operand, hoisted: bool = True) -> Value:
        """An LLVM intrinsic whose operands and result all have one type."""
        values = self._alike(*operands)
        first = values[0]
        text = self._call_text(f"llvm.{name}.{_mangled(first)}", first.type, values)
        if not hoisted:
            return self.here(text, first.element, first.lanes)
        return self.pure(text, first.element, first.lanes, values)

    def instruction(self, name: str, element: str, lanes: int, *operands: Value) -> Value:
        """One of a target's own intrinsics, by its full name and the type of its result."""
        return self.pure(self._call_text(name, vector_type(element, lanes), operands), element, lanes, operands)

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        a, b, c = self._alike(a, b, c)
        return self.intrinsic("fmuladd", a, b, c) if a.is_float else a * b + c

    # Memory

    def at(self, pointer: Value, offset: Int, element: str) -> Value:
        """The address `offset` elements on, or one for each lane of `offset`."""
        if offset == 0:
            return pointer
        offset = self.like(offset, "i64")
        return self.pure(f"getelementptr {element}, {pointer}, {offset}", "ptr", offset.lanes, [pointer, offset])

    def stack(self, element: str, count: int) -> Value:
        value = Value(self, f"%v{next(self._numbers)}", "ptr")
        self._blocks[0].lines.insert(0, f"{value.name} = alloca {element}, i32 {count}, align 64")
        return value

    def zeros(self, size: int) -> Value:
        """The address of `size` bytes of zeros."""
        return self.filled(size, 0)

    def filled(self, size: int, byte: int) -> Value:
        """The address of `size` equal bytes."""
        name, content = f"filled{size}.{byte}", 'c"' + f"\\{byte:02x}" * size + '"' if byte else "zeroinitializer"
        self.declarations[name] = f"@{name} = private constant [{size} x i8] {content}, align 64"
        return Value(self, f"@{name}", "ptr")

    def load(self, address: Value, element: str, lanes: int = 1, mask: Value | None = None) -> Value:
        """Lanes outside the mask read nothing, and give 0. A vector of addresses gathers."""
        if mask is None and address.lanes == 1:
            return self.here(f"load {vector_type(element, lanes)}, {address}, align 1", element, lanes)
        zero = self.constant(0, element, lanes)
        name = f"llvm.masked.{'load' if address.lanes == 1 else 'gather'}.{_mangled(zero)}.{_mangled(address)}"
        return self.here(
            self._call_text(name, zero.type, [address, self.like(mask or 1, "i1", lanes), zero]), element, lanes
        )

    def store(self, value: Value, address: Value, mask: Value | None = None) -> None:
        if mask is None and address.lanes == 1:
            self.do(f"store {value}, {address}, align 1")
        else:
            name = f"llvm.masked.{'store' if address.lanes == 1 else 'scatter'}.{_mangled(value)}.{_mangled(address)}"
            self.call(name, value, address, self.like(mask or 1, "i1", value.lanes))

    def get(self, array: Value, position: Int, element: str = "i64") -> Value:
        return self.load(self.at(array, position, element), element)

    def put(self, array: Value, position: Int, value: Int) -> None:
        value = self.like(value, "i64")
        self.store(value, self.at(array, position, value.element))

    def prefetch(self, address: Value, level: int) -> None:
        self.call("llvm.prefetch.p0", address, *(self.constant(n, "i32") for n in (0, 4 - level, 1)))

    # Control

    def variable(self, initial: Operand, element: str = "i64", lanes: int = 1) -> Variable:
        return Variable(self.like(initial, element, lanes))

    def loop(self, start: Int, stop: Int, step: Int = 1, carry: Sequence[Variable] = ()) -> Iterator[Any]:
        """`for i in f.loop(...)` writes its body once, as a loop. Fixed bounds for 0 or 1 turn leave no loop."""
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and stop - start <= step:
            yield from range(start, stop, step)
            return
        with self.when(self.like(start, "i64") < stop, carry):
            counter = self.variable(start)
            with self.repeat([counter, *carry]) as again:
                position = counter.value
                yield position
                counter.value = position + step
                again.value = counter.value < stop

    @contextmanager
    def repeat(self, carry: Sequence[Variable] = ()) -> Iterator[Variable]:
        """Runs the block, and again for as long as it leaves true in the variable that it is given."""
        outer, label = self._blocks[-1], f"b{next(self._numbers)}"
        block, initial = _Block(label, carry), [each.value for each in carry]
        self._blocks.append(block)
        again = self.variable(1, "i1")
        heads = [self._fresh(value.element, value.lanes) for value in initial]
        for variable, head in zip(carry, heads, strict=True):
            variable.value = head
        yield again
        self._blocks.pop()
        outer.lines += [f"br label %{label}", f"{label}:"]
        for variable, head, first in zip(carry, heads, initial, strict=True):
            outer.lines.append(_phi(head, (first, outer.label), (variable.value, block.label)))
            last = variable.value
            variable.value = Value(self, last.name, last.element, last.lanes, len(self._blocks) - 1)
        outer.label = f"{label}.end"
        outer.lines += [*block.lines, f"br {again.value}, label %{label}, label %{outer.label}", f"{outer.label}:"]

    @contextmanager
    def when(self, condition: Value, carry: Sequence[Variable] = ()) -> Iterator[None]:
        outer, label = self._blocks[-1], f"b{next(self._numbers)}"
        block, initial = _Block(label, carry), [each.value for each in carry]
        self._blocks.append(block)
        yield
        self._blocks.pop()
        end = f"{label}.end"
        outer.lines += [f"br {condition}, label %{label}, label %{end}", f"{label}:", *block.lines]
        outer.lines += [f"br label %{end}", f"{end}:"]
        for variable, first in zip(carry, initial, strict=True):
            merged = self._fresh(first.element, first.lanes)
            outer.lines.append(_phi(merged, (first, outer.label), (variable.value, block.label)))
            variable.value = merged
        outer.label = end


def _phi(result: Value, *sources: tuple[Value, str]) -> str:
    return f"{result.name} = phi {result.type} " + ", ".join(f"[{value.name}, %{label}]" for value, label in sources)


def ceildiv(count: Any, divisor: Any) -> Any:
    """Of ints or values."""
    return (count + (divisor - 1)) // divisor


def module(functions: Sequence[tuple[Function, Operand | None]], vector_bytes: int) -> str:
    """The text of a module, from its functions and what each returns."""
    definitions = [function.text(result) for function, result in functions]
    own = {function.name for function, _ in functions}
    declarations = {name: text for f, _ in functions for name, text in f.declarations.items() if name not in own}
    width = max(8 * vector_bytes, 128)
    attributes = f'attributes #0 = {{ nounwind "min-legal-vector-width"="{width}" "prefer-vector-width"="{width}" }}'
    return "\n\n".join([*definitions, "\n".join(declarations.values()), attributes]) + "\n"
