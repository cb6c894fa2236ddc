"""`export`, which takes the arguments of PyTorch's."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hybrid.compiler.tracing import trace
from hybrid.ir.base.errors import ArgumentError, UnsupportedError
from hybrid.onnx import saving
from hybrid.onnx.model import opened
from hybrid.tensors import Tensor
from hybrid.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

_HINTS = frozenset({"do_constant_folding", "dynamo", "external_data", "optimize", "verbose"})


def export(
    model: Callable[..., Any],
    args: Any,
    f: str | os.PathLike[str],
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    opset_version: int | None = None,
    export_params: bool = True,
    **hints: Any,
) -> None:
    """Traces a model on example arguments, and writes it as an ONNX file, as `trace` and `save` do.

    Each tensor or array among `args` becomes an input, and a dictionary at their end holds keyword arguments.
    `dynamic_axes` gives, by an input's name, the axes whose size may change. The file has the operator set that its
    graph needs, with a warning if `opset_version` asks for another.

    >>> hy.onnx.export(nn.Linear(4, 2), hy.ones(1, 4), "a.onnx", input_names=["x"], dynamic_axes={"x": {0: "batch"}})
    """
    if not export_params or not _HINTS.issuperset(hints):
        raise UnsupportedError(f"export does not take {sorted(hints.keys() - _HINTS) or 'export_params=False'}")
    args = args if isinstance(args, tuple) else (args,)
    leaves, form = tree_flatten((args[:-1], args[-1]) if args and isinstance(args[-1], dict) else (args, {}))
    examples, given = list(filter(_is_input, leaves)), list(input_names or ())
    names = given + [f"input{number}" for number in range(len(given), len(examples))]
    if unknown := set(dynamic_axes or ()).difference(names, output_names or ()):
        raise ArgumentError(f"dynamic_axes: {sorted(unknown)} are in neither input_names nor output_names")

    def flat(*tensors: Tensor) -> Any:
        rest = iter(tensors)
        positional, keywords = tree_unflatten([next(rest) if _is_input(x) else x for x in leaves], form)
        return tuple(each for each in tree_leaves(model(*positional, **keywords)) if each is not None)

    dynamic = [_named(name, (dynamic_axes or {}).get(name, {})) for name in names]
    graph = trace(flat, *examples, dynamic=dynamic, input_names=names, output_names=output_names)
    saving.save(graph, f)
    if opset_version is not None:
        with opened(f) as written:
            if written.opset != opset_version:
                warnings.warn(f"the file has operator set {written.opset}, not {opset_version}", stacklevel=2)


def _is_input(leaf: object) -> bool:
    return isinstance(leaf, Tensor | np.ndarray)


def _named(input_name: str, axes: Mapping[int, str] | Sequence[int]) -> dict[int, str]:
    named = axes if isinstance(axes, Mapping) else {axis: f"{input_name}_{axis}" for axis in axes}
    return {axis: re.sub(r"\W", "_", name) for axis, name in named.items()}
