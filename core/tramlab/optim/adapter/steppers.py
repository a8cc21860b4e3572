"""Steppers for torch optimizers: on one node's natural shapes, or on a whole flat stack."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...data.batches import Batch
from ...errors import TramlabError
from ...results import Status
from ..problem import Problem
from ..recipes import Stepper
from . import code_paths
from .optimizer_group import OptimizerBuilder, OptimizerGroup

type StepArguments = Callable[[Problem, Batch, int], dict[str, Any]]


class FusionError(TramlabError):
    """Raised when an optimizer on a flat stack reaches code that is not known to be elementwise."""


class StepConditions(NamedTuple):
    """The properties of a step that may select the code that an optimizer executes."""

    step_count: int  # Including this step.
    rate_ratio: float = 1.0  # The learning rate, divided by the initial one.
    dtype: torch.dtype = torch.float32
    device: torch.device = torch.device("cpu")


class RngScope:
    """A reusable context in which torch's global generator continues the stream of `generator`."""

    def __init__(self, generator: torch.Generator) -> None:
        self._saved_state = generator.get_state()

    def _swap_state(self, *_: object) -> None:
        """Exchange the global random state with the saved one."""
        current = torch.get_rng_state()
        torch.set_rng_state(self._saved_state)
        self._saved_state = current

    __enter__ = __exit__ = _swap_state


def split_into_shapes(flat: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    """Return consecutive views of the vector `flat` with the given `shapes`."""
    parts = flat.split_with_sizes([shape.numel() for shape in shapes])
    return [part if len(shape) == 1 else part.view(shape) for part, shape in zip(parts, shapes)]


@dataclass(frozen=True)
class _ProblemObjective:
    """The loss of a single-node `problem` on `batch`, for parameters with `shapes`."""

    problem: Problem
    batch: Batch
    shapes: list[torch.Size]

    def compute_loss_and_gradients(self) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the loss on the batch, and a copy of each parameter's gradient."""
        losses, gradient = self.problem.loss_and_gradient(self.batch)
        # The problem reuses its buffer, and an optimizer may retain a gradient without copying it.
        return losses[0], split_into_shapes(gradient[0].clone(), self.shapes)

    def compute_differentiable_loss(self, parameters: Sequence[Tensor]) -> Tensor:
        """Return the loss of `parameters` on the batch, with an autograd graph."""
        flat = torch.cat([parameter.flatten() for parameter in parameters])
        return self.problem.differentiable_loss(flat[None], self.batch)[0]


class ShapedStepper(Stepper):
    """Runs any torch optimizer on one node's matrices and vectors."""

    def __init__(
        self,
        problem: Problem,
        build: OptimizerBuilder,
        second_order: bool,
        arguments: StepArguments,
    ) -> None:
        super().__init__(problem)
        self._second_order = second_order
        self._arguments = arguments
        self._step_count = 0
        views = list(problem.parameters.values())
        self._shapes = [view.shape for view in views]
        self._rng_scope = RngScope(problem.generator)
        with self._rng_scope:
            self._group = OptimizerGroup(
                build, problem.weights, views, problem.learning_rate.item()
            )

    def step(self, batch: Batch) -> Status:
        """Update the weights on `batch`. A failed decomposition or an overflow is DIVERGED."""
        self._group.set_rate(self.problem.learning_rate.item())
        arguments = self._arguments(self.problem, batch, self._step_count)
        objective = _ProblemObjective(self.problem, batch, self._shapes)
        try:
            with self._rng_scope:
                self._group.step_with_closure(objective, self._second_order, arguments)
        except torch.linalg.LinAlgError, OverflowError:  # The optimizer's state is not finite.
            return Status.DIVERGED
        self._step_count += 1
        return Status.RUNNING

    def result(self) -> Tensor:
        """Return the optimizer's evaluation weights."""
        return self._group.get_eval_weights()


class FlatStepper(Stepper):
    """Runs an elementwise torch optimizer on a whole stack, as one flat parameter.

    With per-node rates, each node has its own optimizer. An optimizer's state cannot be shrunk from
    outside, so a node that leaves the stack keeps its row here, which is no longer read.

    If the optimizer executes code that no probe has verified, `verify` probes it up to that step.
    `FusionError` is raised unless that probe passes and executes the same code.
    """

    def __init__(
        self,
        problem: Problem,
        build: OptimizerBuilder,
        has_per_node_rates: bool,
        verify: Callable[[StepConditions], bool],
    ) -> None:
        super().__init__(problem)
        self._verify = verify
        self._step_count = 0
        self._weights, self._gradient = problem.weights, problem.grad
        # The remaining nodes' rows, once a node has left.
        self._active_indices: Tensor | None = None
        self._has_per_node_rates = has_per_node_rates
        group_count = len(self._weights) if has_per_node_rates else 1
        self._initial_rate = problem.learning_rate[0].item()
        self._groups = [
            OptimizerGroup(build, part, [part], self._initial_rate)
            for part in self._weights.view(group_count, -1)
        ]
        self._active_groups = list(zip(self._groups, self._gradient.view(group_count, -1)))

    def step(self, batch: Batch) -> Status:
        """Compute the gradient of all nodes on `batch`, and step every active optimizer."""
        problem = self.problem
        gradient = problem.gradient(batch)
        if self._active_indices is not None:
            self._gradient.zero_().index_copy_(0, self._active_indices, gradient)
        self._step_count += 1
        new_paths = code_paths.get_unverified_paths()
        new_paths.clear()
        for (group, group_gradient), (rate,) in zip(
            self._active_groups, problem.learning_rate.tolist()
        ):
            group.set_rate(rate)
            group.step_with_gradient(group_gradient)
            if new_paths:
                self._verify_paths(new_paths, rate)
        if self._active_indices is not None:
            torch.index_select(self._weights, 0, self._active_indices, out=problem.weights)
        return Status.RUNNING

    def _verify_paths(self, new_paths: set[code_paths.CodePath], rate: float) -> None:
        """Probe the `new_paths` of the latest step at `rate`, and clear them or raise."""
        paths, weights = new_paths.copy(), self._weights
        conditions = StepConditions(
            self._step_count, rate / self._initial_rate, weights.dtype, weights.device
        )
        if not (self._verify(conditions) and code_paths.are_verified(paths)):
            raise FusionError(
                f"At step {self._step_count}, the optimizer of {self.problem.nodes[0].name!r} ran "
                "code that may not be elementwise, on a fused stack. Pass fuse=False."
            )
        new_paths.clear()

    def keep(self, nodes: Tensor) -> None:
        """Restrict further updates to `nodes`, which index the current stack."""
        self._active_indices = (
            nodes if self._active_indices is None else self._active_indices[nodes]
        )
        if self._has_per_node_rates:
            self._active_groups = [self._active_groups[index] for index in nodes.tolist()]

    def result(self) -> Tensor:
        """Return the evaluation weights of the remaining nodes."""
        if not self._groups[0].has_eval_weights:
            return self.problem.weights
        new_paths = code_paths.get_unverified_paths()
        new_paths.clear()
        with torch.inference_mode():  # The optimizers' state was created in this mode.
            parts = [group.get_eval_weights() for group in self._groups]
        if new_paths:
            self._verify_paths(new_paths, self.problem.learning_rate[0].item())
        weights = torch.cat(parts).view_as(self._weights)
        return weights if self._active_indices is None else weights[self._active_indices]
