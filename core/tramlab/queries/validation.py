"""Validation of a query's rows and interventions against the fitted nodes."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from ..data.columns import Columns, make_cell_error
from ..errors import TramlabError
from ..model.node import Node
from ..model.outcomes import Spec
from ..spec import read_columns, validate_node_names

type OrderedNodes = Mapping[str, Node]  # Parents first.

_SCALAR_INDEX = pd.Index([None], dtype=object)  # Keeps a row label out of errors about a scalar.


def read_query_columns(spec: Spec, nodes: Iterable[Node], frame: pd.DataFrame) -> Columns:
    """Return the columns of `frame` that `nodes` need, rejecting values that they cannot score."""
    nodes = list(nodes)
    columns = read_columns(frame, spec, (name for node in nodes for name in node.column_names))
    for node in nodes:
        node.fitted_encoder.validate_levels(spec, columns)
        if excluded := node.fitted_encoder.outcome.find_excluded_rows(columns[node.name]):
            raise make_cell_error(frame[node.name], excluded.mask, "data", excluded.requirement)
    return columns


def read_interventions(spec: Spec, do: Mapping[str, Any], index: pd.Index) -> Columns:
    """Return the validated values of `do` by node, broadcast to the rows of `index`."""
    if not isinstance(do, Mapping):
        raise TramlabError(f"do must map nodes to values, as in {{'x': 1}}, got {do!r}.")
    intervened = {}
    for name in validate_node_names(spec, list(do), "do"):
        values = spec[name].read_column_in_support(
            _to_intervention_series(name, do[name], index), "intervention"
        )
        intervened[name] = values if len(values) == len(index) else values.repeat(len(index))
    return intervened


def _to_intervention_series(name: str, value: Any, index: pd.Index) -> pd.Series:
    """Return `do[name]` as a Series with one value, or with one for each row of `index`."""
    if isinstance(value, Tensor):
        value = value.numpy(force=True)
    if np.ndim(value) == 0:
        scalar = value.item() if isinstance(value, np.ndarray) else value
        return pd.Series([scalar], _SCALAR_INDEX, name=name)
    if np.shape(value) != (len(index),):
        raise TramlabError(
            f"do[{name!r}] has shape {np.shape(value)}. Give one value, or {len(index)}."
        )
    if isinstance(value, pd.Series) and not value.index.equals(index):
        raise TramlabError(
            f"do[{name!r}] has another index than the rows. Align it, or pass .to_numpy()."
        )
    return pd.Series(value, name=name)
