"""Statistics of a training column that are fixed before any weight: mean, spread and range."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

# An outlier lies more than this many widths of the central 90% beyond that range. For normal data,
# that is 18 standard deviations from the mean.
_OUTLIER_WIDTHS = 5

# Network inputs are clipped at this fraction of the training range beyond it.
_EXTRAPOLATION_MARGIN = 0.05

# In a refit, a column's mean may move by this many spreads, and its spread change by this factor.
_MAX_MEAN_DRIFT = 3
_MAX_SPREAD_RATIO = 5


@dataclass(frozen=True)
class ColumnScale:
    """The mean and standard deviation (spread) of each feature of a column.

    A numeric column is one feature. A column of levels has an indicator for each level except the
    first, and `counts` holds its rows per level. For a network's input, `extent` is the minimum and
    maximum training value. If it has outliers, `compress` applies `fence` and `tail_scale`, and the
    mean and the spread are those of the compressed values. The field names are keys in model files.
    """

    means: list[float]
    spreads: list[float]
    counts: list[int] | None = None
    fence: list[float] | None = None
    extent: list[float] | None = None
    tail_scale: float = 0.0

    @classmethod
    def from_values(cls, values: np.ndarray) -> Self:
        """Return the scale of float64 `values`."""
        offsets = values - values[0]  # Exactly zero for a constant column, however large.
        mean = float(offsets.sum()) / len(values)
        offsets -= mean
        variance = float(np.einsum("i,i", offsets, offsets) / len(values))
        return cls([float(values[0]) + mean], [variance**0.5])

    @classmethod
    def from_levels(cls, indices: np.ndarray, level_count: int) -> Self:
        """Return the scale of the level `indices` of a column with `level_count` levels."""
        counts = np.bincount(indices, minlength=level_count).tolist()
        fractions = [count / len(indices) for count in counts[1:]]
        spreads = [(fraction * (1 - fraction)) ** 0.5 or 1.0 for fraction in fractions]
        return cls(fractions, spreads, counts)

    @property
    def is_constant(self) -> bool:
        """Whether all rows have the same value."""
        if self.counts:
            return max(self.counts) == sum(self.counts)
        return self.spreads[0] == 0

    def for_network(self, values: np.ndarray) -> Self:
        """Return the scale for a network's input, with the extent of `values`.

        Outliers are compressed. They would dominate the spread, and map all other values to one
        point.
        """
        if self.counts:
            return self
        sorted_values = np.sort(values)
        low, high = compute_central_range(sorted_values)
        extent = [float(sorted_values[0]), float(sorted_values[-1])]
        margin = _OUTLIER_WIDTHS * (high - low)
        if low - margin <= sorted_values[0] and sorted_values[-1] <= high + margin:
            return replace(self, extent=extent)
        fenced = replace(
            self, extent=extent, fence=[low - margin, high + margin], tail_scale=high - low
        )
        compressed = self.from_values(fenced.compress(values))
        return replace(fenced, means=compressed.means, spreads=compressed.spreads)

    def compress(self, values: np.ndarray) -> np.ndarray:
        """Return `values`, with the distance `d` beyond `fence` replaced by `s * asinh(d / s)`.

        `s` is `tail_scale`. The map is strictly increasing, unless `s` is 0.
        """
        if not self.fence:
            return values
        inside = values.clip(self.fence[0], self.fence[1])
        if not self.tail_scale:
            return inside
        return inside + self.tail_scale * np.arcsinh((values - inside) / self.tail_scale)

    def extend_range(self, values: np.ndarray) -> Self:
        """Return a copy whose `extent` also covers `values`."""
        if self.extent is None:
            return self
        minimum, maximum = self.extent
        return replace(self, extent=[min(minimum, values.min()), max(maximum, values.max())])

    @cached_property
    def clip_bounds(self) -> tuple[float, float] | None:
        """The bounds of a network's compressed input, just beyond the training values, or None."""
        if not self.extent:
            return None
        minimum, maximum = self.extent
        margin = _EXTRAPOLATION_MARGIN * (maximum - minimum)
        low, high = self.compress(np.array([minimum - margin, maximum + margin])).tolist()
        return low, high

    def is_compatible(self, values: np.ndarray, scale: ColumnScale) -> bool:
        """Return whether new `values`, with the statistics `scale`, are close to this scale."""
        if self.counts:
            return True
        if self.fence:
            scale = self.from_values(self.compress(values))
        distance = abs(scale.means[0] - self.means[0]) / self.spreads[0]
        spread_ratio = scale.spreads[0] / self.spreads[0]
        return (
            distance < _MAX_MEAN_DRIFT and 1 / _MAX_SPREAD_RATIO < spread_ratio < _MAX_SPREAD_RATIO
        )

    def find_unseen_levels(self, values: np.ndarray) -> list[int]:
        """Return the level indices in `values` that had no training rows."""
        if self.counts is None or all(self.counts):
            return []
        return [level for level in np.unique(values).tolist() if not self.counts[level]]


def compute_quantile(sorted_values: np.ndarray, fraction: float) -> float:
    """Return the `fraction` quantile of `sorted_values`, as `np.quantile` without its overhead."""
    index, remainder = divmod(fraction * (len(sorted_values) - 1), 1)
    below, above = sorted_values[int(index) : int(index) + 2]
    return float(below + remainder * (above - below))


def compute_central_range(sorted_values: np.ndarray) -> tuple[float, float]:
    """Return the 5% and 95% quantiles of `sorted_values`, or the full range if they are equal."""
    low, high = compute_quantile(sorted_values, 0.05), compute_quantile(sorted_values, 0.95)
    return (low, high) if low < high else (float(sorted_values[0]), float(sorted_values[-1]))
