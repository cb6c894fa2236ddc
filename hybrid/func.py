"""Transforms of functions: their gradients and Jacobians as functions, and their maps over a batch.

They nest, as in `vmap(grad(loss))`. Arguments and results may be tensors, or tuples, lists and dictionaries of them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from hybrid.autograd.derivatives import jacobians, pulled_back, pushed_forward
from hybrid.core import dispatch, generator, misuse, tape
from hybrid.ir.base.errors import ArgumentError, AutogradError, ShapeError
from hybrid.nn.module import Module
from hybrid.ops import shapes
from hybrid.tensors import Tensor
from hybrid.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

__all__ = [
    "functional_call", "grad", "grad_and_value", "hessian", "jacfwd", "jacrev", "jvp", "stack_module_state", "vjp",
    "vmap",
]  # fmt: skip

Function = Callable[..., Any]

# As the public functions, which also take complex tensors.
_stack, _unbind = misuse.explaining(shapes.stack, "stack"), misuse.explaining(shapes.unbind, "unbind")


def _reads_older(outputs: Sequence[Tensor], start: int) -> bool:
    """Whether anything that was on the tape before `start` has a part in the outputs."""
    pending = [record for each in outputs if (record := dispatch.record_of(each))]
    seen = set(pending)
    while pending and pending[-1].time > start:
        new = set(filter(None, pending.pop().parents)) - seen
        pending += new
        seen |= new
    return bool(pending)


def _is_recorded(tensors: Sequence[Tensor]) -> bool:
    return tape.grad_mode.get() and any(each.requires_grad for each in tensors)


class _Linearised:
    """One call of a function, with a tape of its own from the arguments at `argnums`."""

    def __init__(self, func: Function, args: Any, options: Any, argnums: int | Sequence[int], has_aux: bool) -> None:
        args, numbers = list(args), [argnums] if isinstance(argnums, int) else list(argnums)
        if not all(-len(args) <= each < len(args) for each in numbers):
            raise ArgumentError(f"argnums: expected positions among {len(args)} arguments, got {argnums}")
        chosen = args[argnums] if isinstance(argnums, int) else tuple(args[n] for n in numbers)
        given, self.inputs_form = tree_flatten(chosen)
        if not all(map(dispatch.is_tensor, given)):
            raise ArgumentError("expected only tensors in the arguments to differentiate by")
        for each in given:
            dispatch.record_of(each)  # a view's record may be made on demand, and must be older than this call
        start, outer = tape.now(), tape.grad_mode.get()
        with tape.recording(True):
            self.inputs = [x.clone() if x.requires_grad else x.detach().requires_grad_() for x in given]
            own = tree_unflatten([x.clone() for x in self.inputs], self.inputs_form)  # `func` may write to these
            for number, value in zip(numbers, [own] if isinstance(argnums, int) else own, strict=True):
                args[number] = value
            returned = func(*args, **options)
        if has_aux and not (isinstance(returned, tuple) and len(returned) == 2):
            raise ArgumentError("has_aux: expected the function to return a pair")
        self.outputs, self.outputs_form = tree_flatten(returned[0] if has_aux else returned)
        self.is_nested = outer and _reads_older(list(filter(dispatch.is_tensor, tree_leaves(returned))), start)
        self.value = self.finished(returned[0] if has_aux else returned)
        self.aux = (self.finished(returned[1]),) if has_aux else ()

    def finished(self, nest: Any) -> Any:
        """Without history, unless something outside may want a gradient of it."""
        return nest if self.is_nested else tree_map(lambda x: x.detach() if dispatch.is_tensor(x) else x, nest)


def grad_and_value(func: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """Like `grad`, but the new function gives the gradient and then all that `func` gave."""

    @functools.wraps(func)
    def transformed(*args: Any, **options: Any) -> Any:
        call = _Linearised(func, args, options, argnums, has_aux)
        if not dispatch.is_tensor(call.value) or call.value.ndim:
            raise AutogradError("grad: expected the function to give a tensor without axes; use jacrev for others")
        gradients = tree_unflatten(pulled_back(call.outputs, call.inputs, [None], call.is_nested), call.inputs_form)
        return gradients, (call.value, *call.aux) if has_aux else call.value

    return transformed


def grad(func: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """A function that gives the gradient of a scalar function, by its arguments at `argnums`.

    With `has_aux`, `func` gives a pair, whose second part is passed on beside the gradient.

    >>> hy.func.grad(lambda x: (x * x).sum())(hy.tensor([1.0, 2.0]))
    tensor([2., 4.])
    """
    both = grad_and_value(func, argnums, has_aux)

    @functools.wraps(func)
    def transformed(*args: Any, **options: Any) -> Any:
        gradients, returned = both(*args, **options)
        return (gradients, returned[1]) if has_aux else gradients

    return transformed


def vjp(func: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """The outputs, and a function that multiplies a vector like them by the Jacobian."""
    call = _Linearised(func, primals, {}, range(len(primals)), has_aux)

    def product(cotangents: Any) -> Any:
        weights = tree_leaves(cotangents)
        found = pulled_back(call.outputs, call.inputs, weights, call.is_nested or _is_recorded(weights))
        return tree_unflatten(found, call.inputs_form)

    return call.value, product, *call.aux


def jvp(
    func: Function, primals: tuple[Any, ...], tangents: tuple[Any, ...], *, has_aux: bool = False
) -> tuple[Any, ...]:
    """The outputs, and the Jacobian times the `tangents`."""
    if not isinstance(primals, tuple) or tree_flatten(primals)[1] != tree_flatten(tangents)[1]:
        raise ArgumentError("jvp: expected the primals in a tuple, and tangents of the same form")
    call, vectors = _Linearised(func, primals, {}, range(len(primals)), has_aux), tree_leaves(tangents)
    found = pushed_forward(call.outputs, call.inputs, vectors, call.is_nested or _is_recorded(vectors))
    return call.value, tree_unflatten(found, call.outputs_form), *call.aux


def jacrev(
    func: Function, argnums: int | Sequence[int] = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> Function:
    """A function that gives, for each output and argument, the derivatives in a tensor of both their shapes."""

    @functools.wraps(func)
    def transformed(*args: Any, **options: Any) -> Any:
        call = _Linearised(func, args, options, argnums, has_aux)
        blocks = [tree_unflatten(jacobians(y, call.inputs, call.is_nested), call.inputs_form) for y in call.outputs]
        jacobian = tree_unflatten(blocks, call.outputs_form)
        return (jacobian, *call.aux) if has_aux else jacobian

    return transformed


def jacfwd(func: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """The same as `jacrev`."""
    return jacrev(func, argnums, has_aux=has_aux)


def hessian(func: Function, argnums: int | Sequence[int] = 0) -> Function:
    """A function that gives the second derivatives."""
    return jacrev(jacrev(func, argnums), argnums)


def _dims_for(dims: Any, nest: Any, name: str) -> list[int | None]:
    """A dim for each leaf of the nest. One dim stands for all the leaves below its place."""
    if dims is None or isinstance(dims, int):
        return [dims] * len(tree_leaves(nest))
    keys = list(nest) if isinstance(nest, dict) else range(len(nest)) if isinstance(nest, tuple | list) else [0]
    if len(dims) != len(keys):
        raise ArgumentError(f"{name}: expected an integer, None, or {len(keys)} entries, got {dims}")
    children = nest if isinstance(nest, dict | tuple | list) else [nest]
    return [dim for key in keys for dim in _dims_for(dims[key], children[key], name)]


def _shared(results: Sequence[Any]) -> Any:
    """The one result that every position must give where `out_dims` is None."""
    if not dispatch.is_tensor(first := results[0]):
        return first
    stacked = shapes.stack(results)
    same = (stacked == first) | (stacked.isnan() & first.isnan())
    return dispatch.checked(first, same, "vmap: out_dims is None for a result that depends on the mapped axes")


def vmap(
    func: Function, in_dims: Any = 0, out_dims: Any = 0, randomness: str = "error", *, chunk_size: int | None = None
) -> Function:
    """A function that calls `func` for each position along `in_dims`, and stacks the results along `out_dims`.

    It is a loop in Python. For random draws in `func`, `randomness` must say "different" or "same".

    >>> hy.vmap(hy.dot)(hy.ones(2, 3), hy.ones(2, 3))
    tensor([3., 3.])
    """
    if randomness not in ("error", "different", "same"):
        raise ArgumentError(f"randomness: expected 'error', 'different' or 'same', got {randomness!r}")
    refusal = "vmap: a random draw needs randomness='different' or 'same'" if randomness == "error" else ""

    @functools.wraps(func)
    def transformed(*args: Any, **options: Any) -> Any:
        (leaves, form), dims = tree_flatten(args), _dims_for(in_dims, args, "in_dims")
        mapped = {at: _unbind(leaves[at], dim) for at, dim in enumerate(dims) if dim is not None}
        if len(counts := set(map(len, mapped.values()))) != 1 or 0 in counts:
            raise ShapeError(f"vmap: expected one size above 0 along the mapped axes, got {sorted(counts)}")
        results, state = [], generator.get_rng_state() if randomness == "same" else None
        with generator.refusing_draws(refusal):
            for position in range(counts.pop()):
                if state is not None:
                    generator.set_rng_state(state)
                own = [mapped[at][position] if at in mapped else each for at, each in enumerate(leaves)]
                results.append(func(*tree_unflatten(own, form), **options))
        columns, dims = zip(*map(tree_leaves, results), strict=True), _dims_for(out_dims, results[0], "out_dims")
        stacked = [_shared(each) if dim is None else _stack(each, dim) for each, dim in zip(columns, dims, strict=True)]
        return tree_unflatten(stacked, tree_flatten(results[0])[1])

    return transformed


@contextmanager
def _standing_in(module: Module, tensors: Mapping[str, Tensor], tie_weights: bool, strict: bool) -> Iterator[None]:
    places = {
        f"{path}.{name}".lstrip("."): (table, name, member)
        for path, owner in module.named_modules(remove_duplicate=False)
        for table in (owner._parameters, owner._buffers)
        for name, member in table.items()
        if member is not None
    }
    tied = {places[path][2]: each for path, each in tensors.items() if path in places} if tie_weights else {}
    missing = [path for path, place in places.items() if path not in tensors and place[2] not in tied]
    if (unknown := [path for path in tensors if path not in places]) or (strict and missing):
        raise ArgumentError(
            f"functional_call: the module has no {unknown}" if unknown else f"functional_call: {missing} are missing"
        )
    if any(tied.get(places[path][2], each) is not each for path, each in tensors.items()):
        raise ArgumentError("functional_call: tied weights were given different tensors; pass tie_weights=False")
    try:
        for path, (table, name, member) in places.items():
            if path in tensors or member in tied:  # another path may lead to the same place
                table[name] = tensors[path] if path in tensors else tied[member]
        yield
    finally:
        for table, name, member in places.values():
            table[name] = member


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Calls a module with other tensors in the places of the named parameters and buffers.

    >>> hy.func.functional_call(nn.Linear(2, 1, bias=False), {"weight": hy.ones(1, 2)}, hy.ones(2))
    tensor([2.])
    """
    given = parameter_and_buffer_dicts
    tensors = given if isinstance(given, Mapping) else {name: x for each in given for name, x in each.items()}
    with _standing_in(module, tensors, tie_weights, strict):
        return module(*args if isinstance(args, tuple) else (args,), **kwargs or {})


def stack_module_state(models: Sequence[Module]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters and the buffers of like modules, each stacked along a new first axis, for `vmap`."""
    if not models:
        raise ArgumentError("stack_module_state: expected one module or more")

    def stacked(states: list[dict[str, Any]]) -> dict[str, Tensor]:
        joined = tree_map(lambda *parts: shapes.stack(parts), *states)
        return {name: each.detach().requires_grad_(each.requires_grad) for name, each in joined.items()}

    with tape.recording(True):
        return stacked([dict(m.named_parameters()) for m in models]), stacked([dict(m.named_buffers()) for m in models])
