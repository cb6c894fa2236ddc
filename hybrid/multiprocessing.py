"""Python's `multiprocessing`, and PyTorch's `spawn`. A tensor that goes to another process is copied, unless it
has been given `share_memory_`.
"""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Sequence
from multiprocessing import connection
from typing import Any

from hybrid.ir.base.errors import DeviceError, UnsupportedError

__all__ = ["spawn", *multiprocessing.__all__]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'hybrid.multiprocessing' has no attribute {name!r}")
    return getattr(multiprocessing, name)


def spawn(
    fn: Callable[..., Any], args: Sequence[Any] = (), nprocs: int = 1, join: bool = True, daemon: bool = False
) -> None:
    """Runs `fn(number, *args)` in each of `nprocs` new processes, and waits. If one fails, the others are ended."""
    if not join:
        raise UnsupportedError("spawn always waits; start a multiprocessing.Process in place of join=False")
    context = multiprocessing.get_context("spawn")
    running = {}
    try:
        for number in range(nprocs):
            process = context.Process(target=fn, args=(number, *args), daemon=daemon)
            process.start()
            running[process.sentinel] = number, process
        while running:
            number, process = running.pop(connection.wait(list(running))[0])  # type: ignore[arg-type]
            process.join()
            if process.exitcode:
                raise DeviceError(f"process {number} ended with exit code {process.exitcode}")
    finally:
        for _, process in running.values():
            process.terminate()
            process.join()
