"""Decides from paired runs whether a candidate is faster, and whether more pairs are needed."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

lazy from scipy.special import betainc, betaln

from ..config import Metric
from ..storage.schema import ComparisonRole, Run, RunStatus
from .runs import group_by
from .speedup import (
    ALPHA,
    Bound,
    RunPair,
    Speedup,
    StratifiedMean,
    classify_bound,
    estimate_speedup,
    pair_runs,
)

MIN_SPEEDUP = 1.10  # The smallest gain that justifies a change of recipe.
DEFAULT_MINUTES = 5.0
MIN_PAIRS = 10  # On one workload. With fewer, the interval relies too much on normality.
MISS_ALPHA = 0.005
EXACT_GAP = 1e-5  # A classical node with at most this gap is at the optimum.
_BASELINE_EXACT_GAP = EXACT_GAP / 10  # Stricter, so a minibatch baseline cannot pass by chance.
_FAILURES = (RunStatus.ERROR, RunStatus.INVALID, RunStatus.TIMEOUT, RunStatus.UNSUPPORTED)
_LOG_E_VALUE_TOLERANCE = 1e-9
_FORECAST_GROWTH = 1.1
_MAX_FORECAST_PAIRS = 1_000_000
_RUN_TIME_FRACTION = 0.92  # Of the time limit. The rest is for start-up and the report.
# An update rule's arithmetic is not work. The most expensive built-in ones take this long a step.
_UPDATE_RULE_S = 2e-3
_MAX_CPU_PER_WORK_RATIO = 10  # Against the other side.

type Decision = Literal["confirmed", "rejected", "inconclusive"]


@dataclass(frozen=True, kw_only=True)
class StoppingCriteria:
    """What a candidate must show to be confirmed, and when the test stops."""

    min_speedup: float = MIN_SPEEDUP  # The estimate must reach this. An interval below it rejects.
    null_speedup: float = 1.0  # The interval must lie above this.
    alpha: float = ALPHA
    seed_count: int | None = None  # A fixed sample size. Without one, the test is sequential.
    minutes: float = DEFAULT_MINUTES  # The time limit of a sequential test.
    is_continued: bool = False  # Whether `seed_count` was chosen after a result on the same runs.
    remedy: str = ""  # How to get more pairs, for a command without --seeds and --minutes.

    @property
    def uses_confidence_sequence(self) -> bool:
        """Whether the sample size may depend on the runs, which invalidates the t interval."""
        return self.is_continued or not self.seed_count


class TestDecision(NamedTuple):
    """The outcome of a test if it stopped now."""

    decision: Decision
    reason: str
    is_final: bool = True  # Whether more pairs are pointless.
    faulty: bool = True  # Whether something other than the size of the speedup decided.


class SequentialTest:
    """The test of `criteria` on `runs`, which are a candidate's and a baseline's so far."""

    def __init__(self, runs: Sequence[Run], criteria: StoppingCriteria) -> None:
        self.criteria = criteria
        self.runs = runs
        self.runs_by_side = {
            workload: [[run for run in group if run.role == role] for role in ComparisonRole]
            for workload, group in group_by(runs, lambda run: run.workload).items()
        }
        self.strata = {
            workload: pair_runs(candidate_runs, baseline_runs)
            for workload, (candidate_runs, baseline_runs) in self.runs_by_side.items()
        }
        self.pairs = [*pairs for pairs in self.strata.values()]
        ratios = [[pair.ratio for pair in pairs] for pairs in self.strata.values()]
        self._mean = StratifiedMean.from_ratios(ratios)
        self.speedup = self._estimate_speedup(ratios, classify_bound(self.pairs))
        self.outcome = (
            self._check_failures()
            or self._check_regressions()
            or self._check_validity()
            or self._test_speedup()
        )

    def _estimate_speedup(self, strata: list[list[float]], bound: Bound = "") -> Speedup:
        criteria = self.criteria
        return estimate_speedup(strata, criteria.alpha, criteria.uses_confidence_sequence, bound)

    def estimate_hit_speedup(self, metric: Metric) -> Speedup:
        """Return the speedup in `metric` over the pairs in which both sides hit."""
        strata = [
            [ratio for pair in pairs if (ratio := pair.get_hit_ratio(metric))]
            for pairs in self.strata.values()
        ]
        return self._estimate_speedup(list(filter(None, strata)))

    def find_inexact_nodes(self, workload: str) -> list[str]:
        """Return the classical nodes of `workload` that only the baseline always solves exactly."""
        candidate_runs, baseline_runs = self.runs_by_side[workload]
        exact_in_baseline = _find_exact_nodes(baseline_runs, _BASELINE_EXACT_GAP)
        return sorted(exact_in_baseline - _find_exact_nodes(candidate_runs, EXACT_GAP))

    def forecast_pair_count(self) -> int | None:
        """Return about how many more pairs would decide the test if the estimate did not move.

        Any continuation uses the confidence sequence.
        """
        estimate, criteria = self._mean, self.criteria
        if estimate is None or not estimate.degrees_of_freedom:
            return None
        distance = math.log(criteria.min_speedup) - estimate.mean
        if distance <= 0:
            distance = estimate.mean - math.log(criteria.null_speedup)
        pair_count = len(self.strata)
        while pair_count <= _MAX_FORECAST_PAIRS:
            future = replace(
                estimate,
                effective_count=estimate.effective_count + pair_count,
                degrees_of_freedom=estimate.degrees_of_freedom + pair_count,
            )
            if future.compute_margin(criteria.alpha, is_sequential=True) < distance:
                return pair_count
            pair_count = math.ceil(pair_count * _FORECAST_GROWTH)
        return None

    def _count_discordant_misses(self) -> tuple[int, int]:
        """Count the pairs in which only the candidate missed, and only the baseline."""
        outcomes = [(pair.candidate.hit, pair.baseline.hit) for pair in self.pairs]
        return outcomes.count((False, True)), outcomes.count((True, False))

    def _check_failures(self) -> TestDecision | None:
        """Reject if a candidate's run failed. A failure of the baseline is inconclusive."""
        failures = [run for run in self.runs if run.status in _FAILURES]
        if not failures:
            return None
        run = min(failures, key=lambda run: run.role != ComparisonRole.CANDIDATE)
        reason = f"the {run.role} has status {run.status} on {run.workload}: {run.reason}"
        is_candidate = run.role == ComparisonRole.CANDIDATE
        return TestDecision("rejected" if is_candidate else "inconclusive", reason)

    def _check_regressions(self) -> TestDecision | None:
        """Reject, whatever the speedup, for more misses or for a loss of exactness."""
        candidate_count, baseline_count = self._count_discordant_misses()
        if compute_log_e_value(candidate_count, baseline_count) >= -math.log(MISS_ALPHA):
            reason = (
                f"it misses the target more often: it alone missed in {candidate_count} pairs, "
                f"and the baseline alone in {baseline_count}"
            )
            return TestDecision("rejected", reason)
        for workload in self.strata:
            if nodes := ", ".join(self.find_inexact_nodes(workload)[:5]):
                reason = f"on {workload}, some nodes no longer end at the exact optimum: {nodes}"
                return TestDecision("rejected", reason)
        return None

    def _check_validity(self) -> TestDecision | None:
        """Return "inconclusive" for too few pairs, too many misses or uncounted work."""
        if self._mean is None or self._mean.degrees_of_freedom < MIN_PAIRS - 1:
            seed_count = 1 + math.ceil((MIN_PAIRS - 1) / len(self.strata))
            option = "--seeds" if self.criteria.seed_count else "--minutes"
            remedy = self.criteria.remedy or f"raise {option}"
            reason = f"a verdict needs {seed_count} paired seeds: {remedy}"
            return TestDecision("inconclusive", reason, is_final=False)
        if self.speedup.bound == "unknown":
            reason = "both sides miss the target in most pairs; a larger budget may settle it"
            return TestDecision("inconclusive", reason)
        if self.runs[0].metric == "work" and (cause := detect_uncounted_work(self.strata)):
            return TestDecision("inconclusive", f"there is no verdict on work, since {cause}")
        return None

    def _test_speedup(self) -> TestDecision:
        """Compare the speedup and its interval with the thresholds of the criteria."""
        estimate, min_speedup = self.speedup, self.criteria.min_speedup
        assert estimate.speedup is not None
        low, high = estimate.low or 0, estimate.high or math.inf
        bound = f"{estimate.bound} " if estimate.bound else ""
        finding = (
            f"a speedup of {bound}{estimate.speedup:.3g}x ({low:.3g} to {high:.3g}) "
            f"in {self.runs[0].metric} over {len(self.pairs)} pairs"
        )
        if miss_count := sum(not pair.candidate.hit for pair in self.pairs):
            finding += f", in {miss_count} of which it missed the target,"
        if high < min_speedup:
            reason = f"{finding} rules out a gain of {min_speedup - 1:.0%}"
            return TestDecision("rejected", reason, faulty=False)
        if low > self.criteria.null_speedup and estimate.speedup >= min_speedup:
            # A large speedup shows sooner than excess misses, so go on while these are likely.
            log_e_value = compute_log_e_value(*self._count_discordant_misses())
            reason = f"faster, with {finding.removesuffix(',')}"
            is_final = log_e_value <= _LOG_E_VALUE_TOLERANCE
            return TestDecision("confirmed", reason, is_final, faulty=False)
        reason = f"{finding} leaves open whether the gain reaches {min_speedup - 1:.0%}"
        return TestDecision("inconclusive", reason, is_final=False, faulty=False)


def _find_exact_nodes(runs: Sequence[Run], max_gap: float) -> set[str]:
    """Return the classical nodes whose final gap is at most `max_gap` in all `runs`."""
    nodes = [node for run in runs for node in run.nodes if node.classical]
    inexact = {node.name for node in nodes if not node.final_gap <= max_gap}
    return {node.name for node in nodes} - inexact


def compute_log_e_value(miss_count: int, other_miss_count: int) -> float:
    """Return the log evidence that one side misses more often, from the discordant pairs.

    This is McNemar's test as a mixture martingale (Robbins 1970): the likelihood of the counts,
    averaged over a fraction from 1/2 to 1 for `miss_count`, against that at 1/2. If that side
    misses no more often, the e-value ever reaches `1 / alpha` with probability at most `alpha`.
    """
    upper_mass = betainc(other_miss_count + 1, miss_count + 1, 0.5)
    if not upper_mass:
        return -math.inf
    log_beta = float(betaln(miss_count + 1, other_miss_count + 1))
    return (miss_count + other_miss_count + 1) * math.log(2) + log_beta + math.log(upper_mass)


def detect_uncounted_work(strata: Mapping[str, Sequence[RunPair]]) -> str | None:
    """Return why one side's work counters are implausible on a workload of `strata`, or None."""
    remedy = "A plugin counts its own arithmetic with problem.work.declare"
    for workload, pairs in strata.items():
        sides = list(zip(*pairs))
        for runs, other_runs in zip(sides, reversed(sides)):
            subject = f"on {workload} the {runs[0].role}"
            if any(run.hit and not _has_counted_derivative(run) for run in runs):
                return f"{subject} reached the target without one counted derivative. {remedy}"
            cpu_s, work, steps = _sum_counters(runs)
            other_cpu_s, other_work, _ = _sum_counters(other_runs)
            explained_s = _MAX_CPU_PER_WORK_RATIO * other_cpu_s / other_work * work
            if cpu_s > explained_s + _UPDATE_RULE_S * steps:
                return f"{subject} used far more CPU time than its counted work explains. {remedy}"
    return None


def _has_counted_derivative(run: Run) -> bool:
    return any(n.backward_rows or n.curvature_rows or n.declared_rows for n in run.nodes)


def _sum_counters(runs: Sequence[Run]) -> list[float]:
    """Return the total CPU seconds, work and steps of `runs`."""
    counters = ((run.cpu_s or 0, run.total_work or 1, run.steps or 0) for run in runs)
    return list(map(sum, zip(*counters)))


def sum_wall_time(runs: Sequence[Run], worker_count: int = 1) -> float:
    """Return the seconds that `runs` took on `worker_count` workers, from their stored times."""
    return sum(run.wall_s or 0 for run in runs) / worker_count


def has_time_for_round(elapsed_s: float, round_count: int, minutes: float) -> bool:
    """Return whether one more round, after `round_count` in `elapsed_s`, fits in `minutes`."""
    return elapsed_s + elapsed_s / round_count <= _RUN_TIME_FRACTION * 60 * minutes


def run_sequential_test(
    run_round: Callable[[range], Sequence[Run]],
    criteria: StoppingCriteria,
    *,
    seeds_per_round: int = 1,
    worker_count: int = 1,
    on_round: Callable[[SequentialTest], None] | None = None,
) -> SequentialTest:
    """Add rounds of pairs until `criteria` stop the test, and return its final state.

    `run_round` takes a range of seeds, counted from 0, and returns the runs of both sides on every
    workload. `on_round` receives the state after each round.
    """
    runs: list[Run] = []
    round_count = 0
    while True:
        first_seed = round_count * seeds_per_round
        end_seed = first_seed + seeds_per_round
        runs += run_round(range(first_seed, min(end_seed, criteria.seed_count or end_seed)))
        round_count += 1
        test = SequentialTest(runs, criteria)
        if on_round:
            on_round(test)
        if criteria.seed_count:
            should_stop = end_seed >= criteria.seed_count
        else:
            elapsed_s = sum_wall_time(runs, worker_count)
            has_time = has_time_for_round(elapsed_s, round_count, criteria.minutes)
            should_stop = test.outcome.is_final or not has_time
        if should_stop:
            return test
