"""Construction of third-party optimizers, with the arguments that their signatures require."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ...registry.notation import CallExpression
from ...registry.settings import import_object
from .optimizer_group import BuiltOptimizers
from .recipe import FitSize, TorchOptimizer

# Conventional argument names, by purpose.
PARAMETER_ARGUMENTS = ("params", "parameters")
MODULE_ARGUMENTS = ("model", "module")
BASE_ARGUMENTS = ("optimizer", "base_optimizer", "base")
RATE_ARGUMENTS = ("lr", "learning_rate")
_ROW_COUNT_ARGUMENTS = ("num_data",)
_STEP_COUNT_ARGUMENTS = ("num_iterations", "total_steps")

# Requested for every node of a fit.
_get_cached_signature = lru_cache(maxsize=256)(inspect.signature)


class ParameterLayout(Enum):
    """How a node's parameters are passed to an optimizer."""

    LIST = auto()  # As the first argument, whatever its name.
    BY_NAME = auto()  # Arguments are filled according to their names.
    MUON_GROUPS = auto()  # Two parameter groups, distinguished by `use_muon`.
    MATRICES = auto()  # Only the matrices; Adam optimizes the rest.


def get_signature_parameters(factory: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of `factory`, tolerating annotations that cannot be resolved."""
    return _get_cached_signature(factory, annotation_format=Format.FORWARDREF).parameters


def get_keyword_names(factory: Callable[..., Any]) -> set[str]:
    """Return the parameter names of `factory`, including those of its base classes."""
    owners = factory.__mro__[:-1] if isinstance(factory, type) else [factory]
    return {name for owner in owners for name in get_signature_parameters(owner)}


def accepts_any_keyword(factory: Callable[..., Any]) -> bool:
    """Return whether `factory` has `**kwargs`."""
    return any(
        parameter.kind is parameter.VAR_KEYWORD
        for parameter in get_signature_parameters(factory).values()
    )


@dataclass(frozen=True)
class OptimizerConstructor:
    """A class or function that creates an optimizer, with the user's `options` and `lr`."""

    factory: Callable[..., Any]
    options: Mapping[str, Any]
    lr: float

    @property
    def _base_argument(self) -> str | None:
        """The name of the factory's argument for a wrapped optimizer, or None."""
        return next(
            (name for name in BASE_ARGUMENTS if name in get_signature_parameters(self.factory)),
            None,
        )

    @property
    def has_named_base(self) -> bool:
        """Whether `options` name the wrapped optimizer."""
        return self._base_argument in self.options

    @property
    def base(self) -> OptimizerConstructor | None:
        """The constructor of the wrapped optimizer (default: Adam), or None unless a wrapper."""
        if self._base_argument is None:
            return None
        base_option = self.options.get(self._base_argument, torch.optim.Adam)
        options = dict(base_option.keywords) if isinstance(base_option, CallExpression) else {}
        factory = (
            import_object(base_option.name)
            if isinstance(base_option, CallExpression)
            else base_option
        )
        wrapper_keywords = get_keyword_names(self.factory)
        options |= {
            name: value for name, value in self.options.items() if name not in wrapper_keywords
        }
        return OptimizerConstructor(factory, options, self.lr)

    def list_layouts(self) -> list[ParameterLayout]:
        """Return the parameter layouts that the factory may accept, the most likely first."""
        first_argument = next(iter(get_signature_parameters(self.factory)), "")
        may_take_list = first_argument not in MODULE_ARGUMENTS and not self.has_named_base
        return [
            layout
            for layout in ParameterLayout
            if may_take_list or layout is not ParameterLayout.LIST
        ]

    def build_optimizers(
        self, layout: ParameterLayout, fit_size: FitSize, parameters: list[Tensor]
    ) -> BuiltOptimizers:
        """Return the optimizer or optimizers for `parameters`, which are passed in `layout`."""
        if layout is ParameterLayout.LIST:
            return self.factory(parameters, **self._get_rate_keyword(), **self.options)
        if layout is ParameterLayout.BY_NAME:
            return self._build_by_name(parameters, fit_size)
        matrices, rest = TorchOptimizer.matrices_and_rest(parameters)
        if layout is ParameterLayout.MUON_GROUPS:
            rest_lr = self.options.get("adamw_lr", self.lr)
            groups: list[dict[str, Any]] = [
                {"params": matrices, "use_muon": True},
                {"params": rest, "use_muon": False, "lr": rest_lr},
            ]
            return self._build_by_name([group for group in groups if group["params"]], fit_size)
        optimizers = [self._build_by_name(matrices, fit_size)] if matrices else []
        return [*optimizers, torch.optim.Adam(rest, lr=self.lr)] if rest else optimizers

    def _get_rate_keyword(self) -> dict[str, float]:
        """Return `lr` under the keyword that the factory accepts, or {} if it accepts none."""
        rate_names = [
            name for name in RATE_ARGUMENTS if name in get_signature_parameters(self.factory)
        ]
        if rate_names or accepts_any_keyword(self.factory):
            return {next(iter(rate_names), "lr"): self.lr}
        return {}

    def _build_by_name(self, parameters: list[Any], fit_size: FitSize) -> Any:
        """Call the factory with each argument filled according to its name."""
        accepted = get_signature_parameters(self.factory)
        arguments: dict[str, Any] = self._get_rate_keyword() | dict(self.options)
        for name, declared in accepted.items():
            is_required = declared.default is declared.empty
            if name in MODULE_ARGUMENTS and is_required:
                arguments[name] = torch.nn.ParameterList(parameters)
            elif name in (*_ROW_COUNT_ARGUMENTS, *_STEP_COUNT_ARGUMENTS) and is_required:
                arguments.setdefault(
                    name,
                    fit_size.row_count if name in _ROW_COUNT_ARGUMENTS else fit_size.step_count,
                )
            elif name in PARAMETER_ARGUMENTS:
                arguments[name] = parameters
        if base := self.base:
            self._add_base_argument(arguments, base, parameters, fit_size)
        first_argument = next(iter(accepted))
        if first_argument in arguments:
            return self.factory(arguments.pop(first_argument), **arguments)
        return self.factory(parameters, **arguments)

    def _add_base_argument(
        self,
        arguments: dict[str, Any],
        base: OptimizerConstructor,
        parameters: list[Any],
        fit_size: FitSize,
    ) -> None:
        """Add the wrapped optimizer `base` to `arguments`, in place.

        A wrapper that takes the parameters gets a factory, and any other gets an instance.
        """
        name = self._base_argument
        assert name is not None
        if any(
            argument in get_signature_parameters(self.factory) for argument in PARAMETER_ARGUMENTS
        ):
            arguments[name] = partial(base.factory, **base.options)
            arguments["lr"] = base.lr
            return
        for base_keyword in arguments.keys() - get_signature_parameters(self.factory).keys():
            del arguments[base_keyword]
        arguments[name] = base._build_by_name(parameters, fit_size)
