"""The Python calls and their result types."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pytest

from support import LINEAR, make_data
from tramlab import Choice, TramlabError
from tramlab_harness import Comparison, MissionResult, TuningResult, compare, load, rank, run, tune
from tramlab_missions.synthetic import StrokeLinear
from tramlab_plugins import IRLS

SCRIPT = """
from __future__ import annotations
from dataclasses import dataclass
from typing import Annotated
import torch, tramlab
from tramlab_harness import run

@dataclass(frozen=True, kw_only=True)
class LocalSGD(tramlab.TorchOptimizer):
    epochs: Annotated[int, tramlab.Choice(3, 4)] = 3

    def build(self, parameters):
        return torch.optim.SGD(parameters, lr=self.lr)

class LocalAdam(torch.optim.Adam):
    pass

recipes = [LocalSGD, "__main__.LocalAdam(epochs=2)"]
result = run(recipes=recipes, baseline="irls", workloads="stroke-ls", seeds=1)
print(result.runs.set_index("recipe").status.to_json())
"""
CELL = """
import torch
from tramlab_harness import compare

RATE = {rate}

def get_rate():
    return RATE

class NotebookSGD(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, dict())

    @torch.no_grad()
    def step(self, closure=None):
        for weights in self.param_groups[0]["params"]:
            weights -= get_rate() * weights.grad

workload = dict(name="stroke-ls", options=dict(rows=200))
result = compare(NotebookSGD, "irls", [workload], seeds=1, budget_s=20, out="out")
result
"""


def test_compare_returns_comparison_equal_to_loaded_one():
    result = compare(IRLS(), "adam(epochs=40)", [StrokeLinear(rows=300)], seeds=2)
    assert isinstance(result, Comparison)
    assert result.verdict == "inconclusive"
    assert result.speedup > 1
    assert "needs 10 paired seeds" in result.reason
    assert len(result.runs) == 4
    assert set(result.runs.workload) == {"stroke-ls(rows=300)"}
    assert "irls / adam(epochs=40)" in repr(result)
    assert result.report.is_file()
    loaded = load(result.folder)
    assert loaded == result
    assert loaded.runs.equals(result.runs)
    assert loaded.details == result.details


@pytest.mark.usefixtures("skip_report")
def test_run_on_data_frame_deduplicates_recipes_and_escapes_html():
    html_named_class = type("<b>Odd</b>", (IRLS,), {"__module__": "nowhere"})
    recipes = [html_named_class, "irls", IRLS()]
    result = run(recipes=recipes, baseline="irls()", data=make_data(300), dag=LINEAR, seeds=1)
    assert type(result) is MissionResult
    assert result.verdict is None
    assert result.speedup >= 1
    assert sorted(result.leaderboard.contestant) == ["irls", "nowhere.<b>Odd</b>"]
    assert list(result.leaderboard.hits) == [1, 1]
    assert load(result.folder) == result
    html = result._repr_html_()
    assert "&lt;b&gt;Odd" in html
    assert "<b>" not in html
    assert "<table" in html
    assert "<img" in html


@pytest.mark.usefixtures("skip_report")
def test_tune_searches_local_class():
    @dataclass(frozen=True, kw_only=True)
    class LocalIRLS(IRLS):
        epochs: Annotated[int, Choice(1, 50)] = 1

    result = tune(LocalIRLS, "stroke-ls", trials=4, seeds=1)
    assert isinstance(result, TuningResult)
    assert "LocalIRLS(epochs=50" in result.winner
    assert result.verdict == "confirmed"
    assert len(result.trials) == 4
    assert result.folder.name.startswith("tune-")
    assert load(result.folder) == result


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: compare("irls", data="rows.csv"), "dag="),
        (lambda: compare("irls", budget_work=10), "budget_work=10 needs the work metric"),
        (lambda: compare("irls", seeds=2, minutes=1), "seeds and minutes are mutually exclusive"),
        (lambda: compare("irls", workloads="stroke"), "Did you mean 'stroke-ls'"),
        (lambda: compare(int, workloads="stroke-ls"), "not a recipe"),
        (lambda: compare("irls", workloads="stroke-ls", seeds=0), "seeds"),
        (lambda: compare("irls", workloads="stroke-ls", minutes=0), "minutes"),
        (lambda: compare("irls", workloads="stroke-ls", workers=0), "workers"),
        (lambda: compare("irls", data=[1, 2], dag=LINEAR), "DataFrame"),
        (lambda: compare("irls", worker=2), "no option 'worker'. Did you mean 'workers'"),
        (lambda: tune("irls", memory_gb=1), "no option 'memory_gb'"),
        (lambda: rank("irls", metric="time"), "no option 'metric'"),
        (lambda: run("quick", seeds=2), "one or the other"),
        (lambda: load("nowhere"), "not a result directory"),
    ],
)
def test_invalid_argument_is_rejected_before_any_write(call, message):
    with pytest.raises(TramlabError, match=message):
        call()
    assert not Path("out").exists()


@pytest.mark.slow
def test_script_needs_no_main_guard():
    Path("script.py").write_text(SCRIPT)
    statuses = json.loads(subprocess.check_output([sys.executable, "script.py"]))
    assert statuses == {
        "irls": "hit",
        "__main__.LocalSGD": "miss",
        "__main__.LocalAdam(epochs=2)": "miss",
    }


@pytest.mark.slow
def test_notebook_resumes_unchanged_cell_and_measures_edited_one():
    manager = pytest.importorskip("jupyter_client.manager")
    gaps, times = [], []
    with manager.run_kernel(kernel_name="python3") as kernel:
        for rate in (0.001, 0.001, 0.1):
            messages = []
            cell = CELL.format(rate=rate)
            reply = kernel.execute_interactive(cell, output_hook=messages.append, timeout=120)
            assert reply["content"]["status"] == "ok", reply["content"]
            (candidate,) = load("out").runs.query("role == 'candidate'").itertuples()
            assert candidate.status == "miss", candidate.reason
            gaps.append(candidate.final_gap)
            times.append(candidate.total_s)
    contents = (message["content"] for message in messages)
    (display_data,) = (content["data"] for content in contents if "data" in content)
    assert "rejected" in display_data["text/plain"]
    assert "<img" in display_data["text/html"]
    assert times[0] == times[1]
    assert gaps[2] < gaps[1] / 2
    assert len(list(Path("out").glob("superseded-*"))) == 1
