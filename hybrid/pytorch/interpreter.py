"""Runs an FX graph on our tensors, under the active trace."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias, cast

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload

from hybrid.core import dispatch
from hybrid.core.capture import Trace, active_trace
from hybrid.ir.base.errors import Error, ShapeError, UnsupportedError
from hybrid.ir.base.sizes import Size, Sym, identity
from hybrid.ir.base.types import require_equal
from hybrid.ir.graph.nodes import Origin
from hybrid.ops.promotion import converted
from hybrid.pytorch import sizes
from hybrid.pytorch.operators import OPERATORS
from hybrid.pytorch.operators.registry import ON_COMPLEX, ON_EACH_PART, WITH_EXAMPLES, Examples
from hybrid.pytorch.values import Complex, constant, dtype_of
from hybrid.tensors import Tensor

Table: TypeAlias = Mapping[str, Callable[..., Any]]

# They say where and how PyTorch keeps a tensor, which changes no element.
_PLACEMENT = {"layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit", "sparse_grad"}


def name_of(target: Any) -> str:
    """As the table spells it: "add.Tensor", "prims.iota.default" or "cond"."""
    return str(target).removeprefix("aten.") if isinstance(target, OpOverload) else str(target.__name__)


def is_in_place(target: Any) -> bool:
    return isinstance(target, OpOverload) and target._schema.is_mutable


def entry_of(target: Any, extra: Mapping[str, Any] = {}) -> Callable[..., Any] | None:
    """The table's function. An operator that writes to its first operand has that of its pure twin."""
    name = name_of(target)
    if not isinstance(target, OpOverload):
        table = OPERATORS if isinstance(target, HigherOrderOperator) else sizes.NUMBERS
        return operator.getitem if target is operator.getitem else table.get(name)
    packet, _, overload = name.rpartition(".")
    if is_in_place(target):
        written = [each.name for each in target._schema.arguments if each.alias_info and each.alias_info.is_write]
        if written != ["self"] or (torch.Tag.nondeterministic_seeded in target.tags and "dropout" not in packet):
            return None
        packet = packet.replace("__i", "__", 1) if packet.endswith("__") else packet.removesuffix("_")
    keys = (f"{packet}.{overload}", packet)
    return next((table[key] for table in (extra, OPERATORS) for key in keys if key in table), None)


def calls_in(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Those in its branches and loops too."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    return (node for graph in graphs for node in graph.nodes if node.op.startswith("call_"))


def require_supported(module: fx.GraphModule, extra: Mapping[str, Any] = {}, root: str = "") -> None:
    """Names all the operators that are missing, each with its first place."""
    missing: dict[str, Origin] = {}
    for node in calls_in(module):
        if node.op != "call_function" or not entry_of(node.target, extra):
            named = isinstance(node.target, OpOverload | str)
            missing.setdefault(str(node.target) if named else name_of(node.target), origin_of(node, root))
    if missing:
        lines = "".join(f"\n  {name}" + (f" (at {at})" if any(at) else "") for name, at in sorted(missing.items()))
        raise UnsupportedError(f"the model uses operators that are not supported:{lines}")


@lru_cache(maxsize=1024)
def _source_in(stack: str) -> str:
    """The innermost line of the model's own code, if it has any."""
    frames = re.findall(r'File "([^"\n]*)", line (\d+)', stack)
    frames = [frame for frame in frames if os.path.dirname(frame[0]) != os.path.dirname(__file__)]
    own = [frame for frame in frames if not frame[0].startswith(os.path.dirname(torch.__file__) + os.sep)]
    return ":".join((own or frames or [()])[-1])


def origin_of(node: fx.Node, root: str = "") -> Origin:
    """`root` is the path of the user's model."""
    path = next(reversed((node.meta.get("nn_module_stack") or {"": ("",)}).values()))[0]
    path = re.sub(r"\[(\d+)\]|\['(\w+)'\]", r".\1\2", re.sub(r"^L\['\w+'\]|\._modules", "", path))
    return Origin(_source_in(node.meta.get("stack_trace") or "") or node.name, path.removeprefix(root).lstrip("."))


def run(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    extra: Mapping[str, Any] = {},
    symbols: sizes.Symbols | None = None,
    root: str = "",
) -> list[Any]:
    """The graph's results. It may write in place only to tensors that nothing else sees."""
    return _Interpreter(module, extra, dict(symbols or {}), root).run(inputs)


class _Interpreter:
    def __init__(self, module: fx.GraphModule, extra: Table, symbols: sizes.Symbols, root: str) -> None:
        self.module, self.extra, self.symbols, self.root = module, extra, symbols, root
        self.values: dict[fx.Node, Any] = {}

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        trace, graph = cast(Trace, active_trace.get()), self.module.graph
        for node, value in zip(graph.find_nodes(op="placeholder"), inputs, strict=True):
            self.values[node] = self._conformed(value, node.meta.get("val"))
        outer = trace.origin
        for node in graph.nodes:
            if node.op == "get_attr":
                self.values[node] = self._attribute(operator.attrgetter(node.target)(self.module))
            elif node.op == "call_function":
                trace.origin = origin_of(node, self.root)
                try:
                    self.values[node] = self._conformed(self._called(node), node.meta.get("val"))
                except Error as error:
                    error.args = (f"{name_of(node.target)} at {trace.origin}: {error}",)
                    raise
        trace.origin = outer
        results = self._argument(graph.output_node().args[0])
        return results if isinstance(results, list) else [results]

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return constant(value)
        return lambda *inputs: run(value, inputs, self.extra, self.symbols, self.root)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, fx.Node):
            return self.values[value]
        if isinstance(value, list | tuple):
            return list(map(self._argument, value))
        return dtype_of(value) if isinstance(value, torch.dtype) and not value.is_complex else value

    def _called(self, node: fx.Node) -> Any:
        target, function = node.target, entry_of(node.target, self.extra)
        assert function is not None
        if not isinstance(target, OpOverload):
            return function(*self._argument(node.args), **{k: self._argument(v) for k, v in node.kwargs.items()})
        args, options = [], {}
        for position, declared in enumerate(target._schema.arguments):
            given = node.args[position] if position < len(node.args) else node.kwargs.get(declared.name, ...)
            if not declared.kwarg_only:
                args.append(self._argument(declared.default_value if given is ... else given))
            elif given is not ... and given is not None and declared.name not in _PLACEMENT:
                options[declared.name] = self._argument(given)
        if function in WITH_EXAMPLES:
            operands = [each.meta.get("val") if isinstance(each, fx.Node) else each for each in node.args]
            options["examples"] = Examples(operands, node.meta.get("val"), self.symbols)
        else:
            args = list(map(sizes.as_operand, args))
        if not _has_complex([*args, *options.values()]):
            return function(*args, **options)
        packet = name_of(target).rpartition(".")[0].removesuffix("_")
        if packet in ON_COMPLEX:
            return ON_COMPLEX[packet](*args, **options)
        if (
            packet not in ON_EACH_PART
            or not isinstance(args[0], Complex)
            or _has_complex([*args[1:], *options.values()])
        ):
            raise UnsupportedError("it is not supported for complex numbers")
        return args[0].map(lambda part: function(part, *args[1:], **options))

    def _conformed(self, value: Any, example: Any) -> Any:
        """With the type that PyTorch gives it. Where a size differs from its own, each call checks that they agree."""
        if isinstance(example, list | tuple):
            return [self._conformed(*pair) for pair in zip(value, example, strict=False)]
        if isinstance(example, torch.SymInt) and isinstance(value, int | Sym):
            return self._agreed(value, example)
        if not isinstance(example, torch.Tensor) or value is None:
            return value
        if example.layout is not torch.strided or example.is_nested:
            raise UnsupportedError("sparse and nested tensors are not supported")
        if isinstance(value, Complex):
            return value.map(lambda part: self._with_type(part, example.dtype.to_real(), example.shape))
        return self._with_type(value, example.dtype, example.shape) if isinstance(value, Tensor) else value

    def _with_type(self, x: Tensor, dtype: torch.dtype, expected: Sequence[Any]) -> Tensor:
        if x.ndim != len(expected):
            raise ShapeError(f"PyTorch expects the shape {list(expected)}, got {list(x._type.shape)}")
        shape = tuple(map(self._agreed, x._type.shape, expected))
        if shape != x._type.shape:
            x = dispatch.apply("slice", x, starts=(0,) * x.ndim, steps=(1,) * x.ndim, shape=shape)
        return converted(x, dtype_of(dtype))

    def _agreed(self, size: Size, example: Any) -> Size:
        theirs = sizes.matched(sizes.bounded_expression(example), size, self.symbols)
        if theirs == size or (isinstance(theirs, Sym) and len(identity(theirs)) >= len(identity(size))):
            return size
        require_equal(sizes.simplified(size), theirs, lambda: f"PyTorch's export took the size {size} to be {theirs}")
        return theirs


def _has_complex(values: Sequence[Any]) -> bool:
    """Of PyTorch's types, only the complex ones are left by now."""
    return any(
        _has_complex(x) if isinstance(x, list) else isinstance(x, Complex | complex | torch.dtype) for x in values
    )
