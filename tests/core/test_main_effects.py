"""Networks learn what the additive fit leaves, so that early stopping does not shrink effects."""

import numpy as np
import pandas as pd
import pytest
import torch

from support import capture_problem, fit_flow, get_weights, make_data
from tramlab import CS, CausalFlowDAG, ContinuousNode, I, OrdinalNode
from tramlab.data.scaling import ColumnScale
from tramlab.toolkit import WeightScorer

ROOTS = {"a": ContinuousNode(), "b": ContinuousNode(), "g": OrdinalNode(3)}


def make_spec(edge, **options):
    return ROOTS | {"y": ContinuousNode(dict.fromkeys(ROOTS, edge), **options)}


def simulate_outcome(row_count, seed, interaction=0.0):
    rng = np.random.default_rng(seed)
    a, b, g = *rng.normal(size=(2, row_count)), rng.integers(0, 3, row_count)
    y = 2 * np.sin(2 * a) + np.abs(b) + g + interaction * a * b + rng.logistic(size=row_count)
    return pd.DataFrame({"a": a, "b": b, "g": g, "y": y})


@pytest.mark.parametrize("row_count", [150, 600])
def test_flexible_node_is_as_good_as_its_additive_fit(row_count):
    test_data = simulate_outcome(5000, 99)
    differences = []
    for seed in range(5):
        data = simulate_outcome(row_count, seed)
        flexible, additive = (
            fit_flow(make_spec(edge), data, nodes=["y"], seed=seed)[0].nll(test_data, ["y"])["y"]
            for edge in ("ci", "cs")
        )
        differences.append(flexible - additive)
    assert np.median(differences) == pytest.approx(0, abs=1e-4)  # Refitted on all rows.
    assert np.mean(differences) < 0.01


def test_refit_repeats_the_selected_epochs_on_all_rows():
    data = simulate_outcome(800, 0, interaction=2)
    flow, result = fit_flow(make_spec("ci"), data, nodes=["y"])
    validation_nlls = [epoch["y"] for epoch in flow.history["val"] if epoch]
    best_epoch = int(np.argmin(validation_nlls))  # Epoch 0 is the additive fit.
    assert best_epoch > 0
    assert result["y"].epochs == len(validation_nlls) + 1 + best_epoch
    assert result["y"].nll == pytest.approx(flow.nll(data, ["y"])["y"], abs=1e-5)
    test_data = simulate_outcome(5000, 1, interaction=2)
    additive, _ = fit_flow(make_spec("cs"), data, nodes=["y"])
    assert flow.nll(test_data, ["y"])["y"] < additive.nll(test_data, ["y"])["y"] - 0.1


def test_fused_refits_equal_separate_ones():
    data = simulate_outcome(500, 0, interaction=2)
    data = data.assign(twin=simulate_outcome(500, 1).y + data.a * data.g, additive=data.a + data.b)
    data["additive"] += np.random.default_rng(2).logistic(size=500)
    spec = make_spec("ci")
    spec |= {"twin": spec["y"], "additive": spec["y"]}
    fused, unfused = (fit_flow(spec, data, fuse=fuse)[0].nll(data) for fuse in (True, False))
    assert fused == pytest.approx(unfused, abs=0.02)


def test_second_fit_starts_from_the_additive_fit_unless_networks_are_trained():
    data, spec = simulate_outcome(300, 0), make_spec("ci")
    flow, first = fit_flow(spec, data)
    assert not flow.node("y").has_trained_networks
    assert flow.fit(data)["y"].nll == pytest.approx(first["y"].nll, abs=0.02)
    at_marginal = CausalFlowDAG(spec)
    at_marginal.start_at_marginal(data)
    assert at_marginal.fit(data)["y"].nll == pytest.approx(first["y"].nll, abs=0.02)
    flow.fit(data, optimizer="adam", epochs=1)
    effects = flow.node("y").fitted_encoder.main_effects
    flow.fit(data)
    assert flow.node("y").fitted_encoder.main_effects is effects


def test_each_arm_gets_its_own_distribution():
    """The arms differ only in their upper tails, which a shift cannot express."""
    errors = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        t, noise = np.arange(400) % 2, rng.normal(size=400)
        data = pd.DataFrame({"t": t, "y": noise + t * noise.clip(0.8) - 0.8 * t})
        flow, _ = fit_flow({"t": OrdinalNode(2), "y": ContinuousNode({"t": "ci"})}, data)
        control, treated = (flow.sample(20_000, do={"t": t}, seed=0).y.mean() for t in (0, 1))
        errors.append(treated - control - data.groupby("t").y.mean().diff()[1])
    assert np.abs(errors).mean() < 0.03


@pytest.mark.parametrize("edge", ["cs", "ci"])
def test_rare_large_parent_values_keep_their_effect(edge):
    rng = np.random.default_rng(1)
    x = np.where(rng.random(6000) < 0.96, rng.normal(size=6000), -rng.uniform(30, 400, 6000))
    data = pd.DataFrame({"x": x, "y": x / 40 + rng.logistic(size=6000)})
    flow, _ = fit_flow({"x": ContinuousNode(), "y": ContinuousNode({"x": edge})}, data)
    for value in (-100, -300):
        median = flow.sample(2000, do={"x": value}, seed=0).y.median()
        assert median == pytest.approx(value / 40, abs=0.7)


def test_compression_is_strictly_increasing_and_leaves_the_bulk_unchanged():
    values = np.sort(np.r_[np.random.default_rng(0).normal(size=1000), -1e9, 1e3, 1e4])
    compressed = ColumnScale.from_values(values).for_network(values).compress(values)
    assert (np.diff(compressed) > 0).all()
    np.testing.assert_array_equal(compressed[1:-2], values[1:-2])
    assert np.abs(compressed).max() < 100


@pytest.mark.parametrize("terms", [[I("a", "b", "g")], [I("a"), CS("b", "g")]], ids=str)
def test_training_queries_and_files_agree_on_main_effects(terms, tmp_path):
    data = simulate_outcome(400, 0, interaction=2)
    flow, _ = fit_flow(ROOTS | {"y": ContinuousNode(terms=terms)}, data)
    flow.save(tmp_path / "model")
    loaded = CausalFlowDAG.load(tmp_path / "model").double()
    loss = -loaded.node_log_prob(data, ["y"])["y"].mean()
    loss.backward()
    assert loss.item() == pytest.approx(flow.nll(data)["y"], abs=1e-5)
    problem = capture_problem(loaded, "y", data)
    assert problem.loss().item() == pytest.approx(loss.item())
    torch.testing.assert_close(problem.gradient()[0], loaded.node("y").weights.grad)
    pd.testing.assert_frame_equal(loaded.sample(u=loaded.abduct(data, seed=0)), data)


def test_snapshots_are_scored_with_their_main_effects():
    spec, data, test_data = make_spec("ci"), simulate_outcome(400, 0, 2), make_data(200)
    snapshots = []

    def take_snapshot(training):
        snapshots.append((training.weights()["y"].numpy().copy(), training.main_effects()))

    flow, _ = fit_flow(spec, data, nodes=["y"], callback=take_snapshot)
    scorer = WeightScorer(spec, data, test_data, nodes=["y"])
    first_nll, last_nll = (scorer.compute_nlls(*snapshots[index])[0] for index in (0, -1))
    stopped, _ = fit_flow(spec, data, nodes=["y"], callback=lambda training: True)
    assert first_nll == pytest.approx(stopped.nll(test_data, ["y"])["y"], abs=1e-5)
    assert last_nll == pytest.approx(flow.nll(test_data, ["y"])["y"], abs=1e-5)


def test_without_main_effects_the_networks_hold_the_curves():
    data = simulate_outcome(600, 0)
    flow, _ = fit_flow(make_spec("cs", main_effects=False), data)
    assert not flow.node("y").fitted_encoder.main_effects
    restored = CausalFlowDAG(flow.spec)
    restored.start_at_marginal(data)
    restored.node("y").weights.data.copy_(get_weights(flow, "y"))
    assert restored.nll(data)["y"] == flow.nll(data)["y"]
