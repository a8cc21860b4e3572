"""Explicit likelihoods, gradients and curvatures against autograd and other references."""

import numpy as np
import pandas as pd
import pytest
import torch
import zuko
from scipy import integrate, special

from shapes import EXTRA_SHAPES, SHAPES, make_flow, simulate_shape
from support import (
    EDGES,
    KINDS,
    capture_problem,
    make_data,
    make_one_node_spec,
    make_perturbed_flow,
)
from tramlab.model.heads import IntervalHead
from tramlab.model.likelihood import ForwardPass
from tramlab.model.transforms import Bernstein, Cutpoints, Spline

parametrize_variants = pytest.mark.parametrize(
    ("kind", "edges"), [(kind, edges) for kind in KINDS for edges in EDGES]
)


def make_problem(kind, edges, n=60):
    (spec, name), data = make_one_node_spec(kind, edges), make_data(n)
    return capture_problem(make_perturbed_flow(spec, data), name, data)


@parametrize_variants
def test_explicit_gradient_equals_autograd(kind, edges):
    problem = make_problem(kind, edges)
    weights = problem.weights.clone().requires_grad_()
    loss = problem.differentiable_loss(weights)
    torch.testing.assert_close(
        problem.gradient(), torch.autograd.grad(loss.sum(), weights)[0], atol=1e-8, rtol=1e-7
    )
    torch.testing.assert_close(problem.loss(), loss.detach())


@parametrize_variants
def test_density_integrates_to_one(kind, edges):
    (spec, name), data = make_one_node_spec(kind, edges), make_data()
    flow = make_perturbed_flow(spec, data)
    grid = np.arange(4) if kind == "ordinal" else np.sinh(np.linspace(-7, 7, 20_001))
    for parents in data[:2].to_dict("records"):
        density = (
            flow.node_log_prob(pd.DataFrame(parents | {name: grid}), [name])[name]
            .exp()
            .detach()
            .numpy()
        )
        assert (
            density.sum() if kind == "ordinal" else integrate.trapezoid(density, grid)
        ) == pytest.approx(1, abs=1e-5)


@parametrize_variants
def test_gauss_newton_matches_the_dense_jacobian(kind, edges):
    problem = make_problem(kind, edges, n=25)
    architecture = problem.architecture

    def compute_head_inputs(weights):
        return ForwardPass(
            architecture, architecture.make_views(weights), problem.train
        ).head_inputs

    evaluated_inputs = compute_head_inputs(problem.weights)
    jacobian = torch.autograd.functional.jacobian(compute_head_inputs, problem.weights).reshape(
        evaluated_inputs.numel(), -1
    )
    hessian = torch.autograd.functional.hessian(
        lambda inputs: architecture.transform.head.compute_loss(inputs).mean(), evaluated_inputs
    )
    dense = jacobian.T @ hessian.reshape(evaluated_inputs.numel(), -1) @ jacobian
    curvature = problem.curvature()
    vector = torch.linspace(-1, 1, architecture.size, dtype=torch.float64)
    torch.testing.assert_close(curvature.matrix()[0], dense, atol=1e-7, rtol=1e-6)
    torch.testing.assert_close(
        curvature.times(vector[None])[0], dense @ vector, atol=1e-7, rtol=1e-6
    )
    torch.testing.assert_close(curvature.diagonal()[0], dense.diagonal(), atol=1e-7, rtol=1e-6)


@parametrize_variants
def test_kronecker_factors_are_exact_for_one_distinct_row(kind, edges):
    problem = make_problem(kind, edges)
    curvature = problem.curvature(problem.train.take(torch.tensor([3, 3, 3])))
    dense = curvature.matrix()[0]
    indices = curvature.to_matrices(torch.arange(len(dense))[None])
    for (a, g), index in zip(curvature.factors(), indices, strict=True):
        torch.testing.assert_close(
            torch.kron(g[0], a[0]), dense[index.flatten()][:, index.flatten()]
        )


@pytest.mark.parametrize("kind", KINDS)
def test_loss_can_be_differentiated_twice(kind):
    problem = make_problem(kind, "ls", n=20)
    assert torch.autograd.gradgradcheck(
        problem.differentiable_loss, problem.weights.clone().requires_grad_()
    )


def test_log_prob_is_differentiable_twice_in_the_parameters():
    (spec, name), data = make_one_node_spec("bernstein", "all"), make_data(40)
    flow = make_perturbed_flow(spec, data)
    problem, weights = capture_problem(flow, name, data), flow.node(name).weights
    problem_weights = problem.weights.clone().requires_grad_()
    derivatives = []
    for loss, leaf in (
        (-flow.log_prob(data).mean(), weights),
        (problem.differentiable_loss(problem_weights).sum(), problem_weights),
    ):
        (first,) = torch.autograd.grad(loss, leaf, create_graph=True)
        derivatives.append(
            (first.flatten(), torch.autograd.grad(first.square().sum(), leaf)[0].flatten())
        )
    torch.testing.assert_close(*derivatives)


@pytest.mark.parametrize("kind", ["bernstein", "affine", "ordinal"])
def test_convex_form_matches_finite_differences(kind):
    point = make_problem(kind, "ls").convex_point()
    steps = 1e-6 * np.eye(len(point.x))
    neighbours = [(point.form.at(point.x + step), point.form.at(point.x - step)) for step in steps]
    np.testing.assert_allclose(
        point.gradient, [(up.loss - down.loss) / 2e-6 for up, down in neighbours], atol=1e-6
    )
    np.testing.assert_allclose(
        point.hessian, [(up.gradient - down.gradient) / 2e-6 for up, down in neighbours], atol=1e-5
    )


@pytest.mark.parametrize("kind", ["affine", "ordinal"])
def test_fisher_is_the_expected_hessian(kind):
    (spec, name), data = make_one_node_spec(kind, "ls"), make_data(20_000)
    flow = make_perturbed_flow(spec, data)
    point = capture_problem(flow, name, data).convex_point()
    data[name] = flow.sample(len(data), do={parent: data[parent] for parent in "abg"}, seed=0)[name]
    batch = flow.node(name).encoder.encode_batch(
        {column: data[column].to_numpy() for column in data},
        torch.float64,
        torch.device("cpu"),
    )
    form = type(point.form)(point.form.outcome, batch, 0.0, point.form.work, len(point.x))
    simulated = form.at(point.x)
    np.testing.assert_allclose(point.fisher, simulated.hessian, atol=0.01, rtol=0.03)


def test_bernstein_matches_zuko():
    theta = torch.randn(20, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    u = torch.linspace(-0.5, 1.5, 41).double()
    transform, oracle = Bernstein(), zuko.transforms.BernsteinTransform(theta, bound=0.5)
    coefficients = transform.to_coefficients(theta.view(1, -1, 1))
    value, slope = transform.forward(coefficients, transform.compute_basis(u))[0][0]
    expected, compute_log_slope = oracle.call_and_ladj(u - 0.5)
    torch.testing.assert_close(value - value[20], expected - expected[20], atol=1e-4, rtol=0)
    torch.testing.assert_close(slope.log(), compute_log_slope, atol=1e-4, rtol=0)


def test_spline_matches_zuko_with_equal_knot_spacing():
    theta = torch.randn(18, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    transform, u = Spline(), torch.linspace(0.01, 0.99, 50).double()
    coefficients = transform.to_coefficients(theta.view(1, -1, 1))
    oracle = zuko.transforms.MonotonicRQSTransform(
        *torch.zeros(2, 8).double(), torch.zeros(7).double()
    )
    rises, slopes = coefficients[0, 1:9, 0], coefficients[0, 9:, 0]
    oracle.horizontal, oracle.derivatives = torch.linspace(0, 1, 9).double(), 8 * slopes
    oracle.vertical = torch.cat((torch.zeros(1), rises.cumsum(0))) - rises[:4].sum() + theta[0]
    value, slope = transform.forward(coefficients, transform.compute_basis(u))[0][0]
    torch.testing.assert_close((value, slope.log()), oracle.call_and_ladj(u))


@pytest.mark.parametrize(("location", "width"), [(80.0, 1.0), (-80.0, 1.0), (0.3, 1e-9)])
def test_ordinal_float32_is_accurate_for_saturated_and_touching_cutpoints(location, width):
    transform = Cutpoints((3,), 2)
    head_inputs = transform.forward(
        torch.tensor([[[location], [width]]]), transform.compute_basis(torch.tensor([1, 1]))
    )[0]
    expected = (
        special.log_expit(location)
        + special.log_expit(width - location)
        + np.log(-np.expm1(-width))
    )
    assert IntervalHead(-1).compute_loss(head_inputs)[0, 0].item() == pytest.approx(
        -expected, rel=1e-5
    )
    assert IntervalHead(-1).compute_gradient(head_inputs)[0].isfinite().all()
    assert location == 0.3 or IntervalHead(-1).compute_gradient(head_inputs)[1].abs().min() > 0.99


@pytest.mark.parametrize("levels", [(17,), (40,), (18, 31, 20)])
def test_per_row_cutpoints_match_lookup_table(levels):
    transform, generator = Cutpoints(levels, max(levels) - 1), torch.Generator().manual_seed(0)
    basis = torch.stack([torch.arange(120) % count for count in levels])[:, None]
    coefficients, grad_output = (
        torch.rand(len(levels), size, 120, generator=generator, dtype=torch.float64)
        for size in (transform.size, 3)
    )
    head_inputs, backward = transform.forward(coefficients, basis)
    grad_output *= head_inputs.abs() < 39  # An open end has no gradient.
    for row in range(120):
        row_inputs, row_backward = transform.forward(
            coefficients[..., row, None], basis[..., row, None]
        )
        torch.testing.assert_close(head_inputs[..., row, None], row_inputs)
        torch.testing.assert_close(
            backward(grad_output)[..., row, None], row_backward(grad_output[..., row, None])
        )


@pytest.mark.parametrize("edges", ["ls", "ci", "additive"])
@pytest.mark.parametrize("kind", ["bernstein", "spline", "affine"])
@pytest.mark.parametrize("shape", ["counts", "floor and ceiling", "interior point mass"])
def test_interval_gradient_and_hessian_match_references(shape, kind, edges):
    (spec, name), data = make_one_node_spec(kind, edges), make_data(100)
    data["y"] = (SHAPES | EXTRA_SHAPES)[shape](data.y)
    problem = capture_problem(make_perturbed_flow(spec, data), name, data)
    assert isinstance(problem.architecture.transform.head, IntervalHead)
    weights = problem.weights.clone().requires_grad_()
    (expected,) = torch.autograd.grad(problem.differentiable_loss(weights).sum(), weights)
    torch.testing.assert_close(problem.gradient(), expected, atol=1e-7, rtol=1e-6)
    if edges == "ls" and kind != "spline":
        point = problem.convex_point()
        steps = 1e-6 * np.eye(len(point.x))
        neighbours = [
            (point.form.at(point.x + step), point.form.at(point.x - step)) for step in steps
        ]
        differences = [(up.gradient - down.gradient) / 2e-6 for up, down in neighbours]
        np.testing.assert_allclose(point.hessian, differences, atol=1e-5)


@pytest.mark.parametrize("shape", ["counts", "floor and ceiling", "interior point mass", "skewed"])
@pytest.mark.parametrize("recipe", ["irls(curvature='fisher')", "lbfgs"])
def test_exact_recipes_reach_the_same_optimum_with_intervals(shape, recipe):
    data = simulate_shape(shape, 500, 0)
    result = make_flow().fit(data, None, recipe, nodes=["y"])
    assert result.converged
    assert result.nll == pytest.approx(make_flow().fit(data, nodes=["y"]).nll, abs=1e-7)
