"""`tramlab run`: measure every recipe of a mission on every workload and seed."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Unpack

lazy import torch

lazy from tramlab import TramlabError

from . import (
    DEFAULT_EXECUTION,
    ExecutionFlags,
    JsonFlag,
    MeasurementOptions,
    MetricOption,
    Reply,
    StorageOption,
    start_workers,
)
from .result import MissionResult, build_reply
lazy from ..config import (
    Config,
    FilePath,
    FusionConfig,
    RecipeSource,
    WorkloadSource,
    format_python_call,
    to_list,
)
lazy from ..execution.jobs import RunConfig
lazy from ..execution.recipes import pack_recipe
lazy from ..execution.session import create_run_config, open_session
lazy from ..statistics.studies import SEQUENTIAL_MODE
lazy from ..tuning.tuner import tune_recipes
lazy from .field import FieldResult, run_field


def run(
    mission: FilePath | None = None,
    *,
    recipes: RecipeSource | Iterable[RecipeSource] = (),
    baseline: RecipeSource | None = None,
    workloads: WorkloadSource | Iterable[WorkloadSource] = (),
    seeds: int | None = None,
    storage: str | None = None,
    **options: Unpack[MeasurementOptions],
) -> MissionResult | FieldResult:
    """Measure recipes on workloads, rank them, and write a result directory with a report.

    The same call resumes from that directory.

    Parameters
    ----------
    mission
        A built-in mission's name, or a TOML file. With neither this nor `recipes`, "quick".
    recipes
        Instead of a mission: the recipes to measure, each in a form that `compare` takes.
    baseline
        The recipe that speedups refer to. None is Adam, tuned over the standard suite.
    workloads
        Names, `Workload` objects or classes, or workload tables. By default, the standard suite.
    seeds
        The number of runs of each recipe on each workload. None is 5.
    storage
        An Optuna URL, for a mission that tunes. None is SQLite in the result directory.

    Returns
    -------
    A `FieldResult` for a mission with `study = "field"`, and otherwise a `MissionResult`.

    Raises
    ------
    TramlabError
        For an invalid argument or mission, or if `mission` is combined with its own keys.
    """
    with start_workers(options) as pool:
        recipes, workloads = to_list(recipes), to_list(workloads)
        limits = map(options.get, ("data", "dag", "budget_s", "budget_work"))
        arguments = {"storage": storage, **options}
        if not recipes + workloads and all(value is None for value in (baseline, seeds, *limits)):
            config = Config.from_file("run", mission or "quick", arguments)
        elif mission is None:
            arguments |= {"baseline": baseline, "seeds": seeds, "workloads": workloads}
            command = format_python_call("run")  # The command line takes only files.
            config = Config.from_arguments("run", recipes, arguments, reproduce_command=command)
        else:
            raise TramlabError(
                f"mission={mission!r} names its own recipes, workloads and limits. "
                "Give one or the other."
            )
        if config.study == "field":
            return run_field(config, pool)
        is_fusion = config.study == "fusion"
        run_configs = _list_fusion_modes(config.fusion) if is_fusion else _list_recipes(config)
        with open_session("run", config, pool, run_configs) as session:
            if config.tuning:
                run_configs += tune_recipes(session, run_configs)
            audited = [] if config.study else run_configs  # A study ranks no recipe.
            session.runner.run_paired(
                session.workloads, run_configs, range(config.seeds), "Running", audited
            )
    return MissionResult.reported(session.directory.path)


def _list_recipes(config: Config) -> list[RunConfig]:
    """Return the baseline, then the other recipes. Equal recipes run once, however spelled."""
    baseline = create_run_config(config, config.baseline)
    by_digest: dict[str, RunConfig] = {}
    for source in config.recipes:
        run_config = create_run_config(config, source)
        by_digest.setdefault(run_config.recipe.digest, run_config)
    run_configs = [by_digest.pop(baseline.recipe.digest, baseline), *by_digest.values()]
    names = [run_config.name for run_config in run_configs]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise TramlabError(f"Two different recipes are called {duplicates[0]}. Rename one class.")
    return run_configs


def _list_fusion_modes(fusion: FusionConfig) -> list[RunConfig]:
    """Return each way to schedule the same epochs, at each batch size."""

    def configure_mode(mode: str, size: int, fuse: bool | str) -> RunConfig:
        recipe = pack_recipe(f"adam(epochs={fusion.epochs}, batch_size={size}, fuse={fuse!r})")
        return RunConfig(f"{mode}, batch {size}", recipe, mode=mode, batch_size=size)

    run_configs = []
    for size in fusion.batch_sizes:
        run_configs += [
            configure_mode(SEQUENTIAL_MODE, size, fuse=False),
            configure_mode("fused", size, fuse=True),
            configure_mode("auto", size, fuse="auto"),
            replace(configure_mode("two threads", size, fuse=False), node_threads=2),
        ]
        if torch.cuda.is_available():
            run_configs.append(replace(configure_mode("CUDA fused", size, True), device="cuda"))
    return run_configs


def main(
    mission: str = "quick",
    /,
    *,
    metric: MetricOption = None,
    flags: ExecutionFlags = DEFAULT_EXECUTION,
    storage: StorageOption = None,
    json: JsonFlag = False,
) -> Reply:
    """Measure recipes on workloads, and write a leaderboard, Parquet files and a report.

    Parameters
    ----------
    mission
        A built-in mission's name, or a TOML file.
    """
    return build_reply(run(mission, metric=metric, storage=storage, **vars(flags)))
