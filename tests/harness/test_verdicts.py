"""Real comparisons with a known answer. The work metric makes them repeatable under load."""

import pandas as pd
import pytest
import torch

from support import MIXED, make_data
from tramlab import CausalFlowDAG, Optimizer, Status, Stepper
from tramlab_harness import compare, run, worth
from tramlab_missions.suites import BASELINE, SUITES

pytestmark = pytest.mark.usefixtures("skip_report")

LINEAR_ONLY = "mix(classical=irls, flexible=linear_start)"
# Unlike `LINEAR_ONLY`, it supports every node of the standard suite.
UNTRAINED = "mix(classical=irls, flexible=adam(lr=1e-9, epochs=1))"


def assert_rejected_for_misses(result):
    assert result.verdict == "rejected"
    assert result.reason.startswith("it misses the target more often")
    assert "misses the target more often" in result.answer[0]
    assert set(result.runs.status) == {"hit", "miss"}


def test_compare_rejects_untrained_recipe_for_its_misses_on_standard_suite():
    result = compare(UNTRAINED, metric="work")
    assert_rejected_for_misses(result)
    assert result.runs.workload.nunique() >= 10
    assert {len(nodes) for nodes in result.runs.query("workload == 'friedman'").nodes} == {1}


@pytest.mark.slow
def test_compare_rejects_linear_start_for_its_misses_where_it_is_supported():
    supported = [name for name in SUITES["standard"] if name != "fork"]
    assert_rejected_for_misses(compare(LINEAR_ONLY, workloads=supported, metric="work"))


def test_compare_rejects_recipe_that_does_not_support_a_workload():
    result = compare(LINEAR_ONLY, "adam(epochs=1)", "fork", metric="work")
    assert result.verdict == "rejected"
    assert "the candidate has status unsupported on fork" in result.reason


@pytest.mark.slow
def test_time_budget_is_measured_once_and_kept_by_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("TRAMLAB_CACHE", str(tmp_path))

    def collect_budgets(out, **options):
        options |= {"workloads": "collinear", "seeds": 1, "out": out}
        return set(run(recipes="irls", baseline="irls", **options).runs.budget_s)

    measured = collect_budgets("first")
    (cache_path,) = (tmp_path / "budgets").iterdir()
    assert measured == {float(cache_path.read_text())}
    cache_path.write_text("7.5")
    assert collect_budgets("first") == measured
    assert collect_budgets("second") == {7.5}
    assert collect_budgets("explicit", budget_s=2) == {2}


def test_workload_solved_by_initialization_is_noted_and_fails_validation():
    result = compare(LINEAR_ONLY, workloads="triangle-ordinal", seeds=1)
    assert "the start alone meets the target" in result.answer[-1]
    (validation,) = worth("triangle-ordinal", seeds=1)
    assert not validation.passed
    assert "linear start is only" in " ".join(validation.complaints)


def test_work_is_repeatable_and_similar_for_torch_adam():
    settings = "lr=0.05, epochs=60, average=0.1"
    recipes = [f"torch.optim.Adam({settings})", f"adam({settings})"]
    recipes.append(f"adam({settings}, fuse=False)")
    result = run(
        recipes=recipes, baseline=recipes[1], workloads="diamonds-tiers", metric="work", seeds=1
    )
    torch_work, work, unfused_work = result.runs.set_index("recipe").work_to_practical[recipes]
    assert unfused_work == work
    assert torch_work == pytest.approx(work, rel=0.1)


def test_compare_tunes_both_sides_from_their_own_settings():
    result = compare("adam(epochs=5)", None, "collinear", metric="work", seeds=1, tune=2)
    trials = pd.read_parquet(result.folder / "trials.parquet")
    baseline_recipes = list(trials.query("label == 'baseline'").recipe)
    assert len(set(baseline_recipes)) == len(result.summary.tuning) == 2
    assert baseline_recipes[0] == str(Optimizer.parse(BASELINE))


def test_curvature_autograd_and_declared_work_are_counted():
    work_per_row = []

    class CountingOptimizer(Optimizer):
        def start(self, problem):
            curvature, weights = problem.curvature(), problem.weights.clone().requires_grad_()
            with torch.enable_grad():
                loss = problem.differentiable_loss(weights).sum()
                for operation in (
                    lambda: curvature.times(problem.weights),
                    curvature.matrix,
                    lambda: torch.autograd.grad(loss, weights),
                    lambda: problem.work.declare(problem.train.rows, passes=5),
                ):
                    previous_work = problem.work.total
                    operation()
                    work_per_row.append((problem.work.total - previous_work) / problem.train.rows)
            stepper = Stepper(problem)
            stepper.step = lambda batch: Status.MAX_EPOCHS
            return stepper

    CausalFlowDAG(MIXED).fit(make_data(200), None, CountingOptimizer(), nodes=["y"])
    product, matrix, backward, declared = work_per_row
    assert (product, backward, declared) == (3, 2, 5)
    assert matrix > 10
