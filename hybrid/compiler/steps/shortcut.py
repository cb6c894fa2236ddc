"""A call of a step without its Python: where the program's inputs come from, and where its results go."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from hybrid.compiler.steps import nests
from hybrid.compiler.steps.arguments import Arguments, description
from hybrid.compiler.steps.drawing import Feed
from hybrid.compiler.steps.guards import is_plain, plain_key
from hybrid.compiler.steps.histories import CUT
from hybrid.compiler.steps.launch import Launch
from hybrid.compiler.steps.observer import NotUnderstood
from hybrid.compiler.steps.recording import StepTrace
from hybrid.compiler.steps.surroundings import Surroundings
from hybrid.core import dispatch
from hybrid.core.capture import settled
from hybrid.core.storage import Storage, ViewStep, steps_between
from hybrid.ir.base.errors import Error
from hybrid.tensors import Tensor

# Makes one of a call's results from its arguments, the tensors that it was given, and the storages that it made.
Maker: TypeAlias = Callable[[Arguments, list[Tensor], list[Storage]], Any]


def overlap(a: Storage, b: Storage) -> bool:
    """Whether two storages may be windows on one NumPy array."""
    return a is not b and a.lent and b.lent and bool(np.may_share_memory(a.data, b.data))


class Shortcut:
    """Made from a call that was traced, and right for any later call to which it has no `objection`.

    The given tensors of a call are its arguments, and then the gradients that it reads before it sets them.
    """

    def __init__(self, surroundings: Surroundings, arguments: Arguments, trace: StepTrace, returned: Any) -> None:
        self.surroundings, self.uses = surroundings, 0
        if len(trace.runs) != 1:
            raise NotUnderstood("it shares memory with arrays" if trace.runs else "it computes nothing")
        (run,) = trace.runs
        self._launch = Launch(run.outline, run.numbers)
        self.fingerprint: list[object] = [run.outline.family, run.numbers]  # equal for shortcuts that do the same
        found = self._outside(trace.found_gradients)
        self._found = [(tensor, before if before is None else description(before)) for tensor, before in found]
        self._given = [*arguments.tensors, *(before for _, before in found if before is not None)]
        self._sharing = self._sharing_of(arguments, self._given)
        self._made = {storage: number for number, storage in enumerate(run.made)}
        self._nodes = {id(node): number for number, node in enumerate(arguments.nodes)}
        self._blanks = [storage.like(None) for storage in run.made]
        self._feeds = [source for source in run.sources.values() if isinstance(source, Feed)]
        self._inputs = [self._input(run.sources[stroke]) for stroke in run.outline.inputs]
        self._written = [each for each in run.written if id(each) in surroundings.objects]
        self._written_given = [self._whole(each) for each in run.written if id(each) not in surroundings.objects]
        if any(each._step is not None and each._storage in run.written for each in self._given):
            raise NotUnderstood("it writes to a tensor, and is given a view of it")
        self._gradients = [(x, self._maker(x._grad)) for x, _ in self._outside(trace.replaced_gradients)]
        self._returned = self._maker(returned)
        del self._given, self._made, self._nodes  # they belong to that call

    def _outside(self, noted: dict[int, Any]) -> list[tuple[Tensor, Any]]:
        """The tensors with gradients that outlived the call, and their gradients before it."""
        pairs = [(tensor, before) for ref, before in noted.values() if (tensor := ref()) is not None]
        if any(id(tensor) not in self.surroundings.objects for tensor, _ in pairs):
            raise NotUnderstood("it uses the gradient of an argument or a result")
        self.fingerprint.append([id(tensor) for tensor, _ in pairs])
        return pairs

    def _sharing_of(self, arguments: Arguments, given: list[Tensor]) -> list[int]:
        """Which of the given objects are known from the surroundings, or come twice."""
        parts = [*arguments.nodes, *given[len(arguments.tensors) :], *[x._storage for x in given]]
        parts += [x._step for x in given if x._step is not None]
        identities, known = list(map(id, parts)), self.surroundings.objects
        if known.keys().isdisjoint(identities) and len(set(identities)) == len(identities):
            return []
        first: dict[int, int] = {}
        return [each if each in known else first.setdefault(each, len(first)) for each in identities]

    def _whole(self, storage: Storage) -> int:
        """The position of the given tensor that is all of a storage."""
        for number, each in enumerate(self._given):
            if each._storage is storage and each._step is None:
                return number
        raise NotUnderstood(f"it uses a {storage.type} tensor that is neither an argument nor kept anywhere")

    def _input(self, source: Any) -> tuple[int | None, Any]:
        """A position among the given values and the feeds, or else a function that gives the value."""
        if isinstance(source, Feed):
            position = len(self._given) + next(n for n, each in enumerate(self._feeds) if each is source)
        elif isinstance(source, ViewStep):
            position = next(number for number, each in enumerate(self._given) if each._step is source)
        elif not isinstance(source, Storage):
            self.fingerprint.append(source.tobytes())
            return None, lambda: source
        elif id(source) in self.surroundings.objects:
            self.fingerprint.append(source)
            return None, partial(settled, source)
        else:
            position = self._whole(source)
        self.fingerprint.append(position)
        return position, None

    def _maker(self, value: Any, depth: int = 0) -> Maker:
        if is_plain(value) or id(value) in self.surroundings.objects:
            self.fingerprint.append(plain_key(value) if is_plain(value) else id(value))
            return lambda arguments, given, made: value
        for number, each in enumerate(self._given):
            if each is value:
                self.fingerprint.append(("given", number))
                return lambda arguments, given, made: given[number]
        if (node := self._nodes.get(id(value))) is not None:
            self.fingerprint.append(("node", node))
            return lambda arguments, given, made: arguments.nodes[node]
        if type(value) is Tensor:
            return self._tensor_maker(value)
        if depth > nests.MAX_DEPTH or (pair := nests.opened(value)) is None:
            raise NotUnderstood(f"it returns a new {type(value).__name__}")
        form, makers = pair[0], [self._maker(part, depth + 1) for part in pair[1]]
        self.fingerprint.append(form)
        return lambda *call: form.filled([make(*call) for make in makers])

    def _tensor_maker(self, tensor: Tensor) -> Maker:
        storage, tensor_type, step, record = tensor._storage, tensor._type, tensor._step, tensor._record
        if record not in (None, CUT) or any(each.indices for each in steps_between(None, step)):
            raise NotUnderstood("it returns a new leaf, or a view at a computed index")
        self.fingerprint.append((tensor_type, record, [each.op for each in steps_between(None, step)]))
        made_at = self._made.get(storage)
        given_at = self._whole(storage) if made_at is None and id(storage) not in self.surroundings.objects else None
        kept = storage if made_at is None and given_at is None else None
        self.fingerprint.append((made_at, given_at, kept))

        def make(arguments: Arguments, given: list[Tensor], made: list[Storage]) -> Tensor:
            own = made[made_at] if made_at is not None else kept or given[given_at or 0]._storage
            result = dispatch.over(own, tensor_type, step)
            result._record = record
            return result

        return make

    def objection(self, arguments: Arguments) -> str | None:
        """Why it does not fit a call that has its key."""
        if objection := self.surroundings.guards.objection():
            return objection
        for tensor, expected in self._found:
            if (tensor._grad if tensor._grad is None else description(tensor._grad)) != expected:
                return "whether a gradient exists when the step starts changed"
        given = self._given_to(arguments)
        if self._sharing_of(arguments, given) != self._sharing or self._meets_arrays(given):
            return "which tensors share memory changed"
        return None

    def _given_to(self, arguments: Arguments) -> list[Tensor]:
        return arguments.tensors + [x._grad for x, _ in self._found if x._grad is not None]

    def _meets_arrays(self, given: list[Tensor]) -> bool:
        """A write would reach another tensor through an array that both share."""
        lent = [each._storage for each in given if each._storage.loan is not None]
        return bool(lent) and (
            any(given[number]._storage.lent for number in self._written_given)
            or any(overlap(a, b) for a in lent for b in self._written)
        )

    def run(self, arguments: Arguments) -> Any:
        """Does all that the step's Python would."""
        given = self._given_to(arguments)
        written = self._written + [given[number]._storage for number in self._written_given]
        for storage in written:
            if storage.readers:
                storage.before_write()
        values = [*map(dispatch.value_of, given), *[feed.source() for feed in self._feeds]]
        try:
            arrays = self._launch([values[at] if read is None else read() for at, read in self._inputs])  # type: ignore[index]
        except Error:
            for feed in reversed(self._feeds):
                feed.undo()
            raise
        for storage in written:
            storage.version += 1
        made = list(map(Storage.like, self._blanks, arrays))
        for tensor, make in self._gradients:
            tensor._grad = make(arguments, given, made)
        return self._returned(arguments, given, made)


def unchanged(before: Arguments, stands: list[tuple[Storage, ViewStep | None]]) -> bool:
    """Whether a step left its arguments as they came. `stands` has what its tensors stood on."""
    after = before.again()
    return (
        after.key == before.key
        and all(map(operator.is_, after.nodes, before.nodes))
        and stands == [(each._storage, each._step) for each in before.tensors]
    )
