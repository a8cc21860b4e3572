"""Builds the `Workload` that a config names: a registered one, or the user's data and DAG."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import pandas as pd

from tramlab import Spec, TramlabError, plugins
from tramlab.toolkit import spec_from_dict, suggest_name
from tramlab_missions import Workload, suites

from ..config import FilePath, WorkloadConfig
from ..validation import StrictModel, read_toml
lazy from .data_files import read_data

_LIMITS = ("practical", "tight", "budget_s", "budget_work")
_MAX_INTEGER_OPTION = 10_000_000  # Such as `rows`. A larger one would exhaust the memory.


class _DagFile(StrictModel):
    nodes: dict[str, dict[str, Any]]


def read_dag(path: Path) -> Spec:
    """Return the spec in the TOML file at `path`, which has a table for each node."""
    tables = _DagFile.from_content(read_toml(path), str(path)).nodes
    try:
        return spec_from_dict(tables)
    except TramlabError as error:
        raise TramlabError(f"{path}: {error}") from None


@dataclass(frozen=True, kw_only=True, eq=False)
class TableWorkload(Workload):
    """The user's rows and DAG, each as a file or in memory."""

    data: FilePath | pd.DataFrame
    dag: FilePath | Spec
    decimal: str = "."

    def __post_init__(self) -> None:
        if not isinstance(self.data, str | Path | pd.DataFrame):
            raise TramlabError(f"data must be a file or a DataFrame, got {type(self.data)}.")
        if not isinstance(self.dag, str | Path | Mapping):
            raise TramlabError(f"dag must be a file or a dict of nodes, got {type(self.dag)}.")

    def spec(self) -> Spec:
        return read_dag(Path(self.dag)) if isinstance(self.dag, str | Path) else self.dag

    def table(self) -> pd.DataFrame:
        if isinstance(self.data, str | Path):
            return read_data(Path(self.data), self.spec(), self.decimal)
        return self.data


def build_workload(config: WorkloadConfig, base_directory: Path = Path()) -> Workload:
    """Return the workload of `config`, whose paths are relative to `base_directory`."""
    if config.source is not None:
        is_workload = isinstance(config.source, Workload)
        return config.source if is_workload else TableWorkload(**config.source)
    limits = config.model_dump(include=set(_LIMITS), exclude_none=True)
    if config.data and config.dag:
        data, dag = (base_directory / Path(name).expanduser() for name in (config.data, config.dag))
        return TableWorkload(data=data, dag=dag, decimal=config.decimal, **limits)
    classes = plugins().get_classes("workloads")
    if config.name not in classes:
        advice = suggest_name(config.name, [*classes, *suites.SUITES])
        raise TramlabError(f"There is no workload {config.name!r}. {advice}")
    cls = classes[config.name]
    _validate_options(config, {field.name: field.default for field in fields(cls)})
    # A workload's own limits suit its default size. With options, they are derived again.
    derived_limits = dict.fromkeys(_LIMITS) if config.options else {}
    return cls(**derived_limits | config.options | limits)


def _validate_options(config: WorkloadConfig, defaults: dict[str, Any]) -> None:
    for key, value in config.options.items():
        if key not in defaults:
            raise TramlabError(
                f"The workload {config.name} has no option {key!r}. {suggest_name(key, defaults)}"
            )
        is_valid_integer = type(value) is int and 0 <= value <= _MAX_INTEGER_OPTION
        if type(defaults[key]) is int and not is_valid_integer:
            raise TramlabError(
                f"{key} must be an integer from 0 to {_MAX_INTEGER_OPTION:,}, got {value!r}."
            )
