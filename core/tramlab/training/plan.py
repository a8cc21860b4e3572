"""Resolves a recipe and the options of `fit` to each node's stages, before any work is done."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from ..errors import TramlabError, UnsupportedError, format_names, suggest_name
from ..optim.adapter import disable_fusion_if_hooked
from ..optim.problem import NodeInfo
from ..optim.recipes import Optimizer, Recipe

type Stages = tuple[Optimizer, ...]

_MINIBATCH_OPTIONS = ("lr", "batch_size", "schedule", "average")
_OTHER_ARGUMENTS = ("learning_rate", "plateau_patience", "optimizer", "nodes", "seed")


def plan_stages(recipe: Recipe, nodes: list[NodeInfo], options: Mapping[str, Any]) -> list[Stages]:
    """Return the stages of `recipe` for each of `nodes`, with `options` applied.

    An option sets the setting of that name of `recipe`, or else of every nested recipe and stage
    that has one. An unused option raises `TramlabError`, an unsupported node `UnsupportedError`.
    """
    overrides = _OptionOverrides(options)
    configured = overrides.apply_to_recipe(recipe)
    if names := overrides.names:
        nodes = [replace(node, options=names) for node in nodes]
    plans = [overrides.apply_to_stages(configured.plan(node), node.name) for node in nodes]
    overrides.validate_all_used(recipe)
    _validate_supported(nodes, plans)
    return disable_fusion_if_hooked(plans)


class _OptionOverrides:
    """Applies each option to the fields of that name. Of the stages, the last gets `epochs`."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = dict(options)
        rates = self._options.pop("learning_rate", self._options.pop("lr", None))
        if rates is not None:
            self._options["lr"] = rates
        self._plateau_patience = self._options.pop("plateau_patience", None)
        if (fuse := options.get("fuse", "auto")) not in ("auto", True, False):
            raise TramlabError(f"fuse must be 'auto', True or False, got {fuse!r}.")
        self._accepted_names = {"fuse"}
        # Validation is slow, and most nodes share their stages. The cache holds the original stage
        # so that its id is not reused.
        self._cache: dict[tuple[int, bool, str], tuple[Optimizer, Optimizer]] = {}

    @property
    def names(self) -> frozenset[str]:
        """The names of the stage settings that the options override."""
        implied_names = () if self._plateau_patience is None else ("schedule",)
        return frozenset((*self._options, *implied_names))

    def apply_to_recipe(self, recipe: Recipe) -> Recipe:
        """Return `recipe` with the options applied, and consume those that are its own settings.

        An `Optimizer` is unchanged, since it gets the options as a stage.
        """
        if not self._options or isinstance(recipe, Optimizer):
            return recipe
        settings = self._select_settings(recipe)
        for name in settings:
            del self._options["lr" if name == "learning_rate" else name]
        return self._apply_to_nested(replace(recipe, **settings) if settings else recipe)

    def _select_settings(self, recipe: Recipe) -> dict[str, Any]:
        """Return the options that are fields of `recipe`. Rates by node apply only to stages."""
        options = dict(self._options)
        names = {field.name for field in fields(recipe) if field.init}
        rate = options.pop("lr", None)
        if rate is not None and not isinstance(rate, Mapping):
            rate_name = "lr" if "lr" in names else "learning_rate"
            options[rate_name] = rate
            if rate_name in names:
                self._accepted_names.add("lr")
        self._accepted_names |= names
        return {name: value for name, value in options.items() if name in names}

    def _apply_to_nested(self, value: Any) -> Any:
        """Return `value`, a recipe or a setting, with the options applied to the recipes in it."""
        if isinstance(value, Recipe) and not isinstance(value, Optimizer):
            children = {field.name: getattr(value, field.name) for field in fields(value)}
            changes = {name: self._apply_to_nested(child) for name, child in children.items()}
            changes |= self._select_settings(value)
            changes = {name: new for name, new in changes.items() if new is not children[name]}
            return replace(value, **changes) if changes else value
        if type(value) in (tuple, list):
            return type(value)(map(self._apply_to_nested, value))
        if type(value) in (dict, frozendict):
            return type(value)({key: self._apply_to_nested(item) for key, item in value.items()})
        return value

    def apply_to_stages(self, stages: Stages, node_name: str) -> Stages:
        """Return the `stages` of the node `node_name` with the options applied."""
        if not self._options and self._plateau_patience is None:
            return tuple(stages)
        options = dict(self._options)
        if isinstance(options.get("lr"), Mapping):
            rates = options.pop("lr")
            if node_name in rates:
                options["lr"] = rates[node_name]
        *earlier, last = stages
        without_epochs = {name: value for name, value in options.items() if name != "epochs"}
        changed = [self._apply_to_stage(stage, without_epochs) for stage in earlier]
        return (*changed, self._apply_to_stage(last, options))

    def _apply_to_stage(self, stage: Optimizer, options: dict[str, Any]) -> Optimizer:
        """Return `stage` with those `options` that are its fields, cached across nodes."""
        key = (id(stage), "epochs" in options, repr(options.get("lr")))
        if key not in self._cache:
            names = {field.name for field in fields(stage)}
            self._accepted_names |= names
            changed = replace(stage, **{name: options[name] for name in options.keys() & names})
            self._cache[key] = (stage, self._apply_plateau_patience(changed))
        return self._cache[key][1]

    def _apply_plateau_patience(self, stage: Any) -> Optimizer:
        """Return `stage` with `plateau_patience` set on its scheduler, if that has a `patience`."""
        if self._plateau_patience is None or not hasattr(
            getattr(stage, "schedule", None), "patience"
        ):
            return stage
        self._accepted_names.add("plateau_patience")
        return replace(stage, schedule=replace(stage.schedule, patience=self._plateau_patience))

    def validate_all_used(self, recipe: Recipe) -> None:
        """Raise `TramlabError` for an option that no stage of `recipe` accepted."""
        if self._plateau_patience is not None and "plateau_patience" not in self._accepted_names:
            raise TramlabError(
                f"plateau_patience={self._plateau_patience!r} needs an "
                "optimizer with schedule='plateau'."
            )
        if unused := self._options.keys() - self._accepted_names:
            name = min(unused)
            suggestion = suggest_name(name, sorted(self._accepted_names.union(_OTHER_ARGUMENTS)))
            if name in _MINIBATCH_OPTIONS:
                suggestion = "Pass optimizer='adam', or another that takes minibatches."
            display_name = "learning_rate" if name == "lr" else name
            raise TramlabError(
                f"{display_name!r} is not an option of {recipe} on these nodes. {suggestion}"
            )


def _validate_supported(nodes: list[NodeInfo], plans: list[Stages]) -> None:
    """Raise `UnsupportedError` that lists every node that a stage of its plan cannot fit."""
    names_by_reason: dict[tuple[str, str], list[str]] = {}
    for node, stages in zip(nodes, plans):
        for stage in stages:
            if reason := stage.unsupported(node):
                names_by_reason.setdefault((str(stage), reason), []).append(node.name)
    if names_by_reason:
        raise UnsupportedError(
            " ".join(
                f"{stage} cannot fit {format_names(names)}: {reason}"
                for (stage, reason), names in names_by_reason.items()
            )
        )
