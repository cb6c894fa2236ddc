"""One generation: it draws tokens, turns them into text, and knows when to end."""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import Error, FormatError
from hybrid.text.generation.caches import Pool
from hybrid.text.generation.completion import Completion, FinishReason, Usage
from hybrid.text.generation.engine import Engine, Job
from hybrid.text.generation.options import Options
from hybrid.text.generation.sampling import Sampler, TokenLogprob, scored
from hybrid.text.generation.stops import Stops

if TYPE_CHECKING:
    from hybrid.text.generation.constraints import Constraint
    from hybrid.text.tokens.tokenizer import Tokenizer
    from hybrid.text.tokens.tools import ToolReader

_READ_AHEAD = 16  # pieces that others' steps may add to a stream that nobody is reading


class OvertimeError(Error):
    """A generation has used up its time."""


class Task(NamedTuple):
    """All that a generation is asked, checked."""

    prompt: list[int]
    options: Options
    max_tokens: int  # within the context
    stop_ids: frozenset[int]
    constraint: Constraint | None = None
    reader: ToolReader | None = None
    continues: bool = True  # the text goes on from the prompt's, and is not a message of its own
    scores_prompt: bool = False


class Piece(NamedTuple):
    text: str
    tokens: int  # how many had been drawn by then


class Generation(Job):
    def __init__(self, task: Task, tokenizer: Tokenizer, pool: Pool, max_seconds: float = math.inf) -> None:
        super().__init__(list(task.prompt), 0 if task.scores_prompt else len(task.prompt) - 1, pool)
        self.task, self._max_seconds = task, max_seconds
        self.pieces: list[Piece] = []
        self.logprobs: list[TokenLogprob] = []
        self.prompt_logprobs: list[TokenLogprob] = []  # from the second token on
        self.completion: Completion | None = None
        self.read: int | None = None  # how many pieces a stream has given out
        self._sampler, self._stops = Sampler(task.options, task.prompt, task.constraint), Stops(task.options.stop)
        self._text = tokenizer.stream(task.prompt if task.continues else ())
        self._first_at = 0.0

    @property
    def drawn(self) -> int:
        return len(self.ids) - len(self.task.prompt)

    @property
    def paused(self) -> bool:
        return self.read is not None and len(self.pieces) - self.read >= _READ_AHEAD

    def take(self, logits: Array) -> bool:
        task = self.task
        if self.seconds > self._max_seconds:
            raise OvertimeError(f"the model was still generating at the limit of {self._max_seconds} s")
        for index in range(len(logits)):
            position, row = self.wanted + 1 + index, logits[index]
            # A step leaves the CPU's caches cold, and these two methods run far less code than a ufunc does.
            if not math.isfinite(row.item(row.argmax()) - row.item(row.argmin())):
                raise FormatError("the model's logits are not finite: its weights are damaged, or overflow their type")
            if position < len(task.prompt):
                self.prompt_logprobs.append(scored(row, task.prompt[position], task.options.logprobs or 0))
                continue
            if position == len(task.prompt):
                self._first_at = time.perf_counter()
            if reason := self._extend(row) if task.max_tokens else "length":
                self._complete(reason)
        return self.completion is not None

    def _extend(self, logits: Array) -> FinishReason | None:
        id = self._sampler.sample(logits)
        if (alternatives := self.task.options.logprobs) is not None:
            self.logprobs.append(scored(logits, id, alternatives))
        self.ids.append(id)
        if id in self.task.stop_ids:
            return "stop"
        self._show(self._stops.push(self._text.push(id)))
        return "stop" if self._stops.found else "length" if self.drawn == self.task.max_tokens else None

    def _show(self, text: str) -> None:
        self._add(self.task.reader.push(text) if self.task.reader else text)

    def _add(self, text: str) -> None:
        if text:
            self.pieces.append(Piece(text, self.drawn))

    def _complete(self, reason: FinishReason) -> None:
        if not self._stops.found:
            self._show(self._stops.push(self._text.finish()) + self._stops.finish())
        rest, calls = self.task.reader.finish() if self.task.reader else ("", [])
        self._add(rest)
        completion = Completion("".join(piece.text for piece in self.pieces))
        completion.ids, completion.tool_calls = self.ids[len(self.task.prompt) :], calls
        completion.finish_reason = "tool_calls" if calls and reason == "stop" else reason
        completion.logprobs = None if self.task.options.logprobs is None else self.logprobs
        times = self._first_at - self.started_at, time.perf_counter() - self._first_at
        completion.usage = Usage(len(self.task.prompt), self.reused or 0, self.drawn, *times)
        self.completion = completion


class Stream(Iterator[str]):
    """The pieces of a text, computed as they are asked for. `completion` is None until the last has been read."""

    def __init__(self, engine: Engine, generation: Generation) -> None:
        self.completion: Completion | None = None
        self._engine, self._generation = engine, generation
        self._cancel = weakref.finalize(self, engine.cancel, generation)
        self._cancel.atexit = False

    def __next__(self) -> str:
        job = self._generation
        if not self._cancel.alive:
            raise StopIteration
        try:
            if job.read is None:
                job.read = 0
                self._engine.submit(job)
            read = job.read
            self._engine.run_until(lambda: job.ended or len(job.pieces) > read)
        except BaseException:
            self.close()
            raise
        if len(job.pieces) > read:
            job.read += 1
            return job.pieces[read].text
        self.close()
        self.completion = job.completion
        raise job.error or StopIteration

    def close(self) -> None:
        """Ends the generation and frees its cache, as dropping the stream does."""
        self._cancel()
