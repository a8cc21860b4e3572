"""Hashes a recipe whose code may exist only in this process, to detect an edit to it.

A class from a script or a notebook cell has no file to hash, and its pickle differs between two
identical definitions. So it is traversed as pickle traverses it, with the functions and constants
that it uses, but without file names, line numbers and addresses.

A run imports all other code from its files, so a constant there must have its file's value.
"""

import annotationlib
import ast
import dis
import math
import pkgutil
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import CodeType, FunctionType, LazyImportType, ModuleType
from typing import Any, TypeAliasType

import cloudpickle
import numpy as np
import torch

from tramlab import TramlabError

from ..provenance import VERSIONED_PACKAGES, compute_digest, find_package, get_top_package

_ATOMIC_TYPES = (type(None), bool, int, float, complex, str, bytes)
# Python adds these to a class or a module. They do not affect its behaviour.
_IGNORED_MEMBERS = frozenset(
    {
        "__annotate_func__",
        "__annotations__",
        "__annotations_cache__",
        "__builtins__",
        "__dict__",
        "__doc__",
        "__firstlineno__",
        "__loader__",
        "__module__",
        "__slotnames__",
        "__spec__",
        "__weakref__",
        "_abc_impl",
    }
)
_CONTAINER_TYPES = (tuple, list, set, frozenset, dict, frozendict, np.ndarray, torch.Tensor)
_READ_ONLY_METHODS = frozenset({"get", "items", "keys", "values", "copy", "index", "item", "to"})
# Evaluating a constant's expression again may call only these, and the functions of `math`.
_PURE_FUNCTIONS = (int, float, tuple, frozenset, dict, frozendict, np.array, torch.tensor)


class CodeDigest:
    """The `digest` of `value`, traversed down to the names that a run's process can import.

    `plugin_modules` are not importable, but that process loads them before it unpickles `value`.
    """

    def __init__(self, value: object, plugin_modules: Collection[str] = ()) -> None:
        self.packages: set[str] = set()  # The unversioned packages that `value` imports.
        self.local_modules: set[str] = set()  # Modules that only this process has.
        self._plugin_modules = plugin_modules
        self._visited: dict[int, tuple[object, str]] = {}  # Keeps objects alive, so ids are unique.
        self.digest = self._hash_value(value)

    def _hash_value(self, value: Any) -> str:
        if type(value) in _ATOMIC_TYPES:
            return repr(value)
        if isinstance(value, LazyImportType):
            return self._hash_value(value.resolve())
        if id(value) not in self._visited:
            self._visited[id(value)] = value, "itself"
            parts = [self._hash_value(part) for part in self._decompose_value(value)]
            if isinstance(value, set | frozenset):
                parts.sort()
            self._visited[id(value)] = value, compute_digest(type(value).__name__, parts)
        return self._visited[id(value)][1]

    def _decompose_value(self, value: Any) -> Collection[Any]:
        """Return the values that determine `value`."""
        if type(value) in (tuple, list, set, frozenset):
            return value
        if type(value) in (dict, frozendict):
            return list(value.items())
        if isinstance(value, ModuleType):
            is_importable = self._record_if_importable(value.__name__)
            return [value.__name__] if is_importable else _list_members(value)
        if isinstance(value, type | FunctionType):
            return self._decompose_code(value)
        if isinstance(value, CodeType):
            return _list_bytecode_parts(value)
        if isinstance(value, TypeAliasType):
            return [value.__value__]
        if isinstance(value, torch.Tensor):  # Its pickle holds an address.
            return [str(value.dtype), value.tolist()]
        if is_dataclass(value):
            return [type(value), *(getattr(value, field.name, None) for field in fields(value))]
        return _reduce_object(value)

    def _decompose_code(self, value: Any) -> list[Any]:
        """Return the name of the class or function `value` if importable, or else its content."""
        module = value.__module__ or "__main__"
        if self._record_if_importable(module) and _is_resolvable_by_name(value):
            # A plugin file's module is named after its path, which may change.
            return ["" if module in self._plugin_modules else module, value.__qualname__]
        if isinstance(value, type):
            hints = annotationlib.get_annotations(value, format=annotationlib.Format.FORWARDREF)
            return [value.__qualname__, value.__bases__, hints, *_list_members(value)]
        if getattr(value, "hooked", False):  # torch wraps `step` when the class is first used.
            return self._decompose_code(value.__wrapped__)
        names = sorted(set(_list_global_names(value.__code__)) & value.__globals__.keys())
        used_globals = [(name, value.__globals__[name]) for name in names]
        defaults = (value.__defaults__, value.__kwdefaults__)
        return [value.__code__, defaults, _read_closure(value), used_globals]

    def _record_if_importable(self, module: str) -> bool:
        """Return whether a run's process can import `module`, and record it as either kind."""
        package = get_top_package(module)
        if module in self._plugin_modules or package in VERSIONED_PACKAGES:
            return True
        if package in self.packages or find_package(package):
            self.packages.add(package)
            return True
        if module in sys.modules:
            self.local_modules.add(module)
        return False


def _is_resolvable_by_name(value: Any) -> bool:
    if isinstance(value, type) and value.__module__ == "builtins":
        return True  # Also those that have no name there, such as the type of functions.
    try:
        return pkgutil.resolve_name(f"{value.__module__}:{value.__qualname__}") is value
    except ValueError, ImportError, AttributeError:
        return False


def _list_members(owner: type | ModuleType) -> list[tuple[str, Any]]:
    return [item for item in sorted(vars(owner).items()) if item[0] not in _IGNORED_MEMBERS]


def _list_bytecode_parts(code: CodeType) -> list[Any]:
    names = (code.co_names, code.co_varnames, code.co_freevars)
    signature = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount)
    return [code.co_code, code.co_consts, code.co_exceptiontable, names, signature]


def _list_global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_global_names(constant)


def _read_closure(function: FunctionType) -> list[Any]:
    """Return the content of each closure cell in a tuple, which is empty if the cell is."""
    return [_reduce_object(cell)[1] for cell in function.__closure__ or ()]


def _reduce_object(value: Any) -> list[Any]:
    """Return what pickle would store of `value`."""
    reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(2)
    if isinstance(reduced, str):
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def validate_module_constants(paths: Collection[Path]) -> None:
    """Raise `TramlabError` if this process changed a constant of a module imported from `paths`.

    A module may be older than its file: a value that an earlier call verified is accepted.
    """
    trees = {}
    for path in paths:
        with suppress(SyntaxError, ValueError):
            trees[str(path)] = ast.parse(path.read_bytes())
    if not trees:
        return
    variables = {*_list_mutated_names(tree) for tree in trees.values()}
    for module in [module for module in list(sys.modules.values()) if type(module) is ModuleType]:
        if (tree := trees.get(vars(module).get("__file__") or "")) is None or not module.__spec__:
            continue
        # Kept on the spec, which a reload replaces. It has the name and digest of each constant.
        verified = vars(module.__spec__).setdefault("_verified_constants", set())
        for name, actual, expected in _list_constants(tree, module, vars(module), variables):
            digest = CodeDigest(actual).digest
            if (name, digest) not in verified and digest != CodeDigest(expected).digest:
                raise TramlabError(
                    f"{name} is {actual!r:.80} in this process, but {expected!r:.80} in "
                    f"{module.__file__}, which the runs import. Make it a setting of the recipe, "
                    "or edit that file and reload the module."
                )
            verified.add((name, digest))


def _list_mutated_names(tree: ast.Module) -> Iterator[str]:
    """Yield the names that the code in `tree` may rebind or mutate. These are no constants."""
    for node in ast.walk(tree):
        match node:
            case ast.Global(names):
                yield from names
            case ast.Attribute(attr=name, ctx=ast.Store() | ast.Del()):
                yield name
            case ast.Call(ast.Attribute(attr=method)) if method in _READ_ONLY_METHODS:
                pass
            case ast.Subscript(target, ctx=ast.Store() | ast.Del()) | ast.Call(
                ast.Attribute(target)
            ):
                while isinstance(target, ast.Subscript):
                    target = target.value
                yield getattr(target, "id", None) or getattr(target, "attr", "")


def _list_bound_names(node: ast.AST) -> Iterator[str]:
    """Yield a name for each binding in the scope `node`, and "*" for a star import."""
    for child in ast.iter_child_nodes(node):
        match child:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                yield name
            case ast.alias(name, alias):
                yield alias or name
            case _:
                yield from _list_bound_names(child)


def _list_constants(
    scope: ast.Module | ast.ClassDef, owner: object, namespace: dict[str, Any], variables: set[str]
) -> Iterator[tuple[str, Any, Any]]:
    """Yield the name, the value in `owner` and the file's value of each constant of `scope`.

    A constant is bound once, to an expression without side effects. `namespace` is the module's.
    """
    binding_counts, members = Counter(_list_bound_names(scope)), vars(owner)
    if "*" in binding_counts:
        return
    # An expression may use the constants before it, at their file's values.
    known = {name: value for name, value in namespace.items() if isinstance(value, ModuleType)}
    for statement in scope.body:
        match statement:
            case ast.ClassDef(name) if binding_counts[name] == 1 and name in members:
                if isinstance(members[name], type) and members[name].__name__ == name:
                    constants = _list_constants(statement, members[name], namespace, variables)
                    for member, actual, value in constants:
                        yield f"{name}.{member}", actual, value
            case ast.Assign([target], expression) | ast.AnnAssign(
                target, value=ast.expr() as expression
            ):
                for name, value in _evaluate_assignment(target, expression, known).items():
                    if binding_counts[name] > 1 or name in variables or name not in members:
                        continue
                    known[name], actual = value, members[name]
                    is_empty = type(value) in (list, set, dict) and not value  # As a registry is.
                    if type(actual) in _ATOMIC_TYPES + _CONTAINER_TYPES and not is_empty:
                        yield name, actual, value


def _evaluate_assignment(
    target: ast.expr, expression: ast.expr, known: dict[str, Any]
) -> dict[str, Any]:
    """Return the values by name, or none if `expression` needs more than `known` and pure calls."""

    def evaluate_node(node: ast.expr) -> Any:
        return eval(ast.unparse(node), dict(known))

    with suppress(Exception):
        for node in reversed(list(ast.walk(expression))):  # The inner nodes first.
            if isinstance(node, ast.Name) and node.id.startswith("__"):
                return {}
            if isinstance(node, ast.Attribute):  # Such as `os.environ`, which may have changed.
                if evaluate_node(node.value) not in (math, np, torch):
                    return {}
            elif isinstance(node, ast.Call):
                function = evaluate_node(node.func)
                if function not in _PURE_FUNCTIONS and function.__module__ != "math":
                    return {}
        value = evaluate_node(expression)
        if isinstance(target, ast.Name):
            return {target.id: value}
        if isinstance(target, ast.Tuple):
            return dict(zip(map(ast.unparse, target.elts), value, strict=True))
    return {}
