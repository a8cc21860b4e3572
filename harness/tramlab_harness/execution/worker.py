"""A worker executes one job at a time: it retries after the machine's faults, then scores.

A worker process forks each run from its warm state, and never loads a recipe itself.
"""

import contextlib
import gc
import importlib
import os
import pickle
import signal
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from tramlab_missions import synthetic
from tramlab_plugins import Auto, Plateau

from ..provenance import get_top_package
from ..storage.schema import RunStatus
from .child import warm_up
from .jobs import Job, Measurement
from .scoring import SnapshotScorer
from .supervisor import RunSupervisor, RunSuspendedError

NONDETERMINISTIC_REASON = (
    "it took another path when it was run again, so it carries state between runs, "
    "or draws on randomness that its seed does not decide"
)
# What a run imports from these packages is imported here too, so that later runs inherit it.
_PRELOADED = {"torch", "scipy", "numpy", "pandas", "sympy", "pytorch_optimizer", "schedulefree"}
_MAX_SUSPENSIONS = 10  # Consecutive. Beyond this, the recipe is suspending itself.
# A run has stalled if its idle time exceeds this fraction of its CPU time, plus the margin.
_MAX_IDLE_FRACTION = 0.25
_IDLE_MARGIN_S = 0.01
_WEIGHT_TOLERANCE = 1e-4  # Between a run and its repetition.


class RetryPolicy:
    """Repeats a job until its measurement reflects the recipe. `run_once` makes one attempt."""

    def __init__(self, run_once: Callable[[Job], Measurement]) -> None:
        self._run_once = run_once
        self._is_machine_busy = False  # Whether the latest retry waited for a core as well.

    def measure_job(self, job: Job) -> Measurement:
        """Run `job`, and once more if the first attempt stalled or was invalid."""
        first = self._run_unsuspended(job)
        if first.fault is RunStatus.INVALID:  # A stall can cause that once, but hardly twice.
            return _validate_repetition(job, self._run_unsuspended(job), first)
        # Times exclude waiting, so on the work metric or a busy machine a retry gains nothing.
        ignores_waiting = self._is_machine_busy or job.budget_work is not None
        self._is_machine_busy &= _has_stalled(first)
        if not _has_stalled(first, ignores_waiting):
            return first
        second = self._run_unsuspended(job)
        self._is_machine_busy = second.waited_s > _IDLE_MARGIN_S and _has_stalled(second)
        less_idle, other = sorted((first, second), key=_get_idle_time)
        return _validate_repetition(job, less_idle, other)

    def audit_determinism(self, job: Job, measurement: Measurement, work: int) -> None:
        """Repeat `job` up to `work`, and mark `measurement` invalid unless the snapshots agree."""
        if _is_deterministic(job):
            repetition = self._run_unsuspended(replace(job, budget_work=work))
            _validate_repetition(job, measurement, repetition)

    def _run_unsuspended(self, job: Job) -> Measurement:
        for _ in range(_MAX_SUSPENSIONS):
            with contextlib.suppress(RunSuspendedError):
                return self._run_once(job)
        return Measurement(RunStatus.TIMEOUT, f"it was stopped {_MAX_SUSPENSIONS} times in a row")


def _is_deterministic(job: Job) -> bool:
    """Return False for several threads or a GPU, whose order of summation varies."""
    return job.thread_count == 1 and job.config.device == "cpu"


def _validate_repetition(job: Job, measurement: Measurement, other: Measurement) -> Measurement:
    """Return `measurement`, marked invalid if its snapshots differ from those of `other`."""
    if measurement.fault or not _is_deterministic(job):
        return measurement
    # The last snapshot of each is taken wherever its budget ended it.
    for one, two in zip(measurement.snapshots[:-1], other.snapshots[:-1]):
        tolerances = (_WEIGHT_TOLERANCE, _WEIGHT_TOLERANCE)
        is_close = np.allclose(one.weights, two.weights, *tolerances, equal_nan=True)
        if one.work != two.work or not is_close:
            measurement.mark_invalid(NONDETERMINISTIC_REASON)
            break
    return measurement


def _get_idle_time(measurement: Measurement) -> float:
    """Return the seconds of the fit's wall time in which it did not run on a core."""
    return (measurement.total_s or 0) + measurement.waited_s - (measurement.cpu_s or 0)


def _has_stalled(measurement: Measurement, ignores_waiting: bool = False) -> bool:
    idle_s = _get_idle_time(measurement) - (measurement.waited_s if ignores_waiting else 0)
    return idle_s > _MAX_IDLE_FRACTION * (measurement.cpu_s or 0) + _IDLE_MARGIN_S


class Worker:
    """Measures and scores jobs. `run_once` makes one attempt at a job."""

    def __init__(self, run_once: Callable[[Job], Measurement]) -> None:
        self._retry_policy = RetryPolicy(run_once)
        self._scorer: SnapshotScorer | None = None  # For the latest draw.

    def run_job(self, job: Job) -> Measurement:
        """Return the scored measurement of `job`. Without rows, it has those of the last job."""
        if self._scorer is None or job.workload.split.train is not None:
            self._scorer = SnapshotScorer(job.workload)
        job = replace(job, workload=self._scorer.workload)
        measurement = self._retry_policy.measure_job(job)
        if measurement.snapshots:
            unthinned = replace(measurement)
            hit_snapshot = self._scorer.score_snapshots(measurement)
            if job.is_audited and not measurement.fault:
                self._retry_policy.audit_determinism(job, unthinned, hit_snapshot.work)
                measurement.fault, measurement.reason = unthinned.fault, unthinned.reason
            *earlier, last = measurement.snapshots  # Only the last weights are used later.
            measurement.snapshots = [
                *(replace(s, weights=s.weights[:0], main_effects={}) for s in earlier),
                last,
            ]
        for module_name in measurement.imported_modules:
            if get_top_package(module_name) in _PRELOADED:
                with contextlib.suppress(Exception):
                    importlib.import_module(module_name)
        return measurement


def main() -> None:
    """Read pickled jobs from standard input, and write measurements to standard output."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    coordinator_pid = os.getppid()
    with (
        contextlib.suppress(EOFError, BrokenPipeError),
        os.fdopen(os.dup(0), "rb") as requests,
        os.fdopen(os.dup(1), "wb") as responses,
        tempfile.TemporaryDirectory() as scratch,
    ):
        os.dup2(2, 1)  # What plugins print must not corrupt the protocol.
        workload = synthetic.StrokeMixed(rows=300)
        warm_up(workload.spec(), workload.split(), Auto(), "cpu")
        Plateau(patience=1)  # A non-default setting imports the code that validates it.
        worker = Worker(lambda job: RunSupervisor(job, Path(scratch), coordinator_pid).run())
        response = None  # The first response only signals that the worker is ready.
        try:
            while True:
                pickle.dump(response, responses)
                responses.flush()
                response = worker.run_job(pickle.load(requests))
        finally:
            gc.unfreeze()  # Extension modules would report frozen objects as leaks.
