"""Measure, compare and tune recipes. The command line calls these functions too."""

lazy from .commands.compare import Comparison, compare
lazy from .commands.field import FieldResult
lazy from .commands.fit.diagnostic_figures import fit_check
lazy from .commands.grid import GridResult, grid
lazy from .commands.inspect import Inspection, inspect_run
lazy from .commands.rank import RankResult, rank
lazy from .commands.report import load
lazy from .commands.research import ResearchResult
lazy from .commands.result import MissionResult, Result
lazy from .commands.run import run
lazy from .commands.tune import TuningResult, tune
lazy from .commands.worth import worth

__all__ = [
    "Comparison",
    "FieldResult",
    "GridResult",
    "Inspection",
    "MissionResult",
    "RankResult",
    "ResearchResult",
    "Result",
    "TuningResult",
    "compare",
    "fit_check",
    "grid",
    "inspect_run",
    "load",
    "rank",
    "run",
    "tune",
    "worth",
]
