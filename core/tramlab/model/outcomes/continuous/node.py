"""The specification of a continuous node."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd

from ....data.columns import make_cell_error, to_finite_float64
from ....data.scaling import ColumnScale
from ....errors import TramlabError, suggest_name
from ...terms import TermRole
from ...transforms import Affine, Bernstein, Spline, Transform
from ..base import Misspecification, NodeSpec, Outcome
from . import support_inference, warp_selection
from .conditional_warps import ParentRegression
from .plain import PlainOutcome
from .rounding import (
    FLOAT64,
    Precision,
    Tolerances,
    find_outside_values,
    merge_rounded_values,
)
from .support import Support, SupportSpec, validate_support
from .supported import SupportedOutcome

_TRANSFORMS: frozendict[str, type[Bernstein | Spline | Affine]] = frozendict(
    bernstein=Bernstein, spline=Spline, affine=Affine
)
_MAX_TRANSFORM_SIZE = 100

# A column with at most this many distinct values should be an ordinal node. The limit is lower if
# each value has a point mass, since counts of rare events have four or five.
_MAX_ORDINAL_VALUES = 5
_MAX_ORDINAL_VALUES_WITH_MASSES = 3

_NOISE_COUNT_MEAN = 3


@dataclass(frozen=True)
class ContinuousNode(NodeSpec):
    """A variable for which `h(x) + shift` is standard logistic, as in R's `Colr`.

    Attributes
    ----------
    parents
        Maps each parent to its edge: "ls", "cs" or "ci". Shorthand for `terms`.
    transform
        The family of the monotone function `h`: "bernstein", "spline" or "affine".
    transform_kwargs
        The transform's size: `n_coeffs` for "bernstein", or `bins` for "spline".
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
    support
        "real" for the plain model, "count", a pair `(low, high)` with None for no bound, or "auto"
        to infer it from the training rows.

    Raises
    ------
    TramlabError
        If an argument is invalid, or `parents` and `terms` conflict.
    """

    kind: ClassVar[str] = "continuous"
    likelihood: ClassVar[Literal["continuous"]] = "continuous"

    parents: Mapping[str, str] = field(default_factory=dict)
    transform: str = "bernstein"
    transform_kwargs: Mapping[str, int] = field(default_factory=dict)
    support: SupportSpec = field(default="auto", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_field("support", validate_support(self.support))
        if not isinstance(self.transform_kwargs or {}, Mapping):
            raise TramlabError(
                f"transform_kwargs must be a mapping, got {self.transform_kwargs!r}."
            )
        self._set_field("transform_kwargs", dict(self.transform_kwargs or {}))
        if str(self.transform) not in _TRANSFORMS:
            suggestion = suggest_name(self.transform, _TRANSFORMS)
            raise TramlabError(f"Unknown transform {self.transform!r}. {suggestion}")
        for key, value in self.transform_kwargs.items():
            self._validate_transform_option(key, value)

    def _validate_transform_option(self, key: str, value: object) -> None:
        """Raise `TramlabError` unless `key` is a transform option and `value` is in range."""
        option_names = [option.name for option in fields(_TRANSFORMS[self.transform])]
        if key not in option_names:
            suggestion = suggest_name(key, option_names) if option_names else "It takes none."
            raise TramlabError(
                f"The {self.transform} transform has no option {key!r}. {suggestion}"
            )
        if not isinstance(value, int) or not 2 <= value <= _MAX_TRANSFORM_SIZE:
            raise TramlabError(
                f"{key} must be an integer from 2 to {_MAX_TRANSFORM_SIZE}, got {value!r}."
            )

    def make_transform(self) -> Transform:
        """Return the transform that `transform` and `transform_kwargs` specify."""
        return _TRANSFORMS[self.transform](**self.transform_kwargs)

    def to_linear_spec(self) -> Self:
        """Return the node with only its linear shifts, and the default Bernstein transform."""
        return replace(super().to_linear_spec(), transform="bernstein", transform_kwargs={})

    def read_column(self, series: pd.Series, source_name: str) -> np.ndarray:
        """Return `series` as finite float64 values, or raise `TramlabError`."""
        return to_finite_float64(series, source_name)

    def read_column_in_support(self, series: pd.Series, source_name: str) -> np.ndarray:
        """Return `series` as finite float64 values in the declared support, up to rounding."""
        values = self.read_column(series, source_name)
        if self.support in ("auto", "real"):
            return values
        support = Support.from_spec(self.support)
        if (is_outside := find_outside_values(values, support)).any():
            requirement = (
                f"The node's support is {support}. Correct the value, or give the node "
                f"support={support.suggest_wider_spec(values)!r}."
            )
            raise make_cell_error(series, is_outside, source_name, requirement)
        return values

    def to_column(self, values: np.ndarray, outcome: Outcome | None) -> Any:
        """Return `values`, as int64 for counts trained on integers unless `do` made fractions."""
        if (
            isinstance(outcome, SupportedOutcome)
            and outcome.support.whole
            and outcome.has_integer_dtype
        ):
            with np.errstate(invalid="ignore"):
                integers = values.astype(np.int64)
            return integers if (integers == values).all() else values
        return values

    def compute_scale(self, values: np.ndarray) -> ColumnScale:
        """Return the mean and spread of `values`. A spread that is only rounding becomes 0."""
        scale = ColumnScale.from_values(values)
        if scale.spreads[0] <= FLOAT64.error * abs(scale.means[0]):
            return replace(scale, spreads=[0.0])
        return scale

    def arrange_values(self, values: np.ndarray) -> np.ndarray:
        """Return a sorted copy of `values`, without rounding errors unless the model is plain."""
        if self.support == "real":
            return np.sort(values)
        return merge_rounded_values(np.sort(values), Support.from_spec(self.support))

    def _resolve_support(
        self, arranged_values: np.ndarray, validation_values: np.ndarray | None
    ) -> Support | None:
        """Return the declared or inferred support, or None for the plain model."""
        if self.support == "auto":
            return support_inference.infer_support(arranged_values, validation_values)
        return None if self.support == "real" else Support.from_spec(self.support)

    def can_reuse_outcome(
        self, outcome: Outcome, arranged_values: np.ndarray, validation_values: np.ndarray | None
    ) -> bool:
        """Return whether the new values have the support of `outcome`, and a similar range."""
        support = self._resolve_support(arranged_values, validation_values)
        if isinstance(outcome, SupportedOutcome):
            return support == outcome.support and outcome.is_similar(arranged_values)
        return support is None

    def fit_outcome(
        self,
        series: pd.Series,
        arranged_values: np.ndarray,
        validation_values: np.ndarray | None,
        parent_columns: Mapping[str, np.ndarray],
    ) -> Outcome:
        """Return the plain outcome, or one with the support and warps that the values require."""
        support = self._resolve_support(arranged_values, validation_values)
        if support is None:
            return PlainOutcome.from_sorted(self.make_transform(), arranged_values)
        has_integer_dtype = series.dtype.kind in "iu"
        values = self.read_column(series, "training data")
        precision = Precision.from_sorted(np.sort(values))
        tolerances = Tolerances.from_sorted(arranged_values, support, precision)
        warps = warp_selection.fit_marginal_warps(arranged_values, support)
        if warps and self.parents:
            snapped_values = tolerances.snap_values(values, support)
            if regression := ParentRegression.from_columns(
                snapped_values, support, self.parents, parent_columns
            ):
                milder_warps = warp_selection.propose_milder_warps(warps, arranged_values)
                warps = regression.select_candidate([warps, *milder_warps])
        is_shift_only = TermRole.INTERCEPT not in self.parents.values()
        warps = warp_selection.append_knots(warps, arranged_values, support, is_shift_only)
        outcome = SupportedOutcome.from_sorted(
            self.make_transform(), support, warps, arranged_values, has_integer_dtype
        )
        return replace(outcome, tolerances=tolerances, is_inferred=self.support == "auto")

    def restore_outcome(self, state: Mapping[str, Any]) -> Outcome:
        """Rebuild the plain or supported outcome from its stored `state`."""
        if "support" in state:
            return SupportedOutcome.from_state(
                self.make_transform(), state, is_inferred=self.support == "auto"
            )
        return PlainOutcome(self.make_transform(), state["low"], state["width"])

    def find_misspecification(
        self, arranged_values: np.ndarray, outcome: Outcome
    ) -> Misspecification | None:
        """Report too few distinct values, or severe ties or skew under a declared support."""
        if self.support == "count":
            return None
        is_plain = isinstance(outcome, PlainOutcome)
        distinct_count = int(np.count_nonzero(arranged_values[1:] != arranged_values[:-1])) + 1
        max_ordinal_values = _MAX_ORDINAL_VALUES if is_plain else _MAX_ORDINAL_VALUES_WITH_MASSES
        if distinct_count <= min(max_ordinal_values, len(arranged_values) // 2):
            return Misspecification(
                f"is continuous but has only {distinct_count} distinct values. "
                "Make it an OrdinalNode.",
                unidentified=True,
            )
        if self.support != "auto" and (
            cause := support_inference.describe_severe_misfit(arranged_values, self.support)
        ):
            return Misspecification(
                f"{cause}, which biases its weights and samples. Use support='auto'."
            )
        return None

    def make_noise_column(self, row_count: int, rng: np.random.Generator) -> Any:
        """Return `row_count` random values within the declared support."""
        support = Support.from_spec(self.support)
        if support.whole:
            return rng.poisson(_NOISE_COUNT_MEAN, row_count)
        if support.low > -math.inf and support.high < math.inf:
            return rng.uniform(support.low, support.high, row_count)
        if support.low > -math.inf:
            return support.low + rng.exponential(size=row_count)
        if support.high < math.inf:
            return support.high - rng.exponential(size=row_count)
        return rng.normal(size=row_count)
