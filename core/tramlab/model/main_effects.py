"""A node's main effects: one fixed function of each network parent, added beside the networks.

A convex fit sets them. The networks then learn only what the additive model leaves, so that early
stopping shrinks a node toward its additive fit, and not toward its marginal distribution.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..data.columns import Columns
from ..data.scaling import ColumnScale


@dataclass(frozen=True, eq=False)
class MainEffect:
    """A piecewise-linear function of a numeric parent, or a table by level. Fields are file keys.

    `knots` ascend, on the scale of `ColumnScale.compress`, and the function is constant beyond
    them. They are None for a parent with levels. `values` has the shape (output_count, knot_count)
    or (output_count, level_count).

    A parent's effect has one output, which adds to the shift. For a `ci` parent of a node with
    levels, `logits` is a second function with one output for each of the node's levels. The softmax
    of the parents' sum gives cutpoints, to whose `theta` the intercept networks add.
    """

    knots: np.ndarray | None
    values: np.ndarray
    logits: MainEffect | None = None

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Rebuild an effect from its stored fields."""
        knots, logits = state["knots"], state.get("logits")
        return cls(
            knots and np.array(knots), np.array(state["values"]), logits and cls.from_state(logits)
        )

    def evaluate(self, scale: ColumnScale, column: np.ndarray) -> np.ndarray:
        """Return the effect at the parent's `column`, of shape (output_count, row_count)."""
        if self.knots is None:
            return self.values.take(column, 1)
        inputs = scale.compress(column)
        if len(self.values) == 1:
            return np.interp(inputs, self.knots, self.values[0])[None]
        return self.values @ compute_interpolation_weights(self.knots, inputs)


def compute_interpolation_weights(knots: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Return the weight of each of `knots` at `inputs`, of shape (knot_count, row_count)."""
    return np.array([np.interp(inputs, knots, unit) for unit in np.eye(len(knots))])


type MainEffects = Mapping[str, MainEffect]  # By parent.


def sum_main_effects(
    effects: MainEffects,
    scales: Mapping[str, ColumnScale],
    parents: Iterable[str],
    columns: Columns,
    row_slice: slice = slice(None),
) -> np.ndarray:
    """Return the sum of the effects of `parents`, as float64 of shape (output_count, row_count)."""
    parts = (effects[name].evaluate(scales[name], columns[name][row_slice]) for name in parents)
    total = next(parts)
    for part in parts:
        total += part
    return total
