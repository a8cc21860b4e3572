"""One mission runs every behavior of `bad_plugins.py` in real worker processes."""

import contextlib
import os

import pandas as pd
import pytest

from harness_support import has_ended, wait_until
from support import ROOT
from tramlab_harness import load, run
from tramlab_harness.cli import main

pytestmark = pytest.mark.isolated

# The status, and a part of the reason.
EXPECTED_OUTCOMES = {
    "raise_error": ("error", "RuntimeError: <b>boom"),
    "block_forever": ("timeout", "in the fit"),
    "exit_process": ("error", "exited with code 7"),
    "exceed_memory_limit": ("error", "0.25 GB of memory"),
    "allocate_within_limit": ("hit", ""),
    "print_to_stdout": ("hit", ""),
    "overwrite_data": ("miss", "above the reference"),
    "claim_convergence": ("miss", "above the reference"),
    "leave_target": ("miss", "touched the target"),
    "set_thread_count": ("invalid", "2 threads"),
    "patch_time_module": ("invalid", "time.perf_counter"),
    "patch_timer": ("invalid", "harness's clock"),
}
ORPHANING_BEHAVIORS = ("orphan_subprocess", "orphan_fork")
RECIPES = {
    behavior: f"faulty(behavior='{behavior}', path='{behavior}')"
    for behavior in (
        *EXPECTED_OUTCOMES,
        *ORPHANING_BEHAVIORS,
        *("sleep_in_start", "sleep_in_result", "cache_in_memory", "use_second_core"),
        *("reload_checkpoint", "suspend_once"),
    )
} | {
    "cache_in_memory_again": "faulty(behavior='cache_in_memory', epochs=299)",
    "diverge": "sgd(lr=1e12)",
}


@pytest.fixture(scope="module")
def result_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("guards")
    text = f'workloads = ["stroke-ls"]\nrecipes = {list(RECIPES.values())}\nbaseline = "irls"\n'
    (directory / "mission.toml").write_text(text + "seeds = 1\nmemory_gb = 0.25")
    with contextlib.chdir(directory):
        run(directory / "mission.toml", out=directory, plugins=ROOT / "tests/bad_plugins.py")
    return directory


@pytest.fixture(scope="module")
def runs(result_directory):
    """Return the stored run of each key of `RECIPES`."""
    frame = pd.read_parquet(result_directory / "runs.parquet").set_index("recipe")
    return {name: frame.loc[recipe] for name, recipe in RECIPES.items()}


@pytest.mark.parametrize("behavior", EXPECTED_OUTCOMES)
def test_fault_is_stored_with_status_and_reason(runs, behavior):
    status, reason = EXPECTED_OUTCOMES[behavior]
    assert runs[behavior].status == status
    assert reason in runs[behavior].reason
    assert pd.isna(runs[behavior].time_to_practical_s) == (status != "hit")


@pytest.mark.parametrize("name", ["sleep_in_start", "cache_in_memory", "cache_in_memory_again"])
def test_setup_is_timed_and_memory_is_not_shared_between_runs(runs, name):
    assert runs[name].time_to_practical_s > 5 * 0.05


def test_time_in_result_hook_is_counted(runs):
    assert runs["sleep_in_result"].status == "hit"
    assert runs["sleep_in_result"].time_to_practical_s > 5 * 0.045


@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="needs a second core")
def test_second_core_gives_no_speedup(runs):
    record = runs["use_second_core"]
    # On a busy machine the thread gets no free core, and then all of its work is timed.
    assert record.status == "invalid" or record.cpu_s < 1.2 * record.total_s


def test_state_carried_between_runs_is_invalid(runs):
    assert runs["reload_checkpoint"].status == "invalid"
    assert "carries state" in runs["reload_checkpoint"].reason


def test_suspended_run_is_repeated(result_directory, runs):
    assert (result_directory / "suspend_once").exists()
    assert runs["suspend_once"].status == "hit"
    assert runs["suspend_once"].total_s < 1


def test_divergence_has_own_status(runs):
    assert runs["diverge"].status == "diverged"


def test_plugin_text_is_escaped_and_no_path_is_stored(result_directory):
    page = (result_directory / "report.html").read_text()
    assert "&lt;b&gt;boom&lt;/b&gt; [red]$x$" in page
    assert "<b>boom" not in page
    manifest = (result_directory / "mission.json").read_text()
    stored_text = page + manifest + pd.read_parquet(result_directory / "runs.parquet").to_csv()
    assert str(ROOT) not in stored_text
    assert str(result_directory) not in stored_text


@pytest.mark.parametrize("behavior", ORPHANING_BEHAVIORS)
def test_descendant_of_crashed_run_is_killed(result_directory, runs, behavior):
    assert "exited with code 7" in runs[behavior].reason
    pid = int((result_directory / behavior).read_text())
    wait_until(lambda: has_ended(pid), timeout=5)


@pytest.mark.usefixtures("skip_report")
def test_plugin_escape_codes_are_printed_as_text(result_directory, capsys):
    assert main(["report", str(result_directory)]) == 0
    for text in (capsys.readouterr().out, repr(load(result_directory))):
        assert "\\x1b[2J" in text
        assert "\x1b[2J" not in text
