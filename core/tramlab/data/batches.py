"""Encoded rows, stored feature-major so that operations run along long contiguous axes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import NamedTuple

import torch
from torch import Tensor

from . import memory
from .memory import allocate_tensor


class Batch(NamedTuple):
    """Encoded rows for a stack of nodes. Every tensor has nodes first and rows last.

    Attributes
    ----------
    basis
        The transform's basis at the outcomes, of shape (node_count, ..., row_count).
    inputs
        For each network, its inputs of shape (node_count, feature_count, row_count), or None if it
        has no parents.
    main_effects
        The fixed part of each row's shift, of shape (node_count, 1, row_count), or None. If a node
        has effects on the logits of its levels, the fixed part of `theta` follows on axis 1.
    """

    basis: Tensor
    inputs: tuple[Tensor | None, ...]
    main_effects: Tensor | None = None

    @property
    def rows(self) -> int:
        """The number of rows."""
        return self.basis.shape[-1]

    def map(self, change: Callable[[Tensor], Tensor]) -> Batch:
        """Apply a function to every tensor of the batch.

        Parameters
        ----------
        change
            Maps a tensor to its replacement.

        Returns
        -------
        A batch of the replacements.
        """
        inputs = tuple(None if tensor is None else change(tensor) for tensor in self.inputs)
        main_effects = None if self.main_effects is None else change(self.main_effects)
        return Batch(change(self.basis), inputs, main_effects)

    def take(self, index: Tensor) -> Batch:
        """Copy the selected rows.

        Parameters
        ----------
        index
            The row indices, of shape (selected_count,).

        Returns
        -------
        The rows, in the order of `index`.
        """
        return self.map(partial(take_rows, index))

    def split(self, size: int) -> list[Batch]:
        """Split the rows into as few batches as possible, of nearly equal size.

        Parameters
        ----------
        size
            The maximum number of rows per batch.

        Returns
        -------
        The batches, which share this batch's memory.
        """
        if size >= self.rows:
            return [self]
        sizes = _compute_batch_sizes(self.rows, size)
        bases = self.basis.split_with_sizes(sizes, -1)
        *inputs, main_effects = (
            repeat(None) if tensor is None else tensor.split_with_sizes(sizes, -1)
            for tensor in (*self.inputs, self.main_effects)
        )
        return list(map(Batch, bases, zip(*inputs), main_effects))


class BatchShuffler:
    """Produces minibatches of `data` in a given row order."""

    def __init__(self, data: Batch) -> None:
        self.data = data
        tensors = (data.basis, *data.inputs, data.main_effects)
        byte_count = sum(tensor.nbytes for tensor in tensors if tensor is not None)
        # Gathering along a feature-major axis larger than the cache misses on every element. A
        # row-major copy misses once per row.
        exceeds_cache = data.basis.is_cpu and byte_count > memory.CACHE_BYTES
        self._row_major = data.map(_to_row_major) if exceeds_cache else None

    def iter_batches(self, order: Tensor, batch_size: int) -> Iterator[Batch]:
        """Yield the rows in `order`, in nearly equal batches of at most `batch_size` rows."""
        if self._row_major is None:
            yield from self.data.take(order).split(batch_size)
            return
        for index in order.split_with_sizes(_compute_batch_sizes(len(order), batch_size)):
            yield self._row_major.map(partial(_take_from_row_major, index))


def stack_batches(members: Sequence[Batch], widths: Sequence[int], theta_size: int) -> Batch:
    """Stack single-node batches, with zero padding.

    Each network's inputs are padded to its entry of `widths`, and a fixed `theta` to `theta_size`.
    """
    if len(members) == 1:
        return members[0]
    inputs_by_network = zip(*(member.inputs for member in members))
    inputs = tuple(map(_stack_padded, inputs_by_network, widths))
    effects = [member.main_effects for member in members]
    has_theta = any(tensor is not None and tensor.shape[1] > 1 for tensor in effects)
    main_effects = _stack_padded(effects, width=1 + theta_size if has_theta else 1)
    first_basis = members[0].basis
    basis = allocate_tensor(
        (len(members), *first_basis.shape[1:]), first_basis.dtype, first_basis.device
    )
    return Batch(torch.cat([member.basis for member in members], out=basis), inputs, main_effects)


def _stack_padded(tensors: Sequence[Tensor | None], width: int) -> Tensor | None:
    """Stack one tensor of each of several nodes, zero-padded to `width`. None if all are None."""
    stacked = None
    for node_index, tensor in enumerate(tensors):
        if tensor is None:
            continue
        if stacked is None:
            shape = (len(tensors), width, tensor.shape[2])
            stacked = allocate_tensor(shape, tensor.dtype, tensor.device).zero_()
        stacked[node_index, : tensor.shape[1]] = tensor[0]
    return stacked


def _compute_batch_sizes(row_count: int, max_size: int) -> list[int]:
    """Return the fewest nearly equal sizes of at most `max_size` that sum to `row_count`."""
    batch_count = -(-row_count // max_size)
    base_size, remainder = divmod(row_count, batch_count)
    return [base_size + 1] * remainder + [base_size] * (batch_count - remainder)


def take_rows(index: Tensor, tensor: Tensor) -> Tensor:
    """Return a copy of `tensor` at `index` along its last axis, the row axis."""
    matrix = tensor.flatten(0, -2)  # index_select is fastest on a matrix.
    return matrix.index_select(1, index).view(*tensor.shape[:-1], -1)


def _to_row_major(tensor: Tensor) -> Tensor:
    """Return a contiguous copy of `tensor` with the row axis moved from last to first."""
    row_major = allocate_tensor((tensor.shape[-1], *tensor.shape[:-1]), tensor.dtype, tensor.device)
    row_major.flatten(1).copy_(tensor.flatten(0, -2).T)
    return row_major


def _take_from_row_major(index: Tensor, row_major: Tensor) -> Tensor:
    """Return the rows `index` of `row_major`, with the row axis moved back to last."""
    rows = row_major.index_select(0, index)
    return rows.flatten(1).T.contiguous().view(*rows.shape[1:], -1)
