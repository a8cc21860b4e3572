"""Reads and writes the runs, traces and tuning records of a result directory.

Each run is first written to small files under `pending/`, which are later compacted.
"""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from time import monotonic
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tramlab import TramlabError

from . import migrations
from .schema import Run, Trace, TrialRecord, TuningRecord, TuningSummary
from .serialization import (
    CorruptFileError,
    derive_arrow_schema,
    read_json,
    read_parquet,
    to_arrow_table,
    validate_as,
    write_json,
    write_parquet,
)

type _TableName = Literal["runs", "traces"]

TUNING_FILE = "tuning.json"
TRIALS_FILE = "trials.parquet"
_TRACE_SCHEMA = pa.schema(
    {
        "run_id": pa.string(),
        "workload": pa.string(),
        "recipe": pa.string(),
        "seed": pa.int64(),
        "snapshot": pa.int32(),
        "time_s": pa.float64(),
        "node": pa.string(),
        "steps": pa.int32(),
        "nll": pa.float32(),
        "gap": pa.float32(),
        "work": pa.int64(),
    }
)
_MAX_COMPACTION_FRACTION = 1 / 200  # Of the wall time. A compaction rewrites both tables.


def _read_table(directory: Path, name: _TableName) -> pa.Table:
    """Return a table with its pending rows. These are read first, so no lock is needed."""
    schema = derive_arrow_schema(Run) if name == "runs" else _TRACE_SCHEMA
    pending_tables = []
    for run_path in sorted(directory.glob("pending/*.runs.parquet")):  # It is written last.
        with contextlib.suppress(FileNotFoundError):
            path = run_path.with_name(run_path.name.replace("runs", name))
            pending_tables.append(read_parquet(path, schema))
    path = directory / f"{name}.parquet"
    table = read_parquet(path, schema) if path.exists() else schema.empty_table()
    if pending_tables:
        pending = pa.concat_tables(pending_tables)
        is_compacted = pc.is_in(pending["run_id"], table["run_id"].unique())
        table = pa.concat_tables([table, pending.filter(pc.invert(is_compacted))])
    return migrations.upgrade_runs(table) if name == "runs" else table


def read_runs(directory: Path) -> list[Run]:
    """Return the runs stored in `directory`. Another process may be adding runs meanwhile."""
    rows = _read_table(directory, "runs").to_pylist()
    return validate_as(list[Run], rows, directory / "runs.parquet")


def read_traces(directory: Path, runs: Iterable[Run]) -> dict[str, Trace]:
    """Return the trace of each of `runs` that has one in `directory`, by `run_id`."""
    table = _read_table(directory, "traces")
    if not len(table):
        return {}
    node_counts = {run.run_id: len(run.nodes) for run in runs}
    spans = pc.run_end_encode(table["run_id"].combine_chunks())  # A trace's rows are contiguous.
    ends = spans.run_ends.to_pylist()
    columns = [table[name].to_numpy() for name in ("time_s", "steps", "nll", "gap", "work")]
    traces = {}
    for run_id, start, end in zip(spans.values.to_pylist(), [0, *ends], ends):
        node_count = node_counts.get(run_id)
        if node_count and (end - start) % node_count == 0:
            times, *by_node, work = (part[start:end].reshape(-1, node_count) for part in columns)
            known_work = None if np.isnan(work).any() else work[:, 0]
            traces[run_id] = Trace(times[:, 0], *by_node, work=known_work)  # type: ignore[misc]
    return traces


def _to_trace_table(run: Run, trace: Trace | None) -> pa.Table:
    """Return one row for each snapshot and node, ordered by snapshot."""
    if trace is None:
        return _TRACE_SCHEMA.empty_table()
    snapshot_count, node_count = trace.gaps.shape
    row_count = snapshot_count * node_count
    run_keys = ("run_id", "workload", "recipe", "seed")
    columns = {name: [getattr(run, name)] * row_count for name in run_keys} | {
        "snapshot": np.arange(snapshot_count).repeat(node_count),
        "time_s": trace.times.repeat(node_count),
        "node": [node.name for node in run.nodes] * snapshot_count,
        "steps": trace.steps.ravel(),
        "nll": trace.nlls.ravel(),
        "gap": trace.gaps.ravel(),
        "work": [None] * row_count if trace.work is None else trace.work.repeat(node_count),
    }
    return pa.table(columns, schema=_TRACE_SCHEMA)


class RunStore:
    """The runs and traces of `directory`, for the one process that holds its lock."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.runs = {run.run_id: run for run in read_runs(directory)}
        self._pending_directory = directory / "pending"
        self._next_compaction_time = 0.0

    def add_run(self, run: Run, trace: Trace | None) -> None:
        """Store `run` and its `trace` durably, and compact the tables if that is due."""
        self._pending_directory.mkdir(parents=True, exist_ok=True)
        stem = self._pending_directory / f"{len(self.runs):07d}"
        write_parquet(stem.with_suffix(".traces.parquet"), _to_trace_table(run, trace))
        write_parquet(stem.with_suffix(".runs.parquet"), to_arrow_table(Run, [run]))
        self.runs[run.run_id] = run
        if monotonic() > self._next_compaction_time:
            self.compact_tables()

    def compact_tables(self) -> None:
        """Move the pending runs into `runs.parquet` and `traces.parquet`."""
        start_time = monotonic()
        if self._pending_directory.exists():
            for name in ("traces", "runs"):
                table = _read_table(self.directory, name).combine_chunks()
                write_parquet(self.directory / f"{name}.parquet", table)
            for path in sorted(self._pending_directory.iterdir()):  # A run before its trace.
                path.unlink()
            self._pending_directory.rmdir()
        elapsed_s = monotonic() - start_time
        self._next_compaction_time = monotonic() + elapsed_s / _MAX_COMPACTION_FRACTION


def write_tuning_record(directory: Path, record: TuningRecord) -> None:
    """Write `tuning.json`, and then `trials.parquet`, whose presence marks both as complete."""
    write_json(directory / TUNING_FILE, record.summaries)
    write_parquet(directory / TRIALS_FILE, to_arrow_table(TrialRecord, record.trials))


def read_tuning_record(directory: Path) -> TuningRecord:
    """Return the tuning results in `directory`, which are empty if nothing was tuned."""
    trials_path, summaries_path = directory / TRIALS_FILE, directory / TUNING_FILE
    if not trials_path.exists():
        return TuningRecord()
    if not summaries_path.exists():
        raise TramlabError(f"{summaries_path} is missing. Restore it, or run the command again.")
    summaries = read_json(dict[str, TuningSummary], summaries_path)
    rows = read_parquet(trials_path, derive_arrow_schema(TrialRecord)).to_pylist()
    trials = validate_as(list[TrialRecord], rows, trials_path)
    if {trial.label for trial in trials} != summaries.keys():
        raise CorruptFileError(summaries_path, f"its recipes are not those of {TRIALS_FILE}")
    return TuningRecord(summaries, trials)
