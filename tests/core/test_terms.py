"""Explicit `I`, `LS` and `CS` terms: validation, interactions, additivity and fusion."""

import numpy as np
import pandas as pd
import pytest
import torch

from support import fit_flow, get_weights, make_data, make_perturbed_flow
from tramlab import CS, LS, CausalFlowDAG, ContinuousNode, I, OrdinalNode, TramlabError, plugins

ROOTS = {"a": ContinuousNode(), "b": ContinuousNode(), "g": OrdinalNode(3)}
SMALL = {"ci_hidden": (4,), "cs_hidden": (6,)}
WITH_TERMS = ROOTS | {
    "y": ContinuousNode(terms=[I("a"), I("b"), LS("g")], **SMALL),
    "twin": ContinuousNode(terms=[I("g"), I("a")], **SMALL),
    "k": OrdinalNode(4, terms=[CS("a", "g"), I("b")], **SMALL),
}
DATA = make_data().assign(twin=lambda frame: frame.y - frame.b)
# They need arguments, linear terms or levels.
EXCLUDED_RECIPES = ("mix", "handoff", "irls", "multinomial")


def compute_logistic_nll(z):
    return np.mean(np.logaddexp(0, z) + np.logaddexp(0, -z))


def test_parents_are_shorthand_for_terms():
    shorthand = ContinuousNode({"a": "ci", "b": "ci", "g": "ls", "k": "cs"})
    explicit = ContinuousNode(terms=[CS("k"), LS("g"), I("a", "b")])
    assert shorthand == explicit
    assert shorthand.terms == (I("a", "b"), LS("g"), CS("k"))
    fits = [
        fit_flow(ROOTS | {"k": OrdinalNode(4), "y": node}, DATA, epochs=3)
        for node in (shorthand, explicit)
    ]
    assert torch.equal(*(get_weights(flow, "y") for flow, _ in fits))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ContinuousNode(terms=[I("a"), CS("a", "b")]), r"'a' .* I\('a'\) and CS\('a', 'b'"),
        (lambda: ContinuousNode(terms=[CS("a", "a")]), "more than once"),
        (lambda: ContinuousNode(terms=[CS()]), "names no parent"),
        (lambda: ContinuousNode(terms=[CS(["a", "b"])]), "one by one"),
        (lambda: ContinuousNode(terms=["a"]), "terms must be a list"),
        (lambda: ContinuousNode(terms=I("a")), "terms must be a list"),
        (lambda: ContinuousNode([I("a")]), "goes in terms="),
        (lambda: OrdinalNode(2, {"a": "ls"}, terms=[I("b")]), "Give only one"),
        (lambda: CausalFlowDAG(ROOTS | {"y": OrdinalNode(2, terms=[CS("a", "B")])}), "mean 'b'"),
    ],
)
def test_invalid_terms_are_rejected(build, message):
    with pytest.raises(TramlabError, match=message):
        build()


def test_joint_shift_learns_interaction_with_default_settings():
    def simulate_interaction(row_count, seed):
        rng = np.random.default_rng(seed)
        a, b = rng.normal(size=(2, row_count))
        return pd.DataFrame(
            {"a": a, "b": b, "y": 3 * np.tanh(a * b) + rng.logistic(size=row_count)}
        )

    spec = {"a": ContinuousNode(), "b": ContinuousNode(), "y": ContinuousNode(terms=[CS("a", "b")])}
    flow = fit_flow(spec, simulate_interaction(6000, 0))[0]
    test_data = simulate_interaction(20_000, 1)
    truth = 3 * np.tanh(test_data.a * test_data.b)
    assert flow.nll(test_data)["y"] < compute_logistic_nll(test_data.y - truth) + 0.03
    assert np.corrcoef(flow.shift_curve("y", ["b", "a"], test_data), -truth)[0, 1] > 0.98
    with pytest.raises(TramlabError, match=r"Pass \['a', 'b'\]"):
        flow.shift_curve("y", "a", [0.0])


def test_separate_intercepts_add_up():
    spec = {"a": ContinuousNode(), "b": ContinuousNode()}
    corners = pd.DataFrame({"a": [-1.0, -1, 1, 1], "b": [-1.0, 1, -1, 1]})

    def measure_interaction(terms):
        flow = make_perturbed_flow(
            spec | {"t": OrdinalNode(2, terms=terms)}, DATA.assign(t=DATA.k > 1)
        )
        probabilities = flow.pmf(corners, "t")
        return abs(np.log(probabilities[:, 1] / probabilities[:, 0]) @ [1, -1, -1, 1])

    assert measure_interaction([I("a"), I("b")]) < 1e-12 < 1e-3 < measure_interaction([I("a", "b")])


@pytest.mark.parametrize(
    "recipe",
    [name for name in plugins().get_classes("optimizers") if name not in EXCLUDED_RECIPES]
    + ["torch.optim.NAdam(lr=0.02)"],
)
def test_every_optimizer_lowers_the_nll_of_new_terms(recipe):
    start = CausalFlowDAG(WITH_TERMS)
    start.start_at_marginal(DATA)
    names = ["y", "twin", "k"]
    flow, result = fit_flow(WITH_TERMS, DATA, None, recipe, nodes=names, epochs=15)
    for name, before in start.nll(DATA, names).items():
        assert result[name].nll < before - 0.005
        assert result[name].nll == pytest.approx(flow.nll(DATA, [name])[name], abs=1e-5)


def test_linear_start_of_additive_intercepts_matches_classical_fit():
    spec = ROOTS | {"k": OrdinalNode(4, terms=[I("a"), I("g"), CS("b")])}
    linear = ROOTS | {"k": OrdinalNode(4, terms=[LS("a", "g", "b")])}
    started = fit_flow(spec, DATA, None, "linear_start")[1]["k"]
    assert started.nll == pytest.approx(fit_flow(linear, DATA)[1]["k"].nll, abs=1e-3)


def test_nodes_with_similar_terms_fuse():
    def fit_and_count_updates(fuse):
        updates = []
        options = {"epochs": 5, "fuse": fuse, "callback": updates.append, "nodes": ["y", "twin"]}
        return fit_flow(WITH_TERMS, DATA, None, "adam", **options)[1].nll, len(updates)

    (fused, fused_updates) = fit_and_count_updates(True)
    (single, single_updates) = fit_and_count_updates(False)
    assert fused == pytest.approx(single, abs=1e-5)
    assert single_updates == 2 * fused_updates
