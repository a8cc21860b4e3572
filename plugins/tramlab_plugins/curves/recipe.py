"""The `curves` recipe, which alternates between prior variances, weights and knots."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
from annotated_types import Ge, Gt

from tramlab import Batch, LogUniform, NodeInfo, Optimizer, Point, Problem, Status, Stepper

from ..line_search import search_scale
from ..newton import SPLINE_REASON, SUBSAMPLE_INCREMENT_FLOOR, floor_increments
from .additive import AdditiveModel

_MIN_ROWS_TO_SUBSAMPLE, _SUBSAMPLE_STRIDE = 4000, 4  # A subsample gives the approximate shape.
_MAX_STEPS = 60  # A safety limit per subsample.
_VARIANCE_UPDATES_PER_STEP = 2
# Knots are refined once a step's decrease is below this in mean NLL, or in nats over all rows.
_REFINEMENT_TOLERANCE, _TOTAL_REFINEMENT_TOLERANCE = 0.01, 10
_MIN_TOTAL_DELTA = 0.5  # In nats over all rows. A smaller decrease is noise.


@dataclass(frozen=True, kw_only=True)
class Curves(Optimizer):
    """Penalized Newton steps that fit each network with one input as a smooth curve, in one epoch.

        shift = sum over inputs x of (b x + sum_k c_k relu(x - knot_k))

    The shift is linear in `b` and `c`, so the NLL is convex, and a first layer can represent it
    exactly. With `w` all coefficients, and `g` and `H` the NLL's gradient and Hessian:

        w <- w - step_size * (H + P)^-1 (g + P w), within the monotonicity bounds

    `P` penalizes the curves and the transform's roughness. Its strength is estimated from the
    marginal likelihood between steps, so no rows are held out. Where the rows suffice, slopes and
    the effects of few levels are not penalized, and no penalty on a confounder biases them.

    This is the complete fit of an additive node, whose `ls` weights get the covariance
    `(H + P)^-1 / n` on `n` rows. For any other node it is the additive part, in which an intercept
    network only shifts the location. Classical nodes, and splines without main effects, are not
    supported.

    The inherited settings of the training loop are documented on `Optimizer`.

    Parameters
    ----------
    min_delta
        The fit stops when a step's predicted decrease in mean NLL is below this.
    knots
        Initial number of knots per curve. More are inserted where the data support them.
    rows
        Maximum number of rows to use, or None for all. A subsample suffices for a warm start.

    Examples
    --------
    >>> from tramlab import CausalFlowDAG
    >>> from tramlab_missions.synthetic import Triangle
    >>> from tramlab_plugins import Curves
    >>> flow, train = CausalFlowDAG(Triangle().spec()), Triangle().split().train
    >>> result = flow.fit(train, optimizer=Curves(knots=10), nodes=["x3"])
    >>> result["x3"].status.name, result["x3"].epochs
    ('FROZEN', 1)
    """

    needs_autograd: ClassVar[bool] = False

    min_delta: Annotated[float, Ge(0), LogUniform(5e-5, 2e-3)] = 2e-4
    knots: Annotated[int, Gt(0), LogUniform(4, 30)] = 14
    rows: Annotated[int, Gt(0)] | None = None

    def unsupported(self, node: NodeInfo) -> str | None:
        if node.classical:
            return "it needs a network. Use irls, or auto."
        return None if node.has_convex_form else SPLINE_REASON

    def start(self, problem: Problem) -> Stepper:
        return _CurvesStepper(problem, self)


class _CurvesStepper(Stepper):
    """Performs the whole of `Curves` in its first step."""

    def __init__(self, problem: Problem, recipe: Curves) -> None:
        super().__init__(problem)
        self.recipe = recipe

    def step(self, batch: Batch) -> Status:
        """Fit the additive model, commit it to the node's weights, and return the final status."""
        problem = self.problem
        initial = problem.convex_point(self.recipe.rows)
        if problem.nodes[0].fitted:  # Without its networks, its transform is far too steep.
            initial = search_scale(initial)
        model = AdditiveModel(problem, initial, self.recipe.knots)
        try:
            has_converged = self._fit_model(model, initial)
        except np.linalg.LinAlgError:
            return Status.DIVERGED
        point = model.point
        node = problem.nodes[0]
        if point.form.rows < node.rows:
            point = point.form.at(floor_increments(point, initial, SUBSAMPLE_INCREMENT_FLOOR))
        has_errors = has_converged and node.additive and node.has_main_effects
        problem.commit(point, model.compute_precision() if has_errors else None)
        if point.runs_away:
            return Status.NO_FINITE_OPTIMUM
        return Status.FROZEN if has_converged else Status.MAX_EPOCHS

    def _fit_model(self, model: AdditiveModel, initial: Point) -> bool:
        """Fit `model` on growing subsamples of `initial`'s rows. Return whether it converged."""
        forms = [initial.form]
        while forms[0].rows >= _MIN_ROWS_TO_SUBSAMPLE:
            forms.insert(0, forms[0].thinned(_SUBSAMPLE_STRIDE))
        model.set_form(forms[0], initial.x)
        model.update_weights()  # The initial hinge weights of zero say nothing of their variances.
        for form in forms[1:]:
            self._iterate_to_convergence(model, is_final=False)
            model.set_form(form, floor_increments(model.point, initial, SUBSAMPLE_INCREMENT_FLOOR))
        has_converged = self._iterate_to_convergence(model, is_final=True)
        if model.adjust_for_confounding():
            for _ in range(_MAX_STEPS if self.problem.nodes[0].has_main_effects else 1):
                if model.update_weights() < _REFINEMENT_TOLERANCE or model.point.runs_away:
                    break
        return has_converged

    def _iterate_to_convergence(self, model: AdditiveModel, is_final: bool) -> bool:
        """Alternate updates of the variances, weights and knots. Return whether they converged.

        Unless the current subsample `is_final`, stop as soon as no knot is inserted.
        """
        row_count = model.point.form.rows
        refinement_tolerance = max(_REFINEMENT_TOLERANCE, _TOTAL_REFINEMENT_TOLERANCE / row_count)
        final_tolerance = max(self.recipe.min_delta, _MIN_TOTAL_DELTA / row_count)
        was_refined = False
        for _ in range(_MAX_STEPS):
            for _ in range(_VARIANCE_UPDATES_PER_STEP):
                model.joint_prior.update_variances(model.point)
            decrease = model.update_weights()
            if model.point.runs_away:
                return False
            if decrease >= refinement_tolerance:
                continue
            if was_refined and decrease < self.recipe.min_delta:  # More knots would help as little.
                return True
            if model.refine_knots():
                was_refined = True
            elif decrease < final_tolerance or not is_final:
                return True
        return False
