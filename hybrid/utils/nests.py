"""Values inside tuples, lists and dictionaries."""

from __future__ import annotations

import copy
import operator
import sys
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence
from typing import Any

from hybrid.core.torch_tensors import as_array
from hybrid.ops.creation import from_numpy

_PLAIN = frozenset({bool, int, float, str, bytes, type(None)})


def like(model: Any, contents: Any) -> Any:
    """A dictionary or list, as a container of the model's type if that type can hold it."""
    if isinstance(model, tuple) and hasattr(model, "_fields"):
        return type(model)(*contents)
    try:
        if not isinstance(model, MutableMapping | MutableSequence):
            return type(model)(contents)
        container = copy.copy(model)  # keeps its other attributes
        for key, value in contents.items() if isinstance(contents, dict) else enumerate(contents):
            container[key] = value
        return container
    except TypeError:  # as for a range
        return contents


def mapped(nest: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """The nest with `function` applied to each value of that kind. A container in which none changed stays itself."""
    if isinstance(nest, kind):
        return function(nest)
    if not isinstance(nest, tuple | list | Mapping):
        return nest
    old = list(nest.values()) if isinstance(nest, Mapping) else nest
    if _PLAIN.issuperset(map(type, old)):
        return nest
    new = [mapped(each, kind, function) for each in old]
    if all(map(operator.is_, old, new)):
        return nest
    return like(nest, dict(zip(nest, new, strict=True)) if isinstance(nest, Mapping) else new)


def from_pytorch(nest: Any) -> Any:
    """The nest with our tensors in place of PyTorch's, on the same memory."""
    torch = sys.modules.get("torch")
    if torch is None or torch.__name__ != "torch":  # a script may have put hybrid under that name
        return nest
    return mapped(nest, torch.Tensor, lambda each: from_numpy(as_array(each)))
