"""Wraps a torch optimizer class, or a function that returns an optimizer, as a recipe."""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any, NamedTuple, Self

import torch
from annotated_types import Gt
from torch import Tensor

from ...data.batches import Batch
from ...errors import TramlabError, suggest_name
from ...registry.notation import CallExpression
from ...registry.settings import ADAPTERS
from ...registry.spaces import LogUniform
from ...results import Status
from ..problem import NodeInfo, Problem
from ..recipes import Stepper
from . import construction, probe
from .construction import (
    OptimizerConstructor,
    ParameterLayout,
    get_keyword_names,
    get_signature_parameters,
)
from .optimizer_group import OptimizerBuilder
from .recipe import PROBE_FIT_SIZE, FitSize, TorchOptimizer
from .steppers import FusionError

_SUBCLASS_REMEDY = (
    "If its code and its settings are correct, and it needs custom construction, subclass "
    "tramlab.TorchOptimizer and write build(parameters)."
)


class _CallingConvention(NamedTuple):
    """The way of calling an optimizer that the probe found, or the reason why none works."""

    layout: ParameterLayout
    second_order: bool
    error_message: str | None = None


@dataclass(frozen=True, kw_only=True)
class ImportedOptimizer(TorchOptimizer):
    """A third-party optimizer, such as `torch.optim.NAdam(lr=0.01, momentum_decay=0.002)`."""

    optimizer: Callable[..., Any]
    target: str  # The name in the text form.
    options: dict[str, Any] = field(default_factory=dict)  # Keywords for the optimizer.
    # The default depends on the class.
    lr: Annotated[float, Gt(0), LogUniform(1e-4, 1.0)] = field()

    @classmethod
    def from_call(cls, factory: Any, call: CallExpression) -> Self | None:
        """Return the recipe for `call`, or None if `factory` does not create optimizers.

        The keywords are split into settings of the training loop and options of `factory`.
        """
        if not _is_optimizer_factory(factory):
            return None
        if call.positional:
            raise TramlabError(
                f"{call.name} takes its settings by name, as in {call.name}(lr=...)."
            )
        common_settings = [field.name for field in fields(TorchOptimizer)]
        settings = {key: value for key, value in call.keywords.items() if key in common_settings}
        options = {key: value for key, value in call.keywords.items() if key not in common_settings}
        if "learning_rate" in options and "learning_rate" in get_signature_parameters(factory):
            settings["lr"] = options.pop("learning_rate")
        options, base_rate = _extract_base_rate(options)
        constructor = OptimizerConstructor(factory, options, TorchOptimizer.lr)
        _validate_option_names(constructor, call.name, common_settings)
        settings.setdefault(
            "lr", _get_default_rate(constructor) if base_rate is None else base_rate
        )
        return cls(optimizer=factory, target=call.name, options=options, **settings)

    def to_call(self) -> CallExpression:
        """Return the call of `target` with the non-default settings and the options."""
        keywords = self.get_changed_fields()
        for name in ("optimizer", "target", "options"):
            keywords.pop(name, None)
        return CallExpression(self.target, keywords=keywords | self.options)

    @property
    def _constructor(self) -> OptimizerConstructor:
        """The factory with its options and learning rate."""
        return OptimizerConstructor(self.optimizer, self.options, self.lr)

    @cached_property
    def _calling_convention(self) -> _CallingConvention:
        """The probed way of calling the optimizer."""
        return self._run_cached_probe("usage", self._find_calling_convention)

    def _find_calling_convention(self) -> _CallingConvention:
        """Return the first layout and gradient mode with which a trial step succeeds."""
        errors: dict[ParameterLayout, Exception] = {}
        for layout in self._constructor.list_layouts():
            # Otherwise Adam would silently take over from an optimizer with a bug on vectors.
            if layout is ParameterLayout.MATRICES and "2D" not in str(
                errors[ParameterLayout.BY_NAME]
            ):
                continue
            build = partial(self._constructor.build_optimizers, layout, PROBE_FIT_SIZE)
            for second_order in (self.second_order, True):
                error = probe.find_step_error(build, second_order)
                if error is None:
                    return _CallingConvention(layout, second_order)
                errors.setdefault(layout, error)
        expects_groups = "__contains__" in str(errors[ParameterLayout.BY_NAME])
        cause = errors[ParameterLayout.MUON_GROUPS if expects_groups else ParameterLayout.BY_NAME]
        return _CallingConvention(ParameterLayout.BY_NAME, self.second_order, _explain_error(cause))

    @property
    def _is_second_order(self) -> bool:
        """Whether the optimizer differentiates `.grad`, as declared or as probed."""
        return self._calling_convention.second_order

    def unsupported(self, node: NodeInfo) -> str | None:
        """Return the probe's error message if the optimizer cannot run, whatever the `node`."""
        return self._calling_convention.error_message

    def build(self, parameters: list[Tensor]) -> Any:
        """Return the optimizers for `parameters`, with placeholder row and step counts."""
        return self._make_builder(PROBE_FIT_SIZE)(parameters)

    def _make_builder(self, fit_size: FitSize) -> OptimizerBuilder:
        """Return a function that builds the optimizers in the probed layout, for `fit_size`."""
        return partial(
            self._constructor.build_optimizers, self._calling_convention.layout, fit_size
        )

    def _make_stepper(self, problem: Problem, build: OptimizerBuilder) -> Stepper:
        """Return a stepper for `problem` that reports the optimizer's errors as `TramlabError`."""
        return _ErrorWrappingStepper(
            problem, self.target, partial(super()._make_stepper, problem, build)
        )


class _ErrorWrappingStepper(Stepper):
    """Converts exceptions of a third-party optimizer to errors with its name and a remedy."""

    def __init__(self, problem: Problem, target: str, start: Callable[[], Stepper]) -> None:
        super().__init__(problem)
        self._target = target
        self._inner = self._call_guarded(start)

    def _call_guarded[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(*arguments)`, and convert any exception to `TramlabError`."""
        try:
            return function(*arguments)
        except FusionError:
            raise
        except Exception as error:
            node = self.problem.nodes[0].name
            message = f"{self._target} cannot fit {node!r}: {_explain_error(error)}"
            raise TramlabError(message) from error

    def step(self, batch: Batch) -> Status:
        """Run the inner stepper on `batch`, converting its errors."""
        return self._call_guarded(self._inner.step, batch)

    def result(self) -> Tensor:
        """Return the inner stepper's weights, converting its errors."""
        return self._call_guarded(self._inner.result)

    def keep(self, nodes: Tensor) -> None:
        """Shrink the inner stepper's state to `nodes`."""
        self._inner.keep(nodes)


def _explain_error(error: Exception) -> str:
    """Return a message with the type, text and source location of `error`, and a remedy."""
    remedy = _SUBCLASS_REMEDY
    if isinstance(error, ImportError):
        remedy = "Install what it needs."
    elif "does not require grad" in str(error):
        remedy = "If it differentiates .grad, add second_order=True."
    cause = f"{type(error).__name__}: {str(error).rstrip('.')}"
    if location := _find_error_location(error):
        cause += f" ({location})"
    return f"it raised {cause}. {remedy}"


def _find_error_location(error: Exception) -> str | None:
    """Return the innermost file name and line of `error` outside tramlab and torch, or None.

    The directory is omitted, since it may contain a user's name.
    """
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("tramlab", "torch"):
            return f"{Path(frame.f_code.co_filename).name}, line {line}"
    return None


def _is_optimizer_factory(factory: Any) -> bool:
    """Return whether `factory` is an optimizer class, or takes weights or an optimizer first.

    Recipe text can name any function, so no other is ever called.
    """
    if isinstance(factory, type) and issubclass(factory, torch.optim.Optimizer):
        return True
    is_wrapper_class = isinstance(factory, type) and hasattr(factory, "param_groups")
    if not (is_wrapper_class or isinstance(factory, FunctionType)):
        return False
    expected_names = (
        construction.BASE_ARGUMENTS
        if is_wrapper_class
        else construction.PARAMETER_ARGUMENTS + construction.MODULE_ARGUMENTS
    )
    return next(iter(get_signature_parameters(factory)), None) in expected_names


def _validate_option_names(
    constructor: OptimizerConstructor, name: str, common_settings: list[str]
) -> None:
    """Raise `TramlabError` for an option that neither the factory nor its base declares.

    A class that ignores unknown keywords would otherwise hide a misspelling.
    """
    factory, base = constructor.factory, constructor.base
    if base is not None:
        if not _is_optimizer_factory(base.factory):
            raise TramlabError(
                f"{name} wraps a torch optimizer, as in torch.optim.Adam, got {base.factory!r}."
            )
        _validate_option_names(base, name, [*common_settings, *get_signature_parameters(factory)])
        return
    forwards_keywords = isinstance(factory, FunctionType) and construction.accepts_any_keyword(
        factory
    )
    unknown = [key for key in constructor.options if key not in get_keyword_names(factory)]
    if unknown and not forwards_keywords:
        suggestion = suggest_name(
            unknown[0], [*common_settings, *get_signature_parameters(factory)]
        )
        raise TramlabError(f"{name} has no setting {unknown[0]!r}. {suggestion}")


def _extract_base_rate(options: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
    """Return `options` with each wrapped optimizer parsed and without its `lr`, and that `lr`.

    The rate becomes the recipe's, so that `fit`, schedulers and tuning can change it.
    """
    parsed, rate = dict(options), None
    for name in construction.BASE_ARGUMENTS:
        if isinstance(base := parsed.get(name), str):
            base = CallExpression.from_text(base)
        if isinstance(base, CallExpression):
            keywords, inner_rate = _extract_base_rate(base.keywords)
            rate = keywords.pop("lr", inner_rate)
            parsed[name] = CallExpression(base.name, base.positional, keywords)
    return parsed, rate


def _get_default_rate(constructor: OptimizerConstructor) -> float:
    """Return the default rate of the factory, or of its named base, or else `constructor.lr`."""
    declared = (
        get_signature_parameters(constructor.factory).get(name)
        for name in construction.RATE_ARGUMENTS
    )
    rate = next((parameter.default for parameter in declared if parameter), None)
    if isinstance(rate, float | int):
        return rate
    base = constructor.base if constructor.has_named_base else None
    return _get_default_rate(base) if base else constructor.lr


ADAPTERS["optimizers"] = ImportedOptimizer.from_call
