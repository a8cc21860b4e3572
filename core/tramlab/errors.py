"""Exceptions, warnings, and helpers for their messages."""

from collections.abc import Iterable
lazy import difflib


class TramlabError(ValueError):
    """Raised for invalid input, before any state has changed.

    The message names the cause and the remedy.
    """


class UnsupportedError(TramlabError):
    """Raised when a recipe does not support a node that it is asked to fit."""


class FitWarning(UserWarning):
    """Issued when a fit has finished but a node's result is unreliable."""


class PluginWarning(UserWarning):
    """Issued when a plugin cannot be loaded. Other plugins remain available."""


def suggest_name(name: object, choices: Iterable[object]) -> str:
    """Return a sentence that suggests the closest of `choices` to `name`, or lists them."""
    choices_by_key = {_normalize_name(choice): choice for choice in choices}
    if matches := difflib.get_close_matches(_normalize_name(name), choices_by_key, n=1, cutoff=0.5):
        return f"Did you mean {choices_by_key[matches[0]]!r}?"
    return f"Choose from {format_names(choices_by_key.values())}."


def format_names(names: Iterable[object], limit: int = 20) -> str:
    """Return the first `limit` of `names`, quoted and comma-separated, and a count of the rest."""
    quoted = [repr(name) for name in names]
    suffix = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + suffix


def _normalize_name(name: object) -> str:
    """Return `name` stripped and case-folded, for fuzzy matching."""
    return str(name).strip().casefold()
