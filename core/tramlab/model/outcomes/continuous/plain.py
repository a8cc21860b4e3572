"""The plain model: a density on all real numbers."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ....data.scaling import compute_central_range
from ...transforms import Transform
from ..base import Outcome, SupportReport

_QUADRATURE_CELLS = 48

# A refit may have this fraction of its rows outside the range (the first fit had 0.1), and must
# cover this fraction of the range.
_MAX_OUTSIDE_FRACTION = 0.25
_MIN_RANGE_COVERAGE = 0.4

MAX_UNIT_VALUE = 1e30  # Samples are clipped to this many widths from the range.


@dataclass(frozen=True, eq=False)
class PlainOutcome(Outcome):
    """An outcome encoded as `u = (x - low) / width`, from the 5% and 95% training quantiles."""

    transform: Transform
    low: float
    width: float

    @classmethod
    def from_sorted(cls, transform: Transform, sorted_values: np.ndarray) -> Self:
        """Return the outcome whose range is the central 90% of the training `sorted_values`."""
        low, high = compute_central_range(sorted_values)
        return cls(transform, low, high - low)

    def _to_unit_scale(self, values: np.ndarray) -> np.ndarray:
        """Return `u` for `values`."""
        return (values - self.low) / self.width

    def encode(self, values: np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return `u` for `values`, as a tensor."""
        return torch.from_numpy(self._to_unit_scale(values)).to(device, dtype)

    def decode(self, inverted: np.ndarray) -> np.ndarray:
        """Return the float64 values for the `u` in `inverted`."""
        return self.low + self.width * inverted.clip(-MAX_UNIT_VALUE, MAX_UNIT_VALUE).astype(float)

    def compute_nll_offsets(self, values: np.ndarray) -> float:
        """Return `log(width)`, the log-Jacobian of the scaling, which all `values` share."""
        return math.log(self.width)

    def fit_marginal(self, arranged_values: np.ndarray) -> np.ndarray:
        """Return coefficients that approximate the distribution of the sorted values."""
        return self.transform.fit_marginal(self._to_unit_scale(arranged_values))

    def compute_latents(
        self,
        values: np.ndarray,
        coefficients: Tensor,
        shift: Tensor | None,
        rng: np.random.Generator,
    ) -> Tensor:
        """Return `h(u) + shift` for `values`. `rng` is unused."""
        u = self.encode(values, coefficients.dtype, coefficients.device)
        return compute_exact_latents(self.transform, u, coefficients, shift)

    def make_quadrature(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the points and weights of a midpoint rule in `u`."""
        edges = torch.from_numpy(make_quadrature_edges()).to(device)
        return (edges[1:] + edges[:-1]) / 2, edges.diff()

    def is_compatible(self, arranged_values: np.ndarray) -> bool:
        """Return whether the sorted values mostly lie within the range, and cover enough of it."""
        u = self._to_unit_scale(arranged_values)
        low, high = compute_central_range(u)
        outside_fraction = np.mean((u < 0) | (u > 1))
        return (
            outside_fraction <= _MAX_OUTSIDE_FRACTION + len(u) ** -0.5
            and high - low >= _MIN_RANGE_COVERAGE
        )

    def describe_support(self) -> SupportReport:
        """Return the support "real"."""
        return SupportReport("real", "")

    def get_state(self) -> dict[str, Any]:
        """Return the range as JSON."""
        return {"low": self.low, "width": self.width}


def compute_exact_latents(
    transform: Transform, u: Tensor, coefficients: Tensor, shift: Tensor | None
) -> Tensor:
    """Return `h(u) + shift`, of shape (row_count,)."""
    z = transform.compute_value(coefficients, u)
    return z if shift is None else z.add_(shift.view(-1))


def make_quadrature_edges() -> np.ndarray:
    """Return cell edges in `u` that are dense within the range and sparse in the tails."""
    return np.sinh(np.linspace(-4, 4, _QUADRATURE_CELLS + 1)) / 10 + 0.5
