"""Effects of parents: linear coefficients with Wald inference, and the curves of shift networks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd
import torch
lazy from scipy.special import ndtr

from ..data.inputs import TermInputs
from ..errors import TramlabError
from ..model.node import LinearFeature, Node, OptimumCertificate
from ..model.outcomes import Spec
from ..model.terms import Term, TermRole
from ..spec import read_columns

# A direction is uninformative if its eigenvalue is below this, after scaling to a unit diagonal.
_MIN_EIGENVALUE = 1e-11
_MIN_DIAGONAL = 1e-6


@dataclass
class _Coefficient:
    """One row of the coefficient table, in the units of the data."""

    node: Node
    feature: LinearFeature
    estimate: float = math.nan
    std_error: float = math.nan
    note: str = ""


def build_coefficient_table(nodes: list[Node]) -> pd.DataFrame:
    """Return a row for each linear coefficient of `nodes`. `odds_ratio` is for a higher value."""
    coefficients = [
        coefficient
        for node in nodes
        if node.linear_features
        for coefficient in _compute_coefficients(node)
    ]
    estimates = np.array([coefficient.estimate for coefficient in coefficients], float)
    std_errors = np.array([coefficient.std_error for coefficient in coefficients], float)
    signs = [coefficient.node.increasing_shift_sign for coefficient in coefficients]
    with np.errstate(over="ignore"):
        odds_ratios = np.exp(estimates * signs)
    margins = NormalDist().inv_cdf(0.975) * std_errors
    columns = {
        "node": [coefficient.node.name for coefficient in coefficients],
        "parent": [coefficient.feature.parent for coefficient in coefficients],
        "level": pd.Series(
            [coefficient.feature.level for coefficient in coefficients], dtype=object
        ),
        "estimate": estimates,
        "std_error": std_errors,
        "z": estimates / std_errors,
        "p_value": 2 * ndtr(-np.abs(estimates / std_errors)),
        "ci_low": estimates - margins,
        "ci_high": estimates + margins,
        "odds_ratio": odds_ratios,
        "note": [coefficient.note for coefficient in coefficients],
    }
    return pd.DataFrame(columns)


def _compute_coefficients(node: Node) -> list[_Coefficient]:
    """Return the linear coefficients of `node`, with a note wherever a value is missing."""
    if node.encoder is None:
        return [
            _Coefficient(node, feature, note="the node is not fitted")
            for feature in node.linear_features
        ]
    inputs = node.encoder.linear_inputs
    assert inputs is not None
    weights = node.weights.detach().cpu().numpy()
    estimates = inputs.whitening.T @ weights[node.architecture.linear_shift_slice]
    certificate = node.certificate
    if certificate and not certificate.is_valid_for(weights, node.encoder.main_effects):
        certificate = None
    note = _explain_missing_errors(node, certificate)
    coefficients = [
        _Coefficient(node, feature, estimate, note=note)
        for feature, estimate in zip(node.linear_features, estimates.tolist())
    ]
    if certificate and not note:
        for coefficient, std_error in zip(
            coefficients, _compute_standard_errors(certificate.information, inputs)
        ):
            coefficient.std_error = float(std_error)
    for index in certificate.separated if certificate else ():
        coefficients[index].std_error = math.nan
        coefficients[index].note = "no finite optimum: the term separates the outcome"
    for indices, reason in (
        (inputs.aliased, "collinear: cannot be told apart from other terms"),
        (inputs.unseen_features, "this level, or the reference level, was never seen"),
    ):
        for index in indices:
            coefficients[index] = _Coefficient(node, coefficients[index].feature, note=reason)
    return coefficients


def _explain_missing_errors(node: Node, certificate: OptimumCertificate | None) -> str:
    """Return why `node` has no standard errors with its valid `certificate`, or "" if it has."""
    networks = [term for term in node.terms if term.role is not TermRole.LINEAR_SHIFT]
    if any(len(term.parents) > (term.role is TermRole.COMPLEX_SHIFT) for term in networks):
        return "no standard error: the node is flexible, with a 'ci' edge or a joint term"
    if not node.architecture.transform.is_linear:
        return "no standard error: a spline's optimum cannot be certified"
    if node.spec.classical:
        remedy = "run fit_classical"
        is_certified = certificate is not None
    elif node.spec.has_main_effects:
        remedy = "run fit with optimizer='curves'"
        is_certified = certificate is not None and certificate.main_effects_checksum is not None
    else:
        return "no standard error: the node is flexible"
    return "" if is_certified else f"no standard error: the fit is not at the optimum; {remedy}"


def _compute_standard_errors(information: np.ndarray, inputs: TermInputs) -> np.ndarray:
    """Return the standard errors of the unwhitened coefficients, from the `information` matrix.

    Uninformative directions (aliased, separated or unseen) are excluded from the inverse.
    """
    scale = np.sqrt(np.maximum(information.diagonal(), _MIN_DIAGONAL))
    eigenvalues, eigenvectors = np.linalg.eigh(information / np.outer(scale, scale))
    is_informative = eigenvalues > _MIN_EIGENVALUE
    covariance_root = (
        eigenvectors[:, is_informative] / np.sqrt(eigenvalues[is_informative]) / scale[:, None]
    )
    return np.linalg.norm(inputs.whitening.T @ covariance_root[: len(inputs.whitening)], axis=1)


@torch.inference_mode()
def compute_shift_curve(
    spec: Spec, node: Node, parents: str | Sequence[str], values: Any
) -> np.ndarray:
    """Evaluate the `CS` term of `node` on `parents` at `values`, a table for several parents."""
    term = _find_shift_term(node, [parents] if isinstance(parents, str) else list(parents))
    frame = pd.DataFrame({parents: values} if isinstance(parents, str) else values)
    columns = read_columns(frame, spec, term.parents, "values")
    node.fitted_encoder.validate_levels(spec, columns)
    shift = node.get_conditional().shifts[term](columns, slice(None))
    return shift.view(-1).cpu().numpy()


def _find_shift_term(node: Node, parents: list[str]) -> Term:
    """Return the `CS` term of `node` with exactly `parents`, or raise `TramlabError`."""
    for term in (term for term in node.terms if term.role is TermRole.COMPLEX_SHIFT):
        if set(parents) == set(term.parents):
            return term
        if set(parents) & set(term.parents):
            raise TramlabError(
                f"The term of {node.name!r} is {term}. Pass {list(term.parents)!r} as the parent, "
                "and a DataFrame with those columns as the values."
            )
    raise TramlabError(f"{', '.join(map(repr, parents))} is not a 'cs' parent of {node.name!r}.")
