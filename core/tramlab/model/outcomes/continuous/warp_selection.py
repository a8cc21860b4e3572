"""Selection of a column's warps from its sorted training values.

The warped values should be approximately linear in their empirical logits. The transform then has
little left to fit, wherever the parents shift a row. If the parents cause the skew, a milder warp
is better, and `conditional_warps` selects it.
"""

import math
from dataclasses import astuple

import numpy as np

from ....data.scaling import compute_central_range
from .support import Support
from .support_inference import MIN_INTERIOR_MASS_ROWS, ValueCounts
from .warps import Asinh, BoundedIdentity, Knots, Logarithm, Warp, apply_warps

# A logarithm's slack, as a fraction of the minimum distance of a row from its bound.
_SLACK_FRACTION = 1e-9

# A bound more than this many ranges from the data gets no logarithm, which would lose precision.
_MAX_BOUND_DISTANCE = 100

# The margin of a logarithm's `reach` beyond its values at the bound and at the farthest row.
_LOG_MARGIN = 25

_QUANTILE_COUNT = 48  # Quantiles at which a warp is evaluated, evenly spaced in logits.
_ASINH_SCALES = np.logspace(-7, 0.5, 23)  # Candidates, as fractions of the range.
_MILD_ASINH_SCALES = (1.0, 0.25)  # Alternatives given parents, in widths of the central 90%.
_MAX_RANGE_TO_IQR = 1e3  # Caps the range, which outliers inflate.
_MIN_SPIKE_FRACTION = 0.1  # A point mass with this fraction of the rows would attract the asinh.

# asinh is used if this fraction of the logits' variance is nonlinear without it, and it removes at
# least half of that. The threshold is higher after a logarithm.
_MAX_NONLINEARITY = 0.005
_MAX_NONLINEARITY_AFTER_LOG = 0.03

# Next to a point mass at a bound, knots are put at these quantiles of the interior rows.
_BOUNDARY_KNOT_FRACTIONS = (0.03, 0.12)
_MIN_ROWS_BEFORE_KNOT = 30

_PSEUDOCOUNT = 0.1  # Added to the row count between knots, so that an empty segment still rises.


def fit_marginal_warps(sorted_values: np.ndarray, support: Support) -> tuple[Warp, ...]:
    """Return the smooth warps that linearize the logits of `sorted_values`, in order."""
    warps: tuple[Warp, ...] = ()
    if logarithm := _fit_logarithm(sorted_values, support):
        warps += (logarithm,)
    if asinh := _fit_asinh(sorted_values, support, warps):
        warps += (asinh,)
    return warps


def propose_milder_warps(
    marginal_warps: tuple[Warp, ...], sorted_values: np.ndarray
) -> list[tuple[Warp, ...]]:
    """Return alternatives to `marginal_warps` with the same bounds, in order of preference."""
    candidates = [marginal_warps[:1]] if len(marginal_warps) > 1 else []
    linear: tuple[Warp, ...] = ()
    if isinstance(warp := marginal_warps[0], Logarithm):
        linear = (BoundedIdentity(*astuple(warp)),)
        bounds = [bound for bound in (warp.low, warp.high) if bound is not None]
        median = sorted_values[len(sorted_values) // 2]
        centre, min_scale = min(bounds, key=lambda bound: abs(bound - median)), 0.0
    else:
        assert isinstance(warp, Asinh)
        centre, min_scale = warp.centre, warp.scale
    low, high = compute_central_range(sorted_values)
    scales = [fraction * (high - low) for fraction in _MILD_ASINH_SCALES]
    asinhs = [Asinh(centre, scale, warp.first, warp.last) for scale in scales if scale > min_scale]
    return [*candidates, linear, *((*linear, asinh) for asinh in asinhs)]


def append_knots(
    warps: tuple[Warp, ...], sorted_values: np.ndarray, support: Support, is_shift_only: bool
) -> tuple[Warp, ...]:
    """Return the smooth `warps`, followed by knots if `sorted_values` have point masses.

    `is_shift_only` means that no parent changes the transform. Otherwise some rows may never be at
    a bound, and need the resolution next to it that knots there would remove.
    """
    positions = _select_knot_positions(sorted_values, support, include_bounds=is_shift_only)
    if len(positions):
        warps += (_fit_knots(sorted_values, support, positions, warps),)
    return warps


def _fit_logarithm(sorted_values: np.ndarray, support: Support) -> Logarithm | None:
    """Return a logarithm for the nearby bounds of `support` that no value reaches, or None."""
    if support.whole:
        return None
    max_distance = _MAX_BOUND_DISTANCE * (sorted_values[-1] - sorted_values[0])
    low = support.low if 0 < sorted_values[0] - support.low < max_distance else None
    high = support.high if 0 < support.high - sorted_values[-1] < max_distance else None
    distances = [
        np.abs(sorted_values[[0, -1]] - bound) for bound in (low, high) if bound is not None
    ]
    if not distances:
        return None
    slack = max(_SLACK_FRACTION * float(np.min(distances)), np.finfo(float).tiny)
    max_log = max(abs(math.log(slack)), abs(math.log(np.max(distances))))
    first, last = sorted_values[[0, -1]].tolist()
    return Logarithm(low, high, slack, min(max_log + _LOG_MARGIN, 700), first, last)


def _fit_asinh(
    sorted_values: np.ndarray, support: Support, previous_warps: tuple[Warp, ...]
) -> Asinh | None:
    """Return the asinh after `previous_warps` that best linearizes the logits, or None.

    None means that the logits are linear enough already, or that the gain is too small.
    """
    values, logits, weights = _select_quantiles(sorted_values, support)
    y = apply_warps(previous_warps, values)
    if len(y) == 0 or y[0] == y[-1]:
        return None
    base_nonlinearity = _compute_nonlinearity(y - y[0], logits, weights)
    if base_nonlinearity < (_MAX_NONLINEARITY_AFTER_LOG if previous_warps else _MAX_NONLINEARITY):
        return None
    first, last = apply_warps(previous_warps, sorted_values[[0, -1]]).tolist()
    cumulative_weights = weights.cumsum()
    lower, median, upper = y[
        cumulative_weights.searchsorted(np.array([0.25, 0.5, 0.75]) * cumulative_weights[-1])
    ]
    value_range = min(last - first, _MAX_RANGE_TO_IQR * (upper - lower) or math.inf)
    centres, scales = np.meshgrid([first, median, last], value_range * _ASINH_SCALES)
    nonlinearities = _compute_nonlinearity(
        np.arcsinh((y - centres[..., None]) / scales[..., None]), logits, weights
    )
    best = nonlinearities.argmin()
    if nonlinearities.flat[best] > base_nonlinearity / 2:
        return None
    return Asinh(float(centres.flat[best]), float(scales.flat[best]), first, last)


def _select_quantiles(
    sorted_values: np.ndarray, support: Support
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return quantiles of `sorted_values`, their empirical logits, and their weights.

    Rows at a bound or a large spike are excluded, since they carry no information on the shape next
    to it. The logits omit the jump at a spike. `Knots` fits it, and an asinh that imitated it would
    stretch the tails.
    """
    row_count = len(sorted_values)
    interior = sorted_values[
        sorted_values.searchsorted(support.low, "right") : sorted_values.searchsorted(support.high)
    ]
    spikes = _find_large_spikes(sorted_values, support)
    if spikes:
        interior = interior[~np.isin(interior, spikes)]
    if not len(interior):
        return interior, interior, interior
    extent = math.log(2 * len(interior))
    fractions = 1 / (1 + np.exp(np.linspace(extent, -extent, _QUANTILE_COUNT)))
    values = interior[(fractions * len(interior)).astype(int)]
    middle_ranks = (
        sorted_values.searchsorted(values) + sorted_values.searchsorted(values, "right")
    ) / 2
    logits = np.log(middle_ranks / (row_count - middle_ranks))
    if spikes:
        ranks = np.array([sorted_values.searchsorted(spikes, side) for side in ("left", "right")])
        ranks = ranks.clip(0.5, row_count - 0.5)
        below, above = np.log(ranks / (row_count - ranks))
        logits -= (values[:, None] > spikes) @ (above - below)
    return values, logits, fractions * (1 - fractions)


def _find_large_spikes(sorted_values: np.ndarray, support: Support) -> list[float]:
    """Return the interior point masses with many rows, and far more than their neighbours."""
    if not (support.whole or support.atoms):
        return []
    value_counts = ValueCounts.from_sorted(sorted_values)
    min_rows = max(_MIN_SPIKE_FRACTION * len(sorted_values), MIN_INTERIOR_MASS_ROWS)
    return [
        float(value_counts.values[index])
        for index in np.flatnonzero(value_counts.counts >= min_rows).tolist()
        if support.low < value_counts.values[index] < support.high and value_counts.is_spike(index)
    ]


def _compute_nonlinearity(y: np.ndarray, logits: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return one minus the squared weighted correlation of `logits` and the last axis of `y`."""
    weights = weights / weights.sum()
    y = y - (y @ weights)[..., None]
    logits = logits - logits @ weights
    variances = (y * y) @ weights * ((logits * logits) @ weights)
    return 1 - (y @ (logits * weights)) ** 2 / np.maximum(variances, np.finfo(float).tiny)


def _fit_knots(
    sorted_values: np.ndarray,
    support: Support,
    positions: np.ndarray,
    previous_warps: tuple[Warp, ...],
) -> Knots:
    """Return knots that map `positions`, after `previous_warps`, to their empirical logits."""
    # Rows at the lower bound count as below its knot, and rows at the upper bound as above it.
    is_atom = np.isin(positions, support.atoms)
    left_ranks = sorted_values.searchsorted(positions)
    right_ranks = sorted_values.searchsorted(positions, "right")
    middle_ranks = (left_ranks + right_ranks) / 2
    continuous_ranks = np.select(
        [positions == support.low, positions == support.high],
        [right_ranks, left_ranks],
        middle_ranks,
    )
    pseudocounts = _PSEUDOCOUNT * np.arange(1, len(positions) + 1)
    ranks = np.where(is_atom, (left_ranks, right_ranks), continuous_ranks) + pseudocounts
    below, above = np.log(
        ranks / (len(sorted_values) + _PSEUDOCOUNT * (len(positions) + 1) - ranks)
    )
    y = apply_warps(previous_warps, positions)
    if len(y) == 1:  # Only two distinct values, so any slope works.
        slopes = [1.0, 1.0]
    else:
        # An outermost point mass has no rows beyond it to give a slope, so it uses the mean slope.
        mean_slope = (above[-1] - below[0]) / (y[-1] - y[0])
        piece_slopes = (below[1:] - above[:-1]) / np.diff(y)
        has_rows_beyond = (left_ranks[0] > 0, right_ranks[-1] < len(sorted_values))
        slopes = np.where(has_rows_beyond, piece_slopes[[0, -1]], mean_slope).tolist()
    return Knots(
        places=tuple(y.tolist()),
        below=tuple(below.tolist()),
        above=tuple(above.tolist()),
        end_slopes=(slopes[0], slopes[1]),
    )


def _select_knot_positions(
    sorted_values: np.ndarray, support: Support, include_bounds: bool
) -> np.ndarray:
    """Return the edges of the point masses, and the medians of the rows below and above them."""
    if support.whole:
        value_counts = ValueCounts.from_sorted(sorted_values)
        point_masses = value_counts.values[value_counts.is_frequent(MIN_INTERIOR_MASS_ROWS)]
        if not include_bounds:
            point_masses = point_masses[
                (point_masses > support.low) & (point_masses < support.high)
            ]
        edges = np.concatenate((point_masses - 0.5, point_masses + 0.5))
        edges = edges[(edges > support.low) & (edges < support.high)]
    else:
        edges = np.array(support.atoms)
        interior = sorted_values[(sorted_values > support.low) & (sorted_values < support.high)]
        if include_bounds and sorted_values[0] == support.low:
            edges = np.r_[edges, support.low, _select_boundary_knots(interior)]
        if include_bounds and sorted_values[-1] == support.high:
            edges = np.r_[edges, support.high, _select_boundary_knots(interior[::-1])]
    if not len(edges):
        return edges
    first, last = edges.min(), edges.max()
    sides = (
        sorted_values[: sorted_values.searchsorted(first)],
        sorted_values[sorted_values.searchsorted(last, "right") :],
    )
    medians = [side[len(side) // 2] for side in sides if len(side)]
    return np.unique(
        np.r_[edges, [median for median in medians if support.low < median < support.high]]
    )


def _select_boundary_knots(interior: np.ndarray) -> np.ndarray:
    """Return knots next to a bound, from `interior` values sorted by their distance from it.

    They are the first value, which may follow a gap, and quantiles where rows may cluster.
    """
    ranks = [int(fraction * len(interior)) for fraction in _BOUNDARY_KNOT_FRACTIONS]
    return np.r_[interior[:1], interior[[rank for rank in ranks if rank >= _MIN_ROWS_BEFORE_KNOT]]]
