"""A causal query with its true value and a fitted model's estimate."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from tramlab import TramlabError

type QueryKind = Literal["scalar", "curve", "density", "pmf"]


@dataclass(frozen=True, eq=False)
class CausalQuery:
    """A causal quantity, with its true value and a fitted model's estimate.

    Parameters
    ----------
    name
        The query's name in tables and figures, which is unique within a workload.
    truth
        The true value, from the generating equations: a number, or one for each `grid` point.
    estimate
        The model's value, of the shape of `truth`.
    kind
        Selects the error and the figure. The error of a "scalar" is the absolute difference, that
        of a "curve" the largest one, and that of a "density" or "pmf" the total variation distance.
    grid
        The increasing arguments of a curve or a density, or the level indices of a pmf. None for a
        scalar. A density's grid should cover its mass.
    x_label, y_label
        The axis labels of the figure.

    Raises
    ------
    TramlabError
        If `kind` is unknown, the shapes disagree, or `truth` or `grid` is not finite.
    """

    name: str
    _: KW_ONLY
    truth: ArrayLike
    estimate: ArrayLike
    kind: QueryKind = "scalar"
    grid: ArrayLike | None = None
    x_label: str = ""
    y_label: str = ""

    def __post_init__(self) -> None:
        kinds = get_args(QueryKind.__value__)
        if self.kind not in kinds:
            raise self._make_error(f"kind must be one of {kinds}, got {self.kind!r}")
        if self.kind != "scalar":
            self._validate_grid()
        elif self.grid is not None:
            raise self._make_error(f"kind='scalar' takes no grid. Set kind to one of {kinds[1:]}")
        shape = () if self.grid is None else np.shape(self.grid)
        for parameter, value in (("truth", self.truth), ("estimate", self.estimate)):
            if np.shape(value) != shape:
                raise self._make_error(
                    f"{parameter} must have shape {shape} for kind={self.kind!r}, "
                    f"got {np.shape(value)}"
                )
        if not np.isfinite(np.asarray(self.truth, float)).all():
            raise self._make_error(f"truth must be finite, got {self.truth!r}")

    def _validate_grid(self) -> None:
        """Raise `TramlabError` unless `grid` has at least two finite, increasing numbers."""
        grid = np.asarray(self.grid)
        is_vector = grid.dtype.kind in "iuf" and grid.ndim == 1 and len(grid) > 1
        if not (is_vector and np.isfinite(grid).all() and (grid[1:] > grid[:-1]).all()):
            raise self._make_error(
                f"kind={self.kind!r} needs a grid of at least 2 finite, increasing numbers, "
                f"got {self.grid!r}"
            )

    def _make_error(self, problem: str) -> TramlabError:
        """Return an error that names this query and its `problem`."""
        return TramlabError(f"Causal query {self.name!r}: {problem}.")

    def compute_error(self) -> float:
        """Return the error that `kind` selects. It is not finite if `estimate` is not."""
        differences = np.abs(np.asarray(self.estimate, float) - np.asarray(self.truth, float))
        if self.kind == "density":
            return float(np.trapezoid(differences, np.asarray(self.grid, float)) / 2)
        return float(differences.sum() / 2 if self.kind == "pmf" else differences.max())
