"""The way of one request to a text model: admission, its prompt, its place in the running batch, and its reply."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Any, NoReturn

import orjson
from starlette.types import Message, Receive, Send

from hybrid.ir.base.errors import DeviceError, Error, UnsupportedError
from hybrid.serve import limits
from hybrid.serve.budget import Share
from hybrid.serve.limits import Limits
from hybrid.serve.metrics import Metrics
from hybrid.serve.openai_replies import Answer, error_body
from hybrid.serve.openai_requests import Order, parse_order
from hybrid.serve.refusals import CLIENT_LEFT, Refusal, check_device, check_queue, client_left, server_failed
from hybrid.serve.replies import Reply, counted, json_reply
from hybrid.serve.text_batching import TextBatcher
from hybrid.text.generation.caches import Pool
from hybrid.text.generation.jobs import Generation, OvertimeError
from hybrid.text.generation.options import ContextError, Options, checked_options
from hybrid.text.model import Model

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class ServedTextModel:
    def __init__(self, name: str, model: Model, chosen: Limits, metrics: Metrics) -> None:
        self.name, self.created, self._model, self._tokenizer = name, int(time.time()), model, model.tokenizer
        self._limits, self._metrics, self._in_flight = chosen, metrics, 0
        self._batcher, self._position_bytes = TextBatcher(model._engine), model._engine.runner.position_bytes
        self._max_positions = chosen.max_state_bytes // self._position_bytes
        self._pool = Pool(
            max_running=min(chosen.max_batch, chosen.max_sequences),
            max_positions=self._max_positions,
            max_idle=min(limits.IDLE_CACHES, chosen.max_sequences),
            on_step=metrics.batches.labels(name).observe,
        )
        metrics.in_flight.labels(name).set_function(lambda: self._in_flight)
        metrics.sequences.labels(name).set_function(lambda: len(self._running()))
        metrics.cache.labels(name, "running").set_function(lambda: sum(self._running()) * self._position_bytes)
        metrics.cache.labels(name, "idle").set_function(lambda: self._pool.idle_positions * self._position_bytes)

    def _running(self) -> list[int]:
        """The lengths of the caches in use."""
        return [cache.length for job in self._model._engine.jobs[:] if job.pool is self._pool and (cache := job.cache)]

    def fault(self) -> str | None:
        if self._model.device == "cpu":
            return None
        from hybrid.runtime.gpu.device import shared_device

        return shared_device().lock.loss()

    async def serve(self, request: dict[str, Any], is_chat: bool, share: Share, receive: Receive, send: Send) -> None:
        """A request counts against the limits until its client has taken the reply."""
        status, start = 500, time.perf_counter()
        self._in_flight += 1
        try:
            check_device(self.fault())
            check_queue(self._in_flight, self._limits.max_queue)
            answer = await asyncio.to_thread(self._prepared, request, is_chat)
            status = await self._answer(answer, share, receive, send)
            if status == 200:
                self._metrics.seconds.labels(self.name).observe(time.perf_counter() - start)
        except Refusal as refusal:
            status = refusal.status
            raise
        finally:
            self._in_flight -= 1
            self._metrics.requests.labels(self.name, status).inc()

    def _prepared(self, request: dict[str, Any], is_chat: bool) -> Answer:
        order, model = parse_order(request, is_chat), self._model
        try:
            options = checked_options(order.options, model.config.vocabulary)
            if chat := order.chat:
                prompts = [model._chat_ids(chat.messages, chat.tools, chat.variables)]
            else:
                prompts = list(map(model._prompt_ids, order.prompts))
            jobs = [self._job(order, ids, options, number) for ids in prompts for number in range(order.n)]
            return Answer(self.name, order, jobs, self._tokenizer)
        except Refusal:
            raise
        except ContextError as error:
            raise Refusal(
                str(error), param="messages" if is_chat else "prompt", code="context_length_exceeded"
            ) from None
        except Error as error:
            code = "unsupported_parameter" if isinstance(error, UnsupportedError) else None
            named = str(error).partition(":")[0]
            raise Refusal(str(error), param=named if named in request else None, code=code) from None

    def _job(self, order: Order, ids: list[int], options: Options, number: int) -> Generation:
        if options.seed is not None:
            options = replace(options, seed=options.seed + number)
        if order.chat:
            task = self._model._chat_task(ids, options, order.chat.allowed, order.chat.must_call)
        else:
            task = self._model._task(ids, options)._replace(scores_prompt=order.echo and options.logprobs is not None)
        if len(ids) >= self._max_positions:
            needed, limit = (len(ids) + 1) * self._position_bytes, self._limits.max_state_bytes
            raise Refusal(f"the prompt needs a cache of {needed:,} bytes, past max_state_bytes of {limit:,}", 413)
        task = task._replace(max_tokens=min(task.max_tokens, self._max_positions - len(ids)))
        return Generation(task, self._tokenizer, self._pool, self._limits.max_run_seconds)

    async def _answer(self, answer: Answer, share: Share, receive: Receive, send: Send) -> int:
        """Gives the status for the metrics, which in a stream may differ from the one that was sent."""
        with self._batcher.running(answer.jobs, answer.order.stream) as news:
            left = asyncio.create_task(_departure(receive))
            left.add_done_callback(lambda _: news.set())

            async def await_news() -> None:
                await news.wait()
                news.clear()
                if left.done():
                    raise client_left()
                if error := next((job.error for job in answer.jobs if job.error), None):
                    self._refuse(error)

            try:
                if answer.order.stream:
                    return await _stream(answer, await_news, send)
                while not all(job.completion is not None for job in answer.jobs):
                    await await_news()
            finally:
                left.cancel()
                self._count(answer.usage())
        is_long = answer.jobs[0].task.options.logprobs is not None
        reply = await asyncio.to_thread(_whole, answer) if is_long else _whole(answer)
        share.settle(counted(reply.size))
        await reply.send(send)
        return 200

    def _count(self, usage: dict[str, Any]) -> None:
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        counts = {"prompt": usage["prompt_tokens"], "cached": cached, "completion": usage["completion_tokens"]}
        for kind, count in counts.items():
            self._metrics.tokens.labels(self.name, kind).inc(count)

    def _refuse(self, error: Exception) -> NoReturn:
        if isinstance(error, OvertimeError):
            raise Refusal(f"{error} (max_run_seconds)", 504)
        if isinstance(error, DeviceError):
            check_device(self.fault())
        logging.getLogger("hybrid.serve").error("a generation of %r failed", self.name, exc_info=error)
        raise Refusal(str(error), 500) if isinstance(error, Error) else server_failed()


def _whole(answer: Answer) -> Reply:
    return json_reply(answer.whole())


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _events(chunks: Iterable[Any]) -> bytes:
    return b"".join(b"data: %s\n\n" % orjson.dumps(chunk) for chunk in chunks)


async def _stream(answer: Answer, await_news: Callable[[], Awaitable[None]], send: Send) -> int:
    async def put(message: Message) -> None:
        async with asyncio.timeout(limits.STALL_SECONDS):
            await send(message)

    is_long = answer.jobs[0].task.scores_prompt
    try:
        await put({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while True:
                text = _events(await asyncio.to_thread(answer.chunks) if is_long else answer.chunks())
                if answer.is_told:
                    status, text = 200, text + b"data: [DONE]\n\n"
                    break
                await put({"type": "http.response.body", "body": text, "more_body": True})
                await await_news()
        except Refusal as refusal:
            status, text = refusal.status, _events([error_body(refusal)])
        await put({"type": "http.response.body", "body": text})
        return status
    except OSError:  # which a timeout is too; the ASGI server closes the connection of an unfinished reply
        return CLIENT_LEFT
