"""When a step may skip its Python.

A call is observed, and the values that its code can have read are noted as it ends. If a later call starts and ends
with those very values, and runs no other code, then the step changes nothing in Python and depends on nothing else.
That call becomes a shortcut.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hybrid.compiler.steps.arguments import Arguments
from hybrid.compiler.steps.observer import NotUnderstood, Observer
from hybrid.compiler.steps.recording import StepTrace
from hybrid.compiler.steps.shortcut import Shortcut, overlap
from hybrid.compiler.steps.surroundings import Surroundings

_MAX_MISSES = 16  # calls in a row that a lead may not fit before it is dropped
_GENERATION = 512  # a key that no call had in two of these is dropped, with all that its guards keep alive
_CREDIT, _REFUSAL_COST, _SHORTCUT_GAIN = 6.0, 3.0, 0.25  # an observed call is slow, and costs 1


@dataclass(eq=False)
class Lead:
    """Surroundings that a call ended with, and the shortcut that a later one showed to be right for them."""

    surroundings: Surroundings
    shortcut: Shortcut | None = None
    misses: int = 0

    def objection(self, arguments: Arguments) -> str | None:
        return self.shortcut.objection(arguments) if self.shortcut else self.surroundings.guards.objection()

    def free_of_arrays(self, arguments: Arguments) -> bool:
        """Whether no two tensors of the step can reach each other through NumPy."""
        lent = list(dict.fromkeys(each for each in self.surroundings.storages if each.lent))
        given = [each._storage for each in arguments.tensors]
        return not any(overlap(a, b) for a, b in (*itertools.combinations(lent, 2), *itertools.product(lent, given)))


class Lookout:
    """Keeps a step's leads, and decides which calls are worth observing."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._recent: dict[object, list[Lead]] = {}
        self._older: dict[object, list[Lead]] = {}
        self._calls, self._credit, self._pause, self._paused = 0, _CREDIT, 32, 0
        self._given_up = False

    def find(self, arguments: Arguments) -> tuple[Lead | None, str | None]:
        """A lead that fits the call, a shortcut if possible; or else what the latest one objects to."""
        self._calls += 1
        if not self._calls % _GENERATION:
            self._recent, self._older = {}, self._recent
        leads = self._recent.get(arguments.key)
        if leads is None and arguments.key in self._older:
            leads = self._recent[arguments.key] = self._older.pop(arguments.key)
        first = None
        for lead in tuple(leads or ()):
            if (objection := lead.objection(arguments)) is None:
                lead.misses = 0
                self._credit = min(self._credit + _SHORTCUT_GAIN * bool(lead.shortcut), _CREDIT)
                return lead, None
            first, lead.misses = first or objection, lead.misses + 1
            if leads and lead.misses > _MAX_MISSES:
                leads.remove(lead)
        return None, first

    def observer(self, lead: Lead | None, trace: StepTrace) -> Observer | None:
        """One for a call that is about to be traced, unless observing has not paid lately."""
        if self._given_up or (lead and lead.shortcut):
            return None
        if lead is None and self._credit < 1:
            self._paused += 1
            if self._paused < self._pause:
                return None
            self._credit, self._pause, self._paused = 2.0, 2 * self._pause, 0
        self._credit -= lead is None
        return Observer(lead.surroundings.observer if lead else None, trace.become_careful)

    def learn(
        self, lead: Lead | None, observer: Observer, arguments: Arguments, trace: StepTrace, returned: Any
    ) -> None:
        """Turns an observed call into a lead. Raises `NotUnderstood` with the reason if there can be none."""
        leads = self._recent.setdefault(arguments.key, self._older.pop(arguments.key, []))
        if lead in leads:
            leads.remove(lead)
        try:
            if trace.effect:
                raise NotUnderstood(trace.effect)
            roots = {f"argument {number}": each for number, each in enumerate(arguments.objects)}
            found = Lead(Surroundings({"the step": self._function} | roots, observer, trace.assumptions))
            if lead is not None and not observer.news:
                if objection := lead.objection(arguments):
                    raise NotUnderstood(f"{objection} in the step")
                found.shortcut = Shortcut(found.surroundings, arguments, trace, returned)
        except NotUnderstood:
            self._credit -= _REFUSAL_COST - 1
            raise
        leads.insert(0 if found.shortcut else sum(each.shortcut is not None for each in leads), found)

    def give_up(self) -> None:
        """Leaves the fast path for good."""
        self._recent, self._older, self._given_up = {}, {}, True
