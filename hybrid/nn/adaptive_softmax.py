"""A softmax over many classes, in which the rare ones share clusters."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from hybrid.core import dispatch, tape
from hybrid.core.devices import DeviceLike
from hybrid.ir.base.dtypes import DType
from hybrid.ir.base.errors import ArgumentError
from hybrid.nn.containers import ModuleList, Sequential
from hybrid.nn.dense import Linear
from hybrid.nn.module import Module
from hybrid.ops.shapes import cat, require_shape
from hybrid.tensors import Tensor


class _Likelihoods(NamedTuple):
    output: Tensor
    loss: Tensor


class AdaptiveLogSoftmaxWithLoss(Module):
    """Classes come commonest first, and `cutoffs` splits them. Each later cluster sees fewer features."""

    def __init__(
        self,
        in_features: int,
        n_classes: int,
        cutoffs: Sequence[int],
        div_value: float = 4.0,
        head_bias: bool = False,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        self.in_features, self.n_classes, self.cutoffs = in_features, n_classes, [*cutoffs, n_classes]
        if not cutoffs or any(low >= high for low, high in itertools.pairwise([0, *self.cutoffs])):
            raise ArgumentError(f"cutoffs: expected rising numbers from 1 to {n_classes - 1}, got {list(cutoffs)}")
        self.div_value, self.head_bias = div_value, head_bias
        self.shortlist_size, self.n_clusters = cutoffs[0], len(cutoffs)
        self.head, self.tail = Linear(in_features, cutoffs[0] + len(cutoffs), head_bias, device, dtype), ModuleList()
        for number, (low, high) in enumerate(itertools.pairwise(self.cutoffs), 1):
            widths = in_features, int(in_features // div_value**number), high - low
            self.tail.append(Sequential(*(Linear(a, b, False, device, dtype) for a, b in itertools.pairwise(widths))))

    def forward(self, input_: Tensor, target_: Tensor) -> _Likelihoods:
        """Each target's log-probability, and the negative of their mean."""
        require_shape("AdaptiveLogSoftmaxWithLoss: the target", target_, input_.shape[:-1][:1])
        rows, target = input_.reshape(-1, self.in_features), target_.reshape(-1)
        known = (target >= 0) & (target < self.n_classes)
        column = target = dispatch.checked(target, known, f"expected targets from 0 to {self.n_classes - 1}")
        output = rows.new_zeros(target.shape)
        for number, (low, high) in enumerate(itertools.pairwise(self.cutoffs)):
            inside = (target >= low) & (target < high)
            column, (members,) = column.masked_fill(inside, self.shortlist_size + number), inside.nonzero(as_tuple=True)
            if not tape.grad_mode.get() or members.numel():  # an unused cluster gets no gradient
                logs = self.tail[number](rows[members]).log_softmax(1)
                output = output.scatter(0, members, logs.gather(1, target[members].unsqueeze(1) - low).squeeze(1))
        output = output + self.head(rows).log_softmax(1).gather(1, column.unsqueeze(1)).squeeze(1)
        return _Likelihoods(output.view_as(target_), -output.mean())

    def log_prob(self, input: Tensor) -> Tensor:
        """The log-probability of every class."""
        common, *clusters = self.head(input).log_softmax(-1).split([self.shortlist_size, *[1] * self.n_clusters], -1)
        rare = (tail(input).log_softmax(-1) + share for tail, share in zip(self.tail, clusters, strict=True))
        return cat([common, *rare], -1)

    def predict(self, input: Tensor) -> Any:
        """The likeliest class."""
        return self.log_prob(input).argmax(-1)
