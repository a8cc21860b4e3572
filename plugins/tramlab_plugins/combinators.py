"""Recipes that are composed of other recipes."""

import difflib
from dataclasses import dataclass, field
from typing import Annotated, ClassVar

from annotated_types import MinLen

from tramlab import NodeInfo, Optimizer, Recipe, UnsupportedError

from .curves import Curves
from .multinomial import Multinomial
from .newton import IRLS, LinearStart

_LINEAR_START = LinearStart()


@dataclass(frozen=True, kw_only=True)
class Mix(Recipe):
    """A separate recipe for each node, selected by its name, terms or kind.

    A node gets the first recipe that is given and applies to it, in this order: its entry in
    `nodes`; `classical`, `ci` or `cs`; `flexible`; `continuous` or `ordinal`; `default`.

    Parameters
    ----------
    classical
        Recipe for nodes whose edges are all `ls`.
    ci
        Recipe for nodes with a `ci` edge, whether or not they also have `cs` edges.
    cs
        Recipe for nodes with a `cs` edge and no `ci` edge.
    flexible
        Recipe for nodes that are not classical.
    continuous, ordinal
        Recipes for the nodes of that kind.
    default
        Recipe for all remaining nodes.
    nodes
        Recipes by node name.

    Raises
    ------
    UnsupportedError
        At the start of a fit, if a node has no recipe or a key of `nodes` is not in the DAG.

    Examples
    --------
    >>> from tramlab import CausalFlowDAG
    >>> from tramlab_missions.synthetic import Triangle
    >>> from tramlab_plugins import IRLS, Adam, Mix
    >>> flow, train = CausalFlowDAG(Triangle().spec()), Triangle().split().train
    >>> result = flow.fit(train, optimizer=Mix(classical=IRLS(), flexible=Adam(epochs=3)))
    >>> result["x2"].status.name, result["x3"].epochs
    ('CONVERGED', 3)
    """

    classical: Recipe | None = None
    ci: Recipe | None = None
    cs: Recipe | None = None
    flexible: Recipe | None = None
    continuous: Recipe | None = None
    ordinal: Recipe | None = None
    default: Recipe | None = None
    nodes: dict[str, Recipe] = field(default_factory=dict)

    def plan(self, node: NodeInfo) -> tuple[Optimizer, ...]:
        self._validate_node_names(node.graph)
        category = "classical" if node.classical else "flexible"
        recipe = (
            self.nodes.get(node.name)
            or getattr(self, node.family)
            or getattr(self, category)
            or getattr(self, node.kind)
            or self.default
        )
        if recipe is None:
            raise UnsupportedError(
                f"{self} has no recipe for node {node.name!r}. Add {category}= or default=."
            )
        return recipe.plan(node)

    def _validate_node_names(self, known_names: frozenset[str]) -> None:
        """Raise `UnsupportedError` if a key of `nodes` is not in `known_names`."""
        for name in self.nodes:
            if name not in known_names:
                matches = difflib.get_close_matches(name, known_names, n=1)
                suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
                raise UnsupportedError(
                    f"mix(nodes=...) has the key {name!r}, which is not in the DAG.{suggestion}"
                )


@dataclass(frozen=True)
class Handoff(Recipe):
    """A sequence of stages, each of which starts from the final weights of the previous one.

    A node advances when its stage reaches `epochs`, when it freezes, or when it converges. If
    further stages follow, a first stage of `irls` becomes `linear_start` on a flexible node, and a
    first stage of `linear_start`, `curves` or `multinomial` is skipped for a node that it does not
    support.

    Parameters
    ----------
    stages
        One or more recipes, in order. The text form takes them as positional arguments.

    Examples
    --------
    >>> from tramlab import CausalFlowDAG
    >>> from tramlab_missions.synthetic import Vaca
    >>> from tramlab_plugins import LBFGS, Adam, Handoff
    >>> flow, train = CausalFlowDAG(Vaca().spec()), Vaca().split().train
    >>> result = flow.fit(train, optimizer=Handoff((Adam(epochs=5), LBFGS(epochs=10))))
    >>> result["x3"].epochs
    15
    """

    positional: ClassVar[str | None] = "stages"

    stages: Annotated[tuple[Recipe, ...], MinLen(1)]

    def plan(self, node: NodeInfo) -> tuple[Optimizer, ...]:
        first, *rest = (optimizer for stage in self.stages for optimizer in stage.plan(node))
        if isinstance(first, IRLS) and rest and not node.classical:
            # `irls` rejects a flexible node, whose classical solution `linear_start` approximates.
            first = _LINEAR_START
        if (
            isinstance(first, LinearStart | Curves | Multinomial)
            and rest
            and first.unsupported(node)
        ):
            return tuple(rest)
        return (first, *rest)
