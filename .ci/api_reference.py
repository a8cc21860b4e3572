"""Prints docs/api.md from signatures and docstrings. It fails on an undocumented parameter."""

import ast
import dataclasses
import inspect
import re
from annotationlib import Format, ForwardRef
from functools import cached_property
from types import NoneType
from typing import (
    Annotated,
    Literal,
    TypeAliasType,
    Union,
    Unpack,
    get_args,
    get_origin,
    get_type_hints,
)

import tramlab
import tramlab_harness
import tramlab_missions
import tramlab_plugins
from tramlab.toolkit import NodeSpec
from tramlab_harness import research
from tramlab_harness.kit import check

INTRODUCTION = """\
# API reference

`make docs` generates this page from the signatures and docstrings. The [glossary](glossary.md)
defines the terms.
"""
SECTION_HEADING = re.compile(r"^(\w+)\n-{4,}\n", re.M)
ITEM = re.compile(r"^(\S.*)\n((?:[ ].*\n?)*)", re.M)
EMPTY = inspect.Parameter.empty
UNEXPANDED_ALIASES = {"Spec"}


def list_public_names():
    """Yield each module with its public names. The plugins are the classes that hooks list."""
    listed = tramlab_plugins.tramlab_optimizers() | tramlab_plugins.tramlab_schedulers()
    yield tramlab, tramlab.__all__
    yield tramlab_plugins, [cls.__name__ for cls in listed.values()]
    yield tramlab_harness, tramlab_harness.__all__
    yield research, ["Proposal", "Proposer"]
    yield check, ["check"]
    yield tramlab_missions, tramlab_missions.__all__


def format_type(hint):
    """Return `hint` without module paths and metadata, and with aliases expanded."""
    origin, arguments = get_origin(hint), get_args(hint)
    if isinstance(hint, TypeAliasType) and hint.__name__ not in UNEXPANDED_ALIASES:
        return format_type(hint.__value__)
    if origin is Annotated:
        return format_type(arguments[0])
    if origin is Literal:
        return " | ".join(map(repr, arguments))
    if origin is Union:
        return " | ".join(dict.fromkeys(map(format_type, arguments)))
    if isinstance(hint, list):
        return f"[{', '.join(map(format_type, hint))}]"
    if origin:
        return f"{origin.__name__}[{', '.join(map(format_type, arguments))}]"
    if isinstance(hint, ForwardRef):
        return hint.__forward_arg__
    return {NoneType: "None", None: "None", ...: "..."}.get(hint) or hint.__name__


def split_docstring(owner):
    """Return the description in the NumPy-style docstring of `owner`, and its sections by title."""
    description, *parts = SECTION_HEADING.split(inspect.cleandoc(owner.__doc__ or "") + "\n")
    return description.strip(), dict(zip(parts[::2], parts[1::2]))


def parse_items(section):
    """Return the text of each name in a section, and what follows the name's colon."""
    items = {}
    for heading, text in ITEM.findall(section):
        names, _, note = heading.partition(" : ")
        items |= {name.strip(" *"): (" ".join(text.split()), note) for name in names.split(",")}
    return items


def find_descriptions(owner):
    """Return the items on the parameters and attributes of `owner`, with inherited ones."""
    items = {}
    for base in reversed(getattr(owner, "__mro__", [owner])):
        sections = split_docstring(base)[1]
        items |= parse_items(sections.get("Attributes", ""))
        items |= parse_items(sections.get("Parameters", ""))
    return items


def list_parameters(value):
    """Yield the name, type and default of each parameter, with `**options` spelled out."""
    try:
        signature = inspect.signature(value, annotation_format=Format.FORWARDREF)
    except ValueError:  # An exception has none.
        return
    is_dataclass = dataclasses.is_dataclass(value)
    fields = {field.name: field for field in dataclasses.fields(value)} if is_dataclass else {}
    for name, parameter in signature.parameters.items():
        hint, default = parameter.annotation, parameter.default
        if name in fields and fields[name].default_factory is not dataclasses.MISSING:
            default = fields[name].default_factory()
        if get_origin(hint) is Unpack:
            yield from list_options(get_args(hint)[0])
        elif name != "self":
            yield parameter.replace(default=default), None


def list_options(options):
    """Yield each key of the TypedDict `options` as a parameter, with its description."""
    items = find_descriptions(options)
    for base in options.__orig_bases__:
        items |= find_descriptions(base)
    for name, hint in get_type_hints(options).items():
        text, note = items[name]
        default = ast.literal_eval(note.removeprefix("default "))
        kind = inspect.Parameter.KEYWORD_ONLY
        yield inspect.Parameter(name, kind, default=default, annotation=hint), text


def format_default(value):
    if isinstance(value, tramlab.Recipe | tramlab.Scheduler):
        return str(value)
    return getattr(value, "__qualname__", None) or repr(value)


def format_call(name, value):
    """Yield the signature of `value`, and a table of the parameters that it does not inherit."""
    parameters = list(list_parameters(value))
    words, rows = [], []
    descriptions = find_descriptions(value)
    base = find_documented_base(value)
    inherited = {p.name: p for p, _ in list_parameters(base)} if base else {}
    for parameter, text in parameters:
        prefix = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(
            parameter.kind, ""
        )
        if parameter.kind is parameter.KEYWORD_ONLY and not any(w[0] == "*" for w in words):
            words.append("*")
        default = "" if parameter.default is EMPTY else format_default(parameter.default)
        words.append(prefix + parameter.name + (default and f"={default}"))
        if parameter.name in inherited:
            continue
        if text is None and parameter.name not in descriptions:
            raise SystemExit(f"The docstring of {name} does not describe {parameter.name}.")
        cells = [prefix + parameter.name, format_type(parameter.annotation), default]
        cells = [cell and f"`{cell}`" for cell in cells] + [text or descriptions[parameter.name][0]]
        rows.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    result = ""
    if not inspect.isclass(value):
        hint = inspect.signature(value, annotation_format=Format.FORWARDREF).return_annotation
        result = f" -> {format_type(hint)}"
    yield f"```py\n{name}({', '.join(words)}){result}\n```"
    yield split_docstring(value)[0]
    if rows:
        yield "\n".join(["| parameter | type | default | meaning |", "|---|---|---|---|", *rows])
    if inherited:
        yield f"Its other parameters are those of [`{base.__name__}`](#{base.__name__.lower()})."
    yield from format_sections(value, {parameter.name for parameter, _ in parameters})


def find_documented_base(value):
    """Return the nearest base class of the recipe `value` that has an entry of its own."""
    if not (inspect.isclass(value) and issubclass(value, tramlab.Recipe)):
        return None
    public = {getattr(module, name) for module, names in list_public_names() for name in names}
    return next((base for base in value.__mro__[1:] if base in public), None)


def format_sections(value, parameter_names):
    """Yield the sections of the docstring of `value`, other than those on its parameters."""
    for title, section in split_docstring(value)[1].items():
        if title == "Examples":
            yield f"```pycon\n{section.strip()}\n```"
        elif title in ("Attributes", "Raises"):
            items = parse_items(section).items()
            if lines := [f"- `{n}`: {text}" for n, (text, _) in items if n not in parameter_names]:
                yield f"**{title}**\n\n" + "\n".join(lines)
        elif title != "Parameters":
            yield f"**{title}:** {section.strip()}"


def format_members(cls):
    """Yield the methods and properties that `cls` itself defines and documents."""
    for name, member in vars(cls).items():
        title = f"{cls.__name__}.{name}"
        if name.startswith("_") or not member.__doc__:
            continue
        if inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            yield f"#### {title}"
            yield from format_call(title, getattr(cls, name))
        elif isinstance(member, property | cached_property):
            getter = member.fget if isinstance(member, property) else member.func
            hint = inspect.signature(getter, annotation_format=Format.FORWARDREF).return_annotation
            yield f"**`{title}: {format_type(hint)}`**\n\n{inspect.cleandoc(member.__doc__)}"


def format_entry(name, value):
    """Yield the paragraphs on one class or function."""
    yield f"### {name}"
    if value is tramlab.Status:
        yield ", ".join(f"`{status.name}`" for status in value)
        yield split_docstring(value)[0]
        yield from format_sections(value, ())
        return
    yield from format_call(name, value)
    if inspect.isclass(value) and not issubclass(value, NodeSpec):  # Their methods are internal.
        yield from format_members(value)


def format_page():
    """Yield every paragraph of the page."""
    yield INTRODUCTION.rstrip()
    for module, names in list_public_names():
        yield f"## `{module.__name__}`\n\n{module.__doc__}"
        for name in names:
            value = getattr(module, name)
            if inspect.isclass(value) or inspect.isroutine(inspect.unwrap(value)):
                yield from format_entry(name, value)


if __name__ == "__main__":
    print("\n\n".join(format_page()))
