"""Reference NLLs, from which each node's gap is measured, and the gaps of the initializations."""

import hashlib
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

import tramlab_missions
from tramlab import CausalFlowDAG, FitWarning, Spec, TramlabError
from tramlab.toolkit import describe_nodes, read_columns, spec_to_dict
from tramlab_missions import Split, Workload
from tramlab_plugins import LinearStart

from ..console import log_message
from ..provenance import compute_digest
from ..storage.serialization import read_json, write_json
from ..system import get_cache_directory, limit_threads

FORMAT_VERSION = 1
SHIPPED_DIRECTORY = Path(tramlab_missions.__file__).parent / "references"
REFERENCE_RECIPE = (
    "adam(epochs=2000, freeze_patience=100, restore_best=True, schedule=plateau(patience=25))"
)
REFERENCE_RATES = (0.003, 0.01, 0.03)
REFERENCE_SEEDS = range(1000, 1005)
_SPREAD_DRAWS = range(1000, 1003)

_uncached_references: dict[Path, References] = {}  # By the cache path that was not writable.


@dataclass(frozen=True, kw_only=True)
class References:
    """The reference NLLs of one DAG on one set of rows."""

    format_version: int = FORMAT_VERSION
    fingerprint: str
    references: dict[str, float]  # By node.
    noise: float  # The largest gap of the reference runs themselves.
    spread: float = 0.0  # The largest gap of such runs on other draws, if that was measured.


@contextmanager
def fit_quietly() -> Iterator[None]:
    """Run the fits inside on one thread, and ignore their `FitWarning`s."""
    with limit_threads(1), warnings.catch_warnings(action="ignore", category=FitWarning):
        yield


# Settings that a fingerprint omits.
_PLAIN_MODEL = frozendict(support="real", activation="relu", main_effects=False)


def compute_fingerprint(spec: Spec, split: Split) -> str:
    """Return a digest of the DAG, the rows and the method that computes the references."""
    row_hash = hashlib.sha256()
    for frame in (frame for frame in split if frame is not None):
        for values in read_columns(frame, spec, spec).values():
            # Rounding to float32 hides last-digit differences between math libraries.
            row_hash.update((values - values[0]).astype(np.float32).tobytes())
    tables = spec_to_dict(spec)
    for name, table in tables.items():
        table["main_effects"] = spec[name].has_main_effects
        for key in (key for key, value in _PLAIN_MODEL.items() if table.get(key) == value):
            del table[key]
    method = (FORMAT_VERSION, REFERENCE_RECIPE, REFERENCE_RATES)
    return compute_digest(*method, tables, row_hash.hexdigest())


def compute_references(workload: Workload) -> References:
    """Return the optimum of each classical node, and the median of long Adam runs for the rest."""
    spec, split = workload.spec(), workload.split()
    classical = [name for name, node in spec.items() if node.classical]
    flexible = [name for name in spec if name not in classical]
    nlls, noise, spread = {}, 0.0, 0.0
    with fit_quietly():
        if classical:
            result = CausalFlowDAG(spec).fit_classical(split.train, nodes=classical)
            nlls = {name: node.nll for name, node in result.items()}
        if flexible:
            seed_nlls, draw_nlls = _run_reference_fits(workload, split, flexible)
            medians = seed_nlls.median()
            nlls |= medians.to_dict()
            noise, spread = (
                float((runs - medians).clip(lower=0).sum(axis=1).max())
                for runs in (seed_nlls, draw_nlls)
            )
    return References(
        fingerprint=compute_fingerprint(spec, split),
        references={name: nlls[name] for name in spec},
        noise=noise,
        spread=spread,
    )


def _run_reference_fits(
    workload: Workload, split: Split, nodes: list[str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return test NLLs of shape (run_count, node_count): by seed on `split`, and by further draw.

    Each of `nodes` uses the learning rate with the lowest validation NLL.
    """
    spec, (_, val, test) = workload.spec(), split
    if val is None or test is None:
        raise TramlabError("A workload with flexible nodes needs validation and test rows.")

    def fit_flow(data: Split, seed: int, rate: float | dict[str, float]) -> CausalFlowDAG:
        flow = CausalFlowDAG(spec, seed)
        flow.fit(data.train, data.val, REFERENCE_RECIPE, nodes=nodes, seed=seed, learning_rate=rate)
        return flow

    tuning_seed = REFERENCE_SEEDS.stop
    trials = {rate: fit_flow(split, tuning_seed, rate).nll(val, nodes) for rate in REFERENCE_RATES}
    rates = pd.DataFrame(trials).idxmin(axis=1).to_dict()
    by_seed = [fit_flow(split, seed, rates) for seed in REFERENCE_SEEDS]
    by_draw = [fit_flow(workload.split(draw), draw, rates) for draw in _SPREAD_DRAWS]
    return (
        pd.DataFrame([flow.nll(test, nodes) for flow in by_seed]),
        pd.DataFrame([flow.nll(test, nodes) for flow in by_draw]),
    )


def load_references(name: str, workload: Workload, split: Split) -> References:
    """Return the shipped or cached references for `split`, or else compute and cache them."""
    spec = workload.spec()
    fingerprint = compute_fingerprint(spec, split)
    cache_path = get_cache_directory() / "references" / f"{fingerprint}.json"
    if cache_path in _uncached_references:
        return _uncached_references[cache_path]
    paths = (*SHIPPED_DIRECTORY.glob("*.json"), cache_path)
    for stored in filter(None, map(read_references, paths)):
        if stored.fingerprint == fingerprint and stored.references.keys() == spec.keys():
            return stored
    log_message(f"Computing the references of {name}")
    references = compute_references(workload)
    try:
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        write_json(cache_path, references)
    except OSError as error:
        log_message(f"The references of {name} are not cached: {error}. Set TRAMLAB_CACHE.")
        _uncached_references[cache_path] = references
    return references


def read_references(path: Path) -> References | None:
    """Return the references in the file at `path`, or None if it is unreadable or has none."""
    try:
        return read_json(References, path)
    except OSError, TramlabError:
        return None


def compute_marginal_gap(spec: Spec, split: Split, references: Mapping[str, float]) -> float:
    """Return the gap of the nodes in `references` at the weights with which every fit starts."""
    flow = CausalFlowDAG(spec)
    flow.start_at_marginal(split.train, split.val)
    return _sum_gaps(flow, split, references)


def compute_linear_gap(spec: Spec, split: Split, references: Mapping[str, float]) -> float | None:
    """Return the gap of the flexible nodes in `references` after `linear_start`.

    Return None if that recipe supports none of them.
    """
    flexible = {name: nll for name, nll in references.items() if not spec[name].classical}
    infos = describe_nodes(spec, split.train) if flexible else []
    supported = [info.name for info in infos if info.name in flexible and info.has_convex_form]
    if not supported:
        return None
    flow = CausalFlowDAG(spec)
    flow.start_at_marginal(split.train, split.val)
    with fit_quietly():
        flow.fit(split.train, split.val, LinearStart(), nodes=supported)
    return _sum_gaps(flow, split, flexible)


def _sum_gaps(flow: CausalFlowDAG, split: Split, references: Mapping[str, float]) -> float:
    gap = 0.0
    for name, reference in references.items():
        data = split.train if flow.spec[name].classical else split.test
        gap += max(flow.nll(data, [name])[name] - reference, 0)
    return gap
