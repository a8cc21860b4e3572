"""Sampling, abduction, probabilities and interventions against known results."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from support import (
    EDGES,
    KINDS,
    LINEAR,
    MIXED,
    fit_flow,
    make_data,
    make_one_node_spec,
    make_perturbed_flow,
)
from tramlab import CausalFlowDAG, ContinuousNode, OrdinalNode
from tramlab_missions import synthetic

ROW_COUNT = 20_000


@cache
def fit_large_sample(cls):
    data = cls().simulate(np.random.default_rng(7), ROW_COUNT)
    return fit_flow(cls().spec(), data)[0], data


@pytest.mark.parametrize("edges", EDGES)
@pytest.mark.parametrize("kind", KINDS)
def test_sampling_inverts_abduction(kind, edges):
    spec, data = make_one_node_spec(kind, edges)[0], make_data(300)
    flow = make_perturbed_flow(spec, data).float()
    rows = data[list(spec)].set_axis(range(900, 0, -3))
    rows.iloc[:2, 0] = [-6.0, 6.0]
    pd.testing.assert_frame_equal(flow.sample(u=flow.abduct(rows)), rows, atol=1e-8, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_samples_follow_the_density(kind):
    spec, name = make_one_node_spec(kind, "all")
    flow = make_perturbed_flow(spec, make_data()).float()
    latents = flow.abduct(flow.sample(5000, seed=1), seed=2)
    assert stats.kstest(latents[name], "logistic").pvalue > 0.01


def test_seeds_pair_interventions_and_do_takes_one_value_per_row():
    flow = fit_flow(LINEAR, make_data())[0]
    low, high, mixed = (flow.sample(50, do={"g": level}, seed=3) for level in (0, 2, [0, 2] * 25))
    assert low.a.equals(high.a)
    assert (low.y > high.y).all()
    np.testing.assert_allclose(mixed.y, np.where(mixed.g == 0, low.y, high.y), atol=1e-5)
    assert not flow.sample(5).equals(flow.sample(5))


def test_pmf_is_the_likelihood_of_each_level():
    flow, data = fit_flow(MIXED, make_data())[0], make_data(30, 1)
    expected = [
        flow.node_log_prob(data.assign(k=level))["k"].exp().detach().numpy() for level in range(4)
    ]
    np.testing.assert_allclose(flow.pmf(data[["a", "g"]], "k"), np.transpose(expected), atol=1e-6)


@pytest.mark.parametrize("mediators", [["g"], ["y"], ["g", "y"], ["b", "y", "c"]])
def test_pmf_propagates_intervention_through_mediators(mediators):
    data = make_data(2000).assign(c=lambda frame: frame.b + frame.k)
    spec, previous = {"a": ContinuousNode()}, "a"
    for name in mediators:
        parents = {previous: "ls", "a": "ls"}
        spec[name] = OrdinalNode(3, parents) if name == "g" else ContinuousNode(parents)
        previous = name
    flow = fit_flow(spec | {"k": OrdinalNode(4, {previous: "ls"})}, data)[0]
    frequencies = (
        flow.sample(200_000, do={"a": 2.0}, seed=0).k.value_counts(normalize=True).sort_index()
    )
    np.testing.assert_allclose(
        flow.pmf(data[["a"]][:2], "k", do={"a": 2.0}), [frequencies] * 2, atol=0.005
    )
    assert abs(frequencies[3] - (data.k == 3).mean()) > 0.03


def test_triangle_fit_recovers_weights_and_curve():
    flow, data = fit_large_sample(synthetic.Triangle)
    # About three standard errors: 0.05 for x1 -> x2, and 0.055 for x1 -> x3.
    assert list(flow.ls_coefficients().estimate) == pytest.approx([2, -0.2], abs=0.16)
    grid = np.linspace(*data.x2.quantile([0.05, 0.95]), 50)
    error = flow.shift_curve("x3", "x2", grid) + 0.75 * np.arctan(5 * (grid + 0.12))
    # A tenth of the rows fix the shift locally to about 0.04.
    # This is three times that, on a curve of height 1.9.
    assert np.abs(error - error.mean()).max() < 0.12


@pytest.mark.parametrize("x2", [-1.0, 0.0, 1.0])
def test_vaca_interventional_moments_match_truth(x2):
    x3 = fit_large_sample(synthetic.Vaca)[0].sample(100_000, do={"x2": x2}, seed=0).x3
    # do(x2) breaks a correlation of -0.9, so a third of these rows lie where data is scarce.
    # The tolerance is 7% of x3's spread, for that extrapolation; sampling error alone is 0.02.
    assert x3.mean() == pytest.approx(-0.25 + 0.25 * x2, abs=0.15)
    assert x3.std() == pytest.approx(np.sqrt(1.25 + 1.75**2 + 1), abs=0.15)


def test_carefl_counterfactuals_match_truth():
    flow, data = fit_large_sample(synthetic.Carefl)
    observed = data[:2000].query("abs(x1) < 1.5 and abs(x2) < 1.5")
    for x1 in (-1.0, 0.5):
        counterfactual = flow.sample(u=flow.abduct(observed), do={"x1": x1})
        # A tenth of the noise's spread, for the typical row.
        assert (counterfactual.x3 - (observed.x3 - observed.x1 + x1)).abs().median() < 0.1
        assert (
            counterfactual.x4 - (observed.x4 + 0.5 * (x1**2 - observed.x1**2))
        ).abs().median() < 0.1
        np.testing.assert_allclose(counterfactual.x2, observed.x2, atol=1e-8)


@pytest.mark.parametrize("cls", [synthetic.StrokeLinear, synthetic.StrokeMixed])
def test_stroke_treatment_effect_matches_truth(cls):
    flow, data = fit_large_sample(cls)
    treated, untreated = (
        flow.pmf(data, "mRS_3m", do={"T": arm})[:, :3].sum(1).mean() for arm in (1, 0)
    )
    # Three standard errors of 0.007.
    assert treated - untreated == pytest.approx(cls().compute_true_effect(data), abs=0.02)


def test_spline_is_as_good_as_bernstein_on_normal_data():
    train, test = (
        pd.DataFrame({"x": np.random.default_rng(seed).normal(size=5000)}) for seed in (0, 1)
    )
    spline, bernstein = (
        fit_flow({"x": ContinuousNode(transform=name)}, train)[0]
        for name in ("spline", "bernstein")
    )
    assert spline.nll(test)["x"] == pytest.approx(bernstein.nll(test)["x"], abs=0.02)
    assert (spline.sample(ROW_COUNT, seed=0).x.abs() > 1.645).mean() == pytest.approx(
        0.1, abs=0.015
    )


@given(st.sampled_from(KINDS), st.sampled_from(list(EDGES)), st.integers(0, 99))
def test_save_then_load_changes_nothing(tmp_path_factory, kind, edges, seed):
    data, path = make_data(200, seed), tmp_path_factory.mktemp("model") / "flow.safetensors"
    flow = fit_flow(make_one_node_spec(kind, edges)[0], data, epochs=10)[0]
    flow.save(path)
    loaded = CausalFlowDAG.load(path)
    assert loaded.spec == flow.spec
    assert loaded.history == flow.history
    assert torch.equal(loaded.log_prob(data), flow.log_prob(data))
    pd.testing.assert_frame_equal(loaded.sample(9, seed=1), flow.sample(9, seed=1))
    pd.testing.assert_frame_equal(loaded.ls_coefficients(), flow.ls_coefficients())


@pytest.mark.parametrize("levels", [2, 5, 40])
@pytest.mark.parametrize("hidden", [(), (3,), (64, 8)])
@pytest.mark.parametrize("edges", [("ls", "ls"), ("ci", "ci"), ("ci", "ls"), ("cs", "cs")])
def test_query_likelihood_equals_training_likelihood(edges, hidden, levels):
    data = make_data(800).assign(many=lambda frame: frame.a.rank().astype(int) % levels)
    parents, sizes = dict(zip(("many", "b"), edges)), {"ci_hidden": hidden, "cs_hidden": hidden}
    spec = {"many": OrdinalNode(levels), "b": ContinuousNode()}
    spec |= {"y": ContinuousNode(parents, **sizes), "k": OrdinalNode(4, parents, **sizes)}
    flow, result = fit_flow(spec, data, None, "adam", epochs=5)
    assert flow.nll(data) == pytest.approx(
        {name: node.nll for name, node in result.items()}, abs=2e-6
    )
    assert -np.log(flow.pmf(data, "k")[data.index, data.k]).mean() == pytest.approx(
        result["k"].nll, abs=2e-6
    )


def test_query_cache_is_invalidated_by_weight_changes():
    flow, data = fit_flow(MIXED, make_data())[0], make_data(30, 1)
    before = flow.nll(data)
    copy = pickle.loads(pickle.dumps(flow))
    for weights in copy.parameters():
        weights.data.mul_(0.5)  # Bypasses torch's version counter.
    assert all(copy.nll(data)[name] != before[name] for name in MIXED)
    assert flow.nll(data) == before
    copy.load_state_dict(flow.state_dict())
    assert copy.nll(data) == before
    assert copy.double().log_prob(data).dtype == torch.float64


@pytest.mark.parametrize("a", [-3000.0, 0.0, 3000.0])
def test_ordinal_latents_follow_truncated_logistic_in_far_tails(a):
    flow = fit_flow({"a": ContinuousNode(), "k": OrdinalNode(4, {"a": "ls"})}, make_data())[0]
    data = pd.DataFrame({"a": a, "k": np.arange(4000) % 4})
    latents = flow.abduct(data, seed=0)
    assert flow.sample(u=latents, do={"a": a}).k.equals(data.k)
    if a:  # Far out, the logistic's tail is an exponential.
        unlikely = latents.k[data.k == (3 if latents.k[3] > 100 else 0)].abs()
        assert stats.kstest(unlikely - unlikely.min(), "expon").pvalue > 0.01
