"""The suite `scaling`: time and peak memory against problem size, and the latency of commands."""

import multiprocessing
import resource
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

import pandas as pd
import psutil

from tramlab import CausalFlowDAG

from ...system import limit_threads
from .problems import make_chain_dag, make_varied_dag
from .timing import time_median, time_once


@dataclass(frozen=True)
class ScalingCase:
    """The size and the edge type of one DAG."""

    node_count: int
    row_count: int
    edge: str  # Or "varied", for all supports and terms.

    def __str__(self) -> str:
        return f"{self.node_count} {self.edge} nodes, {self.row_count:,} rows"


# Each series grows tenfold in its row count or its node count.
_EPOCH_SERIES = (
    [ScalingCase(10, row_count, "ci") for row_count in (10_000, 100_000, 1_000_000)],
    [ScalingCase(10, row_count, "ls") for row_count in (10_000, 100_000, 1_000_000)],
    [ScalingCase(node_count, 10_000, "ci") for node_count in (5, 50, 500)],
    [ScalingCase(5, row_count, "varied") for row_count in (10_000, 100_000, 1_000_000)],
    [ScalingCase(node_count, 10_000, "varied") for node_count in (5, 50)],
)
_WHOLE_FIT_CASES = [ScalingCase(10, 1_000_000, edge) for edge in ("ls", "cs", "ci", "varied")]
_COMMANDS = ("--help", "list", "check adam")
_MAX_TIMED_EPOCHS, _MAX_TIMED_ROWS = 20, 5_000_000  # With many rows, fewer epochs suffice.
_REPEAT_COUNT = 3  # Allocation can take longer than the epochs, so the minimum time is used.
_IMPORT_TIMING_SCRIPT = """
import time, torch, pandas
start = time.perf_counter()
import tramlab
print(time.perf_counter() - start)
"""


@dataclass
class ResourceUsage:
    """A row of the suite `scaling`. A growth is the ratio to the previous case of its series."""

    work: str
    time_s: float
    peak_mb: float | None = None  # Of the whole process.
    added_mb: float | None = None  # The peak minus the process and its data before the fit.
    time_growth: float | None = None
    memory_growth: float | None = None


def measure_scaling() -> Iterator[ResourceUsage]:
    """Yield the time and memory of Adam epochs and of whole fits, then the times of commands."""
    for series in _EPOCH_SERIES:
        previous = None
        for case in series:
            usage = _measure_in_subprocess(f"Adam epoch, {case}", case, "adam")
            if previous and previous.peak_mb and usage.peak_mb:
                usage.time_growth = usage.time_s / previous.time_s
                usage.memory_growth = usage.peak_mb / previous.peak_mb
            yield usage
            previous = usage
    for case in _WHOLE_FIT_CASES:
        method_name = "fit_classical" if case.edge == "ls" else "fit"
        yield _measure_in_subprocess(f"{method_name}, {case}", case, "auto")
    for command in _COMMANDS:
        run_command = partial(_run_python, "-m", "tramlab_harness", *command.split())
        yield ResourceUsage(f"tramlab {command}", time_median(run_command, budget_s=1.5))
    import_s = float(_run_python("-c", _IMPORT_TIMING_SCRIPT))
    yield ResourceUsage("import tramlab, after torch and pandas", import_s)


def _run_python(*arguments: str) -> str:
    """Run a new interpreter with `arguments`, and return its standard output."""
    return subprocess.check_output([sys.executable, *arguments], text=True)


def _measure_in_subprocess(label: str, case: ScalingCase, recipe: str) -> ResourceUsage:
    """Call `_measure_case` in a new process, whose peak memory no other case has raised."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(_measure_case, label, case, recipe).result()


def _measure_case(label: str, case: ScalingCase, recipe: str) -> ResourceUsage:
    """Measure the whole fit if `recipe` is "auto", and otherwise one epoch over all nodes."""
    if case.edge == "varied":
        spec, data = make_varied_dag(case.node_count // 5, case.row_count)
    else:
        spec, data = make_chain_dag(case.node_count, case.row_count, case.edge, level_count=5)
    with limit_threads(1):
        # A warm-up, on one node of each kind.
        CausalFlowDAG(spec).fit(data[:5000], None, recipe, epochs=2, nodes=list(spec)[-2:])
        flow, initial_mb = CausalFlowDAG(spec), psutil.Process().memory_info().rss / 2**20
        time_s = flow.fit(data).seconds if recipe == "auto" else _time_epoch(flow, data, recipe)
    peak_mb = _get_peak_megabytes()
    return ResourceUsage(label, time_s, peak_mb, peak_mb - initial_mb)


def _time_epoch(flow: CausalFlowDAG, data: pd.DataFrame, recipe: str) -> float:
    """Return the seconds per epoch of `recipe`, from the difference of a long and a short fit.

    The history would not do, as nodes are fitted in sequence if memory cannot hold them all.
    """
    fit_flow = partial(flow.fit, data, None, recipe)
    epochs = min(_MAX_TIMED_EPOCHS, _MAX_TIMED_ROWS // len(data))
    short_times, long_times = [], []
    for _ in range(_REPEAT_COUNT):
        short_times.append(time_once(partial(fit_flow, epochs=1)))
        long_times.append(time_once(partial(fit_flow, epochs=1 + epochs)))
    return (min(long_times) - min(short_times)) / epochs


def _get_peak_megabytes() -> float:
    """Return the peak resident memory of this process."""
    unit = 1 if sys.platform == "darwin" else 2**10  # macOS reports bytes, and Linux kilobytes.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20
