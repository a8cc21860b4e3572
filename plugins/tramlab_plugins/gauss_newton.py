"""Levenberg-Marquardt on the Gauss-Newton matrix."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

import torch
from annotated_types import Gt
from torch import Tensor

from tramlab import Batch, Choice, Curvature, LogUniform, Optimizer, Problem, Status, Stepper

_REJECTED_DAMPING_FACTOR = 5
_MIN_DAMPING_FACTOR = 0.2  # Applies after a step that achieved all of its predicted decrease.
_MAX_ATTEMPTS = 12  # By then the damping has grown 10^8-fold, and a step is lost in rounding.
_GRADIENT_TOLERANCE = 1e-6  # Near the resolution of float32.
# Relative to the initial squared residual. A sampled matrix does not justify a more exact solution.
_RESIDUAL_TOLERANCE = 1e-6


@dataclass(frozen=True, kw_only=True)
class GaussNewton(Optimizer):
    """Levenberg-Marquardt, with the gradient of all rows and the curvature of a sample.

    With `g` the gradient of the weights `w`, and `G` the Gauss-Newton matrix of shape (size, size):

        d = (G + damping * I)^-1 g
        w <- w - d

    A step that does not lower the loss is retried with 5 times the damping, and the node stalls
    after 12 such attempts. After an accepted step, Nielsen's rule adapts the damping:

        r = actual decrease / (d' (g + damping * d) / 2)
        damping <- max(damping * max(0.2, 1 - (2 r - 1)^3), least_damping)

    The inherited settings of the training loop are documented on `Optimizer`.

    Parameters
    ----------
    epochs
        Maximum number of steps.
    freeze_patience
        Number of epochs without improvement after which a node stops, or None for no limit.
    damping
        Initial damping.
    least_damping
        Lower bound of the adapted damping.
    rows
        Number of random rows on which `G` is computed at each step.
    dense_up_to
        Maximum number of weights for which the system is solved by Cholesky decomposition. Larger
        nodes use conjugate gradients, without forming `G`.
    iterations
        Maximum number of conjugate gradient iterations per solve.

    Examples
    --------
    >>> from tramlab import CausalFlowDAG
    >>> from tramlab_missions.synthetic import Vaca
    >>> from tramlab_plugins import GaussNewton
    >>> flow, train = CausalFlowDAG(Vaca().spec()), Vaca().split().train
    >>> result = flow.fit(train, optimizer=GaussNewton(rows=256, epochs=10))
    >>> result["x3"].nll < 1.5  # The true NLL is 1.42.
    True
    """

    needs_autograd: ClassVar[bool] = False

    epochs: Annotated[int, Gt(0), LogUniform(5, 200)] = 100
    freeze_patience: Annotated[Annotated[int, Gt(0)] | None, Choice(None, 2, 4, 8)] = 4
    damping: Annotated[float, Gt(0), LogUniform(1e-3, 1.0)] = 0.1
    least_damping: Annotated[float, Gt(0), LogUniform(1e-6, 3e-2)] = 3e-4
    rows: Annotated[int, Gt(0), Choice(256, 512, 1024, 2048)] = 512
    dense_up_to: Annotated[int, Gt(0)] = 500
    iterations: Annotated[int, Gt(0), LogUniform(3, 40)] = 12

    def start(self, problem: Problem) -> Stepper:
        return _GaussNewtonStepper(problem, self)


class _GaussNewtonStepper(Stepper):
    """Holds the current damping, and the loss and gradient at the current weights."""

    def __init__(self, problem: Problem, recipe: GaussNewton) -> None:
        super().__init__(problem)
        self.recipe = recipe
        self.damping = recipe.damping
        self.loss, self.gradient = self._compute_loss_and_gradient()

    def step(self, batch: Batch) -> Status:
        """Take one damped step that lowers the loss, or restore the weights and return STALLED."""
        weights = self.problem.weights
        initial_weights = weights.clone()
        solve = self._make_solver(self.problem.curvature(self._sample_rows(batch)))
        for _ in range(_MAX_ATTEMPTS):
            step = solve()
            predicted = (step * self.gradient.add(step, alpha=self.damping)).sum().item() / 2
            weights.copy_(initial_weights - step)
            loss, gradient = self._compute_loss_and_gradient()
            if loss < self.loss and predicted > 0:
                self._adapt_damping((self.loss - loss) / predicted)
                self.loss, self.gradient = loss, gradient
                has_converged = gradient.abs().max() < _GRADIENT_TOLERANCE
                return Status.CONVERGED if has_converged else Status.RUNNING
            self.damping *= _REJECTED_DAMPING_FACTOR
        weights.copy_(initial_weights)
        return Status.STALLED

    def _compute_loss_and_gradient(self) -> tuple[float, Tensor]:
        """Return the loss on all training rows, and a copy of its gradient, of shape (1, size)."""
        loss, gradient = self.problem.loss_and_gradient()
        return loss.item(), gradient.clone()

    def _sample_rows(self, batch: Batch) -> Batch:
        """Return up to `recipe.rows` random rows of `batch`, on which to compute the curvature."""
        if batch.rows <= self.recipe.rows:
            return batch
        order = torch.randperm(batch.rows, generator=self.problem.generator)
        return batch.take(order[: self.recipe.rows].to(self.problem.weights.device))

    def _adapt_damping(self, gain_ratio: float) -> None:
        """Apply Nielsen's rule. `gain_ratio` is the actual over the predicted loss decrease."""
        factor = max(_MIN_DAMPING_FACTOR, 1 - (2 * min(gain_ratio, 1.0) - 1) ** 3)
        self.damping = max(self.damping * factor, self.recipe.least_damping)

    def _make_solver(self, curvature: Curvature) -> Callable[[], Tensor]:
        """Return a function that solves `(curvature + damping * I) step = gradient` for `step`.

        It reads `self.damping` at each call, so that a retry reuses the curvature.
        """
        if self.gradient.shape[1] > self.recipe.dense_up_to:
            return partial(self._solve_matrix_free, curvature)
        matrix = curvature.matrix()[0]
        return partial(self._solve_dense, matrix, torch.eye(len(matrix)).to(matrix))

    def _solve_dense(self, matrix: Tensor, identity: Tensor) -> Tensor:
        """Return `(matrix + damping * identity)^-1 gradient` by Cholesky decomposition."""
        factor = torch.linalg.cholesky_ex(matrix.add(identity, alpha=self.damping)).L
        return torch.cholesky_solve(self.gradient.T, factor).T

    def _solve_matrix_free(self, curvature: Curvature) -> Tensor:
        """Approximate `(curvature + damping * I)^-1 gradient` by conjugate gradients."""

        def multiply_damped(vector: Tensor) -> Tensor:
            """Return `(curvature + damping * I) vector`."""
            return curvature.times(vector).add_(vector, alpha=self.damping)

        return solve_by_conjugate_gradients(multiply_damped, self.gradient, self.recipe.iterations)


def solve_by_conjugate_gradients(
    matvec: Callable[[Tensor], Tensor], rhs: Tensor, max_iterations: int
) -> Tensor:
    """Return an approximate solution `x` of `matvec(x) = rhs`, both of shape (1, size).

    `matvec` must be a positive definite linear map. The iteration stops early at a small residual.
    """
    solution = torch.zeros_like(rhs)
    residual = rhs.clone()
    direction = rhs.clone()
    squared_norm = initial_squared_norm = residual.square().sum().item()
    for _ in range(max_iterations):
        product = matvec(direction)
        curvature = (direction * product).sum().item()
        if not curvature > 0 or squared_norm <= _RESIDUAL_TOLERANCE * initial_squared_norm:
            break
        step_size = squared_norm / curvature
        solution.add_(direction, alpha=step_size)
        residual.sub_(product, alpha=step_size)
        previous_squared_norm = squared_norm
        squared_norm = residual.square().sum().item()
        direction = torch.add(residual, direction, alpha=squared_norm / previous_squared_norm)
    return solution
