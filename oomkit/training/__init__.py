"""The base of every case's LightningModule, and what it optimizes with."""

from oomkit.training.optim import Schedule, SplitOptimizer
from oomkit.training.records import Records
from oomkit.training.task import Task

__all__ = ["Records", "Schedule", "SplitOptimizer", "Task"]
