"""Extraction of data frame columns, with errors that name the column and the row."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from ..errors import TramlabError, suggest_name

# Validated values by node: float64 for a continuous node, otherwise level indices.
type Columns = dict[str, np.ndarray]


def select_columns(
    frame: pd.DataFrame, names: Iterable[str], source_name: str
) -> dict[str, pd.Series]:
    """Return the columns `names` of a non-empty `frame`. Errors call it `source_name`."""
    if not isinstance(frame, pd.DataFrame):
        raise TramlabError(
            f"The {source_name} must be a pandas DataFrame, not {type(frame).__name__}."
        )
    if not len(frame):
        raise TramlabError(f"The {source_name} has no rows.")
    selected = {}
    for name in dict.fromkeys(names):
        if name not in frame.columns:
            raise TramlabError(
                f"The {source_name} has no column {name!r}. {suggest_name(name, frame.columns)}"
            )
        selected[name] = frame[name]
        if selected[name].ndim > 1:
            raise TramlabError(
                f"The {source_name} has more than one column {name!r}. Keep one of them."
            )
    return selected


def to_float64(series: pd.Series, source_name: str) -> np.ndarray:
    """Return `series` as float64, with NaN for non-numbers. Dates and complex values raise."""
    array = series.values
    if isinstance(array, np.ndarray) and array.dtype.kind in "fiub":
        return np.ascontiguousarray(array, dtype=np.float64)
    if series.dtype.kind in "mMc":
        raise TramlabError(
            f"Column {series.name!r} of the {source_name} holds {series.dtype}. "
            "Convert it to numbers."
        )
    converted = pd.to_numeric(series.astype(object), errors="coerce")
    return converted.to_numpy(np.float64, na_value=np.nan)


def to_finite_float64(series: pd.Series, source_name: str) -> np.ndarray:
    """Return `series` as float64. A cell that is not a finite number raises `TramlabError`."""
    values = to_float64(series, source_name)
    is_finite = np.isfinite(values)
    if not is_finite.all():
        raise make_cell_error(series, ~is_finite, source_name, "It must be a finite number.")
    return values


def make_cell_error(
    series: pd.Series, is_invalid: np.ndarray, source_name: str, requirement: str
) -> TramlabError:
    """Return the error for the first cell that `is_invalid` marks, ending with `requirement`."""
    position = int(is_invalid.argmax())
    (value,) = series.iloc[position : position + 1].tolist()  # A Python scalar, for a plain repr.
    value_text = repr(value)
    if pd.isna(value) is True:
        value_text = "a missing value (NaN)"
        requirement = "Drop or fill in such rows."
    row_label = series.index[position]
    row_text = "" if row_label is None else f" in row {row_label}"
    count_text = f" ({is_invalid.sum()} such rows in all)" if is_invalid.sum() > 1 else ""
    return TramlabError(
        f"Column {series.name!r} of the {source_name} has {value_text}{row_text}{count_text}. "
        f"{requirement}"
    )
