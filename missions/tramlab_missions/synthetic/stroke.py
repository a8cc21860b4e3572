"""A simulated stroke cohort, whose true treatment effect is known."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
from numpy.random import Generator

from tramlab import CausalFlowDAG, Spec

from ..workload import Split, Workload, make_ordinal_node, make_real_node
from .distributions import sample_ordinal, sigmoid

_MAX_GOOD_OUTCOME = 2  # The highest mRS with which a patient lives independently.


@dataclass(frozen=True, kw_only=True)
class StrokeLinear(Workload):
    """A synthetic stroke cohort after Dürr and Sick; five nodes, all `ls`.

    Age affects the disability before the stroke (mRS_pre), and both affect its severity (NIHSSa).
    All three confound the effect of the treatment (T) on the disability after 3 months (mRS_3m).
    """

    nonlinearity: ClassVar[float] = 0.0  # Strength of the nonlinear effects of age.
    edges: ClassVar[Mapping[str, str]] = frozendict()  # Edge type by parent, if not `ls`.
    outcome_cutpoints: ClassVar[tuple[float, ...]] = (-1.85, -0.75, 0.05, 0.8, 1.55, 2.35)

    rows: int = 1275
    practical: float | None = 5e-3
    tight: float | None = 1e-3
    budget_s: float | None = 1.5

    def spec(self) -> Spec:
        def make_edges(*names: str) -> dict[str, str]:
            """Return the edge type of each parent in `names`."""
            return {name: self.edges.get(name, "ls") for name in names}

        return {
            "Age": make_real_node(),
            "mRS_pre": make_ordinal_node(6, make_edges("Age")),
            "NIHSSa": make_real_node(make_edges("Age", "mRS_pre")),
            "T": make_ordinal_node(2, make_edges("Age", "mRS_pre", "NIHSSa")),
            "mRS_3m": make_ordinal_node(7, make_edges("Age", "mRS_pre", "NIHSSa", "T")),
        }

    def simulate(self, rng: Generator, rows: int) -> pd.DataFrame:
        age = np.clip(73 + 7.6 * rng.logistic(size=rows), 20, 103)
        decades = (age - 73) / 10
        age_squared = self.nonlinearity * np.maximum(decades, 0) ** 2
        mrs_pre_shift = 0.55 * decades + 0.18 * age_squared
        mrs_pre = sample_ordinal(rng, mrs_pre_shift, (0.2, 1.15, 2.05, 3.2, 5.2))
        mean_severity = 0.45 * decades + 0.25 * mrs_pre + 0.2 * age_squared
        severity = mean_severity + 0.85 * rng.logistic(size=rows)
        nihss = 6 + 36 * sigmoid((severity - 1.75) / 1.5)
        # Both terms lower the log odds of treatment.
        risk = 0.45 * np.maximum(decades + 0.5, 0) + 0.3 * np.maximum((nihss - 15) / 6 - 1, 0)
        age_penalty = 1.3 * self.nonlinearity * sigmoid((age - 82) / 4)
        treated = sample_ordinal(rng, 1.9 - risk - age_penalty, (0,))
        data = pd.DataFrame({"Age": age, "mRS_pre": mrs_pre, "NIHSSa": nihss, "T": treated})
        outcome_shift = self._compute_outcome_shift(data, treated)
        return data.assign(mRS_3m=sample_ordinal(rng, outcome_shift, self.outcome_cutpoints))

    def _compute_outcome_shift(self, data: pd.DataFrame, treated: np.ndarray | int) -> np.ndarray:
        """Return each row's log odds of a worse outcome under `treated`, up to a constant."""
        age, mrs_pre, nihss = (data[name].to_numpy() for name in ("Age", "mRS_pre", "NIHSSa"))
        benefit = 0.85 * (1 - self.nonlinearity * sigmoid((age - 78) / 6))
        untreated_shift = 0.85 * (nihss - 15) / 6 + 0.55 * (age - 73) / 10 + 0.45 * mrs_pre
        return untreated_shift - benefit * treated

    def compute_true_effect(self, data: pd.DataFrame) -> float:
        """Return the true average treatment effect on `P(mRS_3m <= 2)` over the rows of `data`."""
        cutpoint = self.outcome_cutpoints[_MAX_GOOD_OUTCOME]
        treated = sigmoid(cutpoint - self._compute_outcome_shift(data, 1))
        untreated = sigmoid(cutpoint - self._compute_outcome_shift(data, 0))
        return float(np.mean(treated - untreated))


@dataclass(frozen=True, kw_only=True)
class StrokeMixed(StrokeLinear):
    """The stroke cohort with nonlinear effects; `ci` from Age, `cs` from NIHSSa."""

    nonlinearity: ClassVar[float] = 1.0
    edges: ClassVar[Mapping[str, str]] = frozendict(Age="ci", NIHSSa="cs")

    rows: int = 5000
    practical: float | None = 1e-2
    tight: float | None = 4e-3
    budget_s: float | None = 5.0

    def causal_error(self, flow: CausalFlowDAG, split: Split) -> float | None:
        """Return the absolute error of `flow`'s average treatment effect on `split.train`."""

        def predict_good_outcome(treatment: int) -> np.ndarray:
            """Return each training row's `P(mRS_3m <= 2)` under `do(T=treatment)`."""
            probabilities = flow.pmf(split.train, "mRS_3m", do={"T": treatment})
            return probabilities[:, : _MAX_GOOD_OUTCOME + 1].sum(1)

        effect = float(np.mean(predict_good_outcome(1) - predict_good_outcome(0)))
        return abs(effect - self.compute_true_effect(split.train))
