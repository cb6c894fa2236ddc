"""Arranges the children of each group, as if they were all closed. The page makes room as they open.

Graphviz orders the rows and places their boxes. It sees numbers alone, never a name from the model.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

from hybrid.inspect.page.diagram import Box
from hybrid.ir.graph import graphviz

_BOX_WIDTH, _LANE_WIDTH, _GAP = 184, 2, 12  # in pixels
_PIXELS_PER_INCH = 72
_MAX_LANES = 300  # in one group; the longest wires beyond that take no room, and pass behind the boxes
_BORDER = -1  # in place of a child's position, where a wire enters or leaves the group

# By the leaf whose value it carries: the child that a wire starts at, and those that it ends at.
_Wires: TypeAlias = dict[Box, tuple[int, dict[int, None]]]


class _Route(NamedTuple):
    """A wire, as slots."""

    trunk: list[int]  # its start, and then a lane in each row that it passes
    ends: list[int]


def layouts_of(root: Box, numbers: Mapping[Box, int]) -> dict[Box, dict[str, Any]]:
    """Goes from the outside in, so that wires cross a group's borders in the order that they have outside."""
    wires, layouts, level = _wires(root), {}, [root]
    sides: dict[tuple[Box, Box], int] = {}  # for a group and a wire, where that comes from or goes to
    while level:
        grids = [
            _Grid(group, wires[group], {wire: sides.get((group, wire), 0) for wire in wires[group]}) for group in level
        ]
        sources = [grid.dot() for grid in grids]
        distinct = list(dict.fromkeys(sources))  # a model's layers are mostly alike
        centres = dict(zip(distinct, map(_centres, graphviz.render(distinct, "plain")), strict=True))
        for group, grid, source in zip(level, grids, sources, strict=True):
            x, children = centres[source], dict(enumerate(group.children))
            layouts[group] = {
                "slots": [(row, x[slot]) for slot, row in enumerate(grid.rows)],
                "routes": [(numbers[wire], *route) for wire, route in grid.routes.items()],
            }
            for wire, (trunk, ends) in grid.routes.items():
                passed = {grid.rows[slot]: x[slot] for slot in trunk}
                if trunk[0] in children:
                    sides[children[trunk[0]], wire] = x[[*trunk, *ends][1]]
                sides.update({(children[n], wire): passed.get(grid.rows[n] - 1, 0) for n in ends if n in children})
        level = [child for group in level for child in group.children if child.children]
    return layouts


def _centres(plain: str) -> dict[int, int]:
    found = re.findall(r"^node (\d+) (\S+)", plain, re.MULTILINE)
    return {int(slot): round(float(inches) * _PIXELS_PER_INCH) for slot, inches in found}


def _wires(root: Box) -> defaultdict[Box, _Wires]:
    """For each group, the wires that run inside it."""
    places = {child: (box, position) for box in root.walk() for position, child in enumerate(box.children)}

    def way_up(box: Box) -> dict[Box, int]:
        """For each group around the box, the position of the child that holds it."""
        way = {}
        while box is not root:
            box, position = places[box]
            way[box] = position
        return way

    wires: defaultdict[Box, _Wires] = defaultdict(dict)
    for reader in places:
        for maker in reader.operands:
            starts, ends = way_up(maker), way_up(reader)
            meeting = next(group for group in starts if group in ends)
            for group in [*(starts.keys() ^ ends.keys()), meeting]:
                _, reached = wires[group].setdefault(maker, (starts.get(group, _BORDER), {}))
                reached[ends.get(group, _BORDER)] = None
    return wires


def _rows(group: Box, wires: _Wires) -> list[int]:
    """Each child sits just above its first reader, so that side branches stay near where they join."""
    readers: defaultdict[int, list[int]] = defaultdict(list)
    for start, ends in wires.values():
        readers[start] += [end for end in ends if end > start]
    heights = [0] * len(group.children)
    for position in reversed(range(len(heights))):
        heights[position] = max((heights[end] + 1 for end in readers[position]), default=0)
    return [0 if box.kind == "input" else max(heights) - up for box, up in zip(group.children, heights, strict=True)]


class _Grid:
    """A group's slots: its children, then its wires' lanes. One more row at each end stands for its border."""

    def __init__(self, group: Box, wires: _Wires, sides: Mapping[Box, int]) -> None:
        self.rows, self._children = _rows(group, wires), len(group.children)
        self.routes: dict[Box, _Route] = {}
        self._links: dict[tuple[int, int], None] = {}  # each joins neighbouring rows, or orders one row
        bottom, room = max(self.rows) + 1, _MAX_LANES
        spans = {
            wire: range(
                0 if start == _BORDER else self.rows[start] + 1,
                max(bottom if end == _BORDER else self.rows[end] for end in ends),
            )
            for wire, (start, ends) in wires.items()
        }
        for wire, passed in sorted(spans.items(), key=lambda pair: len(pair[1])):
            start, ends = wires[wire]
            trunk = [self._lane(-1) if start == _BORDER else start]
            targets = [self._lane(bottom) if end == _BORDER else end for end in ends]
            if (room := room - len(passed)) >= 0:
                trunk += map(self._lane, passed)
                branches = ((trunk[self.rows[end] - passed.start], end) for end in targets)
                self._links.update(dict.fromkeys([*pairwise(trunk), *branches]))
            self.routes[wire] = _Route(trunk, targets)
        in_order = [
            slot for wire in sorted(wires, key=sides.__getitem__) for part in self.routes[wire] for slot in part
        ]
        for border in (-1, bottom):
            self._links.update(dict.fromkeys(pairwise(slot for slot in in_order if self.rows[slot] == border)))

    def _lane(self, row: int) -> int:
        self.rows.append(row)
        return len(self.rows) - 1

    def _straightness(self, a: int, b: int) -> int:
        """Straight runs of boxes read best, and straight lanes next."""
        if self.rows[a] == self.rows[b]:
            return 1
        return 24 if max(a, b) < self._children else 8 if min(a, b) >= self._children else 4

    def dot(self) -> str:
        members: dict[int, list[str]] = {row: [f'"row{row}"'] for row in range(min(self.rows), max(self.rows) + 1)}
        for slot, row in enumerate(self.rows):
            members[row].append(str(slot))
        widths = [_BOX_WIDTH] * self._children + [_LANE_WIDTH] * (len(self.rows) - self._children)
        lines = [
            f'digraph {{ splines=none nodesep={_GAP / _PIXELS_PER_INCH} node [shape=box label="" fixedsize=true]',
            *(f"{slot} [width={width / _PIXELS_PER_INCH}]" for slot, width in enumerate(widths)),
            *(f"{{ rank=same {' '.join(row)} }}" for row in members.values()),
            " -> ".join(row[0] for row in members.values()),  # holds the rows in order
            *(f"{a} -> {b} [weight={self._straightness(a, b)}]" for a, b in self._links),
        ]
        return "\n".join([*lines, "}"])
