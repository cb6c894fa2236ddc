"""`jit`: one compiled program for each signature of a step, and the checks that keep it current."""

from __future__ import annotations

import functools
import operator
import threading
import types
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from hybrid.core import dispatch, gpu_tensors, tape
from hybrid.core.capture import active_trace
from hybrid.core.storage import Storage
from hybrid.core.tensor import Tensor
from hybrid.ir.errors import ArgumentError, AutogradError, Error, TraceError
from hybrid.ir.graph import Graph, Node
from hybrid.ops.creation import as_tensor
from hybrid.steps import watch
from hybrid.steps.recording import StepTrace
from hybrid.steps.stages import StagedProgram

if TYPE_CHECKING:
    from hybrid.runtime.profile import Profile
    from hybrid.runtime.program import Program

MAX_SIGNATURES = 64  # the least recently used one beyond these is dropped
MAX_DEPTH = 32


def _mapped(value: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """A nest of tuples, lists and dictionaries with each leaf changed."""
    if depth > MAX_DEPTH:
        raise ArgumentError(f"a step's arguments and results nest at most {MAX_DEPTH} deep")
    if isinstance(value, dict):
        return {key: _mapped(item, change, depth + 1) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return change(value)
    items = [_mapped(item, change, depth + 1) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def _is_input(value: Any) -> bool:
    """Whether an argument is data. A tensor that requires a gradient is instead state, as a weight is."""
    return isinstance(value, np.ndarray) or (isinstance(value, Tensor) and tape.record_of(value) is None)


class _Call:
    """A call's arguments: the tensors that go in, and everything else, which the program is made for."""

    def __init__(self, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.nest = (args, options)
        self.inputs: list[Tensor] = []
        self.fixed: list[Any] = []
        self.signature = (repr(_mapped(self.nest, self._sort)), tape.grad_mode.get())

    def _sort(self, value: Any) -> str:
        if _is_input(value):
            self.inputs.append(tensor := as_tensor(value, device="cpu") if isinstance(value, np.ndarray) else value)
            return f"{tensor._type} on {tensor.device}"
        if isinstance(value, Tensor) and not value.is_leaf:
            raise TraceError("an argument has a history, which a compiled step cannot follow; pass its detach()")
        self.fixed.append(value)
        return type(value).__name__


def _compiled(graph: Graph, updates: dict[int, int], options: dict[str, Any], storages: list[Storage]) -> Program:
    if gpu_tensors.share_the_gpu(storages):
        if any(options.values()):
            raise ArgumentError("isa and threads are settings of the CPU, but this step's tensors are on the GPU")
        from hybrid.runtime.gpu.program import GpuProgram  # loads wgpu

        return GpuProgram(graph, updates=updates)
    from hybrid.runtime.cpu.program import CpuProgram  # loads LLVM

    return CpuProgram(graph, updates=updates, **options)


class _Untaped(tape.Record):
    """The history of a result that a step did not differentiate. Without it, `backward` would silently stop there."""

    def __init__(self) -> None:
        super().__init__("jit", [tape.Record("weights", ())])

    def propagate(self, gradient: Tensor, wanted: Sequence[bool]) -> NoReturn:
        raise AutogradError("no gradient flows back into a compiled step; call backward inside it, or use detach()")


class _Version:
    """The step as it was traced for one call, and how to apply the program's results."""

    def __init__(self, function: Callable[..., Any], call: _Call, options: dict[str, Any]) -> None:
        self.fixed = call.fixed
        roots = {"the step": function} | {f"argument {number}": each for number, each in enumerate(call.fixed)}
        watches, generators = watch.reachable(roots)
        untouched = watch.Watches([*watches, *generators])
        trace = StepTrace()
        try:
            with trace.active():
                results = self._trace(trace, function, call)
        finally:
            changes = untouched.changed()
            self.switches = [
                functools.partial(each.write, each.read()) for each in changes if each.write and each.switch
            ]
            for each in changes:
                if each.write:
                    each.write(each.value)
        if effects := [each for each in changes if not each.switch]:
            raise TraceError(
                f"the step changes {effects[0].what}, which would happen only once, while tracing. Keep state in "
                "tensors that change in place, return what you want to collect, and draw random numbers with hybrid. "
                "If the step only sets this up, call it once without jit first"
            )
        for original in trace.rebound.values():
            holders = [each.what for each in watches if each.value is original._storage]
            if len(holders) > 1 and original._storage in trace.written:
                raise TraceError(
                    f"the step assigns a tensor's data, which it does by copying, but {' is '.join(holders[:2])}; "
                    "clone one of them"
                )
        self.watches = watch.Watches([*watches, *trace.assumptions])
        self.sources, self.written = trace.sources, dict.fromkeys(trace.written)
        self.undoers = trace.undoers
        self.live = frozenset(trace.live)
        positions = {node: number for number, node in enumerate(trace.builder.parameters)}
        updates = {number: positions[trace.live[each]] for number, each in enumerate(self.written, len(results))}
        outputs = [*results, *trace.written.values()]
        if not outputs:
            raise TraceError("the step returns no tensor and changes none, so there is nothing to compile")
        storages = [*(each._storage for each in call.inputs), *trace.live]
        graph, compile = trace.builder.finish(outputs), functools.partial(_compiled, options=options, storages=storages)
        calls = trace.host_calls
        self.program: Program = StagedProgram(graph, updates, calls, compile) if calls else compile(graph, updates)
        self.result_types = [node.type for node in results]

    def _trace(self, trace: StepTrace, function: Callable[..., Any], call: _Call) -> list[Node]:
        """Runs the function, and gives the results: what it returns, then what `run` stores in other tensors."""
        nodes = [trace.builder.parameter(f"input{number}", each._type) for number, each in enumerate(call.inputs)]
        stand_ins = list(map(dispatch.from_node, nodes))
        remaining, originals = iter(stand_ins), [each.detach() for each in stand_ins]
        args, options = _mapped(call.nest, lambda value: next(remaining) if _is_input(value) else value)
        results: list[Node] = []
        with_history: list[bool] = []

        def collect(value: Any) -> Any:
            if isinstance(value, Tensor):
                results.append(dispatch.value_of(value))
                with_history.append(value.requires_grad)
                return Tensor
            if not isinstance(value, int | float | str | None):
                raise TraceError(f"a step must return tensors, numbers, strings or None, got {type(value).__name__}")
            return value

        self.returned = _mapped(function(*args, **options), collect)
        self.untaped = [] if trace.differentiates else [number for number, each in enumerate(with_history) if each]
        found = {tensor: each for tensor, each in trace.first_gradients.items() if each is not None}
        self.found_gradients, originals = list(found), [*originals, *found.values()]
        changed = {number: each for number, each in enumerate(originals) if each._storage.version}
        rebound = {number: x for number, x in enumerate(stand_ins) if x._storage is not originals[number]._storage}
        gradients = trace.new_gradients()
        self.cleared = [tensor for tensor, each in gradients.items() if each is None]
        kept = {tensor: each for tensor, each in gradients.items() if each is not None}
        self.changed_inputs, self.rebound_inputs, self.with_gradient = list(changed), list(rebound), list(kept)
        results += map(dispatch.value_of, [*changed.values(), *rebound.values(), *kept.values()])
        trace.write_back()
        return results

    def objection(self, call: _Call) -> str | None:
        """Why this version does not serve the call."""
        for old, new in zip(self.fixed, call.fixed, strict=True):
            if not watch.same(old, new):
                return f"an argument changed from {_brief(old)} to {_brief(new)}"
        for each in self.watches.changed():
            values = each.value, each.read()
            plain = all(isinstance(value, int | float | str) for value in values)
            return f"{each.what} changed" + (" from {!r} to {!r}".format(*values) if plain else "")
        return None

    def inputs(self, call: _Call) -> list[Any]:
        """What the program takes. This moves on the counts of optimizer steps and of random draws."""
        return [*map(dispatch.value_of, call.inputs), *map(operator.call, self.sources)]

    def rewind(self) -> None:
        """Takes back what `inputs` moved on, for a run that did not count."""
        for undo in self.undoers:
            undo()

    def run(self, call: _Call) -> Any:
        given: list[Any] = [*call.inputs, *(each._grad for each in self.found_gradients)]
        self._refuse_aliases([each._storage for each in given])
        inputs = self.inputs(call)
        try:
            values = self.program(*inputs)
        except Error:  # an index is checked before any update that depends on it
            self.rewind()
            raise
        values = [values] if len(self.result_types) == 1 else values
        for storage in self.written:
            storage.version += 1
        tensors = [dispatch.over(Storage(x, type), type) for x, type in zip(values, self.result_types, strict=False)]
        for number in self.untaped:
            tensors[number]._record = _Untaped()
        results = iter(tensors)
        returned = _mapped(self.returned, lambda value: next(results) if value is Tensor else value)
        for number in self.changed_inputs:
            given[number].detach().copy_(next(results))
        for number in self.rebound_inputs:
            given[number].data = next(results)
        for tensor in self.with_gradient:
            tensor._grad = next(results)
        for tensor in self.cleared:
            tensor._grad = None
        for switch in self.switches:
            switch()
        return returned

    def _refuse_aliases(self, storages: list[Storage]) -> None:
        """The trace took each argument, and each gradient that it found, for a tensor of its own."""
        changed = [storages[number] for number in self.changed_inputs]
        if any(each in self.written for each in storages) or any(
            each in self.live or storages.count(each) > 1 for each in changed
        ):
            raise TraceError(
                "an argument or a gradient shares memory with another tensor of the step, and one is changed in place"
            )


def _brief(value: Any) -> str:
    return repr(value) if isinstance(value, int | float | str | None) else f"another {type(value).__name__}"


class CompiledStep:
    """A function that `jit` wraps. `programs` has what it compiled, and `reasons` says why, in order."""

    def __init__(self, function: Callable[..., Any], recompile_limit: int, options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.reasons: deque[str] = deque(maxlen=1000)
        self._function, self._limit, self._options = function, recompile_limit, options
        self._versions: dict[object, list[_Version]] = {}
        self._running = threading.RLock()

    @property
    def programs(self) -> list[Program]:
        return [version.program for versions in self._versions.values() for version in versions]

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **options: Any) -> Any:
        if active_trace.get() is not None:  # it becomes part of the trace around it
            return self._function(*args, **options)
        call = _Call(args, options)
        with self._running:
            return self._version_for(call).run(call)

    def profile(self, *args: Any, **options: Any) -> Profile:
        """Times each kernel of the step for these arguments, on copies of the weights."""
        call = _Call(args, options)
        with self._running:
            version = self._version_for(call)
            inputs = version.inputs(call)
            version.rewind()
            return version.program.profile(*inputs)

    def _version_for(self, call: _Call) -> _Version:
        versions, reason = self._versions.get(call.signature, []), None
        for version in versions:
            if (objection := version.objection(call)) is None:
                break
            reason = reason or objection
        else:
            if len(versions) >= self._limit:
                raise TraceError(
                    f"the step would be compiled more than recompile_limit={self._limit} times for the same input "
                    f"types, because {reason}; pass a value that keeps changing as a tensor"
                )
            version = _Version(self._function, call, self._options)
            inputs = ", ".join(str(each._type) for each in call.inputs)
            self.reasons.append(reason or f"first call with ({inputs}){'' if call.signature[1] else ' under no_grad'}")
        self._versions.pop(call.signature, None)
        self._versions[call.signature] = [version, *(other for other in versions if other is not version)]
        if len(self._versions) > MAX_SIGNATURES:
            del self._versions[next(iter(self._versions))]
        return version


def jit(
    function: Callable[..., Any], *, isa: str | None = None, threads: int | None = None, recompile_limit: int = 32
) -> CompiledStep:
    """Compiles a whole training step (forward, backward, clipping and the update) on the live weights.

    It is traced at the first call with each set of input types and shapes, and again when a Python value
    that it reads has changed. No gradient flows back through the tensors that it returns.
    """
    if not callable(function):
        raise ArgumentError(f"jit: expected a function, got {type(function).__name__}")
    return CompiledStep(function, recompile_limit, {"isa": isa, "threads": threads})
