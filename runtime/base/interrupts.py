"""Python swallows a Ctrl-C that arrives in a finalizer, and the objects of llvmlite and wgpu all have one."""

from __future__ import annotations

import _thread
import signal
import sys
import threading
from functools import cache
from typing import Any


class _Interrupter:
    """Presses Ctrl-C when it is dropped, with no Python code that the interrupt could land in."""

    __del__ = staticmethod(_thread.interrupt_main)


@cache
def deliver_swallowed_interrupts() -> None:
    """From now on such an interrupt is raised again after the finalizer. Other errors go where they went before."""
    previous = sys.unraisablehook

    def hook(error: Any) -> Any:
        if (
            error.exc_type is KeyboardInterrupt
            and threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler  # a user's handler must not run twice
        ):
            return _Interrupter()  # Python drops it once this function has ended
        return previous(error)

    sys.unraisablehook = hook
