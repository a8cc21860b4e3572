"""Hook specifications. Each hook returns a mapping from name to class, and only lists classes."""

from collections.abc import Mapping

import pluggy

hookspec = pluggy.HookspecMarker("tramlab")
hookimpl = pluggy.HookimplMarker("tramlab")


@hookspec
def tramlab_optimizers() -> Mapping[str, type] | None:
    """Return subclasses of `tramlab.Recipe` by name."""


@hookspec
def tramlab_schedulers() -> Mapping[str, type] | None:
    """Return subclasses of `tramlab.Scheduler` by name."""


@hookspec
def tramlab_workloads() -> Mapping[str, type] | None:
    """Return subclasses of `tramlab_missions.Workload` by name."""


@hookspec
def tramlab_proposers() -> Mapping[str, type] | None:
    """Return subclasses of `tramlab_harness.research.Proposer` by name."""
