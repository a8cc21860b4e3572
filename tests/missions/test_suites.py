"""The suites meet their documented criteria, and docs/suites.md matches frozen.json."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from support import ROOT
from tramlab import CS, CausalFlowDAG, I, Recipe, TramlabError, plugins
from tramlab_missions import suites
from tramlab_missions.suites import BASELINE, SUITES, VERSION, WORKLOADS
from tramlab_missions.suites.base import RealWorkload, SimulatedWorkload

SUITES_DOC = (ROOT / "docs/suites.md").read_text()
FLEXIBLE = [name for name, cls in WORKLOADS.items() if cls().frozen.references]
SIMULATED = [name for name in FLEXIBLE if issubclass(WORKLOADS[name], SimulatedWorkload)]
ORDINAL = ["diamonds-price", "diamonds-tiers", "diamonds-levels", "saddle", "flights-routes"]
MIN_GAP_RATIO = 6  # Of an initialization's gap to the practical target.

parametrize_workloads = pytest.mark.parametrize("name", WORKLOADS)


def compute_gap(name, recipe, draw=0):
    """Return the gap after fitting with `recipe`, or of the marginal initialization for None."""
    workload = WORKLOADS[name]()
    train, val, test = workload.split(draw)
    nodes = workload.raced()
    flow = CausalFlowDAG(workload.spec(), draw)
    if recipe is None:
        flow.start_at_marginal(train, val)
    else:
        flow.fit(train, val, recipe, nodes=nodes, seed=draw)
    references = workload.frozen.references
    if test is None:
        exact = CausalFlowDAG(workload.spec()).fit_classical(train, nodes=nodes)
        references = {node: exact[node].nll for node in nodes}
    nlls = flow.nll(train if test is None else test, nodes)
    return sum(max(0, nlls[node] - references[node]) for node in nodes)


def get_levels(workload):
    """Return the set of levels of each of `workload`'s nodes that has levels."""
    return {name: set(node.labels) for name, node in workload.spec().items() if node.labels}


def read_table_rows(name):
    """Return the cells of each table row in docs/suites.md for the workload `name`."""
    lines = [line for line in SUITES_DOC.splitlines() if line.startswith(f"| `{name}` |")]
    return [[cell.strip() for cell in line.split("|")[2:-1]] for line in lines]


@pytest.mark.parametrize(("suite", "min_count"), [("standard", 10), ("held-out", 4)])
def test_suite_has_enough_workloads_and_half_use_real_data(suite, min_count):
    classes = [plugins().get_classes("workloads")[name] for name in SUITES[suite]]
    assert len(set(classes)) >= min_count
    assert 2 * sum(issubclass(cls, RealWorkload) for cls in classes) >= len(classes)


def test_suites_are_disjoint_and_cover_model_features():
    assert not set(SUITES["standard"]) & set(SUITES["held-out"])
    workloads = [cls() for cls in WORKLOADS.values()]
    nodes = [workload.spec()[name] for workload in workloads for name in workload.raced()]
    flexible = [node for node in nodes if not node.classical]
    classical = [node for node in nodes if node.classical]
    for kind in (I, CS):
        networks = [[term for term in node.terms if isinstance(term, kind)] for node in flexible]
        assert any(len(terms) > 1 for terms in networks)
        assert any(len(term.parents) > 1 for terms in networks for term in terms)
    assert {node.kind for node in flexible} == {"continuous", "ordinal"}
    assert any(node.kind == "continuous" and node.transform == "spline" for node in flexible)
    assert any("cs" in node.parents.values() and max(node.cs_hidden) >= 128 for node in flexible)
    assert max(len(node.parents) for node in classical) >= 40
    assert max(len(node.labels) for node in classical) >= 100
    assert max(len(workload.raced()) for workload in workloads) >= 12
    assert min(workload.rows for workload in workloads) <= 700
    assert max(workload.rows for workload in workloads) >= 300_000


@parametrize_workloads
def test_draws_are_distinct_reproducible_and_share_test_rows(name):
    workload = WORKLOADS[name]()
    first, second = workload.split(1), workload.split(2)
    pd.testing.assert_frame_equal(WORKLOADS[name]().split(1).train, first.train)
    assert not np.array_equal(first.train, second.train)
    if name not in FLEXIBLE:
        assert (len(first.train), first.val, first.test) == (workload.rows, None, None)
        return
    pd.testing.assert_frame_equal(first.test, second.test)
    assert len(first.train) + len(first.val) == workload.rows
    if isinstance(workload, RealWorkload):
        assert pd.concat(first).index.is_unique
    else:
        assert not pd.concat(first).duplicated().any()


def test_ordinal_list_has_every_workload_with_levels():
    assert [name for name, cls in WORKLOADS.items() if get_levels(cls())] == ORDINAL


@pytest.mark.parametrize("name", ORDINAL)
def test_training_rows_contain_every_level(name):
    workload = WORKLOADS[name]()
    expected = get_levels(workload)
    for draw in range(30):
        train = workload.split(draw).train
        assert {column: set(train[column].unique()) for column in expected} == expected


def test_mutating_test_rows_does_not_affect_later_splits():
    workload = WORKLOADS["friedman"]()
    test_rows = workload.split().test
    test_rows["y"] = 0.0
    assert workload.split().test["y"].std() > 1


def test_suite_workload_accepts_target_override_and_rejects_rows():
    workload = WORKLOADS["friedman"]()
    modified = replace(workload, budget_s=9.0)
    assert (modified.budget_s, modified.practical) == (9.0, workload.frozen.practical)
    with pytest.raises(TramlabError, match="Leave rows out"):
        replace(workload, rows=500)


def test_frozen_file_matches_version_and_baseline():
    stored = json.loads(Path(suites.__file__).with_name("frozen.json").read_text())
    assert (stored["version"], stored["baseline"]) == (VERSION, BASELINE)
    assert list(stored["workloads"]) == list(WORKLOADS)
    assert isinstance(Recipe.parse(BASELINE), plugins().get_classes("optimizers")["adam"])
    assert BASELINE in SUITES_DOC


@parametrize_workloads
def test_frozen_measurements_meet_validation_criteria(name):
    workload = WORKLOADS[name]()
    frozen, validation = workload.frozen, workload.frozen.worth
    assert list(frozen.references) == (workload.raced() if name in FLEXIBLE else [])
    assert frozen.reference_spread < workload.tight < workload.practical
    assert workload.budget_s == pytest.approx(3 * frozen.baseline_s, rel=0.06)
    min_gap = min(validation.start_gap, validation.linear_start_gap or np.inf)
    assert min_gap >= MIN_GAP_RATIO * frozen.practical
    assert frozen.slowest_node_updates >= 200
    assert validation.hits >= 0.9 * validation.draws


@parametrize_workloads
def test_initializations_miss_practical_target(name):
    workload = WORKLOADS[name]()
    assert compute_gap(name, None) >= MIN_GAP_RATIO * workload.practical
    if workload.frozen.worth.linear_start_gap is not None:
        assert compute_gap(name, "linear_start") >= MIN_GAP_RATIO * workload.practical


@pytest.mark.parametrize("name", SUITES["standard"])
def test_baseline_reaches_practical_target(name):
    # Another machine's rounding changes the trajectory, which may be one of the rare misses.
    target = WORKLOADS[name]().practical
    assert any(compute_gap(name, BASELINE, draw) <= target for draw in (0, 1))


@pytest.mark.parametrize("name", SIMULATED)
def test_true_nll_matches_frozen_value_and_is_below_references(name):
    workload = WORKLOADS[name]()
    log_probs = workload.compute_true_log_prob(workload.split().test)
    true_nll = {node: -values.mean() for node, values in log_probs.items()}
    assert true_nll == pytest.approx(dict(workload.frozen.true_nll), abs=1e-5)
    assert all(true_nll[node] < nll for node, nll in workload.frozen.references.items())


@parametrize_workloads
def test_docs_tables_match_frozen_measurements(name):
    workload = WORKLOADS[name]()
    frozen, validation = workload.frozen, workload.frozen.worth
    description, targets, *references = read_table_rows(name)
    suite, source, licence, rows, _, difficulty = description
    assert name in SUITES[suite]
    assert (source, licence, difficulty) == (workload.source, workload.licence, workload.difficulty)
    assert rows == f"{workload.rows:,}"
    gaps = validation.start_gap, validation.linear_start_gap
    assert targets == [
        *(f"{target:g}" for target in (frozen.practical, frozen.tight, frozen.budget_s)),
        *("" if gap is None else f"{gap / frozen.practical:.1f}x" for gap in gaps),
        str(frozen.slowest_node_updates),
        f"{validation.hits}/{validation.draws}",
        f"{frozen.baseline_s:g}",
        f"{frozen.baseline_log_sd:.2f}",
    ]
    total = [f"{sum(frozen.references.values()):.3f}"] if frozen.references else []
    assert [cells[0] for cells in references] == total


def test_docs_example_reaches_target(capsys):
    (example,) = re.findall(r"^```python\n(.*?)^```", SUITES_DOC, re.S | re.M)
    exec(example, {})
    gap, target = map(float, capsys.readouterr().out.split())
    assert gap < target
