"""`load`: a file's graph, for the input types that it declares and the caller refines."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from hybrid.ir.base.dtypes import Array, DType, is_integer
from hybrid.ir.base.errors import ArgumentError, FormatError, ShapeError, UnsupportedError
from hybrid.ir.base.sizes import dim
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.nodes import Graph, Port
from hybrid.onnx.element_types import dtype_of
from hybrid.onnx.importer import import_model
from hybrid.onnx.limits import check_shape
from hybrid.onnx.model import Declared, Model, opened
from hybrid.onnx.survey import check_supported
from hybrid.runtime.base.inputs import host_input

_NAMELESS = ("?", "*", "None", "-1")  # what some converters write for a dimension without a name


def load(
    path: str | os.PathLike[str],
    *,
    sizes: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    values: Mapping[str, Any] | None = None,
) -> Graph:
    """The graph of an ONNX file. Named dimensions stay dynamic; an unnamed one is called `<input>_<axis>`.

    `sizes` fixes dimensions by name, as in `{"batch": 1}`. `shapes` gives an input's whole shape, of counts
    and names, where the file has none or names its dimensions badly, as in `{"image": ("batch", 3, 224, 224)}`.
    `values` makes constants of inputs, such as one that decides a shape or a branch.
    """
    for option, value in (("sizes", sizes), ("shapes", shapes), ("values", values)):
        if not isinstance(value, Mapping | None):
            raise ArgumentError(f"{option}: expected a mapping with names as keys, got {value!r}")
    with opened(path) as model:
        check_supported(model)
        return specialised(model, sizes or {}, shapes or {}, values or {})


def specialised(
    model: Model, sizes: Mapping[str, int], shapes: Mapping[str, Sequence[int | str]], values: Mapping[str, Any]
) -> Graph:
    """The graph of a model that has passed the survey."""
    names = [each.name for each in model.inputs]
    if len(set(names)) != len(names):
        raise FormatError(f"expected inputs with distinct names, got {names}")
    if unknown := [name for name in (*shapes, *values) if name not in names]:
        raise ArgumentError(f"the model has no input {unknown[0]!r}; its inputs are {names}")
    constants = {each.name: as_declared(values[each.name], each).copy() for each in model.inputs if each.name in values}
    types = _input_types(model.inputs, sizes, {**shapes, **{name: x.shape for name, x in constants.items()}})
    return import_model(model, {**types, **constants})


def as_declared(value: Any, declared: Declared) -> Array:
    return host_input(Port(declared.name, input_dtype(declared), ()), value)


def _input_types(
    inputs: Sequence[Declared], sizes: Mapping[str, int], shapes: Mapping[str, Sequence[int | str]]
) -> dict[str, TensorType]:
    dtypes = {each.name: input_dtype(each) for each in inputs}
    spelled = _with_fresh_names({each.name: _shape(each, shapes.get(each.name)) for each in inputs})
    dims = list(dict.fromkeys(size for shape in spelled.values() for size in shape if isinstance(size, str)))
    for name, size in sizes.items():
        if name not in dims:
            raise ArgumentError(f"sizes: the model has no dimension {name!r}; its dimensions are {dims}")
        if not _is_count(size):
            raise ArgumentError(f"sizes: expected a count for {name!r}, got {size!r}")
    values = {name: int(sizes[name]) if name in sizes else dim(name) for name in dims}
    types = {}
    for each in inputs:
        shape = tuple(values[size] if isinstance(size, str) else int(size) for size in spelled[each.name])
        check_shape(shape, f"the input {each.name!r}")
        types[each.name] = TensorType(dtypes[each.name], shape)
    return types


def input_dtype(declared: Declared) -> DType:
    if declared.kind != "tensor":
        kind = declared.kind or "value without a type"
        raise UnsupportedError(f"the input {declared.name!r} is of the kind {kind}, but only tensors are supported")
    return dtype_of(declared.element_type)


def _is_count(size: Any) -> bool:
    return is_integer(size) and size >= 0


def _shape(declared: Declared, given: Sequence[int | str] | None) -> Sequence[int | str | None]:
    if given is None:
        if declared.shape is None:
            raise UnsupportedError(f"the input {declared.name!r} has no declared shape; `shapes` gives it one")
        return [None if size in _NAMELESS or size == -1 else size for size in declared.shape]
    if not isinstance(given, tuple | list) or not all(_is_count(n) or (isinstance(n, str) and n) for n in given):
        raise ArgumentError(f"shapes: expected counts and names for {declared.name!r}, got {given!r}")
    # A fixed size stays: the model's constants may depend on it.
    if declared.shape is not None and (
        len(given) != len(declared.shape)
        or any(_is_count(old) and old != new for old, new in zip(declared.shape, given, strict=True))
    ):
        raise ShapeError(f"input {declared.name!r}: expected shape {list(declared.shape)}, got {list(given)}")
    return given


def _with_fresh_names(shapes: Mapping[str, Sequence[int | str | None]]) -> dict[str, list[int | str]]:
    taken = {size for shape in shapes.values() for size in shape}

    def fresh(name: str) -> str:
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    return {
        name: [fresh(f"{name}_{axis}") if size is None else size for axis, size in enumerate(shape)]
        for name, shape in shapes.items()
    }
