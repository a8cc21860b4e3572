"""Upgrades what earlier releases stored, as it is read. No other module knows the old formats."""

import re
from base64 import b64encode
from pathlib import Path
from typing import Any

lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from .schema import FORMAT_VERSION
from .serialization import read_parquet

_FORMAT_1_BASELINE = "adam(schedule=plateau, freeze_patience=50)"
_FORMAT_1_ROLES = ("candidate", "baseline", "baseline again", "slowed")
_FORMAT_1_FUSION_LABEL = re.compile(r"(?P<mode>.+), batch (?P<size>\d+)")
_PAGE_MARKER = b'<link rel="icon" href="data:,">\n<title>tramlab '
_PNG_MARKER = b"tEXtSoftware\0tramlab"


def upgrade_runs(runs: pa.Table) -> pa.Table:
    """Return the table `runs` with the columns filled in that its format version lacked."""
    if not pc.any(pc.less(runs["format_version"], FORMAT_VERSION)).as_py():
        return runs
    rows = [_upgrade_run_1(row) if row["format_version"] == 1 else row for row in runs.to_pylist()]
    return pa.Table.from_pylist(rows, runs.schema)


def _upgrade_run_1(row: dict[str, Any]) -> dict[str, Any]:
    """Parse `contestant`, `role`, `mode` and `batch_size` from the label of a format 1 run."""
    label = row["label"] or ""
    row |= {"format_version": 2, "contestant": label}
    if row["track"] == "tuned":
        row["contestant"] = label.removeprefix("tuned ")
    elif row["track"] == "default" and label != row["recipe"]:
        if label in _FORMAT_1_ROLES:
            row["role"] = label
        elif match := _FORMAT_1_FUSION_LABEL.fullmatch(label):
            row |= {"mode": match["mode"], "batch_size": int(match["size"])}
    return row


def upgrade_mission(mission: dict[str, Any]) -> dict[str, Any]:
    """Return the stored `mission` with its baseline, which format 1 omitted if it was default."""
    return {"baseline": _FORMAT_1_BASELINE} | mission


def read_last_exported_time(table_path: Path) -> float:
    """Return the latest `elapsed_s` in the `ledger.parquet` at `table_path`, or 0.0 without one.

    A format 1 directory has no `ledger.length`, so only this reveals a truncated ledger there.
    """
    if not table_path.exists():
        return 0.0
    table = read_parquet(
        table_path, pa.schema({"experiment": pa.int64(), "elapsed_s": pa.float64()})
    )
    return max(table["elapsed_s"].drop_null().to_pylist(), default=0.0)


def find_unrecorded_report_files(directory: Path) -> list[Path]:
    """Return the page and plots in `directory` from a release that did not record their hashes.

    The page is recognized by its head, and a plot by its PNG text chunk or its copy in the page.
    """
    page_path = directory / "report.html"
    page = page_path.read_bytes() if page_path.is_file() else b""
    paths = [page_path] if _PAGE_MARKER in page else []
    for path in filter(Path.is_file, directory.glob("plots/*.png")):
        content = path.read_bytes()
        if _PNG_MARKER in content or b"base64," + b64encode(content) + b'"' in page:
            paths.append(path)
    return paths
