"""`field.json`: each member's work to the target on every draw, and the protocol behind it."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

lazy import tramlab_missions
lazy from tramlab import TramlabError
lazy from tramlab.toolkit import write_atomically

lazy from .directory import FIELD_FILE
lazy from .serialization import read_json, to_jsonable

FORMAT_VERSION = 1
BASELINE_NAME = "baseline (tuned Adam)"

type EliminationStage = Literal["tuning", "first draw"]


@dataclass(frozen=True, kw_only=True)
class FieldEntry:
    """One member's results."""

    name: str  # As the mission lists it.
    recipe: str  # With the settings that it ran with.
    lr: float | None = None  # The tuned learning rate, if it has one to tune.
    dropped_after: EliminationStage | None = None
    fault: str = ""  # The status and reason of its first run that did not finish.
    work: dict[str, list[int | None]]  # By workload and draw. None is a miss.


@dataclass(frozen=True, kw_only=True)
class FieldWorkload:
    """What the table stores of one workload."""

    kind: str  # Of its fitted nodes: "ci", "cs" or "classical".
    budget_work: float  # The cost of a miss.


@dataclass(frozen=True, kw_only=True)
class FieldTable:
    """The content of `field.json`."""

    format_version: int = FORMAT_VERSION
    fingerprint: str  # Of the workloads and the baseline.
    versions: dict[str, str]
    protocol: dict[str, Any]  # The mission's keys, without its members.
    courses: dict[str, FieldWorkload]  # By workload name.
    baseline: FieldEntry
    members: list[FieldEntry]


def read_field_table(path: Path | None = None) -> FieldTable:
    """Read the table in the file or result directory `path`, or by default the shipped one."""
    path = path or Path(tramlab_missions.__file__).parent / "suites"
    path = path / FIELD_FILE if path.is_dir() else path
    if not path.is_file():
        raise TramlabError(f"There is no {path}. Leave out --field to use the table that ships.")
    return read_json(FieldTable, path, FORMAT_VERSION)


def write_field_table(directory: Path, table: FieldTable) -> None:
    """Write `table` into `directory`, with the draws of each workload on one line."""
    text = json.dumps(to_jsonable(table), indent=1)
    text = re.sub(r"\[\n[\s\d,nul]+\]", lambda match: "".join(match[0].split()), text)
    write_atomically(directory / FIELD_FILE, f"{text}\n".encode())
