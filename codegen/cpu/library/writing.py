"""What the library's code needs beyond the emitter: constant data, early returns, and error messages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple, TypeAlias

from hybrid.codegen.cpu.llvm.emitter import Function, Int, Operand, Value, Variable

MESSAGE_BYTES = 1024
_DIGITS = 24  # room for any int64, its sign and a terminator


class Code(IntEnum):
    """The header's `hybrid_status`."""

    OK = 0
    BAD_ARGUMENT = 1
    BAD_TYPE = 2
    BAD_SHAPE = 3
    BAD_INDEX = 4
    BAD_WEIGHTS = 5
    BAD_CPU = 6
    NO_MEMORY = 7
    NO_THREAD = 8
    BUSY = 9


class Symbol(NamedTuple):
    """The address of a function or of constant data."""

    name: str


Word: TypeAlias = int | Symbol


def bytes_literal(content: bytes) -> str:
    """Every byte is escaped, so no text can end the literal."""
    escaped = "\\" + content.hex("\\") if content else ""
    return f'[{len(content)} x i8] c"{escaped}"'


def encoded(text: str) -> bytes:
    """As UTF-8 for a C string, which cannot hold a NUL."""
    return text.replace("\0", "\\x00").encode(errors="backslashreplace")


class Module:
    """Functions, and constants of which equal ones are shared."""

    def __init__(self) -> None:
        self.functions: list[tuple[Function, Operand | None]] = []
        self.definitions: list[str] = []
        self._constants: dict[str, Symbol] = {}

    def _constant(self, literal: str, alignment: int) -> Symbol:
        if literal not in self._constants:
            self._constants[literal] = symbol = Symbol(f"data.{len(self._constants)}")
            self.definitions.append(f"@{symbol.name} = private constant {literal}, align {alignment}")
        return self._constants[literal]

    def bytes(self, content: bytes) -> Symbol:
        return self._constant(bytes_literal(content), 1)

    def text(self, text: str) -> Symbol:
        return self.bytes(encoded(text) + b"\0")

    def words(self, words: Iterable[Word]) -> Symbol:
        items = [f"ptr @{word.name}" if isinstance(word, Symbol) else f"i64 {int(word)}" for word in words]
        if all(item.startswith("i64") for item in items):
            return self._constant(f"[{len(items)} x i64] [{', '.join(items)}]", 8)
        return self._constant(f"{{{', '.join(item[:3] for item in items)}}} {{{', '.join(items)}}}", 8)

    def records(self, records: Iterable[Iterable[Word]]) -> Symbol:
        """A list of the records' addresses."""
        return self.words([self.words(record) for record in records])

    def define(
        self, name: str, parameters: str, result: str = "void", optimised: bool = False, otherwise: int = 0
    ) -> Body:
        """A function that returns `otherwise` unless it leaves earlier. Spaces part the parameters' types."""
        body = Body(self, name, parameters.split(), result, optimised)
        self.functions.append((body, None if result == "void" else otherwise))
        return body


class Extents(NamedTuple):
    """A shape in a message."""

    address: Value
    rank: Value


Part: TypeAlias = str | int | Value | Extents  # a pointer stands for a C string


class Body(Function):
    def __init__(self, module: Module, name: str, parameters: list[str], result: str, optimised: bool) -> None:
        super().__init__(name, parameters, result, optimised)
        self.module = module

    def address(self, of: Symbol | str) -> Value:
        """Of a symbol, or of a text."""
        return Value(self, f"@{(self.module.text(of) if isinstance(of, str) else of).name}", "ptr")

    def function(self, name: str) -> Value:
        """The address of one that this module need not define or call."""
        self.declarations.setdefault(name, f"declare void @{name}()")
        return self.address(Symbol(name))

    def i32(self, number: int) -> Value:
        return self.constant(number, "i32")

    @property
    def null(self) -> Value:
        return self.constant(0, "ptr")

    def copy(self, to: Value, source: Value, size: Int) -> None:
        self.call("memcpy", to, source, size, result="ptr")

    def leave(self, result: Operand | None = None) -> None:
        """The last thing in a `when` that carries nothing."""
        self.do("ret void" if result is None else f"ret {self.like(result, self._result)}")
        self.do(f"left{next(self._numbers)}:")

    def leave_unless_ok(self, code: Value) -> None:
        with self.when(code.ne(Code.OK)):
            self.leave(code)

    @contextmanager
    def failing(self, condition: Value, error: Value, code: Code) -> Iterator[None]:
        """A block that writes a message, after which the function returns `code`."""
        with self.when(condition):
            self.call("message.start", error, self.i32(code))
            yield
            self.leave(code)

    def fail(self, condition: Value, error: Value, code: Code, *parts: Part) -> None:
        with self.failing(condition, error, code):
            self.say(error, *parts)

    def say(self, error: Value, *parts: Part) -> None:
        for part in parts:
            if isinstance(part, Extents):
                self.call("message.extents", error, *part)
            elif isinstance(part, str | int):
                self.call("message.text", error, self.address(str(part)))
            elif part.element == "ptr":
                self.call("message.text", error, part)
            else:
                self.call("message.number", error, part.convert("sext", "i64"))


def write_messages(module: Module) -> None:
    """They fill a `hybrid_error`, which is a status and a text, or do nothing with a null one."""
    f = module.define("message.start", "ptr i32")
    error, code = f.parameters
    with f.when(error.ne(0)):
        f.store(code, error)
        f.store(f.constant(0, "i8"), f.at(error, 1, "i32"))

    f = module.define("message.text", "ptr ptr")
    error, text = f.parameters
    with f.when(error.ne(0)):
        message = f.at(error, 1, "i32")
        used, length = (f.call("strlen", each, result="i64") for each in (message, text))
        count = f.minimum(length, MESSAGE_BYTES - 1 - used)
        f.copy(f.at(message, used, "i8"), text, count)
        f.put(message, used + count, f.constant(0, "i8"))

    f = module.define("message.number", "ptr i64")
    error, number = f.parameters
    digits, position = f.stack("i8", _DIGITS), f.variable(_DIGITS - 1)
    rest = Variable(f.select(number < 0, -number, number))
    f.put(digits, position.value, f.constant(0, "i8"))
    with f.repeat([position, rest]) as again:
        position.value -= 1
        f.put(digits, position.value, (f.binary("urem", rest.value, 10) + ord("0")).convert("trunc", "i8"))
        rest.value = f.binary("udiv", rest.value, 10)
        again.value = rest.value.ne(0)
    f.say(error, f.select(number < 0, f.address("-"), f.address("")), f.at(digits, position.value, "i8"))

    f = module.define("message.extents", "ptr ptr i64")
    error, extents, rank = f.parameters
    f.say(error, "[")
    for axis in f.loop(0, rank):
        f.say(error, f.select(axis > 0, f.address(", "), f.address("")), f.get(extents, axis))
    f.say(error, "]")
