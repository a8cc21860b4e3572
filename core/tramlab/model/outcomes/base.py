"""The interfaces of an outcome type: `NodeSpec` and `Outcome`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...data.memory import ENCODING_BLOCK_SIZE, concatenate_rows
from ...data.scaling import ColumnScale
from ...errors import TramlabError, format_names
from ..activations import ACTIVATIONS, ActivationName
from ..terms import Term, TermRole, from_edges, normalize_terms, to_edges
from ..transforms import Transform

MAX_WIDTH = 4096

_BASIS_BLOCK_ROWS = ENCODING_BLOCK_SIZE // 10

type Label = str | int | float | bool


class Misspecification(NamedTuple):
    """Why a node's model cannot describe its column. `reason` continues "Node 'name' ..."."""

    reason: str
    unidentified: bool = False  # Whether the optimum is not unique as a result.


class ExcludedRows(NamedTuple):
    """The rows that lie outside a fitted node's support."""

    mask: np.ndarray
    requirement: str  # The node's support, and how to admit the rows.


class SupportReport(NamedTuple):
    """The support that a fit inferred or was given."""

    support: Any  # In the form of `support=`. None for a node with levels.
    note: str  # Describes the bounds, point masses and warp.


class Outcome:
    """The mapping between a fitted node's values and the input of its transform.

    Parameters named `arranged_values` take the result of `NodeSpec.arrange_values`.
    """

    has_point_masses: ClassVar[bool] = False  # Whether some values have a positive probability.

    transform: Transform

    def with_transform(self, transform: Transform) -> Self:
        """Return a copy of this outcome, a dataclass, with `transform`."""
        return cast(Self, replace(cast(Any, self), transform=transform))

    def encode(self, values: np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Convert `values` to the transform's input, with rows on the last axis."""
        raise NotImplementedError

    def decode(self, inverted: np.ndarray) -> np.ndarray:
        """Convert `inverted`, the result of the transform's inverse, to the node's values."""
        raise NotImplementedError

    def compute_nll_offsets(self, values: np.ndarray) -> float | np.ndarray:
        """Return the NLL in data units minus the head's loss, as a scalar or for each value."""
        return 0.0

    def fit_marginal(self, arranged_values: np.ndarray) -> np.ndarray:
        """Return coefficients that approximate the distribution of `arranged_values`."""
        raise NotImplementedError

    def compute_latents(
        self,
        values: np.ndarray,
        coefficients: Tensor,
        shift: Tensor | None,
        rng: np.random.Generator,
    ) -> Tensor:
        """Return float64 latents that generate `values`, drawing from `rng` within intervals."""
        raise NotImplementedError

    def compute_basis(self, values: np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return the transform's basis at `values`, computed in cache-sized blocks on a CPU."""
        transform = self.transform
        encoded = self.encode(values, dtype, device)
        if not transform.basis_size:
            return transform.compute_basis(encoded)
        blocks = [encoded]
        if encoded.is_cpu and len(values) > _BASIS_BLOCK_ROWS:
            blocks = list(encoded.split(_BASIS_BLOCK_ROWS, -1))
        return concatenate_rows(map(transform.compute_basis, blocks), len(values), dtype, device)

    def _compute_unshifted_inputs(self, values: np.ndarray, coefficients: Tensor) -> Tensor:
        """Return the head inputs for `values` and `coefficients`, before the shift."""
        encoded = self.encode(values, coefficients.dtype, coefficients.device)
        return self.transform.compute_head_inputs(coefficients, encoded)

    def compute_head_inputs(
        self, values: np.ndarray, coefficients: Tensor, shift: Tensor | None
    ) -> Tensor:
        """Return the head inputs for `values` that are evaluated only once.

        The shape is (1, input_count, row_count).
        """
        head_inputs = self._compute_unshifted_inputs(values, coefficients)
        if shift is not None:
            head_inputs.addcmul_(self.transform.head.get_shift_signs(shift), shift)
        return head_inputs

    def make_quadrature(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return encoded quadrature points that cover all outcomes, and the measure of each."""
        raise NotImplementedError

    def find_excluded_rows(self, values: np.ndarray) -> ExcludedRows | None:
        """Return the `values` that lie outside the support, or None if there are none."""
        return None

    def is_compatible(self, arranged_values: np.ndarray) -> bool:
        """Return whether a refit's `arranged_values` lie close enough to those of the first fit."""
        return True

    def describe_support(self) -> SupportReport:
        """Return the support that was chosen for the column."""
        return SupportReport(None, "")

    def get_state(self) -> dict[str, Any]:
        """Return the JSON state for `NodeSpec.restore_outcome`."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class NodeSpec:
    """The base of the node specifications that users write.

    Pass `terms`, or the shorthand `parents`, which maps each parent to an edge. After construction,
    both are set. The subclasses document the fields.
    """

    kind: ClassVar[str]  # The node type's name in files.
    likelihood: ClassVar[Literal["continuous", "ordinal"]]  # Passed to recipes as `NodeInfo.kind`.

    terms: Sequence[Term] = ()
    ci_hidden: Sequence[int] = (8, 8)
    cs_hidden: Sequence[int] = (64, 128, 64)
    activation: ActivationName = "relu"
    main_effects: bool = True

    if TYPE_CHECKING:  # Each subclass declares this field at its own argument position.

        @property
        def parents(self) -> Mapping[str, str]: ...

    def __post_init__(self) -> None:
        self._resolve_terms()
        for name in ("ci_hidden", "cs_hidden"):
            sizes = getattr(self, name)
            if not isinstance(sizes, Sequence) or not all(map(_is_valid_width, sizes)):
                raise TramlabError(
                    f"{name} must list layer sizes from 2 to {MAX_WIDTH}, got {sizes!r}."
                )
            self._set_field(name, tuple(map(int, sizes)))
        if not isinstance(self.activation, str) or self.activation not in ACTIVATIONS:
            raise TramlabError(
                f"activation must be one of {format_names(ACTIVATIONS)}, got {self.activation!r}."
            )
        if not isinstance(self.main_effects, bool):
            raise TramlabError(f"main_effects must be True or False, got {self.main_effects!r}.")

    def _set_field(self, name: str, value: object) -> None:
        """Set the field `name` of this frozen dataclass to `value`."""
        object.__setattr__(self, name, value)

    def _resolve_terms(self) -> None:
        """Derive `terms` from `parents` or the reverse, and reject a conflict between them."""
        if not self.terms:
            self._set_field("terms", from_edges(self.parents))
            self._set_field("parents", dict(self.parents))
            return
        self._set_field("terms", normalize_terms(self.terms))
        edges = to_edges(self.terms)
        if self.parents and self.parents != edges:
            raise TramlabError(
                f"parents={self.parents!r} and terms={list(self.terms)!r} differ. Give only one."
            )
        self._set_field("parents", edges)

    @property
    def classical(self) -> bool:
        """Whether all terms are linear shifts. A root is classical."""
        return all(term.role is TermRole.LINEAR_SHIFT for term in self.terms)

    @property
    def has_main_effects(self) -> bool:
        """Whether the node has networks, and main effects beside them."""
        return self.main_effects and not self.classical

    @property
    def labels(self) -> Sequence[Label]:
        """The labels of the levels. Empty for a continuous node."""
        return ()

    @property
    def feature_labels(self) -> Sequence[Label | None]:
        """The label of each feature that children receive: a level, or None for a numeric value."""
        return self.labels[1:] or (None,)

    def make_transform(self) -> Transform:
        """Return the transform, as far as it is determined without data."""
        raise NotImplementedError

    def to_linear_spec(self) -> Self:
        """Return a classical node with a convex form that has only this node's linear shifts."""
        linear_terms = [term for term in self.terms if term.role is TermRole.LINEAR_SHIFT]
        changes: dict[str, Any] = {"terms": linear_terms, "parents": {}}
        return replace(self, **changes)

    def read_column(self, series: pd.Series, source_name: str) -> np.ndarray:
        """Return the validated values of `series`. Errors call its frame `source_name`."""
        raise NotImplementedError

    def read_column_in_support(self, series: pd.Series, source_name: str) -> np.ndarray:
        """Return the result of `read_column`, and also reject values outside a declared support."""
        return self.read_column(series, source_name)

    def to_column(self, values: np.ndarray, outcome: Outcome | None) -> Any:
        """Convert `values` back to a column with the labels and dtype that `outcome` recorded."""
        return values

    def compute_scale(self, values: np.ndarray) -> ColumnScale:
        """Return the means and spreads of the features of `values`."""
        raise NotImplementedError

    def arrange_values(self, values: np.ndarray) -> np.ndarray:
        """Return `values` in the order that fitting the outcome requires."""
        return values

    def fit_outcome(
        self,
        series: pd.Series,
        arranged_values: np.ndarray,
        validation_values: np.ndarray | None,
        parent_columns: Mapping[str, np.ndarray],
    ) -> Outcome:
        """Return the outcome for the training `series`. It must admit all `validation_values`.

        `parent_columns` has the training values of each parent, in the row order of `series`.
        """
        raise NotImplementedError

    def can_reuse_outcome(
        self, outcome: Outcome, arranged_values: np.ndarray, validation_values: np.ndarray | None
    ) -> bool:
        """Return whether a refit to these values can keep `outcome`. If not, the node is reset."""
        return True

    def find_misspecification(
        self, arranged_values: np.ndarray, outcome: Outcome
    ) -> Misspecification | None:
        """Return the reason why `outcome` cannot describe `arranged_values`, or None."""
        return None

    def restore_outcome(self, state: Mapping[str, Any]) -> Outcome:
        """Rebuild the outcome from the `state` that `Outcome.get_state` returned."""
        raise NotImplementedError

    def make_noise_column(self, row_count: int, rng: np.random.Generator) -> Any:
        """Return a random column of `row_count` values that the node accepts."""
        raise NotImplementedError


type Spec = Mapping[str, NodeSpec]


def _is_valid_width(size: object) -> bool:
    """Return whether `size` is an integer from 2 to `MAX_WIDTH`."""
    return isinstance(size, Integral) and 2 <= int(size) <= MAX_WIDTH
