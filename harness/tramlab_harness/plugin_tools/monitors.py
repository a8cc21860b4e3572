"""Detects what a fit's result does not show: exits, changed global settings, false convergence."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from threadpoolctl import threadpool_info

from tramlab import Batch, Optimizer, Problem, Status, Stepper

# A network has no optimality certificate, and a ReLU can leave a small gradient at its optimum.
_GRADIENT_TOLERANCE = 1e-2


@contextmanager
def intercept_hard_exit() -> Iterator[None]:
    """Make `os._exit` raise `SystemExit` in this process, so that it cannot pass for success."""
    original_exit, monitored_pid = os._exit, os.getpid()

    def raise_system_exit(status: int) -> None:
        # A forked child must still be able to exit, and a plugin may keep this function.
        if os.getpid() != monitored_pid or os._exit is original_exit:
            original_exit(status)
        raise SystemExit(f"os._exit({status})")

    with patch.object(os, "_exit", raise_system_exit):
        yield


class GlobalSettingsMonitor:
    """Compares the thread counts and torch's default dtype with their values at its creation."""

    def __init__(self) -> None:
        self.initial_dtype = torch.get_default_dtype()
        self._initial_thread_counts = _get_thread_counts()
        self._original_setter = torch.set_num_threads
        self._was_setter_called = False

    def set_num_threads(self, thread_count: int) -> None:
        """Call torch's setter, and record a change even if `thread_count` is the current one."""
        self._was_setter_called = True
        self._original_setter(thread_count)

    def list_changes(self) -> list[str]:
        """Return the name of each changed setting, for use in a message."""
        changes = []
        are_counts_unchanged = self._initial_thread_counts.items() <= _get_thread_counts().items()
        if self._was_setter_called or not are_counts_unchanged:
            changes.append("the thread count")
        if torch.get_default_dtype() != self.initial_dtype:
            changes.append("torch's default dtype")
        return changes


def _get_thread_counts() -> dict[str, int]:
    """Return the thread count of torch, and of each loaded BLAS or OpenMP library by its path."""
    counts = {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()}
    return counts | {"torch": torch.get_num_threads()}


@contextmanager
def monitor_global_settings() -> Iterator[GlobalSettingsMonitor]:
    """Yield a new monitor. On exit, restore torch's default dtype and random state."""
    monitor = GlobalSettingsMonitor()
    try:
        with (
            patch.object(torch, "set_num_threads", monitor.set_num_threads),
            torch.random.fork_rng(devices=[]),
        ):
            yield monitor
    finally:
        torch.set_default_dtype(monitor.initial_dtype)


@contextmanager
def record_false_convergence(stages: Iterable[Optimizer]) -> Iterator[list[str]]:
    """Yield a list of the nodes on which a stepper of `stages` returns CONVERGED off an optimum.

    It grows during the fits, which must be unfused. Their results would not show these nodes,
    since the core corrects such a status.
    """
    node_names: list[str] = []

    def wrap_start(start: Callable[[Optimizer, Problem], Stepper]) -> Callable[..., Stepper]:
        def start_monitored(stage: Optimizer, problem: Problem) -> Stepper:
            stepper = start(stage, problem)
            original_step = stepper.step

            def step_monitored(batch: Batch) -> Status:
                status = original_step(batch)
                if status is Status.CONVERGED and not _is_at_optimum(problem):
                    node_names.append(problem.nodes[0].name)
                return status

            stepper.step = step_monitored  # type: ignore[method-assign]
            return stepper

        return start_monitored

    with ExitStack() as patches:
        for cls in {type(stage) for stage in stages}:
            patches.enter_context(patch.object(cls, "start", wrap_start(cls.start)))
        yield node_names


def _is_at_optimum(problem: Problem) -> bool:
    """Test the one node of `problem`: exactly if it is classical and convex, else by gradient."""
    node = problem.nodes[0]
    if node.classical and node.has_convex_form:
        return problem.convex_point().status is not Status.RUNNING
    return problem.gradient().abs().max().item() < _GRADIENT_TOLERANCE
