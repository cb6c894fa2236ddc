"""The names, types and nests of an exported program's inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from hybrid.core.nests import Nests, described, renamed
from hybrid.ir.base.errors import ArgumentError
from hybrid.ir.base.sizes import Size, dim
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.ports import Port, bind_dims
from hybrid.pytorch.examples import declared_types, described_arguments, type_of_example
from hybrid.pytorch.values import dtype_of


class Edge(NamedTuple):
    """How a caller sees an exported program's inputs and outputs that are not fixed."""

    nests: Nests
    inputs: Mapping[str, TensorType]
    outputs: Sequence[str]
    sources: Sequence[str]  # how guards spell each input
    root: str = ""  # what comes before the names that the user's model has for its parts

    def renamed(self, outputs: Sequence[str] | None) -> Edge:
        if outputs is None:
            return self
        if isinstance(outputs, str) or len(outputs) != len(self.outputs):
            raise ArgumentError(f"output_names: expected a name for each of {list(self.outputs)}, got {outputs!r}")
        form = renamed(self.nests.outputs, dict(zip(self.outputs, outputs, strict=True)))
        return self._replace(nests=self.nests._replace(outputs=form), outputs=outputs)


def edge_of(
    program: ExportedProgram,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] = {},
    dynamic: Any = None,
    input_names: Sequence[str] | None = None,
) -> Edge:
    examples, signature = examples_in(program), program.graph_signature
    given = [examples[each.arg.name] for each in signature.input_specs if each.kind is InputKind.USER_INPUT]
    positional, named = pytree.tree_unflatten(list(map(_marker, given)), program.call_spec.in_spec)
    own_names = (getattr(program.module_call_graph[0].signature, "forward_arg_names", None) or [])[: len(positional)]
    own_names = own_names or [f"input{number}" for number in range(len(positional))]
    form, markers = described_arguments(own_names if input_names is None else input_names, positional, named)
    values = dict(zip(markers, filter(is_port, given), strict=True))
    shown = _shown(Nests(form, None), values, args, kwargs)
    fixed = {name: type_of_example(shown[name]) if shown else hinted(x) for name, x in values.items()}
    types = _own_types(values) if dynamic is None else declared_types(form, fixed, dynamic)
    paths = pytree.tree_leaves_with_path({**dict(zip(own_names, positional, strict=True)), **named})
    sources = ["L" + pytree.keystr(path) for path, each in paths if isinstance(each, torch.Tensor)]
    returned = [each.arg for each in signature.output_specs if each.kind is OutputKind.USER_OUTPUT]
    leaves = [each.value if isinstance(each, ConstantArgument) else torch.empty(0) for each in returned]
    ports: dict[str, Any] = {}
    nests = Nests(form, described(pytree.tree_unflatten(leaves, program.call_spec.out_spec), "", ports))
    if shown:
        bind_dims([Port(name, *each) for name, each in types.items()], {}, [each.shape for each in fixed.values()])
    return Edge(nests, types, list(ports), sources)


def examples_in(program: ExportedProgram) -> dict[str, Any]:
    """What export had for each input: a tensor without elements, a dynamic integer, or a constant."""
    found = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    fixed = (each.arg for each in program.graph_signature.input_specs if isinstance(each.arg, ConstantArgument))
    return found | {each.name: each.value for each in fixed}


def is_port(example: Any) -> bool:
    return isinstance(example, torch.Tensor | torch.SymInt)


def _marker(example: Any) -> Any:
    return torch.empty(0) if is_port(example) else example


def _shown(nests: Nests, ports: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    if not args and not kwargs:
        return {}
    if (shown := nests.flattened(args, kwargs)) is None:
        raise ArgumentError(f"the exported program takes {nests.inputs['keys']}, so expected examples of those")
    return {name: shown[name] for name in ports}


def _typed(example: Any, size: Any) -> TensorType:
    if isinstance(example, torch.SymInt):
        return TensorType(dtype_of(torch.int64), ())
    return TensorType(dtype_of(example.dtype), tuple(n if isinstance(n, int) else size(n) for n in example.shape))


def hinted(example: Any) -> TensorType:
    """With the sizes that export was shown."""
    return _typed(example, lambda size: size.node.hint)


def _own_types(examples: Mapping[str, Any]) -> dict[str, TensorType]:
    """A dimension is named after the first axis that has it, as in `x_0`, unless its `Dim` is still known."""
    names: dict[Any, Size] = {}
    for name, example in examples.items():
        for axis, size in enumerate(getattr(example, "shape", ())):
            if isinstance(size, torch.SymInt) and size.node.expr not in names:
                known, sources = size.node.shape_env.source_name_to_debug_name, size.node.shape_env.var_to_sources
                given = (known.get(each.name, "") for each in sources.get(size.node.expr, ()))
                own = dim(next(filter(str.isidentifier, given), f"{name}_{axis}".replace(".", "_")))
                names[size.node.expr] = int(size) if size.node.expr.is_Integer else own
    return {name: _typed(example, lambda size: names[size.node.expr]) for name, example in examples.items()}
