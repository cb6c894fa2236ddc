"""Optimizers and learning-rate schedules."""

from hybrid.optim import lr_scheduler
from hybrid.optim.optimizer import Optimizer
from hybrid.optim.rules import SGD, Adam, AdamW, RMSprop

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]
