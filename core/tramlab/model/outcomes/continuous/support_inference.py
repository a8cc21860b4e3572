"""Inference of a column's support from its sorted training values.

The plain model is kept unless there is evidence against it: ties that would bias a weight,
probability on impossible values, or a shape that its transform cannot follow.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from ....data.scaling import compute_central_range, compute_quantile
from .rounding import Precision
from .support import Support, SupportSpec

# A point mass holds at least this fraction of the rows. A smaller one barely changes a weight.
_MIN_MASS_FRACTION = 0.025

# It also needs this many rows, at an end of the data or in the interior, to be significant,
_MIN_BOUNDARY_MASS_ROWS = 5
MIN_INTERIOR_MASS_ROWS = 15

# and this many times the mean count of its nearest values.
_MIN_NEIGHBOUR_RATIO = 4
_NEIGHBOUR_COUNT = 3

# A value with this fraction of the rows biases a weight, even if its neighbours are as frequent.
_MIN_TIED_FRACTION = 0.1
_MIN_TIED_ROWS = 10
# So few distinct values are also too coarse, given two rows each on average.
_MAX_COARSE_VALUES = 10

# An end of the data is a bound if extrapolating the counts puts this many rows just beyond it.
_MIN_TRUNCATED_ROWS = 10

# The fraction of samples that the plain model may put beyond 0 (or 1, for a proportion). The limit
# for integers is higher, so that weak evidence does not turn ages in years into counts.
_MAX_LEAKAGE = 2e-4
_MAX_INTEGER_LEAKAGE = 1e-3
_LOGITS_FROM_5_TO_15_PERCENT = 1.21
_MIN_TAIL_LENGTH = 1 / 16  # In widths of the central 90%. The transform cannot end more sharply.

# The transform can follow a median this close to an end of the central 90%, and tails whose rows
# lie this far beyond it on average, both in its widths. A logistic has 0.5 and 0.17.
_MIN_MEDIAN_POSITION = 0.15
_MAX_TAIL_LENGTH = 0.4
_MIN_ROWS_FOR_SHAPE = 40

# The thresholds for warning about a declared support.
_SEVERE_TIED_FRACTION = 0.4
_SEVERE_MEDIAN_POSITION = 0.05
_SEVERE_TAIL_LENGTH = 3.0

_MAX_COUNT = 1e9  # Above this, float64 cannot distinguish the probabilities of adjacent counts.


class ValueCounts(NamedTuple):
    """The sorted distinct values of a column, and the number of rows with each."""

    values: np.ndarray
    counts: np.ndarray

    @classmethod
    def from_sorted(cls, sorted_values: np.ndarray) -> Self:
        """Count the runs of equal values in `sorted_values`."""
        starts = np.flatnonzero(sorted_values[1:] != sorted_values[:-1]) + 1
        edges = np.concatenate(([0], starts, [len(sorted_values)]))
        # Adding 0.0 turns -0.0 into 0.0.
        return cls(sorted_values[edges[:-1]] + 0.0, edges[1:] - edges[:-1])

    def is_frequent(self, min_rows: int) -> np.ndarray:
        """Return a mask of the values with at least `_MIN_MASS_FRACTION` and `min_rows` rows."""
        return self.counts >= max(min_rows, _MIN_MASS_FRACTION * self.counts.sum())

    def is_spike(self, index: int) -> bool:
        """Return whether the value at `index` has far more rows than its neighbours."""
        window = self.counts[max(index - _NEIGHBOUR_COUNT, 0) : index + _NEIGHBOUR_COUNT + 1]
        neighbour_mean = (window.sum() - self.counts[index]) / (len(window) - 1)
        return bool(self.counts[index] >= _MIN_NEIGHBOUR_RATIO * neighbour_mean)

    def find_bound(self, end: int) -> float | None:
        """Return the value at `end` (0 or -1) if the counts stop abruptly there, or else None."""
        count, neighbour_count = self.counts[end], self.counts[1 if end == 0 else -2]
        if (
            self.is_frequent(_MIN_BOUNDARY_MASS_ROWS)[end]
            and count * count >= _MIN_TRUNCATED_ROWS * neighbour_count
        ):
            return float(self.values[end])
        return None


def infer_support(
    sorted_values: np.ndarray, validation_values: np.ndarray | None
) -> Support | None:
    """Return the support of `sorted_values`, or None if the plain model is adequate.

    `sorted_values` must be free of rounding errors. `validation_values` can only remove the
    restrictions that they violate by more than such an error.
    """
    minimum, maximum = float(sorted_values[0]), float(sorted_values[-1])
    is_integer = _are_integers(sorted_values, 0.0)
    if validation_values is not None:
        precision = Precision.from_sorted(sorted_values)
        if is_integer:
            tolerance = precision.compute_integer_tolerance(sorted_values)
            is_integer = _are_integers(validation_values, tolerance)
        if is_integer:
            validation_values = np.rint(validation_values)
        if validation_values.min() < minimum - precision.compute_tolerance(minimum):
            minimum = float(validation_values.min())
        if validation_values.max() > maximum + precision.compute_tolerance(maximum):
            maximum = float(validation_values.max())
    low, high = _infer_natural_bounds(minimum, maximum)
    is_integer = is_integer and max(-minimum, maximum) <= _MAX_COUNT
    max_leakage = _MAX_INTEGER_LEAKAGE if is_integer else _MAX_LEAKAGE
    if not (
        has_heavy_ties(sorted_values)
        or is_skewed(sorted_values)
        or _estimate_leakage(sorted_values, low, high) > max_leakage
    ):
        return None
    value_counts = ValueCounts.from_sorted(sorted_values)
    if value_counts.find_bound(0) == minimum:
        low = float(minimum)
    if value_counts.find_bound(-1) == maximum:
        high = float(maximum)
    if is_integer:
        return Support(low, high, whole=True)
    is_interior = (value_counts.values > low) & (value_counts.values < high)
    atoms = value_counts.values[value_counts.is_frequent(MIN_INTERIOR_MASS_ROWS) & is_interior]
    return Support(low, high, atoms=tuple(atoms.tolist()))


def _infer_natural_bounds(minimum: float, maximum: float) -> tuple[float, float]:
    """Return the bounds for a value range: 0 for values of one sign, and 1 for proportions."""
    if minimum >= 0:
        return 0.0, 1.0 if maximum <= 1 else math.inf
    return -math.inf, 0.0 if maximum <= 0 else math.inf


def _are_integers(values: np.ndarray, tolerance: float) -> bool:
    """Return whether all `values` lie within `tolerance` of an integer."""
    if abs(values[-1] - round(values[-1])) > tolerance:  # Saves a pass over most columns.
        return False
    return bool(np.abs(values - np.rint(values)).max() <= tolerance)


def has_heavy_ties(sorted_values: np.ndarray) -> bool:
    """Return whether ties in `sorted_values` are frequent enough to bias the plain model."""
    row_count = len(sorted_values)
    run_length = max(2, math.ceil(_MIN_MASS_FRACTION * row_count))
    if not (
        sorted_values[run_length - 1 :] == sorted_values[: max(row_count - run_length + 1, 0)]
    ).any():
        return False
    value_counts = ValueCounts.from_sorted(sorted_values)
    if value_counts.counts.max() >= max(_MIN_TIED_FRACTION * row_count, _MIN_TIED_ROWS):
        return True
    if len(value_counts.values) <= min(_MAX_COARSE_VALUES, row_count // 2):
        return True
    candidates = value_counts.is_frequent(MIN_INTERIOR_MASS_ROWS)
    candidates[[0, -1]] = value_counts.is_frequent(_MIN_BOUNDARY_MASS_ROWS)[[0, -1]]
    return any(map(value_counts.is_spike, np.flatnonzero(candidates).tolist()))


def is_skewed(
    sorted_values: np.ndarray,
    min_median_position: float = _MIN_MEDIAN_POSITION,
    max_tail_length: float = _MAX_TAIL_LENGTH,
) -> bool:
    """Return whether `sorted_values` are too skewed or heavy-tailed for the plain model.

    Both thresholds are in widths of the central 90% of the values.
    """
    if len(sorted_values) < _MIN_ROWS_FOR_SHAPE:
        return False
    low, high = compute_central_range(sorted_values)
    median = sorted_values[len(sorted_values) // 2]
    if min(median - low, high - median) < min_median_position * (high - low):
        return True
    tail_length = max(
        _compute_tail_length(sorted_values), _compute_tail_length(sorted_values[::-1])
    )
    return tail_length > max_tail_length * (high - low)


def describe_severe_misfit(sorted_values: np.ndarray, support_spec: SupportSpec) -> str:
    """Describe severe ties or skew that `support_spec` leaves unmodelled, or return ""."""
    support = Support.from_spec(support_spec)
    row_count = len(sorted_values)
    if row_count < _MIN_ROWS_FOR_SHAPE:
        return ""
    run_length = int(_SEVERE_TIED_FRACTION * row_count)
    tied = sorted_values[run_length:][sorted_values[run_length:] == sorted_values[:-run_length]]
    if len(interior := tied[(tied > support.low) & (tied < support.high)]):
        return f"has {np.mean(sorted_values == interior[0]):.0%} of its rows at {interior[0]:g}"
    if support_spec == "real" and is_skewed(
        sorted_values, _SEVERE_MEDIAN_POSITION, _SEVERE_TAIL_LENGTH
    ):
        return "is too skewed or heavy-tailed for its transform"
    return ""


def _compute_tail_length(sorted_values: np.ndarray) -> float:
    """Return the mean distance of the first 5% of `sorted_values` from the 5% quantile."""
    count = max(1, len(sorted_values) // 20)
    return abs(compute_quantile(sorted_values, 0.05) - float(sorted_values[:count].sum()) / count)


def _estimate_leakage(sorted_values: np.ndarray, low: float, high: float) -> float:
    """Estimate the fraction of the plain model's samples outside [`low`, `high`].

    That model has exponential tails. Their length is estimated as the geometric mean of the data's
    tail length and the one implied by the transform's slope just inside its range.
    """
    first, last = compute_central_range(sorted_values)
    min_length = _MIN_TAIL_LENGTH * (last - first)
    total = 0.0
    for values, bound in ((sorted_values, low), (sorted_values[::-1], high)):
        if math.isinf(bound):
            continue
        edge = compute_quantile(values, 0.05)
        interior_length = abs(compute_quantile(values, 0.15) - edge) / _LOGITS_FROM_5_TO_15_PERCENT
        length = max(math.sqrt(interior_length * _compute_tail_length(values)), min_length)
        total += 0.05 * math.exp(-abs(edge - bound) / length)
    return total
