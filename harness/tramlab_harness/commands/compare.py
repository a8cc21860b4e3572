"""`tramlab compare`: a verdict on whether a recipe is faster than a baseline."""

from collections.abc import Iterable
from pathlib import Path
from typing import Unpack

from ..report.formatting import Table
from . import (
    DEFAULT_MEASUREMENT,
    VERDICT_EXIT_CODES,
    JsonFlag,
    MeasurementFlags,
    MeasurementOptions,
    MinutesOption,
    Reply,
    start_workers,
)
from .result import MissionResult, build_reply
lazy from ..config import Config, RecipeSource, WorkloadSource
lazy from ..execution.jobs import RunConfig
lazy from ..execution.session import BenchmarkSession, create_run_config, open_session
lazy from ..report.summary import MergedResults
lazy from ..report.tables import tabulate_verdict
lazy from ..statistics.sequential_test import DEFAULT_MINUTES, Decision, StoppingCriteria
lazy from ..statistics.verdict import build_verdict
lazy from ..storage.directory import VERDICT_FILE
lazy from ..storage.schema import ComparisonRole
lazy from ..storage.serialization import write_json
lazy from ..tuning.tuner import tune_recipes


class Comparison(MissionResult):
    """A candidate against a baseline. `compare` and `load` return it.

    Parameters
    ----------
    folder
        The result directory.
    merged
        Its runs and its verdict.

    Attributes
    ----------
    details
        The whole verdict, with the fields of `verdict.json`.
    """

    def __init__(self, folder: Path, merged: MergedResults) -> None:
        super().__init__(folder, merged)
        (self.details,) = merged.verdicts

    @property
    def verdict(self) -> Decision:
        return self.details.verdict

    @property
    def reason(self) -> str:
        """The reason for the verdict."""
        return self.details.reason

    @property
    def speedup(self) -> float | None:
        """The candidate's speedup. After misses it is only a bound, as `details.bound` tells."""
        return self.details.speedup

    def tables(self) -> list[Table]:
        return [tabulate_verdict(self.details)]


def compare(
    recipe: RecipeSource,
    baseline: RecipeSource | None = None,
    workloads: WorkloadSource | Iterable[WorkloadSource] = (),
    *,
    seeds: int | None = None,
    minutes: float | None = None,
    tune: int | None = None,
    **options: Unpack[MeasurementOptions],
) -> Comparison:
    """Test whether `recipe` reaches the target NLL at a lower cost than `baseline`.

    It writes a result directory with a report, from which the same call resumes.

    Parameters
    ----------
    recipe
        Text such as "adam(lr=0.03)", a recipe, or the class of a recipe or a torch optimizer.
    baseline
        A recipe in the same forms. None is Adam, tuned over the standard suite.
    workloads
        Names, `Workload` objects or classes, or workload tables. By default, the standard suite.
    seeds
        A fixed number of pairs on each workload. With None, pairs run until the test decides.
        A call with another number keeps the earlier runs, and uses the sequential test's interval.
    minutes
        The time limit of that sequential test. None is 5. A call with more keeps the earlier runs.
    tune
        First give both sides this many tuning trials, and compare their winners.

    Returns
    -------
    The verdict, with its runs. A recipe that fails in a run is rejected, and does not raise.

    Raises
    ------
    TramlabError
        For an invalid argument, or if both `seeds` and `minutes` are given.
    """
    with start_workers(options) as pool:
        arguments = {"baseline": baseline, "seeds": seeds, "tune": tune, "minutes": minutes}
        tuning = None if tune is None else {"trials": tune}
        config = Config.from_arguments(
            "compare", [recipe], {**arguments, "workloads": workloads, **options}, tuning=tuning
        )
        sides = [
            create_run_config(config, source).with_role(role)
            for source, role in zip((recipe, config.baseline), ComparisonRole)
        ]
        with open_session("compare", config, pool, sides) as session:
            store_verdict(session, *(tune_recipes(session, sides) if tuning else sides))
    return Comparison.reported(session.directory.path)


def store_verdict(session: BenchmarkSession, candidate: RunConfig, baseline: RunConfig) -> None:
    """Compare `candidate` with `baseline` on the session's workloads, and write `verdict.json`."""
    config, runner = session.config, session.runner
    minutes = config.minutes or DEFAULT_MINUTES
    seed_count = config.fixed_seed_count
    is_continued = seed_count != session.directory.manifest.mission.get("seeds")
    criteria = StoppingCriteria(seed_count=seed_count, minutes=minutes, is_continued=is_continued)
    test = runner.run_comparison(session.workloads, candidate, baseline, criteria)
    write_json(session.directory.path / VERDICT_FILE, build_verdict(test, runner.pool.size))


def main(
    recipe: str,
    /,
    *,
    baseline: str | None = None,
    seeds: int | None = None,
    minutes: MinutesOption = None,
    tune: int | None = None,
    flags: MeasurementFlags = DEFAULT_MEASUREMENT,
    json: JsonFlag = False,
) -> Reply:
    """Give a verdict on a recipe. Exit code 0: confirmed; 1: rejected; 3: inconclusive.

    Parameters
    ----------
    recipe
        Such as "adam(lr=0.03)".
    baseline
        By default, Adam as it was tuned over the standard suite.
    seeds
        A fixed number of pairs on each workload. By default, pairs run until the test decides.
    tune
        First give both sides this many trials, and compare their winners.
    """
    result = compare(recipe, baseline, seeds=seeds, minutes=minutes, tune=tune, **vars(flags))
    return build_reply(result, result.details, VERDICT_EXIT_CODES[result.verdict])
