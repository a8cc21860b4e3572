"""Small DAGs from papers on causal flows."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
from numpy.random import Generator

from tramlab import Spec

from ..workload import Workload, make_ordinal_node, make_real_node
from .distributions import sample_normal_mixture, sample_ordinal


@dataclass(frozen=True, kw_only=True)
class Vaca(Workload):
    """A bimodal root and two linear Gaussian children (Sánchez-Martín et al. 2022), all `ci`."""

    transform: ClassVar[str] = "bernstein"

    practical: float | None = 1e-2
    tight: float | None = 2e-3
    budget_s: float | None = 2.0

    def spec(self) -> Spec:
        return {
            "x1": make_real_node(),
            "x2": make_real_node({"x1": "ci"}, self.transform),
            "x3": make_real_node({"x1": "ci", "x2": "ci"}, self.transform),
        }

    def simulate(self, rng: Generator, rows: int) -> pd.DataFrame:
        x1 = sample_normal_mixture(rng, rows, means=(-2, 1.5), stds=(1.5**0.5, 1))
        x2 = rng.normal(-x1)
        x3 = rng.normal(x1 + 0.25 * x2)
        return pd.DataFrame({"x1": x1, "x2": x2, "x3": x3})


@dataclass(frozen=True, kw_only=True)
class VacaLarge(Vaca):
    """The `vaca-ci` workload on 50,000 rows."""

    rows: int = 50_000
    budget_s: float | None = 6.0


@dataclass(frozen=True, kw_only=True)
class VacaSpline(Vaca):
    """The `vaca-ci` workload with splines on the `ci` nodes.

    The root keeps its Bernstein transform, whose optimum can be certified.
    """

    transform: ClassVar[str] = "spline"

    practical: float | None = 2.5e-2
    tight: float | None = 1.2e-2
    budget_s: float | None = 3.0


@dataclass(frozen=True, kw_only=True)
class Triangle(Workload):
    """Three nodes (Sick and Dürr 2025) with `ls` weights +2 and -0.2, and an arctangent as `cs`."""

    practical: float | None = 5e-3
    tight: float | None = 2e-3
    budget_s: float | None = 3.0

    def spec(self) -> Spec:
        return {
            "x1": make_real_node(),
            "x2": make_real_node({"x1": "ls"}),
            "x3": make_real_node({"x1": "ls", "x2": "cs"}),
        }

    def simulate(self, rng: Generator, rows: int) -> pd.DataFrame:
        x1 = sample_normal_mixture(rng, rows, means=(0.25, 0.73), stds=(0.1, 0.05))
        x2 = (rng.logistic(size=rows) - 2 * x1) / 5
        return pd.DataFrame({"x1": x1, "x2": x2, "x3": self._sample_x3(rng, x1, x2)})

    def _sample_x3(self, rng: Generator, x1: np.ndarray, x2: np.ndarray) -> np.ndarray:
        """Sample the continuous node `x3` given its parents `x1` and `x2`."""
        return (rng.logistic(size=len(x1)) + 0.2 * x1 + 0.75 * np.arctan(5 * (x2 + 0.12))) / 0.63


@dataclass(frozen=True, kw_only=True)
class TriangleOrdinal(Triangle):
    """The triangle with an ordinal last node."""

    def spec(self) -> Spec:
        return {**super().spec(), "x3": make_ordinal_node(4, {"x1": "ls", "x2": "cs"})}

    def _sample_x3(self, rng: Generator, x1: np.ndarray, x2: np.ndarray) -> np.ndarray:
        """Sample one of the four levels of `x3` given its parents `x1` and `x2`."""
        return sample_ordinal(rng, -0.2 * x1 - 0.5 * np.exp(x2), (-2, 0.42, 1.02))


@dataclass(frozen=True, kw_only=True)
class Carefl(Workload):
    """Cubic and quadratic effects with Laplace noise (Khemakhem et al. 2021), all `ci`."""

    practical: float | None = 5e-2
    tight: float | None = 2e-2
    budget_s: float | None = 3.0

    def spec(self) -> Spec:
        child = make_real_node({"x1": "ci", "x2": "ci"})
        return {"x1": make_real_node(), "x2": make_real_node(), "x3": child, "x4": child}

    def simulate(self, rng: Generator, rows: int) -> pd.DataFrame:
        x1, x2, noise3, noise4 = rng.laplace(scale=0.5**0.5, size=(4, rows))
        x3 = x1 + 0.5 * x2**3 + noise3
        x4 = -x2 + 0.5 * x1**2 + noise4
        return pd.DataFrame({"x1": x1, "x2": x2, "x3": x3, "x4": x4})
