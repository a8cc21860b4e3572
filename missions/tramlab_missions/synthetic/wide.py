"""A random DAG of many nodes, on which fusion matters."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator

from tramlab import Spec

from ..workload import Workload, make_real_node

_MAX_PARENTS = 3


class _Mechanism(NamedTuple):
    """A node's parent indices, and three coefficients for each of them.

    With `t = tanh(parents / 1.5)`, the node is normal with mean `1.5 odd't + even't^2` and
    standard deviation `exp(0.3 log_std't)`.
    """

    parents: np.ndarray
    odd: np.ndarray
    even: np.ndarray
    log_std: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Wide(Workload):
    """A random DAG with up to three `ci` parents per node, which set its mean and variance.

    `nodes` is the number of nodes, and `graph_seed` seeds the edges and their coefficients.
    """

    test_rows: ClassVar[int] = 4000

    rows: int = 2000
    nodes: int = 64
    graph_seed: int = 0
    budget_s: float | None = 8.0

    def spec(self) -> Spec:
        return {
            f"x{index}": make_real_node({f"x{parent}": "ci" for parent in node.parents})
            for index, node in enumerate(self._sample_mechanisms())
        }

    def simulate(self, rng: Generator, rows: int) -> pd.DataFrame:
        values = np.empty((self.nodes, rows))
        for index, node in enumerate(self._sample_mechanisms()):
            features = np.tanh(values[node.parents] / 1.5)
            mean = 1.5 * node.odd @ features + node.even @ features**2
            values[index] = rng.normal(mean, np.exp(0.3 * node.log_std @ features))
        return pd.DataFrame(values.T, columns=[f"x{index}" for index in range(self.nodes)])

    def _sample_mechanisms(self) -> list[_Mechanism]:
        """Return each node's parents and coefficients, sampled with `graph_seed`."""
        rng = np.random.default_rng(self.graph_seed)
        graph = []
        for index in range(self.nodes):
            parent_count = min(index, int(rng.integers(1, _MAX_PARENTS + 1)))
            graph.append(np.sort(rng.choice(index, parent_count, replace=False)))
        mechanisms = []
        for parents in graph:
            odd, even, log_std = rng.uniform(-1, 1, (3, len(parents)))
            mechanisms.append(_Mechanism(parents, odd, even, log_std))
        return mechanisms
