"""The verdict of a comparison, with the figures and notes that are reported beside it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..config import Metric
from ..storage.schema import ComparisonRole, Run, RunStatus
from .runs import compute_median, compute_median_cost, find_usual_last_node
from .sequential_test import MIN_SPEEDUP, Decision, SequentialTest, sum_wall_time
from .speedup import Bound, FactoredSpeedup, Speedup, estimate_paired_speedup, estimate_speedup

_BUSY_WAIT_FRACTION = 0.1  # Of a run's time. A longer run-queue wait earns a note.


@dataclass(frozen=True, kw_only=True)
class WorkloadComparison(FactoredSpeedup):
    """The candidate against the baseline on one workload."""

    workload: str
    failed: bool  # Whether a run of either side raised or was invalid.
    pairs: int
    hits: int
    baseline_hits: int
    median_s: float | None
    baseline_median_s: float | None
    noise_floor: float | None  # The relative half-width of the interval.
    last_node: str | None
    lost_exactness: list[str]  # Classical nodes that only the baseline solves exactly.
    median_work: float | None = None
    baseline_median_work: float | None = None
    time_speedup: float | None = None  # Over the pairs in which both hit, as is `work_speedup`.
    work_speedup: float | None = None
    signed_gap: float | None = None  # The median at the end of the fit, as are the next three.
    baseline_signed_gap: float | None = None
    truth_gap: float | None = None
    baseline_truth_gap: float | None = None

    @property
    def is_significantly_slower(self) -> bool:
        """Whether the interval lies below 1, and censoring cannot have lowered it."""
        return self.high is not None and self.high < 1 and self.bound in ("", "at most")


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The content of `verdict.json`."""

    verdict: Decision
    reason: str
    faulty: bool  # Whether something other than the size of the speedup decided.
    speedup: float | None  # The geometric mean over the workloads, with misses at their budget.
    bound: Bound
    confidence: float
    workloads: list[WorkloadComparison]
    recipe: str = ""
    baseline: str = ""
    metric: Metric = "time"
    low: float | None = None
    high: float | None = None
    time: Speedup | None = None  # Over the pairs in which both hit, as is `work`.
    work: Speedup | None = None
    slower: list[str] = field(default_factory=list)  # Workloads with a significant slowdown.
    more_pairs: int | None = None  # About how many would decide an inconclusive test.
    spent_s: float | None = None
    notes: list[str] = field(default_factory=list)


def build_verdict(test: SequentialTest, worker_count: int = 1) -> Verdict:
    """Return the verdict of `test`. The interval of each workload is Bonferroni-corrected."""
    outcome, runs = test.outcome, test.runs
    comparisons = [_compare_on_workload(test, workload) for workload in test.strata]
    time, work = test.estimate_hit_speedup("time"), test.estimate_hit_speedup("work")
    slower = [c.workload for c in comparisons if c.is_significantly_slower and not c.failed]
    needs_more_pairs = outcome.decision == "inconclusive" and not outcome.faulty
    more_pairs = test.forecast_pair_count() if needs_more_pairs else None
    spent_s = sum_wall_time(runs, worker_count)

    notes = list(_explain_metrics(time.speedup, work.speedup))
    if slower:
        notes.append(f"It is shown to be slower on {', '.join(slower)}.")
    if needs_more_pairs:
        notes.append(_format_forecast(test, more_pairs, spent_s))
    is_busy = [(run.waited_s or 0) > _BUSY_WAIT_FRACTION * (run.total_s or 0) for run in runs]
    if any(is_busy):
        notes.append(
            f"The machine was busy during {sum(is_busy)} of {len(runs)} runs. "
            "Their waits for a core are left out of their times."
        )
    recipes = {run.role: run.recipe for run in runs}
    return Verdict(
        verdict=outcome.decision,
        reason=outcome.reason,
        faulty=outcome.faulty,
        **vars(test.speedup),
        confidence=1 - test.criteria.alpha,
        workloads=comparisons,
        recipe=recipes.get(ComparisonRole.CANDIDATE, ""),
        baseline=recipes.get(ComparisonRole.BASELINE, ""),
        metric=runs[0].metric,
        time=time,
        work=work,
        slower=slower,
        more_pairs=more_pairs,
        spent_s=spent_s,
        notes=notes + describe_trivial_workloads(runs),
    )


def describe_trivial_workloads(runs: Sequence[Run]) -> list[str]:
    """Return a note on the workloads of `runs` whose initialization meets the target, if any."""
    names = ", ".join(dict.fromkeys(run.workload for run in runs if run.start_decides))
    note = (
        f"On {names} the start alone meets the target, with no network trained, "
        "so the result there says little about an optimizer. See tramlab worth."
    )
    return [note] if names else []


def _explain_metrics(time_speedup: float | None, work_speedup: float | None) -> Iterator[str]:
    """Yield both speedups as a sentence, and what a disagreement between them means."""
    if time_speedup is None or work_speedup is None:
        return
    yield (
        f"Where both sides hit, the speedup is {time_speedup:.3g}x in time "
        f"and {work_speedup:.3g}x in work."
    )
    if time_speedup < 1 and work_speedup >= MIN_SPEEDUP:
        yield "It needs less work but more time: the idea gains, and its implementation loses."
    elif time_speedup * MIN_SPEEDUP <= 1 and work_speedup * MIN_SPEEDUP > 1:
        yield "It needs about the same work but more time, so its implementation is what loses."
    elif work_speedup < 1 and time_speedup >= MIN_SPEEDUP:
        yield "It needs more work but less time, since each unit of its work is cheaper."


def _format_forecast(test: SequentialTest, more_pairs: int | None, spent_s: float) -> str:
    """Return the advice on which option would give `test` its `more_pairs`."""
    if more_pairs is None:
        return "The estimate lies so close to the minimum gain that more pairs would hardly help."
    finding = f"About {more_pairs} more pairs would settle it"
    if test.criteria.remedy:
        return f"{finding}: {test.criteria.remedy}."
    growth = 1 + more_pairs / len(test.pairs)
    if seed_count := test.criteria.seed_count:
        option = f"--seeds {seed_count * growth + 0.5:.0f}"
    else:
        option = f"--minutes {1.1 * growth * spent_s / 60 + 0.5:.0f}"
    return f"{finding}: try {option}, which keeps these runs."


def _compare_on_workload(test: SequentialTest, workload: str) -> WorkloadComparison:
    (runs, baseline_runs), pairs = test.runs_by_side[workload], test.strata[workload]
    all_runs = [*runs, *baseline_runs]
    estimate = estimate_paired_speedup(pairs, test.criteria.alpha / len(test.strata))
    speedup, high = estimate.speedup, estimate.high

    def compute_median_time(side: Sequence[Run]) -> float | None:
        if len({run.hardware for run in all_runs}) > 1:  # Only ratios pool over machines.
            return None
        return compute_median_cost(run.time_to_practical_s for run in side)

    def compute_hit_speedup(metric: Metric) -> float | None:
        ratios = [ratio for pair in pairs if (ratio := pair.get_hit_ratio(metric))]
        return estimate_speedup([ratios]).speedup

    return WorkloadComparison(
        **vars(estimate),
        workload=workload,
        failed=any(run.status in (RunStatus.ERROR, RunStatus.INVALID) for run in all_runs),
        pairs=len(pairs),
        hits=sum(run.hit for run in runs),
        baseline_hits=sum(run.hit for run in baseline_runs),
        median_s=compute_median_time(runs),
        baseline_median_s=compute_median_time(baseline_runs),
        noise_floor=high / speedup - 1 if high and speedup else None,
        last_node=find_usual_last_node(runs),
        lost_exactness=test.find_inexact_nodes(workload),
        median_work=compute_median_cost(run.work_to_practical for run in runs),
        baseline_median_work=compute_median_cost(run.work_to_practical for run in baseline_runs),
        time_speedup=compute_hit_speedup("time"),
        work_speedup=compute_hit_speedup("work"),
        signed_gap=compute_median(run.signed_gap for run in runs),
        baseline_signed_gap=compute_median(run.signed_gap for run in baseline_runs),
        truth_gap=compute_median(run.truth_gap for run in runs),
        baseline_truth_gap=compute_median(run.truth_gap for run in baseline_runs),
    )
