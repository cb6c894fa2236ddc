"""Reshapes the loops of a plain kernel so that its offsets are simple and its innermost loop is long."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise

from hybrid.ir.base.sizes import Atom, Size, as_atom, atoms, of_atom, stride_of, var
from hybrid.ir.kernel.expressions import Substitution
from hybrid.ir.kernel.kernels import Kernel, Loops, Store, extent


def refine(kernel: Kernel) -> Kernel:
    while isinstance(loops := kernel.anchor, Loops):
        used = [store.offset for store in kernel.stores] + [size for each in kernel.expressions for size in each.sizes]
        change = _split(used) or _merge(loops, used) or _reverse(loops, used)
        if change is None:
            break
        swap = Substitution(change)
        stores = tuple(Store(slot, swap.size(offset), swap(value)) for slot, offset, value in kernel.stores)
        kernel = Kernel(Loops(swap.loops(loops.axes), swap.loops(loops.inner)), stores, kernel.buffers)
    return kernel


def _split(used: list[Size]) -> Mapping[Atom, Size] | None:
    """A variable that is divided by a factor of its extent becomes two."""
    for atom in (atom for size in used for atom in atoms(size) if atom.kind == "//"):
        variable, divisor = as_atom(atom.args[0]), atom.args[1]
        if variable and variable.kind == "var" and isinstance(divisor, int) and extent(variable) % divisor == 0:
            outer, inner = var(f"{variable.label}a", extent(variable) // divisor), var(f"{variable.label}b", divisor)
            return {variable: of_atom(outer) * divisor + of_atom(inner)}
    return None


def _merge(loops: Loops, used: list[Size]) -> Mapping[Atom, Size] | None:
    """Neighbouring loops that every offset walks as one become one."""
    for outer, inner in (*pairwise(loops.axes), *pairwise(loops.inner)):
        strides = [(stride_of(size, outer), stride_of(size, inner)) for size in used]
        if all(fine is not None and coarse == fine * extent(inner) for coarse, fine in strides):
            return {outer: 0, inner: of_atom(var(inner.label, extent(outer, inner)))}
    return None


def _reverse(loops: Loops, used: list[Size]) -> Mapping[Atom, Size] | None:
    """An outer loop that walks neighbours only backwards, as over a mirrored kernel's taps, turns round."""
    for axis in loops.axes[:-1]:
        strides = [stride_of(size, axis) for size in used]
        if isinstance(extent(axis), int) and -1 in strides and 1 not in strides and None not in strides:
            return {axis: extent(axis) - 1 - of_atom(axis)}
    return None
