"""L-BFGS in float64 (Nocedal and Wright 2006, chapter 7)."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
import torch
from annotated_types import Gt
lazy from scipy.linalg.lapack import dtrtrs

from tramlab import Batch, LogUniform, Optimizer, Problem, Status, Stepper

from .line_search import LineSearchTrial, search_strong_wolfe

_MIN_COSINE = 1e-10  # Between a step and its gradient change. Less makes the inverse unstable.
_GRADIENT_TOLERANCE = 1e-6  # The convergence test where the convex form is not used.
_MAX_GRADIENT_TO_CERTIFY = 1e-7  # Above this, the optimality test's Hessian would be wasted.
_MIN_INITIAL_INCREMENT = 1e-4  # The gradient of a square vanishes at zero.
_MAX_RESTARTS = 3  # A restart raises the increments that are stuck at zero.


@dataclass(frozen=True, kw_only=True)
class LBFGS(Optimizer):
    """Full-batch L-BFGS in float64. The final training NLL is never above the initial one.

    The weights `w` with gradient `g` are updated by

        w <- w - step_size * H g

    `H` is the BFGS estimate of the inverse Hessian from the last `history` steps, and `step_size`
    satisfies the strong Wolfe conditions (Nocedal and Wright 2006, chapters 3 and 7).

    The inherited settings of the training loop are documented on `Optimizer`.

    Parameters
    ----------
    epochs
        Maximum number of steps.
    history
        Number of pairs of a step and its gradient change that are stored.

    Examples
    --------
    >>> from tramlab import CausalFlowDAG
    >>> from tramlab_missions.synthetic import Vaca
    >>> from tramlab_plugins import LBFGS
    >>> flow, train = CausalFlowDAG(Vaca().spec()), Vaca().split().train
    >>> result = flow.fit(train, optimizer=LBFGS(history=10, epochs=30))
    >>> result["x3"].nll < 1.5  # The true NLL is 1.42.
    True
    """

    dtype: ClassVar[torch.dtype] = torch.float64
    needs_autograd: ClassVar[bool] = False
    exact: ClassVar[bool] = True

    epochs: Annotated[int, Gt(0), LogUniform(20, 3000)] = 3000
    history: Annotated[int, Gt(0), LogUniform(5, 100)] = 50

    def start(self, problem: Problem) -> Stepper:
        node = problem.nodes[0]
        if node.classical and node.has_convex_form:
            return _ConvexLBFGSStepper(problem, self.history)
        return _LBFGSStepper(problem, self.history)


class _CompactInverseHessian:
    """The L-BFGS inverse Hessian in compact form (Byrd, Nocedal and Schnabel 1994).

    `steps` (S) and `gradient_changes` (Y) have the shape (pair_count, size), oldest first.
    `products` (R) is the upper triangle of `S Y'`. With `D` its diagonal, and `c = s'y / y'y` for
    the newest pair:

        a = R^-1 S g
        r = c (g - Y' a)
        b = R'^-1 (D a - Y r)
        H g = r + S' b
    """

    def __init__(self, size: int, capacity: int) -> None:
        self.capacity = capacity
        self.steps = np.empty((0, size))
        self.gradient_changes = np.empty((0, size))
        self.products = np.empty((0, 0))

    def add_pair(self, step: np.ndarray, gradient_change: np.ndarray) -> None:
        """Store the pair if its curvature is positive. At `capacity`, drop the oldest pair."""
        norm_product = np.sqrt((step @ step) * (gradient_change @ gradient_change))
        if not step @ gradient_change > _MIN_COSINE * norm_product:
            return
        first = 1 if len(self.steps) == self.capacity else 0
        self.steps = np.concatenate((self.steps[first:], step[None]))
        self.gradient_changes = np.concatenate(
            (self.gradient_changes[first:], gradient_change[None])
        )
        products = np.zeros((len(self.steps), len(self.steps)))
        products[:-1, :-1] = self.products[first:, first:]
        products[:, -1] = self.steps @ gradient_change
        self.products = products

    def compute_direction(self, gradient: np.ndarray) -> np.ndarray:
        """Return `-H gradient`. Without pairs, return steepest descent with an L1 norm up to 1."""
        if not len(self.steps):
            return -gradient / max(1.0, float(np.abs(gradient).sum()))
        changes = self.gradient_changes
        c = self.products[-1, -1] / (changes[-1] @ changes[-1])
        a, _ = dtrtrs(self.products, self.steps @ gradient)
        r = (gradient - a @ changes) * c
        b, _ = dtrtrs(self.products, self.products.diagonal() * a - changes @ r, trans=1)
        return -(r + b @ self.steps)


class _LBFGSStepper(Stepper):
    """L-BFGS whose variables are the node's weights themselves."""

    current: LineSearchTrial
    inverse_hessian: _CompactInverseHessian

    def __init__(self, problem: Problem, history: int) -> None:
        super().__init__(problem)
        self.history = history
        self.reset_history()

    def step(self, batch: Batch) -> Status:
        """Run one line search along the quasi-Newton direction, and store its curvature pair."""
        previous = self.current
        with np.errstate(all="ignore"):  # A trial may overflow, and the search then backtracks.
            direction = self.inverse_hessian.compute_direction(previous.gradient)
            current = self.current = search_strong_wolfe(self.evaluate_trial, previous, direction)
            self.inverse_hessian.add_pair(
                current.x - previous.x, current.gradient - previous.gradient
            )
        self.accept_trial(current)
        return self.check_convergence(is_stalled=not current.loss < previous.loss)

    def reset_history(self) -> None:
        """Discard all curvature pairs, and restart from `get_initial_x()`."""
        self.current = self.evaluate_trial(self.get_initial_x())
        self.inverse_hessian = _CompactInverseHessian(len(self.current.x), self.history)

    def get_initial_x(self) -> np.ndarray:
        """Return a copy of the node's weights, of shape (size,)."""
        return self.problem.weights[0].cpu().numpy().copy()

    def evaluate_trial(self, x: np.ndarray) -> LineSearchTrial:
        """Set the node's weights to `x`, and return the loss and gradient on all training rows."""
        self.problem.weights.copy_(torch.from_numpy(x))
        loss, gradient = self.problem.loss_and_gradient()
        return LineSearchTrial(x, loss.item(), gradient[0].cpu().numpy().copy())

    def accept_trial(self, trial: LineSearchTrial) -> None:
        """Set the node's weights to `trial`, the result of a line search."""
        self.problem.weights.copy_(torch.from_numpy(trial.x))

    def check_convergence(self, is_stalled: bool) -> Status:
        """Return the status after a step. `is_stalled` means that it did not lower the loss."""
        if np.abs(self.current.gradient).max() < _GRADIENT_TOLERANCE:
            return Status.CONVERGED
        return Status.STALLED if is_stalled else Status.RUNNING


class _ConvexLBFGSStepper(_LBFGSStepper):
    """L-BFGS on the convex form, with each increment parameterized as a square.

    Unlike softplus, a square attains the bound at zero, and converges to it quickly.
    """

    def __init__(self, problem: Problem, history: int) -> None:
        self.best = problem.convex_point()
        self.increments = slice(self.best.form.first_bounded, None)
        self.restart_count = 0
        problem.commit(self.best)
        super().__init__(problem, history)

    def get_initial_x(self) -> np.ndarray:
        """Return the best point so far, with its increments floored and replaced by their roots."""
        x = self.best.x.copy()
        x[self.increments] = np.sqrt(x[self.increments].clip(_MIN_INITIAL_INCREMENT))
        return x

    def evaluate_trial(self, x: np.ndarray) -> LineSearchTrial:
        """Return the convex form's loss and gradient at `x`, which holds the increments' roots."""
        coordinates = x.copy()
        coordinates[self.increments] **= 2
        point = self.best.form.at(coordinates)
        gradient = point.gradient.copy()
        gradient[self.increments] *= 2 * x[self.increments]
        return LineSearchTrial(x, point.loss, gradient, point)

    def accept_trial(self, trial: LineSearchTrial) -> None:
        """Commit `trial` to the node's weights, unless its loss is above the best so far."""
        if trial.point is not None and trial.loss <= self.best.loss:
            self.best = trial.point
            self.problem.commit(self.best)

    def check_convergence(self, is_stalled: bool) -> Status:
        """Return the status from the convex form's optimality test.

        If the step `is_stalled` short of the optimum, restart, up to `_MAX_RESTARTS` times.
        """
        if not is_stalled and np.abs(self.current.gradient).max() > _MAX_GRADIENT_TO_CERTIFY:
            return Status.RUNNING
        if self.best.status is not Status.RUNNING or not is_stalled:
            return self.best.status
        self.restart_count += 1
        self.reset_history()
        return Status.RUNNING if self.restart_count <= _MAX_RESTARTS else Status.STALLED
