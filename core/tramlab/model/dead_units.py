"""Skips dead ReLU units in the forward and backward passes of a wide network."""

from itertools import pairwise

import numpy as np
from torch import Tensor

from .activations import RELU
from .networks import ForwardTrace, LayerView, apply_affine, backward
from .tensor_ops import get_constant

_MIN_MULTIPLICATIONS = 1 << 20  # In the second layer. Below this, finding dead units costs more.


def should_skip_dead_units(layers: list[LayerView], activation: Tensor) -> bool:
    """Return whether `ActiveSubnetwork` is faster. It needs one node, a CPU and no autograd."""
    if (
        len(layers) < 3
        or len(activation) > 1
        or not activation.is_cpu
        or layers[0].weight.requires_grad
    ):
        return False
    return layers[1].weight.numel() * activation.shape[2] > _MIN_MULTIPLICATIONS


class ActiveSubnetwork:
    """One node's network, restricted to the units that some row of a batch activates.

    After training, most units of a wide network are dead, and contribute to neither pass.
    """

    def __init__(self, layers: list[LayerView], activation: Tensor) -> None:
        self._full_layers = layers
        # Per layer, its active inputs; None for all.
        self._active_units: list[Tensor | None] = [None]
        self.layers: list[LayerView] = []
        self.inputs: list[Tensor] = []
        for depth, (weight, bias) in enumerate(layers):
            if (active_inputs := self._active_units[-1]) is not None:
                weight = weight.index_select(2, active_inputs)
            self.inputs.append(activation)
            activation = apply_affine(weight, bias, activation)
            if depth < len(layers) - 1:
                activation.relu_()
            active_outputs = None
            if 0 < depth < len(layers) - 1:  # Few units of a first layer are ever dead.
                active_outputs = activation[0].sum(1).nonzero().view(-1)
                weight, activation = (
                    weight.index_select(1, active_outputs),
                    activation.index_select(1, active_outputs),
                )
            self._active_units.append(active_outputs)
            self.layers.append(LayerView(weight, bias))
        self.output = activation

    def compute_gradient(self, grad_output: Tensor) -> list[Tensor]:
        """Return the flattened gradient of each weight and bias of the full network."""
        layer_gradients = backward(
            self.layers, ForwardTrace(self.inputs, self.inputs), grad_output, RELU
        )
        chunks = []
        for layer_gradient, full_layer, (active_inputs, active_outputs) in zip(
            layer_gradients, self._full_layers, pairwise(self._active_units)
        ):
            _, output_count, input_count = full_layer.weight.shape
            grad_weight, *grad_bias = layer_gradient.compute_parameter_gradients()
            grad_weight = grad_weight.view_as(layer_gradient.layer.weight)
            if active_inputs is not None:  # A matrix product is faster than scattering columns.
                grad_weight = grad_weight @ get_constant(
                    grad_weight, np.eye, input_count
                ).index_select(0, active_inputs)
            chunks += [
                _scatter_units(part, active_outputs, output_count).flatten(1)
                for part in (grad_weight, *grad_bias)
            ]
        return chunks


def _scatter_units(gradient: Tensor, active_units: Tensor | None, unit_count: int) -> Tensor:
    """Expand axis 1 of `gradient` from `active_units` to `unit_count`, with zeros elsewhere."""
    if active_units is None:
        return gradient
    return gradient.new_zeros(unit_count, *gradient.shape[2:]).index_copy_(
        0, active_units, gradient[0]
    )[None]
