"""The stored records. Their field names are the Parquet columns and the JSON keys.

A column that a file lacks is read as null, so a new optional field needs no migration.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

import numpy as np

lazy from tramlab_missions.queries import QueryKind

from ..config import Metric

FORMAT_VERSION = 2  # Of a result directory.
NOT_STORED = frozendict(stored=False)  # As a field's metadata: leave it out of JSON and Parquet.

# Whether a recipe ran as given, with its tuned settings, or as a trial of tuning.
type Track = Literal["default", "tuned", "trial"]
# A dataclass evaluates its annotations, which would import torch. An alias defers that.
type _LazyQueryKind = QueryKind


class RunStatus(StrEnum):
    """How a run ended."""

    HIT = "hit"
    MISS = "miss"
    DIVERGED = "diverged"
    UNSUPPORTED = "unsupported"
    ERROR = "error"
    TIMEOUT = "timeout"
    INVALID = "invalid"


class ComparisonRole(StrEnum):
    """The side of a comparison that a recipe is on."""

    CANDIDATE = "candidate"
    BASELINE = "baseline"


@dataclass(frozen=True, eq=False)
class Trace:
    """A run's learning curves: one entry for each scored snapshot of its weights."""

    times: np.ndarray  # (snapshot_count,)
    steps: np.ndarray  # (snapshot_count, node_count), as are `nlls` and `gaps`.
    nlls: np.ndarray
    gaps: np.ndarray
    work: np.ndarray | None = None  # (snapshot_count,), if the file has that column.

    def get_costs(self, metric: Metric) -> np.ndarray:
        """Return the cumulative time or work at each snapshot."""
        return self.work if metric == "work" and self.work is not None else self.times


@dataclass(frozen=True, kw_only=True)
class NodeRun:
    """One node's result and counters in a run."""

    name: str
    classical: bool
    status: str
    final_gap: float
    seconds: float
    epochs: int
    steps: int
    forward_rows: int
    backward_rows: int
    curvature_rows: int
    validation_rows: int
    declared_rows: int | None = None


@dataclass(frozen=True, kw_only=True)
class QueryResult:
    """A workload's `CausalQuery` at the final weights of a run. None is a non-finite value."""

    name: str
    kind: _LazyQueryKind
    error: float | None
    grid: tuple[float, ...] = ()  # Empty for a scalar, which has one truth and one estimate.
    truth: tuple[float, ...] = ()
    estimate: tuple[float | None, ...] = ()
    x_label: str = ""
    y_label: str = ""


@dataclass(frozen=True, kw_only=True)
class Run:
    """One recipe on one workload with one seed: a row of `runs.parquet`.

    A value that was not reached or not measured is None.
    """

    run_id: str
    workload: str
    recipe: str
    label: str  # Unique within a directory. It is for display, and is never parsed.
    contestant: str  # The label without the track.
    track: Track = "default"
    role: str | None = None  # A `ComparisonRole`, for the two sides of a comparison.
    mode: str | None = None  # In the fusion study, how the nodes were scheduled.
    batch_size: int | None = None  # In the fusion study.
    seed: int

    status: RunStatus
    reason: str = ""
    time_to_practical_s: float | None = None
    time_to_tight_s: float | None = None
    work_to_practical: int | None = None
    work_to_tight: int | None = None
    first_touch_s: float | None = None  # When the gap first fell within the practical target.
    total_s: float | None = None
    cpu_s: float | None = None
    total_work: int | None = None
    waited_s: float | None = None  # In the run queue. The other times exclude it.
    wall_s: float | None = None  # Including the harness's overhead.
    steps: int | None = None
    steps_to_practical: int | None = None
    final_gap: float | None = None
    signed_gap: float | None = None  # Negative if the fit ended below the references.
    truth_gap: float | None = None  # The final NLL minus that of the true model.
    start_decides: bool | None = None  # Whether the target is met with no network trained.
    causal_error: float | None = None
    queries: tuple[QueryResult, ...] | None = None
    last_node: str | None = None
    nodes: tuple[NodeRun, ...] = ()

    practical: float
    tight: float
    budget_s: float
    budget_work: float | None = None  # Set only on the work metric.
    threads: int = 1
    worker: int = 0
    device: str = "cpu"
    hardware: str
    versions: str
    fingerprint: str
    format_version: int = FORMAT_VERSION

    directory_index: int = field(default=0, metadata=NOT_STORED)  # Among merged directories.

    @property
    def hit(self) -> bool:
        """Whether the practical target was reached within the budget, and kept."""
        return self.status is RunStatus.HIT

    @property
    def finished(self) -> bool:
        """Whether the fit returned without a fault, as a hit or a miss."""
        return self.status in (RunStatus.HIT, RunStatus.MISS)

    @property
    def metric(self) -> Metric:
        """The metric in which the run was budgeted and evaluated."""
        return "time" if self.budget_work is None else "work"

    @property
    def budget(self) -> float:
        """The budget in the run's metric."""
        return self.budget_work or self.budget_s

    @property
    def cost(self) -> float:
        """The cost to the practical target in the run's metric, or without a hit the budget."""
        return self.get_cost_to_practical(self.metric) or self.budget

    def get_cost_to_practical(self, metric: Metric) -> float | None:
        """Return the time or work to the practical target, or None if it was not reached."""
        return self.work_to_practical if metric == "work" else self.time_to_practical_s

    def get_cost_to_tight(self, metric: Metric) -> float | None:
        """Return the time or work to the tight target, or None if it was not reached."""
        return self.work_to_tight if metric == "work" else self.time_to_tight_s


@dataclass(frozen=True, kw_only=True)
class TuningSummary:
    """The outcome of tuning one recipe: a value of `tuning.json`."""

    winner: str
    trials: int
    pruned: int
    cost_s: float  # Spent in fits.
    importance: dict[str, float]  # By setting. The values sum to 1.


@dataclass(frozen=True, kw_only=True)
class TrialRecord:
    """One tuning trial: a row of `trials.parquet`."""

    label: str  # The key of its `TuningSummary`.
    trial: int
    state: str  # "complete" or "pruned".
    objective_s: float  # In work, on the work metric.
    recipe: str


@dataclass(frozen=True)
class TuningRecord:
    """All tuning results of a directory."""

    summaries: dict[str, TuningSummary] = field(default_factory=dict)  # By recipe name.
    trials: list[TrialRecord] = field(default_factory=list)
