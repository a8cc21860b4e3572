"""`tramlab references`: compute reference NLLs again, and compare them with those in use."""

from pathlib import Path

lazy from tramlab import TramlabError, plugins
lazy from tramlab_missions import suites

from ..report.formatting import Table
from . import JsonFlag, PluginPaths, Reply, load_plugin_files
lazy from ..storage.ownership import ForeignFileError
lazy from ..storage.serialization import write_json
lazy from ..workloads.prepared import prepare_workload
lazy from ..workloads.references import compute_references, read_references


def main(
    *workloads: str, out: Path | None = None, plugin: PluginPaths = (), json: JsonFlag = False
) -> Reply:
    """Compute workloads' references again, and show how far they are from those in use.

    Parameters
    ----------
    workloads
        By default, all but those of the suites, whose references are frozen.
    out
        A directory to write them to, as NAME.json. Only earlier references are overwritten.
    """
    load_plugin_files(plugin)
    frozen = {*suites.WORKLOADS, *suites.SUITES}
    if rejected := frozen.intersection(workloads):
        raise TramlabError(
            f"The references of {min(rejected)} are frozen with version {suites.VERSION} of the "
            "suites. To test it, use tramlab worth."
        )
    data, rows = {}, []
    for name in workloads or [n for n in plugins().get_classes("workloads") if n not in frozen]:
        current = prepare_workload(name)
        assert current.source is not None
        computed = compute_references(current.source)
        if out:
            path = out / f"{name}.json"
            if path.exists(follow_symlinks=False) and read_references(path) is None:
                raise ForeignFileError(path)
            out.mkdir(parents=True, exist_ok=True)
            write_json(path, computed)
        changes = [computed.references[node] - nll for node, nll in current.references.items()]
        values = {
            "noise": computed.noise,
            "spread": computed.spread,
            "tight": current.tight,
            "practical": current.practical,
            "largest_change": max(map(abs, changes)),
        }
        data[name] = {"references": computed.references, **values}
        rows.append([name, *(f"{value:.2g}" for value in values.values())])
    columns = ["workload", "noise", "spread", "tight", "practical", "largest change"]
    return Reply(data, [Table("References", columns, rows)])
