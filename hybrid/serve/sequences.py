"""The state of each client's sequence of requests, behind a secret that only that client is told."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hybrid.compiler.program import Program
from hybrid.ir.graph.state import initial_state
from hybrid.serve.limits import Limits
from hybrid.serve.refusals import CLIENT_LEFT, Refusal


class Mark(NamedTuple):
    """What a request says of its place in a sequence."""

    id: int | str
    start: bool
    end: bool


@dataclass(eq=False)
class _Sequence:
    id: str = field(default_factory=lambda: secrets.token_urlsafe(24))
    program: Program | None = None  # until its first request has run
    requests: int = 0
    used_at: float = 0.0
    timer: asyncio.TimerHandle | None = None


class Turn:
    """Runs one request on its sequence's state. Only the model's own thread calls it."""

    def __init__(self, model: Program, sequence: _Sequence, start: bool) -> None:
        self._model, self._sequence, self._start, self.id = model, sequence, start, sequence.id

    def __call__(self, *inputs: Any) -> Any:
        program = self._model.spawn() if self._start or not self._sequence.program else self._sequence.program
        results = program(*inputs)
        self._sequence.program = program
        return results


class Sequences:
    """One model's. A client's own choice of id opens nothing, since another could choose or guess the same."""

    def __init__(self, program: Program, limits: Limits) -> None:
        self._program, self._limits = program, limits
        self._bytes_each = sum(value.nbytes for value in initial_state(program._graph).values())
        self._open: OrderedDict[int | str, _Sequence] = OrderedDict()  # the longest idle first

    def __len__(self) -> int:
        self._expire()
        return len(self._open)

    @contextmanager
    def turn(self, mark: Mark) -> Iterator[Turn]:
        """A request that fails leaves its sequence as it was, and one that would have started it leaves none."""
        self._expire()
        sequence = self._open.get(mark.id) or self._started(mark)
        sequence.requests += 1
        ends = mark.end
        try:
            yield Turn(self._program, sequence, mark.start)
        except BaseException as error:
            # A client that has left cannot know whether its request ran, so it must not build on the state.
            left = not isinstance(error, Exception) or (isinstance(error, Refusal) and error.status == CLIENT_LEFT)
            ends = left or sequence.id != mark.id
            raise
        finally:
            sequence.requests -= 1
            self._settle(sequence, ends)

    def _started(self, mark: Mark) -> _Sequence:
        limits, count = self._limits, len(self._open)
        if not mark.start:
            raise Refusal(
                "no open sequence has this sequence_id. After sequence_start, send the sequence_id that is in the "
                f"parameters of the server's reply; it holds until sequence_end, or {limits.max_idle_seconds} s "
                "without a request",
                404,
            )
        if self._bytes_each > limits.max_state_bytes:
            too_large = f"takes {self._bytes_each:,} bytes, past the limit of {limits.max_state_bytes:,}"
            raise Refusal(f"the state of one sequence {too_large}", 413)
        if count >= limits.max_sequences:
            raise Refusal(f"the model already has {count} open sequences; try again later", 503)
        if (count + 1) * self._bytes_each > limits.max_state_bytes:
            full = f"leave no room for another within {limits.max_state_bytes:,} bytes"
            raise Refusal(f"the states of the model's {count} open sequences {full}; try again later", 503)
        sequence = _Sequence()
        self._open[sequence.id] = sequence
        return sequence

    def _settle(self, sequence: _Sequence, ends: bool) -> None:
        if sequence.timer:
            sequence.timer.cancel()
        if ends:
            self._open.pop(sequence.id, None)
        elif sequence.id in self._open:
            self._open.move_to_end(sequence.id)
            sequence.used_at = time.monotonic()
            # So that a server without requests frees the memory too.
            sequence.timer = asyncio.get_running_loop().call_later(self._limits.max_idle_seconds + 1, self._expire)

    def _expire(self) -> None:
        oldest, idle = time.monotonic() - self._limits.max_idle_seconds, []
        for sequence in (each for each in self._open.values() if not each.requests):
            if sequence.used_at > oldest:
                break
            idle.append(sequence.id)
        for id in idle:
            del self._open[id]
