"""The terms of a node: which parents act on it jointly, and in which role."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar

from ..errors import TramlabError, suggest_name


class TermRole(StrEnum):
    """What a term's output adds to. The values are the edge names of `parents={...}`."""

    INTERCEPT = "ci"  # Adds to `theta`, the transform's coefficients before they are constrained.
    LINEAR_SHIFT = "ls"  # Adds `b * parent` to the shift.
    COMPLEX_SHIFT = "cs"  # Adds a network's output to the shift.


@dataclass(frozen=True, init=False, repr=False)
class Term:
    """The base of `I`, `LS` and `CS`: parents that act jointly on a node.

    Parameters
    ----------
    *parents
        The names of the parents.

    Raises
    ------
    TramlabError
        If a parent is not a string.
    """

    role: ClassVar[TermRole]
    parents: tuple[str, ...]

    def __init__(self, *parents: str) -> None:
        if not all(isinstance(parent, str) for parent in parents):
            kind = type(self).__name__
            raise TramlabError(
                f"{kind} takes names one by one, as in {kind}('a', 'b'), got {parents!r}."
            )
        object.__setattr__(self, "parents", parents)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.parents))})"


class I(Term):  # noqa: E742  The name used by the method's authors.
    """An intercept network, which sets the whole shape of the node's distribution.

    The outputs of several `I` terms are summed before they are constrained: `theta = f(a) + g(b)`.

    Parameters
    ----------
    *parents
        The names of the network's inputs.
    """

    role = TermRole.INTERCEPT


class LS(Term):
    """A linear shift, `s = b' x`, with one weight for each feature of each parent.

    Parameters
    ----------
    *parents
        The names of the parents.
    """

    role = TermRole.LINEAR_SHIFT


class CS(Term):
    """A shift network, `s = g(a, b)`, in which the parents can interact.

    Parameters
    ----------
    *parents
        The names of the network's inputs.
    """

    role = TermRole.COMPLEX_SHIFT


_TERM_CLASSES: frozendict[str, type[Term]] = frozendict(I=I, LS=LS, CS=CS)


def from_edges(edges: Mapping[str, str]) -> tuple[Term, ...]:
    """Convert the shorthand `edges` to terms. All "ci" parents share one network."""
    if not isinstance(edges, Mapping):
        raise TramlabError(
            f"parents must map each parent to an edge, as in {{'x': 'ls'}}, got {edges!r}. "
            "A list of terms goes in terms=."
        )
    parents_by_role: dict[str, list[str]] = {role: [] for role in TermRole}
    for parent, edge in edges.items():
        if not isinstance(edge, str) or edge not in parents_by_role:
            raise TramlabError(
                f"The edge from {parent!r} is {edge!r}. Choose from 'ls', 'cs', 'ci'."
            )
        parents_by_role[edge].append(parent)
    intercept_parents = parents_by_role[TermRole.INTERCEPT]
    return (
        *([I(*intercept_parents)] if intercept_parents else []),
        *map(LS, parents_by_role[TermRole.LINEAR_SHIFT]),
        *map(CS, parents_by_role[TermRole.COMPLEX_SHIFT]),
    )


def to_edges(terms: Iterable[Term]) -> dict[str, str]:
    """Return the edge name of each parent in `terms`."""
    return {parent: term.role.value for term in terms for parent in term.parents}


def normalize_terms(terms: Sequence[Term]) -> tuple[Term, ...]:
    """Validate `terms`, and return them in weight order: `I`, one `LS` per parent, then `CS`."""
    if not isinstance(terms, Sequence) or not all(isinstance(term, Term) for term in terms):
        raise TramlabError(f"terms must be a list such as [I('a'), LS('t')], got {terms!r}.")
    for term in terms:
        if not term.parents and term.role is not TermRole.INTERCEPT:
            raise TramlabError(f"The term {term} names no parent. Name one, or remove the term.")
    use_counts = Counter(parent for term in terms for parent in term.parents)
    if repeated := [parent for parent, count in use_counts.items() if count > 1]:
        term_names = " and ".join(str(term) for term in terms if repeated[0] in term.parents)
        raise TramlabError(
            f"The parent {repeated[0]!r} is named more than once, in {term_names}, so its effect "
            "would not be identifiable. Keep it in one term."
        )
    linear_parents = [
        parent for term in _filter_by_role(terms, TermRole.LINEAR_SHIFT) for parent in term.parents
    ]
    return (
        *_filter_by_role(terms, TermRole.INTERCEPT),
        *map(LS, linear_parents),
        *_filter_by_role(terms, TermRole.COMPLEX_SHIFT),
    )


def group_by_network(terms: Sequence[Term]) -> tuple[Term, ...]:
    """Regroup `terms` into one term per network.

    The result always has an intercept and a linear shift, possibly without parents, so that nodes
    with and without them can share a stack.
    """
    linear_parents = (
        parent for term in _filter_by_role(terms, TermRole.LINEAR_SHIFT) for parent in term.parents
    )
    intercepts = _filter_by_role(terms, TermRole.INTERCEPT) or [I()]
    return (*intercepts, LS(*linear_parents), *_filter_by_role(terms, TermRole.COMPLEX_SHIFT))


def to_table(term: Term) -> dict[str, list[str]]:
    """Return `term` in its file form, such as `{"CS": ["c", "d"]}`."""
    return {type(term).__name__: list(term.parents)}


def from_table(table: object) -> Term:
    """Parse the file form of a term. A single parent need not be in a list."""
    if not isinstance(table, Mapping) or len(table) != 1:
        raise TramlabError(f'A term is a table with one key, as in {{ CS = ["a"] }}: {table!r}.')
    ((name, parents),) = table.items()
    if name not in _TERM_CLASSES:
        raise TramlabError(f"There is no term {name!r}. {suggest_name(name, _TERM_CLASSES)}")
    return _TERM_CLASSES[name](*(parents if isinstance(parents, list) else [parents]))


def _filter_by_role(terms: Iterable[Term], role: TermRole) -> list[Term]:
    """Return the `terms` that have `role` and at least one parent."""
    return [term for term in terms if term.role is role and term.parents]
