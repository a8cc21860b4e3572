"""Search spaces, as `Annotated` metadata on fields. They guide tuning and restrict nothing."""

import re
from annotationlib import ForwardRef
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Annotated, Any, Union, get_args, get_origin

from ..errors import TramlabError
from .field_types import get_field_types

type ScalarValue = bool | int | float | str | None


@dataclass(frozen=True)
class Uniform:
    """A search space that is uniform between two bounds. For an int field, it has integers only.

    Attributes
    ----------
    low
        The lower bound, inclusive.
    high
        The upper bound, inclusive.
    """

    low: float
    high: float


@dataclass(frozen=True)
class LogUniform(Uniform):
    """A search space that is uniform on a log scale. For an int field, it has integers only.

    Attributes
    ----------
    low
        The lower bound, inclusive and greater than 0.
    high
        The upper bound, inclusive.
    """


@dataclass(frozen=True, init=False)
class Choice:
    """A categorical search space.

    Parameters
    ----------
    *values
        The alternatives. For a field that holds a recipe or a scheduler, give their text forms.

    Raises
    ------
    TypeError
        If `values` is empty, or contains a list or a tuple.
    """

    values: tuple[ScalarValue, ...]

    def __init__(self, *values: ScalarValue) -> None:
        if not values or any(isinstance(value, list | tuple) for value in values):
            raise TypeError(
                f"Choice takes plain values one by one, as in Choice(0.5, 0.9), got {values!r}"
            )
        object.__setattr__(self, "values", values)


def get_search_spaces(cls: type) -> dict[str, Choice | Uniform]:
    """Return the search spaces of `cls` by field name. Bounds are ints only for integer fields."""
    hints = get_field_types(cls)
    return {field.name: space for field in fields(cls) for space in _iter_spaces(hints[field.name])}


def _iter_spaces(hint: Any) -> Iterator[Choice | Uniform]:
    """Yield the search spaces in the annotation `hint`, the outermost last."""
    if isinstance(hint, ForwardRef) and re.search(r"Uniform|Choice", repr(hint)):
        raise TramlabError(
            f"The search space in {hint!r} cannot be read. Import its names outside TYPE_CHECKING."
        )
    if get_origin(hint) in (Union, Annotated):
        for argument in get_args(hint):
            yield from _iter_spaces(argument)
            if isinstance(argument, Choice):
                yield argument
            elif isinstance(argument, Uniform):
                number_type = _infer_number_type(hint, argument)
                yield type(argument)(number_type(argument.low), number_type(argument.high))


def _infer_number_type(hint: Any, space: Uniform) -> type[int | float]:
    """Return int or float, according to `hint`, or else to the bounds of `space`."""
    members = set(_iter_member_types(hint))
    if float in members:
        return float
    return int if int in members or isinstance(space.low, int) else float


def _iter_member_types(hint: Any) -> Iterator[Any]:
    """Yield the types that `hint` allows, flattening unions and dropping annotations."""
    if get_origin(hint) is Annotated:
        yield from _iter_member_types(get_args(hint)[0])
    elif get_origin(hint) is Union:
        for member in get_args(hint):
            yield from _iter_member_types(member)
    else:
        yield hint
