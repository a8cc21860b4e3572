"""The Gauss-Newton curvature of a batch: dense, matrix-free or Kronecker-factored."""

import math
from collections.abc import Iterator
from itertools import batched, chain, islice
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.likelihood import ForwardPass
from ..model.networks import LayerGradient
from ..results import BACKWARD_COST, Work


class LayerCurvature(NamedTuple):
    """A layer's block of `sqrt(H) J`, for the head's Hessian `H` and its inputs' Jacobian `J`.

    For each row and head input, the block is the outer product of `output_gradients` and `inputs`.
    """

    inputs: Tensor  # (node_count, input_count, row_count); the last input is 1 if `biased`.
    output_gradients: Tensor  # (node_count, output_count, head_input_count, row_count)
    biased: bool


class Curvature:
    """The Gauss-Newton matrix `J' H J`, averaged over a batch (Schraudolph 2002).

    It is positive semidefinite, since heads are convex. Each method charges `work` for its
    multiplications, where a forward pass has one per weight and row. `layers` holds each layer's
    inputs and output gradients. Get an instance from `Problem.curvature`.

    Parameters
    ----------
    forward
        The forward pass on the batch, with per-row derivatives.
    work
        The counters to which the computations are charged.
    """

    def __init__(self, forward: ForwardPass, work: Work) -> None:
        node_count, self._head_input_count, self.rows = forward.head_inputs.shape
        self._work = work
        ones = forward.head_inputs.new_ones(node_count, 1, self.rows)
        self.layers: list[LayerCurvature] = []
        self._sizes: list[int] = []  # Of each layer's weight and bias, in order.
        for layer, inputs, gradients in _iter_root_gradients(forward, ones):
            biased = layer.bias is not None
            input_blocks = [] if inputs is None else [inputs]
            if biased:
                input_blocks.append(ones)
            if input_blocks:
                self.layers.append(LayerCurvature(torch.cat(input_blocks, 1), gradients, biased))
                _, output_count, input_count = layer.weight.shape
                self._sizes += [output_count * input_count, output_count if biased else 0]
        self._size = sum(self._sizes)
        # One forward pass, and one sweep per head input.
        self._charge_work(passes=1 + self._head_input_count)

    def _charge_work(self, passes: float) -> None:
        """Count the cost of `passes` forward passes over the batch as curvature work."""
        self._work.curvature_rows += math.ceil(passes * self.rows)

    def to_matrices(self, flat: Tensor) -> list[Tensor]:
        """Reshape a flat vector to one matrix per layer, with the bias as the last column.

        Parameters
        ----------
        flat
            Weights or gradients, of shape (node_count, size).

        Returns
        -------
        A tensor of shape (node_count, output_count, input_count) for each layer.
        """
        matrices = []
        pairs = batched(flat.split_with_sizes(self._sizes, 1), 2, strict=True)
        for layer, pair in zip(self.layers, pairs):
            shape = (len(flat), layer.output_gradients.shape[1], -1)
            matrices.append(torch.cat([part.view(shape) for part in pair if part.shape[1]], 2))
        return matrices

    def to_flat(self, matrices: list[Tensor]) -> Tensor:
        """Flatten one matrix per layer. This is the inverse of `to_matrices`.

        Parameters
        ----------
        matrices
            A tensor of shape (node_count, output_count, input_count, ...) for each layer.

        Returns
        -------
        The flat vector, of shape (node_count, size, ...).
        """
        chunks: list[Tensor] = []
        for layer, matrix in zip(self.layers, matrices):
            if layer.biased:
                chunks += matrix.split_with_sizes((matrix.shape[2] - 1, 1), 2)
            else:
                chunks.append(matrix)
        return torch.cat([chunk.flatten(1, 2) for chunk in chunks], 1)

    def factors(self) -> list[tuple[Tensor, Tensor]]:
        """Compute the Kronecker factors of each layer (Martens and Grosse 2015).

        Returns
        -------
        A pair `(A, G)` for each layer, where `kron(G, A)` approximates its block. `A` has shape
        (node_count, input_count, input_count), and `G` (node_count, output_count, output_count).
        """
        multiplications = sum(
            inputs.shape[1] ** 2 + self._head_input_count * gradients.shape[1] ** 2
            for inputs, gradients, _ in self.layers
        )
        # A symmetric matrix needs only half.
        self._charge_work(passes=multiplications / 2 / self._size)
        return [
            (_compute_gram(inputs) / self.rows, _compute_gram(gradients.flatten(2)) / self.rows)
            for inputs, gradients, _ in self.layers
        ]

    def matrix(self) -> Tensor:
        """Compute the dense matrix.

        Returns
        -------
        The matrix, of shape (node_count, size, size).
        """
        self._charge_work(passes=self._head_input_count * (1 + self._size / 2))
        outer_products = [
            gradients[:, :, None] * inputs[:, None, :, None] for inputs, gradients, _ in self.layers
        ]
        return _compute_gram(self.to_flat(outer_products).flatten(2)) / self.rows

    def diagonal(self) -> Tensor:
        """Compute the diagonal without forming the matrix.

        Returns
        -------
        The diagonal, of shape (node_count, size).
        """
        self._charge_work(passes=1)
        squares = [
            torch.bmm(gradients.square().sum(2), inputs.square().mT)
            for inputs, gradients, _ in self.layers
        ]
        return self.to_flat(squares) / self.rows

    def times(self, vector: Tensor) -> Tensor:
        """Compute `matrix() @ vector` without forming the matrix.

        Parameters
        ----------
        vector
            One vector per node, of shape (node_count, size).

        Returns
        -------
        The product, of shape (node_count, size).
        """
        self._charge_work(passes=1 + BACKWARD_COST)
        projection = sum(
            (gradients * torch.bmm(matrix, inputs).unsqueeze(2)).sum(1, keepdim=True)
            for (inputs, gradients, _), matrix in zip(self.layers, self.to_matrices(vector))
        )
        products = [
            torch.bmm((gradients * projection).sum(2), inputs.mT)
            for inputs, gradients, _ in self.layers
        ]
        return self.to_flat(products) / self.rows


def _iter_root_gradients(forward: ForwardPass, ones: Tensor) -> Iterator[LayerGradient]:
    """Yield each layer with `sqrt(H)` backpropagated to its output.

    The shape is (node_count, output_count, head_input_count, row_count). Intercepts need a backward
    sweep per head input. The shift is a scalar per row, so the first sweep suffices for it.
    """
    head = forward.architecture.transform.head
    root = head.compute_curvature(forward.head_inputs).sqrt_()
    unit_vectors = torch.eye(root.shape[1]).to(root).unsqueeze(2)
    sweeps = [forward.backward(root * unit_vector, ones) for unit_vector in unit_vectors]
    intercept_count = forward.architecture.intercept_count
    intercept_sweeps = [chain.from_iterable(islice(sweep, intercept_count)) for sweep in sweeps]
    for per_input in zip(*intercept_sweeps):
        stacked = torch.stack([layer_gradient.grad_output for layer_gradient in per_input], 2)
        yield per_input[0]._replace(grad_output=stacked)
    shift_root = (root * head.get_shift_signs(root)).unsqueeze(1)
    for layer_gradient in chain.from_iterable(sweeps[0]):
        yield layer_gradient._replace(
            grad_output=layer_gradient.grad_output.unsqueeze(2) * shift_root
        )


def _compute_gram(matrices: Tensor) -> Tensor:
    """Return `matrices @ matrices.mT`, batched over nodes."""
    return torch.bmm(matrices, matrices.mT)
