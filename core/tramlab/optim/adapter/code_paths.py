"""Reports the branches and calls of an optimizer's Python code that no probe has verified.

This uses `sys.monitoring`. A verified branch or call disables its own event, so a step that repeats
verified code runs at full speed, and one that executes other code is noticed in that same step.
"""

import dis
import gc
import sys
import threading
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from types import CodeType
from typing import Any, NamedTuple

_EVENTS = sys.monitoring.events
_PATH_EVENTS = _EVENTS.BRANCH_LEFT | _EVENTS.BRANCH_RIGHT | _EVENTS.CALL
_UNRESERVED_TOOL_IDS = (3, 4)
# These have no update rule that changes with the step count.
_UNMONITORED_PACKAGES = sys.stdlib_module_names | {"torch", "tramlab"}


class CodePath(NamedTuple):
    """One direction of a branch, or one callee of a call."""

    code_id: int  # Hashing the code object itself is slow.
    offset: int
    target: Hashable  # The destination offset of a branch, or a tuple that identifies a callee.


class _ThreadState(threading.local):
    """The paths that the current thread has executed."""

    def __init__(self) -> None:
        self.is_recording = False
        self.paths: set[CodePath] = set()  # Only the unverified ones, unless it is recording.


_thread_state = _ThreadState()
_recording_lock = threading.Lock()
_monitored_code: dict[int, CodeType] = {}
_verified_paths: set[CodePath] = set()


def get_unverified_paths() -> set[CodePath]:
    """Return the mutable set to which this thread adds each unverified path that it executes."""
    return _thread_state.paths


def mark_verified(paths: Iterable[CodePath]) -> None:
    """Stop reporting `paths`, in all threads."""
    _verified_paths.update(paths)


def are_verified(paths: set[CodePath]) -> bool:
    """Return whether all `paths` have been verified."""
    return paths <= _verified_paths


@contextmanager
def record_paths() -> Iterator[set[CodePath]]:
    """Yield a set that collects all paths executed in the context, and keep monitoring their code.

    Raise `RuntimeError` if `sys.monitoring` has no free tool id.
    """
    with _recording_lock:
        tool_id = _acquire_tool_id()
        for code in _monitored_code.values():  # Enables the disabled events again.
            sys.monitoring.set_local_events(tool_id, code, 0)
            sys.monitoring.set_local_events(tool_id, code, _PATH_EVENTS)
        outer_paths, was_gc_enabled = _thread_state.paths, gc.isenabled()
        _thread_state.paths, _thread_state.is_recording = set(), True
        gc.disable()  # Finalizers would add unrelated paths.
        sys.monitoring.set_events(tool_id, _EVENTS.PY_START)
        try:
            yield _thread_state.paths
        finally:
            sys.monitoring.set_events(tool_id, 0)
            _thread_state.paths, _thread_state.is_recording = outer_paths, False
            if was_gc_enabled:
                gc.enable()


@cache
def _acquire_tool_id() -> int:
    """Register the callbacks under a free tool id of `sys.monitoring`, and return that id."""
    free_ids = [index for index in _UNRESERVED_TOOL_IDS if not sys.monitoring.get_tool(index)]
    if not free_ids:
        raise RuntimeError(f"The sys.monitoring tool ids {_UNRESERVED_TOOL_IDS} are all in use.")
    tool_id = free_ids[-1]
    sys.monitoring.use_tool_id(tool_id, "tramlab")
    sys.monitoring.register_callback(tool_id, _EVENTS.PY_START, _on_function_start)
    sys.monitoring.register_callback(tool_id, _EVENTS.BRANCH_LEFT, _on_branch)
    sys.monitoring.register_callback(tool_id, _EVENTS.BRANCH_RIGHT, _on_branch)
    sys.monitoring.register_callback(tool_id, _EVENTS.CALL, _on_call)
    return tool_id


def _on_function_start(code: CodeType, offset: int) -> object:
    """Start to monitor `code` if the recording thread runs it, unless its package is exempt."""
    if not _thread_state.is_recording:
        return None
    package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
    if package not in _UNMONITORED_PACKAGES:
        _monitored_code[id(code)] = code
        sys.monitoring.set_local_events(_acquire_tool_id(), code, _PATH_EVENTS)
    return sys.monitoring.DISABLE


def _on_branch(code: CodeType, offset: int, destination: int) -> object:
    """Report one direction of a branch, or disable its event if it is verified."""
    can_disable = _report_path(CodePath(id(code), offset, destination))
    return sys.monitoring.DISABLE if can_disable else None


def _on_call(code: CodeType, offset: int, callee: Any, first_argument: object) -> object:
    """Report a call, or disable its event if it is verified and its callee is not computed."""
    name = getattr(callee, "__name__", None)
    path = CodePath(id(code), offset, (name, id(getattr(callee, "__code__", None))))
    can_disable = _report_path(path) and name in _find_called_names(id(code))
    return sys.monitoring.DISABLE if can_disable else None


def _report_path(path: CodePath) -> bool:
    """Add `path` to this thread's set if it is needed. Return whether no thread needs it."""
    if _thread_state.is_recording or path not in _verified_paths:
        _thread_state.paths.add(path)
        return False
    return not _recording_lock.locked()


@cache
def _find_called_names(code_id: int) -> frozenset[str]:
    """Return the globals and attributes that monitored code calls by name, as in `x.name()`."""
    return frozenset(
        load.argval
        for load, following in pairwise(dis.get_instructions(_monitored_code[code_id]))
        if load.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_SUPER_ATTR")
        # The lowest bit marks the load of a callee.
        and ((load.arg or 0) & 1 or following.opname == "PUSH_NULL")
    )
