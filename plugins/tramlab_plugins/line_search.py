"""Line searches for quasi-Newton and Newton steps (Nocedal and Wright 2006, chapter 3).

A slope is the directional derivative of the loss along a step. For a Newton step, `-slope / 2` is
the decrease that the quadratic model predicts.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tramlab import Point

# The textbook values of the Wolfe constants for Newton-like directions.
_SUFFICIENT_DECREASE = 1e-4  # c1
_MAX_SLOPE_RATIO = 0.9  # c2

_MAX_WOLFE_TRIALS = 25  # As in `torch.optim.LBFGS`.
_EXPANSION_FACTOR = 3  # Multiplies the step size until a minimum is bracketed.
_MIN_BRACKET_FRACTION, _MAX_BRACKET_FRACTION = 0.1, 0.7  # Each trial must shrink the bracket well.
_NEGLIGIBLE_DECREASE = 1e-17  # Below the resolution of a float64 loss.

_MAX_BACKTRACKING_TRIALS = 50  # After this many halvings, a step is below float64's precision.
_RELATIVE_ROUNDING_ERROR = 2e-15  # The last Newton steps lower the loss by less than this.
# Newton's method needs many steps to recover once a row's transform slope or interval width is near
# zero. A step that shrinks one below this ratio is cut to 90% of the distance to zero, unless
# `-slope` is below `_SMALL_DECREASE`, which means that the optimum is near.
_MIN_SPREAD_RATIO, _FRACTION_TO_BOUNDARY = 0.05, 0.9
_SMALL_DECREASE = 1e-4

_MAX_NEWTON_TRIALS = 3  # If the Newton step needs more, one of its components is far too long.
_RESCALING_SLOPE = -0.5  # The slope is about -1 when a step can at best double the scale.
_MIN_PLAUSIBLE_SLOPE = -100


class LineSearchTrial(NamedTuple):
    """The loss and its gradient at `x`. Both arrays have the shape (size,)."""

    x: np.ndarray
    loss: float
    gradient: np.ndarray
    point: Point | None = None  # The point of the convex form that `x` parameterizes, if any.


def search_strong_wolfe(
    evaluate: Callable[[np.ndarray], LineSearchTrial], start: LineSearchTrial, direction: np.ndarray
) -> LineSearchTrial:
    """Return a trial at `start.x + step_size * direction` that meets the strong Wolfe conditions.

        loss(step_size) <= loss(0) + 1e-4 * step_size * slope(0)
        |slope(step_size)| <= 0.9 * |slope(0)|

    If none is found, return the best finite trial from `evaluate`, or `start`.
    """
    initial_slope = float(start.gradient @ direction)
    # A minimum is bracketed by the step sizes `low`, which is that of `best`, and `high`.
    best, low, low_slope = start, 0.0, initial_slope
    high = high_loss = np.inf
    step_size = 1.0
    for _ in range(_MAX_WOLFE_TRIALS):
        trial = evaluate(start.x + step_size * direction)
        slope = float(trial.gradient @ direction)
        max_loss = min(best.loss, start.loss + _SUFFICIENT_DECREASE * step_size * initial_slope)
        if not (np.isfinite(slope) and trial.loss <= max_loss):
            high, high_loss = step_size, trial.loss
        elif abs(slope) <= -_MAX_SLOPE_RATIO * initial_slope:
            return trial
        else:
            if slope * (high - low) >= 0:  # The trial overshot the minimum.
                high, high_loss = low, best.loss
            best, low, low_slope = trial, step_size, slope
        if high == np.inf:
            step_size *= _EXPANSION_FACTOR
            continue
        width = high - low
        step_size = low + width * _minimize_quadratic(low_slope * width, high_loss - best.loss)
        if abs(width * initial_slope) < _NEGLIGIBLE_DECREASE:
            break
    return best


def _minimize_quadratic(slope: float, difference: float) -> float:
    """Return the minimizer of the quadratic with `q'(0) = slope` and `q(1) - q(0) = difference`.

    The result is clipped to [0.1, 0.7], and is 0.1 if the quadratic is not convex.
    """
    curvature = difference - slope
    if not curvature > 0:
        return _MIN_BRACKET_FRACTION
    return min(max(-slope / (2 * curvature), _MIN_BRACKET_FRACTION), _MAX_BRACKET_FRACTION)


def is_no_worse(point: Point, reference: Point) -> bool:
    """Return whether the loss of `point` is at most that of `reference`, up to rounding error."""
    return point.loss <= reference.loss + _estimate_rounding_error(reference)


def _estimate_rounding_error(point: Point) -> float:
    """Return the absolute rounding error to allow for in `point.loss`."""
    return _RELATIVE_ROUNDING_ERROR * max(1, abs(point.loss))


def _compute_objective(point: Point, penalty: np.ndarray | None) -> float:
    """Return `point.loss + x' penalty x / 2`, or the loss alone if `penalty` is None."""
    return point.loss if penalty is None else point.loss + point.x @ penalty @ point.x / 2


class NewtonStepResult(NamedTuple):
    """The outcome of one Newton step."""

    point: Point | None  # None if no step lowers the loss.
    slope: float  # Along the full step.


def take_newton_step(point: Point, penalty: np.ndarray | None = None) -> NewtonStepResult:
    """Take one backtracked Newton step from `point` on the loss plus `x' penalty x / 2`.

    If that overshoots, use the cautious Hessian instead. After a large step, also search the scale.
    """
    step, slope = point.newton if penalty is None else point.step(point.hessian, penalty)
    accepted = None
    if _MIN_PLAUSIBLE_SLOPE < slope < 0:
        accepted = search_backtracking(point, step, slope, penalty, _MAX_NEWTON_TRIALS)
    if accepted is None and not slope >= 0:
        step, slope = point.step(point.cautious_hessian, penalty)
        accepted = search_backtracking(point, step, slope, penalty) if slope < 0 else None
    if accepted and slope < _RESCALING_SLOPE:
        accepted = search_scale(accepted, penalty)
    return NewtonStepResult(accepted, slope)


def search_backtracking(
    point: Point,
    step: np.ndarray,
    slope: float,
    penalty: np.ndarray | None = None,
    max_trials: int = _MAX_BACKTRACKING_TRIALS,
) -> Point | None:
    """Shorten `step` from `point` until it meets the Armijo condition, and return the new point.

    The objective is the loss plus `x' penalty x / 2`, and `slope` is its derivative along `step`.
    Return None after `max_trials` failures.
    """
    step_size = 1.0
    baseline = _compute_objective(point, penalty) + _estimate_rounding_error(point)
    for _ in range(max_trials):
        trial = point.form.at(point.x + step_size * step)
        max_objective = baseline + _SUFFICIENT_DECREASE * step_size * slope
        if slope < -_SMALL_DECREASE and (ratio := point.spread_ratio(trial)) < _MIN_SPREAD_RATIO:
            step_size *= _FRACTION_TO_BOUNDARY / (1 - ratio)
        elif _compute_objective(trial, penalty) <= max_objective:
            return trial
        else:
            step_size /= 2
    return None


def search_scale(point: Point, penalty: np.ndarray | None = None) -> Point:
    """Double or halve all coordinates of `point` for as long as the penalized loss decreases.

    This narrows or widens every row's distribution. A Newton step can at most double that scale.
    """
    for factor in (2, 0.5):
        best = point
        while True:
            trial = point.form.at(factor * best.x)
            objective = _compute_objective(trial, penalty)
            if not objective < _compute_objective(best, penalty) - _SMALL_DECREASE:
                break
            best = trial
        if best is not point:
            return best
    return point
