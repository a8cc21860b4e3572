"""The paper's workloads: their true values against independent simulations, and their estimates."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

from support import get_reference_path
from tramlab import CausalFlowDAG, TramlabError, plugins
from tramlab_harness.config import Config
from tramlab_missions import CausalQuery, synthetic

WORKLOADS = plugins().get_classes("workloads")
SIMULATED_ROW_COUNT = 200_000
TRIANGLE_SHIFTS = {
    "paper-triangle-linear": lambda x2: 0.3 * x2,
    "paper-triangle-atan": lambda x2: -0.75 * np.arctan(5 * (x2 + 0.12)),
    "paper-triangle-sin": lambda x2: -2 * np.sin(3 * x2) - x2,
    "paper-triangle-mixed": lambda x2: -0.5 * np.exp(x2),
}
CUTPOINTS = (-2, 0.42, 1.02)


@cache
def fit_workload(name):
    """Return a default fit to 3,000 rows of the workload `name`, and its queries by name."""
    workload = WORKLOADS[name](rows=3000)
    split, flow = workload.split(11), CausalFlowDAG(workload.spec())
    flow.fit(split.train, split.val)
    return flow, {query.name: query for query in workload.evaluate_causal_queries(flow, split)}


def simulate_triangle(name, x1, rng):
    x2 = (rng.logistic(size=len(x1)) - 2 * x1) / 5
    shift, noise = -0.2 * x1 + TRIANGLE_SHIFTS[name](x2), rng.logistic(size=len(x1))
    x3 = np.digitize(shift + noise, CUTPOINTS) if "mixed" in name else (noise - shift) / 0.63
    return pd.DataFrame({"x1": x1, "x2": x2, "x3": x3})


def assert_distribution_matches(query, values, samples, tolerance=0.006):
    """Compare the density or pmf `values`, on the grid of `query`, with `samples` by their CDFs."""
    if query.kind == "pmf":
        cdf = np.cumsum(values)
    else:
        cdf = integrate.cumulative_simpson(values, x=query.grid, initial=0)
    np.testing.assert_allclose(cdf, stats.ecdf(samples).cdf.evaluate(query.grid), atol=tolerance)


@pytest.mark.parametrize("name", TRIANGLE_SHIFTS)
def test_triangle_truths_match_simulation(name):
    rng = np.random.default_rng(1)
    rows = WORKLOADS[name]().simulate(rng, 20_000)
    expected = simulate_triangle(name, rows.x1.to_numpy(), rng)
    assert stats.ks_2samp(rows.x3, expected.x3).pvalue > 1e-3
    np.testing.assert_allclose(rows.corr(), expected.corr(), atol=0.03)

    first_weight, second_weight, x2_effect, distribution = fit_workload(name)[1].values()
    assert (first_weight.truth, second_weight.truth) == (2, -0.2)
    if x2_effect.kind == "scalar":
        assert x2_effect.truth == 0.3
    else:
        curve = TRIANGLE_SHIFTS[name](x2_effect.grid)
        np.testing.assert_allclose(x2_effect.truth, curve - curve.mean(), atol=1e-12)
    intervened = simulate_triangle(name, np.full(SIMULATED_ROW_COUNT, -1.0), rng)
    assert_distribution_matches(distribution, distribution.truth, intervened.x3)


@pytest.mark.parametrize("name", TRIANGLE_SHIFTS)
def test_triangle_estimates_have_sign_convention_of_truths(name):
    flow, queries = fit_workload(name)
    first_weight, _, x2_effect, distribution = queries.values()
    assert first_weight.compute_error() < 0.5  # Four standard errors.
    assert x2_effect.compute_error() < np.abs(x2_effect.truth).max()
    samples = flow.sample(50_000, do={"x1": -1}, seed=0).x3
    assert_distribution_matches(distribution, distribution.estimate, samples, 0.012)


@pytest.mark.parametrize("value", [-3, -2, 0])
def test_vaca_truths_and_estimates_match_simulation(value):
    flow, queries = fit_workload("paper-vaca")
    mean, density = (queries[f"{symbol}(x3 | do(x2={value}))"] for symbol in "Ep")
    rng = np.random.default_rng(2)
    rows = synthetic.PaperVaca().simulate(rng, SIMULATED_ROW_COUNT)
    x3 = rows.x3 + 0.25 * (value - rows.x2)  # Keeps each row's noise.
    assert mean.truth == pytest.approx(x3.mean(), abs=0.02)
    assert_distribution_matches(density, density.truth, x3)
    samples = flow.sample(50_000, do={"x2": value}, seed=0).x3
    assert mean.estimate == pytest.approx(samples.mean(), abs=0.04)
    assert_distribution_matches(density, density.estimate, samples, 0.012)


def test_carefl_truths_follow_from_noise_of_observation():
    rows = synthetic.PaperCarefl().simulate(np.random.default_rng(3), 20_000)
    noise3 = 6.0104 * rows.x3 - rows.x1 - rows.x2**3 / 2
    noise4 = 1.9114 * rows.x4 + rows.x2 - rows.x1**2 / 2
    for noise in (noise3, noise4):
        assert stats.kstest(noise, stats.laplace(scale=0.5**0.5).cdf).pvalue > 1e-3
    x3, x4 = fit_workload("paper-carefl")[1].values()
    # The observation has x1 = 2 and x2 = 1.5, and the noise terms 1.4 and -1.
    np.testing.assert_allclose(x3.truth, (2 + x3.grid**3 / 2 + 1.4) / 6.0104, atol=1e-4)
    np.testing.assert_allclose(x4.truth, (-1.5 + x4.grid**2 / 2 - 1) / 1.9114, atol=1e-4)
    assert np.interp(1.5, x3.grid, x3.estimate) == pytest.approx(0.84645, abs=1e-3)
    assert np.interp(2, x4.grid, x4.estimate) == pytest.approx(-0.26159, abs=1e-3)


def test_carefl_truths_match_published_curves():
    published = pd.read_csv(get_reference_path("carefl_counterfactuals.csv"))
    x3, x4 = fit_workload("paper-carefl")[1].values()
    np.testing.assert_allclose(np.transpose([x3.grid, x3.truth, x4.truth]), published, atol=1e-4)


def test_paper_mission_has_every_paper_workload():
    names = {entry.name for entry in Config.from_file("run", "paper", {}).workloads}
    assert names == {name for name in WORKLOADS if name.startswith("paper-")}


def test_error_depends_on_kind():
    assert CausalQuery("q", truth=2, estimate=1.5).compute_error() == 0.5
    values = {"grid": [0, 1, 2], "truth": [0.2, 0.3, 0.5], "estimate": [0.5, 0.2, 0.3]}
    assert CausalQuery("q", kind="curve", **values).compute_error() == pytest.approx(0.3)
    assert CausalQuery("q", kind="pmf", **values).compute_error() == pytest.approx(0.3)
    grid = np.linspace(-8, 8, 400)
    truth, estimate = stats.norm.pdf(grid), stats.norm.pdf(grid, 1)
    query = CausalQuery("q", kind="density", grid=grid, truth=truth, estimate=estimate)
    assert query.compute_error() == pytest.approx(2 * stats.norm.cdf(0.5) - 1, abs=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": "line"}, "kind must be one of .* got 'line'"),
        ({"grid": [0, 1]}, "takes no grid"),
        ({"kind": "curve"}, "needs a grid .* got None"),
        ({"kind": "curve", "grid": [1, 0]}, "increasing"),
        ({"kind": "pmf", "grid": ["a", "b"]}, "numbers"),
        ({"kind": "curve", "grid": [0, 1], "truth": [0, 0]}, r"estimate must have shape \(2,\)"),
        ({"truth": np.nan}, "truth must be finite"),
    ],
)
def test_invalid_query_is_rejected(arguments, message):
    with pytest.raises(TramlabError, match=f"Causal query 'q': .*{message}"):
        CausalQuery("q", **{"truth": 0, "estimate": 0} | arguments)
