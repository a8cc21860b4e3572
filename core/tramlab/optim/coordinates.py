"""Conversion between a node's weights and the coordinates of its convex form."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..model.architecture import Architecture
from ..model.networks import LayerView
from ..model.terms import TermRole
from ..model.transforms import Transform
from .convex import Hinges, InputBlock

# Before softplus: an increment with a vanishing gradient, and a tiny one that can grow again.
_DEAD_THETA = -20.0
_LIFTED_THETA = -6.0

_LINEAR_UNIT_COUNT = 2  # The units of a first layer that represent a linear function.


def find_network_blocks(architecture: Architecture) -> list[InputBlock]:
    """Return a block for each network of `architecture` that has inputs."""
    blocks = []
    for network, indices in zip(architecture.networks, architecture.input_ranges):
        first, *later = network.layers
        has_curve = len(indices) == 1 and later
        max_knots = first.output_count - _LINEAR_UNIT_COUNT if has_curve else 0
        if indices:
            blocks.append(InputBlock(indices, network.role is TermRole.LINEAR_SHIFT, max_knots))
    return blocks


def to_convex(architecture: Architecture, weights: Tensor, transform: Transform) -> np.ndarray:
    """Return one node's `weights`, of shape (1, size), as coordinates of a form with `transform`.

    Networks have no linear coordinates, so a flexible node contributes only its intercept's bias.
    """
    theta = weights[:, architecture.intercept_bias_slice, None].double()
    coefficients = architecture.transform.to_coefficients(theta).view(-1).cpu().numpy()
    if transform.is_linear and not architecture.transform.is_linear:
        coefficients = transform.approximate(architecture.transform, coefficients)
    if architecture.is_classical:
        linear_weights = weights[0, architecture.linear_shift_slice].cpu().numpy()
    else:
        linear_weights = np.zeros(sum(architecture.feature_counts))
    return np.concatenate((linear_weights, coefficients))


def from_convex(architecture: Architecture, x: np.ndarray, hinges: Hinges, weights: Tensor) -> None:
    """Overwrite one node's `weights` so that it computes the convex form with `hinges` at `x`."""
    transform = architecture.transform
    weight_count = len(x) - transform.size
    theta = transform.to_theta(x[weight_count:])
    if architecture.is_classical:
        weights.copy_(torch.from_numpy(np.concatenate((theta, x[:weight_count]))))
        return
    weights[0, architecture.intercept_bias_slice] = torch.from_numpy(theta)
    views = architecture.make_views(weights)
    for network, layers, input_range in zip(
        architecture.networks, views, architecture.input_ranges
    ):
        if not input_range:
            continue
        # An intercept network cannot shift, so it moves the location instead.
        sign = transform.head.shift_sign if network.role is TermRole.INTERCEPT else 1.0
        slopes = sign * x[input_range]
        *hidden, last = layers
        last.weight.zero_()
        if not hidden:
            last.weight[0, 0] = torch.from_numpy(slopes)
            continue
        is_in_network = hinges.within(input_range)
        hinge_weights = sign * x[weight_count - len(is_in_network) : weight_count][is_in_network]
        _write_units(
            layers,
            _build_relu_units(slopes, hinges.take(is_in_network), hinge_weights, input_range),
        )


def write_linear_terms(architecture: Architecture, x: np.ndarray, weights: Tensor) -> None:
    """Write the transform and the linear shift at `x` to `weights`, and zero every network."""
    transform = architecture.transform
    coefficients = x[-transform.size :]
    if not transform.is_linear:
        coefficients = transform.approximate(transform.make_linear(), coefficients)
    theta = transform.to_theta(coefficients)
    weights[0, architecture.intercept_bias_slice] = torch.from_numpy(theta)
    for network, layers, input_range in zip(
        architecture.networks, architecture.make_views(weights), architecture.input_ranges
    ):
        if network.role is TermRole.LINEAR_SHIFT:
            layers[0].weight[0, 0] = torch.from_numpy(x[input_range.start : input_range.stop])
        else:
            layers[-1].weight.zero_()


class _ReluUnits(NamedTuple):
    """The function `output_weight @ relu(weight @ inputs + bias)`."""

    weight: np.ndarray
    bias: np.ndarray
    output_weight: np.ndarray


def _build_relu_units(
    slopes: np.ndarray, hinges: Hinges, hinge_weights: np.ndarray, input_range: range
) -> _ReluUnits:
    """Return ReLU units for one network's linear `slopes` and weighted `hinges`.

    Two units represent the linear part, as `relu(a) - relu(-a)`. Each hinge takes one more.
    """
    norm = np.linalg.norm(slopes)
    direction = slopes / norm if norm else np.eye(len(slopes))[0]
    hinge_directions = (
        np.eye(len(input_range))[hinges.lines - input_range.start] * hinges.signs[:, None]
    )
    return _ReluUnits(
        weight=np.vstack((direction, -direction, hinge_directions)),
        bias=np.concatenate(([0, 0], -hinges.signs * hinges.knots)),
        output_weight=np.concatenate(([norm, -norm], hinge_weights)),
    )


def _write_units(layers: list[LayerView], units: _ReluUnits) -> None:
    """Write `units` into `layers` as output 0. Two units of each later layer pass the value on."""
    *hidden, last = layers
    weight, bias, output_weight = units
    magnitude = max(np.abs(output_weight).max(), 1.0)
    gain = magnitude ** (1 / len(layers))  # Spread over the layers, so that no weight is large.
    output_weight = output_weight / magnitude
    for layer in hidden:
        assert layer.bias is not None
        unit_count, input_count = weight.shape
        layer.weight[0, :unit_count] = 0
        layer.weight[0, :unit_count, :input_count] = torch.from_numpy(gain * weight)
        layer.bias[0, :unit_count, 0] = torch.from_numpy(gain * bias)
        if layer is not hidden[-1]:
            weight, bias, output_weight = (
                np.vstack((output_weight, -output_weight)),
                np.zeros(2),
                np.array([1, -1]),
            )
    last.weight[0, 0, : len(output_weight)] = torch.from_numpy(gain * output_weight)


def lift_increments(architecture: Architecture, weights: Tensor) -> None:
    """Raise increments with a vanishing gradient in `weights`, if the transform requests it."""
    if architecture.transform.lifts_increments:
        increments = weights[:, architecture.intercept_bias_slice][:, 1:]
        increments.masked_fill_(increments < _DEAD_THETA, _LIFTED_THETA)
