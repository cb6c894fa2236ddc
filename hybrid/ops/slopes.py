"""Element-wise functions whose derivatives are stated, since the tape of their formulas would be long or unsteady."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from hybrid.core import dispatch, fused, layout, tape
from hybrid.core.stops import with_own_gradient
from hybrid.ir.base.errors import AutogradError
from hybrid.ops.promotion import rounded_once
from hybrid.ops.shapes import broadcast_tensors

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

Formula: TypeAlias = "Callable[..., Tensor]"


class _Slopes(tape.Record):
    __slots__ = ("saved", "slopes")

    def __init__(self, name: str, operands: Sequence[Tensor], slopes: Sequence[Formula | None]) -> None:
        super().__init__(name, [dispatch.record_of(each) for each in operands])
        self.saved: list[tape.Saved] | None = [tape.Saved(each) for each in operands]
        self.slopes = slopes

    @property
    def freed(self) -> bool:
        return self.saved is None

    def release(self) -> None:
        self.saved = None

    def propagate(self, gradient: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        if self.saved is None:
            raise tape.freed(self.name)
        operands = [each.restore(self.name, parent) for each, parent in zip(self.saved, self.parents, strict=True)]
        parts: list[Tensor | None] = []
        for position, (slope, needed) in enumerate(zip(self.slopes, wanted, strict=True)):
            if needed and slope is None:
                raise AutogradError(f"{self.name} has no gradient for operand {position}")
            parts.append(gradient * slope(*operands) if needed and slope else None)
        return parts


def sloped(name: str, result: Tensor, operands: Sequence[Tensor], *slopes: Formula | None) -> Tensor:
    """A new result without history, given one: each slope takes the operands, and has the shape of its own."""
    if tape.grad_mode.get() and any(each.requires_grad for each in operands):
        result._record = _Slopes(name, operands, slopes)
    return result


def elementwise(name: str, formula: Formula, *slopes: Formula | None) -> Callable[..., Tensor]:
    """A function of any operands, from a formula and slopes for tensors of one shape, in float32 or float64."""
    in_one_pass = fused.fused(fused.all_axes, order=layout.elementwise)(formula)

    @with_own_gradient
    def with_slopes(*wide: Tensor) -> Tensor:
        with tape.recording(False):
            result = in_one_pass(*wide)
        return sloped(name, result, wide, *slopes)

    return partial(rounded_once, lambda *wide: with_slopes(*broadcast_tensors(*wide)))


def polynomial(x: Tensor, coefficients: Sequence[Any]) -> Tensor:
    """By Horner's rule, with the constant coefficient first."""
    total: Tensor = coefficients[-1]
    for each in coefficients[-2::-1]:
        total = total * x + each
    return total
