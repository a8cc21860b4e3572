"""The set of values that a continuous node can take."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Literal, Self

import numpy as np

from ....errors import TramlabError

type Bounds = tuple[float | None, float | None]

# The type of the argument `support=`.
type SupportSpec = Literal["auto", "real", "count"] | Bounds


@dataclass(frozen=True)
class Support:
    """The real numbers, or the integers if `whole`, from `low` to `high`.

    A value at a bound or at one of the `atoms`, and any integer if `whole`, has a probability. Any
    other value has a density. The field names are keys in model files.
    """

    low: float = -math.inf
    high: float = math.inf
    whole: bool = False
    atoms: tuple[float, ...] = ()  # Point masses between the bounds.

    @classmethod
    def from_spec(cls, support_spec: SupportSpec) -> Self:
        """Return the widest support that `support_spec` allows."""
        if support_spec == "count":
            return cls(low=0.0, whole=True)
        if isinstance(support_spec, str):
            return cls()
        low, high = support_spec
        return cls(-math.inf if low is None else low, math.inf if high is None else high)

    @property
    def spec(self) -> SupportSpec:
        """The value of `support=` that is closest to this support."""
        return "count" if self.whole and self.low >= 0 else _to_bounds(self.low, self.high)

    @property
    def bounds(self) -> tuple[float, float]:
        """The lower and the upper bound."""
        return self.low, self.high

    def project_values(self, values: np.ndarray) -> np.ndarray:
        """Return a new array with the nearest value in the support for each of `values`."""
        nearest = np.maximum(np.rint(values) if self.whole else values, self.low)
        return np.minimum(nearest, self.high, out=nearest) if self.high < math.inf else nearest

    def is_outside(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the `values` that lie outside the support."""
        is_outside = (values < self.low) | (values > self.high)
        return is_outside | (values != np.rint(values)) if self.whole else is_outside

    def suggest_wider_spec(self, values: np.ndarray) -> SupportSpec:
        """Return a value of `support=` that also admits `values`."""
        minimum, maximum = float(values.min()), float(values.max())
        if self.whole and minimum >= 0 and (values == np.rint(values)).all():
            return "count"
        low = self.low
        if minimum < low:
            low = 0.0 if minimum >= 0 else -math.inf
        return _to_bounds(low, self.high if maximum <= self.high else math.inf)

    def __str__(self) -> str:
        words = ["whole numbers" if self.whole else "numbers"]
        if self.low > -math.inf:
            words.append(f"from {self.low:g}")
        if self.high < math.inf:
            words.append(f"up to {self.high:g}")
        return " ".join(words)


def validate_support(support_spec: object) -> SupportSpec:
    """Return the validated `support_spec`. A pair becomes a tuple with None for no bound."""
    match support_spec:
        case "auto" | "real" | "count":
            return support_spec
        case [Real() | None as low, Real() | None as high]:
            minimum = -math.inf if low is None else float(low)
            maximum = math.inf if high is None else float(high)
            if minimum < maximum:
                return _to_bounds(minimum, maximum)
    raise TramlabError(
        "support must be 'auto', 'real', 'count' or a pair (low, high) with low < high, where "
        f"None or inf is no bound; got {support_spec!r}."
    )


def _to_bounds(low: float, high: float) -> Bounds:
    """Return `(low, high)` with None for an infinite bound."""
    return (low if low > -math.inf else None, high if high < math.inf else None)
