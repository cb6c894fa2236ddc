"""RNN, GRU and LSTM. The input's share of the gates is one product for the whole sequence, outside the loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from hybrid.core.dispatch import apply, scalar_tensor
from hybrid.ir.base.errors import FormatError
from hybrid.ir.base.types import require_at_least, require_equal
from hybrid.onnx.known import shape_of
from hybrid.onnx.operators import pointwise
from hybrid.onnx.operators.registry import chosen, operator
from hybrid.onnx.operators.shapes import concat, sections
from hybrid.ops.activations import softsign
from hybrid.ops.cells import Activation, Activations, gru_cell, lstm_cell, run_cell
from hybrid.ops.pointwise import where
from hybrid.ops.shapes import expand, view
from hybrid.tensors import Tensor

# Each function, and the defaults of the parameters that it takes from activation_alpha and activation_beta.
ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], dict[str, float]]] = {
    "relu": (Tensor.relu, {}),
    "tanh": (Tensor.tanh, {}),
    "sigmoid": (Tensor.sigmoid, {}),
    "affine": (lambda x, alpha, beta: x * alpha + beta, {"alpha": 1.0, "beta": 0.0}),
    "leakyrelu": (pointwise.leaky_relu, {"alpha": 0.01}),
    "thresholdedrelu": (pointwise.thresholded_relu, {"alpha": 1.0}),
    "scaledtanh": (lambda x, alpha, beta: (x * beta).tanh() * alpha, {"alpha": 1.0, "beta": 1.0}),
    "hardsigmoid": (pointwise.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "elu": (pointwise.elu, {"alpha": 1.0}),
    "softsign": (softsign, {}),
    "softplus": (pointwise.softplus, {}),
}


class Direction(NamedTuple):
    """One direction's parameters. `recurrence` is [hidden, gates * hidden]."""

    number: int
    recurrence: Tensor
    recurrent_bias: Tensor
    functions: Activations


# From a direction, the input's share of the gates and the states, to the next states.
Cell: TypeAlias = Callable[..., list[Tensor]]


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> Iterator[Activation]:
    given = {"alpha": iter(alphas), "beta": iter(betas)}
    for name in names:
        function, defaults = chosen("activations", name.lower(), ACTIVATIONS)
        yield partial(function, **{key: next(given[key], default) for key, default in defaults.items()})


def _clipped(function: Activation, limit: float | None) -> Activation:
    return function if limit is None else lambda x: function(x.clamp(-limit, limit))


def _parts(x: Tensor, count: int) -> list[Tensor]:
    size = shape_of(x)[-1] // count
    return sections(x, x.ndim - 1, [size] * count)


def layer(
    cell: Cell,
    usual_activations: list[str],
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[Tensor, ...]:
    backwards = chosen("direction", direction, {"forward": [False], "reverse": [True], "bidirectional": [False, True]})
    x = x.transpose(0, 1) if layout else x
    (_, batch, _), (count, gates, hidden), each = shape_of(x), shape_of(recurrence), len(usual_activations)
    require_equal(count, len(backwards), lambda: f"expected weights for {len(backwards)} directions, got {count}")
    require_equal(hidden_size or hidden, hidden, lambda: f"hidden_size is {hidden_size}, but the weights say {hidden}")
    functions = list(_activations(activations or usual_activations * 2, activation_alpha, activation_beta))
    if len(functions) < each * len(backwards):
        raise FormatError(f"expected {each * len(backwards)} activations, got {len(functions)}")
    zero = scalar_tensor(0, x.dtype)
    biases = expand(zero, count, 2 * gates) if bias is None else bias
    starts = [expand(zero, count, batch, hidden) if s is None else s.transpose(0, 1) if layout else s for s in initial]
    results = []
    for number, backward in enumerate(backwards):
        input_bias, recurrent_bias = _parts(biases[number], 2)
        own = functions[number * each : (number + 1) * each]
        clipped = Activations(*(_clipped(function, clip) for function in own[:2]), *own[2:])
        parameters = Direction(number, recurrence[number].mT, recurrent_bias, clipped)
        projected = x @ weight[number].mT + input_bias
        results.append(_run(partial(cell, parameters), projected, [s[number] for s in starts], lengths, backward))
    y, *finals = (concat(*(each.unsqueeze(-3) for each in outputs), axis=-3) for outputs in zip(*results, strict=True))
    return (y.permute(2, 0, 1, 3), *(final.transpose(0, 1) for final in finals)) if layout else (y, *finals)


def _run(
    cell: Callable[..., list[Tensor]],
    projected: Tensor,
    starts: Sequence[Tensor],
    lengths: Tensor | None,
    backward: bool,
) -> list[Tensor]:
    """Every hidden state, then the last of each state. Outside a row's length its states stand still."""
    steps, batch, _ = shape_of(projected)
    require_at_least(steps, 1, lambda: "a recurrent layer needs a sequence of one step or more")
    active = None if lengths is None else view(apply("iota", length=steps), steps, 1, 1) < view(lengths, batch, 1)
    y, finals = run_cell(cell, starts, projected, backward, active)
    if active is None:
        return [y, *finals]
    return [where(active, y, 0), *(where(active[0], final, 0) for final in finals)]


@operator("RNN", widened=True, options_of=layer)
def rnn(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, ...]:
    def cell(own: Direction, projected: Tensor, h: Tensor) -> list[Tensor]:
        return [own.functions.gate(h @ own.recurrence + own.recurrent_bias + projected)]

    return layer(cell, ["Tanh"], x, weight, recurrence, bias, lengths, [initial_h], **options)


@operator("GRU", widened=True, options_of=layer)
def gru(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **options: Any,
) -> tuple[Tensor, ...]:
    def cell(own: Direction, projected: Tensor, h: Tensor) -> list[Tensor]:
        (update, reset, candidate), size = _parts(projected, 3), shape_of(recurrence)[2]
        given = (reset, update, candidate)
        if linear_before_reset:
            update, reset, candidate = _parts(h @ own.recurrence + own.recurrent_bias, 3)
            return [gru_cell(given, (reset, update, candidate), h, own.functions)]
        matrices, biases = (sections(p, p.ndim - 1, [2 * size, size]) for p in (own.recurrence, own.recurrent_bias))
        update, reset = _parts(h @ matrices[0] + biases[0], 2)
        return [gru_cell(given, (reset, update), h, own.functions, lambda kept: kept @ matrices[1] + biases[1])]

    return layer(cell, ["Sigmoid", "Tanh"], x, weight, recurrence, bias, lengths, [initial_h], **options)


@operator("LSTM", widened=True, options_of=layer)
def lstm(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **options: Any,
) -> tuple[Tensor, ...]:
    def cell(own: Direction, projected: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        admit, emit, keep, candidate = _parts(h @ own.recurrence + own.recurrent_bias + projected, 4)
        seen = [] if peepholes is None else [_parts(peepholes[own.number], 3)[gate] for gate in (0, 2, 1)]
        return list(lstm_cell((admit, keep, candidate, emit), c, own.functions, seen, bool(input_forget)))

    usual = ["Sigmoid", "Tanh", "Tanh"]
    return layer(cell, usual, x, weight, recurrence, bias, lengths, [initial_h, initial_c], **options)
