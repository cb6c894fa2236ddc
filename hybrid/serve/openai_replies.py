"""Generations in the forms of OpenAI's replies, whole or in chunks, and the form of its errors."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from hybrid.serve.openai_requests import Order
from hybrid.serve.refusals import Refusal
from hybrid.text.generation.completion import Completion
from hybrid.text.generation.jobs import Generation
from hybrid.text.generation.sampling import TokenLogprob
from hybrid.text.tokens.tokenizer import Tokenizer

Json = dict[str, Any]


def error_body(refusal: Refusal) -> Json:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}


class Answer:
    """The reply to one request. Its generations go on while it is read, and only ever append."""

    def __init__(self, model: str, order: Order, jobs: Sequence[Generation], tokenizer: Tokenizer) -> None:
        self.order, self.jobs = order, jobs
        kind = _ChatChoice if order.chat else _TextChoice
        self._choices = [kind(index, job, order, tokenizer) for index, job in enumerate(jobs)]
        chat_object = "chat.completion.chunk" if order.stream else "chat.completion"
        self._head: Json = {
            "id": f"{'chatcmpl' if order.chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat_object if order.chat else "text_completion",
            "created": int(time.time()),
            "model": model,
            **({"usage": None} if order.stream_usage else {}),
        }

    @property
    def is_told(self) -> bool:
        return all(choice.is_told for choice in self._choices)

    def whole(self) -> Json:
        return {**self._head, "choices": [choice.whole() for choice in self._choices], "usage": self.usage()}

    def chunks(self) -> list[Json]:
        """What is new since the last call."""
        chunks = [{**self._head, "choices": [each]} for choice in self._choices for each in choice.chunks()]
        if self.order.stream_usage and self.is_told:
            chunks.append({**self._head, "choices": [], "usage": self.usage()})
        return chunks

    def usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = [job for job in self.jobs[:: self.order.n] if job.reused is not None]
        prompt, completion = sum(len(job.task.prompt) for job in firsts), sum(job.drawn for job in self.jobs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(job.reused or 0 for job in firsts)},
        }


class _Choice:
    def __init__(self, index: int, job: Generation, order: Order, tokenizer: Tokenizer) -> None:
        self._index, self._job, self._order, self._tokenizer = index, job, order, tokenizer
        self._pieces = self._tokens = 0  # that have been told
        self._has_begun = self.is_told = False

    def _news(self) -> tuple[list[tuple[str, list[TokenLogprob]]], Completion | None]:
        """The new pieces with their tokens. Once it has ended, a last one has no text and the other tokens."""
        completion = self._job.completion  # read first: no piece comes after it
        pieces = self._job.pieces[self._pieces :]
        self._pieces += len(pieces)
        news = []
        for text, tokens in [*pieces, *([] if completion is None else [("", len(completion.ids))])]:
            news.append((text, self._job.logprobs[self._tokens : tokens]))
            self._tokens = tokens
        self.is_told = completion is not None
        return news, completion

    def _entry(self, logprobs: Json, reason: str | None, **content: Any) -> Json:
        shown = None if self._job.task.options.logprobs is None else logprobs
        return {"index": self._index, **content, "logprobs": shown, "finish_reason": reason}

    def _spelled(self, id: int) -> str:
        """As OpenAI spells a token that is no whole character."""
        data = self._tokenizer.token_bytes(id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class _ChatChoice(_Choice):
    def whole(self) -> Json:
        completion = self._job.completion
        assert completion is not None
        message: Json = {"role": "assistant", "content": str(completion), "refusal": None}
        if calls := self._calls(completion):
            message |= {"content": str(completion) or None, "tool_calls": calls}
        return self._entry(self._logprobs(self._job.logprobs), completion.finish_reason, message=message)

    def chunks(self) -> Iterator[Json]:
        if self.is_told:
            return
        if not self._has_begun:
            self._has_begun = True
            yield self._entry(self._logprobs([]), None, delta={"role": "assistant", "content": ""})
        news, completion = self._news()
        for text, tokens in news:
            if text:
                yield self._entry(self._logprobs(tokens), None, delta={"content": text})
        if completion is not None:
            for index, call in enumerate(self._calls(completion)):
                yield self._entry(self._logprobs([]), None, delta={"tool_calls": [{"index": index, **call}]})
            yield self._entry(self._logprobs(news[-1][1]), completion.finish_reason, delta={})

    def _calls(self, completion: Completion) -> list[Json]:
        """Mistral's templates take back only ids of nine letters and digits."""
        assert self._order.chat
        return [
            {"id": secrets.token_hex(5)[:9], "type": "function", "function": {"name": name, "arguments": arguments}}
            for name, arguments in completion.tool_calls[: 1 if self._order.chat.one_call else None]
        ]

    def _logprobs(self, tokens: Sequence[TokenLogprob]) -> Json:
        content = [
            {**self._token(id, logprob), "top_logprobs": [self._token(*each) for each in top.items()]}
            for id, logprob, top in tokens
        ]
        return {"content": content, "refusal": None}

    def _token(self, id: int, logprob: float) -> Json:
        return {"token": self._spelled(id), "logprob": logprob, "bytes": list(self._tokenizer.token_bytes(id))}


class _TextChoice(_Choice):
    def __init__(self, index: int, job: Generation, order: Order, tokenizer: Tokenizer) -> None:
        super().__init__(index, job, order, tokenizer)
        given = order.prompts[index // order.n]
        self._prompt = given if isinstance(given, str) else tokenizer.decode(given)
        self._text = tokenizer.stream(() if order.echo else job.task.prompt)  # to count characters with
        self._offset = 0 if order.echo else len(self._prompt)

    def whole(self) -> Json:
        assert self._job.completion is not None
        return self._told(self._job.completion, self._job.logprobs, self._job.completion.finish_reason)

    def chunks(self) -> Iterator[Json]:
        if not self.is_told:
            news, completion = self._news()
            for text, tokens in news:
                yield self._told(text, tokens, None if text or completion is None else completion.finish_reason)

    def _told(self, text: str, tokens: Sequence[TokenLogprob], reason: str | None) -> Json:
        logprobs: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        if self._order.echo and not self._has_begun:
            self._has_begun, text = True, self._prompt + text
            self._list(logprobs, self._job.task.prompt[0], None)
            for token in self._job.prompt_logprobs:
                self._list(logprobs, token.id, token)
            self._offset = len(self._prompt)
        for token in tokens:
            self._list(logprobs, token.id, token)
        return self._entry(logprobs, reason, text=str(text))

    def _list(self, logprobs: Json, id: int, token: TokenLogprob | None) -> None:
        """Nothing predicts a prompt's first token. The alternatives always include the token itself."""
        top: dict[str, float] = {}
        for each, logprob in ({**token.top, id: token.logprob} if token else {}).items():
            top.setdefault(self._spelled(each), logprob)  # of two that read the same, the likelier
        logprobs["tokens"].append(self._spelled(id))
        logprobs["token_logprobs"].append(token.logprob if token else None)
        logprobs["top_logprobs"].append(top or None)
        logprobs["text_offset"].append(self._offset)
        self._offset += len(self._text.push(id))
