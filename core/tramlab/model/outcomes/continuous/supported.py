"""A continuous outcome with a support, on a warped scale, where each row is an interval of `u`."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from ....data.batches import take_rows
from ...heads import sample_truncated_logistic
from ...transforms import Intervals, Transform
from ..base import ExcludedRows, Outcome, SupportReport
from .plain import MAX_UNIT_VALUE, compute_exact_latents, make_quadrature_edges
from .rounding import Tolerances
from .support import Support
from .support_inference import ValueCounts
from .warps import WARPS, Asinh, Knots, Logarithm, Warp, apply_warps

# An exact value is treated as an interval of this width, whose probability is the density times the
# width. The relative error is below 1e-8 for the slopes that transforms have.
_EXACT_WIDTH = 2.0**-16

_MAX_EXACT_INTEGER = 2.0**53
_MARGINAL_ROWS = 2000  # Enough for initialization.
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Its multiples cover [0, 1) evenly.

# A refit continues from the weights if the 5% and 95% quantiles moved by less than this, in `u`.
_MAX_DRIFT = 0.5

# A row outside an inferred support has at most this fraction of its nearest value's probability.
_OUTSIDE_FACTOR = 1e-3


@dataclass(frozen=True, eq=False)
class SupportedOutcome(Outcome):
    """An outcome encoded as intervals of `u = (apply_warps(x) - low) / width`.

    A count `k` represents `x` from `k - 1/2` to `k + 1/2`, and a value at a bound represents
    everything beyond it (Hothorn, Möst and Bühlmann 2018). An atom represents the jump of the warp
    at that value.

    A value outside the support is encoded as the nearest value inside, and its NLL offset adds a
    penalty. Queries reject such a value unless the support `is_inferred`.
    """

    has_point_masses: ClassVar[bool] = True

    transform: Intervals
    support: Support
    warps: tuple[Warp, ...]
    has_integer_dtype: bool  # Whether the training column had an integer dtype.
    observed_bounds: tuple[bool, bool]  # Whether training rows lay at the lower and upper bound.
    low: float = 0.0
    width: float = 1.0
    central_range: tuple[float, float] = (0.0, 1.0)  # The 5% and 95% training quantiles, in `u`.
    tolerances: Tolerances = field(default_factory=Tolerances)
    is_inferred: bool = False

    @classmethod
    def from_sorted(
        cls,
        inner: Transform,
        support: Support,
        warps: tuple[Warp, ...],
        sorted_values: np.ndarray,
        has_integer_dtype: bool,
    ) -> Self:
        """Return the outcome for the transform `inner`, with the range of the `sorted_values`."""
        unscaled = cls(
            Intervals(inner),
            support,
            warps,
            has_integer_dtype,
            _find_observed_bounds(sorted_values, support),
        )
        ends = _select_range(sorted_values, support)
        central_values = _get_central_values(sorted_values)
        low, high, first, last = unscaled._compute_interval_points(
            np.r_[ends, central_values]
        ).tolist()
        width = high - low or 1.0
        central_range = ((first - low) / width, (last - low) / width)
        return replace(unscaled, low=low, width=width, central_range=central_range)

    def _to_unit_scale(self, x: np.ndarray) -> np.ndarray:
        """Return `u` for the points `x`."""
        return (apply_warps(self.warps, x) - self.low) / self.width

    def _from_unit_scale(self, u: np.ndarray) -> np.ndarray:
        """Return the points `x` for `u`."""
        x = self.low + self.width * u
        for warp in reversed(self.warps):
            x = warp.compute_inverse(x)
        return x

    def _snap_values(self, values: np.ndarray) -> np.ndarray:
        """Return the value in the support that is nearest to each of `values`, up to rounding."""
        return self.tolerances.snap_values(values, self.support)

    @cached_property
    def _open_bounds(self) -> list[tuple[float, float]]:
        """Each inferred bound that a logarithm removes, with the `u` of its nearest training value.

        The warp leaves such a bound almost no probability. A value at it therefore counts as
        outside the support, and represents everything beyond the training values.
        """
        warp = self.warps[0] if self.warps else None
        if not (self.is_inferred and isinstance(warp, Logarithm) and math.isfinite(warp.first)):
            return []
        ends = self._to_unit_scale(np.array([warp.first, warp.last])).tolist()
        return [(bound, u) for bound, u in zip((warp.low, warp.high), ends) if bound is not None]

    @cached_property
    def _atom_intervals(self) -> np.ndarray:
        """The interval of `u` that each atom represents, of shape (2, atom_count)."""
        knots = self.warps[-1]
        assert isinstance(knots, Knots)
        return (knots.get_jumps() - self.low) / self.width

    def _is_exact(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the `values` that have a density instead of a probability."""
        support = self.support
        if support.whole:
            return np.zeros(len(values), bool)
        exact = (values > support.low) & (values < support.high)
        return exact & ~np.isin(values, support.atoms) if support.atoms else exact

    def _compute_intervals(self, values: np.ndarray) -> np.ndarray:
        """Return the ends in `u` of each value, as (2, row_count). They are infinite at a bound."""
        support = self.support
        if support.whole:
            ends = self._to_unit_scale(values + np.array([[-0.5], [0.5]]))
        else:
            half_widths = self._is_exact(values) * (_EXACT_WIDTH / 2)
            ends = self._to_unit_scale(values) + np.array([[-1], [1]]) * half_widths
        for index, atom in enumerate(support.atoms):
            ends[:, values == atom] = self._atom_intervals[:, index, None]
        for bound, u in self._open_bounds:
            ends[:, values == bound] = u
        ends[0, values == support.low] = -math.inf
        ends[1, values == support.high] = math.inf
        return ends

    def _compute_interval_points(
        self, values: np.ndarray, fraction: float | np.ndarray = 0.5
    ) -> np.ndarray:
        """Return the point at `fraction` of each value's interval, or its finite end if open."""
        lower, upper = self._compute_intervals(values)
        lower = np.where(lower == -math.inf, upper, lower)
        upper = np.where(upper == math.inf, lower, upper)
        return lower + fraction * (upper - lower)

    def encode(self, values: np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return the intervals of snapped `values`, in float64 since their ends may be close."""
        return torch.from_numpy(self._compute_intervals(values)).to(device)

    def _enumerate_counts(self, values: np.ndarray) -> np.ndarray | None:
        """Return the counts from 0 to the maximum of `values` if a table is cheaper, else None."""
        if self.support.spec == "count" and (maximum := values.max()) < len(values) / 2:
            return np.arange(maximum + 1)
        return None

    def compute_basis(self, values: np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return the basis at `values`, from a table by count where that is cheaper."""
        values = self._snap_values(values)
        if (counts := self._enumerate_counts(values)) is None:
            return super().compute_basis(values, dtype, device)
        return _look_up_counts(super().compute_basis(counts, dtype, device), values)

    def _compute_unshifted_inputs(self, values: np.ndarray, coefficients: Tensor) -> Tensor:
        """Return the unshifted head inputs, from a table by count where that is cheaper."""
        values = self._snap_values(values)
        if coefficients.shape[2] > 1 or (counts := self._enumerate_counts(values)) is None:
            return super()._compute_unshifted_inputs(values, coefficients)
        return _look_up_counts(super()._compute_unshifted_inputs(counts, coefficients), values)

    def decode(self, inverted: np.ndarray) -> np.ndarray:
        """Undo the scaling and warps of `inverted`, and snap the result to the support."""
        support = self.support
        u = inverted.clip(-MAX_UNIT_VALUE, MAX_UNIT_VALUE).astype(float)
        x = self._from_unit_scale(u)
        # The inverse recovers an atom only up to rounding.
        for index, atom in enumerate(support.atoms):
            lower, upper = self._atom_intervals[:, index]
            x[(u >= lower) & (u <= upper)] = atom
        x = x.clip(support.low, support.high)
        return (
            np.rint(x.clip(-_MAX_EXACT_INTEGER, _MAX_EXACT_INTEGER)) + 0.0 if support.whole else x
        )

    def compute_nll_offsets(self, values: np.ndarray) -> float | np.ndarray:
        """Return the log interval width in data units for exact `values`, and 0 for the others.

        For a value outside the support, return its penalty.
        """
        distances = self.tolerances.compute_distances(values, self.support)
        offsets = 0.0 if distances is None else self._compute_penalties(distances)
        if self.support.whole:
            return offsets
        x = values = self._snap_values(values)
        for bound, _ in self._open_bounds:
            if (is_at_bound := values == bound).any():
                offsets = np.maximum(offsets, is_at_bound * -math.log(_OUTSIDE_FACTOR))
        log_widths = np.full(len(values), math.log(_EXACT_WIDTH * self.width))
        for warp in self.warps:
            log_widths -= warp.compute_log_slope(x)
            x = warp(x)
        return np.where(self._is_exact(values), log_widths, offsets)

    def _compute_penalties(self, distances: np.ndarray) -> np.ndarray:
        """Return `-log(_OUTSIDE_FACTOR / (1 + distances / unit)^2)`, and 0 for a distance of 0."""
        start, end = self._from_unit_scale(np.array([0.0, 1.0]))
        unit = 1.0 if self.support.whole else end - start
        penalties = 2 * (np.log(distances + unit) - math.log(unit)) - math.log(_OUTSIDE_FACTOR)
        return np.where(distances > 0, penalties, 0.0)

    def fit_marginal(self, arranged_values: np.ndarray) -> np.ndarray:
        """Fit the marginal with ties spread over their intervals, and bound rows just beyond."""
        values = arranged_values[:: max(1, len(arranged_values) // _MARGINAL_ROWS)]
        u = self._compute_interval_points(
            values, fraction=np.arange(len(values)) * _GOLDEN_RATIO % 1
        )
        u[values == self.support.low] -= _EXACT_WIDTH
        u[values == self.support.high] += _EXACT_WIDTH
        return self.transform.fit_marginal(np.sort(u))

    def compute_latents(
        self,
        values: np.ndarray,
        coefficients: Tensor,
        shift: Tensor | None,
        rng: np.random.Generator,
    ) -> Tensor:
        """Return exact latents for exact `values`, and draws from the interval for the others."""
        samples = sample_truncated_logistic(
            self.compute_head_inputs(values, coefficients, shift)[0], rng
        )
        if self.support.whole:
            return samples
        values = self._snap_values(values)
        is_exact, u = self._is_exact(values), self._to_unit_scale(values)
        for bound, _ in self._open_bounds:  # A latent just beyond the bound generates it exactly.
            if (is_at_bound := values == bound).any():
                u[is_at_bound] += -_EXACT_WIDTH if bound == self.support.low else _EXACT_WIDTH
                is_exact |= is_at_bound
        exact = compute_exact_latents(
            self.transform.inner, torch.from_numpy(u).to(samples.device), coefficients, shift
        )
        return torch.where(torch.from_numpy(is_exact).to(samples.device), exact, samples)

    def make_quadrature(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return intervals that partition the line and split no outcome, each with measure 1."""
        ends = self._compute_intervals(self.decode(make_quadrature_edges()))
        uppers = np.unique(np.r_[ends[1], ends[0, ends[1] == math.inf]])
        cuts = np.r_[-math.inf, uppers[np.isfinite(uppers)], math.inf]
        cells = torch.from_numpy(np.array((cuts[:-1], cuts[1:]))).to(device)
        return cells, cells.new_ones(cells.shape[1])

    def compute_outside_fraction(self, values: np.ndarray) -> float:
        """Return the fraction of `values` that lie outside the support by more than rounding."""
        distances = self.tolerances.compute_distances(values, self.support)
        return 0.0 if distances is None else float(np.mean(distances > 0))

    def find_excluded_rows(self, values: np.ndarray) -> ExcludedRows | None:
        """Return the `values` outside a declared support with a remedy, or None if none are."""
        if self.is_inferred:
            return None
        if (distances := self.tolerances.compute_distances(values, self.support)) is None:
            return None
        requirement = (
            f"The node was fitted to {self.support}. To admit such rows, fit it with "
            f"support={self.support.suggest_wider_spec(values)!r}."
        )
        return ExcludedRows(distances > 0, requirement)

    def is_similar(self, arranged_values: np.ndarray) -> bool:
        """Return whether the sorted values reach the same bounds, and have a similar range."""
        if _find_observed_bounds(arranged_values, self.support) != self.observed_bounds:
            return False
        drift = (
            self._compute_interval_points(_get_central_values(arranged_values)) - self.central_range
        )
        return bool(np.abs(drift).max() < _MAX_DRIFT)

    def describe_support(self) -> SupportReport:
        """Return the support, with a note on its bounds, atoms and warps."""
        notes = [str(self.support)]
        if atoms := self.support.atoms:
            notes.append(f"heaps at {', '.join(f'{atom:g}' for atom in atoms)}")
        for warp in self.warps:
            if type(warp) is Logarithm:
                notes.append("log scale" if None in (warp.low, warp.high) else "logit scale")
            elif isinstance(warp, Asinh):
                notes.append("asinh scale")
        return SupportReport(self.support.spec, "; ".join(notes))

    def get_state(self) -> dict[str, Any]:
        """Return the support, the warps, the range and the tolerances as JSON."""
        return {
            "support": asdict(self.support),
            "warps": [[type(warp).__name__, asdict(warp)] for warp in self.warps],
            "integer": self.has_integer_dtype,
            "touched": self.observed_bounds,
            "low": self.low,
            "width": self.width,
            "middle": self.central_range,
            "tolerances": self.tolerances._asdict(),
        }

    @classmethod
    def from_state(cls, inner: Transform, state: Mapping[str, Any], is_inferred: bool) -> Self:
        """Rebuild the outcome for the transform `inner` from the output of `get_state`."""
        return cls(
            transform=Intervals(inner),
            support=Support(**_convert_lists(state["support"])),
            warps=tuple(WARPS[name](**_convert_lists(fields)) for name, fields in state["warps"]),
            has_integer_dtype=state["integer"],
            observed_bounds=tuple(state["touched"]),
            low=state["low"],
            width=state["width"],
            central_range=tuple(state["middle"]),
            tolerances=Tolerances(**_convert_lists(state.get("tolerances", {}))),
            is_inferred=is_inferred,
        )


def _find_observed_bounds(sorted_values: np.ndarray, support: Support) -> tuple[bool, bool]:
    """Return whether `sorted_values` reach the lower and the upper bound of `support`."""
    return bool(sorted_values[0] == support.low), bool(sorted_values[-1] == support.high)


def _get_central_values(sorted_values: np.ndarray) -> np.ndarray:
    """Return the elements of `sorted_values` at the 5% and 95% ranks."""
    return sorted_values[[len(sorted_values) // 20, -1 - len(sorted_values) // 20]]


def _select_range(sorted_values: np.ndarray, support: Support) -> tuple[float, float]:
    """Return the values at the ends of the range: the central 90% of those between the bounds.

    The range extends to a bound that has rows, since the transform must fit the mass there.
    Otherwise it excludes the outermost value, or the tail's slope could grow without limit and no
    sample would lie beyond the training rows.
    """
    interior = sorted_values[(sorted_values > support.low) & (sorted_values < support.high)]
    low, high = _get_central_values(interior if len(interior) else sorted_values)
    distinct = ValueCounts.from_sorted(sorted_values).values
    low = distinct[0] if distinct[0] == support.low else max(low, distinct[1])
    high = distinct[-1] if distinct[-1] == support.high else min(high, distinct[-2])
    return (low, high) if low < high else (distinct[0], distinct[-1])


def _look_up_counts(table: Tensor, values: np.ndarray) -> Tensor:
    """Return the entry of `table`, along its last axis, for each count in `values`."""
    return take_rows(torch.from_numpy(values.astype(np.int64)).to(table.device), table)


def _convert_lists(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return `fields` with the lists that JSON produced converted to tuples."""
    return {
        key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()
    }
