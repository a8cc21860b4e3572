"""Sets each lower bound in pyproject.toml to the version in constraints.txt, which is tested."""

import re
from pathlib import Path

locked = dict(re.findall(r"^(\S+)==(\S+)$", Path("constraints.txt").read_text(), re.MULTILINE))
project = Path("pyproject.toml")
requirement = re.compile(r'"(?P<name>[\w-]+)(?P<extras>\[\w+\])?>=[^"]+"')


def raise_bound(match: re.Match[str]) -> str:
    return f'"{match["name"]}{match["extras"] or ""}>={locked[match["name"]]}"'


project.write_text(requirement.sub(raise_bound, project.read_text()))
