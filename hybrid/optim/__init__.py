"""Optimizers and learning-rate schedules."""

import sys as _sys

from hybrid.optim import lr_scheduler, swa_utils
from hybrid.optim.adagrad import Adadelta, Adafactor, Adagrad, RMSprop
from hybrid.optim.adam import Adam, Adamax, AdamW, NAdam, RAdam, SparseAdam
from hybrid.optim.lbfgs import LBFGS
from hybrid.optim.muon import Muon
from hybrid.optim.optimizer import Optimizer
from hybrid.optim.sgd import ASGD, SGD, Rprop

__all__ = [
    "ASGD", "LBFGS", "SGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Muon", "NAdam", "Optimizer",
    "RAdam", "RMSprop", "Rprop", "SparseAdam", "lr_scheduler", "swa_utils",
]  # fmt: skip

# PyTorch has a module for each, as in `from torch.optim.adamw import AdamW`.
for _kind in (ASGD, Adadelta, AdamW, Adamax, NAdam, RAdam, RMSprop, Rprop, SparseAdam):
    _path = "sparse_adam" if _kind is SparseAdam else _kind.__name__.lower()
    globals()[_path] = _sys.modules[f"{__name__}.{_path}"] = _sys.modules[_kind.__module__]
