import json
from types import SimpleNamespace

import pytest
import torch

from tramlab import TramlabError
from tramlab_harness.plugin_tools.gate import FORMAT_VERSION, Gate

GATED_TESTS = """
import os, time
from tramlab import CausalFlowDAG
from tramlab_missions.synthetic import StrokeLinear

HAS_REGRESSION, DATA = os.environ.get("HAS_REGRESSION"), StrokeLinear().split().train

def test_work(tramlab_gate):
    def fit_flow():
        start_time = time.process_time()
        CausalFlowDAG(StrokeLinear().spec()).fit_classical(DATA)
        end_time = 2 * time.process_time() - start_time
        while HAS_REGRESSION and time.process_time() < end_time:
            pass

    tramlab_gate.work(fit_flow)

def test_recipe(tramlab_gate):
    lr = 0.01 / 1.3 if HAS_REGRESSION else 0.01
    tramlab_gate.recipe(f"adam(epochs=150, lr={lr})", "stroke-ls")
"""
SUM_TENSOR = torch.ones(10_000).sum


@pytest.fixture
def record_path(tmp_path):
    return tmp_path / "gates.json"


def create_gate(path, is_recording=False):
    benchmark = SimpleNamespace(pedantic=lambda *_, **__: None, extra_info={})
    return Gate(benchmark, path, "test_id", is_recording, counts_only=False)


@pytest.mark.slow
def test_gate_passes_unchanged_code_and_fails_regressions(pytester, monkeypatch):
    pytester.makepyfile(test_gated=GATED_TESTS)
    pytester.runpytest_subprocess("--tramlab-record").assert_outcomes(passed=2)
    pytester.runpytest_subprocess().assert_outcomes(passed=2)
    monkeypatch.setenv("HAS_REGRESSION", "1")
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(["*Slower than recorded (cost:*", "*Slower than recorded (steps:*"])
    pytester.runpytest_subprocess("--tramlab-counts-only").assert_outcomes(passed=1, failed=1)


def test_gate_checks_cost_only_on_recording_machine(record_path):
    create_gate(record_path, is_recording=True).work(SUM_TENSOR)
    content = json.loads(record_path.read_text())
    content["gates"]["test_id"]["cost"] = -1
    record_path.write_text(json.dumps(content))
    with pytest.raises(pytest.fail.Exception, match="cost"):
        create_gate(record_path).work(SUM_TENSOR)
    del content["gates"]["test_id"]["machine"]
    record_path.write_text(json.dumps(content))
    create_gate(record_path).work(SUM_TENSOR)


def test_gate_fails_without_record_or_limit(record_path):
    with pytest.raises(pytest.fail.Exception, match="no record for test_id"):
        create_gate(record_path).work(SUM_TENSOR)


def test_gate_rejects_newer_record_format(record_path):
    record_path.write_text(json.dumps({"format_version": FORMAT_VERSION + 1, "gates": []}))
    with pytest.raises(TramlabError, match="newer tramlab"):
        create_gate(record_path)


@pytest.mark.parametrize(
    ("recipe", "limits", "message"),
    [
        ("adam(epochs=1)", {}, "outside the practical target"),
        ("irls", {"max_steps": 1}, "above max_steps=1"),
        ("irls", {"min_speedup": 1000, "baseline": "irls"}, "below min_speedup=1000"),
    ],
)
def test_gate_fails_recipe_that_breaks_limit(record_path, recipe, limits, message):
    with pytest.raises(pytest.fail.Exception, match=message):
        create_gate(record_path).recipe(recipe, "stroke-ls", seeds=1, **limits)
