"""Writes derived files, such as reports, without replacing a file that a user wrote or edited.

A manifest in each directory maps the files that tramlab wrote to their SHA-256.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from tramlab import TramlabError
from tramlab.toolkit import write_atomically

from . import migrations
from .serialization import read_json, write_json

OWNERSHIP_FILE = ".written.json"


class ForeignFileError(TramlabError):
    """Writing would overwrite a file that tramlab does not own. The argument is its path."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} was not written by tramlab, or was edited, and would be overwritten. "
            "Move it, or choose another --out."
        )


def write_owned_files(directory: Path, files: Mapping[str, bytes]) -> list[Path]:
    """Write `files`, by path relative to `directory`, and return their paths.

    Raises `ForeignFileError`, and writes none, if one exists with content that is not recorded.
    """
    if directory.exists() and not directory.is_dir():
        raise TramlabError(f"{directory} is not a directory. Choose another --out.")
    manifest_path = directory / OWNERSHIP_FILE
    recorded = read_json(dict[str, str], manifest_path) if manifest_path.exists() else {}
    for path in migrations.find_unrecorded_report_files(directory):
        recorded.setdefault(
            path.relative_to(directory).as_posix(), _hash_content(path.read_bytes())
        )
    new = {name: _hash_content(content) for name, content in files.items()}
    # Until all are written, a file may have its old or its new hash.
    accepted = {name: f"{recorded.get(name, '')} {new[name]}" for name in files}
    for name in files:
        path = directory / name
        is_owned = path.is_file() and _hash_content(path.read_bytes()) in accepted[name].split()
        if path.exists(follow_symlinks=False) and not is_owned:
            raise ForeignFileError(path)
    directory.mkdir(parents=True, exist_ok=True)
    write_json(manifest_path, recorded | accepted)
    for name, content in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        write_atomically(directory / name, content)
    write_json(manifest_path, recorded | new)
    return [directory / name for name in files]


def _hash_content(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
