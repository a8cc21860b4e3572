"""The inputs of a convex form with one block for each parent, and their conversion to effects."""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ..data.columns import Columns
from ..data.inputs import TermInputs
from ..data.projection import FeatureProjection
from ..model.encoding import NodeEncoder
from ..model.main_effects import MainEffect
from ..model.terms import TermRole
from .convex import Hinges, InputBlock

MAX_MAIN_EFFECT_KNOTS = 62


class AdditiveInputs:
    """The linear shift's inputs of `encoder`, and separate inputs for each network parent.

    A network whitens its parents jointly, which mixes them. Here each is whitened alone, on
    `columns`, so that it can have its own curve. The blocks are in the order of the networks.
    """

    def __init__(self, encoder: NodeEncoder, columns: Columns) -> None:
        parts: list[tuple[TermInputs, bool]] = []
        for term, inputs in encoder.inputs.items():
            is_linear = term.role is TermRole.LINEAR_SHIFT
            if inputs and (is_linear or len(inputs.scales) == 1):
                parts.append((inputs, is_linear))
            elif inputs:
                parts += [
                    (TermInputs.for_network({parent: scale}, columns), False)
                    for parent, scale in inputs.scales.items()
                ]
        self._inputs = [inputs for inputs, _ in parts]
        starts = accumulate((len(inputs.whitening) for inputs in self._inputs), initial=0)
        self.blocks = [
            InputBlock(
                range(start, start + len(inputs.whitening)),
                is_linear,
                max_knots=MAX_MAIN_EFFECT_KNOTS if _is_numeric_curve(inputs, is_linear) else 0,
                level_inputs=None if is_linear else _tabulate_levels(inputs),
            )
            for start, (inputs, is_linear) in zip(starts, parts)
        ]

    def encode(self, columns: Columns, device: torch.device) -> tuple[Tensor, ...]:
        """Return each block's float64 inputs, of shape (1, input_count, row_count)."""
        return tuple(inputs.encode(columns, torch.float64, device) for inputs in self._inputs)

    def to_main_effects(self, weights: np.ndarray, hinges: Hinges) -> dict[str, MainEffect]:
        """Return each network parent's effect, from the `weights` of the inputs and `hinges`."""
        hinge_weights = weights[self.blocks[-1].indices.stop :]
        effects = {}
        for inputs, (indices, is_linear, *_) in zip(self._inputs, self.blocks):
            if not is_linear:
                is_in_block = hinges.within(indices)
                lines, knots, signs = hinges.take(is_in_block)
                points, features = _tabulate_inputs(inputs, knots)
                hinge_features = signs[:, None] * (features[lines - indices.start] - knots[:, None])
                values = weights[indices] @ features
                values += hinge_weights[is_in_block] @ hinge_features.clip(0)
                (parent,) = inputs.scales
                effects[parent] = MainEffect(points, values[None])
        return effects


def _is_numeric_curve(inputs: TermInputs, is_linear: bool) -> bool:
    """Return whether `inputs` belong to a numeric parent of a network."""
    return not is_linear and not any(scale.counts for scale in inputs.scales.values())


def _tabulate_levels(inputs: TermInputs) -> np.ndarray | None:
    """Return one parent's `inputs` at each of its levels, or None if it is numeric."""
    (scale,) = inputs.scales.values()
    return _tabulate_inputs(inputs, np.empty(0))[1] if scale.counts else None


def _tabulate_inputs(inputs: TermInputs, knots: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
    """Return the knots of one parent's `MainEffect`, and `inputs` there or at each level.

    `knots` are on the whitened scale. The inputs have the shape (input_count, point_count).
    """
    ((parent, scale),) = inputs.scales.items()
    if scale.counts:
        project = FeatureProjection(inputs.scales, inputs.whitening)
        return None, project({parent: np.arange(len(scale.counts))}, slice(None))
    assert scale.clip_bounds is not None
    (mean,), factor = scale.means, inputs.whitening.item()
    points = np.union1d(scale.clip_bounds, (mean + knots / factor).clip(*scale.clip_bounds))
    return points, (points[None] - mean) * factor
