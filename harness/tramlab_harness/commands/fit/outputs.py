"""The files of `tramlab fit --out`. None of them ever replaces an existing file."""

import os
import re
from pathlib import Path

import pandas as pd

from tramlab import CausalFlowDAG, TramlabError
from tramlab.toolkit import format_names, write_atomically

lazy from ...report.page import to_escaped_csv
lazy from .diagnostic_figures import render_figures

_MODEL_FILE = "model.safetensors"
_COEFFICIENTS_FILE = "coefficients.csv"
_FIGURE_FILE_PATTERN = re.compile(r"(training|cs-shapes|fit-check)(-\d+)?\.png")


def validate_output_directory(directory: Path) -> None:
    """Raise `TramlabError` if `directory` cannot be one, or has a file that a fit may write."""
    existing = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise TramlabError(f"{existing} is not a directory. Choose another --out.")
    if existing == directory:
        _reject_conflicts(directory, list(filter(is_output_name, os.listdir(directory))))


def save_outputs(
    flow: CausalFlowDAG, coefficients: pd.DataFrame, data: pd.DataFrame, directory: Path
) -> list[Path]:
    """Write `flow`, `coefficients` and the figures for the training `data`. Return their paths."""
    files = {_COEFFICIENTS_FILE: to_escaped_csv(coefficients), **render_figures(flow, data)}
    paths = [directory / name for name in (_MODEL_FILE, *files)]
    # A file may have been created during the fit.
    _reject_conflicts(directory, [path.name for path in paths if os.path.lexists(path)])
    directory.mkdir(parents=True, exist_ok=True)
    flow.save(directory / _MODEL_FILE)
    for name, content in files.items():
        write_atomically(directory / name, content)
    return paths


def is_output_name(file_name: str) -> bool:
    """Return whether a fit may write `file_name`. It ignores case, as some file systems do."""
    name = file_name.lower()
    return name in (_MODEL_FILE, _COEFFICIENTS_FILE) or bool(_FIGURE_FILE_PATTERN.fullmatch(name))


def _reject_conflicts(directory: Path, conflicting_names: list[str]) -> None:
    """Raise `TramlabError` unless `conflicting_names`, of files in `directory`, is empty."""
    if conflicting_names:
        raise TramlabError(
            f"{directory} already contains {format_names(sorted(conflicting_names))}, and a fit "
            "overwrites no file. Move the existing files, or choose another --out."
        )
