"""The default proposer: screen the field's leaders, mix the best by kind of node, then search.

Nodes are independent, so one screen of a `mix` measures a recipe for each kind of node.

The state is in the `notes` of each attempt: `parts` is the recipe for each kind of node, `first`
marks an initial screen, `start` names a warm start, and `trials` has each kind's Optuna trial.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import optuna
from optuna.distributions import distribution_to_json, json_to_distribution

from tramlab import MinibatchOptimizer, Optimizer, Recipe, TramlabError, plugins
from tramlab_plugins import Auto, Curves, Handoff, LinearStart, Mix, Multinomial

from ..tuning.search_space import suggest_value, vary_settings
from . import JsonObject, Proposal, Proposer

_FIELD_LEADER_COUNT = 2  # For each kind of node.
_SHORTLIST_SIZE = 3  # The best recipes of the initial screens, which each kind's study varies.
_FREEZE_PATIENCE = 20  # Epochs.
_UNSETTLED_PENALTY = 30.0  # A node that never settles costs this multiple of the champion's time.
_SCREENS_PER_CONFIRMATION = 12  # A confirmation costs about as much as this many screens.
_IMMEDIATE_CONFIRMATION_SPEEDUP = 1.5  # Noise is unlikely to explain this much.
_STARTUP_TRIAL_COUNT = 8
_MAX_SUGGESTIONS = 20  # After this many consecutive repeats, the search space is exhausted.
_WARM_STARTS: frozendict[str, Optimizer] = frozendict(
    linear=LinearStart(), curves=Curves(rows=2000, knots=8, min_delta=1e-3)
)

type RecipesByKind = Mapping[str, str]


class OptunaProposer(Proposer):
    """Screens a recipe for each kind of node at once, and mixes the best of each kind."""

    def propose(self, brief: JsonObject) -> Proposal | None:
        tried = {attempt["recipe"] for attempt in brief["attempts"]} | {brief["champion"]}
        return (
            _propose_initial_screen(brief, tried)
            or _propose_warm_start(brief, tried)
            or _propose_best_mix(brief, tried)
            or _propose_confirmation(brief)
            or _propose_trial(brief, tried)
        )


def _propose_initial_screen(brief: JsonObject, tried: set[str]) -> Proposal | None:
    """Return a screen, on all kinds of node, of the first initial recipe that is not in `tried`."""
    for recipe, hypothesis in _list_initial_recipes(brief):
        if recipe not in tried:
            notes = {"parts": dict.fromkeys(_list_node_kinds(brief), recipe), "first": True}
            return Proposal(hypothesis, recipe, 1.0, notes=notes, screen_only=True)
    return None


def _propose_warm_start(brief: JsonObject, tried: set[str]) -> Proposal | None:
    """Return a screen of each kind's best initial recipe after the next unused warm start."""
    used_starts = {attempt["notes"].get("start") for attempt in brief["attempts"]}
    for start in _WARM_STARTS:
        recipes = {
            kind: _prepend_warm_start(start, Recipe.parse(shortlist[0]), kind)
            for kind, shortlist in _select_shortlists(brief).items()
        }
        hypothesis = f"A convex start ({start}) saves the first steps of each kind's leader."
        proposal = _build_mix_proposal(hypothesis, recipes, 1.0, start=start)
        if start not in used_starts and proposal.recipe not in tried:
            return proposal
    return None


def _propose_best_mix(brief: JsonObject, tried: set[str]) -> Proposal | None:
    """Return a screen of the mix of each kind's best recipe, unless that mix is in `tried`."""
    recipes = {kind: _rank_recipes(brief, kind)[0] for kind in _list_node_kinds(brief)}
    hypothesis = "Nodes are independent, so the best recipe for each kind is also best in a mix."
    proposal = _build_mix_proposal(hypothesis, recipes, _predict_speedup(brief, recipes))
    return None if proposal.recipe in tried else proposal


def _propose_confirmation(brief: JsonObject) -> Proposal | None:
    """Return a confirmation of the best recipe that has only passed its screen, if one is due.

    It is expensive, so it is due only after a batch of screens, or for a large speedup.
    """
    attempts = brief["attempts"]
    submitted = {attempt["recipe"] for attempt in attempts if not attempt["screen_only"]}
    pending = [
        attempt
        for attempt in attempts
        if attempt["verdict"] == "inconclusive"
        and attempt["screen_speedup"]
        and attempt["recipe"] not in submitted
    ]
    if not pending:
        return None
    best = min(pending, key=lambda attempt: attempt["objective"])
    speedup = math.exp(brief["champion_objective"] - best["objective"])
    is_batch_complete = all(a["screen_only"] for a in attempts[-_SCREENS_PER_CONFIRMATION:])
    is_due = is_batch_complete or speedup >= _IMMEDIATE_CONFIRMATION_SPEEDUP
    if speedup < brief["acceptance"]["min_speedup"] or not is_due:
        return None
    hypothesis = f"The speedup in the screen of experiment {best['experiment']} holds on new data."
    return Proposal(hypothesis, best["recipe"], speedup)


def _propose_trial(brief: JsonObject, tried: set[str]) -> Proposal | None:
    """Return a screen of one trial from each kind's study, or None if all are in `tried`."""
    shortlists = {kind: sorted(recipes) for kind, recipes in _select_shortlists(brief).items()}
    studies = {kind: _restore_study(brief, kind, shortlists[kind]) for kind in shortlists}
    for _ in range(_MAX_SUGGESTIONS):
        recipes, trials = {}, {}
        for kind, study in studies.items():
            trial = study.ask()
            recipes[kind] = _suggest_recipe(trial, kind, shortlists[kind])
            spaces = {key: distribution_to_json(d) for key, d in trial.distributions.items()}
            trials[kind] = {"params": trial.params, "spaces": spaces, "among": shortlists[kind]}
        hypothesis = "Optuna expects a gain on some kind of node from these starts and settings."
        proposal = _build_mix_proposal(hypothesis, recipes, 1.0, trials=trials)
        if proposal.recipe not in tried:
            return proposal
    return None


def _build_mix_proposal(
    hypothesis: str, recipes: RecipesByKind, predicted_speedup: float, **notes: object
) -> Proposal:
    """Return a screen-only proposal of the `mix` of `recipes`. `auto` fits any other node."""
    arguments: dict[str, Any] = {kind: Recipe.parse(text) for kind, text in recipes.items()}
    if not {"ci", "cs"} <= recipes.keys():  # The held-out workloads may have the other kind.
        arguments["flexible"] = arguments.pop("ci", None) or arguments.pop("cs", None)
    covers_all_kinds = "classical" in recipes and len(recipes) > 1
    mix = Mix(**arguments, default=None if covers_all_kinds else Auto())
    notes = {"parts": recipes, **notes}
    return Proposal(hypothesis, str(mix), predicted_speedup, notes=notes, screen_only=True)


def _prepend_warm_start(start: str, recipe: Recipe, kind: str) -> str:
    """Return `recipe` as text, after the warm start named `start` if it and `kind` allow one."""
    allows_start = start in _WARM_STARTS and kind != "classical" and isinstance(recipe, Optimizer)
    return str(Handoff((_WARM_STARTS[start], recipe)) if allows_start else recipe)


def _restore_study(brief: JsonObject, kind: str, shortlist: list[str]) -> optuna.Study:
    """Return the study of `kind`, with the earlier trials on the same sorted `shortlist`."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(
        seed=len(brief["attempts"]), n_startup_trials=_STARTUP_TRIAL_COUNT
    )
    study = optuna.create_study(sampler=sampler)
    for attempt in brief["attempts"]:
        stored = attempt["notes"].get("trials", {}).get(kind)
        if stored and attempt["nodes"] and stored["among"] == shortlist:
            spaces = {name: json_to_distribution(text) for name, text in stored["spaces"].items()}
            value = fmean(_compute_log_costs(brief, attempt["nodes"], kind))
            study.add_trial(
                optuna.create_trial(params=stored["params"], distributions=spaces, value=value)
            )
    return study


def _suggest_recipe(trial: optuna.Trial, kind: str, shortlist: list[str]) -> str:
    """Return the recipe of `shortlist` that `trial` selects, with its settings and warm start."""
    index = trial.suggest_categorical("recipe", range(len(shortlist)))
    recipe = Recipe.parse(shortlist[index])
    recipe = vary_settings(recipe, partial(suggest_value, trial), prefix=f"{index}.")
    if kind == "classical" or not isinstance(recipe, Optimizer):
        return str(recipe)
    recipe = replace(recipe, restore_best=trial.suggest_categorical("restore_best", [False, True]))
    start = trial.suggest_categorical("start", ["none", *_WARM_STARTS])
    return _prepend_warm_start(start, recipe, kind)


def _list_node_kinds(brief: JsonObject) -> list[str]:
    """Return the kinds of node in the mission's workloads, sorted."""
    return sorted({node["kind"] for nodes in brief["nodes"].values() for node in nodes.values()})


def _list_initial_recipes(brief: JsonObject) -> Iterator[tuple[str, str]]:
    """Yield the field's leaders, then the other optimizers to screen, each with a hypothesis."""
    for kind in _list_node_kinds(brief):
        for leader in brief["field"][kind][:_FIELD_LEADER_COUNT]:
            work = f"{leader['speedup']:.2f} times less work than the tuned Adam"
            yield leader["recipe"], f"On {kind} nodes of the field, {leader['name']} needs {work}."
    for name, cls in plugins().get_classes("optimizers").items():
        if not issubclass(cls, Optimizer) or not _needs_initial_screen(cls):
            continue
        try:
            optimizer = cls()
        except TypeError, TramlabError:
            continue
        recipe = name
        if isinstance(optimizer, MinibatchOptimizer):
            # Without early stopping, a network can pass the screen's few draws and overfit others.
            patience = optimizer.freeze_patience or _FREEZE_PATIENCE
            recipe = str(replace(optimizer, restore_best=True, freeze_patience=patience))
        yield recipe, f"{name} at its defaults suits some kind of node better than the champion."


def _needs_initial_screen(cls: type[Optimizer]) -> bool:
    """Return False for the built-in warm starts, and minibatch optimizers (in the field)."""
    is_builtin = cls.__module__.startswith("tramlab_plugins.")
    return not (is_builtin and issubclass(cls, MinibatchOptimizer | LinearStart | Multinomial))


def _compute_log_costs(brief: JsonObject, profile: JsonObject, kind: str) -> list[float]:
    """Return, by workload, the log of the total settling time in `profile` of its `kind` nodes."""
    log_costs = []
    for workload, nodes in brief["nodes"].items():
        times_s = [
            profile.get(workload, {}).get(name, {}).get("seconds_to_settle")
            or _UNSETTLED_PENALTY * node["time"]["seconds"]
            for name, node in nodes.items()
            if node["kind"] == kind
        ]
        if times_s:
            log_costs.append(math.log(sum(times_s)))
    return log_costs


def _collect_profiles(
    brief: JsonObject, kind: str, initial_only: bool = False
) -> dict[str, JsonObject]:
    """Return the latest profile of each recipe that was screened on `kind`, by its text.

    `initial_only` keeps the initial screens. The champion is included only if it is the starting
    one: a proposed one may need a plugin, and counts through its `parts` if it has any.
    """
    attempts = brief["attempts"]
    is_starting_champion = all(attempt["recipe"] != brief["champion"] for attempt in attempts)
    profiles = {brief["champion"]: brief["profile"]} if is_starting_champion else {}
    for attempt in attempts:
        recipe = attempt["notes"].get("parts", {}).get(kind)
        if recipe and attempt["nodes"] and (attempt["notes"].get("first") or not initial_only):
            profiles[recipe] = attempt["nodes"]
    return profiles


def _rank_recipes(brief: JsonObject, kind: str, initial_only: bool = False) -> list[str]:
    """Return the recipes of `_collect_profiles`, by increasing mean log cost on nodes of `kind`."""
    profiles = _collect_profiles(brief, kind, initial_only)
    return sorted(profiles, key=lambda text: fmean(_compute_log_costs(brief, profiles[text], kind)))


def _select_shortlists(brief: JsonObject) -> dict[str, list[str]]:
    """Return, by kind, the best recipes among the initial screens and the starting champion."""
    return {
        kind: _rank_recipes(brief, kind, initial_only=True)[:_SHORTLIST_SIZE]
        for kind in _list_node_kinds(brief)
    }


def _predict_speedup(brief: JsonObject, recipes: RecipesByKind) -> float:
    """Return the geometric mean of the champion's costs over those of the screened `recipes`."""
    log_ratios = [
        champion_cost - cost
        for kind, recipe in recipes.items()
        for champion_cost, cost in zip(
            _compute_log_costs(brief, brief["profile"], kind),
            _compute_log_costs(brief, _collect_profiles(brief, kind)[recipe], kind),
        )
    ]
    return math.exp(fmean(log_ratios))
