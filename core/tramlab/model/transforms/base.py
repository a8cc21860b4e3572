"""Base classes and shared helpers of the transforms."""

from collections.abc import Callable, Hashable, Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from ..heads import DensityHead, Head
from ..tensor_ops import compute_softplus

# Stored for an increment at its bound, since softplus never reaches zero.
MIN_INCREMENT = 1e-10

# Minimum sum of the initial increments, so that none starts with a vanishing gradient.
MIN_INITIAL_RISE = 0.4

# Keeps ties at the ends of the range from making the outer initial logits extreme.
_MIN_TAIL_PROBABILITY = 0.04

# Maps the gradient of the head inputs to the gradient of the coefficients.
type Backward = Callable[[Tensor], Tensor]


class Transform:
    """A monotone function `h` of the outcome, parameterized by `size` coefficients.

    Coefficient 0 is a free location, taken mid-range for good conditioning. The others are positive
    increments. Coefficients have shape (node_count, size, row_count), or (node_count, size, 1) if
    all rows share them. An outcome is a level index, or the value `u`, scaled to be 0 and 1 at the
    ends of the range.
    """

    head: ClassVar[Head] = DensityHead()

    # Whether a minibatch stage should first raise the increments that are at their bound.
    lifts_increments: ClassVar[bool] = True

    size: int

    @property
    def is_linear(self) -> bool:
        """Whether `h` is linear in the coefficients, which makes a classical node convex."""
        return True

    def make_linear(self) -> Transform:
        """Return this transform if it `is_linear`, or else a linear substitute of the same size."""
        return self

    def approximate(self, source: Transform, coefficients: np.ndarray) -> np.ndarray:
        """Return the coefficients whose `h` is near that of `source` with `coefficients`."""
        raise NotImplementedError

    def tabulate(self, coefficients: np.ndarray, point_count: int) -> np.ndarray:
        """Return `h` and `dh/du` at equally spaced points of [0, 1], as (2, point_count)."""
        points = torch.linspace(0, 1, point_count, dtype=torch.float64)
        return self.compute_head_inputs(torch.tensor(coefficients).view(1, -1, 1), points)[
            0
        ].numpy()

    @property
    def basis_size(self) -> int:
        """The approximate number of floating-point elements per row of the basis."""
        return 2 * self.size

    def estimate_footprint(self, per_row: bool) -> int:
        """Return the approximate number of tensor elements per row in a gradient pass.

        `per_row` tells whether each row has its own coefficients.
        """
        return 2 * self.size + 6

    def compute_basis(self, outcome: Tensor) -> Tensor:
        """Precompute what depends only on `outcome`, as a tensor of shape (1, ..., row_count)."""
        raise NotImplementedError

    def forward(self, coefficients: Tensor, basis: Tensor) -> tuple[Tensor, Backward]:
        """Return the unshifted head inputs for `basis`, and their backward function.

        The head inputs have shape (node_count, input_count, row_count).
        """
        raise NotImplementedError

    def compute_head_inputs(self, coefficients: Tensor, outcome: Tensor) -> Tensor:
        """Return one node's unshifted head inputs at `outcome`, for rows evaluated only once."""
        return self.forward(coefficients, self.compute_basis(outcome))[0]

    def compute_value(self, coefficients: Tensor, outcome: Tensor) -> Tensor:
        """Return one node's `h` at `outcome`, of shape (row_count,)."""
        return self.compute_head_inputs(coefficients, outcome)[0, 0]

    def compute_span_basis(self, lower: Tensor, upper: Tensor) -> Tensor:
        """Return the basis of the intervals [`lower`, `upper`], of shape (1, 2, ..., row_count)."""
        raise NotImplementedError

    def forward_span(self, coefficients: Tensor, basis: Tensor) -> tuple[Tensor, Backward]:
        """Return the mean and the difference of `h` at both interval ends, and their backward."""
        raise NotImplementedError

    def fit_marginal(self, outcome: np.ndarray) -> np.ndarray:
        """Return coefficients that approximate the distribution of `outcome` (sorted, if `u`)."""
        raise NotImplementedError

    def compute_inverse(self, coefficients: Tensor, z: Tensor) -> Tensor:
        """Return the outcome at which one node's `h` equals `z`, of shape (row_count,)."""
        raise NotImplementedError

    def compute_hessian_blocks(
        self, basis: Tensor, curvature: Tensor, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return two blocks of one node's Hessian, summed over rows, for a linear transform.

        The blocks are (coefficients, coefficients) and (coefficients, feature weights). `curvature`
        is the head's, and `features` has shape (feature_count, row_count).
        """
        raise NotImplementedError

    def to_coefficients(self, theta: Tensor) -> Tensor:
        """Map the unconstrained `theta` to coefficients: softplus of all except the location."""
        coefficients = compute_softplus(theta)
        coefficients.select(1, 0).copy_(theta.select(1, 0))
        return coefficients

    def compute_constraint_slope(self, theta: Tensor) -> Tensor:
        """Return the elementwise derivative of `to_coefficients` at `theta`."""
        slope = theta.sigmoid()
        slope.select(1, 0).fill_(1)
        return slope

    def to_theta(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the unconstrained parameters for one vector of `coefficients`."""
        positive = np.maximum(coefficients, MIN_INCREMENT)
        theta = positive + np.log(-np.expm1(-positive))
        theta[0] = coefficients[0]
        return theta

    @property
    def stack_key(self) -> Hashable:
        """A key that is equal for transforms that can share a stack."""
        return self

    def make_stacked(self, members: Sequence[Transform]) -> Transform:
        """Return one transform for a stack of `members`, at least as large as this one."""
        return self


def compute_empirical_logits(sorted_values: np.ndarray, knot_count: int) -> np.ndarray:
    """Return the logit of the empirical CDF at `knot_count` equally spaced points of [0, 1]."""
    ranks = sorted_values.searchsorted(np.arange(knot_count) / (knot_count - 1), side="right") + 0.5
    cdf = np.minimum(
        np.maximum(ranks / (len(sorted_values) + 1), _MIN_TAIL_PROBABILITY),
        1 - _MIN_TAIL_PROBABILITY,
    )
    return np.log(cdf / (1 - cdf))


def find_bin_indices(knots: Tensor, z: Tensor) -> Tensor:
    """Count the sorted `knots`, of shape (knot_count, row_count or 1), below each `z`."""
    if knots.shape[1] == 1:
        return torch.bucketize(z, knots[:, 0].contiguous())
    # Float kernels are far faster than boolean ones.
    return (z - knots).clamp_min_(0).sign_().sum(0).long()


def look_up_cells(
    table: Tensor, offset: Tensor, cell_count: int, coefficients: Tensor, index: Tensor
) -> tuple[Tensor, Backward]:
    """Return each row's cell of `table @ coefficients + offset`, and the backward function.

    `table` has shape (node_count, output_count * cell_count, size), and `index` has shape
    (node_count, 1, row_count).
    """
    node_count, _, row_count = coefficients.shape
    per_row = row_count > 1
    values = torch.baddbmm(offset, table, coefficients)
    shape = (node_count, -1, cell_count, row_count) if per_row else (node_count, -1, cell_count)
    index = index.expand(-1, table.shape[1] // cell_count, -1)
    if per_row:
        index = index.unsqueeze(2)

    def backward(gradient: Tensor) -> Tensor:
        sums = torch.zeros_like(values)
        sums.view(shape).scatter_add_(2, index, gradient.unsqueeze(2) if per_row else gradient)
        return torch.bmm(table.mT, sums)

    selected = values.view(shape).gather(2, index)
    return selected.squeeze(2) if per_row else selected, backward


def build_cumulative_matrix(count: int, size: int) -> np.ndarray:
    """Return the (count, size) map from a middle value and increments to increasing values."""
    sums = np.tril(np.ones((count, size)))
    sums[:, 1:] -= sums[count // 2, 1:].copy()
    return sums


class LinearBasisTransform(Transform):
    """A transform whose `h` and `dh/du` are `basis @ coefficients`.

    The basis has shape (node_count, 2, size, row_count).
    """

    def forward(self, coefficients: Tensor, basis: Tensor) -> tuple[Tensor, Backward]:
        """Return `basis @ coefficients`, and its backward function."""
        if coefficients.shape[2] > 1:
            return _forward_per_row(coefficients, basis)
        node_count, _, size, row_count = basis.shape
        pairs = basis.flatten(0, 1)

        def backward(gradient: Tensor) -> Tensor:
            grad_per_input = torch.bmm(gradient.view(-1, 1, row_count), pairs.mT)
            return grad_per_input.view(node_count, 2, size, 1).sum(1)

        doubled = torch.cat((coefficients, coefficients), 1).view(-1, 1, size)
        return torch.bmm(doubled, pairs).view(node_count, 2, row_count), backward

    def compute_span_basis(self, lower: Tensor, upper: Tensor) -> Tensor:
        """Return the mean and the difference of the bases of `h` at `lower` and `upper`."""
        start, end = self.compute_basis(lower)[0, 0], self.compute_basis(upper)[0, 0]
        basis = start.new_empty(1, 2, *start.shape)
        middle, rise = basis[0]
        torch.lerp(start, end, 0.5, out=middle)
        # Neither an increment nor the location may give a negative rise by rounding.
        torch.sub(end, start, out=rise).clamp_min_(0)
        rise[0] = 0
        return basis

    def forward_span(self, coefficients: Tensor, basis: Tensor) -> tuple[Tensor, Backward]:
        """Apply `forward` to a span `basis`, which has the same layout."""
        return self.forward(coefficients, basis)

    def compute_hessian_blocks(
        self, basis: Tensor, curvature: Tensor, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the Hessian blocks of `Transform`, as curvature-weighted products of `basis`."""
        pairs = basis[0]
        weighted = pairs * curvature.transpose(0, 1)
        return torch.bmm(weighted, pairs.mT).sum(0), weighted[0] @ features.T


def _forward_per_row(coefficients: Tensor, basis: Tensor) -> tuple[Tensor, Backward]:
    """Return `basis @ coefficients` for per-row coefficients, and its backward function."""
    values, slopes = basis.unbind(1)

    def backward(gradient: Tensor) -> Tensor:
        grad_value, grad_slope = gradient.split_with_sizes((1, 1), 1)
        return (values * grad_value).addcmul_(slopes, grad_slope)

    return (basis * coefficients.unsqueeze(1)).sum(2), backward
