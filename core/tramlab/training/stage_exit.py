"""Determines the weights, status and NLL with which a node leaves a stage.

A classical node has converged only if the optimality test passes, whatever its stepper reports.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
lazy from scipy.linalg.lapack import dpotrf

from ..data.inputs import TermInputs
from ..model.node import OptimumCertificate, compute_checksum
from ..optim.convex import Point
from ..results import Status
from .monitoring import StackMonitor
from .node_fit import NodeFit
from .stack_problem import StackProblem

# Above this coordinate, rounding the weights to float32 affects the NLL.
_LARGE_COORDINATE = 1e3

_BOUND_TOLERANCE = 1e-7  # An increment below this is treated as fixed in the information matrix.
_RIDGE = 1e-12  # For directions that neither the data nor a penalty determine.
# A weight diverges if its step is at least this fraction of the largest.
_DIVERGING_STEP_FRACTION = 1e-2


class StageExit(NamedTuple):
    """How a stage ended for one node, with the weights of the whole stack."""

    node_index: int
    status: Status
    current_weights: Tensor
    epoch_start_weights: Tensor


def finish_stage(problem: StackProblem, monitor: StackMonitor, stage_exit: StageExit) -> None:
    """Store the exiting node's weights, and advance it to its next stage, refit or end it."""
    fit = problem.fits[stage_exit.node_index]
    has_diverged = stage_exit.status is Status.DIVERGED
    weights = monitor.get_best_weights(
        stage_exit.node_index,
        monitor.last_good_weights if has_diverged else stage_exit.current_weights,
    )
    is_terminated = has_diverged or stage_exit.status is Status.STOPPED or fit.is_out_of_epochs
    if not is_terminated and len(fit.stages) == 1 and fit.should_refit():
        fit.start_refit(monitor.get_best_epoch(stage_exit.node_index))
        return
    if is_terminated or len(fit.stages) == 1:
        weights = _finish_fit(problem, monitor, stage_exit, weights)
    else:
        fit.stages.popleft()
    fit.weights = problem.extract_node_weights(weights, stage_exit.node_index)


def _finish_fit(
    problem: StackProblem, monitor: StackMonitor, stage_exit: StageExit, weights: Tensor
) -> Tensor:
    """Set the node's final status and NLL, and return the stack weights that it keeps.

    These are `weights`, or the latest earlier weights whose NLL has not diverged.
    """
    node_index, status = stage_exit.node_index, stage_exit.status
    fit = problem.fits[node_index]
    nll = math.nan
    claims_optimum = status in (Status.CONVERGED, Status.NO_FINITE_OPTIMUM)
    if claims_optimum and fit.info.classical and fit.info.has_convex_form:
        status, nll = _certify_optimum(problem, weights)
    if math.isnan(nll):
        nll = problem.compute_training_nll(weights, node_index)
        for fallback in (
            stage_exit.epoch_start_weights,
            monitor.last_good_weights,
            monitor.initial_weights,
        ):
            if monitor.has_diverged(node_index, nll):
                status, weights = Status.DIVERGED, fallback
                nll = problem.compute_training_nll(weights, node_index)
    if status is Status.FROZEN and fit.encoder.linear_inputs and fit.encoder.main_effects:
        fit.certificate = _certify_penalized_optimum(problem, weights)
    fit.mark_finished(status, nll)
    return weights


def _certify_optimum(problem: StackProblem, weights: Tensor) -> tuple[Status, float]:
    """Test a claimed optimum at `weights`. Return the verified status, and the NLL or NaN."""
    fit, *others = problem.fits
    if others or fit.count_holdout_rows(fit.stages[0]) or not torch.equal(weights, problem.weights):
        return Status.RESTORED, math.nan
    point = problem.get_current_point()
    if point.status is Status.RUNNING:
        return Status.STALLED, math.nan
    stored_weights = _to_stored_weights(fit, weights)
    fit.certificate = _make_certificate(point, fit.encoder.linear_inputs, stored_weights)
    return point.status, point.loss if np.abs(point.x).max() < _LARGE_COORDINATE else math.nan


def _certify_penalized_optimum(problem: StackProblem, weights: Tensor) -> OptimumCertificate | None:
    """Return the certificate of an additive node, if `weights` were committed with a precision."""
    if (optimum := problem.get_penalized_optimum(weights)) is None:
        return None
    (fit,), (point, precision) = problem.fits, optimum
    (linear_indices,) = (block.indices for block in problem.input_blocks if block.is_linear)
    is_marginalized = _find_free_coordinates(point)
    is_marginalized[linear_indices] = False
    order = np.concatenate((np.flatnonzero(is_marginalized), linear_indices))
    precision = precision[order][:, order]
    precision.flat[:: len(order) + 1] += _RIDGE * (1 + precision.diagonal())
    factor, has_failed = dpotrf(precision.T, overwrite_a=True)
    if has_failed:
        return None
    # The last block of a Cholesky factor is the factor of the Schur complement.
    block = factor[-len(linear_indices) :, -len(linear_indices) :]
    return OptimumCertificate(
        _to_stored_weights(fit, weights),
        information=block.T @ block * point.form.rows,
        separated=[],
        main_effects_checksum=compute_checksum(fit.encoder.main_effects),
    )


def _to_stored_weights(fit: NodeFit, weights: Tensor) -> np.ndarray:
    """Return a copy of the single row of `weights`, in the dtype of the node of `fit`."""
    return weights[0].to(fit.node.weights.dtype).cpu().numpy().copy()


def _find_free_coordinates(point: Point) -> np.ndarray:
    """Return a mask of the coordinates of `point`, without the increments at their bound."""
    is_free = point.x > _BOUND_TOLERANCE
    is_free[: point.form.first_bounded] = True
    return is_free


def _make_certificate(
    point: Point, linear_inputs: TermInputs | None, stored_weights: np.ndarray
) -> OptimumCertificate:
    """Return the certificate of a `point` that passed the optimality test.

    `stored_weights` are its weights in the dtype of the flow.
    """
    is_free = _find_free_coordinates(point)
    information = point.hessian[is_free][:, is_free] * point.form.rows
    is_separated = point.status is Status.NO_FINITE_OPTIMUM
    return OptimumCertificate(
        stored_weights,
        information,
        _find_separated_features(point, linear_inputs) if is_separated and linear_inputs else [],
    )


def _find_separated_features(point: Point, linear_inputs: TermInputs) -> list[int]:
    """Return the features whose weights the Newton step still moves, each on its own scale."""
    step, _ = point.newton
    step_sizes = np.abs(linear_inputs.whitening.T @ step[: point.form.weight_count])
    scales = linear_inputs.scales.values()
    step_sizes *= [1 if scale.counts else spread for scale in scales for spread in scale.spreads]
    return np.flatnonzero(~(step_sizes < _DIVERGING_STEP_FRACTION * step_sizes.max())).tolist()
