"""The base of recipes and schedulers: frozen, validated hyperparameters with a text form."""

import pkgutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, Field, dataclass, fields
from functools import cache, partial
from types import FunctionType
from typing import Any, ClassVar, Self

import torch
lazy from pydantic_core import core_schema

from ..errors import TramlabError, suggest_name
from .discovery import plugins
from .field_types import validate_field
from .notation import CallExpression, TextSerializable, get_import_path

# The path from a recipe to a nested setting: field names, positions and keys.
type SettingPath = tuple[str | int, ...]

# By family, a function that wraps a third-party class or function and its call as `Settings`, or
# returns None if it does not apply.
ADAPTERS: dict[str, Callable[[Any, CallExpression], Settings | None]] = {}


@dataclass(frozen=True, kw_only=True)
class Settings(TextSerializable):
    """A frozen dataclass of hyperparameters, each validated against its field's type."""

    family: ClassVar[str]  # The name of the hook that lists this class, without its prefix.
    positional: ClassVar[str | None] = None  # The tuple field that takes positional arguments.

    def __post_init__(self) -> None:
        cls: type = type(self)
        _validate_default_overrides(cls)
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not field.default:
                object.__setattr__(self, field.name, validate_field(cls, field.name, value))

    def get_changed_fields(self) -> dict[str, Any]:
        """Return the fields whose values differ from their defaults."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if value != _get_default(field)}

    def to_call(self) -> CallExpression:
        """Return the registered name of the class, with the non-default fields as arguments."""
        keywords = self.get_changed_fields()
        positional = keywords.pop(self.positional, ()) if self.positional else ()
        return CallExpression(_get_registered_name(type(self)), positional, keywords)

    @classmethod
    def parse(cls, source: Any) -> Self:
        """Return an instance from `source`: text, a class, a `partial` of one, or an instance.

        An invalid `source` raises `TramlabError`.
        """
        match source:
            case Settings():
                instance = source
            case type() | FunctionType():
                instance = _instantiate_factory(source, CallExpression(get_import_path(source)))
            case partial(func=type() | FunctionType() as factory):
                instance = _instantiate_factory(
                    factory, CallExpression(get_import_path(factory), source.args, source.keywords)
                )
            case str():
                call = CallExpression.from_text(source)
                instance = _instantiate_factory(_resolve_name(call.name, cls.family), call)
            case _:
                raise TramlabError(
                    f"Expected the name or text form of one of the {cls.family}, not {source!r}."
                )
        if not isinstance(instance, cls):
            raise TramlabError(f"{source} is not a {cls.__name__.lower()}.")
        return instance

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        return core_schema.no_info_plain_validator_function(cls.parse)


def iter_explicit_paths(source: Any, value: Any) -> Iterator[SettingPath]:
    """Yield the path of each setting that `source` specifies, where `value` was parsed from it."""
    children: dict[Any, tuple[Any, Any]] = {}
    if isinstance(value, Settings) and isinstance(source, str):
        arguments = _bind_arguments(type(value), CallExpression.from_text(source))
        yield from ((name,) for name in arguments)
        children = {name: (text, getattr(value, name, None)) for name, text in arguments.items()}
    elif isinstance(value, tuple):
        children = dict(enumerate(zip(source, value)))
    elif isinstance(value, Mapping):
        children = {key: (source[key], value[key]) for key in value}
    for key, (text, child) in children.items():
        yield from ((key, *path) for path in iter_explicit_paths(text, child))


def _get_default(field: Field[Any]) -> Any:
    """Return the default of `field`, calling its factory if it has one."""
    return field.default if field.default_factory is MISSING else field.default_factory()


@cache
def _validate_default_overrides(cls: type[Settings]) -> None:
    """Raise `TramlabError` if `cls` overrides a default in a way that dataclasses ignore."""
    for field in fields(cls):
        if field.default is not MISSING and (value := getattr(cls, field.name)) != field.default:
            raise TramlabError(
                f"{cls.__name__} sets {field.name} = {value!r}, which a dataclass ignores. Give it "
                "a type annotation, and put @dataclass(frozen=True, kw_only=True) on the class."
            )


def _get_registered_name(cls: type[Settings]) -> str:
    """Return the name under which `cls` is registered, or else its import path."""
    names = (
        name for name, registered in plugins().get_classes(cls.family).items() if registered is cls
    )
    return next(names, get_import_path(cls))


def import_object(path: str) -> Any:
    """Return the object at the dotted import `path`, or raise `TramlabError`."""
    try:
        return pkgutil.resolve_name(path)
    except ImportError as error:
        raise TramlabError(f"Cannot import {path}: {error}.") from error
    except AttributeError as error:
        members = getattr(error.obj, "__dict__", {})
        classes = [name for name, member in members.items() if isinstance(member, type)]
        suggestion = suggest_name(error.name, classes) if classes else ""
        raise TramlabError(f"Cannot import {path}: {error}. {suggestion}".strip()) from error


def _resolve_name(name: str, family: str) -> Any:
    """Return the object for `name`, which is registered in `family` or is an import path."""
    if "." in name:
        return import_object(name)
    classes = plugins().get_classes(family)
    if name in classes:
        return classes[name]
    suggestion = suggest_name(name, classes)
    if family == "optimizers" and name in plugins().get_classes("schedulers"):
        suggestion = f"It is a scheduler: write adam(schedule={name})."
    else:
        torch_module = torch.optim if family == "optimizers" else torch.optim.lr_scheduler
        if isinstance(getattr(torch_module, name, None), type):
            suggestion += f" For torch's own, write {torch_module.__name__}.{name}."
    raise TramlabError(f"There is no {family.removesuffix('s')} {name!r}. {suggestion}")


def _instantiate_factory(factory: Any, call: CallExpression) -> Settings:
    """Build settings from a `Settings` subclass, or from a third-party `factory` via `ADAPTERS`."""
    if isinstance(factory, type) and issubclass(factory, Settings):
        return _instantiate_settings(factory, call)
    for adapt in ADAPTERS.values():
        if adapted := adapt(factory, call):
            return adapted
    raise TramlabError(
        f"{call.name} is not a recipe, a scheduler or a torch optimizer class. A function that "
        "returns an optimizer must call its first argument params or model."
    )


def _instantiate_settings(cls: type[Settings], call: CallExpression) -> Settings:
    """Construct `cls` from the arguments of `call`, rejecting unknown and missing settings."""
    arguments = _bind_arguments(cls, call)
    field_names = [field.name for field in fields(cls)]
    if unknown := [key for key in arguments if key not in field_names]:
        name = unknown[0].replace("learning_rate", "lr")  # The name of the option of `fit`.
        suggestion = suggest_name(name, field_names) if field_names else ""
        raise TramlabError(f"{call.name} has no setting {unknown[0]!r}. {suggestion}")
    try:
        return cls(**arguments)
    except TypeError as error:
        raise TramlabError(f"{call.name} lacks a setting: {error}.") from error


def _bind_arguments(cls: type[Settings], call: CallExpression) -> dict[str, Any]:
    """Return the arguments of `call` by field name of `cls`."""
    if not call.positional:
        return dict(call.keywords)
    if cls.positional is None:
        example = next((field.name for field in fields(cls)), "setting")
        raise TramlabError(
            f"{call.name} takes its settings by name, as in {call.name}({example}=...)."
        )
    return {**call.keywords, cls.positional: call.positional}
