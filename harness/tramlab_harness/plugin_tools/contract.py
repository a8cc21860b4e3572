"""The plugin contract: one check for each requirement, on a small DAG with every kind of edge."""

import annotationlib
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from optuna.distributions import CategoricalDistribution

from tramlab import (
    CausalFlowDAG,
    ContinuousNode,
    FitResult,
    MinibatchOptimizer,
    NominalNode,
    Optimizer,
    OrdinalNode,
    Recipe,
    Scheduler,
    Spec,
    Status,
    UnsupportedError,
)
from tramlab.toolkit import describe_nodes, format_names
from tramlab_plugins import LBFGS, Adam, Constant, Handoff

from ..execution.recipes import TruncatedRecipe
from ..tuning.search_space import vary_settings
from .monitors import GlobalSettingsMonitor, record_false_convergence

_SPEC: Spec = {
    "root": ContinuousNode(),
    "linear": ContinuousNode({"root": "ls"}),
    "linear_ordinal": OrdinalNode(3, {"root": "ls", "linear": "ls"}),
    "intercept": ContinuousNode({"root": "ci"}),
    "intercept_twin": ContinuousNode({"root": "ci", "linear": "ci"}),
    "nominal": NominalNode(3, ["root"], ci_hidden=(8, 8)),
    "shift": OrdinalNode(4, {"root": "cs", "linear_ordinal": "ls"}, cs_hidden=(8, 8)),
}
_ROW_COUNT = 400  # Below the default batch size, so a stepper gets the stored rows and no copy.
_EPOCHS = 40  # Enough for any working method to lower the NLL.
_SHORT_EPOCHS = 5  # For comparing two fits, before rounding errors make them diverge.
_LONG_EPOCHS = 300  # For a stepper that returns CONVERGED late.
_NLL_TOLERANCE = 1e-4  # The rounding error of an NLL in float32.
_FUSION_TOLERANCE = 2e-3  # A stack sums in another order, and a sign-based update magnifies that.
_HANDOFF_TOLERANCE = 0.25  # A new optimizer raises the NLL by less than this; a restart by more.
_SENTINEL_SEED = 0x5EED_CAFE  # No plugin that seeds torch would choose it.


class ContractViolationError(Exception):
    """A recipe failed a check. The message says what to change."""


class _TestFit(NamedTuple):
    flow: CausalFlowDAG
    result: FitResult


def _simulate_data() -> pd.DataFrame:
    """Return a new copy of the same rows for `_SPEC` on each call."""
    root, *noise = np.random.default_rng(0).logistic(size=(len(_SPEC), _ROW_COUNT))
    columns = {
        "root": root,
        "linear": root + noise[0],
        "linear_ordinal": np.searchsorted([-1, 1], root + noise[1]),
        "intercept": root + noise[2],
        "intercept_twin": noise[3] - root,
        "shift": np.searchsorted([-2, 0, 2], root + noise[4]),
        "nominal": np.searchsorted([-1, 1], root + noise[5]),
    }
    return pd.DataFrame(columns)


class ContractChecker:
    """The checks of `recipe`, which raise `ContractViolationError`.

    `monitor` must have been created before the plugins were imported.
    """

    def __init__(self, recipe: Recipe, monitor: GlobalSettingsMonitor) -> None:
        self._recipe = recipe
        self._monitor = monitor
        self._changes_on_import = monitor.list_changes()
        self._data = _simulate_data()
        self._supported_nodes = list(_SPEC)

    def get_checks(self) -> dict[str, Callable[[], None]]:
        """Return the checks by their names in the output. The first selects the others' nodes."""
        return {
            "runs": self._check_node_support,
            "has a text form": self._check_text_form,
            "descends": self._check_descent,
            "follows its rate": self._check_learning_rate,
            "is deterministic": self._check_determinism,
            "leaves the data alone": self._check_data_unchanged,
            "leaves other nodes alone": self._check_node_independence,
            "leaves global state alone": self._check_global_state,
            "survives a handoff": self._check_handoff,
            "has a search space": self._check_search_space,
            "reports convergence truly": self._check_convergence_status,
        }

    def _truncate_recipe(self, epochs: int) -> Recipe:
        return TruncatedRecipe(recipe=self._recipe, epochs=epochs)

    def _fit_flow(
        self, recipe: Recipe | None = None, nodes: list[str] | None = None, **options: Any
    ) -> _TestFit:
        """Fit `nodes` of a new flow with `recipe`: by default all supported, for `_EPOCHS`."""
        flow, recipe = CausalFlowDAG(_SPEC), recipe or self._truncate_recipe(_EPOCHS)
        nodes = nodes or self._supported_nodes
        return _TestFit(flow, flow.fit(self._data, None, recipe, nodes=nodes, **options))

    def _list_stages(self) -> list[tuple[Optimizer, str]]:
        """Return each distinct stage of the recipe, with the name of a node that it fits."""
        stages_by_text = {
            str(stage): (stage, node.name)
            for node in describe_nodes(_SPEC, self._data)
            if node.name in self._supported_nodes
            for stage in self._recipe.plan(node)
        }
        return list(stages_by_text.values())

    def _check_node_support(self) -> None:
        """Check that each node is fitted or unsupported, and that one with parents is fitted."""
        reasons = {}
        for name in _SPEC:
            try:
                self._fit_flow(TruncatedRecipe(recipe=self._recipe), [name])
            except UnsupportedError as error:
                reasons[name] = str(error)
        self._supported_nodes = [name for name in _SPEC if name not in reasons]
        if set(self._supported_nodes) <= {"root"}:
            raise ContractViolationError(
                f"It supports no test node that has parents. {reasons['linear']}"
            )

    def _check_text_form(self) -> None:
        """Check that all settings are dataclass fields, and that the recipe round-trips as text."""
        cls = type(self._recipe)
        if ignored := _find_ignored_settings(cls):
            raise ContractViolationError(
                f"{', '.join(sorted(ignored))} will be ignored. "
                f"Put @dataclass(frozen=True, kw_only=True) on {cls.__name__}."
            )
        if Recipe.parse(str(self._recipe)) != self._recipe:
            raise ContractViolationError(
                f"{self._recipe} is parsed as another recipe. "
                "Give fields plain values: numbers, text, tuples or recipes."
            )

    def _check_descent(self) -> None:
        """Check that no node diverges, and that each with parents ends below its marginal NLL."""
        initial_flow = CausalFlowDAG(_SPEC)
        initial_flow.start_at_marginal(self._data)
        initial_nlls = initial_flow.nll(self._data)
        flow, result = self._fit_flow()
        for name, final_nll in flow.nll(self._data, self._supported_nodes).items():
            status = result[name].status
            has_improved = final_nll < initial_nlls[name] - _NLL_TOLERANCE
            if status is Status.DIVERGED or (_SPEC[name].parents and not has_improved):
                raise ContractViolationError(
                    f"On node {name!r} the NLL went from {initial_nlls[name]:.4f} to "
                    f"{final_nll:.4f} ({status}). Check the sign of the update, that it is made in "
                    "place, and the default learning rate."
                )

    def _check_learning_rate(self) -> None:
        """Check that each minibatch stage has a working schedule, and that its `lr` has effect."""
        for stage, name in self._list_stages():
            if not isinstance(stage, MinibatchOptimizer):
                continue
            if _lacks_overrides(stage.schedule):
                raise ContractViolationError(
                    f"{stage.schedule} has no method factor, adapt or allows_freezing. "
                    "Check their spelling."
                )
            short_stage = replace(stage, epochs=_SHORT_EPOCHS, restore_best=False)
            flow = self._fit_flow(short_stage, [name]).flow
            slower_flow = self._fit_flow(replace(short_stage, lr=0.3 * stage.lr), [name]).flow
            if not _find_differing_nodes(flow, slower_flow, [name]):
                raise ContractViolationError(
                    "Its lr has no effect, so tuning and schedules cannot work. In build, "
                    "pass lr=self.lr; in a stepper, multiply by problem.learning_rate."
                )

    def _check_determinism(self) -> None:
        """Check that two fits with one seed give bit-identical weights."""
        first_flow, second_flow = self._fit_flow().flow, self._fit_flow().flow
        if names := _find_differing_nodes(first_flow, second_flow, self._supported_nodes):
            raise ContractViolationError(
                f"Two fits with one seed differ on {names}. "
                "Draw from problem.generator, and keep state in the stepper."
            )

    def _check_data_unchanged(self) -> None:
        """Check that a fit's reported NLL equals the NLL on an unmodified copy of the rows."""
        (flow, result), original_data = self._fit_flow(), _simulate_data()
        expected_nlls = flow.nll(original_data, self._supported_nodes).items()
        nlls_match = all(
            abs(result[name].nll - nll) < _NLL_TOLERANCE for name, nll in expected_nlls
        )
        if not (nlls_match and self._data.equals(original_data)):
            raise ContractViolationError(
                "The rows were changed during the fit. "
                "Never write to a batch or to problem.train; copy first."
            )

    def _check_node_independence(self) -> None:
        """Check that a node's fit is the same alone, beside other nodes, and fused with them."""
        name = self._supported_nodes[-1]
        full_flow = self._fit_flow(fuse=False).flow
        single_flow = self._fit_flow(nodes=[name]).flow
        changed_nodes = _find_differing_nodes(single_flow, CausalFlowDAG(_SPEC), {*_SPEC} - {name})
        if changed_nodes or _find_differing_nodes(single_flow, full_flow, [name]):
            raise ContractViolationError(
                "One node's fit depends on, or changes, another's. "
                "Keep all state in the stepper, none in the class or module."
            )
        fused = self._fit_flow(self._truncate_recipe(_SHORT_EPOCHS), fuse=True).result
        unfused = self._fit_flow(self._truncate_recipe(_SHORT_EPOCHS), fuse=False).result
        if not all(abs(fused[node].nll - unfused[node].nll) < _FUSION_TOLERANCE for node in fused):
            raise ContractViolationError(
                "Fused and unfused fits differ. "
                "Update each row of problem.weights independently, or set fusable = False."
            )

    def _check_global_state(self) -> None:
        """Check that imports and fits keep the threads and default dtype, and fits the RNG too."""
        if self._changes_on_import:
            raise ContractViolationError(
                f"Importing the plugins set {' and '.join(self._changes_on_import)}, which affects "
                "every other recipe too. Leave that to the user and the harness."
            )
        torch.default_generator.manual_seed(_SENTINEL_SEED)
        random_state = torch.get_rng_state()
        self._fit_flow()
        changes = self._monitor.list_changes()
        if not torch.equal(torch.get_rng_state(), random_state):
            changes.append("torch's random state")
        if changes:
            raise ContractViolationError(
                f"The fit set {' and '.join(changes)}. Leave global settings to the user and the "
                "harness, and draw from problem.generator."
            )

    def _check_handoff(self) -> None:
        """Check that it continues from the given weights, after another stage and between two."""
        recipe, lbfgs = self._truncate_recipe(10), LBFGS(epochs=15)
        reference = self._fit_flow(lbfgs).result
        for handoff in (Handoff((lbfgs, recipe)), Handoff((Adam(epochs=2), recipe, lbfgs))):
            for name, node in self._fit_flow(handoff).result.items():
                is_near_reference = node.nll < reference[name].nll + _HANDOFF_TOLERANCE
                if node.status is Status.DIVERGED or not is_near_reference:
                    raise ContractViolationError(
                        f"In a handoff, node {name!r} ends at {node.nll:.3f} where lbfgs alone "
                        f"reaches {reference[name].nll:.3f}. "
                        "Start from problem.weights as they are, and leave them finite."
                    )

    def _check_search_space(self) -> None:
        """Check that a setting is tunable, and that it runs with all at either end of the range."""
        tunable_names = []

        def choose_endpoint(index: int, name: str, space: Any, current: Any) -> Any:
            tunable_names.append(name)
            is_choice = isinstance(space, CategoricalDistribution)
            return (space.choices if is_choice else (space.low, space.high))[index]

        for index, side in ((0, "low"), (-1, "high")):
            try:
                recipe = vary_settings(self._recipe, partial(choose_endpoint, index))
                self._fit_flow(TruncatedRecipe(recipe=recipe))
            except Exception as error:
                raise ContractViolationError(
                    f"The {side} ends of the search space fail ({error}). Fix the Annotated ranges."
                ) from error
        if not tunable_names:
            raise ContractViolationError(
                "Nothing can be tuned. "
                "Annotate a field, as in lr: Annotated[float, LogUniform(1e-4, 1)]."
            )

    def _check_convergence_status(self) -> None:
        """Check that its steppers return CONVERGED only at an optimum."""
        child_name = next(name for name in self._supported_nodes if _SPEC[name].parents)
        with record_false_convergence(stage for stage, _ in self._list_stages()) as names:
            self._fit_flow(fuse=False)
            self._fit_flow(self._truncate_recipe(_LONG_EPOCHS), [child_name])
        if names:
            raise ContractViolationError(
                "It returned CONVERGED before reaching the optimum of "
                f"{format_names(dict.fromkeys(names))}. "
                "Return RUNNING to continue, or STALLED if no step helps. On a classical node, "
                "problem.convex_point().status is the convergence test."
            )


def _find_ignored_settings(cls: type) -> set[str]:
    """Return the names that `cls` itself annotates, but does not declare as dataclass fields."""
    hints = annotationlib.get_annotations(cls, format=annotationlib.Format.STRING)
    annotated = {name for name, hint in hints.items() if "ClassVar" not in hint}
    if "__dataclass_fields__" not in vars(cls):  # Inherited fields keep the base's defaults.
        return annotated
    return annotated - {field.name for field in fields(cls)}


def _lacks_overrides(schedule: Scheduler | None) -> bool:
    """Return whether `schedule`, unless it is None or `constant`, overrides no scheduler method."""
    if schedule is None or type(schedule) is Constant:
        return False
    methods = ("factor", "adapt", "allows_freezing")
    return all(getattr(type(schedule), name) is getattr(Scheduler, name) for name in methods)


def _find_differing_nodes(
    flow: CausalFlowDAG, other: CausalFlowDAG, names: Iterable[str]
) -> list[str]:
    """Return the nodes among `names` whose weights differ between `flow` and `other`."""
    return [n for n in names if not torch.equal(flow.node(n).weights, other.node(n).weights)]
