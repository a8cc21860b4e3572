"""Main effects of nodes with levels and of splines, against statsmodels and known truth."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from scipy.special import expit, softmax

from support import capture_problem, fit_flow, get_weights, make_data
from tramlab import CausalFlowDAG, ContinuousNode, NominalNode, OrdinalNode, UnsupportedError, Work
from tramlab.model.transforms import Cutpoints
from tramlab_plugins.multinomial.design import Design
from tramlab_plugins.multinomial.likelihood import LogitPoint

TRIAL = {"x": ContinuousNode(), "t": OrdinalNode(2)}
DATA = make_data(400).assign(m=lambda frame: (frame.k * 3 + frame.g) % 6, n=lambda frame: frame.k)
LEVEL_NODES = {
    "a": ContinuousNode(),
    "b": ContinuousNode(),
    "g": OrdinalNode(3),
    "k": OrdinalNode(4, {"a": "ci", "g": "ls", "b": "cs"}, cs_hidden=(4,)),
    "m": NominalNode(6, ["a", "g"]),
    "n": NominalNode(4, ["g", "b"]),
}


def draw_levels(rng, probabilities):
    return (rng.random((len(probabilities), 1)) > probabilities.cumsum(1)[:, :-1]).sum(1)


def estimate_level_effects(spec, data, optimizer="auto"):
    flow, _ = fit_flow(spec, data, None, optimizer, nodes=["y"])
    return (flow.pmf(data, "y", do={"t": 1}) - flow.pmf(data, "y", do={"t": 0})).mean(0)


def estimate_mnlogit_effects(levels, treatment, covariates):
    def make_features(values):
        return np.column_stack((np.ones(len(levels)), values, covariates))

    result = sm.MNLogit(levels, make_features(treatment)).fit(disp=False)
    treated, control = (result.predict(make_features(0 * treatment + value)) for value in (1, 0))
    return (treated - control).mean(0)


@pytest.fixture(scope="module")
def level_flow():
    return fit_flow(LEVEL_NODES, DATA, None, "handoff(auto, adam(epochs=2))", nodes=list("kmn"))


@pytest.mark.parametrize("level_count", [2, 3, 8, 200])
def test_converted_logits_give_their_softmax(level_count):
    cutpoints = Cutpoints((level_count,), level_count - 1)
    logits = np.random.default_rng(0).normal(size=(level_count, 9)) * np.geomspace(0.1, 1e4, 9)
    theta = torch.from_numpy(cutpoints.convert_logits(logits))[None]
    actual = cutpoints.compute_probabilities(cutpoints.to_coefficients(theta), None)
    np.testing.assert_allclose(actual, softmax(logits, 0), rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize(("level_count", "row_count"), [(2, 250), (4, 300), (5, 900)])
def test_default_fit_matches_mnlogit_in_a_randomized_trial(level_count, row_count):
    rng = np.random.default_rng(level_count)
    x, t = rng.normal(size=row_count), rng.integers(0, 2, row_count)
    logits = np.column_stack((x, t)) @ rng.normal(0, 0.7, (2, level_count))
    data = pd.DataFrame({"x": x, "t": t, "y": draw_levels(rng, softmax(logits, 1))})
    actual = estimate_level_effects(TRIAL | {"y": NominalNode(level_count, ["x", "t"])}, data)
    np.testing.assert_allclose(actual, estimate_mnlogit_effects(data.y.values, t, x), atol=0.01)


def test_nonlinear_confounder_is_adjusted_as_by_the_true_model():
    rng = np.random.default_rng(3)
    x = rng.normal(size=1200)
    t = (rng.logistic(size=1200) < x**2 - 1).astype(int)
    y = draw_levels(rng, softmax(np.column_stack((0 * x, t - x**2 + 0.5, x / 2)), 1))
    spec = TRIAL | {"y": NominalNode(3, ["x", "t"])}
    actual = estimate_level_effects(spec, pd.DataFrame({"x": x, "t": t, "y": y}))
    expected = estimate_mnlogit_effects(y, t, np.column_stack((x, x**2)))
    assert abs(estimate_mnlogit_effects(y, t, x) - expected).max() > 0.08
    np.testing.assert_allclose(actual, expected, atol=0.015)


def test_confounder_with_many_levels_is_adjusted_as_by_mnlogit():
    rng = np.random.default_rng(4)
    site = np.arange(2400) % 40
    risk = rng.uniform(-1.2, 1.2, 40)[site]
    t = (rng.logistic(size=2400) < 2 * risk).astype(int)
    y = draw_levels(rng, softmax(np.outer(risk, [0, 1, -0.5]), 1))
    spec = {"site": NominalNode(40), "t": OrdinalNode(2), "y": NominalNode(3, ["site", "t"])}
    actual = estimate_level_effects(spec, pd.DataFrame({"site": site, "t": t, "y": y}))
    expected = estimate_mnlogit_effects(y, t, np.eye(40)[site, 1:])
    np.testing.assert_allclose(actual, expected, atol=0.005)


@pytest.mark.parametrize(
    "node",
    [
        OrdinalNode(3, {"x": "ci", "t": "ci"}),
        OrdinalNode(5, {"x": "cs", "t": "ci"}),
        OrdinalNode(9, {"x": "ls", "t": "ci"}),
        NominalNode(15, ["x", "t"]),
    ],
)
def test_effect_on_the_middle_level_alone_is_kept(node):
    rng = np.random.default_rng(node.levels)
    middle, t = node.levels // 2, np.arange(170) % 2
    y = draw_levels(rng, softmax(2.4 * np.outer(t, np.eye(node.levels)[middle]), 1))
    data = pd.DataFrame({"x": rng.normal(size=170), "t": t, "y": y})
    expected = np.mean(y[t == 1] == middle) - np.mean(y[t == 0] == middle)
    actual = estimate_level_effects(TRIAL | {"y": node}, data)[middle]
    assert actual == pytest.approx(expected, rel=0.1)


def test_irrelevant_parent_with_many_levels_does_not_overfit():
    rng = np.random.default_rng(5)
    data = pd.DataFrame({"site": np.arange(3000) % 150, "y": rng.integers(0, 60, 3000)})
    spec = {"site": NominalNode(150), "y": NominalNode(60, ["site"])}
    flow, _ = fit_flow(spec, data[:1500], None, "multinomial", nodes=["y"])
    assert flow.nll(data[1500:], ["y"])["y"] < np.log(60) + 0.05


def test_separation_and_empty_levels_give_finite_probabilities():
    x = np.linspace(-1, 1, 120)
    data = pd.DataFrame({"x": x, "t": np.arange(120) % 2, "y": np.where(x > 0, 3, 1)})
    flow, result = fit_flow(TRIAL | {"y": NominalNode(5, ["x", "t"])}, data, nodes=["y"])
    assert result["y"].nll < 0.05
    assert flow.pmf(data, "y")[:, ::2].max() < 1e-6
    assert np.isfinite(flow.nll(data.assign(y=2), ["y"])["y"])


def test_logit_point_matches_the_node_and_finite_differences():
    flow, _ = fit_flow(LEVEL_NODES, DATA, None, "curves", nodes=["k"])
    problem = capture_problem(flow.double(), "k", DATA)
    data = problem.make_logit_data()
    design = Design(data)
    weights, direction = np.random.default_rng(6).normal(size=(2, 4, design.size))
    point = LogitPoint(data, design, weights, Work())
    problem.commit_logits(data, design.to_tables(weights))
    assert point.loss / len(DATA) == pytest.approx(problem.loss().item(), rel=1e-9)
    above, below = point.move_by(1e-5 * direction), point.move_by(-1e-5 * direction)
    slope = np.vdot(point.derivatives[0], direction)
    assert slope == pytest.approx((above.loss - below.loss) / 2e-5, rel=1e-6)
    expected = (above.derivatives[0] - below.derivatives[0]) / 2e-5
    np.testing.assert_allclose(point.multiply_hessian(direction), expected, atol=1e-5)


@pytest.mark.parametrize("name", "kmn")
def test_queries_agree_with_the_training_loss(level_flow, name):
    flow, result = level_flow
    assert flow.nll(DATA, [name])[name] == pytest.approx(result[name].nll, abs=1e-5)
    probabilities = flow.pmf(DATA, name)[np.arange(len(DATA)), DATA[name]]
    assert -np.log(probabilities).mean() == pytest.approx(result[name].nll, abs=1e-5)


def test_saved_flow_samples_and_abducts_with_its_logits(tmp_path):
    original, _ = fit_flow(LEVEL_NODES, DATA)
    original.save(tmp_path / "model")
    flow = CausalFlowDAG.load(tmp_path / "model")
    assert torch.equal(flow.log_prob(DATA), original.log_prob(DATA))
    restored = flow.sample(u=flow.abduct(DATA))
    intervention = {"a": 1.0, "b": 0.0, "g": 2}
    samples = flow.sample(20_000, do=intervention, seed=0)
    for name in "kmn":
        assert restored[name].tolist() == DATA[name].tolist()
        expected = flow.pmf(DATA[:1], name, do=intervention)[0]
        actual = np.bincount(samples[name], minlength=len(expected)) / len(samples)
        np.testing.assert_allclose(actual, expected, atol=0.012)


def test_log_prob_gradient_matches_finite_differences():
    flow = fit_flow(LEVEL_NODES, DATA, None, "handoff(multinomial, adam(epochs=2))")[0].double()
    flow.log_prob(DATA).sum().backward()
    for name in "km":
        weights = flow.node(name).weights
        generator = torch.Generator().manual_seed(0)
        step = 1e-7 * torch.randn(weights.shape, generator=generator, dtype=torch.float64)
        with torch.no_grad():
            before = flow.log_prob(DATA).sum()
            weights += step
            difference = (flow.log_prob(DATA).sum() - before).item()
        assert (weights.grad @ step).item() == pytest.approx(difference, rel=1e-2)


def test_fusion_of_different_level_counts_and_main_effects_changes_only_rounding():
    spec = LEVEL_NODES | {"k": NominalNode(8, ["a", "g"], main_effects=False)}
    recipe = "handoff(multinomial, adam(epochs=3, batch_size=100, lr=0.003))"
    fused, unfused = (
        fit_flow(spec, DATA, None, recipe, nodes=list("kmn"), fuse=fuse) for fuse in (True, False)
    )
    for name in "kmn":
        assert fused[1][name].nll == pytest.approx(unfused[1][name].nll, abs=1e-5)
        actual, expected = get_weights(fused[0], name), get_weights(unfused[0], name)
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("recipe", ["curves", "linear_start", "multinomial"])
def test_convex_stage_replaces_the_logits_of_an_earlier_fit(recipe):
    expected = fit_flow(LEVEL_NODES, DATA, None, recipe, nodes=["m"])[1]["m"].nll
    flow, _ = fit_flow(LEVEL_NODES, DATA, nodes=["m"])
    actual = flow.fit(DATA, None, recipe, nodes=["m"])["m"].nll
    assert actual == pytest.approx(expected, abs=0.01)
    assert flow.nll(DATA, ["m"])["m"] == pytest.approx(actual, abs=1e-5)


def test_multinomial_rejects_a_node_without_logits():
    with pytest.raises(UnsupportedError, match="multinomial cannot fit 'a', 'b', 'g'"):
        fit_flow(LEVEL_NODES, DATA, None, "multinomial")


@pytest.mark.parametrize(("edge", "support"), [("ci", "real"), ("cs", "auto"), ("ci", "count")])
def test_flexible_spline_has_the_effect_of_the_true_regression(edge, support):
    rng = np.random.default_rng(7)
    x = rng.uniform(-2, 2, 250)
    t = (rng.random(250) < expit(x**2 - 1.3)).astype(int)
    y = 80 - 8 * x**2 + 9 * t + 3 * rng.logistic(size=250)
    data = pd.DataFrame({"x": x, "t": t, "y": y.round() if support == "count" else y})
    spec = TRIAL | {"y": ContinuousNode(dict.fromkeys("xt", edge), "spline", support=support)}
    flow, result = fit_flow(spec, data)
    treated, control = (flow.sample(4000, do={"t": value}, seed=0).y.mean() for value in (1, 0))
    regression = sm.OLS(y, np.column_stack((t, x**0, x**2))).fit()
    assert treated - control == pytest.approx(regression.params[0], abs=regression.bse[0])
    assert flow.nll(data, ["y"])["y"] == pytest.approx(result["y"].nll, abs=1e-4)


@pytest.mark.parametrize("recipe", ["curves", "linear_start"])
def test_spline_interpolates_the_bernstein_start(recipe):
    nlls = []
    for transform, options in (("spline", {}), ("bernstein", {"n_coeffs": 18})):
        spec = LEVEL_NODES | {"y": ContinuousNode({"a": "cs", "g": "ls"}, transform, options)}
        flow, result = fit_flow(spec, DATA, None, recipe, nodes=["y"])
        assert flow.nll(DATA, ["y"])["y"] == pytest.approx(result["y"].nll, abs=1e-5)
        nlls.append(result["y"].nll)
    assert nlls[0] == pytest.approx(nlls[1], abs=0.005)
