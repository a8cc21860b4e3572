"""The base classes of plugins: recipes, their steppers, and schedulers."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import torch
from annotated_types import Ge, Gt, Le, Lt
from torch import Tensor

from ..data.batches import Batch
from ..registry.settings import Settings
from ..registry.spaces import Choice, LogUniform
from ..results import Status
from .problem import NodeInfo, Problem

type Count = Annotated[int, Gt(0)]


class Stepper:
    """The state of one optimizer on one problem. Subclass it and implement `step`.

    Parameters
    ----------
    problem
        The problem to optimize, available as `self.problem`.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def step(self, batch: Batch) -> Status:
        """Perform one in-place update of `problem.weights`.

        Parameters
        ----------
        batch
            The minibatch, or all training rows for a full-batch optimizer.

        Returns
        -------
        RUNNING to continue, or CONVERGED, STALLED, DIVERGED or NO_FINITE_OPTIMUM.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method step(self, batch)")

    def result(self) -> Tensor:
        """Return the weights that the fit would end with now. This must not affect later steps.

        Returns
        -------
        The weights, of shape (node_count, size). By default, `problem.weights`.
        """
        return self.problem.weights

    def keep(self, nodes: Tensor) -> None:
        """Shrink the state after nodes have left the stack. Required for a fusable optimizer.

        Parameters
        ----------
        nodes
            The indices of the remaining nodes in the previous stack, of shape (node_count,).
        """
        raise NotImplementedError(
            f"{type(self).__name__} needs a method keep(self, nodes), or fusable = False"
        )


@dataclass
class Progress:
    """One node's training state after an epoch.

    Attributes
    ----------
    epoch
        The number of completed epochs in this stage.
    fraction
        The completed fraction of the stage's epochs.
    nll
        The mean NLL on the validation rows, or on the training rows if there are none.
    stale
        The number of epochs since the last improvement greater than `min_delta`.
    scale
        The last value that `Scheduler.adapt` returned.
    """

    epoch: int = 0
    fraction: float = 0.0
    nll: float = math.inf
    stale: int = 0
    scale: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Scheduler(Settings):
    """The base of learning rate schedules. A node's learning rate is `lr * factor * scale`."""

    family: ClassVar[str] = "schedulers"

    @property
    def is_per_node(self) -> bool:
        """Whether the nodes of a stack can have different learning rates."""
        return type(self).adapt is not Scheduler.adapt

    def started(self, lr: float, epochs: int, steps: int) -> Scheduler:
        """Return the scheduler for one stack, when its stage starts.

        Parameters
        ----------
        lr
            The base learning rate.
        epochs
            The maximum number of epochs.
        steps
            The maximum number of updates.

        Returns
        -------
        This object, or a new one if the scheduler keeps state.
        """
        return self

    def factor(self, fraction: float) -> float:
        """Return the learning rate factor for all nodes. Called before each update.

        Parameters
        ----------
        fraction
            The completed fraction of the stage's updates.

        Returns
        -------
        A finite factor, 0 or more.
        """
        return 1.0

    def adapt(self, progress: Progress) -> float:
        """Return one node's new learning rate scale. Called after each epoch.

        Parameters
        ----------
        progress
            The node's state, with its current `scale`.

        Returns
        -------
        A finite scale, 0 or more.
        """
        return progress.scale

    def allows_freezing(self, progress: Progress) -> bool:
        """Decide whether `freeze_patience` may stop a node. Called after an epoch.

        Parameters
        ----------
        progress
            The node's state.

        Returns
        -------
        Whether the node may be frozen now.
        """
        return True


@dataclass(frozen=True, kw_only=True)
class Recipe(Settings):
    """The base of everything that can fit a node: optimizers, and combinators of recipes."""

    family: ClassVar[str] = "optimizers"

    def plan(self, node: NodeInfo) -> tuple[Optimizer, ...]:
        """Choose the stages for one node.

        Parameters
        ----------
        node
            The node's properties.

        Returns
        -------
        The optimizers to run, in order.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method plan(self, node)")


@dataclass(frozen=True, kw_only=True)
class Optimizer(Recipe):
    """A single-stage, full-batch recipe. Each step uses all training rows, and is one epoch.

    Subclass it and implement `start`. A subclass can also set these class variables: `dtype`;
    `fusable`, if its stepper supports a stack of independent nodes; `needs_autograd = False`, to
    step in the faster inference mode; and `exact`, to warn if it misses a classical node's optimum.

    Attributes
    ----------
    epochs
        The maximum number of epochs.
    freeze_patience
        Stop a node after this many epochs without improvement. None disables it.
    min_delta
        The decrease of the NLL that an improvement must exceed.
    restore_best
        Whether to return the weights of each node's best epoch.
    holdout
        The fraction of the training rows to validate on, if the fit has no `val`.
    min_gain
        With `restore_best`, the decrease of the NLL that an epoch needs to replace the result of
        the previous stage.
    refit
        Whether a node that ends with this stage and a holdout is fitted again on all rows. All its
        stages repeat, and this one runs for the number of epochs that the holdout selected.
    """

    dtype: ClassVar[torch.dtype] = torch.float32
    fusable: ClassVar[bool] = False
    needs_autograd: ClassVar[bool] = True
    exact: ClassVar[bool] = False

    epochs: Count = 500
    freeze_patience: Count | None = None
    min_delta: Annotated[float, Ge(0)] = 1e-4
    restore_best: bool = False
    holdout: Annotated[float, Ge(0), Lt(1)] = 0.0
    min_gain: Annotated[float, Ge(0)] = 0.0
    refit: bool = False

    def plan(self, node: NodeInfo) -> tuple[Optimizer, ...]:
        """Return this optimizer as the only stage.

        Parameters
        ----------
        node
            The node's properties, which are ignored.

        Returns
        -------
        A tuple of this optimizer.
        """
        return (self,)

    def unsupported(self, node: NodeInfo) -> str | None:
        """Check whether this optimizer can fit a node.

        Parameters
        ----------
        node
            The node's properties.

        Returns
        -------
        The reason why it cannot, or None if it can.
        """
        return None

    def start(self, problem: Problem) -> Stepper:
        """Create the optimizer's state for one stage.

        Parameters
        ----------
        problem
            The problem to optimize.

        Returns
        -------
        The stepper that updates `problem.weights`.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method start(self, problem)")


@dataclass(frozen=True, kw_only=True)
class MinibatchOptimizer(Optimizer):
    """An optimizer with a learning rate, which steps on minibatches reshuffled each epoch.

    Attributes
    ----------
    epochs
        The maximum number of passes over the training rows.
    freeze_patience
        Stop a node after this many epochs without improvement. None disables it.
    min_delta
        The decrease of the NLL that an improvement must exceed.
    restore_best
        Whether to return the weights of each node's best epoch.
    holdout
        The fraction of the training rows to validate on, if the fit has no `val`.
    min_gain
        With `restore_best`, the decrease of the NLL that an epoch needs to replace the result of
        the previous stage.
    refit
        Whether a node that ends with this stage and a holdout is fitted again on all rows. All its
        stages repeat, and this one runs for the number of epochs that the holdout selected.
    lr
        The base learning rate.
    batch_size
        The maximum number of rows per minibatch.
    schedule
        The learning rate scheduler. None keeps the rate constant.
    average
        Return a running mean of the weights over about this final fraction of the steps. 0 disables
        it.
    fuse
        Whether similar nodes run as one stack. "auto" stacks as many as fit the cache.
    """

    epochs: Annotated[Count, LogUniform(10, 500)] = 500
    freeze_patience: Annotated[Count | None, Choice(None, 5, 15, 50)] = None
    lr: Annotated[float, Gt(0), LogUniform(1e-3, 0.3)] = 1e-2
    batch_size: Annotated[Count, Choice(128, 256, 512, 1024, 2048)] = 512
    schedule: Annotated[Scheduler | None, Choice(None, "plateau", "cosine", "onecycle")] = None
    average: Annotated[float, Ge(0), Le(1), Choice(0.0, 0.1, 0.3)] = 0.0
    fuse: bool | Literal["auto"] = "auto"

    def planned_steps(self, rows: int) -> int:
        """Count the updates of a stage that runs all its epochs.

        Parameters
        ----------
        rows
            The number of training rows.

        Returns
        -------
        `epochs` times the number of minibatches per epoch.
        """
        return self.epochs * -(-rows // self.batch_size)
