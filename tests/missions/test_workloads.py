import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from support import get_reference_path
from tramlab import CausalFlowDAG, plugins
from tramlab_harness.config import Config, list_builtin_missions
from tramlab_harness.research.mission import ResearchMission
from tramlab_harness.workloads import references
from tramlab_harness.workloads.prepared import prepare_workload
from tramlab_missions import suites, synthetic

WORKLOADS = plugins().get_classes("workloads")
LARGE = ("wide-64", "vaca-ci-50k", "randhie-mixed")
LARGE += tuple(name for name in WORKLOADS if name.startswith("paper-triangle"))


def compute_auto_gap(prepared, seed):
    """Fit the workload `prepared` with `auto`, and return the gap summed over its nodes."""
    train, val, test = prepared.split
    flow = CausalFlowDAG(prepared.spec, seed)
    flow.fit(train, val, seed=seed)
    gap = 0
    for name, node in prepared.spec.items():
        nll = flow.nll(train if node.classical else test, [name])[name]
        gap += max(0, nll - prepared.references[name])
    return gap


@pytest.mark.parametrize("name", [name for name in WORKLOADS if name not in suites.WORKLOADS])
def test_shipped_references_are_current_and_auto_reaches_them(name):
    stored = json.loads((references.SHIPPED_DIRECTORY / f"{name}.json").read_text())
    workload = WORKLOADS[name]()
    assert stored["fingerprint"] == references.compute_fingerprint(
        workload.spec(), workload.split()
    )
    prepared = prepare_workload(name, workload)
    assert stored["noise"] < prepared.tight < prepared.practical
    seed_count = 2 if name in LARGE else 10
    hit_count = sum(
        compute_auto_gap(prepared, seed) <= prepared.practical for seed in range(seed_count)
    )
    assert hit_count >= 0.9 * seed_count


def test_modified_workload_gets_new_references():
    default, modified = (
        prepare_workload("stroke-ls", synthetic.StrokeLinear(rows=rows)) for rows in (1275, 1276)
    )
    exact = CausalFlowDAG(modified.spec).fit_classical(modified.split.train)
    assert modified.references == {name: node.nll for name, node in exact.items()}
    assert modified.references != default.references


@pytest.mark.parametrize(
    ("file_stem", "cls"),
    [
        ("vaca", synthetic.Vaca),
        ("triangle_atan", synthetic.Triangle),
        ("stroke", synthetic.StrokeLinear),
    ],
)
def test_simulations_match_published_data(file_stem, cls):
    published = pd.read_csv(get_reference_path(f"{file_stem}.csv"))
    simulated = cls().simulate(np.random.default_rng(0), 20_000)
    assert min(stats.ks_2samp(simulated[name], published[name]).pvalue for name in simulated) > 1e-3
    np.testing.assert_allclose(simulated.corr(), published.corr(), atol=0.08)


def test_table_split_partitions_rows():
    train, val, test = WORKLOADS["randhie-mixed"]().split()
    assert sorted([*train.index, *val.index, *test.index]) == list(range(20_190))


@pytest.mark.parametrize("name", list_builtin_missions())
def test_built_in_missions_are_valid(name):
    mission = (ResearchMission if "research" in name else Config).from_file("run", name, {})
    assert {entry.name for entry in mission.workloads} <= set(WORKLOADS)


def test_draws_share_test_rows_and_resample_training_rows():
    for name in ("vaca-ci", "randhie-mixed"):
        first, second = (WORKLOADS[name]().split(draw) for draw in (0, 7))
        assert first.test.equals(second.test)
        assert not first.train.equals(second.train)
    assert not set(second.test.index) & {*second.train.index, *second.val.index}


def test_full_mission_covers_all_optimizers_and_both_suites():
    mission = Config.from_file("run", "full", {})
    assert {entry.name for entry in mission.workloads} == set(suites.WORKLOADS)
    warm_starts = {"linear_start", "curves", "multinomial"}  # These run only as first stages.
    expected = set(plugins().get_classes("optimizers")) - warm_starts
    assert {recipe.partition("(")[0] for recipe in mission.recipes} == expected
