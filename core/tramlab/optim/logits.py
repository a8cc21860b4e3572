"""The data for fitting the logits of a node's levels, and the conversion of the fit to effects."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch

from ..data.batches import Batch
from ..data.columns import Columns
from ..data.memory import get_tile_row_count
from ..data.scaling import ColumnScale
from ..model.architecture import Architecture, NetworkViews
from ..model.encoding import NodeEncoder
from ..model.likelihood import ForwardPass
from ..model.main_effects import MainEffect, MainEffects
from ..model.terms import TermRole
from ..model.transforms import Cutpoints

# The knots of a numeric parent. Each costs one coefficient for each level of the node.
_KNOT_QUANTILES = np.array([0.08, 0.27, 0.5, 0.73, 0.92])
_MIN_PROBABILITY = 1e-15


class LogitParent(NamedTuple):
    """A `ci` parent of a node with levels.

    Attributes
    ----------
    name
        The parent's name.
    values
        Its level indices, or its values on the scale of `knots`, of shape (row_count,).
    knots
        The ascending points between which a numeric parent's effect is linear. The outer two
        enclose all values. None for a parent with levels.
    point_count
        The number of its knots or levels.
    """

    name: str
    values: np.ndarray
    knots: np.ndarray | None
    point_count: int


class LogitData(NamedTuple):
    """The training rows of a node with levels. Get them from `Problem.make_logit_data`.

    The model is `P(x <= k) = sigmoid(cut_k - shift)`, where `sigmoid(cut_k)` is the sum of
    `softmax(logits)` up to level `k`. Without a shift, that is the multinomial logit.

    Attributes
    ----------
    levels
        Each row's level index, of shape (row_count,).
    parents
        The `ci` parents, whose effects add up to the logits.
    shift
        Each row's float64 shift, of shape (row_count,), or None if it is zero.
    initial_logits
        The logits at the mean of the rows' current `theta`, of shape (level_count,).
    """

    levels: np.ndarray
    parents: list[LogitParent]
    shift: np.ndarray | None
    initial_logits: np.ndarray


def build_logit_data(
    encoder: NodeEncoder,
    columns: Columns,
    architecture: Architecture,
    views: NetworkViews,
    batch: Batch,
) -> LogitData:
    """Return the data of one node at the weights `views`. `batch` encodes the rows of `columns`."""
    cutpoints = cast(Cutpoints, architecture.transform)
    shifts, theta_sums = [], []
    for tile in batch.split(get_tile_row_count(architecture.footprint, batch.basis.device)):
        forward = ForwardPass(architecture, views, tile)
        theta_sums.append(forward.theta.sum(2, keepdim=True, dtype=torch.float64))
        if forward.shift is not None:
            shifts.append(forward.shift.flatten())
    shift = torch.cat(shifts).double().numpy(force=True) if shifts else None
    coefficients = cutpoints.to_coefficients(torch.stack(theta_sums).sum(0) / batch.rows)
    probabilities = cutpoints.compute_probabilities(coefficients, None)[:, 0].numpy(force=True)
    return LogitData(
        levels=batch.basis.flatten().numpy(force=True),
        parents=[
            _build_parent(name, scale, columns[name])
            for term, inputs in encoder.inputs.items()
            if inputs and term.role is TermRole.INTERCEPT
            for name, scale in inputs.scales.items()
        ],
        shift=shift if shift is not None and shift.any() else None,
        initial_logits=np.log(probabilities.clip(_MIN_PROBABILITY)),
    )


def _build_parent(name: str, scale: ColumnScale, column: np.ndarray) -> LogitParent:
    """Return the parent `name`, with knots at quantiles of its `column` if that is numeric."""
    if scale.counts:
        return LogitParent(name, column, None, len(scale.counts))
    assert scale.clip_bounds is not None
    values = scale.compress(column)
    sorted_values = np.sort(values)
    inner = sorted_values[(_KNOT_QUANTILES * len(values)).astype(int)]
    inner = inner[(inner > sorted_values[0]) & (inner < sorted_values[-1])]
    knots = np.union1d(scale.clip_bounds, inner)
    return LogitParent(name, values, knots, len(knots))


def add_logit_effects(
    effects: MainEffects, data: LogitData, tables: Sequence[np.ndarray]
) -> MainEffects:
    """Return `effects` with `tables` as the logits of `data.parents`. A missing shift is zero."""
    changed = dict(effects)
    for (name, _, knots, point_count), table in zip(data.parents, tables, strict=True):
        expected_shape = (len(data.initial_logits), point_count)
        if table.shape != expected_shape:
            raise ValueError(
                f"tables needs the shape {expected_shape} for {name!r}, got {table.shape}."
            )
        shift = effects.get(name) or MainEffect(knots, np.zeros((1, point_count)))
        changed[name] = replace(shift, logits=MainEffect(knots, table))
    return changed


def zero_intercepts(architecture: Architecture, views: NetworkViews) -> None:
    """Zero the output layer and bias of each intercept network in `views`."""
    for *_, (weight, bias) in views[: architecture.intercept_count]:
        weight.zero_()
        if bias is not None:
            bias.zero_()
