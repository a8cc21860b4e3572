"""The outcome type with ordered levels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...data.columns import make_cell_error, to_float64
from ...data.scaling import ColumnScale
from ...errors import TramlabError, format_names
from ..heads import sample_truncated_logistic
from ..transforms import Cutpoints
from .base import Label, NodeSpec, Outcome

MAX_LEVELS = 500


@dataclass(frozen=True, eq=False)
class LevelOutcome(Outcome):
    """An outcome whose values are level indices, which the transform takes unchanged."""

    has_point_masses: ClassVar[bool] = True

    transform: Cutpoints
    is_categorical: bool  # Whether the training column was a pandas Categorical.

    def encode(self, values: np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return a copy of the level indices `values` on `device`. `dtype` is ignored."""
        return torch.from_numpy(values.copy()).to(device)

    def decode(self, inverted: np.ndarray) -> np.ndarray:
        """Return the level indices `inverted` unchanged."""
        return inverted

    def fit_marginal(self, arranged_values: np.ndarray) -> np.ndarray:
        """Return the coefficients that reproduce the level frequencies of `arranged_values`."""
        return self.transform.fit_marginal(arranged_values)

    def compute_latents(
        self,
        values: np.ndarray,
        coefficients: Tensor,
        shift: Tensor | None,
        rng: np.random.Generator,
    ) -> Tensor:
        """Draw each row's latent from the interval of its level."""
        return sample_truncated_logistic(
            self.compute_head_inputs(values, coefficients, shift)[0], rng
        )

    def make_quadrature(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return every level index, each with measure 1."""
        levels = torch.arange(self.transform.size + 1, device=device)
        return levels, torch.ones_like(levels, dtype=torch.float64)

    def get_state(self) -> dict[str, Any]:
        """Return whether the training column was a Categorical, as JSON."""
        return {"categorical": self.is_categorical}


@dataclass(frozen=True)
class OrdinalNode(NodeSpec):
    """A variable with ordered levels: `P(x <= k) = sigmoid(cut_k - shift)`.

    Attributes
    ----------
    levels
        The number of levels, for the values from 0, or their labels from low to high.
    parents
        Maps each parent to its edge: "ls", "cs" or "ci". Shorthand for `terms`.
    terms
        The `I`, `LS` and `CS` terms, as an alternative to `parents`.
    ci_hidden
        The hidden layer sizes of each intercept network.
    cs_hidden
        The hidden layer sizes of each shift network.
    activation
        The activation function of all hidden layers: "relu", "silu", "tanh" or "sigmoid".
    main_effects
        Whether each network parent also has a fixed additive effect, which a convex fit sets. The
        networks then learn only the remainder. False gives the networks alone.

    Raises
    ------
    TramlabError
        If an argument is invalid, or `parents` and `terms` conflict.
    """

    kind: ClassVar[str] = "ordinal"
    likelihood: ClassVar[Literal["ordinal"]] = "ordinal"
    ordered: ClassVar[bool] = True

    levels: int | Sequence[Label]
    parents: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_field("levels", _validate_levels(self.levels))

    @property
    def labels(self) -> Sequence[Label]:
        return range(self.levels) if isinstance(self.levels, int) else self.levels

    def make_transform(self) -> Cutpoints:
        """Return the cutpoints for this node's levels."""
        return Cutpoints(level_counts=(len(self.labels),), size=len(self.labels) - 1)

    def read_column(self, series: pd.Series, source_name: str) -> np.ndarray:
        """Return each row's level index. A value that is not a level raises `TramlabError`."""
        dtype = series.dtype
        if isinstance(self.levels, int) and isinstance(dtype, np.dtype) and dtype.kind in "iub":
            index = np.ascontiguousarray(series.values, dtype=np.int64)
            if index.view(np.uint64).max() < self.levels:  # Negative indices wrap around.
                return index
        if self.ordered and isinstance(dtype, pd.CategoricalDtype) and dtype.ordered:
            self._validate_category_order(series)
        index = (
            self._index_by_value(series, source_name)
            if self._has_level_count
            else self._index_by_label(series)
        )
        if (is_invalid := index < 0).any():
            requirement = (
                f"The node's levels are {format_names(self.labels)}.{self._suggest_levels(series)}"
            )
            raise make_cell_error(series, is_invalid, source_name, requirement)
        return index

    @property
    def _has_level_count(self) -> bool:
        """Whether `levels` is a count instead of labels."""
        return isinstance(self.levels, int)

    def _index_by_value(self, series: pd.Series, source_name: str) -> np.ndarray:
        """Return each row's level index, or -1 if invalid, when `levels` is a count."""
        values = to_float64(series, source_name)
        is_level = (values >= 0) & (values < len(self.labels)) & (values == np.floor(values))
        return np.where(is_level, values, -1).astype(np.int64)

    def _index_by_label(self, series: pd.Series) -> np.ndarray:
        """Return each row's level index, or -1 if invalid, when `levels` are labels."""
        codes, unique_values = pd.factorize(series)
        index_by_label = {label: level for level, label in enumerate(self.labels)}
        index_by_code = [index_by_label.get(value, -1) for value in unique_values]
        return np.array([*index_by_code, -1])[codes]  # A missing value has the code -1.

    def _validate_category_order(self, series: pd.Series) -> None:
        """Raise `TramlabError` if the ordered Categorical `series` contradicts the level order."""
        categories = list(series.cat.categories)
        declared = [label for label in categories if label in self.labels]
        if declared != [label for label in self.labels if label in declared]:
            raise TramlabError(
                f"Column {series.name!r} is ordered as {declared!r}, but its node as "
                f"{list(self.labels)!r}. Give the node levels={categories!r}, or reorder it."
            )

    def _suggest_levels(self, series: pd.Series) -> str:
        """Return a sentence that suggests labels for `series` instead of a count, or ""."""
        if not self._has_level_count:
            return ""
        if isinstance(series.dtype, pd.CategoricalDtype):
            unique_values = series.cat.categories.tolist()
        else:
            unique_values = series.dropna().drop_duplicates().tolist()
        level_count = len(self.labels)
        if (
            all(isinstance(value, str) for value in unique_values)
            and len(unique_values) <= level_count
        ):
            order = " from low to high" if self.ordered else ""
            return f" To use labels, list them{order}, as in levels={unique_values!r}."
        one_based = list(range(1, level_count + 1))
        if set(unique_values) <= set(one_based):
            return f" If they are coded from 1, write levels={one_based}."
        return ""

    def to_column(self, values: np.ndarray, outcome: Outcome | None) -> Any:
        """Convert the level indices `values` to labels, as a Categorical if trained on one."""
        if isinstance(outcome, LevelOutcome) and outcome.is_categorical:
            return pd.Categorical.from_codes(values, pd.Index(list(self.labels)), self.ordered)
        return values if self._has_level_count else pd.Index(self.labels).take(values).array

    def compute_scale(self, values: np.ndarray) -> ColumnScale:
        """Return the means and spreads of the level indicators of `values`."""
        return ColumnScale.from_levels(values, len(self.labels))

    def fit_outcome(
        self,
        series: pd.Series,
        arranged_values: np.ndarray,
        validation_values: np.ndarray | None,
        parent_columns: Mapping[str, np.ndarray],
    ) -> Outcome:
        """Return a level outcome that records whether `series` is a Categorical."""
        return LevelOutcome(self.make_transform(), isinstance(series.dtype, pd.CategoricalDtype))

    def restore_outcome(self, state: Mapping[str, Any]) -> Outcome:
        """Rebuild the level outcome from its stored `state`."""
        return LevelOutcome(self.make_transform(), state["categorical"])

    def make_noise_column(self, row_count: int, rng: np.random.Generator) -> Any:
        """Return `row_count` labels in random order, with all levels equally frequent."""
        return self.to_column(rng.permutation(row_count) % len(self.labels), None)


def _validate_levels(levels: Any) -> int | tuple[Label, ...]:
    """Return `levels` as an int or a tuple of unique labels, or raise `TramlabError`."""
    if isinstance(levels, Integral):
        levels = count = int(levels)
    elif isinstance(levels, str | set) or not isinstance(levels, Iterable):
        raise TramlabError(f"levels must be a count or a list of labels in order, got {levels!r}.")
    else:
        levels = tuple(label.item() if isinstance(label, np.generic) else label for label in levels)
        count = len(levels)
        if not all(isinstance(label, str | int | float) and not pd.isna(label) for label in levels):
            raise TramlabError(f"levels must be strings, numbers or booleans, got {levels!r}.")
        if len(set(levels)) < count:
            raise TramlabError(f"A label is repeated in levels={list(levels)!r}.")
    if not 2 <= count <= MAX_LEVELS:
        raise TramlabError(f"levels must specify 2 to {MAX_LEVELS} levels, got {count}.")
    return levels
