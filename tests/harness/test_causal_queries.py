"""A workload's causal queries are evaluated, stored and reported beside each recipe's time."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from harness_support import copy_fixture, write_mission
from support import run_cli
from tramlab import CausalFlowDAG, TramlabError
from tramlab_harness import load, run
from tramlab_harness.report import causal_queries
from tramlab_harness.report.plotting import SeriesStyles
from tramlab_harness.statistics.leaderboard import build_leaderboards
from tramlab_harness.storage.schema import QueryResult
from tramlab_harness.storage.tables import read_runs
from tramlab_harness.workloads import prepared
from tramlab_harness.workloads.references import References
from tramlab_missions import CausalQuery, synthetic

PLUGIN = """
from dataclasses import dataclass
import numpy as np
import pandas as pd
from tramlab import ContinuousNode, hookimpl
from tramlab_missions import CausalQuery, Workload

@dataclass(frozen=True, kw_only=True)
class Line(Workload):
    rows: int = 500

    def spec(self):
        return {"x": ContinuousNode(), "y": ContinuousNode({"x": "ls"})}

    def simulate(self, rng, rows):
        x = rng.normal(size=rows)
        return pd.DataFrame({"x": x, "y": 3 * x + rng.logistic(size=rows)})

    def causal_error(self, flow, split):
        return 0.25

    def evaluate_causal_queries(self, flow, split):
        grid = np.array([-1.0, 0.0, 1.0])
        medians = flow.sample(do={"x": grid}, u=pd.DataFrame({"x": 0 * grid, "y": 0 * grid})).y
        return [
            CausalQuery("weight", truth=-3, estimate=flow.ls_coefficients().estimate[0]),
            CausalQuery("median", kind="curve", grid=grid, truth=3 * grid, estimate=medians),
            CausalQuery("undefined", kind="pmf", grid=[0, 1], truth=[0, 1], estimate=[0, np.nan]),
        ]

@hookimpl
def tramlab_workloads():
    return {"line": Line}
"""
MISSION = """
plugins = ["mine.py"]
workloads = ["line"]
recipes = ["irls"]
baseline = "adam(epochs=1)"
seeds = 2
"""


@pytest.mark.usefixtures("skip_report")
def test_plugin_queries_are_stored_and_reported(capsys):
    Path("mine.py").write_text(PLUGIN)
    exit_code, summary, _ = run_cli(capsys, "run", write_mission(MISSION), "--out", "out")
    assert exit_code == 0
    standings = {(s["query"], s["label"]): s for s in summary["causal_queries"]}
    assert standings["weight", "irls"]["estimate"] == pytest.approx(-3, abs=0.4)
    assert standings["median", "irls"]["max_error"] < 0.4
    assert standings["median", "adam(epochs=1)"]["min_error"] > 2
    assert standings["undefined", "irls"]["error"] is None
    assert standings["causal_error", "irls"]["error"] == 0.25

    Path("mine.py").unlink()  # The stored files suffice.
    result = load(shutil.copytree("out", "copy"))
    table = result.tables()[-1]
    frame = pd.DataFrame(table.rows, columns=table.columns).set_index("query")
    assert frame.loc["weight", "truth"] == "-3"
    assert frame.loc["whole fit", "irls"].endswith("s")
    assert frame.loc["undefined", "baseline"] == "not finite"
    plotter = causal_queries.QueryPlotter(result.summary.leaderboards, SeriesStyles([]))
    (estimates,), (errors,) = plotter.plot_estimates(), plotter.plot_errors_against_time()
    assert [axes.get_title() for axes in estimates.figure.axes[:2]] == ["median", "undefined"]
    assert len(errors.figure.axes) == 4
    points = causal_queries.build_query_frame(read_runs(Path("copy"))).query("query == 'median'")
    assert len(points) == 2 * 2 * 3
    assert (points.truth == 3 * points.x).all()


@pytest.mark.usefixtures("skip_report")
def test_stored_queries_equal_those_of_direct_fit_and_survive_resuming(monkeypatch):
    workload = synthetic.PaperCarefl(rows=400)
    references = References(fingerprint="", references=dict.fromkeys(workload.spec(), 0.0), noise=1)
    monkeypatch.setattr(prepared, "load_references", lambda *_: references)
    arguments = {"recipes": "auto", "baseline": "auto", "workloads": workload, "seeds": 2}
    result = run(**arguments, out="out")
    assert run(**arguments, out="out") == result
    for stored in read_runs(Path("out")):
        split, flow = workload.split(stored.seed), CausalFlowDAG(workload.spec(), stored.seed)
        flow.fit(split.train, split.val, seed=stored.seed)
        expected = workload.evaluate_causal_queries(flow, split)
        for actual, query in zip(stored.queries, expected, strict=True):
            np.testing.assert_allclose(actual.estimate, query.estimate, atol=1e-4)


@pytest.mark.parametrize(
    ("queries", "message"),
    [
        (None, "a list of CausalQuery, got None"),
        ([CausalQuery("q", truth=0, estimate=0)] * 2, "queries with distinct names"),
    ],
)
def test_invalid_queries_name_the_workload(queries, message):
    @dataclass(frozen=True, kw_only=True)
    class Invalid(synthetic.StrokeLinear):
        def evaluate_causal_queries(self, flow, split):
            return queries

    with pytest.raises(TramlabError, match=f"(?i)invalid must return {message}"):
        run(recipes="irls", baseline="irls", workloads=Invalid(), seeds=1, out="out")


def build_boards(fast_errors):
    """Return a leaderboard of a recipe with `fast_errors`, and a slower one with errors of 0.1."""
    template = next(run for run in read_runs(copy_fixture("results-1")) if run.hit)
    recipes = {"fast": (1.0, fast_errors), "slow": (4.0, [0.1] * 3)}
    runs = [
        replace(
            template,
            label=name,
            contestant=name,
            seed=seed,
            total_s=total_s,
            queries=(QueryResult(name="effect", kind="scalar", error=error),),
        )
        for name, (total_s, errors) in recipes.items()
        for seed, error in enumerate(errors)
    ]
    return build_leaderboards(runs, "other", [])


@pytest.mark.parametrize(
    ("fast_errors", "expected_error"),
    [
        ([0.4, 0.5, 0.6], "0.5"),
        ([0.4, None, None], "not finite"),
        ([0.05, 0.5, 0.6], None),  # The ranges overlap.
        ([0.15, 0.15, 0.15], None),  # The ratio is below 2.
    ],
)
def test_answer_names_faster_recipe_with_larger_error(fast_errors, expected_error):
    boards = build_boards(fast_errors)
    sentences = [text.partition(", ")[2] for text in causal_queries.describe_tradeoffs(boards)]
    expected = (
        f"fast fits 4x as fast as slow, but its error in effect is {expected_error}, against 0.1."
    )
    assert sentences == ([expected] if expected_error else [])


def test_directory_without_queries_has_no_query_output():
    result = load(copy_fixture("results-1"))
    boards = result.summary.leaderboards
    plotter = causal_queries.QueryPlotter(boards, SeriesStyles([]))
    assert result.summary.causal_queries == []
    assert [*causal_queries.tabulate_errors(boards), *plotter.plot_errors_against_time()] == []


@pytest.mark.slow
def test_page_and_paper_files_have_query_figures(capsys):
    Path("mine.py").write_text(PLUGIN)
    assert run_cli(capsys, "run", write_mission(MISSION), "--out", "out")[0] == 0
    assert run_cli(capsys, "report", "out", "--paper")[0] == 0
    assert "line: time and causal errors" in Path("out/report.html").read_text()
    names = {path.name for path in Path("out").glob("*/*")}
    assert {"queries-line.png", "query-errors-line.pdf", "causal-queries.csv"} <= names
