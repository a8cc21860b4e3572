"""The priors of the input weights: the slopes of numeric parents, and the effects of levels.

Any parent may be a treatment, whose effect a penalty would bias. So an input is *free*, with only a
weak prior against separation, if there are enough rows to estimate it.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tramlab import InputBlock

from .confounding import EFFECT_VARIANCE, TreatmentRegression
from .smoothing import ContrastPrior

# The initial variances are large, since the updates lower them much faster than they raise them.
_SLOPE_VARIANCE = 10.0  # Also the minimum variance of a free weight.
_LEVEL_VARIANCE = 10.0
_RIDGE_VARIANCE = 1.0

_MIN_ROWS_PER_FREE_INPUT = 30  # Irrelevant free inputs then cost at most about 1/60 in mean NLL.
_MIN_FREE_INPUTS = 2  # On any number of rows.
_MAX_FREE_LEVELS = 12  # More levels suffice to estimate their variance, and rare ones need it.
_MIN_Z_SCORE = 2.5  # A penalized slope with more evidence than this is freed at the end.
# A term with many weights can confound a treatment that it predicts only insignificantly.
_MIN_LOG_LIKELIHOOD_RATIO = 1.0


class InputPriors:
    """The priors of all inputs except those of `ls` parents, which have none.

    `inputs` has the shape (input_count, row_count). Without `has_main_effects`, no input is free.
    """

    def __init__(
        self, blocks: Sequence[InputBlock], inputs: np.ndarray, has_main_effects: bool
    ) -> None:
        input_count, row_count = inputs.shape
        self.linear_indices = next((block.indices for block in blocks if block.is_linear), range(0))
        blocks = [block for block in blocks if not block.is_linear]
        self._free_indices = _select_free_inputs(blocks, row_count) if has_main_effects else []
        self._slope_indices: list[int] = []
        self._block_priors: list[ContrastPrior] = []
        for block in blocks:
            if block.indices.start in self._free_indices:
                continue
            if len(block.indices) == 1:
                self._slope_indices.append(block.indices.start)
            else:
                self._block_priors.append(_make_block_prior(block))
        self._free_prior = _make_slope_prior(input_count, self._free_indices)
        self._free_prior.min_variance = _SLOPE_VARIANCE
        self._free_prior.has_edf_limit = False
        self._slope_prior = _make_slope_prior(input_count, self._slope_indices)
        correlations = inputs[self._slope_indices] @ inputs[self.linear_indices].T / row_count
        self._slope_prior.min_variance += EFFECT_VARIANCE * np.square(correlations).sum(1)
        self.priors = [*self._block_priors, self._slope_prior, self._free_prior]

    @property
    def treatment_indices(self) -> list[int]:
        """The indices of the `ls` inputs, and then those of the free inputs."""
        return [*self.linear_indices, *self._free_indices]

    def free_significant_slopes(self) -> bool:
        """Free the penalized slopes that differ from zero, and return whether there are any."""
        if not self._slope_indices:
            return False
        prior = self._slope_prior
        is_significant = prior.compute_squared_z_scores() > _MIN_Z_SCORE**2
        prior.min_variance = np.where(is_significant, _SLOPE_VARIANCE, prior.min_variance)
        self._free_indices += np.compress(is_significant, self._slope_indices).tolist()
        return bool(is_significant.any())

    def add_directions(self, inputs: np.ndarray, treatments: np.ndarray, x: np.ndarray) -> None:
        """Let the penalized slopes, and each parent's levels, follow the mean of each treatment.

        `inputs` and `treatments` have one column per row, and `x` holds the current coordinates.
        """
        for prior in self._block_priors:
            features, to_weights = inputs[prior.columns], np.linalg.inv(prior.contrasts)
            gram = to_weights.T @ (features @ features.T) @ to_weights
            products = to_weights.T @ (features @ treatments.T)
            if regression := TreatmentRegression.from_moments(gram, products):
                values = prior.contrasts @ x[prior.columns]
                prior.directions = regression.compute_directions(values, _MIN_LOG_LIKELIHOOD_RATIO)
        if indices := [index for index in self._slope_indices if index not in self._free_indices]:
            features = inputs[indices]
            gram, products = features @ features.T, features @ treatments.T
            if regression := TreatmentRegression.from_moments(gram, products):
                directions = regression.compute_directions(x[indices], _MIN_LOG_LIKELIHOOD_RATIO)
                self._slope_prior.directions = self._slope_prior.contrasts[:, indices] @ directions


def _select_free_inputs(blocks: Sequence[InputBlock], row_count: int) -> list[int]:
    """Return the indices of the inputs of `blocks` that `row_count` rows can estimate unpenalized.

    Parents with the fewest levels come first, and numeric ones last. Parents with the same number
    of levels are selected together, so that their order has no effect.
    """
    indices_by_rank: dict[int, list[int]] = defaultdict(list)
    for block in blocks:
        if block.level_inputs is None:
            indices_by_rank[_MAX_FREE_LEVELS] += block.indices
        elif len(block.indices) < _MAX_FREE_LEVELS:
            indices_by_rank[len(block.indices)] += block.indices
    max_count = max(_MIN_FREE_INPUTS, row_count // _MIN_ROWS_PER_FREE_INPUT)
    selected: list[int] = []
    for _, indices in sorted(indices_by_rank.items()):
        if len(selected) + len(indices) <= max_count:
            selected += indices
    return selected


def _make_slope_prior(input_count: int, indices: list[int]) -> ContrastPrior:
    """Return a prior on the weights at `indices`, among those of `input_count` inputs."""
    contrasts = np.eye(input_count)[indices]
    return ContrastPrior.from_variance(slice(input_count), contrasts, _SLOPE_VARIANCE)


def _make_block_prior(block: InputBlock) -> ContrastPrior:
    """Return the prior of a `block` of several inputs. It treats the reference level like any."""
    columns = slice(block.indices.start, block.indices.stop)
    if block.level_inputs is None:
        return ContrastPrior.from_variance(columns, np.eye(len(block.indices)), _RIDGE_VARIANCE)
    # Differences from the reference level have the covariance I + 11', which this whitens.
    differences = (block.level_inputs[:, 1:] - block.level_inputs[:, :1]).T
    contrasts = differences - (1 - (len(differences) + 1) ** -0.5) * differences.mean(0)
    return ContrastPrior.from_variance(columns, contrasts, _LEVEL_VARIANCE)
