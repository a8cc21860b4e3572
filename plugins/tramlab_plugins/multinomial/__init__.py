"""A penalized multinomial logit, as the main effects of a node with levels."""

from .recipe import Multinomial

__all__ = ["Multinomial"]
