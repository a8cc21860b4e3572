"""The network of one term: its shape, and its forward and backward passes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .activations import Activation
from .terms import TermRole

# Output layers start near zero, so that a node starts at its marginal distribution. The first
# layer's biases spread the units' breakpoints over the data; later biases matter less.
_OUTPUT_GAIN = 0.02
_FIRST_BIAS_BOUND = 1.0
_LATER_BIAS_BOUND = 0.3


class LayerShape(NamedTuple):
    """The shape of an affine layer."""

    output_count: int
    input_count: int
    has_bias: bool


class LayerView(NamedTuple):
    """A layer's weight and bias, as views of the flat weights."""

    weight: Tensor  # (node_count, output_count, input_count)
    bias: Tensor | None  # (node_count, output_count, 1)


class LayerGradient(NamedTuple):
    """A layer with its inputs, and the gradient with respect to its output."""

    layer: LayerView
    inputs: Tensor | None  # (node_count, input_count, row_count), or None without inputs.
    grad_output: Tensor  # (node_count, output_count, row_count)

    def compute_parameter_gradients(self) -> list[Tensor]:
        """Return the gradients of the weight and the bias, if present, each (node_count, size)."""
        layer, inputs, grad_output = self
        grad_weight = [] if inputs is None else [torch.bmm(grad_output, inputs.mT).flatten(1)]
        return grad_weight if layer.bias is None else [*grad_weight, grad_output.sum(2)]


@dataclass(frozen=True)
class NetworkShape:
    """The shapes of affine layers with an activation function between them.

    A parentless intercept is one layer without inputs. A linear shift is one layer without a bias.
    """

    role: TermRole
    layers: tuple[LayerShape, ...]

    @classmethod
    def from_widths(cls, role: TermRole, widths: Sequence[int], output_bias: bool) -> Self:
        """Build a network from its input, hidden and output `widths`, with hidden biases."""
        *hidden, last = (
            LayerShape(output_count, input_count, True)
            for input_count, output_count in pairwise(widths)
        )
        return cls(role, (*hidden, LayerShape(last.output_count, last.input_count, output_bias)))

    @classmethod
    def from_members(cls, members: Sequence[NetworkShape]) -> Self:
        """Return the smallest network that contains all `members`, which share a role and depth."""
        layers = (
            LayerShape(
                output_count=max(layer.output_count for layer in same_depth),
                input_count=max(layer.input_count for layer in same_depth),
                has_bias=same_depth[0].has_bias,
            )
            for same_depth in zip(*(member.layers for member in members))
        )
        return cls(members[0].role, tuple(layers))

    @property
    def input_count(self) -> int:
        """The number of input features."""
        return self.layers[0].input_count

    @property
    def sizes(self) -> list[int]:
        """The element count of each layer's weight and bias, in order."""
        return [
            size
            for output_count, input_count, has_bias in self.layers
            for size in (output_count * input_count, output_count if has_bias else 0)
        ]

    def compute_init_bounds(self, activation: Activation) -> list[float]:
        """Return the uniform initialization bound for each of `sizes`.

        Hidden weights give unit variance, and hidden biases have fixed bounds. The output layer is
        scaled by `_OUTPUT_GAIN`, or is zero if it is the only layer.
        """
        bounds = []
        for depth, layer in enumerate(self.layers):
            is_first = depth == 0
            variance = 1 if is_first else activation.weight_variance
            bound = (3 * variance / max(layer.input_count, 1)) ** 0.5
            if depth < len(self.layers) - 1:
                bounds += [bound, _FIRST_BIAS_BOUND if is_first else _LATER_BIAS_BOUND]
            else:
                bounds += [0.0 if is_first else _OUTPUT_GAIN * bound, 0.0]
        return bounds


class ForwardTrace(NamedTuple):
    """The tensors of a forward pass that the backward pass needs, one for each layer."""

    inputs: list[Tensor]  # Empty for a network without inputs.
    arguments: list[Tensor]  # Of the activation function that produced each input.


def forward(
    layers: list[LayerView], features: Tensor | None, activation: Activation
) -> tuple[Tensor | None, ForwardTrace]:
    """Return the output of `layers` for `features`, and the trace for `backward`.

    If `features` is None, the output is the first layer's bias.
    """
    inputs, arguments = trace = ForwardTrace([], [])
    if features is None:
        return layers[0].bias, trace
    for weight, bias in layers:
        arguments.append(features)
        inputs.append(activation.apply(features) if inputs else features)
        features = apply_affine(weight, bias, inputs[-1])
    return features, trace


def apply_affine(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    """Return `weight @ inputs + bias`, batched over nodes."""
    return torch.bmm(weight, inputs) if bias is None else torch.baddbmm(bias, weight, inputs)


def backward(
    layers: list[LayerView], trace: ForwardTrace, grad_output: Tensor, activation: Activation
) -> list[LayerGradient]:
    """Backpropagate `grad_output`, and return each layer's output gradient, first layer first."""
    inputs, arguments = trace
    layer_gradients = []
    for depth in range(len(layers) - 1, 0, -1):
        layer_gradients.append(LayerGradient(layers[depth], inputs[depth], grad_output))
        weight = layers[depth].weight.mT
        grad_input = (
            weight * grad_output if grad_output.shape[1] == 1 else torch.bmm(weight, grad_output)
        )
        grad_output = activation.backward(grad_input, arguments[depth])
    layer_gradients.append(LayerGradient(layers[0], inputs[0] if inputs else None, grad_output))
    layer_gradients.reverse()
    return layer_gradients
