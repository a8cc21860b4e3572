"""Warps that are chosen given a node's parents, against simulations with a known truth."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate

from tramlab import CausalFlowDAG, ContinuousNode, NominalNode, OrdinalNode

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

EFFECT = 1.5


def simulate_additive(make_term, row_count=1200, seed=31):
    """Return rows of `y = make_term(x) + EFFECT * t + noise`, with a right-skewed `x`."""
    rng = np.random.default_rng(seed)
    x, t = rng.lognormal(0, 1.1, row_count), rng.integers(0, 2, row_count)
    y = make_term(x) + EFFECT * t + 0.4 * rng.logistic(size=row_count)
    return pd.DataFrame({"x": x, "t": t, "y": y})


def fit_data(data, edge="ls", **options):
    outcome = ContinuousNode({"x": edge, "t": "ls"}, **options)
    flow = CausalFlowDAG({"x": ContinuousNode(), "t": OrdinalNode(2), "y": outcome}, seed=0)
    return flow, flow.fit(data, seed=0)["y"]


def compute_row_effects(flow, data):
    latents = flow.abduct(data, seed=0)
    treated, control = (flow.sample(u=latents, do={"t": level}).y for level in (1, 0))
    return treated - control


@pytest.mark.parametrize(
    ("make_term", "edge", "support", "row_count"),
    [
        (lambda x: 3 * x - 5, "ls", "auto", 1200),
        (lambda x: 3 * x - 5, "ls", "auto", 6000),  # Subsampled.
        (lambda x: 3 * x + 5, "ls", "auto", 1200),
        (lambda x: 3 * x + 5, "ls", (0, None), 1200),
        (lambda x: -3 * x - 7, "ls", "auto", 1200),
        (lambda x: 3 * x + 5, "ls", (0, 500), 1200),
        (lambda x: np.log(x) ** 3, "cs", "auto", 1200),
        (lambda x: 3 * x + 5, "ci", "auto", 1200),
    ],
)
def test_additive_effect_is_constant_into_the_tails(make_term, edge, support, row_count):
    data = simulate_additive(make_term, row_count)
    flow, result = fit_data(data, edge, support=support)
    assert result.support != "real"
    effects = compute_row_effects(flow, data)
    assert effects.mean() == pytest.approx(EFFECT, rel=0.1)
    assert effects[data.x.nlargest(20).index].mean() == pytest.approx(EFFECT, rel=0.25)


def test_additive_effect_on_counts_is_constant_into_the_tail():
    data = simulate_additive(lambda x: 3 * x + 5).assign(y=lambda rows: np.rint(4 * rows.y))
    flow, result = fit_data(data)
    assert result.support == "count"
    effects = compute_row_effects(flow, data)
    assert effects[data.x.nlargest(20).index].mean() == pytest.approx(4 * EFFECT, rel=0.25)


@pytest.mark.parametrize("edge", ["ls", "cs"])
def test_multiplicative_noise_keeps_the_logarithm(edge):
    data = simulate_additive(np.log).assign(
        x=lambda rows: np.log(rows.x), y=lambda rows: np.exp(rows.y / 2)
    )
    flow, result = fit_data(data, edge)
    assert "log scale" in result.support_note
    expected = data.y * np.exp(-EFFECT / 2 * data.t) * np.expm1(EFFECT / 2)
    assert compute_row_effects(flow, data).mean() == pytest.approx(expected.mean(), rel=0.12)


@pytest.mark.parametrize("level_count", [30, 150])
def test_skewed_level_effects_get_no_warp(level_count):
    rng = np.random.default_rng(5)
    site = np.arange(2400) % level_count
    y = 6 + 5 * rng.lognormal(0, 1.2, level_count)[site] + rng.normal(size=len(site))
    spec = {"site": NominalNode(level_count), "y": ContinuousNode({"site": "ls"})}
    result = CausalFlowDAG(spec).fit(pd.DataFrame({"site": site, "y": y}), nodes=["y"])["y"]
    assert result.support_note == "numbers from 0"


def test_outlier_in_a_large_table_does_not_bias_the_effect():
    data = simulate_additive(lambda x: 3 * x + 5, 20_000)
    data.loc[7, "y"] = 1e7
    effects = compute_row_effects(fit_data(data)[0], data.drop(index=7))
    assert effects.mean() == pytest.approx(EFFECT, rel=0.1)


@pytest.mark.parametrize("support", ["auto", (0, 500)])
def test_bounds_hold_without_the_logarithm(support, tmp_path):
    data = simulate_additive(lambda x: 3 * x + 5)
    flow, result = fit_data(data, support=support)
    assert "scale" not in result.support_note
    flow.save(tmp_path / "model")
    flow = CausalFlowDAG.load(tmp_path / "model").double()
    assert flow.nll(data)["y"] == pytest.approx(result.nll, abs=1e-4)

    do = {"x": np.linspace(-5, 300, 500), "t": 0}
    samples = flow.sample(500, do=do, seed=0)
    assert 0 < samples.y.min() < data.y.min()
    assert support == "auto" or data.y.max() < samples.y.max() < 500
    restored = flow.sample(u=flow.abduct(samples), do=do)
    np.testing.assert_allclose(restored.y, samples.y, rtol=1e-6)

    grid = pd.DataFrame({"x": -0.6, "t": 0, "y": np.geomspace(1e-3, 30, 4000)})
    density = flow.node_log_prob(grid, ["y"])["y"].detach().exp().numpy()
    assert integrate.trapezoid(density, grid.y) == pytest.approx(1, abs=1e-3)
