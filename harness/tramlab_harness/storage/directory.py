"""Opens a result directory for one command. Its `mission.json` binds it to one mission."""

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from uuid import uuid4

from filelock import FileLock, Timeout

from tramlab import TramlabError

from ..config import WorkloadConfig
from . import migrations
from .ownership import OWNERSHIP_FILE, ForeignFileError
from .schema import FORMAT_VERSION
from .serialization import read_json, validate_as, write_json
from .tables import TRIALS_FILE, TUNING_FILE, RunStore

MANIFEST_FILE = "mission.json"
VERDICT_FILE = "verdict.json"
FIELD_FILE = "field.json"
RANK_FILE = "rank.json"
GRID_FILE = "grid.json"
REPORT_FILE = "report.html"
_LEDGER_FILES = ("ledger.jsonl", "ledger.length", "ledger.parquet", "ledger.submission")
_RESULT_FILES = (
    *("runs.parquet", "traces.parquet", "pending", "trials", "study.sqlite3", "plots"),
    *(TUNING_FILE, TRIALS_FILE, VERDICT_FILE, FIELD_FILE, RANK_FILE, GRID_FILE, REPORT_FILE),
    *_LEDGER_FILES,
)


@dataclass(frozen=True, kw_only=True)
class MissionHeader:
    """The keys of a stored mission that readers of its directory need."""

    kind: str  # "run", "compare", "calibrate", "worth", "research", "field", "rank" or "grid".
    workloads: list[WorkloadConfig]
    baseline: str  # The recipe's text.
    study: str | None = None


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The content of `mission.json`."""

    format_version: int = FORMAT_VERSION
    id: str = field(default_factory=lambda: uuid4().hex[:8])
    mission: dict[str, Any]  # Its kind and its config. It never changes for a directory.
    code: str  # A digest of the code, the data and the machine.
    follows: str | None = None  # The id of the results that were archived when these began.
    finished: bool = False
    command: str  # The command that reproduces the results.
    baseline: str  # The `contestant` of the baseline's runs.

    @property
    def identity(self) -> dict[str, Any]:
        """The keys of `mission` that a later command in the same directory must repeat."""
        mutable_keys = ("seeds",) if self.mission.get("kind") == "compare" else ()
        return {key: value for key, value in self.mission.items() if key not in mutable_keys}

    def parse_header(self, source: object = MANIFEST_FILE) -> MissionHeader:
        """Return the typed view of `mission`. An error names the file `source`."""
        return validate_as(MissionHeader, migrations.upgrade_mission(self.mission), source)


def read_manifest(directory: Path) -> Manifest:
    """Read and validate the `mission.json` of `directory`."""
    path = directory / MANIFEST_FILE
    if not path.is_file():
        raise TramlabError(f"{directory} is not a result directory: it has no {MANIFEST_FILE}.")
    manifest = read_json(Manifest, path, FORMAT_VERSION)
    manifest.parse_header(path)
    return manifest


@dataclass(frozen=True)
class ResultDirectory:
    """A result directory whose lock this process holds."""

    path: Path
    manifest: Manifest
    store: RunStore


@contextlib.contextmanager
def open_directory(
    path: Path, requested: Manifest, code_change_error: str | None = None
) -> Iterator[ResultDirectory]:
    """Lock `path`, and start or resume the mission that `requested` describes.

    Results of other code are archived, except for a ledger. With `code_change_error`, a
    `TramlabError` with that message is raised instead.
    """
    with _lock_directory(path):
        manifest = _reconcile_manifest(path, requested, code_change_error)
        directory = ResultDirectory(path, manifest, RunStore(path))
        try:
            yield directory
        except BaseException:
            with contextlib.suppress(OSError):  # On a full disk, the pending files remain valid.
                directory.store.compact_tables()
            raise
        directory.store.compact_tables()
        if not manifest.finished:
            write_json(path / MANIFEST_FILE, replace(manifest, finished=True))


def _lock_directory(path: Path) -> contextlib.AbstractContextManager[object]:
    path.mkdir(parents=True, exist_ok=True)
    lock_path = path / ".lock"
    is_empty_file = lock_path.is_file() and lock_path.stat().st_size == 0
    if lock_path.exists(follow_symlinks=False) and not is_empty_file:  # Locking truncates it.
        raise ForeignFileError(lock_path)
    try:
        return FileLock(lock_path).acquire(timeout=0)
    except Timeout:
        raise TramlabError(
            f"Another tramlab command is using {path}. Wait, or choose another --out."
        ) from None


def _reconcile_manifest(path: Path, requested: Manifest, code_change_error: str | None) -> Manifest:
    """Return the stored manifest if its runs are reusable. Otherwise store `requested`."""
    names = [name for name in _RESULT_FILES if (path / name).exists(follow_symlinks=False)]
    if (path / MANIFEST_FILE).exists():
        stored = read_manifest(path)
        old, new = stored.identity, requested.identity
        if changed_keys := [key for key in new | old if new.get(key) != old.get(key)]:
            raise TramlabError(
                f"{path} holds another mission (it differs in {', '.join(changed_keys)}). "
                "Choose another --out."
            )
        if stored.code == requested.code:
            if new["kind"] == "compare" and stored.command != requested.command:
                stored = replace(stored, command=requested.command, finished=False)
                write_json(path / MANIFEST_FILE, stored)
            return stored
        if code_change_error:
            raise TramlabError(code_change_error)
        _archive_results(path, stored.id, [name for name in names if name not in _LEDGER_FILES])
        requested = replace(requested, follows=stored.id)
    elif names:
        raise TramlabError(
            f"{path} already has a {names[0]} that is not this mission's. Choose another --out."
        )
    write_json(path / MANIFEST_FILE, requested)
    return requested


def _archive_results(path: Path, manifest_id: str, names: list[str]) -> None:
    """Move the files `names` to `superseded-ID/`, so they are neither mixed in nor lost."""
    archive = path / f"superseded-{manifest_id}"
    archive.mkdir(exist_ok=True)
    for name in (MANIFEST_FILE, OWNERSHIP_FILE):
        if (path / name).exists():
            shutil.copy(path / name, archive)
    for name in names:
        (path / name).replace(archive / name)
