"""Classical fits against R and statsmodels, and their inference and invariances."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from statsmodels.miscmodels.ordinal_model import OrderedModel

from r_reference import CASE_NAMES, load_r_case
from support import LINEAR, MIXED, fit_flow, get_weights, load_reference_case, make_data
from tramlab import CausalFlowDAG, ContinuousNode, OrdinalNode, UnsupportedError
from tramlab_missions.synthetic import StrokeLinear


def fit_classical_flow(spec, data, **options):
    flow = CausalFlowDAG(spec)
    return flow, flow.fit_classical(data, **options)


@pytest.mark.parametrize("method", ["irls", "lbfgs"])
@pytest.mark.parametrize("name", [*CASE_NAMES, "stroke"])
def test_fit_classical_matches_r(name, method):
    spec, data, reference = load_reference_case(name) if name == "stroke" else load_r_case(name)
    flow, result = fit_classical_flow(spec, data, method=method)
    assert result.converged
    assert flow.nll(data) == pytest.approx(reference["optimum_nll"], abs=1e-5)
    table = flow.ls_coefficients()
    assert reference["expected"]
    for node, node_reference in reference["expected"].items():
        actual, expected = table[table.node == node], pd.DataFrame(node_reference["coefficients"])
        assert list(actual.parent) == list(expected.parent)
        errors = np.abs(actual.estimate.values - expected.estimate.values)
        assert (errors < 1e-3 * expected.std_error.values).all()
        np.testing.assert_allclose(actual.std_error, expected.std_error, rtol=1e-3)


def test_continuous_weights_match_colr():
    spec, data, reference = load_reference_case("stroke")
    actual = fit_classical_flow(spec, data)[0].ls_coefficients().query("node == 'NIHSSa'")
    expected = pd.DataFrame(reference["colr"]["NIHSSa"]["coefficients"])
    assert (
        np.abs(actual.estimate.values - expected.estimate.values) < expected.std_error.values / 4
    ).all()
    np.testing.assert_allclose(actual.std_error, expected.std_error, rtol=0.05)


@pytest.mark.parametrize("seed", range(10))
def test_lbfgs_reaches_the_stroke_optimum(seed):
    spec, data, reference = load_reference_case("stroke")
    flow = CausalFlowDAG(spec, seed)
    flow.fit(data, optimizer="lbfgs", seed=seed)
    assert sum(flow.nll(data).values()) - sum(reference["optimum_nll"].values()) < 1e-3


@pytest.mark.parametrize("n", [600, 9000])
def test_fit_classical_matches_statsmodels(n):
    data = make_data(n)
    flow, result = fit_classical_flow(LINEAR, data)
    design = pd.get_dummies(data[["a", "g"]], columns=["g"], drop_first=True, dtype=float)
    oracle = OrderedModel(data.k, design, distr="logit").fit(method="newton", disp=False)
    actual = flow.ls_coefficients().query("node == 'k'")
    assert result["k"].nll == pytest.approx(-oracle.llf / n, abs=1e-7)
    np.testing.assert_allclose(actual.estimate, oracle.params[:3], atol=1e-4)
    np.testing.assert_allclose(actual.std_error, oracle.bse[:3], rtol=1e-3)
    np.testing.assert_allclose(actual[["ci_low", "ci_high"]], oracle.conf_int()[:3], atol=1e-3)
    np.testing.assert_allclose(actual.p_value, oracle.pvalues[:3], atol=1e-4)


@pytest.mark.parametrize(
    "recipe", ["lbfgs", "irls(curvature='fisher')", "handoff(adam(epochs=5), irls)"]
)
def test_exact_recipes_reach_the_same_optimum(recipe):
    workload = StrokeLinear()
    data = workload.split().train
    exact = fit_classical_flow(workload.spec(), data)[1]
    result = fit_flow(workload.spec(), data, optimizer=recipe)[1]
    assert result.converged
    assert result.nll == pytest.approx(exact.nll, abs=1e-8)


def test_fit_classical_is_deterministic_float32_and_reports_true_nll():
    data = make_data()
    (first, result) = fit_classical_flow(LINEAR, data)
    (second, _) = fit_classical_flow(LINEAR, data)
    for weights, repeated in zip(first.parameters(), second.parameters()):
        assert torch.equal(weights, repeated)
        assert weights.dtype == torch.float32
    assert {name: node.nll for name, node in result.items()} == pytest.approx(
        first.nll(data), abs=1e-6
    )


def test_odds_ratio_is_for_a_higher_value_in_both_kinds():
    table = (
        fit_classical_flow(LINEAR, make_data())[0]
        .ls_coefficients()
        .query("parent == 'a'")
        .set_index("node")
    )
    assert table.estimate["y"] < 0 < table.estimate["k"]
    assert (table.odds_ratio > 1).all()


def test_fit_classical_rejects_flexible_nodes_but_fits_subset():
    flow, data = CausalFlowDAG(MIXED), make_data()
    with pytest.raises(UnsupportedError, match="'y', 'k'"):
        flow.fit_classical(data)
    before = get_weights(flow, "y")
    assert list(flow.fit_classical(data[["a", "g"]], nodes=["g"])) == ["g"]
    assert torch.equal(before, get_weights(flow, "y"))


def test_classical_spline_converges():
    assert fit_classical_flow(
        {"a": ContinuousNode(), "y": ContinuousNode({"a": "ls"}, "spline")}, make_data(2000)
    )[1].converged


def test_standard_errors_are_missing_with_a_reason_where_invalid():
    data = make_data()
    flow = fit_flow(MIXED, data)[0]
    table = flow.ls_coefficients().set_index("node")
    assert table.std_error["y"].isna().all()
    assert table.note["y"].str.contains("flexible").all()
    assert table.std_error["g"] > 0
    flow.node("g").weights.data += 0.1
    assert "not at the optimum" in flow.ls_coefficients().note[0]
    assert (
        fit_flow(LINEAR, data, optimizer="adam", epochs=3)[0]
        .ls_coefficients()
        .std_error.isna()
        .all()
    )


@pytest.mark.parametrize(("node", "truth"), [("y", -1.5), ("k", 1.0)])
@pytest.mark.slow
def test_confidence_intervals_have_nominal_coverage(node, truth):
    covered = []
    for seed in range(600):
        table = fit_classical_flow(LINEAR, make_data(1000, seed), nodes=[node])[0].ls_coefficients()
        row = table[(table.node == node) & (table.parent == "a")].iloc[0]
        covered.append(row.ci_low < truth < row.ci_high)
    assert 0.93 <= np.mean(covered) <= 0.97


BASELINE = fit_classical_flow(LINEAR, make_data())


@given(st.sampled_from(["a", "y"]), st.floats(-9, 9), st.floats(-1e6, 1e6))
def test_shifting_and_rescaling_change_only_the_units(column, exponent, offset):
    data, scale = make_data(), 10.0**exponent
    flow, result = fit_classical_flow(
        LINEAR, data.assign(**{column: (data[column] + offset) * scale})
    )
    assume(result[column].support == "real")  # A column just above 0 gets a bound there.
    table, expected = flow.ls_coefficients(), BASELINE[0].ls_coefficients()
    np.testing.assert_allclose(
        table.estimate * np.where(table.parent == column, scale, 1), expected.estimate, rtol=1e-4
    )
    assert result.nll - np.log(scale) == pytest.approx(BASELINE[1].nll, abs=1e-6)


@given(
    st.permutations(list(LINEAR)),
    st.lists(st.text(min_size=1), min_size=4, max_size=4, unique=True),
    st.integers(0, 99),
)
def test_fit_is_invariant_to_node_order_and_names(order, names, seed):
    new_names = dict(zip(LINEAR, names))
    spec = {}
    for name in order:
        parents = {new_names[parent]: "ls" for parent in order if parent in LINEAR[name].parents}
        is_ordinal = isinstance(LINEAR[name], OrdinalNode)
        spec[new_names[name]] = (
            OrdinalNode(LINEAR[name].levels, parents) if is_ordinal else ContinuousNode(parents)
        )
    result = fit_classical_flow(
        spec, make_data()[order].sample(frac=1, random_state=seed).rename(columns=new_names)
    )[1]
    assert [result[new_names[name]].nll for name in LINEAR] == pytest.approx(
        [node.nll for node in BASELINE[1].values()], abs=1e-8
    )
