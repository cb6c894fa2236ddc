"""What a traced function's Python does that its graph cannot show."""

from __future__ import annotations

import dis
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from hybrid.compiler.authors import author_of
from hybrid.ir.base.errors import TraceError

_ENTROPY = (random.SystemRandom.getrandbits.__code__, random.SystemRandom.random.__code__)
_ADDING = ("append", "appendleft", "extend", "add")
_ITEM_UPDATES = ("COPY", "STORE_SUBSCR")
_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF")
_MEMBER_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST")  # an attribute, or a dictionary's key


class Witness:
    """Watches one run, by `sys.settrace`."""

    def __init__(self) -> None:
        self.seeded = False  # whether a generator took a seed from the system, as `np.random.default_rng()` does
        self.refusal: TraceError | None = None  # the first that reached the user's code
        self.route: list[object] = []  # each step through the user's functions that ask for a `type`
        self._codes: set[CodeType] = set()
        self._users: dict[int, tuple[bool, object]] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        before, tracer = sys.gettrace(), self._on_call
        sys.settrace(tracer)
        try:
            yield
        finally:
            if sys.gettrace() is tracer:
                sys.settrace(before)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        code, namespace = frame.f_code, frame.f_globals
        unseeded = code is random.Random.seed.__code__ and frame.f_locals["a"] is None
        self.seeded |= unseeded or code is _ENTROPY[0] or code is _ENTROPY[1]
        if id(namespace) not in self._users:
            self._users[id(namespace)] = author_of(namespace) == "user", namespace
        if not self._users[id(namespace)][0]:
            return None
        self._codes.add(code)
        frame.f_trace_lines = frame.f_trace_opcodes = "type" in code.co_names
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception" and isinstance(argument[1], TraceError):
            self.refusal = self.refusal or argument[1]
        if frame.f_trace_lines:
            self.route.append((frame.f_code, frame.f_lasti, argument is True))
        return self._on_event

    def looks_at(self, path: str) -> bool:
        """Whether the user's code does more with a variable or `owner.member` than count it up or add items to it."""
        owner, _, name = path.rpartition(".")
        loads = _MEMBER_LOADS if owner else _VARIABLE_LOADS
        for code in self._codes:
            steps = list(dis.get_instructions(code))
            stores = {_line(x): at for at, x in enumerate(steps) if x.opname.startswith("STORE") and x.argval == name}
            for at, each in enumerate(steps):
                if each.opname in loads and type(each.argval) is str and each.argval == name:
                    after = steps[at + 1 : at + 3]
                    adds = after[0].opname in _MEMBER_LOADS[:2] and after[0].argval in _ADDING
                    updates = stores.get(_line(each), 0) > at or any(x.opname in _ITEM_UPDATES for x in after)
                    if not (adds or updates):
                        return True
        return False


def _line(instruction: dis.Instruction) -> int | None:
    return instruction.positions.lineno if instruction.positions else None
