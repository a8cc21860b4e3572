"""A continuous transform for interval-censored rows."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from ..heads import MIN_WIDTH, OPEN_BOUND, OPEN_WIDTH, Head, IntervalHead
from ..tensor_ops import get_constant
from .base import Backward, Transform

# Maps (middle, rise, is open above, is open below) to the head inputs.
_TO_HEAD_INPUTS = (
    (-1.0, -0.5, OPEN_BOUND, 0.0),
    (1.0, -0.5, 0.0, OPEN_BOUND),
    (0.0, 1.0, OPEN_WIDTH, OPEN_WIDTH),
)
_HEAD_INPUT_OFFSETS = (0.0, 0.0, MIN_WIDTH)
_TO_SPAN = tuple(zip(*_TO_HEAD_INPUTS))[:2]  # The backward pass of the first two columns.


@dataclass(frozen=True)
class Intervals(Transform):
    """`P(row) = sigmoid(h(upper) + shift) - sigmoid(h(lower) + shift)`, with the `h` of `inner`.

    An outcome is float64 of shape (2, row_count): the lower and upper `u`, one of which may be
    infinite. The basis is the span basis of `inner`, with one more entry that flags open ends.
    """

    head: ClassVar[Head] = IntervalHead(shift_sign=1.0)

    inner: Transform

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", self.inner.size)

    @property
    def is_linear(self) -> bool:
        return self.inner.is_linear

    def make_linear(self) -> Transform:
        """Return the intervals of the linear substitute of `inner`."""
        return self if self.is_linear else Intervals(self.inner.make_linear())

    def approximate(self, source: Transform, coefficients: np.ndarray) -> np.ndarray:
        """Return the coefficients of `inner` that approximate `source` with `coefficients`."""
        return self.inner.approximate(source, coefficients)

    def tabulate(self, coefficients: np.ndarray, point_count: int) -> np.ndarray:
        """Return `h` and `dh/du` of `inner` at `point_count` equally spaced points."""
        return self.inner.tabulate(coefficients, point_count)

    def compute_basis(self, outcome: Tensor) -> Tensor:
        """Return the span basis of the intervals `outcome`, followed by the open-end flags."""
        lower, upper, is_open = _split_open_ends(outcome)
        return torch.cat((self.inner.compute_span_basis(lower, upper), is_open[None, :, None]), 2)

    def forward(self, coefficients: Tensor, basis: Tensor) -> tuple[Tensor, Backward]:
        """Return the interval head's inputs for `basis`, and their backward function."""
        span, backward = self.inner.forward_span(coefficients, basis[:, :, :-1])
        to_span = get_constant(span, np.array, _TO_SPAN)
        return _span_to_head_inputs(span, basis[:, :, -1]), lambda gradient: backward(
            to_span @ gradient
        )

    def compute_head_inputs(self, coefficients: Tensor, outcome: Tensor) -> Tensor:
        """Return the head inputs for the intervals `outcome`, evaluating both ends in float64."""
        lower, upper, is_open = _split_open_ends(outcome)
        float64_coefficients = coefficients.double()  # The rise is prone to cancellation.
        start = self.inner.compute_value(float64_coefficients, lower)
        end = self.inner.compute_value(float64_coefficients, upper)
        span = torch.stack(((start + end) / 2, (end - start).clamp_min_(0)))
        return _span_to_head_inputs(span[None], is_open[None]).to(coefficients.dtype)

    def compute_hessian_blocks(
        self, basis: Tensor, curvature: Tensor, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the Hessian blocks of `Transform`, in terms of each interval's middle and rise."""
        span_basis = basis[0, :, :-1]
        middle, rise = span_basis
        upper_curvature, lower_curvature, width_curvature = curvature[0]
        middle_curvature = upper_curvature + lower_curvature
        mixed_curvature = (upper_curvature - lower_curvature) / 2
        rise_curvature = torch.add(width_curvature, middle_curvature, alpha=0.25)
        weighted_middle = (middle * middle_curvature).addcmul_(rise, mixed_curvature)
        weighted_rise = (middle * mixed_curvature).addcmul_(rise, rise_curvature)
        return torch.addmm(
            weighted_middle @ middle.T, weighted_rise, rise.T
        ), weighted_middle @ features.T

    def fit_marginal(self, outcome: np.ndarray) -> np.ndarray:
        """Return the coefficients of `inner` for sorted points `outcome` within the intervals."""
        return self.inner.fit_marginal(outcome)

    def compute_inverse(self, coefficients: Tensor, z: Tensor) -> Tensor:
        """Return the `u` at which the `h` of `inner` equals `z`."""
        return self.inner.compute_inverse(coefficients, z)

    def to_coefficients(self, theta: Tensor) -> Tensor:
        """Map `theta` to coefficients as `inner` does."""
        return self.inner.to_coefficients(theta)

    def compute_constraint_slope(self, theta: Tensor) -> Tensor:
        """Return the derivative of the constraint of `inner` at `theta`."""
        return self.inner.compute_constraint_slope(theta)

    def to_theta(self, coefficients: np.ndarray) -> np.ndarray:
        """Map `coefficients` to unconstrained parameters as `inner` does."""
        return self.inner.to_theta(coefficients)


def _split_open_ends(outcome: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return finite lower and upper ends, and the flags (open above, open below) of `outcome`.

    An open end is replaced by the other end. The flags have shape (2, row_count).
    """
    is_open = outcome.isinf()
    lower, upper = torch.where(is_open, outcome.flip(0), outcome)
    return lower, upper, is_open.flip(0).to(outcome.dtype)


def _span_to_head_inputs(span: Tensor, is_open: Tensor) -> Tensor:
    """Return the head inputs from each row's `span` (middle, rise) and `is_open` flags."""
    to_head_inputs = get_constant(span, np.array, _TO_HEAD_INPUTS).expand(len(span), -1, -1)
    offsets = get_constant(span, np.vstack, _HEAD_INPUT_OFFSETS)
    return torch.baddbmm(offsets, to_head_inputs, torch.cat((span, is_open), 1))
