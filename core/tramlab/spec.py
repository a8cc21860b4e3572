"""Validation, column reading and serialization of a DAG specification."""

import graphlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, fields
from typing import Any

import pandas as pd

from .data.columns import Columns, select_columns
from .errors import TramlabError, format_names, suggest_name
from .model import terms
from .model.outcomes import NODE_KINDS, NodeSpec, Spec

MAX_NODES = 5000

# The keys of a node table whose values are keywords, and so are case-insensitive.
_KEYWORD_KEYS = ("kind", "transform", "support", "activation")


def sort_topologically(spec: Spec) -> list[str]:
    """Return the node names, parents first. Raise `TramlabError` unless `spec` is a valid DAG."""
    if not isinstance(spec, Mapping) or not 0 < len(spec) <= MAX_NODES:
        actual = f"{len(spec)} nodes" if isinstance(spec, Mapping) else type(spec).__name__
        raise TramlabError(f"spec must map 1 to {MAX_NODES} names to nodes, got {actual}.")
    for name, node in spec.items():
        if not isinstance(name, str) or not isinstance(node, NodeSpec):
            kinds = ", ".join(kind.__name__ for kind in NODE_KINDS.values())
            raise TramlabError(
                f"spec must map strings to nodes ({kinds}), got {name!r}: {type(node).__name__}."
            )
        for parent in node.parents:
            if parent not in spec:
                raise TramlabError(
                    f"Node {name!r} has an unknown parent {parent!r}. {suggest_name(parent, spec)}"
                )
    sorter = graphlib.TopologicalSorter({name: node.parents for name, node in spec.items()})
    try:
        return list(sorter.static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(error.args[1])
        raise TramlabError(f"The graph has a cycle: {cycle}. Remove an edge.") from None


def validate_node_names(
    spec: Spec, names: Sequence[str] | None, parameter_name: str = "nodes"
) -> list[str]:
    """Return `names` (default: all nodes) without duplicates, in the order of `spec`.

    An unknown name raises a `TramlabError` that refers to `parameter_name`.
    """
    if names is None:
        return list(spec)
    selected = {names} if isinstance(names, str) else set(names)
    if unknown := [name for name in selected if name not in spec]:
        raise TramlabError(
            f"{parameter_name} names an unknown node {unknown[0]!r}. "
            f"{suggest_name(unknown[0], spec)}"
        )
    return [name for name in spec if name in selected] if len(selected) > 1 else list(selected)


def read_columns(
    frame: pd.DataFrame, spec: Spec, names: Iterable[str], source_name: str = "data"
) -> Columns:
    """Return the validated columns of `frame` for `names`. Errors call it `source_name`."""
    selected = select_columns(frame, names, source_name)
    return {name: spec[name].read_column(series, source_name) for name, series in selected.items()}


def spec_to_dict(spec: Spec) -> dict[str, dict[str, Any]]:
    """Return `spec` as JSON data. A node has `terms` only if `parents` cannot express them."""
    return {name: _node_to_table(node) for name, node in spec.items()}


def spec_from_dict(tables: Mapping[str, Mapping[str, Any]]) -> dict[str, NodeSpec]:
    """Parse and validate the output of `spec_to_dict`, or the `nodes` table of a DAG file."""
    spec = {}
    for name, table in tables.items():
        try:
            spec[name] = _node_from_table(table)
        except TramlabError as error:
            raise TramlabError(f"Node {name!r}: {error}") from None
    sort_topologically(spec)
    return spec


def _node_to_table(node: NodeSpec) -> dict[str, Any]:
    """Return the kind and fields of `node`, with either `parents` or `terms`."""
    table = {"kind": node.kind} | {field.name: getattr(node, field.name) for field in fields(node)}
    if node.terms == terms.from_edges(node.parents):
        del table["terms"]
    else:
        del table["parents"]
        table["terms"] = [terms.to_table(term) for term in node.terms]
    return table


def _normalize_keywords(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return `table` with its keyword values in their canonical case. Names are unchanged."""
    options = {
        key: _to_lowercase(value) if key in _KEYWORD_KEYS else value for key, value in table.items()
    }
    if isinstance(edges := options.get("parents"), Mapping):
        options["parents"] = {parent: _to_lowercase(edge) for parent, edge in edges.items()}
    if isinstance(term_tables := options.get("terms"), list):
        options["terms"] = [_normalize_term_name(term_table) for term_table in term_tables]
    return options


def _normalize_term_name(term_table: object) -> object:
    """Return `term_table` with its key in uppercase, or unchanged unless it has exactly one key."""
    if not isinstance(term_table, Mapping) or len(term_table) != 1:
        return term_table
    return {str(name).upper(): parents for name, parents in term_table.items()}


def _to_lowercase(value: object) -> object:
    """Return `value` in lowercase if it is a string, and otherwise unchanged."""
    return value.lower() if isinstance(value, str) else value


def _node_from_table(table: Mapping[str, Any]) -> NodeSpec:
    """Build a node from `table`, rejecting an unknown kind and unknown or missing keys."""
    options = _normalize_keywords(table)
    kind = options.pop("kind", None)
    if not isinstance(kind, str) or kind not in NODE_KINDS:
        problem = "it has no kind" if kind is None else f"its kind is {table['kind']!r}"
        raise TramlabError(
            f"{problem}. Choose from {format_names(NODE_KINDS)}. A binary variable is ordinal."
        )
    fields_by_name = {field.name: field for field in fields(NODE_KINDS[kind])}
    if unknown := [key for key in options if key not in fields_by_name]:
        suggestion = suggest_name(unknown[0], fields_by_name)
        raise TramlabError(f"unknown key {unknown[0]!r} for a node that is {kind}. {suggestion}")
    for name, field in fields_by_name.items():
        if name not in options and field.default is field.default_factory is MISSING:
            raise TramlabError(f"a node that is {kind} needs {name}.")
    if isinstance(options.get("terms"), list):
        options["terms"] = [terms.from_table(term_table) for term_table in options["terms"]]
    return NODE_KINDS[kind](**options)
