"""Newton's method and Fisher scoring on the convex form, within the monotonicity bounds.

A decrement is `-slope` along a Newton step: twice the decrease that the quadratic model predicts.
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import numpy as np
import torch
from annotated_types import Gt

from tramlab import Batch, Choice, LogUniform, NodeInfo, Optimizer, Point, Problem, Status, Stepper

from .line_search import is_no_worse, search_backtracking, take_newton_step

SPLINE_REASON = (
    "it has no convex form, since it is a spline with only 'ls' edges, or has main_effects=False "
    "and a spline or an activation other than ReLU. Use lbfgs."
)
_FLEXIBLE_REASON = (
    "it needs edges that are all 'ls'. Use mix(classical=irls, flexible=adam), or auto."
)
_MIN_FISHER_DECREMENT = 1e-6  # Fisher scoring converges only linearly, so Newton steps finish.

# Below this decrement, a Hessian is reused for as long as each step shrinks it by this ratio.
_MAX_REUSE_DECREMENT, _MAX_DECREMENT_RATIO = 0.3, 0.2
_BFGS_SIGNS = np.array([1.0, -1.0])

# The warm start of `irls`. A subsample of 1,000 rows gives an approximate optimum.
_MIN_ROWS_TO_SUBSAMPLE, _SUBSAMPLE_STRIDE = 8000, 8
_MAX_SUBSAMPLE_STEPS, _SUBSAMPLE_TOLERANCE = 6, 3e-3  # More precision would only fit its noise.
SUBSAMPLE_INCREMENT_FLOOR = 0.02  # The other rows may need an increment that it sets to zero.
_SIGNIFICANT_DECREASE = 0.1  # In NLL; too large to be sampling error.

# `linear_start`.
_LINEAR_START_TOLERANCE = 0.05  # The next stage recovers a smaller decrease in its first steps.
_ORDINAL_INCREMENT_FLOOR = 0.3  # Keeps each gap between cutpoints where softplus has a gradient.
# The marginal's shape has the weight of 800 rows, and at least a quarter of the total.
_SHRINKAGE_PSEUDO_ROWS, _MIN_SHRINKAGE = 800, 0.25


@dataclass(frozen=True, kw_only=True)
class IRLS(Optimizer):
    """The exact optimum of a classical node, by Newton's method or Fisher scoring in float64.

    On the convex form, `x` of shape (size,) holds the weights, the location and the increments.
    With `g` its gradient and `H` the information matrix, of shape (size, size):

        d = argmin g'd + d'Hd / 2, such that no increment of x + d is negative
        x <- x + step_size * d

    `step_size` is found by backtracking. Flexible nodes and splines are not supported.

    The inherited settings of the training loop are documented on `Optimizer`.

    Parameters
    ----------
    epochs
        Maximum number of steps.
    curvature
        `"newton"` uses the observed information for `H`. `"fisher"` uses the expected information,
        and switches to Newton steps near the optimum.

    Examples
    --------
    >>> from tramlab import CausalFlowDAG
    >>> from tramlab_missions.synthetic import Triangle
    >>> from tramlab_plugins import IRLS
    >>> flow, train = CausalFlowDAG(Triangle().spec()), Triangle().split().train
    >>> flow.fit(train, optimizer=IRLS(), nodes=["x2"])["x2"].status.name
    'CONVERGED'
    """

    dtype: ClassVar[torch.dtype] = torch.float64
    needs_autograd: ClassVar[bool] = False
    exact: ClassVar[bool] = True

    epochs: Annotated[int, Gt(0)] = 300
    curvature: Annotated[Literal["newton", "fisher"], Choice("newton", "fisher")] = "newton"

    def unsupported(self, node: NodeInfo) -> str | None:
        if not node.classical:
            return _FLEXIBLE_REASON
        return None if node.has_convex_form else SPLINE_REASON

    def start(self, problem: Problem) -> Stepper:
        return _NewtonStepper(problem, use_fisher=self.curvature == "fisher")


class _NewtonStepper(Stepper):
    """Holds the current point of a classical node's convex form."""

    def __init__(self, problem: Problem, use_fisher: bool) -> None:
        super().__init__(problem)
        self.use_fisher = use_fisher
        self.point = _warm_start_on_subsample(problem.convex_point())

    def step(self, batch: Batch) -> Status:
        """Take one Newton or Fisher step unless the point is optimal, and commit the result."""
        is_stalled = False
        if self.point.status is Status.RUNNING:
            accepted = self._try_fisher_step() if self.use_fisher else self._try_newton_step()
            is_stalled = accepted is None
            self.point = accepted or self.point
        self.problem.commit(self.point)
        return Status.STALLED if is_stalled else self.point.status

    def _try_newton_step(self) -> Point | None:
        """Return the point after a Newton step, or None if no step lowers the loss.

        Near the optimum, BFGS steps that reuse the Hessian follow.
        """
        accepted, slope = take_newton_step(self.point)
        if accepted is None or slope < -_MAX_REUSE_DECREMENT:
            return accepted
        refined = _refine_with_bfgs(accepted, self.point.hessian, -slope)
        return refined if is_no_worse(refined, accepted) else accepted

    def _try_fisher_step(self) -> Point | None:
        """Return the point after a Fisher scoring step, or None if no step lowers the loss.

        Near the optimum, take a Newton step instead.
        """
        step, slope = self.point.step(self.point.fisher)
        if slope < -_MIN_FISHER_DECREMENT:
            return search_backtracking(self.point, step, slope)
        return self._try_newton_step()


@dataclass(frozen=True, kw_only=True)
class LinearStart(Optimizer):
    """A warm start near the classical fit of the same parents, in one epoch.

    It takes the Newton steps of `IRLS` on a subsample of `n` rows, with every parent linear. It
    then moves the increments `d` away from zero, where softplus would leave them without a
    gradient. With `d0` the increments before the steps:

        continuous:  d <- d + s * (d0 * sum(d) / sum(d0) - d),  s = max(0.25, 800 / (800 + n))
        ordinal:     d <- max(d, 0.3 * d0)

    A spline is supported only on a node with main effects.

    The inherited settings of the training loop are documented on `Optimizer`.

    Parameters
    ----------
    steps
        Maximum number of Newton steps.
    rows
        Maximum number of rows in the subsample.

    Examples
    --------
    >>> from tramlab import CausalFlowDAG
    >>> from tramlab_missions.synthetic import Vaca
    >>> from tramlab_plugins import Adam, Handoff, LinearStart
    >>> flow, train = CausalFlowDAG(Vaca().spec()), Vaca().split().train
    >>> result = flow.fit(train, optimizer=Handoff((LinearStart(rows=1000), Adam(epochs=2))))
    >>> result["x3"].nll < 1.5  # The true NLL is 1.42.
    True
    """

    needs_autograd: ClassVar[bool] = False

    steps: Annotated[int, Gt(0), LogUniform(2, 10)] = 6
    rows: Annotated[int, Gt(0), LogUniform(500, 8000)] = 2000

    def unsupported(self, node: NodeInfo) -> str | None:
        return None if node.has_convex_form else SPLINE_REASON

    def start(self, problem: Problem) -> Stepper:
        return _LinearStartStepper(problem, self)


class _LinearStartStepper(Stepper):
    """Performs the whole of `LinearStart` in its first step."""

    def __init__(self, problem: Problem, recipe: LinearStart) -> None:
        super().__init__(problem)
        self.recipe = recipe

    def step(self, batch: Batch) -> Status:
        """Fit the linear model on a subsample, regularize its increments, and commit it."""
        marginal = self.problem.convex_point(self.recipe.rows)
        fitted = _run_newton_steps(marginal, self.recipe.steps, _LINEAR_START_TOLERANCE)
        if self.problem.nodes[0].kind == "continuous":
            x = _shrink_increments(fitted, marginal)
        else:
            x = floor_increments(fitted, marginal, _ORDINAL_INCREMENT_FLOOR)
        self.problem.commit(marginal.form.at(x))
        return Status.MAX_EPOCHS  # This is the only epoch, and it stops short of the optimum.


def _refine_with_bfgs(start: Point, hessian: np.ndarray, decrement: float) -> Point:
    """Take BFGS steps from `start` while each shrinks `decrement`, the previous step's, fast.

    Updating `hessian` avoids a new one, which is the dominant cost. No loss is computed, so the
    caller must check that of the result.
    """
    point = start
    step, slope = point.step(hessian)
    while point.form.negligible_gain < -slope < _MAX_DECREMENT_RATIO * decrement:
        previous, point, decrement = point, point.form.at(point.x + step), -slope
        gradient_change, predicted_change = point.gradient - previous.gradient, hessian @ step
        if not gradient_change @ step > 0:
            return start
        changes = np.array((gradient_change, predicted_change))
        hessian = hessian + changes.T @ (changes * (_BFGS_SIGNS / (changes @ step))[:, None])
        step, slope = point.step(hessian)
        if not -slope < decrement:
            return previous
    return point


def _run_newton_steps(point: Point, max_steps: int, tolerance: float) -> Point:
    """Return the point after up to `max_steps` Newton steps with a small ridge penalty.

    Stop early if a step fails, or after one whose decrement is below `tolerance`.
    """
    ridge = point.form.ridge()
    for _ in range(max_steps):
        accepted, slope = take_newton_step(point, ridge)
        if accepted is None:
            break
        point = accepted
        if -slope < tolerance:
            break
    return point


def _warm_start_on_subsample(point: Point) -> Point:
    """Return a start near the optimum of a subsample, which saves the first full-batch steps.

    Return `point` itself if its form has few rows, or if the result is no better.
    """
    if point.form.rows < _MIN_ROWS_TO_SUBSAMPLE:
        return point
    subsampled = point.form.thinned(_SUBSAMPLE_STRIDE).at(point.x)
    approximate = _run_newton_steps(
        _warm_start_on_subsample(subsampled), _MAX_SUBSAMPLE_STEPS, _SUBSAMPLE_TOLERANCE
    )
    trial = point.form.at(floor_increments(approximate, point, SUBSAMPLE_INCREMENT_FLOOR))
    trial = _refine_with_bfgs(trial, approximate.hessian, decrement=_MAX_REUSE_DECREMENT)
    # The subsample's loss suffices to show a large decrease, which saves a pass over all rows.
    is_better = trial.loss < subsampled.loss - _SIGNIFICANT_DECREASE or trial.loss < point.loss
    return trial if is_better else point


def floor_increments(fitted: Point, initial: Point, fraction: float) -> np.ndarray:
    """Return a copy of `fitted.x` whose increments are at least `fraction` of `initial`'s."""
    x = fitted.x.copy()
    increments = x[fitted.form.first_bounded :]
    increments.clip(fraction * initial.x[initial.form.first_bounded :], out=increments)
    return x


def _shrink_increments(fitted: Point, initial: Point) -> np.ndarray:
    """Return a copy of `fitted.x` whose increments are shrunk toward the shape of `initial`'s.

    Fitted increments are noisy, and many are zero. Fewer rows need more shrinkage.
    """
    bounded = slice(initial.form.first_bounded, None)
    increments = fitted.x[bounded]
    target = initial.x[bounded] * increments.sum() / initial.x[bounded].sum()
    prior_weight = _SHRINKAGE_PSEUDO_ROWS / (_SHRINKAGE_PSEUDO_ROWS + initial.form.rows)
    x = fitted.x.copy()
    x[bounded] += max(_MIN_SHRINKAGE, prior_weight) * (target - increments)
    return x
