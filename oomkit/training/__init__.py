"""The base of every case's LightningModule, and what it optimizes with."""

from oomkit.training.optim import Schedule, SplitOptimizer
from oomkit.training.task import Task

__all__ = ["Schedule", "SplitOptimizer", "Task"]
