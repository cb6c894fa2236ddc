"""Strings at a program's edge: numbered on the way in, and spelled out on the way out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hybrid.ir.base.dtypes import Array, string
from hybrid.ir.base.errors import OutOfRangeError
from hybrid.ir.graph.interface import Interface
from hybrid.ir.graph.ports import Port
from hybrid.runtime.base.inputs import host_input


def as_called(ports: Sequence[Port], interface: Interface) -> tuple[Port, ...]:
    """A graph's ports with the types that a caller sees."""
    return tuple(port._replace(dtype=string) if port.name in interface.string_ports else port for port in ports)


class Vocabulary:
    """A call numbers the strings that the model does not know for itself, so they can be compared and returned."""

    def __init__(self, interface: Interface, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
        self._spellings = np.array(interface.strings, object)
        self._numbers = {text: number for number, text in enumerate(interface.strings)}
        self._inputs = {n: port for n, port in enumerate(as_called(inputs, interface)) if port.dtype is string}
        self._outputs = [n for n, port in enumerate(outputs) if port.name in interface.string_ports]
        self._input_count = len(inputs)

    def attempt(self, run_directly: Callable[..., Any], *inputs: Any) -> Any:
        """As `run_directly`, with strings."""
        if len(inputs) != self._input_count or any(type(inputs[n]) is not np.ndarray for n in self._inputs):
            return None
        values, new = self.numbered(inputs)
        if (results := run_directly(*values)) is None:
            return None
        return tuple(self.spelled(results, new)) if type(results) is tuple else self.spelled([results], new)[0]

    def numbered(self, inputs: Sequence[Any]) -> tuple[list[Any], list[str]]:
        """The inputs with numbers for strings, and the strings that were new."""
        values, known = list(inputs), self._numbers
        new: dict[str, int] = {}
        for position, port in self._inputs.items():
            texts = host_input(port, values[position])
            numbers = [
                known[text] if text in known else new.setdefault(text, len(self._spellings) + len(new))
                for text in texts.ravel().tolist()
            ]
            values[position] = np.array(numbers, np.int64).reshape(texts.shape)
        return values, list(new)

    def spelled(self, results: Sequence[Array], new: Sequence[str]) -> list[Array]:
        outputs = list(results)
        spellings = np.concatenate([self._spellings, np.array(new, object)]) if new else self._spellings
        for position in self._outputs:
            numbers = outputs[position]
            try:
                outputs[position] = spellings[numbers.ravel()].reshape(numbers.shape)
            except IndexError:
                raise OutOfRangeError("the program gave a number that stands for no string") from None
        return outputs
