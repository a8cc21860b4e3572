"""Each activation function works with every derivative, with fusion, in queries and in files."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from support import (
    capture_problem,
    fit_flow,
    get_weights,
    make_data,
    make_one_node_spec,
    make_perturbed_flow,
)
from tramlab import CausalFlowDAG, ContinuousNode, TramlabError, UnsupportedError
from tramlab.toolkit import spec_from_dict

FUNCTIONS = {
    "relu": torch.relu,
    "silu": torch.nn.functional.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}
DATA = make_data(60)

for_each_activation = pytest.mark.parametrize("activation", FUNCTIONS)


def make_spec(activation, kind="bernstein", edges="all"):
    spec, name = make_one_node_spec(kind, edges)
    return spec | {name: replace(spec[name], activation=activation)}, name


@for_each_activation
def test_shift_curve_is_the_named_function_of_the_parameters(activation):
    node = ContinuousNode({"a": "cs"}, cs_hidden=(5, 4), activation=activation)
    flow = make_perturbed_flow({"a": ContinuousNode(), "y": node}, DATA)
    parameters = capture_problem(flow, "y", DATA).parameters
    hidden = torch.tensor((DATA.a - DATA.a.mean()).to_numpy() / DATA.a.std(ddof=0))[:, None]
    for depth in range(2):
        weight, bias = parameters[f"cs0.{depth}.weight"], parameters[f"cs0.{depth}.bias"]
        hidden = FUNCTIONS[activation](hidden @ weight.T + bias)
    expected = hidden @ parameters["cs0.2.weight"][0]
    np.testing.assert_allclose(flow.shift_curve("y", "a", DATA.a), expected, atol=1e-10)


@for_each_activation
@pytest.mark.parametrize("kind", ["bernstein", "ordinal"])
def test_gradient_and_queries_match_autograd(activation, kind):
    spec, name = make_spec(activation, kind)
    flow = make_perturbed_flow(spec, DATA)
    problem = capture_problem(flow, name, DATA)
    weights = problem.weights.clone().requires_grad_()
    loss = problem.differentiable_loss(weights)
    torch.testing.assert_close(problem.gradient(), torch.autograd.grad(loss, weights)[0])
    assert flow.nll(DATA, [name])[name] == pytest.approx(loss.item())


@for_each_activation
def test_gauss_newton_matrix_matches_autograd(activation):
    spec, name = make_spec(activation, "ordinal", "joint")
    spec[name] = replace(spec[name], levels=2)
    data = DATA.assign(k=DATA.k // 2)
    problem = capture_problem(make_perturbed_flow(spec, data), name, data)
    rows = problem.train.split(1)
    losses = torch.cat([problem.loss(row) for row in rows])
    gradients = torch.cat([problem.gradient(row).clone() for row in rows])
    # For a binary outcome of probability p, a row's matrix is g g' p / (1 - p).
    expected = (gradients.T / losses.expm1()) @ gradients / len(rows)
    torch.testing.assert_close(problem.curvature().matrix()[0], expected)


def test_fusion_keeps_activations_apart():
    names = [f"{activation}{index}" for activation in FUNCTIONS for index in range(2)]
    spec = {"a": ContinuousNode(), "b": ContinuousNode()}
    for name in names:
        parents = dict.fromkeys("ab"[: 1 + int(name[-1])], "ci")
        spec[name] = ContinuousNode(parents, activation=name[:-1])
    data = DATA.assign(**dict.fromkeys(names, DATA.y))
    fused, unfused = (
        fit_flow(spec, data, None, "adam", epochs=5, fuse=fuse)[0] for fuse in (True, False)
    )
    for name in names:
        torch.testing.assert_close(get_weights(fused, name), get_weights(unfused, name))


@for_each_activation
def test_default_fit_learns_an_interaction_and_is_stored(activation, tmp_path):
    rng = np.random.default_rng(0)
    a, b, noise = *rng.uniform(-2, 2, (2, 6000)), rng.logistic(size=6000)
    data = pd.DataFrame({"a": a, "b": b, "y": a * b + noise})
    node = ContinuousNode({"a": "ci", "b": "ci"}, activation=activation)
    flow, _ = fit_flow({"a": ContinuousNode(), "b": ContinuousNode(), "y": node}, data[:4000])
    true_nll = np.mean(np.logaddexp(0, noise[4000:]) + np.logaddexp(0, -noise[4000:]))
    assert flow.nll(data[4000:])["y"] < true_nll + 0.05
    flow.save(tmp_path / "model")
    assert CausalFlowDAG.load(tmp_path / "model").nll(data) == flow.nll(data)


def test_activation_in_a_file_is_validated():
    table = {"kind": "continuous", "activation": "SiLU"}
    assert spec_from_dict({"x": table})["x"].activation == "silu"
    with pytest.raises(TramlabError, match=r"activation must be one of .* got 'gelu'"):
        spec_from_dict({"x": table | {"activation": "gelu"}})


def test_curves_needs_relu_only_without_main_effects():
    spec, name = make_spec("tanh", edges="cs")
    assert fit_flow(spec, DATA, None, "curves", nodes=[name])[1][name].epochs == 1
    spec[name] = replace(spec[name], main_effects=False)
    with pytest.raises(UnsupportedError, match="ReLU"):
        fit_flow(spec, DATA, None, "curves", nodes=[name])
    assert fit_flow(spec, DATA, nodes=[name])[1][name].epochs > 1
