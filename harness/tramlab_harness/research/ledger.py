"""The ledger: an append-only log of a research mission's events, and the records in it.

Each event's `seal` hashes it together with the previous event, which detects an edit. A second
file holds the event count, which detects truncation. Field names are the keys of the events.
"""

import json
import os
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Literal, Self

import pyarrow as pa

from tramlab import TramlabError

from ..provenance import compute_digest
from ..statistics.sequential_test import Decision
from ..statistics.verdict import Verdict
from ..storage import migrations
from ..storage.schema import Run
from ..storage.serialization import (
    CorruptFileError,
    derive_arrow_schema,
    read_json,
    to_jsonable,
    validate_as,
    validate_format_version,
    write_json,
    write_parquet,
)
from . import JsonObject

FORMAT_VERSION = 1  # Of an event.
HELD_OUT_STAGE = "held-out"
_REMEDY = "Restore it, or start a new mission with another --out."


@dataclass(frozen=True, kw_only=True)
class RunExcerpt:
    """The fields of a `Run` that the ledger copies, so that it can be read without the runs."""

    stage: str
    run_id: str
    workload: str
    label: str
    seed: int
    status: str
    time_to_practical_s: float | None
    total_s: float | None
    final_gap: float | None
    work_to_practical: int | None = None

    @classmethod
    def from_run(cls, run: Run, stage: str) -> Self:
        """Return the excerpt of `run`, which belongs to the experiment's `stage`."""
        names = (column.name for column in fields(cls) if column.name != "stage")
        return cls(stage=stage, **{name: getattr(run, name) for name in names})


@dataclass(frozen=True)
class NodeProfile:
    """A recipe's median seconds on a node: in total, and until it stays near its reference."""

    kind: Literal["classical", "flexible"]
    seconds: float
    seconds_to_settle: float | None


type RecipeProfile = dict[str, dict[str, NodeProfile]]  # By workload and node.


@dataclass(frozen=True, kw_only=True)
class ExperimentOutcome:
    """The measured result of an experiment. Without a `verdict`, it is unfinished."""

    stage: str | None = None  # The last that it reached.
    verdict: Decision | Literal["repeat"] | None = None
    reason: str | None = None
    repeat_of: int | None = None  # 0 is the starting champion.
    runs: list[RunExcerpt] | None = None
    nodes: RecipeProfile | None = None
    objective: float | None = None  # The mean log cost in the screen.
    screen_speedup: float | None = None
    speedup: float | None = None
    held_out_speedup: float | None = None


@dataclass(frozen=True, kw_only=True)
class Experiment(ExperimentOutcome):
    """The merged events of one proposal."""

    experiment: int  # Its number, from 1.
    hypothesis: str
    recipe: str
    predicted_speedup: float | None
    plugin_source: str | None
    module_sources: dict[str, str] = field(default_factory=dict)
    notes: JsonObject
    screen_only: bool
    champion: str  # The recipe that it was compared with.
    key: str | None  # Equal for proposals that are repeats of each other.
    proposed_s: float
    draw: int | None = None  # The number of its confirmation, which selects the seeds.
    alpha: float | None = None  # The significance level of its confirmation.
    event: str  # The type of its latest event. The next two fields are that event's.
    elapsed_s: float
    format_version: int

    def redact_held_out(self) -> Self:
        """Return a copy for the proposer, with only the decision of the held-out stage."""
        if self.stage != HELD_OUT_STAGE:
            return self
        reason = "the gain was not confirmed on the held-out workloads"
        return replace(
            self,
            reason=self.reason if self.verdict == "confirmed" else reason,
            runs=[run for run in self.runs or () if run.stage != HELD_OUT_STAGE],
            held_out_speedup=None,
        )


@dataclass(frozen=True, kw_only=True)
class _ExperimentRow:
    """The fields of `Experiment` that are the columns of `ledger.parquet`."""

    experiment: int
    hypothesis: str
    recipe: str
    plugin_source: str | None
    champion: str
    verdict: str | None
    reason: str | None
    stage: str | None
    predicted_speedup: float | None
    screen_speedup: float | None
    speedup: float | None
    held_out_speedup: float | None
    alpha: float | None
    elapsed_s: float
    repeat_of: int | None
    runs: str  # As JSON.
    format_version: int


@dataclass(frozen=True, kw_only=True)
class NoiseEstimate:
    """The comparison of a segment's first champion with itself on one workload."""

    workload: str
    baseline_median_s: float | None
    baseline_hits: int
    pairs: int
    noise_floor: float | None  # The relative half-width of the interval.
    log_ratio_sd: float | None = None  # The standard deviation of one pair's log cost ratio.


@dataclass(frozen=True, kw_only=True)
class SegmentStart:
    """A `began` event. Within its segment, the code, the data and the machine are constant."""

    champion: str
    first_experiment: int = 1
    manifest: str | None = None  # The `Manifest.id` of this segment's runs.
    driven_by: str | None = None
    noise: list[NoiseEstimate]
    profile: RecipeProfile


@dataclass(frozen=True, kw_only=True)
class ClosingComparison(Verdict):
    """The verdict on the last champion against the starting one, with its runs."""

    runs: list[RunExcerpt] = field(default_factory=list)

    def to_verdict(self) -> Verdict:
        """Return the verdict without the runs."""
        return Verdict(**{key.name: getattr(self, key.name) for key in fields(Verdict)})


@dataclass(frozen=True, kw_only=True)
class MissionEnd:
    """An `ended` event. The loop can resume after it if a budget is raised."""

    reason: str
    champion: str
    total: dict[Literal["workloads", "held_out"], ClosingComparison]


class Ledger:
    """The verified events in the research result `directory`, and the state that they produce."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / "ledger.jsonl"
        self._length_path = directory / "ledger.length"
        self._submission_path = directory / "ledger.submission"
        self._table_path = directory / "ledger.parquet"
        self.segments: list[SegmentStart] = []
        self.experiments: list[Experiment] = []
        self.end_events: list[MissionEnd] = []
        self.has_ended = False  # Whether the last event is `ended`.
        self.elapsed_s = 0.0
        self._events: list[JsonObject] = []
        self._read_events()

    @property
    def champions(self) -> list[Experiment]:
        """The confirmed experiments, in order."""
        return [experiment for experiment in self.experiments if experiment.verdict == "confirmed"]

    @property
    def segment_experiments(self) -> list[Experiment]:
        """The experiments of the current segment."""
        return self.experiments[self.segments[-1].first_experiment - 1 :]

    def append(self, event_type: str, elapsed_s: float, *records: object) -> None:
        """Write an event durably. It has the keys of all `records`: dataclasses or mappings."""
        event = {"event": event_type, "format_version": FORMAT_VERSION, "elapsed_s": elapsed_s}
        for record in records:
            event |= to_jsonable(record)
        event = json.loads(json.dumps(event))  # Hash the event as a reader will parse it.
        line = json.dumps(event | {"seal": self._compute_chain_hash(event)}).encode() + b"\n"
        self._apply_event(event)
        with self.path.open("a+b") as file:
            file.seek(max(0, file.tell() - 1))
            has_partial_line = file.read() not in (b"", b"\n")
            file.write(b"\n" + line if has_partial_line else line)
            file.flush()
            os.fsync(file.fileno())
        write_json(self._length_path, len(self._events))

    def mark_submission(self) -> None:
        """Record that a caller awaits the verdict of the next experiment."""
        write_json(self._submission_path, len(self.experiments) + 1)

    def find_submission(self) -> Experiment | None:
        """Return the experiment whose caller has not received its verdict, if there is one."""
        if not self._submission_path.exists():
            return None
        number = read_json(int, self._submission_path)
        return next((e for e in self.experiments if e.experiment == number), None)

    def clear_submission(self) -> None:
        """Record that the caller has received its verdict."""
        self._submission_path.unlink(missing_ok=True)

    def export_table(self) -> None:
        """Write `ledger.parquet`, with a row for each experiment in `ledger.jsonl`."""
        stored = Ledger(self.path.parent).experiments  # After a failed append, `self` is ahead.
        rows = [row | {"runs": json.dumps(row["runs"] or [])} for row in to_jsonable(stored)]
        table = pa.Table.from_pylist(rows, derive_arrow_schema(_ExperimentRow))
        write_parquet(self._table_path, table)

    def _compute_chain_hash(self, event: JsonObject) -> str:
        """Return the `seal` that `event` has if it is the next event."""
        return compute_digest(self._events[-1] if self._events else None, event)

    def _apply_event(self, event: JsonObject) -> None:
        """Validate the keys of `event`, and update the segments and experiments with it."""
        source = f"Event {len(self._events) + 1} of {self.path}"
        if event["event"] == "began":
            self.segments.append(validate_as(SegmentStart, event, source))
        elif event["event"] == "ended":
            self.end_events.append(validate_as(MissionEnd, event, source))
        elif event["event"] == "proposed":
            self.experiments.append(validate_as(Experiment, event, source))
        else:
            index = event["experiment"] - 1
            merged = to_jsonable(self.experiments[index]) | event
            self.experiments[index] = validate_as(Experiment, merged, source)
        self._events.append(event)
        self.has_ended = event["event"] == "ended"
        self.elapsed_s = event["elapsed_s"]

    def _read_events(self) -> None:
        """Apply each stored event. Raises `TramlabError` if the file was edited or truncated."""
        # Both are written after the ledger, so read them first: another process may be appending.
        expected_count = read_json(int, self._length_path) if self._length_path.exists() else 0
        exported_s = migrations.read_last_exported_time(self._table_path)
        lines = self.path.read_bytes().splitlines(keepends=True) if self.path.exists() else []
        for line_number, line in enumerate(lines, 1):
            try:
                event = json.loads(line)
            except ValueError, RecursionError:
                # A crash leaves a partial line, which the next append terminates. If the line
                # was a complete event, the next event's chain hash does not match.
                if line_number == len(lines) and line.endswith(b"\n") and line.strip():
                    raise CorruptFileError(self.path, f"line {line_number} is not JSON") from None
                continue
            self._apply_event(self._verify_event(event, line_number))
        event_count = len(self._events)
        if event_count < expected_count or self.elapsed_s < exported_s:
            fault = f"was cut short after event {event_count}" if lines else "is missing"
            source = self._length_path if event_count < expected_count else self._table_path
            raise TramlabError(
                f"{self.path} {fault}: {source.name} records later events. {_REMEDY}"
            )

    def _verify_event(self, event: object, line_number: int) -> JsonObject:
        """Check the format version and the chain hash of `event`, and return it without `seal`."""
        if not isinstance(event, dict) or not isinstance(event.get("format_version"), int):
            raise CorruptFileError(self.path, f"line {line_number} is not an event")
        validate_format_version(event["format_version"], FORMAT_VERSION, self.path)
        if event.pop("seal", None) != self._compute_chain_hash(event):
            raise TramlabError(
                f"{self.path} was edited or damaged at event {len(self._events) + 1}. {_REMEDY}"
            )
        return event
