"""The suites' simulated workloads. Their true NLL is known, and is a check on the references.

In the formulas, `N` is standard normal noise and `L` is standard logistic noise.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
from numpy.random import Generator

from tramlab import CS, LS, I, Spec

from ..synthetic.distributions import (
    compute_logistic_logpdf,
    compute_normal_logpdf,
    sample_ordinal,
    sigmoid,
)
from ..workload import make_ordinal_node, make_real_node
from .base import SimulatedWorkload


def _sample_uniform(rng: Generator, row_count: int, names: str) -> pd.DataFrame:
    """Sample `row_count` rows that are uniform on [-1, 1], with a column per letter of `names`."""
    return pd.DataFrame({name: rng.uniform(-1, 1, row_count) for name in names})


def _make_root_nodes(names: Iterable[str]) -> Spec:
    """Return a continuous node without parents for each of `names`, or each letter of a string."""
    return {name: make_real_node() for name in names}


@dataclass(frozen=True, kw_only=True)
class Friedman(SimulatedWorkload):
    """Friedman's first function of five parents from 0 to 1, with little noise.

    `y = 10 sin(pi a b) + 20 (c - 0.5)^2 + 10 d + 5 e + 0.4 N`
    """

    name: ClassVar[str] = "friedman"
    difficulty: ClassVar[str] = "an interaction and a square among five parents"
    noise_scale: ClassVar[float] = 0.4

    rows: int = 8000

    def spec(self) -> Spec:
        y = make_real_node(terms=[I(*"abcde")], ci_hidden=(24, 24))
        return {**_make_root_nodes("abcde"), "y": y}

    def simulate(self, rng: Generator, rows: int) -> pd.DataFrame:
        parents = (_sample_uniform(rng, rows, "abcde") + 1) / 2
        return parents.assign(y=rng.normal(self._compute_mean(parents), self.noise_scale))

    def compute_true_log_prob(self, data: pd.DataFrame) -> dict[str, np.ndarray]:
        return {"y": compute_normal_logpdf(data.y, self._compute_mean(data), self.noise_scale)}

    def _compute_mean(self, data: pd.DataFrame) -> pd.Series:
        """Return the mean of `y` given the parents in `data`."""
        nonlinear = 10 * np.sin(np.pi * data.a * data.b) + 20 * (data.c - 0.5) ** 2
        return nonlinear + 10 * data.d + 5 * data.e


@dataclass(frozen=True, kw_only=True)
class Waves(SimulatedWorkload):
    """`y = 25 sin(a) cos(b) + 5 a + L`, with parents from -3 to 3."""

    name: ClassVar[str] = "waves"
    difficulty: ClassVar[str] = "a wide network must trace tall waves closely"
    test_rows: ClassVar[int] = 2000

    rows: int = 5000

    def spec(self) -> Spec:
        return {**_make_root_nodes("ab"), "y": make_real_node(terms=[CS("a", "b")])}

    def simulate(self, rng: Generator, rows: int) -> pd.DataFrame:
        parents = 3 * _sample_uniform(rng, rows, "ab")
        return parents.assign(y=rng.logistic(self._compute_mean(parents)))

    def compute_true_log_prob(self, data: pd.DataFrame) -> dict[str, np.ndarray]:
        return {"y": compute_logistic_logpdf(data.y, self._compute_mean(data), 1.0)}

    def _compute_mean(self, data: pd.DataFrame) -> pd.Series:
        """Return the mean of `y` given the parents in `data`."""
        return 25 * np.sin(data.a) * np.cos(data.b) + 5 * data.a


@dataclass(frozen=True, kw_only=True)
class Fork(SimulatedWorkload):
    """Two equally likely branches that diverge as `a` grows: `y = sin(3 a) ± (a + 1) + 0.1 N`."""

    name: ClassVar[str] = "fork"
    difficulty: ClassVar[str] = "a spline's knots must follow two narrow modes"
    noise_scale: ClassVar[float] = 0.1

    rows: int = 8000

    def spec(self) -> Spec:
        y = make_real_node(terms=[I("a")], transform="spline", ci_hidden=(16, 16))
        return {"a": make_real_node(), "y": y}

    def simulate(self, rng: Generator, rows: int) -> pd.DataFrame:
        parents = _sample_uniform(rng, rows, "a")
        sign = rng.choice((-1, 1), rows)
        return parents.assign(
            y=rng.normal(self._compute_branch_mean(parents, sign), self.noise_scale)
        )

    def compute_true_log_prob(self, data: pd.DataFrame) -> dict[str, np.ndarray]:
        lower = compute_normal_logpdf(data.y, self._compute_branch_mean(data, -1), self.noise_scale)
        upper = compute_normal_logpdf(data.y, self._compute_branch_mean(data, 1), self.noise_scale)
        return {"y": np.logaddexp(lower, upper) - np.log(2)}

    def _compute_branch_mean(self, data: pd.DataFrame, sign: np.ndarray | int) -> pd.Series:
        """Return the mean of `y` given `data.a`, on the lower (`sign` -1) or upper (+1) branch."""
        return np.sin(3 * data.a) + sign * (data.a + 1)


@dataclass(frozen=True, kw_only=True)
class Chain(SimulatedWorkload):
    """With `a` and `b` the previous two nodes, each is `x = sin(2 a) + cos(2 b) - 0.5 + 0.2 L`."""

    name: ClassVar[str] = "chain"
    difficulty: ClassVar[str] = "many small networks, whose gaps add up"
    test_rows: ClassVar[int] = 2000
    child_count: ClassVar[int] = 12
    noise_scale: ClassVar[float] = 0.2

    rows: int = 4000

    def spec(self) -> Spec:
        children = {
            child: make_real_node(terms=[I(a, b)], transform="affine", ci_hidden=(12, 12))
            for a, b, child in self._list_families()
        }
        return {"x0": make_real_node(), "x1": make_real_node(), **children}

    def simulate(self, rng: Generator, rows: int) -> pd.DataFrame:
        columns = {root: rng.uniform(-1.5, 1.5, rows) for root in ("x0", "x1")}
        for a, b, child in self._list_families():
            columns[child] = rng.logistic(
                self._compute_mean(columns[a], columns[b]), self.noise_scale
            )
        return pd.DataFrame(columns)

    def compute_true_log_prob(self, data: pd.DataFrame) -> dict[str, np.ndarray]:
        return {
            child: compute_logistic_logpdf(
                data[child], self._compute_mean(data[a], data[b]), self.noise_scale
            )
            for a, b, child in self._list_families()
        }

    def _list_families(self) -> list[tuple[str, str, str]]:
        """Return the names `(first parent, second parent, child)` of each node with parents."""
        return [
            (f"x{index}", f"x{index + 1}", f"x{index + 2}") for index in range(self.child_count)
        ]

    def _compute_mean(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Return a child's mean given the values `a` and `b` of its parents."""
        return np.sin(2 * a) + np.cos(2 * b) - 0.5


@dataclass(frozen=True, kw_only=True)
class Collinear(SimulatedWorkload):
    """Many noisy measurements of one quantity, and an outcome that is nearly their mean.

    The core whitens linear parents, which alone would make this easy. But the outcome has so little
    noise that it is nearly collinear with them too, which couples its transform to their weights.
    """

    name: ClassVar[str] = "collinear"
    difficulty: ClassVar[str] = "parents and outcome all correlate at about 0.99"
    parents: ClassVar[tuple[str, ...]] = tuple(f"x{index}" for index in range(40))
    measurement_noise_scale: ClassVar[float] = 0.1
    noise_scale: ClassVar[float] = 0.05

    rows: int = 700

    def spec(self) -> Spec:
        return {**_make_root_nodes(self.parents), "y": make_real_node(terms=[LS(*self.parents)])}

    def simulate(self, rng: Generator, rows: int) -> pd.DataFrame:
        latent = rng.normal(size=(rows, 1))
        measurements = rng.normal(latent, self.measurement_noise_scale, (rows, len(self.parents)))
        outcome = rng.normal(measurements.mean(axis=1), self.noise_scale)
        return pd.DataFrame(measurements, columns=self.parents).assign(y=outcome)


@dataclass(frozen=True, kw_only=True)
class Saddle(SimulatedWorkload):
    """Nine ordered levels of `20 tanh(0.5 a b) + c + L`, with parents from -3 to 3."""

    name: ClassVar[str] = "saddle"
    difficulty: ClassVar[str] = "an interaction without main effects, seen through nine levels"
    cutpoints: ClassVar[tuple[float, ...]] = (-18, -13, -8, -3, 3, 8, 13, 18)

    rows: int = 8000

    def spec(self) -> Spec:
        level_count = len(self.cutpoints) + 1
        y = make_ordinal_node(level_count, terms=[CS("a", "b"), LS("c")], cs_hidden=(32, 32))
        return {**_make_root_nodes("abc"), "y": y}

    def simulate(self, rng: Generator, rows: int) -> pd.DataFrame:
        parents = 3 * _sample_uniform(rng, rows, "abc")
        return parents.assign(y=sample_ordinal(rng, self._compute_effect(parents), self.cutpoints))

    def compute_true_log_prob(self, data: pd.DataFrame) -> dict[str, np.ndarray]:
        edges = np.array([-np.inf, *self.cutpoints, np.inf])
        effect = self._compute_effect(data)
        probability = sigmoid(edges[data.y + 1] - effect) - sigmoid(edges[data.y] - effect)
        return {"y": np.log(probability)}

    def _compute_effect(self, data: pd.DataFrame) -> np.ndarray:
        """Return the location of the latent of `y` given the parents in `data`."""
        return np.asarray(20 * np.tanh(0.5 * data.a * data.b) + data.c)


@dataclass(frozen=True, kw_only=True)
class Horn(SimulatedWorkload):
    """One parent sets the mean and another the scale: `y = sin(3 a) + 0.1 exp(1.5 b) N`."""

    name: ClassVar[str] = "horn"
    difficulty: ClassVar[str] = "two added networks must share a spread that varies 20-fold"

    rows: int = 8000

    def spec(self) -> Spec:
        y = make_real_node(terms=[I("a"), I("b")], ci_hidden=(16, 16))
        return {**_make_root_nodes("ab"), "y": y}

    def simulate(self, rng: Generator, rows: int) -> pd.DataFrame:
        parents = _sample_uniform(rng, rows, "ab")
        return parents.assign(y=rng.normal(*self._compute_mean_and_std(parents)))

    def compute_true_log_prob(self, data: pd.DataFrame) -> dict[str, np.ndarray]:
        return {"y": compute_normal_logpdf(data.y, *self._compute_mean_and_std(data))}

    def _compute_mean_and_std(self, data: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
        """Return the mean and the standard deviation of `y` given the parents in `data`."""
        return np.sin(3 * data.a), 0.1 * np.exp(1.5 * data.b)
