"""The base class that runs a `torch.optim.Optimizer` as a recipe."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from torch import Tensor

from ...data.batches import Batch
from ..problem import Problem
from ..recipes import MinibatchOptimizer, Optimizer, Stepper
from . import probe
from .optimizer_group import BuiltOptimizers, OptimizerBuilder, has_global_step_hooks
from .steppers import FlatStepper, ShapedStepper

_PROBE_CACHE: deque[tuple[object, Any]] = deque(maxlen=64)


class FitSize(NamedTuple):
    """The size of a stage, which some optimizers require at construction."""

    row_count: int
    step_count: int  # If the stage runs all its epochs.


PROBE_FIT_SIZE = FitSize(row_count=100, step_count=30)


@dataclass(frozen=True, kw_only=True)
class TorchOptimizer(MinibatchOptimizer):
    """The base of recipes that wrap a torch optimizer. Subclass it and implement `build`.

    If a probe finds that the optimizer is elementwise, it gets a whole stack of nodes as one flat
    parameter. Otherwise, or with `fuse=False`, it gets one node's parameters in their natural
    shapes.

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
    lr
        The base learning rate, which `build` passes to the optimizer.
    batch_size
        The maximum number of rows per minibatch.
    schedule
        The scheduler, which multiplies the rate of every parameter group.
    average
        Return a running mean of the weights over about this final fraction of the steps. 0 disables
        it.
    fuse
        Whether similar nodes run as one stack. "auto" stacks as many as fit the cache.
    second_order
        Whether the optimizer differentiates `.grad`, and so needs its autograd graph.
    """

    second_order: bool = False

    def build(self, parameters: list[Tensor]) -> BuiltOptimizers:
        """Create the torch optimizer. The probe also calls this, with synthetic parameters.

        Parameters
        ----------
        parameters
            One node's matrices and biases, or a whole stack as one flat parameter.

        Returns
        -------
        One torch optimizer, or several that partition `parameters`.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method build(self, parameters)")

    def step_arguments(self, problem: Problem, batch: Batch, step: int) -> dict[str, Any]:
        """Return additional keywords for the optimizer's `step`. Overriding this disables fusion.

        Parameters
        ----------
        problem
            The problem that is being optimized.
        batch
            The current minibatch.
        step
            The number of completed updates in this stage.

        Returns
        -------
        The keyword arguments. By default, none.
        """
        return {}

    @staticmethod
    def matrices_and_rest(parameters: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Separate the matrices from other parameters, for optimizers such as Muon.

        Parameters
        ----------
        parameters
            The parameters that `build` received.

        Returns
        -------
        The matrices, and the rest. A single row or column has only one direction, and so belongs to
        the rest.
        """
        matrices: list[Tensor] = []
        rest: list[Tensor] = []
        for parameter in parameters:
            (matrices if parameter.ndim == 2 and min(parameter.shape) > 1 else rest).append(
                parameter
            )
        return matrices, rest

    @cached_property
    def fusable(self) -> bool:  # type: ignore[override]
        """Whether the optimizer is elementwise, and so runs on flat stacks."""
        cls = type(self)
        is_customized = (
            cls.step_arguments is not TorchOptimizer.step_arguments
            or cls.start is not TorchOptimizer.start
        )
        if is_customized or self.fuse is False or self._is_second_order:
            return False
        return self._run_cached_probe(
            "flat", lambda: probe.is_elementwise(self._make_builder(PROBE_FIT_SIZE))
        )

    @property
    def needs_autograd(self) -> bool:  # type: ignore[override]
        """False for flat stacks, which run in inference mode."""
        return not self.fusable

    @property
    def _is_second_order(self) -> bool:
        """Whether the optimizer differentiates `.grad`."""
        return self.second_order

    def _run_cached_probe[T](self, probe_name: str, run_probe: Callable[[], T]) -> T:
        """Return `run_probe()`, cached by `probe_name` and all settings except `epochs`."""
        settings = [getattr(self, field.name) for field in fields(self) if field.name != "epochs"]
        key = (probe_name, type(self), settings)
        for cached_key, result in list(_PROBE_CACHE):
            if cached_key == key:
                return result
        result = run_probe()
        _PROBE_CACHE.append((key, result))
        return result

    def _make_builder(self, fit_size: FitSize) -> OptimizerBuilder:
        """Return `build`, wrapped to reject an empty result. Subclasses use `fit_size`."""

        def build_checked(parameters: list[Tensor]) -> BuiltOptimizers:
            optimizers = self.build(parameters)
            if not optimizers:
                name = type(self).__name__
                raise TypeError(f"{name}.build must return the optimizer, got {optimizers!r}")
            return optimizers

        return build_checked

    def _make_stepper(self, problem: Problem, build: OptimizerBuilder) -> Stepper:
        """Return a flat stepper for `problem` if the optimizer is fusable, or else a shaped one."""
        if self.fusable:
            has_per_node_rates = self.schedule is not None and self.schedule.is_per_node
            verify = partial(probe.is_elementwise, build)
            return FlatStepper(problem, build, has_per_node_rates, verify)
        return ShapedStepper(problem, build, self._is_second_order, self.step_arguments)

    def start(self, problem: Problem) -> Stepper:
        """Build the torch optimizer for one stage.

        Parameters
        ----------
        problem
            The problem to optimize.

        Returns
        -------
        The stepper that runs the optimizer.
        """
        row_count = problem.train.rows
        return self._make_stepper(
            problem, self._make_builder(FitSize(row_count, self.planned_steps(row_count)))
        )


def disable_fusion_if_hooked(plans: list[tuple[Optimizer, ...]]) -> list[tuple[Optimizer, ...]]:
    """Return `plans`, with `fuse=False` on each torch optimizer if torch has global step hooks.

    A hook may use the norms or shapes of the parameters.
    """
    if not has_global_step_hooks():
        return plans
    return [
        tuple(
            replace(stage, fuse=False) if isinstance(stage, TorchOptimizer) else stage
            for stage in stages
        )
        for stages in plans
    ]
