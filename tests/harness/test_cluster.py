"""Runs on a Dask cluster that each test starts on 127.0.0.1."""

import contextlib
import signal
import subprocess
import sys
from typing import NamedTuple

import pytest

from harness_support import CLI_COMMAND, SMALL_MISSION, load_runs, wait_until, write_mission

pytestmark = pytest.mark.slow

DASK_OPTIONS = [
    *("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"),
    *("--scheduler-file", "scheduler.json"),
]


class ClusterProcesses(NamedTuple):
    address: str
    scheduler: subprocess.Popen
    workers: list[subprocess.Popen]
    command: subprocess.Popen


@pytest.fixture
def cluster():
    """Yield a scheduler, two workers, and a long command that has stored runs from both."""
    distributed = pytest.importorskip("distributed")
    with contextlib.ExitStack() as stack:

        def start_process(arguments, stderr=subprocess.DEVNULL):
            process = subprocess.Popen(
                arguments,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
                text=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        def start_dask(*arguments):
            return start_process([sys.executable, "-m", "dask", *arguments, *DASK_OPTIONS])

        scheduler = start_dask("scheduler", "--port", "0")
        workers = [start_dask("worker", "--nthreads", "1", "--no-nanny") for _ in range(2)]
        with distributed.Client(scheduler_file="scheduler.json", timeout=60) as client:
            client.wait_for_workers(2, timeout=60)
            address = client.scheduler.address
        mission = write_mission(SMALL_MISSION.format(500))
        arguments = [*CLI_COMMAND, "run", mission, "--out", "out", "--cluster", address]
        command = start_process(arguments, stderr=subprocess.PIPE)
        wait_until(lambda: load_runs().worker.nunique() == 2)
        yield ClusterProcesses(address, scheduler, workers, command)


def test_command_survives_lost_worker_and_reports_lost_scheduler(cluster):
    cluster.workers[0].kill()
    run_count = len(load_runs())
    wait_until(lambda: len(load_runs()) > run_count + 10)
    cluster.scheduler.kill()
    stderr = cluster.command.communicate(timeout=90)[1]
    assert cluster.command.returncode == 2
    assert f"scheduler at {cluster.address} no longer answers" in stderr
    runs = load_runs()
    assert set(runs.status) == {"hit"}
    assert runs.hardware.notna().all()
    # The lost worker's jobs ran on the other one, so only the last seed may be incomplete.
    counts_by_seed = runs.groupby("seed").size()
    assert list(counts_by_seed.index) == list(range(len(counts_by_seed)))
    assert set(counts_by_seed.iloc[:-1]) == {2}


def test_lost_scheduler_ends_command_while_two_jobs_are_running(cluster):
    cluster.scheduler.kill()
    stderr = cluster.command.communicate(timeout=90)[1]
    assert cluster.command.returncode == 2
    assert "no longer answers" in stderr


@pytest.mark.parametrize("scheduler_signal", [signal.SIGCONT, signal.SIGSTOP])
def test_interrupt_ends_command_whether_or_not_scheduler_responds(cluster, scheduler_signal):
    cluster.scheduler.send_signal(scheduler_signal)
    with pytest.raises(subprocess.TimeoutExpired):  # Longer than the interval between polls.
        cluster.command.wait(2)
    cluster.command.send_signal(signal.SIGINT)
    stderr = cluster.command.communicate(timeout=60)[1]
    assert cluster.command.returncode == 130
    assert "Interrupted" in stderr
