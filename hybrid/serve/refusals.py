"""The error for a request that the server does not answer, and the reasons that all kinds of models share."""

from __future__ import annotations

from hybrid.ir.base.errors import Error

CLIENT_LEFT = 499  # a status, as nginx logs it
JSON_KINDS = {str: "a string", list: "a list", dict: "an object", bool: "true or false", int: "an integer"}


class Refusal(Error):
    """Becomes a reply with this status and message. OpenAI's form also has the parameter at fault, and a code."""

    def __init__(self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


def client_left() -> Refusal:
    return Refusal("the client left before its reply", CLIENT_LEFT)


def server_failed() -> Refusal:
    """For an error whose message is not meant for a client."""
    return Refusal("the server failed; its log has the cause", 500)


def check_device(fault: str | None) -> None:
    if fault:
        raise Refusal(f"the model cannot run: {fault}", 503)


def check_queue(in_flight: int, max_queue: int) -> None:
    """`in_flight` includes the request that asks."""
    if in_flight > max_queue:
        raise Refusal(f"the model already has {in_flight - 1} requests; try again later", 503)
