"""The data of a fit: encoding, shuffling and the holdout split."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Batch
from ..data.columns import Columns
from ..model.encoding import NodeEncoder

_HOLDOUT_EPOCH = -1  # No training epoch uses this shuffle.


class EncodedRows(NamedTuple):
    """One node's rows as a batch, with the offsets that convert their losses to NLLs."""

    batch: Batch
    nll_offsets: float | np.ndarray

    @classmethod
    def from_columns(
        cls, encoder: NodeEncoder, columns: Columns, dtype: torch.dtype, device: torch.device
    ) -> EncodedRows:
        """Encode all rows of `columns` with `encoder`."""
        offsets = encoder.outcome.compute_nll_offsets(columns[encoder.name])
        return cls(encoder.encode_batch(columns, dtype, device), offsets)

    @property
    def mean_offset(self) -> float:
        """The mean NLL minus the mean loss of these rows."""
        offsets = self.nll_offsets
        return offsets if isinstance(offsets, float) else float(offsets.mean())

    def take_rows(self, index: Tensor) -> EncodedRows:
        """Return a copy of the rows at `index`."""
        offsets = self.nll_offsets
        if isinstance(offsets, np.ndarray):
            offsets = offsets[index.cpu().numpy()]
        return EncodedRows(self.batch.take(index), offsets)


class EncodedSplit(NamedTuple):
    """One node's training and validation rows for one stage."""

    train: EncodedRows
    val: EncodedRows | None


class FitData:
    """The validated training and validation columns of all nodes, and the fit's seed."""

    def __init__(
        self, train: Columns, val: Columns | None, seed: int, device: torch.device
    ) -> None:
        self.train = train
        self.val = val
        self.device = device
        self._seed = seed
        self._cached_order: tuple[tuple[int, int], Tensor] | None = None

    def derive_seed(self, key: int) -> int:
        """Return a seed that depends only on the fit's seed and `key`."""
        return (self._seed * 1_000_003 + key) % 2**32

    def get_row_order(self, row_count: int, epoch: int) -> Tensor:
        """Return the permutation of the rows for `epoch`.

        All nodes share it, so that no node affects another's batches.
        """
        if self._cached_order is None or self._cached_order[0] != (row_count, epoch):
            generator = torch.Generator().manual_seed(self.derive_seed(epoch))
            order = torch.randperm(row_count, generator=generator).to(self.device)
            self._cached_order = (row_count, epoch), order
        return self._cached_order[1]

    def encode_split(self, encoder: NodeEncoder, dtype: torch.dtype) -> EncodedSplit:
        """Return one node's training and validation rows, encoded by `encoder` in `dtype`."""
        train = EncodedRows.from_columns(encoder, self.train, dtype, self.device)
        if self.val is None:
            return EncodedSplit(train, None)
        return EncodedSplit(train, EncodedRows.from_columns(encoder, self.val, dtype, self.device))

    def replace_main_effects(self, split: EncodedSplit, encoder: NodeEncoder) -> EncodedSplit:
        """Return `split`, a result of `encode_split`, with the main effects of `encoder`."""
        train, val = split
        train = train._replace(batch=encoder.replace_main_effects(train.batch, self.train))
        if val and self.val:
            val = val._replace(batch=encoder.replace_main_effects(val.batch, self.val))
        return EncodedSplit(train, val)

    def select_columns(
        self, names: Iterable[str], holdout_count: int
    ) -> tuple[Columns, Columns | None]:
        """Return the training and validation columns `names`, split as by `split_holdout`."""
        if not holdout_count:
            return self.train, self.val
        train = {name: self.train[name] for name in names}
        row_count = len(next(iter(train.values())))
        order = self.get_row_order(row_count, _HOLDOUT_EPOCH).cpu().numpy()
        return (
            {name: values[order[holdout_count:]] for name, values in train.items()},
            {name: values[order[:holdout_count]] for name, values in train.items()},
        )

    def split_holdout(self, rows: EncodedRows, holdout_count: int) -> EncodedSplit:
        """Split `rows` at random into training rows and `holdout_count` validation rows."""
        order = self.get_row_order(rows.batch.rows, _HOLDOUT_EPOCH)
        return EncodedSplit(
            train=rows.take_rows(order[holdout_count:]), val=rows.take_rows(order[:holdout_count])
        )
