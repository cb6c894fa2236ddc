"""Which Python code a trace ran, and by which names that code can have reached anything."""

from __future__ import annotations

import dis
import functools
import re
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from hybrid.compiler.authors import Author, author_of

# Code of ours that computes from its arguments alone, or tells the trace what else it reads and does. Any other keeps
# a step on the slow path. It is a list because no rule shows this: `amp` and `settings` keep state and report none.
_TRUSTED = re.compile(
    r"hybrid(\.(core|ops|tensors|tensor_methods|numpy_protocols|catalog|nn|ir|autograd|distributions|linalg|fft"
    r"|sparse|cuda|runtime|codegen|complex_numbers|compiler\.(steps|authors)|optim\.(?!lr_)\w+"
    r"|cluster\.mpi)(\..+)?)?"
)
_READS_USERS_OBJECTS = (
    "hybrid.nn.", "hybrid.optim.", "hybrid.autograd.function", "hybrid.distributions", "hybrid.complex_numbers",
    "hybrid.fft", "hybrid.sparse",
)  # fmt: skip
# Of this code, a step may call only an optimizer's `step` and `zero_grad` directly: the rest reports nothing.
_INDIRECT = ("hybrid.optim.", "hybrid.runtime.", "hybrid.codegen.")
_ORDINARY_DUNDERS = ("init", "new", "call", "class", "name", "len", "iter", "getitem", "setitem", "enter", "exit")
# These take the names of attributes as data, or lead to a frame's variables.
_BACK_DOORS = frozenset({"format", "format_map", "gi_frame", "cr_frame", "ag_frame", "mro"})
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


class NotUnderstood(Exception):
    """The step may read or do something that only running it again would repeat. The message says what."""


class Ran(NamedTuple):
    """The lines of a function that ran."""

    code: CodeType
    namespace: dict[str, Any]
    builtins: dict[str, Any]
    lines: set[int | None]


class Mentions(NamedTuple):
    """What the code that ran can have asked for."""

    paths: list[tuple[Ran, list[str]]]  # globals, each with the attributes that follow it directly
    read: set[str]  # attributes of any object
    called: set[str]  # attributes that are only ever called
    ours: set[str]  # attributes that hybrid's base classes use


class _Module(NamedTuple):
    """How the code of one module is treated."""

    author: Author
    trusted: bool
    reads_users_objects: bool
    indirect: bool
    namespace: object  # kept, so that no other takes its id


def _module_of(namespace: dict[str, Any]) -> _Module:
    name = str(namespace.get("__name__"))
    trusted, reads = bool(_TRUSTED.fullmatch(name)), name.startswith(_READS_USERS_OBJECTS)
    return _Module(author_of(namespace), trusted, reads, name.startswith(_INDIRECT), namespace)


class Observer:
    """Notes the code that runs, by `sys.settrace`. Code in `known` counts as run, and `on_news` hears of any other."""

    def __init__(self, known: Observer | None, on_news: Callable[[], None]) -> None:
        self.ran: dict[tuple[int, int], Ran] = {}
        self.unseen: dict[int, CodeType] = {}  # libraries' functions that hybrid called, whose lines are not followed
        self.ours: dict[int, tuple[CodeType, dict[str, Any]]] = {}  # with their globals
        if known:
            self.ran = {key: each._replace(lines=set(each.lines)) for key, each in known.ran.items()}
            self.unseen, self.ours = dict(known.unseen), dict(known.ours)
        self.news, self.objection = False, ""
        self._on_news = on_news
        self._modules: dict[int, _Module] = {}  # by the id of their globals
        self._tracer: Any = None
        self._importing = False

    def start(self) -> None:
        self._before, self._tracer = sys.gettrace(), self._on_call
        sys.settrace(self._tracer)

    def stop(self) -> None:
        """Hands back to a debugger or a coverage tool, unless one has taken over meanwhile."""
        if self._tracer is not None:
            if sys.gettrace() is self._tracer:
                sys.settrace(self._before)
            else:
                self.objection = "a debugger is running"
            self._tracer = None

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self._importing:
            return None
        namespace, code = frame.f_globals, frame.f_code
        if (module := self._modules.get(id(namespace))) is None:
            module = self._modules[id(namespace)] = _module_of(namespace)
        followed = frame.f_back is not None and frame.f_back.f_trace is not None
        if module.trusted and not (module.indirect and followed and code.co_name not in ("step", "zero_grad")):
            if module.reads_users_objects:
                self.ours[id(code)] = code, namespace
            return None
        if module.author == "hybrid":
            self.objection = self.objection or f"it calls {namespace['__name__']}.{code.co_qualname}"
            self._news()
            return None
        if module.author == "library" and not followed:
            self.unseen[id(code)] = code
            self._importing = namespace["__name__"].startswith("importlib")
            return self._while_importing if self._importing else None
        ran = self.ran.setdefault((id(code), id(namespace)), Ran(code, namespace, frame.f_builtins, set()))

        def on_line(frame: FrameType, event: str, argument: Any) -> Any:
            if frame.f_lineno not in ran.lines:
                ran.lines.add(frame.f_lineno)
                self._news()
            return on_line

        return on_line(frame, event, argument)

    def _while_importing(self, frame: FrameType, event: str, argument: Any) -> Any:
        """What hybrid loads on first use is no part of the step."""
        self._importing = event != "return"
        return self._while_importing

    def _news(self) -> None:
        self.news = True
        self._on_news()

    def mentions(self) -> Mentions:
        """Raises `NotUnderstood` at any instruction that could reach a value in another way."""
        if self.objection:
            raise NotUnderstood(self.objection)
        ours = {name for x, _ in self.ours.values() for name in (*x.co_names, *x.co_consts) if type(name) is str}
        found = Mentions([], set(), set(), ours)
        for ran in self.ran.values():
            path: list[str] = []
            for each in _instructions(ran.code):
                line = each.positions.lineno if each.positions else None
                if line is not None and line not in ran.lines and not (path and each.opname in _ATTRIBUTE_LOADS):
                    path = []
                elif each.opname.endswith("_GLOBAL"):
                    found.paths.append((ran, path := [each.argval]))
                elif each.opname.endswith(("_ATTR", "_METHOD")) and _is_ordinary(each.argval):
                    (found.called if _loads_method(each) else found.read).add(each.argval)
                    if each.opname in _ATTRIBUTE_LOADS and path:
                        path.append(each.argval)
                    else:
                        path = []
                elif each.opcode in dis.hasname or each.opname == "MATCH_CLASS":
                    what = each.argval if each.opcode in dis.hasname else "a class pattern"
                    raise NotUnderstood(f"it uses {what} at {ran.code.co_filename}:{line}")
                else:
                    path = []
        return found

    def nested_codes(self) -> set[int]:
        """The functions that the code which ran can have made."""
        constants = (each for ran in self.ran.values() for each in ran.code.co_consts)
        return {id(each) for each in constants if isinstance(each, CodeType)}


@functools.lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def _is_ordinary(name: str) -> bool:
    special = name.startswith("__") and name.endswith("__")
    return name[2:-2] in _ORDINARY_DUNDERS if special else name not in _BACK_DOORS


def _loads_method(instruction: dis.Instruction) -> bool:
    if sys.version_info >= (3, 12):
        return instruction.opname == "LOAD_ATTR" and bool((instruction.arg or 0) & 1)
    return instruction.opname == "LOAD_METHOD"
