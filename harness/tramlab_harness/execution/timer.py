"""Measures the time and work of one fit, and takes snapshots of its weights."""

import math
import threading
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter, process_time

import torch
from torch import Tensor

from tramlab import CausalFlowDAG, FitResult, FitWarning, NodeResult, Recipe, Status, Training
from tramlab.toolkit import MainEffects

from ..storage.schema import RunStatus
from .jobs import Job, Measurement, Snapshot
from .processes import get_wait_time

WORK_SPACING = 1.05  # Between snapshots. It bounds the error of a cost to target at about 5%.
_UPDATE_SPACING = 1.25  # Applies where updates count almost no work.
_FREE_HANDOVER_S = 2e-4  # The untimed part of a stepper's time to return its weights.
_MIN_TIME_S = 1e-6  # Times are divided by each other.


class FitTimer:
    """A fit's callback. It schedules snapshots by counts alone, so they are reproducible.

    Its times exclude the snapshots and, on one thread, the wait in the run queue.
    """

    def __init__(self, job: Job) -> None:
        self.snapshots: list[Snapshot] = []
        self.paused_s = 0.0
        self.waited_s = 0.0
        self._budget_s = job.budget_s
        self._budget_work = job.budget_work or math.inf
        self._slowdown = job.config.slowdown
        self._excludes_waiting = job.thread_count == 1  # Several threads may wait for each other.
        self._thread_id = threading.get_native_id()  # The process id, on the main thread.
        self._busy_wait_s = 0.0
        self._update_count = 0
        self._next_snapshot_work = self._next_snapshot_update = 0.0
        self._start_time, self._initial_wait_s = self._read_counters()

    def _read_counters(self) -> tuple[float, float]:
        """Return the wall time, and the total run-queue wait at that same moment."""
        if not self._excludes_waiting:
            return perf_counter(), 0.0
        while True:
            waited_s = get_wait_time(self._thread_id)
            now = perf_counter()
            if waited_s == get_wait_time(self._thread_id):
                return now, waited_s

    def _measure_elapsed(self) -> float:
        """Update `waited_s`, and return the fit's time so far."""
        now, waited_s = self._read_counters()
        self.waited_s = waited_s - self._initial_wait_s
        return self._to_elapsed(now)

    def _to_elapsed(self, wall_time: float) -> float:
        return wall_time - self._start_time - self.paused_s - self.waited_s

    def read_time(self) -> float:
        """Return the fit's time so far, after a CUDA synchronization and any planted slowdown."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        # The earlier reading is the more accurate one, unless the process has waited.
        wall_time = perf_counter()
        elapsed_s = min(self._measure_elapsed(), self._to_elapsed(wall_time))
        if self._slowdown > 1:
            fit_s = elapsed_s - self._busy_wait_s
            while elapsed_s < fit_s * self._slowdown:
                elapsed_s = self._measure_elapsed()
            self._busy_wait_s = elapsed_s - fit_s
        return max(elapsed_s, self.snapshots[-1].time_s if self.snapshots else _MIN_TIME_S)

    def __call__(self, training: Training) -> bool:
        """Take a snapshot if one is due. Return True, which stops the fit, if a budget is spent."""
        self._update_count += 1
        work = training.work()
        is_due = work > self._next_snapshot_work or self._update_count >= self._next_snapshot_update
        # Work goes back when a stage repeats unfused. It then repeats the weights too.
        if is_due and not (self.snapshots and max(work, 1) < self.snapshots[-1].work):
            time_s = self.read_time()
            weights = training.weights()
            # A stepper must not hide computation in returning its weights.
            time_s += sum(max(0.0, s - _FREE_HANDOVER_S) for s in training.stepper_seconds())
            self.add_snapshot(
                time_s, training.work(), weights, training.main_effects(), training.steps()
            )
            self._next_snapshot_work = WORK_SPACING * work
            self._next_snapshot_update = _UPDATE_SPACING * self._update_count
            self.paused_s += self._measure_elapsed() - time_s
        if work > self._budget_work:
            return True
        may_be_late = self._to_elapsed(perf_counter()) > self._budget_s
        return may_be_late and self._measure_elapsed() > self._budget_s

    def add_snapshot(
        self,
        time_s: float,
        work: int,
        weights: Mapping[str, Tensor],
        main_effects: Mapping[str, MainEffects],
        steps: dict[str, int],
    ) -> None:
        """Store a float32 copy of `weights`, with the counters at that time."""
        flat = torch.cat([part.detach().float() for part in weights.values()]).cpu().numpy()
        self.snapshots.append(
            Snapshot(time_s, max(work, 1), list(steps.values()), flat, main_effects)
        )


def run_timed_fit(job: Job, recipe: Recipe, flow: CausalFlowDAG) -> Measurement:
    """Fit the scored nodes of `flow` with `recipe` in this process, within the budgets of `job`."""
    (train, val, _), names = job.workload.split, job.workload.scored_nodes
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        cpu_start = process_time()
        timer = FitTimer(job)
        if job.config.node_threads == 1:
            nodes = dict(
                flow.fit(train, val, recipe, nodes=names, seed=job.fit_seed, callback=timer)
            )
        else:
            nodes = _fit_in_threads(job, recipe, flow)
        total_s = timer.read_time()
        cpu_s = process_time() - cpu_start - timer.paused_s
    work = sum(node.work.total for node in nodes.values())
    weights = {name: flow.node(name).weights for name in names}
    main_effects = {name: flow.node(name).fitted_encoder.main_effects for name in names}
    timer.add_snapshot(
        total_s, work, weights, main_effects, {name: nodes[name].steps for name in names}
    )
    measurement = Measurement(
        total_s=total_s,
        cpu_s=cpu_s,
        paused_s=timer.paused_s,
        waited_s=timer.waited_s,
        snapshots=timer.snapshots,
        nodes=nodes,
    )
    if diverged := [name for name, node in nodes.items() if node.status is Status.DIVERGED]:
        measurement.fault = RunStatus.DIVERGED
        measurement.reason = f"node {', '.join(diverged[:5])} diverged"
    return measurement


def _fit_in_threads(job: Job, recipe: Recipe, flow: CausalFlowDAG) -> dict[str, NodeResult]:
    """Distribute the scored nodes round-robin over `node_threads` threads, and fit them."""
    (train, val, _), names = job.workload.split, job.workload.scored_nodes
    thread_count = min(job.config.node_threads, len(names))

    def fit_partition(index: int) -> FitResult:
        return flow.fit(train, val, recipe, nodes=names[index::thread_count], seed=job.fit_seed)

    with ThreadPoolExecutor(thread_count) as executor:
        return {**result for result in executor.map(fit_partition, range(thread_count))}
