"""Wraps a torch learning rate scheduler, for use with any minibatch recipe."""

import math
import warnings
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import torch
from torch.optim import lr_scheduler

from ...errors import TramlabError, suggest_name
from ...registry.notation import CallExpression
from ...registry.settings import ADAPTERS
from ..recipes import Progress, Scheduler
from .construction import get_signature_parameters

# As in torch's documentation.
_PER_UPDATE_SCHEDULERS = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)
_STEP_COUNT_ARGUMENTS = ("T_max", "total_steps")  # These default to the length of the stage.


@dataclass(frozen=True, kw_only=True)
class ImportedScheduler(Scheduler):
    """A torch scheduler, such as `torch.optim.lr_scheduler.StepLR(step_size=30)`."""

    scheduler: type
    target: str  # The name in the text form.
    options: dict[str, Any] = field(default_factory=dict)  # Keywords for the scheduler.
    per: Literal["epoch", "update"] | None = None  # When the scheduler steps.

    @classmethod
    def from_call(cls, scheduler: Any, call: CallExpression) -> Self | None:
        """Return the schedule for `call`, or None if `scheduler` is not a torch scheduler class.

        The keywords are validated by constructing the scheduler once.
        """
        if not (isinstance(scheduler, type) and issubclass(scheduler, lr_scheduler.LRScheduler)):
            return None
        options = dict(call.keywords)
        per = options.pop("per", None)
        accepted = list(get_signature_parameters(scheduler))[1:]
        if call.positional:
            raise TramlabError(f"{call.name} takes its settings by name: {', '.join(accepted)}.")
        if unknown := [key for key in options if key not in accepted]:
            suggestion = suggest_name(unknown[0], [*accepted, "per"])
            raise TramlabError(f"{call.name} has no setting {unknown[0]!r}. {suggestion}")
        if options.get("cycle_momentum"):
            raise TramlabError(f"{call.name} can set only the rate. Leave out cycle_momentum.")
        schedule = cls(scheduler=scheduler, target=call.name, options=options, per=per)
        schedule.make_handle(lr=1.0, step_count=100)
        return schedule

    def to_call(self) -> CallExpression:
        """Return the call of `target` with the options, and `per` if it is set."""
        return CallExpression(
            self.target, keywords=self.options | ({"per": self.per} if self.per else {})
        )

    @property
    def is_per_node(self) -> bool:
        return issubclass(self.scheduler, lr_scheduler.ReduceLROnPlateau)

    def started(self, lr: float, epochs: int, steps: int) -> Scheduler:
        """Return a stateful scheduler for a stage with `epochs` epochs and `steps` updates."""
        if self.is_per_node:
            return _MetricScheduler(source=self, lr=lr)
        per = self.per or (
            "update" if issubclass(self.scheduler, _PER_UPDATE_SCHEDULERS) else "epoch"
        )
        step_count = steps if per == "update" else epochs
        return _StepCountScheduler(handle=self.make_handle(lr, step_count), step_count=step_count)

    def make_handle(self, lr: float, step_count: int) -> _SchedulerHandle:
        """Construct the torch scheduler for the base rate `lr` and `step_count` scheduler steps."""
        accepted = get_signature_parameters(self.scheduler)
        defaults = dict.fromkeys(_STEP_COUNT_ARGUMENTS, step_count) | {
            "max_lr": lr,
            "cycle_momentum": False,
        }
        if "steps_per_epoch" in self.options:  # With `epochs`, it replaces `total_steps`.
            del defaults["total_steps"]
        arguments = {name: value for name, value in defaults.items() if name in accepted}
        try:
            return _SchedulerHandle(self, arguments | self.options, lr)
        except Exception as error:
            message = f"{self.target} rejected the settings {self.options!r}: {error}"
            raise TramlabError(message) from error


class _SchedulerHandle:
    """A torch scheduler on a dummy optimizer, from which the learning rate is read."""

    def __init__(self, source: ImportedScheduler, arguments: dict[str, Any], lr: float) -> None:
        self.step_count = 0
        self._source = source
        self._lr = lr
        self._optimizer = torch.optim.SGD([torch.zeros(1)], lr=lr)
        self._scheduler = source.scheduler(self._optimizer, **arguments)

    @property
    def factor(self) -> float:
        """The current learning rate divided by the base rate."""
        return self._optimizer.param_groups[0]["lr"] / self._lr

    def step(self, *metric: float) -> None:
        """Step the scheduler once, with `metric` if it monitors one, or raise `TramlabError`."""
        self.step_count += 1
        try:
            if self.step_count > 1:
                self._scheduler.step(*metric)
            else:  # torch warns that the optimizer has not stepped.
                with warnings.catch_warnings(action="ignore"):
                    self._scheduler.step(*metric)
        except Exception as error:
            raise self._make_error(f"raised {type(error).__name__}: {error}") from error
        if not 0 <= self.factor < math.inf:
            raise self._make_error(f"set lr={self.factor * self._lr:.3g}")

    def _make_error(self, cause: str) -> TramlabError:
        """Return the error for a step that gave no valid rate because of `cause`."""
        remedy = "Change its settings to cover every step of the fit, or lower epochs."
        if "total_steps" in get_signature_parameters(self._source.scheduler):
            remedy += " By default, total_steps is the number of steps of the fit."
        return TramlabError(
            f"schedule={self._source} has no valid learning rate after {self.step_count} steps: "
            f"it {cause.rstrip('.')}. {remedy}"
        )


@dataclass(frozen=True, kw_only=True)
class _StepCountScheduler(Scheduler):
    """Steps one torch scheduler for all nodes, as the stage progresses."""

    handle: _SchedulerHandle
    step_count: int

    def factor(self, fraction: float) -> float:
        """Step the scheduler up to `fraction` of the stage, and return its factor."""
        # The margin offsets rounding in `fraction`.
        target_count = int(fraction * self.step_count + 1e-9)
        while self.handle.step_count < target_count:
            self.handle.step()
        return self.handle.factor


@dataclass(frozen=True, kw_only=True)
class _MetricScheduler(Scheduler):
    """Steps a separate torch scheduler for each node, with that node's NLL after each epoch."""

    source: ImportedScheduler
    lr: float
    handles: dict[int, _SchedulerHandle] = field(default_factory=dict)  # By `id(progress)`.

    def adapt(self, progress: Progress) -> float:
        """Step the node's scheduler with `progress.nll`, and return its factor."""
        if id(progress) not in self.handles:
            self.handles[id(progress)] = self.source.make_handle(self.lr, step_count=1)
        handle = self.handles[id(progress)]
        handle.step(progress.nll)
        return handle.factor


ADAPTERS["schedulers"] = ImportedScheduler.from_call
