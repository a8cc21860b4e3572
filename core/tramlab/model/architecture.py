"""The structure of a node's model, and the layout of its layers in the flat weight vector."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise, starmap
from typing import Self

import numpy as np
import torch
from torch import Tensor

from .activations import ACTIVATIONS, Activation, ActivationName
from .networks import LayerShape, LayerView, NetworkShape
from .terms import TermRole
from .transforms import Transform

# The layers of each network.
type NetworkViews = list[list[LayerView]]

_MIN_BUCKET_SIZE = 15  # Networks with up to this many inputs are padded to one size.


@dataclass(frozen=True)
class Architecture:
    """A transform and its networks, ordered: intercepts, the linear shift, shift networks."""

    transform: Transform
    networks: tuple[NetworkShape, ...]
    activation_name: ActivationName = "relu"  # Of all hidden layers.

    @property
    def activation(self) -> Activation:
        """The activation function."""
        return ACTIVATIONS[self.activation_name]

    @classmethod
    def from_members(cls, members: Sequence[Self]) -> Self:
        """Return the smallest architecture that contains `members`, which share a `stack_key`."""
        if len(members) == 1:
            return members[0]
        networks = map(NetworkShape.from_members, zip(*(member.networks for member in members)))
        transform = members[0].transform.make_stacked([member.transform for member in members])
        return replace(members[0], transform=transform, networks=tuple(networks))

    def with_transform(self, transform: Transform) -> Architecture:
        """Return this architecture with `transform`, which must have the same size."""
        return self if transform == self.transform else replace(self, transform=transform)

    def with_members(self, members: Sequence[Architecture]) -> Architecture:
        """Return this padded architecture for `members`, a subset of its nodes."""
        transform = self.transform.make_stacked([member.transform for member in members])
        return replace(self, transform=transform)

    @cached_property
    def sizes(self) -> list[int]:
        """The element count of each weight and bias, in the order of the flat vector."""
        return [size for network in self.networks for size in network.sizes]

    @cached_property
    def size(self) -> int:
        """The number of weights."""
        return sum(self.sizes)

    @cached_property
    def layers(self) -> list[LayerShape]:
        """The layers of all networks."""
        return [layer for network in self.networks for layer in network.layers]

    @cached_property
    def feature_counts(self) -> list[int]:
        """The number of inputs of each network."""
        return [network.input_count for network in self.networks]

    @cached_property
    def input_ranges(self) -> list[range]:
        """The index range of each network's inputs within the inputs of all networks."""
        return list(starmap(range, pairwise(accumulate(self.feature_counts, initial=0))))

    @cached_property
    def intercept_count(self) -> int:
        """The number of networks that add to the transform's parameters."""
        return sum(network.role is TermRole.INTERCEPT for network in self.networks)

    @cached_property
    def is_classical(self) -> bool:
        """Whether parents enter only through the linear shift."""
        return all(
            network.role is TermRole.LINEAR_SHIFT
            for network in self.networks
            if network.input_count
        )

    def _find_network_slice(self, role: TermRole) -> slice:
        """Return the slice of the flat vector that holds the first network with `role`."""
        start = 0
        for network in self.networks:
            end = start + sum(network.sizes)
            if network.role is role:
                return slice(start, end)
            start = end
        raise LookupError(role)

    @cached_property
    def intercept_bias_slice(self) -> slice:
        """The slice of the first intercept's output bias: all weights of a parentless intercept."""
        end = self._find_network_slice(TermRole.INTERCEPT).stop
        return slice(end - self.transform.size, end)

    @cached_property
    def linear_shift_slice(self) -> slice:
        """The slice of the flat vector that holds the linear shift."""
        return self._find_network_slice(TermRole.LINEAR_SHIFT)

    @cached_property
    def _has_intercept_inputs(self) -> bool:
        """Whether the transform's coefficients depend on parents, and so differ by row."""
        return any(
            network.input_count for network in self.networks if network.role is TermRole.INTERCEPT
        )

    @cached_property
    def footprint(self) -> int:
        """The approximate number of tensor elements per row and node during a gradient pass."""
        layer_footprint = sum(
            layer.input_count + 2 * layer.output_count for layer in self.layers if layer.input_count
        )
        return (
            self.transform.estimate_footprint(per_row=self._has_intercept_inputs) + layer_footprint
        )

    @cached_property
    def stack_key(self) -> Hashable:
        """A key that is equal for nodes that can be padded to one shape cheaply."""
        shapes = tuple(
            (
                network.role,
                max(network.input_count, _MIN_BUCKET_SIZE).bit_length(),
                *(layer.input_count for layer in network.layers[1:]),
            )
            for network in self.networks
        )
        return self.transform.stack_key, self._has_intercept_inputs, shapes, self.activation_name

    def make_views(self, flat_weights: Tensor) -> NetworkViews:
        """Return each network's layers as views of `flat_weights`, of shape (node_count, size)."""
        chunks = iter(flat_weights.split_with_sizes(self.sizes, 1))
        node_count = len(flat_weights)

        def make_layer_view(layer: LayerShape) -> LayerView:
            """Return the next weight and bias chunks, shaped for `layer`."""
            weight = next(chunks).view(node_count, layer.output_count, layer.input_count)
            bias = next(chunks)
            return LayerView(weight, bias.unsqueeze(2) if layer.has_bias else None)

        return [[make_layer_view(layer) for layer in network.layers] for network in self.networks]

    def iter_named_parameters(self, flat_weights: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Yield the name and view of each matrix and bias in `flat_weights`, of shape (1, size)."""
        role_counts: Counter[TermRole] = Counter()
        for network, layers in zip(self.networks, self.make_views(flat_weights)):
            prefix = _format_network_name(network.role, role_counts[network.role])
            role_counts[network.role] += 1
            for depth, (weight, bias) in enumerate(layers):
                if weight.numel():
                    yield f"{prefix}.{depth}.weight", weight[0]
                if bias is not None:
                    yield f"{prefix}.{depth}.bias", bias[0, :, 0]

    def make_initial_weights(self, seed: Sequence[int]) -> np.ndarray:
        """Return float32 weights from `seed`: random hidden layers, and output layers near zero."""
        if len(self.layers) == len(self.networks):
            return np.zeros(self.size, np.float32)
        bounds = [
            bound
            for network in self.networks
            for bound in network.compute_init_bounds(self.activation)
        ]
        draws = np.random.default_rng(seed).uniform(-1, 1, self.size)
        return (draws * np.repeat(bounds, self.sizes)).astype(np.float32)


def _format_network_name(role: TermRole, index: int) -> str:
    """Return the parameter name prefix of the `index`-th network with `role`."""
    match role:
        case TermRole.INTERCEPT:
            return f"intercept{index or ''}"
        case TermRole.LINEAR_SHIFT:
            return "ls"
        case TermRole.COMPLEX_SHIFT:
            return f"cs{index}"


def get_weight_positions(
    member: Architecture, stack: Architecture, device: torch.device
) -> Tensor | slice:
    """Return the indices of the weights of `member` in one padded weight row of `stack`."""
    if member is stack or member.layers == stack.layers:
        return slice(None)
    return _compute_weight_positions(tuple(member.layers), tuple(stack.layers), device)


@lru_cache(maxsize=1024)
def _compute_weight_positions(
    member_layers: tuple[LayerShape, ...],
    padded_layers: tuple[LayerShape, ...],
    device: torch.device,
) -> Tensor:
    """Return the flat indices that `member_layers` occupy within `padded_layers`."""
    parts = []
    start = 0
    for layer, padded_layer in zip(member_layers, padded_layers):
        row_starts = start + padded_layer.input_count * np.arange(layer.output_count)
        parts.append((row_starts[:, None] + np.arange(layer.input_count)).ravel())
        start += padded_layer.output_count * padded_layer.input_count
        if padded_layer.has_bias:
            parts.append(start + np.arange(layer.output_count))
            start += padded_layer.output_count
    with torch.inference_mode(False):
        return torch.tensor(np.concatenate(parts), device=device)
