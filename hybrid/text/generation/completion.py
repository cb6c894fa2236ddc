"""What a generation gives."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from hybrid.text.generation.sampling import TokenLogprob
    from hybrid.text.tokens.tools import ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]


class Usage(NamedTuple):
    """The counts and times of one generation."""

    prompt_tokens: int
    cached_tokens: int  # those of the prompt that were not computed again
    completion_tokens: int
    prompt_seconds: float  # until the first token
    decode_seconds: float  # from the first token to the last


class Completion(str):
    """The generated text, with what else is known of it."""

    ids: list[int]  # every token that was drawn, also an end token and those of a stop string
    finish_reason: FinishReason
    logprobs: list[TokenLogprob] | None  # one for each of `ids`, if they were asked for
    tool_calls: list[ToolCall]
    usage: Usage
