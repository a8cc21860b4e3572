"""Comparison of candidate warps by the likelihood of a node's values given its parents.

A column's skew may come from a parent while its noise is additive. A warp that linearizes the
marginal distribution then bends the parent's effect, and the transform cannot undo that beyond its
range. As in the Box-Cox method, each candidate's warped values are regressed on the parents, and
scored by their profile likelihood, including the Jacobian.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from ...terms import TermRole
from .support import Support
from .warps import Warp, apply_warps

_MAX_SAMPLE_ROWS = 1500
_TAIL_ROWS = 100  # A subsample has all of these outermost rows of each tail, which may be outliers.
_MAX_LEVELS = 100  # Only the rows of this many most frequent levels of a parent are used.
_MIN_ROWS_PER_FEATURE = 3
_MAX_KNOTS = 12
_ROWS_PER_KNOT = 30
_MIN_ROWS_BEYOND_KNOT = 3
_RIDGE = 1e-10  # For features with unit norm. It only resolves collinearity.

_HUBER_STEPS = 3
_HUBER_THRESHOLD = 1.5  # In mean absolute residuals.
_LOGISTIC_MEAN_DISTANCE = math.log(4)  # The mean absolute value of a standard logistic variable.

# A candidate replaces a preferred one if it gains this log-likelihood, in total plus for each row.
_MIN_TOTAL_GAIN = 5.0
_MIN_ROW_GAIN = 0.01


class ParentRegression(NamedTuple):
    """A weighted sample of a node's values that have no point mass, and their parents' features."""

    values: np.ndarray
    weights: np.ndarray  # They sum to 1.
    features: np.ndarray  # Of shape (feature_count, row_count).
    is_whole: bool

    @classmethod
    def from_columns(
        cls,
        values: np.ndarray,
        support: Support,
        parents: Mapping[str, str],
        columns: Mapping[str, np.ndarray],
    ) -> Self | None:
        """Return the regression of `values` on the `parents` in `columns`, or None if too small.

        `parents` maps names to edges. A column of integers holds level indices.
        """
        is_interior = (values > support.low) & (values < support.high)
        for atom in support.atoms:
            is_interior &= values != atom
        rows = np.flatnonzero(is_interior)
        for name in parents:
            if columns[name].dtype.kind != "f" and columns[name].max() >= _MAX_LEVELS:
                levels = columns[name][rows]
                frequent_levels = np.argsort(-np.bincount(levels), kind="stable")[:_MAX_LEVELS]
                rows = rows[np.isin(levels, frequent_levels)]
        if len(rows) < _MIN_ROWS_PER_FEATURE * (1 + len(parents)):
            return None
        indices, weights = _select_sample(values[rows])
        rows = rows[indices]
        blocks = [_make_features(columns[name][rows], edge) for name, edge in parents.items()]
        features = np.concatenate([np.ones((1, len(rows))), *blocks])
        if len(rows) < _MIN_ROWS_PER_FEATURE * len(features):
            return None
        return cls(values[rows], weights, features, support.whole)

    def select_candidate(self, candidates: Sequence[tuple[Warp, ...]]) -> tuple[Warp, ...]:
        """Return the first of `candidates` whose likelihood is not clearly below the maximum.

        A gain over the first candidate that also appears without the parents is subtracted. It
        reflects the marginal shape, which the transform fits under any candidate.
        """
        warped, log_slopes = map(np.array, zip(*map(self._apply_candidate, candidates)))
        median_index = self.values.argpartition(len(self.values) // 2)[len(self.values) // 2]
        centred = warped - warped[:, median_index, None]
        residuals = np.array((centred, self._compute_residuals(centred)))
        marginal, conditional = log_slopes @ self.weights + self._compute_log_likelihoods(residuals)
        scores = conditional - np.maximum(marginal, marginal[0])
        min_gain = _MIN_ROW_GAIN + _MIN_TOTAL_GAIN / len(self.values)
        return candidates[(scores >= scores.max() - min_gain).argmax()]

    def _apply_candidate(self, warps: tuple[Warp, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Return the values after `warps`, and the logarithm of the slope at each."""
        if self.is_whole:
            lower, upper = apply_warps(warps, self.values + np.array([[-0.5], [0.5]]))
            return (lower + upper) / 2, np.log(upper - lower)
        x, log_slopes = self.values, np.zeros(len(self.values))
        for warp in warps:
            log_slopes += warp.compute_log_slope(x)
            x = warp(x)
        return x, log_slopes

    def _compute_residuals(self, targets: np.ndarray) -> np.ndarray:
        """Return the residuals of a regression of each row of `targets` on the features.

        Huber steps approximate a logistic fit, so that all targets share one matrix inverse.
        """
        norms = np.sqrt(np.square(self.features) @ self.weights)
        features = self.features / np.where(norms > 0, norms, 1)[:, None]
        weighted = features * self.weights
        inverse = np.linalg.inv(weighted @ features.T + _RIDGE * np.eye(len(features)))
        residuals = targets - targets @ weighted.T @ inverse @ features
        for _ in range(_HUBER_STEPS):
            limits = _HUBER_THRESHOLD * (np.abs(residuals) @ self.weights)[:, None]
            residuals -= residuals.clip(-limits, limits) @ weighted.T @ inverse @ features
        return residuals

    def _compute_log_likelihoods(self, residuals: np.ndarray) -> np.ndarray:
        """Return the mean logistic log-density of `residuals` along their last axis.

        The scale is estimated from their mean absolute value.
        """
        z = np.abs(residuals)
        scales = np.maximum(z @ self.weights / _LOGISTIC_MEAN_DISTANCE, np.finfo(float).tiny)
        z /= scales[..., None]
        return -(z + 2 * np.log1p(np.exp(-z))) @ self.weights - np.log(scales)


def _select_sample(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of a sample of `values`, stratified by rank, and weights that sum to 1."""
    row_count = len(values)
    if row_count <= _MAX_SAMPLE_ROWS:
        return np.arange(row_count), np.full(row_count, 1 / row_count)
    low, high = np.partition(values, (_TAIL_ROWS, -1 - _TAIL_ROWS))[[_TAIL_ROWS, -1 - _TAIL_ROWS]]
    is_tail = (values < low) | (values > high)
    tail, central = np.flatnonzero(is_tail), np.flatnonzero(~is_tail)
    central_count = _MAX_SAMPLE_ROWS - len(tail)
    # A fixed stride could skip a level of a periodic parent.
    sample = np.random.default_rng(0).choice(central, central_count, replace=False)
    weights = np.repeat([1, len(central) / central_count], [len(tail), central_count])
    return np.concatenate((tail, sample)), weights / row_count


def _make_features(column: np.ndarray, edge: str) -> np.ndarray:
    """Return the features of a parent's `column` on `edge`, of shape (feature_count, row_count).

    Levels give indicators, a linear shift gives the centred column, and a network gives ramps
    between quantiles that are evenly spaced in logits.
    """
    if column.dtype.kind != "f":
        return column == np.flatnonzero(np.bincount(column))[1:, None]
    if edge == TermRole.LINEAR_SHIFT:
        return (column - column.mean())[None]
    row_count = len(column)
    extent = math.log(row_count / _MIN_ROWS_BEYOND_KNOT)
    logits = np.linspace(extent, -extent, min(_MAX_KNOTS, 2 + row_count // _ROWS_PER_KNOT))
    ranks = (row_count / (1 + np.exp(logits))).astype(int)
    knots = np.unique(np.sort(column)[[0, *ranks, -1]])[:, None]
    return column.clip(knots[:-1], knots[1:]) - knots[:-1]
