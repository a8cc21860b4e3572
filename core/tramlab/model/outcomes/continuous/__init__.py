"""The continuous outcome type: the plain model, and models with a restricted support."""

from .node import ContinuousNode

__all__ = ["ContinuousNode"]
