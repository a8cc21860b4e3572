"""Plugin discovery. A faulty plugin is reported without affecting the others."""

import importlib.util
import keyword
import sys
import warnings
import zlib
from collections.abc import Mapping
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType

import pluggy

from ..errors import PluginWarning, TramlabError, suggest_name
from . import hooks

_HOOK_PREFIX = "tramlab_"
_HOOK_NAMES = tuple(name for name in vars(hooks) if name.startswith(_HOOK_PREFIX))

# The families that recipes refer to. A fit needs no other, so an entry point named after another
# family's hook is loaded only when that family is requested.
_RECIPE_FAMILIES = ("optimizers", "schedulers")


class PluginRegistry:
    """The plugins of one process. A family is the classes of one hook, such as "optimizers"."""

    def __init__(self) -> None:
        self.manager = pluggy.PluginManager("tramlab")
        self.manager.add_hookspecs(hooks)
        self._origins: dict[int, str] = {}  # Package or file name, by `id(plugin)`.
        self._classes_by_family: dict[str, dict[str, type]] = {}
        self._deferred_entry_points: dict[str, list[EntryPoint]] = {}

    def load_installed(self) -> None:
        """Register the entry points of the group `tramlab`, deferring those that no fit needs."""
        installed = entry_points(group="tramlab")
        for entry_point in sorted(
            installed, key=lambda point: (_get_package_name(point), point.name)
        ):
            family = entry_point.name.removeprefix(_HOOK_PREFIX)
            if entry_point.name in _HOOK_NAMES and family not in _RECIPE_FAMILIES:
                self._deferred_entry_points.setdefault(family, []).append(entry_point)
            else:
                self._load_entry_point(entry_point)

    def _load_entry_point(self, entry_point: EntryPoint) -> None:
        """Import and register `entry_point`. A failure issues a `PluginWarning`."""
        try:
            self.register(entry_point.load(), _get_package_name(entry_point))
        except (Exception, SystemExit) as error:
            _warn_about_plugin(
                f"The plugin package {_get_package_name(entry_point)!r} could not be loaded: "
                f"{_format_error(error)}"
            )

    def load_file(self, path: str | Path) -> ModuleType:
        """Import and register the plugin file at `path`, once, and return its module.

        Its directory is appended to `sys.path`. A failure raises `TramlabError`.
        """
        path = Path(path).resolve()
        name = f"tramlab_plugin_{zlib.crc32(str(path).encode()):x}"
        if name in sys.modules and self.manager.is_registered(sys.modules[name]):
            return sys.modules[name]
        spec = importlib.util.spec_from_file_location(name, path)
        if not path.is_file() or spec is None or spec.loader is None:
            raise TramlabError(f"The plugin {path} is not a Python file.")
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        sys.path.append(str(path.parent))
        try:
            spec.loader.exec_module(module)
            self._validate_unique_names(module)
            self.register(module, path.name)
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            message = f"The plugin {path.name} could not be loaded: {_format_error(error)}"
            raise TramlabError(message) from error
        return module

    def _validate_unique_names(self, module: ModuleType) -> None:
        """Raise `TramlabError` if `module` lists a name that is already registered.

        Otherwise another class would silently replace the one that the user asked to load.
        """
        for hook in (hook for hook in _HOOK_NAMES if hasattr(module, hook)):
            family = hook.removeprefix(_HOOK_PREFIX)
            classes = _validate_hook_result(getattr(module, hook)() or {}, family)
            if duplicates := classes.keys() & self.get_classes(family).keys():
                raise TramlabError(
                    f"the name {min(duplicates)!r} is taken by another plugin. Choose another"
                )

    def register(self, plugin: object, origin: str = "a plugin") -> None:
        """Register the `@tramlab.hookimpl` functions of `plugin`, which messages call `origin`."""
        for name in (name for name in dir(plugin) if name.startswith(_HOOK_PREFIX)):
            getattr(plugin, name)  # Resolves a lazy import, which pluggy would not inspect.
        hook_names = {
            name
            for name in dir(plugin)
            if self.manager.parse_hookimpl_opts(plugin, name) is not None
        }
        if unknown := hook_names.difference(_HOOK_NAMES):
            raise TramlabError(
                f"{min(unknown)} is not a hook. {suggest_name(min(unknown), _HOOK_NAMES)}"
            )
        if not hook_names:
            raise TramlabError(
                f"It has no hook. Mark one of {', '.join(_HOOK_NAMES)} with @tramlab.hookimpl."
            )
        self.manager.register(plugin, name=f"{origin}:{id(plugin)}")
        self._origins[id(plugin)] = origin
        self._classes_by_family.clear()

    def unregister(self, plugin: object) -> None:
        """Remove a `plugin` that `register` added."""
        self.manager.unregister(plugin)
        self._classes_by_family.clear()

    def get_classes(self, family: str) -> dict[str, type]:
        """Return the classes of `family` by name. For a duplicate, a built-in or the first wins."""
        if family not in self._classes_by_family:
            for entry_point in self._deferred_entry_points.pop(family, ()):
                self._load_entry_point(entry_point)
            self._classes_by_family[family] = self._collect_classes(family)
        return self._classes_by_family[family]

    def _collect_classes(self, family: str) -> dict[str, type]:
        """Call every hook of `family` and merge the classes, warning on errors and duplicates."""
        collected: dict[str, type] = {}
        origins: dict[str, str] = {}
        implementations = getattr(self.manager.hook, _HOOK_PREFIX + family).get_hookimpls()
        for hook in sorted(
            implementations,
            key=lambda implementation: self._origins[id(implementation.plugin)] != "tramlab",
        ):
            origin = self._origins[id(hook.plugin)]
            try:
                classes = _validate_hook_result(hook.function() or {}, family)
            except Exception as error:
                _warn_about_plugin(
                    f"The {family} of {origin!r} could not be listed: {_format_error(error)}"
                )
                continue
            for name, cls in classes.items():
                if name in collected:
                    _warn_about_plugin(
                        f"Both {origins[name]!r} and {origin!r} define {name!r}. "
                        f"Only the one from {origins[name]!r} is used."
                    )
                else:
                    collected[name], origins[name] = cls, origin
        return collected


def _validate_hook_result(classes: Mapping[str, type], family: str) -> Mapping[str, type]:
    """Return `classes`, or raise `TypeError` if it is not a valid hook result for `family`."""
    if not isinstance(classes, Mapping):
        raise TypeError(f"the hook must return a mapping from name to class, got {classes!r}")
    for name, cls in classes.items():
        if not isinstance(cls, type):
            raise TypeError(f"{name!r} must be a class, not an instance")
        if family not in _RECIPE_FAMILIES:
            continue
        if not name.isidentifier() or keyword.iskeyword(name):
            raise TypeError(f"{name!r} must be a valid Python name, so that a recipe can use it")
        if getattr(cls, "family", None) != family:
            raise TypeError(
                f"{name!r} must subclass tramlab.Recipe (as TorchOptimizer does) or "
                "tramlab.Scheduler"
            )
    return classes


def _get_package_name(entry_point: EntryPoint) -> str:
    """Return the name of the distribution that declares `entry_point`, or else its own name."""
    return entry_point.dist.name if entry_point.dist else entry_point.name


def _format_error(error: BaseException) -> str:
    """Return the type name and message of `error`."""
    return f"{type(error).__name__}: {error}"


def _warn_about_plugin(message: str) -> None:
    """Issue `message` as a `PluginWarning`."""
    warnings.warn(message, PluginWarning, stacklevel=3)


@cache
def plugins() -> PluginRegistry:
    """Return this process's plugin registry.

    Installed plugins are loaded on the first call, never at import.

    Returns
    -------
    The registry. Its `load_file(path)` adds a plugin file.
    """
    registry = PluginRegistry()
    registry.load_installed()
    return registry
