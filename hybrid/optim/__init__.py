"""Optimizers and learning-rate schedules."""

import sys as _sys

from hybrid.optim import lr_scheduler, swa_utils
from hybrid.optim.adaptive import Adadelta, Adagrad, Adamax, RAdam, Rprop
from hybrid.optim.lbfgs import LBFGS
from hybrid.optim.optimizer import Optimizer
from hybrid.optim.rules import SGD, Adam, AdamW, RMSprop
from hybrid.optim.stepwise import ASGD, Adafactor, Muon, NAdam, SparseAdam

__all__ = [
    "ASGD", "LBFGS", "SGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Muon", "NAdam", "Optimizer",
    "RAdam", "RMSprop", "Rprop", "SparseAdam", "lr_scheduler", "swa_utils",
]  # fmt: skip

# PyTorch has a module for each, as in `from torch.optim.adamw import AdamW`.
for _kind in (ASGD, SGD, Adadelta, Adagrad, Adam, AdamW, Adamax, NAdam, RAdam, RMSprop, Rprop, SparseAdam):
    _path = "sparse_adam" if _kind is SparseAdam else _kind.__name__.lower()
    globals()[_path] = _sys.modules[f"{__name__}.{_path}"] = _sys.modules[_kind.__module__]
