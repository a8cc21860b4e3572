import json
import math
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from harness_support import copy_fixture, load_runs, write_mission
from tramlab import TramlabError
from tramlab_harness import FieldResult, load, rank, run
from tramlab_harness.cli import main
from tramlab_harness.config import Config
from tramlab_harness.statistics.leaderboard import rank_field
from tramlab_harness.storage.field_table import (
    FieldEntry,
    FieldTable,
    FieldWorkload,
    read_field_table,
    write_field_table,
)
from tramlab_harness.tuning.field_protocol import FieldProtocol, find_best_rate, propose_rate
from tramlab_harness.workloads.prepared import prepare_workloads

SMALL_FIELD = """
study = "field"
metric = "work"
seeds = 2
workloads = ["diamonds-tiers"]
recipes = {}
[tuning]
trials = 5
seeds = 1
"""
OPTIMIZER_MODULE = """
import torch

class AdamSubclass(torch.optim.Adam):
    pass
"""


def make_field_table(speedups, seed=0):
    """Return a table of one workload, whose members have the true `speedups`."""
    rng = np.random.default_rng(seed)

    def make_entry(name, speedup):
        work = 1e5 / speedup * rng.lognormal(0, 0.3, 50)
        return FieldEntry(name=name, recipe=name, work={"w": work.astype(int).tolist()})

    return FieldTable(
        fingerprint="",
        versions={},
        protocol={},
        courses={"w": FieldWorkload(kind="ci", budget_work=3e5)},
        baseline=make_entry("baseline", 1),
        members=[make_entry(f"m{index}", speedup) for index, speedup in enumerate(speedups)],
    )


@pytest.mark.parametrize("optimal_rate", [2e-4, 0.004, 0.02, 0.1, 1.0, 5.0])
def test_six_trials_approach_optimal_rate(optimal_rate):
    objectives = {}
    for _ in range(6):
        rate = propose_rate(objectives)
        assert rate not in objectives
        objectives[rate] = math.log(rate / optimal_rate) ** 2
    assert 1 / 1.9 < find_best_rate(objectives) / optimal_rate < 1.9


def test_rank_intervals_cover_true_ranks():
    speedups = np.geomspace(3, 1.05, 20)
    standings = [*rank_field(make_field_table(speedups, seed)) for seed in range(10)]
    members = [standing for standing in standings if standing.name != "baseline"]
    covered = [m.rank_low <= int(m.name[1:]) + 1 <= m.rank_high for m in members]
    assert np.mean(covered) > 0.95
    assert np.mean([member.rank_high - member.rank_low for member in members]) < 6


def test_field_speedup_is_paired_t_interval_with_misses_at_budget():
    table = make_field_table([1.5])
    work = table.members[0].work["w"]
    work[0] = None
    dropped = [FieldEntry(name=name, recipe=name, dropped_after="tuning", work={}) for name in "ab"]
    table = replace(table, members=[*dropped, *table.members])
    directory = copy_fixture("rank-1")
    write_field_table(directory, table)
    assert read_field_table(directory) == table

    leader, _, *last = rank_field(table)
    log_ratios = np.log(np.divide(table.baseline.work["w"], [3e5, *work[1:]]))
    expected = np.exp(stats.ttest_1samp(log_ratios, 0).confidence_interval())
    assert (leader.low, leader.high) == pytest.approx(expected)
    assert leader.hits == 49
    assert {(member.rank, member.rank_low, member.rank_high) for member in last} == {(3, 3, 4)}
    assert "2 were dropped early" in FieldResult(directory).answer[1]


@pytest.mark.slow
def test_field_resumes_with_added_member_and_ranks_class_from_file(capsys, request):
    members = ["torch.optim.Adam", "torch.optim.SparseAdam"]
    first = run(write_mission(SMALL_FIELD.format(members)), out="out")
    standings = first.standings.set_index("name")
    assert standings.dropped_after["torch.optim.SparseAdam"] == "tuning"
    assert standings.runs["torch.optim.Adam"] == 2
    assert load("out") == first

    request.getfixturevalue("skip_report")
    earlier_runs = load_runs()
    run(write_mission(SMALL_FIELD.format([*members, "irls"])), out="out")
    added_runs = load_runs().set_index("run_id").drop(earlier_runs.run_id)
    assert set(added_runs.contestant) == {"irls"}

    Path("myopt.py").write_text(OPTIMIZER_MODULE)
    assert main(["rank", "myopt.AdamSubclass", "--field", "out", "--out", "ranked", "--json"]) == 0
    details = json.loads(capsys.readouterr().out)
    adam = standings.loc["torch.optim.Adam"]
    assert details["of"] == 5
    assert details["rank_low"] <= details["rank"] <= details["rank_high"]
    assert (details["speedup"], details["lr"]) == (adam.speedup, adam.lr)
    assert details["baseline_check"] == 1
    assert details["step_cost"] > 0
    assert load("ranked").rank == details["rank"]


@pytest.mark.slow
def test_rank_rejects_failing_recipe_and_table_of_other_workloads():
    run(write_mission(SMALL_FIELD.format(["irls"])), out="out")
    with pytest.raises(TramlabError, match="does not support dense"):
        rank("torch.optim.SparseAdam", field="out")
    write_field_table(Path(), replace(read_field_table(Path("out")), fingerprint="another"))
    with pytest.raises(TramlabError, match="another version of its workloads"):
        rank("adam", field="field.json")


def test_field_table_cannot_set_output_directory():
    table = read_field_table()
    write_field_table(Path(), replace(table, protocol=table.protocol | {"out": "elsewhere"}))
    with pytest.raises(TramlabError, match="field.json: unknown key 'out'"):
        rank("adam", field="field.json")
    assert not Path("elsewhere").exists()


def test_shipped_table_matches_field_mission_and_suite():
    table, config = read_field_table(), Config.from_file("run", "field", {})
    workloads = prepare_workloads(config.workloads)
    session = SimpleNamespace(config=config, runner=None, workloads=workloads)
    assert table.fingerprint == FieldProtocol(session).compute_fingerprint()
    assert table.protocol == config.to_stored()
    assert [member.name for member in table.members] == config.recipes
    assert len(config.recipes) >= 120
    finalists = [member for member in table.members if not member.dropped_after]
    assert {len(draws) for member in finalists for draws in member.work.values()} == {5}
    assert len({str(member.work) for member in finalists}) == len(finalists)


@pytest.mark.usefixtures("skip_report")
def test_rank_ignores_local_version_of_torch():
    run(write_mission(SMALL_FIELD.format(["irls"])), out="out")
    table = read_field_table(Path("out"))
    release = table.versions["torch"].partition("+")[0]
    versions = table.versions | {"torch": f"{release}+other", "schedulefree": "0.1"}
    write_field_table(Path(), replace(table, versions=versions))
    notes = rank("adam(lr=0.03, epochs=1)", field="field.json").details.notes
    assert "The table was made with other versions than yours: schedulefree 0.1." in notes
