"""Starts the process of one run, and monitors its time, CPU use and memory from outside."""

import gc
import multiprocessing
import os
import sys
from pathlib import Path
from time import perf_counter
from typing import Any

import psutil

from ..storage.schema import RunStatus
from . import child
from .jobs import Job, Measurement
from .processes import (
    get_cpu_time,
    get_private_memory,
    get_wait_time,
    is_stopped,
    kill_process_tree,
)

START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_POLL_INTERVAL_S = 0.02
_WARM_UP_MARGIN_S = 5  # Added to the fit's timeout.
_MAX_POLL_DELAY_S = 0.5  # A poll that returns later was suspended, or its machine was.

# The tolerance of a run's own times against the supervisor's. CPU time has 10 ms ticks.
_EXTERNAL_FACTOR = 1.1
_EXTERNAL_MARGIN_S = 0.03
# The tolerance of a run's own CPU time against its own wall time.
_INTERNAL_FACTOR = 1.15
_INTERNAL_MARGIN_S = 0.002
_PAUSE_MARGIN_S = 0.05  # By which the time in snapshots may exceed the time in the fit.


class RunSuspendedError(Exception):
    """The run or its supervisor was suspended, so the attempt says nothing about the recipe."""


class _RunAbortedError(Exception):
    """The run ended before its last phase. The argument is its `Measurement`."""


class RunSupervisor:
    """Executes `job` once in a child process. It exits if process `coordinator_pid` dies."""

    def __init__(self, job: Job, scratch_directory: Path, coordinator_pid: int) -> None:
        context: Any = multiprocessing.get_context(START_METHOD)
        self._job = job
        self._coordinator_pid = coordinator_pid
        self._pipe, self._child_end = context.Pipe()
        arguments = (job, scratch_directory, self._child_end, self._pipe)
        self._process = context.Process(target=child.main, args=arguments)
        self._memory_limit = get_private_memory(os.getpid()) + job.memory_gb * 2**30
        self._last_poll_time: float | None = None

    def run(self) -> Measurement:
        """Return the job's measurement, or raise `RunSuspendedError`."""
        gc.freeze()  # A collection in the child would otherwise copy every page of this process.
        with self._pipe:
            with self._child_end:
                self._process.start()
            try:
                return self._follow_phases()
            except _RunAbortedError as aborted:
                return aborted.args[0]
            finally:
                # Its memory is freed while the run is scored, and the next start reaps it.
                kill_process_tree(self._process.pid)

    def _follow_phases(self) -> Measurement:
        """Answer the messages of `child.main`, and time the fit independently."""
        timeout_s, pid = self._job.timeout_s, self._process.pid
        self._wait_for_phase(child.SETUP_TIMEOUT_S, "while loading")
        self._wait_for_phase(timeout_s + _WARM_UP_MARGIN_S, "in the warm-up")

        cpu_start = get_cpu_time(pid)
        start_time = self._read_clock()
        self._pipe.send("go")
        self._wait_for_phase(timeout_s, "in the fit")
        wall_s = self._read_clock() - start_time
        cpu_s = get_cpu_time(pid) - cpu_start

        self._pipe.send("go")
        measurement: Measurement = self._receive_message(child.SETUP_TIMEOUT_S, "after the fit")
        if not measurement.fault and (reason := self._find_discrepancy(measurement, wall_s, cpu_s)):
            measurement.mark_invalid(reason)
        return measurement

    def _read_clock(self) -> float:
        """Return the wall time minus the run-queue waits of the child and of this process."""
        return perf_counter() - get_wait_time(self._process.pid) - get_wait_time(os.getpid())

    def _poll_pipe(self) -> bool:
        """Return whether a message arrives within the poll interval."""
        previous_time = self._last_poll_time
        has_message = self._pipe.poll(_POLL_INTERVAL_S)
        self._last_poll_time = perf_counter() - get_wait_time(os.getpid())
        if previous_time is not None and self._last_poll_time - previous_time > _MAX_POLL_DELAY_S:
            raise RunSuspendedError
        return has_message

    def _wait_for_phase(self, timeout_s: float, phase: str) -> None:
        message = self._receive_message(timeout_s, phase)
        if isinstance(message, Measurement):
            raise _RunAbortedError(message)

    def _receive_message(self, timeout_s: float, phase: str) -> Any:
        """Return the child's next message. A timeout or an exit aborts the run, naming `phase`."""
        deadline = self._read_clock() + timeout_s
        try:
            while not self._poll_pipe():
                self._check_child()
                if self._read_clock() > deadline:
                    reason = f"no answer within {timeout_s:g} s {phase}"
                    raise _RunAbortedError(Measurement(RunStatus.TIMEOUT, reason))
            return self._pipe.recv()
        except EOFError, OSError, psutil.Error:
            self._process.join(1)
            reason = f"its process exited with code {self._process.exitcode} {phase}"
            raise _RunAbortedError(Measurement(RunStatus.ERROR, reason)) from None

    def _check_child(self) -> None:
        """Raise if the child has exited, is suspended, or exceeds its memory limit."""
        if os.getppid() != self._coordinator_pid:
            sys.exit()
        if not self._process.is_alive():
            if not self._pipe.poll():  # A grandchild can hold the pipe open.
                raise EOFError
        elif is_stopped(self._process.pid):
            raise RunSuspendedError
        elif get_private_memory(self._process.pid) > self._memory_limit:
            reason = f"used more than its {self._job.memory_gb:g} GB of memory"
            raise _RunAbortedError(Measurement(RunStatus.ERROR, reason))

    def _find_discrepancy(self, reported: Measurement, wall_s: float, cpu_s: float) -> str | None:
        """Return how the `reported` times contradict the observed `wall_s` and `cpu_s`, or None."""
        fit_s, fit_cpu_s = reported.total_s, reported.cpu_s
        assert fit_s is not None
        assert fit_cpu_s is not None
        claimed_s, thread_count = fit_s + reported.paused_s, self._job.thread_count
        took_longer = wall_s > _EXTERNAL_FACTOR * claimed_s + _EXTERNAL_MARGIN_S
        if took_longer or reported.paused_s > fit_s + _PAUSE_MARGIN_S:
            return f"it claimed {fit_s:.3f} s, but took {wall_s:.3f} s by the harness's clock"
        max_observed_cpu_s = _EXTERNAL_FACTOR * thread_count * claimed_s + _EXTERNAL_MARGIN_S
        max_reported_cpu_s = _INTERNAL_FACTOR * thread_count * fit_s + _INTERNAL_MARGIN_S
        if cpu_s > max_observed_cpu_s or fit_cpu_s > max_reported_cpu_s:
            usage = f"{max(cpu_s, fit_cpu_s):.3f} s of CPU in {claimed_s:.3f} s"
            return f"it used {usage}, with {thread_count} thread allowed"
        return None
