"""`tramlab worth`: validate that the optimizer decides the result on a workload."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Unpack

lazy from tramlab_missions import suites

from ..report.formatting import Table, format_duration, format_number, format_work
from . import (
    DEFAULT_MEASUREMENT,
    JsonFlag,
    MeasurementFlags,
    MeasurementOptions,
    Reply,
    start_workers,
)
lazy from ..config import Config, RecipeSource, WorkloadSource
lazy from ..execution.session import create_run_config, open_session
lazy from ..statistics.runs import compute_median_cost, find_settling_index, group_by
lazy from ..storage.schema import ComparisonRole, Run, Trace
lazy from ..storage.tables import read_traces
lazy from ..workloads.prepared import PreparedWorkload
lazy from ..workloads.references import compute_linear_gap, compute_marginal_gap

DEFAULT_DRAW_COUNT = 10
MIN_START_GAP = 5  # In practical targets.
MIN_UPDATES = 200  # With fewer, setup and chance outweigh the update rule.
MIN_HIT_RATE = 0.9


@dataclass(frozen=True, kw_only=True)
class WorkloadValidation:
    """Whether one workload passes, and the figures that decide it."""

    workload: str
    passed: bool
    complaints: list[str]
    practical: float
    start_gap: float  # The minimum over the draws, as is `linear_start_gap`.
    linear_start_gap: float | None
    slowest_node_updates: float | None  # The baseline's median to the target.
    hits: int
    draws: int
    median_s: float | None
    median_work: float | None


def worth(
    workloads: WorkloadSource | Iterable[WorkloadSource] = (),
    *,
    baseline: RecipeSource | None = None,
    seeds: int | None = None,
    **options: Unpack[MeasurementOptions],
) -> list[WorkloadValidation]:
    """Test whether each workload is hard enough, yet solvable, to distinguish optimizers.

    Parameters
    ----------
    workloads
        Names, `Workload` objects or classes, or workload tables. By default, the standard suite.
    baseline
        The recipe that must need many updates, yet hit. None is Adam, tuned over that suite.
    seeds
        The number of draws. None is 10.

    Returns
    -------
    One record for each workload, with `passed`, `complaints` and the figures behind them.

    Raises
    ------
    TramlabError
        For an invalid argument.
    """
    with start_workers(options) as pool:
        baseline = baseline or suites.BASELINE
        seeds = DEFAULT_DRAW_COUNT if seeds is None else seeds
        arguments = {"seeds": seeds, "workloads": workloads, **options}
        config = Config.from_arguments("worth", [baseline], arguments, baseline=baseline)
        run_configs = [create_run_config(config, baseline).with_role(ComparisonRole.BASELINE)]
        with open_session("worth", config, pool, run_configs) as session:
            runs = session.runner.run_paired(
                session.workloads, run_configs, range(seeds), "Running the baseline"
            )
    traces = read_traces(session.directory.path, runs)
    by_workload = group_by(runs, lambda run: run.workload)
    return [_validate_workload(w, by_workload[w.name], traces) for w in session.workloads]


def _validate_workload(
    workload: PreparedWorkload, runs: Sequence[Run], traces: Mapping[str, Trace]
) -> WorkloadValidation:
    """Apply the thresholds to the baseline's `runs`, and to the initializations on their draws."""
    marginal_gaps, linear_gaps = [], []
    for draw in (workload.get_draw(run.seed) for run in runs):
        arguments = (draw.spec, draw.split, draw.resolve_references())
        marginal_gaps.append(compute_marginal_gap(*arguments))
        linear_gaps.append(compute_linear_gap(*arguments))
    start_gap = min(marginal_gaps)
    linear_gap = min((gap for gap in linear_gaps if gap is not None), default=None)
    practical, hit_traces = workload.practical, [traces[run.run_id] for run in runs if run.hit]
    update_counts = [
        int(trace.steps[find_settling_index(trace.gaps.sum(1, dtype=float), practical)].max())
        for trace in hit_traces
    ]
    updates = median(update_counts) if update_counts else None
    complaints = [
        f"the {name} is only {gap / practical:.2g} targets off, not {MIN_START_GAP}"
        for name, gap in (("start", start_gap), ("linear start", linear_gap))
        if gap is not None and gap < MIN_START_GAP * practical
    ]
    if updates is not None and updates < MIN_UPDATES:
        complaints.append(f"the baseline needs only {updates:g} updates, not {MIN_UPDATES}")
    if len(hit_traces) < MIN_HIT_RATE * len(runs):
        complaints.append(f"the baseline hits on only {len(hit_traces)} draws of {len(runs)}")
    return WorkloadValidation(
        workload=workload.name,
        passed=not complaints,
        complaints=complaints,
        practical=practical,
        start_gap=start_gap,
        linear_start_gap=linear_gap,
        slowest_node_updates=updates,
        hits=len(hit_traces),
        draws=len(runs),
        median_s=compute_median_cost(run.time_to_practical_s for run in runs),
        median_work=compute_median_cost(run.work_to_practical for run in runs),
    )


def main(
    baseline: str | None = None,
    /,
    *,
    seeds: int | None = None,
    flags: MeasurementFlags = DEFAULT_MEASUREMENT,
    json: JsonFlag = False,
) -> Reply:
    """Test whether the optimizer decides the result on a workload. Exit code 1 if it does not.

    Parameters
    ----------
    baseline
        The recipe that must need many updates, yet reach the target. By default, the tuned Adam.
    seeds
        How many draws. By default, 10.
    """
    validations = worth(baseline=baseline, seeds=seeds, **vars(flags))
    records = [
        {
            "workload": validation.workload,
            "target": f"{validation.practical:g}",
            "gap at the start": format_number(validation.start_gap),
            "at the linear start": format_number(validation.linear_start_gap),
            "updates": format_number(validation.slowest_node_updates, digits=6),
            "hits": f"{validation.hits}/{validation.draws}",
            "median time": format_duration(validation.median_s),
            "median work": format_work(validation.median_work),
            "passes": "yes" if validation.passed else "no",
        }
        for validation in validations
    ]
    lines = [f"{v.workload} fails: {'; '.join(v.complaints)}." for v in validations if not v.passed]
    table = Table.from_records("Workload validation", records)
    data = {"passed": not lines, "workloads": validations}
    return Reply(data, [table, *(lines or ["Every workload passes."])], 1 if lines else 0)
