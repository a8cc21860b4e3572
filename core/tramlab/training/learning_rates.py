"""Applies a scheduler to the learning rates of a problem."""

import math

import torch

from ..optim.problem import Problem
from ..optim.recipes import MinibatchOptimizer, Progress, Scheduler

_CONSTANT_SCHEDULE = Scheduler()


class LearningRates:
    """Keeps `problem.learning_rate` at `lr * factor * scale`. Each `Progress` holds its scale."""

    def __init__(self, optimizer: MinibatchOptimizer, problem: Problem) -> None:
        steps = optimizer.planned_steps(problem.train.rows)
        schedule = optimizer.schedule or _CONSTANT_SCHEDULE
        self.scheduler = schedule.started(optimizer.lr, optimizer.epochs, steps)
        self._lr = optimizer.lr
        self._problem = problem
        self._factor = 1.0
        self._scaled_rates = problem.learning_rate.fill_(self._lr).clone()  # (node_count, 1)

    def get_rate(self, progress: Progress) -> float:
        """Return the current learning rate of the node with `progress`."""
        return self._lr * self._factor * progress.scale

    def update_factor(self, fraction: float) -> None:
        """Update the factor of all nodes before a step, at `fraction` of the stage."""
        factor = self.scheduler.factor(fraction)
        if factor != self._factor:
            self._factor = self._validate_multiplier(factor, "factor")
            self._write_rates()

    def update_scale(self, node_index: int, progress: Progress) -> None:
        """Update the scale of the node at `node_index` after an epoch."""
        scale = self.scheduler.adapt(progress)
        if scale != progress.scale:
            progress.scale = self._validate_multiplier(scale, "adapt")
            self._scaled_rates[node_index] = self._lr * scale
            self._write_rates()

    def keep_nodes(self, node_indices: list[int]) -> None:
        """Shrink the state to `node_indices`."""
        self._scaled_rates = self._scaled_rates[node_indices]

    def _write_rates(self) -> None:
        """Write the current rates to `problem.learning_rate`."""
        torch.mul(self._scaled_rates, self._factor, out=self._problem.learning_rate)

    def _validate_multiplier(self, value: float | None, method_name: str) -> float:
        """Return `value`, from the scheduler's `method_name`, if it is finite and 0 or more."""
        if value is None or not 0 <= value < math.inf:
            name = type(self.scheduler).__name__
            raise TypeError(f"{name}.{method_name} must return a number, 0 or more, got {value!r}.")
        return value
