"""Transforms: maps without weights from an outcome and coefficients to the inputs of a head."""

from .affine import Affine
from .base import Transform
from .bernstein import Bernstein
from .cutpoints import Cutpoints
from .intervals import Intervals
from .spline import Spline

__all__ = ["Affine", "Bernstein", "Cutpoints", "Intervals", "Spline", "Transform"]
