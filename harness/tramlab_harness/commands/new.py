"""`tramlab new`: create a plugin package from the templates in `plugin_tools`."""

import keyword
import re
import shlex
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

lazy from jinja2 import Template

lazy from tramlab import Recipe, TramlabError, plugins
lazy from tramlab_missions import suites

from . import JsonFlag, Reply

_TEMPLATE_DIRECTORY = Path(__file__).parents[1] / "plugin_tools" / "template"
_OPTIMIZER_FILE = "src/tramlab_{name}/__init__.py"
_WORKFLOW_FILE = ".github/workflows/test.yml"
_TEMPLATE_TARGETS = frozendict(
    {
        "pyproject.toml.jinja": "pyproject.toml",
        "README.md.jinja": "README.md",
        "plugin.py.jinja": _OPTIMIZER_FILE,
        "test.py.jinja": "tests/test_{name}.py",
        "workflow.yml.jinja": _WORKFLOW_FILE,
    }
)
_NAME_PATTERN = re.compile(r"[A-Za-z](\w{0,60}[A-Za-z0-9])?", re.ASCII)  # For Python and pip.
_RESERVED_NAMES = ("plugins", "harness", "missions")  # Each is a package tramlab_NAME already.


def main(
    name: str, /, *, out: Path | None = None, source: str | None = None, json: JsonFlag = False
) -> Reply:
    """Create an installable plugin package with one optimizer.

    Parameters
    ----------
    name
        The optimizer's name. A hyphen becomes an underscore.
    out
        The package's directory, which must be new or empty. By default, NAME.
    source
        The git+https:// URL from which the package's workflow installs tramlab. By default, the
        repository that this installation came from.
    """
    directory, optimizer_name = out or Path(name), _to_optimizer_name(name)
    source = source or _find_tramlab_source()
    paths = _write_package(optimizer_name, directory, source)
    optimizer_path = directory / _OPTIMIZER_FILE.format(name=optimizer_name)
    # pip would look up a bare name in the package index.
    location = str(directory) if directory.is_absolute() else f"./{directory}"
    lines = [
        f"Wrote {directory}. The method is in {optimizer_path}. Next:",
        f"  pip install -e {shlex.quote(f'{location}[test]')}",
        f"  tramlab check {optimizer_name}",
        f"  tramlab compare {optimizer_name} --metric work",
    ]
    if not source:
        lines.append(f"Set TRAMLAB_SOURCE in {directory / _WORKFLOW_FILE} to tramlab's git URL.")
    return Reply({"name": optimizer_name, "folder": directory, "files": paths}, lines)


def _to_optimizer_name(name: str) -> str:
    """Return `name` with underscores for hyphens. Raise `TramlabError` if invalid or taken."""
    identifier = name.replace("-", "_")
    if not _NAME_PATTERN.fullmatch(identifier) or keyword.iskeyword(identifier):
        raise TramlabError(
            f"{name!r} is not a valid optimizer name. "
            "Use letters, digits and underscores, as in my_optimizer."
        )
    if identifier in plugins().get_classes("optimizers") or identifier in _RESERVED_NAMES:
        raise TramlabError(f"The name {identifier!r} is taken. Choose another.")
    return identifier


def _find_tramlab_source() -> str:
    """Return a pip URL of the repository that tramlab was installed or cloned from, or ""."""
    origin = metadata.distribution("tramlab").origin
    url, revision = getattr(origin, "url", ""), ""
    if vcs_info := getattr(origin, "vcs_info", None):
        revision = f"@{vcs_info.commit_id}"
    elif url.startswith("file:"):
        git_directory = Path.from_uri(url) / ".git"
        command = ["git", f"--git-dir={git_directory}", "config", "--local", "remote.origin.url"]
        with suppress(OSError):
            url = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    else:
        return ""
    parts = urlsplit(re.sub(r"^([^/:]+):(?!/)", r"ssh://\1/", url))  # As in git@host:owner/name.
    if not parts.hostname:
        return ""
    # The file gets published, so it has no user name or password.
    port = f":{parts.port}" if parts.port and parts.scheme == "https" else ""
    return f"git+https://{parts.hostname}{port}{parts.path}{revision}"


def _write_package(name: str, directory: Path, source: str) -> list[Path]:
    """Render the templates for the optimizer `name` into `directory`, and return the paths."""
    if directory.exists() and any(directory.iterdir()):
        raise TramlabError(f"{directory} is not empty. Choose another directory with --out.")
    class_name, baseline = name.title().replace("_", "") + "Recipe", Recipe.parse(suites.BASELINE)
    paths = []
    for template_name, target in _TEMPLATE_TARGETS.items():
        text = (_TEMPLATE_DIRECTORY / template_name).read_text("utf-8")
        template = Template(text, keep_trailing_newline=True)
        path = directory / target.format(name=name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            template.render(name=name, class_name=class_name, baseline=baseline, source=source),
            "utf-8",
        )
        paths.append(path)
    return paths
