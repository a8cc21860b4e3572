"""The NLL of a node's levels as a function of the weights of their logits, with its derivatives."""

from functools import cached_property

import numpy as np

from tramlab import LogitData, Work

from .design import Design


class LogitPoint:
    """The NLL summed over the rows of `data`, at `weights` of shape (level_count, design.size).

    With the logits `a`, the level `k` and the shift `s`, a row's NLL is

        logsumexp(a + s [j > k]) + logsumexp(a + s [j >= k]) - logsumexp(a) - a_k - s

    where `j` indexes the levels. Without a shift, that is `logsumexp(a) - a_k`.
    """

    def __init__(self, data: LogitData, design: Design, weights: np.ndarray, work: Work) -> None:
        self.weights = weights
        self.loss = 0.0
        self._data, self._design, self._work = data, design, work
        # For each tile, the softmax of each `logsumexp`, of shape (level_count, row_count).
        self._tiles: list[list[np.ndarray]] = []
        for rows, features in design.tiles:
            logits = np.ascontiguousarray(weights @ features)
            levels = data.levels[rows]
            self.loss -= logits[levels, np.arange(len(levels))].sum()
            terms = [logits]
            if data.shift is not None:
                indices, shift = np.arange(len(logits))[:, None], data.shift[rows]
                terms += [logits + shift * (indices > levels), logits + shift * (indices >= levels)]
            self.loss += _sum_terms(list(map(_apply_softmax, terms))).sum()
            self._tiles.append(terms)
        if data.shift is not None:
            self.loss -= data.shift.sum()
        work.forward_rows += len(data.levels)

    def move_by(self, step: np.ndarray) -> LogitPoint:
        """Return the point at `weights + step`."""
        return LogitPoint(self._data, self._design, self.weights + step, self._work)

    @cached_property
    def derivatives(self) -> tuple[np.ndarray, np.ndarray]:
        """The gradient, and the Hessian's diagonal clipped at 0, in the shape of `weights`."""
        gradient, diagonal = np.zeros_like(self.weights), np.zeros_like(self.weights)
        for (rows, features), softmaxes in zip(self._design.tiles, self._tiles):
            levels = self._data.levels[rows]
            residuals = _sum_terms([probabilities.copy() for probabilities in softmaxes])
            curvature = residuals - _sum_terms(list(map(np.square, softmaxes)))
            residuals[levels, np.arange(len(levels))] -= 1
            gradient += residuals @ features.T
            diagonal += curvature @ (features * features).T
        self._work.backward_rows += len(self._data.levels)
        return gradient, diagonal.clip(0)

    def multiply_hessian(self, direction: np.ndarray) -> np.ndarray:
        """Return the Hessian times `direction`, which has the shape of `weights`."""
        product = np.zeros_like(direction)
        for (_, features), softmaxes in zip(self._design.tiles, self._tiles):
            changes = np.ascontiguousarray(direction @ features)
            terms = [
                (changes - np.einsum("kr,kr->r", probabilities, changes)) * probabilities
                for probabilities in softmaxes
            ]
            product += _sum_terms(terms) @ features.T
        self._work.curvature_rows += len(self._data.levels)
        return product


def _apply_softmax(logits: np.ndarray) -> np.ndarray:
    """Overwrite `logits` with their softmax along axis 0, and return their `logsumexp`."""
    maxima = logits.max(0)
    logits -= maxima
    totals = np.exp(logits, out=logits).sum(0)
    logits /= totals
    return maxima + np.log(totals)


def _sum_terms(terms: list[np.ndarray]) -> np.ndarray:
    """Sum one array for each `logsumexp` of the NLL, with its sign. The unshifted one is first."""
    return terms[0] if len(terms) == 1 else terms[1] + terms[2] - terms[0]
