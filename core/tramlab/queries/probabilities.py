"""Class probabilities, with the mediators between an intervention and the target integrated out."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from ..data.columns import Columns
from ..data.memory import make_row_slices
from ..errors import TramlabError
from ..model.node import Node
from ..model.outcomes import Spec
from ..spec import read_columns
from .validation import OrderedNodes, read_interventions

_GAUSS_POINTS = 32
_MAX_POINTS = 1024  # Per row.
_BLOCK_POINTS = 1 << 18  # Rows times points evaluated at once.


class _Quadrature(NamedTuple):
    """The points and weights for integrating over the mediators."""

    points: np.ndarray  # (mediator_count, point_count)
    weights: np.ndarray
    enumerates_levels: bool  # Whether a discrete mediator's points are levels instead of latents.


@torch.inference_mode()
def compute_pmf(
    spec: Spec, nodes: OrderedNodes, df: pd.DataFrame, target: str, do: Mapping[str, Any]
) -> np.ndarray:
    """Return `P(target = level | row, do)` for each row of `df`, shape (row_count, level_count)."""
    node = nodes[target]
    if not node.spec.labels:
        raise TramlabError(
            f"pmf needs a node with levels, and {target!r} is continuous. Use sample or log_prob."
        )
    intervened: Columns = {}
    mediators = []
    if do:
        read_columns(df, spec, ())  # Validates that `df` is a non-empty DataFrame.
        intervened = read_interventions(spec, do, df.index)
        mediators = _find_mediators(nodes, target, set(intervened))
    if target in intervened:
        return torch.eye(len(node.spec.labels), dtype=node.weights.dtype).numpy()[
            intervened[target]
        ]
    computed_names = {*intervened, *(evaluated.name for evaluated in mediators)}
    parents = (parent for evaluated in (*mediators, node) for parent in evaluated.spec.parents)
    columns = (
        read_columns(df, spec, (name for name in parents if name not in computed_names))
        | intervened
    )
    for evaluated in (*mediators, node):
        evaluated.fitted_encoder.validate_levels(spec, columns)
        if intervened:
            evaluated.fitted_encoder.validate_interventions(spec, intervened)
    if not mediators:
        return node.get_conditional().compute_probabilities(columns, len(df)).T
    quadrature = _make_quadrature(mediators)
    blocks = make_row_slices(len(df), max(1, _BLOCK_POINTS // len(quadrature.weights)))
    parts = (
        _integrate_mediators(node, mediators, quadrature, _slice_columns(columns, block))
        for block in blocks
    )
    return np.concatenate(list(parts))


def _slice_columns(columns: Columns, block: slice) -> Columns:
    """Return the rows `block` of every column."""
    return {name: values[block] for name, values in columns.items()}


def _integrate_mediators(
    target: Node, mediators: list[Node], quadrature: _Quadrature, columns: Columns
) -> np.ndarray:
    """Return the probabilities of `target`, averaged over the quadrature points for each row.

    The result has shape (row_count, level_count).
    """
    row_count = len(next(iter(columns.values())))
    point_count = len(quadrature.weights)
    repeated = {name: values.repeat(point_count) for name, values in columns.items()}
    weights = np.tile(quadrature.weights, row_count)
    for node, points in zip(mediators, np.tile(quadrature.points, row_count)):
        conditional = node.get_conditional()
        if quadrature.enumerates_levels and node.spec.labels:
            repeated[node.name] = levels = points.astype(np.int64)
            weights *= conditional.compute_probabilities(repeated, len(levels))[
                levels, np.arange(len(levels))
            ]
        else:
            repeated[node.name] = conditional.generate_values(repeated, points, node.weights.dtype)
    point_probabilities = target.get_conditional().compute_probabilities(repeated, len(weights))
    sums = (point_probabilities * weights).reshape(-1, row_count, point_count).sum(2).T
    return (sums / sums.sum(1, keepdims=True)).astype(point_probabilities.dtype)


def _find_mediators(nodes: OrderedNodes, target: str, intervened: set[str]) -> list[Node]:
    """Return the nodes on a directed path from `intervened` to `target`, parents first."""
    descendants = set(intervened)
    for name, node in nodes.items():
        if not descendants.isdisjoint(node.spec.parents):
            descendants.add(name)
    ancestors = {target}
    for name, node in reversed(list(nodes.items())):
        if name in ancestors and name not in intervened:
            ancestors.update(node.spec.parents)
    mediator_names = (descendants & ancestors) - intervened - {target}
    return [node for name, node in nodes.items() if name in mediator_names]


def _make_quadrature(mediators: list[Node]) -> _Quadrature:
    """Return a product grid over `mediators`, or Sobol points if it would exceed `_MAX_POINTS`.

    The grid enumerates levels, and uses Gauss-Legendre points for a continuous latent.
    """
    sizes = [len(node.spec.labels) or _GAUSS_POINTS for node in mediators]
    if math.prod(sizes) > _MAX_POINTS:
        engine = torch.quasirandom.SobolEngine(len(mediators), scramble=True, seed=0)
        latents = engine.draw(_MAX_POINTS, dtype=torch.float64).logit(1e-9).T.numpy()
        return _Quadrature(latents, np.full(_MAX_POINTS, 1 / _MAX_POINTS), enumerates_levels=False)
    abscissas, gauss_weights = np.polynomial.legendre.leggauss(_GAUSS_POINTS)
    grid = np.indices(sizes).reshape(len(sizes), -1)
    points = grid.astype(float)
    weights = np.ones(grid.shape[1])
    for index, node in enumerate(mediators):
        if not node.spec.labels:
            points[index] = 2 * np.arctanh(abscissas[grid[index]])  # The logistic quantile.
            weights *= gauss_weights[grid[index]] / 2
    return _Quadrature(points, weights, enumerates_levels=True)
