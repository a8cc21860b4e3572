"""The measurements of a research mission: noise, per-node profiles, screens and confirmations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

from ..execution.jobs import RunConfig
from ..execution.runner import JobRunner
from ..statistics.runs import (
    compute_geometric_mean,
    compute_tuning_objective,
    find_settling_index,
    group_by,
    to_finite_or_none,
)
from ..statistics.sequential_test import StoppingCriteria
from ..statistics.speedup import RunPair
from ..statistics.verdict import Verdict, build_verdict
from ..storage.schema import ComparisonRole, Run, RunStatus, Trace
from ..storage.serialization import CorruptFileError
from ..storage.tables import read_traces
from ..workloads.prepared import PreparedWorkload
from .ledger import (
    HELD_OUT_STAGE,
    ExperimentOutcome,
    NodeProfile,
    NoiseEstimate,
    RecipeProfile,
    RunExcerpt,
)
from .mission import ResearchMission

_SEEDS_PER_DRAW = 10_000  # More than a confirmation may use, so that no two share a seed.
_RETEST_SEED_OFFSET = 100  # The maximum of `screen_seeds`, so that a retest has a new seed.
_MIN_RETEST_SPEEDUP = 0.75  # Above this, a slowdown of the machine may hide a real speedup.
_MIN_SPEEDUP_TO_CONTINUE = 0.8  # A screen that falls below this runs no further seed.
# A screen run's budget is a multiple of the champion's cost, with a floor against timing jitter.
_SCREEN_BUDGET_FACTOR = 3
_MIN_CHAMPION_COST = 0.1
_FATAL_STATUSES = (RunStatus.ERROR, RunStatus.INVALID, RunStatus.TIMEOUT)


@dataclass(frozen=True)
class CandidateEvaluator:
    """Measures candidates against a champion, by the acceptance criteria of `mission`."""

    mission: ResearchMission
    runner: JobRunner
    workloads: list[PreparedWorkload]
    held_out: list[PreparedWorkload]

    def measure_champion(self, champion: RunConfig) -> list[Run]:
        """Return the runs of `champion` on the screen's seeds. Stored runs are reused."""
        baseline = champion.with_role(ComparisonRole.BASELINE)
        seeds = range(self.mission.acceptance.screen_seeds)
        return self.runner.run_paired(self.workloads, [baseline], seeds)

    def measure_noise(self, champion: RunConfig) -> list[NoiseEstimate]:
        """Compare `champion` with itself in another seed stream, on the screen's seeds."""
        test = self.runner.run_comparison(
            self.workloads,
            replace(champion, seed_stream=1),
            champion,
            StoppingCriteria(seed_count=self.mission.acceptance.screen_seeds),
            "Measuring the champion and its noise",
        )
        return [
            NoiseEstimate(
                workload=comparison.workload,
                baseline_median_s=comparison.baseline_median_s,
                baseline_hits=comparison.baseline_hits,
                pairs=comparison.pairs,
                noise_floor=comparison.noise_floor,
                log_ratio_sd=_estimate_log_ratio_sd(test.strata[comparison.workload]),
            )
            for comparison in build_verdict(test).workloads
        ]

    def compute_profile(self, runs: Sequence[Run]) -> RecipeProfile:
        """Return the median times of each workload's nodes over the finished `runs`."""
        runs, directory = [run for run in runs if run.finished], self.runner.store.directory
        traces = read_traces(directory, runs)
        if missing := [run.run_id for run in runs if run.run_id not in traces]:
            raise CorruptFileError(directory / "traces.parquet", f"it lacks run {missing[0]}")
        profile: RecipeProfile = {}
        for workload, group in group_by(runs, lambda run: run.workload).items():
            profile[workload] = {}
            for index, node in enumerate(group[0].nodes):
                settling_s = (_estimate_settling_s(run, traces[run.run_id], index) for run in group)
                profile[workload][node.name] = NodeProfile(
                    "classical" if node.classical else "flexible",
                    median(run.nodes[index].seconds for run in group),
                    to_finite_or_none(median(settling_s)),
                )
        return profile

    def screen_candidate(
        self, candidate: RunConfig, champion: RunConfig, experiment_number: int
    ) -> ExperimentOutcome:
        """Run `candidate` on the screen's fixed seeds. The verdict is "rejected" or else None."""
        candidate = candidate.with_role(ComparisonRole.CANDIDATE)
        pairs = self._run_screen_pairs(candidate, champion)
        runs = [pair.candidate for pair in pairs]
        outcome = replace(
            _add_stage(ExperimentOutcome(), "screen", runs),
            nodes=self.compute_profile(runs),
            objective=compute_tuning_objective(runs),
        )
        if failures := _find_failures(pairs):
            run = min(failures, key=lambda run: run.status is RunStatus.UNSUPPORTED)
            reason = f"{run.status} on {run.workload}: {run.reason}"
            return replace(outcome, verdict="rejected", reason=reason)

        speedup, min_speedup = _compute_speedup(pairs), self.mission.acceptance.min_speedup
        if not any(run.hit for run in runs):
            run = runs[0]
            reason = f"{run.status} on every workload, as on {run.workload}: {run.reason}"
            return replace(outcome, screen_speedup=speedup, verdict="rejected", reason=reason)
        if self.mission.metric == "time" and _MIN_RETEST_SPEEDUP < speedup < min_speedup:
            speedup = self._retest_speedup(candidate, champion, experiment_number)
        if speedup < min_speedup:
            reason = f"screened out at {speedup:.2f}x the champion's speed"
            outcome = replace(outcome, verdict="rejected", reason=reason)
        return replace(outcome, screen_speedup=speedup)

    def _run_screen_pairs(self, candidate: RunConfig, champion: RunConfig) -> list[RunPair]:
        """Pair `candidate` with the stored runs of `champion`, until it fails or is far slower."""
        champion_runs = {(run.workload, run.seed): run for run in self.measure_champion(champion)}
        pairs: list[RunPair] = []
        for seed in range(self.mission.acceptance.screen_seeds):
            for workload in self.workloads:
                champion_run = champion_runs[workload.name, seed]
                max_budget = _SCREEN_BUDGET_FACTOR * max(champion_run.cost, _MIN_CHAMPION_COST)
                job = self.runner.create_job(workload, candidate, seed, round(max_budget, 3))
                (run,) = self.runner.run_blocks([[job]])
                pairs.append(RunPair(run, champion_run))
                if run.status in _FATAL_STATUSES:
                    break
            if _find_failures(pairs) or _compute_speedup(pairs) < _MIN_SPEEDUP_TO_CONTINUE:
                break
        return pairs

    def _retest_speedup(
        self, candidate: RunConfig, champion: RunConfig, experiment_number: int
    ) -> float:
        """Return the speedup of `candidate` when both it and `champion` run on one new seed.

        The machine's speed may have drifted since the champion's screen runs were stored.
        """
        sides = [candidate, champion.with_role(ComparisonRole.BASELINE)]
        seed = _RETEST_SEED_OFFSET + experiment_number
        runs = self.runner.run_paired(self.workloads, sides, [seed])
        runs_by_side = ([run for run in runs if run.role == role] for role in ComparisonRole)
        return _compute_speedup(list(map(RunPair, *runs_by_side)))

    def run_comparison(
        self, candidate: RunConfig, champion: RunConfig, draw: int, alpha: float, *, held_out: bool
    ) -> tuple[Verdict, Sequence[Run]]:
        """Return the verdict at level `alpha` on the seeds of `draw`, and the runs of both sides.

        With `held_out`, the test is on the held-out workloads, where any speedup above 1 suffices.
        """
        criteria = self.mission.acceptance.to_criteria(alpha)
        workloads, title = self.workloads, "Confirming"
        if held_out:
            criteria = replace(criteria, min_speedup=1.0)
            workloads, title = self.held_out, ""  # The proposer may read the log.
        first_seed = draw * _SEEDS_PER_DRAW
        test = self.runner.run_comparison(
            workloads, candidate, champion, criteria, title, first_seed
        )
        return build_verdict(test, self.runner.pool.size), test.runs

    def confirm_candidate(
        self,
        candidate: RunConfig,
        champion: RunConfig,
        screen_outcome: ExperimentOutcome,
        draw: int,
        alpha: float,
    ) -> ExperimentOutcome:
        """Extend `screen_outcome` by a test on the workloads, and then on the held-out ones."""
        verdict, runs = self.run_comparison(candidate, champion, draw, alpha, held_out=False)
        outcome = replace(
            _add_stage(screen_outcome, "confirmation", runs),
            verdict=verdict.verdict,
            reason=verdict.reason,
            speedup=verdict.speedup,
        )
        if verdict.verdict != "confirmed":
            return outcome

        verdict, runs = self.run_comparison(candidate, champion, draw, alpha, held_out=True)
        outcome = replace(
            _add_stage(outcome, HELD_OUT_STAGE, runs), held_out_speedup=verdict.speedup
        )
        if verdict.faulty:
            reason = f"held-out workloads: {verdict.reason}"
            return replace(outcome, verdict=verdict.verdict, reason=reason)
        if verdict.speedup is None or verdict.speedup <= 1:
            estimate = "no estimate" if verdict.speedup is None else f"{verdict.speedup:.2f}x"
            reason = f"no faster on the held-out workloads ({estimate})"
            return replace(outcome, verdict="rejected", reason=reason)
        return outcome


def _estimate_settling_s(run: Run, trace: Trace, node_index: int) -> float:
    """Return a node's seconds times the fraction of its steps before its gap stays on target.

    Its target is `run.practical / sqrt(node_count)`. The result is infinite if it ends above that.
    """
    node_target = run.practical / math.sqrt(len(run.nodes))
    snapshot_index = find_settling_index(trace.gaps[:, node_index], node_target)
    if snapshot_index is None:
        return math.inf
    node, step_count = run.nodes[node_index], int(trace.steps[snapshot_index, node_index])
    return node.seconds * max(step_count, 1) / max(node.steps, 1)


def _estimate_log_ratio_sd(pairs: Sequence[RunPair]) -> float | None:
    """Return the standard deviation of the log ratio in `pairs` of one recipe with itself.

    The true mean is 0, so this is the root mean square, and one pair suffices.
    """
    return math.sqrt(fmean(math.log(pair.ratio) ** 2 for pair in pairs)) if pairs else None


def _compute_speedup(pairs: Sequence[RunPair]) -> float:
    """Return the geometric mean of the cost ratios of `pairs`."""
    return compute_geometric_mean([pair.ratio for pair in pairs])


def _find_failures(pairs: Sequence[RunPair]) -> list[Run]:
    """Return the candidate's failed runs. A miss or a divergence only counts as its budget."""
    return [run for run, _ in pairs if run.status in (*_FATAL_STATUSES, RunStatus.UNSUPPORTED)]


def _add_stage(outcome: ExperimentOutcome, stage: str, runs: Sequence[Run]) -> ExperimentOutcome:
    """Return `outcome` with `stage` as its last stage, and with excerpts of that stage's `runs`."""
    excerpts = [RunExcerpt.from_run(run, stage) for run in runs]
    return replace(outcome, stage=stage, runs=[*(outcome.runs or ()), *excerpts])
