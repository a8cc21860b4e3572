"""Sampling, abduction and counterfactuals: from latents to rows, and back."""

from collections.abc import Mapping
from functools import lru_cache
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..data.columns import Columns, select_columns, to_finite_float64, to_float64
from ..errors import TramlabError
from ..model.outcomes import Spec
from ..model.outcomes.continuous.supported import SupportedOutcome
from .density import compute_log_density
from .validation import OrderedNodes, read_interventions, read_query_columns

LATENTS_ATTRIBUTE = "latents"  # The key in `DataFrame.attrs` that marks a frame as latents.

_CHECK_ROW_COUNT = 200
# Rows are rejected if they are this much more likely as data than as latents.
_MAX_LOG_LIKELIHOOD_RATIO = np.log(1e6)
# No real row has a lower log-density, even if it exceeds that of latents.
_MIN_DATA_LOG_DENSITY = -1e6
# At most this fraction of real rows lies outside an inferred support.
_MAX_OUTSIDE_FRACTION = 0.05


@torch.inference_mode()
def sample_rows(
    spec: Spec, nodes: OrderedNodes, n: int | None, do: Mapping[str, Any], rng: np.random.Generator
) -> pd.DataFrame:
    """Return `n` rows sampled under the interventions `do`, with latents from `rng`."""
    if not isinstance(n, Integral) or int(n) <= 0:
        raise TramlabError(f"n must be a positive integer unless u is given, got {n!r}.")
    index = pd.RangeIndex(n)
    intervened = read_interventions(spec, do, index)
    columns = dict(intervened)
    for name, node in nodes.items():
        # Intervened nodes also consume their draws, so that one seed pairs two interventions.
        latents = rng.logistic(size=len(index))
        if name not in intervened:
            node.fitted_encoder.validate_interventions(spec, intervened)
            columns[name] = node.get_conditional().generate_values(
                columns, latents, node.weights.dtype
            )
    return _build_frame(spec, nodes, columns, index)


@torch.inference_mode()
def transform_latents(
    spec: Spec, nodes: OrderedNodes, u: pd.DataFrame, do: Mapping[str, Any]
) -> pd.DataFrame:
    """Return the rows that the latents `u` generate under `do`.

    It computes in float64, so that a row's abducted latents reproduce the row.
    """
    latent_columns = select_columns(u, (name for name in spec if name not in do), "latents")
    _validate_latents(spec, nodes, u)
    intervened = read_interventions(spec, do, u.index)
    columns = dict(intervened)
    for name, node in nodes.items():
        if name not in intervened:
            node.fitted_encoder.validate_interventions(spec, intervened)
            latents = to_finite_float64(latent_columns[name], "latents")
            columns[name] = node.get_conditional().generate_values(columns, latents, torch.float64)
    return _build_frame(spec, nodes, columns, u.index)


def _build_frame(
    spec: Spec, nodes: OrderedNodes, columns: Columns, index: pd.Index
) -> pd.DataFrame:
    """Return `columns` as a DataFrame with the labels and dtypes of the training data."""
    decoded = {}
    for name, node in spec.items():
        encoder = nodes[name].encoder  # An intervened node need not be fitted.
        decoded[name] = node.to_column(columns[name], encoder.outcome if encoder else None)
    return pd.DataFrame(decoded, index=index, copy=False)


@torch.inference_mode()
def abduct_latents(
    spec: Spec, nodes: OrderedNodes, df: pd.DataFrame, rng: np.random.Generator
) -> pd.DataFrame:
    """Return latents that generate the rows of `df`, drawing from `rng` within intervals."""
    columns = read_query_columns(spec, nodes.values(), df)
    latents = np.empty((len(spec), len(df)))
    latents_by_node = dict(zip(spec, latents))
    for name, node in nodes.items():
        latents_by_node[name][:] = node.get_conditional().compute_latents(columns, rng)
    frame = pd.DataFrame(latents.T, df.index, _get_column_index(tuple(spec)).view(), copy=False)
    frame.attrs[LATENTS_ATTRIBUTE] = True
    return frame


@lru_cache(maxsize=8)
def _get_column_index(names: tuple[str, ...]) -> pd.Index:
    """Return a cached index of `names`. Building a string index costs more than a small query."""
    return pd.Index(list(names))


@torch.inference_mode()
def _validate_latents(spec: Spec, nodes: OrderedNodes, u: pd.DataFrame) -> None:
    """Raise `TramlabError` if `u` is far more likely as observed data than as logistic noise."""
    if u.attrs.get(LATENTS_ATTRIBUTE):
        return
    scorable_nodes = [
        node
        for node in nodes.values()
        if node.encoder and all(name in u.columns for name in node.column_names)
    ]
    if not scorable_nodes:
        return
    subset = u.iloc[:: max(1, len(u) // _CHECK_ROW_COUNT)]
    try:
        columns = read_query_columns(spec, scorable_nodes, subset)
    except TramlabError:
        return  # Invalid as data.
    # The penalty outside an inferred support decays more slowly than the density of latents.
    if any(
        outcome.compute_outside_fraction(columns[node.name]) > _MAX_OUTSIDE_FRACTION
        for node in scorable_nodes
        if isinstance(outcome := node.fitted_encoder.outcome, SupportedOutcome)
    ):
        return
    z = np.abs([to_float64(subset[node.name], "latents") for node in scorable_nodes])
    latent_log_density = -(z + 2 * np.log1p(np.exp(-z))).sum(0)
    data_log_density = compute_log_density(scorable_nodes, columns).cpu().numpy()
    # Duplicate rows add no evidence, and all-zero latents are the usual way to request medians.
    _, distinct = np.unique(z, axis=1, return_index=True)
    informative = distinct[z[:, distinct].any(0)]
    if (
        data_log_density.min() > _MIN_DATA_LOG_DENSITY
        and (data_log_density - latent_log_density)[informative].sum() > _MAX_LOG_LIKELIHOOD_RATIO
    ):
        raise TramlabError(
            "u looks like rows of data, not like latents. For counterfactuals, pass "
            "u=flow.abduct(data). If these are your own latents, "
            f"set u.attrs[{LATENTS_ATTRIBUTE!r}] = True."
        )
