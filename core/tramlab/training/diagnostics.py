"""Diagnostics of a finished node fit. Each reason continues the words "Node 'name'".

Networks hide separation, since their fit stops early regardless of the linear weights. It is
detected by fitting the linear terms alone, as a classical node, if a cheap check suggests it.
"""

import math
from collections.abc import Iterator

import numpy as np

from ..data.columns import Columns
from ..optim.recipes import Optimizer
from ..results import Status
from .node_fit import NodeFit

# One row determines a linear weight if it has this fraction of its parent's variance. With fewer
# rows than the minimum, that can happen in any column.
_DOMINANT_VARIANCE_FRACTION = 0.5
_MIN_ROWS_FOR_OUTLIERS = 50

# A linear shift with this standard deviation alone determines most outcomes.
_SEPARATION_SHIFT_SPREAD = 3.0


def diagnose_fit(fit: NodeFit, last_stage: Optimizer, columns: Columns) -> tuple[Status, str]:
    """Return the status to report for `fit`, and the reasons why it is unreliable, or ""."""
    status = fit.status
    reasons = []
    if status is Status.DIVERGED:
        reasons.append("diverged, and keeps its last finite weights. Lower the learning rate.")
    if status is Status.NO_FINITE_OPTIMUM:
        separated_names = fit.node.format_feature_names(
            fit.certificate.separated if fit.certificate else ()
        )
        reasons.append(
            f"has no finite optimum: {separated_names or 'its parents'} can predict some rows "
            "perfectly (separation). Merge rare levels or drop the term."
        )
    if _has_missed_optimum(fit, last_stage):
        reasons.append(
            f"did not reach its optimum ({status}). Look for outliers, or a parent that "
            "determines it."
        )
    linear_inputs = fit.encoder.linear_inputs
    if collinear := linear_inputs and linear_inputs.collinear_features:
        reasons.append(
            "has collinear terms, whose effects these rows cannot tell apart: "
            f"{fit.node.format_feature_names(collinear)}. Drop one of them or add rows."
        )
    reasons += _iter_outlier_reasons(fit, columns)
    if fit.misspecification:
        reasons.append(fit.misspecification.reason)
    if status is Status.CONVERGED and (
        collinear or (fit.misspecification and fit.misspecification.unidentified)
    ):
        status = Status.UNIDENTIFIED
    return status, " It ".join(reasons)


def _iter_outlier_reasons(fit: NodeFit, columns: Columns) -> Iterator[str]:
    """Yield a reason for each linear weight that is determined by a single row of `columns`."""
    linear_inputs, row_count = fit.encoder.linear_inputs, fit.info.rows
    if linear_inputs is None or row_count < _MIN_ROWS_FOR_OUTLIERS:
        return
    for parent, scale in linear_inputs.scales.items():
        if scale.counts:
            continue
        (mean,), (spread,) = scale.means, scale.spreads
        values = columns[parent]
        farthest = max(values.min(), values.max(), key=lambda value: abs(value - mean))
        if abs(farthest - mean) > spread * math.sqrt(_DOMINANT_VARIANCE_FRACTION * row_count):
            yield (
                f"has a weight for {parent!r} that rests on one value, {farthest:g}. Correct or "
                f"drop that row, or use the logarithm of {parent!r}, or a 'cs' edge."
            )


def _has_missed_optimum(fit: NodeFit, stage: Optimizer) -> bool:
    """Return whether an exact `stage` missed a classical optimum without a user's epoch limit."""
    if not (stage.exact and fit.info.classical):
        return False
    had_all_epochs = stage.epochs >= type(stage).epochs and fit.max_epochs == math.inf
    return fit.status is Status.STALLED or (fit.status is Status.MAX_EPOCHS and had_all_epochs)


def may_have_separation(fit: NodeFit, columns: Columns) -> bool:
    """Return whether a finished flexible node's linear weights may have no finite optimum."""
    linear_inputs = fit.encoder.linear_inputs
    if (
        fit.info.classical
        or linear_inputs is None
        or fit.status in (Status.DIVERGED, Status.STOPPED)
    ):
        return False
    weights = fit.weights.cpu().numpy()[fit.architecture.linear_shift_slice]
    if weights @ weights > _SEPARATION_SHIFT_SPREAD**2:  # The features are whitened.
        return True
    if not fit.encoder.outcome.has_point_masses:
        return False
    outcome = columns[fit.info.name]
    return any(
        _has_separated_level(columns[parent], len(scale.counts), outcome)
        if scale.counts
        else _has_separating_variation(columns[parent], outcome)
        for parent, scale in linear_inputs.scales.items()
    )


def _has_separated_level(levels: np.ndarray, level_count: int, outcome: np.ndarray) -> bool:
    """Return whether some level's outcomes are all at or above, or at or below, all others."""
    minima = np.full(level_count, outcome.max())
    maxima = np.full(level_count, outcome.min())
    np.minimum.at(minima, levels, outcome)
    np.maximum.at(maxima, levels, outcome)
    is_above = minima[:, None] >= maxima
    np.fill_diagonal(is_above, True)
    is_seen = minima <= maxima
    return bool((is_seen & (is_above.all(1) | is_above.all(0))).any())


def _has_separating_variation(parent: np.ndarray, outcome: np.ndarray) -> bool:
    """Return whether `parent` is constant except where `outcome` is at its minimum or maximum.

    An example is a dose that is nonzero only in rows with the highest outcome.
    """
    return any(np.ptp(parent[outcome != end]) == 0 for end in (outcome.min(), outcome.max()))
