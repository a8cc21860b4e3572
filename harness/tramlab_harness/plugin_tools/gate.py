"""Speed regression tests that are robust to a slow or busy machine: counts, and CPU time ratios."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from statistics import fmean, median
from time import perf_counter, process_time
from typing import Any

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tramlab import CausalFlowDAG, Recipe
from tramlab_missions import suites

from ..execution.jobs import CompletedJob, Job, RunConfig
from ..execution.recipes import PackedRecipe
from ..execution.scoring import SnapshotScorer, build_run
from ..execution.timer import run_timed_fit
from ..provenance import compute_digest
from ..statistics.sequential_test import StoppingCriteria, run_sequential_test
from ..storage.schema import ComparisonRole, Run, Trace
from ..storage.serialization import read_json, write_json
from ..system import describe_hardware, get_processor_features, get_versions, limit_threads
from ..workloads.prepared import prepare_workload

type GatedFunction = Callable[[], object]

FORMAT_VERSION = 1
NON_SUITE_BASELINE = "adam(schedule=plateau, freeze_patience=50)"
# The largest allowed ratio to the record. Counts are reproducible, and CPU time is not.
MAX_RATIOS = frozendict(steps=1.15, operations=1.1, cost=1.5)
_CALLS_PER_ROUND = 3  # The cost is compared with its limit after each round.
_MAX_ROUNDS = 7  # Before a cost counts as too high.
_RECORDING_ROUNDS = 3
_SPEEDUP_MINUTES = 0.25  # After this, the point estimate decides.

_prepare_cached_workload = cache(prepare_workload)


@dataclass(frozen=True, kw_only=True)
class GateRecord:
    """The measurements of one test."""

    steps: float | None = None  # Mean node updates until the target is first met.
    operations: int  # Tensor operations in one call.
    cost: float  # CPU time of one call, relative to the reference kernel.
    hardware: str
    machine: str = ""  # A digest of all that `cost` depends on, besides the code.


@dataclass(frozen=True)
class GateFile:
    """The content of `TESTFILE.gates.json`."""

    format_version: int
    gates: dict[str, GateRecord] = field(default_factory=dict)  # By test ID.


class Gate:
    """Checks the test `test_id` against its limits, and against its record in the file `path`.

    With `is_recording`, it writes that record instead. With `counts_only`, the cost is only
    reported. `benchmark` is pytest-benchmark's fixture, whose `extra_info` gets the measurements.
    """

    def __init__(
        self, benchmark: Any, path: Path, test_id: str, is_recording: bool, counts_only: bool
    ) -> None:
        self._benchmark = benchmark
        self._path = path
        self._test_id = test_id
        self._is_recording = is_recording
        self._counts_only = counts_only
        self._file = GateFile(FORMAT_VERSION)
        if path.exists():
            self._file = read_json(GateFile, path, max_version=FORMAT_VERSION)

    def work(self, work: GatedFunction) -> None:
        """Fail the test if a call exceeds its recorded operation count or CPU cost, or has none.

        Parameters
        ----------
        work
            A function without arguments. It is called several times, on one thread.
        """
        self._check_or_record(work, steps=None, has_limits=False)

    def recipe(
        self,
        recipe: str,
        workload: str,
        *,
        seeds: int = 3,
        max_steps: int | None = None,
        min_speedup: float | None = None,
        baseline: str | None = None,
    ) -> None:
        """Fail the test if `recipe` misses the target, breaks a limit, or exceeds its record.

        Without `max_steps` or `min_speedup`, the test needs a record.

        Parameters
        ----------
        recipe
            The recipe's text.
        workload
            The name of a registered workload.
        seeds
            The number of runs, which must all hit the practical target.
        max_steps
            The limit on the mean number of node updates until that target is first met.
        min_speedup
            The required speedup in time over `baseline`.
        baseline
            A recipe's text. None is the tuned Adam on a suite's workload, and on any other
            "adam(schedule=plateau, freeze_patience=50)".
        """
        default_baseline = suites.BASELINE if workload in suites.WORKLOADS else NON_SUITE_BASELINE
        with limit_threads(1):
            steps = fmean(_count_steps_to_target(recipe, workload, seed) for seed in range(seeds))
            if max_steps is not None and steps > max_steps:
                pytest.fail(
                    f"steps: {recipe} takes {steps:.0f} to the target on {workload}, "
                    f"above {max_steps=}"
                )
            if min_speedup is not None:
                self._check_speedup(recipe, baseline or default_baseline, workload, min_speedup)
        prepared = _prepare_cached_workload(workload)
        train, val, _ = prepared.split

        def fit_flow() -> None:
            CausalFlowDAG(prepared.spec).fit(train, val, recipe, nodes=prepared.scored_nodes)

        has_limits = max_steps is not None or min_speedup is not None
        self._check_or_record(fit_flow, steps, has_limits)

    def _check_speedup(self, recipe: str, baseline: str, workload: str, min_speedup: float) -> None:
        """Run pairs until the speedup is on one side of `min_speedup`, and fail if it is below."""

        def run_round(seeds: range) -> list[Run]:
            sides = list(zip((recipe, baseline), ComparisonRole))
            return [
                _run_fit(text, workload, seed, role)[0] for seed in seeds for text, role in sides
            ]

        criteria = StoppingCriteria(
            min_speedup=min_speedup, null_speedup=min_speedup, minutes=_SPEEDUP_MINUTES
        )
        test = run_sequential_test(run_round, criteria)
        speedup = self._benchmark.extra_info["speedup"] = test.speedup.speedup or 0
        if speedup < min_speedup:
            pytest.fail(
                f"speedup: {recipe} is {speedup:.2f}x as fast as {baseline} "
                f"over {len(test.pairs)} pairs, below {min_speedup=}"
            )

    def _check_or_record(
        self, function: GatedFunction, steps: float | None, has_limits: bool
    ) -> None:
        """Measure `function`, and store or check its record. Without one, require `has_limits`."""
        if self._is_recording:
            record = self._measure_function(function, steps, _RECORDING_ROUNDS, cost_limit=0)
            self._file.gates[self._test_id] = record
            write_json(self._path, self._file)
        elif expected := self._file.gates.get(self._test_id):
            self._check_record(function, steps, expected)
        elif has_limits:
            self._measure_function(function, steps, _MAX_ROUNDS, math.inf)  # For the report.
        else:
            pytest.fail(
                f"{self._path.name} has no record for {self._test_id}. "
                "Run pytest --tramlab-record and commit it."
            )

    def _check_record(
        self, function: GatedFunction, steps: float | None, expected: GateRecord
    ) -> None:
        """Fail if `steps` or a measurement of `function` exceeds `expected` by `MAX_RATIOS`."""
        limits = {
            name: value * max_ratio
            for name, max_ratio in MAX_RATIOS.items()
            if (value := getattr(expected, name)) is not None
        }
        if self._counts_only or expected.machine != _hash_machine():
            del limits["cost"]
        actual = self._measure_function(function, steps, _MAX_ROUNDS, limits.get("cost", math.inf))
        regressions = [
            f"{name}: {getattr(actual, name):g}, recorded {getattr(expected, name):g}"
            for name, limit in limits.items()
            if (getattr(actual, name) or 0) > limit
        ]
        if regressions:
            pytest.fail(
                f"Slower than recorded ({'; '.join(regressions)}). "
                "If that is intended, run pytest --tramlab-record."
            )

    def _measure_function(
        self, function: GatedFunction, steps: float | None, max_rounds: int, cost_limit: float
    ) -> GateRecord:
        """Return the record of `function` with `steps`, and add it to pytest-benchmark's report."""
        with limit_threads(1):
            function()  # The first call pays for imports.
            with _OperationCounter() as counter:
                function()
            self._benchmark.pedantic(function, rounds=3)
            cost = round(_measure_relative_cost(function, max_rounds, cost_limit), 3)
        self._benchmark.extra_info.update(operations=counter.count, cost=cost)
        if steps is not None:
            self._benchmark.extra_info["steps"] = steps
        return GateRecord(
            steps=steps,
            operations=counter.count,
            cost=cost,
            hardware=describe_hardware(),
            machine=_hash_machine(),
        )


def _hash_machine() -> str:
    """Return a digest of the processor, Python and torch, which can change a cost severalfold."""
    versions = get_versions()
    libraries = (versions["python"], versions["torch"], torch.backends.cpu.get_cpu_capability())
    # Stored records depend on this nesting of the digests.
    return compute_digest(describe_hardware(), compute_digest(get_processor_features()), libraries)


class _OperationCounter(TorchFunctionMode):
    """Counts the tensor operations in its context."""

    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ != "__get__":  # An attribute access is no operation.
            self.count += 1
        return func(*args, **(kwargs or {}))


@torch.inference_mode()
def _run_reference_kernel() -> None:
    """Run a fixed sequence of small tensor operations, which no change to tramlab can slow down."""
    weights = torch.full((2, 20, 8), 0.1)
    inputs = torch.linspace(-1, 1, 8192).view(2, 8, 512)
    for _ in range(60):
        hidden = torch.bmm(weights, inputs).relu_()
        total = (hidden * hidden.sigmoid()).sum(1)
        for _ in range(20):
            total = total.neg().add_(total)


def _measure_cpu_time(function: GatedFunction) -> float:
    """Return the CPU seconds of one call of `function`."""
    start_time = process_time()
    function()
    return process_time() - start_time


def _measure_relative_cost(function: GatedFunction, max_rounds: int, cost_limit: float) -> float:
    """Return the median ratio of the CPU time of `function` to that of the reference kernel.

    A shared machine's speed drifts, so each call is divided by the mean of the kernels before and
    after it. Rounds continue while the median exceeds `cost_limit`, up to `max_rounds`.
    """
    ratios = []
    before_s = _measure_cpu_time(_run_reference_kernel)
    for _ in range(max_rounds):
        for _ in range(_CALLS_PER_ROUND):
            call_s, after_s = _measure_cpu_time(function), _measure_cpu_time(_run_reference_kernel)
            ratios.append(2 * call_s / (before_s + after_s))
            before_s = after_s
        if median(ratios) <= cost_limit:
            break
    return median(ratios)


def _count_steps_to_target(recipe: str, workload_name: str, seed: int) -> int:
    """Return a run's node updates until it first meets the practical target. Fail on a miss."""
    run, trace = _run_fit(recipe, workload_name, seed, ComparisonRole.CANDIDATE)
    if not run.hit:
        pytest.fail(
            f"{recipe} ends outside the practical target on {workload_name} with seed {seed}"
        )
    is_within_target = trace.gaps.sum(1, dtype=float) <= run.practical
    return int(trace.steps[is_within_target.argmax()].sum())


def _run_fit(recipe: str, workload_name: str, seed: int, role: ComparisonRole) -> tuple[Run, Trace]:
    """Run and score a whole fit in this process, without a time budget.

    On a suite's workload, `seed` selects the draw. Any other has draw 0, as stored records assume.
    """
    start_time = perf_counter()
    draw = seed if workload_name in suites.WORKLOADS else 0
    workload = _prepare_cached_workload(workload_name).get_draw(draw)
    config = RunConfig(str(recipe), PackedRecipe(str(recipe))).with_role(role)
    job = Job(workload, config, seed, budget_s=math.inf, memory_gb=math.inf)
    measurement = run_timed_fit(job, Recipe.parse(recipe), CausalFlowDAG(workload.spec, seed))
    SnapshotScorer(workload).score_snapshots(measurement, stride=1)
    # A miss costs its budget, which must thus be finite, but no hit may exceed it.
    job = replace(job, budget_s=max(workload.budget_s, measurement.total_s or 0))
    wall_s = perf_counter() - start_time
    run, trace = build_run(CompletedJob(job, measurement, 0, describe_hardware(), wall_s))
    assert trace is not None
    return run, trace
