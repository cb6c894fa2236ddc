"""`backward`, `grad` and `gradcheck`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from hybrid.autograd import anomalies, finale, hooks
from hybrid.autograd.backward_pass import Gradients, accumulate, backpropagate
from hybrid.autograd.sums import zeros
from hybrid.core import casting, devices, dispatch, gpu_tensors, layout, tape
from hybrid.ir.base.dtypes import Array, float64
from hybrid.ir.base.errors import ArgumentError, AutogradError, DTypeError, ShapeError
from hybrid.ops.promotion import converted

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

Tensors: TypeAlias = "Tensor | Sequence[Tensor]"
Weights: TypeAlias = "Tensor | Sequence[Tensor | None] | None"


def _listed(values: Any) -> list[Any]:
    return [values] if dispatch.is_tensor(values) else list(values)


def _record(tensor: Tensor, role: str) -> tape.Record:
    record = dispatch.record_of(tensor)
    if record is None:
        raise AutogradError(f"{role} does not require a gradient")
    return record


def _seeds(outputs: Tensors, gradients: Weights) -> list[tuple[tape.Record, Tensor]]:
    tensors = _listed(outputs)
    given = [None] * len(tensors) if gradients is None else _listed(gradients)
    if len(given) != len(tensors):
        raise ArgumentError(f"expected {len(tensors)} gradients, one for each output, got {len(given)}")
    seeds = []
    for output, gradient in zip(tensors, given, strict=True):
        record = _record(output, "the output")
        if gradient is None:
            if output._type.numel != 1:
                raise AutogradError(f"an output of shape {list(output.shape)} is no scalar, so it needs a gradient")
            one = dispatch.scalar_tensor(1, output.dtype)
            gradient = devices.moved_to(one.view(output._type.shape) if output.ndim else one, gpu_tensors.holds(output))
        if gradient._type.shape != output._type.shape:
            raise ShapeError(f"expected a gradient of shape {list(output.shape)}, got {list(gradient.shape)}")
        seeds.append((record, converted(gradient, output._type.dtype)))
    return seeds


def _gradients(
    outputs: Tensors, given: Weights, targets: Sequence[tape.Record] | None, retain: bool | None, create_graph: bool
) -> Gradients:
    hooks.assume_no_new_hooks()
    seeds, wanted = _seeds(outputs, given), None if targets is None else set(targets)
    with casting.using(None):
        found = backpropagate(seeds, wanted, create_graph if retain is None else retain, create_graph)
    anomalies.check(found)
    return found


def _targets(inputs: Sequence[Tensor]) -> list[tape.Record]:
    return [_record(each, f"input {number}") for number, each in enumerate(inputs)]


def backward(
    tensors: Tensors,
    grad_tensors: Weights = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensors | None = None,
) -> None:
    """Adds the tensors' gradients to the `grad` of each leaf behind them, or of the `inputs` alone."""
    targets = None
    if inputs is not None:
        targets = _targets(chosen := _listed(inputs))
        for each in chosen:
            hooks.retain_grad(each)
    found = _gradients(tensors, grad_tensors, targets, retain_graph, create_graph)
    reached = list(found)
    accumulate(found, create_graph)
    finale.run(reached)
    hooks.run_accumulated(reached)


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Weights = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = False,
    *,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradient for each input, leaving every `grad` as it is. `materialize_grads` gives an unused one zeros.

    >>> x = hy.tensor(3.0, requires_grad=True)
    >>> hy.autograd.grad(x**2, x)
    (tensor(6.),)
    """
    if not only_inputs:
        raise ArgumentError("grad: only_inputs=False is not supported; use backward")
    targets = _targets(chosen := _listed(inputs))
    found = _gradients(outputs, grad_outputs, targets, retain_graph, create_graph)
    for number, target in enumerate(targets):
        if target not in found and materialize_grads:
            found[target] = zeros(chosen[number]._type)
        elif target not in found and not allow_unused:
            raise AutogradError(f"the outputs do not depend on input {number}; allow_unused=True gives None for it")
    with tape.recording(create_graph):
        return tuple(
            dispatch.laid_out(found[target].clone().to(x.device), layout.preserved(x)) if target in found else None
            for target, x in zip(targets, chosen, strict=True)
        )


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
) -> bool:
    """Compares the tape's Jacobians with central differences, for each float64 input that requires a gradient.

    >>> hy.autograd.gradcheck(hy.tanh, hy.randn(3, dtype=hy.float64, requires_grad=True))
    True
    """
    arguments = _listed(inputs)
    checked = {n: each for n, each in enumerate(arguments) if dispatch.is_tensor(each) and each.requires_grad}
    if not checked:
        raise ArgumentError("gradcheck: expected an input that requires a gradient")
    if any(each.dtype is not float64 for each in checked.values()):
        raise DTypeError("gradcheck: differences need float64 inputs")

    def outputs() -> list[Tensor]:
        return [each for each in _listed(func(*arguments)) if each.dtype.is_floating_point]

    for number, tensor in checked.items():
        with tape.recording(True):
            analytic = _tape_jacobian(outputs(), tensor)
        numeric = _difference_jacobian(outputs, tensor, eps).reshape(analytic.shape)
        if not np.allclose(analytic, numeric, rtol=rtol, atol=atol):
            if raise_exception:
                raise AutogradError(
                    f"gradcheck: for input {number} the tape gives\n{analytic}\nbut differences give\n{numeric}"
                )
            return False
    return True


def _tape_jacobian(outputs: Sequence[Tensor], tensor: Tensor) -> Array:
    """One row for each element of the outputs."""
    jacobian = np.zeros((sum(each.numel() for each in outputs), tensor.numel()))
    rows = iter(jacobian)
    for output in outputs:
        for seed, row in zip(np.eye(output.numel()), rows, strict=False):
            if output.requires_grad:
                weights = dispatch.from_array(seed.reshape(output.shape))
                (gradient,) = grad(output, tensor, weights, retain_graph=True, allow_unused=True)
                row[:] = 0 if gradient is None else dispatch.array_of(gradient).ravel()
    return jacobian


def _difference_jacobian(outputs: Callable[[], Sequence[Tensor]], tensor: Tensor, eps: float) -> Array:
    elements = tensor.detach()
    columns = []
    for position in np.ndindex(*tensor.shape):
        original, sides = elements[position].item(), []
        try:
            for shift in (eps, -eps):
                elements[position] = original + shift
                sides.append(np.concatenate([dispatch.array_of(each).flatten() for each in outputs()]))
        finally:
            elements[position] = original
        columns.append((sides[0] - sides[1]) / (2 * eps))
    return np.array(columns).T
