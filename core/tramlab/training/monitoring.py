"""Monitoring of a stack's nodes: improvements, best weights, divergence and update metrics."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.batches import Batch
from ..optim.recipes import Optimizer, Progress
from .node_fit import NodeFit
from .stack_problem import StackProblem

# A mean NLL has diverged if it exceeds this constant plus this multiple of the initial NLL, which
# outliers can also make high.
_DIVERGENCE_NLL = 1e3
_DIVERGENCE_FACTOR = 10


@dataclass
class _NodeState:
    """The monitor's record of one node."""

    progress: Progress = field(default_factory=Progress)
    last_improved_nll: float = math.inf  # At the last improvement greater than `min_delta`.
    best_nll: float = math.inf  # Of the best weights, if they are tracked.
    best_epoch: int = 0  # 0 for the result of the previous stage.
    has_candidate: bool = False  # Whether an epoch of this stage has been evaluated.


class StackMonitor:
    """Tracks the progress and best weights of each node of `problem`, by its index in the stack."""

    def __init__(self, optimizer: Optimizer, problem: StackProblem) -> None:
        self._optimizer = optimizer
        self._problem = problem
        self._states = [_NodeState() for _ in problem.fits]
        self.initial_weights = problem.weights.clone()
        # From the start of the last epoch that did not diverge.
        self.last_good_weights = self.initial_weights
        self._best_weights = self.initial_weights.clone()
        if optimizer.restore_best and any(fit.epoch_records for fit in problem.fits):
            # The previous stage's result is also a candidate.
            for state, nll in zip(
                self._states, problem.compute_monitored_nlls(self.initial_weights)
            ):
                state.best_nll = nll - optimizer.min_gain

    def get_progress(self, node_index: int) -> Progress:
        """Return the progress of the node at `node_index`, as schedulers receive it."""
        return self._states[node_index].progress

    def record_epoch(self, node_index: int, epoch: int, nll: float) -> None:
        """Update a node's progress with the `nll` of `epoch`, as an improvement or as stale."""
        state = self._states[node_index]
        progress = state.progress
        progress.epoch = epoch
        progress.fraction = epoch / self._optimizer.epochs
        progress.nll = nll
        if nll < state.last_improved_nll - self._optimizer.min_delta:
            state.last_improved_nll = nll
            progress.stale = 0
        else:
            progress.stale += 1

    def update_best(self, node_index: int, epoch: int, nll: float, weights: Tensor) -> None:
        """Store a node's row of the stack's `weights` if its `nll` at `epoch` is the best."""
        state = self._states[node_index]
        state.has_candidate = True
        if nll <= state.best_nll:
            state.best_nll, state.best_epoch = nll, epoch
            self._best_weights[node_index] = weights[node_index]

    def get_best_epoch(self, node_index: int) -> int:
        """Return the epoch of a node's best weights, or its last epoch if none is tracked."""
        state = self._states[node_index]
        return state.best_epoch if state.best_nll < math.inf else state.progress.epoch

    def discard_best(self) -> None:
        """Discard the best weights of all nodes."""
        for state in self._states:
            state.best_nll = math.inf

    def get_best_weights(self, node_index: int, fallback: Tensor) -> Tensor:
        """Return stack weights that hold a node's best row, or `fallback` if none is tracked.

        `fallback` also applies before the first evaluated epoch: on large data, even a partial
        epoch is far better than the initial weights.
        """
        state = self._states[node_index]
        return self._best_weights if state.has_candidate and state.best_nll < math.inf else fallback

    def has_diverged(self, node_index: int, nll: float) -> bool:
        """Return whether a node's training `nll` counts as divergence. NaN does."""
        if nll < _DIVERGENCE_NLL:
            return False
        initial_nll = self._problem.compute_training_nll(self.initial_weights, node_index)
        return not nll < _DIVERGENCE_NLL + _DIVERGENCE_FACTOR * abs(initial_nll)

    def keep_nodes(self, node_indices: list[int]) -> None:
        """Shrink the state to `node_indices`."""
        self._states = [self._states[node_index] for node_index in node_indices]
        self.initial_weights = self.initial_weights[node_indices]
        self.last_good_weights = self.last_good_weights[node_indices]
        self._best_weights = self._best_weights[node_indices]


class UpdateMetrics(NamedTuple):
    """One node's update. The loss and the gradient are on its batch, before the update."""

    loss: float
    gradient_norm: float
    update_norm: float
    lr: float | None  # The scheduled learning rate, if the optimizer has one.
    has_diverged: bool  # Whether the loss after the update counts as divergence.


class UpdateInspector:
    """Measures the updates of one stack, without affecting its weights or work counters."""

    def __init__(self, problem: StackProblem, monitor: StackMonitor) -> None:
        self._problem = problem
        self._monitor = monitor
        self._previous_weights: dict[NodeFit, Tensor] = {}

    def measure_update(self, batch: Batch, rates: list[float | None]) -> dict[str, UpdateMetrics]:
        """Return each node's metrics for the update on `batch` with the learning `rates`."""
        problem = self._problem
        before = torch.stack(
            [
                self._previous_weights.get(fit, initial)
                for fit, initial in zip(problem.fits, self._monitor.initial_weights)
            ]
        )
        after = problem.weights.clone()
        self._previous_weights = dict(zip(problem.fits, after))
        losses, gradient = problem.copy_with_weights(before).loss_and_gradient(batch)
        new_losses = problem.copy_with_weights(after).loss(batch).tolist()
        metrics = {}
        for node_index, fit in enumerate(problem.fits):
            metrics[fit.info.name] = UpdateMetrics(
                loss=losses[node_index].item(),
                gradient_norm=gradient[node_index].double().norm().item(),
                update_norm=(after[node_index] - before[node_index]).double().norm().item(),
                lr=rates[node_index],
                has_diverged=self._monitor.has_diverged(node_index, new_losses[node_index]),
            )
        return metrics
