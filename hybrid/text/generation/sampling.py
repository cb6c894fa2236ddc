"""From logits to the next token. It runs between any two steps, so it sorts nothing and stays in float32."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import ArgumentError
from hybrid.text.generation.options import Options

if TYPE_CHECKING:
    from hybrid.text.generation.constraints import Constraint

_BLOCK = 512  # weights that are summed together in the first round of a draw
_GROUP = 32  # logits that one maximum stands for in the first round of a selection
_COLDEST = 1e-20  # a lower temperature has no inverse in float32


class TokenLogprob(NamedTuple):
    """A token's log-probability under the model itself, before penalties, bias, schema and temperature."""

    id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens at its position, by id, the best first


def scored(logits: Array, id: int, alternatives: int) -> TokenLogprob:
    peak = logits.max()
    shifted = logits - peak
    total = float(peak) + math.log(np.exp(shifted, out=shifted).sum())
    best = largest(logits, alternatives) if alternatives else np.empty(0, np.intp)
    best = best[np.argsort(-logits[best], kind="stable")[:alternatives]]
    return TokenLogprob(id, float(logits[id]) - total, {each: float(logits[each]) - total for each in best.tolist()})


def largest(values: Array, count: int) -> Array:
    """Where the `count` largest are, and any that tie with the last of them."""
    groups = len(values) // _GROUP
    floor = -np.inf
    if count <= groups:  # `count` groups reach this bound, so at least as many values do
        floor = np.partition(values[: groups * _GROUP].reshape(_GROUP, groups).max(0), -count)[-count]
    places = np.flatnonzero(values >= floor)
    near, count = values[places], min(count, len(places))
    found: Array = places[near >= np.partition(near, -count)[-count]]
    return found


class Sampler:
    """Applies, in this order: bias, penalties, the constraint, temperature, top-k, top-p and min-p."""

    def __init__(self, options: Options, prompt: Sequence[int], constraint: Constraint | None = None) -> None:
        self._options, self._constraint = options, constraint
        self._random = random.Random(None if options.seed is None else options.seed % (1 << 64))
        bias = options.logit_bias or {}
        self._biased, self._bias = np.array(list(bias), np.intp), np.array(list(bias.values()), np.float32)
        self._penalises = options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty
        # For each token that has occurred: its place in the two arrays, its id, and what its logit loses.
        self._places = {id: place for place, id in enumerate(set(prompt if self._penalises else ()))}
        self._seen, self._losses = np.array(list(self._places), np.intp), np.zeros(len(self._places), np.float32)
        self._generated: set[int] = set()

    def sample(self, logits: Array) -> int:
        """The logits are finite, and stay as they are."""
        if self._penalises or len(self._biased) or self._constraint:
            logits = self._adjusted(logits.copy())
        id = int(logits.argmax())
        if logits[id] == -np.inf:
            raise ArgumentError("logit_bias leaves no token that may come next")
        if self._options.temperature > _COLDEST:
            id = self._drawn(logits, logits[id])
        if self._penalises:
            self._note(id)
        if self._constraint:
            self._constraint.accept(id)
        return id

    def _adjusted(self, logits: Array) -> Array:
        logits[self._biased] += self._bias
        if self._penalises:
            seen, penalty = logits[self._seen], self._options.repetition_penalty
            logits[self._seen] = np.where(seen > 0, seen / penalty, seen * penalty) - self._losses
        if self._constraint:
            self._constraint.apply(logits)
        return logits

    def _note(self, id: int) -> None:
        """Presence and frequency count the generated tokens alone; repetition counts the prompt too."""
        if id not in self._places:
            self._places[id] = len(self._seen)
            self._seen, self._losses = np.append(self._seen, id), np.append(self._losses, np.float32(0))
        presence = 0 if id in self._generated else self._options.presence_penalty
        self._losses[self._places[id]] += presence + self._options.frequency_penalty
        self._generated.add(id)

    def _drawn(self, logits: Array, peak: np.float32) -> int:
        options = self._options
        ids = largest(logits, options.top_k) if options.top_k else None
        weights = (logits if ids is None else logits[ids]) - peak
        with np.errstate(over="ignore", under="ignore"):
            if options.temperature != 1:
                weights *= 1 / options.temperature
            np.exp(weights, out=weights)
        ends = _block_ends(weights)
        nucleus = options.top_p * ends[-1]
        kept = np.flatnonzero(weights >= options.min_p) if options.min_p else None
        while True:
            if kept is not None:
                ids, weights = kept if ids is None else ids[kept], weights[kept]
                ends = _block_ends(weights)
            place = self._place(weights, ends)
            if options.top_p == 1:
                break
            # A token is in the nucleus if the likelier ones do not fill it. If they do, it lies among them.
            kept = np.flatnonzero(weights > weights[place])
            if not len(kept) or weights[kept].sum() < nucleus:
                break
        return place if ids is None else int(ids[place])

    def _place(self, weights: Array, ends: Array) -> int:
        """One draw in proportion to the weights: first a block, and then a place in it."""
        start = _BLOCK * self._pick(ends) if len(ends) > 1 else 0
        return start + self._pick(weights[start : start + _BLOCK].cumsum(dtype=np.float64))

    def _pick(self, ends: Array) -> int:
        return int(ends.searchsorted((1 - self._random.random()) * ends[-1]))  # above 0, so never a weight of 0


def _block_ends(weights: Array) -> Array:
    ends: Array = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)).cumsum(dtype=np.float64)
    return ends
