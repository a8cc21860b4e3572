"""Find the header of a table by the node names, and interpret the rows and cells below it."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from tramlab import OrdinalNode, Spec, TramlabError
from tramlab.toolkit import NodeSpec, format_names, suggest_name

MAX_HEADER_ROW = 50  # Titles and notes above a header take far fewer rows.
# How R, Excel, pandas, databases, Stata and SAS write a missing value.
_MISSING_MARKERS = ("", "na", "n/a", "#n/a", "nan", "<na>", "null", ".")
_BOOLEANS = frozendict(true=True, false=False)
_OTHER_MARK = frozendict({".": ",", ",": "."})
_SIGN = "[-+\N{MINUS SIGN}]?"
_NUMBER = _SIGN + r"\d*[.,]?\d+([eE][-+]?\d+)?"
_THREE_DIGIT_INTEGER = r"[-+]?[1-9]\d\d"
_POSSIBLY_GROUPED_INTEGER = rf"0|{_SIGN}[1-9]\d{{0,2}}([.,]\d{{3}})?"
_AGGREGATE = r"(grand |overall |sub)?(mean|average|avg|median|sum|total)s?"
# These are also ordinary values: SD is a state, Max a name, and N means no.
_OTHER_STATISTIC = r"s\.?[de]|sem|std?\.? ?dev|std|standard \w+|variance|(min|max)(imum)?|count|n"
_STATISTIC = rf"({_AGGREGATE}|{_OTHER_STATISTIC})\W*(\(.*\))?"
_MAX_FOOTER_ROWS = 12


def normalize_text(text: object) -> str:
    """Return `text` as a string without differences of case, whitespace or Unicode normal form."""
    return " ".join(unicodedata.normalize("NFKC", str(text)).casefold().split())


def count_nodes(row: Iterable[object], spec: Spec) -> int:
    """Count the nodes of `spec` whose name is a cell of `row`."""
    cells = set(map(normalize_text, row))
    return sum(normalize_text(name) in cells for name in spec)


def apply_header(cells: pd.DataFrame, spec: Spec) -> pd.DataFrame:
    """Return the non-blank rows of `cells` below the header, with the header as column names.

    The header is the first of the rows that name the most nodes of `spec`. The index is kept.
    """
    cells = cells[(cells.notna() & cells.ne("")).any(axis=1)]
    top_rows = cells.head(MAX_HEADER_ROW).fillna("").to_numpy().tolist()
    if not top_rows:
        return pd.DataFrame()
    header = max(top_rows, key=lambda row: count_nodes(row, spec))
    return cells.iloc[top_rows.index(header) + 1 :].set_axis(list(map(str, header)), axis=1)


def select_node_columns(table: pd.DataFrame, spec: Spec, path: Path) -> pd.DataFrame:
    """Return each node's column of `table` under the node's name, with rows numbered from 1."""
    if table.columns.empty:
        raise TramlabError(f"The file {path} has no rows.")
    columns = table.iloc[:, find_node_indices(table, spec, path)]
    return columns.set_axis(list(spec), axis=1).set_axis(range(1, len(table) + 1))


def find_node_indices(table: pd.DataFrame, spec: Spec, path: Path) -> list[int]:
    """Return the column index in `table` of each node of `spec`."""
    header = list(table.columns)
    return [_find_column(name, header, spec, path) for name in spec]


def _find_column(name: str, header: Sequence[object], spec: Spec, path: Path) -> int:
    """Return the index in `header` of the node `name`, preferring an exact match."""
    matches = [index for index, title in enumerate(header) if title == name] or [
        index
        for index, title in enumerate(header)
        if title not in spec and normalize_text(title) == normalize_text(name)
    ]
    if not matches:
        suggestion = suggest_name(name, filter(None, header))
        raise TramlabError(f"The file {path} has no column {name!r}. {suggestion}")
    if len(matches) > 1:
        raise TramlabError(f"The file {path} has more than one column {name!r}. Keep one of them.")
    return matches[0]


def validate_no_summary_rows(table: pd.DataFrame, spec: Spec, path: Path) -> None:
    """Reject rows of `table` that hold statistics, such as a mean, instead of an observation.

    A gap in the index of `table` stands for blank rows.
    """
    gaps = table.index.diff()
    table = table.reset_index(drop=True)
    follows_blank = pd.Series(gaps > gaps.min())  # Double spacing sets no row apart.
    node_indices = find_node_indices(table, spec, path)
    is_summary = _find_footer(table, node_indices, follows_blank)
    # Only a column with a statistic in one of these rows needs a full scan.
    boundary_rows = table[follows_blank | (table.index == len(table) - 1)].to_numpy()
    for index in set(range(table.shape[1])) - set(node_indices):
        if any(re.fullmatch(_STATISTIC, normalize_text(cell)) for cell in boundary_rows[:, index]):
            is_summary |= _find_statistic_labels(table, index, follows_blank)
    if is_summary.any():
        rows = format_names((table.index[is_summary] + 1).tolist())
        first_row = format_names(table[is_summary].iloc[0].dropna().tolist(), limit=5)
        raise TramlabError(
            f"{path} has summary statistics instead of observations in "
            f"{'rows' if is_summary.sum() > 1 else 'row'} {rows} (beginning {first_row}). Delete "
            "such rows. If they are observations, remove any such label and the blank row above."
        )


def _find_footer(
    table: pd.DataFrame, node_indices: list[int], follows_blank: pd.Series
) -> pd.Series:
    """Mark the rows below the last blank row of `table` if they are a summary, in any language.

    They are if they have words where the first column has IDs, or if one of them is the mean or
    the sum of the rows above in all columns at `node_indices`.
    """
    is_footer = follows_blank.cumsum() == max(follows_blank.sum(), 1)
    footer_length = is_footer.sum()
    if not 0 < footer_length <= min(_MAX_FOOTER_ROWS, len(table) // 3):
        return is_footer & False
    first_column = table.iloc[:, 0].astype("str")
    has_words = 0 not in node_indices and first_column[is_footer].str.fullmatch(r"\D+").all()
    if has_words and first_column[~is_footer].str.contains(r"\d").all():
        return is_footer
    text = table.iloc[:, node_indices].astype("str")
    values = text.apply(lambda column: pd.to_numeric(column.str.replace(",", "."), errors="coerce"))
    body, footer = np.split(values.to_numpy(float), [-footer_length])
    with np.errstate(all="ignore"):
        tolerance = 0.01 * body.std(axis=0)  # Allows for rounding.
        matches = np.abs(footer[:, None] - [body.mean(axis=0), body.sum(axis=0)]) < tolerance
    # A single column is too often near its mean by chance.
    return is_footer & (len(node_indices) > 1 and matches.all(axis=2).any())


def _find_statistic_labels(table: pd.DataFrame, index: int, follows_blank: pd.Series) -> pd.Series:
    """Mark each run of rows that column `index` of `table` labels as statistics.

    A run counts if it follows a blank row or ends the table, as a label may also be a data value.
    """
    labels = table.iloc[:, index].astype("str").str.strip().str.lower()
    is_statistic = labels.str.fullmatch(_STATISTIC)
    is_aggregate = labels.str.match(_AGGREGATE)
    starts_row = table.iloc[:, :index].fillna("").eq("").all(axis=1)
    ends_table = is_statistic[::-1].cummin()[::-1] & ~labels.duplicated(keep=False)
    is_set_apart = is_statistic & follows_blank & (is_aggregate | starts_row)
    is_set_apart |= ends_table & is_aggregate & starts_row
    is_set_apart &= ~labels.isin(labels[is_statistic & ~is_set_apart])  # Else an ordinary value.
    return is_statistic & is_set_apart.groupby((~is_statistic).cumsum()).transform("any")


def validate_row_lengths(table: pd.DataFrame, width: int, spec: Spec, path: Path) -> None:
    """Reject a row of `table` whose number of cells shows that a node's cell may have shifted.

    `table` has text cells, padded with NaN, and its header has `width` columns.
    """
    name_by_index = dict(zip(find_node_indices(table, spec, path), spec))
    is_filled = table.notna() & table.ne("")
    is_long = is_filled.iloc[:, width:].any(axis=1)
    if is_long.any():
        raise TramlabError(
            f"Row {is_long.argmax() + 1} of {path} has more cells than the header. "
            "Quote cells that contain the separator, and double each quote within them."
        )
    if table.empty:
        return
    lengths = table.notna().sum(axis=1)
    # Trailing delimiters can make a complete row longer than the header.
    reaches_last_value = is_filled.loc[:, is_filled.any().to_numpy()].iloc[:, -1]
    full_length = max(lengths[reaches_last_value].min(), min(width, lengths.max()))
    is_short = lengths < full_length
    if is_short.any():
        last_index = max(name_by_index)
        last_node = spec[name_by_index[last_index]]
        is_short &= ~_find_aligned_rows(table.iloc[:, last_index:width], last_node)
    if is_short.any():
        index = is_short.argmax()
        raise TramlabError(
            f"Row {index + 1} of {path} has {lengths.iloc[index]} cells instead of {full_length}, "
            "so its values may be in the wrong columns. Keep the separator of each empty cell."
        )


def _find_aligned_rows(cells: pd.DataFrame, node: NodeSpec) -> pd.Series:
    """Mark the rows of `cells` that cannot have shifted left, even if they omit trailing cells.

    `cells` begins with the column of `node`, the last one in use. A row is aligned if a cell has
    its column's usual type (number, label of `node` or other text) and no later column has it.
    """
    labels = [label.lower() for label in get_text_labels(node)]
    is_aligned = pd.Series(False, cells.index)
    later_types: set[str] = set()
    for _, column in reversed(list(cells.items())):
        text = column.str.lower()
        conditions = [text.str.fullmatch(_NUMBER), text.isin(labels), ~text.isin(_MISSING_MARKERS)]
        types = pd.Series(np.select(conditions, ["number", "label", "text"], ""), cells.index)
        types = types.where(text.notna() & types.ne(""))
        is_aligned |= types.isin(set(types.mode()) - later_types)
        later_types.update(types.dropna().unique())
    return is_aligned


def get_text_labels(node: NodeSpec) -> list[str]:
    """Return those labels of `node` that are strings. A continuous node has none."""
    labels = node.labels if isinstance(node, OrdinalNode) else ()
    return [label for label in labels if isinstance(label, str)]


def parse_cells(cells: pd.DataFrame, spec: Spec, decimal: str, path: Path) -> pd.DataFrame:
    """Convert the text in each node's column of `cells` to numbers or labels.

    `decimal` is the decimal mark unless the cells show otherwise. An invalid cell is kept, so
    that the node's validation reports it with its row.
    """
    texts = {name: _extract_text(cells[name]) for name in spec if cells[name].dtype.kind in "OU"}
    numeric_texts = [text for name, text in texts.items() if not get_text_labels(spec[name])]
    decimal = _infer_decimal_mark(numeric_texts, decimal)
    columns = dict(cells.items())
    for name, text in texts.items():
        if isinstance(node := spec[name], OrdinalNode):
            columns[name] = _parse_labels(cells[name], node, decimal)
        else:
            columns[name] = _parse_numbers(cells[name], text, decimal, path)
    return pd.DataFrame(columns)


def _extract_text(cells: pd.Series) -> pd.Series:
    """Return the strings among `cells` without surrounding whitespace, and NaN for other cells."""
    if not isinstance(cells.dtype, pd.StringDtype):
        cells = cells.astype(object).where([isinstance(cell, str) for cell in cells])
    return cells.astype("str").str.strip()


def _infer_decimal_mark(texts: list[pd.Series], decimal: str) -> str:
    """Return `decimal`, unless the numbers in `texts` all use the other mark, one unambiguously."""
    other_mark = _OTHER_MARK[decimal]
    marked = [text[text.str.contains(other_mark, regex=False)] for text in texts]
    is_unambiguous = any(
        (text.str.fullmatch(_NUMBER) & ~text.str.fullmatch(_POSSIBLY_GROUPED_INTEGER)).any()
        for text in marked
        if not text.empty
    )
    if is_unambiguous and not any(text.str.contains(rf"[{decimal}]\d").any() for text in texts):
        return other_mark
    return decimal


def _parse_numbers(cells: pd.Series, text: pd.Series, decimal: str, path: Path) -> pd.Series:
    """Convert `cells` to numbers, rejecting a string that may have a thousands separator.

    `text` holds the strings among `cells`. A cell that is stored as a number is not ambiguous.
    """
    is_text = text.notna()
    if not is_text.any():
        return cells.infer_objects()
    text = text.mask(text.str.lower().isin(_MISSING_MARKERS))
    other_mark = _OTHER_MARK[decimal]
    has_other_mark = text.str.contains(other_mark, regex=False)
    if has_other_mark.any():
        row = has_other_mark.idxmax()
        raise TramlabError(
            f"Column {cells.name!r} of {path} has {cells[row]!r} in row {row}, but the decimal "
            f"mark is {decimal!r}. If {other_mark!r} is this file's decimal mark, pass --decimal "
            f'{other_mark} (in a mission, decimal = "{other_mark}"). If it separates thousands, '
            "remove it."
        )
    numbers = text.str.replace(decimal, ".").str.replace("\N{MINUS SIGN}", "-")
    if not is_text.all():
        numbers = numbers.where(is_text, cells.astype("str"))
    has_mark = text.str.contains(decimal, regex=False)
    # Beside 987 and 450, the cell 1.026 may mean 1026.
    if (
        has_mark.any()
        and numbers.str.fullmatch(_THREE_DIGIT_INTEGER).any()
        and numbers.dropna().str.fullmatch(_POSSIBLY_GROUPED_INTEGER).all()
    ):
        row = has_mark.idxmax()
        raise TramlabError(
            f"Column {cells.name!r} of {path} has {cells[row]!r} in row {row} among integers, so "
            f"{decimal!r} may separate thousands there. If so, remove it; if not, give every "
            "value its decimals."
        )
    try:
        return numbers.astype("float64[pyarrow]").astype(float)
    except ValueError:
        return numbers.astype(object).where(is_text, cells)


def _parse_labels(cells: pd.Series, node: OrdinalNode, decimal: str) -> pd.Series:
    """Replace each of `cells` by the label of `node` that it matches."""
    if isinstance(cells.dtype, pd.CategoricalDtype):  # Its order is validated against the node's.
        if cells.isin(node.labels).all():
            return cells
        return cells.map(lambda cell: _match_label(str(cell), node, decimal), na_action="ignore")
    text = cells.astype("str")
    return text.map({cell: _match_label(cell, node, decimal) for cell in text.dropna().unique()})


def _match_label(cell: str, node: OrdinalNode, decimal: str) -> object:
    """Return the one label of `node` that equals `cell` as text, as a number or as a boolean.

    Without such a label, return None for a missing-value marker, and else the cell's value.
    """
    if cell in node.labels:
        return cell
    composed = unicodedata.normalize("NFC", cell.strip())
    for label in get_text_labels(node):  # Labels may differ in case alone.
        if unicodedata.normalize("NFC", label) == composed:
            return label
    text = normalize_text(cell)
    value = _BOOLEANS.get(text, pd.to_numeric(text.replace(decimal, "."), errors="coerce"))
    matches = [label for label in node.labels if label == value or normalize_text(label) == text]
    if len(matches) == 1:
        return matches[0]
    if text in _MISSING_MARKERS:
        return None
    return cell if pd.isna(value) else value
