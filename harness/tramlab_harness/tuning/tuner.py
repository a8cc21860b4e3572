"""Optuna studies that minimize a recipe's cost to target. One process asks and tells for each."""

import math
import sqlite3
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

import optuna
from filelock import FileLock
from optuna.storages import RDBStorage
from optuna.trial import BaseTrial, FrozenTrial, TrialState

from tramlab import TramlabError
from tramlab_missions.suites import BASELINE

from ..config import TuningConfig
from ..console import show_progress
from ..execution.jobs import RunConfig
from ..execution.recipes import pack_recipe
from ..execution.runner import JobRunner
from ..execution.session import BenchmarkSession
from ..statistics.runs import compute_tuning_objective, group_by
from ..storage.schema import Run, RunStatus, Track, TrialRecord, TuningRecord, TuningSummary
from ..storage.tables import RunStore, write_tuning_record
from ..system import get_cache_directory
from ..workloads.prepared import PreparedWorkload
from .search_space import RecipeSearchSpace

FIRST_TUNING_SEED = 1_000_000  # Far from the seeds on which a winner is measured again.
_STUDY_FILE = "study.sqlite3"
_PRUNING_FACTOR = 4.0  # A trial that costs this many times the best cannot win.
_BUDGET_MARGIN_S = 0.02  # Keeps jitter from ending a run whose budget is a few milliseconds.
_UNPRUNED_TRIALS = 3  # The median pruner needs completed trials to compare with.
_MIN_RANDOM_TRIALS, _MAX_RANDOM_TRIALS = 3, 10  # Within these, a third of a study is random.
_MIN_TRIALS_FOR_IMPORTANCE = 4
_MAX_NAME_LENGTH = 400  # Databases limit a study's name to 512 characters.


def tune_recipes(session: BenchmarkSession, run_configs: Sequence[RunConfig]) -> list[RunConfig]:
    """Tune each of `run_configs`, record that in the session, and return the winners."""
    tuning, directory = session.config.tuning, session.directory
    assert tuning is not None
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    workloads = [w for w in session.workloads if w.name in tuning.workloads] or session.workloads
    runner = replace(session.runner, store=RunStore(directory.path / "trials"))
    record, winners = TuningRecord(), []
    with _open_storage(session.config.storage, directory.path) as storage:
        for run_config in run_configs:
            name = run_config.name
            study = optuna.create_study(
                storage=storage,
                study_name=f"{name[:_MAX_NAME_LENGTH]} [{directory.manifest.id}]",
                pruner=optuna.pruners.MedianPruner(n_startup_trials=_UNPRUNED_TRIALS),
                load_if_exists=True,
            )
            winners.append(RecipeTuner(study, run_config, workloads, tuning, runner).run_trials())
            record.summaries[name] = _summarize_study(study)
            record.trials.extend(_to_trial_record(name, trial) for trial in study.trials)
    runner.store.compact_tables()
    write_tuning_record(directory.path, record)
    return winners


@contextmanager
def _open_storage(url: str | None, directory: Path) -> Iterator[RDBStorage]:
    """Yield the database at `url`, or by default a SQLite file in `directory`."""
    engine_options = {}
    with ExitStack() as stack:
        if url:  # Two commands that create the tables of a shared database at once would collide.
            with suppress(OSError):  # The cache may be read-only.
                stack.enter_context(FileLock(get_cache_directory() / "storage.lock"))
        else:  # The path stays out of the URL, where "?" and "%" have a meaning.
            path = (directory / _STUDY_FILE).resolve()
            engine_options["creator"] = partial(sqlite3.connect, path, check_same_thread=False)
        try:
            storage = RDBStorage(url or f"sqlite:///{_STUDY_FILE}", engine_options)
        except Exception as error:  # The URL may hold a password, so it is not quoted.
            message = f"Cannot open the Optuna storage: {type(error).__name__}."
            raise TramlabError(message) from error
    try:
        yield storage
    finally:
        storage.remove_session()
        storage.engine.dispose()


def _list_trials(study: optuna.Study, *states: TrialState) -> list[FrozenTrial]:
    return study.get_trials(deepcopy=False, states=states)


@dataclass
class RecipeTuner:
    """Searches the settings of one recipe in `study`."""

    study: optuna.Study
    run_config: RunConfig
    workloads: Sequence[PreparedWorkload]
    tuning: TuningConfig
    runner: JobRunner

    def __post_init__(self) -> None:
        source = self.run_config.recipe.source
        # The default baseline spells out its settings, but the user has not asked to keep them.
        self._space = RecipeSearchSpace(source, keeps_explicit_settings=source != BASELINE)

    def run_trials(self) -> RunConfig:
        """Run the remaining trials, and return the winner. Trial 0 is the recipe as given."""
        if not self.study.trials:
            self.study.enqueue_trial(self._space.get_initial_params())
        probe = optuna.create_study().ask()
        self._space.suggest_recipe(probe)
        trial_count = self.tuning.trials if probe.params else 1
        first = len(_list_trials(self.study, TrialState.COMPLETE, TrialState.PRUNED))
        with show_progress(f"Tuning {self.run_config.name[:50]}", trial_count, first) as advance:
            for number in range(first, trial_count):
                self._evaluate_trial(self._ask_trial(number, trial_count))
                advance()
        return self._configure_trial(self.study.best_trial, "tuned")

    def _configure_trial(self, trial: BaseTrial, track: Track) -> RunConfig:
        if trial.number == 0:  # The given settings compete even outside the search space.
            recipe = self._space.suggest_initial_recipe(trial)
        else:
            recipe = self._space.suggest_recipe(trial)
        packed = pack_recipe(recipe, self.run_config.plugin_files)
        return replace(self.run_config, recipe=packed, track=track)

    def _ask_trial(self, number: int, trial_count: int) -> optuna.Trial:
        """Return the trial that a crash left running, or else a new one."""
        random_count = min(_MAX_RANDOM_TRIALS, max(_MIN_RANDOM_TRIALS, trial_count // 3))
        # Seeded by the trial, so that a resumed study does not repeat its first suggestions.
        self.study.sampler = optuna.samplers.TPESampler(seed=number, n_startup_trials=random_count)
        if running := _list_trials(self.study, TrialState.RUNNING):
            return optuna.Trial(self.study, running[0]._trial_id)
        return self.study.ask()

    def _evaluate_trial(self, trial: optuna.Trial) -> None:
        """Run `trial` seed by seed, and tell the study its objective or that it is pruned."""
        run_config = self._configure_trial(trial, "trial")
        trial.set_user_attr("recipe", run_config.recipe.text)
        runs: list[Run] = []
        for step in range(self.tuning.seeds):
            is_last = step == self.tuning.seeds - 1
            runs += self._run_seed(run_config, FIRST_TUNING_SEED + step, step == 0 and not is_last)
            supported = [run for run in runs if run.status is not RunStatus.UNSUPPORTED] or runs
            objective = compute_tuning_objective(supported)
            trial.set_user_attr("fit_seconds", sum(r.total_s or r.budget_s for r in supported))
            with warnings.catch_warnings(action="ignore"):  # A resumed trial repeats its steps.
                trial.report(objective, step)
            if not is_last and self._should_prune(trial, objective):
                self.study.tell(trial, state=TrialState.PRUNED)
                return
        groups = group_by(supported, lambda run: run.workload)
        costs = {name: median(run.cost for run in group) for name, group in groups.items()}
        trial.set_user_attr("times", costs)
        self.study.tell(trial, objective)

    def _run_seed(self, run_config: RunConfig, seed: int, is_screening: bool) -> list[Run]:
        """Run every workload. With `is_screening`, a run stops at 4 times the best cost so far."""
        budgets = {}
        if is_screening and _list_trials(self.study, TrialState.COMPLETE):
            for name, cost in self.study.best_trial.user_attrs["times"].items():
                budgets[name] = round(_PRUNING_FACTOR * cost + _BUDGET_MARGIN_S, 3)
        blocks = [
            [self.runner.create_job(w, run_config, seed, budgets.get(w.name, math.inf))]
            for w in self.workloads
        ]
        return self.runner.run_blocks(blocks, same_hardware=True)

    def _should_prune(self, trial: optuna.Trial, objective: float) -> bool:
        if not _list_trials(self.study, TrialState.COMPLETE):
            return False
        return objective > self.study.best_value + math.log(_PRUNING_FACTOR) or trial.should_prune()


def _summarize_study(study: optuna.Study) -> TuningSummary:
    importance: dict[str, float] = {}
    completed_count = len(_list_trials(study, TrialState.COMPLETE))
    if completed_count >= _MIN_TRIALS_FOR_IMPORTANCE and study.trials[-1].params:
        with warnings.catch_warnings(action="ignore"):
            evaluator = optuna.importance.PedAnovaImportanceEvaluator()
            importance = optuna.importance.get_param_importances(study, evaluator=evaluator)
    return TuningSummary(
        winner=study.best_trial.user_attrs["recipe"],
        trials=len(study.trials),
        pruned=len(_list_trials(study, TrialState.PRUNED)),
        cost_s=sum(trial.user_attrs["fit_seconds"] for trial in study.trials),
        importance={name: float(value) for name, value in importance.items()},
    )


def _to_trial_record(name: str, trial: FrozenTrial) -> TrialRecord:
    return TrialRecord(
        label=name,
        trial=trial.number,
        state=trial.state.name.lower(),
        objective_s=math.exp(trial.intermediate_values[max(trial.intermediate_values)]),
        recipe=trial.user_attrs["recipe"],
    )
