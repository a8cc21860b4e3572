"""The source code that a result depends on, and digests that detect a change to it."""

import ast
import hashlib
import importlib
import json
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from importlib import metadata
from importlib.machinery import ModuleSpec
from pathlib import Path

lazy from tramlab import plugins

from .system import LIBRARIES, get_versions, strip_local_version

TRAMLAB_PACKAGES = ("tramlab", "tramlab_plugins", "tramlab_harness", "tramlab_missions")
# A version number or `hash_tramlab_code` covers these, so dependency scans stop at them.
VERSIONED_PACKAGES = frozenset({*TRAMLAB_PACKAGES, *LIBRARIES, *sys.stdlib_module_names})
_DOTTED_NAME = re.compile(r"(?<![\w.])([^\W\d]\w*)\.[^\W\d]")  # Captures its top package.


def compute_digest(*values: object) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of `values`. Stored files rely on the method."""
    text = json.dumps(values, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def get_top_package(module_name: str) -> str:
    """Return the part of `module_name` before its first dot."""
    return module_name.partition(".")[0]


def find_package(package: str) -> ModuleSpec | None:
    """Return the spec that a new process with this `sys.path` would import for `package`."""
    if package == "__main__":
        return None
    specs = (finder.find_spec(package, None) for finder in sys.meta_path)
    return next(filter(None, specs), None)


def _find_locations(package: str) -> list[Path]:
    """Return the directories of a package, or the file of a single module."""
    spec = find_package(package)
    if spec is None:
        return []
    if spec.submodule_search_locations:
        return list(map(Path, spec.submodule_search_locations))
    return [Path(spec.origin)] if spec.has_location and spec.origin else []


def _list_source_files(package: str) -> Iterator[Path]:
    for location in _find_locations(package):
        yield from sorted(location.rglob("*.py")) if location.is_dir() else [location]


def _list_imported_packages(source: str | bytes) -> Iterator[str]:
    """Yield the top package of every absolute import in `source`, also inside functions."""
    try:
        tree = ast.parse(source)
    except SyntaxError, ValueError, RecursionError:
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (get_top_package(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield get_top_package(node.module)


@dataclass
class _DependencyScan:
    """The transitive imports of some files: local source files, and installed distributions."""

    files: list[Path] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    local_packages: list[str] = field(default_factory=list)  # Those whose files are in `files`.
    _visited: set[str] = field(default_factory=lambda: set(VERSIONED_PACKAGES))

    @classmethod
    def from_roots(cls, paths: Iterable[Path], packages: Iterable[str]) -> _DependencyScan:
        """Scan the files at `paths`, and `packages`."""
        scan = cls()
        for path in paths:
            scan.add_file(path)
        for package in packages:
            scan.add_package(package)
        return scan

    def add_file(self, path: Path) -> None:
        """Add the file at `path`, and every package that it imports."""
        if path not in self.files:
            self.files.append(path)
            for package in _list_imported_packages(path.read_bytes()):
                self.add_package(package)

    def add_package(self, package: str) -> None:
        """Add the version of `package` if it is installed, and otherwise its source files."""
        if package in self._visited:
            return
        self._visited.add(package)
        # An installer writes its metadata beside the package, in whichever directory that is.
        directories = (location.parent for location in _find_locations(package))
        has_metadata = any(any(directory.glob("*.dist-info")) for directory in directories)
        if has_metadata and (names := self._distributions.get(package)):
            self.versions |= {name: metadata.version(name) for name in names}
            return
        self.local_packages.append(package)
        for path in _list_source_files(package):
            self.add_file(path)

    @cached_property
    def _distributions(self) -> dict[str, list[str]]:
        return dict(metadata.packages_distributions())


def read_local_modules(
    recipe: str, plugin_source: str | None, directory: Path | None = None
) -> dict[str, str]:
    """Return the source of each uninstalled module that `recipe` or `plugin_source` depends on.

    A key is a path such as "package/module.py". `directory` is searched before `sys.path`.
    Nothing is imported.
    """
    packages = [*_DOTTED_NAME.findall(recipe), *_list_imported_packages(plugin_source or "")]
    original_path = list(sys.path)
    sys.path[:0] = [str(directory.resolve())] if directory else []
    try:
        importlib.invalidate_caches()  # A proposer may have created the file just now.
        return {
            path.relative_to(root).as_posix(): path.read_text("utf-8-sig", errors="replace")
            for package in _DependencyScan.from_roots((), packages).local_packages
            for location in _find_locations(package)
            for path in _list_source_files(package)
            if path.suffix == ".py" and path.is_relative_to(root := location.parent)
        }
    finally:
        sys.path[:] = original_path


def list_local_files(plugin_paths: Iterable[Path], packages: Iterable[str]) -> list[Path]:
    """Return the uninstalled source files of `plugin_paths`, `packages` and their imports."""
    return _DependencyScan.from_roots(plugin_paths, packages).files


def _hash_files(paths: Iterable[Path]) -> list[str]:
    return sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in paths)


def hash_tramlab_code() -> str:
    """Return a digest of tramlab's source, as it is on disk now, and of the library releases."""
    paths = (path for package in TRAMLAB_PACKAGES for path in _list_source_files(package))
    releases = {name: strip_local_version(version) for name, version in get_versions().items()}
    return compute_digest(_hash_files(paths), releases)


def hash_code(plugin_paths: Iterable[Path], recipe_packages: Iterable[str]) -> str:
    """Return a digest of tramlab, all plugins with their imports, and `recipe_packages`."""
    entry_points = metadata.entry_points(group="tramlab")
    plugin_packages = {get_top_package(entry.module) for entry in entry_points}
    scan = _DependencyScan.from_roots(plugin_paths, ())
    for package in sorted(plugin_packages - VERSIONED_PACKAGES):
        for path in _list_source_files(package):
            scan.add_file(path)
    # An author may reinstall a package under the same version, so its source is hashed too.
    recipe_paths: list[Path] = []
    for package in sorted(set(recipe_packages) - VERSIONED_PACKAGES):
        scan.add_package(package)
        recipe_paths += _list_source_files(package)
    file_hashes = _hash_files({*scan.files, *recipe_paths})
    return compute_digest(hash_tramlab_code(), file_hashes, scan.versions | get_versions())


@dataclass(frozen=True)
class PluginFile:
    """A plugin file and the local modules that it imports, as they were when a command started."""

    path: Path
    sources: dict[str, bytes] = field(repr=False)  # By path relative to the plugin's directory.
    module_name: str | None = None  # In the command's process, if it is loaded there.

    @classmethod
    def from_path(cls, path: Path) -> PluginFile:
        """Register the plugin at `path` in this process, and read its sources."""
        module = plugins().load_file(path)
        path = path.resolve()
        scan = _DependencyScan()
        scan.add_file(path)
        sources = {
            file.relative_to(path.parent).as_posix(): file.read_bytes()
            for file in scan.files
            if file.is_relative_to(path.parent)
        }
        return cls(path, sources, module.__name__)

    def load_in_run(self, scratch_directory: Path) -> None:
        """Register the original if it is unchanged here, or else a copy in `scratch_directory`."""
        path = self.path
        if not self._is_unchanged():
            path = self._write_copy(scratch_directory)
            sys.path.insert(0, str(path.parent))  # The original's directory may be on it too.
        module = plugins().load_file(path)
        if self.module_name:  # Pickled recipes refer to the module by this name.
            sys.modules[self.module_name] = module

    def _is_unchanged(self) -> bool:
        expected = {self.path.parent / name: source for name, source in self.sources.items()}
        return all(path.is_file() and path.read_bytes() == expected[path] for path in expected)

    def _write_copy(self, scratch_directory: Path) -> Path:
        directory = scratch_directory / compute_digest(self.sources)
        for name, source in self.sources.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(source)
        return directory / self.path.name


@dataclass(frozen=True)
class ModuleSnapshot(PluginFile):
    """Recorded `sources` of modules, which a run imports even if their files have changed."""

    def load_in_run(self, scratch_directory: Path) -> None:
        """Put a copy on `sys.path`, unless the importable modules equal the recorded ones.

        The originals are preferred, since they may have data files or extensions beside them.
        """
        packages = {Path(name).parts[0].removesuffix(".py") for name in self.sources}
        current = read_local_modules("", "\n".join(f"import {package}" for package in packages))
        if all(current.get(name) == source.decode() for name, source in self.sources.items()):
            return
        sys.path.insert(0, str(self._write_copy(scratch_directory).parent))
        for name in [name for name in sys.modules if get_top_package(name) in packages]:
            del sys.modules[name]  # A mission's plugin may have imported another of that name.
