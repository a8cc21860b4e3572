"""The conformance check that every recipe should pass."""

import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from tramlab import FitWarning, Recipe, plugins

from ..execution.child import format_plugin_error
from ..plugin_tools.contract import ContractChecker, ContractViolationError
from ..plugin_tools.monitors import intercept_hard_exit, monitor_global_settings
from ..system import limit_threads


class Finding(NamedTuple):
    """The result of one conformance check.

    Attributes
    ----------
    check
        The name of the check, such as "is deterministic".
    passed
        Whether the recipe passed it.
    message
        What to change in the recipe. It is empty if the check passed.
    """

    check: str
    passed: bool
    message: str


def check(recipe: str | Recipe, plugin_files: Iterable[Path] = ()) -> list[Finding]:
    """Test `recipe` against the plugin contract, in this process and on one thread.

    It fits a small DAG of continuous and ordinal nodes with every kind of edge, and skips the
    nodes that the recipe does not support.

    Parameters
    ----------
    recipe
        A recipe, or text such as "adam(lr=0.03)".
    plugin_files
        Plugin files to load first. Their imports are checked for changes to global settings, as
        are those of installed plugins that are not loaded yet.

    Returns
    -------
    One finding for each check, in order. If the first, "runs", fails, it is the only one. A recipe
    that raises or exits in a fit fails that check, and does not raise here.

    Raises
    ------
    TramlabError
        If a plugin file cannot be loaded, or `recipe` cannot be parsed.
    """
    with (
        limit_threads(1),
        intercept_hard_exit(),
        monitor_global_settings() as monitor,
        warnings.catch_warnings(action="ignore", category=FitWarning),
    ):
        for path in plugin_files:
            plugins().load_file(path)
        checker = ContractChecker(Recipe.parse(recipe), monitor)
        findings = (_run_check(name, method) for name, method in checker.get_checks().items())
        first = next(findings)
        return [first, *findings] if first.passed else [first]


def _run_check(name: str, method: Callable[[], None]) -> Finding:
    """Call the check `method`, and convert an exception or an exit to a failed finding."""
    try:
        method()
    except ContractViolationError as violation:
        return Finding(name, False, str(violation))
    except SystemExit as error:
        advice = "It ends the whole process. Return a Status or raise an error instead"
        return Finding(name, False, f"{advice}: {format_plugin_error(error)}")
    except Exception as error:
        return Finding(name, False, f"Fix this error: {format_plugin_error(error)}")
    return Finding(name, True, "")
