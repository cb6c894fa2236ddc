"""The example inputs of a PyTorch model, and what `dynamic` says of each tensor in them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hybrid.compiler.dynamic_axes import with_dynamic_axes
from hybrid.core.dispatch import is_tensor
from hybrid.core.nests import Form, described, entries_of
from hybrid.core.torch_tensors import is_torch_tensor
from hybrid.ir.base.errors import ArgumentError
from hybrid.ir.base.types import TensorType, type_of
from hybrid.pytorch.values import dtype_of


def type_of_example(x: Any) -> TensorType:
    if is_torch_tensor(x):
        return TensorType(dtype_of(x.dtype), tuple(x.shape))
    return x._type if is_tensor(x) else type_of(np.asarray(x))


def declared_types(form: Form, types: Mapping[str, TensorType], dynamic: Any) -> dict[str, TensorType]:
    """`form` is that of the arguments. `dynamic` has an entry for each, or for each that holds tensors, or by name."""
    holding = [
        key for key, item in zip(form["keys"], form["items"], strict=True) if any(True for _ in _axes(item, None))
    ]
    if isinstance(dynamic, list | tuple) and len(dynamic) in (len(form["keys"]), len(holding)):
        dynamic = dict(zip(holding if len(dynamic) == len(holding) else form["keys"], dynamic, strict=True))
    if dynamic is not None and not (isinstance(dynamic, Mapping) and dynamic.keys() <= set(form["keys"])):
        raise ArgumentError(
            f"dynamic: expected a list with one entry for each of {holding}, such as [{{0: 'batch'}}], "
            f"or a dictionary by those names; got {dynamic!r}"
        )
    return dict(zip(types, with_dynamic_axes(list(types.values()), list(_axes(form, dynamic))), strict=True))


def _axes(form: Form, dynamic: Any) -> Iterator[Any]:
    """For each tensor. One mapping of axes serves all the tensors in a nest."""
    if isinstance(form, str):
        yield dynamic
    elif "items" in form:
        entries = entries_of(dynamic)
        if dynamic is None or (isinstance(dynamic, Mapping) and all(isinstance(n, str) for n in dynamic.values())):
            entries = dict.fromkeys(form["keys"], dynamic)
        elif isinstance(dynamic, list | tuple) and len(dynamic) == len(form["keys"]):
            entries = dict(zip(form["keys"], dynamic, strict=True))
        if entries is None or not entries.keys() <= set(form["keys"]):
            raise ArgumentError(f"dynamic: expected entries for {form['keys']}, got {dynamic!r}")
        for key, item in zip(form["keys"], form["items"], strict=True):
            yield from _axes(item, entries.get(key))


def described_arguments(
    names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Form, dict[str, Any]]:
    """Their form, and their tensors by the names of the ports."""
    if len(names) != len(args) or len({*names, *kwargs}) != len(args) + len(kwargs) or isinstance(names, str):
        raise ArgumentError(f"input_names: expected {len(args)} distinct names, got {names!r}")
    tensors: dict[str, Any] = {}
    return described({**dict(zip(names, args, strict=True)), **kwargs}, "", tensors), tensors
