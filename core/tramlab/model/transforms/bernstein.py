"""The Bernstein transform."""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..tensor_ops import get_constant
from .base import (
    MIN_INITIAL_RISE,
    LinearBasisTransform,
    Transform,
    compute_empirical_logits,
    find_bin_indices,
)

_TINY = 1e-30  # Replaces zero in a logarithm or a denominator.
_MIN_LOG2 = -60  # Keeps slow subnormal numbers out of the basis.

# A grid shared by all rows can be fine enough that one Newton step completes the inversion.
_SHARED_GRID_CELLS = 1024
_MAX_NEWTON_STEPS = 60  # Enough for bisection alone to reach float64's precision.


class _ControlPolygon(NamedTuple):
    """One node's control polygon. The last axis is the rows, or has length 1 if they share it."""

    points: Tensor  # All control points except the last.
    increments: Tensor  # The distinct increments.


@dataclass(frozen=True)
class Bernstein(LinearBasisTransform):
    """A Bernstein polynomial of degree `M = n_coeffs + 1` on [0, 1], continued as a straight line.

        h(u) = sum_k point_k * choose(M, k) * u^k * (1 - u)^(M - k)

    The control points do not decrease (Hothorn, Möst and Bühlmann 2018). Their first two
    increments are equal, and so are the last two, as in zuko. With the polynomials `P` of degree
    `M - 1` at `c`, which is `u` clipped to [0, 1], one step of de Casteljau's rule gives:

        slope = M * sum_k increment_k * P_k
        h = sum_k point_k * P_k + (c / M + u - c) * slope
    """

    n_coeffs: int = 20

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", self.n_coeffs)

    def compute_basis(self, outcome: Tensor) -> Tensor:
        """Return the basis of `h` and `dh/du` at `outcome`, of shape (1, 2, size, row_count)."""
        products = get_constant(
            outcome, _build_basis_matrix, self.size
        ) @ self._compute_polynomials(outcome)
        basis = products.view(2, self.size, -1)
        basis[0].addcmul_(basis[1], self._compute_slope_factor(outcome))
        return basis[None]

    def compute_head_inputs(self, coefficients: Tensor, outcome: Tensor) -> Tensor:
        """Return `h` and `dh/du` at `outcome` directly from the control polygon."""
        return self._evaluate_polygon(self._make_polygon(coefficients), outcome)[None]

    def _make_polygon(self, coefficients: Tensor) -> _ControlPolygon:
        """Return the control polygon of one node's `coefficients`."""
        points = (
            get_constant(coefficients, _build_leading_point_matrix, self.size) @ coefficients[0]
        )
        return _ControlPolygon(points, increments=coefficients[0, 1:])

    def _evaluate_polygon(self, polygon: _ControlPolygon, u: Tensor) -> Tensor:
        """Return `h` and `dh/du` for `polygon` at `u`, of shape (2, row_count)."""
        polynomials = self._compute_polynomials(u)
        head_inputs = u.new_empty(2, len(u))
        value, slope = head_inputs
        _combine_polynomials(polygon.points, polynomials, out=value)
        polynomials[1].add_(polynomials[0])  # The outer increments equal their neighbours.
        polynomials[-2].add_(polynomials[-1])
        _combine_polynomials(polygon.increments, polynomials[1:-1], out=slope)
        value.addcmul_(self._compute_slope_factor(u), slope.mul_(self.size + 1))
        return head_inputs

    def _compute_slope_factor(self, u: Tensor) -> Tensor:
        """Return `c / M + u - c`, the factor of the slope in `h`."""
        return torch.add(u, u.clamp(0, 1), alpha=1 / (self.size + 1) - 1)

    def _compute_polynomials(self, u: Tensor) -> Tensor:
        """Return the polynomials of degree `M - 1` at the clipped `u`, as (size + 1, row_count)."""
        log_ends = torch.stack((u, 1 - u)).clamp_(_TINY, 1).log2_()
        with_ones = torch.nn.functional.pad(log_ends, (0, 0, 1, 0), value=1)
        logs = get_constant(u, _build_log_polynomial_matrix, self.size) @ with_ones
        return logs.clamp_min_(_MIN_LOG2).exp2_()

    def fit_marginal(self, outcome: np.ndarray) -> np.ndarray:
        """Fit the control points to the empirical logits of the sorted `outcome`."""
        return self._fit_control_points(compute_empirical_logits(outcome, self.size + 2))

    def approximate(self, source: Transform, coefficients: np.ndarray) -> np.ndarray:
        """Fit the control points to the `h` of `source` with `coefficients`."""
        return self._fit_control_points(source.tabulate(coefficients, self.size + 2)[0])

    def _fit_control_points(self, points: np.ndarray) -> np.ndarray:
        """Return coefficients with positive increments, whose control points are near `points`."""
        coefficients = np.maximum(
            _build_pseudoinverse(self.size) @ points, MIN_INITIAL_RISE / self.size
        )
        coefficients[0] = points[(self.size + 1) // 2]
        return coefficients

    def compute_inverse(self, coefficients: Tensor, z: Tensor) -> Tensor:
        """Solve `h(u) = z` by Newton steps in a bracket from a grid, or directly in a tail."""
        cell_count = 2 * self.size if coefficients.shape[2] > 1 else _SHARED_GRID_CELLS
        grid = get_constant(z, _build_grid_matrix, self.size, cell_count) @ coefficients[0]
        cell = find_bin_indices(grid[1:-1], z)[None]
        left, right = (grid.expand(-1, len(z)).gather(0, index)[0] for index in (cell, cell + 1))
        clamped_z = z.clamp(grid[0], grid[-1])
        fraction = ((clamped_z - left) / (right - left)).nan_to_num_(0.5).clamp_(0, 1)
        low = cell[0].to(z.dtype) / cell_count
        polygon = self._make_polygon(coefficients)
        u = self._solve_newton(
            polygon, clamped_z, u=low + fraction / cell_count, low=low, high=low + 1 / cell_count
        )
        excess = z - clamped_z
        end_slopes = coefficients[0, [1, -1]] * (self.size + 1)
        return u + excess.clamp_max(0) / end_slopes[0] + excess.clamp_min(0) / end_slopes[1]

    def _solve_newton(
        self, polygon: _ControlPolygon, target: Tensor, u: Tensor, low: Tensor, high: Tensor
    ) -> Tensor:
        """Solve `h(u) = target` from the guess `u`. A step outside [`low`, `high`] bisects."""
        tolerance = torch.finfo(u.dtype).eps ** 0.5 / 4  # The error is squared by each step.
        solution = torch.empty_like(u)
        pending = torch.arange(len(u), device=u.device)
        for _ in range(_MAX_NEWTON_STEPS):
            value, slope = self._evaluate_polygon(polygon, u)
            error = value - target
            low = torch.where(error < 0, u, low)
            high = torch.where(error > 0, u, high)
            step = error / slope.clamp_min(_TINY)
            trial = u - step
            is_unconverged = (step.abs() > tolerance) & (high - low > tolerance**2 * 32)
            leaves_bracket = is_unconverged & ((trial <= low) | (trial >= high))
            u = torch.where(leaves_bracket, (low + high) / 2, trial.clamp(low, high))
            solution[pending] = u
            remaining = is_unconverged.nonzero()[:, 0]
            if not len(remaining):
                break
            if len(remaining) < len(pending) / 2:  # Compacting costs more otherwise.
                pending, u, target = pending[remaining], u[remaining], target[remaining]
                low, high = low[remaining], high[remaining]
                if polygon.points.shape[1] > 1:
                    polygon = _ControlPolygon(
                        *(part.index_select(1, remaining) for part in polygon)
                    )
        return solution


def _combine_polynomials(weights: Tensor, polynomials: Tensor, out: Tensor) -> None:
    """Write the sum of `polynomials` times `weights`, shared or per row, to `out`."""
    if weights.shape[1] == 1:
        torch.mv(polynomials.T, weights[:, 0], out=out)
    else:
        torch.linalg.vecdot(weights, polynomials, dim=0, out=out)


def _build_log_polynomial_matrix(degree: int) -> np.ndarray:
    """Return the (degree + 1, 3) map from `(1, log2 u, log2 (1 - u))` to each polynomial's log2."""
    return np.array([[math.log2(math.comb(degree, k)), k, degree - k] for k in range(degree + 1)])


def _build_control_point_matrix(size: int) -> np.ndarray:
    """Return the (size + 2, size) map from coefficients to control points.

    Coefficient 0 is `h(1/2)`.
    """
    degree = size + 1
    increments = np.eye(size)[[1, *range(1, size), size - 1]]
    points = np.vstack((np.zeros(size), increments.cumsum(0)))
    midpoint_weights = np.array([math.comb(degree, k) / 2**degree for k in range(degree + 1)])
    points -= midpoint_weights @ points
    points[:, 0] = 1
    return points


@cache
def _build_pseudoinverse(size: int) -> np.ndarray:
    """Return the map from control points to their least-squares coefficients."""
    return np.linalg.pinv(_build_control_point_matrix(size))


def _build_leading_point_matrix(size: int) -> np.ndarray:
    """Return the map from coefficients to all control points except the last."""
    return _build_control_point_matrix(size)[:-1]


def _build_basis_matrix(size: int) -> np.ndarray:
    """Return the (2 * size, size + 1) map from polynomials to the point and slope bases."""
    points = _build_control_point_matrix(size)
    return np.hstack((points[:-1], (size + 1) * np.diff(points, axis=0))).T.copy()


def _build_grid_matrix(size: int, cell_count: int) -> np.ndarray:
    """Return the (cell_count + 1, size) map from coefficients to `h` at equally spaced points."""
    points = torch.linspace(0, 1, cell_count + 1, dtype=torch.float64)
    return Bernstein(size).compute_basis(points)[0, 0].T.contiguous().numpy()
