"""Recipe text with search spaces instead of values, as in `adam(lr=loguniform(0.001, 0.1))`."""

import ast
import math
from collections.abc import Iterator, Mapping
from copy import deepcopy

from ..errors import TramlabError
from .notation import is_search_space, parse_expression
from .spaces import Choice, LogUniform, ScalarValue, Uniform


class RecipeTemplate:
    """A recipe's `text` and its search `spaces`, each named by its dotted path of keywords."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._tree = parse_expression(text)
        self._calls = dict(_iter_named_spaces(self._tree, ""))
        self.spaces = {name: _parse_space(call) for name, call in self._calls.items()}

    def substitute(self, values: Mapping[str, ScalarValue]) -> str:
        """Return the text with `values` in place of the spaces. A `choice` value is text."""
        if not self._calls:
            return self.text
        # As the memo of `deepcopy`, this replaces each space with its value.
        replacements = {
            id(call): parse_expression(str(values[name])) for name, call in self._calls.items()
        }
        return ast.unparse(deepcopy(self._tree, replacements))

    def get_midpoint(self) -> dict[str, ScalarValue]:
        """Return the midpoint of each range and the first option of each choice, by name."""
        return {
            name: space.values[0] if isinstance(space, Choice) else interpolate_range(space, 0.5)
            for name, space in self.spaces.items()
        }


def interpolate_range(space: Uniform, fraction: float) -> float:
    """Return the rounded value at `fraction` (0 to 1) of `space`, on its linear or log scale."""
    value = space.low + fraction * (space.high - space.low)
    if isinstance(space, LogUniform):
        value = space.low * (space.high / space.low) ** fraction
    if isinstance(space.low, int):
        return round(value)
    return round_within(value, space.low, space.high)


def round_within(value: float, low: float, high: float) -> float:
    """Round `value` to three significant digits, and clip it to [`low`, `high`].

    This keeps recipe text short. A range that is narrow relative to `value` gets more digits.
    """
    relative_magnitude = abs(value) / (high - low) if high > low else 0
    digits = 3 + (int(math.log10(relative_magnitude)) if relative_magnitude > 1 else 0)
    return min(max(float(f"{value:.{digits}g}"), low), high)


def _iter_named_spaces(node: ast.AST, name: str) -> Iterator[tuple[str, ast.Call]]:
    """Yield the dotted name and call of each search space in `node`, whose path is `name`."""
    if is_search_space(node):
        yield name, node
        return
    children: list[tuple[object, ast.expr]] = []
    if isinstance(node, ast.Call):
        children = [
            *enumerate(node.args),
            *((keyword.arg, keyword.value) for keyword in node.keywords),
        ]
    elif isinstance(node, ast.Tuple | ast.List):
        children = list(enumerate(node.elts))
    elif isinstance(node, ast.Dict):
        children = [
            (getattr(key, "value", key), child) for key, child in zip(node.keys, node.values)
        ]
    for key, child in children:
        yield from _iter_named_spaces(child, f"{name}.{key}" if name else str(key))


def _parse_space(call: ast.Call) -> Choice | Uniform:
    """Convert a `uniform`, `loguniform` or `choice` call to a validated search space."""
    text, kind = ast.unparse(call), ast.unparse(call.func)
    if kind == "choice":
        if any(is_search_space(inner) for argument in call.args for inner in ast.walk(argument)):
            raise TramlabError(f"The alternatives in {text} cannot hold search spaces themselves.")
        return Choice(*dict.fromkeys(map(ast.unparse, call.args)))
    try:
        low, high = bounds = [ast.literal_eval(argument) for argument in call.args]
        lower_limit = 0 if kind == "loguniform" else -math.inf
        is_valid = all(type(argument) in (int, float) for argument in bounds)
        is_valid = is_valid and lower_limit < low < high < math.inf
    except ValueError, TypeError:
        is_valid = False
    if not is_valid:
        condition = ", both above zero" if kind == "loguniform" else ""
        raise TramlabError(f"{text} needs a lower and a higher number{condition}.")
    # `uniform(0, 1)` means a continuous range, not a choice between two integers.
    number_type = int if type(low) is type(high) is int and high - low > 1 else float
    return (LogUniform if kind == "loguniform" else Uniform)(number_type(low), number_type(high))
