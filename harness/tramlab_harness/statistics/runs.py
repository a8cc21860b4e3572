"""Statistics of one run, and of the runs of one recipe. A miss is infinite in a median."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from ..storage.schema import Run, RunStatus, Trace

_BOOTSTRAP_SAMPLES = 2000  # Enough for stable ends of a 95% interval.
_MISS_PENALTY = 2  # In budgets, so that any miss is worse than the slowest hit.
_MAX_LOG_GAP_PENALTY = 8  # Also the penalty of a failed run.


def group_by[V, K: Hashable](items: Iterable[V], key: Callable[[V], K]) -> dict[K, list[V]]:
    """Group `items` by `key`, keeping the order of both the keys and the items."""
    groups: dict[K, list[V]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def to_finite_or_none(value: float) -> float | None:
    """Return `value` as a float, or None if it is infinite or NaN."""
    return float(value) if np.isfinite(value) else None


def compute_geometric_mean(values: Sequence[float]) -> float:
    """Return the geometric mean of the positive `values`."""
    return float(np.exp(np.mean(np.log(values))))


def compute_median(values: Iterable[float | None]) -> float | None:
    """Return the median of the `values` that are not None, or None if there is none."""
    present = [value for value in values if value is not None]
    return float(np.median(present)) if present else None


def compute_median_cost(costs: Iterable[float | None]) -> float | None:
    """Return the median of `costs`, in which None is a miss. It is None unless most are hits."""
    return to_finite_or_none(np.median([np.inf if cost is None else cost for cost in costs]))


class MedianCost(NamedTuple):
    """A median cost to a target, and its 95% percentile bootstrap interval. None is infinite."""

    median: float | None
    low: float | None
    high: float | None

    @classmethod
    def from_costs(cls, costs: Sequence[float | None]) -> MedianCost:
        """Bootstrap the median of `costs`, in which None is a miss."""
        values = np.array([np.inf if cost is None else cost for cost in costs], float)
        samples = np.random.default_rng(0).choice(values, (_BOOTSTRAP_SAMPLES, len(values)))
        ends = np.quantile(np.median(samples, axis=1), (0.025, 0.975), method="inverted_cdf")
        return cls(compute_median_cost(costs), *map(to_finite_or_none, ends))


def find_usual_last_node(runs: Iterable[Run]) -> str | None:
    """Return the most frequent `last_node` of `runs`."""
    counts = Counter(run.last_node for run in runs if run.last_node)
    return counts.most_common(1)[0][0] if counts else None


def compute_tuning_objective(runs: Iterable[Run]) -> float:
    """Return the mean log cost of `runs` to the practical target, which tuning minimizes.

    TPE ignores failed trials, so a miss gets a finite penalty that grows with its final gap.
    """
    return fmean(map(_compute_log_cost, runs))


def _compute_log_cost(run: Run) -> float:
    if run.hit:
        return math.log(run.cost)
    log_gap = math.inf
    if run.status is RunStatus.MISS and run.final_gap is not None:
        log_gap = math.log(max(run.final_gap / run.practical, 1))
    return math.log(_MISS_PENALTY * run.budget) + min(log_gap, _MAX_LOG_GAP_PENALTY)


def find_settling_index(gaps: np.ndarray, target: float) -> int | None:
    """Return the first index from which all `gaps` are within `target`, or None."""
    outside = np.flatnonzero(~(gaps <= target))  # NaN counts as outside.
    index = int(outside[-1]) + 1 if len(outside) else 0
    return index if index < len(gaps) else None


def evaluate_targets(run: Run, trace: Trace) -> Run:
    """Return the finished `run` with its status and its costs to both targets, from `trace`."""
    gaps = trace.gaps.sum(1, dtype=np.float64)
    costs = trace.get_costs(run.metric)

    def find_hit_index(target: float) -> int | None:
        index = find_settling_index(gaps, target)
        return None if index is None or costs[index] > run.budget else index

    def get_time(index: int | None) -> float | None:
        return None if index is None else float(trace.times[index])

    def get_work(index: int | None) -> int | None:
        return None if index is None or trace.work is None else int(trace.work[index])

    practical_index, tight_index = find_hit_index(run.practical), find_hit_index(run.tight)
    # The last node has the largest gap just before the hit, or at the end of a miss.
    last_node_gaps = trace.gaps[-1 if practical_index is None else max(practical_index - 1, 0)]
    run = replace(
        run,
        time_to_practical_s=get_time(practical_index),
        time_to_tight_s=get_time(tight_index),
        work_to_practical=get_work(practical_index),
        work_to_tight=get_work(tight_index),
        first_touch_s=get_time(min(np.flatnonzero(gaps <= run.practical).tolist(), default=None)),
        last_node=run.nodes[int(last_node_gaps.argmax())].name,
    )
    if practical_index is None:
        reason = _explain_miss(run, gaps[-1], trace.times[-1])
        return replace(run, status=RunStatus.MISS, reason=reason, steps_to_practical=None)
    steps = int(trace.steps[practical_index].sum())
    return replace(run, status=RunStatus.HIT, reason="", steps_to_practical=steps)


def _explain_miss(run: Run, final_gap: float, end_s: float) -> str:
    if final_gap <= run.practical:
        return "reached the target only after its budget"
    ending = f"ended {final_gap:.3g} above the reference, against a target of {run.practical:g}"
    if run.first_touch_s is not None:
        return f"touched the target, but {ending}"
    if end_s >= run.budget_s:
        return f"ran out of its {run.budget_s:g} s and {ending}"
    if run.budget_work and (run.total_work or 0) >= run.budget_work:
        return f"ran out of its budget of work and {ending}"
    return ending
