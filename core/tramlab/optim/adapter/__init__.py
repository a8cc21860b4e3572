"""Adapters that run torch optimizers and schedulers in tramlab's training loop."""

from . import imported, schedules  # noqa: F401  Importing them registers their adapters.
from .recipe import TorchOptimizer, disable_fusion_if_hooked
from .steppers import FusionError

__all__ = ["FusionError", "TorchOptimizer", "disable_fusion_if_hooked"]
