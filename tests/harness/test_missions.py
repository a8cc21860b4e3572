"""Whole commands: run, report, compare and calibrate, and the two studies."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from harness_support import load_runs, write_mission
from support import run_cli
from tramlab import CausalFlowDAG
from tramlab_harness.storage.serialization import write_json
from tramlab_harness.workloads.prepared import prepare_workload
from tramlab_missions.synthetic import Vaca

BASELINE = "adam(epochs=30)"
MISSION = f"""
workloads = ["anes96", "vaca-ci"]
recipes = ["auto", "irls"]
baseline = "{BASELINE}"
seeds = 2
"""
TUNING_MISSION = """
workloads = ["anes96"]
recipes = ["irls"]
baseline = "irls"
seeds = 1
budget_s = {}
tuning = {{ trials = 2, seeds = 1 }}
"""
FREEZING_MISSION = """
study = "freezing"
workloads = ["stroke-ls"]
recipes = ["adam(epochs=60, freeze_patience=3, min_delta=1e-3)"]
baseline = "adam(epochs=60)"
seeds = 2
"""
FUSION_MISSION = """
study = "fusion"
workloads = ["stroke-ls"]
seeds = 1
fusion = { batch_sizes = [256], epochs = 3 }
"""


@pytest.mark.isolated
def test_run_scores_correctly_and_report_rescores_and_merges(capsys, request):
    arguments = ["run", write_mission(MISSION), "--out", "out", "--workers", 2]
    exit_code, summary, _ = run_cli(capsys, *arguments)
    runs = pd.read_parquet("out/runs.parquet")
    assert exit_code == 0
    assert len(runs) == 12
    assert summary["answer"][0].startswith("auto leads")
    assert set(runs.query("recipe == 'irls'").status) == {"hit", "unsupported"}
    assert (runs.groupby(["workload", "seed"]).worker.nunique() == 1).all()
    assert runs.worker.nunique() == 2
    assert summary["leaderboards"][0]["entries"][0]["bound"] == "at least"
    plot_names = {path.name for path in Path("out/plots").iterdir()}
    assert {"gap-vaca-ci.png", "nodes-anes96.png", "profiles-default.png"} <= plot_names
    assert_scores_match_direct_fit(runs)
    assert_report_merges_by_hardware(capsys, runs)
    assert_report_requires_traces(capsys)
    request.getfixturevalue("skip_report")
    assert_rescoring_leaves_runs_unchanged(capsys)


def assert_scores_match_direct_fit(runs):
    workload = prepare_workload("vaca-ci", Vaca())
    flow = CausalFlowDAG(workload.spec, 1)
    train, val, _ = Vaca().split(draw=1)
    flow.fit(train, val, BASELINE, seed=1)
    nlls = flow.nll(workload.split.test) | flow.nll(train, ["x1"])
    optimum = CausalFlowDAG(workload.spec).fit_classical(train, nodes=["x1"])["x1"].nll
    references = workload.references | {"x1": optimum}
    expected_gap = sum(max(0, nlls[name] - references[name]) for name in nlls)
    run = runs.query("workload == 'vaca-ci' and recipe == @BASELINE and seed == 1").iloc[0]
    assert run.final_gap == pytest.approx(expected_gap, abs=1e-6)
    traces = pd.read_parquet("out/traces.parquet")
    gaps = traces[traces.run_id == run.run_id].groupby("time_s").gap.sum()
    last_time_outside = gaps[gaps > 0.01].index.max()
    assert run.time_to_practical_s == gaps[gaps.index > last_time_outside].index.min()


def assert_rescoring_leaves_runs_unchanged(capsys):
    content = Path("out/runs.parquet").read_bytes()
    rescored = run_cli(capsys, "report", "out", "--target", 50, "--out", "rescored")[1]
    assert all(entry["hits"] == 2 for entry in rescored["leaderboards"][0]["entries"])
    assert Path("out/runs.parquet").read_bytes() == content
    assert run_cli(capsys, "report", "out", "--target", 1, "--out", "out")[0] == 2


def assert_report_merges_by_hardware(capsys, runs):
    shutil.copytree("out", "other")
    manifest = json.loads(Path("out/mission.json").read_text())
    write_json(Path("other/mission.json"), manifest | {"id": "other"})
    runs.assign(hardware="Another machine").to_parquet("other/runs.parquet")
    merged = run_cli(capsys, "report", "out", "other", "out", "--out", "merged")[1]
    run_counts = [entry["runs"] for board in merged["leaderboards"] for entry in board["entries"]]
    assert run_counts == [2] * 12


def assert_report_requires_traces(capsys):
    Path("other/traces.parquet").unlink()
    page = Path("other/report.html").read_bytes()
    for options in ([], ["--target", 1]):
        exit_code, _, stderr = run_cli(capsys, "report", "other", *options)
        assert exit_code == 2
        assert "traces.parquet" in stderr
        assert Path("other/report.html").read_bytes() == page


@pytest.mark.slow
def test_merge_separates_budgets_and_searches(capsys):
    for directory, budget_s in (("a", 1), ("b", 1), ("c", 2)):
        mission = write_mission(TUNING_MISSION.format(budget_s))
        assert run_cli(capsys, "run", mission, "--out", directory)[0] == 0
    manifest = Path("c/mission.json")
    manifest.write_text(manifest.read_text().replace('"finished": true', '"finished": false'))
    merged = run_cli(capsys, "report", "a", "b", "c", "--out", "merged")[1]
    assert {
        board["title"]: {entry["label"]: entry["runs"] for entry in board["entries"]}
        for board in merged["leaderboards"]
    } == {
        "anes96, budget 1.0 s": {"irls": 2},
        "anes96, budget 2.0 s": {"irls": 1},
        "anes96, tuned, budget 1.0 s": {"tuned irls": 1, "tuned irls (folder 2)": 1},
        "anes96, tuned, budget 2.0 s": {"tuned irls (folder 3)": 1},
    }
    assert len(merged["tuning"]) == 3
    assert sum("partial" in line for line in merged["answer"]) == 1


@pytest.mark.usefixtures("skip_report")
def test_compare_exit_code_follows_verdict(capsys):
    def compare_recipes(recipe, baseline, seed_count):
        options = ["--baseline", baseline, "--workload", "stroke-ls", "--seeds", seed_count]
        return run_cli(capsys, "compare", recipe, *options)[:2]

    exit_code, verdict = compare_recipes("irls", "adam(epochs=150)", 10)
    (comparison,) = verdict["workloads"]
    assert (exit_code, verdict["verdict"], comparison["hits"]) == (0, "confirmed", 10)
    assert comparison["noise_floor"] > 0
    product = comparison["fewer_steps"] * comparison["cheaper_steps"]
    assert product == pytest.approx(comparison["speedup"])

    exit_code, verdict = compare_recipes("adam(epochs=150)", "irls", 2)
    assert (exit_code, verdict["verdict"]) == (1, "rejected")
    assert "exact optimum" in verdict["reason"]


def test_freezing_study_factors_its_speedup(capsys):
    summary = run_cli(capsys, "run", write_mission(FREEZING_MISSION), "--out", "out")[1]
    (entry,) = summary["study"]["entries"]
    assert entry["fewer_epochs"] * entry["cheaper_epochs"] == pytest.approx(entry["speedup"])
    assert entry["fewer_epochs"] > 1
    assert entry["less_work"] > 1
    assert Path("out/plots/freezing-timeline.png").exists()


def test_fusion_study_reaches_same_gap_in_every_mode(capsys):
    summary = run_cli(capsys, "run", write_mission(FUSION_MISSION), "--out", "out")[1]
    modes = {entry["mode"] for entry in summary["study"]["entries"]}
    assert {"auto", "fused", "two threads"} <= modes
    assert Path("out/plots/fusion-map.png").exists()
    final_gaps = load_runs().final_gap
    np.testing.assert_allclose(final_gaps, final_gaps[0], rtol=1e-3)


def test_calibrate_resamples_pool_of_real_runs(capsys):
    options = ["--workload", "stroke-ls", "--seeds", 4, "--comparisons", 2, "--planted", 5]
    calibration = run_cli(capsys, "calibrate", "irls", *options)[1]
    assert calibration["pairs"] == 4
    assert len(calibration["cases"]) == 5
    assert calibration["planted"]["confirmed"] == 2
    assert calibration["planted"]["speedups"][0] > 2 * calibration["against_itself"]["speedups"][0]
