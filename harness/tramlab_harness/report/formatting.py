"""Formats numbers for display. Every command imports this module, so it stays light."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Table(NamedTuple):
    """Rows of plain text, for the terminal, the page and a notebook."""

    title: str
    columns: list[str]
    rows: list[list[str]]

    @classmethod
    def from_records(cls, title: str, records: Sequence[Mapping[str, str]]) -> Table:
        """Return a table whose columns are the keys of `records`."""
        return cls(title, list(records[0]) if records else [], [list(r.values()) for r in records])


def format_duration(seconds: float | None) -> str:
    """Return three digits and a unit, or "never" for None."""
    if seconds is None:
        return "never"
    if seconds < 0.9995:  # From here on it would round to 1e+03 ms.
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 999 else f"{seconds:.0f} s"


def format_work(work: float | None) -> str:
    """Return three digits and an SI prefix, or "never" for None."""
    if work is None:
        return "never"
    for size, prefix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if work >= 0.9995 * size:  # From here on it would round to 1e+03 of the smaller unit.
            return f"{work / size:.3g}{prefix}"
    return f"{work:.0f}"


def format_cost(metric: str, cost: float | None) -> str:
    """Format `cost` as work or as a duration, according to `metric`."""
    return format_work(cost) if metric == "work" else format_duration(cost)


def format_number(value: float | None, digits: int = 2) -> str:
    """Return `value` with `digits` significant digits, or "" for None and NaN."""
    return "" if value is None or math.isnan(value) else f"{value:.{digits}g}"


def format_ratio(value: float | None, suffix: str = "x") -> str:
    """Return a ratio such as "2.5x", or "" for None."""
    if value is None:
        return ""
    return format(value, ".0f" if value >= 99.5 else ".3g" if value >= 1 else ".2g") + suffix


def format_ratio_interval(value: float | None, low: float | None, high: float | None) -> str:
    """Return a ratio such as "2.5x (2.1 to 3)". A missing or empty interval is omitted."""
    if low and high and low < high:
        return f"{format_ratio(value)} ({format_ratio(low, '')} to {format_ratio(high, '')})"
    return format_ratio(value)


def to_slug(text: str) -> str:
    """Return `text` as part of a file name: lower case, hyphenated and at most 60 characters."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:60]


def get_summary_line(cls: type) -> str:
    """Return the first line of the docstring of `cls`."""
    return (cls.__doc__ or "").strip().partition("\n")[0]
