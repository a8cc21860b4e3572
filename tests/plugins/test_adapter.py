import warnings
from functools import partial

import numpy as np
import pytest
import pytorch_optimizer
import schedulefree
import torch
from torch.optim import lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from support import LINEAR, MIXED, fit_flow, get_weights, make_data
from tramlab import CausalFlowDAG, ContinuousNode, FitWarning, Recipe, Status, TramlabError

DATA, VAL = make_data(400), make_data(200, 1)


def list_optimizer_paths(module):
    """Return the import paths of the optimizer classes in `module`."""
    return [
        f"{module.__name__}.{name}"
        for name, cls in vars(module).items()
        if isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)
    ]


LIBRARY_PATHS = list_optimizer_paths(pytorch_optimizer)
ALL_PATHS = [
    *LIBRARY_PATHS,
    *list_optimizer_paths(torch.optim),
    *list_optimizer_paths(schedulefree),
]
# Two nodes of one stack, of which one is padded.
STACKED_SPEC = {
    "a": ContinuousNode(),
    "b": ContinuousNode({"a": "ci"}, transform="affine", ci_hidden=(4,), support="real"),
    "y": ContinuousNode({"a": "ci", "b": "ci"}, transform="affine", ci_hidden=(4,), support="real"),
}


def fit_stack(recipe, **options):
    """Fit the two stacked nodes, and return their concatenated weights and the fit result."""
    flow = CausalFlowDAG(STACKED_SPEC)
    with warnings.catch_warnings(action="ignore"):
        result = flow.fit(DATA, VAL, recipe, nodes=["b", "y"], batch_size=100, **options)
    return torch.cat([get_weights(flow, name) for name in "by"]), result


def test_library_optimizers_run_by_name_or_raise_tramlab_error():
    errors = {}
    for name in LIBRARY_PATHS:
        try:
            with warnings.catch_warnings(action="ignore"):
                flow, _ = fit_flow(MIXED, DATA, None, name, epochs=2, nodes=["g", "k"])
        except TramlabError as error:
            errors[name.split(".")[1]] = str(error)
        else:
            assert get_weights(flow, "k").isfinite().all()
    assert len(LIBRARY_PATHS) - len(errors) >= 132
    assert "rho_scheduler" in errors["GSAM"]
    assert "TorchOptimizer" in errors["GSAM"]


@pytest.mark.slow
def test_fusable_optimizers_match_unfused_weights():
    fusable_paths = [name for name in ALL_PATHS if Recipe.parse(name).fusable]
    assert len(fusable_paths) >= 60
    for name in fusable_paths:
        fused, unfused = (fit_stack(name, epochs=10, fuse=fuse)[0] for fuse in ("auto", False))
        torch.testing.assert_close(fused, unfused, atol=1e-4, rtol=1e-3, msg=name)


class DelayedClippingSGD(torch.optim.SGD):
    def __init__(self, params, lr=0.01, first_step=100):
        super().__init__(params, lr=lr)
        self.first_step, self.count = first_step, 0

    def step(self, closure=None):
        self.count += 1
        if self.count > np.max(self.first_step):
            torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
        return super().step(closure)


class GradientRetainingSGD(torch.optim.SGD):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            parameter.data -= 0.01 * (2 * parameter.grad - state.get("previous", 0))
            state["previous"] = parameter.grad


@pytest.mark.parametrize(
    "recipe",
    [
        "torch.optim.Muon",
        "pytorch_optimizer.Muon",
        "pytorch_optimizer.Lamb",
        "pytorch_optimizer.Prodigy",
        "pytorch_optimizer.Prodigy(lr=1e-4)",  # Its global sums affect no weight for many steps.
        "pytorch_optimizer.Shampoo",
        "pytorch_optimizer.SAM",
        "pytorch_optimizer.AliG",
        "torch.optim.Adam(fuse=False)",
        DelayedClippingSGD,
        partial(DelayedClippingSGD, first_step=100_000),
        partial(DelayedClippingSGD, first_step=1e2),
        partial(DelayedClippingSGD, first_step=(100,)),
        GradientRetainingSGD,
    ],
)
def test_non_elementwise_optimizer_is_not_fusable(recipe):
    assert not Recipe.parse(recipe).fusable


def make_sgd_class(transform):
    """Return an SGD class that descends along `transform(gradient, step)`."""

    class TransformedSGD(torch.optim.Optimizer):
        def __init__(self, params, lr=0.02):
            super().__init__(params, {"lr": lr})
            self.count = 0

        def step(self, closure=None):
            self.count += 1
            for group in self.param_groups:
                for parameter in group["params"]:
                    parameter.sub_(transform(parameter.grad, self.count), alpha=group["lr"])

    return TransformedSGD


normalize = partial(torch.nn.functional.normalize, dim=-1)


@pytest.mark.parametrize(
    "transform",
    [
        lambda g, step: normalize(g) if g.ndim > 1 and step > 300 else g,
        lambda g, step: g * (0.5 if g.ndim == 1 else 1.0) ** (step > 300),
        lambda g, step: g.lerp(normalize(g), float(step > 300)),
    ],
    ids=["shape_before_step", "factor_by_shape", "interpolation"],
)
def test_probe_detects_switch_that_flat_stack_would_not_reach(transform):
    assert not Recipe.parse(make_sgd_class(transform)).fusable


@pytest.mark.parametrize(
    "transform",
    [
        lambda g, step: g / g.norm().clamp_min(1) if step > 300 else g,
        lambda g, step: g - g.mean() if step == 37 else g,
        lambda g, step: g / 2 if step > 40 and g.ndim > 1 else g,
        lambda g, step: g / g.numel() if step > 40 else g,
        lambda g, step: g + torch.randn_like(g) if step > 40 else g,
        lambda g, step: (torch.clone, normalize)[step == 41](g),
    ],
    ids=["norm", "single_step", "shape", "size", "random", "dispatch_table"],
)
def test_hard_coded_switch_gives_unfused_result(transform):
    recipe = Recipe.parse(make_sgd_class(transform))
    assert recipe.fusable
    (actual, result), (expected, expected_result) = (
        fit_stack(recipe, epochs=80, fuse=fuse) for fuse in ("auto", False)
    )
    assert torch.equal(actual, expected)
    assert (result["y"].epochs, result["y"].work) == (80, expected_result["y"].work)


@pytest.mark.parametrize("schedule", [None, "plateau"])
def test_hard_coded_elementwise_switch_stays_fused(schedule):
    recipe = make_sgd_class(lambda g, step: g.sign() / 10 if step > 40 else g)
    updates = []
    fused, _ = fit_stack(recipe, epochs=11, schedule=schedule, callback=updates.append)
    unfused, _ = fit_stack(recipe, epochs=11, schedule=schedule, fuse=False)
    assert len(updates) == 44
    torch.testing.assert_close(fused, unfused, atol=1e-5, rtol=0)


def test_global_step_hooks_see_each_update_of_each_node():
    shapes = []

    def clip_gradients(optimizer, arguments, keywords):
        parameters = optimizer.param_groups[0]["params"]
        shapes.append([parameter.shape for parameter in parameters])
        torch.nn.utils.clip_grad_norm_(parameters, 0.1)

    recipe = Recipe.parse("torch.optim.SGD(lr=0.0123)")
    with register_optimizer_step_pre_hook(clip_gradients):
        actual, _ = fit_stack(recipe, epochs=2, fuse=True)
    expected, _ = fit_stack(partial(DelayedClippingSGD, lr=0.0123, first_step=0), epochs=2)
    assert len(shapes) == 2 * 8
    assert torch.equal(actual, expected)
    assert recipe.fusable


def test_global_step_hook_registered_during_fit_is_called():
    calls, handles = [], []

    def register_hook(training):
        if not handles:
            handles.append(register_optimizer_step_post_hook(lambda *_: calls.append(1)))

    try:
        fit_stack("torch.optim.Adam", epochs=2, callback=register_hook)
    finally:
        handles[0].remove()
    assert len(calls) == 7


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("SAM(base_optimizer=pytorch_optimizer.Prodigy)", 1.0),
        ("Lookahead(optimizer=pytorch_optimizer.OrthoGrad(optimizer=torch.optim.Adadelta))", 1.0),
        ("SAM(base_optimizer=torch.optim.SGD(lr=0.3))", 0.3),
        ("SAM(base_optimizer=torch.optim.SGD(lr=0.3), lr=0.2)", 0.2),
        ("SAM", 0.01),
    ],
)
def test_wrapper_defaults_to_rate_of_named_base(text, expected):
    recipe = Recipe.parse(f"pytorch_optimizer.{text}")
    assert recipe.lr == expected
    assert recipe.build([torch.zeros(2, requires_grad=True)]).param_groups[0]["lr"] == expected
    assert Recipe.parse(str(recipe)) == recipe


@pytest.mark.parametrize("name", ["torch.optim.Adam", "schedulefree.AdamWScheduleFree"])
@pytest.mark.parametrize("schedule", ["cosine", "plateau(patience=1)"])
def test_fused_nodes_have_independent_rates_and_stopping(name, schedule):
    recipe = f"{name}(lr=0.03, schedule={schedule}, freeze_patience=3, min_delta=0.003, epochs=80)"
    (fused, result), (unfused, expected) = (
        fit_stack(recipe, fuse=fuse) for fuse in ("auto", False)
    )
    assert result["b"].epochs == expected["b"].epochs != result["y"].epochs
    torch.testing.assert_close(fused, unfused, atol=1e-3, rtol=0)


def test_sam_matches_reference_and_counts_both_passes():
    recipe = "pytorch_optimizer.SAM(base_optimizer=torch.optim.SGD, lr=0.1, rho=0.5)"
    closure_losses = []

    class ReferenceSAM(torch.optim.Optimizer):
        def __init__(self, params, lr=0.1):
            super().__init__(params, {"lr": lr})

        def step(self, closure):
            parameters = self.param_groups[0]["params"]
            norm = torch.cat([parameter.grad.flatten() for parameter in parameters]).norm()
            ascents = [0.5 * parameter.grad / norm for parameter in parameters]
            torch._foreach_add_(parameters, ascents)
            closure_losses.append(closure())
            for parameter, ascent in zip(parameters, ascents):
                parameter.sub_(ascent + 0.1 * parameter.grad)

    (sam, result), (reference, _) = (
        fit_stack(optimizer, epochs=3) for optimizer in (recipe, ReferenceSAM)
    )
    torch.testing.assert_close(sam, reference, atol=1e-5, rtol=0)
    assert closure_losses
    assert result["y"].work.backward_rows == 2 * 3 * len(DATA)


def test_hessian_vector_products_count_as_curvature_work():
    work = fit_stack("pytorch_optimizer.AdaHessian", epochs=1)[1]["y"].work
    assert work.curvature_rows == 4 * work.backward_rows == 4 * len(DATA)


def make_sgd(params, lr=0.05, beta=0.5):
    return torch.optim.SGD(params, lr=lr, momentum=beta)


@pytest.mark.parametrize(
    ("recipe", "equivalent"),
    [
        (partial(make_sgd, beta=0.9), "torch.optim.SGD(lr=0.05, momentum=0.9)"),
        (
            "pytorch_optimizer.LOMO(lr=0.05, schedule=cosine)",
            "torch.optim.SGD(lr=0.05, schedule=cosine)",
        ),
        (
            "pytorch_optimizer.create_optimizer(optimizer_name='adamp', lr=0.02)",
            "pytorch_optimizer.AdamP(lr=0.02)",
        ),
        (
            "pytorch_optimizer.Lookahead(optimizer=torch.optim.SGD(momentum=0.9), alpha=0.99999)",
            "torch.optim.SGD(momentum=0.9)",
        ),
        (
            partial(pytorch_optimizer.SAM, base_optimizer=torch.optim.SGD, rho=0.0, momentum=0.9),
            "torch.optim.SGD(momentum=0.9)",
        ),
        (
            "pytorch_optimizer.SAM(base_optimizer=pytorch_optimizer.Prodigy(d0=0.01), rho=0.0)",
            "pytorch_optimizer.Prodigy(d0=0.01)",
        ),
        (
            "pytorch_optimizer.SAM(base_optimizer=schedulefree.AdamWScheduleFree(lr=0.1), rho=0.0)",
            "schedulefree.AdamWScheduleFree(lr=0.1)",
        ),
        (
            "pytorch_optimizer.Lookahead(optimizer=pytorch_optimizer.Lookahead("
            "optimizer=schedulefree.SGDScheduleFree, alpha=0.99999), alpha=0.99999, lr=0.2)",
            "schedulefree.SGDScheduleFree(lr=0.2)",
        ),
        (
            "torch.optim.Muon(lr=0.05, momentum=0.9, weight_decay=0.0)",
            "muon(average=0.0)",
        ),
    ],
)
def test_factories_and_wrappers_match_equivalent_recipes(recipe, equivalent):
    actual, expected = (fit_stack(optimizer, epochs=2)[0] for optimizer in (recipe, equivalent))
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "text",
    [
        "pytorch_optimizer.SAM(lr=0.1, base_optimizer=torch.optim.SGD(momentum=0.9))",
        "adam(schedule=torch.optim.lr_scheduler.StepLR(step_size=3, per='update'))",
    ],
)
def test_text_form_round_trips(text):
    assert str(Recipe.parse(text)) == text


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("os.system(command='true')", "is not a recipe"),
        ("shutil.rmtree(path='x')", "is not a recipe"),
        ("pytorch_optimizer.SAM(base_optimizer=os.system)", "wraps a torch optimizer"),
        ("pytorch_optimizer.SAM(base_optimizer=torch.optim.SGD, momentun=0.9)", "'momentum'"),
        ("torch.optim.SparseAdam", "does not support dense"),
        ("adam(schedule=torch.optim.lr_scheduler.StepLR)", "step_size"),
        ("adam(schedule=StepLR)", "torch.optim.lr_scheduler.StepLR"),
        ("adam(lr=loguniform(0.01, 0.1))", "needs tramlab tune"),
    ],
)
def test_invalid_recipe_error_names_cause(recipe, message):
    with pytest.raises(TramlabError, match=message):
        fit_stack(recipe)


@pytest.mark.parametrize(
    ("cls", "options", "inferred_options", "calls_per_epoch"),
    [
        (lr_scheduler.StepLR, {"step_size": 2, "gamma": 0.5}, {}, 1),
        (lr_scheduler.CosineAnnealingLR, {"eta_min": 0.001}, {"T_max": 7}, 1),
        (lr_scheduler.LambdaLR, {"lr_lambda": lambda epoch: 1 / (1 + epoch)}, {}, 1),
        (lr_scheduler.OneCycleLR, {}, {"max_lr": 0.05, "total_steps": 28}, 4),
    ],
)
def test_torch_scheduler_rates_match_direct_use(cls, options, inferred_options, calls_per_epoch):
    actual = []

    class RateRecordingSGD(torch.optim.SGD):
        def step(self, closure=None):
            actual.append(self.param_groups[0]["lr"])

    recipe = Recipe.parse(
        partial(RateRecordingSGD, lr=0.05, fuse=False, schedule=partial(cls, **options))
    )
    CausalFlowDAG(STACKED_SPEC).fit(DATA, None, recipe, nodes=["y"], epochs=7, batch_size=100)

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.05)
    scheduler, expected = cls(optimizer, **options, **inferred_options), []
    for step in range(1, 29):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if step % (4 // calls_per_epoch) == 0:
            scheduler.step()
    assert actual[-28:] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (partial(lr_scheduler.OneCycleLR, total_steps=5), r"total_steps=5.*after 6 steps"),
        (partial(lr_scheduler.OneCycleLR, total_steps=5, anneal_strategy="linear"), "set lr=-"),
        (partial(lr_scheduler.OneCycleLR, epochs=2, steps_per_epoch=4), "after 9 steps"),
        (partial(lr_scheduler.LambdaLR, lr_lambda=lambda epoch: (1, 0.5)[epoch]), "IndexError"),
    ],
)
def test_exhausted_scheduler_raises_tramlab_error(schedule, message):
    with pytest.raises(TramlabError, match=f"{message}.*lower epochs"):
        fit_stack("adam", epochs=3, schedule=schedule)


def test_reduce_on_plateau_adapts_each_node_independently():
    recipe = (
        "adam(lr=0.1, epochs=30, schedule=torch.optim.lr_scheduler.ReduceLROnPlateau(patience=1))"
    )
    fused, unfused = (fit_stack(recipe, fuse=fuse)[0] for fuse in (True, False))
    torch.testing.assert_close(fused, unfused, atol=1e-3, rtol=0)
    assert not torch.allclose(fused, fit_stack("adam(lr=0.1, epochs=30)")[0], atol=1e-2)


def test_optimizer_exception_is_reported_with_source_line():
    class RaisingSGD(torch.optim.SGD):
        def step(self, closure=None):
            return {}["mean"]

    with pytest.raises(TramlabError, match=r"KeyError: 'mean' \(test_adapter.py, line \d+\)"):
        fit_stack(RaisingSGD)


def test_failed_decomposition_counts_as_divergence():
    class CholeskySGD(torch.optim.SGD):
        def step(self, closure=None):
            self.count = getattr(self, "count", 0) + 1
            torch.linalg.cholesky(torch.eye(2) * (3 - self.count))

    with pytest.warns(FitWarning, match="diverged"):
        _, result = fit_flow(LINEAR, DATA, None, CholeskySGD, nodes=["y"])
    assert result["y"].status is Status.DIVERGED
