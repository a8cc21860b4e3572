"""The affine transform."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .base import MIN_INCREMENT, LinearBasisTransform

_LOGISTIC_CENTRAL_RANGE = 2 * math.log(19)  # From the 5% to the 95% quantile.


@dataclass(frozen=True)
class Affine(LinearBasisTransform):
    """The transform `h = a + exp(b) * (u - 1/2)`."""

    size = 2

    def compute_basis(self, outcome: Tensor) -> Tensor:
        """Return the basis of `h` and `dh/du` at `outcome`, of shape (1, 2, 2, row_count)."""
        one, zero = torch.ones_like(outcome), torch.zeros_like(outcome)
        return torch.stack((one, outcome - 0.5, zero, one)).view(1, 2, 2, -1)

    def compute_head_inputs(self, coefficients: Tensor, outcome: Tensor) -> Tensor:
        """Return `h` and `dh/du` at `outcome`, of shape (1, 2, row_count)."""
        expanded = coefficients.expand(-1, -1, len(outcome))
        head_inputs = expanded.clone(memory_format=torch.contiguous_format)
        value, slope = head_inputs[0]
        value.addcmul_(slope, outcome - 0.5)
        return head_inputs

    def fit_marginal(self, outcome: np.ndarray) -> np.ndarray:
        """Return coefficients that match the median and central range of the sorted `outcome`."""
        median = outcome[len(outcome) // 2]
        return np.array([_LOGISTIC_CENTRAL_RANGE * (0.5 - median), _LOGISTIC_CENTRAL_RANGE])

    def compute_inverse(self, coefficients: Tensor, z: Tensor) -> Tensor:
        """Return the `u` at which `h` equals `z`, in closed form."""
        return (z - coefficients[0, 0]) / coefficients[0, 1] + 0.5

    def to_coefficients(self, theta: Tensor) -> Tensor:
        """Return the coefficients `(a, exp(b))` for `theta = (a, b)`."""
        return torch.cat((theta[:, :1], theta[:, 1:].exp()), 1)

    def compute_constraint_slope(self, theta: Tensor) -> Tensor:
        """Return `(1, exp(b))`, the derivatives of the coefficients at `theta = (a, b)`."""
        slope = theta.exp()
        slope.select(1, 0).fill_(1)
        return slope

    def to_theta(self, coefficients: np.ndarray) -> np.ndarray:
        """Return `theta = (location, log(slope))` for one vector of `coefficients`."""
        location, slope = coefficients
        return np.array([location, math.log(max(slope, MIN_INCREMENT))])
