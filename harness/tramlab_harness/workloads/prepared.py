"""A workload that is ready to run: its rows, references, targets and budgets."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tramlab import CausalFlowDAG, FitWarning, Spec, TramlabError
from tramlab_missions import Split, Workload
from tramlab_missions.suites import SuiteWorkload
from tramlab_plugins import Auto

from ..config import WorkloadConfig
from ..provenance import compute_digest
from .references import References, compute_fingerprint, compute_linear_gap, load_references
from .sources import build_workload

# A target lies above the noise of the references. Otherwise, chance would decide a hit.
_PRACTICAL_OVER_NOISE = 3
_PRACTICAL_OVER_SPREAD = 2
_TIGHT_OVER_NOISE = 1.25
_PRACTICAL_OVER_TIGHT = 5
# A smaller gap does not affect a model's answers.
_MIN_FLEXIBLE_TARGET = 0.01
_MIN_CLASSICAL_TARGET = 0.005

# A derived time budget is about 1,000 Adam epochs.
_SECONDS_PER_ROW_AND_NODE = 1.5e-4
_OVERHEAD_IN_ROWS = 1000
_NODES_PER_SHIFT_NETWORK = 8
_MIN_BUDGET_S = 2.0
# A derived work budget is 500 full-batch gradients.
_WORK_PER_ROW_AND_NODE = 1500


@dataclass(frozen=True, kw_only=True, eq=False)
class PreparedWorkload:
    """One draw of a workload's rows, with all that is needed to evaluate a fit to them."""

    name: str
    spec: Spec
    scored_nodes: list[str]  # The nodes that are fitted and scored, in the order of `spec`.
    draw: int = 0
    split: Split = field(repr=False)
    references: dict[str, float]  # By node. That of a classical node may be absent.
    true_nll: dict[str, float] = field(default_factory=dict)  # By node, where it is known.
    practical: float
    tight: float
    budget_s: float
    has_explicit_budget_s: bool = False  # Whether the mission set it, and not the workload.
    has_measured_budget_s: bool = False  # Whether each machine measures it again, as for a suite.
    budget_work: float
    start_decides: bool = False  # Whether `linear_start` alone meets the practical target.
    fingerprint: str  # The same for all draws.
    source: Workload | None = field(default=None, repr=False)  # Never sent to a worker.
    _cached_draw: dict[int, PreparedWorkload] = field(default_factory=dict, init=False, repr=False)

    @property
    def identity(self) -> tuple[object, ...]:
        """All that a result depends on, besides the draw."""
        limits = (self.practical, self.tight, self.budget_s, self.budget_work)
        return self.name, self.fingerprint, self.scored_nodes, self.references, *limits

    def get_draw(self, draw: int) -> PreparedWorkload:
        """Return this workload with the rows of `draw`, and without `source`."""
        if self.source is None:  # It is one draw already.
            return self
        workload = self._cached_draw.get(draw) or self._create_draw(self.source, draw)
        self._cached_draw.clear()  # The runs of one draw are consecutive, so one entry is enough.
        self._cached_draw[draw] = workload
        return workload

    def _create_draw(self, source: Workload, draw: int) -> PreparedWorkload:
        if draw == self.draw:
            return replace(self, source=None)
        split = source.split(draw)
        if self.split.test is not None and not self.split.test.equals(split.test):
            raise TramlabError(
                f"The references of {self.name} hold only for one set of test rows, "
                f"and its draw {draw} has others. Make split() return the same for every draw."
            )
        flexible = {n: nll for n, nll in self.references.items() if not self.spec[n].classical}
        return replace(self, draw=draw, split=split, references=flexible, source=None)

    def resolve_references(self) -> dict[str, float]:
        """Return each scored node's reference NLL. A missing one is the optimum on this draw."""
        references = dict(self.references)
        if missing := [name for name in self.scored_nodes if name not in references]:
            with warnings.catch_warnings(action="ignore", category=FitWarning):
                result = CausalFlowDAG(self.spec).fit(self.split.train, None, Auto(), nodes=missing)
            references |= {name: node.nll for name, node in result.items()}
        return {name: references[name] for name in self.scored_nodes}


def prepare_workload(name: str, workload: Workload | None = None) -> PreparedWorkload:
    """Return draw 0 of `workload`, by default the one registered as `name`, with its references.

    Targets and budgets that the workload leaves open are derived.
    """
    workload = workload or build_workload(WorkloadConfig(name=name))
    spec, split, listed_nodes = workload.spec(), workload.split(), workload.raced()
    if not listed_nodes or not set(listed_nodes) <= spec.keys():
        raise TramlabError(f"raced() of {name} must list some of its nodes, got {listed_nodes!r}.")
    scored_nodes = [node for node in spec if node in listed_nodes]
    true_nll, linear_gap, has_measured_budget_s = {}, None, False
    if isinstance(workload, SuiteWorkload):
        frozen = workload.frozen
        references = References(
            fingerprint=compute_fingerprint(spec, split),
            references=dict(frozen.references),
            noise=frozen.reference_spread,
        )
        true_nll = dict(frozen.true_nll)
        budgets = (workload.budget_s, workload.budget_work)
        has_measured_budget_s = budgets == (frozen.budget_s, frozen.budget_work)
    else:
        references = load_references(name, workload, split)
        scored_references = {node: references.references[node] for node in scored_nodes}
        linear_gap = compute_linear_gap(spec, split, scored_references)
    practical, tight = _derive_targets(workload, references)
    row_count = len(split.train)
    return PreparedWorkload(
        name=name,
        spec=spec,
        scored_nodes=scored_nodes,
        split=split,
        references=references.references,
        true_nll=true_nll,
        practical=practical,
        tight=tight,
        budget_s=workload.budget_s or _derive_budget_s(spec, row_count),
        has_measured_budget_s=has_measured_budget_s,
        budget_work=workload.budget_work or _WORK_PER_ROW_AND_NODE * row_count * len(scored_nodes),
        start_decides=linear_gap is not None and linear_gap <= practical,
        # Stored fingerprints include this text.
        fingerprint=compute_digest(references.fingerprint, "a draw for each seed"),
        source=workload,
    )


def prepare_workloads(
    configs: Sequence[WorkloadConfig], base_directory: Path = Path()
) -> list[PreparedWorkload]:
    """Prepare the workload of each of `configs`, whose paths are relative to `base_directory`."""
    labels = [config.label for config in configs]
    if duplicates := [label for label in labels if labels.count(label) > 1]:
        raise TramlabError(
            f"Two workloads are called {duplicates[0]!r}. Remove one, or give it another name."
        )
    workloads = [build_workload(config, base_directory) for config in configs]
    return [
        replace(prepare_workload(label, workload), has_explicit_budget_s=bool(config.budget_s))
        for label, config, workload in zip(labels, configs, workloads)
    ]


def _derive_targets(workload: Workload, references: References) -> tuple[float, float]:
    """Return the practical and the tight target: the workload's own, or else from the noise."""
    noise, spread = references.noise, references.spread
    min_practical = _MIN_FLEXIBLE_TARGET if noise else _MIN_CLASSICAL_TARGET
    min_tight = _round_up(_TIGHT_OVER_NOISE * max(noise, spread))
    noise_bound = max(_PRACTICAL_OVER_NOISE * noise, _PRACTICAL_OVER_SPREAD * spread)
    practical = workload.practical or max(min_practical, _round_up(noise_bound))
    tight = workload.tight or min(practical, max(practical / _PRACTICAL_OVER_TIGHT, min_tight))
    return practical, tight


def _round_up(value: float) -> float:
    """Round to two significant digits, after adding the 5% that rounding can remove."""
    return float(f"{value * 1.05:.2g}")


def _derive_budget_s(spec: Spec, row_count: int) -> float:
    network_count = sum(list(node.parents.values()).count("cs") for node in spec.values())
    node_count = len(spec) + _NODES_PER_SHIFT_NETWORK * network_count
    budget_s = node_count * (row_count + _OVERHEAD_IN_ROWS) * _SECONDS_PER_ROW_AND_NODE
    return round(max(_MIN_BUDGET_S, budget_s), 1)
