"""Minimization of a quadratic model whose last coordinates must stay non-negative."""

import numpy as np
lazy from scipy.linalg.lapack import dpotrf, dpotrs, dtrtrs
lazy from scipy.optimize import nnls

# Fractions of the diagonal that are added in turn until the Cholesky factorization succeeds.
_RIDGES = (1e-14, 1e-10, 1e-6, 1e-2)
_MIN_DIAGONAL = 1e-3  # Also damps directions without curvature.


def solve_bounded_step(
    metric: np.ndarray, gradient: np.ndarray, x: np.ndarray, free_count: int
) -> np.ndarray | None:
    """Return the `d` that minimizes `gradient' d + d' metric d / 2`, or None if no ridge helps.

    The constraint is `(x + d)[free_count:] >= 0`. With `metric = R' R` for an upper triangular `R`,
    the last block of `R` gives a non-negative least squares problem in the bounded coordinates.
    """
    for ridge in _RIDGES:
        damped = metric.copy()
        damped.flat[:: len(damped) + 1] += ridge * (metric.diagonal() + _MIN_DIAGONAL)
        factor, failed = dpotrf(damped.T, overwrite_a=True)
        if failed or not np.isfinite(factor[-1, -1]):
            continue
        step = -dpotrs(factor, gradient)[0]
        if not (x[free_count:] + step[free_count:] < 0).any():
            return step
        whitened_gradient = dtrtrs(factor, gradient, trans=1)[0]
        block = factor[free_count:, free_count:]
        try:
            bounded, _ = nnls(block, block @ x[free_count:] - whitened_gradient[free_count:])
        except RuntimeError:
            continue
        step[free_count:] = bounded - x[free_count:]
        remainder = (
            -whitened_gradient[:free_count] - factor[:free_count, free_count:] @ step[free_count:]
        )
        step[:free_count] = dtrtrs(factor[:free_count, :free_count], remainder)[0]
        return step
    return None
