"""The state of one node during a fit, and the history that is built from it."""

import math
from collections import deque
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..model.architecture import Architecture
from ..model.encoding import NodeEncoder
from ..model.node import Node, OptimumCertificate
from ..model.outcomes import Misspecification
from ..optim.problem import NodeInfo
from ..optim.recipes import MinibatchOptimizer, Optimizer
from ..results import Status, Work
from .fit_data import EncodedSplit, FitData

_EXTRA_ELEMENTS_PER_ROW = 8  # For level indices and temporaries, besides the basis and inputs.

type History = dict[str, Any]


class EpochRecord(NamedTuple):
    """One node's NLLs, learning rate and time after an epoch."""

    train: float
    val: float | None
    lr: float | None
    time: float  # Seconds since the start of the fit.


class _CachedSplit(NamedTuple):
    """All rows of a node in `dtype`, with the main effects of `encoder`."""

    dtype: torch.dtype
    encoder: NodeEncoder
    split: EncodedSplit


def _make_refit_stage(stage: Optimizer) -> Optimizer:
    """Return `stage` without its early stopping."""
    return replace(stage, freeze_patience=None, restore_best=False)


@dataclass(eq=False, kw_only=True)
class NodeFit:
    """A node's stages, working weights and counters. `node` is unchanged until the commit."""

    node: Node
    info: NodeInfo
    architecture: Architecture
    encoder: NodeEncoder
    misspecification: Misspecification | None
    weights: Tensor

    # The remaining stages, the current one first.
    stages: deque[Optimizer] = field(default_factory=deque)
    max_epochs: float = math.inf  # Over all stages.

    status: Status = Status.RUNNING
    nll: float = math.nan
    certificate: OptimumCertificate | None = None
    steps: int = 0
    seconds: float = 0.0
    finished_s: float = 0.0
    work: Work = field(default_factory=Work)
    epoch_records: list[EpochRecord] = field(default_factory=list)

    refit_epochs: int | None = None  # Of the last stage, once the stages repeat on all rows.

    _planned_stages: tuple[Optimizer, ...] = ()
    _initial_state: tuple[Tensor, NodeEncoder] | None = None
    _cached_split: _CachedSplit | None = None  # Reused by a later stage.

    def set_stages(self, stages: tuple[Optimizer, ...]) -> None:
        """Set the `stages` of the fit, before the first one starts."""
        self.stages, self._planned_stages = deque(stages), stages
        self._initial_state = self.weights, self.encoder

    def should_refit(self) -> bool:
        """Return whether the current, last stage is to be followed by a refit on all rows."""
        stage = self.stages[0]
        return stage.refit and self.count_holdout_rows(stage) > 0 and self.max_epochs == math.inf

    def start_refit(self, epoch_count: int) -> None:
        """Reset the node, and repeat its stages on all rows, the last for `epoch_count` epochs."""
        assert self._initial_state is not None
        self.weights, self.encoder = self._initial_state
        *earlier, last = self._planned_stages
        self.stages = deque([*earlier, _make_refit_stage(last)] if epoch_count else earlier)
        self.refit_epochs = epoch_count

    @property
    def epoch_limit(self) -> float:
        """The epoch count at which the current stage of a refit ends, or else infinity."""
        return self.refit_epochs if self.refit_epochs and len(self.stages) == 1 else math.inf

    @property
    def memory_bytes(self) -> int:
        """The approximate size of the encoded rows, as charged to the memory budget.

        The shuffled copy of a sole minibatch stage is not charged. Its steps are many and small, so
        waiting for memory, and the resulting narrower stack, would double its time.
        """
        architecture = self.architecture
        elements_per_row = (
            sum(architecture.feature_counts)
            + architecture.transform.basis_size
            + (self.info.level_count if self.info.has_logit_effects else 0)
            + _EXTRA_ELEMENTS_PER_ROW
        )
        last_stage = self.stages[-1]
        copy_count = 1 + (self.count_holdout_rows(last_stage) > 0)
        if len(self.stages) > 1:
            copy_count += 1 + isinstance(last_stage, MinibatchOptimizer)
        return (
            copy_count
            * elements_per_row
            * self.info.rows
            * max(stage.dtype.itemsize for stage in self.stages)
        )

    @property
    def is_out_of_epochs(self) -> bool:
        """Whether the node has run all the epochs that the call of `fit` allows."""
        return len(self.epoch_records) >= self.max_epochs

    def get_split(self, data: FitData) -> EncodedSplit:
        """Return the encoded training and validation rows of `data` for the current stage."""
        stage = self.stages[0]
        cached = self._cached_split
        if cached is None or cached.dtype != stage.dtype:
            split = data.encode_split(self.encoder, stage.dtype)
        elif cached.encoder is self.encoder:
            split = cached.split
        else:
            split = data.replace_main_effects(cached.split, self.encoder)
        is_reused = len(self.stages) > 1 or self.should_refit()
        self._cached_split = _CachedSplit(stage.dtype, self.encoder, split) if is_reused else None
        holdout_count = self.count_holdout_rows(stage)
        return data.split_holdout(split.train, holdout_count) if holdout_count else split

    def count_holdout_rows(self, stage: Optimizer) -> int:
        """Return the number of training rows that `stage` holds out for validation."""
        if self.info.has_validation or not stage.holdout or self.refit_epochs is not None:
            return 0
        return min(max(1, round(stage.holdout * self.info.rows)), self.info.rows - 1)

    def mark_finished(self, status: Status, nll: float) -> None:
        """Record the final `status` and `nll`, and discard the remaining stages."""
        self.status, self.nll = status, nll
        self.stages.clear()
        self._cached_split = None

    def commit_to_node(self) -> None:
        """Copy the fitted weights, the encoder and the certificate to the node."""
        self.node.weights.copy_(self.weights)
        self.node.set_encoder(self.encoder)
        self.node.certificate = self.certificate


def build_history(fits: list[NodeFit]) -> History:
    """Return `flow.history` for `fits`, with a dict by node for each epoch.

    A node that has finished keeps its last NLLs, and has a learning rate of 0.
    """
    epoch_count = max((len(fit.epoch_records) for fit in fits), default=0)
    train: list[dict[str, float]] = [{} for _ in range(epoch_count)]
    val: list[dict[str, float]] = [{} for _ in range(epoch_count)]
    rates: list[dict[str, float]] = [{} for _ in range(epoch_count)]
    times = [0.0] * epoch_count
    for fit in (fit for fit in fits if fit.epoch_records):
        name = fit.info.name
        last = fit.epoch_records[-1]
        padding = last._replace(lr=None if last.lr is None else 0.0)
        for index, epoch in enumerate(
            fit.epoch_records + [padding] * (epoch_count - len(fit.epoch_records))
        ):
            train[index][name] = epoch.train
            if epoch.val is not None:
                val[index][name] = epoch.val
            if epoch.lr is not None:
                rates[index][name] = epoch.lr
            times[index] = max(times[index], epoch.time)
    stopped_early = (fit for fit in fits if fit.status not in (Status.MAX_EPOCHS, Status.STOPPED))
    return {
        "train": train,
        "val": val,
        "lr": rates,
        "time": list(accumulate(times, max)),
        "frozen": {fit.info.name: len(fit.epoch_records) for fit in stopped_early},
    }
