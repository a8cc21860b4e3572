"""Ranks recipes: on one workload, over all workloads, in a field, and in a research mission.

Each kind of standing is a JSON object of its own. All are ordered by `rank_standings`, and take
their speedups from `estimate_speedup`. Times from different hardware are never compared.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..config import Metric
from ..storage.field_table import EliminationStage, FieldEntry, FieldTable, FieldWorkload
from ..storage.schema import NOT_STORED, QueryResult, Run, RunStatus, Track
from .runs import (
    MedianCost,
    compute_geometric_mean,
    compute_median,
    compute_median_cost,
    find_usual_last_node,
    group_by,
    to_finite_or_none,
)
from .speedup import (
    Bound,
    FactoredSpeedup,
    Speedup,
    combine_bounds,
    estimate_paired_speedup,
    estimate_speedup,
    pair_runs,
)

MAX_PROFILE_RATIO = 4  # The ratio to the best cost at which AlgoPerf's performance profile ends.


class Standing(Protocol):
    """A row of a leaderboard."""

    @property
    def sort_key(self) -> tuple[Any, ...]:
        """Lower is better."""


def rank_standings[S: Standing](standings: Iterable[S]) -> list[S]:
    """Return `standings` with the best first. Ties keep their order."""
    return sorted(standings, key=lambda standing: standing.sort_key)


@dataclass(frozen=True, kw_only=True)
class WorkloadStanding(FactoredSpeedup):
    """One recipe on one workload, with its speedup over the baseline."""

    label: str
    contestant: str
    recipe: str
    is_baseline: bool
    supported: bool
    runs: int
    hits: int
    median_s: float | None
    median_low_s: float | None
    median_high_s: float | None
    median_work: float | None
    median_low_work: float | None
    median_high_work: float | None
    tight_hits: int
    tight_median_s: float | None
    tight_median_work: float | None
    total_s: float | None
    final_gap: float | None
    signed_gap: float | None
    truth_gap: float | None
    causal_error: float | None
    last_node: str | None
    source_runs: list[Run] = field(metadata=NOT_STORED, repr=False)

    @property
    def median_cost(self) -> MedianCost:
        """The median cost to the practical target, in the mission's metric."""
        if self.source_runs[0].metric == "work":
            return MedianCost(self.median_work, self.median_low_work, self.median_high_work)
        return MedianCost(self.median_s, self.median_low_s, self.median_high_s)

    @property
    def sort_key(self) -> tuple[Any, ...]:
        final_gap = math.inf if self.final_gap is None else self.final_gap
        return self.median_cost.median or math.inf, -self.hits, final_gap, self.label


@dataclass(frozen=True, kw_only=True)
class OverallStanding:
    """One recipe over all workloads."""

    label: str
    contestant: str
    is_baseline: bool
    score: float  # The mean height of its performance profile.
    speedup: float | None
    bound: Bound
    workloads: int  # The number that it supports.
    hits: int
    runs: int

    @property
    def sort_key(self) -> tuple[Any, ...]:
        return -self.score, -self.hits, -(self.speedup or 1)


@dataclass(frozen=True, kw_only=True)
class FieldStanding:
    """One member of a field. Speedups are in work over the baseline, with misses at the budget."""

    name: str
    recipe: str
    lr: float | None
    rank: int  # All eliminated members share one.
    rank_low: int  # One more than the number of significantly faster members.
    rank_high: int  # The number of members that are not significantly slower.
    speedup: float | None  # None if it was eliminated before its first draw.
    low: float | None
    high: float | None
    hits: int
    runs: int
    dropped_after: EliminationStage | None
    fault: str
    by_workload: dict[str, float]
    by_kind: dict[str, float]
    missed_on: list[str]  # The workloads on which any of its runs missed.

    @property
    def sort_key(self) -> tuple[Any, ...]:
        return self.dropped_after is not None, -(self.speedup or 0)


@dataclass(frozen=True)
class ExperimentStanding:
    """One experiment of a research mission. Confirmed ones rank above all others."""

    experiment: int
    recipe: str
    verdict: str | None
    stage: str | None
    speedup_over_start: float

    @property
    def sort_key(self) -> tuple[Any, ...]:
        return self.verdict != "confirmed", -self.speedup_over_start


@dataclass(frozen=True, kw_only=True)
class QueryStanding:
    """One recipe on one causal query, as medians over its runs. An error of None is not finite."""

    workload: str
    label: str
    contestant: str
    is_baseline: bool
    query: str
    kind: str
    runs: int
    total_s: float
    truth: float | None  # Only for a scalar, as is `estimate`.
    estimate: float | None
    error: float | None
    min_error: float | None
    max_error: float | None
    results: list[QueryResult] = field(metadata=NOT_STORED, repr=False)


@dataclass(frozen=True, kw_only=True)
class Leaderboard:
    """The standings of comparable runs: one workload, target, budget, machine and track."""

    workload: str
    title: str
    machine: str
    track: Track
    metric: Metric
    practical: float
    entries: list[WorkloadStanding]


@dataclass(frozen=True, kw_only=True)
class OverallRanking:
    """The standings over all leaderboards of one machine, track and metric."""

    machine: str
    track: Track
    metric: Metric
    entries: list[OverallStanding]
    boards: list[Leaderboard] = field(metadata=NOT_STORED, repr=False)


class _RunConditions(NamedTuple):
    """The fields of `Run`, besides the budget, on which a leaderboard's runs agree."""

    workload: str
    hardware: str
    threads: int
    track: Track
    practical: float
    fingerprint: str
    metric: Metric

    @classmethod
    def from_run(cls, run: Run) -> _RunConditions:
        return cls(*(getattr(run, name) for name in cls._fields))


def build_leaderboards(
    runs: Sequence[Run], baseline_name: str, workload_order: Sequence[str | None]
) -> list[Leaderboard]:
    """Return a leaderboard for each group of comparable `runs`, by track, machine and workload."""
    groups = group_by(runs, lambda run: (_RunConditions.from_run(run), run.budget))
    budget_counts = Counter(conditions for conditions, _ in groups)
    boards = []
    for (conditions, budget), group in groups.items():
        workload, hardware, thread_count, track, practical, _, metric = conditions
        title = f"{workload}, tuned" if track == "tuned" else workload
        if budget_counts[conditions] > 1:
            title += f", budget {budget} s" if metric == "time" else f", budget {budget:g}"
        by_name = group_by(group, lambda run: run.contestant)
        baseline_runs = by_name.get(baseline_name, [])
        standings = (_summarize_runs(part, baseline_runs) for part in by_name.values())
        board = Leaderboard(
            workload=workload,
            title=title,
            machine=f"{hardware}; {thread_count} thread{'s' if thread_count > 1 else ''}",
            track=track,
            metric=metric,
            practical=practical,
            entries=rank_standings(standings),
        )
        boards.append(board)
    indices = {name: index for index, name in enumerate(workload_order)}
    return sorted(
        boards,
        key=lambda b: (b.track, b.machine, indices.get(b.workload, len(indices)), b.workload),
    )


def _summarize_runs(runs: list[Run], baseline_runs: list[Run]) -> WorkloadStanding:
    time = MedianCost.from_costs([run.time_to_practical_s for run in runs])
    work = MedianCost.from_costs([run.work_to_practical for run in runs])
    is_baseline = runs is baseline_runs
    return WorkloadStanding(
        **vars(estimate_paired_speedup([] if is_baseline else pair_runs(runs, baseline_runs))),
        label=runs[0].label,
        contestant=runs[0].contestant,
        recipe=runs[0].recipe,
        is_baseline=is_baseline,
        supported=any(run.status is not RunStatus.UNSUPPORTED for run in runs),
        runs=len(runs),
        hits=sum(run.hit for run in runs),
        median_s=time.median,
        median_low_s=time.low,
        median_high_s=time.high,
        median_work=work.median,
        median_low_work=work.low,
        median_high_work=work.high,
        tight_hits=sum(run.time_to_tight_s is not None for run in runs),
        tight_median_s=compute_median_cost(run.time_to_tight_s for run in runs),
        tight_median_work=compute_median_cost(run.work_to_tight for run in runs),
        total_s=compute_median(run.total_s for run in runs),
        final_gap=compute_median(run.final_gap for run in runs),
        signed_gap=compute_median(run.signed_gap for run in runs),
        truth_gap=compute_median(run.truth_gap for run in runs),
        causal_error=compute_median(run.causal_error for run in runs),
        last_node=find_usual_last_node(runs),
        source_runs=runs,
    )


def summarize_queries(board: Leaderboard) -> list[QueryStanding]:
    """Return the standing of each recipe of `board` on each causal query that its runs have."""
    summaries = []
    for standing in board.entries:
        all_results = (*_list_query_results(run) for run in standing.source_runs)
        for name, results in group_by(all_results, lambda result: result.name).items():
            errors = [math.inf if result.error is None else result.error for result in results]
            scalars = [result for result in results if result.kind == "scalar"]
            summary = QueryStanding(
                workload=board.workload,
                label=standing.label,
                contestant=standing.contestant,
                is_baseline=standing.is_baseline,
                query=name,
                kind=results[0].kind,
                runs=len(results),
                total_s=standing.total_s or math.nan,
                truth=compute_median([*result.truth for result in scalars]),
                estimate=compute_median([*result.estimate for result in scalars]),
                error=compute_median_cost(errors),
                min_error=to_finite_or_none(min(errors)),
                max_error=to_finite_or_none(max(errors)),
                results=results,
            )
            summaries.append(summary)
    return summaries


def _list_query_results(run: Run) -> list[QueryResult]:
    """Return the queries of `run`, and its `causal_error` as a query without a truth."""
    results = list(run.queries or ())
    if run.causal_error is not None:
        results.append(QueryResult(name="causal_error", kind="scalar", error=run.causal_error))
    return results


def group_standings(boards: Sequence[Leaderboard]) -> dict[str, list[WorkloadStanding]]:
    """Return each recipe's standings on `boards`, which are of one track, by its name."""
    return group_by((*board.entries for board in boards), lambda standing: standing.contestant)


def compute_cost_ratios(boards: Sequence[Leaderboard]) -> dict[str, list[float]]:
    """Return each recipe's median cost over the best on each of `boards`; infinite for a miss."""
    ratios: dict[str, list[float]] = {name: [] for name in group_standings(boards)}
    for board in boards:
        costs = {s.contestant: cost for s in board.entries if (cost := s.median_cost.median)}
        for name in ratios:
            ratios[name].append(costs[name] / min(costs.values()) if name in costs else math.inf)
    return ratios


def compute_profile_score(ratios: Sequence[float]) -> float:
    """Return the mean height, for ratios from 1 to 4, of the performance profile of `ratios`."""
    clipped = np.clip(ratios, 1, MAX_PROFILE_RATIO)
    return float(np.mean((MAX_PROFILE_RATIO - clipped) / (MAX_PROFILE_RATIO - 1)))


def build_overall_rankings(boards: Sequence[Leaderboard]) -> list[OverallRanking]:
    """Return one ranking for each machine, track and metric among `boards`."""
    rankings = []
    groups = group_by(boards, lambda board: (board.machine, board.track, board.metric))
    for (machine, track, metric), group in groups.items():
        ratios = compute_cost_ratios(group)
        entries = rank_standings(
            _combine_standings(standings, ratios[name])
            for name, standings in group_standings(group).items()
        )
        ranking = OverallRanking(
            machine=machine, track=track, metric=metric, entries=entries, boards=group
        )
        rankings.append(ranking)
    return rankings


def _combine_standings(standings: list[WorkloadStanding], ratios: list[float]) -> OverallStanding:
    supported = [standing for standing in standings if standing.supported]
    return OverallStanding(
        label=standings[0].label,
        contestant=standings[0].contestant,
        is_baseline=any(standing.is_baseline for standing in supported),
        score=compute_profile_score(ratios),
        speedup=estimate_speedup([[s.speedup] for s in supported if s.speedup]).speedup,
        bound=combine_bounds(standing.bound for standing in supported if standing.speedup),
        workloads=len(supported),
        hits=sum(standing.hits for standing in supported),
        runs=sum(standing.runs for standing in supported),
    )


def _compute_work_ratios(
    entry: FieldEntry, other: FieldEntry, workloads: Mapping[str, FieldWorkload]
) -> dict[str, list[float]]:
    """Return, by workload, the work of `other` over that of `entry` on each common draw."""
    return {
        name: [
            (other_work or workload.budget_work) / (work or workload.budget_work)
            for work, other_work in zip(entry.work[name], other.work[name])
        ]
        for name, workload in workloads.items()
        if entry.work.get(name) and other.work.get(name)
    }


def compare_entries(
    entry: FieldEntry, other: FieldEntry, workloads: Mapping[str, FieldWorkload]
) -> Speedup:
    """Return the speedup in work of `entry` over `other`, with its paired t interval."""
    return estimate_speedup(list(_compute_work_ratios(entry, other, workloads).values()))


def rank_field(table: FieldTable) -> list[FieldStanding]:
    """Return the standings of the baseline and the members of `table`, with the fastest first."""
    entries = [table.baseline, *table.members]
    finalists = [entry for entry in entries if entry.dropped_after is None]
    standings = rank_standings(_summarize_entry(entry, finalists, table) for entry in entries)
    return [
        replace(standing, rank=min(rank, len(finalists) + 1))
        for rank, standing in enumerate(standings, start=1)
    ]


def _summarize_entry(
    entry: FieldEntry, finalists: Sequence[FieldEntry], table: FieldTable
) -> FieldStanding:
    """Return the standing of `entry`, with its rank interval but a `rank` of 0."""
    rank_low, rank_high = len(finalists) + 1, len(table.members) + 1
    if entry.dropped_after is None:
        speedups = [compare_entries(entry, other, table.courses) for other in finalists]
        rank_low = 1 + sum((speedup.high or math.inf) < 1 for speedup in speedups)
        rank_high = sum((speedup.low or 0) <= 1 for speedup in speedups)
    ratios = _compute_work_ratios(entry, table.baseline, table.courses)
    estimate = estimate_speedup(list(ratios.values()))
    by_workload = {name: compute_geometric_mean(values) for name, values in ratios.items()}
    draws = [*work for work in entry.work.values()]
    return FieldStanding(
        name=entry.name,
        recipe=entry.recipe,
        lr=entry.lr,
        rank=0,
        rank_low=rank_low,
        rank_high=rank_high,
        speedup=estimate.speedup,
        low=estimate.low,
        high=estimate.high,
        hits=len(draws) - draws.count(None),
        runs=len(draws),
        dropped_after=entry.dropped_after,
        fault=entry.fault,
        by_workload=by_workload,
        by_kind={
            kind: compute_geometric_mean([by_workload[name] for name in names])
            for kind, names in group_by(by_workload, lambda name: table.courses[name].kind).items()
        },
        missed_on=[name for name, work in entry.work.items() if None in work],
    )
