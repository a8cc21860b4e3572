"""Counts the work of differentiating a loss, with autograd or with `torch.func` transforms."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..results import BACKWARD_COST, Work


def is_transformed(tensor: Tensor) -> bool:
    """Return whether `tensor` is an argument or a result inside a `torch.func` transform."""
    return torch.func.debug_unwrap(tensor, recurse=False) is not tensor


def get_vmap_size(tensor: Tensor) -> int:
    """Return the product of the sizes of all `vmap` axes of `tensor`, which is 1 without any."""
    return torch.func.debug_unwrap(tensor).numel() // tensor.numel()


def is_vmapped(tensor: Tensor) -> bool:
    """Return whether `tensor` has a `vmap` axis, of any size."""
    return torch.func.debug_unwrap(tensor).ndim > tensor.ndim


@dataclass
class DerivativeCounter:
    """Charges `work` for each derivative pass through one loss on `row_count` rows."""

    work: Work
    row_count: int
    pass_count: int = 0

    def count_backward_pass(self, gradient: Tensor | None) -> None:
        """Charge the backward pass of `gradient`, which is None if undefined. A tensor hook."""
        row_count = self.row_count * (1 if gradient is None else get_vmap_size(gradient))
        if self.pass_count:  # A Hessian-vector product also differentiates the backward pass.
            self.work.curvature_rows += 2 * BACKWARD_COST * row_count
        else:
            self.work.backward_rows += row_count
        self.pass_count += 1

    def count_tangent_pass(self, tangent: Tensor) -> None:
        """Charge the forward-mode pass of `tangent`, which costs as much as a backward pass."""
        self.work.curvature_rows += BACKWARD_COST * self.row_count * get_vmap_size(tangent)

    def attach_to(self, weights: Tensor) -> Tensor:
        """Return a copy of `weights` that counts passes inside transforms, where hooks fail."""
        return _CountingIdentity.apply(weights, self, False)


class _CountingIdentity(torch.autograd.Function):
    """The identity of the weights, or of their gradient, that reports to a `DerivativeCounter`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, counter: DerivativeCounter, is_gradient: bool) -> Tensor:
        return tensor.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.counter, ctx.is_gradient = inputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        if not ctx.is_gradient:  # Otherwise the same pass continues to the weights.
            ctx.counter.count_backward_pass(gradients[0])
        return _CountingIdentity.apply(gradients[0], ctx.counter, True), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        ctx.counter.count_tangent_pass(tangents[0])
        return tangents[0]
