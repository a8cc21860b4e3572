"""The base of all result types, and the result of a mission, which several commands return."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Self

lazy import pandas as pd

lazy from tramlab import TramlabError

from ..console import escape_control_characters
from ..report.formatting import Table
from . import Reply
lazy from ..report import causal_queries, page, study_figures, tables
lazy from ..report.leaderboard_figures import MAX_PLOTTED_BOARDS, LeaderboardPlotter
lazy from ..report.page import Section
lazy from ..report.plotting import ReportFigure, SeriesStyles, use_style
lazy from ..report.summary import MergedResults, MissionSummary, summarize_results
lazy from ..statistics.sequential_test import Decision
lazy from ..statistics.studies import FusionStudy
lazy from ..storage.directory import REPORT_FILE, read_manifest
lazy from ..storage.ownership import write_owned_files
lazy from ..storage.schema import ComparisonRole, Run, RunStatus
lazy from ..storage.serialization import to_arrow_table, to_jsonable

_MAX_NOTEBOOK_FIGURES = 3


class Result(ABC):
    """The content of a result directory when it was read. A notebook shows its tables and figures.

    Parameters
    ----------
    folder
        The result directory.
    runs
        The runs in it.

    Attributes
    ----------
    folder
        The result directory.
    summary
        All findings, as dataclasses.
    """

    summary: Any
    _subject = "report"  # In the title of its page.

    def __init__(self, folder: Path, runs: Sequence[Run]) -> None:
        self.folder = folder
        self._runs = runs

    @property
    def verdict(self) -> Decision | None:
        """One of "confirmed", "rejected" and "inconclusive", or None if none was asked for."""
        return None

    @property
    @abstractmethod
    def speedup(self) -> float | None:
        """The speedup over the baseline, as the geometric mean over the workloads."""

    @cached_property
    def runs(self) -> pd.DataFrame:
        """One row for each run, with the columns of `runs.parquet`."""
        return to_arrow_table(Run, self._runs).to_pandas()

    @property
    def answer(self) -> list[str]:
        """The outcome, in sentences."""
        return self.summary.answer

    @property
    def report(self) -> Path:
        """The path of the HTML page with all tables and figures."""
        return self.folder / REPORT_FILE

    @abstractmethod
    def tables(self) -> list[Table]:
        """Return the main tables. Each has a `title`, `columns` and `rows` of text."""

    def pictures(self) -> list[ReportFigure]:
        """Return the main figures. Each has a `name`, a `caption` and a matplotlib `figure`."""
        with use_style():
            return self._plot_main_figures()

    @abstractmethod
    def _plot_main_figures(self) -> list[ReportFigure]:
        """Return the figures that a notebook shows."""

    @abstractmethod
    def _build_sections(self) -> list[Section]:
        """Return all tables and figures, in the order of the page."""

    def _get_data_frames(self) -> dict[str, pd.DataFrame]:
        """Return the numbers behind the figures, by file name."""
        return {}

    def write_report(self, out: Path) -> None:
        """Write `report.html` and `plots/`.

        Parameters
        ----------
        out
            The output directory.

        Raises
        ------
        TramlabError
            If a file that tramlab did not write would be overwritten. Nothing is then written.
        """
        with use_style():
            page.write_page(Path(out), self._subject, self.answer, self._build_sections())

    def export(self, out: str | Path | None = None) -> list[Path]:
        """Write every figure as PDF and SVG, and every table as LaTeX and CSV. Return the paths.

        Parameters
        ----------
        out
            The output directory. None is `paper/` in the result directory.

        Raises
        ------
        TramlabError
            If a file that tramlab did not write would be overwritten. Nothing is then written.
        """
        with use_style():
            files = page.render_paper_files(self._build_sections())
        for name, frame in self._get_data_frames().items():
            files[f"{name}.csv"] = page.to_escaped_csv(frame)
        return write_owned_files(Path(out or self.folder / page.PAPER_DIRECTORY), files)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Result):
            return NotImplemented
        return (type(self), self.summary, self._runs) == (type(other), other.summary, other._runs)

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} in {self.folder}", *self.answer]
        for table in self.tables():
            if table.rows:
                frame = pd.DataFrame(table.rows, columns=table.columns)
                lines += ["", table.title, frame.to_string(index=False)]
        return escape_control_characters("\n".join(lines))

    def _repr_html_(self) -> str:
        section = Section("", tables=self.tables(), figures=self.pictures())
        return page.render_notebook_html(self.answer, section)


def build_reply(result: Result, data: object = None, exit_code: int = 0) -> Reply:
    """Return the reply for `result`. Its JSON is the dataclass `data`, by default the summary."""
    tuning = result.summary.tuning if type(result) is MissionResult else {}
    winners = [f"Tuned {name}: {summary.winner}" for name, summary in tuning.items()]
    parts: list[str | Table] = [*result.tables(), *winners, *result.answer]
    parts.append(f"Report: {result.report}")
    return Reply(to_jsonable(data or result.summary) | {"out": result.folder}, parts, exit_code)


def read_finished_command(directory: Path) -> str:
    """Return the command that reproduces `directory`. Raises `TramlabError` if it is unfinished."""
    manifest = read_manifest(directory)
    if not manifest.finished:
        raise TramlabError(f"{directory} is not finished. Run again: {manifest.command}")
    return manifest.command


class MissionResult(Result):
    """Recipes that were measured on workloads. `run` and `load` return it.

    Parameters
    ----------
    folder
        The result directory.
    merged
        The runs of one or more directories.
    """

    summary: MissionSummary

    def __init__(self, folder: Path, merged: MergedResults) -> None:
        super().__init__(folder, merged.runs)
        self._merged = merged
        self.summary = summarize_results(merged)

    @classmethod
    def reported(cls, folder: Path) -> Self:
        """Read a result directory, write its report, and return the result.

        Parameters
        ----------
        folder
            The result directory.
        """
        result = cls(folder, MergedResults.from_directories([folder]))
        result.write_report(folder)
        return result

    @property
    def speedup(self) -> float | None:
        """The speedup of the leading untuned recipe. It is 1 if that is the baseline."""
        leader = self.summary.overall[0].entries[0]
        return 1.0 if leader.is_baseline else leader.speedup

    @cached_property
    def leaderboard(self) -> pd.DataFrame:
        """One row for each workload and recipe, with its median costs, hits and speedup."""
        return pd.DataFrame(
            {"workload": board.workload, "track": board.track, **to_jsonable(standing)}
            for board in self.summary.leaderboards
            for standing in board.entries
        )

    def tables(self) -> list[Table]:
        boards, study = self.summary.leaderboards, self.summary.study
        if study:
            main_tables = [tables.tabulate_study(study)]
        else:
            main_tables = [tables.tabulate_leaderboard(board, is_wide=False) for board in boards]
            main_tables += [
                tables.tabulate_ranking(ranking)
                for ranking in self.summary.overall
                if any(standing.workloads > 1 for standing in ranking.entries)
            ]
            main_tables += causal_queries.tabulate_errors(boards)
        # "unsupported" is worth showing only for a recipe that runs on no workload.
        supported = {s.label for board in boards for s in board.entries if s.supported}
        faults = [
            failure
            for failure in self.summary.failures
            if failure.status is not RunStatus.MISS
            and not (failure.status is RunStatus.UNSUPPORTED and failure.label in supported)
        ]
        return main_tables + tables.tabulate_failures(faults)

    def _get_data_frames(self) -> dict[str, pd.DataFrame]:
        frames = {"leaderboard": self.leaderboard}
        if any(run.queries for run in self._runs):
            frames["causal-queries"] = causal_queries.build_query_frame(self._runs)
        return frames

    def _plot_main_figures(self) -> list[ReportFigure]:
        if self.summary.study:
            return study_figures.plot_study(self.summary.study)
        plotter = LeaderboardPlotter(self._merged, self.summary.leaderboards)
        curves = list(islice(plotter.plot_learning_curves(), _MAX_NOTEBOOK_FIGURES))
        return curves or list(map(plotter.plot_profiles, self.summary.overall))

    def _build_sections(self) -> list[Section]:
        merged, study, failures = self._merged, self.summary.study, self.summary.failures
        sections = [Section("Verdict", tables=list(map(tables.tabulate_verdict, merged.verdicts)))]
        if study:
            figures = study_figures.plot_study(study)
            sections.append(Section("Study", "", [tables.tabulate_study(study)], figures))
        if isinstance(study, FusionStudy):  # Its few epochs aim at no target.
            failures = [failure for failure in failures if failure.status is not RunStatus.MISS]
        else:
            sections += [self._build_leaderboard_section(), *self._build_figure_sections()]
        machines = sorted({f"{run.hardware}: {run.versions}" for run in merged.runs})
        missions = [f"# {json.dumps(m.mission, ensure_ascii=False)}" for m in merged.manifests]
        commands = "\n".join([*self.summary.commands, "", "# The mission:", *missions])
        return [
            *sections,
            Section("Failures", tables=tables.tabulate_failures(failures)),
            Section("Reproduce", "; ".join(machines), code=commands),
        ]

    def _build_leaderboard_section(self) -> Section:
        recipes = {run.role: run.recipe for run in self._runs}
        sides = f"The baseline is {recipes.get(ComparisonRole.BASELINE, self._merged.baseline)}."
        if ComparisonRole.CANDIDATE in recipes:
            sides += f" The candidate is {recipes[ComparisonRole.CANDIDATE]}."
        text = (
            "Time and work to target are counted up to where the gap stays within the target. "
            f"Work is in forward passes of one row. {sides} "
            "A miss is infinite in a median. In a speedup it counts as its budget, which makes "
            "that a bound (≥ or ≤) if only one side missed, and unknown if both missed on most "
            "seeds. A negative final gap lies below the references."
        )
        boards = self.summary.leaderboards
        shows_machine = len({board.machine for board in boards}) > 1
        section_tables = list(map(tables.tabulate_ranking, self.summary.overall))
        section_tables += [tables.tabulate_leaderboard(b, True, shows_machine) for b in boards]
        return Section("Leaderboard", text, section_tables)

    def _build_query_sections(self, styles: SeriesStyles) -> list[Section]:
        boards = self.summary.leaderboards
        plotter = causal_queries.QueryPlotter(boards[:MAX_PLOTTED_BOARDS], styles)
        text = (
            "Each query is evaluated at the weights that the fit returned, and compared with the "
            "workload's true value. The error of a curve is the maximum over its grid."
        )
        error_tables = list(causal_queries.tabulate_errors(boards))
        return [
            Section("Causal queries", text, error_tables, list(plotter.plot_estimates())),
            Section(
                "Causal error beside time",
                tables=list(causal_queries.tabulate_estimates(boards)),
                figures=list(plotter.plot_errors_against_time()),
            ),
        ]

    def _build_figure_sections(self) -> list[Section]:
        rankings, tuning = self.summary.overall, self._merged.tuning
        plotter = LeaderboardPlotter(self._merged, self.summary.leaderboards)
        metric = rankings[0].metric
        return [
            *self._build_query_sections(plotter.styles),
            Section(f"Gap against {metric}", figures=list(plotter.plot_learning_curves())),
            Section("Performance profiles", figures=list(map(plotter.plot_profiles, rankings))),
            Section("Per-node attribution", figures=list(plotter.plot_node_attribution())),
            Section(
                "Tuning",
                "Winners were measured again on new seeds.",
                tables.tabulate_tuning(tuning.summaries),
                list(study_figures.plot_tuning(tuning, plotter.styles, metric)),
            ),
            Section("Causal error beside NLL", figures=list(plotter.plot_causal_errors())),
        ]
