"""The transform of ordinal and nominal nodes."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar, cast

import numpy as np
import torch
from torch import Tensor

from ..heads import MIN_WIDTH, OPEN_BOUND, OPEN_WIDTH, Head, IntervalHead
from ..tensor_ops import compute_exponential_cdf, get_constant
from .base import Backward, Transform, build_cumulative_matrix, find_bin_indices, look_up_cells

# Above this many cutpoints, a table per row costs more than additional operations.
_MAX_TABLE_CUTPOINTS = 15

_PSEUDOCOUNT_FRACTION = 1e-14  # Keeps the initial cutpoints of an empty level finite.
_MIN_LOG_MASS = -35.0  # Relative to the likeliest level. Keeps every width above `MIN_WIDTH`.
_MIN_BUCKET_SIZE = 7  # Nodes with up to this many cutpoints are padded to one size.


@dataclass(frozen=True)
class Cutpoints(Transform):
    """The ordered logit `P(x <= k) = sigmoid(cut_k - shift)`, as in R's `polr` (McCullagh 1980).

    The coefficients are the middle cutpoint and the distances between neighbours. `level_counts`
    has an entry for each node of a stack, and `size` is the padded number of cutpoints. The basis
    is the level index, of shape (node_count, 1, row_count).
    """

    head: ClassVar[Head] = IntervalHead(shift_sign=-1.0)

    # An increment is at its bound only for an empty level, and should stay there.
    lifts_increments: ClassVar[bool] = False

    level_counts: tuple[int, ...]
    size: int

    @property
    def basis_size(self) -> int:
        return 0

    def estimate_footprint(self, per_row: bool) -> int:
        """Return the elements per row in a gradient pass, which are few unless `per_row`."""
        return super().estimate_footprint(per_row) if per_row else 12

    def compute_basis(self, outcome: Tensor) -> Tensor:
        """Return the level indices `outcome` as int64 of shape (1, 1, row_count)."""
        return outcome.long().view(1, 1, -1)

    def forward(self, coefficients: Tensor, basis: Tensor) -> tuple[Tensor, Backward]:
        """Return the interval of each row's level, and its backward function."""
        if self.size > _MAX_TABLE_CUTPOINTS and coefficients.shape[2] > 1:
            return self._forward_per_row(coefficients, basis)
        table = get_constant(coefficients, _build_level_table, self.level_counts, self.size)
        offset = get_constant(coefficients, _build_open_end_offsets, self.level_counts, self.size)
        return look_up_cells(table, offset, self.size + 1, coefficients, basis)

    def _forward_per_row(self, coefficients: Tensor, basis: Tensor) -> tuple[Tensor, Backward]:
        """Compute `forward` for per-row coefficients, summing only the cutpoint a row needs."""
        properties = get_constant(
            coefficients, _build_level_properties, self.level_counts, self.size
        )
        row_properties = properties.gather(2, basis.expand(-1, 5, -1))
        offset, summed_count, is_inner = row_properties.split_with_sizes((3, 1, 1), 1)
        indices, below_middle = get_constant(
            coefficients, _build_coefficient_indices, self.level_counts, self.size
        )
        signs = (summed_count - indices).clamp_(0, 1).sub_(below_middle)
        increment_index = basis.clamp(1, self.size - 1)
        lower = (signs * coefficients).sum(1, keepdim=True)
        width = coefficients.gather(1, increment_index) * is_inner

        def backward(gradient: Tensor) -> Tensor:
            grad_upper, grad_lower, grad_width = gradient.split_with_sizes((1, 1, 1), 1)
            grad_increment = (grad_width - grad_upper).mul_(is_inner)
            return (signs * (grad_lower - grad_upper)).scatter_add_(
                1, increment_index, grad_increment
            )

        return torch.cat(((lower + width).neg_(), lower, width), 1).add_(offset), backward

    def compute_hessian_blocks(
        self, basis: Tensor, curvature: Tensor, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the Hessian blocks of `Transform`, from sums of `curvature` by level."""
        table = get_constant(curvature, _build_level_table, self.level_counts, self.size)[0]
        index = basis[0]
        feature_count, level_count = len(features), self.size + 1
        totals = curvature.new_zeros(3, level_count).scatter_add_(
            1, index.expand(3, -1), curvature[0]
        )
        coefficient_block = table.T @ (table * totals.view(-1, 1))
        # A product is then faster than summing features by level.
        if level_count <= 2 * feature_count:
            cut_curvature = curvature.new_zeros(level_count + 1, index.shape[1])
            cut_curvature[1:].scatter_(0, index, curvature[0, :1])
            cut_curvature[:-1].scatter_add_(0, index, curvature[0, 1:2])
            return coefficient_block, table[: self.size].T @ (cut_curvature[1:-1] @ features.T)
        bound_sums = curvature.new_zeros(2, feature_count, level_count)
        bound_sums.scatter_add_(
            2, index.expand(2, feature_count, -1), curvature[0, :2, None] * features
        )
        cross_block = (
            bound_sums[0] @ table[:level_count] - bound_sums[1] @ table[level_count:-level_count]
        )
        return coefficient_block, cross_block.T

    def fit_marginal(self, outcome: np.ndarray) -> np.ndarray:
        """Return the coefficients that reproduce the level frequencies of `outcome`."""
        counts = np.bincount(outcome, minlength=self.size + 1) + _PSEUDOCOUNT_FRACTION * len(
            outcome
        )
        below = counts.cumsum()[:-1]
        above = counts[::-1].cumsum()[-2::-1]
        cuts = np.log(below / above)
        return np.concatenate((cuts[self.size // 2, None], cuts[1:] - cuts[:-1]))

    def convert_logits(self, logits: np.ndarray) -> np.ndarray:
        """Return the `theta` whose probabilities are the softmax of `logits` along axis 0.

        With the masses `a` below an inner level, `b` on it and `c` above it, its width is
        `softplus(log(b (a + b + c) / (a c)))`. No step subtracts masses, so none cancels.
        """
        log_masses = np.maximum(logits - logits.max(0), _MIN_LOG_MASS)
        masses = np.exp(log_masses)
        below, above = masses.cumsum(0), masses[:0:-1].cumsum(0)[::-1]
        log_below, log_above = np.log(below), np.log(above)
        theta = log_masses[:-1]
        theta[1:] += log_below[-1] - log_below[:-2] - log_above[1:]
        theta[0] = log_below[self.size // 2] - log_above[self.size // 2]
        return theta

    def compute_cutpoints(self, coefficients: Tensor) -> Tensor:
        """Return one node's cutpoints, of shape (level_count - 1, row_count or 1)."""
        return (
            get_constant(coefficients, build_cumulative_matrix, self.size, self.size)
            @ coefficients[0]
        )

    def compute_probabilities(self, coefficients: Tensor, shift: Tensor | None) -> Tensor:
        """Return one node's class probabilities, of shape (level_count, row_count or 1).

        `sigmoid(a) - sigmoid(b) = sigmoid(a) sigmoid(-b) (1 - exp(b - a))` keeps small ones
        accurate.
        """
        bounds = self.compute_cutpoints(coefficients)
        if shift is not None:
            bounds = torch.add(bounds, shift[0], alpha=self.head.shift_sign)
        probabilities = torch.cat((bounds, bounds[-1:].neg())).sigmoid_()
        if self.size > 1:
            inner = probabilities[1:-1].mul_(bounds[:-1].neg_().sigmoid_())
            inner.mul_(compute_exponential_cdf(coefficients[0, 1:]))
        return probabilities

    def compute_inverse(self, coefficients: Tensor, z: Tensor) -> Tensor:
        """Return the index of the level whose interval contains each `z`."""
        return find_bin_indices(self.compute_cutpoints(coefficients), z)

    @property
    def stack_key(self) -> Hashable:
        return max(self.size, _MIN_BUCKET_SIZE).bit_length()

    def make_stacked(self, members: Sequence[Transform]) -> Transform:
        """Return cutpoints with the level count of each of `members`, padded to a common size."""
        level_counts = tuple(cast(Cutpoints, member).level_counts[0] for member in members)
        return Cutpoints(level_counts, max(self.size, max(level_counts) - 1))


def _build_level_table(level_counts: tuple[int, ...], size: int) -> np.ndarray:
    """Return the map from coefficients to each level's head inputs.

    Its shape is (node_count, 3 * (size + 1), size).
    """
    table = np.zeros((len(level_counts), 3, size + 1, size))
    for (minus_upper, lower, width), level_count in zip(table, level_counts):
        cuts = build_cumulative_matrix(level_count - 1, size)
        minus_upper[: level_count - 1] = -cuts
        lower[1:level_count] = cuts
        width[1 : level_count - 1] = cuts[1:] - cuts[:-1]
    return table.reshape(len(level_counts), -1, size)


def _build_open_end_offsets(level_counts: tuple[int, ...], size: int) -> np.ndarray:
    """Return table offsets that disable the open bound and width of the outer levels."""
    offset = np.zeros((len(level_counts), 3, size + 1))
    for (minus_upper, lower, width), level_count in zip(offset, level_counts):
        width[:] = MIN_WIDTH
        minus_upper[level_count - 1] = lower[0] = OPEN_BOUND
        width[level_count - 1] = width[0] = OPEN_WIDTH
    return offset.reshape(len(level_counts), -1, 1)


def _build_level_properties(level_counts: tuple[int, ...], size: int) -> np.ndarray:
    """Return five properties of each level, of shape (node_count, 5, size + 1).

    They are the three open-end offsets, the number of coefficients up to the lower bound, and
    whether the level is an inner one.
    """
    level = np.arange(size + 1)
    offsets = _build_open_end_offsets(level_counts, size).reshape(len(level_counts), 3, -1)
    properties = [
        (np.maximum(level, 1), (level > 0) & (level < level_count - 1))
        for level_count in level_counts
    ]
    return np.concatenate((offsets, properties), 1)


def _build_coefficient_indices(level_counts: tuple[int, ...], size: int) -> np.ndarray:
    """Return each coefficient's index, and whether it is below the middle cutpoint.

    The shape is (2, node_count, size, 1).
    """
    index = np.arange(size)
    node_indices = [
        (index, (index > 0) & (index <= (level_count - 1) // 2)) for level_count in level_counts
    ]
    return np.array(node_indices).swapaxes(0, 1)[..., None]
