"""Sketches: what a step's traces did, without the numbers, so that a later trace finds its program at once.

The sketches of a step form a tree, with one path for each sequence of operations. A trace that repeats an earlier
one only walks its path: it infers no type, and ends at the same stroke, which knows the program.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from hybrid.compiler.program import Program
from hybrid.compiler.steps.outlines import Family, Outline, Stroke, Work
from hybrid.compiler.steps.templates import Kind, Templates, serve
from hybrid.ir.base.dtypes import int64
from hybrid.ir.base.types import TensorType


class Sketchbook:
    """The sketches of a step for one set of input types, and their programs."""

    MAX_STROKES = 500_000  # past this the sketches are dropped, though not the programs

    def __init__(self, templates: Templates | None) -> None:
        """Without `templates`, no size becomes dynamic."""
        self.programs: list[Program] = []
        self._templates = templates
        self._kinds: dict[Family, Kind] = {}
        self._families: dict[object, Family] = {}
        self._last: Outline | None = None
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._root, self.strokes = Stroke("input", (), {}, TensorType(int64, ())), 0

    def root(self) -> Stroke:
        """Where each trace starts."""
        if self.strokes > self.MAX_STROKES:
            self._start_afresh()
        return self._root

    def prepared(
        self,
        end: Stroke,
        results: tuple[Stroke, ...],
        updates: tuple[tuple[Stroke, Stroke], ...],
        values: Mapping[Stroke, Any],
        declared: Mapping[Stroke, Any],
        compile: Callable[[Work, str], Program],
    ) -> tuple[Outline, list[Any]]:
        """The outline of a trace, whose family then has a program for it, and the trace's numbers."""
        outline = end.outlines.get((results, updates))
        if outline is None:
            outline = end.outlines[results, updates] = Outline(end, results, updates)
            outline.family = self._families.setdefault(outline.structure(), Family(outline.numbers(values)))
        family, numbers = outline.family, outline.numbers(values)
        if (changed := family.changed(numbers)) or not family.compiled:
            why = f"a number at {outline.owner(changed[0]).origin} varies" if changed else self._difference(outline)
            if self._templates and family not in self._kinds:
                self._kinds[family] = self._templates.kind_of(outline)
            kind = self._kinds.get(family)
            if not (kind and serve(kind, outline, values, declared, lambda work: compile(work, why))):
                varying = [*family.varying, *changed]
                work = outline.work(values, varying)._replace(obstacle=kind.obstacle if kind else "")
                family.program = compile(work, why)
                family.varying, family.loose, family.compiled = varying, [], True
            if family.program not in self.programs:
                self.programs.append(family.program)
        self._last = outline
        return outline, numbers

    def _difference(self, outline: Outline) -> str:
        before = self._last.strokes if self._last else []
        for old, new in zip(before, outline.strokes, strict=False):
            if (old.op, old.type) != (new.op, new.type):
                return f"the step computes {new.type} by {new.op}, and no longer {old.type} by {old.op} ({new.origin})"
        return "the step does other work"
