"""The `multinomial` recipe, which alternates between truncated Newton steps and prior variances."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
from annotated_types import Gt

from tramlab import (
    Batch,
    LogitData,
    LogUniform,
    NodeInfo,
    Optimizer,
    Problem,
    Status,
    Stepper,
    Work,
)

from .design import Design
from .likelihood import LogitPoint

# The largest prior variance, which keeps a separated or empty level finite. The constant has it.
_MAX_VARIANCE = 100.0
# A block of `m` free coefficients has at least the variance `scale / m^exponent`. So a few
# coefficients are hardly shrunk, and many are shrunk as far as the data say. An ordinal node has
# most of an effect in its shift already.
_MIN_VARIANCE_SCALE = 100.0
_NOMINAL_EXPONENT, _ORDINAL_EXPONENT = 2, 4
_MIN_HINGE_VARIANCE = 1e-6
_INITIAL_VARIANCE = 1.0
_VARIANCE_UPDATES_PER_STEP = 10
_EDF_OFFSET = 0.5  # A fixed cost of any block, so that the variance of noise vanishes quickly.
# What is shrunk out of a confounder's effect is attributed to the parents that it predicts.
_CONFOUNDER_VARIANCE_FACTOR = 10.0
# A weight this many standard errors from zero is not shrunk with the rest of its block, if its
# information suffices for the normal approximation.
_MIN_OUTLIER_SCORE, _MIN_OUTLIER_INFORMATION = 3.0, 4.0

# A Newton step that predicts a smaller decrease, in nats over all rows, is the last.
_VARIANCE_TOLERANCE, _FINAL_TOLERANCE = 0.5, 0.05
_MAX_CG_ITERATIONS, _CG_TOLERANCE = 50, 1e-3  # Of the squared, preconditioned residual.
_MAX_BACKTRACKING_TRIALS, _SUFFICIENT_DECREASE = 30, 1e-4


@dataclass(frozen=True, kw_only=True)
class Multinomial(Optimizer):
    """A penalized multinomial logit of a node's levels on its `ci` parents, in one epoch.

        P(level k) = softmax(sum over parents x of f(x))_k

    Each `f` is a table by level, or a slope plus up to five hinges. With `w` all coefficients, and
    `g` and `H` the NLL's gradient and Hessian:

        w <- w - step_size * (H + P)^-1 (g + P w)

    Conjugate gradients solve the system, so `H` is never stored. `P` is diagonal, with one prior
    variance for each table, slope or set of hinges, estimated from the marginal likelihood. A few
    coefficients, a parent that predicts another, and a coefficient that is three standard errors
    from zero get only a weak penalty.

    The result is stored as main effects, and the intercept networks then output zero. An ordinal
    node keeps its shift, so after `curves` this fits the departure from proportional odds. The node
    needs levels, `ci` edges and `main_effects=True`.

    The inherited settings of the training loop are documented on `Optimizer`.

    Parameters
    ----------
    steps
        Maximum number of Newton steps while the variances are estimated, and again afterwards.

    Examples
    --------
    >>> import pandas as pd
    >>> from tramlab import CausalFlowDAG, NominalNode, OrdinalNode
    >>> from tramlab_plugins import Multinomial
    >>> train = pd.DataFrame({"t": [0, 0, 0, 0, 1, 1, 1, 1], "y": [0, 0, 1, 2, 0, 1, 1, 2]})
    >>> train = pd.concat([train] * 50)
    >>> flow = CausalFlowDAG({"t": OrdinalNode(2), "y": NominalNode(3, ["t"])})
    >>> flow.fit(train, optimizer=Multinomial(), nodes=["y"])["y"].status.name
    'FROZEN'
    >>> [round(float(value), 2) for value in flow.pmf(train, "y", do={"t": 1})[0]]
    [0.25, 0.5, 0.25]
    """

    needs_autograd: ClassVar[bool] = False

    steps: Annotated[int, Gt(0), LogUniform(5, 50)] = 25

    def unsupported(self, node: NodeInfo) -> str | None:
        if node.has_logit_effects:
            return None
        return "it needs a node with levels, 'ci' edges and main_effects=True. Use auto."

    def start(self, problem: Problem) -> Stepper:
        return _MultinomialStepper(problem, self.steps)


class _MultinomialStepper(Stepper):
    """Performs the whole of `Multinomial` in its first step."""

    def __init__(self, problem: Problem, max_steps: int) -> None:
        super().__init__(problem)
        self.max_steps = max_steps

    def step(self, batch: Batch) -> Status:
        """Fit the multinomial logit, commit it as main effects, and return the final status."""
        data = self.problem.make_logit_data()
        model = _PenalizedLogit(data, self.problem.work, self.problem.nodes[0].is_nominal)
        for _ in range(self.max_steps):
            decrease = model.update_weights()
            model.update_variances()
            if decrease < _VARIANCE_TOLERANCE:
                break
        model.relax_priors()
        has_converged = any(
            model.update_weights() < _FINAL_TOLERANCE for _ in range(self.max_steps)
        )
        self.problem.commit_logits(data, model.design.to_tables(model.point.weights))
        return Status.FROZEN if has_converged else Status.MAX_EPOCHS


class _PenalizedLogit:
    """The current point of a multinomial logit of `data`, and its independent normal priors."""

    def __init__(self, data: LogitData, work: Work, is_nominal: bool) -> None:
        self.design = design = Design(data)
        self._prior_means = np.zeros((len(data.initial_logits), design.size))
        self._prior_means[:, 0] = data.initial_logits
        self.point = LogitPoint(data, design, self._prior_means, work)
        free_level_count = len(data.initial_logits) - 1
        exponent = _NOMINAL_EXPONENT if is_nominal else _ORDINAL_EXPONENT
        self._min_confounder_variance = _MIN_VARIANCE_SCALE / free_level_count**exponent
        self._sizes = np.array([block.size for block in design.blocks])
        is_table = np.array([block.table is None for block in design.blocks])
        free_counts = free_level_count * (self._sizes - is_table.astype(float))
        self._min_variances = np.where(
            [block.is_nonlinear for block in design.blocks],
            _MIN_HINGE_VARIANCE,
            _MIN_VARIANCE_SCALE / free_counts**exponent,
        )
        self._set_variances(np.maximum(self._min_variances, _INITIAL_VARIANCE))

    def _set_variances(self, variances: np.ndarray) -> None:
        """Set the `variances` of the blocks, and the prior precisions of the weights."""
        self._variances = variances
        self._precisions = 1 / np.concatenate(([_MAX_VARIANCE], variances.repeat(self._sizes)))

    def _compute_objective(self, point: LogitPoint) -> float:
        """Return the penalized NLL at `point`."""
        return point.loss + ((point.weights - self._prior_means) ** 2 * self._precisions).sum() / 2

    def update_weights(self) -> float:
        """Take one backtracked Newton step, and return its predicted decrease, or 0 on failure."""
        point, precisions = self.point, self._precisions
        gradient = point.derivatives[0] + (point.weights - self._prior_means) * precisions
        step = _solve_newton_system(point, gradient, precisions)
        slope, baseline = np.vdot(gradient, step), self._compute_objective(point)
        for halving_count in range(_MAX_BACKTRACKING_TRIALS if slope < 0 else 0):
            step_size = 0.5**halving_count
            trial = point.move_by(step_size * step)
            max_objective = baseline + _SUFFICIENT_DECREASE * step_size * slope
            if self._compute_objective(trial) <= max_objective:
                self.point = trial
                return float(-slope / 2)
        return 0.0

    def update_variances(self) -> None:
        """Apply Fellner-Schall updates, on the quadratic model with the Hessian's diagonal."""
        gradient, diagonal = self.point.derivatives
        scores = diagonal * self.point.weights - gradient
        starts = [span.start for span in self.design.spans]
        for _ in range(_VARIANCE_UPDATES_PER_STEP):
            posterior_variances = 1 / (diagonal + self._precisions)
            squares = np.add.reduceat(np.square(scores * posterior_variances).sum(0), starts)
            edf = np.add.reduceat((diagonal * posterior_variances).sum(0), starts)
            self._set_variances(
                (squares / (edf + _EDF_OFFSET)).clip(self._min_variances, _MAX_VARIANCE)
            )

    def relax_priors(self) -> None:
        """Raise the variance of each block that predicts another parent, and of each outlier."""
        raised = (_CONFOUNDER_VARIANCE_FACTOR * self._variances).clip(
            self._min_confounder_variance, _MAX_VARIANCE
        )
        self._set_variances(np.where(self.design.find_confounders(), raised, self._variances))
        gradient, diagonal = self.point.derivatives
        scores = diagonal * self.point.weights - gradient
        is_outlier = (scores**2 > _MIN_OUTLIER_SCORE**2 * diagonal) & (
            diagonal > _MIN_OUTLIER_INFORMATION
        )
        self._precisions = np.where(is_outlier, 1 / _MAX_VARIANCE, self._precisions)


def _solve_newton_system(
    point: LogitPoint, gradient: np.ndarray, precisions: np.ndarray
) -> np.ndarray:
    """Return the penalized Newton step, by conjugate gradients with a diagonal preconditioner.

    A shift can make the Hessian indefinite. Negative curvature ends the iteration.
    """
    scales = 1 / (point.derivatives[1] + precisions)
    step, residual = np.zeros_like(gradient), -gradient
    direction = residual * scales
    initial_norm = norm = np.vdot(residual, direction)
    for iteration in range(_MAX_CG_ITERATIONS):
        product = point.multiply_hessian(direction) + direction * precisions
        curvature = np.vdot(direction, product)
        if not curvature > 0:
            return step if iteration else direction
        step += norm / curvature * direction
        residual -= norm / curvature * product
        preconditioned = residual * scales
        previous_norm, norm = norm, np.vdot(residual, preconditioned)
        if norm < _CG_TOLERANCE * initial_norm:
            break
        direction = preconditioned + norm / previous_norm * direction
    return step
