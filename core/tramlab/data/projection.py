"""Linear maps of a term's features, computed directly from the columns."""

from collections.abc import Mapping

import numpy as np
import torch

from .columns import Columns
from .scaling import ColumnScale

# Multiplications that a matrix product performs in the time of one table lookup.
_MULTIPLICATIONS_PER_LOOKUP = 25

# Below this, numpy is faster because of its lower overhead, and its BLAS starts no threads.
_MIN_TORCH_MULTIPLICATIONS = 1 << 16


def compute_centred_features(
    scales: Mapping[str, ColumnScale], columns: Columns, row_slice: slice
) -> np.ndarray:
    """Return `features - means` for `row_slice`, as float64 of shape (feature_count, row_count)."""
    row_count = len(columns[next(iter(scales))][row_slice])
    features = np.empty((sum(len(scale.means) for scale in scales.values()), row_count))
    start = 0
    for name, scale in scales.items():
        values = scale.compress(columns[name][row_slice])
        feature_count = len(scale.means)
        if limits := scale.clip_bounds:
            values = values.clip(*limits, out=features[start])
        if feature_count == 1:
            np.subtract(values, scale.means[0], out=features[start])
        else:
            indicators = values == np.arange(1, feature_count + 1)[:, None]
            np.subtract(
                indicators,
                np.array(scale.means)[:, None],
                out=features[start : start + feature_count],
            )
        start += feature_count
    return features


class FeatureProjection:
    """The map `matrix @ (features - means)`, in float64.

    A parent with many levels uses a lookup table by level instead of dense indicators.
    """

    def __init__(self, scales: Mapping[str, ColumnScale], matrix: np.ndarray) -> None:
        self._dense_scales: dict[str, ColumnScale] = {}
        self._tables: dict[str, np.ndarray] = {}
        is_dense = np.ones(matrix.shape[1], bool)
        start = 0
        for name, scale in scales.items():
            feature_count = len(scale.means)
            feature_slice = slice(start, start + feature_count)
            if _is_lookup_cheaper(feature_count, output_count=len(matrix)):
                level_features = np.eye(feature_count + 1)[:, 1:] - scale.means
                self._tables[name] = matrix[:, feature_slice] @ level_features.T
                is_dense[feature_slice] = False
            else:
                self._dense_scales[name] = scale
            start += feature_count
        self._matrix = matrix[:, is_dense] if self._tables else matrix

    def __call__(self, columns: Columns, row_slice: slice) -> np.ndarray:
        """Return the projection of the rows in `row_slice`, of shape (output_count, row_count)."""
        lookups = (
            table.take(columns[name][row_slice], 1, mode="clip")
            for name, table in self._tables.items()
        )
        if self._dense_scales:
            total = _multiply_matrices(
                self._matrix, compute_centred_features(self._dense_scales, columns, row_slice)
            )
        else:
            total = next(lookups)
        for lookup in lookups:
            total += lookup
        return total


def _is_lookup_cheaper(feature_count: int, output_count: int) -> bool:
    """Return whether a table lookup is faster than a product with `feature_count` indicators."""
    return (
        feature_count > 1
        and feature_count * (1 + output_count / _MULTIPLICATIONS_PER_LOOKUP) > 2 * output_count
    )


def _multiply_matrices(matrix: np.ndarray, block: np.ndarray) -> np.ndarray:
    """Return `matrix @ block`, using the fastest kernel for their sizes."""
    if len(block) == 1:
        return matrix * block
    if len(matrix) * block.size < _MIN_TORCH_MULTIPLICATIONS:
        return matrix @ block
    return (torch.from_numpy(matrix) @ torch.from_numpy(block)).numpy()
