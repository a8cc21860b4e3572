"""Terms at fixed weights, compiled once into fast functions of the columns."""

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ..data.columns import Columns
from ..data.inputs import TermInputs
from ..data.projection import FeatureProjection
from . import networks
from .activations import RELU, Activation
from .encoding import NodeEncoder
from .main_effects import sum_main_effects
from .networks import LayerView

# Maps a row slice of the columns to shape (1, output_count, row_count), or to (1, output_count, 1)
# if all rows share the value.
type FrozenTerm = Callable[[Columns, slice], Tensor]
type Postprocess = Callable[[Tensor], Tensor]


def _return_unchanged(output: Tensor) -> Tensor:
    """Return `output`. This is the default for `postprocess`."""
    return output


def freeze_term(
    layers: list[LayerView],
    inputs: TermInputs | None,
    activation: Activation,
    postprocess: Postprocess = _return_unchanged,
) -> FrozenTerm:
    """Return the fastest function that computes `postprocess(network(inputs))` for `layers`.

    Networks run in the dtype of the weights, and a linear shift in float64. Without `inputs`, the
    output is the last layer's bias.
    """
    first_layer, last_layer = layers[0], layers[-1]
    if inputs is None:
        shared = postprocess(cast(Tensor, last_layer.bias))
        return lambda columns, row_slice: shared
    (name, scale), *other_parents = inputs.scales.items()
    is_curve = not other_parents and len(layers) > 1 and last_layer.bias is None
    if is_curve and activation is RELU and scale.clip_bounds and last_layer.weight.shape[1] == 1:
        return _make_interpolated_term(layers, inputs, scale.clip_bounds, postprocess)
    _, output_count, feature_count = first_layer.weight.shape
    # Folding the whitening into the first layer is then cheaper.
    is_narrowing = output_count <= feature_count
    make_term = _make_folded_term if is_narrowing else _make_whitened_term
    term = make_term(layers, inputs, activation, postprocess)
    is_linear_shift = first_layer.bias is None and output_count == 1
    if other_parents or scale.counts is None or is_linear_shift:
        return term
    return _make_lookup_term(term, name, len(scale.counts))


def freeze_main_effects(
    encoder: NodeEncoder, parents: Sequence[str], reference: Tensor
) -> FrozenTerm:
    """Return the sum of the main effects of `parents`, with the dtype and device of `reference`."""
    effects, scales = encoder.main_effects, encoder.parent_scales

    def evaluate_term(columns: Columns, row_slice: slice) -> Tensor:
        total = sum_main_effects(effects, scales, parents, columns, row_slice)
        return torch.from_numpy(total[None]).to(reference)

    return evaluate_term


def freeze_theta_offsets(encoder: NodeEncoder, reference: Tensor) -> FrozenTerm:
    """Return the `theta` of the encoder's logit effects, in the dtype and device of `reference`."""

    def evaluate_term(columns: Columns, row_slice: slice) -> Tensor:
        offsets = encoder.compute_theta_offsets(columns, row_slice)
        return torch.from_numpy(offsets[None]).to(reference)

    return evaluate_term


def sum_terms(terms: list[FrozenTerm], postprocess: Postprocess = _return_unchanged) -> FrozenTerm:
    """Return a term that computes `postprocess` of the sum of `terms`."""

    def evaluate_sum(columns: Columns, row_slice: slice) -> Tensor:
        first, *rest = (term(columns, row_slice) for term in terms)
        return postprocess(sum(rest, first))

    return evaluate_sum


def _make_whitened_term(
    layers: list[LayerView], inputs: TermInputs, activation: Activation, postprocess: Postprocess
) -> FrozenTerm:
    """Return a term that whitens the features and then runs all `layers`."""
    projection = FeatureProjection(inputs.scales, inputs.whitening)
    reference = layers[0].weight

    def evaluate_term(columns: Columns, row_slice: slice) -> Tensor:
        features = torch.from_numpy(projection(columns, row_slice)[None]).to(
            reference.device, reference.dtype
        )
        output, _ = networks.forward(layers, features, activation)
        return postprocess(cast(Tensor, output))

    return evaluate_term


def _make_folded_term(
    layers: list[LayerView], inputs: TermInputs, activation: Activation, postprocess: Postprocess
) -> FrozenTerm:
    """Return a term that applies the whitening and the first layer as one linear map."""
    (weight, bias), *later_layers = layers
    projection = FeatureProjection(
        inputs.scales, weight[0].cpu().double().numpy() @ inputs.whitening
    )
    dtype = torch.float64 if bias is None else weight.dtype

    def evaluate_term(columns: Columns, row_slice: slice) -> Tensor:
        value = torch.from_numpy(projection(columns, row_slice)[None]).to(weight.device, dtype)
        if bias is not None:
            value.add_(bias)
        if not later_layers:
            return postprocess(value)
        output, _ = networks.forward(later_layers, activation.apply(value), activation)
        return postprocess(cast(Tensor, output))

    return evaluate_term


def _make_interpolated_term(
    layers: list[LayerView],
    inputs: TermInputs,
    bounds: tuple[float, float],
    postprocess: Postprocess,
) -> FrozenTerm:
    """Return a term that interpolates a scalar network's breakpoints, constant beyond `bounds`."""
    ((parent, scale),) = inputs.scales.items()
    (mean,), factor = scale.means, inputs.whitening.item()
    breakpoints, outputs = compute_breakpoints(
        layers, *((bound - mean) * factor for bound in bounds)
    )
    reference = layers[0].weight

    def evaluate_term(columns: Columns, row_slice: slice) -> Tensor:
        compressed = scale.compress(columns[parent][row_slice])
        values = np.interp((compressed - mean) * factor, breakpoints, outputs)
        return postprocess(torch.from_numpy(values).view(1, 1, -1).to(reference))

    return evaluate_term


def _make_lookup_term(term: FrozenTerm, parent: str, level_count: int) -> FrozenTerm:
    """Return `term` as a lookup table over the levels of its only `parent`."""
    table = term({parent: np.arange(level_count)}, slice(None))
    shape = (1, table.shape[1], -1)

    def evaluate_term(columns: Columns, row_slice: slice) -> Tensor:
        index = torch.tensor(columns[parent][row_slice], device=table.device)
        return table.gather(2, index.expand(shape))

    return evaluate_term


def compute_breakpoints(
    layers: list[LayerView], low: float, high: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted breakpoints of a scalar ReLU network in [`low`, `high`], and its outputs.

    The network is linear between them, so interpolation reproduces it exactly.
    """
    float64_layers = [
        LayerView(weight.cpu().double(), None if bias is None else bias.cpu().double())
        for weight, bias in layers
    ]
    breakpoints = np.array([low, high])
    for depth in range(1, len(layers)):
        # Other units do not affect the output.
        is_used = float64_layers[depth].weight[0].any(0).numpy()
        preactivations = _evaluate_layers(float64_layers[:depth], breakpoints)[is_used]
        unit, piece = np.nonzero(preactivations[:, :-1] * preactivations[:, 1:] < 0)
        left, right = preactivations[unit, piece], preactivations[unit, piece + 1]
        breakpoints = np.union1d(
            breakpoints, breakpoints[piece] + np.diff(breakpoints)[piece] * left / (left - right)
        )
    return breakpoints, _evaluate_layers(float64_layers, breakpoints)[0]


def _evaluate_layers(layers: list[LayerView], points: np.ndarray) -> np.ndarray:
    """Return the outputs of `layers` at scalar `points`, of shape (output_count, point_count)."""
    output, _ = networks.forward(layers, torch.from_numpy(points).view(1, 1, -1), RELU)
    assert isinstance(output, Tensor)
    return output[0].numpy()
