import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from support import (
    LINEAR,
    MIXED,
    capture_problem,
    fit_flow,
    get_weights,
    make_data,
    make_one_node_spec,
    make_perturbed_flow,
)
from tramlab import (
    CausalFlowDAG,
    ContinuousNode,
    Curvature,
    FitWarning,
    MinibatchOptimizer,
    OrdinalNode,
    Problem,
    Status,
    Stepper,
    UnsupportedError,
    Work,
    plugins,
)
from tramlab_harness.kit.check import check
from tramlab_plugins import Adam, EigenAdam
from tramlab_plugins.elementwise import Elementwise
from tramlab_plugins.gauss_newton import solve_by_conjugate_gradients
from tramlab_plugins.lbfgs import _CompactInverseHessian
from tramlab_plugins.line_search import LineSearchTrial, search_strong_wolfe

DATA, VAL = make_data(), make_data(300, 1)
COMBINATOR_RECIPES = {
    "mix": "mix(classical=irls, flexible=kfac)",
    "handoff": "handoff(adam(epochs=5), lbfgs)",
}


@pytest.mark.parametrize("name", plugins().get_classes("optimizers"))
def test_built_in_optimizer_passes_conformance_checks(name):
    findings = check(COMBINATOR_RECIPES.get(name, name))
    assert len(findings) == 11
    assert [finding for finding in findings if not finding.passed] == []


@pytest.mark.parametrize(
    ("built_in", "library"),
    [
        ("adam(lr=0.02)", "torch.optim.Adam(lr=0.02)"),
        ("adam(lr=0.02, schedule=onecycle)", "torch.optim.Adam(lr=0.02, schedule=onecycle)"),
        ("adamw(lr=0.02, weight_decay=0.1)", "torch.optim.AdamW(lr=0.02, weight_decay=0.1)"),
        # The two put eps on different sides of the bias correction.
        ("radam(lr=0.02, eps=1e-14)", "torch.optim.RAdam(lr=0.02, eps=1e-14)"),
        ("sgd(lr=0.02)", "torch.optim.SGD(lr=0.02, momentum=0.9)"),
        ("lion(lr=0.01)", "pytorch_optimizer.Lion(lr=0.01)"),
    ],
)
def test_elementwise_optimizers_match_library_versions(built_in, library):
    actual, expected = (
        fit_flow(MIXED, DATA, None, recipe, epochs=8, batch_size=200, average=0.0)[0]
        for recipe in (built_in, library)
    )
    for name in "yk":
        torch.testing.assert_close(
            get_weights(actual, name), get_weights(expected, name), atol=2e-4, rtol=0
        )


class MomentumSubclass(Elementwise):
    def direction(self, gradient, state, step):
        state[0] = gradient + 0.9 * state[0]
        return state[0], 1.0


class ExtraBufferAdam(Adam):
    buffers = 3

    def direction(self, gradient, state, step):
        mu, nu, _ = state
        return super().direction(gradient, [mu, nu], step)


@pytest.mark.parametrize(
    ("cls", "built_in"), [(MomentumSubclass, "sgd"), (ExtraBufferAdam, "adam")]
)
def test_elementwise_subclass_receives_its_number_of_buffers(cls, built_in):
    actual, expected = (
        fit_flow(MIXED, DATA, None, recipe, epochs=3, lr=0.02, average=0.0)[0]
        for recipe in (cls, built_in)
    )
    torch.testing.assert_close(get_weights(actual, "y"), get_weights(expected, "y"))


@pytest.mark.filterwarnings("ignore:.*create_graph")
@pytest.mark.parametrize(
    "recipe",
    [
        "pytorch_optimizer.AdaBelief(lr=0.03)",
        "pytorch_optimizer.Prodigy",
        "pytorch_optimizer.Yogi(lr=0.05)",
        "pytorch_optimizer.AdaHessian(lr=0.1, second_order=True)",
        "schedulefree.SGDScheduleFree(lr=0.2)",
        "torch.optim.LBFGS(line_search_fn='strong_wolfe', max_iter=3, batch_size=1000)",
        torch.optim.RMSprop,
    ],
)
def test_third_party_optimizers_converge_and_preserve_global_rng(recipe):
    state = torch.get_rng_state()
    _, result = fit_flow(LINEAR, DATA, None, recipe, epochs=120)
    assert result.nll < fit_flow(LINEAR, DATA)[1].nll + 0.08
    assert torch.equal(state, torch.get_rng_state())


def test_reading_schedule_free_weights_does_not_change_result():
    unobserved, observed = (
        fit_flow(MIXED, DATA, None, "schedule_free", epochs=5, callback=callback)[0]
        for callback in (None, lambda fit: not fit.weights())
    )
    assert torch.equal(get_weights(unobserved, "y"), get_weights(observed, "y"))


@pytest.mark.parametrize("kind", ["bernstein", "ordinal"])
def test_vmap_of_differentiable_loss_matches_loop_and_counts_each_element(kind):
    spec, name = make_one_node_spec(kind, "all")
    problem = capture_problem(make_perturbed_flow(spec, DATA), name, DATA)
    candidates = torch.stack([problem.weights * scale for scale in (0.9, 1.0, 1.1)])

    def compute_loss(weights):
        return problem.differentiable_loss(weights).sum()

    def compute_gradient(weights):
        return torch.autograd.grad(compute_loss(weights.requires_grad_()), weights)[0]

    def compute_product(vector):
        weights = problem.weights.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(compute_loss(weights), weights, create_graph=True)
        return torch.autograd.grad(gradient, weights, vector)[0]

    def compute_gradients_outside_vmap(weights):
        losses = torch.func.vmap(compute_loss)(weights.requires_grad_())
        return torch.autograd.grad(losses.sum(), weights)[0]

    def compute_reverse_product(vector):
        return torch.func.vjp(torch.func.grad(compute_loss), problem.weights)[1](vector)[0]

    for compute_one, compute_all in [
        (compute_loss, torch.func.vmap(compute_loss)),
        (compute_gradient, torch.func.vmap(torch.func.grad(compute_loss))),
        (compute_gradient, compute_gradients_outside_vmap),
        (compute_product, torch.func.vmap(compute_reverse_product)),
    ]:
        problem.work = expected_work = Work()
        expected = torch.stack([compute_one(weights.clone()) for weights in candidates])
        problem.work = Work()
        torch.testing.assert_close(compute_all(candidates.clone()), expected)
        if compute_one is compute_product:  # All products share one gradient.
            expected_work.forward_rows = expected_work.backward_rows = len(DATA)
        assert problem.work == expected_work


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_hessian_counts_one_product_per_weight():
    problem = capture_problem(make_perturbed_flow(LINEAR, DATA), "k", DATA)
    problem.work = Work()
    torch.func.hessian(lambda weights: problem.differentiable_loss(weights).sum())(problem.weights)
    assert problem.work == Work(600, 600, 4 * 600 * problem.weights.numel())


@pytest.mark.parametrize("candidate_count", [1, 3])
def test_minibatch_stepper_can_vmap_loss_of_wide_network(candidate_count):
    class VmapStepper(Stepper):
        def step(self, batch):
            problem = self.problem
            candidates = problem.weights.expand(candidate_count, -1, -1)
            losses = torch.func.vmap(lambda w: problem.differentiable_loss(w, batch))(candidates)
            assert losses[-1].item() == pytest.approx(problem.loss(batch).item(), abs=1e-5)
            return Status.RUNNING

    class VmapOptimizer(MinibatchOptimizer):
        def start(self, problem):
            return VmapStepper(problem)

    spec = {"a": ContinuousNode(), "y": ContinuousNode({"a": "cs"}, cs_hidden=(64, 128, 64))}
    flow, result = fit_flow(
        spec, make_data(1400), None, VmapOptimizer, nodes=["y"], epochs=1, batch_size=700
    )
    assert result["y"].work.forward_rows == (candidate_count + 2) * 1400
    assert flow.history["train"][0]["y"] == pytest.approx(result["y"].nll, abs=1e-5)


def test_mix_selects_by_name_then_by_kind():
    recipe = (
        "mix(classical=irls, ordinal=adam(epochs=3), default=adam(epochs=4), "
        "nodes={'a': sgd(epochs=2)})"
    )
    _, result = fit_flow(MIXED, DATA, None, recipe)
    assert [result[name].epochs for name in "aky"] == [2, 3, 4]
    assert result["g"].status is Status.CONVERGED


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("irls", "irls cannot fit 'y', 'k': it needs edges that are all 'ls'"),
        ("handoff(adam, irls)", "irls cannot fit"),
        ("mix(classical=irls)", "no recipe for node 'y'"),
        ("mix(default=adam, nodes={'yy': lion})", "Did you mean 'y'"),
    ],
)
def test_unsupported_recipe_raises_before_first_update(recipe, message):
    calls = []
    with pytest.raises(UnsupportedError, match=message):
        fit_flow(MIXED, DATA, None, recipe, callback=calls.append)
    assert not calls


@pytest.mark.parametrize(
    "first", ["adam(epochs=6)", "adam(freeze_patience=2, min_delta=0.01)", "irls"]
)
def test_handoff_switches_on_epochs_plateau_or_convergence(first):
    first_result, result = (
        fit_flow(LINEAR, DATA, None, recipe)[1]
        for recipe in (first, f"handoff({first}, sgd(epochs=3))")
    )
    assert [node.epochs for node in result.values()] == [
        node.epochs + 3 for node in first_result.values()
    ]


@pytest.mark.parametrize(
    "refinement",
    [
        "lbfgs(epochs=1)",
        "lbfgs(epochs=30)",
        "gauss_newton(epochs=2)",
        "mix(classical=irls(epochs=1), flexible=lbfgs(epochs=2))",
    ],
)
@pytest.mark.parametrize("first", ["adam(epochs=30)", "auto"])
def test_full_batch_refinement_never_increases_nll(first, refinement):
    flow, before = fit_flow(MIXED, DATA, VAL, first)
    after = flow.fit(DATA, optimizer=refinement)
    assert all(after[name].nll <= before[name].nll + 1e-6 for name in MIXED)


@pytest.mark.parametrize("edges", ["cs", "ci", "all"])
@pytest.mark.parametrize("kind", ["bernstein", "affine", "ordinal"])
def test_flexible_node_represents_classical_fit_exactly(kind, edges):
    spec, name = make_one_node_spec(kind, edges)
    problem = capture_problem(make_perturbed_flow(spec, DATA), name, DATA)
    point = problem.convex_point()
    is_weight = np.arange(len(point.x)) < point.form.weight_count
    point = point.form.at(point.x + np.linspace(3, 0, len(point.x)) * is_weight)
    problem.commit(point)
    loss = problem.differentiable_loss(problem.weights).item()
    assert loss == pytest.approx(point.loss, abs=1e-8)


def test_handoff_from_irls_starts_flexible_nodes_near_classical_fit():
    result = fit_flow(MIXED, DATA, None, "handoff(irls, adam(epochs=1, lr=1e-6))")[1]
    assert result.nll == pytest.approx(fit_flow(LINEAR, DATA)[1].nll, abs=0.02)


@pytest.mark.parametrize("non_finite", [np.nan, np.inf])
def test_line_search_backtracks_from_non_finite_loss(non_finite):
    def evaluate_trial(x):
        if x[0] < 0.01:
            return LineSearchTrial(x, float((x[0] - 1) ** 2), 2 * (x - 1))
        return LineSearchTrial(x, non_finite, x * non_finite)

    with np.errstate(all="ignore"):
        trial = search_strong_wolfe(evaluate_trial, evaluate_trial(np.zeros(1)), np.array([50.0]))
    assert 0.005 < trial.x[0] < 0.01


def test_line_search_returns_start_when_bracket_collapses():
    start = LineSearchTrial(np.zeros(1), 0.0, -np.ones(1))
    assert (
        search_strong_wolfe(lambda x: LineSearchTrial(x, 1.0, -np.ones(1)), start, np.ones(1))
        is start
    )


def test_lbfgs_stalls_at_best_point_when_loss_becomes_nan(monkeypatch):
    original, calls = Problem.loss_and_gradient, []

    def return_nan_after_five_calls(problem, batch=None):
        loss, gradient = original(problem, batch)
        calls.append(loss.item())
        return (loss, gradient) if len(calls) < 6 else (loss * np.nan, gradient)

    monkeypatch.setattr(Problem, "loss_and_gradient", return_nan_after_five_calls)
    result = fit_flow(MIXED, DATA, None, "lbfgs", nodes=["y"])[1]["y"]
    assert result.status is Status.STALLED
    assert result.nll == pytest.approx(min(calls[:5]), abs=1e-6)


def test_compact_lbfgs_matches_bfgs_recursion():
    rng, inverse_hessian = np.random.default_rng(0), _CompactInverseHessian(6, 3)
    root = rng.normal(size=(6, 6))
    pairs = [(step, root @ root.T @ step) for step in rng.normal(size=(5, 6))]
    for pair in pairs:
        inverse_hessian.add_pair(*pair)
    inverse = np.eye(6) * (pairs[-1][0] @ pairs[-1][1]) / (pairs[-1][1] @ pairs[-1][1])
    for step, change in pairs[-3:]:
        left = np.eye(6) - np.outer(step, change) / (step @ change)
        inverse = left @ inverse @ left.T + np.outer(step, step) / (step @ change)
    np.testing.assert_allclose(inverse_hessian.compute_direction(root[0]), -inverse @ root[0])


def test_matrix_free_gauss_newton_matches_dense_solve():
    matrix = torch.eye(5).double() + torch.ones(5, 5) + torch.diag(torch.arange(5.0))
    rhs = torch.linspace(1, 2, 5).double()[None]
    solution = solve_by_conjugate_gradients(lambda vector: vector @ matrix, rhs, 9)
    torch.testing.assert_close(solution, rhs @ matrix.inverse(), atol=2e-3, rtol=0)
    recipes = (f"gauss_newton(epochs=1, iterations=60, dense_up_to={size})" for size in (500, 1))
    dense, matrix_free = (fit_flow(MIXED, DATA, None, recipe)[1].nll for recipe in recipes)
    assert matrix_free == pytest.approx(dense, abs=2e-3)


@pytest.mark.parametrize("multiplier", [0.0, float("nan"), float("inf")])
def test_kfac_tolerates_singular_and_non_finite_factors(monkeypatch, multiplier):
    original, calls = Curvature.factors, []

    def corrupt_factors(curvature):
        calls.append(1)
        return [
            (a * multiplier, g * multiplier) if len(calls) % 3 == 1 else (a, g)
            for a, g in original(curvature)
        ]

    monkeypatch.setattr(Curvature, "factors", corrupt_factors)
    assert fit_flow(MIXED, DATA, None, "kfac")[1].nll < fit_flow(LINEAR, DATA)[1].nll + 0.03


@pytest.mark.parametrize("unstable", ["sgd(lr=1e12)", "adam(lr=1e6)", "torch.optim.SGD(lr=1e30)"])
def test_diverging_node_warns_and_does_not_affect_others(unstable):
    with pytest.warns(FitWarning, match="'y' diverged"):
        flow, result = fit_flow(MIXED, DATA, None, f"mix(default=auto, nodes={{'y': {unstable}}})")
    assert result["y"].status is Status.DIVERGED
    assert flow.nll(DATA)["y"] == pytest.approx(result["y"].nll)
    assert result["y"].nll < 3
    assert result["k"].nll == fit_flow(MIXED, DATA)[1]["k"].nll


def test_auto_is_exact_on_classical_nodes_and_does_not_overfit_noise():
    spec, small_data = MIXED | {"b": ContinuousNode({"a": "cs", "y": "ci"})}, make_data(200)
    flow, result = fit_flow(spec, small_data)
    assert result["g"].nll == CausalFlowDAG(spec).fit_classical(small_data, nodes=["g"]).nll
    assert set(flow.history["val"][1]) == {"y", "b"}
    assert result["b"].status is Status.FROZEN
    assert flow.nll(make_data(20_000, 1))["b"] < np.log(2 * np.pi * np.e) / 2 + 0.05


def test_eigen_adam_matches_layerwise_reference():
    """Compare three steps. Later, float32 rounding would change the eigenvectors."""
    spec, name = make_one_node_spec("affine", "all")
    recipe = EigenAdam(epochs=3, batch_size=1000, average=0.0, eps=1e-2)
    problem = capture_problem(make_perturbed_flow(spec, DATA), name, DATA)
    flow = make_perturbed_flow(spec, DATA)
    flow.fit(DATA, optimizer=recipe, nodes=[name])
    layers = [
        layer for views in problem.architecture.make_views(problem.weights) for layer in views
    ]
    states = [{"mu": 0, "nu": 0, "L": 0, "R": 0} for _ in layers]
    for step in (1, 2, 3):
        gradients = [
            layer
            for views in problem.architecture.make_views(problem.gradient())
            for layer in views
        ]
        for (weight, bias), (grad_weight, grad_bias), state in zip(layers, gradients, states):
            g = torch.cat(
                (grad_weight[0, :, :1] * 0 if bias is None else grad_bias[0], grad_weight[0]), 1
            )
            state["L"], state["R"] = 0.94 * state["L"] + g @ g.T, 0.94 * state["R"] + g.T @ g
            if step < 3:
                left, right = (compute_eigenvectors(state[side]) for side in "LR")
                if step == 2:
                    a, b = left.T @ state["left"], state["right"].T @ right
                    state["mu"], state["nu"] = a @ state["mu"] @ b, a**2 @ state["nu"] @ b**2
                state["left"], state["right"] = left, right
            rotated = state["left"].T @ g @ state["right"]
            state["mu"] = 0.8 * state["mu"] + 0.2 * rotated
            state["nu"] = 0.975 * state["nu"] + 0.025 * rotated**2
            mu_hat, nu_hat = state["mu"] / (1 - 0.8**step), state["nu"] / (1 - 0.975**step)
            adam = mu_hat / (nu_hat.sqrt() + 1e-2)
            update = 0.07 * step / 5 * state["left"] @ adam @ state["right"].T
            weight[0] -= update[:, 1:]
            if bias is not None:
                bias[0] -= update[:, :1]
    torch.testing.assert_close(get_weights(flow, name), problem.weights[0], atol=5e-4, rtol=0)


def compute_eigenvectors(moment):
    """Return the eigenvectors of `moment`, with the scaling and jitter of `eigen_adam`."""
    jitter = torch.arange(1, len(moment) + 1).diag() * 6e-6
    return torch.linalg.eigh(moment / moment.max().clamp_min(1e-25) + jitter).eigenvectors


def test_mix_distinguishes_intercept_and_shift_networks():
    recipe = (
        "mix(ci=adam(epochs=2), cs=adam(epochs=3), flexible=adam(epochs=4), default=adam(epochs=5))"
    )
    result = fit_flow(MIXED, DATA, None, recipe)[1]
    assert [result[name].epochs for name in "ykg"] == [2, 3, 5]


@pytest.mark.parametrize("seed", range(3))
def test_newton_converges_with_rare_highly_predictive_levels(seed):
    rng = np.random.default_rng(seed)
    frequencies = np.arange(1, 51) ** -1.6
    level = np.concatenate((np.arange(50), rng.choice(50, 9000, p=frequencies / frequencies.sum())))
    effects = rng.normal(size=50)
    y = effects[level] + rng.logistic(0, 0.02, len(level))
    data = pd.DataFrame({"level": level, "y": y})
    spec = {"level": OrdinalNode(50), "y": ContinuousNode({"level": "ls"}, support="real")}
    result = CausalFlowDAG(spec).fit_classical(data, nodes=["y"])["y"]
    true_nll = -stats.logistic.logpdf(y, effects[level], 0.02).mean()
    assert result.status is Status.CONVERGED
    assert result.steps < 12
    assert true_nll - 0.02 < result.nll < true_nll
