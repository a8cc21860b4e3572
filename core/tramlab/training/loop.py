"""The training loop, which groups nodes into stacks and runs their epochs round-robin."""

from collections import deque
from collections.abc import Callable, Hashable
from time import perf_counter

import torch
from torch import Tensor

from ..data.memory import get_tile_size
from ..model.main_effects import MainEffects
from ..optim.adapter import FusionError
from ..optim.recipes import MinibatchOptimizer
from ..results import Status
from ..spec import MAX_NODES
from .fit_data import FitData
from .monitoring import UpdateMetrics
from .node_fit import NodeFit
from .stack import StackRunner, start_stack

# Nodes are queued while the running ones hold this many bytes of encoded rows.
MEMORY_BUDGET_BYTES = 1200 << 20

# A full-batch step on a classical node is cheap, so it runs this many per turn instead of waiting
# for a network's epoch after each.
_CLASSICAL_EPOCHS_PER_TURN = 5

type Callback = Callable[[Training], bool | None]

_WEIGHT_BUFFER_COUNT = 4  # The weights, their gradient and two optimizer buffers.


class Training:
    """A fit in progress. A callback receives it after every update, and returns True to stop.

    `CausalFlowDAG.fit` constructs it.

    Parameters
    ----------
    fits
        The state and planned stages of each node.
    rows
        The validated training and validation columns.
    entered
        The value of `time.perf_counter` at the start of the fit.
    callback
        Called with this object after every update.
    """

    def __init__(
        self, fits: list[NodeFit], rows: FitData, entered: float, callback: Callback | None
    ) -> None:
        self._fits = fits
        self._data = rows
        self._start_time = entered
        self._callback = callback
        self._has_networks = not all(fit.info.classical for fit in fits)
        self._is_stopped = False
        self._waiting = deque(fits)  # Queued until memory is available.
        self._reserved_bytes: dict[NodeFit, int] = {}
        self._ready: list[NodeFit] = []  # These start a stage in the next round.
        self._stacks: list[StackRunner] = []
        self._active_stack: StackRunner | None = None
        self._completed_work = 0  # Of finished stages.

    @property
    def seconds(self) -> float:
        """The wall-clock time since the start of the fit."""
        return perf_counter() - self._start_time

    def weights(self) -> dict[str, Tensor]:
        """Return the weights that each node would have if the fit ended now.

        Returns
        -------
        A tensor of shape (size,) for each node.
        """
        weights = {fit.info.name: fit.weights for fit in self._fits}
        for stack in self._stacks:
            weights.update(zip((fit.info.name for fit in stack.fits), stack.get_result_weights()))
        return weights

    def main_effects(self) -> dict[str, MainEffects]:
        """Return the main effects that belong to the result of `weights`.

        Returns
        -------
        For each node that has main effects, each network parent's `knots` and `values`.
        """
        effects = {fit.info.name: fit.encoder.main_effects for fit in self._fits}
        return {name: by_parent for name, by_parent in effects.items() if by_parent}

    def stepper_seconds(self) -> list[float]:
        """Return the time spent in each stepper's `result` during the last call of `weights`.

        Returns
        -------
        The seconds for each running stack.
        """
        return [stack.result_seconds for stack in self._stacks]

    def steps(self) -> dict[str, int]:
        """Count the updates so far.

        Returns
        -------
        The number of updates by node, over all stages.
        """
        running = {fit: stack.step_count for stack in self._stacks for fit in stack.fits}
        return {fit.info.name: fit.steps + running.get(fit, 0) for fit in self._fits}

    def work(self) -> int:
        """Count the work so far.

        Returns
        -------
        The sum of `Work.total` over all nodes.
        """
        work = self._completed_work
        for stack in self._stacks:
            work += stack.work
        return work

    def readings(self) -> dict[str, UpdateMetrics]:
        """Measure the latest update. Call this after every update, or not at all.

        It costs two passes over the batch, which are not counted as work.

        Returns
        -------
        The `loss`, `gradient_norm`, `update_norm` and `lr` of each node that was just updated.
        """
        return self._active_stack.measure_update() if self._active_stack else {}

    def run(self) -> None:
        """Run the loop until every node has finished."""
        while self._waiting or self._reserved_bytes:
            self._admit_waiting()
            new_stacks = _group_into_stacks(self._ready, self._data.device)
            self._ready = []
            for stack in list(self._stacks):
                self._run_turn(stack, turn_start=self.seconds)
            for fits in new_stacks:
                turn_start = self.seconds
                self._stacks.append(start_stack(fits, self._data))
                self._run_turn(self._stacks[-1], turn_start)

    def _admit_waiting(self) -> None:
        """Start queued nodes while the memory budget allows, and one if none is running."""
        if not self._waiting:
            return
        free_bytes = MEMORY_BUDGET_BYTES - sum(self._reserved_bytes.values())
        while self._waiting and (
            not self._reserved_bytes or self._waiting[0].memory_bytes <= free_bytes
        ):
            fit = self._waiting.popleft()
            self._reserved_bytes[fit] = fit.memory_bytes
            free_bytes -= self._reserved_bytes[fit]
            self._ready.append(fit)

    def _run_turn(self, stack: StackRunner, turn_start: float) -> None:
        """Run a turn of `stack`, charge the time since `turn_start`, and requeue exiting nodes."""
        self._active_stack = stack
        fits = stack.fits
        is_cheap = self._has_networks and stack.optimizer.exact and fits[0].info.classical
        after_update = None if self._callback is None else self._invoke_callback
        finished: list[NodeFit] = []
        for _ in range(_CLASSICAL_EPOCHS_PER_TURN if is_cheap else 1):
            try:
                if self._is_stopped:
                    finished += stack.stop_all()
                else:
                    finished += stack.run_epoch(after_update, lambda: self.seconds)
            except FusionError:
                finished += stack.restart_unfused()
            if not stack.fits:
                self._stacks.remove(stack)
                break
        self._active_stack = None
        now = self.seconds
        for fit in fits:
            fit.seconds += (now - turn_start) / len(fits)
            fit.finished_s = now
        if finished:
            self._completed_work = sum(fit.work.total for fit in self._fits)
        for fit in finished:
            if fit.status is Status.RUNNING:
                self._ready.append(fit)
            else:
                del self._reserved_bytes[fit]

    def _invoke_callback(self) -> bool:
        """Call the callback unless it has already stopped the fit, and return whether it has."""
        assert self._callback is not None
        self._is_stopped = self._is_stopped or bool(self._callback(self))
        return self._is_stopped


def _group_into_stacks(fits: list[NodeFit], device: torch.device) -> list[list[NodeFit]]:
    """Group `fits` that are about to start a stage into the stacks that will run it."""
    fits_by_key: dict[Hashable, list[NodeFit]] = {}
    for fit in fits:
        fits_by_key.setdefault(_get_stack_key(fit), []).append(fit)
    stacks = []
    for members in fits_by_key.values():
        stack_count = (
            -(-len(members) // _get_max_stack_size(members[0], device)) if len(members) > 1 else 1
        )
        stacks += [members[index::stack_count] for index in range(stack_count)]
    return stacks


def _get_stack_key(fit: NodeFit) -> Hashable:
    """Return a key that is equal for fits whose next stages can share a stack."""
    stage = fit.stages[0]
    if not (stage.fusable and getattr(stage, "fuse", True)):
        return fit
    is_first_stage = not fit.epoch_records
    return repr(stage), fit.architecture.stack_key, is_first_stage


def _get_max_stack_size(fit: NodeFit, device: torch.device) -> int:
    """Return the maximum number of nodes like `fit` per stack on `device`.

    Fusion saves per-operation overhead, but is slower once a step's tensors exceed the cache.
    """
    stage = fit.stages[0]
    if not isinstance(stage, MinibatchOptimizer) or stage.fuse != "auto":
        return MAX_NODES
    batch_elements = min(stage.batch_size, fit.info.rows) * fit.architecture.footprint
    weight_elements = _WEIGHT_BUFFER_COUNT * fit.architecture.size
    return max(1, get_tile_size(device) // (batch_elements + weight_elements))
