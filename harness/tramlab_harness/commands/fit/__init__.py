"""`tramlab fit`: fit a DAG file to a data file, and show the coefficients."""

import warnings
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter
lazy import pandas as pd

lazy from tramlab import CausalFlowDAG, FitResult, FitWarning, Recipe

from ...report.formatting import Table, format_duration, format_number
from .. import JsonFlag, PluginPaths, Reply, load_plugin_files
lazy from ...workloads.data_files import read_data
lazy from ...workloads.sources import read_dag
lazy from .outputs import save_outputs, validate_output_directory

# The displayed numeric columns of the coefficient table: name, heading and significant digits.
_NUMERIC_COLUMNS = (
    ("estimate", "estimate", 4),
    ("std_error", "std error", 3),
    ("ci_low", "95% low", 3),
    ("ci_high", "95% high", 3),
    ("p_value", "p", 2),
    ("odds_ratio", "odds ratio", 3),
)
_COEFFICIENTS_TITLE = "Linear shifts. An odds ratio above 1 makes higher values more likely"


def main(
    data: Path,
    /,
    *,
    dag: Path,
    optimizer: Annotated[str, Parameter(alias="--recipe")] = "auto",
    val: Path | None = None,
    out: Path | None = None,
    decimal: Literal[".", ","] = ".",
    seed: int = 0,
    device: str = "cpu",
    plugin: PluginPaths = (),
    json: JsonFlag = False,
) -> Reply:
    """Fit your own file and show the coefficients. Exit code 1 if a node's result is in doubt.

    Parameters
    ----------
    data
        A CSV (also compressed), Parquet, Excel or Stata file.
    dag
        A TOML file with a table for each node.
    optimizer
        Any recipe.
    val
        A file of validation rows.
    out
        A directory for the model, the table and the plots. No file in it is overwritten.
    decimal
        The file's decimal mark.
    seed
        The seed of the initial weights and the batches.
    device
        The torch device, such as "cuda".
    """
    load_plugin_files(plugin)
    if out:
        validate_output_directory(out)
    spec, recipe = read_dag(dag), Recipe.parse(optimizer)
    train_data = read_data(data, spec, decimal)
    val_data = read_data(val, spec, decimal) if val else None
    flow = CausalFlowDAG(spec, seed, device)
    with warnings.catch_warnings(action="ignore", category=FitWarning):  # The reply lists them.
        result = flow.fit(train_data, val_data, recipe, seed=seed)
    coefficients = flow.ls_coefficients()
    paths = save_outputs(flow, coefficients, train_data, out) if out else []
    return _build_reply(result, coefficients, len(train_data), paths)


def _build_reply(
    result: FitResult, coefficients: pd.DataFrame, row_count: int, paths: list[Path]
) -> Reply:
    """Return the reply for a fit that wrote `paths`. Its exit code is 1 if a node has a warning."""
    data = {
        "rows": row_count,
        "nll": result.nll,
        "nodes": result.to_frame().to_dict("index"),
        "coefficients": coefficients.to_dict("records"),
        "files": paths,
    }
    tables = [_tabulate_nodes(result, row_count)]
    if len(coefficients):
        tables.append(_tabulate_coefficients(coefficients))
    node_warnings = [
        f"Warning: node {name!r} {node.reason}" for name, node in result.items() if node.reason
    ]
    path_lines = [f"Wrote {path}" for path in paths]
    return Reply(data, [*tables, *node_warnings, *path_lines], 1 if node_warnings else 0)


def _tabulate_nodes(result: FitResult, row_count: int) -> Table:
    """Return each node's status, NLL, step count and support, for a fit to `row_count` rows."""
    records = [
        {
            "node": name,
            "status": node.status.value,
            "NLL": f"{node.nll:.6f}",
            "steps": str(node.steps),
            "support": node.support_note or str(node.support or ""),
        }
        for name, node in result.items()
    ]
    title = f"{row_count:,} rows, fitted in {format_duration(result.seconds)}"
    return Table.from_records(title, records)


def _tabulate_coefficients(coefficients: pd.DataFrame) -> Table:
    """Format the result of `ls_coefficients` for the terminal. An empty note column is omitted."""
    terms = [
        parent if level is None else f"{parent}={level}"
        for parent, level in zip(coefficients["parent"], coefficients["level"])
    ]
    columns = {"node": list(coefficients["node"]), "term": terms}
    for name, heading, digits in _NUMERIC_COLUMNS:
        columns[heading] = [format_number(value, digits) for value in coefficients[name]]
    if coefficients["note"].any():
        columns["note"] = list(coefficients["note"])
    return Table(_COEFFICIENTS_TITLE, list(columns), list(map(list, zip(*columns.values()))))
