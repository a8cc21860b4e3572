"""Helpers for packages built on the core, in addition to the public names in `tramlab`."""

import numpy as np
import pandas as pd

from .errors import format_names, suggest_name
from .model.main_effects import MainEffects
from .model.node import Node
from .model.outcomes import NodeSpec, Spec
from .optim.problem import NodeInfo
from .optim.recipes import Recipe
from .registry.settings import SettingPath, Settings, iter_explicit_paths
from .registry.spaces import get_search_spaces
from .registry.templates import RecipeTemplate, interpolate_range, round_within
from .scoring import WeightScorer
from .spec import read_columns, spec_from_dict, spec_to_dict
from .storage import write_atomically
from .training.preparation import FitPreparation

__all__ = [
    "MainEffects",
    "NodeSpec",
    "RecipeTemplate",
    "SettingPath",
    "Settings",
    "WeightScorer",
    "describe_nodes",
    "find_explicit_settings",
    "format_names",
    "get_search_spaces",
    "interpolate_range",
    "make_noise_data",
    "read_columns",
    "round_within",
    "spec_from_dict",
    "spec_to_dict",
    "suggest_name",
    "write_atomically",
]


def find_explicit_settings(text: str) -> frozenset[SettingPath]:
    """Return the path (field names, positions and keys) of each setting that `text` specifies.

    `handoff(adam(schedule=plateau(patience=3)))` gives `("stages",)`, `("stages", 0, "schedule")`
    and `("stages", 0, "schedule", "patience")`.
    """
    return frozenset(iter_explicit_paths(text, Recipe.parse(text)))


def describe_nodes(spec: Spec, train: pd.DataFrame) -> list[NodeInfo]:
    """Return the `NodeInfo` that `Recipe.plan` gets for each node in a first fit to `train`."""
    nodes = [Node(name, spec, seed=0) for name in spec]
    return [fit.info for fit in FitPreparation(spec, nodes, train).make_node_fits()]


def make_noise_data(spec: Spec, row_count: int, rng: np.random.Generator) -> pd.DataFrame:
    """Return `row_count` rows of independent random columns that the nodes of `spec` accept."""
    return pd.DataFrame(
        {name: node.make_noise_column(row_count, rng) for name, node in spec.items()}
    )
