"""Turns recipes, workloads and seeds into jobs, executes those not yet stored, and stores them."""

import contextlib
import math
import random
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import median
from time import perf_counter

import numpy as np

from tramlab import TramlabError
from tramlab_missions.suites import BASELINE

from .. import system
from ..config import BaseConfig
from ..console import log_message, log_status, show_progress
from ..provenance import compute_digest
from ..statistics.sequential_test import (
    SequentialTest,
    StoppingCriteria,
    run_sequential_test,
    sum_wall_time,
)
from ..storage.schema import ComparisonRole, Run, RunStatus
from ..storage.serialization import read_json, write_json
from ..storage.tables import RunStore
from ..workloads.prepared import PreparedWorkload
from .jobs import CompletedJob, Job, RunConfig
from .pool import WorkerPool
from .recipes import PackedRecipe
from .scoring import build_run
from .worker import NONDETERMINISTIC_REASON

_WORK_METRIC_TIME_FACTOR = 20  # On the work metric, the time budget only stops a runaway fit.
_BUDGET_OVER_MEDIAN = 3  # A suite's budgets, over the baseline's median cost to the target.
_TIMING_DRAW_COUNT = 3
_TIMING_OVERSHOOT = 1.5  # A timing run continues past the median work, to exclude its teardown.
_TIMING_BUDGET_S = 60.0
_TIMING_MEMORY_GB = 4.0


@dataclass
class JobRunner:
    """Executes jobs on `pool`, within the limits of `config`, and keeps their runs in `store`."""

    pool: WorkerPool
    store: RunStore
    config: BaseConfig

    def __post_init__(self) -> None:
        self._last_storage_s = 0.0  # The time to store a run is charged to the next one.
        self._measured_budgets_s: dict[str, float] = {}  # By workload.
        self._nondeterministic = {
            (run.workload, run.recipe)
            for run in self.store.runs.values()
            if run.reason == NONDETERMINISTIC_REASON
        }

    def create_job(
        self,
        workload: PreparedWorkload,
        run_config: RunConfig,
        seed: int,
        max_budget: float = math.inf,
    ) -> Job:
        """Return a job whose budget, in the mission's metric, is at most `max_budget`."""
        config = self.config
        if config.metric == "time":
            budget_s = min(config.budget_s or self._get_time_budget(workload), max_budget)
            return Job(workload, run_config, seed, budget_s, config.memory_gb)
        budget_s = config.budget_s or workload.budget_s
        if not (config.budget_s or workload.has_explicit_budget_s):
            budget_s *= _WORK_METRIC_TIME_FACTOR
        budget_work = min(config.budget_work or workload.budget_work, max_budget)
        return Job(workload, run_config, seed, budget_s, config.memory_gb, budget_work)

    def _get_time_budget(self, workload: PreparedWorkload) -> float:
        """Return the time budget of `workload`. A directory keeps the one that it started with."""
        if workload.has_explicit_budget_s or not workload.has_measured_budget_s:
            return workload.budget_s
        name, budgets_s = workload.name, self._measured_budgets_s
        if name not in budgets_s:
            stored = (run.budget_s for run in self.store.runs.values() if run.workload == name)
            budgets_s[name] = max(stored, default=0) or measure_time_budget(workload, self.pool)
        return budgets_s[name]

    def run_paired(
        self,
        workloads: Sequence[PreparedWorkload],
        run_configs: Sequence[RunConfig],
        seeds: Iterable[int],
        title: str = "",
        audited: Collection[RunConfig] = (),
    ) -> list[Run]:
        """For each seed and workload, run all `run_configs` on one worker in random order.

        The `audited` ones run twice on the first seed, to detect state that outlives a run.
        """
        blocks = []
        for index, seed in enumerate(seeds):
            for workload in workloads:
                rng = random.Random(f"{workload.name} {seed}")
                shuffled = rng.sample(run_configs, len(run_configs))
                block = [self.create_job(workload, run_config, seed) for run_config in shuffled]
                if index == 0:
                    block = [replace(job, is_audited=job.config in audited) for job in block]
                blocks.append(block)
        return self.run_blocks(blocks, title)

    def run_comparison(
        self,
        workloads: Sequence[PreparedWorkload],
        candidate: RunConfig,
        baseline: RunConfig,
        criteria: StoppingCriteria,
        title: str = "Comparing",
        first_seed: int = 0,
    ) -> SequentialTest:
        """Run pairs of `candidate` and `baseline`, from `first_seed` on, until `criteria` stop."""
        sides = list(map(RunConfig.with_role, (candidate, baseline), ComparisonRole))

        def run_round(seeds: range) -> list[Run]:
            audited = sides[:1] if seeds.start == 0 else []
            return self.run_paired(workloads, sides, (first_seed + s for s in seeds), "", audited)

        with log_status(title) as set_status:
            return run_sequential_test(
                run_round,
                criteria,
                seeds_per_round=math.ceil(self.pool.size / len(workloads)),
                worker_count=self.pool.size,
                on_round=lambda test: set_status(_format_test_status(test, self.pool.size)),
            )

    def run_blocks(
        self, blocks: Sequence[Sequence[Job]], title: str = "", same_hardware: bool = False
    ) -> list[Run]:
        """Return the run of each job in `blocks`, in order. A `title` shows a progress bar."""
        run_ids = {job: job.run_id for block in blocks for job in block}
        stored = self.store.runs
        pending = [[job for job in block if run_ids[job] not in stored] for block in blocks]
        with show_progress(title, len(run_ids), len(run_ids) - sum(map(len, pending))) as advance:
            for completed in self.pool.run_blocks(pending, same_hardware):
                self._store_run(completed)
                advance()
        return [stored[run_id] for run_id in run_ids.values()]

    def _store_run(self, completed: CompletedJob) -> None:
        """Store the run. A failed audit invalidates all later runs of its recipe and workload."""
        start_time, job, measurement = perf_counter(), completed.job, completed.measurement
        key = (job.workload.name, job.config.recipe.text)
        if measurement.reason == NONDETERMINISTIC_REASON:
            self._nondeterministic.add(key)
        elif key in self._nondeterministic and measurement.fault in (None, RunStatus.DIVERGED):
            measurement.mark_invalid(NONDETERMINISTIC_REASON)
        completed = replace(completed, wall_s=completed.wall_s + self._last_storage_s)
        self.store.add_run(*build_run(completed))
        self._last_storage_s = perf_counter() - start_time


def _format_test_status(test: SequentialTest, worker_count: int) -> str:
    estimate = test.speedup
    status = f"{len(test.pairs)} pairs in {sum_wall_time(test.runs, worker_count):.0f} s"
    if estimate.speedup:
        status += f", {estimate.speedup:.3g}x"
    if estimate.low and estimate.high:
        status += f" ({estimate.low:.3g} to {estimate.high:.3g})"
    return status


def measure_time_budget(workload: PreparedWorkload, pool: WorkerPool) -> float:
    """Return three times the baseline's seconds for its median work on `workload`, with a cache."""
    processor = pool.is_cluster or system.get_processor_features()
    key = compute_digest(workload.identity, pool.hardware, processor, system.get_versions())
    path = system.get_cache_directory() / "budgets" / f"{key}.json"
    with contextlib.suppress(OSError, TramlabError):
        return read_json(float, path)
    log_message(f"Measuring this machine's time budget for {workload.name}")
    median_work = workload.budget_work / _BUDGET_OVER_MEDIAN
    baseline = RunConfig(BASELINE, PackedRecipe(BASELINE))
    limits = (_TIMING_BUDGET_S, _TIMING_MEMORY_GB, _TIMING_OVERSHOOT * median_work)
    jobs = [Job(workload, baseline, seed, *limits) for seed in range(_TIMING_DRAW_COUNT)]
    times_s = []
    for completed in pool.run_blocks([jobs], same_hardware=True):
        snapshots, reason = completed.measurement.snapshots, completed.measurement.reason
        if not snapshots:
            raise TramlabError(f"The baseline could not be timed on {workload.name}: {reason}")
        curve = np.transpose([(snapshot.work, snapshot.time_s) for snapshot in snapshots])
        times_s.append(float(np.interp(median_work, *curve)))
    budget_s = float(f"{_BUDGET_OVER_MEDIAN * median(times_s):.2g}")
    with contextlib.suppress(OSError):  # The cache may be read-only.
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, budget_s)
    return budget_s
