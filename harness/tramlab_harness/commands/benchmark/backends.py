"""The suites `adapter` and `gpu`, which time one computation on two backends."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from statistics import median

import pandas as pd
import torch

from tramlab import CausalFlowDAG, Spec, TramlabError
from tramlab_missions.synthetic import Triangle, Vaca

from ...system import limit_threads
from .problems import make_chain_dag
from .timing import compute_epoch_time, time_median, time_once

# Each torch optimizer, and the built-in with the same update rule.
_EQUIVALENT_RECIPES = (("torch.optim.Adam", "adam"), ("torch.optim.RAdam", "radam"))
_ADAPTER_ROUNDS, _ADAPTER_EPOCHS = 15, 20

_DEVICES = ("cpu", "cuda")
_GPU_EPOCH_ROW_COUNT, _GPU_EPOCHS = 32_768, 6
_GPU_EPOCH_NODE_COUNTS = (1, 4, 16, 64)
_GPU_FIT_ROW_COUNTS = (2000, 20_000, 200_000)
_GPU_FIT_CASES = (("ls", 4), ("cs", 4), ("ci", 4), ("ci", 32))  # Edge and node count.
_GPU_QUERY_ROW_COUNTS = (1000, 30_000, 1_000_000)


@dataclass(frozen=True)
class AdapterOverhead:
    """A row of the suite `adapter`: medians over interleaved rounds of whole fits."""

    work: str
    torch_s: float
    built_in_s: float
    cost: float  # The torch optimizer's time over the built-in's.


def measure_adapter_overhead() -> Iterator[AdapterOverhead]:
    """Yield the time of each torch optimizer beside its built-in equivalent, on three DAGs."""
    cases = [
        ("vaca", Vaca().spec(), Vaca().split().train, 512),
        ("triangle", Triangle().spec(), Triangle().split().train, 512),
        ("16 ci nodes at batch 128", *make_chain_dag(17, 2000, "ci"), 128),
    ]
    with limit_threads(1):
        for (name, spec, data, batch_size), recipes in product(cases, _EQUIVALENT_RECIPES):
            fits = [partial(_fit_fixed_epochs, spec, data, batch_size, text) for text in recipes]
            # The first round is dropped, since it pays for imports and the adapter's probe.
            _, *rounds = (list(map(time_once, fits)) for _ in range(_ADAPTER_ROUNDS + 1))
            cost = median(torch_s / built_in_s for torch_s, built_in_s in rounds)
            torch_s, built_in_s = map(median, zip(*rounds))
            yield AdapterOverhead(f"{recipes[0]}, {name}", torch_s, built_in_s, cost)


def _fit_fixed_epochs(spec: Spec, data: pd.DataFrame, batch_size: int, recipe: str) -> None:
    """Fit a new flow with `recipe`, with the same epochs and settings for every recipe."""
    CausalFlowDAG(spec).fit(
        data, None, recipe, epochs=_ADAPTER_EPOCHS, lr=0.01, batch_size=batch_size, average=0
    )


@dataclass
class DeviceTiming:
    """A row of the suite `gpu`. With a `ratio` above 1, the GPU is faster than one CPU thread."""

    work: str
    cpu_s: float
    gpu_s: float
    ratio: float = field(init=False)

    def __post_init__(self) -> None:
        self.ratio = self.cpu_s / self.gpu_s


def measure_gpu_speedups() -> Iterator[DeviceTiming]:
    """Yield epoch times by node count and batch size, then whole fits and queries by row count."""
    if not torch.cuda.is_available():
        raise TramlabError("The suite 'gpu' needs a CUDA device, and torch finds none.")
    with limit_threads(1):
        for edge, node_count, size in product(("ci", "cs"), _GPU_EPOCH_NODE_COUNTS, (512, 4096)):
            spec, data = make_chain_dag(node_count + 1, _GPU_EPOCH_ROW_COUNT, edge)
            label = f"Adam epoch: {node_count} {edge} nodes, batch {size}"
            yield _compare_devices(label, partial(_time_adam_epoch, spec, data, size))
        for row_count, (edge, node_count) in product(_GPU_FIT_ROW_COUNTS, _GPU_FIT_CASES):
            spec, data = make_chain_dag(node_count + 1, row_count, edge)
            label = f"auto: {node_count} {edge} nodes, {row_count:,} rows"
            yield _compare_devices(label, partial(_time_default_fit, spec, data))
        for query, row_count in product(("log_prob", "sample"), _GPU_QUERY_ROW_COUNTS):
            label = f"{query}: 4 ci nodes, {row_count:,} rows"
            yield _compare_devices(label, partial(_time_query, query, row_count))


def _compare_devices(label: str, time_on_device: Callable[[str], float]) -> DeviceTiming:
    cpu_s, gpu_s = map(time_on_device, _DEVICES)
    return DeviceTiming(label, cpu_s, gpu_s)


def _time_adam_epoch(spec: Spec, data: pd.DataFrame, batch_size: int, device: str) -> float:
    """Return the seconds of one Adam epoch over all nodes of `spec` except its root."""
    flow = CausalFlowDAG(spec, device=device)
    flow.fit(data, None, "adam", nodes=list(spec)[1:], epochs=_GPU_EPOCHS, batch_size=batch_size)
    return compute_epoch_time(flow)


def _time_default_fit(spec: Spec, data: pd.DataFrame, device: str) -> float:
    """Return the seconds to build a flow and fit it with `auto`, after a warm-up."""
    CausalFlowDAG(spec, device=device).fit(data[:1000], nodes=list(spec)[-2:])
    return time_median(lambda: CausalFlowDAG(spec, device=device).fit(data))


def _time_query(query: str, row_count: int, device: str) -> float:
    """Return the seconds of the flow's method `query` for `row_count` rows, on a `ci` chain."""
    spec, data = make_chain_dag(5, row_count, "ci")
    flow = CausalFlowDAG(spec, device=device)
    flow.fit(data, None, "adam", epochs=1, batch_size=4096)
    return time_median(partial(getattr(flow, query), row_count if query == "sample" else data))
