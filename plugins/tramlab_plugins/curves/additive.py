"""A node as a penalized additive model: its curves, their priors and the current point."""

from dataclasses import replace

import numpy as np

from tramlab import ConvexForm, Hinges, Point, Problem

from ..line_search import take_newton_step
from .confounding import TreatmentRegression
from .input_priors import InputPriors
from .knots import KnotGrid
from .smoothing import ContrastPrior, JointPrior

_MAX_TOTAL_KNOTS = 600  # Over all curves. The cost of a Hessian is quadratic in their number.
_MIN_EDF_TO_SPLIT = 0.65  # Where the data determine the hinges this well, they support more.
_MAX_CONFOUNDING_ROWS = 10_000
_MIN_TREATMENT_SPREAD = 1e-6  # A whitened input with a lower standard deviation is constant.

# The initial variances are large, since the updates lower them much faster than they raise them.
_HINGE_VARIANCE = 100.0
_INCREMENT_VARIANCE = 0.01


class AdditiveModel:
    """A node in which each block of one input is a curve, and any other a ridge regression.

    `point` is the current point of the convex form. `joint_prior` exists after `set_form`.
    """

    def __init__(self, problem: Problem, initial: Point, knot_count: int) -> None:
        """Create the priors and up to `knot_count` knots per curve, from the point `initial`."""
        self.point = initial
        self._input_count = initial.form.weight_count
        self._has_main_effects = problem.nodes[0].has_main_effects
        blocks, inputs = problem.input_blocks, initial.form.inputs.cpu().numpy()
        self._input_priors = InputPriors(blocks, inputs, self._has_main_effects)
        self._other_priors = [*self._input_priors.priors]  # Of everything except the hinge weights.
        if problem.nodes[0].kind == "continuous":
            self._other_priors.append(_make_increment_prior(initial.form.transform.size - 1))
        self._hinge_priors: dict[KnotGrid, ContrastPrior] = {}
        capacities = {  # Maximum knot count, by the input index of each curve.
            block.indices.start: block.max_knots
            for block in blocks
            if len(block.indices) == 1 and not block.is_linear
        }
        for index, capacity in capacities.items():
            max_knots = min(capacity, _MAX_TOTAL_KNOTS // len(capacities))
            grid = KnotGrid.from_inputs(index, inputs[index], max_knots, knot_count)
            if len(grid.knots):
                self._hinge_priors[grid] = ContrastPrior.from_variance(
                    slice(0), np.eye(len(grid.knots)), _HINGE_VARIANCE
                )

    def set_form(self, form: ConvexForm, x: np.ndarray) -> None:
        """Rebuild `point` and `joint_prior` on the rows of `form`, with the current knots.

        `x` is in the coordinates of the current `point`. A new knot gets a hinge weight of zero.
        """
        old_form = self.point.form
        priors = [*self._hinge_priors.values(), *self._other_priors]
        if form.rows > old_form.rows:
            for prior in priors:
                prior.restore_variances()
        input_indices, knots, signs = [np.empty(0, int)], [np.empty(0)], [np.empty(0)]
        weights = [x[: self._input_count]]
        offset = self._input_count
        for grid, prior in self._hinge_priors.items():
            knot_count = len(grid.knots)
            input_indices.append(np.full(knot_count, grid.input_index))
            knots.append(grid.knots)
            signs.append(grid.signs)
            old_knots = old_form.hinges.knots[old_form.hinges.lines == grid.input_index]
            hinge_weights = np.zeros(knot_count)
            hinge_weights[grid.knots.searchsorted(old_knots)] = x[prior.columns]
            weights.append(hinge_weights)
            prior.columns = slice(offset, offset + knot_count)
            prior.contrasts = np.diag(1 / grid.hinge_scales)
            offset += knot_count
        hinged_form = form.bent(Hinges(*map(np.concatenate, (input_indices, knots, signs))))
        self.point = hinged_form.at(np.concatenate((*weights, x[old_form.weight_count :])))
        self.joint_prior = JointPrior(priors, hinged_form)

    def update_weights(self) -> float:
        """Take one penalized Newton step, and return its predicted decrease, or 0 if it failed."""
        self._last_step = self.point, self.joint_prior.compute_penalty()
        accepted, slope = take_newton_step(*self._last_step)
        self.point = accepted or self.point
        return -slope / 2 if accepted else 0.0

    def compute_precision(self) -> np.ndarray:
        """Return the penalized Hessian of the last `update_weights`, without a pass over rows."""
        point, penalty = self._last_step
        return point.hessian + penalty

    def refine_knots(self) -> bool:
        """Insert knots between well-determined hinges, and return whether any was inserted."""
        refined = dict(_refine_curve(grid, prior) for grid, prior in self._hinge_priors.items())
        if refined.keys() == self._hinge_priors.keys():
            return False
        self._hinge_priors = refined
        self.set_form(self.point.form, self.point.x)
        return True

    def adjust_for_confounding(self) -> bool:
        """Widen the priors so that no penalty biases a treatment, and return whether any changed.

        The treatments are the `ls` inputs and the free inputs. Without main effects, only the
        minimum variances of the curves change. No update of the variances or knots may follow.
        """
        input_priors = self._input_priors
        has_freed_slopes = self._has_main_effects and input_priors.free_significant_slopes()
        if not (indices := input_priors.treatment_indices):
            return False
        inputs = self.point.form.inputs.cpu().numpy()
        treatments = inputs[indices]
        if self._has_main_effects:
            treatments /= np.maximum(treatments.std(1, keepdims=True), _MIN_TREATMENT_SPREAD)
            input_priors.add_directions(inputs, treatments, self.point.x)
        has_raised_variances = self._adjust_curves(treatments)
        return has_freed_slopes or has_raised_variances or self.joint_prior.has_directions

    def _adjust_curves(self, treatments: np.ndarray) -> bool:
        """Widen each curve's prior for `treatments`, of shape (treatment_count, row_count).

        Return whether a minimum variance now exceeds the estimate for any hinge weight.
        """
        linear_count = len(self._input_priors.linear_indices)
        if not self._hinge_priors or (self._input_count == 1 and not linear_count):
            return False
        form = self.point.form
        stride = -(-form.rows // _MAX_CONFOUNDING_ROWS)
        features = form.hinges.appended_to(form.inputs[:, ::stride]).cpu().numpy()
        treatments = np.ascontiguousarray(treatments[:, ::stride])
        for grid, prior in self._hinge_priors.items():
            hinges = features[prior.columns] * grid.hinge_scales[:, None]
            curve_input = features[grid.input_index]
            if regression := TreatmentRegression.from_curve(curve_input, hinges, treatments):
                prior.min_variance += regression.compute_min_variance(linear_count)
                if self._has_main_effects:
                    values = self.point.x[prior.columns] / grid.hinge_scales
                    prior.directions = regression.compute_directions(values)
        return any(
            (prior.estimated_variances < prior.min_variance).any()
            for prior in self._hinge_priors.values()
        )


def _make_increment_prior(increment_count: int) -> ContrastPrior:
    """Return the prior on the first differences of the transform's increments, which end `x`."""
    contrasts = np.diff(np.eye(increment_count), axis=0)
    return ContrastPrior.from_variance(
        slice(-increment_count, None), contrasts, _INCREMENT_VARIANCE
    )


def _refine_curve(grid: KnotGrid, prior: ContrastPrior) -> tuple[KnotGrid, ContrastPrior]:
    """Split the segments of `grid` whose hinges have high degrees of freedom under `prior`.

    Return the new grid and a prior with interpolated variances, or the arguments if none is split.
    """
    edge_edf = np.concatenate((prior.edf[:1], prior.edf, prior.edf[-1:]))
    segment_edf = (edge_edf[:-1] + edge_edf[1:]) / 2
    refined = grid.split_segments(priorities=segment_edf - _MIN_EDF_TO_SPLIT)
    if refined is grid:
        return grid, prior
    log_variances = np.interp(refined.knots, grid.knots, np.log(prior.estimated_variances))
    return refined, replace(prior, estimated_variances=np.exp(log_variances))
