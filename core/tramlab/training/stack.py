"""Runs one optimizer stage on one stack of nodes."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from time import perf_counter

import torch
from torch import Tensor

from ..data.batches import Batch, BatchShuffler
from ..optim.recipes import MinibatchOptimizer
from ..results import Status
from .fit_data import FitData
from .learning_rates import LearningRates
from .monitoring import StackMonitor, UpdateInspector, UpdateMetrics
from .node_fit import EpochRecord, NodeFit
from .stack_problem import StackProblem
from .stage_exit import StageExit, finish_stage

# Called after each update. Returning True stops the fit.
type AfterUpdate = Callable[[], bool] | None


class StackRunner:
    """Runs the current stage of `fits` one epoch at a time, with full-batch steps."""

    def __init__(self, fits: list[NodeFit], data: FitData) -> None:
        self.fits = fits
        self.optimizer = fits[0].stages[0]
        self.step_count = 0
        self.result_seconds = 0.0  # The stepper's time in the last `get_result_weights`.
        self._epoch = 0
        self._initial_record_counts = {fit: len(fit.epoch_records) for fit in fits}
        self._problem = StackProblem(fits, data)
        self._monitor = StackMonitor(self.optimizer, self._problem)
        self._inspector = UpdateInspector(self._problem, self._monitor)
        self._last_batch = self._problem.train
        self._before_start()
        self._stepper = self.optimizer.start(self._problem)

    def _before_start(self) -> None:
        """Set up a subclass's state before the stepper is created."""

    @property
    def work(self) -> int:
        """The work of this stage so far, summed over the nodes that remain in the stack."""
        return self._problem.work.total * len(self.fits)

    def _get_current_weights(self) -> Tensor:
        """Return the stack's weights as the optimizer would return them now."""
        return self._stepper.result()

    def get_result_weights(self) -> list[Tensor]:
        """Return each node's unpadded weights as they would be if it finished now."""
        start_time = perf_counter()
        current_weights = self._get_current_weights()
        self.result_seconds = perf_counter() - start_time
        return [
            self._problem.extract_node_weights(
                self._monitor.get_best_weights(index, current_weights), index
            )
            for index in range(len(self.fits))
        ]

    def measure_update(self) -> dict[str, UpdateMetrics]:
        """Return each node's metrics for the latest update."""
        return self._inspector.measure_update(
            self._last_batch, [self._get_rate(index) for index in range(len(self.fits))]
        )

    def run_epoch(self, after_update: AfterUpdate, clock: Callable[[], float]) -> list[NodeFit]:
        """Run one epoch, then remove and return the nodes that leave the stage.

        `after_update` is called after each step, and `clock` gives the time for the epoch records.
        """
        with torch.no_grad() if self.optimizer.needs_autograd else torch.inference_mode():
            epoch_start_weights = self._problem.weights.clone()
            status = self._run_steps(after_update)
            statuses = self._evaluate_epoch(status, clock)
        return self._remove_finished(statuses, epoch_start_weights)

    def stop_all(self) -> list[NodeFit]:
        """End the fit of every node with the status STOPPED, and return the nodes."""
        return self._remove_finished(
            [Status.STOPPED] * len(self.fits), self._monitor.last_good_weights
        )

    def restart_unfused(self) -> list[NodeFit]:
        """Discard this stage's progress, and return the nodes, to repeat it with `fuse=False`."""
        assert isinstance(self.optimizer, MinibatchOptimizer)
        fits, self.fits = self.fits, []
        for fit in fits:
            del fit.epoch_records[self._initial_record_counts[fit] :]
            fit.stages[0] = replace(self.optimizer, fuse=False)
        return fits

    def _run_steps(self, after_update: AfterUpdate) -> Status:
        """Run the steps of one epoch, and return the status of the last."""
        return self._run_step(self._problem.train, after_update)

    def _run_step(self, batch: Batch, after_update: AfterUpdate) -> Status:
        """Step on `batch`, and return the status, or STOPPED if `after_update` returns True."""
        self._last_batch = batch
        train = self._problem.train
        status = self._stepper.step(batch)
        if self._problem.train is not train:  # Earlier weights belong to other main effects.
            self._monitor.discard_best()
        if not isinstance(status, Status):
            name = type(self._stepper).__name__
            raise TypeError(f"{name}.step must return a tramlab.Status, got {status!r}.")
        self._after_step()
        self.step_count += 1
        if after_update is not None and after_update():
            return Status.STOPPED
        return status

    def _after_step(self) -> None:
        """Update a subclass's state after a step, before the callback runs."""

    def _evaluate_epoch(self, status: Status, clock: Callable[[], float]) -> list[Status]:
        """Record the epoch whose last step returned `status`, and return each node's status."""
        problem, monitor = self._problem, self._monitor
        restore_best = self.optimizer.restore_best
        self._epoch += 1
        current_weights = self._get_current_weights()
        train_nlls = problem.pop_running_loss().tolist()
        weight_sums = current_weights.sum(1).tolist()  # Not finite if any weight is not.
        monitored_nlls = (
            problem.compute_monitored_nlls(current_weights)
            if problem.has_validation or restore_best
            else train_nlls
        )
        now = clock()
        statuses = []
        for index, fit in enumerate(self.fits):
            val_nll = monitored_nlls[index] if problem.has_validation else None
            fit.epoch_records.append(
                EpochRecord(train_nlls[index], val_nll, self._get_rate(index), now)
            )
            if not math.isfinite(weight_sums[index]) or monitor.has_diverged(
                index, train_nlls[index]
            ):
                statuses.append(Status.DIVERGED)
                continue
            if restore_best and status is not Status.STOPPED:
                monitor.update_best(index, self._epoch, monitored_nlls[index], current_weights)
            monitor.record_epoch(index, self._epoch, monitored_nlls[index])
            self._after_epoch(index)
            statuses.append(self._check_stopping(index) if status is Status.RUNNING else status)
        return statuses

    def _get_rate(self, index: int) -> float | None:
        """Return the learning rate of the node at `index`, or None if the optimizer has none."""
        return None

    def _after_epoch(self, index: int) -> None:
        """Update a subclass's state after the progress of the node at `index` is recorded."""

    def _should_freeze(self, index: int) -> bool:
        """Return whether the node at `index` has not improved for `freeze_patience` epochs."""
        patience = self.optimizer.freeze_patience
        return patience is not None and self._monitor.get_progress(index).stale >= patience

    def _check_stopping(self, index: int) -> Status:
        """Return FROZEN, MAX_EPOCHS or RUNNING for a node whose stepper would continue."""
        if self._should_freeze(index) or self._epoch >= self.fits[index].epoch_limit:
            return Status.FROZEN
        if self._epoch >= self.optimizer.epochs or self.fits[index].is_out_of_epochs:
            return Status.MAX_EPOCHS
        return Status.RUNNING

    def _remove_finished(
        self, statuses: list[Status], epoch_start_weights: Tensor
    ) -> list[NodeFit]:
        """Finish the stage of each node whose status is not RUNNING, and return those nodes."""
        finished, remaining = [], []
        for index, (fit, status) in enumerate(zip(self.fits, statuses)):
            if status is Status.RUNNING:
                remaining.append(index)
                continue
            fit.steps += self.step_count
            fit.work.add(self._problem.work)
            finish_stage(
                self._problem,
                self._monitor,
                StageExit(index, status, self._get_current_weights(), epoch_start_weights),
            )
            finished.append(fit)
        self._monitor.last_good_weights = epoch_start_weights
        if finished:
            self.fits = [self.fits[index] for index in remaining]
            if remaining:
                self._keep_nodes(remaining)
        return finished

    def _keep_nodes(self, node_indices: list[int]) -> None:
        """Shrink all state to `node_indices`."""
        self._monitor.keep_nodes(node_indices)
        self._problem.keep_nodes(node_indices)
        self._stepper.keep(torch.tensor(node_indices, device=self._problem.weights.device))


class MinibatchStackRunner(StackRunner):
    """Adds shuffled minibatches, scheduled learning rates and weight averaging."""

    optimizer: MinibatchOptimizer

    def __init__(self, fits: list[NodeFit], data: FitData) -> None:
        self._data = data
        self._shuffler: BatchShuffler | None = None
        super().__init__(fits, data)

    def _before_start(self) -> None:
        """Initialize the average and the learning rates, and lift increments at their bound."""
        self._averaged_weights = self._problem.weights.clone()
        self._problem.lift()
        self._rates = LearningRates(self.optimizer, self._problem)

    def _get_current_weights(self) -> Tensor:
        """Return the averaged weights once there are any, or else the stepper's weights."""
        return (
            self._averaged_weights
            if self.optimizer.average and self.step_count
            else self._stepper.result()
        )

    def _get_epoch_batches(self) -> Iterable[Batch]:
        """Return this epoch's shuffled minibatches, or all rows if they fit one batch."""
        train = self._problem.train
        if train.rows <= self.optimizer.batch_size:
            return [train]
        if self._shuffler is None or self._shuffler.data is not train:
            self._shuffler = BatchShuffler(train)
        order = self._data.get_row_order(train.rows, self._epoch)
        return self._shuffler.iter_batches(order, self.optimizer.batch_size)

    def _run_steps(self, after_update: AfterUpdate) -> Status:
        """Step on each minibatch until the epoch ends or the status is not RUNNING."""
        planned_steps = self.optimizer.planned_steps(self._problem.train.rows)
        for batch in self._get_epoch_batches():
            self._rates.update_factor(self.step_count / planned_steps)
            self._problem.track_batch(batch)
            status = self._run_step(batch, after_update)
            if status is not Status.RUNNING:
                return status
        return Status.RUNNING

    def _after_step(self) -> None:
        """Update the running mean of the weights, if averaging is enabled."""
        if average := self.optimizer.average:
            self._averaged_weights.lerp_(
                self._stepper.result(), 1 / (1 + average * self.step_count)
            )

    def _get_rate(self, index: int) -> float:
        """Return the scheduled learning rate of the node at `index`."""
        return self._rates.get_rate(self._monitor.get_progress(index))

    def _after_epoch(self, index: int) -> None:
        """Let the scheduler rescale the learning rate of the node at `index`."""
        self._rates.update_scale(index, self._monitor.get_progress(index))

    def _should_freeze(self, index: int) -> bool:
        """Return whether `freeze_patience` is reached, and the scheduler allows freezing."""
        scheduler = self._rates.scheduler
        return super()._should_freeze(index) and scheduler.allows_freezing(
            self._monitor.get_progress(index)
        )

    def _keep_nodes(self, node_indices: list[int]) -> None:
        """Shrink all state, including the average and the rates, to `node_indices`."""
        self._averaged_weights = self._averaged_weights[node_indices]
        self._rates.keep_nodes(node_indices)
        super()._keep_nodes(node_indices)


def start_stack(fits: list[NodeFit], data: FitData) -> StackRunner:
    """Return a full-batch or minibatch runner for the current stage of `fits`."""
    is_minibatch = isinstance(fits[0].stages[0], MinibatchOptimizer)
    return MinibatchStackRunner(fits, data) if is_minibatch else StackRunner(fits, data)
