"""`tramlab check` and `tramlab new`."""

import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

import pandas as pd
import pytest
import torch

from support import run_cli
from tramlab import (
    LogUniform,
    MinibatchOptimizer,
    Recipe,
    Scheduler,
    Status,
    Stepper,
    TorchOptimizer,
    TramlabError,
    plugins,
)
from tramlab_harness.kit.check import check
from tramlab_missions import suites
from tramlab_plugins import Adam

MODULE_STATE = {}
PLUGIN_SOURCE = """
import sys, threadpoolctl, torch, tramlab, tramlab_plugins
from os import _exit
{on_import}
class InstrumentedIRLS(tramlab_plugins.IRLS):
    def start(self, problem):
        {on_start}
        return super().start(problem)

tramlab_optimizers = tramlab.hookimpl(lambda: dict(mine=InstrumentedIRLS))
"""


@dataclass(frozen=True, kw_only=True)
class FaultySGD(MinibatchOptimizer):
    """Gradient descent that ignores `lr`, and has the further defect named by `fault`."""

    fault: str = ""

    def start(self, problem):
        if self.fault == "resets weights":
            problem.weights.mul_(0)
        if self.fault == "seeds torch":
            torch.manual_seed(0)
        if self.fault == "sets threads":
            torch.set_num_threads(1)
        if self.fault == "exits":
            sys.exit(0)
        stepper = Stepper(problem)
        stepper.step = lambda batch: self.update_weights(problem, batch)
        return stepper

    def update_weights(self, problem, batch):
        update = 0.1 * problem.gradient(batch)
        if self.fault == "uses global rng":
            update *= torch.rand(())
        if self.fault == "modifies batch":
            batch.basis.copy_(batch.basis.roll(1, -1))
        if self.fault == "shares state":
            update *= 1 + (MODULE_STATE.get("last_node") == problem.nodes[0].name)
            MODULE_STATE["last_node"] = problem.nodes[0].name
        problem.weights.sub_(-update if self.fault == "ascends" else update)
        if self.fault == "converges early" and problem.work.backward_rows > 60 * batch.rows:
            return Status.CONVERGED
        if self.fault == "converges on networks" and not problem.nodes[0].classical:
            return Status.CONVERGED
        return None if self.fault == "returns none" else Status.RUNNING


@dataclass(frozen=True, kw_only=True)
class InvalidSpaceSGD(FaultySGD):
    scale: Annotated[float, LogUniform(0, 1)] = 0.5


class UndecoratedSGD(FaultySGD):
    scale: float = 0.5


class MisspelledScheduler(Scheduler):
    def facter(self, fraction):
        return 1 - fraction


class NegativeScheduler(Scheduler):
    def factor(self, fraction):
        return 0.3 - fraction


@cache
def get_check_messages(recipe):
    return {finding.check: finding.message for finding in check(recipe)}


def test_default_without_annotation_is_rejected():
    @dataclass(frozen=True, kw_only=True)
    class UnannotatedSGD(FaultySGD):
        lr = 0.05

    with pytest.raises(TramlabError, match="type annotation"):
        UnannotatedSGD()


def test_check_rejects_plugin_file_with_registered_name(capsys):
    Path("mine.py").write_text(
        "import tramlab, tramlab_plugins\n"
        "tramlab_optimizers = tramlab.hookimpl(lambda: {'adam': tramlab_plugins.LBFGS})"
    )
    exit_code, _, stderr = run_cli(capsys, "check", "adam", "--plugin", "mine.py")
    assert exit_code == 2
    assert "'adam' is taken" in stderr


@pytest.mark.parametrize(
    ("recipe", "check_name", "advice"),
    [
        (FaultySGD(fault="ascends"), "descends", "sign"),
        (FaultySGD(fault="uses global rng"), "is deterministic", "problem.generator"),
        (FaultySGD(fault="uses global rng"), "leaves global state alone", "random state"),
        (FaultySGD(fault="seeds torch"), "leaves global state alone", "random state"),
        (FaultySGD(fault="sets threads"), "leaves global state alone", "thread count"),
        (FaultySGD(fault="exits"), "runs", "ends the whole process"),
        (FaultySGD(fault="converges early"), "reports convergence truly", "optimum of 'linear'"),
        (
            FaultySGD(fault="converges on networks"),
            "reports convergence truly",
            "optimum of 'intercept'",
        ),
        (FaultySGD(fault="modifies batch"), "leaves the data alone", "copy first"),
        (FaultySGD(fault="shares state"), "leaves other nodes alone", "state in the stepper"),
        (FaultySGD(fault="resets weights"), "survives a handoff", "as they are"),
        (FaultySGD(), "follows its rate", "problem.learning_rate"),
        (Adam(schedule=MisspelledScheduler()), "follows its rate", "spelling"),
        (
            Adam(schedule=NegativeScheduler()),
            "runs",
            "NegativeScheduler.factor must return a number, 0 or more",
        ),
        (TorchOptimizer(), "runs", "needs a method build"),
        (FaultySGD(fault="returns none"), "runs", "must return a tramlab.Status"),
        (InvalidSpaceSGD(), "has a search space", "Annotated ranges"),
        (UndecoratedSGD(), "has a text form", "@dataclass"),
    ],
)
def test_check_reports_each_fault_with_advice(recipe, check_name, advice):
    assert advice in get_check_messages(recipe)[check_name]


@pytest.mark.parametrize(
    ("on_import", "on_start", "expected_exit_code", "message"),
    [
        ("", "", 0, ""),
        ("torch.set_num_threads(2)", "", 1, "Importing the plugins set the thread count"),
        ("", "threadpoolctl.threadpool_limits(2)", 1, "The fit set the thread count"),
        ("sys.exit(0)", "", 2, "could not be loaded: SystemExit"),
    ],
)
def test_check_monitors_plugin_file_on_import_and_in_fit(
    capsys, on_import, on_start, expected_exit_code, message
):
    Path("mine.py").write_text(PLUGIN_SOURCE.format(on_import=on_import, on_start=on_start))
    exit_code, result, stderr = run_cli(capsys, "check", "mine", "--plugin", "mine.py")
    assert exit_code == expected_exit_code
    assert message in f"{result} {stderr}"
    assert torch.get_num_threads() == 1


def test_check_fails_hard_exit_with_code_zero():
    Path("mine.py").write_text(PLUGIN_SOURCE.format(on_import="", on_start="_exit(0)"))
    command = [sys.executable, "-m", "tramlab_harness", "check", "mine", "--plugin", "mine.py"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 1
    assert "os._exit(0) (mine.py, line 7)" in process.stdout


def test_new_writes_optimizer_with_baseline_settings(capsys):
    result = run_cli(capsys, "new", "my-method")[1]
    assert (result["name"], result["folder"]) == ("my_method", "my-method")
    assert all(Path(file).is_file() for file in result["files"])
    plugins().load_file("my-method/src/tramlab_my_method/__init__.py")
    recipe, baseline = Recipe.parse("my_method"), Recipe.parse(suites.BASELINE)
    for name, expected in baseline.get_changed_fields().items():
        assert getattr(recipe, name) == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [("my-method", "not empty"), ("adam", "is taken"), ("../x", "not a valid optimizer name")],
)
def test_new_rejects_existing_directory_and_invalid_name(capsys, name, message):
    run_cli(capsys, "new", "my-method")
    exit_code, _, stderr = run_cli(capsys, "new", name)
    assert exit_code == 2
    assert message in stderr


@pytest.mark.slow
def test_new_package_installs_conforms_and_runs(capsys):
    assert run_cli(capsys, "new", "my-method")[0] == 0
    search_path = os.pathsep.join([str(Path("site").resolve()), *sys.path])

    def run_module(*arguments):
        command, environment = [sys.executable, "-m", *arguments], {"PYTHONPATH": search_path}
        process = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | environment
        )
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    pip_options = ("--no-index", "--no-build-isolation", "--target", "site")
    run_module("pip", "install", *pip_options, "./my-method")
    assert "my_method" in run_module("tramlab_harness", "list")
    assert "2 passed" in run_module("pytest", "my-method")
    Path("mission.toml").write_text('workloads = ["stroke-ls"]\nrecipes = ["my_method"]\nseeds = 1')
    run_module("tramlab_harness", "run", "mission.toml", "--out", "out")
    assert list(pd.read_parquet("out/runs.parquet").status) == ["hit", "hit"]


@pytest.mark.parametrize(
    ("remote", "commit", "expected"),
    [
        ("git@example.org:a/tramlab.git", None, "git+https://example.org/a/tramlab.git"),
        ("https://me:token@example.org/a/tramlab", None, "git+https://example.org/a/tramlab"),
        ("https://example.org/a/tramlab", "abc123", "git+https://example.org/a/tramlab@abc123"),
        ("/srv/tramlab", None, ""),
    ],
)
def test_new_workflow_needs_no_repository_variable(capsys, monkeypatch, remote, commit, expected):
    subprocess.run(["git", "init", "-q", "clone"], check=True)
    subprocess.run(["git", "-C", "clone", "remote", "add", "origin", remote], check=True)
    origin = SimpleNamespace(url=Path("clone").resolve().as_uri())
    if commit:
        origin = SimpleNamespace(url=remote, vcs_info=SimpleNamespace(commit_id=commit))
    monkeypatch.setattr(metadata.Distribution, "origin", origin)
    for name, options, url in (("first", [], expected), ("second", ["--source", "URL"], "URL")):
        assert run_cli(capsys, "new", name, *options)[0] == 0
        workflow = Path(name, ".github/workflows/test.yml").read_text()
        assert f'TRAMLAB_SOURCE: "{url}"' in workflow
        assert "${{" not in workflow
