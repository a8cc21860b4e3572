"""Detection of values that differ only by floating-point rounding.

A tolerance alone would also merge the small values of a very skewed column, so a cluster must in
addition be separated from the other values by a gap that is wide for its size.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from .support import Support


class NumberFormat(NamedTuple):
    """The rounding errors that a floating-point format leaves in a column."""

    error: float  # Of a stored value, relative to that value: two machine epsilons.
    residue: float  # Of a difference of larger numbers, relative to the range of the column.
    min_gap_ratio: float  # See `_MIN_GAP_EVIDENCE`.
    max_cluster_values: float  # The number of distinct values that rounding can make of one.


FLOAT64 = NumberFormat(2.0**-51, 1e-10, min_gap_ratio=1e3, max_cluster_values=math.inf)
# Real values can be as small as this residue, but have more distinct values.
_FLOAT32 = NumberFormat(2.0**-22, 2e-6, min_gap_ratio=3, max_cluster_values=64)

_TRIMMED_VALUE_COUNT = 2  # Distinct values at each end that the range excludes, as outliers.

# The limits of the distance at which a value counts as an integer.
_MIN_INTEGER_TOLERANCE = 1e-6
_MAX_INTEGER_TOLERANCE = 1e-3

# A cluster is one value if the gaps around it are this many times its width. A few rows need a
# larger ratio, since they can be close by chance.
_MIN_GAP_RATIO = 1e3
_MIN_PAIR_GAP_RATIO = 1e7

# Around a centre (a bound, 0 or a frequent value), a cluster of `k` inexact rows needs the format's
# `min_gap_ratio`, and this value of `k * log(ratio)`. If the CDF of the distances is `distance**a`,
# such a gap has the probability `exp(-a * k * log(ratio))`.
_MIN_GAP_EVIDENCE = 100
_CONCLUSIVE_GAP_RATIO = 1e9  # Suffices for a single row.
_FREQUENT_VALUE_PROBES = 200  # A value is frequent if it equals two of this many quantiles.


class Precision(NamedTuple):
    """The rounding error of a column's values: its number format, and the residue in data units."""

    number_format: NumberFormat
    residue: float

    @classmethod
    def from_sorted(cls, sorted_values: np.ndarray) -> Self:
        """Return the precision of float32 if `sorted_values` came from it, else that of float64."""
        low, high = sorted_values[0], sorted_values[-1]
        for _ in range(_TRIMMED_VALUE_COUNT):
            if low < high:
                low = sorted_values[sorted_values.searchsorted(low, "right")]
                high = sorted_values[sorted_values.searchsorted(high) - 1]
        value_range = max(float(high - low), 0.0)
        number_format = _FLOAT32 if _is_float32(sorted_values) else FLOAT64
        return cls(number_format, number_format.residue * value_range)

    def compute_tolerance[Values: (float, np.ndarray)](self, values: Values) -> Values:
        """Return the largest rounding error of each of `values`."""
        return self.number_format.error * abs(values) + self.residue

    def compute_integer_tolerance(self, sorted_values: np.ndarray) -> float:
        """Return the largest distance from an integer that is rounding, in a column of integers."""
        tolerance = self.compute_tolerance(float(max(-sorted_values[0], sorted_values[-1])))
        return min(max(tolerance, _MIN_INTEGER_TOLERANCE), _MAX_INTEGER_TOLERANCE)


class Tolerances(NamedTuple):
    """The values that a fitted node takes for its point masses. The default requires equality."""

    integer: float = 0.0  # The distance from an integer, for a support of whole numbers.
    intervals: tuple[tuple[float, float, float], ...] = ()  # (point mass, lowest, highest)

    @classmethod
    def from_sorted(cls, sorted_values: np.ndarray, support: Support, precision: Precision) -> Self:
        """Return the tolerances for `support`, from the result of `merge_rounded_values`."""
        if support.whole:
            return cls(integer=precision.compute_integer_tolerance(sorted_values))
        intervals = []
        for mass in filter(math.isfinite, (support.low, support.high, *support.atoms)):
            start, stop = _find_window(sorted_values, mass, 0.0)
            neighbours = np.r_[sorted_values[:start][-1:], sorted_values[stop:][:1]]
            tolerance = precision.compute_tolerance(mass)
            # A query may hold the point mass in float32, and no other training value may match.
            radius = min(
                max(tolerance, abs(float(_round_to_float32(np.array(mass))) - mass)),
                float(np.abs(neighbours - mass).min()) / 2,
            )
            inward, outward = radius * (start < stop), max(radius, tolerance)
            below, above = (outward if mass == bound else inward for bound in support.bounds)
            intervals.append((mass, mass - below, mass + above))
        return cls(intervals=tuple(intervals))

    def snap_values(self, values: np.ndarray, support: Support) -> np.ndarray:
        """Return the value in `support` that is nearest to each of `values`, up to rounding."""
        snapped = support.project_values(values)
        for mass, lowest, highest in self.intervals:
            if max(lowest, support.low) < min(highest, support.high):
                np.putmask(snapped, (snapped >= lowest) & (snapped <= highest), mass)
        return snapped

    def compute_distances(self, values: np.ndarray, support: Support) -> np.ndarray | None:
        """Return how far `values` lie outside `support` beyond rounding, or None if none does."""
        if not support.is_outside(values).any():
            return None
        distances = np.abs(values - support.project_values(values))
        distances[distances <= self.integer] = 0
        for _, lowest, highest in self.intervals:
            distances[(values >= lowest) & (values <= highest)] = 0
        return distances if distances.any() else None


def find_outside_values(values: np.ndarray, support: Support) -> np.ndarray:
    """Return a mask of the `values` outside `support` by more than their own rounding error."""
    is_outside = support.is_outside(values)
    if not is_outside.any():
        return is_outside
    sorted_values = np.sort(values)
    precision = Precision.from_sorted(sorted_values)
    nearest = support.project_values(values)
    if support.whole:
        return np.abs(values - nearest) > precision.compute_integer_tolerance(sorted_values)
    return np.abs(values - nearest) > precision.compute_tolerance(nearest)


def merge_rounded_values(sorted_values: np.ndarray, support: Support) -> np.ndarray:
    """Return `sorted_values` within the declared `support`, with rounding errors removed."""
    if support.whole:
        return support.project_values(sorted_values)
    precision = Precision.from_sorted(sorted_values)
    values = sorted_values if support == Support() else support.project_values(sorted_values)
    if (integers := _round_to_integers(values, precision)) is not None:
        return support.project_values(integers)
    values = _merge_isolated_clusters(values, precision)
    centres = list(filter(math.isfinite, support.bounds))
    if support.low < -precision.residue and support.high > precision.residue:
        centres.append(0.0)
    for centre in centres:
        values = _merge_into_centre(values, centre, precision)
    if precision.number_format is _FLOAT32:  # In float64, these clusters are all isolated.
        probes = values[:: max(1, len(values) // _FREQUENT_VALUE_PROBES)]
        frequent, counts = np.unique(probes[1:][probes[1:] == probes[:-1]], return_counts=True)
        for centre in frequent[np.argsort(-counts)].tolist():
            if centre in values:  # Unless it is already merged.
                values = _merge_into_centre(values, centre, precision)
    return values


def _round_to_float32(values: np.ndarray) -> np.ndarray:
    """Return `values` rounded to float32, with infinities for those beyond its range."""
    with np.errstate(over="ignore", under="ignore"):
        return values.astype(np.float32)


def _is_float32(sorted_values: np.ndarray) -> bool:
    """Return whether float32 represents all `sorted_values`, and they are not all integers."""
    if float(sorted_values[-1]).as_integer_ratio()[0].bit_length() > 24 and sorted_values[-1] % 1:
        return False  # The maximum decides most columns, without a pass over the rows.
    return bool(
        (sorted_values != np.rint(sorted_values)).any()
        and (_round_to_float32(sorted_values) == sorted_values).all()
    )


def _round_to_integers(sorted_values: np.ndarray, precision: Precision) -> np.ndarray | None:
    """Return `sorted_values` as integers if they all are up to rounding, or else None."""
    minimum, maximum = float(sorted_values[0]), float(sorted_values[-1])
    if abs(maximum - round(maximum)) > _MAX_INTEGER_TOLERANCE or round(minimum) == round(maximum):
        return None
    integers = np.rint(sorted_values)
    tolerance = precision.compute_integer_tolerance(sorted_values)
    if np.abs(sorted_values - integers).max() > tolerance:
        return None
    return integers + 0.0


def _merge_isolated_clusters(sorted_values: np.ndarray, precision: Precision) -> np.ndarray:
    """Return `sorted_values` with each narrow, isolated cluster replaced by its median."""
    gaps = sorted_values[1:] - sorted_values[:-1]
    max_tolerance = precision.compute_tolerance(float(max(-sorted_values[0], sorted_values[-1])))
    is_close = gaps <= max_tolerance
    if not (is_close & (gaps > 0)).any():
        return sorted_values
    is_close[is_close] = gaps[is_close] <= precision.compute_tolerance(sorted_values[1:][is_close])
    firsts, lasts = np.flatnonzero(np.diff(is_close, prepend=False, append=False)).reshape(-1, 2).T
    widths = sorted_values[lasts] - sorted_values[firsts]
    padded_gaps = np.concatenate(([math.inf], gaps, [math.inf]))
    outer_gaps = np.minimum(padded_gaps[firsts], padded_gaps[lasts + 1])
    min_ratios = np.maximum(_MIN_GAP_RATIO, _MIN_PAIR_GAP_RATIO ** (2 / (lasts - firsts + 1)))
    is_merged = (
        (widths > 0)
        & (widths <= precision.compute_tolerance(sorted_values[firsts]))
        & (outer_gaps >= min_ratios * widths)
        & (outer_gaps < math.inf)
    )
    merged = sorted_values.copy()
    for first, last in zip(firsts[is_merged].tolist(), lasts[is_merged].tolist()):
        if np.count_nonzero(gaps[first:last]) < precision.number_format.max_cluster_values:
            merged[first : last + 1] = sorted_values[(first + last) // 2]
    return merged


def _merge_into_centre(
    sorted_values: np.ndarray, centre: float, precision: Precision
) -> np.ndarray:
    """Return `sorted_values` with those that differ from `centre` by rounding replaced by it."""
    start, stop = _find_window(sorted_values, centre, precision.compute_tolerance(centre))
    window = sorted_values[start:stop]
    if len(window) in (0, len(sorted_values)) or window[0] == window[-1] == centre:
        return sorted_values
    distances = np.sort(np.abs(sorted_values[max(start - 1, 0) : stop + 1] - centre))
    distances = distances[: len(window) + 1]
    distances = distances[distances > 0]
    log_ratios = np.diff(np.log(distances))
    number_format = precision.number_format
    ends_cluster = (log_ratios >= math.log(number_format.min_gap_ratio)) & (
        np.arange(1, len(distances)) * log_ratios >= _MIN_GAP_EVIDENCE
    )
    ends_cluster[-1] |= log_ratios[-1] >= math.log(_CONCLUSIVE_GAP_RATIO)
    ends_cluster &= (log_ratios > 0).cumsum() <= number_format.max_cluster_values
    ends_cluster |= distances[:-1] <= number_format.error * abs(centre)
    if not ends_cluster.any():
        return sorted_values
    radius = distances[:-1][ends_cluster][-1]
    return np.where(np.abs(sorted_values - centre) <= radius, centre, sorted_values)


def _find_window(sorted_values: np.ndarray, centre: float, radius: float) -> tuple[int, int]:
    """Return the start and stop index of the `sorted_values` within `radius` of `centre`."""
    return (
        int(sorted_values.searchsorted(centre - radius)),
        int(sorted_values.searchsorted(centre + radius, "right")),
    )
