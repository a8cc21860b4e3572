"""The forward pass of a stack of nodes, and its explicit backward pass."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..data.batches import Batch
from ..data.memory import get_tile_row_count
from . import networks
from .activations import RELU
from .architecture import Architecture, NetworkViews
from .dead_units import ActiveSubnetwork, should_skip_dead_units
from .heads import Head
from .networks import ForwardTrace, LayerGradient
from .terms import TermRole

_MAX_PENDING_ELEMENTS = 1 << 17  # Fits the cache.


class ForwardPass:
    """The model evaluated on `batch`: `head_inputs = transform(constrain(theta)) + signs * shift`.

    `theta` is the sum of the intercepts, and `shift` the sum of the other networks. The batch's
    `main_effects` add to both. Autograd can differentiate `compute_row_nll`; `compute_gradient`
    does not use autograd. With `per_row`, the backward pass keeps every unit, and per-row
    derivatives of a parentless intercept, as curvature requires.
    """

    def __init__(
        self, architecture: Architecture, views: NetworkViews, batch: Batch, per_row: bool = False
    ) -> None:
        self.architecture = architecture
        self._views = views
        self._traces: list[ForwardTrace | ActiveSubnetwork] = []
        activation = architecture.activation
        may_skip_units = not per_row and activation is RELU
        theta, shift = None, batch.main_effects
        if shift is not None and shift.shape[1] > 1:
            shift, theta = shift.split_with_sizes((1, architecture.transform.size), 1)
        for network, layers, features in zip(architecture.networks, views, batch.inputs):
            if may_skip_units and features is not None and should_skip_dead_units(layers, features):
                subnetwork = ActiveSubnetwork(layers, features)
                output: Tensor | None = subnetwork.output
                self._traces.append(subnetwork)
            else:
                output, trace = networks.forward(layers, features, activation)
                self._traces.append(trace)
            if output is None:
                continue
            if network.role is TermRole.INTERCEPT:
                theta = output if theta is None else theta + output
            else:
                shift = output if shift is None else shift + output
        assert theta is not None
        self.theta, self.shift = theta, shift
        transform = architecture.transform
        coefficients = transform.to_coefficients(theta)
        if per_row:
            coefficients = coefficients.expand(-1, -1, batch.rows)
        self.head_inputs, self._backward = transform.forward(coefficients, batch.basis)
        if shift is not None:
            self.head_inputs = torch.addcmul(
                self.head_inputs, transform.head.get_shift_signs(shift), shift
            )

    def compute_row_nll(self) -> Tensor:
        """Return the NLL on the encoded outcome's scale, of shape (node_count, row_count)."""
        return self.architecture.transform.head.compute_loss(self.head_inputs)

    def _compute_output_gradients(
        self, grad_head_inputs: Tensor, grad_shift: Tensor
    ) -> list[Tensor]:
        """Return the gradient with respect to each network's output, given those of the head."""
        architecture = self.architecture
        grad_theta = self._backward(grad_head_inputs)
        grad_theta.mul_(architecture.transform.compute_constraint_slope(self.theta))
        shift_count = len(architecture.networks) - architecture.intercept_count
        return [grad_theta] * architecture.intercept_count + [grad_shift] * shift_count

    def backward(
        self, grad_head_inputs: Tensor, grad_shift: Tensor
    ) -> Iterator[list[LayerGradient]]:
        """Yield the output gradients of all layers, one network at a time. Requires `per_row`."""
        grad_outputs = self._compute_output_gradients(grad_head_inputs, grad_shift)
        for layers, trace, grad_output in zip(self._views, self._traces, grad_outputs):
            assert not isinstance(trace, ActiveSubnetwork)
            yield networks.backward(layers, trace, grad_output, self.architecture.activation)

    def compute_gradient(self, out: Tensor | None = None) -> Tensor:
        """Return the weight gradient of the NLL summed over rows, of shape (node_count, size)."""
        grad_outputs = self._compute_output_gradients(
            *self.architecture.transform.head.compute_gradient(self.head_inputs)
        )
        chunks = []
        for layers, trace, grad_output in zip(self._views, self._traces, grad_outputs):
            if isinstance(trace, ActiveSubnetwork):
                chunks += trace.compute_gradient(grad_output)
            else:
                for layer in networks.backward(
                    layers, trace, grad_output, self.architecture.activation
                ):
                    chunks += layer.compute_parameter_gradients()
        return torch.cat(chunks, 1, out=out)


class LossAccumulator:
    """Accumulates the mean loss over batches. Small batches are buffered and evaluated together."""

    def __init__(self, head: Head) -> None:
        self.row_count = 0
        self._head = head
        self._total: Tensor | None = None
        self._pending: list[Tensor] = []

    def add_batch(self, head_inputs: Tensor) -> None:
        """Add `head_inputs` of shape (node_count, input_count, row_count)."""
        self.row_count += head_inputs.shape[2]
        self._pending.append(head_inputs)
        if len(self._pending) * head_inputs.numel() > _MAX_PENDING_ELEMENTS:
            self.flush_pending()

    def flush_pending(self) -> None:
        """Evaluate the buffered batches, and add their loss to the total."""
        if pending := self._pending:
            head_inputs = torch.cat(pending, 2) if len(pending) > 1 else pending[0]
            total = self._head.compute_loss(head_inputs).sum(1, dtype=torch.float64)
            self._total = total if self._total is None else self._total + total
            self._pending = []

    def compute_mean(self) -> Tensor:
        """Return the mean loss of all added rows, as float64 of shape (node_count,)."""
        self.flush_pending()
        assert self._total is not None
        return self._total / self.row_count


def compute_mean_nll(architecture: Architecture, views: NetworkViews, batch: Batch) -> Tensor:
    """Return each node's mean NLL on `batch`, as float64 of shape (node_count,).

    The NLL is on the scale of the encoded outcome, and is computed tile by tile.
    """
    footprint = len(batch.basis) * architecture.footprint
    accumulator = LossAccumulator(architecture.transform.head)
    for tile in batch.split(get_tile_row_count(footprint, batch.basis.device)):
        accumulator.add_batch(ForwardPass(architecture, views, tile).head_inputs)
        accumulator.flush_pending()  # While the tile is in the cache.
    return accumulator.compute_mean()
