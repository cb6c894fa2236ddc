"""A look at every node before any weight is read, so that one error can list all that is unsupported."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress

from hybrid.ir.base.errors import Error, FormatError, UnsupportedError
from hybrid.onnx import standard
from hybrid.onnx.limits import MAX_NESTING, MAX_NODES
from hybrid.onnx.model import Block, Call, Model, Reference
from hybrid.onnx.operators import OPERATORS


def check_supported(model: Model) -> None:
    survey = _Survey(model)
    count = survey.count(model.graph, model.opset, ())
    if survey.unsupported:
        listed = (f"{what} ({n} node{'s' if n > 1 else ''})" for what, n in sorted(survey.unsupported.items()))
        raise UnsupportedError(f"the model uses operators that are not supported: {', '.join(listed)}")
    if count > MAX_NODES:
        raise UnsupportedError(f"with its functions inlined, the model is past the limit of {MAX_NODES:,} nodes")


def unsupported_in(model: Model) -> Counter[str]:
    """How many nodes have each problem, as far as the model can be surveyed at all."""
    survey = _Survey(model)
    with suppress(Error):
        survey.count(model.graph, model.opset, ())
    return survey.unsupported


class _Survey:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.unsupported: Counter[str] = Counter()
        self._function_sizes: dict[str, int] = {}

    def count(self, block: Block, opset: int, callers: tuple[str, ...]) -> int:
        """How many nodes the block stands for. `callers` has an entry for each function and subgraph around it."""
        if opset > standard.NEWEST_OPSET:
            raise UnsupportedError(f"the model uses opset {opset}; the newest supported is {standard.NEWEST_OPSET}")
        if len(callers) > MAX_NESTING:
            raise UnsupportedError(f"functions and subgraphs are nested deeper than the limit of {MAX_NESTING}")
        total = len(block.calls)
        for call in block.calls:
            total += sum(self.count(inner, opset, (*callers, "")) for inner in call.blocks)
            if call.operator in self.model.functions:
                total += self._function_size(call.operator, callers)
            else:
                self.unsupported.update(_problems(call, opset))
        return total

    def _function_size(self, name: str, callers: tuple[str, ...]) -> int:
        if name in callers:
            raise FormatError(f"the function {name!r} calls itself")
        if name not in self._function_sizes:
            function = self.model.functions[name]
            opset = function.opset or self.model.opset
            self._function_sizes[name] = self.count(function.body, opset, (*callers, name))
        return self._function_sizes[name]


def _problems(call: Call, opset: int) -> list[str]:
    name = call.operator
    if name not in OPERATORS and name not in standard.FUNCTIONS:
        return [name if name.isprintable() else repr(name)]
    if not call.domain and opset < standard.OLDEST_OPSET and not standard.unchanged_by_oldest_opset(name, opset):
        return [f"{name} of opset {opset}, from before the oldest supported opset {standard.OLDEST_OPSET}"]
    if name not in OPERATORS:
        return []
    operator = OPERATORS[name]
    # The value of a function's argument is checked once it is known.
    known = {k: v for k, v in call.attributes.items() if not (k in operator.only and isinstance(v, Reference))}
    refused = operator.refused(known)
    if call.domain and (most := operator.most_inputs) is not None:  # these gain inputs without a new version
        refused += [f"input {number}" for number, given in enumerate(call.inputs) if given and number >= most]
    return [f"{name} with {each}" for each in refused]
