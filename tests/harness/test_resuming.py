import errno
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest
from filelock import FileLock

from harness_support import (
    CLI_COMMAND,
    SMALL_MISSION,
    has_ended,
    load_runs,
    wait_until,
    write_mission,
)
from support import ROOT, run_cli
from tramlab_harness import compare, load, tune
from tramlab_harness.statistics.speedup import estimate_speedup

RUN_ARGUMENTS = ["run", "mission.toml", "--out", "out"]
PLUGIN = """
from dataclasses import dataclass
import helper, tramlab, tramlab_plugins

@dataclass(frozen=True, kw_only=True)
class ShortIRLS(tramlab_plugins.IRLS):
    epochs: int = helper.EPOCHS

@tramlab.hookimpl
def tramlab_optimizers():
    return {"short": ShortIRLS}
"""


def start_command(*options):
    """Start `tramlab run`, with SIGINT enabled even if the test runner ignores it."""
    return subprocess.Popen(
        [*CLI_COMMAND, *RUN_ARGUMENTS, *options],
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def stop_command(process, signal_number):
    """Signal `process`, and assert that it and its descendants end promptly."""
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal_number)
    assert process.wait(20) == (130 if signal_number == signal.SIGINT else -9)
    wait_until(lambda: all(has_ended(descendant.pid) for descendant in descendants))


@pytest.mark.slow
def test_mission_killed_three_times_keeps_and_completes_its_runs():
    write_mission(SMALL_MISSION.format(14))
    rng, stored_times = random.Random(0), {}
    for signal_number in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL):
        process = start_command()
        wait_until(lambda stored=stored_times: len(load_runs()) > len(stored))
        time.sleep(rng.uniform(0, 0.3))
        stop_command(process, signal_number)
        stored_times = load_runs().set_index("run_id").total_s.to_dict() | stored_times
    assert start_command().wait() == 0
    runs = pd.read_parquet("out/runs.parquet").set_index("run_id")
    expected = [(recipe, seed) for recipe in ("irls", "lbfgs(epochs=30)") for seed in range(14)]
    assert sorted(zip(runs.recipe, runs.seed)) == expected
    assert runs.total_s[list(stored_times)].to_dict() == stored_times
    assert set(pd.read_parquet("out/traces.parquet").run_id) == set(runs.index)


@pytest.mark.slow
def test_interrupt_does_not_wait_for_blocked_runs():
    recipe = "faulty(behavior='block_forever', path='blocked')"
    text = f'workloads = ["stroke-ls"]\nrecipes = ["{recipe}"]\nbaseline = "{recipe}"\n'
    write_mission(text + "seeds = 2\nbudget_s = 600")
    process = start_command("--workers", "2", "--plugin", ROOT / "tests/bad_plugins.py")
    try:
        wait_until(lambda: len(list(Path().glob("blocked-*"))) >= 2)
        stop_command(process, signal.SIGINT)
    finally:
        process.kill()


@pytest.mark.usefixtures("skip_report")
def test_full_disk_loses_no_run_and_directory_is_exclusive(capsys, monkeypatch):
    original_fsync, remaining_writes = os.fsync, iter(range(7, -99, -1))

    def fsync_until_full(descriptor):
        if next(remaining_writes) <= 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        original_fsync(descriptor)

    write_mission(SMALL_MISSION.format(3))
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", fsync_until_full)
        exit_code, _, stderr = run_cli(capsys, *RUN_ARGUMENTS)
    assert exit_code == 2
    assert "No space left" in stderr
    first_times = list(load_runs().total_s)
    assert 0 < len(first_times) < 6

    with FileLock("out/.lock"):
        assert "Another tramlab command" in run_cli(capsys, *RUN_ARGUMENTS)[2]
    assert run_cli(capsys, *RUN_ARGUMENTS)[0] == 0
    assert len(load_runs()) == 6
    assert list(load_runs().total_s[: len(first_times)]) == first_times

    write_mission(SMALL_MISSION.format(4))
    exit_code, _, stderr = run_cli(capsys, *RUN_ARGUMENTS)
    assert exit_code == 2
    assert "another mission (it differs in seeds)" in stderr
    assert len(load_runs()) == 6


@pytest.mark.slow
def test_changed_helper_module_archives_results():
    Path("plugin.py").write_text(PLUGIN)
    write_mission('workloads = ["stroke-ls"]\nrecipes = ["short"]\nbaseline = "short"\nseeds = 1')
    for epochs in (1, 100):
        Path("helper.py").write_text(f"EPOCHS = {epochs}")
        assert start_command("--plugin", "plugin.py").wait() == 0
    assert list(load_runs().status) == ["hit"]
    assert list(load_runs(next(Path("out").glob("superseded-*"))).status) == ["miss"]


@pytest.mark.usefixtures("skip_report")
@pytest.mark.parametrize("out", ["out", None])
def test_comparison_continues_with_confidence_sequence(out):
    options = {"workloads": "anes96", "baseline": "adam(epochs=1)", "out": out}
    run_times = {}
    for limit in ({"seeds": 4}, {"seeds": 6}, {"minutes": 1}):
        result = compare("irls", **options, **limit)
        runs = result.runs.set_index("run_id")
        assert runs.total_s[list(run_times)].to_dict() == run_times
        assert len(runs) > len(run_times)
        run_times = runs.total_s.to_dict()
        runs["cost"] = runs.time_to_practical_s.fillna(runs.budget_s)
        times = runs.pivot(index="seed", columns="role", values="cost")
        ratios = list(times.baseline / times.candidate)
        expected = estimate_speedup([ratios], is_sequential=limit != {"seeds": 4})
        assert result.details.low == pytest.approx(expected.low)
        ((name, value),) = limit.items()
        assert f"--{name} {value}" in load(result.folder).summary.commands[0]


@pytest.mark.usefixtures("skip_report")
def test_unwritable_cache_is_not_needed(capsys, monkeypatch):
    Path("file").touch()  # Unlike a permission, a file as the parent also stops the superuser.
    monkeypatch.setenv("TRAMLAB_CACHE", str(Path("file/cache").resolve()))
    workload = {"name": "stroke-ls", "options": {"rows": 211}}
    for out in ("first", "second"):
        tune("irls", workload, trials=1, seeds=1, minutes=0.001, storage="sqlite:///db", out=out)
    assert capsys.readouterr().err.count("Computing the references") == 1
    assert compare("irls", "irls", "collinear", seeds=1).details.workloads[0].hits == 1
