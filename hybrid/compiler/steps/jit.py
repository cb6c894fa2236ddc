"""`jit`: each call traces the step and finds its program, unless a shortcut is known to do the same."""

from __future__ import annotations

import copy
import functools
import gc
import threading
import types
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from hybrid.compiler.dynamic_axes import with_dynamic_axes
from hybrid.compiler.snapshot import Snapshot
from hybrid.compiler.steps import histories, nests
from hybrid.compiler.steps.arguments import Arguments
from hybrid.compiler.steps.guards import change, same
from hybrid.compiler.steps.launch import Launch, Launcher, compiled
from hybrid.compiler.steps.lookout import Lead, Lookout
from hybrid.compiler.steps.observer import NotUnderstood, Observer
from hybrid.compiler.steps.outlines import Work
from hybrid.compiler.steps.recording import StepTrace
from hybrid.compiler.steps.shortcut import Shortcut, unchanged
from hybrid.compiler.steps.sketch import Sketchbook
from hybrid.compiler.steps.templates import Templates
from hybrid.core import tape
from hybrid.core.capture import active_trace
from hybrid.ir.base.errors import ArgumentError, TraceError
from hybrid.tensors import Tensor

if TYPE_CHECKING:
    from hybrid.compiler.program import Program
    from hybrid.runtime.base.profile import Profile

MAX_SIGNATURES = 64  # the least recently traced one beyond these is dropped,
_MAX_SHARING, _MAX_STROKES = 1024, 250_000  # unless they share their programs, and stay within these
_REFUSALS = (AttributeError, TypeError, ValueError)  # how code that is written for tensors fails on an array


@dataclass
class _Signature:
    """What a step keeps for one set of input types."""

    sketchbook: Sketchbook
    compiling_calls: int = 0
    plain: Sequence[Any] = ()  # the last traced call's numbers and strings


class CompiledStep:
    """A function that `jit` wraps.

    `programs` has what it compiled, and `traces` counts the calls that ran its Python. `reasons` says, in order,
    why it compiled, and why it traced again.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        dynamic: Sequence[Any] | bool | None,
        recompile_limit: int,
        isa: str | None,
        threads: int | None,
    ):
        functools.update_wrapper(self, function, updated=())
        self.reasons: deque[str] = deque(maxlen=1000)
        self.traces = 0
        self._function, self._dynamic, self._limit = function, dynamic, recompile_limit
        self._settings = dynamic, recompile_limit, isa, threads
        self._templates = None if dynamic is False else Templates()
        self._compiled = functools.partial(compiled, isa=isa, threads=threads)
        self._signatures: dict[object, _Signature] = {}
        self._lookout = Lookout(function)
        self._explained: set[str] = set()
        self._running = threading.RLock()
        self._converting: bool | None = None  # whether arrays go in as tensors; the first call with any decides

    @property
    def programs(self) -> list[Program]:
        return list(dict.fromkeys(x for each in self._signatures.values() for x in each.sketchbook.programs))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledStep:
        """What was learnt about this step's tensors says nothing of their copies, so the copy starts afresh."""
        twin = memo[id(self)] = object.__new__(CompiledStep)
        CompiledStep.__init__(twin, copy.deepcopy(self._function, memo), *self._settings)
        return twin

    def __call__(self, *args: Any, **options: Any) -> Any:
        if active_trace.get() is not None:  # it becomes part of the trace around it
            return self._function(*args, **options)
        arguments = Arguments(args, options, bool(self._converting))
        with self._running:
            if arguments.arrays and self._converting is None:
                return self._first_with_arrays(arguments, args, options)
            lead, objection = self._lookout.find(arguments)
            if lead is not None and (shortcut := lead.shortcut) is not None:
                shortcut.uses += 1
                if shortcut.uses & (shortcut.uses - 1) or shortcut.uses == 1:  # uses 2, 4, 8, ... are checked
                    return shortcut.run(arguments)
            return self._traced(arguments, lead, objection)

    def _first_with_arrays(self, arguments: Arguments, args: Any, options: dict[str, Any]) -> Any:
        """Arrays go in as they are, as in eager mode. If the function cannot take them, it gets tensors instead."""
        reasons, trace = self.reasons.copy(), self._new_trace(arguments, None)
        undo = self._undoer(arguments, trace, Launch.__call__)
        try:
            returned = _run(self._function, arguments, trace, None)
        except _REFUSALS as refusal:
            undo()
            del self._signatures[arguments.signature]
            self.reasons, self.traces, self._converting = reasons, self.traces - 1, True
            try:
                return self(*args, **options)
            except Exception:
                self._converting = None
                if "ndarray" in str(refusal):
                    raise
            raise
        self._converting = False
        return returned

    def _undoer(self, arguments: Arguments, trace: StepTrace, launch: Launcher) -> Callable[[], None]:
        """A function that puts back what the trace's call is about to change."""
        python, undo_tensors = Snapshot([self._function, *arguments.nodes, *arguments.objects]), trace.undoable(launch)
        arrays = [(each, each.copy()) for each in arguments.arrays if each.flags.writeable]

        def undo() -> None:
            undo_tensors()
            python.undo(python.changes())
            for array, before in arrays:
                np.copyto(array, before)

        return undo

    def _traced(self, arguments: Arguments, lead: Lead | None, objection: str | None) -> Any:
        trace, mode = self._new_trace(arguments, objection), tape.grad_mode.get()
        trace.careful = lead is None or not lead.free_of_arrays(arguments)
        stands = [(each._storage, each._step) for each in arguments.tensors]
        observer = self._lookout.observer(lead, trace)
        returned = _run(self._function, arguments, trace, observer)
        if observer is None and lead is None:
            return returned
        if not arguments.complete:
            trace.effect = "its arguments are too many, or nested too deeply, to compare"
        elif not trace.effect and not (tape.grad_mode.get() == mode and unchanged(arguments, stands)):
            trace.effect = "it changes an argument, or whether gradients are recorded"
        try:
            if observer is not None:
                self._lookout.learn(lead, observer, arguments, trace, returned)
            elif lead is not None and not _agrees(lead, arguments, trace, returned):
                self._lookout.give_up()
                raise NotUnderstood("it did something else with the same arguments and surroundings")
        except NotUnderstood as refusal:
            self._explain(f"traced again, because {refusal}")
        return returned

    def _new_trace(self, arguments: Arguments, objection: str | None) -> StepTrace:
        key, counted, axes = arguments.signature, False, self._dynamic_axes(arguments)
        found = self._signatures.pop(key, None)
        known = self._signatures[key] = found or _Signature(Sketchbook(self._templates))
        while not found and self._keeps_too_much():
            del self._signatures[next(iter(self._signatures))]
        pairs = zip(known.plain, arguments.plain, strict=False)
        objection = objection or next((change("an argument", *pair) for pair in pairs if not same(*pair)), None)
        known.plain = arguments.plain
        self.traces += 1
        explained = objection is not None and self._explain(f"traced again, because {objection}")

        def compile(work: Work, difference: str) -> Program:
            nonlocal counted
            first = f"first call with {arguments}{'' if arguments.key[0] else ' under no_grad'}"
            reason = objection or difference if known.compiling_calls else first
            if work.obstacle:
                reason += f"; its sizes cannot be dynamic: {work.obstacle}"
            elif work.graph.dims:
                reason += "; with dynamic sizes"
            if not counted and known.compiling_calls >= self._limit:
                raise TraceError(
                    f"the step would be compiled more than recompile_limit={self._limit} times for the same input "
                    f"types, because {difference}; keep its shapes and operations the same from call to call"
                )
            program = self._compiled(work)
            if not counted:
                if explained:  # one line says both
                    self.reasons.pop()
                self.reasons.append(reason)
                known.compiling_calls, counted = known.compiling_calls + 1, True
            return program

        return StepTrace(known.sketchbook, arguments.tensors, axes, compile)

    def _keeps_too_much(self) -> bool:
        return len(self._signatures) > MAX_SIGNATURES and (
            len(self._signatures) > _MAX_SHARING
            or len(self.programs) >= MAX_SIGNATURES
            or sum(each.sketchbook.strokes for each in self._signatures.values()) > _MAX_STROKES
        )

    def _dynamic_axes(self, arguments: Arguments) -> list[Collection[int]]:
        """Those that are declared, for each of the arguments' tensors."""
        if self._dynamic is None or isinstance(self._dynamic, bool):
            return [range(each.ndim) for each in arguments.tensors] if self._dynamic else []
        entries = arguments.spread(self._dynamic)
        types = with_dynamic_axes([each._type for each in arguments.tensors], entries)
        return [[axis for axis, size in enumerate(each.shape) if not isinstance(size, int)] for each in types]

    def _explain(self, reason: str) -> bool:
        """Gives each kind of reason once."""
        kind = reason.partition(" changed")[0]
        if new := kind not in self._explained:
            self._explained.add(kind)
            self.reasons.append(reason)
        return new

    def profile(self, *args: Any, **options: Any) -> Profile:
        """Times each kernel of the step for these arguments. The weights and the step's other state are put back."""
        with self._running:
            arguments = Arguments(args, options, bool(self._converting))
            try:
                return self._profiled(arguments)
            except _REFUSALS:
                if not arguments.arrays or self._converting is not None:
                    raise
                return self._profiled(Arguments(args, options, True))

    def _profiled(self, arguments: Arguments) -> Profile:
        trace, profiles = self._new_trace(arguments, None), []

        def launch(launch: Launch, inputs: list[Any]) -> list[Any]:
            profiles.append(launch.profile(inputs))
            return launch(inputs)

        undo = self._undoer(arguments, trace, launch)
        try:
            _run(self._function, arguments, trace, None)
        finally:
            undo()
        if not profiles:
            raise ArgumentError("the step computes nothing, so there is nothing to profile")
        return replace(profiles[0], kernels=tuple(kernel for each in profiles for kernel in each.kernels))


def _run(function: Callable[..., Any], arguments: Arguments, trace: StepTrace, observer: Observer | None) -> Any:
    """Runs the step's Python, and then what it left to compute. As in eager mode, work before an exception counts."""
    start, collecting = tape.now(), gc.isenabled()
    gc.disable()  # the tensors that are still alive at the end decide on the program, so chance must not
    token = active_trace.set(trace)
    try:
        if observer is not None:
            trace.on_effect = observer.stop
            observer.start()
        try:
            returned = arguments.passed_to(function)
        finally:
            if observer is not None:
                observer.stop()
        results = [each for each in nests.leaves(returned) if isinstance(each, Tensor)]
        histories.cut_histories([*results, *trace.histories], start)
        return returned
    finally:
        active_trace.reset(token)
        try:
            trace.finish()
        finally:
            if collecting:
                gc.enable()


def _agrees(lead: Lead, arguments: Arguments, trace: StepTrace, returned: Any) -> bool:
    """Whether a traced call did just what the lead's shortcut would have done."""
    if trace.effect or lead.shortcut is None or lead.surroundings.guards.objection():
        return False
    try:
        return Shortcut(lead.surroundings, arguments, trace, returned).fingerprint == lead.shortcut.fingerprint
    except NotUnderstood:
        return False


def jit(
    function: Callable[..., Any],
    *,
    dynamic: Sequence[Any] | bool | None = None,
    isa: str | None = None,
    threads: int | None = None,
    recompile_limit: int = 32,
) -> CompiledStep:
    """Compiles a whole training step (forward, backward, clipping and the update) on the live weights.

    Each call gives the result of `function`, or raises. Its Python runs at every call, unless all that it reads
    is known to be unchanged and it changes nothing but tensors. No gradient flows back through its results.

    Sizes that vary become dynamic. `dynamic` names them in advance, as for `compile`; True means all sizes of the
    arguments, and False that each set of sizes gets a program of its own.

    >>> weight = nn.Parameter(hy.tensor(8.0))
    >>> optimizer = hy.optim.SGD([weight], lr=0.25)
    >>> @hy.jit
    ... def step(target):
    ...     optimizer.zero_grad()
    ...     ((weight - target) ** 2).backward()
    ...     optimizer.step()
    >>> step(hy.tensor(0.0))
    >>> weight.item()
    4.0
    """
    if not callable(function):
        raise ArgumentError(f"jit: expected a function, got {type(function).__name__}")
    if not isinstance(dynamic, list | tuple | bool | None):
        raise ArgumentError(f"dynamic: expected True, False or a list such as [{{0: 'batch'}}], got {dynamic!r}")
    return CompiledStep(function, dynamic, recompile_limit, isa, threads)
