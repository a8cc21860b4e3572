"""The docs' examples run, and their links resolve."""

import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from support import LINEAR, ROOT, fit_flow, make_data
from tramlab import Recipe, plugins
from tramlab_harness.cli import app, main
from tramlab_harness.config import Config
from tramlab_harness.kit.check import check
from tramlab_harness.research.mission import ResearchMission
from tramlab_harness.workloads.prepared import prepare_workload
from tramlab_harness.workloads.sources import read_dag
from tramlab_missions import suites

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


@pytest.mark.parametrize(
    "page",
    [
        *(f"docs/{name}.md" for name in ("fitting", "supports", "recipes", "torch-optimizers")),
        pytest.param("docs/python.md", marks=pytest.mark.slow),
    ],
)
def test_python_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(read_code_blocks(page, "python")), {})
    assert capsys.readouterr().out


@pytest.mark.parametrize(
    "source",
    read_code_blocks("docs/plugins.md", "python") + read_code_blocks("docs/research.md", "python"),
    ids=lambda text: text.split()[-1],
)
def test_plugin_examples_work(source, tmp_path):
    (tmp_path / "mine.py").write_text(source)
    module = plugins().load_file(tmp_path / "mine.py")
    try:
        ((name, cls),) = next(
            value for key, value in vars(module).items() if key.startswith("tramlab_")
        )().items()
        if hasattr(module, "tramlab_workloads"):
            workload = prepare_workload(name, plugins().get_classes("workloads")[name]())
            flow, _ = fit_flow(workload.spec, *workload.split[:2])
            target_nll = workload.references["y"] + workload.practical
            assert flow.nll(workload.split.test)["y"] < target_nll
            (query,) = workload.source.evaluate_causal_queries(flow, workload.split)
            assert query.compute_error() < 0.3
        elif issubclass(cls, Recipe):
            assert all(finding.passed for finding in check(name))
        else:
            flow, _ = fit_flow(LINEAR, make_data(), None, "adam", epochs=10, schedule=name)
            rates = flow.history["lr"]
            assert rates[-1]["y"] < rates[0]["y"]
    finally:
        plugins().unregister(module)


def test_effect_tutorial_runs_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = "docs/tutorial-effect.md"
    data, *queries = read_code_blocks(page, "python")
    exec(data, {})
    Path("dag.toml").write_text(read_code_blocks(page, "toml")[0])
    assert main(shlex.split(read_code_blocks(page, "sh")[0])[1:]) == 0
    exec("\n".join(queries), {})


@pytest.mark.parametrize("command_count", [1, pytest.param(None, marks=pytest.mark.slow)])
def test_optimizer_tutorial_runs_as_written(command_count, tmp_path):
    page = "docs/tutorial-optimizer.md"
    (tmp_path / "myopt.py").write_text(read_code_blocks(page, "python")[0])
    for line in "".join(read_code_blocks(page, "sh")).splitlines()[:command_count]:
        arguments = [Path(sys.executable).with_name("tramlab"), *shlex.split(line)[1:]]
        assert subprocess.run(arguments, cwd=tmp_path).returncode == int("compare" in arguments)


def test_api_reference_is_current():
    generated = subprocess.check_output([sys.executable, ROOT / ".ci/api_reference.py"], text=True)
    assert generated == (ROOT / "docs/api.md").read_text(), "Run make docs."


def test_file_examples_are_valid(tmp_path):
    (tmp_path / "dag.toml").write_text(read_code_blocks("README.md", "toml")[0])
    assert len(read_dag(tmp_path / "dag.toml")) == 3
    (tmp_path / "dag.toml").write_text(read_code_blocks("docs/files.md", "toml")[0])
    assert read_dag(tmp_path / "dag.toml")["y"].support == (0, None)
    for page, model in (("docs/missions.md", Config), ("docs/research.md", ResearchMission)):
        assert model.from_content(tomllib.loads(read_code_blocks(page, "toml")[0]), page).workloads


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_exist(page):
    lines = "".join(read_code_blocks(page, "sh")).replace("\\\n", "").splitlines()
    for line in (line for line in lines if line.startswith("tramlab ")):
        app.parse_args(shlex.split(line, comments=True)[1:], exit_on_error=False)
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_workload_table_lists_current_targets():
    lines = (ROOT / "docs/missions.md").read_text().splitlines()
    for name, cls in plugins().get_classes("workloads").items():
        if name in suites.WORKLOADS:  # They have a table and a test of their own.
            continue
        workload = prepare_workload(name, cls())
        line = next(line for line in lines if line.startswith("| `") and f"`{name}`" in line)
        assert line.endswith(f"| {workload.practical:g} | {workload.tight:g} |")


def test_architecture_page_names_every_directory():
    diagram = read_code_blocks("docs/architecture.md", "text")[0]
    packages = [ROOT / "core/tramlab", ROOT / "harness/tramlab_harness"]
    directories = [
        path.parent.name for package in packages for path in package.glob("*/__init__.py")
    ]
    assert [name for name in directories if f"{name} " not in diagram] == []
