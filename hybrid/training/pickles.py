"""Reads a pickle as plain data. What it asks to import or call is only written down, and nothing is hashed."""

from __future__ import annotations

import pickletools
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple, cast

from hybrid.ir.base.errors import FormatError

MAX_INSTRUCTIONS = 10_000_000

_LITERALS = frozenset({
    "INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE", "STRING", "BINSTRING",
    "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BINBYTES", "SHORT_BINBYTES",
    "BINBYTES8",
})  # fmt: skip
_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_MAX_LINE = 1 << 16
_MAX_MEMO = 1 << 32


@dataclass(frozen=True)
class Global:
    """A class or function, as `module.name`."""

    name: str


@dataclass(eq=False, slots=True)
class Call:
    """An object that the pickle wants made, and what it then puts into it. Dictionaries and sets are calls too."""

    function: Any
    arguments: Any = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)
    pairs: list[tuple[Any, Any]] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Persistent:
    """A reference to something outside the pickle."""

    key: Any


class Pickle(NamedTuple):
    value: Any
    references: list[Persistent]


class _Bounded:
    """A file's own `read` allocates all that it is asked for, before it finds that there is less."""

    def __init__(self, stream: BinaryIO, available: int) -> None:
        self._stream, self._available = stream, available

    def read(self, count: int) -> bytes:
        return self._stream.read(min(count, self._available))

    def readline(self) -> bytes:
        return self._stream.readline(_MAX_LINE)


def read_pickle(stream: BinaryIO, available: int) -> Pickle:
    """The next pickle of a stream that has no more than `available` bytes."""
    machine = _Machine()
    try:
        instructions = pickletools.genops(cast(BinaryIO, _Bounded(stream, available)))
        for count, (instruction, argument, _) in enumerate(instructions):
            if count > MAX_INSTRUCTIONS:
                raise ValueError(f"it is past the limit of {MAX_INSTRUCTIONS:,} instructions")
            machine.run(instruction.name, argument)
        return Pickle(machine.stack.pop(), machine.references)
    except (ValueError, LookupError, TypeError, AttributeError, DeprecationWarning) as error:
        raise FormatError(f"is damaged: its pickle cannot be read ({str(error)[:200]})") from None


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.references: list[Persistent] = []
        self._below: list[list[Any]] = []  # the stacks under each mark
        self._memo: dict[int, Any] = {}

    def _marked(self) -> list[Any]:
        items, self.stack = self.stack, self._below.pop()
        return items

    def _top(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def run(self, name: str, argument: Any) -> None:
        match name:
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                if not 0 <= argument < _MAX_MEMO:
                    raise ValueError("a value's number is out of range")
                self._memo[argument] = self.stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = self.stack[-1]
            case "MARK":
                self._below.append(self.stack)
                self.stack = []
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._top(1) if name == "APPEND" else self._marked()
                (self.stack[-1] if type(self.stack[-1]) is list else self.stack[-1].items).extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._top(2) if name == "SETITEM" else self._marked()
                self.stack[-1].pairs.extend(zip(items[::2], items[1::2], strict=True))
            case "BUILD":
                self.stack[-1].state = self.stack.pop()
            case "POP" if self.stack:
                self.stack.pop()
            case "POP" | "POP_MARK":
                self._marked()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                value = argument if name in _LITERALS else self._made(name, argument)
                self.stack.append(value)

    def _made(self, name: str, argument: Any) -> Any:
        match name:
            case "BINGET" | "LONG_BINGET" | "GET":
                return self._memo[argument]
            case "NEWTRUE" | "NEWFALSE":
                return name == "NEWTRUE"
            case "BYTEARRAY8":
                return bytes(argument)
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._top(0 if name == "EMPTY_TUPLE" else int(name[-1])))
            case "TUPLE":
                return tuple(self._marked())
            case "EMPTY_LIST" | "LIST":
                return self._marked() if name == "LIST" else []
            case "EMPTY_DICT" | "DICT":
                items = self._marked() if name == "DICT" else []
                return Call(Global("builtins.dict"), pairs=list(zip(items[::2], items[1::2], strict=True)))
            case "EMPTY_SET":
                return Call(Global("builtins.set"))
            case "FROZENSET":
                return Call(Global("builtins.frozenset"), items=self._marked())
            case "GLOBAL" | "STACK_GLOBAL":
                module, inner = argument.split(" ") if name == "GLOBAL" else self._top(2)
                if type(module) is not str or type(inner) is not str or len(module) + len(inner) > 1000:
                    raise ValueError("a class has no valid name")
                return Global(f"{_OLD_MODULES.get(module, module)}.{inner}")
            case "REDUCE" | "NEWOBJ":
                return Call(*self._top(2))
            case "NEWOBJ_EX":
                function, *arguments = self._top(3)
                return Call(function, tuple(arguments))
            case "BINPERSID":
                self.references.append(Persistent(self.stack.pop()))
                return self.references[-1]
        raise ValueError(f"the instruction {name} is not supported")
