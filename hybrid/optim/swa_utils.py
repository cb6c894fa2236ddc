"""Averages of a model's weights over training."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hybrid.core import tape
from hybrid.core.devices import DeviceLike
from hybrid.ir.base.dtypes import int64
from hybrid.nn.module import Module
from hybrid.nn.norms import _BatchNorm
from hybrid.ops.creation import zeros
from hybrid.optim.lr_base import LRScheduler, cosine, per_group, require
from hybrid.optim.optimizer import Optimizer
from hybrid.tensors import Tensor

__all__ = [
    "SWALR", "AveragedModel", "get_ema_avg_fn", "get_ema_multi_avg_fn", "get_swa_avg_fn", "get_swa_multi_avg_fn",
    "update_bn",
]  # fmt: skip

_Average = Callable[[Tensor, Tensor, Any], Tensor]
_AverageInPlace = Callable[[Sequence[Tensor], Sequence[Tensor], Any], None]


def _equal_mean(mean: Tensor, new: Tensor, count: Any) -> Tensor:
    result: Tensor = mean + (new - mean) / (count + 1)
    return result


def _fading_mean(decay: float, mean: Tensor, new: Tensor, count: Any) -> Tensor:
    return mean * decay + new * (1 - decay)


def _each(average: _Average, means: Sequence[Tensor], news: Sequence[Tensor], count: Any) -> None:
    with tape.recording(False):
        for mean, new in zip(means, news, strict=True):
            mean.copy_(average(mean, new, count))


def get_swa_avg_fn() -> _Average:
    """The `avg_fn` in which all updates weigh the same."""
    return _equal_mean


def get_ema_avg_fn(decay: float = 0.999) -> _Average:
    """The `avg_fn` in which older updates fade."""
    require(0 <= decay <= 1, "a decay from 0 to 1", decay)
    return functools.partial(_fading_mean, decay)


def get_swa_multi_avg_fn() -> _AverageInPlace:
    """`get_swa_avg_fn` as a `multi_avg_fn`."""
    return functools.partial(_each, _equal_mean)


def get_ema_multi_avg_fn(decay: float = 0.999) -> _AverageInPlace:
    """`get_ema_avg_fn` as a `multi_avg_fn`."""
    return functools.partial(_each, get_ema_avg_fn(decay))


class AveragedModel(Module):
    """A copy of a model whose weights are the average of those that `update_parameters` has seen."""

    def __init__(
        self,
        model: Module,
        device: DeviceLike = None,
        avg_fn: _Average | None = None,
        multi_avg_fn: _AverageInPlace | None = None,
        use_buffers: bool = False,
    ) -> None:
        require(avg_fn is None or multi_avg_fn is None, "avg_fn or multi_avg_fn", "both")
        self.module = copy.deepcopy(model) if device is None else copy.deepcopy(model).to(device)
        self.register_buffer("n_averaged", zeros((), dtype=int64, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **options: Any) -> Any:
        return self.module(*args, **options)

    def update_parameters(self, model: Module) -> None:
        """Takes in the model's present weights. Buffers are averaged with `use_buffers`, and else copied."""
        ours, theirs = ([x.detach() for x in (*each.parameters(), *each.buffers())] for each in (self.module, model))
        theirs = [new.to(own.device) for own, new in zip(ours, theirs, strict=True)]
        count = 0 if not self.n_averaged else len(ours) if self.use_buffers else len(list(model.parameters()))
        if count:
            average = self.multi_avg_fn or functools.partial(_each, self.avg_fn or _equal_mean)
            average(ours[:count], theirs[:count], self.n_averaged.to(ours[0].device))
        for own, new in zip(ours[count:], theirs[count:], strict=True):
            own.copy_(new)
        self.n_averaged.add_(1)


def update_bn(loader: Iterable[Any], model: Module, device: DeviceLike = None) -> None:
    """Makes each batch norm's statistics the plain average over the loader's batches."""
    momenta = [(each, each.momentum) for each in model.modules() if isinstance(each, _BatchNorm)]
    if not momenta:
        return
    for norm, _ in momenta:
        norm.reset_running_stats()
        norm.momentum = None
    was_training = model.training
    model.train()
    try:
        with tape.recording(False):
            for batch in loader:
                input = batch[0] if isinstance(batch, list | tuple) else batch
                model(input if device is None else input.to(device))
    finally:
        for norm, momentum in momenta:
            norm.momentum = momentum
        model.train(was_training)


class SWALR(LRScheduler):
    """Takes the rates to `swa_lr` over `anneal_epochs`, and keeps them there."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: float | Sequence[float],
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        require(anneal_strategy in ("cos", "linear"), "the anneal_strategy 'cos' or 'linear'", anneal_strategy)
        require(anneal_epochs >= 0, "anneal_epochs >= 0", anneal_epochs)
        for group, rate in zip(optimizer.param_groups, per_group(optimizer, "swa_lr", swa_lr), strict=True):
            group["swa_lr"] = rate
        self.anneal_epochs, self._anneal_strategy = anneal_epochs, anneal_strategy
        super().__init__(optimizer, last_epoch)

    def __left(self, step: int) -> float:
        progress = min(max(step / self.anneal_epochs, 0), 1) if self.anneal_epochs else 1
        return cosine(progress) if self._anneal_strategy == "cos" else 1 - progress

    def get_lr(self) -> list[float]:
        now, before = self.__left(self._step_count - 1), self.__left(self._step_count - 2)
        kept = now / before if before else 0
        return [group["swa_lr"] + (group["lr"] - group["swa_lr"]) * kept for group in self.optimizer.param_groups]
