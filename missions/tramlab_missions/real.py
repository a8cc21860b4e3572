"""Workloads on real data. Their DAGs are test fixtures, not causal claims."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import pandas as pd

from tramlab import Spec

from .workload import DATA_DIRECTORY, Workload, make_ordinal_node, make_real_node


def _make_linear_edges(*parents: str) -> dict[str, str]:
    """Return a mapping that gives each of `parents` an `ls` edge."""
    return dict.fromkeys(parents, "ls")


@dataclass(frozen=True, kw_only=True)
class Anes96(Workload):
    """The 1996 American National Election Study: 944 rows, seven nodes, all `ls`."""

    practical: float | None = 5e-3
    tight: float | None = 1e-3
    budget_s: float | None = 2.0

    def table(self) -> pd.DataFrame:
        return pd.read_csv(DATA_DIRECTORY / "anes96.csv")

    def spec(self) -> Spec:
        return {
            "age": make_real_node(),
            "logpopul": make_real_node(),
            "educ": make_ordinal_node(7, _make_linear_edges("age")),
            "income": make_ordinal_node(24, _make_linear_edges("age", "educ", "logpopul")),
            "selfLR": make_ordinal_node(7, _make_linear_edges("age", "educ", "logpopul")),
            "PID": make_ordinal_node(7, _make_linear_edges("age", "educ", "selfLR")),
            "vote": make_ordinal_node(2, _make_linear_edges("age", "logpopul", "PID")),
        }


@dataclass(frozen=True, kw_only=True)
class Randhie(Workload):
    """The RAND Health Insurance Experiment: 20,190 rows with heavy ties, all `ls`."""

    disease_edges: ClassVar[Mapping[str, str]] = frozendict(health="ls", visits="ls")  # By child.

    practical: float | None = 5e-3
    tight: float | None = 1e-3
    budget_s: float | None = 4.0

    def table(self) -> pd.DataFrame:
        return pd.read_csv(DATA_DIRECTORY / "randhie.csv")

    def spec(self) -> Spec:
        edges = self.disease_edges
        visit_edges = _make_linear_edges("coins", "idp", "lpi", "disea", "health")
        visit_edges["disea"] = edges["visits"]
        return {
            "coins": make_ordinal_node(5),
            "idp": make_ordinal_node(2),
            "lpi": make_real_node(_make_linear_edges("coins", "idp")),
            "disea": make_real_node(),
            "health": make_ordinal_node(4, {"disea": edges["health"]}),
            "visits": make_ordinal_node(6, visit_edges),
        }


@dataclass(frozen=True, kw_only=True)
class RandhieMixed(Randhie):
    """The `randhie` workload with flexible edges from the number of chronic diseases."""

    disease_edges: ClassVar[Mapping[str, str]] = frozendict(health="ci", visits="cs")

    practical: float | None = 1e-2
    tight: float | None = 4e-3
    budget_s: float | None = 6.0
