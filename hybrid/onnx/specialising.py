"""A model's graph, for the input types that it declares and the caller refines."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from hybrid.core.generator import seeded_key
from hybrid.ir.base.dtypes import Array, is_integer
from hybrid.ir.base.errors import ArgumentError, FormatError, ShapeError, UnsupportedError
from hybrid.ir.base.sizes import dim
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.nodes import Graph
from hybrid.ir.graph.ports import Port
from hybrid.ir.graph.state import keeping
from hybrid.onnx.declarations import Declared, item_name, port_dtype
from hybrid.onnx.edges import Given, keys_read
from hybrid.onnx.importer import import_model
from hybrid.onnx.known import NotKnownError
from hybrid.onnx.limits import MAX_LIST, check_shape
from hybrid.onnx.model import Model, opened
from hybrid.onnx.survey import check_supported
from hybrid.onnx.weights import TensorProto
from hybrid.runtime.base.inputs import host_input
from hybrid.runtime.model_copies import Original

_SETTING_ELEMENTS = 64


def imported(
    source: object,
    sizes: Mapping[str, int],
    shapes: Mapping[str, Sequence[Any]],
    values: Mapping[str, Any],
    seed: int | None,
    original: Original | None,
) -> Graph:
    """What `load` describes. `original` hears of the files with external data before they are read."""
    key = None if seed is None else seeded_key(seed)
    with opened(source) as model:
        check_supported(model)
        if original:
            original.note(model.external_locations())
        graph = specialised(model, sizes, shapes, values)
    return keeping(graph, [key]) if key is not None and graph.states else graph


def specialised(
    model: Model, sizes: Mapping[str, int], shapes: Mapping[str, Sequence[Any]], values: Mapping[str, Any]
) -> Graph:
    """The graph of a model that has passed the survey."""
    weights = model.graph.weights
    inputs = [x for x in model.graph.inputs if x.name not in weights or x.name in shapes or x.name in values]
    names = [each.name for each in inputs]
    inputs += [_declared_as(weights[name]) for name in values if name in weights and name not in names]
    if unknown := [name for name in (*shapes, *values) if name not in names and name not in weights.keys() & values]:
        raise ArgumentError(f"the model has no input {unknown[0]!r}; its inputs are {names}")
    given: dict[str, Given] = {}
    tensors: list[Declared] = []
    spelled, items = dict(shapes), {}
    for each in inputs:
        if each.kind == "optional" and each.name in values and values[each.name] is None:
            given[each.name] = None
        elif each.is_sequence:
            items[each.name] = dict(_items(each, None if each.name in values else shapes.get(each.name)))
            tensors += [each._replace(name=name, shape=None) for name in items[each.name]]
            spelled |= items[each.name]
        elif each.kind == "map":
            tensors.append(each._replace(shape=(1, len(keys_read(model, each.name)))))
        else:
            tensors.append(each)
            if each.name in values:
                constant = given[each.name] = as_declared(values[each.name], each).copy()
                spelled[each.name] = constant.shape
    if any(len(set(each)) != len(each) for each in (names, [x.name for x in tensors])):
        raise FormatError(f"expected inputs with distinct names, got {names}")
    types = _input_types(tensors, sizes, spelled)
    given |= {name: [types[item] for item in parts] for name, parts in items.items()}
    return import_model(model, {x.name: given[x.name] if x.name in given else types[x.name] for x in inputs})


def is_setting(given: TensorType | Array) -> bool:
    """Whether an input is a few integers, so that a program for each of its values is worth making."""
    count = given.numel if isinstance(given, TensorType) else given.size
    return given.dtype.kind[0] in "biu" and isinstance(count, int) and count <= _SETTING_ELEMENTS


def inputs_to_fix(error: UnsupportedError, arrays: Mapping[str, Array]) -> frozenset[str]:
    """Those whose values might get a model past the error, such as the count of a loop that must be unrolled."""
    if isinstance(error, NotKnownError):
        return error.inputs
    return frozenset(name for name, array in arrays.items() if is_setting(array))


def _declared_as(weight: TensorProto) -> Declared:
    return Declared(weight.name, "tensor", weight.element_type, weight.shape)


def _items(sequence: Declared, shapes: Sequence[Any] | None) -> list[tuple[str, Any]]:
    if shapes is None:
        raise UnsupportedError(f"the input {sequence.name!r} is a sequence; `shapes` gives a shape for each item")
    if not isinstance(shapes, tuple | list) or len(shapes) > MAX_LIST:
        raise ArgumentError(f"shapes: expected a list of at most {MAX_LIST} shapes for {sequence.name!r}")
    return [(item_name(sequence.name, number), shape) for number, shape in enumerate(shapes)]


def as_declared(value: Any, declared: Declared) -> Array:
    return host_input(Port(declared.name, port_dtype(declared), ()), value)


def _input_types(
    inputs: Sequence[Declared], sizes: Mapping[str, int], shapes: Mapping[str, Sequence[int | str]]
) -> dict[str, TensorType]:
    dtypes = {each.name: port_dtype(each) for each in inputs}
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


def _is_count(size: Any) -> bool:
    return is_integer(size) and size >= 0


def _shape(declared: Declared, given: Sequence[int | str] | None) -> Sequence[int | str | None]:
    if given is None:
        if declared.shape is None:
            raise UnsupportedError(f"the input {declared.name!r} has no declared shape; `shapes` gives it one")
        return declared.sizes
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
