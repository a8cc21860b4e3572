"""The features of a multinomial logit, in blocks that each have one prior variance."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
lazy from scipy import sparse

from tramlab import LogitData, LogitParent

type Matrix = np.ndarray | sparse.sparray

_MAX_DENSE_FEATURES = 100  # More are mostly indicators, for which a sparse product is faster.
_TILE_SIZE = 1 << 16  # Logits or dense features that are processed at once.
_MIN_TILE_ROWS = 256
_MAX_SUMMARY_ROWS = 10_000  # For the scaling of the features, and the tests for confounding.
_MIN_RELATIVE_EIGENVALUE = 1e-8  # Anything smaller is rounding error.
_MIN_CONFOUNDING_SCORE = 3.0  # In standard deviations of a chi-squared statistic.


@dataclass(frozen=True, eq=False)
class FeatureBlock:
    """The indicators of a parent's levels, or the slope or the hinges of a numeric parent.

    `table` holds the features at the parent's knots, of shape (feature_count, knot_count). It is
    None for indicators.
    """

    parent: LogitParent
    table: np.ndarray | None
    is_nonlinear: bool = False

    @property
    def size(self) -> int:
        """The number of features."""
        return self.parent.point_count if self.table is None else len(self.table)

    def encode(self, rows: slice, is_sparse: bool) -> Matrix:
        """Return the features of `rows`, of shape (size, row_count)."""
        _, values, knots, _ = self.parent
        values = values[rows]
        if self.table is not None and knots is not None:
            return np.array([np.interp(values, knots, feature) for feature in self.table])
        if not is_sparse:
            return (values == np.arange(self.size)[:, None]).astype(float)
        entries = (np.ones(len(values)), values, np.arange(len(values) + 1))
        return sparse.csc_array(entries, shape=(self.size, len(values)))


class Design:
    """The features of `data`: a constant, followed by `blocks` at the indices `spans`."""

    def __init__(self, data: LogitData) -> None:
        self._parents = data.parents
        row_count = len(data.levels)
        self._summary_rows = slice(None, None, -(-row_count // _MAX_SUMMARY_ROWS))
        self.blocks = [
            block for parent in data.parents for block in _build_blocks(parent, self._summary_rows)
        ]
        ends = np.cumsum([1, *(block.size for block in self.blocks)]).tolist()
        self.spans = list(map(slice, ends, ends[1:]))
        self.size: int = ends[-1]
        width = max(len(data.initial_logits), min(self.size, _MAX_DENSE_FEATURES))
        step = max(_MIN_TILE_ROWS, _TILE_SIZE // width)
        row_slices = (slice(start, start + step) for start in range(0, row_count, step))
        self.tiles = [(rows, self._encode(rows)) for rows in row_slices]

    def _encode(self, rows: slice) -> Matrix:
        """Return the features of `rows`, of shape (size, row_count)."""
        is_sparse = self.size > _MAX_DENSE_FEATURES
        parts = [np.ones((1, len(self._parents[0].values[rows])))]
        parts += [block.encode(rows, is_sparse) for block in self.blocks]
        if is_sparse:
            return sparse.vstack([sparse.csc_array(part) for part in parts], format="csc")
        return np.vstack(parts)

    def find_confounders(self) -> list[bool]:
        """Return whether each block predicts the levels or the value of another parent."""
        features = self.tiles[0][1] if len(self.tiles) == 1 else self._encode(self._summary_rows)
        gram = features @ features.T
        gram = gram if isinstance(gram, np.ndarray) else gram.toarray()
        row_count, means = gram[0, 0], gram[0] / gram[0, 0]
        covariance = gram / row_count - np.outer(means, means)
        # The features of each block are orthogonal, so scaling whitens them, up to the constant.
        scales = np.sqrt(np.maximum(gram.diagonal() / row_count, _MIN_RELATIVE_EIGENVALUE))
        squares = np.square(covariance / np.outer(scales, scales))
        ranks = [
            int(np.count_nonzero(gram.diagonal()[span])) - (block.table is None)
            for block, span in zip(self.blocks, self.spans)
        ]
        summaries = list(zip(self.blocks, self.spans, ranks))
        return [
            any(
                _is_significant(row_count * squares[span, other_span].sum(), rank * other_rank)
                for other, other_span, other_rank in summaries
                if other.parent is not block.parent and not other.is_nonlinear
            )
            for block, span, rank in summaries
        ]

    def to_tables(self, weights: np.ndarray) -> Sequence[np.ndarray]:
        """Return each parent's logits at its knots or levels. The first includes the constant."""
        tables = {name: np.zeros((len(weights), count)) for name, _, _, count in self._parents}
        tables[self._parents[0].name] += weights[:, :1]
        for block, span in zip(self.blocks, self.spans):
            part = weights[:, span]
            tables[block.parent.name] += part if block.table is None else part @ block.table
        return list(tables.values())


def _is_significant(statistic: float, degrees_of_freedom: int) -> bool:
    """Return whether a chi-squared `statistic` exceeds its mean by `_MIN_CONFOUNDING_SCORE`."""
    return statistic > degrees_of_freedom + _MIN_CONFOUNDING_SCORE * (2 * degrees_of_freedom) ** 0.5


def _build_blocks(parent: LogitParent, rows: slice) -> list[FeatureBlock]:
    """Return the blocks of `parent`. A numeric parent's features are orthogonal on `rows`.

    The slope and the first principal component of the hinges have unit variance. Later components
    are rougher and have less, so that one prior variance penalizes roughness.
    """
    if parent.knots is None:
        return [FeatureBlock(parent, None)]
    values = parent.values[rows]
    center, spread = values.mean(), values.std() or np.ptp(parent.knots)
    inputs, knots = (values - center) / spread, (parent.knots - center) / spread
    blocks = [FeatureBlock(parent, knots[None])]
    if len(knots) == 2:
        return blocks
    hinges, table = ((points - knots[1:-1, None]).clip(0) for points in (inputs, knots))
    means, slopes = hinges.mean(1, keepdims=True), (hinges @ inputs / len(inputs))[:, None]
    hinges -= means + slopes * inputs
    eigenvalues, eigenvectors = np.linalg.eigh(hinges @ hinges.T / len(inputs))
    is_kept = eigenvalues > _MIN_RELATIVE_EIGENVALUE * max(eigenvalues[-1], 1e-4)
    if is_kept.any():
        rotation = eigenvectors[:, is_kept].T / eigenvalues[-1] ** 0.5
        blocks.append(FeatureBlock(parent, rotation @ (table - means - slopes * knots), True))
    return blocks
