"""The training loop's view of a problem: stacking, loss tracking, validation and shrinking."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Batch, stack_batches
from ..data.columns import Columns
from ..model.architecture import Architecture, get_weight_positions
from ..model.likelihood import LossAccumulator, compute_mean_nll
from ..model.main_effects import MainEffects
from ..model.node import hash_node_name
from ..model.outcomes import Outcome
from ..optim.additive_inputs import AdditiveInputs
from ..optim.convex import InputBlock, Point
from ..optim.coordinates import write_linear_terms
from ..optim.logits import LogitData, add_logit_effects, build_logit_data, zero_intercepts
from ..optim.problem import CachedLoss, Problem
from .fit_data import EncodedRows, FitData
from .node_fit import NodeFit


class StackProblem(Problem):
    """The problem for `fits` that start the same stage, with their weights padded and stacked."""

    def __init__(self, fits: list[NodeFit], data: FitData) -> None:
        self.fits = fits
        self._data = data
        architecture = Architecture.from_members([fit.architecture for fit in fits])
        dtype = fits[0].stages[0].dtype
        weights = torch.zeros(len(fits), architecture.size, dtype=dtype, device=data.device)
        for row, fit in zip(weights, fits):
            row[get_weight_positions(fit.architecture, architecture, data.device)] = fit.weights.to(
                dtype
            )
        train, val = zip(*(fit.get_split(data) for fit in fits))
        batch, offsets = _stack_rows(train, architecture)
        super().__init__(
            nodes=[fit.info for fit in fits],
            outcomes=[fit.encoder.outcome for fit in fits],
            architecture=architecture,
            weights=weights,
            train=batch,
            offsets=offsets,
            seed=data.derive_seed(hash_node_name(fits[0].info.name)),
        )
        self._validation = None if val[0] is None else _stack_rows(val, architecture)
        # From a convex point on a subsample of the rows.
        self._subsample_loss: CachedLoss | None = None
        self._tracked_batch: Batch | None = None
        self._accumulator = LossAccumulator(architecture.transform.head)

    @property
    def has_validation(self) -> bool:
        """Whether there are validation rows, given or held out."""
        return self._validation is not None

    def track_batch(self, batch: Batch) -> None:
        """Include the first evaluation of `batch` in `pop_running_loss`."""
        self._tracked_batch = batch

    def _on_batch_evaluated(self, batch: Batch, head_inputs: list[Tensor]) -> None:
        """Accumulate the loss of `head_inputs` if `batch` is the tracked one."""
        if batch is self._tracked_batch:
            for tile in head_inputs:
                self._accumulator.add_batch(tile)
            self._tracked_batch = None

    @cached_property
    def _parent_columns(self) -> tuple[Columns, Columns | None]:
        """A single node's values and parents in its training and validation rows."""
        (fit,) = self.fits
        holdout_count = fit.info.rows - self.train.rows
        return self._data.select_columns(fit.node.column_names, holdout_count)

    @cached_property
    def _additive_inputs(self) -> AdditiveInputs | None:
        """The inputs of a single node's convex form, or None if it has no main effects."""
        (fit,) = self.fits
        return AdditiveInputs(fit.encoder, self._data.train) if fit.info.has_main_effects else None

    @property
    def input_blocks(self) -> list[InputBlock]:
        """The inputs of a single node's convex form, in consecutive blocks."""
        return self._additive_inputs.blocks if self._additive_inputs else super().input_blocks

    @cached_property
    def _convex_outcome(self) -> Outcome:
        """The outcome of a single node's convex form, with a linear substitute for a spline."""
        (outcome,) = self._outcomes
        if self._additive_inputs is None or outcome.transform.is_linear:
            return outcome
        return outcome.with_transform(outcome.transform.make_linear())

    def _make_convex_batch(self, stride: int) -> Batch:
        """Return every `stride`-th training row, with the inputs of `input_blocks`."""
        if self._additive_inputs is None:
            return super()._make_convex_batch(stride)
        train, _ = self._parent_columns
        (fit,) = self.fits
        columns = {name: train[name][::stride] for name in fit.node.column_names}
        device = self.weights.device
        basis = self.train.basis[..., ::stride]
        if fit.info.is_spline:
            basis = self._convex_outcome.compute_basis(
                columns[fit.info.name], torch.float64, device
            )
        return Batch(basis, self._additive_inputs.encode(columns, device))

    def _write_point(self, point: Point) -> None:
        """Change the weights, and any main effects, so that the node computes `point`."""
        if self._additive_inputs is None:
            super()._write_point(point)
            return
        write_linear_terms(self.architecture, point.x, self.weights)
        effects = self._additive_inputs.to_main_effects(
            point.x[: point.form.weight_count], point.form.hinges
        )
        self._set_main_effects(effects)

    def _set_main_effects(self, effects: MainEffects) -> None:
        """Store `effects` in a single node's encoder, and in its training and validation rows."""
        (fit,) = self.fits
        fit.encoder = encoder = replace(fit.encoder, main_effects=effects)
        train, val = self._parent_columns
        self.train = encoder.replace_main_effects(self.train, train)
        if self._validation and val:
            batch, offsets = self._validation
            self._validation = encoder.replace_main_effects(batch, val), offsets

    def commit(self, point: Point, precision: np.ndarray | None = None) -> None:
        """Set the weights to `point`, and keep its loss as an estimate if it used a subsample."""
        super().commit(point, precision)
        if point.form.rows < self.train.rows:
            self._subsample_loss = CachedLoss(self.weights.clone(), torch.tensor([point.loss]))

    def make_logit_data(self) -> LogitData:
        """Return a single node's training rows, for a fit of the logits of its levels."""
        (fit,) = self.fits
        if not fit.info.has_logit_effects:
            return super().make_logit_data()
        self.work.forward_rows += self.train.rows
        columns, _ = self._parent_columns
        return build_logit_data(fit.encoder, columns, self.architecture, self._views, self.train)

    def commit_logits(self, data: LogitData, tables: Sequence[np.ndarray]) -> None:
        """Store `tables` as the main effects of `data.parents`, and zero the intercepts."""
        self._cached_loss = None
        zero_intercepts(self.architecture, self._views)
        self._set_main_effects(add_logit_effects(self.fits[0].encoder.main_effects, data, tables))

    def pop_running_loss(self) -> Tensor:
        """Return the mean NLL of the batches tracked since the last call, or else of all rows."""
        if not self._accumulator.row_count:
            estimate, self._subsample_loss = self._subsample_loss, None
            return (
                estimate.loss if estimate and estimate.is_valid_for(self.weights) else self.loss()
            )
        accumulator, self._accumulator = (
            self._accumulator,
            LossAccumulator(self.architecture.transform.head),
        )
        return accumulator.compute_mean().add_(self.offsets)

    def compute_monitored_nlls(self, weights: Tensor) -> list[float]:
        """Return each node's NLL at `weights` on the validation rows, or else the training rows."""
        if self._validation is None and weights is self.weights:
            return self.loss().tolist()
        batch, offsets = self._validation or (self.train, self.offsets)
        self.work.validation_rows += batch.rows
        views = self.architecture.make_views(weights)
        return compute_mean_nll(self.architecture, views, batch).add_(offsets).tolist()

    def compute_training_nll(self, weights: Tensor, node_index: int) -> float:
        """Return one node's NLL on all its training rows, including any that were held out.

        The stack's `weights` are first rounded to the dtype in which the flow stores them.
        """
        fit = self.fits[node_index]
        can_use_cache = self.train.rows == fit.info.rows and not fit.info.classical
        if can_use_cache and (cached := self._get_valid_cache()) and cached.is_valid_for(weights):
            return cached.loss[node_index].item()
        node_slice = slice(node_index, node_index + 1)
        architecture = self.architecture.with_members([fit.architecture])
        views = architecture.make_views(
            weights[node_slice].to(fit.node.weights.dtype).to(weights.dtype)
        )
        parts = [(self.train, self.offsets)]
        if self._validation and not fit.info.has_validation:
            parts.append(self._validation)
        total = 0.0
        for batch, offsets in parts:
            loss = compute_mean_nll(
                architecture, views, batch.map(lambda tensor: tensor[node_slice])
            )
            total += (loss.item() + offsets.tolist()[node_index]) * batch.rows
        return total / fit.info.rows

    def copy_with_weights(self, weights: Tensor) -> Problem:
        """Return a problem at `weights` with its own work counters and loss cache."""
        return Problem(
            nodes=self.nodes,
            outcomes=self._outcomes,
            architecture=self.architecture,
            weights=weights,
            train=self.train,
            offsets=self.offsets,
            seed=self.seed,
        )

    def extract_node_weights(self, weights: Tensor, node_index: int) -> Tensor:
        """Return a copy of one node's row of `weights`, without the padding."""
        positions = get_weight_positions(
            self.fits[node_index].architecture, self.architecture, weights.device
        )
        return weights[node_index, positions].clone()

    def get_current_point(self) -> Point:
        """Return the convex form at the current weights, reusing a point that was committed."""
        cached = self._get_valid_cache()
        return (cached and cached.point) or self.convex_point()

    def get_penalized_optimum(self, weights: Tensor) -> tuple[Point, np.ndarray] | None:
        """Return the point and the precision that were committed as `weights`, if there are any."""
        cached = self._cached_loss
        if cached and cached.point and cached.precision is not None:
            return (cached.point, cached.precision) if cached.is_valid_for(weights) else None
        return None

    def keep_nodes(self, node_indices: list[int]) -> None:
        """Shrink the weights, the data and the rates to `node_indices`."""
        self.fits = [self.fits[node_index] for node_index in node_indices]
        self.nodes = [self.nodes[node_index] for node_index in node_indices]
        self._outcomes = [self._outcomes[node_index] for node_index in node_indices]
        self.learning_rate = self.learning_rate[node_indices]
        self.offsets = self.offsets[node_indices]
        self.train = self.train.map(lambda tensor: tensor[node_indices])
        if self._validation:
            batch, offsets = self._validation
            self._validation = batch.map(lambda tensor: tensor[node_indices]), offsets[node_indices]
        architecture = self.architecture.with_members([fit.architecture for fit in self.fits])
        self._bind_weights(architecture, self.weights[node_indices])


def _stack_rows(
    members: tuple[EncodedRows, ...], architecture: Architecture
) -> tuple[Batch, Tensor]:
    """Return the rows of `members` as one padded batch, and each node's mean NLL offset."""
    batches = [member.batch for member in members]
    batch = stack_batches(batches, architecture.feature_counts, architecture.transform.size)
    offsets = [member.mean_offset for member in members]
    return batch, torch.tensor(offsets, dtype=torch.float64, device=batch.basis.device)
