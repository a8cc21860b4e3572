"""Measures and kills process trees. Imported before the workers start, so it stays light."""

import contextlib
import os
import signal

lazy import psutil

_SCHEDSTAT_BYTES = 80  # Three numbers of up to 20 digits.


def create_process_group() -> None:
    """Make this process a group leader, so that its orphaned descendants can still be killed."""
    if os.name == "posix":
        os.setpgid(0, 0)


def _list_process_tree(pid: int) -> list[psutil.Process]:
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def kill_process_tree(pid: int) -> None:
    """Kill process `pid`, its descendants, and the other members of the group that it leads."""
    for process in _list_process_tree(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    if os.name == "posix":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


def get_cpu_time(pid: int) -> float:
    """Return the CPU seconds that process `pid` and its descendants have used."""
    total_s = 0.0
    for process in _list_process_tree(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total_s += times.user + times.system + times.children_user + times.children_system
    return total_s


def get_wait_time(pid: int) -> float:
    """Return the run-queue wait of thread `pid` in seconds, or 0.0 without /proc/PID/schedstat.

    The id of a process is that of its main thread.
    """
    try:
        # A run reads this hundreds of times, and pathlib would cost more than the read.
        with open(f"/proc/{pid}/schedstat", "rb", buffering=0) as file:
            return int(file.read(_SCHEDSTAT_BYTES).split()[1]) / 1e9
    except OSError:
        return 0.0


def is_stopped(pid: int) -> bool:
    """Return whether a signal has suspended process `pid`."""
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def get_private_memory(pid: int) -> int:
    """Return the resident bytes of process `pid`. On Linux, mapped files are excluded."""
    memory = psutil.Process(pid).memory_info()
    return memory.rss - getattr(memory, "shared", 0)
