"""Wall-clock timing in a process that has warmed up."""

import gc
from collections.abc import Callable
from statistics import median
from time import perf_counter

import numpy as np
import torch

from tramlab import CausalFlowDAG

_MIN_CALLS, _MAX_CALLS = 2, 200  # More calls no longer improve a median.


def preload_torch_optimizers() -> None:
    """Create a torch optimizer: the first one imports `torch._dynamo`, which must not be timed."""
    torch.optim.SGD([torch.zeros(1)])


def call_timed[T](function: Callable[[], T]) -> tuple[T, float]:
    """Call `function`, and return its result and its seconds, including any queued GPU work."""
    start_time = perf_counter()
    result = function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, perf_counter() - start_time


def time_once(function: Callable[[], object]) -> float:
    """Return the seconds of one call of `function`."""
    return call_timed(function)[1]


def time_median(function: Callable[[], object], budget_s: float = 0.5) -> float:
    """Return the median seconds of as many calls of `function` as fit in `budget_s`.

    The first call is a warm-up, unless it exceeds twice the budget: then it is the only one.
    """
    gc.collect()
    first_s = time_once(function)
    if first_s > _MIN_CALLS * budget_s:
        return first_s
    call_count = min(_MAX_CALLS, max(_MIN_CALLS, int(budget_s / first_s)))
    return median(time_once(function) for _ in range(call_count))


def compute_epoch_time(flow: CausalFlowDAG) -> float:
    """Return the median seconds per epoch in the history of `flow`, with validation, not set-up."""
    return float(np.median(np.diff(flow.history["time"])))
