"""The rational-quadratic spline transform."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..tensor_ops import get_constant
from .base import (
    MIN_INITIAL_RISE,
    Backward,
    Transform,
    build_cumulative_matrix,
    compute_empirical_logits,
    find_bin_indices,
    look_up_cells,
)
from .bernstein import Bernstein


@dataclass(frozen=True)
class Spline(Transform):
    """A monotone rational-quadratic spline (Durkan et al. 2019) with linear tails.

    At the offset `p` in a bin with the rise `r` and the end slopes `a` and `b`,

        h = start + r (r p^2 + a p (1 - p)) / (r (p^2 + (1 - p)^2) + (a + b) p (1 - p)).

    The coefficients are a location, the rise of each bin and the slope at each knot. The knots are
    equally spaced, which keeps the likelihood smooth. The basis has shape
    (node_count, 3, row_count): the bin, the offset in it, and the distance beyond the range.
    """

    bins: int = 8

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", 2 * self.bins + 2)

    @property
    def is_linear(self) -> bool:
        return False

    def make_linear(self) -> Transform:
        """Return a Bernstein polynomial with as many coefficients."""
        return Bernstein(self.size)

    def approximate(self, source: Transform, coefficients: np.ndarray) -> np.ndarray:
        """Interpolate the values and slopes of `source` with `coefficients` at the knots."""
        values, slopes = source.tabulate(coefficients, self.bins + 1)
        return np.concatenate(([values[(self.bins + 1) // 2]], np.diff(values), slopes / self.bins))

    def compute_basis(self, outcome: Tensor) -> Tensor:
        """Return the bin, the offset and the distance beyond the range of each `outcome`."""
        position = outcome * self.bins
        clamped = position.clamp(0, self.bins)
        cell = clamped.floor().clamp_max_(self.bins - 1)
        return torch.stack((cell, clamped - cell, position - clamped))[None]

    def _look_up_bins(self, coefficients: Tensor, cell: Tensor) -> tuple[Tensor, Backward]:
        """Return the start, rise and two end slopes of each bin in `cell`, and their backward."""
        table = get_constant(coefficients, _build_bin_table, self.bins).expand(
            len(coefficients), -1, -1
        )
        return look_up_cells(table, coefficients.new_zeros(()), self.bins, coefficients, cell)

    def forward(self, coefficients: Tensor, basis: Tensor) -> tuple[Tensor, Backward]:
        """Return `h` and `dh/du` for `basis`, and their backward function."""
        cell, offset, excess = basis.unbind(1)
        bin_parameters, backward_lookup = self._look_up_bins(coefficients, cell.long().unsqueeze(1))
        start, rise, left, right = bin_parameters.unbind(1)
        complement = 1 - offset
        near, mixed, far = complement * complement, offset * complement, offset * offset
        denominator = torch.addcmul(rise * (near + far), left + right, mixed)
        fraction = torch.addcmul(rise * far, left, mixed) / denominator
        blend = torch.addcmul(left * near, right, far).addcmul_(rise, mixed, value=2)
        slope = (rise / denominator).square() * blend

        def backward(gradient: Tensor) -> Tensor:
            grad_value, grad_slope = gradient.unbind(1)
            grad_log_slope = (grad_slope * self.bins).addcmul_(grad_value, excess).mul_(slope)
            grad_numerator = grad_value * rise / denominator
            grad_denominator = (
                (grad_numerator * fraction).addcdiv_(grad_log_slope, denominator, value=2).neg_()
            )
            grad_blend = grad_log_slope / blend
            grad_rise = (
                (grad_value * fraction)
                .addcmul_(grad_numerator, far)
                .addcmul_(grad_denominator, near + far)
            )
            grad_rise.addcmul_(grad_blend, mixed, value=2).addcdiv_(grad_log_slope, rise, value=2)
            grad_left = (grad_numerator + grad_denominator).mul_(mixed).addcmul_(grad_blend, near)
            grad_right = (grad_denominator * mixed).addcmul_(grad_blend, far)
            return backward_lookup(torch.stack((grad_value, grad_rise, grad_left, grad_right), 1))

        value = torch.addcmul(start, rise, fraction).addcmul_(slope, excess)
        return torch.stack((value, slope * self.bins), 1), backward

    def compute_span_basis(self, lower: Tensor, upper: Tensor) -> Tensor:
        """Return each interval's middle and width, which keep their precision in float32."""
        return torch.stack(((lower + upper) / 2, upper - lower))[None, :, None]

    def forward_span(self, coefficients: Tensor, basis: Tensor) -> tuple[Tensor, Backward]:
        """Return the mean and the difference of `h` at both interval ends, computed in float64."""
        middle, width = basis[:, :, 0].double().unbind(1)  # The rise is prone to cancellation.
        float64_coefficients = coefficients.double()

        def evaluate_end(u: Tensor) -> tuple[Tensor, Backward]:
            """Return `h` at `u`, of shape (node_count, row_count), and its backward function."""
            head_inputs, backward = self.forward(
                float64_coefficients, self.compute_basis(u)[0].transpose(0, 1)
            )
            return head_inputs[:, 0], lambda grad_value: backward(
                torch.stack((grad_value, grad_value * 0), 1)
            )

        start, backward_start = evaluate_end(middle - width / 2)
        end, backward_end = evaluate_end(middle + width / 2)

        def backward(gradient: Tensor) -> Tensor:
            grad_middle, grad_rise = gradient.double().unbind(1)
            half = grad_middle / 2
            return (backward_start(half - grad_rise) + backward_end(half + grad_rise)).to(
                basis.dtype
            )

        span = torch.stack(((start + end) / 2, (end - start).clamp_min(0)), 1)
        return span.to(basis.dtype), backward

    def fit_marginal(self, outcome: np.ndarray) -> np.ndarray:
        """Fit the knots to the empirical logits of the sorted `outcome`."""
        values = compute_empirical_logits(outcome, self.bins + 1)
        rises = np.maximum(np.diff(values), MIN_INITIAL_RISE / self.bins)
        padded = np.pad(rises, 1, mode="edge")
        slopes = np.sqrt(padded[1:] * padded[:-1])
        return np.concatenate(([values[(self.bins + 1) // 2]], rises, slopes))

    def compute_inverse(self, coefficients: Tensor, z: Tensor) -> Tensor:
        """Solve `h(u) = z`. Within a bin, the offset is the root of a quadratic."""
        knots = get_constant(z, build_cumulative_matrix, self.bins + 1, self.size) @ coefficients[0]
        cell = find_bin_indices(knots[1:-1], z)
        bin_parameters, _ = self._look_up_bins(coefficients, cell.view(1, 1, -1))
        start, rise, left, right = bin_parameters[0]
        clamped = z.clamp(knots[0], knots[-1])
        fraction = ((clamped - start) / rise).clamp(0, 1)
        b = left - fraction * (left + right - 2 * rise)
        root = (b * b + 4 * (rise - b) * rise * fraction).clamp_min(0).sqrt()
        # Use the form of the root that avoids cancellation.
        offset = torch.where(b > 0, 2 * rise * fraction / (b + root), (root - b) / (2 * (rise - b)))
        excess = z - clamped
        position = cell + offset + excess.clamp_max(0) / left + excess.clamp_min(0) / right
        return position / self.bins


def _build_bin_table(bins: int) -> np.ndarray:
    """Return the (1, 4 * bins, size) map from coefficients to bin starts, rises and end slopes."""
    identity = np.eye(2 * bins + 2)
    starts = build_cumulative_matrix(bins + 1, len(identity))[:-1]
    rises, slopes = identity[1 : bins + 1], identity[bins + 1 :]
    return np.vstack((starts, rises, slopes[:-1], slopes[1:]))[None]
