"""How much a server takes on."""

from __future__ import annotations

from dataclasses import asdict, dataclass

from hybrid.ir.base.errors import ArgumentError

MAX_HEADER_BYTES = 64 << 10
SHUTDOWN_SECONDS = 90  # for the requests in flight to finish
BODY_SECONDS = 60.0  # for a whole body to arrive
STALL_SECONDS = 60.0  # for a client to take the next piece of its reply
BODIES_IN_MEMORY = 16  # all bodies and replies together may take this many times `max_body_bytes`
MAX_JSON_MARKS = 100_000  # brackets, commas, quotes and escapes outside the tensors' data
MAX_TEXT_BODY_BYTES = 8 << 20  # of a request to a text model: about two million tokens
MAX_CHOICES = 128  # of one request to a text model, over all of its prompts
IDLE_CACHES = 64  # that a text model keeps for their prefixes


@dataclass(frozen=True, kw_only=True)
class Limits:
    """How much a server takes on, for each of its models.

    A request past a limit is refused at once: with 503 if others take up the room, and with 413 for its own size.

    - `max_batch`: the rows that waiting requests are joined up to. 1 turns batching off.
    - `max_queue`: the requests that are arriving, waiting, running or being answered.
    - `max_body_bytes`: of a request's body, both before and after decompression.
    - `max_tensor_bytes`: of the largest tensor that a request makes the model compute.
    - `max_run_seconds`: after which a model's loop is ended.
    - `max_sequences`: that are open on a model with state.
    - `max_state_bytes`: of the states of those sequences, or of a text model's caches.
    - `max_idle_seconds`: after which a sequence without a request ends.
    """

    max_batch: int = 32
    max_queue: int = 256
    max_body_bytes: int = 64 << 20
    max_tensor_bytes: int = 1 << 30
    max_run_seconds: int = 60
    max_sequences: int = 1024
    max_state_bytes: int = 1 << 30
    max_idle_seconds: int = 60

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if type(value) is not int or value < 1:
                raise ArgumentError(f"{name}: expected a whole number above 0, got {value!r}")


def as_limits(limits: Limits | None) -> Limits:
    if not isinstance(limits, Limits | None):
        raise ArgumentError(f"limits: expected a hybrid.serve.Limits, got {type(limits).__name__}")
    return limits or Limits()
