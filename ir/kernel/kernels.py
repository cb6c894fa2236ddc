"""Kernels: an anchor that fixes the loops, and stores that finish and write each point's value.

A kernel is plain data without tensor names or addresses, so equal layers share one. Buffers are flat,
and every variable runs from 0 to its extent.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from hashlib import sha256
from typing import Any, NamedTuple, TypeAlias

from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import DType
from hybrid.ir.base.sizes import Atom, Shape, Size
from hybrid.ir.kernel.expressions import Expr, Substitution, subexpressions


class Buffer(NamedTuple):
    dtype: DType
    length: Size
    constant: bool  # its contents are known when compiling, so a back end may rearrange them
    written: bool


class Store(NamedTuple):
    slot: int
    offset: Size
    value: Expr


@dataclass(frozen=True)
class Loops:
    """Independent points along `axes`. Reductions, and stores whose offset uses them, also run over `inner`."""

    axes: tuple[Atom, ...]
    inner: tuple[Atom, ...]


@dataclass(frozen=True)
class Contraction:
    """Matmul and convolution: `product` is the sum of `left * right` over `taps` and `depth`.

    `left` is a load that is free of `column` and evenly spaced along `depth`; its guard, the padding,
    is free of both. With taps, the spacing is 1. So it is for narrow operands, which only the CPU's rewrites
    make: bfloat16, summed in float32, and uint8 by int8, summed in int32. `right` is free of `rows`, and has
    a slot of its own if it loads a constant. A convolution's groups are its `batch`, and so are the channels of a
    depthwise one of uint8 by float32, whose `left` may be any load.
    """

    batch: tuple[Atom, ...]
    rows: tuple[Atom, ...]
    column: Atom
    taps: tuple[Atom, ...]
    depth: Atom
    left: Expr
    right: Expr
    fill: int | None = None  # what the padding of bytes reads, if not 0: their zero point
    small_sums: bool = False  # no bytes can bring a sum's magnitude to 2**25
    small_quads: bool = False  # among each 8 weights along the depth, no bytes can overflow 16 bits in either half
    coarse: bool = False  # `left` may be rounded, as `coarse_matmul` describes


@dataclass(frozen=True)
class Attention:
    """`product` is the sum over `position` of `softmax(score) * value`.

    Inside `score`, `product` is the sum over `depth` of `query * key`. The query is free of `position`;
    key and value are free of `row`. With `zero_nan_rows`, a row whose softmax is NaN gives 0.
    """

    batch: tuple[Atom, ...]
    row: Atom
    position: Atom
    depth: Atom
    column: Atom
    query: Expr
    key: Expr
    score: Expr
    value: Expr
    zero_nan_rows: bool
    narrow: bool = False  # both products may round their operands to bfloat16


@dataclass(frozen=True)
class Scan:
    """At each point of `axes`, `product` is the running sum of `term` along `along`."""

    axes: tuple[Atom, ...]
    along: Atom
    term: Expr


@dataclass(frozen=True)
class Sort:
    """At each point of `axes`, `product` is the position of the `along`-th key in stable order. NaN is largest."""

    axes: tuple[Atom, ...]
    along: Atom
    key: Expr
    descending: bool
    keep: Size | None = None  # if set, only that many of the first positions are stored


@dataclass(frozen=True)
class Scatter:
    """The one store, if `valid` holds, is combined with what its buffer has there.

    Points along `axes` never collide. Those along `ordered` may, and apply in row-major order.
    """

    axes: tuple[Atom, ...]
    ordered: tuple[Atom, ...]
    combine: str
    valid: Expr


@dataclass(frozen=True)
class Forest:
    """`product` folds the values of the leaves that a row's keys reach in each tree of a group.

    `table` and `values` are slots, laid out as `ir/ops/forests.py` describes. A walk takes about `steps`.
    """

    row: Atom
    column: Atom
    group: Atom
    output: Atom
    key: Expr
    table: int
    values: int
    trees: int
    fold: str
    steps: int


@dataclass(frozen=True)
class Routine:
    """One of `ROUTINES`, on whole operands. Only a contraction gives a `product`; the others fill their one store."""

    op: str
    slots: tuple[int, ...]
    shapes: tuple[Shape, ...]
    settings: tuple[tuple[str, Any], ...]
    row: Atom
    column: Atom
    flops: Size


class Stage(NamedTuple):
    """A convolution in a band. Its output's line y reads `reach` lines of its input, from `y * stride - above`."""

    kernel: Kernel
    slots: tuple[int | None, ...]  # the band's for each of the kernel's; None for what passes between stages
    shape: Shape  # of its output: images, lines, pixels and channels
    stride: int
    above: int
    reach: int


@dataclass(frozen=True)
class Band:
    """Convolutions that each feed the next and nothing else. The stores are those of the last one's own kernel."""

    stages: tuple[Stage, ...]


Anchor: TypeAlias = Loops | Contraction | Attention | Scan | Sort | Scatter | Forest | Routine | Band


def extent(*variables: Atom) -> Size:
    """The number of points in a loop nest."""
    return sizes.product(variable.args[0] for variable in variables)


def _flattened(part: Any) -> Iterator[Any]:
    if type(part) is tuple:
        for each in part:
            yield from _flattened(each)
    else:
        yield part


@dataclass(frozen=True, repr=False)
class Kernel:
    anchor: Anchor
    stores: tuple[Store, ...]
    buffers: tuple[Buffer, ...]

    def _parts(self) -> dict[str, Any]:
        return {field.name: getattr(self.anchor, field.name) for field in fields(self.anchor)}

    @cached_property
    def expressions(self) -> list[Expr]:
        """All that the kernel evaluates, operands first."""
        roots = [part for part in self._parts().values() if isinstance(part, Expr)]
        for store in self.stores:
            roots += [store.value, *(a.args[0] for a in sorted(sizes.leaves(store.offset)) if a.kind == "lookup")]
        return subexpressions(roots)

    @cached_property
    def loads(self) -> list[tuple[int, Size]]:
        """The slot and the offset of each."""
        if isinstance(self.anchor, Band):
            inner = ((stage.slots[slot], at) for stage in self.anchor.stages for slot, at in stage.kernel.loads)
            return [(slot, offset) for slot, offset in inner if slot is not None]
        return [(expr.tag, expr.offset) for expr in self.expressions if expr.op == "load"]

    @property
    def accesses(self) -> list[tuple[int, Size]]:
        """The same for loads and stores together."""
        last = self.anchor.stages[-1] if isinstance(self.anchor, Band) else None
        stores = [(last.slots[slot] or 0, at) for slot, at, _ in last.kernel.stores] if last else []
        return self.loads + stores + [(slot, offset) for slot, offset, _ in self.stores]

    @cached_property
    def dims(self) -> tuple[Atom, ...]:
        """The named dimensions that a launch must pass in."""
        if isinstance(self.anchor, Band):
            return tuple(sorted({atom for stage in self.anchor.stages for atom in stage.kernel.dims}))
        loops = list(_flattened(tuple(self._parts().values())))
        used = [extent(each) for each in loops if isinstance(each, Atom)] + [store.offset for store in self.stores]
        used += [each for each in loops if isinstance(each, sizes.Sym)]
        used += [size for expr in self.expressions for size in expr.sizes]
        return tuple(sorted({atom for size in used for atom in sizes.leaves(size) if atom.kind == "dim"}))

    @cached_property
    def flops(self) -> Size:
        """Arithmetic operations of the anchor, or for plain loops a rough count of all."""
        match self.anchor:
            case Contraction(batch, rows, column, taps, depth):
                return 2 * extent(*batch, *rows, column, *taps, depth)
            case Attention(batch, row, position, depth, column):
                return 2 * extent(*batch, row, position) * (extent(depth) + extent(column))
            case Loops(axes, inner) | Scatter(axes, inner):
                return extent(*axes, *inner) * sum(bool(expr.args) for expr in self.expressions)
            case Scan(axes, along) | Sort(axes, along):
                return extent(*axes, along)
            case Forest(row=row, group=group, output=output, trees=trees, steps=steps):
                return extent(row, group) * trees * (steps + extent(output))
            case Routine(flops=flops):
                return flops
            case Band(stages):
                return sum(stage.kernel.flops for stage in stages)

    @cached_property
    def digest(self) -> str:
        """Equal for kernels that can share their code, each with its own `dims`."""
        kernel = self._without_counters()
        # The text alone would not do: in it, a dimension that is called i0 looks like the loop variable.
        exact = [expr.digest for expr in kernel.expressions] + [sizes.identity(each.offset) for each in kernel.stores]
        if isinstance(self.anchor, Band):
            exact += [stage.kernel.digest for stage in self.anchor.stages]
        return sha256(f"{kernel!r}{exact}".encode()).hexdigest()

    def _without_counters(self) -> Kernel:
        """With loops' counters named by their place among `dims`, unless a size depends on one."""
        own = {each: n for n, each in enumerate(self.dims) if each.args[0].startswith(sizes.OWN_DIM_PREFIX)}
        if not own or not isinstance(self.anchor, Loops | Contraction):
            return self
        swap = Substitution({each: sizes.dim(f"{sizes.OWN_DIM_PREFIX * 2}{n}") for each, n in own.items()})
        loops = [extent(each) for each in _flattened(tuple(self._parts().values())) if isinstance(each, Atom)]
        if any(not sizes.leaves(each).isdisjoint(own) for each in (*loops, *(x.length for x in self.buffers))):
            return self
        operands: dict[str, Any] = {name: swap(part) for name, part in self._parts().items() if isinstance(part, Expr)}
        stores = tuple(Store(slot, swap.size(offset), swap(value)) for slot, offset, value in self.stores)
        return Kernel(replace(self.anchor, **operands), stores, self.buffers)

    def __repr__(self) -> str:
        if isinstance(self.anchor, Band):
            return "\n".join(
                f"Stage({slots=}, {shape=}, {stride=}, {above=}, {reach=})\n{kernel!r}"
                for kernel, slots, shape, stride, above, reach in self.anchor.stages
            )
        names = {expr.digest: f"v{number}" for number, expr in enumerate(self.expressions)}

        def show(part: Any) -> str:
            if isinstance(part, Atom):
                return f"{part.label}<{extent(part)}"
            if isinstance(part, tuple):
                return f"[{', '.join(map(show, part))}]"
            if isinstance(part, Expr):
                return names[part.digest]
            return re.sub(r"@(\w{24})", lambda match: names.get(match[1], match[0]), str(part))

        lines = [f"{type(self.anchor).__name__}({', '.join(f'{k}={show(v)}' for k, v in self._parts().items())})"]
        for slot, buffer in enumerate(self.buffers):
            role = "written" if buffer.written else "constant" if buffer.constant else "read"
            lines.append(f"  b{slot}: {buffer.dtype}[{buffer.length}] {role}")
        for expr in self.expressions:
            if expr.op == "load":
                text = f"b{expr.tag}[{show(expr.offset)}]" + (f" if {show(expr.guard)} >= 0" if expr.guard else "")
            else:
                parts = [*([] if expr.tag is None else [expr.tag]), *expr.args, *expr.sizes]
                text = f"{expr.op}({', '.join(map(show, parts))})"
            lines.append(f"  {show(expr)}: {expr.dtype} = {text}")
        lines += [f"  b{store.slot}[{show(store.offset)}] = {show(store.value)}" for store in self.stores]
        return "\n".join(lines)
