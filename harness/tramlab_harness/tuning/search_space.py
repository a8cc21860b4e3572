"""Turns the search spaces of a recipe and its nested settings into Optuna suggestions."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, fields, replace
from functools import partial
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import BaseTrial

from tramlab import Choice, LogUniform, Recipe, Uniform
from tramlab.toolkit import (
    RecipeTemplate,
    SettingPath,
    Settings,
    find_explicit_settings,
    get_search_spaces,
    round_within,
)

type FixedPaths = frozenset[SettingPath]
# Returns a setting's new value from its name, its distribution and its current value.
type ValueChooser = Callable[[str, BaseDistribution, Any], Any]


def _to_distribution(space: Choice | Uniform) -> BaseDistribution:
    if isinstance(space, Choice):
        return CategoricalDistribution(space.values)
    log = isinstance(space, LogUniform)
    if isinstance(space.low, int):
        return IntDistribution(space.low, int(space.high), log=log)
    return FloatDistribution(space.low, space.high, log=log)


def vary_settings[S: Settings](
    settings: S, choose: ValueChooser, prefix: str = "", fixed: FixedPaths = frozenset()
) -> S:
    """Return a copy of `settings` in which `choose` sets each field that has a search space.

    Nested settings are varied too. Names start with `prefix`, and paths in `fixed` are kept.
    """
    chosen = {
        name: choose(prefix + name, _to_distribution(space), getattr(settings, name))
        for name, space in get_search_spaces(type(settings)).items()
        if (name,) not in fixed
    }
    settings = replace(settings, **chosen)
    nested = {
        name: _vary_nested(getattr(settings, name), choose, prefix + name, _get_paths(fixed, name))
        for name in (field.name for field in fields(settings))
    }
    return replace(settings, **nested)


def _get_paths(fixed: FixedPaths, key: str | int) -> FixedPaths:
    """Return the paths of `fixed` that start with `key`, without it."""
    return frozenset(path[1:] for path in fixed if path[:1] == (key,))


def _vary_nested(value: Any, choose: ValueChooser, name: str, fixed: FixedPaths) -> Any:
    if isinstance(value, Settings):
        # Optuna needs one distribution per name, and two classes may give a field two ranges.
        return vary_settings(value, choose, f"{name}.{type(value).__name__.lower()}.", fixed)
    if isinstance(value, tuple):
        return tuple(
            _vary_nested(item, choose, f"{name}{index}", _get_paths(fixed, index))
            for index, item in enumerate(value)
        )
    if isinstance(value, Mapping):
        return {
            key: _vary_nested(item, choose, f"{name}.{key}", _get_paths(fixed, key))
            for key, item in value.items()
        }
    return value


def suggest_value(trial: BaseTrial, name: str, space: BaseDistribution, current: Any) -> Any:
    """Return the value of `trial` for `name`. Bound to a trial, this is a `ValueChooser`."""
    if isinstance(space, CategoricalDistribution):
        return trial.suggest_categorical(name, space.choices)
    if isinstance(space, IntDistribution):
        return trial.suggest_int(name, space.low, space.high, log=space.log)
    assert isinstance(space, FloatDistribution)
    value = trial.suggest_float(name, space.low, space.high, log=space.log)
    return round_within(value, space.low, space.high)


class RecipeSearchSpace:
    """The spaces in the text of the recipe `source`, and those of its fields.

    With `keeps_explicit_settings`, a field that `source` sets is not searched.
    """

    def __init__(self, source: object, keeps_explicit_settings: bool = True) -> None:
        self._source = source
        self._template = RecipeTemplate(source) if isinstance(source, str) else None
        self._keeps_explicit_settings = keeps_explicit_settings

    def _build_recipe(self, choose: ValueChooser) -> Recipe:
        source = self._source
        if template := self._template:
            midpoint = template.get_midpoint()
            values = {
                name: choose(name, _to_distribution(space), midpoint[name])
                for name, space in template.spaces.items()
            }
            source = template.substitute(values)
        fixed = find_fixed_settings(source) if self._keeps_explicit_settings else frozenset()
        return vary_settings(Recipe.parse(source), choose, fixed=fixed)

    def suggest_recipe(self, trial: BaseTrial) -> Recipe:
        """Return the recipe with the values of `trial`. A finished trial repeats its values."""
        return self._build_recipe(partial(suggest_value, trial))

    def suggest_initial_recipe(self, trial: BaseTrial) -> Recipe:
        """Return the recipe with its own values, and the midpoint of any space in its text.

        `trial` was enqueued with `get_initial_params`, and records those.
        A value outside its space is not recorded, since Optuna would sample another instead.
        """
        params = self.get_initial_params()

        def record_value(name: str, space: BaseDistribution, current: Any) -> Any:
            if name in params:
                suggest_value(trial, name, space, current)
            return current

        return self._build_recipe(record_value)

    def get_initial_params(self) -> dict[str, Any]:
        """Return the initial recipe as Optuna parameters, except values outside their space."""
        params = {}

        def record_value(name: str, space: BaseDistribution, current: Any) -> Any:
            value = str(current) if isinstance(current, Settings) else current
            if _is_in_space(value, space):
                params[name] = value
            return current

        self._build_recipe(record_value)
        return params


def _is_in_space(value: Any, space: BaseDistribution) -> bool:
    if isinstance(space, CategoricalDistribution):
        return value in space.choices
    assert isinstance(space, IntDistribution | FloatDistribution)
    return isinstance(value, int | float) and space.low <= value <= space.high


def find_fixed_settings(source: object) -> FixedPaths:
    """Return the settings that text spells out, or that an object changes from its defaults."""
    if isinstance(source, str):
        return find_explicit_settings(source)
    if isinstance(source, partial):
        return frozenset((name,) for name in source.keywords)
    return frozenset(_list_changed_paths(source, ()))


def _list_changed_paths(value: Any, path: SettingPath) -> Iterator[SettingPath]:
    if isinstance(value, Settings):
        for field in fields(value):
            item = getattr(value, field.name)
            if field.default is MISSING or item != field.default:
                yield (*path, field.name)
                yield from _list_changed_paths(item, (*path, field.name))
    elif isinstance(value, tuple | Mapping):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _list_changed_paths(item, (*path, key))
