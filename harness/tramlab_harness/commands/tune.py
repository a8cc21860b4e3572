"""`tramlab tune`: search a recipe's settings, and compare the winner with the recipe as given."""

from collections.abc import Iterable
from functools import cached_property
from typing import Unpack

lazy import pandas as pd

from . import (
    DEFAULT_MEASUREMENT,
    JsonFlag,
    MeasurementFlags,
    MeasurementOptions,
    MinutesOption,
    Reply,
    StorageOption,
    start_workers,
)
from .compare import Comparison, store_verdict
from .result import build_reply
lazy from ..config import Config, RecipeSource, WorkloadSource
lazy from ..execution.session import create_run_config, open_session
lazy from ..tuning.tuner import tune_recipes


class TuningResult(Comparison):
    """A search's winner against the recipe as it was given. `tune` and `load` return it.

    Parameters
    ----------
    folder
        The result directory.
    merged
        Its runs, its trials and its verdict.
    """

    @property
    def winner(self) -> str:
        """The text of the best trial's recipe. The verdict tells whether its gain is real."""
        return self.details.recipe

    @cached_property
    def trials(self) -> pd.DataFrame:
        """One row for each trial, with the columns of `trials.parquet`."""
        return pd.DataFrame(self._merged.tuning.trials)


def tune(
    recipe: RecipeSource,
    workloads: WorkloadSource | Iterable[WorkloadSource] = (),
    *,
    trials: int = 50,
    seeds: int = 3,
    minutes: float | None = None,
    storage: str | None = None,
    **options: Unpack[MeasurementOptions],
) -> TuningResult:
    """Search the settings of `recipe` with Optuna, and compare the winner with it on new seeds.

    Parameters
    ----------
    recipe
        As for `compare`. A setting that its text spells out stays fixed, unless it is a search
        space. So does a setting that an object changes from its default.
    workloads
        Names, `Workload` objects or classes, or workload tables. By default, the standard suite.
    trials
        The number of settings to try.
    seeds
        The number of seeds for each trial.
    minutes
        The time limit of the final comparison. None is 5.
    storage
        An Optuna storage URL. None is SQLite in the result directory.

    Returns
    -------
    The winner, its verdict and the trials.

    Raises
    ------
    TramlabError
        For an invalid argument, or a `storage` that cannot be opened.
    """
    with start_workers(options) as pool:
        tuning = {"trials": trials, "seeds": seeds}
        arguments = {**tuning, "minutes": minutes, "storage": storage, "workloads": workloads}
        config = Config.from_arguments(
            "tune", [recipe], arguments | options, baseline=recipe, tuning=tuning, seeds=None
        )
        given = create_run_config(config, recipe)
        with open_session("compare", config, pool, [given]) as session:
            (winner,) = tune_recipes(session, [given])
            store_verdict(session, winner, given)
    return TuningResult.reported(session.directory.path)


def main(
    recipe: str,
    /,
    *,
    trials: int = 50,
    seeds: int = 3,
    minutes: MinutesOption = None,
    flags: MeasurementFlags = DEFAULT_MEASUREMENT,
    storage: StorageOption = None,
    json: JsonFlag = False,
) -> Reply:
    """Search a recipe's settings with Optuna, and measure the winner again on new seeds.

    Parameters
    ----------
    recipe
        Settings that you spell out stay fixed, unless as a space such as loguniform(0.001, 0.1).
    trials
        How many settings to try.
    seeds
        Seeds per trial.
    """
    result = tune(
        recipe, trials=trials, seeds=seeds, minutes=minutes, storage=storage, **vars(flags)
    )
    heading = "The winner:"
    if result.winner == result.trials["recipe"][0]:
        heading = "No trial did better than the settings with which the search began:"
    elif result.verdict != "confirmed":
        heading = f"The best trial, which was not shown to beat {recipe}:"
    reply = build_reply(result, result.details)
    return Reply(reply.data | {"winner": result.winner}, [*reply.parts, heading, result.winner])
