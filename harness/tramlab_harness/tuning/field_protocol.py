"""The protocol of a field: tune each member's learning rate, eliminate the worst, run the rest."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tramlab import MinibatchOptimizer, Recipe
from tramlab_missions import suites

from ..execution.jobs import RunConfig
from ..execution.recipes import pack_recipe
from ..execution.session import BenchmarkSession
from ..provenance import compute_digest
from ..statistics.leaderboard import compare_entries
from ..statistics.runs import compute_geometric_mean, compute_tuning_objective, group_by
from ..storage.field_table import BASELINE_NAME, EliminationStage, FieldEntry, FieldWorkload
from ..storage.schema import ComparisonRole, Run, Track
from .search_space import find_fixed_settings
from .tuner import FIRST_TUNING_SEED

# Every member gets these from the baseline, so that only the update rules differ.
_LOOP_SETTINGS = ("batch_size", "epochs", "schedule", "average", "freeze_patience", "min_delta")
_INITIAL_RATES = (0.03, 0.003, 0.3)
_RATE_EXPANSION = 10
_TUNING_BUDGET_FRACTION = 0.5  # The gap that remains at that point ranks the rates too.
_MAX_TUNED_GAP = 1.5  # In targets, for a member whose best trial has no hit.
# After one draw of 10 workloads, this is over three standard errors below the baseline.
_MIN_FIRST_DRAW_SPEEDUP, _REFERENCE_WORKLOAD_COUNT = 0.7, 10


def find_best_rate(objectives: Mapping[float, float]) -> float:
    """Return the rate with the lowest of `objectives`; among equals, the first that was tried."""
    return min(objectives, key=objectives.__getitem__)


def propose_rate(objectives: Mapping[float, float]) -> float:
    """Return the next rate to try, given the `objectives` by rate. The search is deterministic.

    It expands the range while the best rate is at an end, and else bisects the wider gap beside it.
    """
    if len(objectives) < len(_INITIAL_RATES):
        return _INITIAL_RATES[len(objectives)]
    rates, best = sorted(objectives), find_best_rate(objectives)
    if best == rates[0]:
        rate = best / _RATE_EXPANSION
    elif best == rates[-1]:
        rate = best * _RATE_EXPANSION
    else:
        index = rates.index(best)
        neighbour = max(
            (rates[index - 1], rates[index + 1]),
            key=lambda rate: (round(abs(math.log10(rate / best)), 1), -objectives[rate]),
        )
        rate = math.sqrt(best * neighbour)
    return float(f"{rate:.3g}")


@dataclass(eq=False)
class FieldMember:
    """The state of one recipe, `run_config`, during the protocol."""

    run_config: RunConfig
    trials: dict[float, list[Run]] = field(default_factory=dict)  # By learning rate.
    runs: list[Run] = field(default_factory=list)
    dropped_after: EliminationStage | None = None

    def __post_init__(self) -> None:
        source = self.run_config.recipe.source
        self._recipe = Recipe.parse(source)
        self.has_tunable_rate = False
        if isinstance(self._recipe, MinibatchOptimizer):
            fixed, baseline = find_fixed_settings(source), Recipe.parse(suites.BASELINE)
            loop = {
                name: getattr(baseline, name) for name in _LOOP_SETTINGS if (name,) not in fixed
            }
            self._recipe = replace(self._recipe, **loop)
            self.has_tunable_rate = ("lr",) not in fixed

    @property
    def objectives(self) -> dict[float, float]:
        """The tuning objective of each rate that was tried."""
        return {rate: compute_tuning_objective(runs) for rate, runs in self.trials.items()}

    @property
    def best_rate(self) -> float | None:
        """None if no rate was tried."""
        return find_best_rate(self.objectives) if self.trials else None

    def configure_run(self, rate: float | None = None, track: Track = "tuned") -> RunConfig:
        """Return the member's config at the learning `rate`: by default the best, or its own."""
        recipe, rate = self._recipe, rate or self.best_rate
        if rate is not None and isinstance(recipe, MinibatchOptimizer):
            recipe = replace(recipe, lr=rate)
        packed = pack_recipe(recipe, self.run_config.plugin_files)
        # The digest of `run_config` also covers the member's own source files.
        packed = replace(packed, digest=packed.digest + self.run_config.recipe.digest)
        return replace(self.run_config, recipe=packed, track=track)

    def to_entry(self) -> FieldEntry:
        """Return the member's results so far."""
        runs = self.runs or self.trials.get(self.best_rate or 0, [])
        faults = (f"{run.status}: {run.reason}" for run in runs if not run.finished)
        return FieldEntry(
            name=self.run_config.name,
            recipe=self.configure_run().recipe.text,
            lr=self.best_rate,
            dropped_after=self.dropped_after,
            fault=next(faults, ""),
            work=_group_work(self.runs),
        )


def _group_work(runs: Sequence[Run]) -> dict[str, list[int | None]]:
    groups = group_by(runs, lambda run: run.workload)
    return {name: [run.work_to_practical for run in group] for name, group in groups.items()}


def build_baseline_entry(runs: Sequence[Run]) -> FieldEntry:
    """Return the table entry for the baseline's `runs`, which are in the order of their draws."""
    return FieldEntry(name=BASELINE_NAME, recipe=suites.BASELINE, work=_group_work(runs))


class FieldProtocol:
    """The stages of the protocol. Each takes all members at once, to keep the workers busy."""

    def __init__(self, session: BenchmarkSession) -> None:
        self._config, self._runner = session.config, session.runner
        self._workloads = session.workloads
        baseline = pack_recipe(suites.BASELINE)
        self.baseline = RunConfig(BASELINE_NAME, baseline, role=ComparisonRole.BASELINE)

    def describe_workloads(self) -> dict[str, FieldWorkload]:
        """Return what the table stores of each workload. One with both networks counts as "ci"."""
        descriptions = {}
        for workload in self._workloads:
            edges = {*workload.spec[name].parents.values() for name in workload.scored_nodes}
            kind = next((edge for edge in ("ci", "cs") if edge in edges), "classical")
            descriptions[workload.name] = FieldWorkload(kind=kind, budget_work=workload.budget_work)
        return descriptions

    def compute_fingerprint(self) -> str:
        """Return a digest of all in the workloads and the baseline that affects work to target."""
        workloads = [
            (w.name, w.fingerprint, w.scored_nodes, w.practical, w.budget_work)
            for w in self._workloads
        ]
        return compute_digest(suites.VERSION, suites.BASELINE, workloads)

    def tune_rates(self, members: Sequence[FieldMember]) -> None:
        """Run the tuning trials of `members`, and eliminate those that stay far from the target."""
        tuning = self._config.tuning
        assert tuning is not None
        workloads = [w for w in self._workloads if w.name in tuning.workloads] or self._workloads
        members = [member for member in members if member.has_tunable_rate]
        for trial in range(tuning.trials if members else 0):
            rates = [propose_rate(member.objectives) for member in members]
            configs = [member.configure_run(rate, "trial") for member, rate in zip(members, rates)]
            blocks = [
                [self._runner.create_job(w, config, seed, _TUNING_BUDGET_FRACTION * w.budget_work)]
                for seed in range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + tuning.seeds)
                for w in workloads
                for config in configs
            ]
            title = f"Tuning rates, trial {trial + 1} of {tuning.trials}"
            runs = self._runner.run_blocks(blocks, title)
            for index, (member, rate) in enumerate(zip(members, rates)):
                member.trials[rate] = runs[index :: len(members)]
        for member in members:
            if _is_far_from_target(member.trials[find_best_rate(member.objectives)]):
                member.dropped_after = "tuning"

    def run_draw(self, members: Sequence[FieldMember], seed: int) -> None:
        """Run the `members` that are not eliminated on draw `seed` of every workload."""
        members = [member for member in members if member.dropped_after is None]
        configs = [member.configure_run() for member in members]
        blocks = [[self._runner.create_job(w, c, seed)] for w in self._workloads for c in configs]
        title = f"Draw {seed + 1} of {self._config.seeds}" if members else ""
        runs = self._runner.run_blocks(blocks, title)
        for index, member in enumerate(members):
            member.runs += runs[index :: len(members)]

    def run_first_draw_paired(self, member: FieldMember) -> list[Run]:
        """Run draw 0 of `member` beside the baseline, and return the runs of both."""
        candidate = replace(member.configure_run(), role=ComparisonRole.CANDIDATE)
        sides, title = [candidate, self.baseline], "Draw 1, beside the baseline"
        runs = self._runner.run_paired(self._workloads, sides, [0], title, audited=[candidate])
        member.runs += [run for run in runs if run.role == ComparisonRole.CANDIDATE]
        return runs

    def run_remaining_draws(self, members: Sequence[FieldMember], baseline: FieldEntry) -> None:
        """Eliminate the `members` far behind `baseline` after draw 0, and finish the others."""
        workloads = self.describe_workloads()
        exponent = math.sqrt(_REFERENCE_WORKLOAD_COUNT / len(workloads))
        for member in (member for member in members if member.dropped_after is None):
            speedup = compare_entries(member.to_entry(), baseline, workloads).speedup or 0
            if speedup < _MIN_FIRST_DRAW_SPEEDUP**exponent:
                member.dropped_after = "first draw"
        for seed in range(1, self._config.seeds):
            self.run_draw(members, seed)


def _is_far_from_target(runs: Sequence[Run]) -> bool:
    if any(run.hit for run in runs):
        return False
    gaps = [max(run.final_gap or 0, run.practical) / run.practical for run in runs if run.finished]
    return not gaps or compute_geometric_mean(gaps) > _MAX_TUNED_GAP
