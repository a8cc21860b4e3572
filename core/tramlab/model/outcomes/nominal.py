"""The outcome type with unordered levels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ...errors import TramlabError
from ..terms import I, TermRole, normalize_terms
from .ordinal import OrdinalNode


@dataclass(frozen=True)
class NominalNode(OrdinalNode):
    """A variable with unordered levels.

    All parents feed one intercept network. Its cutpoints can express any probabilities, so the
    order of the levels imposes no restriction.

    Attributes
    ----------
    levels
        The number of levels, for the values from 0, or their labels.
    parents
        A list of the parents' names.
    terms
        An alternative to `parents`: at most one `I` term.
    ci_hidden
        The hidden layer sizes of the intercept network.
    cs_hidden
        Unused, since a nominal node has no shift.
    activation
        The activation function of all hidden layers: "relu", "silu", "tanh" or "sigmoid".
    main_effects
        Whether each parent also has a fixed additive effect on the logit of each level, which a
        multinomial logit sets. The network then learns only the remainder. False gives the network
        alone.

    Raises
    ------
    TramlabError
        If `levels` is invalid, or the node is given a shift.
    """

    kind: ClassVar[str] = "nominal"
    ordered: ClassVar[bool] = False

    parents: Any = field(default_factory=tuple)
    ci_hidden: Sequence[int] = field(default=(32, 32), kw_only=True)

    def _resolve_terms(self) -> None:
        """Convert a list of `parents` to one intercept term, and reject any other terms."""
        if isinstance(self.parents, Sequence) and not isinstance(self.parents, str):
            normalize_terms([I(*self.parents)])  # Rejects a repeated parent.
            self._set_field("parents", dict.fromkeys(self.parents, TermRole.INTERCEPT.value))
        if isinstance(self.parents, Mapping):
            super()._resolve_terms()
            if len(self.terms) <= 1 and all(term.role is TermRole.INTERCEPT for term in self.terms):
                return
        raise TramlabError(
            "A nominal node takes a list of parents, as in parents=['a', 'b'], and no edges or "
            f"terms, since a shift needs an order; got parents={self.parents!r}."
        )
