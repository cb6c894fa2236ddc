"""`fit`: a training loop, for those who want none of their own."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

from hybrid import optim
from hybrid.compiler.steps.jit import jit as compile_step
from hybrid.core import tape
from hybrid.ir.base.errors import ArgumentError
from hybrid.nn import Module
from hybrid.ops.creation import as_tensor
from hybrid.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from hybrid.runtime.base.files import PathLike
from hybrid.tensors import Tensor
from hybrid.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

Measure = Callable[[Any, Tensor], Tensor]


class History(dict[str, list[float]]):
    """Each measure's mean in each epoch: "loss", the metrics, and the same with `val_` in front."""

    best_epoch: int | None = None  # with the lowest validation loss, counting from 0

    def plot(self, path: PathLike | None = None) -> Any:
        """A matplotlib figure with a panel for each measure. It is saved to `path` if there is one."""
        from matplotlib import pyplot

        names = [name for name in self if not name.startswith("val_")]
        figure, panels = pyplot.subplots(1, len(names), figsize=(5 * len(names), 3.5), squeeze=False, layout="tight")
        for panel, name in zip(panels[0], names, strict=True):
            for label, key in (("training", name), ("validation", f"val_{name}")):
                if key in self:
                    panel.plot(range(1, len(self[key]) + 1), self[key], marker=".", label=label)
            panel.set(xlabel="epoch", ylabel=name)
            panel.legend()
        if path is not None:
            figure.savefig(path)
        return figure


def _loader(data: Any, model: Module, batch_size: int, shuffle: bool) -> Iterable[Any]:
    if isinstance(data, tuple):
        dtype = next(model.parameters()).dtype
        data = TensorDataset(*(x.to(dtype) if x.is_floating_point() else x for x in map(as_tensor, data)))
    if isinstance(data, Dataset):
        return DataLoader(data, batch_size, shuffle and not isinstance(data, IterableDataset))
    if isinstance(data, Iterator | Tensor) or not isinstance(data, Iterable):
        raise ArgumentError(
            f"expected a tuple (inputs, targets), a data set, or batches that can be read in every epoch; "
            f"got {type(data).__name__}"
        )
    return data


def _epoch(step: Callable[..., dict[str, Tensor]], batches: Iterable[Any], model: Module) -> dict[str, float]:
    """Each measure's mean over the samples."""
    totals: dict[str, float] = {}
    samples, device = 0, next(model.parameters()).device
    for batch in batches:
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            raise ArgumentError(f"expected each batch as (inputs..., targets), got {type(batch).__name__}")
        for name, value in step(*(as_tensor(each, device=device) for each in batch)).items():
            totals[name] = totals.get(name, 0.0) + float(value) * len(batch[-1])
        samples += len(batch[-1])
    if not samples:
        raise ArgumentError("expected at least one sample, got none")
    return {name: total / samples for name, total in totals.items()}


def fit(
    model: Module,
    data: Any,
    loss: Measure,
    optimizer: optim.Optimizer | None = None,
    *,
    epochs: int = 10,
    batch_size: int = 32,
    validation: Any = None,
    metrics: Mapping[str, Measure] | None = None,
    scheduler: LRScheduler | None = None,
    patience: int | None = None,
    jit: bool = False,
    progress: bool = True,
) -> History:
    """Trains `model`, with Adam unless there is an optimizer, and leaves it in eval mode.

    `data` and `validation` are tuples `(inputs..., targets)`, data sets, or loaders with batches of their own.
    The loss and each metric take `(output, target)` and give a batch's mean. With `patience`, training stops
    after that many epochs without a lower validation loss, and the best epoch's weights are put back.

    >>> x = hy.randn(32, 2)
    >>> history = hy.fit(nn.Linear(2, 1), (x, x[:, :1]), nn.MSELoss(), epochs=3, progress=False)
    >>> len(history["loss"])
    3
    """
    from rich.progress import Progress

    if epochs < 1 or (patience is not None and (patience < 1 or validation is None)):
        raise ArgumentError(f"expected epochs >= 1, and validation data for a patience >= 1: {epochs=}, {patience=}")
    if reserved := [name for name in metrics or () if name == "loss" or name.startswith("val_")]:
        raise ArgumentError(f"a metric cannot be called {reserved[0]!r}")
    updater, measures = optimizer or optim.Adam(model.parameters()), {"loss": loss, **(metrics or {})}
    if scheduler is not None and scheduler.optimizer is not updater:
        raise ArgumentError("the scheduler belongs to another optimizer; pass that one too")
    batches = _loader(data, model, batch_size, shuffle=True)
    held_out = None if validation is None else _loader(validation, model, batch_size, shuffle=False)

    def measure(*batch: Tensor) -> dict[str, Tensor]:
        output = model(*batch[:-1])
        return {name: function(output, batch[-1]) for name, function in measures.items()}

    def train(*batch: Tensor) -> dict[str, Tensor]:
        updater.zero_grad()
        values = measure(*batch)
        values["loss"].backward()
        updater.step()
        return values

    step = compile_step(train) if jit else train
    history, lowest, best_state = History(), math.inf, None
    with Progress(disable=not progress) as bar:
        counted = isinstance(batches, Sized) and not isinstance(getattr(batches, "dataset", None), IterableDataset)
        task = bar.add_task("epoch 1", total=len(batches) * epochs if counted else None)  # type: ignore[arg-type]

        def ticking() -> Iterator[Any]:
            for batch in batches:
                yield batch
                bar.advance(task)

        for epoch in range(epochs):
            with tape.recording(True):
                means = _epoch(step, ticking(), model.train())
            model.eval()
            if held_out is not None:
                with tape.recording(False):
                    means |= {f"val_{name}": value for name, value in _epoch(measure, held_out, model).items()}
            for name, value in means.items():
                history.setdefault(name, []).append(value)
            bar.update(task, description=f"epoch {epoch + 1}  " + "  ".join(f"{k} {v:.4g}" for k, v in means.items()))
            if isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step(means.get("val_loss", means["loss"]))
            elif scheduler is not None:
                scheduler.step()
            if means.get("val_loss", math.inf) < lowest:
                lowest, history.best_epoch = means["val_loss"], epoch
                best_state = copy.deepcopy(model.state_dict()) if patience else None
            elif patience and epoch - (history.best_epoch or 0) >= patience:
                break
    if best_state is not None:
        model.load_state_dict(best_state)
    return history
