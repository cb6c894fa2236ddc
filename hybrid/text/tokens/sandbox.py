"""Jinja's sandbox as transformers sets it up, with limits on time and size.

A template's own code checks the limits, at each step of a loop and at each operation, so they hold on any thread.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from hybrid.ir.base.errors import ArgumentError, FormatError
from hybrid.text.tokens.template_limits import ITEM_SIZE, Budget, LimitError

MAX_TEMPLATE = 1 << 18  # characters

_budget: ContextVar[Budget] = ContextVar("budget")
# Nothing bounds the time or size of these, and a chat has no use for them.
_LEFT_OUT_FILTERS = ("pprint", "striptags", "urlize", "wordwrap", "xmlattr")
_LEFT_OUT_METHODS = (
    "encode",
    "expandtabs",
    "format_map",
    "fromkeys",
    "maketrans",
    "translate",
    "to_bytes",
    "striptags",
)
_USING_PERCENT = ("format", "divisibleby", "even", "odd")  # filters and tests; to a string, it is formatting
_CHARGED = (nodes.List, nodes.Tuple, nodes.Dict, nodes.Compare)


class _Refusal(Exception):
    """The template's own objection to a chat."""


def _raise_exception(message: object) -> NoReturn:
    raise _Refusal(message)


def _strftime_now(format: str) -> str:
    _budget.get().allow(1024 * len(format))
    return datetime.now().strftime(format)


def _tojson(
    x: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    budget = _budget.get()
    budget.allow(1024 * (indent if isinstance(indent, int) else budget.size(indent)))
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return _joined(encoder.iterencode(x))


def _joined(parts: Iterable[Any]) -> str:
    budget, texts, size = _budget.get(), [], 0
    for part in parts:
        texts.append(text := str(part))
        budget.allow(size := size + len(text))
        budget.tick()
    return "".join(texts)


def _spent(value: Any) -> Any:
    return _budget.get().spend(value)


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    budget = _budget.get()
    for item in items:
        budget.tick()
        yield item


def _listed(items: Iterable[Any]) -> list[Any]:
    budget, listed, size = _budget.get(), [], 0
    for item in _timed(items):
        listed.append(item)
        budget.allow(size := size + ITEM_SIZE + budget.size(item))
    return listed


def _limited(name: str, function: Any) -> Callable[..., Any]:
    at = int(hasattr(function, "jinja_pass_arg"))  # where the filter's subject stands

    @functools.wraps(function)
    def limited(*arguments: Any, **named: Any) -> Any:
        budget, subject, rest = _budget.get(), arguments[at], arguments[at + 1 :]
        if name in ("join", "sum", "list", "sort", "groupby", "min", "max"):
            subject = _listed(subject)
        budget.before_call("%" if name in _USING_PERCENT else name, subject, rest, named)
        result = function(*arguments[:at], subject, *rest, **named)
        return _timed(result) if isinstance(result, Iterator) else budget.spend(result)

    return limited


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # it can change, so the size of its contents is not known


class _Generation(Extension):
    """transformers marks the assistant's text with `{% generation %}`, for training."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _through(name: str, node: Any) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Metered(NodeTransformer):
    """Adds checks where the sandbox has no hook. A template cannot spell the names of their filters."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("<timed>", node.iter)
            node.body.insert(0, nodes.ExprStmt(_through("<spent>", nodes.Const(0, lineno=node.lineno))))
        elif isinstance(node, nodes.Concat):
            return _through("<spent>", _through("<joined>", nodes.List(node.nodes, lineno=node.lineno)))
        is_slice = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        is_charged = is_slice or (isinstance(node, _CHARGED) and getattr(node, "ctx", "load") == "load")
        return _through("<spent>", node) if is_charged else node


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "-", "*", "**", "%"))

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_Generation, loopcontrols],
            optimized=False,
            finalize=jinja2.pass_context(lambda _, value: _spent(value)),
        )
        filters = {**self.filters, "tojson": _tojson}
        self.filters = {name: _limited(name, each) for name, each in filters.items() if name not in _LEFT_OUT_FILTERS}
        self.tests = {name: _limited(name, each) for name, each in self.tests.items()}
        self.filters |= {"<timed>": _timed, "<spent>": _spent, "<joined>": _joined}
        self.concat = lambda parts: _spent(_joined(parts))  # type: ignore[method-assign]
        self.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now, "namespace": _Namespace}
        del self.globals["lipsum"]

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return attr not in _LEFT_OUT_METHODS and super().is_safe_attribute(obj, attr, value)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _budget.get().tick()
        return super().getitem(obj, argument)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        _budget.get().before_operator(operator, left, right)
        return _spent(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        budget = _budget.get()
        budget.allow(ITEM_SIZE * len(arguments) + sum(map(budget.size, arguments)))
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `format`
        if isinstance(subject := getattr(method, "__self__", None), str):
            given = {name: each for name, each in named.items() if name not in ("_loop_vars", "_block_vars")}
            if method.__name__ == "join" and arguments:
                arguments = (_listed(arguments[0]), *arguments[1:])
                budget.before_call("join", arguments[0], [subject])
            else:
                budget.before_call(method.__name__, subject, arguments, given)
        elif isinstance(function, type):  # keys whose hashes collide would make a dict slow to build
            arguments = tuple(_timed(each) if isinstance(each, list | tuple) else each for each in arguments)
        budget.tick()
        return budget.spend(super().call(context, function, *arguments, **named))


@contextmanager
def _within_limits() -> Iterator[None]:
    token = _budget.set(Budget())
    try:
        yield
    finally:
        _budget.reset(token)


def compiled(source: str) -> Callable[[Mapping[str, Any]], str]:
    """A function from a template's variables to its text."""
    if len(source) > MAX_TEMPLATE:
        raise FormatError(f"the chat template has {len(source):,} characters, and the limit is {MAX_TEMPLATE:,}")
    sandbox = _Sandbox()
    try:
        with _within_limits():  # Jinja computes constants while it compiles
            template = sandbox.from_string(_Metered().visit(sandbox.parse(source)).set_environment(sandbox))
    except jinja2.TemplateSyntaxError as error:
        raise FormatError(f"the chat template is damaged in line {error.lineno}: {error.message!s:.200}") from None
    except (RecursionError, SyntaxError, ValueError, MemoryError):  # from Python's own compiler
        raise FormatError("the chat template is past a limit: it nests too deeply, or has too long a number") from None

    def render(variables: Mapping[str, Any]) -> str:
        try:
            with _within_limits():
                return template.render(variables)
        except _Refusal as error:
            raise ArgumentError(f"the chat template refuses these messages: {error!s:.500}") from None
        except LimitError as error:
            raise FormatError(f"the chat template {error}") from None
        except RecursionError:
            raise FormatError("the chat template goes past its limit of recursion") from None
        except Exception as error:  # a template can fail in any way that Python can
            raise ArgumentError(f"the chat template fails: {type(error).__name__}: {error!s:.300}") from None

    return render
