"""The control flow of a research mission. All state is in the ledger, so it can always resume."""

import ast
import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from time import monotonic

from tramlab import Recipe, TramlabError, plugins
from tramlab.toolkit import suggest_name, write_atomically

from ..console import log_message
from ..execution.jobs import RunConfig
from ..execution.pool import WorkerPool
from ..execution.recipes import PackedRecipe, pack_recipe
from ..execution.runner import JobRunner
from ..execution.session import hash_conditions
from ..provenance import ModuleSnapshot, PluginFile, compute_digest, read_local_modules
from ..statistics.speedup import ALPHA
from ..storage.directory import Manifest, ResultDirectory, open_directory
from ..storage.serialization import to_jsonable
from ..workloads.prepared import prepare_workloads
from . import InvalidProposalError, JsonObject, Proposal
from .brief import BriefBuilder
from .evaluator import CandidateEvaluator
from .ledger import (
    ClosingComparison,
    Experiment,
    ExperimentOutcome,
    Ledger,
    MissionEnd,
    RunExcerpt,
    SegmentStart,
)
from .mission import ResearchMission

_CHANGED_CONDITIONS_MESSAGE = (
    "The workloads, targets, code or machine changed since this mission began, so its results "
    "would not be comparable. Add --new-segment to measure the champion again and continue, or "
    "choose another --out."
)
_CLOSING_DRAW_OFFSET = 100_000  # Above the draw of any confirmation.
# Time is reserved for one more confirmation and the closing comparison.
_RESERVE_FACTOR = 2.2  # Times the duration of the longest experiment.
_MAX_RESERVE_FRACTION = 1 / 3  # Of `max_minutes`.
_PARSE_ERRORS = (SyntaxError, ValueError, RecursionError)


@contextlib.contextmanager
def open_research_session(
    mission: ResearchMission, pool: WorkerPool, new_segment: bool = False
) -> Iterator[ResearchSession]:
    """Start or resume `mission` in its result directory, and finish any interrupted experiment.

    If the code, the data or the machine changed, this raises `TramlabError` unless `new_segment`.
    """
    assert mission.out is not None  # `from_file` sets it.
    start_time = monotonic()
    manifest = Manifest(
        mission=to_jsonable({"kind": "research", **mission.to_stored()}),
        code=_hash_mission_conditions(mission, pool),
        command=mission.reproduce_command,
        baseline=mission.champion,
    )
    code_change_error = None if new_segment else _CHANGED_CONDITIONS_MESSAGE
    with open_directory(Path(mission.out), manifest, code_change_error) as directory:
        session = ResearchSession(mission, pool, directory, start_time)
        try:
            session.resume_mission()
            yield session
        finally:
            with contextlib.suppress(OSError):
                session.ledger.export_table()


def _hash_mission_conditions(mission: ResearchMission, pool: WorkerPool) -> str:
    """Return `hash_conditions` of the starting champion and all workloads, as they are now."""
    champion = pack_recipe(mission.champion, mission.plugin_files)
    workloads = prepare_workloads([*mission.workloads, *mission.held_out], mission.base_directory)
    return hash_conditions(mission, pool, workloads, [champion])


class ResearchSession:
    """A research mission whose `directory` this process locked at the monotonic `start_time`."""

    def __init__(
        self,
        mission: ResearchMission,
        pool: WorkerPool,
        directory: ResultDirectory,
        start_time: float,
    ) -> None:
        self.mission = mission
        self.directory = directory
        self.ledger = Ledger(directory.path)
        self._pool = pool
        self._start_time = start_time - self.ledger.elapsed_s  # Includes the time before a resume.
        self._evaluator = CandidateEvaluator(
            mission,
            JobRunner(pool, directory.store, mission),
            prepare_workloads(mission.workloads, mission.base_directory),
            prepare_workloads(mission.held_out, mission.base_directory),
        )
        self._brief_builder = BriefBuilder(self._evaluator, self.ledger)

    @property
    def elapsed_s(self) -> float:
        """The time spent in the loop, summed over resumes."""
        return monotonic() - self._start_time

    @property
    def champion(self) -> RunConfig:
        """The last confirmed recipe, or else the starting champion."""
        if champions := self.ledger.champions:
            return self._configure_run(champions[-1])
        return self._configure_run(Proposal("", self.mission.champion))

    def resume_mission(self) -> None:
        """Start a segment if the directory's runs have none, and run any undecided experiment."""
        manifest, segments = self.directory.manifest, self.ledger.segments
        if not segments or (manifest.follows and segments[-1].manifest != manifest.id):
            self._start_segment()
        for experiment in [e for e in self.ledger.experiments if e.verdict is None]:
            self._run_experiment(experiment)

    def build_brief(self) -> JsonObject:
        """Return the proposer's input for the current state of the mission."""
        return self._brief_builder.build_brief(self.champion, self.elapsed_s)

    def find_exhausted_budget(self, reserve_s: float = 0) -> str | None:
        """Return a phrase that names an exhausted budget, or None. `reserve_s` counts as spent."""
        if len(self.ledger.experiments) >= self.mission.max_experiments:
            return "the budget of experiments is spent"
        if self.elapsed_s + reserve_s >= 60 * self.mission.max_minutes:
            return "the budget of time is spent"
        return None

    def run_loop(self) -> None:
        """Run the proposer's experiments until a stop condition holds, and close the mission."""
        classes, name = plugins().get_classes("proposers"), self.mission.proposer
        if name not in classes:
            raise TramlabError(f"There is no proposer {name!r}. {suggest_name(name, classes)}")
        proposer = classes[name](self.mission, self.mission.base_directory)
        while not (reason := self._find_stop_reason()):
            try:
                proposal = proposer.propose(self.build_brief())
            except InvalidProposalError as error:
                outcome = ExperimentOutcome(stage="proposal", verdict="rejected", reason=str(error))
                self._record_proposal(Proposal("", ""), outcome)
                continue
            if proposal is None:
                reason = "the proposer has no more to propose"
                break
            self.submit_proposal(proposal)
        self.close_mission(reason)

    def submit_from_outside(self, proposal: Proposal) -> Experiment:
        """Submit `proposal` within the budgets, or return the result of its interrupted submission.

        The caller clears the ledger's submission once it has the verdict.
        """
        proposal, interrupted = self._attach_modules(proposal), self.ledger.find_submission()
        identity = (_hash_proposal(proposal), proposal.screen_only)
        if interrupted and (interrupted.key, interrupted.screen_only) == identity:
            return interrupted.redact_held_out()
        if reason := self.find_exhausted_budget():
            raise TramlabError(
                f"This mission is over: {reason}. "
                "Raise max_experiments or max_minutes in the mission file to continue."
            )
        self.ledger.mark_submission()
        return self.submit_proposal(proposal)

    def submit_proposal(self, proposal: Proposal) -> Experiment:
        """Record `proposal`, run it unless it is a repeat, and return what its proposer may see."""
        self._validate_conditions()
        proposal = self._attach_modules(proposal)
        # An experiment that failed in an earlier segment may be retried.
        previous = [*self.ledger.champions, *self.ledger.segment_experiments]
        starting_champion = self._attach_modules(Proposal("", self.mission.champion))
        repeat = _detect_repeat(proposal, previous, starting_champion)
        experiment = self._record_proposal(proposal, repeat)
        if repeat is None:
            experiment = self._run_experiment(experiment).redact_held_out()
        verdict = f"{experiment.verdict} ({experiment.reason})"
        log_message(f"{experiment.experiment}. {experiment.recipe}: {verdict}")
        self.ledger.export_table()
        return experiment

    def close_mission(self, reason: str) -> None:
        """Record that the mission ended for `reason`, unless that is already its last event.

        The confirmed speedups have a selection bias, so their total is measured on new seeds.
        """
        if self.ledger.has_ended:
            return
        event = MissionEnd(reason=reason, champion=self.champion.recipe.text, total={})
        if self.ledger.champions:
            event.total["workloads"] = self._run_closing_comparison(held_out=False)
            event.total["held_out"] = self._run_closing_comparison(held_out=True)
        self._record_event("ended", event)

    def _record_event(self, event_type: str, *records: object) -> None:
        self.ledger.append(event_type, self.elapsed_s, *records)

    def _attach_modules(self, proposal: Proposal) -> Proposal:
        """Return `proposal` with the current source of its local modules, unless it has them."""
        if proposal.module_sources:
            return proposal
        directory = self.mission.base_directory
        sources = read_local_modules(proposal.recipe, proposal.plugin_source, directory)
        return replace(proposal, module_sources=sources)

    def _configure_run(self, proposal: Proposal | Experiment) -> RunConfig:
        """Return the config of `proposal`. Only its runs parse its recipe and load its sources."""
        recipe, plugin_source = proposal.recipe, proposal.plugin_source
        plugin_files = self.mission.plugin_files
        if sources := {name: text.encode() for name, text in proposal.module_sources.items()}:
            plugin_files += (ModuleSnapshot(Path("modules"), sources),)
        if plugin_source is not None:
            directory = self.directory.path / "plugins" / compute_digest(plugin_source)
            path = (directory / "proposed.py").resolve()
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, plugin_source.encode())
            plugin_files += (PluginFile(path, {path.name: plugin_source.encode()}),)
        return RunConfig(recipe, PackedRecipe(recipe), plugin_files)

    def _validate_conditions(self) -> None:
        """Raise `TramlabError` if the code, the data or the machine differs from the manifest's."""
        if _hash_mission_conditions(self.mission, self._pool) != self.directory.manifest.code:
            raise TramlabError(_CHANGED_CONDITIONS_MESSAGE)

    def _start_segment(self) -> None:
        """Measure the champion's noise and profile, and record them in a `began` event."""
        champion = self.champion
        runs = self._evaluator.measure_champion(champion)
        if run := next((run for run in runs if not run.finished), None):
            raise TramlabError(
                f"The champion has status {run.status} on {run.workload}: {run.reason}"
            )
        event = SegmentStart(
            champion=champion.recipe.text,
            first_experiment=len(self.ledger.experiments) + 1,
            manifest=self.directory.manifest.id,
            driven_by=self.mission.driven_by,
            noise=self._evaluator.measure_noise(champion),
            profile=self._evaluator.compute_profile(runs),
        )
        self._record_event("began", event)

    def _find_stop_reason(self) -> str | None:
        """Return why the loop must stop, or None. It is `patience` or an exhausted budget."""
        experiments, champions = self.ledger.experiments, self.ledger.champions
        last_confirmed = champions[-1].experiment if champions else 0
        last_reset = max(last_confirmed, self.ledger.segments[-1].first_experiment - 1)
        if len(experiments) - last_reset >= self.mission.patience:
            return f"there was no confirmation in {self.mission.patience} experiments"
        longest_s = max((e.elapsed_s - e.proposed_s for e in experiments), default=0)
        max_reserve_s = _MAX_RESERVE_FRACTION * (60 * self.mission.max_minutes)
        return self.find_exhausted_budget(min(_RESERVE_FACTOR * longest_s, max_reserve_s))

    def _record_proposal(self, proposal: Proposal, outcome: ExperimentOutcome | None) -> Experiment:
        """Record a `proposed` event, and return the new experiment.

        With an `outcome`, it is decided without a run, and has no key that a repeat could match.
        """
        header = {
            "experiment": len(self.ledger.experiments) + 1,
            "champion": self.champion.recipe.text,
            "proposed_s": self.elapsed_s,
            "key": None if outcome else _hash_proposal(proposal),
        }
        self._record_event("proposed", header, proposal, outcome or {})
        return self.ledger.experiments[-1]

    def _run_experiment(self, experiment: Experiment) -> Experiment:
        """Screen `experiment`, confirm it if it passes, and return it with its recorded verdict."""
        number, champion = experiment.experiment, self.champion
        candidate = self._configure_run(experiment)
        outcome = self._evaluator.screen_candidate(candidate, champion, number)
        if outcome.verdict is None and experiment.screen_only:
            reason = f"only screened, at {outcome.screen_speedup:.2f}x"
            outcome = replace(outcome, verdict="inconclusive", reason=reason)
        elif outcome.verdict is None:
            draw, alpha = self._allocate_confirmation(experiment)
            outcome = self._evaluator.confirm_candidate(candidate, champion, outcome, draw, alpha)
        self._validate_conditions()
        self._record_event("decided", {"experiment": number}, outcome)
        return self.ledger.experiments[number - 1]

    def _allocate_confirmation(self, experiment: Experiment) -> tuple[int, float]:
        """Return the draw and the significance level for the confirmation of `experiment`.

        Both are recorded before any run, so that a resume after a crash is not a second test.
        """
        if experiment.draw and experiment.alpha:
            return experiment.draw, experiment.alpha
        draw = 1 + sum(other.draw is not None for other in self.ledger.experiments)
        # The fractions 1/2, 1/6, 1/12, ... sum to 1, which bounds the family-wise error rate.
        alpha = self.mission.acceptance.alpha / (draw * (draw + 1))
        allocation = {"experiment": experiment.experiment, "draw": draw, "alpha": alpha}
        self._record_event("confirming", allocation)
        return draw, alpha

    def _run_closing_comparison(self, held_out: bool) -> ClosingComparison:
        """Compare the champion with the starting one, on the main or the `held_out` workloads."""
        starting_champion = self._configure_run(Proposal("", self.mission.champion))
        draw = _CLOSING_DRAW_OFFSET + len(self.ledger.champions)
        verdict, runs = self._evaluator.run_comparison(
            self.champion, starting_champion, draw, ALPHA, held_out=held_out
        )
        excerpts = [RunExcerpt.from_run(run, "closing") for run in runs]
        return ClosingComparison(**vars(verdict), runs=excerpts)


def _detect_repeat(
    proposal: Proposal, previous: Iterable[Experiment], starting_champion: Proposal
) -> ExperimentOutcome | None:
    """Return a "repeat" outcome if `proposal` equals one of `previous` or `starting_champion`."""
    numbers_by_key: dict[str | None, int] = {_hash_proposal(starting_champion): 0}
    for experiment in previous:
        # A recipe that passed with `screen_only` may be proposed again for its confirmation.
        awaits_confirmation = experiment.screen_only and experiment.verdict == "inconclusive"
        if proposal.screen_only or not awaits_confirmation:
            numbers_by_key[experiment.key] = experiment.experiment
    number = numbers_by_key.get(_hash_proposal(proposal))
    if number is None:
        return None
    original = f"experiment {number}" if number else "the starting champion"
    reason = f"the same as {original}"
    return ExperimentOutcome(stage="proposal", verdict="repeat", reason=reason, repeat_of=number)


def _hash_proposal(proposal: Proposal) -> str:
    """Hash the recipe and the sources of `proposal`, ignoring notation, layout and comments."""
    recipe, plugin_source = _normalize_source(proposal.recipe), proposal.plugin_source
    with contextlib.suppress(*_PARSE_ERRORS):
        # Parsing a dotted name would import a module of the proposer's choice into this process.
        if not any(isinstance(node, ast.Attribute) for node in ast.walk(ast.parse(recipe))):
            recipe = str(Recipe.parse(recipe))
    key = compute_digest(recipe, plugin_source and _normalize_source(plugin_source))
    modules = {name: _normalize_source(text) for name, text in proposal.module_sources.items()}
    return compute_digest(key, modules) if modules else key


def _normalize_source(source: str) -> str:
    """Return Python `source` in canonical layout without comments, or as is if it is invalid."""
    try:
        return ast.unparse(ast.parse(source.strip()))
    except _PARSE_ERRORS:
        return source
