"""Scores snapshots with the harness's own model and rows, and converts the result to a `Run`."""

import json
from dataclasses import asdict, replace
from functools import cached_property

import numpy as np

from tramlab import TramlabError
from tramlab.toolkit import WeightScorer
from tramlab_missions import CausalQuery, Workload

from ..statistics.runs import evaluate_targets, to_finite_or_none
from ..storage.schema import NodeRun, QueryResult, Run, RunStatus, Trace
from ..system import get_versions
from ..workloads.prepared import PreparedWorkload
from .jobs import CompletedJob, Measurement, Snapshot

# Every sixth snapshot is scored. So is a window after the last one outside each target: there the
# cost to the target is decided, and there the gap is most likely to rise again.
_STRIDE = 6
_WINDOW_SIZE = 6
_MAX_NLL = 1e30  # Replaces infinity, and can still be summed in float32.


class SnapshotScorer:
    """Scores fits to one draw of `workload`. It encodes the rows on first use."""

    def __init__(self, workload: PreparedWorkload) -> None:
        self.workload = workload

    @cached_property
    def _references(self) -> dict[str, float]:
        return self.workload.resolve_references()

    @cached_property
    def weight_scorer(self) -> WeightScorer:
        """The model and the encoded rows."""
        train, val, test = self.workload.split
        return WeightScorer(self.workload.spec, train, test, val, self.workload.scored_nodes)

    def score_snapshots(self, measurement: Measurement, stride: int = _STRIDE) -> Snapshot:
        """Set the `nlls` and `references` of `measurement`, and drop its unscored snapshots.

        Return the snapshot from which the practical target is kept, or for a miss the last.
        """
        snapshots, last_index = measurement.snapshots, len(measurement.snapshots) - 1
        references = np.array(list(self._references.values()))
        nlls: dict[int, np.ndarray] = {}

        def find_first_inside(target: float) -> int:
            outside = (i for i in nlls if _compute_gaps(nlls[i], references).sum() > target)
            return max(outside, default=-1) + 1

        required = {*range(0, last_index, stride), last_index}
        while unscored := required - nlls.keys():
            for index in unscored:
                snapshot = snapshots[index]
                nlls[index] = self.weight_scorer.compute_nlls(
                    snapshot.weights, snapshot.main_effects
                )
            for first in map(find_first_inside, (self.workload.practical, self.workload.tight)):
                required.update(range(first, min(first + _WINDOW_SIZE, last_index)))
        measurement.snapshots = [snapshots[index] for index in sorted(nlls)]
        measurement.nlls = np.array([nlls[index] for index in sorted(nlls)])
        measurement.references = self._references
        return snapshots[min(find_first_inside(self.workload.practical), last_index)]


def _compute_gaps(nlls: np.ndarray, references: np.ndarray) -> np.ndarray:
    return np.maximum(nlls - references, 0)


def build_run(completed: CompletedJob) -> tuple[Run, Trace | None]:
    """Return the record of `completed`, and its trace if the fit returned."""
    run, measurement = _build_unscored_run(completed), completed.measurement
    if measurement.nlls is None:
        return run, None
    workload, snapshots = completed.job.workload, measurement.snapshots
    nlls = measurement.nlls.clip(max=_MAX_NLL)
    references = np.array(list(measurement.references.values()))
    trace = Trace(
        times=np.array([snapshot.time_s for snapshot in snapshots]),
        steps=np.array([snapshot.steps for snapshot in snapshots]),
        nlls=nlls.astype(np.float32),
        gaps=_compute_gaps(nlls, references).astype(np.float32),
        work=np.array([snapshot.work for snapshot in snapshots]),
    )
    results = [measurement.nodes[name] for name in workload.scored_nodes]
    nodes = tuple(
        NodeRun(
            name=name,
            classical=workload.spec[name].classical,
            status=result.status.value,
            final_gap=float(gap),
            seconds=result.seconds,
            epochs=result.epochs,
            steps=result.steps,
            **asdict(result.work),
        )
        for name, result, gap in zip(workload.scored_nodes, results, trace.gaps[-1])
    )
    true_nlls = [workload.true_nll.get(name, np.nan) for name in workload.scored_nodes]
    truth_gap = float((nlls[-1] - true_nlls).sum())
    run = replace(
        run,
        steps=int(trace.steps[-1].sum()),
        total_work=snapshots[-1].work,
        final_gap=float(trace.gaps[-1].sum(dtype=np.float64)),
        signed_gap=float((nlls[-1] - references).sum()),
        truth_gap=None if np.isnan(truth_gap) else truth_gap,
        nodes=nodes,
    )
    if measurement.fault:
        return run, trace
    run = evaluate_targets(run, trace)
    # One update only initializes a network.
    is_untrained = max((node.steps for node in nodes if not node.classical), default=2) <= 1
    start_decides = workload.start_decides or (run.hit and is_untrained)
    return _add_causal_results(replace(run, start_decides=start_decides), completed), trace


def _build_unscored_run(completed: CompletedJob) -> Run:
    job, measurement = completed.job, completed.measurement
    workload, config = job.workload, job.config
    return Run(
        run_id=job.run_id,
        workload=workload.name,
        recipe=config.recipe.text,
        label=config.label,
        contestant=config.name,
        track=config.track,
        role=config.role,
        mode=config.mode,
        batch_size=config.batch_size,
        seed=job.seed,
        status=measurement.fault or RunStatus.MISS,  # Until its targets are evaluated.
        reason=measurement.reason,
        total_s=measurement.total_s,
        cpu_s=measurement.cpu_s,
        waited_s=measurement.waited_s,
        wall_s=completed.wall_s,
        practical=workload.practical,
        tight=workload.tight,
        budget_s=job.budget_s,
        budget_work=job.budget_work,
        threads=job.thread_count,
        worker=completed.worker_index,
        device=config.device,
        hardware=", ".join(filter(None, (completed.hardware, measurement.accelerator))),
        versions=json.dumps(get_versions()),
        fingerprint=workload.fingerprint,
    )


def _add_causal_results(run: Run, completed: CompletedJob) -> Run:
    """Return `run` with its workload's `causal_error` and queries at the final weights."""
    source = completed.job.workload.source
    if source is None or (
        type(source).causal_error is Workload.causal_error
        and type(source).evaluate_causal_queries is Workload.evaluate_causal_queries
    ):
        return run
    draw = completed.job.workload.get_draw(completed.job.seed)
    last = completed.measurement.snapshots[-1]
    flow = SnapshotScorer(draw).weight_scorer.get_flow(last.weights, last.main_effects)
    queries = source.evaluate_causal_queries(flow, draw.split)
    _validate_queries(queries, run.workload)
    results = tuple(map(_to_query_result, queries)) or None
    return replace(run, causal_error=source.causal_error(flow, draw.split), queries=results)


def _validate_queries(queries: object, workload_name: str) -> None:
    """Raise `TramlabError` unless `queries` is a list of `CausalQuery` with distinct names."""
    prefix = f"evaluate_causal_queries() of {workload_name} must return"
    if not (isinstance(queries, list | tuple) and all(isinstance(q, CausalQuery) for q in queries)):
        raise TramlabError(f"{prefix} a list of CausalQuery, got {queries!r}.")
    names = [query.name for query in queries]
    if len(set(names)) < len(names):
        raise TramlabError(f"{prefix} queries with distinct names, got {names!r}.")


def _to_query_result(query: CausalQuery) -> QueryResult:
    grid, truth, estimate = (
        np.asarray(values, float).ravel().tolist()
        for values in (() if query.grid is None else query.grid, query.truth, query.estimate)
    )
    return QueryResult(
        name=query.name,
        kind=query.kind,
        error=to_finite_or_none(query.compute_error()),
        grid=tuple(grid),
        truth=tuple(truth),
        estimate=tuple(map(to_finite_or_none, estimate)),
        x_label=query.x_label,
        y_label=query.y_label,
    )
