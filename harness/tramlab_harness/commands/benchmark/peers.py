"""The suites `peers` and `accuracy`: tramlab beside other libraries, in one process and thread.

The peers are tramdag, statsmodels and, if it is installed, NGBoost.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pandas as pd
import torch
lazy from statsmodels.miscmodels.ordinal_model import OrderedModel

from tramlab import CausalFlowDAG, ContinuousNode, OrdinalNode, Spec, Training, plugins
from tramlab_missions import Split, Workload, suites
from tramlab_missions.synthetic import StrokeLinear, Triangle, Vaca, Wide

from ...system import limit_threads
from .peer_models import TRAMDAG_RECOMMENDED, NGBoostNode, fit_tramdag, fit_tramdag_with_lbfgs
from .problems import make_mixed_dag
from .timing import call_timed, compute_epoch_time, preload_torch_optimizers, time_median, time_once

_REFERENCE_DATA_VARIABLE = "TRAMLAB_REFERENCE_DATA"
_REFERENCE_FILES = frozendict(
    {StrokeLinear: "stroke.csv", Vaca: "vaca.csv", Triangle: "triangle_atan.csv"}
)
_PUBLISHED_VACA_NLL = 4.9632  # tramdag's validation NLL on its file.
_PRACTICAL_GAP = 0.01  # An NLL within this of the best counts as reaching it.
_ROUND_COUNT = 3  # The fewest whose median ignores one outlier.
_SEED_COUNT = 5
_CLASSICAL_FIT_COUNT = 16  # One takes milliseconds, which is too short to time alone.
_LBFGS_ITERATIONS = 400
_TRAMLAB_EPOCHS, _PEER_EPOCHS = 100, 12  # For timing one epoch.
_QUERY_FIT_EPOCHS = 30  # Of the peer's flow whose queries are timed.
_FUSED_NODE_COUNT = 64
_LARGE_ROW_COUNT = 100_000
_TEST_ROW_COUNT = 20_000
_SNAPSHOT_SPACING = 1.05  # Weights are copied whenever the time has grown by this factor.
# The standard suite's workloads that have real data and a network.
_NGBOOST_WORKLOADS = ("weather-temperature", "weather-dew", "diamonds-price", "diamonds-tiers")
_RECOMMENDED_LABEL = "tramdag's recommended recipe"
_MIXED_DAG_COUNT, _MIXED_DAG_ROW_COUNT = 4, 3000
_NLL_TOLERANCE_PER_NODE = 0.002


@dataclass
class PeerTiming:
    """A row of the suite `peers`. `floor` is the lowest acceptable `ratio`, and `aim` the goal."""

    work: str
    ratio: float = field(init=False)
    against: str
    own_s: float
    peer_s: float
    floor: float
    aim: float
    note: str = ""

    def __post_init__(self) -> None:
        self.ratio = self.peer_s / self.own_s


def measure_speedups() -> Iterator[PeerTiming]:
    """Yield the times of classical fits, epochs, whole fits and queries, beside a peer's."""
    import_module("statsmodels.api")  # Its BLAS must be loaded before it can be limited.
    preload_torch_optimizers()
    with limit_threads(1):
        yield _compare_classical_dag()
        yield _compare_large_ordinal_node()
        yield _compare_epoch("vaca", Vaca(), floor=15, aim=30)
        yield _compare_epoch("stroke", StrokeLinear(), floor=10, aim=20)
        yield _compare_epoch("triangle", Triangle(), floor=6, aim=15)
        yield _compare_fusion()
        vaca_timing, peer_flows = _compare_whole_fit("vaca", Vaca(), floor=30, aim=80)
        yield vaca_timing
        yield _compare_time_to_target(peer_flows)
        yield _compare_whole_fit("triangle", Triangle(), floor=20, aim=60)[0]
        yield from _compare_queries()
        if find_spec("ngboost"):
            yield from map(_compare_with_ngboost, _NGBOOST_WORKLOADS)


def _load_workload(workload: Workload) -> tuple[Spec, Split]:
    """Return the spec of `workload`, with tramdag's benchmark file if available or else draw 0."""
    split = workload.split()
    if directory := os.environ.get(_REFERENCE_DATA_VARIABLE):
        data = pd.read_csv(Path(directory, _REFERENCE_FILES[type(workload)]))
        train_count = len(split.train)
        split = Split(data[:train_count], None if split.val is None else data[train_count:], None)
    return workload.spec(), split


def _time_interleaved(
    time_tramlab: Callable[[], float], time_peer: Callable[[], float]
) -> tuple[float, float]:
    """Return the median result of both functions. They alternate, so that noise affects both."""
    tramlab_times, peer_times = zip(*[(time_tramlab(), time_peer()) for _ in range(_ROUND_COUNT)])
    return median(tramlab_times), median(peer_times)


def _time_classical_fit(spec: Spec, data: pd.DataFrame, **options: Any) -> float:
    """Return the median seconds of `fit_classical` with `options`, each time on a new flow."""
    flows = [CausalFlowDAG(spec) for _ in range(_CLASSICAL_FIT_COUNT)]
    return median(time_once(partial(flow.fit_classical, data, **options)) for flow in flows)


def _compare_classical_dag() -> PeerTiming:
    """Time `fit_classical` on the stroke DAG, beside L-BFGS on tramdag's model."""
    spec, split = _load_workload(StrokeLinear())
    own_s, peer_s = _time_interleaved(
        lambda: _time_classical_fit(spec, split.train),
        lambda: time_once(partial(fit_tramdag_with_lbfgs, spec, split.train, _LBFGS_ITERATIONS)),
    )
    against = f"{_LBFGS_ITERATIONS} L-BFGS iterations on tramdag's model"
    return PeerTiming("fit_classical, stroke", against, own_s, peer_s, floor=300, aim=1000)


def _compare_large_ordinal_node() -> PeerTiming:
    """Time a proportional-odds fit with ten parents, beside statsmodels."""
    rng = np.random.default_rng(0)
    parents = pd.DataFrame(rng.normal(size=(_LARGE_ROW_COUNT, 10))).add_prefix("x")
    latent = parents @ rng.normal(0, 0.5, 10) + rng.logistic(size=len(parents))
    outcome = np.searchsorted(np.linspace(-2.5, 2.5, 6), latent)
    data = parents.assign(y=outcome)
    spec: Spec = {
        **dict.fromkeys(parents.columns, ContinuousNode()),
        "y": OrdinalNode(7, dict.fromkeys(parents.columns, "ls")),
    }

    def fit_statsmodels() -> None:
        OrderedModel(outcome, parents, distr="logit").fit(method="bfgs", disp=False)

    own_s, peer_s = _time_interleaved(
        lambda: _time_classical_fit(spec, data, nodes=["y"]), lambda: time_once(fit_statsmodels)
    )
    label = f"ordinal node, {len(data):,} rows, 10 parents"
    return PeerTiming(label, "statsmodels OrderedModel, BFGS", own_s, peer_s, floor=70, aim=250)


def _time_tramlab_epoch(spec: Spec, split: Split, **options: Any) -> float:
    """Return the seconds of one epoch of tramlab's Adam with `options`, including validation."""
    # Without validation rows tramdag scores the training rows each epoch, so tramlab does too.
    val = split.train if split.val is None else split.val
    flow = CausalFlowDAG(spec)
    flow.fit(split.train, val, "adam", **options)
    return compute_epoch_time(flow)


def _compare_epoch(name: str, workload: Workload, *, floor: float, aim: float) -> PeerTiming:
    """Time one Adam epoch on `workload`, beside tramdag's."""
    spec, split = _load_workload(workload)
    own_s, peer_s = _time_interleaved(
        lambda: _time_tramlab_epoch(spec, split, epochs=_TRAMLAB_EPOCHS),
        lambda: compute_epoch_time(fit_tramdag(spec, split.train, split.val, epochs=_PEER_EPOCHS)),
    )
    return PeerTiming(f"Adam epoch, {name}", "tramdag's epoch", own_s, peer_s, floor, aim)


def _compare_fusion() -> PeerTiming:
    """Time one fused epoch over many `ci` nodes, beside tramlab's own unfused epoch."""
    workload = Wide(nodes=_FUSED_NODE_COUNT + 1)
    spec, split = workload.spec(), workload.split()
    children = [name for name, node in spec.items() if node.parents]
    time_epoch = partial(_time_tramlab_epoch, spec, split, epochs=6, batch_size=64, nodes=children)
    fused_s, unfused_s = _time_interleaved(
        partial(time_epoch, fuse=True), partial(time_epoch, fuse=False)
    )
    label = f"{_FUSED_NODE_COUNT} ci nodes at batch 64, fused"
    return PeerTiming(label, "unfused", fused_s, unfused_s, floor=6, aim=15)


def _compute_total_nll(flow: Any, data: pd.DataFrame | None) -> float:
    """Return the sum of the nodes' mean NLLs on `data`. `flow` is tramlab's or tramdag's."""
    return sum(flow.nll(data).values())


def _fit_recommended(spec: Spec, split: Split, seed: int = 0) -> tuple[Any, float]:
    """Return tramdag's flow after its recommended recipe, and the seconds to build and fit it."""
    return call_timed(partial(fit_tramdag, spec, *split[:2], seed, **TRAMDAG_RECOMMENDED))


def _compare_whole_fit(
    name: str, workload: Workload, *, floor: float, aim: float
) -> tuple[PeerTiming, list[Any]]:
    """Time `auto` beside tramdag's recommended recipe. Also return tramdag's flow for each seed."""
    spec, split = _load_workload(workload)
    test = workload.simulate(np.random.default_rng(1), _TEST_ROW_COUNT)
    CausalFlowDAG(spec).fit(split.train, split.val)  # A warm-up.
    rounds, peer_flows = [], []
    for seed in range(_SEED_COUNT):
        flow = CausalFlowDAG(spec, seed)
        own_s = time_once(partial(flow.fit, split.train, split.val, seed=seed))
        peer_flow, peer_s = _fit_recommended(spec, split, seed)
        peer_flows.append(peer_flow)
        excess_nll = _compute_total_nll(flow, test) - _compute_total_nll(peer_flow, test)
        rounds.append((own_s, peer_s, excess_nll))
    own_s, peer_s, excess_nll = map(median, zip(*rounds))
    label = f"auto, whole fit, {name}"
    note = f"NLL on {len(test):,} fresh rows minus tramdag's: {excess_nll:+.4f}"
    return PeerTiming(label, _RECOMMENDED_LABEL, own_s, peer_s, floor, aim, note), peer_flows


def _compare_time_to_target(peer_flows: Sequence[Any]) -> PeerTiming:
    """Time `auto` to nearly the best validation NLL on vaca, beside tramdag's `peer_flows`."""
    spec, split = _load_workload(Vaca())
    best_nll = median(min(_get_validation_curve(flow)) for flow in peer_flows)
    if os.environ.get(_REFERENCE_DATA_VARIABLE):
        best_nll = _PUBLISHED_VACA_NLL
    target = best_nll + _PRACTICAL_GAP
    peer_s = median(_find_peer_time_to_target(flow, target) for flow in peer_flows)
    own_s = median(_time_auto_to_target(spec, split, seed, target) for seed in range(_SEED_COUNT))
    label = "auto, time to the practical target, vaca"
    return PeerTiming(label, _RECOMMENDED_LABEL, own_s, peer_s, floor=60, aim=150)


def _get_validation_curve(peer_flow: Any) -> list[float]:
    """Return the total validation NLL after each epoch of tramdag's `peer_flow`."""
    return [sum(nlls.values()) for nlls in peer_flow.history["val"]]


def _find_peer_time_to_target(peer_flow: Any, target: float) -> float:
    """Return when the validation NLL first met `target`, even if it rose again, or infinity."""
    curve = zip(peer_flow.history["time"], _get_validation_curve(peer_flow))
    return next((time_s for time_s, nll in curve if nll <= target), np.inf)


def _time_auto_to_target(spec: Spec, split: Split, seed: int, target: float) -> float:
    """Return the time from which the validation NLL of `auto` stays within `target`, or infinity.

    It includes the time to copy the weights for scoring.
    """
    flow = CausalFlowDAG(spec, seed)
    snapshots: dict[float, dict[str, torch.Tensor]] = {}  # By the time at which each was taken.

    def take_snapshot(training: Training) -> None:
        time_s, previous_s = training.seconds, next(reversed(snapshots), 0.0)
        if time_s > _SNAPSHOT_SPACING * previous_s:
            snapshots[time_s] = training.weights()

    result = flow.fit(split.train, split.val, seed=seed, callback=take_snapshot)
    snapshots[result.seconds] = {name: flow.node(name).weights.detach().clone() for name in spec}
    reached_s = np.inf
    for time_s, weights in reversed(snapshots.items()):
        for name in spec:
            flow.node(name).weights.data.copy_(weights[name])
        if _compute_total_nll(flow, split.val) > target:
            break
        reached_s = time_s
    return reached_s


def _compare_queries() -> Iterator[PeerTiming]:
    """Time `sample` and `log_prob` on vaca, beside tramdag's."""
    spec, split = _load_workload(Vaca())
    peer_flow = fit_tramdag(spec, split.train, split.val, epochs=_QUERY_FIT_EPOCHS)
    flow = CausalFlowDAG(spec)
    flow.fit(split.train, split.val)
    data = flow.sample(_LARGE_ROW_COUNT, seed=0)

    def compare_query(name: str, argument: Any, *, floor: float, aim: float) -> PeerTiming:
        own_s, peer_s = _time_interleaved(
            lambda: time_median(partial(getattr(flow, name), argument)),
            lambda: time_median(partial(getattr(peer_flow, name), argument)),
        )
        label = f"{name}, {len(data):,} vaca rows"
        return PeerTiming(label, f"tramdag's {name}", own_s, peer_s, floor, aim)

    yield compare_query("sample", len(data), floor=40, aim=100)
    yield compare_query("log_prob", data, floor=5, aim=20)


def _compare_with_ngboost(workload_name: str) -> PeerTiming:
    """Time `auto` beside NGBoost with the same validation rows, as medians over draws."""
    workload = suites.WORKLOADS[workload_name]()
    spec, (node,) = workload.spec(), workload.raced()
    rounds = []
    for draw in range(_ROUND_COUNT):
        train, val, test = workload.split(draw)
        assert val is not None
        assert test is not None
        flow = CausalFlowDAG(spec, draw)
        own_s = flow.fit(train, val, nodes=[node], seed=draw).seconds
        peer, peer_s = call_timed(partial(NGBoostNode, node, spec[node], train, val, draw))
        rounds.append((own_s, peer_s, flow.nll(test, [node])[node] - peer.compute_nll(test)))
    own_s, peer_s, excess_nll = map(median, zip(*rounds))
    label, against = f"auto, whole fit, {workload_name}", "NGBoost with early stopping"
    note = f"NLL on fresh rows minus NGBoost's: {excess_nll:+.4f}"
    return PeerTiming(label, against, own_s, peer_s, floor=10, aim=30, note=note)


@dataclass
class PeerAccuracy:
    """A row of the suite `accuracy`. An `excess_nll` above `allowed_nll` is a loss."""

    work: str
    own_s: float
    peer_s: float
    excess_nll: float  # The test NLL of `auto` minus that of tramdag's recommended recipe.
    allowed_nll: float  # 0.002 per node, or two standard errors if that is more.


def measure_accuracy() -> Iterator[PeerAccuracy]:
    """Yield the excess test NLL on each built-in workload outside the suites, and on mixed DAGs."""
    preload_torch_optimizers()
    with limit_threads(1):
        for name, workload in _create_accuracy_workloads().items():
            yield _compare_accuracy(name, workload.spec(), _split_with_test_rows(workload))
        train_end, val_end = _MIXED_DAG_ROW_COUNT * 9 // 10, _MIXED_DAG_ROW_COUNT
        for seed in range(_MIXED_DAG_COUNT):
            spec, data = make_mixed_dag(val_end + _TEST_ROW_COUNT, seed)
            split = Split(data[:train_end], data[train_end:val_end], data[val_end:])
            yield _compare_accuracy(f"mixed DAG {seed + 1}", spec, split)


def _create_accuracy_workloads() -> dict[str, Workload]:
    """Return the built-in workloads outside the suites and the `paper` mission, by name."""
    return {
        name: cls()
        for name, cls in plugins().get_classes("workloads").items()
        if name not in suites.WORKLOADS
        and not name.startswith("paper-")
        and cls.__module__.startswith("tramlab_missions")
    }


def _split_with_test_rows(workload: Workload) -> Split:
    """Return a split of `workload` with test rows: newly simulated ones, or those of its table.

    A classical table has none, so the rows that its draw 1 leaves out are used.
    """
    table = workload.table()
    if table is None:
        test = workload.simulate(np.random.default_rng(1), _TEST_ROW_COUNT)
        return workload.split()._replace(test=test)
    split = workload.split(draw=1)
    return split._replace(test=table.drop(split.train.index)) if split.test is None else split


def _compare_accuracy(name: str, spec: Spec, split: Split) -> PeerAccuracy:
    """Fit `auto` and tramdag's recommended recipe once, and compare them on `split.test`."""
    train, val, test = split
    assert test is not None
    flow = CausalFlowDAG(spec)
    own_s = flow.fit(train, val).seconds
    peer_flow, peer_s = _fit_recommended(spec, split)
    with torch.no_grad():
        excess_nlls = (peer_flow.log_prob(test) - flow.log_prob(test)).double().numpy()
    standard_error = excess_nlls.std() / len(excess_nlls) ** 0.5
    allowed_nll = max(_NLL_TOLERANCE_PER_NODE * len(spec), 2 * standard_error)
    return PeerAccuracy(name, own_s, peer_s, float(excess_nlls.mean()), float(allowed_nll))
