"""From a PyTorch module to a graph, by way of `torch.export`."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, _patches

from hybrid.compiler.dynamic_axes import formula_in
from hybrid.compiler.parameter_names import parameter_names
from hybrid.core.nests import Form, Nests, described, entries_of, is_leaf, mapped
from hybrid.core.torch_tensors import is_torch_tensor
from hybrid.ir.base.errors import Error, TraceError
from hybrid.ir.base.sizes import as_atom, evaluate, leaves
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.nodes import Graph
from hybrid.ir.graph.ports import Port, bind_dims
from hybrid.pytorch.assignments import Assignments
from hybrid.pytorch.edge import Edge
from hybrid.pytorch.examples import declared_types, described_arguments, type_of_example
from hybrid.pytorch.guards import open_to_ones
from hybrid.pytorch.importer import graph_of, imported, prepared
from hybrid.pytorch.small_sizes import Excluded, SmallSizes
from hybrid.pytorch.stops import noting_custom_functions

_ROOT = "model"


def trace(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic: Any,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
) -> Graph:
    """What `hybrid.trace` does for a module, a method of one, or an exported program."""
    if isinstance(model, ExportedProgram):
        return graph_of(model, args, kwargs, dynamic, input_names, output_names)
    model = getattr(model, "_orig_mod", model)  # of `torch.compile`
    names = parameter_names(model, len(args), kwargs)
    form, tensors = described_arguments(names if input_names is None else input_names, args, kwargs)
    examples = {name: type_of_example(x) for name, x in tensors.items()}
    types = declared_types(form, examples, dynamic)
    dims = bind_dims([Port(name, *each) for name, each in types.items()], {}, [x.shape for x in examples.values()])
    graph = _graph(call := _Call(model, args, kwargs), form, types, _general(dims), output_names)
    if changed := call.changed:
        twice = _graph(_Call(model, args, kwargs, times=2), form, types, _general(dims), None)
        count = len(call.names)
        if twice.results[:count] != twice.results[count : 2 * count]:
            raise TraceError(
                f"a second call would differ from the first, since the model changes {changed}; only a buffer that "
                "keeps its type and shape can be state"
            )
    return graph


def _graph(
    call: _Call, form: Form, types: Mapping[str, TensorType], dims: Mapping[str, int], names: Sequence[str] | None
) -> Graph:
    flat, stand_ins = _Flat(call), tuple(_stand_in(each, dims) for each in types.values())
    axes = tuple({a: Dim.AUTO for a, n in enumerate(each.shape) if not isinstance(n, int)} for each in types.values())
    with ExitStack() as stack:
        if gc.isenabled():  # export makes many objects, and each full collection walks all of PyTorch's
            gc.disable()
            stack.callback(gc.enable)
        with _exporting(flat):
            exported = torch.export.export(flat, stand_ins, dynamic_shapes=(axes,) if dims else None, strict=False)
            program = stack.enter_context(prepared(exported))
        sources = [f"L['tensors'][{number}]" for number in range(len(types))]
        edge = Edge(Nests(form, call.form), types, call.names, sources, _ROOT + ".")
        guards = list(map(open_to_ones, exported._guards_code))
        return imported(program, edge.renamed(names), guards, call.excluded)


class _Call:
    """The model as a function of its tensors, so that `torch.export` need not know the classes around them.

    Two calls in a row, from the same buffers, show whether what else the first one changes matters.
    """

    def __init__(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], times: int = 1) -> None:
        self.module: torch.nn.Module = getattr(model, "__self__", model)
        self._model, self._examples, self._times = model, (tuple(args), dict(kwargs)), times
        self.form: Form = None  # of what it returned
        self.names: list[str] = []  # of the tensors in that
        self.changed: list[str] = []
        self.excluded: list[Excluded] = []

    def __call__(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        with (small := SmallSizes()).watching():
            self.form, ports, self.changed = returned = self._run(tensors)
        self.names, self.excluded = list(ports), small.excluded(tensors, lambda: self._run(tensors), returned)
        return tuple(ports.values())

    def _run(self, tensors: Sequence[torch.Tensor]) -> tuple[Form, dict[str, Any], list[str]]:
        before, ports = Assignments(self.module), dict[str, Any]()
        starts = [(each, each.clone()) for each in self.module.buffers() if self._times > 1]
        try:
            results = self._once(tensors, before)
            changed = list(before.others())
            if self._times > 1:
                for buffer, start in starts:
                    buffer.copy_(start)
                results = results, self._once(tensors, before)
        finally:
            before.undo()
        return described(results, "", ports), ports, changed

    def _once(self, tensors: Sequence[torch.Tensor], before: Assignments) -> Any:
        given = (each.clone() if self._times > 1 else each for each in tensors)
        positional, named = mapped(self._examples, lambda _: next(given))
        results = _plain(self._model(*positional, **named))
        if self._times > 1 or any(before.others()):  # a result may be a buffer that is about to be written
            results = mapped(results, torch.clone)
        before.write_to_buffers()
        return results


class _Flat(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, call: _Call) -> None:
        super().__init__()
        self.add_module(_ROOT, call.module)
        self._call = call

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self._call(tensors)


def _plain(result: Any) -> Any:
    """With tensors for dynamic numbers, and tuples for other things that can be iterated, such as a decoder's cache."""
    if isinstance(result, torch.SymInt | torch.SymFloat | torch.SymBool):
        kinds = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
        return torch.scalar_tensor(result, dtype=kinds[type(result)])
    if is_leaf(result) and not is_torch_tensor(result):
        return torch.as_tensor(result)
    if is_leaf(result) or isinstance(result, str):
        return result
    if (entries := entries_of(result)) is None:
        return tuple(map(_plain, result)) if isinstance(result, Iterable) else result
    changed = {key: _plain(item) for key, item in entries.items()}
    if all(changed[key] is item for key, item in entries.items()):
        return result
    if isinstance(result, tuple | list) and not hasattr(result, "_fields"):
        return type(result)(changed.values())
    return changed if type(result) is dict else type(result)(**changed)


def _general(dims: Mapping[str, int]) -> dict[str, int]:
    """PyTorch fixes a size that is 0 or 1 in the example, so such a one grows, to a value that no other has."""
    unused = (size for size in itertools.count(2) if size not in dims.values())
    formulas = {name: formula for name in dims if (formula := formula_in(name)) is not None}
    grown = {name: size if size > 1 or name in formulas else next(unused) for name, size in dims.items()}
    for name, formula in formulas.items():
        if all(atom.args[0] in grown for atom in leaves(formula)):
            grown[name] += evaluate(formula, grown) - evaluate(formula, dims)
    return grown


def _stand_in(declared: TensorType, dims: Mapping[str, int]) -> torch.Tensor:
    """Export reads no elements."""
    shape = [dims[atom.args[0]] if (atom := as_atom(size)) else evaluate(size, {}) for size in declared.shape]
    return torch.empty(shape, dtype=getattr(torch, declared.dtype.name))


def _recurrent_shapes(x: torch.Tensor, given: Any, *settings: Any) -> tuple[torch.Tensor, ...]:
    """Tells export the results' shapes. PyTorch's own rule walks the sequence, which fixes its length."""
    states, bidirectional = [given] if isinstance(given, torch.Tensor) else given, settings[-2]
    shapes = [(*x.shape[:2], states[0].shape[2] * (1 + bidirectional)), *(each.shape for each in states)]
    return tuple(x.new_full(shape, torch.nan) for shape in shapes)


@contextmanager
def _exporting(model: torch.nn.Module) -> Iterator[None]:
    """In eval mode, and with recurrent layers that do not fix the length of their sequences.

    Gradients are on, or export would drop the model's own `no_grad` blocks, but no weight asks for one.
    """
    modes = {module: module.training for module in model.modules()}
    with ExitStack() as stack:
        for each in (each for each in model.parameters() if each.requires_grad):
            stack.callback(each.requires_grad_(False).requires_grad_)
        for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
            op = getattr(torch.ops.aten, name).input
            stack.enter_context(_patches._register_rnn_while_loop_decomposition(op, _recurrent_shapes))
        try:
            model.eval()
            with torch.inference_mode(False), torch.enable_grad(), noting_custom_functions():
                yield
        except Error:
            raise
        except Exception as error:
            reason = str(error).strip().partition("\n\n")[0]
            raise TraceError(f"torch.export cannot capture the model: {type(error).__name__}: {reason}") from error
        finally:
            for module, training in modes.items():
                module.training = training
