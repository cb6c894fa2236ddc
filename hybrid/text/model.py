"""A language model that is ready to generate."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, overload

from hybrid.ir.base.errors import ArgumentError, FormatError, UnsupportedError
from hybrid.text.config import Config
from hybrid.text.generation.caches import Pool
from hybrid.text.generation.completion import Completion
from hybrid.text.generation.engine import Engine
from hybrid.text.generation.jobs import Generation, Stream, Task
from hybrid.text.generation.options import ContextError, Options, checked_ids, checked_options
from hybrid.text.generation.sequence import TokenSequence
from hybrid.text.generation.tool_choice import chosen_tools, grammar_with
from hybrid.text.runner import Runner
from hybrid.text.tokens.tokenizer import Tokenizer

_IDLE_CACHES, _IDLE_BYTES = 8, 128 << 20
_CHARACTERS_PER_TOKEN, _ALWAYS_TOKENIZED = 32, 1 << 18

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]


class Model:
    """What `load` gives. Threads may use it at once, and their tokens are then computed in shared steps."""

    def __init__(
        self,
        config: Config,
        runner: Runner,
        tokenizer: Tokenizer | None,
        stop_ids: Iterable[int] = (),
        device: str = "cpu",
    ) -> None:
        self.config, self.device = config, device
        self._engine, self._tokenizer = Engine(runner, config.long_after), tokenizer
        ends = {*stop_ids, *(() if tokenizer is None else tokenizer.stop_ids)}
        self._stop_ids = frozenset(id for id in ends if id < config.vocabulary)
        self._pool = Pool(max_idle=_IDLE_CACHES, max_idle_positions=_IDLE_BYTES // runner.position_bytes)
        weakref.finalize(self, self._engine.soon, self._pool.clear).atexit = False

    def __repr__(self) -> str:
        return f"<text model: {self.config.family}, {len(self.config.layers)} layers, context {self.context}>"

    @property
    def context(self) -> int:
        """The most tokens of a sequence: its prompt and what is generated, together."""
        return self.config.context

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's own tokenizer, with its chat template."""
        if self._tokenizer is None:
            raise FormatError("the model came without a tokenizer, so only sequence() can run it")
        return self._tokenizer

    def sequence(self) -> TokenSequence:
        """An empty sequence, whose `feed(ids)` gives logits."""
        return TokenSequence(self._engine, self.config)

    @overload
    def generate(self, prompt: str | Sequence[int], *, stream: Literal[True], **options: Any) -> Stream: ...
    @overload
    def generate(
        self, prompt: str | Sequence[int], *, stream: Literal[False] = False, **options: Any
    ) -> Completion: ...
    def generate(self, prompt: str | Sequence[int], *, stream: bool = False, **options: Any) -> Completion | Stream:
        """The text that follows a prompt of text or token ids. With `stream`, an iterator over its pieces.

        The options are max_tokens, temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty,
        frequency_penalty, stop, seed, logprobs, logit_bias and schema. Without a temperature the likeliest token is
        taken, unless top_k, top_p, min_p or seed is given: then it is 1.
        """
        checked = checked_options(options, self.config.vocabulary)
        return self._run(self._task(self._prompt_ids(prompt), checked), stream)

    @overload
    def chat(self, messages: Messages, *, stream: Literal[True], **options: Any) -> Stream: ...
    @overload
    def chat(self, messages: Messages, *, stream: Literal[False] = False, **options: Any) -> Completion: ...
    def chat(
        self,
        messages: Messages,
        *,
        stream: bool = False,
        tools: Tools | None = None,
        tool_choice: str = "auto",
        variables: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Completion | Stream:
        """The assistant's next message, with the options of `generate`. `variables` go to the chat template.

        `tools` are in OpenAI's form, and `tool_choice` is "auto", "none", "required" or a tool's name.
        """
        checked = checked_options(options, self.config.vocabulary)
        ids = self._chat_ids(messages, tools, variables)
        return self._run(self._chat_task(ids, checked, *chosen_tools(tools, tool_choice)), stream)

    def _prompt_ids(self, prompt: str | Sequence[int]) -> list[int]:
        if not isinstance(prompt, str):
            return checked_ids(prompt, self.config.vocabulary)
        self._check_characters(len(prompt))
        ids, start = self.tokenizer.encode(prompt), self.tokenizer.bos_id
        return checked_ids(ids or ([] if start is None else [start]), self.config.vocabulary)

    def _check_characters(self, count: int) -> None:
        """Spares tokenizing a text that is plainly too long, which takes about a second for each megabyte."""
        if count > max(_CHARACTERS_PER_TOKEN * self.context, _ALWAYS_TOKENIZED):
            raise ContextError(f"the prompt of {count:,} characters is past the context of {self.context:,} tokens")

    def _chat_ids(self, messages: Messages, tools: Tools | None, variables: Mapping[str, Any] | None) -> list[int]:
        if tools and self.tokenizer.tool_format is None:
            raise UnsupportedError("tools: the model's chat template has none, or writes calls in an unknown format")
        if not isinstance(variables := variables or {}, Mapping) or variables.keys() & {"self", "messages", "tools"}:
            raise ArgumentError("expected the template's variables as a dict without self, messages and tools")
        listed = messages if isinstance(messages, list | tuple) else ()  # the template refuses what is malformed
        contents = [each.get("content") for each in listed if isinstance(each, Mapping)]
        self._check_characters(sum(len(each) for each in contents if isinstance(each, str)))
        return checked_ids(self.tokenizer.chat_ids(messages, tools or None, **variables), self.config.vocabulary)

    def _chat_task(self, ids: list[int], options: Options, tools: Tools, must_call: bool) -> Task:
        """`tools` are those that may be called."""
        form = self.tokenizer.tool_format
        if not tools or form is None:
            return self._task(ids, options)._replace(continues=False)
        if options.stop and must_call:
            raise UnsupportedError("stop: it cannot be joined with a required call, which it could cut")
        reader = form.reader(tools)
        task = self._task(ids, options, grammar_with(form, tools, must_call, options.schema))
        return task._replace(continues=False, reader=reader)

    def _task(self, ids: list[int], options: Options, grammar: str | None = None) -> Task:
        if options.stop and options.schema is not None:
            raise UnsupportedError("stop: it cannot be joined with a schema, whose JSON it could cut")
        room = self.context - len(ids)
        if room < 0 or (room == 0 and options.max_tokens != 0):
            fault = "is past" if room else "leaves no room in"
            raise ContextError(f"the prompt of {len(ids):,} tokens {fault} the context of {self.context:,}")
        task = Task(ids, options, room if options.max_tokens is None else min(room, options.max_tokens), self._stop_ids)
        if grammar is None and options.schema is None:
            return task
        from hybrid.text.generation.constraints import Constraint, json_grammar

        if grammar is None:
            assert options.schema is not None
            grammar = json_grammar(options.schema)
        return task._replace(constraint=Constraint(self.tokenizer, grammar, self.config.vocabulary, self._stop_ids))

    def _run(self, task: Task, streams: bool) -> Completion | Stream:
        stream = Stream(self._engine, Generation(task, self.tokenizer, self._pool))
        if streams:
            return stream
        try:
            for _ in stream:
                pass
        finally:
            stream.close()
        assert stream.completion is not None
        return stream.completion
