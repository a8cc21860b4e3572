"""Knot placement for a piecewise-linear curve."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

# A value's position mixes its quantile with its fraction of the range. The range has this weight,
# so that a long, sparse tail gets knots too.
_RANGE_WEIGHT = 0.3


@dataclass(frozen=True, eq=False)
class KnotGrid:
    """The knots on the single input of a network. Each is a distinct interior value of it."""

    input_index: int  # Among the inputs of all networks.
    max_knots: int
    values: np.ndarray  # The input's distinct values, in ascending order.
    positions: np.ndarray  # Of each value, in [0, 1].
    edges: np.ndarray  # Indices into `values` of the minimum, the knots and the maximum.

    @classmethod
    def from_inputs(
        cls, input_index: int, inputs: np.ndarray, max_knots: int, knot_count: int
    ) -> Self:
        """Create up to `min(knot_count, max_knots)` knots at evenly spaced positions.

        `inputs`, of shape (row_count,), holds the values of the input at `input_index`.
        """
        values, counts = np.unique(inputs, return_counts=True)
        quantiles = _normalize_range(counts.cumsum() - counts / 2)
        positions = _RANGE_WEIGHT * _normalize_range(values) + (1 - _RANGE_WEIGHT) * quantiles
        grid = cls(input_index, max_knots, values, positions, edges=np.array([0, len(values) - 1]))
        return grid._insert_knots(np.linspace(0, 1, min(knot_count, max_knots) + 2)[1:-1])

    def _insert_knots(self, positions: np.ndarray) -> Self:
        """Return a copy with a knot at the value nearest to each of `positions`."""
        indices = np.interp(positions, self.positions, np.arange(len(self.positions)))
        return replace(self, edges=np.union1d(self.edges, indices.round().astype(int)))

    @cached_property
    def knots(self) -> np.ndarray:
        """The input values at which the curve's slope changes."""
        return self.values[self.edges[1:-1]]

    @cached_property
    def signs(self) -> np.ndarray:
        """Each hinge's sign. It opens toward the nearer end, so rounding errors do not add up."""
        return np.where(self.positions[self.edges[1:-1]] < 0.5, -1.0, 1.0)

    @cached_property
    def hinge_scales(self) -> np.ndarray:
        """Each hinge weight's relative prior scale, if the slope by position is a random walk."""
        positions, values = self.positions[self.edges], self.values[self.edges]
        return (positions[2:] - positions[:-2]) ** 1.5 / (values[2:] - values[:-2])

    def split_segments(self, priorities: np.ndarray) -> Self:
        """Return a copy with a new knot in each segment whose entry in `priorities` is positive.

        If `max_knots` does not allow all, the highest priorities win. If none, return `self`.
        """
        has_interior_value = np.diff(self.edges) > 1
        candidates = np.flatnonzero((priorities > 0) & has_interior_value)
        order = np.argsort(-priorities[candidates], stable=True)
        segments = candidates[order][: self.max_knots - len(self.knots)]
        if not len(segments):
            return self
        positions = self.positions[self.edges]
        return self._insert_knots((positions[segments] + positions[segments + 1]) / 2)


def _normalize_range(sorted_values: np.ndarray) -> np.ndarray:
    """Map ascending `sorted_values` linearly onto [0, 1], or to 0 if they are all equal."""
    return (sorted_values - sorted_values[0]) / (sorted_values[-1] - sorted_values[0] or 1)
