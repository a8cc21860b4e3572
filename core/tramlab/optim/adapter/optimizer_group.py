"""Runs torch optimizers on views of the flat weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

type BuiltOptimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer]
type OptimizerBuilder = Callable[[list[Tensor]], BuiltOptimizers]

_MIN_RATE = 1e-30  # Rates are updated by ratios, which cannot recover from zero.


class BatchObjective(Protocol):
    """The loss of one batch, with explicit gradients or with an autograd graph."""

    def compute_loss_and_gradients(self) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the loss at the current weights, and a new gradient for each parameter."""

    def compute_differentiable_loss(self, parameters: Sequence[Tensor]) -> Tensor:
        """Return the loss as a function of `parameters`, for autograd."""


class OptimizerGroup:
    """The optimizers that `build` creates for `views`, which together cover `weights`."""

    def __init__(
        self, build: OptimizerBuilder, weights: Tensor, views: list[Tensor], rate: float
    ) -> None:
        self._weights = weights
        self._views = views
        self._rate = max(rate, _MIN_RATE)
        self._parameters: list[Tensor] = [torch.nn.Parameter(view) for view in views]
        optimizers = build(self._parameters)
        self.optimizers: list[Any] = (
            list(optimizers) if isinstance(optimizers, Sequence) else [optimizers]
        )
        self._unwrapped_steps = [_unwrap_step(optimizer) for optimizer in self.optimizers]
        # Schedule-free methods have different weights in train and eval mode.
        self._modal_optimizers = [
            optimizer
            for optimizer in _list_with_bases(self.optimizers)
            if hasattr(optimizer, "train") and hasattr(optimizer, "eval")
        ]
        for optimizer in self._modal_optimizers:
            optimizer.train()

    @property
    def _steps(self) -> list[Callable[..., object]]:
        """Each optimizer's `step`, with torch's wrappers only while global hooks need them."""
        if has_global_step_hooks():
            return [optimizer.step for optimizer in self.optimizers]
        return self._unwrapped_steps

    @property
    def has_eval_weights(self) -> bool:
        """Whether the evaluation weights differ from the training weights."""
        return bool(self._modal_optimizers)

    def set_rate(self, rate: float) -> None:
        """Scale every parameter group's rate by the ratio of `rate` to the previous one."""
        rate = max(rate, _MIN_RATE)
        if rate == self._rate:
            return
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                if group.get("lr"):
                    group["lr"] *= rate / self._rate
        self._rate = rate

    def step_with_gradient(self, gradient: Tensor) -> None:
        """Update the only parameter from `gradient`, without a closure."""
        self._parameters[0].grad = gradient
        for step in self._steps:
            step()
        self._sync_weights()

    def step_with_closure(
        self,
        objective: BatchObjective,
        second_order: bool,
        arguments: Mapping[str, Any] = frozendict(),
    ) -> None:
        """Perform one update that may evaluate `objective` repeatedly.

        `arguments` go to the first optimizer's `step`. `second_order` gives gradients a graph.
        """
        primary = self.optimizers[0]
        if hasattr(primary, "fused_backward"):  # LOMO updates during the backward pass.
            with torch.enable_grad():
                loss = objective.compute_differentiable_loss(self._parameters)
                primary.fused_backward(loss, primary.param_groups[0]["lr"])
            return
        # Some optimizers never call the closure, so the gradient is computed first. The others
        # reuse that evaluation on their first call.
        pending_losses = [self._evaluate_objective(objective, second_order)]
        evaluated_weights = self._weights.clone()

        def closure() -> Tensor:
            """Return the loss at the current parameters, reusing the first evaluation if valid."""
            self._sync_weights()
            has_gradient = self._parameters[0].grad is not None
            if pending_losses and has_gradient and torch.equal(evaluated_weights, self._weights):
                return pending_losses.pop()
            pending_losses.clear()
            return self._evaluate_objective(objective, second_order)

        first, *others = self._steps
        first(closure, **arguments)
        for step in others:
            step()
        self._sync_weights()

    def _evaluate_objective(self, objective: BatchObjective, second_order: bool) -> Tensor:
        """Set each parameter's `.grad` from `objective`, and return the loss."""
        gradients: Sequence[Tensor]
        if second_order:
            with torch.enable_grad():
                loss = objective.compute_differentiable_loss(self._parameters)
                gradients = torch.autograd.grad(loss, self._parameters, create_graph=True)
        else:
            with torch.no_grad():
                loss, gradients = objective.compute_loss_and_gradients()
        for parameter, gradient in zip(self._parameters, gradients):
            parameter.grad = gradient
        return loss

    def _sync_weights(self) -> None:
        """Copy parameters back to the flat weights if an optimizer has rebound their `.data`."""
        for parameter, view in zip(self._parameters, self._views):
            if parameter.data_ptr() != view.data_ptr():
                view.copy_(parameter.detach())
                parameter.data = view

    def get_eval_weights(self) -> Tensor:
        """Return the evaluation weights, leaving the training weights unchanged."""
        if not self._modal_optimizers:
            return self._weights
        train_weights = self._weights.clone()
        for optimizer in reversed(self._modal_optimizers):
            optimizer.eval()
        self._sync_weights()
        eval_weights = self._weights.clone()
        for optimizer in self._modal_optimizers:
            optimizer.train()
        self._sync_weights()
        # The round trip adds rounding errors, which must not affect later steps.
        self._weights.copy_(train_weights)
        return eval_weights


def has_global_step_hooks() -> bool:
    """Return whether a step hook is registered for all torch optimizers."""
    return bool(_global_optimizer_pre_hooks or _global_optimizer_post_hooks)


@contextmanager
def suspend_global_step_hooks() -> Iterator[None]:
    """Unregister torch's global step hooks within the context."""
    registries: tuple[dict[int, Any], ...] = (
        _global_optimizer_pre_hooks,
        _global_optimizer_post_hooks,
    )
    saved_hooks = [hooks.copy() for hooks in registries]
    for hooks in registries:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, saved in zip(registries, saved_hooks):
            hooks.update(saved)


def _list_with_bases(optimizers: list[Any]) -> list[Any]:
    """Return `optimizers` and those that they wrap, once each, with a base before its wrapper."""
    visited_ids, ordered = set(), []

    def visit(value: Any) -> None:
        if isinstance(value, list | tuple):
            for item in value:
                visit(item)
        is_optimizer = hasattr(value, "param_groups") and not isinstance(value, type)
        if is_optimizer and id(value) not in visited_ids:
            visited_ids.add(id(value))
            visit(list(getattr(value, "__dict__", {}).values()))
            ordered.append(value)

    visit(optimizers)
    return ordered


def _unwrap_step(optimizer: Any) -> Callable[..., object]:
    """Return `optimizer.step` without torch's profiler, compiler and hook wrappers.

    An optimizer that has hooks keeps the wrappers.
    """
    step = optimizer.step
    hooks = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
    if not isinstance(step, MethodType) or any(getattr(optimizer, name, None) for name in hooks):
        return step
    function: Any = step.__func__
    while hasattr(function, "__wrapped__") and _is_torch_wrapper(function):
        function = function.__wrapped__
    return MethodType(function, step.__self__)


def _is_torch_wrapper(function: Any) -> bool:
    """Return whether `function` is defined in the module of `torch.optim.Optimizer`."""
    return getattr(function, "__globals__", {}).get("__name__") == torch.optim.Optimizer.__module__
