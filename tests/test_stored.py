"""Every release must read the files of all earlier ones.

Add new fixtures to `stored/`, and never change an existing one.
"""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from support import ROOT, run_cli
from tramlab import CausalFlowDAG

FIXTURES = ROOT / "tests/stored"


def assert_contains(actual, expected):
    """Assert that the JSON `actual` matches `expected`, apart from keys that were added since."""
    if isinstance(expected, dict):
        for key in expected:
            assert_contains(actual[key], expected[key])
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == pytest.approx(expected)


@pytest.mark.parametrize("directory", sorted(FIXTURES.glob("model-*")), ids=lambda path: path.name)
def test_stored_model_gives_recorded_values(directory):
    flow = CausalFlowDAG.load(directory / "model.safetensors")
    data = pd.read_parquet(directory / "rows.parquet")
    expected = json.loads((directory / "answers.json").read_text())
    assert flow.history == expected["history"]
    assert flow.nll(data) == pytest.approx(expected["nll"], abs=1e-5)
    coefficients = flow.ls_coefficients()[["estimate", "std_error"]]
    np.testing.assert_allclose(coefficients, np.array(expected["coefficients"], float), rtol=1e-6)
    pd.testing.assert_frame_equal(flow.sample(u=flow.abduct(data)), data)


@pytest.mark.parametrize("kind", ["results", "ledger", "rank", "grid"])
def test_stored_directory_gives_recorded_report(kind, tmp_path, capsys):
    directories = sorted(FIXTURES.glob(f"{kind}-*"))
    assert directories
    for directory in directories:
        copy = shutil.copytree(directory, tmp_path / directory.name)
        exit_code, report, _ = run_cli(capsys, "report", copy)
        assert exit_code == 0
        assert_contains(report, json.loads((directory / "answers.json").read_text()))


def test_format_1_model_keeps_real_support_when_saved_and_refitted(tmp_path):
    flow = CausalFlowDAG.load(FIXTURES / "model-1/model.safetensors")
    data = pd.read_parquet(FIXTURES / "model-1/rows.parquet")
    flow.save(tmp_path / "model")
    reloaded = CausalFlowDAG.load(tmp_path / "model")
    assert reloaded.nll(data) == flow.nll(data)
    assert {node.support for node in reloaded.spec.values() if not node.labels} == {"real"}
    assert reloaded.fit(data, optimizer="adam", epochs=1).nll < sum(flow.nll(data).values()) + 0.1
