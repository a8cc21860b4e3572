"""Read a user's data file, in any supported format, as the validated columns of a DAG's nodes."""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import batched, islice, zip_longest
from pathlib import Path

import pandas as pd
lazy from fsspec.implementations.local import LocalFileSystem

from tramlab import OrdinalNode, Spec, TramlabError
from tramlab.toolkit import NodeSpec, format_names, read_columns

from .table_parsing import (
    MAX_HEADER_ROW,
    apply_header,
    count_nodes,
    find_node_indices,
    get_text_labels,
    normalize_text,
    parse_cells,
    select_node_columns,
    validate_no_summary_rows,
    validate_row_lengths,
)

_UNSUPPORTED_FORMATS = frozendict(
    {
        ".xls": "an Excel 97-2003 file",
        ".xlsb": "a binary Excel file",
        ".ods": "an OpenDocument spreadsheet",
        ".sav": "an SPSS file",
        ".sas7bdat": "a SAS file",
        ".rds": "an R file",
        ".rda": "an R file",
        ".rdata": "an R file",
        ".feather": "a Feather file",
        ".json": "a JSON file",
        ".zip": "a ZIP archive",
    }
)
_DELIMITERS = ",;\t|"
_BATCH_ROWS = 10_000  # Bounds the memory that cells take as Python strings.
_FRACTION = r"-?\d*[.,]\d+"


def read_data(path: Path, spec: Spec, decimal: str = ".") -> pd.DataFrame:
    """Read and validate the column of each node of `spec`, with rows numbered from 1.

    The suffix of `path` selects the format. `decimal` is the decimal mark of numbers that are
    stored as text, unless they show unambiguously that it is the other one.
    """
    if not path.is_file():
        raise TramlabError(f"There is no file {path}.")
    match path.suffix.lower():
        case suffix if suffix in _UNSUPPORTED_FORMATS:
            raise TramlabError(
                f"{path} is {_UNSUPPORTED_FORMATS[suffix]}, which tramlab does not read. "
                "Save its table as CSV or Parquet."
            )
        case ".parquet" | ".pq":
            cells = _read_parquet(path, spec)
        case ".dta":
            cells = _read_stata(path, spec)
        case ".xlsx" | ".xlsm":
            cells = _read_excel(path, spec)
        case _:
            cells = _read_delimited(path, spec)
    data = parse_cells(cells, spec, decimal, path)
    read_columns(data, spec, spec, f"file {path}")
    return data


@contextmanager
def _wrap_read_errors(path: Path, format_name: str) -> Iterator[None]:
    """Convert any error of a library that reads `path` to a `TramlabError`."""
    try:
        yield
    except Exception as error:  # Each library has its own exception types for a corrupt file.
        raise TramlabError(f"{path} is not a readable {format_name} file: {error}") from error


def _read_parquet(path: Path, spec: Spec) -> pd.DataFrame:
    """Read the unparsed cells of each node of `spec` from a Parquet file's columns or index."""
    with _wrap_read_errors(path, "Parquet"):
        table = pd.read_parquet(path)
    titles = set(map(normalize_text, table.columns))
    levels = [name for name in table.index.names if name and normalize_text(name) not in titles]
    return select_node_columns(table.reset_index(levels), spec, path)


def _read_stata(path: Path, spec: Spec) -> pd.DataFrame:
    """Read the codes or the value labels of each node of `spec` from a Stata file."""
    with _wrap_read_errors(path, "Stata"), pd.read_stata(path, iterator=True) as reader:
        # pandas' own conversion rejects duplicate labels, and orders labels by their codes.
        table = reader.read(convert_categoricals=False)
        label_sets = reader.value_labels()
        set_names = reader._lbllist  # No public attribute links a variable to its label set.
    cells = select_node_columns(table, spec, path)
    for name, index in zip(spec, find_node_indices(table, spec, path)):
        if labels := label_sets.get(set_names[index]):
            cells[name] = _apply_value_labels(cells[name], labels, spec[name])
    return cells


def _apply_value_labels(codes: pd.Series, labels: dict[int, str], node: NodeSpec) -> pd.Series:
    """Replace `codes` by their `labels` if the labels, not the codes, are the values of `node`."""
    label_by_code = {code: labels.get(code, code) for code in codes.dropna().unique().tolist()}
    # Stata's `encode` numbers the distinct strings from 1, even if they are numbers themselves.
    is_encoded = label_by_code.keys() <= labels.keys()
    if isinstance(node, OrdinalNode):
        is_encoded &= pd.to_numeric(pd.Series(label_by_code), errors="coerce").notna().any()
    if is_encoded or get_text_labels(node):
        return codes.map(label_by_code).astype("category")
    return codes


def _read_excel(path: Path, spec: Spec) -> pd.DataFrame:
    """Read the unparsed cells of each node of `spec` from the sheet that has the most nodes.

    The first sheet is used if it has all nodes. Later sheets that tie are an error.
    """
    tables, node_counts = {}, {}
    with _wrap_read_errors(path, "Excel"), pd.ExcelFile(path, engine="openpyxl") as workbook:
        first_sheet = workbook.sheet_names[0]
        for sheet in workbook.sheet_names:
            cells = pd.read_excel(workbook, sheet, header=None, dtype=object, na_filter=False)
            tables[sheet] = apply_header(cells, spec)
            node_counts[sheet] = count_nodes(tables[sheet].columns, spec)
            if node_counts[first_sheet] == len(spec):
                break
    best_count = max(node_counts.values())
    best_sheets = [sheet for sheet, count in node_counts.items() if count == best_count]
    if len(best_sheets) > 1:
        raise TramlabError(
            f"The sheets {format_names(best_sheets)} of {path} each have columns for {best_count} "
            f"of the {len(spec)} nodes. Put a table with all nodes on the first sheet."
        )
    table = tables[best_sheets[0]]
    try:
        columns = select_node_columns(table, spec, path)
    except TramlabError as error:
        raise TramlabError(f"In sheet {best_sheets[0]!r}: {error}") from None
    validate_no_summary_rows(table, spec, path)
    return columns


def _read_delimited(path: Path, spec: Spec) -> pd.DataFrame:
    """Read the unparsed cells of each node of `spec` from a text file, which may be compressed."""
    with (
        _wrap_read_errors(path, "UTF-8 text"),
        LocalFileSystem().open(path, "rt", compression="infer", encoding="utf-8-sig") as file,
    ):
        text = file.read()
    if "\0" in text:
        raise TramlabError(f"{path} contains null bytes. Save it as UTF-8 CSV.")
    cells = _split_cells(text, spec)
    table = apply_header(cells.apply(lambda column: column.str.strip()), spec)
    width = max((number for number, title in enumerate(table.columns, 1) if title), default=0)
    _validate_quotes(cells, width, path)
    if width and not count_nodes(table.columns, spec):
        titles = format_names(filter(None, table.columns), limit=5)
        raise TramlabError(
            f"No column of {path} is a node: its header reads {titles}. "
            "Cells must be separated by commas, semicolons, tabs or vertical bars."
        )
    if _has_row_names(table, width, text):
        table = table.set_axis(["", *table.columns[:-1]], axis=1)
        width += 1
    columns = select_node_columns(table, spec, path)
    validate_no_summary_rows(table, spec, path)
    validate_row_lengths(table, width, spec, path)
    return columns


def _split_cells(text: str, spec: Spec) -> pd.DataFrame:
    """Split `text` into rows of cells, padded with NaN, and append a blank row."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text) + 2))
    lines = io.StringIO(f"{text}\n\n")
    delimiter = _detect_delimiter(list(islice(filter(str.strip, lines), MAX_HEADER_ROW)), spec)
    lines.seek(0)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    batches = (
        pd.DataFrame(dict(enumerate(zip_longest(*batch))), index=range(len(batch)), dtype="str")
        for batch in batched(rows, _BATCH_ROWS, strict=False)
    )
    return pd.concat(batches, ignore_index=True)


def _detect_delimiter(lines: list[str], spec: Spec) -> str:
    """Sniff the delimiter of `lines`, among those that yield the best header for `spec`."""
    # An unrestricted sniffer is misled by titles, ragged rows and decimal commas.
    scores = {}
    for delimiter in _DELIMITERS:
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        scores[delimiter] = max(
            ((count_nodes(row, spec), len(row)) for row in rows), default=(0, 0)
        )
    node_count, width = max(scores.values())
    candidates = "".join(key for key, score in scores.items() if score == (node_count, width))
    try:
        return csv.Sniffer().sniff("".join(lines), candidates if width > 1 else "").delimiter
    except csv.Error:  # The rows are ragged, or have a single column.
        return candidates[0]


def _validate_quotes(cells: pd.DataFrame, width: int, path: Path) -> None:
    """Reject a stray quote, which merges the rows up to the next quote into one of `cells`.

    `width` is the number of columns in the header.
    """
    if cells.iloc[-1].notna().any():  # The appended blank row became part of a cell.
        raise TramlabError(f"{path} has a quote that is never closed. Remove the stray quote.")
    for _, column in cells.items():
        for cell in column[column.str.contains("\n", regex=False)]:
            line_breaks = sum(1 for line in cell.split("\n") if line.strip()) - 1
            # Half of each row's delimiters suffice, as some programs omit trailing empty cells.
            if max(map(cell.count, _DELIMITERS)) >= max(width - 1, 1) * max(line_breaks / 2, 1):
                raise TramlabError(
                    f"In {path}, the quoted cell that begins {cell[:40]!r} spans lines that look "
                    "like rows. Remove the stray quote, or the line breaks in that cell."
                )


def _has_row_names(table: pd.DataFrame, width: int, text: str) -> bool:
    """Return whether the rows of `table` begin with names that have no title, as R writes them.

    `width` is the number of columns in the header, and `text` is the content of the file.
    """
    if table.empty or table.shape[1] != width + 1:
        return False
    names, last_cells = table.iloc[:, 0], table.iloc[:, -1].fillna("")
    # Above an untitled last column, a spreadsheet ends the header with a delimiter. R does not.
    starts_with_header = text.partition("\n")[0].removesuffix('"').endswith(table.columns[-2])
    if not (starts_with_header and names.is_unique and last_cells.ne("").all()):
        return False
    last_line = text.rstrip().rpartition("\n")[2]
    # An unquoted decimal comma also adds a cell to each row, and fractions are data, not names.
    has_comma = "," in last_line and "\t" not in last_line
    return last_line.startswith('"') or not (has_comma or names.str.fullmatch(_FRACTION).any())
