"""What is sent to a worker, and what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from tramlab import NodeResult
from tramlab.toolkit import MainEffects

from ..provenance import PluginFile, compute_digest
from ..storage.schema import ComparisonRole, RunStatus, Track
from ..workloads.prepared import PreparedWorkload
from .recipes import PackedRecipe

# A budget stops a fit only after an update. The timeout allows for a long one.
_TIMEOUT_FACTOR = 1.5
_TIMEOUT_MARGIN_S = 2
_SEEDS_PER_STREAM = 2**31  # More than any mission uses.


@dataclass(frozen=True)
class RunConfig:
    """A recipe, and how it is run. A field that `Run` also has means the same there."""

    name: str
    recipe: PackedRecipe = field(repr=False)
    plugin_files: tuple[PluginFile, ...] = field(default=(), repr=False)
    track: Track = "default"
    role: ComparisonRole | None = None
    mode: str | None = None
    batch_size: int | None = None
    device: str = "cpu"
    torch_threads: int = 1
    node_threads: int = 1  # The nodes are split over this many Python threads.
    slowdown: float = 1.0  # Busy-wait until the fit takes this many times as long.
    seed_stream: int = 0  # Another stream has other initial weights and batches on the same rows.

    @property
    def label(self) -> str:
        """The name with the track."""
        return f"tuned {self.name}" if self.track == "tuned" else self.name

    @property
    def identity(self) -> tuple[object, ...]:
        """All that a result depends on."""
        sources = [file.sources for file in self.plugin_files]
        return repr(self), self.recipe.text, self.recipe.digest, sources

    def with_role(self, role: ComparisonRole) -> RunConfig:
        """Return a copy that is named after `role`, as one side of a comparison."""
        return replace(self, name=role.value, role=role, track="default")


@dataclass(frozen=True, eq=False)
class Job:
    """A run that has not been executed yet."""

    workload: PreparedWorkload
    config: RunConfig
    seed: int  # Selects the draw.
    budget_s: float
    memory_gb: float
    budget_work: float | None = None  # Set only on the work metric.
    is_audited: bool = False  # Whether to run it twice, to detect state that outlives a run.

    @property
    def fit_seed(self) -> int:
        """The seed of the initial weights and the batches."""
        return self.seed + _SEEDS_PER_STREAM * self.config.seed_stream

    @property
    def thread_count(self) -> int:
        """The number of cores that the run may use."""
        return self.config.torch_threads * self.config.node_threads

    @property
    def run_id(self) -> str:
        """A digest that is equal for jobs which measure the same thing."""
        budgets = (self.budget_s, self.budget_work)
        return compute_digest(self.workload.identity, self.config.identity, self.seed, budgets)

    @property
    def timeout_s(self) -> float:
        """The time after which a fit that ignores its budget is killed."""
        return _TIMEOUT_FACTOR * self.budget_s + _TIMEOUT_MARGIN_S

    def to_portable(self) -> Job:
        """Return a copy with the rows of its draw, and without the user's objects."""
        config = replace(self.config, recipe=replace(self.config.recipe, source=None))
        return replace(self, workload=self.workload.get_draw(self.seed), config=config)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The weights that a user would get by stopping a fit at `time_s`."""

    time_s: float
    work: int
    steps: list[int]  # By scored node.
    weights: np.ndarray  # Of the scored nodes, concatenated.
    main_effects: Mapping[str, MainEffects] = field(default_factory=dict)  # By node.


@dataclass
class Measurement:
    """A worker's raw result. Without a `fault`, the targets later decide on hit or miss."""

    fault: RunStatus | None = None
    reason: str = ""
    total_s: float | None = None
    cpu_s: float | None = None
    paused_s: float = 0.0  # Spent on snapshots, and excluded from `total_s`.
    waited_s: float = 0.0  # Spent in the run queue, and excluded from `total_s`.
    snapshots: list[Snapshot] = field(default_factory=list)
    nodes: dict[str, NodeResult] = field(default_factory=dict)
    nlls: np.ndarray | None = None  # (snapshot_count, node_count), as the harness scores them.
    references: dict[str, float] = field(default_factory=dict)  # Of the draw, by scored node.
    imported_modules: list[str] = field(default_factory=list)  # Those that the run added.
    accelerator: str = ""

    def mark_invalid(self, reason: str) -> None:
        """Record that the measurement cannot be trusted, for `reason`."""
        self.fault, self.reason = RunStatus.INVALID, reason


@dataclass(frozen=True)
class CompletedJob:
    """A job with its measurement, and the worker that executed it."""

    job: Job
    measurement: Measurement
    worker_index: int
    hardware: str
    wall_s: float  # From its submission.
