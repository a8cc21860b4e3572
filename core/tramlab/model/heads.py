"""Heads: a row's negative log-likelihood as a convex function of two or three head inputs.

Head inputs have shape (node_count, input_count, row_count). The loss has one summand per input, so
its Hessian is diagonal. The last input is a slope or a width, which must stay positive. The others
move with the shift.
"""

import numpy as np
import torch
from torch import Tensor

from .tensor_ops import compute_exponential_cdf, compute_softplus, get_constant

# The head inputs for an open bound, and for the width of an open interval. Their summands and
# derivatives vanish in both float32 and float64.
OPEN_BOUND = -1e30
OPEN_WIDTH = 40.0

MIN_WIDTH = 1e-18  # Keeps derivatives finite when a width underflows.
_TAIL_THRESHOLD = 3.0


class Head:
    """A loss of the latent `h + shift_sign * shift`, where `h` is the transform's value."""

    def __init__(self, shift_sign: float, directions: tuple[float, ...]) -> None:
        self.shift_sign = shift_sign
        self._input_signs = tuple(shift_sign * direction for direction in directions)

    def get_shift_signs(self, reference: Tensor) -> Tensor:
        """Return each head input's derivative in the shift, of shape (input_count, 1)."""
        return get_constant(reference, np.vstack, self._input_signs)

    def compute_loss(self, head_inputs: Tensor) -> Tensor:
        """Return the negative log-likelihood, of shape (node_count, row_count)."""
        raise NotImplementedError

    def compute_gradient(self, head_inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss's gradients with respect to `head_inputs` and to the shift.

        The second has shape (node_count, 1, row_count).
        """
        raise NotImplementedError

    def compute_curvature(self, head_inputs: Tensor) -> Tensor:
        """Return the diagonal of the loss's Hessian, in the shape of `head_inputs`."""
        raise NotImplementedError

    def compute_safeguarded_curvature(self, head_inputs: Tensor) -> Tensor:
        """Return the curvature, raised in the linear tails, where a Newton step overshoots.

        There it is the secant `gradient / input`, with which a step goes to zero and no further.
        """
        curvature = self.compute_curvature(head_inputs)
        shifted = head_inputs[:, :-1]
        secants = (self.compute_gradient(head_inputs)[0][:, :-1] / shifted).nan_to_num_(0, 0, 0)
        curvature[:, :-1] = torch.maximum(
            curvature[:, :-1], secants * (shifted.abs() > _TAIL_THRESHOLD)
        )
        return curvature


class DensityHead(Head):
    """The head `-log logistic_density(z) - log dh/du`, with the inputs `(z, dh/du)`."""

    def __init__(self) -> None:
        super().__init__(shift_sign=1.0, directions=(1.0, 0.0))

    def compute_loss(self, head_inputs: Tensor) -> Tensor:
        """Return each row's negative log-density, of shape (node_count, row_count)."""
        z, slope = head_inputs.unbind(1)
        return torch.sub(z, slope.log()).add_(compute_softplus(-z), alpha=2)

    def compute_gradient(self, head_inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients with respect to `(z, dh/du)` and to the shift."""
        # Wrapping a Python scalar would cost more than the operation.
        minus_one = get_constant(head_inputs, float, -1)
        # Correct for the slope; z is overwritten below.
        gradient = torch.div(minus_one, head_inputs)
        grad_z = gradient.narrow(1, 0, 1)
        torch.add(minus_one, head_inputs.narrow(1, 0, 1).sigmoid(), alpha=2, out=grad_z)
        return gradient, grad_z

    def compute_curvature(self, head_inputs: Tensor) -> Tensor:
        """Return the second derivatives with respect to `z` and `dh/du`."""
        z, slope = head_inputs.unbind(1)
        density = z.sigmoid().mul_(z.neg().sigmoid_())
        return torch.stack((density.mul_(2), slope.pow(-2)), 1)


class IntervalHead(Head):
    """The head `-log(sigmoid(upper) - sigmoid(lower))`, with the inputs `(-upper, lower, width)`.

    It equals `softplus(-upper) + softplus(lower) - log(1 - exp(-width))`. The width `upper - lower`
    is a separate input, so that nearly equal bounds lose no precision.
    """

    def __init__(self, shift_sign: float) -> None:
        super().__init__(shift_sign, directions=(-1.0, 1.0, 0.0))

    def compute_loss(self, head_inputs: Tensor) -> Tensor:
        """Return each interval's negative log-probability, of shape (node_count, row_count)."""
        bounds, width = head_inputs[:, :2], head_inputs[:, 2]
        return compute_softplus(bounds).sum(1) - compute_exponential_cdf(width).log()

    def compute_gradient(self, head_inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients with respect to `(-upper, lower, width)` and to the shift."""
        gradient = head_inputs.sigmoid()
        grad_upper, grad_lower, grad_width = gradient.split_with_sizes((1, 1, 1), 1)
        torch.expm1(head_inputs[:, 2:], out=grad_width).reciprocal_().neg_()
        grad_shift = grad_lower - grad_upper if self.shift_sign > 0 else grad_upper - grad_lower
        return gradient, grad_shift

    def compute_curvature(self, head_inputs: Tensor) -> Tensor:
        """Return the second derivatives with respect to `-upper`, `lower` and `width`."""
        curvature = head_inputs.sigmoid()
        curvature.addcmul_(curvature, curvature, value=-1)
        odds = head_inputs[:, 2].expm1().reciprocal_()
        torch.addcmul(odds, odds, odds, out=curvature[:, 2])
        return curvature


_EXPONENTIAL_TAIL_THRESHOLD = 40  # Beyond this, the logistic tail is exponential in float64.
_MIN_UNIFORM_DRAW = 1e-12  # Keeps a draw finite in a half-open interval.
_BOUND_MARGIN = 1e-9  # Keeps rounding from moving a draw across a bound.


def sample_truncated_logistic(head_inputs: Tensor, rng: np.random.Generator) -> Tensor:
    """Return a logistic draw within each row's interval, overwriting `head_inputs`.

    `head_inputs` has shape (3, row_count). The masses below and above the draw are computed
    separately, so that it stays accurate far in either tail.
    """
    bounds, width = head_inputs.split_with_sizes((2, 1))
    upper, lower = bounds
    upper.neg_()
    # Translating an interval within the exponential tail preserves its distribution.
    upper_excess = (lower - _EXPONENTIAL_TAIL_THRESHOLD).clamp_min_(0)
    distance = upper_excess.add_((upper + _EXPONENTIAL_TAIL_THRESHOLD).clamp_max_(0))
    translated = bounds - distance
    upper_masses, lower_masses = torch.stack((translated, -translated), 1).sigmoid_()
    fraction = rng.uniform(_MIN_UNIFORM_DRAW, 1 - _MIN_UNIFORM_DRAW, len(lower))
    mass_below, mass_above = upper_masses.lerp_(
        lower_masses, torch.from_numpy(fraction).to(lower.device)
    )
    draw = mass_below.div_(mass_above).log_().add_(distance)
    margin = width[0].mul_(0.25).clamp_max_(_BOUND_MARGIN)
    return draw.clamp_(lower.add_(margin), upper.sub_(margin))
