"""Whether an exported graph also serves the sizes 0 and 1. Export decides `if length == 1` as if no size were below 2.

So the model's comparisons of sizes are noted, and its calls of PyTorch. Where a comparison would go the other way, its
Python runs again down that way, and gets the noted result for each call. The graph serves if the calls are the same.
"""

from __future__ import annotations

import itertools
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeAlias
from unittest import mock

import torch
from torch._guards import CompileContext
from torch._ops import HigherOrderOperator
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils._pytree import tree_leaves

from hybrid.ir.base.errors import TraceError

Point: TypeAlias = Mapping[Any, int]  # values for PyTorch's symbols

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_QUESTIONS = {"shape", "size", "ndim", "dim", "numel", "__len__", "dtype", "device", "_set_grad_enabled"}
_VIEWS = {"expand", "expand_as", "broadcast_to", "view", "reshape", "__getitem__"}
_PYTORCHS_OWN = ("torch._", "torch.fx", "torch.utils", "torch.export")
_MAX_SYMBOLS = 6  # beyond which the combinations of small sizes are too many to try


class Excluded(NamedTuple):
    """Sizes, by input and axis, at which the model would do something else, and the line that decides it."""

    sizes: Mapping[tuple[int, int], int]
    line: str


class _Test(NamedTuple):
    """SymPy would decide `size > 0` at once, so the two sides stay apart."""

    function: Callable[..., Any]
    sides: tuple[Any, ...]

    @property
    def symbols(self) -> set[Any]:
        return {symbol for side in self.sides for symbol in getattr(side, "free_symbols", ())}

    @property
    def thresholds(self) -> list[int]:
        """The sizes around the numbers in a test such as `(batch == 1) & (n == 5)`, which leaves no guard."""
        atoms = self.sides[0].atoms() if self.function is bool else ()
        return sorted({int(n) + step for n in atoms if n.is_Integer and n > 2 for step in (-1, 0, 1)})

    def at(self, point: Point) -> bool | None:
        """None where it has no answer."""
        try:
            sides = [side.xreplace(point) if hasattr(side, "xreplace") else side for side in self.sides]
            return bool(self.function(*sides)) if self.symbols <= point.keys() else None
        except (TypeError, ArithmeticError):
            return None


class _Differs(BaseException):
    """Ends a second run. The model must not catch it."""


class _Call(NamedTuple):
    name: str
    operands: Any  # a copy of the nest of its function and arguments
    result: Any


class _Second:
    """A run at `small` sizes, with the `answers` that the first one's tests have there.

    It may leave out a view that changes nothing at those sizes, such as `expand(batch, -1)` for a batch of one.
    """

    def __init__(self, calls: Sequence[_Call], answers: Mapping[_Test, bool], small: Point) -> None:
        self.answers, self._small = answers, small
        self._same: dict[int, int] = {}  # by the id of such a view's result, that of the tensor under it
        self._idle: dict[Any, Any] = {}
        self._spelled: dict[Any, str] = {}
        self.pending: deque[tuple[Any, Any]] = deque()
        for call in calls:
            if self._is_idle(call):
                self._idle[self.key(call.operands)] = call.result
                self._same[id(call.result)] = self.key(call.operands[1][0])
            else:
                self.pending.append((self.key(call.operands), call.result))

    def _is_idle(self, call: _Call) -> bool:
        if call.name not in _VIEWS or not call.operands[1] or not isinstance(call.result, torch.Tensor):
            return False
        x, *settings = call.operands[1]
        if call.name == "__getitem__" and not all(type(each) is slice or each is ... for each in tree_leaves(settings)):
            return False
        return bool(self.key((x.dtype, x.shape)) == self.key((call.result.dtype, call.result.shape)))

    def key(self, value: Any) -> Any:
        """Equal for the same tensors, and for equal sizes and settings."""
        if isinstance(value, _SYMBOLIC):
            if (expression := value.node.expr) not in self._spelled:
                self._spelled[expression] = str(expression.xreplace(self._small))
            return self._spelled[expression]
        if isinstance(value, tuple | list):
            return isinstance(value, list), *map(self.key, value)
        if isinstance(value, dict | slice):
            parts = [*value.items()] if isinstance(value, dict) else [value.start, value.stop, value.step]
            return type(value), self.key(parts)
        if isinstance(value, bool | int | float | str | torch.device):
            return repr(value)
        return value if callable(value) else self._same.get(id(value), id(value))

    def result(self, operands: Any) -> Any:
        if (key := self.key(operands)) in self._idle:
            return self._idle[key]
        if not self.pending or self.pending[0][0] != key:
            raise _Differs
        return self.pending.popleft()[1]

    def answer(self, test: _Test) -> bool:
        if (known := self.answers.get(test, test.at(self._small))) is None:
            raise _Differs
        return known


class SmallSizes(TorchFunctionMode):  # type: ignore[misc]
    """It is active for the model's call inside export."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[_Call] = []
        self._compared: dict[int, tuple[Any, Callable[..., Any], tuple[Any, ...]]] = {}
        self._branches: list[tuple[Any, bool, str]] = []  # each SymBool that Python asked, with the answer and line
        self._in_call = False
        self._second: _Second | None = None

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # in a branch of `torch.cond`
            return func(*args, **(kwargs or {}))
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        if name == "data":  # export loses track of it
            if func.__name__ == "__set__":
                raise TraceError("the model assigns to a tensor's `data`, which a graph cannot hold; use `copy_`")
            func = torch.Tensor.detach
        if name in _QUESTIONS:
            return func(*args, **(kwargs or {}))
        operands = _copied((func, args, kwargs or {}))
        if self._second:
            return self._second.result(operands)
        self._in_call = True
        try:
            result = func(*args, **(kwargs or {}))
        finally:
            self._in_call = False
        self._calls.append(_Call(name, operands, result))
        return result

    @contextmanager
    def watching(self) -> Iterator[None]:
        def comparing(kind: type, name: str) -> Any:
            own, function = getattr(kind, f"__{name}__"), getattr(operator, name)

            def compare(a: Any, b: Any) -> Any:
                result = own(a, b)
                if not self._in_call and isinstance(result, torch.SymBool):
                    self._compared[id(result)] = result, function, (a, b)
                    if self._second:  # `length > 1 and other` passes the comparison itself on, where that is false
                        return self._second.answers.get(self._test(result), result)
                return result

            return mock.patch.object(kind, f"__{name}__", compare)

        def decide(asked: Any) -> bool:
            if self._in_call or (line := _models_line()) is None:
                return bool(truth(asked))
            if self._second:
                return self._second.answer(self._test(asked))
            self._branches.append((asked, truth(asked), line))
            return self._branches[-1][1]

        truth = torch.SymBool.__bool__
        with ExitStack() as stack:
            for kind, name in itertools.product((torch.SymInt, torch.SymFloat), _COMPARISONS):
                stack.enter_context(comparing(kind, name))
            stack.enter_context(mock.patch.object(torch.SymBool, "__bool__", decide))
            stack.enter_context(self)
            yield

    def _test(self, asked: Any) -> _Test:
        _, function, sides = self._compared.get(id(asked), (asked, bool, (asked,)))
        return _Test(function, tuple(each.node.expr if isinstance(each, _SYMBOLIC) else each for each in sides))

    def excluded(self, inputs: Sequence[torch.Tensor], run: Callable[[], Any], returned: Any) -> list[Excluded]:
        """Once the first run has ended. `run` repeats it, and gave what is `returned`."""
        sizes = {(number, axis): n for number, x in enumerate(inputs) for axis, n in enumerate(x.shape)}
        symbolic = {place: n.node for place, n in sizes.items() if isinstance(n, torch.SymInt)}
        places = {node.expr: place for place, node in symbolic.items() if node.expr.is_Symbol}
        tests = {self._test(asked): (answer, line) for asked, answer, line in self._branches}
        tests = {test: noted for test, noted in tests.items() if test.symbols and test.symbols <= places.keys()}
        symbols = [symbol for symbol in places if any(symbol in test.symbols for test in tests)]
        if len(symbols) > _MAX_SYMBOLS:
            return [Excluded({places[each]: n}, next(iter(tests.values()))[1]) for each in symbols for n in (0, 1)]
        found: list[tuple[Point, str]] = []
        tried: set[Any] = set()
        named = {symbol: [n for test in tests if symbol in test.symbols for n in test.thresholds] for symbol in symbols}
        choices = (dict.fromkeys((symbolic[places[symbol]].hint, *named[symbol], 2, 1, 0)) for symbol in symbols)
        for values in sorted(itertools.product(*choices), key=lambda values: sum(n < 2 for n in values)):
            point = dict(zip(symbols, values, strict=True))
            small = {symbol: n for symbol, n in point.items() if n < 2}
            turned = [t for t, (answer, _) in tests.items() if t.symbols & small.keys() and t.at(point) != answer]
            case = (*turned, *small.items())
            if turned and case not in tried and not any(each.items() <= small.items() for each, _ in found):
                tried.add(case)
                answers = {test: answer != (test in turned) for test, (answer, _) in tests.items()}
                if not self._is_same(run, returned, answers, small, symbolic[places[symbols[0]]].shape_env):
                    found.append((small, tests[turned[0]][1]))
        return [Excluded({places[symbol]: n for symbol, n in small.items()}, line) for small, line in found]

    def _is_same(
        self, run: Callable[[], Any], returned: Any, answers: Mapping[_Test, bool], small: Point, shapes: Any
    ) -> bool:
        if any(isinstance(call.operands[0], HigherOrderOperator) for call in self._calls):
            return False  # its branches would be traced anew
        try:
            second = self._second = _Second(self._calls, answers, small)
            with ExitStack() as stack:
                for _ in _get_current_function_mode_stack():  # export's own must see nothing of this run
                    stack.enter_context(_pop_mode_temporarily())
                stack.enter_context(mock.patch.object(torch.nn.Module, "__call__", torch.nn.Module._wrapped_call_impl))
                with shapes.suppress_guards(), self.watching():
                    return bool(second.key(run()) == second.key(returned)) and not second.pending
        except (_Differs, Exception):  # such as the model's own refusal of an empty batch
            return False
        finally:
            self._second = None


def _copied(value: Any) -> Any:
    """The model may change a list after the call."""
    if type(value) in (tuple, list):
        return type(value)(map(_copied, value))
    return {name: _copied(each) for name, each in value.items()} if type(value) is dict else value


def _models_line() -> str | None:
    """Of the code that asks for a truth value, unless that is PyTorch's tracing."""
    frame: Any = sys._getframe(2)
    while (name := frame.f_globals.get("__name__", "")) == "torch":  # `if size:` asks through it
        frame = frame.f_back
    is_tracing = name.startswith(_PYTORCHS_OWN) or CompileContext.try_get()  # Dynamo traces branches and loops
    return None if is_tracing else f"{frame.f_code.co_filename}:{frame.f_lineno}"
