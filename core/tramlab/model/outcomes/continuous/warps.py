"""Fixed monotone maps that bring a column close to the logistic scale, before the transform.

A column has up to three, in this order: `Logarithm` or `BoundedIdentity`, `Asinh`, and `Knots`.
Their class and field names are stored in model files.
"""

import math
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class Warp:
    """An increasing function of float64 arrays."""

    def __call__(self, x: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def compute_log_slope(self, x: np.ndarray) -> np.ndarray:
        """Return the logarithm of the derivative at `x`."""
        raise NotImplementedError

    def compute_inverse(self, y: np.ndarray) -> np.ndarray:
        """Return the `x` that the warp maps to `y`."""
        raise NotImplementedError


class _Tail(NamedTuple):
    """The continuation of a `Logarithm` beyond the training value `x`, where it has the value `y`.

    It is a straight line with `slope`. If there is a `bound` on that side, it is instead the
    logarithm of the distance from that bound, scaled to start with `slope`.
    """

    sign: int  # -1 for the lower tail, and 1 for the upper.
    x: float
    y: float
    slope: float
    bound: float | None
    slack: float

    def _compute_distance[Values: (float, np.ndarray)](self, x: Values) -> Values:
        """Return the distance of `x` from the bound, plus `slack`."""
        assert self.bound is not None
        return self.sign * (self.bound - x) + self.slack

    def compute_value(self, x: np.ndarray) -> np.ndarray:
        """Return the warped values of `x`."""
        if self.bound is None:
            return self.y + self.slope * (x - self.x)
        length = self._compute_distance(self.x)
        return self.y + self.sign * self.slope * length * np.log(length / self._compute_distance(x))

    def compute_slope(self, x: np.ndarray) -> float | np.ndarray:
        """Return the derivative at `x`."""
        if self.bound is None:
            return self.slope
        return self.slope * self._compute_distance(self.x) / self._compute_distance(x)

    def compute_inverse(self, y: np.ndarray) -> np.ndarray:
        """Return the `x` for `y`."""
        linear_offset = (y - self.y) / self.slope
        if self.bound is None:
            return self.x + linear_offset
        length = self._compute_distance(self.x)
        distance = length * np.exp(-np.abs(linear_offset) / length)
        return self.bound - self.sign * (distance - self.slack)


@dataclass(frozen=True)
class Logarithm(Warp):
    """The warp `log(x - low) - log(high - x)`, without the term of a bound that is None.

    It removes a bound that has no rows. `slack` is added to each distance, so that a later row at
    the bound has a tiny but positive probability. The inverse clips the logarithm to `reach`, so
    that no sample overflows.

    Beyond the training values, which range from `first` to `last`, it continues as a `_Tail`, so
    that the inverse grows at most linearly. Format 2 of the model file has no such range.
    """

    low: float | None
    high: float | None
    slack: float
    reach: float
    first: float = -math.inf
    last: float = math.inf

    @cached_property
    def _tails(self) -> list[_Tail]:
        """The tails that lead away from a bound. Toward a sole bound, the logarithm is its tail."""
        sides = ((-1, self.first, self.low, self.high), (1, self.last, self.high, self.low))
        tails = []
        for sign, x, bound, opposite_bound in sides:
            if math.isfinite(x) and opposite_bound is not None:
                point = np.array([x])
                y, slope = self._compute_logarithm(point).item(), self._compute_slope(point).item()
                tails.append(_Tail(sign, x, y, slope, bound, self.slack))
        return tails

    def _compute_distances(self, x: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """Return the sign of each bound's term, and the distance of `x` from it plus `slack`."""
        sides = [(1, self.low), (-1, self.high)]
        return [
            (sign, sign * (x - bound) + self.slack) for sign, bound in sides if bound is not None
        ]

    def _compute_logarithm(self, x: np.ndarray) -> np.ndarray:
        """Return the warp without its tails."""
        terms = (sign * np.log(distance) for sign, distance in self._compute_distances(x))
        return reduce(np.add, terms)

    def _compute_slope(self, x: np.ndarray) -> np.ndarray:
        """Return the derivative of the warp without its tails."""
        return reduce(np.add, (1 / distance for _, distance in self._compute_distances(x)))

    def _invert_logarithm(self, y: np.ndarray) -> np.ndarray:
        """Invert the warp without its tails, from the nearer bound to keep the precision."""
        y = y.clip(-self.reach, self.reach)
        if self.high is None:
            return (np.exp(y) - self.slack) + self.low
        if self.low is None:
            return self.high - (np.exp(-y) - self.slack)
        width = self.high - self.low + 2 * self.slack
        nearest_distance = width / (1 + np.exp(np.abs(y))) - self.slack
        return np.where(y < 0, self.low + nearest_distance, self.high - nearest_distance)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        y = self._compute_logarithm(x)
        for tail in self._tails:
            if (in_tail := x > tail.x if tail.sign > 0 else x < tail.x).any():
                y[in_tail] = tail.compute_value(x[in_tail])
        return y

    def compute_log_slope(self, x: np.ndarray) -> np.ndarray:
        """Return the logarithm of the derivative at `x`, including in the tails."""
        slope = self._compute_slope(x)
        for tail in self._tails:
            if (in_tail := x > tail.x if tail.sign > 0 else x < tail.x).any():
                slope[in_tail] = tail.compute_slope(x[in_tail])
        return np.log(slope)

    def compute_inverse(self, y: np.ndarray) -> np.ndarray:
        """Return the `x` for `y`, including in the tails."""
        x = self._invert_logarithm(y)
        for tail in self._tails:
            if (in_tail := y > tail.y if tail.sign > 0 else y < tail.y).any():
                x[in_tail] = tail.compute_inverse(y[in_tail])
        return x


@dataclass(frozen=True)
class BoundedIdentity(Logarithm):
    """The identity from `first` to `last`, with the logarithmic tails that remove the bounds."""

    @cached_property
    def _tails(self) -> list[_Tail]:
        """The tails that lead toward a bound."""
        sides = ((-1, self.first, self.low), (1, self.last, self.high))
        return [
            _Tail(sign, x, x, 1.0, bound, self.slack)
            for sign, x, bound in sides
            if bound is not None
        ]

    def _compute_logarithm(self, x: np.ndarray) -> np.ndarray:
        """Return a copy of `x`, which is the warp without its tails."""
        return x.copy()

    def _compute_slope(self, x: np.ndarray) -> np.ndarray:
        """Return 1 for each `x`."""
        return np.ones_like(x)

    def _invert_logarithm(self, y: np.ndarray) -> np.ndarray:
        """Return a copy of `y`."""
        return y.copy()


@dataclass(frozen=True)
class Asinh(Warp):
    """The warp `asinh((x - centre) / scale)`: linear near `centre`, and logarithmic far from it.

    It continues linearly outside the training values, which range from `first` to `last`.
    """

    centre: float
    scale: float
    first: float
    last: float

    def _compute_inverse_slope(self, clipped: np.ndarray) -> np.ndarray:
        """Return the reciprocal of the derivative at the points `clipped`."""
        return np.hypot(clipped - self.centre, self.scale)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        clipped = x.clip(self.first, self.last)
        warped = np.arcsinh((clipped - self.centre) / self.scale)
        return warped + (x - clipped) / self._compute_inverse_slope(clipped)

    def compute_log_slope(self, x: np.ndarray) -> np.ndarray:
        """Return the logarithm of the derivative at `x`, which is constant in the tails."""
        return -np.log(self._compute_inverse_slope(x.clip(self.first, self.last)))

    def compute_inverse(self, y: np.ndarray) -> np.ndarray:
        """Return the `x` for `y`, including in the linear tails."""
        warped = y.clip(*self(np.array([self.first, self.last])))
        clipped = self.centre + self.scale * np.sinh(warped)
        return clipped + (y - warped) * self._compute_inverse_slope(clipped)


@dataclass(frozen=True)
class Knots(Warp):
    """A piecewise-linear warp, with a jump at each knot that is a point mass.

    At `places[i]` it jumps from `below[i]` to `above[i]`, and takes the latter value. A smooth
    transform cannot fit such a jump. `end_slopes` apply outside the knots.
    """

    places: tuple[float, ...]
    below: tuple[float, ...]
    above: tuple[float, ...]
    end_slopes: tuple[float, float]

    @cached_property
    def _pieces(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The `x`, `y` and slope of a point on each linear piece. The first precedes all knots."""
        positions, below, above = np.array((self.places, self.below, self.above))
        inner = (below[1:] - above[:-1]) / np.diff(positions)
        first, last = self.end_slopes
        return np.r_[positions[0], positions], np.r_[below[0], above], np.r_[first, inner, last]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        positions, values, slopes = self._pieces
        piece = positions[1:].searchsorted(x, side="right")
        return values[piece] + slopes[piece] * (x - positions[piece])

    def compute_log_slope(self, x: np.ndarray) -> np.ndarray:
        """Return the logarithm of the slope of the piece that contains each `x`."""
        positions, _, slopes = self._pieces
        return np.log(slopes)[positions[1:].searchsorted(x, side="right")]

    def compute_inverse(self, y: np.ndarray) -> np.ndarray:
        """Return the `x` for `y`. A `y` within a jump gives the position of its knot."""
        positions, values, slopes = self._pieces
        piece = values[1:].searchsorted(y, side="right")
        # A value within a jump maps to its knot.
        next_position = np.r_[positions[1:], math.inf][piece]
        return np.minimum(positions[piece] + (y - values[piece]) / slopes[piece], next_position)

    def get_jumps(self) -> np.ndarray:
        """Return the start and end of each jump, of shape (2, atom_count)."""
        edges = np.array((self.below, self.above))
        return edges[:, edges[0] < edges[1]]


WARPS: frozendict[str, type[Warp]] = frozendict(
    {warp.__name__: warp for warp in (Logarithm, BoundedIdentity, Asinh, Knots)}
)


def apply_warps(warps: tuple[Warp, ...], x: np.ndarray) -> np.ndarray:
    """Apply `warps` to `x`, in order."""
    for warp in warps:
        x = warp(x)
    return x
