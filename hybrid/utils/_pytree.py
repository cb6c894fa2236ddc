"""Nested tuples, lists and dictionaries as flat lists of their leaves. Scripts import it by PyTorch's private name."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from hybrid.ir.base.errors import ArgumentError

__all__ = ["TreeSpec", "tree_flatten", "tree_leaves", "tree_map", "tree_unflatten"]


class TreeSpec(NamedTuple):
    """A nest without its leaves. A leaf has no `kind`."""

    kind: Any = None
    keys: tuple[Any, ...] = ()
    children: tuple[TreeSpec, ...] = ()


def _form(tree: Any, leaves: list[Any]) -> TreeSpec:
    if isinstance(tree, dict):
        return TreeSpec(type(tree), tuple(tree), tuple(_form(each, leaves) for each in tree.values()))
    if type(tree) in (tuple, list) or (isinstance(tree, tuple) and hasattr(tree, "_fields")):
        return TreeSpec(type(tree), (), tuple(_form(each, leaves) for each in tree))
    leaves.append(tree)
    return TreeSpec()


def _filled(form: TreeSpec, leaves: Iterator[Any]) -> Any:
    if form.kind is None:
        return next(leaves)
    children = [_filled(each, leaves) for each in form.children]
    if issubclass(form.kind, dict):
        return dict(zip(form.keys, children, strict=True))
    return form.kind(children) if form.kind in (tuple, list) else form.kind(*children)


def tree_flatten(tree: Any) -> tuple[list[Any], TreeSpec]:
    """The leaves in order, and the form that `tree_unflatten` needs."""
    leaves: list[Any] = []
    return leaves, _form(tree, leaves)


def tree_unflatten(leaves: Iterable[Any], treespec: TreeSpec) -> Any:
    """The inverse of `tree_flatten`."""
    return _filled(treespec, iter(leaves))


def tree_leaves(tree: Any) -> list[Any]:
    """The leaves in order."""
    return tree_flatten(tree)[0]


def tree_map(func: Callable[..., Any], tree: Any, *rests: Any) -> Any:
    """A nest of the same form, with what `func` gives for the leaves at each place of all these nests."""
    columns, forms = zip(*map(tree_flatten, (tree, *rests)), strict=True)
    if len(set(forms)) > 1:
        raise ArgumentError("tree_map: expected nests of one form")
    return tree_unflatten(map(func, *columns), forms[0])
