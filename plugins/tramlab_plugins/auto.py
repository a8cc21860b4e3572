"""The default recipe."""

import math
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Annotated

from annotated_types import Gt

from tramlab import LogUniform, NodeInfo, Optimizer, Recipe

from .curves import Curves
from .eigen_adam import EigenAdam
from .lbfgs import LBFGS
from .multinomial import Multinomial
from .newton import IRLS, LinearStart
from .schedulers import Plateau

_NEWTON = IRLS()
_QUASI_NEWTON = LBFGS()
_CURVES = Curves()
_MULTINOMIAL = Multinomial()
_LINEAR_START = LinearStart()

# Passing one of these options to `fit` requests a minibatch optimizer.
_MINIBATCH_OPTIONS = {
    field.name
    for field in fields(EigenAdam)
    if field.name != "fuse" and not hasattr(Curves, field.name)
}

_WARM_START_ROWS, _WARM_START_KNOTS = 2000, 8

_BATCH_SIZE_PER_SQRT_ROWS = 16
_MAX_BATCH_SIZE = 700  # A larger batch costs more time than it saves in steps.
# The limit is raised where one epoch would have more steps than a whole fit needs.
_MAX_STEPS_PER_EPOCH, _MAX_RAISED_BATCH_SIZE = 500, 2048
# Above this weight count, arithmetic dominates the call overhead, and smaller batches are faster.
_WIDE_WEIGHT_COUNT, _MAX_WIDE_BATCH_SIZE = 5000, 256
_REFERENCE_BATCH_SIZE = 512  # `rate` applies at this size. Smaller, noisier batches get less.

_MAX_STEPS = 20_000  # A safety limit: early stopping ends a node long before.
_MIN_EPOCH_LIMIT = 100  # On many rows, `_MAX_STEPS` alone would allow too few epochs.
_MIN_FREEZE_PATIENCE = 2  # Fewer epochs leave no time to try a lower learning rate.
_MIN_STEPS_PER_EPOCH = 4  # A shorter epoch counts as this long, since its steps have little noise.
# On few rows, averaging the weights over more steps reduces overfitting.
_SMALL_DATA_ROWS, _SMALL_DATA_AVERAGE = 3000, 0.4
_MIN_TOTAL_DELTA = 2  # In nats over all rows. A smaller decrease is noise, and fitting it overfits.
_MIN_DELTA = 1.5e-3  # In mean NLL; below the tightest target of a flexible workload.

# The holdout is 10% of the rows, raised toward the 300 rows that a stable NLL needs, up to 20%.
# More than 10,000 rows would only cost time.
_HOLDOUT_FRACTION, _MAX_HOLDOUT_FRACTION = 0.1, 0.2
_TARGET_HOLDOUT_ROWS, _MAX_HOLDOUT_ROWS = 300, 10_000
_MIN_HOLDOUT_GAIN = 2.0  # In nats over all held-out rows, for networks to replace the additive fit.
# With this many rows per combination of levels, networks fit one distribution to each, as for a
# root. Early stopping would only shrink the differences between them.
_MIN_SATURATED_ROWS = 100
_MIN_ROWS_PER_LEVEL = 10  # Of the node, in each combination. Fewer would leave levels empty.


@dataclass(frozen=True, kw_only=True)
class Auto(Recipe):
    """Newton's method for convex nodes, and `eigen_adam` with early stopping for the others.

    A node's stages, whose classes give the update rules, depend on its terms:

        classical                   irls, or lbfgs for a spline
        additive, and no spline     curves
        nominal                     multinomial, then eigen_adam
        ordinal, with a ci edge     curves, multinomial, then eigen_adam
        other                       curves, then eigen_adam

    With `main_effects=False`, `eigen_adam` follows `curves` on up to 2,000 rows if a network has
    one parent, or else `linear_start`, and runs alone on a spline. It also runs alone on a node
    whose networks an earlier fit has trained. An option of `fit` that only minibatch optimizers
    have makes an additive node count as non-additive. On `n` rows, `eigen_adam` runs with

        batch_size = min(ceil(16 sqrt(n)), max(limit, min(n // 500, 2048)))
        lr = rate * sqrt(min(1, batch_size / 512))

    where `limit` is 700, or 256 for a node with more than 5,000 weights.

    Parameters
    ----------
    rate
        Learning rate of `eigen_adam` at a batch size of 512 or more.
    patience
        Approximate number of `eigen_adam` steps without improvement after which a node stops.

    Examples
    --------
    >>> from tramlab import CausalFlowDAG
    >>> from tramlab_missions.synthetic import Triangle
    >>> from tramlab_plugins import Auto
    >>> flow, train = CausalFlowDAG(Triangle().spec()), Triangle().split().train
    >>> result = flow.fit(train, optimizer=Auto())
    >>> result["x2"].status.name, result["x3"].status.name
    ('CONVERGED', 'FROZEN')
    """

    rate: Annotated[float, Gt(0), LogUniform(0.02, 0.15)] = 0.07
    patience: Annotated[int, Gt(0), LogUniform(20, 200)] = 40

    def plan(self, node: NodeInfo) -> tuple[Optimizer, ...]:
        if node.classical:
            return (_NEWTON if node.has_convex_form else _QUASI_NEWTON,)
        has_exact_form = node.has_convex_form and not node.is_spline
        if node.additive and has_exact_form and not node.options & _MINIBATCH_OPTIONS:
            return (_CURVES,)
        adam = _configure_eigen_adam(self, node.rows, is_wide=node.size > _WIDE_WEIGHT_COUNT)
        if node.has_trained_networks or not node.has_convex_form:
            return (adam,)
        if node.has_main_effects:
            min_cell_rows = max(_MIN_SATURATED_ROWS, _MIN_ROWS_PER_LEVEL * node.level_count)
            is_saturated = node.rows >= min_cell_rows * node.cell_count
            return _plan_residual_fit(_select_starts(node), adam, node.rows, is_saturated)
        has_curve = any(term.role != "ls" and len(term.parents) == 1 for term in node.terms)
        return (_configure_warm_start(adam) if has_curve else _LINEAR_START, adam)


@lru_cache(maxsize=64)  # Validating one recipe per node would be measurable in a short fit.
def _configure_eigen_adam(auto: Auto, row_count: int, is_wide: bool) -> EigenAdam:
    """Return the `EigenAdam` stage, with batch size, holdout and patience scaled to `row_count`.

    `is_wide` lowers the batch size limit, for a node with many weights.
    """
    max_batch_size = max(
        _MAX_WIDE_BATCH_SIZE if is_wide else _MAX_BATCH_SIZE,
        min(row_count // _MAX_STEPS_PER_EPOCH, _MAX_RAISED_BATCH_SIZE),
    )
    batch_size = min(math.ceil(_BATCH_SIZE_PER_SQRT_ROWS * row_count**0.5), max_batch_size)
    holdout = max(_HOLDOUT_FRACTION, _TARGET_HOLDOUT_ROWS / row_count)
    holdout = min(holdout, _MAX_HOLDOUT_FRACTION, _MAX_HOLDOUT_ROWS / row_count)
    steps_per_epoch = math.ceil((1 - holdout) * row_count / batch_size)
    freeze_patience = max(
        _MIN_FREEZE_PATIENCE, math.ceil(auto.patience / max(steps_per_epoch, _MIN_STEPS_PER_EPOCH))
    )
    return EigenAdam(
        epochs=max(_MIN_EPOCH_LIMIT, _MAX_STEPS // steps_per_epoch),
        lr=auto.rate * min(1, batch_size / _REFERENCE_BATCH_SIZE) ** 0.5,
        batch_size=batch_size,
        average=_SMALL_DATA_AVERAGE if row_count < _SMALL_DATA_ROWS else EigenAdam.average,
        schedule=Plateau(patience=freeze_patience // 2, decay=0.6),
        freeze_patience=freeze_patience,
        min_delta=max(_MIN_DELTA, _MIN_TOTAL_DELTA / row_count),
        restore_best=True,
        holdout=holdout,
    )


def _select_starts(node: NodeInfo) -> tuple[Optimizer, ...]:
    """Return the stages that fit the main effects of `node`."""
    if node.is_nominal:
        return (_MULTINOMIAL,)
    # A `ci` parent can have an effect on the levels that no shift expresses.
    return (_CURVES, _MULTINOMIAL) if node.has_logit_effects else (_CURVES,)


@lru_cache(maxsize=64)
def _plan_residual_fit(
    starts: tuple[Optimizer, ...], adam: EigenAdam, row_count: int, is_saturated: bool
) -> tuple[Optimizer, ...]:
    """Return the stages `starts`, and the stage of `adam` that fits what they leave."""
    if is_saturated:
        return *starts, replace(adam, holdout=0.0, restore_best=False)
    min_gain = _MIN_HOLDOUT_GAIN / (adam.holdout * row_count)
    adam = replace(adam, min_gain=min_gain, refit=row_count < _SMALL_DATA_ROWS)
    return *(replace(start, holdout=adam.holdout) for start in starts), adam


@lru_cache(maxsize=64)
def _configure_warm_start(next_stage: EigenAdam) -> Curves:
    """Return the `Curves` stage that initializes a node for `next_stage`.

    It has the same `holdout`, so that it does not train on the rows that decide early stopping.
    """
    return Curves(
        rows=_WARM_START_ROWS,
        knots=_WARM_START_KNOTS,
        holdout=next_stage.holdout,
        min_delta=next_stage.min_delta,
    )
