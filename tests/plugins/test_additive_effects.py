"""Effects and standard errors of the additive fit, against simulated truths and classical fits."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

from support import fit_flow
from tramlab import CS, LS, CausalFlowDAG, ContinuousNode, FitWarning, NominalNode, OrdinalNode

# Each simulator returns the parents, including the treatment `t`, and the confounders' shift.


def simulate_bend(rng, row_count=600):
    """Simulate a confounder on whose square both the treatment and the outcome depend."""
    x = rng.normal(size=row_count)
    t = (rng.logistic(size=row_count) < x**2 - 1).astype(int)
    return pd.DataFrame({"x": x, "t": t}), x + 0.5 * x**2


def simulate_sites(rng, site_count=60, rows_per_site=15, reference_fraction=0.0):
    """Simulate confounding sites. An additional `reference_fraction` of the rows is at site 0."""
    site = np.arange(site_count * rows_per_site) % site_count
    site[site_count:][rng.random(len(site) - site_count) < reference_fraction] = 0
    shift = np.append(1.0, rng.normal(size=site_count - 1))[site]
    t = (rng.logistic(size=len(site)) < 2 * shift).astype(int)
    return pd.DataFrame({"site": site, "t": t}), shift


def simulate_dose(rng, row_count=400):
    """Simulate a numeric treatment that shares a wave in its confounder with the outcome."""
    x = rng.uniform(-2, 2, row_count)
    wave = np.sin(3 * x)
    return pd.DataFrame({"x": x, "t": wave + 0.6 * rng.normal(size=row_count)}), x + 0.5 * wave


def simulate_trial(rng, row_count=150):
    """Simulate a randomized treatment beside irrelevant covariates."""
    parents = pd.DataFrame(rng.normal(size=(row_count, 2)), columns=["a", "b"])
    parents["group"], parents["t"] = rng.integers(0, 2, (2, row_count))
    return parents, np.zeros(row_count)


def simulate_case(simulate, seed, effect, edge="ls", cutpoints=None):
    """Return a spec and data in which `t`, on `edge`, has the log odds ratio `effect` on `y`.

    All other parents have `cs` edges. With `cutpoints`, `y` is ordinal.
    """
    rng = np.random.default_rng(seed)
    parents, shift = simulate(rng)
    spec = {
        name: ContinuousNode() if column.dtype == float else NominalNode(int(column.max()) + 1)
        for name, column in parents.items()
    }
    edges = dict.fromkeys(spec, "cs") | {"t": edge}
    y = shift + effect * parents.t + rng.logistic(size=len(parents))
    if cutpoints is None:
        return spec | {"y": ContinuousNode(edges, support="real")}, parents.assign(y=y)
    spec["y"] = OrdinalNode(len(cutpoints) + 1, edges)
    return spec, parents.assign(y=np.searchsorted(cutpoints, y))


def get_treatment_row(flow):
    return flow.ls_coefficients().query("node == 'y' and parent == 't'").iloc[0]


def estimate_log_odds_ratio(spec, data):
    """Fit the continuous `y` additively, and return the effect of a unit of `t` at its median."""
    flow = fit_flow(spec, data, None, "curves", nodes=["y"])[0]
    if spec["y"].parents["t"] == "ls":
        return -get_treatment_row(flow).estimate
    effect = flow.node("y").encoder.main_effects["t"]
    low, high = effect.values[0] if effect.knots is None else flow.shift_curve("y", "t", [0, 1])
    return low - high


def compute_coverage(simulate, data_set_count, cutpoints=None, effect=1.0):
    """Return the fraction of the 95% intervals that cover `effect`, and print the errors."""
    rows = []
    for seed in range(data_set_count):
        flow = fit_flow(*simulate_case(simulate, seed, effect, cutpoints=cutpoints), nodes=["y"])[0]
        rows.append(get_treatment_row(flow))
    table = pd.DataFrame(rows)
    truth = -effect if cutpoints is None else effect
    coverage = ((table.ci_low < truth) & (truth < table.ci_high)).mean()
    print(
        f"coverage {coverage:.3f}, bias {np.log(table.odds_ratio).mean() - effect:+.3f}, "
        f"SD {table.estimate.std():.3f}, mean standard error {table.std_error.mean():.3f}"
    )
    return coverage


@pytest.fixture
def fitted_case():
    spec, data = simulate_case(simulate_bend, 0, 1.0)
    return fit_flow(spec, data, nodes=["y"])[0], data


@pytest.mark.parametrize(
    ("edge", "effect", "reference_fraction"), [("ls", 0, 0), ("ls", 1, 0.4), ("ci", 1, 0)]
)
def test_site_confounder_leaves_effect_of_unpenalized_regression(edge, effect, reference_fraction):
    """Least squares with an indicator for each site is unbiased, and has mostly the same noise."""
    differences = []
    for seed in range(10):
        simulate = partial(simulate_sites, reference_fraction=reference_fraction)
        spec, data = simulate_case(simulate, seed, effect, edge)
        design = pd.get_dummies(data.site, dtype=float).assign(t=data.t)
        expected = sm.OLS(data.y, design).fit().params["t"]
        differences.append(estimate_log_odds_ratio(spec, data) - expected)
    assert abs(np.mean(differences)) < 0.08


@pytest.mark.parametrize(
    ("simulate", "edge"),
    [(simulate_trial, "cs"), (partial(simulate_bend, row_count=200), "ci"), (simulate_dose, "cs")],
)
def test_treatment_on_network_edge_has_effect_of_classical_oracle(simulate, edge):
    """The oracle has the confounders' true shift as a linear parent."""
    differences = []
    for seed in range(15):
        spec, data = simulate_case(simulate, seed, 0.5, edge)
        _, shift = simulate(np.random.default_rng(seed))
        edges = {"t": "ls", "shift": "ls"} if shift.any() else {"t": "ls"}
        oracle = spec | {"shift": ContinuousNode(), "y": ContinuousNode(edges, support="real")}
        flow = fit_flow(oracle, data.assign(shift=shift), nodes=["y"])[0]
        differences.append(estimate_log_odds_ratio(spec, data) + get_treatment_row(flow).estimate)
    assert abs(np.mean(differences)) < 0.06


def test_irrelevant_parents_on_few_rows_cost_little_held_out_nll():
    """Unpenalized slopes would cost over 20 / (2 * 100) = 0.1 against the marginal."""
    rng = np.random.default_rng(0)
    costs = []
    for _ in range(8):
        data = pd.DataFrame(rng.integers(0, 2, (2100, 21))).add_prefix("x")
        roots = dict.fromkeys(data, OrdinalNode(2))
        spec = roots | {"x0": OrdinalNode(2, dict.fromkeys(data.columns[1:], "cs"))}
        flow = fit_flow(spec, data[:100], nodes=["x0"])[0]
        costs.append(flow.nll(data[100:], ["x0"])["x0"] - np.log(2))
    assert np.mean(costs) < 0.04


@pytest.mark.parametrize("cutpoints", [None, [0.0], [-1.0, 0.5, 2.0]])
def test_errors_match_classical_fit_when_curve_is_linear(cutpoints):
    def simulate_line(rng):
        x, dose = rng.normal(size=(2, 2000))
        parents = pd.DataFrame({"x": x, "group": rng.integers(0, 3, 2000), "t": 40 * (x + dose)})
        return parents, x

    spec, data = simulate_case(simulate_line, 1, 0.01, cutpoints=cutpoints)
    make_node = partial(OrdinalNode, len(cutpoints) + 1) if cutpoints else ContinuousNode
    actual, expected = (
        fit_flow(spec | {"y": make_node({"x": edge, "group": "ls", "t": "ls"})}, data, nodes=["y"])[
            0
        ]
        .ls_coefficients()
        .query("parent != 'x'")
        for edge in ("cs", "ls")
    )
    assert actual.note.tolist() == [""] * 3
    assert actual.std_error.tolist() == pytest.approx(expected.std_error.tolist(), rel=0.02)


def test_interval_covers_truth_in_quick_simulation():
    assert compute_coverage(partial(simulate_sites, site_count=25, rows_per_site=8), 60) >= 0.88


@pytest.mark.slow
@pytest.mark.parametrize(
    ("simulate", "cutpoints"),
    [
        (simulate_bend, None),
        (simulate_bend, [-0.5, 1.0, 2.5]),
        (simulate_sites, None),
        (partial(simulate_bend, row_count=150), None),
    ],
    ids=["continuous", "ordinal", "sites", "small_table"],
)
def test_interval_has_nominal_coverage(simulate, cutpoints):
    assert 0.93 <= compute_coverage(simulate, 1000, cutpoints) <= 0.97


def test_errors_survive_save_and_load(fitted_case, tmp_path):
    flow, _ = fitted_case
    flow.save(tmp_path / "model.safetensors")
    loaded = CausalFlowDAG.load(tmp_path / "model.safetensors")
    assert get_treatment_row(loaded).std_error == get_treatment_row(flow).std_error


@pytest.mark.parametrize("change", ["weights", "main_effects", "adam"])
def test_errors_vanish_when_node_changes(fitted_case, change):
    flow, data = fitted_case
    node = flow.node("y")
    if change == "weights":
        node.weights.data[0] += 0.01
    elif change == "main_effects":
        effect = node.encoder.main_effects["x"]
        effects = {"x": replace(effect, values=2 * effect.values)}
        node.set_encoder(replace(node.encoder, main_effects=effects))
    else:
        flow.fit(data, optimizer="adam(epochs=1)", nodes=["y"])
    row = get_treatment_row(flow)
    assert np.isnan(row.std_error)
    assert "not at the optimum; run fit with optimizer='curves'" in row.note
    flow.fit(data, optimizer="curves", nodes=["y"])
    assert get_treatment_row(flow).std_error > 0


@pytest.mark.parametrize(
    "options",
    [
        {"parents": {"a": "ci", "t": "ls"}},
        {"terms": [CS("a", "b"), LS("t")]},
        {"parents": {"a": "cs", "t": "ls"}, "main_effects": False},
    ],
)
def test_other_flexible_nodes_have_no_errors(options):
    spec, data = simulate_case(simulate_trial, 0, 1.0)
    flow = fit_flow(spec | {"y": ContinuousNode(**options)}, data, None, "curves", nodes=["y"])[0]
    row = get_treatment_row(flow)
    assert np.isnan(row.std_error)
    assert "the node is flexible" in row.note


def test_only_separated_term_has_no_error():
    spec, data = simulate_case(simulate_trial, 0, 1.0, cutpoints=[0.0])
    data.loc[data.group == 1, "y"] = 1
    spec["y"] = OrdinalNode(2, {"a": "cs", "group": "ls", "t": "ls"})
    with pytest.warns(FitWarning, match="no finite optimum"):
        flow = fit_flow(spec, data, nodes=["y"])[0]
    std_errors = flow.ls_coefficients().set_index("parent").std_error
    remainder = data[data.group == 0]
    expected = sm.Logit(remainder.y, sm.add_constant(remainder[["a", "t"]])).fit(disp=0).bse["t"]
    assert np.isnan(std_errors["group"])
    assert std_errors["t"] == pytest.approx(expected, rel=0.1)
