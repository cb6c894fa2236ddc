"""The programs behind a session.

One usually serves all calls. But ONNX Runtime takes shapes as they come, so a model may lean on what its declarations
do not say: a rank, a dimension of 1 that broadcasts, one name for two sizes, or an axis that is an input. A call that
the general program refuses gets a more special one.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hybrid.compiler.program import Program, compiled
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import ShapeError, UnsupportedError
from hybrid.ir.graph.nodes import Graph
from hybrid.onnx.declarations import Declared, item_name
from hybrid.onnx.element_types import DTYPES
from hybrid.onnx.loading import kept_graph
from hybrid.runtime.base.backend import Options
from hybrid.runtime.kept_programs import Source, sources

if TYPE_CHECKING:
    from hybrid.onnx.model import Model

_KEPT_PROGRAMS, _KEPT_REFUSALS = 16, 256
_INTEGERS = {code for code, dtype in DTYPES.items() if not dtype.is_floating_point}
# How a form spells sizes: as declared; with 0 and 1 fixed, and other names for sizes that differ; or all fixed.
_LEVELS = _GENERAL, _PATTERN, _EXACT = range(3)


class _Constant(NamedTuple):
    """An array that can be hashed."""

    shape: tuple[int, ...]
    dtype: str
    content: bytes

    def array(self) -> Array:
        return np.frombuffer(self.content, self.dtype).reshape(self.shape)


class _Form(NamedTuple):
    """What one program is compiled for. An absent optional is the constant None."""

    shapes: tuple[tuple[str, Any], ...]
    constants: tuple[tuple[str, _Constant | None], ...]


class Variants:
    """`open_model` reads the model anew, so that no copy of its weights stays beside the programs' own."""

    def __init__(
        self,
        open_model: Callable[[], AbstractContextManager[Model]],
        inputs: Mapping[str, Declared],
        replaced_weights: Mapping[str, Array],
        options: Options,
    ) -> None:
        self._open_model, self._inputs, self._weights, self._options = open_model, inputs, replaced_weights, options
        self._deciding: frozenset[str] = frozenset()
        self._programs: OrderedDict[_Form, Program] = OrderedDict()
        self._refusals: dict[_Form, tuple[type[Exception], str]] = {}
        self._lock = threading.Lock()

    def kept_general(self, source: Source, required: Sequence[str]) -> Program:
        """What `general` gave in an earlier process. Only the other methods load the importer."""
        form = _general_form(self._inputs[name] for name in required)
        self._programs[form] = compiled(kept_graph(source, {}, dict(form.shapes), None), self._options)
        return self._programs[form]

    def general(self, model: Model, source: Source | None) -> Program | None:
        """The program for the declared types, unless it takes a call to tell more. With a source, it is kept."""
        from hybrid.onnx.known import NotKnownError

        inputs = [self._inputs[each.name] for each in model.inputs]
        if any(each.is_sequence or (each.shape is None and each.kind != "map") for each in inputs):
            return None
        form = _general_form(inputs)
        try:
            graph = self._graph(model, form)
            if source and not graph.states:  # each session draws a random key of its own
                sources[graph] = source
            self._programs[form] = compiled(graph, self._options)
        except NotKnownError:
            return None
        except (UnsupportedError, ShapeError) as error:
            ones = tuple((name, tuple(1 if isinstance(n, str) else n for n in shape)) for name, shape in form.shapes)
            try:
                self._graph(model, _Form(ones, ()))
            except (UnsupportedError, ShapeError) as other:
                has_settings = any(each.element_type in _INTEGERS for each in inputs if each.kind != "map")
                if str(other) == str(error) and not (has_settings and isinstance(error, UnsupportedError)):
                    raise error from None
            self._refusals[form] = type(error), str(error)
        return self._programs.get(form)

    def run(self, feed: Mapping[str, Any]) -> tuple[Program, Any]:
        """The program that took the checked inputs, and what it gave."""
        while True:
            deciding = self._deciding
            try:
                *general, exact = dict.fromkeys(self._form(feed, level, deciding) for level in _LEVELS)
                for form in general:
                    if form not in self._programs and form not in self._refusals and form is not general[0]:
                        self._check(exact)  # inputs that are simply wrong should not cost a compilation
                    with suppress(ShapeError, _Refused):
                        return _called(self._program(form, _Refused), feed)
                return _called(self._program(exact), feed)
            except UnsupportedError as error:
                from hybrid.onnx.specialising import inputs_to_fix

                arrays = {name: x for name, x in feed.items() if isinstance(x, np.ndarray) and x.dtype != object}
                wanted = inputs_to_fix(error, arrays)
                if not wanted <= arrays.keys() or wanted <= deciding:
                    raise
                self._deciding = deciding | wanted

    def _form(self, feed: Mapping[str, Any], level: int, deciding: frozenset[str]) -> _Form:
        shapes: list[tuple[str, Any]] = []
        constants: list[tuple[str, Any]] = []
        first_sizes: dict[str, int] = {}

        def spelled(name: str, array: Array, declared: tuple[int | str, ...] | None) -> tuple[int | str, ...]:
            if level == _EXACT:
                return tuple(array.shape)
            names = tuple(f"{name}_{axis}" for axis in range(array.ndim))
            declared = declared or names
            if level == _GENERAL:
                return declared
            return tuple(
                size if size <= 1 or isinstance(old, int) else old if first_sizes.setdefault(old, size) == size else own
                for old, own, size in zip(declared, names, array.shape, strict=True)
            )

        for name, declared in self._inputs.items():
            if name not in feed or declared.kind == "map":
                continue
            if (value := feed[name]) is None:
                constants.append((name, None))
            elif isinstance(value, list):
                shapes.append((name, tuple(spelled(item_name(name, n), x, None) for n, x in enumerate(value))))
            elif name in deciding:
                constants.append((name, _Constant(value.shape, value.dtype.name, value.tobytes())))
            else:
                shapes.append((name, spelled(name, value, _declared_shape(declared))))
        return _Form(tuple(shapes), tuple(constants))

    def _graph(self, model: Model, form: _Form) -> Graph:
        from hybrid.onnx.specialising import specialised

        values = {name: None if x is None else x.array() for name, x in form.constants}
        shapes = dict(form.shapes)
        weights = {name: x for name, x in self._weights.items() if name not in shapes}
        return specialised(model, {}, shapes, {**weights, **values})

    def _check(self, form: _Form) -> None:
        with self._lock, self._open_model() as model:
            self._graph(model, form)

    def _program(self, form: _Form, refusal: type[Exception] | None = None) -> Program:
        """If the model cannot be compiled for the form, the error is its own, or else a `refusal`."""
        with self._lock:
            if form not in self._programs and form not in self._refusals:
                from hybrid.onnx.known import NotKnownError

                try:
                    with self._open_model() as model:
                        self._programs[form] = compiled(self._graph(model, form), self._options)
                except NotKnownError:
                    raise
                except (UnsupportedError, ShapeError) as error:
                    if len(self._refusals) == _KEPT_REFUSALS:
                        self._refusals.clear()
                    self._refusals[form] = type(error), str(error)
            if form in self._refusals:
                kind, message = self._refusals[form]
                raise (refusal or kind)(message)
            self._programs.move_to_end(form)
            if len(self._programs) > _KEPT_PROGRAMS:
                self._programs.popitem(last=False)
            return self._programs[form]


class _Refused(Exception):
    """The model has no program as general as this."""


def _general_form(inputs: Iterable[Declared]) -> _Form:
    return _Form(tuple((each.name, _declared_shape(each)) for each in inputs if each.kind != "map"), ())


def _declared_shape(declared: Declared) -> tuple[int | str, ...] | None:
    """With a name for each dynamic size."""
    if declared.shape is None:
        return None
    return tuple(f"{declared.name}_{axis}" if size is None else size for axis, size in enumerate(declared.sizes))


def _called(program: Program, feed: Mapping[str, Any]) -> tuple[Program, Any]:
    ports = dict(_by_port(feed, program))
    return program, program(*(ports[port.name] for port in program.inputs))


def _by_port(feed: Mapping[str, Any], program: Program) -> Iterator[tuple[str, Any]]:
    for name, value in feed.items():
        if isinstance(value, list):
            yield from ((item_name(name, number), each) for number, each in enumerate(value))
        elif isinstance(value, Mapping):
            yield name, [[value.get(key, 0) for key in program.labels[name]]]
        else:
            yield name, value
