"""Renders a report's sections: as `report.html`, as notebook HTML, and as files for a paper."""

import re
from base64 import b64encode
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pandas as pd
lazy import jinja2

from ..console import escape_control_characters
from ..storage.directory import REPORT_FILE
from ..storage.ownership import write_owned_files
from .formatting import Table, to_slug
from .plotting import ReportFigure

PAPER_DIRECTORY = "paper"
_MAX_ROWS_PER_PAGE = 45
# The characters that pandas does not escape, and LaTeX would reject or misread.
_LATEX_ESCAPES = str.maketrans(
    {"≥": r"$\geq$", "≤": r"$\leq$", "±": r"$\pm$", "<": "$<$", ">": "$>$", "|": "$|$"}
    | {"[": "{[}", "]": "{]}"}
)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_FORMULA_PREFIX = re.compile(r"\s*[=+\-@]")
_SIGNED_NUMBER = re.compile(r"[+-]\d+(\.\d+)?(e[+-]\d+)?")


@dataclass(frozen=True)
class Section:
    """A part of a report. One without tables, figures or code is omitted from the page."""

    title: str
    text: str = ""
    tables: Sequence[Table] = ()
    figures: Sequence[ReportFigure] = ()
    code: str = ""


@cache
def _load_template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: escape_control_characters(str(value)),
    )
    environment.filters["base64"] = lambda content: b64encode(content).decode()
    return environment.get_template(f"{name}.html.jinja")


def render_notebook_html(answer: Sequence[str], section: Section) -> str:
    """Return the sentences `answer` and one `section` as an HTML fragment."""
    return _load_template("notebook").render(answer=answer, section=section)


def write_page(
    directory: Path, subject: str, answer: Sequence[str], sections: Sequence[Section]
) -> None:
    """Write the self-contained page, titled `subject`, and each figure under `plots/`."""
    sections = [
        section for section in sections if section.tables or section.figures or section.code
    ]
    name_counts: Counter[str] = Counter()
    files = {
        f"plots/{_make_unique(figure.name, name_counts)}.png": figure.png
        for section in sections
        for figure in section.figures
    }
    html = _load_template("report").render(subject=subject, answer=answer, sections=sections)
    write_owned_files(directory, files | {REPORT_FILE: html.encode()})


def render_paper_files(sections: Sequence[Section]) -> dict[str, bytes]:
    """Return each figure as PDF and SVG, and each table as CSV and LaTeX, by file name."""
    files: dict[str, bytes] = {}
    name_counts: Counter[str] = Counter()
    for section in sections:
        for figure in section.figures:
            name = _make_unique(figure.name, name_counts)
            files |= {f"{name}.{suffix}": figure.encode_vector(suffix) for suffix in ("pdf", "svg")}
        for table in (table for table in section.tables if table.rows):
            name = _make_unique(f"table-{to_slug(table.title)}", name_counts)
            frame = pd.DataFrame(table.rows, columns=table.columns, dtype=object)
            files[f"{name}.csv"] = to_escaped_csv(frame)
            files[f"{name}.tex"] = _to_latex(table.title, frame)
    return files


def _make_unique(name: str, name_counts: Counter[str]) -> str:
    """Count `name` in `name_counts`, and append its count if it has occurred before."""
    name_counts[name] += 1
    return f"{name}-{name_counts[name]}" if name_counts[name] > 1 else name


def _to_latex(title: str, frame: pd.DataFrame) -> bytes:
    is_long = len(frame) > _MAX_ROWS_PER_PAGE
    text = frame.map(_to_single_line).to_latex(index=False, escape=True, longtable=is_long)
    return f"% {_to_single_line(title)}\n{text.translate(_LATEX_ESCAPES)}".encode()


def _to_single_line(text: str) -> str:
    return " ".join(escape_control_characters(text).split())


def to_escaped_csv(frame: pd.DataFrame) -> bytes:
    """Return `frame` as CSV in which no cell is a spreadsheet formula or has a control code."""
    cells = [list(map(_escape_cell, row)) for row in frame.itertuples(index=False)]
    columns = list(map(_escape_cell, frame.columns))
    return pd.DataFrame(cells, columns=columns, dtype=object).to_csv(index=False).encode()


def _escape_cell(cell: object) -> object:
    if not isinstance(cell, str) or _SIGNED_NUMBER.fullmatch(cell):
        return cell
    text = _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), cell)
    return f"'{text}" if _FORMULA_PREFIX.match(text) else text
