"""The suite `sizes`: each call from small to large, beside tramdag's, and each optimizer."""

import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from tramlab import CausalFlowDAG, FitWarning, plugins

from ...system import limit_threads
from .peer_models import fit_tramdag
from .problems import make_chain_dag
from .timing import preload_torch_optimizers, time_median

_SMALL_ROW_COUNT, _MEDIUM_ROW_COUNT, _LARGE_ROW_COUNT = 200, 20_000, 1_000_000
# A count of values is the row count times the node count.
_VALUES_PER_FIT, _MAX_EPOCHS = 100_000, 30  # These limit tramdag's fits to seconds.
_MAX_PEER_SAMPLE_VALUES = 150_000  # Beyond this, its bisection takes minutes.
_MAX_AUTO_VALUES = 3_000_000  # The suite `scaling` times larger fits.
# They need arguments, or support no continuous node.
_SKIPPED_RECIPES = ("mix", "handoff", "multinomial")

_time_call = partial(time_median, budget_s=0.1)


@dataclass(frozen=True)
class SizeCase:
    """The arguments of one chain DAG, and the thread count to time it with."""

    row_count: int
    edge: str = "ci"
    node_count: int = 3
    level_count: int = 0
    transform: str = "bernstein"
    thread_count: int = 1

    def __str__(self) -> str:
        outcome = f"{self.level_count} levels" if self.level_count else self.transform
        threads = ", two threads" if self.thread_count > 1 else ""
        return f"{self.node_count} nodes, {self.row_count:,} rows, {self.edge}, {outcome}{threads}"


@dataclass
class CallTiming:
    """A row of the suite `sizes`. `ratio` is tramdag's time over tramlab's, if that was timed."""

    work: str
    own_s: float
    tramdag_s: float | None = None
    ratio: float | None = field(init=False)

    def __post_init__(self) -> None:
        self.ratio = None if self.tramdag_s is None else self.tramdag_s / self.own_s


def measure_sizes() -> Iterator[CallTiming]:
    """Yield the time of each call in each case, and then that of each optimizer."""
    preload_torch_optimizers()
    # With 50 levels, 200 rows are separable.
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        for case in _list_cases():
            with limit_threads(case.thread_count):
                yield from _measure_calls(case)
        with limit_threads(1):
            yield from _measure_optimizers(_SMALL_ROW_COUNT)
            yield from _measure_optimizers(_MEDIUM_ROW_COUNT)


def _list_cases() -> Iterator[SizeCase]:
    """Yield cases that vary the row count, levels, transform, node count and thread count."""
    small, medium, large = _SMALL_ROW_COUNT, _MEDIUM_ROW_COUNT, _LARGE_ROW_COUNT
    yield from map(SizeCase, (small, medium, large))
    for row_count, level_count in product((small, medium, large), (2, 50)):
        yield SizeCase(row_count, "ls", level_count=level_count)
    for row_count, transform in product((small, medium), ("spline", "affine")):
        yield SizeCase(row_count, transform=transform)
    for row_count, edge in product((small, medium), ("ci", "cs")):
        yield SizeCase(row_count, edge, level_count=50)
    for node_count, row_count in ((64, small), (64, medium), (500, small)):
        yield SizeCase(row_count, node_count=node_count, level_count=2)
    for edge in ("ci", "cs"):
        yield SizeCase(medium, edge, level_count=2, thread_count=2)


def _measure_calls(case: SizeCase) -> Iterator[CallTiming]:
    """Yield the times of an Adam fit, each query, saving with loading, and `auto` in `case`."""
    spec, data = make_chain_dag(
        case.node_count, case.row_count, case.edge, case.level_count, case.transform
    )
    value_count = case.row_count * case.node_count
    epochs = max(1, min(_MAX_EPOCHS, _VALUES_PER_FIT // value_count))

    def fit_flow() -> CausalFlowDAG:
        flow = CausalFlowDAG(spec)
        flow.fit(data, data, "adam", epochs=epochs)
        return flow

    flow, own_s = _time_with_result(fit_flow)
    peer_flow, peer_s = _time_with_result(partial(fit_tramdag, spec, data, data, epochs=epochs))
    yield CallTiming(f"build and fit, {epochs} epochs: {case}", own_s, peer_s)

    def time_query(name: str, *arguments: Any, with_peer: bool = True) -> CallTiming:
        own_s = _time_call(partial(getattr(flow, name), *arguments))
        peer_s = _time_call(partial(getattr(peer_flow, name), *arguments)) if with_peer else None
        return CallTiming(f"{name}: {case}", own_s, peer_s)

    yield time_query("log_prob", data)
    yield time_query("nll", data)
    yield time_query("sample", case.row_count, with_peer=value_count <= _MAX_PEER_SAMPLE_VALUES)
    yield time_query("abduct", data)
    if case.level_count:
        yield time_query("pmf", data, list(spec)[-1])
    yield CallTiming(f"save and load: {case}", _time_save_and_load(flow))
    if value_count <= _MAX_AUTO_VALUES:
        auto_s = _time_call(lambda: CausalFlowDAG(spec).fit(data))
        yield CallTiming(f"auto, to its end: {case}", auto_s)


def _time_with_result[T](function: Callable[[], T]) -> tuple[T, float]:
    """Return the result of the last call of `function`, and the median seconds of its calls."""
    last_result: list[T] = []

    def store_result() -> None:
        last_result[:] = [function()]

    time_s = _time_call(store_result)
    return last_result[0], time_s


def _time_save_and_load(flow: CausalFlowDAG) -> float:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model")
        return _time_call(partial(flow.save, path)) + _time_call(partial(CausalFlowDAG.load, path))


def _measure_optimizers(row_count: int) -> Iterator[CallTiming]:
    """Yield the time of five epochs of each registered optimizer on `row_count` rows."""
    for name in plugins().get_classes("optimizers"):
        if name in _SKIPPED_RECIPES:
            continue
        spec, data = make_chain_dag(3, row_count, "ls" if name == "irls" else "ci", level_count=2)
        nodes = list(spec)[1:] if name == "curves" else None  # It does not support the root.
        warm_up_data = data[:_SMALL_ROW_COUNT]
        CausalFlowDAG(spec).fit(warm_up_data, None, name, epochs=2, nodes=nodes)
        fit_flow = partial(CausalFlowDAG(spec).fit, data, None, name, epochs=5, nodes=nodes)
        yield CallTiming(f"5 epochs of {name}: 3 nodes, {row_count:,} rows", _time_call(fit_flow))
