"""Formats leaderboards, verdicts, failures and studies as tables of text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..statistics.leaderboard import Leaderboard, OverallRanking, OverallStanding, WorkloadStanding
from ..statistics.runs import group_by
from ..statistics.speedup import Speedup
from ..statistics.studies import FusionStudy, Study
from ..statistics.verdict import Verdict, WorkloadComparison
from ..storage.schema import Run, RunStatus, TuningSummary
from .formatting import (
    Table,
    format_cost,
    format_duration,
    format_number,
    format_ratio,
    format_ratio_interval,
    format_work,
)

_MAX_RUNS_FOR_RANGE = 5  # Up to this many runs, the bootstrap interval is just their range.
_MAX_INTERVAL_RATIO = 1000  # A wider interval is uninformative.


@dataclass(frozen=True, kw_only=True)
class FailureGroup:
    """The runs of one recipe on one workload that ended with the same status, other than a hit."""

    workload: str
    label: str
    status: RunStatus
    runs: int
    reason: str  # That of the first run.


def group_failures(runs: Sequence[Run]) -> list[FailureGroup]:
    """Group the `runs` without a hit. Faults come before misses."""
    groups = group_by(
        (run for run in runs if not run.hit), lambda r: (r.workload, r.label, r.status)
    )
    failures = [
        FailureGroup(
            workload=name, label=label, status=status, runs=len(group), reason=group[0].reason
        )
        for (name, label, status), group in sorted(groups.items())
    ]
    return sorted(failures, key=lambda failure: failure.status is RunStatus.MISS)


def format_speedup(estimate: Speedup | Verdict | OverallStanding) -> str:
    """Return a speedup with its interval, or as a bound if misses censored it."""
    if estimate.speedup is None:
        return ""
    ratio = format_ratio(estimate.speedup)
    if estimate.bound:
        return {"unknown": "unknown", "at least": f"≥ {ratio}", "at most": f"≤ {ratio}"}[
            estimate.bound
        ]
    if isinstance(estimate, OverallStanding) or not (estimate.low and estimate.high):
        return ratio
    if estimate.high > _MAX_INTERVAL_RATIO * estimate.low:
        return f"{ratio} (too few pairs)"
    return format_ratio_interval(estimate.speedup, estimate.low, estimate.high)


def _format_standing_speedup(standing: WorkloadStanding | OverallStanding) -> str:
    return "baseline" if standing.is_baseline else format_speedup(standing)


def _format_factors(row: WorkloadStanding | WorkloadComparison) -> dict[str, str]:
    return {
        "fewer steps": format_ratio(row.fewer_steps),
        "cheaper steps": format_ratio(row.cheaper_steps),
        "last node": row.last_node or "",
    }


def _format_median_cost(standing: WorkloadStanding, metric: str) -> str:
    if not standing.supported:
        return "unsupported"
    median, low, high = (format_cost(metric, cost) for cost in standing.median_cost)
    has_interval = standing.median_cost.median is not None and standing.runs > 1
    return f"{median} ({low} to {high})" if has_interval else median


def tabulate_leaderboard(board: Leaderboard, is_wide: bool, shows_machine: bool = False) -> Table:
    """Return the table of `board`.

    `is_wide` adds the columns that do not fit in a terminal, and `shows_machine` puts the machine
    in the title.
    """
    metric, standings = board.metric, board.entries
    interval = "95%" if min(s.runs for s in standings) > _MAX_RUNS_FOR_RANGE else "range"
    records = []
    for standing in standings:
        is_supported = standing.supported
        record = {
            "recipe": standing.contestant,
            "hits": f"{standing.hits}/{standing.runs}",
            f"{metric} to target ({interval})": _format_median_cost(standing, metric),
            "speedup (95%)": _format_standing_speedup(standing),
        }
        if metric == "work":
            record["time to target"] = format_duration(standing.median_s) if is_supported else ""
        elif any(other.median_work for other in standings):
            record["work to target"] = format_work(standing.median_work) if is_supported else ""
        record["whole fit"] = "" if standing.total_s is None else format_duration(standing.total_s)
        gap = standing.final_gap if standing.signed_gap is None else standing.signed_gap
        record["final gap"] = format_number(gap)
        if is_wide:
            cost = standing.tight_median_work if metric == "work" else standing.tight_median_s
            tight = f"{format_cost(metric, cost)} ({standing.tight_hits}/{standing.runs})"
            record[f"{metric} to tight"] = tight if is_supported else ""
            if any(other.truth_gap is not None for other in standings):
                record["above the truth"] = format_number(standing.truth_gap)
            record |= _format_factors(standing)
        records.append(record)
    title = f"{board.title} (target {board.practical:g})"
    return Table.from_records(f"{title}, on {board.machine}" if shows_machine else title, records)


def tabulate_ranking(ranking: OverallRanking) -> Table:
    """Return the standings of `ranking` over all workloads."""
    records = [
        {
            "recipe": standing.contestant,
            "profile score": f"{standing.score:.2f}",
            "speedup (geometric mean)": _format_standing_speedup(standing),
            "hits": f"{standing.hits}/{standing.runs}",
            "workloads": str(standing.workloads),
        }
        for standing in ranking.entries
    ]
    title = f"All workloads, {ranking.track} settings, by {ranking.metric} ({ranking.machine})"
    return Table.from_records(title, records)


def tabulate_failures(failures: Sequence[FailureGroup]) -> list[Table]:
    """Return one table of `failures`, or none if there are none."""
    columns = ["workload", "recipe", "status", "runs", "first reason"]
    rows = [[f.workload, f.label, f.status.value, str(f.runs), f.reason] for f in failures]
    return [Table("Runs without a hit", columns, rows)] if rows else []


def tabulate_tuning(summaries: Mapping[str, TuningSummary]) -> list[Table]:
    """Return one table of the winner and the cost of each search, or none without `summaries`."""
    rows = [
        [name, s.winner, f"{s.trials} ({s.pruned} pruned)", format_duration(s.cost_s)]
        for name, s in summaries.items()
    ]
    return [Table("Tuning", ["recipe", "winner", "trials", "cost in fits"], rows)] if rows else []


def tabulate_study(study: Study) -> Table:
    """Return the entries of the freezing or fusion `study`."""
    if isinstance(study, FusionStudy):
        rows = [[e.mode, str(e.nodes), str(e.batch_size), format_speedup(e)] for e in study.entries]
        columns = ["mode", "nodes", "batch", "speedup (95%)"]
        return Table("Whole fit against one node after another", columns, rows)
    records = [
        {
            "workload": entry.workload,
            "recipe": entry.label,
            "whole fit (95%)": format_speedup(entry),
            "fewer epochs": format_ratio(entry.fewer_epochs),
            "cheaper epochs": format_ratio(entry.cheaper_epochs),
            "less work per epoch": format_ratio(entry.less_work),
            "final gap": format_number(entry.final_gap),
            "gap without": format_number(entry.baseline_gap),
        }
        for entry in study.entries
    ]
    return Table.from_records("With freezing against without", records)


def tabulate_verdict(verdict: Verdict, title: str | None = None) -> Table:
    """Return the candidate's figures beside the baseline's, with a row for each workload."""
    records = []
    for row in verdict.workloads:
        speedup = "" if row.failed else format_speedup(row)
        record = {
            "workload": row.workload,
            f"speedup in {verdict.metric} ({verdict.confidence:.0%})": speedup,
            "hits, own / baseline's": f"{row.hits} / {row.baseline_hits} of {row.pairs}",
            "median time": " / ".join(map(format_duration, (row.median_s, row.baseline_median_s))),
        }
        if verdict.work:
            work = (row.median_work, row.baseline_median_work)
            gaps = (row.signed_gap, row.baseline_signed_gap)
            record["median work"] = " / ".join(map(format_work, work))
            record["final gap"] = " / ".join(map(format_number, gaps))
        records.append(record | _format_factors(row))
    return Table.from_records(title or f"{verdict.recipe} / {verdict.baseline}", records)
