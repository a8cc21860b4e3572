"""Log-densities of rows, differentiable in the weights."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.columns import Columns
from ..data.memory import get_tile_row_count, make_row_slices
from ..model.conditional import ConditionalDistribution
from ..model.likelihood import ForwardPass
from ..model.node import Node

_MAX_LOSS = 1e30  # Replaces a loss that overflows.


def compute_log_density(nodes: Sequence[Node], columns: Columns) -> Tensor:
    """Return each row's log-density summed over `nodes`, of shape (row_count,)."""
    conditionals = [node.get_conditional() for node in nodes]
    if not torch.is_grad_enabled():
        return _sum_log_densities(conditionals, columns)
    # The caller may modify the frame before the backward pass reads it.
    column_names = {name for node in nodes for name in node.column_names}
    copies = {name: columns[name].copy() for name in column_names}
    return _CheckpointedLogDensity.apply(conditionals, copies, *(node.weights for node in nodes))


@torch.inference_mode()
def compute_mean_nll(node: Node, columns: Columns) -> float:
    """Return the mean NLL of `node` on `columns`."""
    conditional = node.get_conditional()
    losses = conditional.compute_row_losses(columns)
    total = losses.sum(dtype=torch.float64).item()
    if not math.isfinite(total):
        total = _replace_overflow(losses).sum(dtype=torch.float64).item()
    offsets = conditional.compute_nll_offsets(columns)
    offset = offsets if isinstance(offsets, float) else float(offsets.mean())
    return total / len(columns[node.name]) + offset


def _replace_overflow(losses: Tensor) -> Tensor:
    """Replace NaN and infinite `losses` with `_MAX_LOSS`, in place."""
    return losses.nan_to_num_(nan=_MAX_LOSS, posinf=_MAX_LOSS)


def _sum_log_densities(conditionals: Sequence[ConditionalDistribution], columns: Columns) -> Tensor:
    """Return each row's log-density summed over `conditionals`, without an autograd graph."""
    first, *others = conditionals
    with torch.inference_mode():
        losses = first.compute_row_losses(columns)
        for conditional in others:
            losses += conditional.compute_row_losses(columns)
        losses = _replace_overflow(losses)[0]
    offsets = sum(conditional.compute_nll_offsets(columns) for conditional in conditionals)
    if isinstance(offsets, np.ndarray):
        return torch.from_numpy(-offsets).to(losses).sub_(losses)
    return torch.rsub(losses, -offsets)


class _CheckpointedLogDensity(torch.autograd.Function):
    """A log-density whose graph is built tile by tile in `backward`, cheaper than retaining it."""

    @staticmethod
    def forward(
        context: Any,
        conditionals: list[ConditionalDistribution],
        columns: Columns,
        *weights: Tensor,
    ) -> Tensor:
        """Return the log-densities, and save the arguments for `backward`."""
        context.save_for_backward(*weights)
        context.conditionals = conditionals
        context.columns = columns
        return _sum_log_densities(conditionals, columns)

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradient for each node's weights that requires one."""
        (grad_log_density,) = grad_outputs
        _, _, *needs_gradients = context.needs_input_grad
        gradients = [
            _compute_weight_gradient(conditional, context.columns, weights, -grad_log_density)
            if needs_gradient
            else None
            for conditional, weights, needs_gradient in zip(
                context.conditionals, context.saved_tensors, needs_gradients
            )
        ]
        return None, None, *gradients


def _compute_weight_gradient(
    conditional: ConditionalDistribution, columns: Columns, weights: Tensor, grad_row_nll: Tensor
) -> Tensor:
    """Backpropagate `grad_row_nll` to one node's `weights`, recomputing the NLL tile by tile."""
    architecture, encoder = conditional.architecture, conditional.encoder
    create_graph = torch.is_grad_enabled()
    total = torch.zeros_like(weights)
    for row_slice in make_row_slices(
        len(grad_row_nll), get_tile_row_count(architecture.footprint, weights.device)
    ):
        tile = {name: columns[name][row_slice] for name in (encoder.name, *encoder.parent_scales)}
        batch = encoder.encode_batch(tile, weights.dtype, weights.device)
        with torch.enable_grad():
            row_nll = ForwardPass(
                architecture, architecture.make_views(weights[None]), batch
            ).compute_row_nll()[0]
        (gradient,) = torch.autograd.grad(
            row_nll, weights, grad_row_nll[row_slice], create_graph=create_graph
        )
        total = total + gradient
    return total
