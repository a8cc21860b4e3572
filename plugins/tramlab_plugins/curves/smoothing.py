"""Smoothness priors, whose variances are estimated from the data.

`edf` stands for effective degrees of freedom.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Self

import numpy as np
lazy from scipy.linalg.lapack import dpotrf, dtrtrs

from tramlab import ConvexForm, Point

# A contrast's weight in another's variance decreases by a factor of e over this index distance.
_KERNEL_BANDWIDTH = 0.7
_EDF_OFFSET = 0.6  # A fixed cost of any roughness. Without it, a small data set is interpolated.
_MAX_EDF_PER_ROW = 0.2  # Above this, the marginal likelihood can favour interpolating every row.
_SHRINKAGE_EXPONENT = 6  # The edf decrease only with a low power of the variance.
_RESTORED_VARIANCE_FRACTION = 0.01  # Of the initial variance.
_RIDGE = 1e-10  # For directions that neither the data nor a penalty determine.
_MIN_EDF = 1e-9
_MIN_VARIANCE = 1e-8


@dataclass(eq=False, kw_only=True)
class ContrastPrior:
    """Independent zero-mean normal priors on the values `contrasts @ x[columns]`.

    The variances follow the marginal likelihood by the update of Fellner and Schall (Wood and
    Fasiolo 2017). Each is shrunk toward a pooled variance as under Student's t with one degree of
    freedom, so that a curve can jump at one knot and stay smooth elsewhere. With `K` an
    exponential kernel over neighbouring contrasts:

        edf = 1 - posterior_variance / variance
        pooled <- pooled * sum(value^2 / variance) / (sum(edf) + 0.6)
        variance <- (pooled + K value^2) / (1 + K edf)

    `directions` adds `directions @ directions.T` to the covariance. The update ignores it.
    """

    columns: slice
    contrasts: np.ndarray  # (contrast_count, column_count)
    initial_variance: float
    pooled_variance: float
    estimated_variances: np.ndarray  # (contrast_count,)
    min_variance: float | np.ndarray = _MIN_VARIANCE
    has_edf_limit: bool = True  # Whether it shares the limit on the total edf per row.
    directions: np.ndarray | None = None  # (contrast_count, direction_count)
    edf: np.ndarray = field(init=False)  # How far the data determine each contrast, in [0, 1].
    _posterior: tuple[np.ndarray, np.ndarray] = field(init=False)  # Means and variances.

    @classmethod
    def from_variance(cls, columns: slice, contrasts: np.ndarray, variance: float) -> Self:
        """Create a prior on `contrasts @ x[columns]` whose variances all start at `variance`."""
        return cls(
            columns=columns,
            contrasts=contrasts,
            initial_variance=variance,
            pooled_variance=variance,
            estimated_variances=np.full(len(contrasts), variance),
        )

    @property
    def variances(self) -> np.ndarray:
        """The variances in effect: the estimates, floored at `min_variance`."""
        return np.maximum(self.estimated_variances, self.min_variance)

    def shrink_variances(self, divisor: float) -> None:
        """Divide the pooled and the estimated variances by `divisor`."""
        self.pooled_variance = max(self.pooled_variance / divisor, _MIN_VARIANCE)
        self.estimated_variances = self.estimated_variances / divisor

    def restore_variances(self) -> None:
        """Raise all variances to at least 1% of the initial one, before fitting on more rows.

        More rows may reveal new structure, and the update cannot recover a variance from zero.
        """
        floor = _RESTORED_VARIANCE_FRACTION * self.initial_variance
        self.pooled_variance = max(self.pooled_variance, floor)
        self.estimated_variances = np.maximum(self.estimated_variances, floor)

    def update_variances(self, values: np.ndarray, posterior_variances: np.ndarray) -> None:
        """Apply one Fellner-Schall update, from the contrasts' `values` at the penalized optimum.

        `values` and their `posterior_variances` have the shape (contrast_count,).
        """
        self._posterior = values, posterior_variances
        variances, squares = self.variances, values**2
        self.edf = np.maximum(1 - posterior_variances / variances, _MIN_EDF)
        factor = (squares / variances).sum() / (self.edf.sum() + _EDF_OFFSET)
        pooled = self.pooled_variance = max(self.pooled_variance * factor, _MIN_VARIANCE)
        kernel = _build_kernel(len(values))
        self.estimated_variances = (pooled + kernel @ squares) / (1 + kernel @ self.edf)

    def compute_squared_z_scores(self) -> np.ndarray:
        """Return each contrast's squared z-score without its own prior, as of the last update."""
        values, posterior_variances = self._posterior
        return values**2 / (posterior_variances * self.edf)


@cache
def _build_kernel(size: int) -> np.ndarray:
    """Return the matrix `exp(-|i - j| / bandwidth)`, of shape (size, size)."""
    indices = np.arange(size)
    return np.exp(-np.abs(indices - indices[:, None]) / _KERNEL_BANDWIDTH)


class JointPrior:
    """The product of several `ContrastPrior`s, over all coordinates of a convex form."""

    def __init__(self, priors: Sequence[ContrastPrior], form: ConvexForm) -> None:
        self._row_count = form.rows
        self._ridge = form.ridge()
        self._spans: dict[ContrastPrior, slice] = {}  # Each prior's rows of `_contrasts`.
        contrast_count = sum(len(prior.contrasts) for prior in priors)
        self._contrasts = np.zeros((contrast_count, len(self._ridge)))
        offset = 0
        for prior in priors:
            if len(prior.contrasts):
                self._spans[prior] = span = slice(offset, offset + len(prior.contrasts))
                self._contrasts[span, prior.columns] = prior.contrasts
                offset = span.stop

    @property
    def has_directions(self) -> bool:
        """Whether any prior has a direction of additional variance."""
        return any(prior.directions is not None and prior.directions.size for prior in self._spans)

    def compute_penalty(self) -> np.ndarray:
        """Return the prior's precision matrix divided by the row count, of shape (size, size)."""
        variances = np.empty(len(self._contrasts))
        for prior, span in self._spans.items():
            variances[span] = prior.variances
        weighted = self._contrasts.T / (self._row_count * variances)
        for prior, span in self._spans.items():
            if (directions := prior.directions) is not None and directions.size:
                scaled = directions.T / variances[span]  # The Woodbury identity.
                capacitance = np.eye(len(scaled)) + scaled @ directions
                weighted[:, span] -= (
                    weighted[:, span] @ directions @ np.linalg.solve(capacitance, scaled)
                )
        return weighted @ self._contrasts + self._ridge

    def update_variances(self, point: Point) -> None:
        """Update all variances on the quadratic model at `point`, which needs no pass over rows.

        Raise `numpy.linalg.LinAlgError` if the penalized Hessian is not positive definite.
        """
        if not self._spans:
            return
        penalty = self.compute_penalty()
        precision = point.hessian + penalty
        precision.flat[:: len(precision) + 1] += _RIDGE * (1 + precision.diagonal())
        cholesky_factor, info = dpotrf(precision.T, overwrite_a=True)
        if info:
            raise np.linalg.LinAlgError(
                f"The penalized Hessian is not positive definite: dpotrf returned {info=}."
            )
        whitened, _ = dtrtrs(cholesky_factor, self._contrasts.T, trans=1)
        posterior_variances = np.einsum("ij,ij->j", whitened, whitened) / self._row_count
        step, _ = point.step(point.hessian, penalty)
        values = self._contrasts @ (point.x + step)
        for prior, span in self._spans.items():
            prior.update_variances(values[span], posterior_variances[span])
        limited_priors = [prior for prior in self._spans if prior.has_edf_limit]
        total_edf = sum(prior.edf.sum() for prior in limited_priors)
        edf_ratio = total_edf / (_MAX_EDF_PER_ROW * self._row_count)
        if edf_ratio > 1:
            for prior in limited_priors:
                prior.shrink_variances(edf_ratio**_SHRINKAGE_EXPONENT)
