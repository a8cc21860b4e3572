"""The inputs of a term: its parents' features, centred and whitened."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from .columns import Columns
from .memory import ENCODING_BLOCK_SIZE, concatenate_rows, make_row_slices
from .projection import FeatureProjection, compute_centred_features
from .scaling import ColumnScale

_MIN_BLOCK_ROWS = 1024

# Fully whitening a rare level or a low-variance direction would give a network huge inputs.
_INDICATOR_SPREAD = 0.5
_MIN_NETWORK_VARIANCE = 0.05

# An eigenvalue of the correlation matrix below this, times the feature count, is rounding error.
_NULL_VARIANCE = 1e-12

# A feature whose squared norm in the null space exceeds this is aliased.
_ALIASING_THRESHOLD = 1e-8


@dataclass(frozen=True, eq=False)
class TermInputs:
    """The map `whitening @ (features - means)` for the parents in `scales`.

    `aliased` indexes the features that are linearly dependent in the training data, and `nullity`
    is the dimension of their null space. The field names are keys in model files.
    """

    scales: dict[str, ColumnScale]
    whitening: np.ndarray
    aliased: list[int] = field(default_factory=list)
    nullity: int = 0

    @classmethod
    def for_linear_shift(cls, scales: dict[str, ColumnScale], columns: Columns) -> Self:
        """Return fully whitened inputs for `columns`, with the null space projected out."""
        spreads = np.array([spread for scale in scales.values() for spread in scale.spreads])
        if len(spreads) == 1:
            return cls(scales, np.diag(1 / spreads))
        variances, eigenvectors = _compute_principal_axes(scales, spreads, columns)
        is_null = variances < _NULL_VARIANCE * len(variances)
        retained = eigenvectors[:, ~is_null]
        whitening = (retained / np.sqrt(variances[~is_null])) @ retained.T / spreads
        null_norms = np.square(eigenvectors[:, is_null]).sum(1)
        aliased = np.flatnonzero(null_norms > _ALIASING_THRESHOLD).tolist()
        return cls(scales, whitening, aliased, int(is_null.sum()))

    @classmethod
    def for_network(cls, scales: dict[str, ColumnScale], columns: Columns) -> Self:
        """Return inputs for `columns` whose whitening is limited in its gain.

        `scales` are results of `ColumnScale.for_network`.
        """
        spreads = np.array(
            [
                _INDICATOR_SPREAD if scale.counts else spread
                for scale in scales.values()
                for spread in scale.spreads
            ]
        )
        if len(spreads) == 1:
            return cls(scales, np.diag(1 / spreads))
        variances, eigenvectors = _compute_principal_axes(scales, spreads, columns)
        deviations = np.sqrt(np.maximum(variances, _MIN_NETWORK_VARIANCE))
        return cls(scales, (eigenvectors / deviations) @ eigenvectors.T / spreads)

    @property
    def unseen_features(self) -> list[int]:
        """The indices of the indicators whose level or reference level has no training rows."""
        is_seen: list[bool] = []
        for scale in self.scales.values():
            if scale.counts:
                is_seen += [scale.counts[0] > 0 and count > 0 for count in scale.counts[1:]]
            else:
                is_seen.append(True)
        return [feature for feature, seen in enumerate(is_seen) if not seen]

    @property
    def collinear_features(self) -> list[int]:
        """The indices of the aliased features, unless empty levels explain the whole null space."""
        if not self.aliased:
            return []
        empty_level_count = sum(
            scale.counts.count(0) for scale in self.scales.values() if scale.counts
        )
        if self.nullity <= empty_level_count:
            return []
        return sorted(set(self.aliased) - set(self.unseen_features)) or self.aliased

    def extend_range(self, columns: Columns) -> Self:
        """Return a copy whose recorded training ranges also cover `columns`."""
        scales = {name: scale.extend_range(columns[name]) for name, scale in self.scales.items()}
        return replace(self, scales=scales)

    def encode(self, columns: Columns, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return the inputs for all rows of `columns`, of shape (1, feature_count, row_count)."""
        project = FeatureProjection(self.scales, self.whitening)
        row_count = _count_rows(self.scales, columns)
        blocks = _make_block_slices(row_count, len(self.whitening))
        encoded_blocks = (torch.from_numpy(project(columns, block)[None]) for block in blocks)
        return concatenate_rows(encoded_blocks, row_count, dtype, device)


def _count_rows(scales: dict[str, ColumnScale], columns: Columns) -> int:
    """Return the length of the columns of the parents in `scales`."""
    return len(columns[next(iter(scales))])


def _make_block_slices(row_count: int, feature_count: int) -> list[slice]:
    """Return row slices whose float64 features fit the cache."""
    return make_row_slices(row_count, max(_MIN_BLOCK_ROWS, ENCODING_BLOCK_SIZE // feature_count))


def _compute_principal_axes(
    scales: dict[str, ColumnScale], spreads: np.ndarray, columns: Columns
) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues and eigenvectors of the covariance of `features / spreads`."""
    row_count = _count_rows(scales, columns)
    gram = np.zeros((len(spreads), len(spreads)))
    for block in _make_block_slices(row_count, len(spreads)):
        features = torch.from_numpy(compute_centred_features(scales, columns, block))
        gram += (features @ features.T).numpy()
    variances, eigenvectors = np.linalg.eigh(gram / np.outer(spreads, spreads * row_count))
    return variances, eigenvectors
