"""`tramlab report` and `load`: read result directories back, each as its own result type."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

lazy from tramlab import TramlabError

from . import Flag, JsonFlag, Reply
from .compare import Comparison
from .result import MissionResult, Result, build_reply
from .tune import TuningResult
lazy from ..report.summary import MergedResults
lazy from ..storage.directory import MANIFEST_FILE, VERDICT_FILE, read_manifest
lazy from .field import FieldResult
lazy from .grid import GridResult
lazy from .rank import RankResult
lazy from .research import ResearchResult

_MERGED_REPORT_DIRECTORY = Path("out", "report")


def _get_unmergeable_type(directory: Path) -> Callable[[Path], Result] | None:
    """Return the result type of `directory` if its kind of mission cannot be merged."""
    match read_manifest(directory).parse_header().kind:  # A dict would resolve every lazy import.
        case "research":
            return ResearchResult
        case "field":
            return FieldResult
        case "rank":
            return RankResult
        case "grid":
            return GridResult
    return None


def load(folder: str | Path) -> Result:
    """Read the result that a call or a command stored. Nothing is run or written.

    Parameters
    ----------
    folder
        A result directory of any release. It need not have `traces.parquet`.

    Returns
    -------
    The subclass of `Result` that the call which wrote the directory returns.

    Raises
    ------
    TramlabError
        If `folder` is not a result directory, is damaged, or is from a newer release.
    """
    directory = Path(folder)
    if result_type := _get_unmergeable_type(directory):
        return result_type(directory)
    merged = MergedResults.from_directories([directory], requires_traces=False)
    if not (directory / VERDICT_FILE).exists():
        return MissionResult(directory, merged)
    is_one_search = len(merged.tuning.summaries) == 1  # `compare` tunes both sides or neither.
    return (TuningResult if is_one_search else Comparison)(directory, merged)


def main(
    *directories: Path,
    out: Path | None = None,
    target: Annotated[float | None, Parameter(alias="--practical")] = None,
    tight: float | None = None,
    paper: Flag = False,
    json: JsonFlag = False,
) -> Reply:
    """Write tables, figures and the page again from stored results, merging directories.

    Parameters
    ----------
    directories
        Result directories. They are only read, apart from a single directory's own report.
    out
        Where to write. By default the directory itself, or out/report when merging or rescoring.
    target
        Rescore for this practical target.
    tight
        Rescore for this tight target.
    paper
        Also write every figure as PDF and SVG, and every table as LaTeX and CSV, under paper/.
    """
    if not directories:
        raise TramlabError("Name at least one result directory.")
    is_unchanged = len(directories) == 1 and target is None and tight is None
    out = out or (directories[0] if is_unchanged else _MERGED_REPORT_DIRECTORY)
    is_in_place = is_unchanged and out.resolve() == directories[0].resolve()
    if (out / MANIFEST_FILE).exists() and not is_in_place:
        raise TramlabError(f"{out} holds a mission's own results. Choose another --out.")
    result: Result
    if not any(map(_get_unmergeable_type, directories)):
        result = MissionResult(out, MergedResults.from_directories(directories, target, tight))
    elif is_unchanged:
        result = load(directories[0])
        result.folder = out
    else:
        raise TramlabError(
            "A research, field, rank or grid result cannot be merged or rescored. Report it alone."
        )
    result.write_report(out)
    reply = build_reply(result)
    if not paper:
        return reply
    paths = result.export()
    line = f"For a paper: {len(paths)} files in {paths[0].parent}"
    return Reply(reply.data | {"paper": paths}, [*reply.parts, line])
