"""Serializes a recipe for a run's process, wherever its class was defined."""

import io
import pickle
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from types import LazyImportType
from typing import Any, TypeAliasType

import cloudpickle

from tramlab import NodeInfo, Optimizer, Recipe, TramlabError

from ..config import RecipeSource, format_recipe
from ..provenance import PluginFile
from .code_digest import CodeDigest


@dataclass(frozen=True)
class PackedRecipe:
    """A recipe and its text. Without `pickled`, the text is first parsed in the run's process."""

    text: str
    digest: str = ""  # Of its settings, and of code that has no file.
    packages: frozenset[str] = frozenset()  # The unversioned packages that its code comes from.
    pickled: bytes | None = field(default=None, repr=False)
    source: Any = field(default=None, repr=False)  # A `RecipeSource`. Never sent to a worker.

    def to_recipe(self) -> Recipe:
        """Return the recipe. Where it was packed, `source` is used: unpickling alters its class."""
        if self.source is not None and not isinstance(self.source, str):
            return Recipe.parse(self.source)
        return Recipe.parse(self.text) if self.pickled is None else pickle.loads(self.pickled)


def pack_recipe(source: RecipeSource, plugin_files: Iterable[PluginFile] = ()) -> PackedRecipe:
    """Serialize `source` as it is now, for a process that has loaded `plugin_files`."""
    recipe, text = Recipe.parse(source), format_recipe(source).strip()
    try:
        code = CodeDigest(recipe, [file.module_name for file in plugin_files if file.module_name])
        pickled = _pickle_recipe(recipe, code.local_modules)
    except (pickle.PicklingError, TypeError, RecursionError) as error:
        raise TramlabError(
            f"{text} cannot be sent to the process that times it: {error}. "
            "Create that object inside a method, or move the class to a module of its own."
        ) from error
    return PackedRecipe(text, code.digest, frozenset(code.packages), pickled, source)


def _pickle_recipe(recipe: Recipe, local_modules: set[str]) -> bytes:
    """Pickle `recipe`, with everything from `local_modules` by value."""
    buffer = io.BytesIO()
    with ExitStack() as stack:
        for name in local_modules - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        _RecipePickler(buffer).dump(recipe)
    return buffer.getvalue()


class _RecipePickler(cloudpickle.Pickler):
    """Adds what cloudpickle lacks: lazy imports, and aliases and sentinels without a file."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, LazyImportType):
            return _return_argument, (value.resolve(),)
        is_local = getattr(value, "__module__", None) in cloudpickle.list_registry_pickle_by_value()
        if is_local and isinstance(value, TypeAliasType):
            return _create_alias, (value.__name__, value.__value__, value.__type_params__)
        if is_local and isinstance(value, sentinel):
            return sentinel, (value.__name__,)
        return super().reducer_override(value)


def _return_argument[T](value: T) -> T:
    return value


def _create_alias(name: str, value: Any, parameters: tuple[Any, ...]) -> TypeAliasType:
    return TypeAliasType(name, value, type_params=parameters)


@dataclass(frozen=True, kw_only=True)
class TruncatedRecipe(Recipe):
    """`recipe` with at most `epochs` in each stage, for warm-ups and checks."""

    recipe: Recipe
    epochs: int = 2

    def plan(self, node: NodeInfo) -> tuple[Optimizer, ...]:
        # An unsupported stage stays unchanged, so that the error quotes the user's settings.
        return tuple(
            stage
            if stage.unsupported(node)
            else replace(stage, epochs=min(stage.epochs, self.epochs))
            for stage in self.recipe.plan(node)
        )
