"""A grid over a recipe's settings, and the metrics of each update in one run."""

from pathlib import Path

import pandas as pd
import pytest
import torch

from support import MIXED, fit_flow, get_weights, make_data
from tramlab import CausalFlowDAG
from tramlab_harness import grid, inspect_run, load


class DivergingSGD(torch.optim.SGD):
    def step(self, closure=None):
        self.step_count = getattr(self, "step_count", 0) + 1
        for parameter in self.param_groups[0]["params"]:
            parameter.data.add_(torch.nan if self.step_count == 37 else 0)


def test_grid_shows_which_setting_matters():
    recipe = "irls(epochs=choice(1, 50), curvature=choice('newton', 'fisher'))"
    result = grid(recipe, "irls", "collinear", seeds=1, metric="work", out="out")
    points = result.points.set_index(["values.epochs", "values.curvature"])
    assert points.hits["1"].sum() == 0
    assert points.speedup["50", "'newton'"] == 1
    assert points.bound["1"].eq("at most").all()
    assert "≤" in repr(result)
    assert pd.read_csv(result.export()[-1]).speedup.max() >= 1
    assert load("out") == result
    assert Path("out/plots/sensitivity.png").exists()


def test_readings_match_update_rule_and_do_not_change_fit():
    data, records = make_data(200), []

    def record_metrics(training):
        records.append((training.readings()["y"], training.weights()["y"]))

    recipe = "torch.optim.SGD(lr=0.1, epochs=3, schedule=cosine)"
    flow, result = fit_flow(MIXED, data, None, recipe, nodes=["y"], callback=record_metrics)
    expected_flow, expected = fit_flow(MIXED, data, None, recipe, nodes=["y"])
    assert torch.equal(get_weights(flow, "y"), get_weights(expected_flow, "y"))
    assert result["y"].work == expected["y"].work
    (first, first_weights), (second, second_weights), _ = records
    update_norm = (second_weights - first_weights).norm().item()
    assert second.update_norm == pytest.approx(update_norm, rel=1e-4)
    assert second.update_norm == pytest.approx(second.lr * second.gradient_norm, rel=1e-4)
    initial_flow = CausalFlowDAG(MIXED)
    initial_flow.start_at_marginal(data)
    assert first.loss == pytest.approx(initial_flow.nll(data, ["y"])["y"], abs=1e-5)


def test_inspect_run_finds_step_of_divergence():
    inspection = inspect_run(DivergingSGD, "weather-dew", out="out")
    assert inspection.diverged_at == {"dew_point": 37}
    assert pd.read_parquet("out/curves.parquet").equals(inspection.curves)
    assert Path("out/paper/curves.pdf").read_bytes().startswith(b"%PDF")
