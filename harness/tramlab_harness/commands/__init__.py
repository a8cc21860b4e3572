"""One module for each command, with its Python call, its result type and its `main` for the CLI.

This module has the options and the reply that they share. A command that measures starts its
workers first, and must not import torch before that: the workers import theirs meanwhile.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

from cyclopts import Parameter
lazy import pandas as pd

lazy from tramlab import Spec, TramlabError, plugins
lazy from tramlab.toolkit import suggest_name

from ..report.formatting import Table
lazy from ..config import FilePath, Metric, to_list
lazy from ..execution.cluster import connect_to_cluster
lazy from ..execution.pool import WorkerPool

VERDICT_EXIT_CODES = frozendict(confirmed=0, rejected=1, repeat=1, inconclusive=3)

# A `TypedDict` evaluates its annotations, which would import torch. An alias is evaluated on use.
type DataSource = FilePath | pd.DataFrame
type DagSource = FilePath | Spec


@dataclass
class Reply:
    """A command's result: `data` for --json, `parts` for the terminal, and its exit code."""

    data: Any  # It may hold dataclasses and paths.
    parts: Sequence[str | Table]
    exit_code: int = 0


class ExecutionOptions(TypedDict, total=False):
    """Where a call runs and writes.

    Parameters
    ----------
    out : default None
        The result directory. None selects one under `out/` that is named after the arguments.
    plugins : default ()
        Plugin files to load.
    workers : default 1
        The number of runs that execute at once on this machine.
    cluster : default None
        The address of a Dask scheduler, whose workers are then used instead.
    """

    out: FilePath | None
    plugins: FilePath | Iterable[FilePath]
    workers: int
    cluster: str | None


class MeasurementOptions(ExecutionOptions, total=False):
    """The user's own data, the metric and the budgets of a call.

    Parameters
    ----------
    data : default None
        A data file or a DataFrame, as one more workload. It needs `dag`.
    dag : default None
        A DAG file, or a mapping from name to node.
    decimal : default "."
        The decimal mark of the file `data`.
    metric : default "time"
        The cost in which runs are budgeted and compared: "time" or "work".
    budget_s : default None
        The seconds allowed per run. None is each workload's own budget.
    budget_work : default None
        The work allowed per run, on the work metric. None is each workload's own budget.
    """

    data: DataSource | None
    dag: DagSource | None
    decimal: Literal[".", ","]
    metric: Metric | None
    budget_s: float | None
    budget_work: float | None


def start_workers(options: Mapping[str, Any], option_type: Any = MeasurementOptions) -> WorkerPool:
    """Return the pool that a call's `options` select, after checking their names."""
    names = option_type.__optional_keys__
    for name in options.keys() - names:
        raise TramlabError(f"There is no option {name!r}. {suggest_name(name, sorted(names))}")
    if options.get("cluster") is not None:
        return connect_to_cluster(options["cluster"])
    return WorkerPool.start_local(options.get("workers", 1))


def load_plugin_files(paths: FilePath | Iterable[FilePath]) -> None:
    """Register the plugin files at `paths` in this process."""
    for path in to_list(paths):
        plugins().load_file(path)


Flag = Annotated[bool, Parameter(negative=())]
JsonFlag = Annotated[Flag, Parameter(help="Print the result alone, as JSON.")]
PluginPaths = Annotated[
    tuple[Path, ...], Parameter(negative=(), help="A plugin file to load. May be repeated.")
]
MetricOption = Annotated[
    Literal["time", "work"] | None, Parameter(help="The cost that decides. By default, time.")
]
MinutesOption = Annotated[
    float | None, Parameter(help="The time limit of the comparison. By default, 5.")
]
StorageOption = Annotated[
    str | None, Parameter(help="An Optuna storage URL. By default, SQLite in the result directory.")
]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ExecutionFlags:
    """`ExecutionOptions` on the command line."""

    out: Path | None = None
    "The result directory. By default, one under out/."
    workers: int = 1
    "How many runs execute at once on this machine. Leave a core free for the steadiest times."
    cluster: str | None = None
    "The address of a Dask scheduler to run on instead."
    plugins: Annotated[PluginPaths, Parameter(name="--plugin")] = ()


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class MeasurementFlags(ExecutionFlags):
    """The workloads and `MeasurementOptions` on the command line."""

    workloads: Annotated[tuple[str, ...], Parameter(name="--workload", negative=())] = ()
    "A workload or a suite, by name. May be repeated. By default, the standard suite."
    data: Path | None = None
    "Your own data file, as a workload. Needs --dag."
    dag: Path | None = None
    "The DAG file for --data."
    decimal: Literal[".", ","] = "."
    "The decimal mark in --data."
    metric: MetricOption = None
    budget_s: float | None = None
    "Seconds allowed per run. By default, each workload's own."
    budget_work: float | None = None
    "Work allowed per run, with --metric work. By default, each workload's own."


DEFAULT_EXECUTION = ExecutionFlags()
DEFAULT_MEASUREMENT = MeasurementFlags()
