"""The findings of the freezing and fusion studies. Both compare the times of whole fits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from ..storage.schema import Run
from .runs import compute_geometric_mean, compute_median, group_by
from .speedup import RunPair, Speedup, estimate_speedup, pair_runs

SEQUENTIAL_MODE = "sequential"  # Fits one node after another.


@dataclass(frozen=True, kw_only=True)
class FreezingEntry(Speedup):
    """A recipe against a baseline that never freezes. The two factors multiply to the speedup."""

    workload: str
    label: str
    fewer_epochs: float
    cheaper_epochs: float
    less_work: float  # In rows per epoch.
    final_gap: float | None
    baseline_gap: float | None
    baseline_epochs: int
    frozen_at: dict[str, float]  # Each node's median last epoch.


@dataclass(frozen=True, kw_only=True)
class FusionEntry(Speedup):
    """A way to schedule the same epochs, against the sequential mode."""

    mode: str
    nodes: int
    batch_size: int


@dataclass(frozen=True)
class FreezingStudy:
    """The time that freezing saves, and the NLL that it costs."""

    entries: list[FreezingEntry]
    answer: list[str]
    name: str = "freezing"


@dataclass(frozen=True)
class FusionStudy:
    """The speedup from fusing nodes, by node count and batch size."""

    entries: list[FusionEntry]
    answer: list[str]
    name: str = "fusion"


type Study = FreezingStudy | FusionStudy


def analyze_study(name: str | None, runs: Sequence[Run], baseline_name: str) -> Study | None:
    """Return the findings of the study `name` from `runs`, or None if it is neither study."""
    finished_runs = [run for run in runs if run.finished]
    if name == "freezing":
        return _analyze_freezing(finished_runs, baseline_name)
    return _analyze_fusion(finished_runs) if name == "fusion" else None


def _compute_ratios(pairs: Sequence[RunPair], get_value: Callable[[Run], float]) -> list[float]:
    return [get_value(pair.baseline) / get_value(pair.candidate) for pair in pairs]


def _estimate_fit_speedup(pairs: Sequence[RunPair]) -> Speedup:
    return estimate_speedup([_compute_ratios(pairs, attrgetter("total_s"))])


def _count_epochs(run: Run) -> int:
    return max(node.epochs for node in run.nodes)


def _count_rows_per_epoch(run: Run) -> float:
    return sum(node.forward_rows + node.validation_rows for node in run.nodes) / _count_epochs(run)


def _analyze_freezing(runs: list[Run], baseline_name: str) -> FreezingStudy:
    groups = group_by(runs, lambda run: (run.workload, run.label))
    entries = []
    for (workload, label), group in sorted(groups.items()):
        baseline_runs = groups.get((workload, baseline_name), [])
        if label != baseline_name and pair_runs(group, baseline_runs):
            entries.append(_compare_freezing(group, baseline_runs))
    if not entries:
        return FreezingStudy([], ["No run could be paired with the baseline."])
    fewer = compute_geometric_mean([entry.fewer_epochs for entry in entries])
    cheaper = compute_geometric_mean([entry.cheaper_epochs for entry in entries])
    answer = (
        f"Freezing makes the whole fit {fewer * cheaper:.1f}x as fast: "
        f"{fewer:.1f}x from stopping sooner, and {cheaper:.1f}x from cheaper epochs."
    )
    return FreezingStudy(entries, [answer])


def _compare_freezing(runs: list[Run], baseline_runs: list[Run]) -> FreezingEntry:
    pairs = pair_runs(runs, baseline_runs)
    estimate = _estimate_fit_speedup(pairs)
    assert estimate.speedup is not None
    fewer_epochs = compute_geometric_mean(_compute_ratios(pairs, _count_epochs))
    last_epochs = np.median([[node.epochs for node in run.nodes] for run in runs], axis=0)
    return FreezingEntry(
        **vars(estimate),
        workload=runs[0].workload,
        label=runs[0].label,
        fewer_epochs=fewer_epochs,
        cheaper_epochs=estimate.speedup / fewer_epochs,
        less_work=compute_geometric_mean(_compute_ratios(pairs, _count_rows_per_epoch)),
        final_gap=compute_median(run.final_gap for run in runs),
        baseline_gap=compute_median(run.final_gap for run in baseline_runs),
        baseline_epochs=_count_epochs(baseline_runs[0]),
        frozen_at={node.name: float(epoch) for node, epoch in zip(runs[0].nodes, last_epochs)},
    )


def _analyze_fusion(runs: list[Run]) -> FusionStudy:
    groups = group_by(runs, lambda run: (run.workload, run.mode, run.batch_size))
    entries = []
    for (workload, mode, batch_size), group in groups.items():
        if mode is None or batch_size is None or mode == SEQUENTIAL_MODE:
            continue
        sequential_runs = groups.get((workload, SEQUENTIAL_MODE, batch_size), [])
        # `hardware` names the GPU only for the runs that use it, so pair by worker.
        if pairs := pair_runs(group, sequential_runs, attrgetter("worker")):
            estimate, node_count = vars(_estimate_fit_speedup(pairs)), len(group[0].nodes)
            entries.append(
                FusionEntry(**estimate, mode=mode, nodes=node_count, batch_size=batch_size)
            )
    entries.sort(key=attrgetter("mode", "nodes", "batch_size"))
    answer = []
    for mode, mode_entries in group_by(entries, lambda entry: entry.mode).items():
        ordered = sorted(mode_entries, key=attrgetter("speedup"))
        worst, best = (
            f"{entry.speedup:.2f}x ({entry.nodes} nodes, batch {entry.batch_size})"
            for entry in (ordered[0], ordered[-1])
        )
        answer.append(f"{mode}: from {worst} to {best} as fast as one node after another.")
    return FusionStudy(entries, answer)
