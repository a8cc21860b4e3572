"""The text form of recipes and schedulers: `adam(lr=0.03, schedule=plateau(patience=10))`.

Text is parsed with `ast` and never evaluated.
"""

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, Self, TypeGuard

from ..errors import TramlabError

MAX_NESTING = 16
MAX_LENGTH = 200_000
_SEARCH_SPACES = ("uniform", "loguniform", "choice")


@dataclass(frozen=True)
class CallExpression:
    """A name with its positional and keyword arguments.

    After parsing, an argument that is itself a name or a call remains text. The field that receives
    it parses it according to its type.
    """

    name: str
    positional: tuple[Any, ...] = ()
    keywords: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse `text`, such as "adam(lr=0.01)" or "adam". Invalid text raises `TramlabError`."""
        tree = parse_expression(text)
        call = tree if isinstance(tree, ast.Call) else ast.Call(tree)
        name = ast.unparse(call.func)
        if not all(item.isidentifier() for item in name.split(".")):
            raise TramlabError(
                f"Cannot read {text!r}. Write a name with optional settings, as in adam(lr=0.01)."
            )
        keywords = {str(keyword.arg): _parse_argument(keyword.value) for keyword in call.keywords}
        if len(keywords) < len(call.keywords):
            raise TramlabError(f"A setting is given twice in {text!r}.")
        return cls(name, tuple(map(_parse_argument, call.args)), keywords)

    def __str__(self) -> str:
        parts = [_format_value(value) for value in self.positional]
        parts += [f"{key}={_format_value(value)}" for key, value in self.keywords.items()]
        return f"{self.name}({', '.join(parts)})" if parts else self.name


class TextSerializable:
    """The base of objects whose `str` is a call expression."""

    def to_call(self) -> CallExpression:
        """Return the name and arguments that reconstruct this object."""
        raise NotImplementedError

    def __str__(self) -> str:
        return str(self.to_call())


def get_import_path(definition: Any) -> str:
    """Return the dotted import path of a class or function."""
    return f"{definition.__module__}.{definition.__qualname__}"


def _format_value(value: Any) -> str:
    """Return the text form of the argument `value`."""
    match value:
        case TextSerializable():
            return str(value.to_call())
        case CallExpression():
            return str(value)
        case type() | FunctionType():
            return get_import_path(value)
        case Mapping():
            return (
                "{"
                + ", ".join(f"{key!r}: {_format_value(item)}" for key, item in value.items())
                + "}"
            )
        case tuple([single]):
            return f"({_format_value(single)},)"
        case tuple():
            return f"({', '.join(map(_format_value, value))})"
    return repr(value)


def parse_expression(text: str) -> ast.expr:
    """Parse `text` as one expression, within `MAX_LENGTH` and `MAX_NESTING`."""
    if len(text) > MAX_LENGTH:
        raise TramlabError(
            f"A recipe may have at most {MAX_LENGTH:,} characters, got {len(text):,}."
        )
    try:
        tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise TramlabError(f"Cannot read {text[:200]!r}: {getattr(error, 'msg', error)}") from None
    if (depth := _compute_call_depth(tree)) > MAX_NESTING:
        raise TramlabError(f"Recipes may nest at most {MAX_NESTING} deep, got {depth}.")
    return tree


def _compute_call_depth(tree: ast.AST) -> int:
    """Return the maximum nesting depth of calls in `tree`, without recursion."""
    max_depth = 0
    pending = [(tree, 0)]
    while pending:
        node, depth = pending.pop()
        if isinstance(node, ast.Call):
            depth += 1
        max_depth = max(max_depth, depth)
        pending += [(child, depth) for child in ast.iter_child_nodes(node)]
    return max_depth


def is_search_space(node: ast.AST) -> TypeGuard[ast.Call]:
    """Return whether `node` is a search space such as `uniform(0, 1)`."""
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
        return False
    return node.func.id in _SEARCH_SPACES and bool(node.args) and not node.keywords


def _parse_argument(node: ast.expr) -> Any:
    """Convert the argument `node` to a literal value. Names and calls remain text."""
    if is_search_space(node):
        raise TramlabError(
            f"{ast.unparse(node)} is a search space, which needs tramlab tune, compare --tune or "
            "grid. Here, give one value."
        )
    if isinstance(node, ast.Name | ast.Attribute | ast.Call):
        return ast.unparse(node)
    if isinstance(node, ast.Tuple | ast.List):
        return tuple(map(_parse_argument, node.elts))
    try:
        if isinstance(node, ast.Dict):
            return {
                _parse_argument(key): _parse_argument(item)
                for key, item in zip(node.keys, node.values)
                if key
            }
        return ast.literal_eval(node)
    except ValueError, TypeError:
        raise TramlabError(
            f"{ast.unparse(node)!r} is not a plain value. Write a number, text or a recipe."
        ) from None
