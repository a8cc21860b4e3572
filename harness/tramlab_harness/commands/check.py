"""`tramlab check`: test a recipe against the plugin contract."""

from . import JsonFlag, PluginPaths, Reply
lazy from ..kit.check import check


def main(recipe: str, /, *, plugin: PluginPaths = (), json: JsonFlag = False) -> Reply:
    """Test that a recipe keeps the plugin contract. Exit code 1 if it does not.

    Parameters
    ----------
    recipe
        Such as "adam(lr=0.03)".
    """
    findings = check(recipe, plugin)
    has_passed = all(finding.passed for finding in findings)
    lines = [
        f"ok      {name}" if passed else f"FAILED  {name}: {message}"
        for name, passed, message in findings
    ]
    checks = [finding._asdict() for finding in findings]
    data = {"recipe": recipe, "passed": has_passed, "checks": checks}
    return Reply(data, lines, 0 if has_passed else 1)
