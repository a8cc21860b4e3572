"""A corrupt or missing file is named, and files of earlier releases are upgraded."""

import json
from pathlib import Path

import pytest

from harness_support import copy_fixture, read_contents
from support import ROOT, run_cli
from tramlab import TramlabError
from tramlab_harness import load
from tramlab_harness.research.ledger import Ledger
from tramlab_harness.storage.serialization import to_jsonable
from tramlab_harness.system import get_cache_directory
from tramlab_harness.workloads.prepared import prepare_workload
from tramlab_harness.workloads.references import compute_fingerprint
from tramlab_missions.synthetic import StrokeLinear

FIXTURES = ROOT / "tests/stored"


@pytest.mark.parametrize("content", ['{"format_version": 1', "[]", '{"format_version": 1}', ""])
@pytest.mark.parametrize(
    "name", ["mission.json", "verdict.json", "tuning.json", "trials.parquet", "runs.parquet"]
)
def test_report_names_corrupt_file(capsys, name, content):
    (copy_fixture("results-1") / name).write_text(content)
    exit_code, _, stderr = run_cli(capsys, "report", "out")
    assert exit_code == 2
    assert f"{name} is damaged" in stderr
    assert "Traceback" not in stderr


@pytest.mark.parametrize(
    ("fixture", "name"),
    [("results-1", "traces.parquet"), ("results-1", "tuning.json"), ("ledger-1", "ledger.jsonl")],
)
def test_report_names_missing_file(capsys, fixture, name):
    (copy_fixture(fixture) / name).unlink()
    exit_code, _, stderr = run_cli(capsys, "report", "out")
    assert exit_code == 2
    assert f"{name} is missing" in stderr
    assert not Path("out/report.html").exists()


@pytest.mark.parametrize("line_index", [1, -1])
@pytest.mark.parametrize("content", ['{"event": "dec\n', "5\n", '{"format_version": 1}\n'])
def test_report_names_ledger_with_corrupt_line(capsys, line_index, content):
    path = copy_fixture("ledger-1") / "ledger.jsonl"
    lines = path.read_text().splitlines(keepends=True)
    lines[line_index] = content
    path.write_text("".join(lines))
    exit_code, _, stderr = run_cli(capsys, "report", "out")
    assert exit_code == 2
    assert "ledger.jsonl" in stderr
    assert "damaged" in stderr


def test_edited_ledger_is_rejected():
    path = copy_fixture("ledger-1") / "ledger.jsonl"
    path.write_text(path.read_text().replace('"rejected"', '"confirmed"'))
    with pytest.raises(TramlabError, match="edited or damaged at event 3"):
        Ledger(path.parent)


@pytest.mark.parametrize("fixture", ["ledger-1", "ledger-2"])
def test_ledger_truncated_at_any_line_is_rejected(capsys, fixture):
    path = copy_fixture(fixture) / "ledger.jsonl"
    lines = path.read_text().splitlines(keepends=True)
    for line_count in range(len(lines)):
        path.write_text("".join(lines[:line_count]))
        contents = read_contents("out")
        exit_code, _, stderr = run_cli(capsys, "report", "out")
        assert exit_code == 2
        assert "ledger.jsonl" in stderr
        assert "later events" in stderr
        assert read_contents("out") == contents


def test_ledger_truncation_is_detected_before_parquet_export():
    directory = copy_fixture("ledger-1")
    original = (directory / "ledger.jsonl").read_bytes()
    Ledger(directory).append("ended", 99.0, {"reason": "", "champion": "irls", "total": {}})
    (directory / "ledger.jsonl").write_bytes(original)
    with pytest.raises(TramlabError, match="cut short after event 7"):
        Ledger(directory)


@pytest.mark.parametrize("byte_count", [0, 40])
def test_truncated_reference_cache_is_recomputed(byte_count):
    workload = prepare_workload("small", StrokeLinear(rows=333))
    fingerprint = compute_fingerprint(workload.spec, workload.split)
    path = get_cache_directory() / "references" / f"{fingerprint}.json"
    original = path.read_bytes()
    path.write_bytes(original[:byte_count])
    assert prepare_workload("small", StrokeLinear(rows=333)).references == workload.references
    assert path.read_bytes() == original


def test_released_directory_gives_published_summary():
    expected = json.loads((FIXTURES / "fusion-1/summary.json").read_text())
    summary = to_jsonable(load(FIXTURES / "fusion-1").summary)
    assert summary["answer"] == expected["answer"]
    assert summary["failures"] == expected["failures"]


def test_format_1_labels_are_upgraded_to_columns():
    tuned_runs = load(FIXTURES / "results-1").runs.query("track == 'tuned'")
    assert set(tuned_runs.contestant) == {"irls", "lbfgs(epochs=3)"}
    assert tuned_runs.role.isna().all()
    fusion_runs = load(FIXTURES / "fusion-1").runs
    assert set(fusion_runs["mode"]) == {"sequential", "fused", "auto", "two threads"}
    assert set(fusion_runs.batch_size) == {64, 256, 1024, 4096}
    assert set(fusion_runs.format_version) == {2}
    assert set(load(FIXTURES / "ledger-1").runs.role) == {"candidate", "baseline", "baseline again"}
