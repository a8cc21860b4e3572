"""Builds the brief, a proposer's only input, with its diagnostics of each node.

The brief never names the held-out workloads. The field names of the diagnostics are its keys.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from statistics import median
from time import process_time
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from tramlab import (
    Batch,
    CausalFlowDAG,
    Curvature,
    NodeInfo,
    Optimizer,
    Problem,
    Status,
    Stepper,
    plugins,
)
from tramlab_plugins import Cosine, EigenAdam

from ..execution.jobs import RunConfig
from ..report.formatting import get_summary_line
from ..statistics.leaderboard import rank_field
from ..statistics.runs import compute_median_cost, compute_tuning_objective, group_by
from ..storage.field_table import read_field_table
from ..storage.schema import NodeRun, Run, Trace
from ..storage.serialization import to_jsonable
from ..storage.tables import read_traces
from ..workloads.prepared import PreparedWorkload
from ..workloads.references import fit_quietly
from . import JsonObject
from .evaluator import CandidateEvaluator
from .ledger import Ledger
from .summary import rank_experiments

_GOAL = (
    "Reach the practical target at a lower cost than the champion, measured by `metric` "
    "and in the geometric mean over the workloads, without missing it more often."
)
_ATTEMPT_KEYS = (
    *("experiment", "hypothesis", "recipe", "predicted_speedup", "verdict", "reason", "stage"),
    *("screen_speedup", "speedup", "objective", "nodes", "notes", "screen_only"),
)
_FIELD_LEADER_COUNT = 5
_CURVE_POINT_COUNT = 10
_NLL_TOLERANCE = 0.002
# It is overfitting if less than this fraction of a training gain appears on the scoring rows.
_MIN_GENERALIZING_FRACTION = 0.25
_PROBE_BATCH_SIZE = 512
_TIMED_GRADIENT_COUNT = 15
_POWER_ITERATION_COUNT = 20  # The largest eigenvalue is then accurate to a few percent.
_MIN_RELATIVE_CURVATURE = 1e-8  # Of the largest diagonal entry. Less indicates a dead unit.
_REFINEMENT_STEP_COUNT = 150
_REFINEMENT_LR = 0.02

type LimitingFactor = Literal["optimization", "overfitting", "the model"]


@dataclass(frozen=True)
class Conditioning:
    """The spectrum of the Gauss-Newton matrix near the optimum. It is usually singular."""

    largest_eigenvalue: float
    largest_over_mean: float
    largest_over_mean_if_scaled: float  # With a unit diagonal, as after Adam's preconditioning.


@dataclass(frozen=True)
class NodeProbe:
    """Measurements of a node after a fit by `auto`, and after refinement on all training rows."""

    info: NodeInfo
    conditioning: Conditioning
    gradient_s: float  # On one batch of `_PROBE_BATCH_SIZE` rows.
    best_nll: float  # On the scoring rows, before or after the refinement.
    refinement_training_gain: float  # The decrease in NLL.
    refinement_scoring_gain: float


@dataclass(frozen=True)
class CurvePoint:
    """A node's step count and gap at one snapshot. `seconds` is that of the whole fit."""

    steps: int
    seconds: float
    gap: float


@dataclass(frozen=True, kw_only=True)
class NodeTiming:
    """The champion's time and counters on one node."""

    seconds: float
    steps: int
    epochs: int
    gradient_s: float  # As in `NodeProbe`: of this node alone, and independent of the recipe.
    rows_by_pass: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class NodeDiagnostics:
    """The structure of one node of a workload, and the champion's performance on it."""

    kind: str  # "classical", "ci" or "cs", as in the arguments of `mix`.
    outcome: str
    terms: list[str]
    has_convex_form: bool
    weights: int
    rows: int
    conditioning: Conditioning
    learning_curve: list[CurvePoint]
    time: NodeTiming
    limit: LimitingFactor


@dataclass(frozen=True)
class BriefBuilder:
    """Builds the briefs of one mission. Each workload's nodes are probed only once."""

    evaluator: CandidateEvaluator
    ledger: Ledger

    def build_brief(self, champion: RunConfig, elapsed_s: float) -> JsonObject:
        """Return the brief as JSON data, `elapsed_s` into a mission with the current `champion`."""
        mission = self.evaluator.mission
        experiments = [experiment.redact_held_out() for experiment in self.ledger.experiments]
        runs, segment = self.evaluator.measure_champion(champion), self.ledger.segments[-1]
        by_workload = group_by(runs, lambda run: run.workload)
        optimizers = plugins().get_classes("optimizers")
        brief = {
            "goal": _GOAL,
            "metric": mission.metric,
            "workloads": list(by_workload),
            "targets": {name: group[0].practical for name, group in by_workload.items()},
            "acceptance": mission.acceptance.model_dump(),
            "champion": champion.recipe.text,
            "champion_objective": compute_tuning_objective(runs),
            "champion_seconds": {
                name: median(run.time_to_practical_s or run.budget_s for run in group)
                for name, group in by_workload.items()
            },
            "champion_work": {
                name: compute_median_cost(run.work_to_practical for run in group)
                for name, group in by_workload.items()
            },
            "noise": {estimate.workload: estimate.log_ratio_sd for estimate in segment.noise},
            "profile": self.evaluator.compute_profile(runs),
            "nodes": self._diagnose_nodes(runs),
            "field": list_field_leaders(),
            "methods": {name: get_summary_line(cls) for name, cls in optimizers.items()},
            "optimizers": list(optimizers),
            "schedulers": list(plugins().get_classes("schedulers")),
            "leaderboard": rank_experiments(experiments),
            "attempts": [
                {key: getattr(experiment, key) for key in _ATTEMPT_KEYS}
                for experiment in experiments
            ],
            "segment_began_at": segment.first_experiment,
            "experiments_left": mission.max_experiments - len(experiments),
            "seconds_left": 60 * mission.max_minutes - elapsed_s,
        }
        return to_jsonable(brief)

    @cached_property
    def _probes(self) -> dict[str, dict[str, NodeProbe]]:
        return {workload.name: _probe_nodes(workload) for workload in self.evaluator.workloads}

    def _diagnose_nodes(self, runs: Sequence[Run]) -> dict[str, dict[str, NodeDiagnostics]]:
        """Return the diagnostics by workload and node, from the finished `runs` with seed 0."""
        runs = [run for run in runs if run.seed == 0 and run.finished]
        traces = read_traces(self.evaluator.runner.store.directory, runs)
        return {
            run.workload: {
                node.name: _diagnose_node(
                    node, index, traces[run.run_id], self._probes[run.workload][node.name]
                )
                for index, node in enumerate(run.nodes)
            }
            for run in runs
        }


@cache
def list_field_leaders() -> JsonObject:
    """Return, by kind of node, the five members of the shipped field that need the least work.

    `auto` is excluded, since it would be a trivial proposal.
    """
    table = read_field_table()
    standings = [s for s in rank_field(table) if not s.dropped_after and s.name != "auto"]
    leaders = {}
    for kind in dict.fromkeys(workload.kind for workload in table.courses.values()):
        ranked = sorted(standings, key=lambda standing: -standing.by_kind[kind])
        leaders[kind] = [
            {"name": standing.name, "recipe": standing.recipe, "speedup": standing.by_kind[kind]}
            for standing in ranked[:_FIELD_LEADER_COUNT]
        ]
    return leaders


def _diagnose_node(node: NodeRun, index: int, trace: Trace, probe: NodeProbe) -> NodeDiagnostics:
    """Combine the `probe` of `node` with its learning curve, which is column `index` of `trace`."""
    positions = np.linspace(0, len(trace.times) - 1, _CURVE_POINT_COUNT)
    snapshots = np.unique(positions.round().astype(int))
    columns = (trace.steps[snapshots, index], trace.times[snapshots], trace.gaps[snapshots, index])
    timing = NodeTiming(
        seconds=node.seconds,
        steps=node.steps,
        epochs=node.epochs,
        gradient_s=probe.gradient_s,
        rows_by_pass={
            "forward": node.forward_rows,
            "backward": node.backward_rows,
            "curvature": node.curvature_rows,
            "validation": node.validation_rows,
        },
    )
    return NodeDiagnostics(
        kind=probe.info.family,
        outcome=probe.info.kind,
        terms=list(map(str, probe.info.terms)),
        has_convex_form=probe.info.has_convex_form,
        weights=probe.info.size,
        rows=probe.info.rows,
        conditioning=probe.conditioning,
        learning_curve=list(map(CurvePoint, *(column.tolist() for column in columns))),
        time=timing,
        limit=find_limiting_factor(trace.nlls[:, index], probe),
    )


def find_limiting_factor(nlls: np.ndarray, probe: NodeProbe) -> LimitingFactor:
    """Return what prevents a lower final NLL on the node of `probe`.

    `nlls` has the champion's NLL on the scoring rows at each snapshot.
    """
    final_nll, min_nll = nlls[-1], nlls.min()
    if final_nll > min_nll + _NLL_TOLERANCE and final_nll - min_nll > min_nll - probe.best_nll:
        return "overfitting"
    if final_nll > probe.best_nll + _NLL_TOLERANCE:
        return "optimization"
    if probe.refinement_training_gain < _NLL_TOLERANCE:
        return "the model"
    min_scoring_gain = _MIN_GENERALIZING_FRACTION * probe.refinement_training_gain
    return "overfitting" if probe.refinement_scoring_gain < min_scoring_gain else "optimization"


def _probe_nodes(workload: PreparedWorkload) -> dict[str, NodeProbe]:
    """Fit the scored nodes of `workload` on its first draw, and return their probes by name.

    A classical node is scored on the training rows, and is not refined.
    """
    (train, val, test), nodes = workload.split, workload.scored_nodes
    flow, prober = CausalFlowDAG(workload.spec), _ProbingOptimizer()
    flexible = [name for name in nodes if not workload.spec[name].classical]
    with fit_quietly():
        flow.fit(train, val, nodes=nodes)
        refined = fitted = flow.fit(train, val, prober, nodes=nodes)
        scoring_nlls = {name: node.nll for name, node in fitted.items()}
        refined_nlls = dict(scoring_nlls)
        if flexible:
            scoring_nlls |= flow.nll(test, flexible)
            epochs = math.ceil(_REFINEMENT_STEP_COUNT * _PROBE_BATCH_SIZE / len(train))
            optimizer = EigenAdam(lr=_REFINEMENT_LR, epochs=epochs, schedule=Cosine())
            refined = flow.fit(train, None, optimizer, nodes=flexible)
            refined_nlls |= flow.nll(test, flexible)
    return {
        name: NodeProbe(
            *prober.measurements[name],
            best_nll=min(scoring_nlls[name], refined_nlls[name]),
            refinement_training_gain=node.nll - refined.get(name, node).nll,
            refinement_scoring_gain=scoring_nlls[name] - refined_nlls[name],
        )
        for name, node in fitted.items()
    }


@dataclass(frozen=True, kw_only=True)
class _ProbingOptimizer(Optimizer):
    """Records each node's info, conditioning and seconds per gradient. It updates no weight."""

    needs_autograd: ClassVar[bool] = False

    measurements: dict[str, tuple[NodeInfo, Conditioning, float]] = field(default_factory=dict)

    def start(self, problem: Problem) -> Stepper:
        permutation = torch.randperm(problem.train.rows, generator=problem.generator)
        batch = problem.train.take(permutation[:_PROBE_BATCH_SIZE])
        times_s = []
        for _ in range(_TIMED_GRADIENT_COUNT):
            start_time = process_time()
            problem.gradient(batch)
            times_s.append(process_time() - start_time)
        (node,) = problem.nodes
        conditioning = estimate_conditioning(problem.curvature(batch), problem.generator)
        self.measurements[node.name] = (node, conditioning, median(times_s))
        return _StalledStepper(problem)


class _StalledStepper(Stepper):
    def step(self, batch: Batch) -> Status:
        return Status.STALLED


def estimate_conditioning(curvature: Curvature, generator: torch.Generator) -> Conditioning:
    """Return the conditioning of `curvature` without its dead units.

    Only matrix-vector products are used, since the matrix may be too large to form.
    """
    diagonal = curvature.diagonal()
    is_active = diagonal > _MIN_RELATIVE_CURVATURE * diagonal.max()
    scales = torch.where(is_active, diagonal.rsqrt(), 0)
    initial = torch.randn(diagonal.shape, generator=generator, dtype=diagonal.dtype)
    largest = _run_power_iteration(curvature.times, initial)
    scaled = _run_power_iteration(lambda vector: scales * curvature.times(scales * vector), initial)
    return Conditioning(largest, largest / diagonal[is_active].mean().item(), scaled)


def _run_power_iteration(matvec: Callable[[Tensor], Tensor], vector: Tensor) -> float:
    """Return the largest eigenvalue of the linear operator `matvec`, starting from `vector`."""
    for _ in range(_POWER_ITERATION_COUNT):
        vector = matvec(vector / vector.norm())
    return vector.norm().item()
