"""The way of one inference request: admission, its body, its turn in a batch, and its reply."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TypeVar

from starlette.requests import Request
from starlette.types import Receive, Send

from hybrid.compiler.program import Program
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import DeviceError, OutOfRangeError, ShapeError
from hybrid.ir.base.sizes import evaluate
from hybrid.serve import protocol
from hybrid.serve.batching import Batcher, foreseen_bytes
from hybrid.serve.bodies import header_count, read_body
from hybrid.serve.budget import Budget, Share
from hybrid.serve.limits import Limits
from hybrid.serve.metrics import Metrics
from hybrid.serve.refusals import Refusal, check_device, check_queue, client_left
from hybrid.serve.replies import Reply, counted, reply_to
from hybrid.serve.sequences import Sequences, Turn
from hybrid.serve.statistics import Statistics

Result = TypeVar("Result")

_UNWATCHED_SECONDS = 0.005  # watching for a client to leave costs a task, which a quick request would feel
_QUICK_BYTES = 2 << 20  # about a millisecond of copying, which the event loop does itself
_JSON_SLOWDOWN = 16  # of reading or writing a byte as JSON, against copying it
_JSON_BYTES_PER_BYTE = 4


def _reply_cost(inference: protocol.Inference, output_bytes: Sequence[int]) -> tuple[int, int]:
    """The bytes to claim from the budget, and the work of writing them."""
    size = work = 0
    for position, binary in inference.outputs.items():
        size += output_bytes[position] * (1 if binary else _JSON_BYTES_PER_BYTE)
        work += output_bytes[position] * (1 if binary else _JSON_SLOWDOWN)
    return counted(size), work


class ServedProgram:
    def __init__(self, name: str, program: Program, limits: Limits, budget: Budget, metrics: Metrics) -> None:
        self.name, self.program = name, program
        self._limits, self._budget, self._metrics, self._in_flight = limits, budget, metrics, 0
        self.statistics, self.batcher = Statistics(limits.max_batch), Batcher(program, limits, self._note_run)
        self._seconds, self._batches = metrics.seconds.labels(name), metrics.batches.labels(name)
        self._output_bytes = [foreseen_bytes(node, program) for node in program._graph.results]
        metrics.in_flight.labels(name).set_function(lambda: self._in_flight)
        self._sequences = Sequences(program, limits)
        if program.state:
            metrics.sequences.labels(name).set_function(self._sequences.__len__)

    def _note_run(self, requests: int, rows: int, waited: float, seconds: float) -> None:
        self._batches.observe(requests)
        self.statistics.note_run(requests, rows, waited, seconds)

    async def serve(self, request: Request, send: Send) -> None:
        """A request counts against the limits until its client has taken the reply."""
        self._in_flight += 1
        try:
            with self._budget.share() as share:
                reply = await self._measured(request, share)
                share.settle(counted(reply.size))
                await reply.send(send)
        finally:
            self._in_flight -= 1

    async def _measured(self, request: Request, share: Share) -> Reply:
        status, start = 500, time.perf_counter()
        try:
            reply = await self._reply(request, share)
            self._seconds.observe(time.perf_counter() - start)
            status = 200
            return reply
        except Refusal as refusal:
            status = refusal.status
            raise
        finally:
            self._metrics.requests.labels(self.name, status).inc()
            self.statistics.note_request(status == 200, time.perf_counter() - start)

    async def _reply(self, request: Request, share: Share) -> Reply:
        check_device(self.fault())
        check_queue(self._in_flight, self._limits.max_queue)
        inference = await self._parsed(request, share)
        try:
            dims = self.batcher.checked_dims(inference.inputs)
            claimed, _ = _reply_cost(inference, [evaluate(size, dims) for size in self._output_bytes])
            if claimed:
                share.claim(claimed)
            with self._sequences.turn(inference.mark) if inference.mark else nullcontext() as turn:
                results = await self._results(inference.inputs, dims, turn, request.receive)
        except (ShapeError, OutOfRangeError) as error:
            raise Refusal(re.sub(r" \(at .*\)", "", str(error))) from None  # the server's source paths stay private
        except DeviceError:
            check_device(self.fault())
            raise
        size, work = _reply_cost(inference, [result.nbytes for result in results])
        if size > claimed and not inference.mark:  # a sequence has moved on, so its client must hear the reply
            share.claim(size - claimed)
        return await _computed(
            partial(reply_to, self.name, self.program, inference, results, turn.id if turn else None), work
        )

    def fault(self) -> str | None:
        return self.program._executable.fault()

    async def _parsed(self, request: Request, share: Share) -> protocol.Inference:
        json_length = header_count(request, protocol.JSON_LENGTH_HEADER)
        body = await read_body(request, self._limits.max_body_bytes, share)
        if json_length == 0:
            batch_axis = self.batcher.batch.input_axes[0] if self.batcher.batch else None
            return await _computed(partial(protocol.parse_raw_request, self.program, body, batch_axis), len(body))
        parse = partial(protocol.parse_request, self.program, body, json_length, self._limits.max_body_bytes)
        return await _computed(parse, len(body) + (json_length or len(body)) * _JSON_SLOWDOWN)

    async def _results(
        self, inputs: Sequence[Array], dims: dict[str, int], turn: Turn | None, receive: Receive
    ) -> list[Array]:
        """If the client leaves first, the request leaves the queue."""
        loop, results = asyncio.get_running_loop(), self.batcher.submit(inputs, dims, turn)
        watchers: list[asyncio.Task[None]] = []

        async def watch() -> None:
            if (await receive())["type"] == "http.disconnect" and not results.done():
                results.set_exception(client_left())

        timer = loop.call_later(_UNWATCHED_SECONDS, lambda: watchers.append(loop.create_task(watch())))
        try:
            return await results
        except BaseException:
            self.batcher.withdraw(results)
            raise
        finally:
            timer.cancel()
            for watcher in watchers:
                watcher.cancel()


async def _computed(function: Callable[[], Result], work: int) -> Result:
    """Long work goes to a thread, so that other requests are not held up. `work` is in bytes to copy."""
    return function() if work <= _QUICK_BYTES else await asyncio.to_thread(function)
