"""The training loop: fusion, freezing, schedules, callbacks, history and determinism."""

import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from support import LINEAR, MIXED, fit_flow, get_weights, make_data
from tramlab import CausalFlowDAG, ContinuousNode, OrdinalNode, Recipe, Status, TramlabError
from tramlab.data import memory
from tramlab.model import likelihood
from tramlab.spec import spec_from_dict
from tramlab.training import loop
from tramlab_missions.synthetic import Wide
from tramlab_plugins import Adam

TRAIN, VAL = make_data(), make_data(200, seed=1)
RAGGED = {
    "a": ContinuousNode(),
    "b": ContinuousNode({"a": "ci"}),
    "g": OrdinalNode(3, {"a": "ci"}),
    "y": ContinuousNode({"a": "ci", "b": "ci", "g": "ls"}),
    "k": OrdinalNode(4, {"a": "ci", "g": "ci", "b": "ls"}),
}


def get_history(flow, key, name):
    return [epoch[name] for epoch in flow.history[key]]


@pytest.mark.parametrize("spec", [LINEAR, RAGGED])
@pytest.mark.parametrize("recipe", ["adam", "sgd(lr=0.05)", "kfac"])
def test_fused_and_unfused_agree_through_decay_and_freezing(spec, recipe):
    options = {
        "epochs": 40,
        "batch_size": 200,
        "schedule": "plateau(patience=2)",
        "freeze_patience": 4,
        "min_delta": 1e-2,
    }
    flows = [CausalFlowDAG(spec) for _ in range(2)]
    for flow, fuse in zip(flows, (True, False)):
        flow.fit(TRAIN, VAL, recipe, fuse=fuse, **options)
    assert len(set(flows[0].history["frozen"].values())) > 1
    assert flows[0].history["frozen"] == flows[1].history["frozen"]
    assert flows[0].nll(VAL) == pytest.approx(flows[1].nll(VAL), abs=1e-4)


def test_fusion_stacks_nodes():
    def count_updates(fuse):
        calls, workload = [], Wide(nodes=9, rows=100)
        fit_flow(
            workload.spec(),
            workload.split().train,
            None,
            "adam",
            epochs=1,
            fuse=fuse,
            callback=calls.append,
        )
        return len(calls)

    assert (count_updates(True), count_updates("auto"), count_updates(False)) == (2, 2, 9)


@pytest.mark.parametrize("fuse", [True, False])
def test_frozen_node_does_no_work_and_leaves_others_unchanged(fuse):
    unfrozen = fit_flow(RAGGED, TRAIN, VAL, "adam", epochs=30, fuse=fuse)[0]
    recipe = "mix(default=adam(epochs=30), nodes={'b': adam(freeze_patience=2, min_delta=1.0)})"
    flow, result = fit_flow(RAGGED, TRAIN, VAL, recipe, fuse=fuse)
    assert flow.history["frozen"] == {"b": 3}
    assert result["b"].status is Status.FROZEN
    assert get_history(flow, "val", "y") == pytest.approx(
        get_history(unfrozen, "val", "y"), abs=1e-5 if fuse else 0, rel=0
    )
    for name, epochs in (("b", 3), ("y", 30)):
        work = result[name].work
        assert (work.forward_rows, work.backward_rows, work.validation_rows) == (
            epochs * 600,
            epochs * 600,
            epochs * 200,
        )


def test_adam_records_history_without_freezing():
    flow, result = fit_flow(MIXED, TRAIN, VAL, "adam", epochs=7, learning_rate=0.02, batch_size=100)
    assert {node.status for node in result.values()} == {Status.MAX_EPOCHS}
    assert result["y"].steps == 42
    assert get_history(flow, "lr", "y") == [0.02] * 7
    assert flow.history["frozen"] == {}
    assert flow.history["val"][-1] == pytest.approx(flow.nll(VAL), abs=1e-6)
    assert {name: node.nll for name, node in result.items()} == pytest.approx(
        flow.nll(TRAIN), abs=1e-6
    )
    assert np.all(np.diff([0, *flow.history["time"], result.seconds]) > 0)


def test_learning_rate_can_be_set_per_node():
    flow = fit_flow(LINEAR, TRAIN, None, "adam", epochs=2, learning_rate={"y": 0.1})[0]
    assert flow.history["lr"][0] == {"a": 0.01, "g": 0.01, "y": 0.1, "k": 0.01}


@pytest.mark.parametrize(
    "template", ["{}", "mix(default={})", "handoff(linear_start, mix(nodes={{'y': {}}}))"]
)
@pytest.mark.parametrize(("name", "value"), [("patience", 4), ("rate", 0.01)])
def test_option_sets_setting_of_auto(template, name, value):
    actual, expected, default = (
        fit_flow(RAGGED, TRAIN, VAL, template.format(text), nodes=["y"], **options)[0].history[
            "val"
        ]
        for text, options in [("auto", {name: value}), (f"auto({name}={value})", {}), ("auto", {})]
    )
    assert actual == expected
    assert actual != default


def test_option_that_is_a_recipe_setting_does_not_override_its_stages():
    @dataclass(frozen=True, kw_only=True)
    class TwoRates(Recipe):
        lr: float = 0.1

        def plan(self, node):
            return Adam(lr=self.lr, epochs=1), Adam(lr=self.lr / 2, epochs=1)

    flow, result = fit_flow(LINEAR, TRAIN, None, TwoRates, learning_rate=0.04, batch_size=200)
    assert get_history(flow, "lr", "y") == [0.04, 0.02]
    assert result["y"].steps == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [({"patiense": 400}, "Did you mean 'patience'"), ({"patience": 0}, "patience")],
)
def test_invalid_option_of_auto_raises(options, message):
    with pytest.raises(TramlabError, match=message):
        fit_flow(LINEAR, TRAIN, **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_cast_to_low_precision_raises_and_leaves_flow_unchanged(dtype):
    flow = fit_flow(LINEAR, TRAIN)[0]
    expected = flow.nll(VAL)
    for module in (flow, torch.nn.Sequential(flow)):
        with pytest.raises(TramlabError, match=f"dtype={dtype}.*torch.float32"):
            module.to(dtype)
    assert flow.nll(VAL) == expected


def test_model_saved_in_float16_loads_as_float32(tmp_path):
    flow = fit_flow(LINEAR, TRAIN)[0]
    expected = flow.nll(VAL)
    flow.nodes.half()
    flow.save(tmp_path / "model")
    assert CausalFlowDAG.load(tmp_path / "model").nll(VAL) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_changes_no_fit_or_query(dtype):
    def compute_results():
        flow = fit_flow(MIXED, TRAIN, epochs=3)[0]
        flow.fit_classical(TRAIN, nodes=["g"])
        return [
            get_weights(flow, "y"),
            list(flow.nll(VAL).values()),
            flow.log_prob(VAL).detach(),
            flow.node_log_prob(VAL)["y"].detach(),
            flow.sample(50, seed=0),
            flow.abduct(VAL, seed=0),
            flow.pmf(VAL, "k", do={"a": 1.0}),
            flow.shift_curve("k", "a", [0.0, 1.0]),
            flow.ls_coefficients().estimate,
        ]

    with torch.autocast("cpu", dtype):
        results = compute_results()
        assert torch.is_autocast_enabled("cpu")
    for actual, expected in zip(results, compute_results()):
        np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected))


def test_keywords_of_node_table_are_case_insensitive():
    tables = {
        "Age": {"kind": "Continuous", "transform": "Spline", "support": "REAL"},
        "Arm": {"kind": "ORDINAL", "levels": ["No", "Yes"], "parents": {"Age": "LS"}},
        "Y": {"kind": "continuous", "terms": [{"cs": ["Age"]}, {"i": "Arm"}]},
    }
    assert spec_from_dict(tables) == {
        "Age": ContinuousNode(transform="spline", support="real"),
        "Arm": OrdinalNode(["No", "Yes"], {"Age": "ls"}),
        "Y": ContinuousNode({"Age": "cs", "Arm": "ci"}),
    }
    with pytest.raises(TramlabError, match="unknown parent 'age'"):
        spec_from_dict(tables | {"Z": {"kind": "continuous", "parents": {"age": "ls"}}})


def test_plateau_lowers_each_rate_before_freezing():
    options = {"schedule": "plateau", "plateau_patience": 6, "freeze_patience": 2}
    flow = fit_flow(MIXED, TRAIN, VAL, "adam", epochs=500, **options)[0]
    assert len(flow.history["train"]) == max(flow.history["frozen"].values()) < 500
    assert min(flow.history["frozen"].values()) >= 7


@pytest.mark.parametrize(("schedule", "peak"), [("cosine", 0), ("onecycle", 5)])
def test_schedule_peaks_at_expected_epoch(schedule, peak):
    rates = get_history(
        fit_flow(LINEAR, TRAIN, None, "adam", epochs=20, batch_size=50, schedule=schedule)[0],
        "lr",
        "y",
    )
    assert np.argmax(rates) == peak
    assert rates[-1] < rates[peak] / 50


def test_restore_best_returns_each_nodes_best_epoch():
    flow = fit_flow(
        MIXED, TRAIN[:100], VAL, "adam", epochs=150, learning_rate=0.05, restore_best=True
    )[0]
    assert flow.nll(VAL) == pytest.approx(
        {name: min(get_history(flow, "val", name)) for name in MIXED}, abs=1e-6
    )
    assert flow.nll(VAL)["y"] < get_history(flow, "val", "y")[-1] - 0.01


def test_restored_earlier_step_is_not_reported_as_optimum():
    flow, result = fit_flow(
        LINEAR, TRAIN, VAL.assign(y=VAL.y.to_numpy()[::-1]), "lbfgs", restore_best=True
    )
    assert result["y"].status is Status.RESTORED
    assert flow.ls_coefficients().query("node == 'y'").std_error.isna().all()


def test_refit_continues_and_lifts_increments_at_their_bound():
    flow = CausalFlowDAG(LINEAR)
    exact = flow.fit_classical(TRAIN).nll
    assert (get_weights(flow, "y") < -20).any()
    assert (
        exact < flow.fit(TRAIN, optimizer="adam", epochs=1, learning_rate=1e-4).nll < exact + 2e-3
    )
    assert (get_weights(flow, "y") > -20).all()


def test_seed_determines_weights_and_global_state_is_unchanged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    first, repeated, other = (
        get_weights(fit_flow(MIXED, TRAIN, None, "adam", epochs=2, seed=seed)[0], "y")
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()
    assert torch.get_default_dtype() == torch.float32
    assert not list(tmp_path.iterdir())


def test_callback_stops_fit_and_sees_final_weights():
    snapshots = []
    flow, result = fit_flow(
        MIXED,
        TRAIN,
        VAL,
        callback=lambda fit: snapshots.append(fit.weights()) or len(snapshots) == 25,
    )
    assert len(snapshots) == 25
    assert result["y"].status is Status.STOPPED
    assert all(torch.equal(snapshots[-1][name].float(), get_weights(flow, name)) for name in MIXED)


def test_exception_leaves_flow_unchanged():
    flow = fit_flow(LINEAR, TRAIN, None, "adam", epochs=1)[0]
    before = get_weights(flow, "y")
    with pytest.raises(ZeroDivisionError):
        flow.fit(TRAIN, optimizer="lbfgs", callback=lambda fit: fit.steps()["y"] > 2 and 1 / 0)
    assert torch.equal(before, get_weights(flow, "y"))


def test_large_data_paths_give_the_same_fit(monkeypatch):
    small, expected = fit_flow(RAGGED, TRAIN, VAL, "adam", epochs=4, batch_size=100)
    monkeypatch.setattr(memory, "CACHE_BYTES", 0)
    monkeypatch.setattr(likelihood, "_MAX_PENDING_ELEMENTS", 500)
    monkeypatch.setattr(memory, "CPU_TILE_SIZE", 1)
    monkeypatch.setattr(loop, "MEMORY_BUDGET_BYTES", 1)
    large, actual = fit_flow(RAGGED, TRAIN, VAL, "adam", epochs=4, batch_size=100)
    assert actual.nll == pytest.approx(expected.nll, abs=1e-5)
    assert large.history["train"][-1] == pytest.approx(small.history["train"][-1], abs=1e-5)


def test_default_fit_imports_no_slow_modules():
    code = """
import sys, numpy, pandas, tramlab
data = pandas.DataFrame(numpy.random.default_rng(0).normal(size=(99, 2)), columns=["a", "y"])
spec = {"a": tramlab.ContinuousNode(), "y": tramlab.ContinuousNode({"a": "ci"})}
tramlab.CausalFlowDAG(spec).fit(data)
heavy = ("torch._dynamo", "optuna", "matplotlib", "pytorch_optimizer", "tramlab_harness")
print([name for name in heavy if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(
    "recipe", ["auto", "adam", "eigen_adam", "kfac", "gauss_newton", "lbfgs", "schedule_free"]
)
def test_cuda_agrees_with_the_cpu(recipe, tmp_path):
    expected = fit_flow(RAGGED, TRAIN, VAL, recipe, epochs=5)[0].nll(VAL)
    flow = CausalFlowDAG(RAGGED, device="cuda")
    flow.fit(TRAIN, VAL, recipe, epochs=5)
    assert flow.nll(VAL) == pytest.approx(expected, abs=2e-3)
    np.testing.assert_allclose(flow.sample(u=flow.abduct(VAL)), VAL[list(RAGGED)], atol=1e-6)
    np.testing.assert_allclose(flow.pmf(VAL, "k", do={"a": 0.0}).sum(1), 1)
    flow.save(tmp_path / "model")
    assert CausalFlowDAG.load(tmp_path / "model").nll(VAL) == pytest.approx(flow.nll(VAL), abs=1e-4)


def test_stop_in_first_epoch_keeps_progress():
    data = make_data(20_000).assign(y=lambda rows: rows.y + 3 * rows.a.abs())
    spec = {"a": ContinuousNode(), "y": ContinuousNode({"a": "ci"})}
    recipe = "handoff(linear_start, adam(lr=0.03, batch_size=100, restore_best=True))"
    stopped = fit_flow(
        spec, data, VAL, recipe, nodes=["y"], callback=lambda fit: fit.steps()["y"] > 150
    )
    assert stopped[1].nll < fit_flow(spec, data, VAL, "linear_start", nodes=["y"])[1].nll - 0.1
