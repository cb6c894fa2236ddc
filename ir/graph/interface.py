"""What a model says about itself and its ports, beyond the tensors that its graph computes with."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

Labels: TypeAlias = tuple[int, ...] | tuple[str, ...]


class Interface(NamedTuple):
    """Inside a graph, a string is an int64: its position in `strings`, or for any other a number past their end."""

    metadata: Mapping[str, str] = {}
    strings: tuple[str, ...] = ()
    string_ports: tuple[str, ...] = ()
    labels: Mapping[str, Labels] = {}  # of the columns of the ports that stand for maps
    empty_sequences: tuple[str, ...] = ()  # the names of such outputs, which have no port
