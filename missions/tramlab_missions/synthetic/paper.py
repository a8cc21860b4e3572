"""The experiments of the TRAM-DAG paper (Sick and Dürr 2025, arXiv:2503.16206).

Unlike the other built-in workloads, these have default nodes, so they measure what a user gets.
Every true value follows from the generating equations, in closed form or by quadrature.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
from numpy.random import Generator

from tramlab import CausalFlowDAG, ContinuousNode, OrdinalNode, Spec

from ..queries import CausalQuery
from ..workload import Split
from .distributions import sample_ordinal, sigmoid
from .published import Carefl, Triangle, Vaca

_QUADRATURE_POINT_COUNT = 2000
_MEAN_SAMPLE_COUNT = 10_000
_PARENT_SAMPLE_COUNT = 300  # Each is evaluated on the whole grid of a density.

_X1_X2_WEIGHT, _X1_X3_WEIGHT, _X2_X3_WEIGHT = 2.0, -0.2, 0.3
_X2_SLOPE, _X3_SLOPE = 5.0, 0.63  # Of the triangle's transforms.
_X3_CUTPOINTS = (-2.0, 0.42, 1.02)
_X1_INTERVENTION = -1

_VACA_X1_MEANS, _VACA_X1_VARIANCES = np.array([-2, 1.5]), np.array([1.5, 1])
_VACA_X2_WEIGHT = 0.25
_VACA_INTERVENTIONS = (-3, -2, 0)

_CAREFL_SCALES = frozendict(x3=6.0104, x4=1.9114)  # The standard deviations of the paper's rows.
_CAREFL_OBSERVATION = frozendict(x1=2.0, x2=1.5, x3=0.84645, x4=-0.26159)


def _compute_logistic_quantiles(count: int) -> np.ndarray:
    """Return the standard logistic quantiles at the midpoints of `count` equal intervals."""
    probabilities = (np.arange(count) + 0.5) / count
    return np.log(probabilities / (1 - probabilities))


def _sample_stratified(flow: CausalFlowDAG, do: Mapping[str, float], count: int) -> pd.DataFrame:
    """Sample `count` rows under `do` from a Latin hypercube, which has little Monte Carlo error."""
    rng, quantiles = np.random.default_rng(0), _compute_logistic_quantiles(count)
    latents = pd.DataFrame({name: rng.permutation(quantiles) for name in flow.spec})
    return flow.sample(do=do, u=latents)


def _build_density_query(
    flow: CausalFlowDAG, parent: str, value: float, grid: np.ndarray, truth: np.ndarray
) -> CausalQuery:
    """Return the density of `x3` under `do(parent=value)`, as a mean over sampled parents."""
    rows = _sample_stratified(flow, {parent: value}, _PARENT_SAMPLE_COUNT)
    rows = rows.loc[rows.index.repeat(len(grid))].assign(x3=np.tile(grid, len(rows)))
    densities = flow.node_log_prob(rows, ["x3"])["x3"].detach().exp().numpy()
    return CausalQuery(
        f"p(x3 | do({parent}={value}))",
        kind="density",
        grid=grid,
        truth=truth,
        estimate=densities.reshape(-1, len(grid)).mean(0),
        x_label="x3",
        y_label="density",
    )


@dataclass(frozen=True, kw_only=True)
class PaperTriangleLinear(Triangle):
    """The paper's triangle, all `ls`, with the weights 2, -0.2 and 0.3.

    With standard logistic `u2` and `u3`: `u2 = 5 x2 + 2 x1` and `u3 = 0.63 x3 - 0.2 x1 + g(x2)`.
    """

    x2_edge: ClassVar[str] = "ls"

    rows: int = 40_000
    practical: float | None = None
    tight: float | None = None
    budget_s: float | None = 20.0

    def spec(self) -> Spec:
        return {
            "x1": ContinuousNode(),
            "x2": ContinuousNode({"x1": "ls"}),
            "x3": ContinuousNode({"x1": "ls", "x2": self.x2_edge}),
        }

    def _compute_x2_shift(self, x2: np.ndarray) -> np.ndarray:
        """Return `g(x2)`, the contribution of `x2` to the shift of `x3`."""
        return _X2_X3_WEIGHT * x2

    def _compute_shift(self, x1: np.ndarray | float, x2: np.ndarray) -> np.ndarray:
        """Return the shift of `x3` given its parents `x1` and `x2`."""
        return _X1_X3_WEIGHT * x1 + self._compute_x2_shift(x2)

    def _sample_x3(self, rng: Generator, x1: np.ndarray, x2: np.ndarray) -> np.ndarray:
        """Sample the continuous node `x3` given its parents `x1` and `x2`."""
        return (rng.logistic(size=len(x1)) - self._compute_shift(x1, x2)) / _X3_SLOPE

    def evaluate_causal_queries(self, flow: CausalFlowDAG, split: Split) -> list[CausalQuery]:
        """Return the `ls` weights, the `cs` curve, and the distribution of `x3` under `do(x1)`."""
        weights = {("x1", "x2"): _X1_X2_WEIGHT, ("x1", "x3"): _X1_X3_WEIGHT}
        if self.x2_edge == "ls":
            weights["x2", "x3"] = _X2_X3_WEIGHT
        estimates = flow.ls_coefficients().set_index(["parent", "node"])["estimate"]
        queries = [
            CausalQuery("weight of {} on {}".format(*edge), truth=weight, estimate=estimates[edge])
            for edge, weight in weights.items()
        ]
        if self.x2_edge == "cs":
            queries.append(self._build_curve_query(flow))
        latents = _compute_logistic_quantiles(_QUADRATURE_POINT_COUNT)
        x2 = (latents - _X1_X2_WEIGHT * _X1_INTERVENTION) / _X2_SLOPE
        shifts = self._compute_shift(_X1_INTERVENTION, x2)
        return [*queries, self._build_intervention_query(flow, shifts[:, None])]

    def _build_curve_query(self, flow: CausalFlowDAG) -> CausalQuery:
        """Return `g(x2)`. It is identified only up to a constant, so both curves are centred."""
        grid = np.linspace(-1, 1, 81)
        truth, estimate = self._compute_x2_shift(grid), flow.shift_curve("x3", "x2", grid)
        return CausalQuery(
            "curve of x2 on x3",
            kind="curve",
            grid=grid,
            truth=truth - truth.mean(),
            estimate=estimate - estimate.mean(),
            x_label="x2",
            y_label="shift of x3, centred",
        )

    def _build_intervention_query(self, flow: CausalFlowDAG, shifts: np.ndarray) -> CausalQuery:
        """Return the density of `x3` under `do(x1)`, whose true `shifts` are equally likely."""
        grid = np.linspace(-12, 14, 79)
        cdfs = sigmoid(_X3_SLOPE * grid + shifts)
        truth = _X3_SLOPE * (cdfs * (1 - cdfs)).mean(0)
        return _build_density_query(flow, "x1", _X1_INTERVENTION, grid, truth)


@dataclass(frozen=True, kw_only=True)
class PaperTriangleAtan(PaperTriangleLinear):
    """The paper's triangle with the `cs` curve `-0.75 atan(5 (x2 + 0.12))`."""

    x2_edge: ClassVar[str] = "cs"

    def _compute_x2_shift(self, x2: np.ndarray) -> np.ndarray:
        return -0.75 * np.arctan(5 * (x2 + 0.12))


@dataclass(frozen=True, kw_only=True)
class PaperTriangleSin(PaperTriangleLinear):
    """The paper's triangle with the non-monotone `cs` curve `-2 sin(3 x2) - x2`."""

    x2_edge: ClassVar[str] = "cs"

    def _compute_x2_shift(self, x2: np.ndarray) -> np.ndarray:
        return -2 * np.sin(3 * x2) - x2


@dataclass(frozen=True, kw_only=True)
class PaperTriangleMixed(PaperTriangleLinear):
    """The paper's triangle with an ordinal `x3` and the `cs` curve `-0.5 exp(x2)`."""

    x2_edge: ClassVar[str] = "cs"

    def spec(self) -> Spec:
        x3 = OrdinalNode(len(_X3_CUTPOINTS) + 1, {"x1": "ls", "x2": self.x2_edge})
        return {**super().spec(), "x3": x3}

    def _compute_x2_shift(self, x2: np.ndarray) -> np.ndarray:
        return -0.5 * np.exp(x2)

    def _sample_x3(self, rng: Generator, x1: np.ndarray, x2: np.ndarray) -> np.ndarray:
        """Sample one of the four levels of `x3` given its parents `x1` and `x2`."""
        return sample_ordinal(rng, self._compute_shift(x1, x2), _X3_CUTPOINTS)

    def _build_intervention_query(self, flow: CausalFlowDAG, shifts: np.ndarray) -> CausalQuery:
        """Return the pmf of `x3` under `do(x1)`, whose true `shifts` are equally likely."""
        cdf = sigmoid(np.array(_X3_CUTPOINTS) - shifts).mean(0)
        rows = _sample_stratified(flow, {"x1": _X1_INTERVENTION}, _QUADRATURE_POINT_COUNT)
        return CausalQuery(
            f"P(x3 | do(x1={_X1_INTERVENTION}))",
            kind="pmf",
            grid=np.arange(len(cdf) + 1),
            truth=np.diff(cdf, prepend=0, append=1),
            estimate=flow.pmf(rows, "x3").mean(0),
            x_label="level of x3",
            y_label="probability",
        )


@dataclass(frozen=True, kw_only=True)
class PaperVaca(Vaca):
    """The paper's interventions on the bimodal DAG of VACA, all `ci`."""

    rows: int = 2500
    practical: float | None = None
    tight: float | None = None
    budget_s: float | None = 5.0

    def spec(self) -> Spec:
        return {
            "x1": ContinuousNode(),
            "x2": ContinuousNode({"x1": "ci"}),
            "x3": ContinuousNode({"x1": "ci", "x2": "ci"}),
        }

    def evaluate_causal_queries(self, flow: CausalFlowDAG, split: Split) -> list[CausalQuery]:
        """Return the mean and the density of `x3`, a normal mixture, under each `do(x2)`."""
        grid = np.linspace(-9, 7, 129)
        variances = _VACA_X1_VARIANCES + 1  # The noise of `x3` has unit variance.
        mean_queries, density_queries = [], []
        for value in _VACA_INTERVENTIONS:
            means = _VACA_X1_MEANS + _VACA_X2_WEIGHT * value
            estimate = _sample_stratified(flow, {"x2": value}, _MEAN_SAMPLE_COUNT)["x3"].mean()
            name = f"E(x3 | do(x2={value}))"
            mean_queries.append(CausalQuery(name, truth=means.mean(), estimate=estimate))
            kernels = np.exp(-((grid[:, None] - means) ** 2) / (2 * variances))
            truth = (kernels / np.sqrt(2 * np.pi * variances)).mean(1)
            density_queries.append(_build_density_query(flow, "x2", value, grid, truth))
        return mean_queries + density_queries


@dataclass(frozen=True, kw_only=True)
class PaperCarefl(Carefl):
    """The paper's counterfactuals on the DAG of CAREFL, all `ci`, with scaled children."""

    rows: int = 2500
    practical: float | None = None
    tight: float | None = None
    budget_s: float | None = 5.0

    def spec(self) -> Spec:
        child = ContinuousNode({"x1": "ci", "x2": "ci"})
        return {"x1": ContinuousNode(), "x2": ContinuousNode(), "x3": child, "x4": child}

    def simulate(self, rng: Generator, rows: int) -> pd.DataFrame:
        data = super().simulate(rng, rows)
        return data.assign(**{name: data[name] / scale for name, scale in _CAREFL_SCALES.items()})

    def evaluate_causal_queries(self, flow: CausalFlowDAG, split: Split) -> list[CausalQuery]:
        """Return one observation's counterfactual `x3` under `do(x2)`, and `x4` under `do(x1)`."""
        grid, observation = np.arange(-30, 30) / 10, _CAREFL_OBSERVATION
        latents = flow.abduct(pd.DataFrame([dict(observation)] * len(grid)), seed=0)
        queries = []
        # The noise is additive, so only the term `parent**power / 2` of `node` changes.
        for node, parent, power in (("x3", "x2", 3), ("x4", "x1", 2)):
            change = (grid**power - observation[parent] ** power) / 2
            query = CausalQuery(
                f"counterfactual {node} under do({parent})",
                kind="curve",
                grid=grid,
                truth=observation[node] + change / _CAREFL_SCALES[node],
                estimate=flow.sample(do={parent: grid}, u=latents)[node],
                x_label=f"intervention on {parent}",
                y_label=node,
            )
            queries.append(query)
        return queries
