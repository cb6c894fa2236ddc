"""Runs one model's requests on a thread of its own, joining those that happen to wait at the same time."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from hybrid.compiler.program import Program
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.sizes import Size, Sym, evaluate, leaves
from hybrid.ir.graph.nodes import Node
from hybrid.ir.graph.ports import bind_dims
from hybrid.ir.passes.rows import Batch, independent_batch
from hybrid.runtime.base.oversight import overseen_by
from hybrid.serve.limits import Limits
from hybrid.serve.refusals import Refusal

_Outcome = list[Array] | Exception


class _Job(NamedTuple):
    inputs: Sequence[Array]
    rows: int
    other_dims: Mapping[str, int]  # only requests that agree in these can be joined
    reply: asyncio.Future[list[Array]]
    queued_at: float
    turn: Callable[..., Any] | None  # in a sequence, what to call in the place of the program


def foreseen_bytes(node: Node, program: Program) -> Size:
    """A tensor's size if the inputs' shapes decide it, and 0 if their data does."""
    nbytes = node.type.nbytes
    return nbytes if {atom.args[0] for atom in leaves(nbytes)} <= set(program._graph.dims) else 0


class Batcher:
    """There is no timer: a run takes what has queued up during the run before, so a lone request starts at once."""

    def __init__(self, program: Program, limits: Limits, on_run: Callable[[int, int, float, float], None]) -> None:
        """`on_run` hears of each run: its requests, its rows, the seconds that those waited in all, and its own."""
        self._program, self._limits, self._on_run = program, limits, on_run
        proof = independent_batch(program._graph) if limits.max_batch > 1 else "max_batch is 1"
        self.batch = proof if isinstance(proof, Batch) else None
        self.objection = proof if isinstance(proof, str) else None
        buffers = (*program._executable.plan.lifetimes, *program._executable.plan.outputs)
        self._tensor_bytes = {size for node in buffers if isinstance(size := foreseen_bytes(node, program), Sym)}
        self._waiting: list[_Job] = []
        self._lock = threading.Lock()
        self._worker = ThreadPoolExecutor(1, "hybrid-inference")

    def checked_dims(self, inputs: Sequence[Array]) -> dict[str, int]:
        dims = bind_dims(self._program.inputs, self._program._graph.conditions, [x.shape for x in inputs])
        self._check_tensors(dims)
        return dims

    def submit(
        self, inputs: Sequence[Array], dims: Mapping[str, int], turn: Callable[..., Any] | None
    ) -> asyncio.Future[list[Array]]:
        others = dict(dims)
        rows = max(map(others.pop, self.batch.names)) if self.batch else 1
        job = _Job(inputs, rows, others, asyncio.get_running_loop().create_future(), time.perf_counter(), turn)
        with self._lock:
            self._waiting.append(job)
            if len(self._waiting) == 1:
                self._worker.submit(self._drain)
        return job.reply

    def withdraw(self, reply: asyncio.Future[list[Array]]) -> None:
        """Drops a request, unless its run has begun."""
        with self._lock:
            self._waiting = [job for job in self._waiting if job.reply is not reply]

    def _check_tensors(self, dims: Mapping[str, int]) -> None:
        self._check_tensor(max((evaluate(size, dims) for size in self._tensor_bytes), default=0))

    def _check_tensor(self, nbytes: int) -> None:
        if nbytes > (limit := self._limits.max_tensor_bytes):
            raise Refusal(f"these sizes need a tensor of {nbytes:,} bytes, past the limit of {limit:,}", 413)

    def _check_run(self, start: float, nbytes: int) -> None:
        self._check_tensor(nbytes)
        if time.perf_counter() - start > (limit := self._limits.max_run_seconds):
            raise Refusal(f"the model was still running at the limit of {limit} s", 504)

    def _drain(self) -> None:
        while jobs := self._next_jobs():
            replies = list(zip((job.reply for job in jobs), self._outcomes(jobs), strict=True))
            for loop in {reply.get_loop() for reply, _ in replies}:  # one wake-up for the whole batch
                with suppress(RuntimeError):  # the loop has closed, so nobody waits
                    loop.call_soon_threadsafe(_deliver, [each for each in replies if each[0].get_loop() is loop])

    def _next_jobs(self) -> list[_Job]:
        """The oldest request, and the later ones that fit with it."""
        with self._lock:
            taken, left, rows = self._waiting[:1], [], sum(job.rows for job in self._waiting[:1])
            for job in self._waiting[1:]:
                if self.batch and job.other_dims == taken[0].other_dims and rows + job.rows <= self._limits.max_batch:
                    taken.append(job)
                    rows += job.rows
                else:
                    left.append(job)
            self._waiting = left
        return taken

    def _outcomes(self, jobs: Sequence[_Job]) -> list[_Outcome]:
        """A batch that fails is halved until the request at fault is alone."""
        try:
            return [self._call(jobs[0].inputs, jobs)] if len(jobs) == 1 else [*self._joined(jobs)]
        except Exception as error:
            if len(jobs) == 1:
                return [error]
        return self._outcomes(jobs[: len(jobs) // 2]) + self._outcomes(jobs[len(jobs) // 2 :])

    def _call(self, inputs: Sequence[Array], jobs: Sequence[_Job]) -> list[Array]:
        start = time.perf_counter()
        program = jobs[0].turn or (self._program.spawn() if self._program.state else self._program)
        with overseen_by(partial(self._check_run, start)):
            results = program(*inputs)
        waited = sum(start - job.queued_at for job in jobs)
        self._on_run(len(jobs), sum(job.rows for job in jobs), waited, time.perf_counter() - start)
        return list(results) if isinstance(results, tuple) else [results]

    def _joined(self, jobs: Sequence[_Job]) -> list[list[Array]]:
        assert self.batch
        ends = [0, *accumulate(job.rows for job in jobs)]
        self._check_tensors({**jobs[0].other_dims, **dict.fromkeys(self.batch.names, ends[-1])})
        parts = zip(*(job.inputs for job in jobs), strict=True)
        results = self._call([np.concatenate(*each) for each in zip(parts, self.batch.input_axes, strict=True)], jobs)
        return [
            [
                result if axis is None else result[(slice(None),) * axis + (slice(start, end),)]
                for result, axis in zip(results, self.batch.output_axes, strict=True)
            ]
            for start, end in pairwise(ends)
        ]


def _deliver(replies: Sequence[tuple[asyncio.Future[list[Array]], _Outcome]]) -> None:
    for reply, outcome in replies:
        if reply.done():
            continue
        if isinstance(outcome, Exception):
            reply.set_exception(outcome)
        else:
            reply.set_result(outcome)
