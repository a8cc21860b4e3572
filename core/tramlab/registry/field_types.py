"""Resolution of the type annotations of settings, and validation of values against them.

A fit with default settings never imports pydantic.
"""

from annotationlib import Format, ForwardRef, call_evaluate_function
from collections.abc import Mapping
from dataclasses import is_dataclass
from functools import cache, partial
from typing import (
    Annotated,
    Any,
    Literal,
    TypeAliasType,
    TypeVar,
    get_args,
    get_origin,
    get_type_hints,
)

import numpy as np
lazy import pydantic

from ..errors import TramlabError


@cache
def get_field_types(cls: type) -> Mapping[str, Any]:
    """Return the annotations of `cls` and its bases, with every `type` alias expanded.

    A name that is imported only under `TYPE_CHECKING` remains a `ForwardRef`.
    """
    hints = get_type_hints(cls, include_extras=True, format=Format.FORWARDREF)
    return frozendict({name: _expand_aliases(hint, {}, ()) for name, hint in hints.items()})


def _replace_type_arguments(hint: Any, arguments: tuple[Any, ...]) -> Any:
    """Return the generic type `hint` parameterized with `arguments`."""
    if arguments == get_args(hint):
        return hint
    return get_origin(hint)[arguments]


def _expand_aliases(
    hint: Any, bindings: Mapping[Any, Any], open_aliases: tuple[TypeAliasType, ...]
) -> Any:
    """Return `hint` with its `type` aliases expanded recursively.

    `open_aliases` are being expanded, and `bindings` holds the type variables of the last one.
    """
    if isinstance(hint, TypeVar):
        return bindings.get(hint, hint)
    origin = get_origin(hint)
    if origin is Literal:
        return hint
    if origin is Annotated:
        inner, *metadata = get_args(hint)
        return Annotated[_expand_aliases(inner, bindings, open_aliases), *metadata]
    arguments = tuple(
        _expand_aliases(argument, bindings, open_aliases) for argument in get_args(hint)
    )
    alias = origin or hint
    # Stops at a recursive alias.
    if isinstance(alias, TypeAliasType) and alias not in open_aliases:
        value = call_evaluate_function(alias.evaluate_value, Format.FORWARDREF, owner=alias)
        return _expand_aliases(
            value, dict(zip(alias.__type_params__, arguments)), (*open_aliases, alias)
        )
    return _replace_type_arguments(hint, arguments)


def validate_field(cls: type, name: str, value: Any) -> Any:
    """Return `value` validated for the field `name` of `cls`, or raise `TramlabError`.

    Text is parsed where the field holds a recipe or a scheduler.
    """
    if isinstance(value, np.generic):
        value = value.item()
    elif isinstance(value, list):
        value = tuple(value)
    try:
        return _get_validator(cls, name).validate_python(value)
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        cause = first_error.get("ctx", {}).get("error")
        if isinstance(cause, TramlabError):
            raise cause from None
        message = f"{name}={value!r} is not valid for {cls.__name__}. {first_error['msg']}."
        raise TramlabError(message) from None


@cache
def _get_validator(cls: type, name: str) -> pydantic.TypeAdapter[Any]:
    """Return the strict pydantic validator for the field `name` of `cls`."""
    hint = _adapt_for_pydantic(get_field_types(cls)[name])
    if is_dataclass(hint):  # pydantic rejects a config for a dataclass.
        return pydantic.TypeAdapter(hint)
    config = pydantic.ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True)
    return pydantic.TypeAdapter(hint, config=config)


def _adapt_for_pydantic(hint: Any) -> Any:
    """Return `hint` with the parts that pydantic would reject or skip replaced by equivalents."""
    if isinstance(hint, ForwardRef):  # Defined only under TYPE_CHECKING.
        return Any
    if isinstance(hint, sentinel):
        return Annotated[Any, pydantic.PlainValidator(partial(_validate_sentinel, hint))]
    origin = get_origin(hint)
    if origin is Literal:
        return hint
    if origin is Annotated:
        inner, *metadata = get_args(hint)
        return Annotated[_adapt_for_pydantic(inner), *metadata]
    generic = _replace_type_arguments(hint, tuple(map(_adapt_for_pydantic, get_args(hint))))
    if (origin or hint) is frozendict:
        return Annotated[generic, pydantic.BeforeValidator(_freeze_dict)]
    return generic


def _validate_sentinel(expected: sentinel, value: object) -> sentinel:
    """Return `expected` if `value` is that sentinel, or its name as in the text form."""
    if value is expected or (isinstance(value, str) and value == repr(expected)):
        return expected
    raise ValueError(f"it should be {expected}")


def _freeze_dict(value: object) -> object:
    """Convert a dict to a `frozendict`, and return any other `value` unchanged."""
    return frozendict(value) if isinstance(value, dict) else value
