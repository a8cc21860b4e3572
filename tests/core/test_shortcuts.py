"""Each fast path gives the result of the straightforward computation."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import capture_problem, make_data, make_perturbed_flow
from tramlab import CS, ContinuousNode, I, OrdinalNode
from tramlab.model import dead_units, networks, tensor_ops
from tramlab.model.activations import RELU
from tramlab.model.frozen_terms import compute_breakpoints

PARENTS = {"a": ContinuousNode(), "b": ContinuousNode(), "g": OrdinalNode(3)}


def test_softplus_and_exponential_cdf_keep_float32_precision(monkeypatch):
    monkeypatch.setattr(tensor_ops, "_KERNELS_ARE_SLOW", True)
    x = torch.cat((torch.linspace(-80, 200, 50_001), torch.tensor([0, 1e30])))
    exact = torch.logaddexp(x.double(), torch.zeros(1))
    torch.testing.assert_close(tensor_ops.compute_softplus(x).double(), exact, rtol=5e-7, atol=0)
    x = torch.logspace(-18, 3, 50_001)
    exact = -torch.expm1(-x.double())
    torch.testing.assert_close(
        tensor_ops.compute_exponential_cdf(x).double(), exact, rtol=5e-7, atol=0
    )
    edge_cases = tensor_ops.compute_softplus(torch.tensor([-1e30, torch.nan]).repeat(500))
    assert edge_cases[0] == 0
    assert edge_cases[1].isnan()


@pytest.mark.parametrize("term", [CS("a"), CS("a", "g"), I("a", "b")])
@pytest.mark.parametrize("bias", [0, -1.5, -1e3])
def test_gradient_without_dead_units_matches_autograd(term, bias, monkeypatch):
    spec = PARENTS | {"y": ContinuousNode(terms=[term], ci_hidden=(64, 64, 9))}
    problem = capture_problem(make_perturbed_flow(spec, make_data()), "y", make_data())
    for name, parameter in problem.parameters.items():
        if name.endswith(".1.bias"):
            parameter += bias
    weights = problem.weights.clone().requires_grad_()
    (expected,) = torch.autograd.grad(problem.differentiable_loss(weights), weights)
    calls, original = [], dead_units.ActiveSubnetwork.compute_gradient
    monkeypatch.setattr(
        dead_units.ActiveSubnetwork,
        "compute_gradient",
        lambda *arguments: calls.append(1) or original(*arguments),
    )
    torch.testing.assert_close(problem.gradient(), expected)
    assert calls


@given(st.lists(st.integers(2, 40), min_size=1, max_size=4))
def test_breakpoint_interpolation_reproduces_network(hidden):
    spec = PARENTS | {"y": ContinuousNode({"a": "cs"}, cs_hidden=hidden)}
    node = make_perturbed_flow(spec, make_data(50)).node("y")
    layers = node.architecture.make_views(node.weights.detach()[None])[-1]
    inputs = torch.linspace(-3, 4, 5001, dtype=torch.float64)
    expected = networks.forward(layers, inputs.view(1, 1, -1), RELU)[0].view(-1)
    np.testing.assert_allclose(
        np.interp(inputs, *compute_breakpoints(layers, -3.0, 4.0)), expected, atol=1e-10
    )
