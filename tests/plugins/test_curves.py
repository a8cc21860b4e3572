import os

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st

from support import MIXED, capture_problem, fit_flow, make_data, make_perturbed_flow
from tramlab import (
    CausalFlowDAG,
    ContinuousNode,
    FitWarning,
    Hinges,
    OrdinalNode,
    Status,
    UnsupportedError,
)
from tramlab.optim import convex

GRID = np.linspace(-1.9, 1.9, 77)
CONFOUNDED = {
    "x": ContinuousNode(),
    "t": OrdinalNode(2),
    "y": ContinuousNode({"x": "cs", "t": "ls"}),
}
# The treatment's log odds, and the outcome's curve.
CONFOUNDERS = {
    "square": (lambda x: x**2, lambda x: x + 0.3 * x**2),
    "corner": (lambda x: 2 * abs(x) - 1, lambda x: x + 0.5 * abs(x)),
    "cubic": (lambda x: x**3 - 2 * x, lambda x: 0.15 * x**3),
    "step": (lambda x: 3 * (x > 0.5) - 1.5, lambda x: x + 0.6 * (x > 0.5)),
    "ripple": (lambda x: 2 * np.sin(4 * x), lambda x: x + 0.4 * np.sin(4 * x)),
}


def simulate_curve(curve, row_count, seed=0, log_odds=np.zeros_like):
    """Simulate `y = curve(x) + noise`, and a treatment `t` with `log_odds(x)` and no effect."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, row_count)
    t = (rng.logistic(size=row_count) < log_odds(x)).astype(int)
    return pd.DataFrame({"x": x, "t": t, "y": curve(x) + rng.logistic(size=row_count)})


def compute_curve_error(data, curve):
    """Fit `y`, and return the RMS error of its shift against `curve`, up to a constant."""
    flow, result = fit_flow(CONFOUNDED, data, nodes=["y"])
    assert (result["y"].status, result["y"].epochs) == (Status.FROZEN, 1)
    assert result["y"].nll == pytest.approx(flow.nll(data, ["y"])["y"], abs=1e-5)
    return np.std(flow.shift_curve("y", "x", GRID) + curve(GRID))


def make_hinges(input_index, knots):
    knots = np.array(knots)
    return Hinges(np.full(len(knots), input_index), knots, np.where(knots < 0, -1.0, 1.0))


@pytest.mark.parametrize("edge", ["cs", "ci"])
@pytest.mark.parametrize("hidden", [(5,), (6, 2), (5, 4, 3)])
@pytest.mark.parametrize("name", ["y", "k"])
@given(seed=st.integers(0, 999), main_effects=st.booleans())
def test_committed_network_matches_hinged_form_loss(name, hidden, edge, seed, main_effects):
    options = {"parents": {"a": edge, "g": "ls"}, "cs_hidden": hidden, "ci_hidden": hidden}
    options["main_effects"] = main_effects
    spec = MIXED | {"y": ContinuousNode(**options), "k": OrdinalNode(4, **options)}
    problem = capture_problem(make_perturbed_flow(spec, make_data(80)), name, make_data(80))
    start = problem.convex_point()
    form = start.form.bent(make_hinges(0 if edge == "ci" else 2, [-0.7, 0.1, 1.2]))
    effects = np.random.default_rng(seed).normal(0, 3, form.weight_count)
    point = form.at(np.concatenate((effects, start.x[3:])))
    problem.commit(point)
    assert problem.differentiable_loss(problem.weights).item() == pytest.approx(point.loss)


def test_hinged_form_matches_logistic_regression_on_hinges():
    data = simulate_curve(np.sin, 500, log_odds=np.square)
    spec = {"x": ContinuousNode(), "t": OrdinalNode(2, {"x": "cs"})}
    form = capture_problem(make_perturbed_flow(spec, data), "t", data).convex_point().form
    point = form.bent(make_hinges(0, [-1.0, 0.0, 0.5])).at(np.zeros(5))
    for _ in range(10):
        point = point.form.at(point.x + point.newton[0])
    z = (data.x - data.x.mean()) / data.x.std(ddof=0)
    design = sm.add_constant(
        np.column_stack([z, *(np.maximum(z - knot, 0) for knot in (-1, 0, 0.5))])
    )
    assert point.loss == pytest.approx(-sm.Logit(data.t, design).fit(disp=0).llf / 500)


@pytest.mark.parametrize(
    ("curve", "row_count", "max_error"),
    [
        (lambda x: 3 * np.sin(4 * x), 5000, 0.16),
        (lambda x: 5.0 * (x > 0.325), 3000, 0.2),
        (lambda x: 8 * np.exp(-((12 * x) ** 2)), 20_000, 0.12),
        (lambda x: 200 * np.sin(x), 2000, 2.5),
    ],
)
def test_curves_recovers_known_curve(curve, row_count, max_error):
    data = simulate_curve(curve, row_count)
    assert compute_curve_error(data, curve) < max_error
    assert compute_curve_error(data.sort_values("x"), curve) < max_error


def test_linear_effect_is_fitted_nearly_linear():
    deviations = []
    for seed in range(20):
        flow = fit_flow(CONFOUNDED, simulate_curve(np.positive, 600, seed), nodes=["y"])[0]
        shift = flow.shift_curve("y", "x", GRID)
        deviations.append(np.std(shift - np.polyval(np.polyfit(GRID, shift, 1), GRID)))
    assert np.mean(deviations) < 0.07


@pytest.mark.parametrize("name", CONFOUNDERS)
def test_nonlinear_confounder_causes_no_spurious_effect(name):
    """Compare with an oracle that has the true curve as a parent, and so mostly the same noise."""
    log_odds, curve = CONFOUNDERS[name]
    oracle = CONFOUNDED | {"y": ContinuousNode({"x": "ls", "t": "ls"})}
    estimates = []
    for seed in range(int(os.environ.get("TRAMLAB_CONFOUNDED_DATA_SETS", 20))):
        data = simulate_curve(curve, 600, seed, log_odds)
        flows = (
            fit_flow(CONFOUNDED, data, nodes=["y"])[0],
            fit_flow(oracle, data.assign(x=curve(data.x)), nodes=["y"])[0],
        )
        estimates.append(
            [flow.ls_coefficients().query("parent == 't'").estimate.item() for flow in flows]
        )
    fitted_mean, oracle_mean = np.mean(estimates, 0)
    print(f"{name}: mean estimate {fitted_mean:+.3f}, with the true curve {oracle_mean:+.3f}")
    assert abs(fitted_mean - oracle_mean) < 0.06


def test_recomputed_hinges_match_cached_hinges(monkeypatch):
    data = simulate_curve(np.sin, 5000)
    expected = fit_flow(CONFOUNDED, data, nodes=["y"])[1].nll
    monkeypatch.setattr(convex, "_MAX_CACHED_ELEMENTS", 0)
    assert fit_flow(CONFOUNDED, data, nodes=["y"])[1].nll == expected


def test_refit_reaches_same_nll():
    data = simulate_curve(lambda x: 30 * np.sin(2 * x), 1000)
    flow, first = fit_flow(CONFOUNDED, data, nodes=["y"])
    assert flow.fit(data, nodes=["y"]).nll == pytest.approx(first.nll, abs=0.01)


@pytest.mark.parametrize(
    "options",
    [{"learning_rate": 0.01}, {"batch_size": 64}, {"plateau_patience": 2}, {"weight_decay": 0.1}],
)
def test_minibatch_option_selects_minibatch_stage_for_additive_node(options):
    flow, result = fit_flow(CONFOUNDED, simulate_curve(np.sin, 300), nodes=["y"], **options)
    assert result["y"].epochs > 1
    assert flow.history["lr"][1]["y"] > 0


@pytest.mark.parametrize("row_count", [8, 40, 400])
@pytest.mark.parametrize("hidden", [(), (2,), (3, 3), (64, 128, 64)])
def test_fit_is_finite_with_few_rows_narrow_networks_and_separation(row_count, hidden):
    data = simulate_curve(np.sin, row_count).assign(
        t=lambda frame: (frame.x > frame.x.median()).astype(int)
    )
    data["group"] = np.arange(row_count) % 3
    spec = {
        "x": ContinuousNode(),
        "group": OrdinalNode(3),
        "t": OrdinalNode(2, {"x": "cs", "group": "cs"}, cs_hidden=hidden),
        "y": ContinuousNode({"x": "cs", "group": "cs", "t": "cs"}, cs_hidden=hidden),
    }
    flow, result = fit_flow(spec, data, nodes=["t", "y"])
    assert result["t"].nll < 3 / row_count + 0.1
    assert flow.nll(data, ["y"])["y"] == pytest.approx(result["y"].nll, abs=1e-3)


def test_unsupported_warm_start_raises_alone_and_is_skipped_in_handoff():
    spec = CONFOUNDED | {
        "y": ContinuousNode({"x": "cs"}, "spline", cs_hidden=(4,), main_effects=False)
    }
    data = simulate_curve(np.sin, 100)
    with pytest.raises(UnsupportedError, match="needs a network.*spline"):
        CausalFlowDAG(spec).fit(data, optimizer="curves")
    result = fit_flow(spec, data, None, "handoff(curves, adam(epochs=2))")[1]
    assert result.nll == fit_flow(spec, data, None, "adam(epochs=2)")[1].nll


@pytest.mark.parametrize(
    ("parent_count", "row_count", "is_binary"),
    [(10, 30, 0), (20, 100, 0), (10, 30, 1), (20, 100, 1)],
)
@pytest.mark.parametrize("seed", range(3))
def test_many_curves_on_few_rows_do_not_interpolate(parent_count, row_count, is_binary, seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(row_count + 2000, parent_count))).add_prefix("x")
    edges, y = dict.fromkeys(data, "cs"), data.x0 + rng.logistic(size=len(data))
    node = OrdinalNode(2, edges) if is_binary else ContinuousNode(edges, support="real")
    data["y"] = (y > 0).astype(int) if is_binary else y
    flow = fit_flow(
        dict.fromkeys(edges, ContinuousNode()) | {"y": node}, data[:row_count], nodes=["y"]
    )[0]
    assert flow.nll(data[row_count:], ["y"])["y"] < (0.9 if is_binary else 3.0)


def test_weak_curve_invisible_in_subsample_is_recovered():
    def evaluate_weak_curve(x):
        return 0.08 * np.sin(3 * x)

    assert (
        compute_curve_error(simulate_curve(evaluate_weak_curve, 60_000), evaluate_weak_curve) < 0.04
    )  # A straight line has an error of 0.055.


def test_deterministic_outcome_warns_of_no_finite_optimum():
    with pytest.warns(FitWarning, match="no finite optimum"):
        fit_flow(
            CONFOUNDED, simulate_curve(np.sin, 500).assign(y=lambda frame: 2 * frame.x), nodes=["y"]
        )


@pytest.mark.parametrize("edge", ["cs", "ci"])
def test_treatment_collinear_with_network_input_has_no_estimate(edge):
    data = make_data().assign(t=lambda frame: (frame.g == 1).astype(int))
    parents = {"g": edge, "t": "ls", "a": "ls"}
    spec = MIXED | {"t": OrdinalNode(2), "y": ContinuousNode(parents)}
    flow = CausalFlowDAG(spec)
    for _ in range(2):
        with pytest.warns(FitWarning, match="collinear terms.*t=1"):
            flow.fit(data, nodes=["y"])
    estimates = flow.ls_coefficients().query("node == 'y'").set_index("parent").estimate
    assert np.isnan(estimates["t"])
    assert estimates["a"] == pytest.approx(-1.5, abs=0.3)
