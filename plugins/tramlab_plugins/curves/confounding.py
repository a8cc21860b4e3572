"""The prior variance that a confounder's term needs, so that its penalty does not bias a treatment.

Whatever is shrunk out of a confounder's term is attributed to a treatment that depends on the
confounder in the same way (Rice 1986). So each treatment is regressed on the term's features, and
the term's prior is widened until it can follow that regression.
"""

from typing import NamedTuple, Self

import numpy as np

# A term may vary as much as if each treatment's regression on its features had an effect of this
# variance. The treatments are standardized, and 3 is about the variance of the latent.
EFFECT_VARIANCE = 3.0
_MIN_LOG_LIKELIHOOD_RATIO = 2.0  # For a treatment to count as nonlinear in a curve's input.
_VARIANCE_GRID = np.logspace(-1, 7, 25)  # Candidate variances, times the largest eigenvalue.
_MIN_RELATIVE_EIGENVALUE = 1e-12  # Anything smaller is rounding error.


class TreatmentRegression(NamedTuple):
    """Ridge regressions of standardized treatments on the features of one term.

    Each has the prior variance with the highest marginal likelihood.
    """

    eigenvalues: np.ndarray  # Of the features' Gram matrix, of shape (feature_count,).
    eigenvectors: np.ndarray
    scores: np.ndarray  # Products of the rotated features with the treatments.
    variances: np.ndarray  # (treatment_count,)
    log_ratios: np.ndarray  # Of the marginal likelihood, against a variance of zero.

    @classmethod
    def from_moments(cls, gram: np.ndarray, products: np.ndarray) -> Self | None:
        """Fit the regressions, or return None if the features are constant.

        `gram` is the Gram matrix of the centred features, and `products`, of
        shape (feature_count, treatment_count), holds their inner products with the treatments.
        """
        eigenvalues, eigenvectors = np.linalg.eigh(gram)
        if not eigenvalues[-1] > 0:
            return None
        eigenvalues = eigenvalues.clip(_MIN_RELATIVE_EIGENVALUE * eigenvalues[-1])
        scores = eigenvectors.T @ products
        variances = _VARIANCE_GRID / eigenvalues[-1]
        score_variances = 1 + variances[:, None] * eigenvalues  # (variance_count, feature_count)
        log_determinants = np.log(score_variances).sum(1, keepdims=True)
        explained = (1 - 1 / score_variances) @ (scores**2 / eigenvalues[:, None])
        log_ratios = (explained - log_determinants) / 2
        best_variances = variances[log_ratios.argmax(0)]
        return cls(eigenvalues, eigenvectors, scores, best_variances, log_ratios.max(0))

    @classmethod
    def from_curve(
        cls, curve_input: np.ndarray, hinges: np.ndarray, treatments: np.ndarray
    ) -> Self | None:
        """Regress `treatments` on the part of `hinges` that is not linear in `curve_input`.

        The shapes are (row_count,), (knot_count, row_count) and (treatment_count, row_count).
        """
        centered = curve_input - curve_input.mean()
        residuals = hinges - hinges.mean(1, keepdims=True)
        residuals -= np.outer(residuals @ centered / (centered @ centered or 1), centered)
        return cls.from_moments(residuals @ residuals.T, residuals @ treatments.T)

    def compute_min_variance(self, treatment_count: int) -> float:
        """Return the prior variance that each weight needs for the first `treatment_count`."""
        is_significant = self.log_ratios[:treatment_count] > _MIN_LOG_LIKELIHOOD_RATIO
        return EFFECT_VARIANCE * float(self.variances[:treatment_count][is_significant].sum())

    def compute_directions(
        self, weights: np.ndarray, min_log_ratio: float = _MIN_LOG_LIKELIHOOD_RATIO
    ) -> np.ndarray:
        """Return the coefficients of each regression whose log ratio exceeds `min_log_ratio`.

        The shape is (feature_count, direction_count). Each is scaled to a prior standard deviation,
        which also allows all of the term's current `weights` to lie along it.
        """
        is_selected = self.log_ratios > min_log_ratio
        precisions = self.eigenvalues[:, None] + 1 / self.variances[is_selected]
        coefficients = self.scores[:, is_selected] / precisions
        term_squares = self.eigenvalues @ (weights @ self.eigenvectors) ** 2
        variances = EFFECT_VARIANCE + term_squares / (self.eigenvalues @ coefficients**2)
        return self.eigenvectors @ coefficients * np.sqrt(variances)
