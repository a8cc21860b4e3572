"""Badly scaled, degenerate and invalid input: fits stay accurate, or raise or warn clearly."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch

from support import LINEAR, MIXED, fit_flow, get_weights, make_data
from tramlab import CausalFlowDAG, ContinuousNode, FitWarning, OrdinalNode, Status, TramlabError

DATA = make_data()
PLAIN = LINEAR | {"y": ContinuousNode(LINEAR["y"].parents, support="real")}


def replace_cell(column, value, row=17):
    changed = DATA.astype({column: object if isinstance(value, str) else float})
    changed.loc[row, column] = value
    return changed


@pytest.mark.parametrize(("offset", "scale"), [(2000, 10), (1.7e9, 1), (0, 1e-9)])
@pytest.mark.parametrize("spec", [LINEAR, MIXED])
def test_fit_is_invariant_to_parent_offset_and_scale(spec, offset, scale):
    original, rescaled = (
        fit_flow(spec, data)[1] for data in (DATA, DATA.assign(a=offset + scale * DATA.a))
    )
    assert [rescaled[name].nll for name in "gyk"] == pytest.approx(
        [original[name].nll for name in "gyk"], abs=2e-4
    )


def test_outcome_with_large_offset_keeps_precision():
    data = DATA.assign(y=DATA.y + 1.7e9)
    flow = fit_flow(LINEAR, data)[0]
    assert flow.nll(data)["y"] == pytest.approx(fit_flow(LINEAR, DATA)[1]["y"].nll, abs=1e-5)
    assert flow.sample(1000, seed=0).y.nunique() > 995


@pytest.mark.parametrize("value", [np.nan, np.inf, "n/a"])
@pytest.mark.parametrize("column", ["y", "k"])
@pytest.mark.parametrize("part", ["training", "validation"])
def test_invalid_cell_is_reported_and_weights_are_unchanged(value, column, part):
    flow = fit_flow(LINEAR, DATA)[0]
    before = get_weights(flow, "a")
    with pytest.raises(TramlabError, match=f"'{column}' of the {part} data .* row 17"):
        flow.fit(*(replace_cell(column, value), DATA)[:: 1 if part == "training" else -1], "adam")
    assert torch.equal(before, get_weights(flow, "a"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DATA.rename(columns={"y": "Y "}), "no column 'y'. Did you mean 'Y '"),
        (pd.concat([DATA, DATA.y], axis=1), "more than one column 'y'"),
        (DATA[:0], "no rows"),
        (DATA.to_numpy(), "DataFrame"),
        (replace_cell("k", 0.9999), "0.9999 in row 17"),
        (replace_cell("k", -1), "-1.0 in row 17"),
        (DATA.assign(k=DATA.k + 1), r"levels=\[1, 2, 3, 4\]"),
        (DATA.assign(g=DATA.g.map(dict(enumerate("xyz")))), r"levels=\['"),
        (DATA.assign(a=1.7e9 + 0.1), "'a' is constant"),
        (DATA.assign(g=1), "'g' is constant"),
        (DATA.assign(a=pd.Timestamp(0)), "Convert it to numbers"),
        (DATA.assign(g=pd.Categorical(DATA.g, [2, 1, 0], ordered=True)), "is ordered as"),
    ],
)
def test_fit_rejects_invalid_data(data, message):
    with pytest.raises(TramlabError, match=message):
        fit_flow(LINEAR, data)


@pytest.mark.parametrize("labels", [["low", "mid", "high"], [1, 2, 3], [30.5, 20, 10]])
@pytest.mark.parametrize("categorical", [False, True])
def test_level_labels_round_trip(labels, categorical):
    column = (
        pd.Categorical.from_codes(DATA.g, labels, ordered=True)
        if categorical
        else np.take(labels, DATA.g)
    )
    data = DATA[list(LINEAR)].assign(g=column)
    flow, result = fit_flow(LINEAR | {"g": OrdinalNode(labels, {"a": "ls"})}, data)
    assert result.nll == fit_flow(LINEAR, DATA)[1].nll
    pd.testing.assert_frame_equal(flow.sample(u=flow.abduct(data)), data)
    assert set(flow.sample(5, do={"g": labels[2]}).g) == {labels[2]}
    assert list(flow.ls_coefficients().query("node == 'y'").level) == [None, *labels[1:]]


def test_boolean_column_fits_as_labels_or_count():
    data = pd.DataFrame({"t": DATA.g > 0})
    assert fit_flow({"t": OrdinalNode([False, True])}, data)[0].sample(3).t.dtype == bool
    assert fit_flow({"t": OrdinalNode(2)}, data)[0].pmf(data, "t")[0, 1] == pytest.approx(
        data.t.mean()
    )


def test_mostly_zero_column_gets_point_mass_or_warning():
    data = DATA.assign(y=np.where(DATA.index < 20, DATA.y.abs(), 0.0))
    assert (fit_flow(LINEAR, data)[0].sample(20_000, seed=0).y == 0).mean() == pytest.approx(
        580 / 600, abs=0.005
    )
    with pytest.warns(FitWarning, match="97% of its rows at 0.*support='auto'"):
        flow = fit_flow(PLAIN, data)[0]
    assert np.isfinite(flow.nll(data)["y"])


def test_continuous_node_with_three_values_warns():
    with pytest.warns(
        FitWarning, match="'g' is continuous but has only 3 distinct values. Make it an OrdinalNode"
    ):
        result = fit_flow(LINEAR | {"g": ContinuousNode({"a": "ls"})}, DATA)[1]
    assert result["g"].status is not Status.CONVERGED


@pytest.mark.parametrize("recipe", ["auto", "adam(epochs=20)"])
@pytest.mark.parametrize("spec", [LINEAR, MIXED])
def test_outcome_outlier_barely_affects_samples_and_other_nodes(recipe, spec):
    flow, result = fit_flow(spec, replace_cell("y", 1e6), optimizer=recipe)
    clean_flow, clean = fit_flow(spec, DATA, optimizer=recipe)
    for name in "agk":
        assert result[name].nll == pytest.approx(clean[name].nll, abs=1e-5)
    quantiles = [0.02, 0.25, 0.5, 0.75, 0.95]
    actual, expected = (
        model.sample(20_000, seed=0).y.quantile(quantiles) for model in (flow, clean_flow)
    )
    # At the optimum, the upper tail stretches toward the outlier by up to 0.2 deviations.
    np.testing.assert_allclose(actual[:0.75], expected[:0.75], atol=0.1 * DATA.y.std())
    np.testing.assert_allclose(actual, expected, atol=0.25 * DATA.y.std())


@pytest.mark.parametrize("recipe", ["auto", "adam(epochs=20)"])
def test_linear_weight_determined_by_one_outlier_warns(recipe):
    with pytest.warns(
        FitWarning, match="'k' has a weight for 'a' that rests on one value, 1e\\+06"
    ):
        result = fit_flow(LINEAR, replace_cell("a", 1e6), optimizer=recipe)[1]
    assert np.isfinite(result.nll)
    assert recipe != "auto" or result.converged


@pytest.mark.parametrize("edge", ["ci", "cs"])
@pytest.mark.parametrize("outlier", [-999, 9999, 1e12])
def test_network_is_robust_to_parent_outlier(edge, outlier):
    data = make_data(2000).assign(y=lambda frame: 2 * np.tanh(2 * frame.a) + frame.b)
    data.loc[0, "a"] = outlier
    flow = fit_flow({"a": ContinuousNode(), "y": ContinuousNode({"a": edge})}, data)[0]
    medians = [flow.sample(4000, do={"a": a}, seed=0).y.median() for a in (-1, 0, 1)]
    assert medians == pytest.approx([-1.93, 0, 1.93], abs=0.3)
    assert flow.fit(data, nodes=["y"])["y"].nll < 1.5


@pytest.mark.parametrize(
    ("y", "cause"),
    [
        (np.exp(1.5 * DATA.y), "skewed"),
        (-np.exp(DATA.y), "skewed"),
        (DATA.y.clip(0), "rows at 0"),
    ],
)
def test_misspecified_declared_support_warns(y, cause):
    with pytest.warns(FitWarning, match=f"'y' .*{cause}"):
        fit_flow(PLAIN, DATA.assign(y=y))


@pytest.mark.parametrize("level", [0, 2, 4])
@pytest.mark.parametrize("recipe", ["auto", "adam(epochs=20)", "lbfgs"])
def test_unseen_outcome_level_gets_negligible_probability(level, recipe):
    data = DATA.assign(k=DATA.k + (DATA.k >= level))
    flow, result = fit_flow(
        LINEAR | {"k": OrdinalNode(5, LINEAR["k"].parents)}, data, optimizer=recipe
    )
    assert flow.pmf(data, "k")[:, level].max() < 1e-6
    if recipe != "adam(epochs=20)":
        assert result.converged
        expected = fit_flow(LINEAR, DATA)[0].ls_coefficients()
        np.testing.assert_allclose(
            flow.ls_coefficients()[["estimate", "std_error"]],
            expected[["estimate", "std_error"]],
            rtol=1e-3,
        )


@pytest.mark.parametrize(("level", "missing"), [(1, [1]), (3, [3]), (0, [1, 2, 3])])
def test_unseen_parent_level_has_no_estimate_and_queries_reject_it(level, missing):
    data = DATA.assign(g=DATA.g + (DATA.g >= level))
    flow, result = fit_flow(LINEAR | {"g": OrdinalNode(4, {"a": "ls"})}, data)
    table = flow.ls_coefficients().query("node == 'k'")
    assert result.converged
    assert list(table[table.estimate.isna()].level) == missing
    unseen = data.assign(g=level)
    for query in (
        lambda: flow.pmf(unseen, "k"),
        lambda: flow.sample(5, do={"g": level}),
        lambda: flow.log_prob(unseen),
        lambda: flow.abduct(unseen),
    ):
        with pytest.raises(TramlabError, match=f"Level {level} of 'g' was never seen"):
            query()


@pytest.mark.parametrize("recipe", ["auto", "adam(epochs=2)"])
def test_collinear_parents_are_reported(recipe):
    spec = LINEAR | {"b": ContinuousNode(), "y": ContinuousNode({"a": "ls", "g": "ls", "b": "ls"})}
    with pytest.warns(FitWarning, match="'y' has collinear terms.*: a, b\\."):
        flow, result = fit_flow(spec, DATA.assign(b=3 - 2 * DATA.a), optimizer=recipe)
    table = flow.ls_coefficients().query("node == 'y'")
    assert result["y"].status is not Status.CONVERGED
    assert list(table.estimate.isna()) == [True, False, False, True]
    if recipe == "auto":
        expected = fit_flow(LINEAR, DATA)[0].ls_coefficients().query("node == 'y'")
        np.testing.assert_allclose(table.std_error[1:3], expected.std_error[1:], rtol=1e-4)


def test_fewer_rows_than_parameters_warns_about_collinearity():
    data = (
        pd.DataFrame(np.random.default_rng(0).normal(size=(6, 10)))
        .add_prefix("x")
        .assign(t=[0, 1] * 3)
    )
    spec = dict.fromkeys(data.columns[:10], ContinuousNode()) | {
        "t": OrdinalNode(2, dict.fromkeys(data.columns[:10], "ls"))
    }
    with pytest.warns(FitWarning, match="cannot tell apart: x0, x1"):
        assert not fit_flow(spec, data, nodes=["t"])[1].converged


@pytest.mark.parametrize("method", ["irls", "lbfgs"])
@pytest.mark.parametrize(
    ("data", "term", "valid"),
    [
        (DATA.assign(k=np.searchsorted([-1, 0, 1], DATA.a)), "a", None),
        (DATA.assign(k=np.where(DATA.g == 2, 3, DATA.k)), "g=2", [0, 1]),
    ],
)
def test_separation_is_reported_with_its_term(method, data, term, valid):
    flow = CausalFlowDAG(LINEAR)
    with pytest.warns(FitWarning, match=f"'k' has no finite optimum: {term}"):
        result = flow.fit_classical(data, method)
    errors = flow.ls_coefficients().query("node == 'k'").std_error.to_numpy()
    assert result["k"].status is Status.NO_FINITE_OPTIMUM
    assert result["y"].status is Status.CONVERGED
    assert np.isnan(errors[0 if term == "a" else 2])
    if valid:  # The other terms are determined by the rows that are not separated.
        rest = fit_flow(LINEAR | {"g": OrdinalNode(2)}, data[data.g < 2], nodes=["k"])[0]
        np.testing.assert_allclose(
            errors[valid], rest.ls_coefficients().query("node == 'k'").std_error, rtol=1e-2
        )


def test_deterministic_node_has_no_finite_optimum():
    with pytest.warns(FitWarning, match="'y' has no finite optimum"):
        assert (
            fit_flow(LINEAR, DATA.assign(y=2 * DATA.a))[1]["y"].status is Status.NO_FINITE_OPTIMUM
        )


@pytest.mark.parametrize(
    ("do", "message"),
    [
        ({"G": 1}, "Did you mean 'g'"),
        ({"g": 3}, "levels are 0, 1, 2"),
        ({"g": 0.5}, "0.5"),
        ({"a": np.nan}, "missing value"),
        ({"a": [1, 2]}, "Give one value, or 600"),
        ({"a": DATA.a[::-1]}, "another index"),
    ],
)
def test_queries_reject_invalid_intervention(do, message):
    flow = fit_flow(LINEAR, DATA)[0]
    for query in (lambda: flow.sample(600, do=do), lambda: flow.pmf(DATA, "k", do=do)):
        with pytest.raises(TramlabError, match=message):
            query()


def test_pmf_of_intervened_node_is_one_hot():
    assert fit_flow(LINEAR, DATA)[0].pmf(DATA[:2], "k", do={"k": 2}).tolist() == [[0, 0, 1, 0]] * 2


def test_abduction_round_trips_in_ordinal_tails():
    flow = fit_flow(LINEAR, DATA)[0]
    extreme = pd.DataFrame(
        {"a": [900.0, -900.0] * 4, "g": 1, "y": 0.0, "k": np.arange(8) // 2}, index=list("stuvwxyz")
    )
    pd.testing.assert_frame_equal(flow.sample(u=flow.abduct(extreme)), extreme, atol=1e-6)


def test_dotted_reserved_and_unicode_node_names_survive_save_and_load(tmp_path):
    names = ["a.b", "type", "training", "values", "größe"]
    data = DATA.set_axis(names, axis=1).astype(float).add(DATA.b.to_numpy()[::-1], axis=0)
    flow = fit_flow(
        {
            name: ContinuousNode(dict.fromkeys(names[:index][-1:], "ls"))
            for index, name in enumerate(names)
        },
        data,
    )[0]
    flow.save(tmp_path / "model")
    assert list(CausalFlowDAG.load(tmp_path / "model").sample(2).columns) == names


def test_restore_best_ignores_previous_fit():
    flow = fit_flow(LINEAR, DATA, DATA, "adam", epochs=60, restore_best=True)[0]
    other = DATA.assign(y=DATA.y.to_numpy()[::-1])
    flow.fit(other, other, "adam", epochs=60, restore_best=True)
    assert flow.nll(other)["y"] == pytest.approx(
        min(epoch["y"] for epoch in flow.history["val"]), abs=1e-6
    )


@pytest.mark.parametrize("change", [lambda y: y + 50, lambda y: y * 30, lambda y: y / 30])
def test_refit_rejects_data_far_from_first_range(change):
    flow = fit_flow(LINEAR, DATA)[0]
    assert flow.fit(make_data(seed=5)).converged
    with pytest.raises(TramlabError, match="'y' lies far .* new CausalFlowDAG"):
        flow.fit(DATA.assign(y=change(DATA.y)))


def test_unfitted_flow_rejects_queries_but_can_be_saved(tmp_path):
    flow = CausalFlowDAG(MIXED)
    for query in (lambda: flow.sample(3), lambda: flow.nll(DATA), lambda: flow.pmf(DATA, "k")):
        with pytest.raises(TramlabError, match="not been fitted"):
            query()
    flow.save(tmp_path / "model")
    assert CausalFlowDAG.load(tmp_path / "model").fit(DATA).nll == flow.fit(DATA).nll


def test_fit_continues_after_load_state_dict():
    first, second = fit_flow(MIXED, DATA)[0], CausalFlowDAG(MIXED, seed=9)
    second.load_state_dict(first.state_dict())
    nlls = [flow.fit(make_data(seed=2), optimizer="adam", epochs=2).nll for flow in (first, second)]
    assert nlls[0] == nlls[1]


def test_nodes_do_not_freeze_during_warmup():
    flow = fit_flow(
        LINEAR,
        DATA,
        None,
        "adam",
        epochs=100,
        schedule="onecycle",
        freeze_patience=2,
        min_delta=1.0,
    )[0]
    assert 30 < min(flow.history["frozen"].values()) < 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": -1}, "epochs=-1"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"learning_rate": float("nan")}, "lr=nan"),
        ({"learning_rate": {"Y": 0.1}}, "Did you mean 'y'"),
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"schedule": "plateu"}, "Did you mean 'plateau'"),
        ({"plateau_patience": 3}, "needs .*plateau"),
        ({"fuse": "yes"}, "fuse must be"),
        ({"nodes": ["z"]}, "unknown node 'z'"),
        ({"seed": -1}, "seed"),
    ],
)
def test_fit_rejects_invalid_option(options, message):
    with pytest.raises(TramlabError, match=message):
        fit_flow(LINEAR, DATA, None, "adam", **options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: CausalFlowDAG(LINEAR | {"a": ContinuousNode({"y": "ls"})}), "cycle: .*y"),
        (
            lambda: CausalFlowDAG({"age": ContinuousNode(), "y": ContinuousNode({"Age": "ls"})}),
            "Did you mean 'age'",
        ),
        (
            lambda: CausalFlowDAG({f"x{index}": ContinuousNode() for index in range(5001)}),
            "1 to 5000",
        ),
        (lambda: ContinuousNode({"a": "linear"}), "'ls', 'cs', 'ci'"),
        (lambda: ContinuousNode(transform="splines"), "Did you mean 'spline'"),
        (lambda: ContinuousNode(transform_kwargs={"bins": 3}), "no option 'bins'"),
        (lambda: OrdinalNode(10**9), "2 to 500 levels"),
        (lambda: OrdinalNode(["a", "a"]), "repeated"),
    ],
)
def test_invalid_spec_is_rejected(build, message):
    with pytest.raises(TramlabError, match=message):
        build()


def test_load_rejects_truncated_foreign_or_newer_file(tmp_path):
    class MaliciousPickle:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    fit_flow(LINEAR, DATA)[0].save(path := tmp_path / "model")
    original = path.read_bytes()
    for content in (
        original[:-20],
        b"",
        pickle.dumps(MaliciousPickle()),
        original.replace(b"tramlab_model", b"another_model"),
    ):
        path.write_bytes(content)
        with pytest.raises(TramlabError, match="not a tramlab model"):
            CausalFlowDAG.load(path)
    assert not (tmp_path / "ran").exists()
    path.write_bytes(original.replace(b'"tramlab_model":"3"', b'"tramlab_model":"9"'))
    with pytest.raises(TramlabError, match="newer tramlab"):
        CausalFlowDAG.load(path)


def test_save_replaces_a_model_but_no_other_file(tmp_path):
    flow = fit_flow(LINEAR, DATA)[0]
    (user_file := tmp_path / "data.csv").write_text("mine")
    with pytest.raises(TramlabError, match="not a tramlab model"):
        flow.save(user_file)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        flow.save(tmp_path / "nowhere/model")
    CausalFlowDAG(LINEAR).save(path := tmp_path / "model")
    flow.save(path)
    assert user_file.read_text() == "mine"
    assert CausalFlowDAG.load(path).nll(DATA) == flow.nll(DATA)
