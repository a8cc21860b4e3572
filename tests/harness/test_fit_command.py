"""`tramlab fit`, DAG files, the diagnostic figures, and the user's data as a workload."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from support import LINEAR, fit_flow, make_data, run_cli
from tramlab import CS, CausalFlowDAG, ContinuousNode, I, OrdinalNode, TramlabError
from tramlab_harness import fit_check
from tramlab_harness.cli import main
from tramlab_harness.commands.fit import outputs
from tramlab_missions import Workload

DAG = """
[nodes.a]
kind = "continuous"
[nodes.g]
kind = "ordinal"
levels = ["low", "[mid]", "$high"]
parents = { a = "ls" }
[nodes.y]
kind = "continuous"
parents = { a = "ls", g = "ls" }
[nodes.k]
kind = "ordinal"
levels = 4
parents = { a = "ls", g = "ls" }
"""
ENCODED_DATA = make_data(300).round(4)
DATA = ENCODED_DATA.assign(g=np.take(["low", "[mid]", "$high"], ENCODED_DATA.g))
CSV = DATA.to_csv(index=False)
DATA_FILE, DAG_FILE = "data [1].csv", "dag.toml"


def write_inputs(content=CSV, dag=DAG, data_file=DATA_FILE):
    for name, text in ((data_file, content), (DAG_FILE, dag)):
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())


def run_fit(capsys, content=CSV, *arguments, dag=DAG, data_file=DATA_FILE):
    write_inputs(content, dag, data_file)
    return run_cli(capsys, "fit", data_file, "--dag", DAG_FILE, *arguments)


def test_fit_reads_data_and_dag_with_byte_order_mark(capsys):
    dag = "\ufeff" + DAG.replace("\n", "\r\n")
    exit_code, result, _ = run_fit(capsys, "\ufeff" + CSV, dag=dag)
    assert exit_code == 0
    assert result["nll"] == pytest.approx(fit_flow(LINEAR, ENCODED_DATA)[1].nll, abs=1e-9)


def test_fit_gives_same_coefficients_for_parquet_and_decimal_commas(capsys):
    expected = run_fit(capsys)[1]["coefficients"]
    from_parquet = run_fit(capsys, DATA.to_parquet(), data_file="data.parquet")[1]
    assert from_parquet["coefficients"] == expected
    content = DATA.to_csv(index=False, sep=";", decimal=",")
    assert run_fit(capsys, content, "--decimal", ",")[1]["coefficients"] == expected


def test_fit_passes_decimal_option_to_reader(capsys):
    data = DATA.assign(a=DATA.a + 10, y=DATA.y + 20)
    content = data.to_csv(index=False, sep=";", decimal=",", float_format="%.3f")
    assert "pass --decimal ," in run_fit(capsys, content)[2]
    assert run_fit(capsys, content, "--decimal", ",")[0] == 0


def test_fit_prints_node_and_coefficient_tables(capsys):
    write_inputs()
    assert main(["fit", DATA_FILE, "--dag", DAG_FILE]) == 0
    stdout = capsys.readouterr().out
    for expected in ("300 rows, fitted in", "converged", "odds ratio", "g=[mid]"):
        assert expected in stdout


def test_fit_help_imports_no_numerical_library():
    script = (
        "import sys; from tramlab_harness.cli import main; main(['fit', '--help']); "
        "print(sorted({'torch', 'pandas', 'matplotlib'} & sys.modules.keys()))"
    )
    stdout = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "--dag" in stdout
    assert stdout.endswith("[]\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [(DATA.assign(a=2).to_csv(), "constant"), (CSV + "1,2,3,low,5,1\n", "more cells")],
    ids=["constant column", "long row"],
)
def test_fit_reports_invalid_data_in_one_line(capsys, content, message):
    exit_code, result, stderr = run_fit(capsys, content)
    assert (exit_code, result) == (2, None)
    assert message in stderr
    assert stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("dag", "message"),
    [
        (DAG.replace("parents", "parent", 1), "Did you mean 'parents'"),
        (DAG.replace("nodes.", "node."), "Did you mean 'nodes'"),
        (DAG.replace("levels = 4", ""), "needs levels"),
        (DAG.replace('"ordinal"', '"ordered"'), "Choose from 'continuous', 'ordinal'"),
        (DAG.replace('"ls"', "“ls”"), "not valid TOML"),
        (DAG.replace("[nodes.a]", '[nodes.a]\nparents = { y = "ls" }'), "cycle"),
        (DAG.encode("utf-16"), "UTF-8"),
    ],
    ids=lambda value: repr(value[-25:]),
)
def test_fit_reports_invalid_dag_in_one_line(capsys, dag, message):
    exit_code, _, stderr = run_fit(capsys, dag=dag)
    assert exit_code == 2
    assert message in stderr
    assert stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('workloads = ["vaca-ci"]\nrecipe = ["adam"]', "Did you mean 'recipes'"),
        ('workloads = ["vaca"]\nrecipes = ["adam"]', "Did you mean 'vaca-ci'"),
        ('workloads = ["vaca-ci"]\nrecipes = ["adam(lr=-1)"]', "lr=-1"),
        ('workloads = ["vaca-ci"]\nrecipes = ["adam"]\nseeds = 99999', "limit is 100,000"),
        ('workloads = [{ data = "x.csv" }]\nrecipes = ["adam"]', "both a data file and a DAG file"),
    ],
)
def test_run_rejects_invalid_mission_before_writing(capsys, text, message):
    Path("mission.toml").write_text(text)
    exit_code, _, stderr = run_cli(capsys, "run", "mission.toml", "--out", "out")
    assert exit_code == 2
    assert message in stderr
    assert not Path("out").exists()


def test_fit_exits_with_one_for_node_without_finite_optimum(capsys):
    separated = DATA.assign(k=np.where(DATA.g == "$high", 3, DATA.k))
    exit_code, result, _ = run_fit(capsys, separated.to_csv())
    assert exit_code == 1
    assert result["nodes"]["k"]["status"] == "no_finite_optimum"
    assert result["coefficients"][-1]["std_error"] is None


def test_fit_saves_outputs_and_never_overwrites_them(capsys):
    dag = DAG.replace('a = "ls", g = "ls"', 'a = "cs", g = "cs"', 1)
    result = run_fit(capsys, CSV, "--out", "fit", dag=dag)[1]
    names = [Path(file).name for file in result["files"]]
    assert names[:2] == ["model.safetensors", "coefficients.csv"]
    assert {"training.png", "cs-shapes.png"} <= set(names)
    assert all(map(outputs.is_output_name, names))
    flow = CausalFlowDAG.load("fit/model.safetensors")
    assert sum(flow.nll(DATA).values()) == pytest.approx(result["nll"], abs=1e-5)
    np.testing.assert_allclose(
        pd.read_csv("fit/coefficients.csv").estimate, flow.ls_coefficients().estimate
    )
    assert run_fit(capsys, CSV, "--out", "fit")[0] == 2


@pytest.mark.parametrize(
    "name",
    ["training.png", "Training-2.PNG", "cs-shapes.png", "fit-check-3.png", "coefficients.csv"],
)
def test_fit_rejects_conflicting_file_before_fitting(capsys, monkeypatch, name):
    monkeypatch.delattr(CausalFlowDAG, "fit")
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    exit_code, _, stderr = run_fit(capsys, CSV, "--out", "out")
    assert exit_code == 2
    assert name in stderr
    assert {path.name: path.read_text() for path in Path("out").iterdir()} == {name: "mine"}
    assert "not a directory" in run_fit(capsys, CSV, "--out", f"out/{name}/below")[2]


def test_fit_keeps_file_created_during_fit(capsys, monkeypatch):
    def render_with_conflict(flow, data):
        Path("out/new.png").write_text("mine")
        return {"new.png": b"figure"}

    Path("out").mkdir()
    monkeypatch.setattr(outputs, "render_figures", render_with_conflict)
    assert run_fit(capsys, CSV, "--out", "out")[0] == 2
    assert [path.read_text() for path in Path("out").iterdir()] == ["mine"]


def test_coefficient_file_escapes_formulas_and_control_characters(monkeypatch):
    escaped = {"+A1": "'+A1", "-A1": "'-A1", "@x": "'@x", " =2": "' =2", "-1": "-1"}
    escaped |= {"\t=3": "\\t=3", "\x1b[31mred": "\\x1b[31mred"}
    labels = ["reference", *escaped]
    spec = {"=1+1": OrdinalNode(labels), "y": ContinuousNode({"=1+1": "ls"})}
    data = pd.DataFrame({"=1+1": np.resize(labels, len(DATA)), "y": DATA.y})
    flow = fit_flow(spec, data)[0]
    monkeypatch.setattr(outputs, "render_figures", lambda flow, data: {})
    outputs.save_outputs(flow, flow.ls_coefficients(), data, Path("out"))
    saved = pd.read_csv("out/coefficients.csv")
    assert set(saved.parent) == {"'=1+1"}
    assert list(saved.level) == list(escaped.values())
    np.testing.assert_allclose(saved.estimate, flow.ls_coefficients().estimate)


def test_dag_file_accepts_terms(capsys):
    terms = 'terms = [{ I = ["a"] }, { CS = ["g", "k"] }]'
    dag = DAG.replace('parents = { a = "ls", g = "ls" }', terms, 1)
    exit_code, result, _ = run_fit(capsys, CSV, "--out", "fit", dag=dag)
    assert exit_code == 0
    assert "fit/cs-shapes.png" in result["files"]
    assert CausalFlowDAG.load("fit/model.safetensors").spec["y"].terms == (I("a"), CS("g", "k"))
    for invalid, message in (("C", "Did you mean 'CS'"), ("I = [], CS", "a table with one key")):
        assert message in run_fit(capsys, dag=dag.replace("CS", invalid))[2]


def test_dag_file_accepts_supports_and_nominal_nodes(capsys):
    dag = """
        nodes.a = { kind = "continuous", support = [-10, inf] }
        nodes.g = { kind = "nominal", levels = ["[mid]", "$high", "low"], parents = ["a"] }
        nodes.k = { kind = "continuous", support = "count", parents = { g = "ls" } }
        nodes.y = { kind = "continuous", parents = { a = "ls" } }
    """
    content = DATA.assign(y=np.exp(DATA.y)).to_csv(index=False)
    exit_code, result, _ = run_fit(capsys, content, "--out", "fit", dag=dag)
    assert exit_code == 0
    supports = [node["support"] for node in result["nodes"].values()]
    assert supports == [[-10, None], None, "count", [0, None]]
    assert Path("fit/fit-check.png").exists()
    assert "support must be" in run_fit(capsys, dag=dag.replace("-10, ", ""))[2]


def test_fit_check_shows_only_misspecified_model_outside_band():
    data = ENCODED_DATA.assign(y=np.exp(ENCODED_DATA.y / 2))

    def is_inside_band(**node_options):
        flow = fit_flow(LINEAR | {"y": ContinuousNode({"a": "ls"}, **node_options)}, data)[0]
        _, quantile_axes = fit_check(flow, data, "y").axes
        (line,) = quantile_axes.lines
        band = quantile_axes.collections[0].get_paths()[0]
        return band.contains_points(line.get_xydata()[1:-1]).all()

    assert not is_inside_band(transform="affine", support="real")
    assert is_inside_band()


def test_fit_check_rejects_unknown_node():
    with pytest.raises(TramlabError, match="no node 'yy'. Did you mean 'y'"):
        fit_check(CausalFlowDAG(LINEAR), ENCODED_DATA, ["yy"])


def test_user_data_is_workload_with_cached_references(capsys):
    write_inputs(dag=DAG.replace('a = "ls", g', 'a = "ci", g', 1))
    arguments = ["compare", "auto", "--data", DATA_FILE, "--dag", DAG_FILE, "--seeds", 1]
    _, result, first_stderr = run_cli(capsys, *arguments)
    assert result["workloads"][0]["hits"] == 1
    assert "Computing the references" in first_stderr
    assert "Computing" not in run_cli(capsys, *arguments, "--out", "again")[2]


def test_split_keeps_rows_that_determine_support_in_training_data():
    counts = np.arange(300.0) % 4
    counts[[5, 6]] = 2.5, -1

    class CountWorkload(Workload):
        def spec(self):
            return {"a": ContinuousNode(), "y": ContinuousNode({"a": "ci"})}

        def table(self):
            return ENCODED_DATA.assign(y=counts)

    assert all({5, 6} <= set(CountWorkload().split(draw).train.index) for draw in range(20))
