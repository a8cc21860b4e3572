"""The published results stay small and readable."""

import pytest

from support import ROOT, run_cli
from tramlab_harness import load

RESULT_DIRECTORIES = sorted(path.parent for path in ROOT.glob("results/*/mission.json"))


def test_published_results_are_under_ten_megabytes():
    files = [path for path in ROOT.glob("results/**/*") if path.is_file()]
    assert len(RESULT_DIRECTORIES) == 6
    assert sum(path.stat().st_size for path in files) < 10**7


def test_model_driven_ledger_is_labeled_and_keeps_rejections():
    result = load(ROOT / "results/model-driven")
    assert "This mission was driven by a model." in result.answer
    assert {"confirmed", "rejected"} <= {experiment.verdict for experiment in result.experiments}


@pytest.mark.slow
@pytest.mark.parametrize("directory", RESULT_DIRECTORIES, ids=lambda path: path.name)
def test_report_reads_published_directory(directory, tmp_path, capsys):
    assert run_cli(capsys, "report", directory, "--out", tmp_path / "report")[0] == 0
    assert (tmp_path / "report/report.html").exists()
