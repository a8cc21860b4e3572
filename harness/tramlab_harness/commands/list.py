"""`tramlab list`: the registered plugins, the suites and the built-in missions."""

lazy from tramlab import plugins
lazy from tramlab_missions import suites

from ..report.formatting import Table, get_summary_line
from . import JsonFlag, PluginPaths, Reply, load_plugin_files
lazy from ..config import list_builtin_missions
lazy from ..validation import read_toml


def main(*, plugin: PluginPaths = (), json: JsonFlag = False) -> Reply:
    """Show the optimizers, schedulers, workloads, proposers, suites and missions."""
    load_plugin_files(plugin)
    groups = {
        family: {name: get_summary_line(cls) for name, cls in plugins().get_classes(family).items()}
        for family in ("optimizers", "schedulers", "workloads", "proposers")
    }
    groups["suites"] = {name: ", ".join(members) for name, members in suites.SUITES.items()}
    missions = list_builtin_missions().items()
    groups["missions"] = {name: read_toml(path)["description"] for name, path in missions}
    tables = [
        Table(title.title(), ["name", "description"], [[*row] for row in descriptions.items()])
        for title, descriptions in groups.items()
    ]
    return Reply(groups, tables)
