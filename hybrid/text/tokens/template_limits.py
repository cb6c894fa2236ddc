"""What a chat template may spend. Most operations are charged for their results, and some are estimated first."""

from __future__ import annotations

import re
import string
import time
from collections.abc import Iterable, Mapping, MappingView, Sized
from typing import Any

from hybrid.ir.base.errors import Error

MAX_SECONDS = 3.0  # of its own thread's CPU time, so that a busy machine fails no honest template
MAX_SIZE = 1 << 23  # characters of one value, and of the result
MAX_TOTAL = 1 << 28  # of all values together
MAX_BITS = 1 << 12  # of an integer
ITEM_SIZE = 8  # what an item of a list counts, besides its own size

_CONTAINERS = (list, tuple, dict, set, MappingView)
_PADDING = ("center", "ljust", "rjust", "zfill", "batch", "slice")
_SEARCHES = ("strip", "lstrip", "rstrip", "trim", "rfind", "rindex", "rsplit", "rpartition")


class LimitError(Error):
    """A template has gone past a limit. The message continues "the chat template"."""


class Budget:
    """The time and size that are left to one rendering."""

    def __init__(self) -> None:
        self._deadline, self._total = time.thread_time() + MAX_SECONDS, 0
        self._check_at = 0.0
        self._sizes: dict[int, tuple[int, object]] = {}  # a template changes no container; held, it keeps its id

    def tick(self) -> None:
        if (now := time.monotonic()) >= self._check_at:  # the cheaper clock
            self._check_at = now + 0.01
            if time.thread_time() > self._deadline:
                raise LimitError(f"ran past its limit of {MAX_SECONDS:g} s")

    def size(self, value: Any) -> int:
        """About the length of its text, so a part counts as often as it is referred to."""
        if isinstance(value, str):
            return len(value)
        if isinstance(value, int):
            return value.bit_length() // 3
        if not isinstance(value, _CONTAINERS):
            return ITEM_SIZE
        if id(value) not in self._sizes:
            self.tick()
            self.allow(ITEM_SIZE * len(value))
            self._charge(ITEM_SIZE * len(value))
            items: Any = (*value, *value.values()) if isinstance(value, dict) else value
            self._sizes[id(value)] = ITEM_SIZE * len(value) + sum(map(self.size, items)), value
        return self._sizes[id(value)][0]

    def allow(self, size: int) -> None:
        if size > MAX_SIZE:
            raise LimitError(f"makes a value past its size limit of {MAX_SIZE:,} characters")

    def _charge(self, size: int) -> None:
        self._total += size
        if self._total > MAX_TOTAL:
            raise LimitError(f"goes past its size limit of {MAX_TOTAL:,} characters in all values together")

    def spend(self, value: Any) -> Any:
        """Gives `value` back, once it is paid for."""
        self.tick()
        self.allow(size := self.size(value))
        if isinstance(value, str):
            self._charge(size)
        elif isinstance(value, int):
            _allow_bits(value.bit_length())
        return value

    def before_operator(self, operator: str, left: Any, right: Any) -> None:
        if operator == "**" and isinstance(left, int) and isinstance(right, int):
            _allow_bits((abs(left).bit_length() - 1) * right)
        elif operator == "*":
            for repeated, times in ((left, right), (right, left)):
                if isinstance(repeated, Sized) and isinstance(times, int):
                    self.allow(self.size(repeated) * times)
        elif operator == "%" and isinstance(left, str):
            self.before_call("%", left, right if isinstance(right, tuple) else [right])

    def before_call(self, name: str, subject: Any, arguments: Iterable[Any], named: Mapping[str, Any] = {}) -> None:
        """Refuses a method or a filter that could take much more than the size of its operands."""
        self.tick()
        given = [*arguments, *named.values()]
        number = max((abs(each) for each in given if isinstance(each, int)), default=0)
        widest = max(map(self.size, given), default=0)
        if name in _PADDING:
            self.allow(number * (ITEM_SIZE if name in ("batch", "slice") else 1))
        elif name == "round":
            _allow_bits(3 * number)
            self.before_operator("*", subject, 10**number)
        elif name == "indent":
            self.allow((len(str(subject).splitlines()) + 1) * max(number, widest))
        elif name == "replace" and len(given) >= 2:
            old, new = (named["old"], named["new"]) if "old" in named else (given[0], named.get("new", given[1]))
            self.allow(str(subject).count(str(old)) * len(str(new)))
        elif name == "join":
            self.allow(len(subject) * widest)
        elif name == "%":
            self.allow(_percent_size(str(subject), number, widest))
        elif name == "format":
            self.allow(_braces_size(subject, widest))
        elif name in _SEARCHES or name == "sum":  # their time can be the product
            other = len(subject) if name == "sum" else widest
            self.allow(self.size(subject) * other >> 5)


def _allow_bits(bits: int) -> None:
    if bits > MAX_BITS:
        raise LimitError(f"makes a number past its size limit of {MAX_BITS:,} bits")


def _largest_number(text: str) -> int:
    return max((int(each.lstrip("0")[:12] or 0) for each in re.findall(r"\d+", text)), default=0)


def _percent_size(form: str, number: int, widest: int) -> int:
    """A bound on what `%` adds."""
    specifications = " ".join(re.findall(r"[%)][-+ #\d.*]+", form))
    return form.count("%") * (widest + _largest_number(specifications) + number * ("*" in specifications))


def _braces_size(form: str, widest: int) -> int:
    """A bound on what `str.format` adds."""
    specifications = [each or "" for _, field, each, _ in string.Formatter().parse(form) if field is not None]
    if "{" in (joined := " ".join(specifications)):
        raise LimitError("nests fields in a format, whose size then has no limit")
    return len(specifications) * (widest + _largest_number(joined))
