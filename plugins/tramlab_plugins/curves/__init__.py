"""A ReLU network with one input is a piecewise-linear curve, whose NLL is convex for fixed knots.

The curve is a linear term plus one hinge `relu(sign * (x - knot))` per knot.
"""

from .recipe import Curves

__all__ = ["Curves"]
