"""Queries far from the training data either give finite results or raise."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch

from shapes import make_flow
from support import LINEAR, MIXED, fit_flow, make_data
from tramlab import (
    LS,
    CausalFlowDAG,
    ContinuousNode,
    FitWarning,
    NominalNode,
    OrdinalNode,
    Status,
    TramlabError,
)

DATA = make_data()


@pytest.mark.parametrize("edge", ["ci", "cs"])
def test_network_input_is_clipped_and_distant_intervention_is_rejected(edge):
    rng = np.random.default_rng(0)
    x = rng.normal(size=4000)
    flow = make_flow(edge)
    flow.fit(pd.DataFrame({"x": x, "y": np.sin(2 * x) + 0.3 * rng.normal(size=4000)}))
    near, far = (flow.sample(1000, do={"x": value}, seed=0).y for value in (6, 9))
    assert near.equals(far)
    assert abs(near.median()) < 3
    with pytest.raises(TramlabError, match=f"do sets 'x' to 50.* from {x.min():g} to {x.max():g}"):
        flow.sample(5, do={"x": 50})
    extreme = pd.DataFrame({"x": [1e300, -1e9, 0], "y": [0, 1e9, -1e300]})
    assert flow.log_prob(extreme).isfinite().all()
    assert np.isfinite(flow.nll(extreme)["y"])
    assert np.isfinite(flow.sample(u=extreme)).all().all()


def test_linear_edge_extrapolates_and_pmf_rejects_only_network_inputs():
    linear, mixed = (fit_flow(spec, DATA)[0] for spec in (LINEAR, MIXED))
    assert linear.sample(100, do={"a": 50}, seed=0).y.mean() > 40
    assert mixed.pmf(DATA, "g", do={"a": 50})[:, -1].min() > 0.99
    with pytest.raises(TramlabError, match="network of 'k'"):
        mixed.pmf(DATA, "k", do={"a": 50})


def test_increments_that_underflow_give_finite_samples():
    flow = fit_flow(MIXED, DATA)[0]
    node = flow.node("y")
    node.weights.data[node.architecture.intercept_bias_slice][1:] = -200
    assert np.isfinite(flow.sample(100, seed=0).y).all()
    assert flow.log_prob(DATA).isfinite().all()


@pytest.mark.parametrize("spec", [LINEAR, MIXED, {name: LINEAR[name] for name in "ag"}])
def test_sample_rejects_data_as_latents_and_accepts_true_latents(spec):
    flow = fit_flow(spec, DATA)[0]
    for do in ({}, {"g": 1}):
        with pytest.raises(TramlabError, match="looks like rows of data"):
            flow.sample(u=DATA, do=do)
    rng = np.random.default_rng(0)
    unmarked = flow.abduct(DATA).to_numpy()
    for latents in (unmarked, 0 * unmarked, rng.logistic(size=unmarked.shape)):
        assert len(flow.sample(u=pd.DataFrame(latents, columns=list(spec)))) == len(DATA)
    marked = DATA.copy()
    marked.attrs["latents"] = True
    assert len(flow.sample(u=marked)) == len(DATA)


@pytest.mark.parametrize(
    ("data", "term"),
    [
        (DATA.assign(k=np.where(DATA.g == 2, 3, DATA.k)), "g=2"),
        (DATA.assign(k=np.searchsorted([-1, 0, 1], DATA.b)), "b"),
        (DATA.assign(b=np.where((DATA.k == 3) & (DATA.b > 0), DATA.b, 0)), "b"),
    ],
)
def test_separation_in_flexible_node_is_reported(data, term):
    edges = {"a": "cs", "g": "ls", "b": "ls"}
    spec = LINEAR | {"b": ContinuousNode(), "k": OrdinalNode(4, edges, cs_hidden=(8,))}
    with pytest.warns(FitWarning, match=f"'k' has no finite optimum: .*{term}"):
        flow, result = fit_flow(spec, data, nodes=["k"])
    assert result["k"].status is Status.NO_FINITE_OPTIMUM
    assert flow.ls_coefficients().note.str.contains("separates").any()


def test_strong_effect_in_flexible_node_is_not_separation():
    spec = {"a": ContinuousNode(), "b": ContinuousNode()}
    spec["y"] = ContinuousNode({"a": "cs", "b": "ls"}, "spline", cs_hidden=(8,))
    assert not fit_flow(spec, DATA.assign(y=DATA.y + 20 * DATA.b))[1]["y"].reason


def test_nominal_node_matches_multinomial_logit():
    rng = np.random.default_rng(0)
    x, t = rng.normal(size=8000), rng.integers(2, size=8000)
    scores = np.stack([0 * x, 1.2 * x, 0 * x + t, -x]).T + rng.gumbel(size=(8000, 4))
    labels = ["bus", "car", "foot", "rail"]
    data = pd.DataFrame({"x": x, "t": t, "y": pd.Categorical.from_codes(scores.argmax(1), labels)})
    oracle = sm.MNLogit(scores.argmax(1), sm.add_constant(data[["x", "t"]])).fit(disp=False)
    spec = {"x": ContinuousNode(), "t": OrdinalNode(2), "y": NominalNode(labels, ["x", "t"])}
    flow = fit_flow(spec, data)[0]
    assert np.abs(flow.pmf(data, "y") - oracle.predict()).mean() < 0.012
    pd.testing.assert_frame_equal(flow.sample(u=flow.abduct(data)), data, atol=1e-8)


@pytest.mark.parametrize(
    "options", [{"parents": {"a": "ls"}}, {"parents": "a"}, {"terms": [LS("a")]}]
)
def test_nominal_node_rejects_shifts(options):
    with pytest.raises(TramlabError, match="list of parents"):
        NominalNode(3, **options)


def test_flow_built_or_loaded_in_inference_mode_is_trainable(tmp_path):
    with torch.inference_mode():
        built = CausalFlowDAG(MIXED)
        built.fit(DATA, None, "torch.optim.Adam", epochs=1)
        built.save(tmp_path / "model")
        loaded = CausalFlowDAG.load(tmp_path / "model")
    for flow in (built, loaded):
        flow.fit(DATA, None, "adam", epochs=1)
        flow.log_prob(DATA).sum().backward()
        assert flow.node("y").weights.grad.abs().sum() > 0


@pytest.mark.parametrize("device", ["cpu:0", "cuda"])
def test_do_takes_a_tensor_on_the_flows_device(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    flow = CausalFlowDAG(LINEAR, device=device)
    flow.fit(DATA)
    values = torch.linspace(-1, 1, 5, device=device, requires_grad=True)
    assert list(flow.sample(5, do={"a": values}).a) == values.tolist()
