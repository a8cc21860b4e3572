"""Detects how a torch optimizer behaves by running it on synthetic weights."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import code_paths
from .code_paths import CodePath
from .optimizer_group import OptimizerBuilder, OptimizerGroup, suspend_global_step_hooks
from .steppers import RngScope, StepConditions, split_into_shapes

_SMALL_SHAPES = [torch.Size(shape) for shape in ((4, 3), (4,), (5, 4), (5,), (1, 2))]
# Some optimizers treat a matrix specially only if both dimensions reach 128.
_LARGE_SHAPES = [torch.Size((128, 128))]
_VECTOR_SHAPE = torch.Size((128 * 128,))

_MIN_STEPS = 32
_LARGE_STEPS = 4
_MAX_PERIOD = 254
_VALUE_ACCESSORS = ("numpy", "tolist", "equal", "allclose", "__array__")
# These combine the elements of a vector, but keep its length.
_MIXING_FUNCTIONS = frozenset(
    ("normalize", "renorm", "layer_norm", "rms_norm", "softmax", "log_softmax")
    + ("cumsum", "cumprod", "sort", "argsort", "roll", "flip")
)
_OTHER_NODE_SIZE = 40  # Weights of a second node, which only the flat copy has.
_OTHER_NODE_SCALE = 1e5  # Triggers any clipping by norm.
_RELATIVE_TOLERANCE = 1e-7  # Relative to a weight's displacement.
_ABSOLUTE_TOLERANCE = 1e-13  # The rounding error of the weights themselves.


@contextmanager
def _isolate_probe() -> Iterator[None]:
    """Suppress warnings and step hooks, and preserve torch's global random state."""
    randomness = RngScope(torch.Generator().manual_seed(0))
    ignore_warnings = warnings.catch_warnings(action="ignore")
    with (
        ignore_warnings,
        randomness,
        torch.inference_mode(False),
        torch.no_grad(),
        suspend_global_step_hooks(),
    ):
        yield


@dataclass(frozen=True)
class _ProbeObjective:
    """The loss `sum(cosh(weights))`, which autograd can differentiate twice."""

    weights: Tensor

    def compute_loss_and_gradients(self) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the loss, and its gradient for each parameter."""
        return self.weights.cosh().sum(), split_into_shapes(self.weights.sinh(), _SMALL_SHAPES)

    def compute_differentiable_loss(self, parameters: Sequence[Tensor]) -> Tensor:
        """Return the loss of `parameters`, with an autograd graph."""
        return torch.cat([parameter.flatten() for parameter in parameters]).cosh().sum()


def find_step_error(build: OptimizerBuilder, second_order: bool) -> Exception | None:
    """Return the exception from calling `build` and taking one step, or None if both succeed."""
    with _isolate_probe():
        weights = torch.randn(sum(shape.numel() for shape in _SMALL_SHAPES))
        try:
            group = OptimizerGroup(
                build, weights, split_into_shapes(weights, _SMALL_SHAPES), rate=1
            )
            group.step_with_closure(_ProbeObjective(weights), second_order)
        except Exception as error:
            return error
    return None


@dataclass
class _FixedObjective:
    """A loss and a gradient that do not depend on the weights."""

    loss: float
    gradient: Tensor
    shapes: list[torch.Size]
    evaluation_count: int = 0

    def compute_loss_and_gradients(self) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the fixed loss and a copy of the gradient, and count the evaluation."""
        self.evaluation_count += 1
        return torch.tensor(self.loss), split_into_shapes(self.gradient.clone(), self.shapes)

    def compute_differentiable_loss(self, parameters: Sequence[Tensor]) -> Tensor:
        """Raise `NotImplementedError`, so that an optimizer that needs autograd fails the probe."""
        raise NotImplementedError("a flat stack has no autograd")


class _ReductionDetector(TorchFunctionMode):
    """Detects an operation that mixes a vector's elements, or converts them to Python values."""

    has_reduction = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, length = func.__name__, _count_elements(args[0] if args else None)
        if length > 1 and not name.startswith("new"):
            self.has_reduction |= 0 < _count_elements(result) < length or name in _VALUE_ACCESSORS
            self.has_reduction |= name in _MIXING_FUNCTIONS
        return result


def _count_elements(value: object) -> int:
    """Return the element count of a tensor, or of the first in a sequence, and otherwise 0."""
    if isinstance(value, list | tuple) and value:
        value = value[0]
    return value.numel() if isinstance(value, Tensor) else 0


def is_elementwise(build: OptimizerBuilder, conditions: StepConditions | None = None) -> bool:
    """Return whether the optimizer updates each weight from only that weight's gradients.

    One copy has natural shapes and is offered the loss. The other is one vector that also holds a
    second node's weights, whose gradients are huge and finally NaN. The copies must agree. The
    optimizer must also never reduce the vector, since a norm or a sum may take effect only later.

    The probe runs at least up to the step of `conditions`. If it passes, the code paths of that
    step and of all earlier ones are marked as verified.
    """
    conditions = conditions or StepConditions(_LARGE_STEPS)
    step_count = max(conditions.step_count, _LARGE_STEPS)
    with _isolate_probe():
        try:
            # Small shapes first, since an optimizer may build a square matrix from a long vector.
            return (
                _is_flat_copy_equivalent(build, _SMALL_SHAPES, step_count, covers_settings=True)
                and _is_flat_copy_equivalent(build, _LARGE_SHAPES, step_count)
                and _verify_code_paths(build, conditions)
            )
        except Exception:  # Natural shapes work for every optimizer, and report its errors.
            return False


def _is_flat_copy_equivalent(
    build: OptimizerBuilder,
    shapes: list[torch.Size],
    step_count: int,
    covers_settings: bool = False,
) -> bool:
    """Return whether the optimizer steps identically on `shapes` and on a longer flat vector.

    It must not reduce the vector, reevaluate the loss or draw random numbers. With
    `covers_settings`, `step_count` is raised past each setting that may be a step number.
    """
    size = sum(shape.numel() for shape in shapes)
    scales = 10 ** torch.empty(size + _OTHER_NODE_SIZE, dtype=torch.float64).uniform_(-5, 0)
    scales[::7] = 0  # Simulates the padding of a stack.
    scales[size:] = _OTHER_NODE_SCALE
    trend, oscillation, start = torch.randn(3, len(scales), dtype=torch.float64)
    rng_state = torch.get_rng_state()

    shaped_weights, flat_weights = start[:size].clone(), start.clone()
    shaped = OptimizerGroup(
        build, shaped_weights, split_into_shapes(shaped_weights, shapes), rate=1
    )
    flat = OptimizerGroup(build, flat_weights, [flat_weights], rate=1)
    if covers_settings:
        longest_period = _find_longest_period(shaped)
        if longest_period > _MAX_PERIOD:
            return False
        step_count = max(step_count, _MIN_STEPS, longest_period + 2)

    gradient = torch.empty_like(start)  # Reused, like `Problem.grad`.
    for step in range(1, step_count + 1):
        torch.add(trend, oscillation, alpha=2 * math.cos(step), out=gradient).mul_(scales)
        if step == step_count:
            gradient[-1] = math.nan
        objective = _FixedObjective(2 + math.cos(step), gradient[:size], shapes)
        shaped.step_with_closure(objective, second_order=False)
        with torch.inference_mode():
            with _ReductionDetector() as detector:
                flat.step_with_gradient(gradient)
            if detector.has_reduction or objective.evaluation_count > 1:
                return False
            # Most optimizers differ immediately.
            should_compare = step == step_count or step.bit_count() == 1
            if should_compare and not _have_equal_updates(
                start, shaped.get_eval_weights(), flat.get_eval_weights()
            ):
                return False
    return torch.equal(rng_state, torch.get_rng_state())


def _verify_code_paths(build: OptimizerBuilder, conditions: StepConditions) -> bool:
    """Mark the paths of a flat vector as verified, unless shapes or a closure lead to other code.

    A flat stack would never evaluate the step test in `if p.ndim > 1 and step > 100`.
    """
    with _ReductionDetector() as detector:
        flat_paths = _record_paths(build, [_VECTOR_SHAPE], conditions, has_closure=False)
    if detector.has_reduction:
        return False
    if not flat_paths:  # All of its code is torch's.
        return True
    closure_paths, list_paths, small_paths, large_paths = (
        _record_paths(build, shapes, conditions, has_closure=True)
        for shapes in ([_VECTOR_SHAPE], [_VECTOR_SHAPE] * 2, _SMALL_SHAPES, _LARGE_SHAPES)
    )
    vector_paths = flat_paths | closure_paths | list_paths
    depends_on_shapes = not (small_paths | large_paths) <= vector_paths
    if depends_on_shapes or not _get_branches(closure_paths) <= _get_branches(flat_paths):
        return False
    code_paths.mark_verified(vector_paths)
    return True


def _record_paths(
    build: OptimizerBuilder, shapes: list[torch.Size], conditions: StepConditions, has_closure: bool
) -> set[CodePath]:
    """Return the code paths of all steps up to `conditions`, on parameters with `shapes`."""
    size = sum(shape.numel() for shape in shapes)
    weights = torch.ones(size, dtype=conditions.dtype, device=conditions.device)
    objective = _FixedObjective(1.0, weights.clone(), shapes)
    group = OptimizerGroup(build, weights, split_into_shapes(weights, shapes), rate=1)
    with code_paths.record_paths() as paths:
        for step in range(1, conditions.step_count + 1):
            if step == conditions.step_count:
                group.set_rate(conditions.rate_ratio)
            if has_closure:
                group.step_with_closure(objective, second_order=False)
            else:
                group.step_with_gradient(objective.gradient.clone())
            group.get_eval_weights()
    return paths


def _get_branches(paths: set[CodePath]) -> set[tuple[int, int]]:
    """Return the locations of the branches in `paths`, without their directions."""
    return {(path.code_id, path.offset) for path in paths if isinstance(path.target, int)}


def _find_longest_period(group: OptimizerGroup) -> int:
    """Return the largest setting in `group` that may be a step at which its behaviour changes.

    A float or a nested value above `_MAX_PERIOD` is ignored, since it is usually a bound or a size.
    """
    settings = [
        setting
        for optimizer in group.optimizers
        for setting in (vars(optimizer), *optimizer.param_groups)
    ]
    values = [value for setting in settings for value in setting.values()]
    periods = [value for value in values if type(value) is int]
    periods += [int(number) for number in _iter_numbers(values) if 0 < number <= _MAX_PERIOD]
    return max(periods, default=0)


def _iter_numbers(value: object) -> Iterator[float]:
    """Yield the Python and NumPy numbers in `value`, which may be a nested collection."""
    if isinstance(value, Real):
        yield float(value)
    elif isinstance(value, list | tuple | set | frozenset | dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _iter_numbers(item)


def _have_equal_updates(start: Tensor, shaped: Tensor, flat: Tensor) -> bool:
    """Return whether `shaped` is finite, and moved from `start` as its copy in `flat` did."""
    shared = slice(len(shaped))
    if not shaped.isfinite().all():
        return False
    return torch.allclose(
        shaped - start[shared],
        flat[shared] - start[shared],
        _RELATIVE_TOLERANCE,
        _ABSOLUTE_TOLERANCE,
    )
