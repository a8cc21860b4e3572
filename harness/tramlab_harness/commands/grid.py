"""`tramlab grid`: a recipe's speedup on a grid over one or two of its settings."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Unpack

lazy import numpy as np
lazy import pandas as pd
lazy from matplotlib.figure import Figure

lazy from tramlab import Choice, TramlabError, Uniform
lazy from tramlab.toolkit import RecipeTemplate, interpolate_range

from ..config import Config, RecipeSource, WorkloadSource, format_recipe
from ..report.formatting import Table
from ..report.tables import FailureGroup, format_speedup, group_failures, tabulate_failures
from ..statistics.runs import compute_geometric_mean, group_by
from ..statistics.sequential_test import SequentialTest, StoppingCriteria
from ..statistics.speedup import Speedup
from ..storage.schema import ComparisonRole, Run, RunStatus
from . import (
    DEFAULT_MEASUREMENT,
    JsonFlag,
    MeasurementFlags,
    MeasurementOptions,
    Reply,
    start_workers,
)
from .result import Result, build_reply, read_finished_command
lazy from ..execution.session import create_run_config, open_session
lazy from ..report import plotting
lazy from ..report.page import Section
lazy from ..report.plotting import ReportFigure, wrap_label
lazy from ..storage.directory import GRID_FILE
lazy from ..storage.serialization import read_json, to_jsonable, write_json
lazy from ..storage.tables import read_runs

_MAX_POINTS = 30


@dataclass(frozen=True, kw_only=True)
class SettingsGrid:
    """The content of `grid.json`."""

    template: str  # The recipe's text, with its search spaces.
    axes: dict[str, list[str]]  # Each setting's values, as text.

    @classmethod
    def from_template(cls, text: str, point_count: int) -> SettingsGrid:
        """Give each range in `text` `point_count` evenly spaced values, and a choice its own."""
        spaces = RecipeTemplate(text).spaces
        if not 1 <= len(spaces) <= 2:
            raise TramlabError(
                "A grid needs one or two search spaces in the recipe's text, as in "
                f"adam(lr=loguniform(0.003, 0.3)). This one has {len(spaces)}."
            )
        if not (isinstance(point_count, int) and 2 <= point_count <= _MAX_POINTS):
            raise TramlabError(f"points must be from 2 to {_MAX_POINTS}, got {point_count!r}.")
        axes = {name: _list_values(space, point_count) for name, space in spaces.items()}
        return cls(template=text, axes=axes)

    def list_recipes(self) -> dict[tuple[str, ...], str]:
        """Return each point's recipe text, by its values. The last setting varies fastest."""
        template = RecipeTemplate(self.template)
        points = product(*self.axes.values())
        return {point: template.substitute(dict(zip(self.axes, point))) for point in points}


def _list_values(space: Choice | Uniform, point_count: int) -> list[str]:
    if isinstance(space, Choice):
        return list(map(str, space.values))
    values = (interpolate_range(space, index / (point_count - 1)) for index in range(point_count))
    return list(dict.fromkeys(map(str, values)))


@dataclass(frozen=True, kw_only=True)
class GridPoint(Speedup):
    """One point's speedups over the baseline, with misses at their budget."""

    values: dict[str, str]
    recipe: str
    hits: int
    runs: int
    by_workload: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class GridSummary:
    """The findings of a grid. `tramlab grid --json` prints this."""

    answer: list[str]
    metric: str
    axes: dict[str, list[str]]
    points: list[GridPoint]
    best: GridPoint
    faults: list[FailureGroup]


class GridResult(Result):
    """A recipe's speedup at each point of a grid over its settings. `grid` and `load` return it.

    Parameters
    ----------
    folder
        The result directory of a finished `grid`.
    """

    summary: GridSummary
    _subject = "grid"

    def __init__(self, folder: Path) -> None:
        self._command = read_finished_command(folder)
        super().__init__(folder, read_runs(folder))
        grid, metric = read_json(SettingsGrid, folder / GRID_FILE), self._runs[0].metric
        points = list(_evaluate_points(grid, self._runs))
        best = max(points, key=lambda point: (point.hits > 0, point.speedup or 0))
        answer = ["No point of the grid reached the target."]
        if best.hits:
            answer = [
                f"The best point is {best.recipe}, at {format_speedup(best)} in {metric}.",
                "The best of many is a little lucky: tramlab compare judges it on more draws.",
            ]
        faults = [f for f in group_failures(self._runs) if f.status is not RunStatus.MISS]
        self.summary = GridSummary(
            answer=answer, metric=metric, axes=grid.axes, points=points, best=best, faults=faults
        )

    @property
    def speedup(self) -> float | None:
        """The speedup of the best point."""
        return self.summary.best.speedup

    @cached_property
    def points(self) -> pd.DataFrame:
        """One row for each point, with its values and its speedups."""
        return pd.json_normalize(to_jsonable(self.summary.points))

    def tables(self) -> list[Table]:
        column = f"speedup in {self.summary.metric} (95%)"
        records = [
            point.values | {column: format_speedup(point), "hits": f"{point.hits}/{point.runs}"}
            for point in self.summary.points
        ]
        return [Table.from_records("Sensitivity", records), *tabulate_failures(self.summary.faults)]

    def _get_data_frames(self) -> dict[str, pd.DataFrame]:
        return {"points": self.points}

    def _plot_main_figures(self) -> list[ReportFigure]:
        caption = (
            "The geometric mean over the workloads. A miss counts as the budget, so a setting "
            "that always misses shows as a flat floor."
        )
        plot = _plot_curve if len(self.summary.axes) == 1 else _plot_heatmap
        return [ReportFigure("sensitivity", caption, plot(self.summary))]

    def _build_sections(self) -> list[Section]:
        return [
            Section("Sensitivity", figures=self._plot_main_figures()),
            Section("Points", tables=self.tables()),
            Section("Reproduce", code=self._command),
        ]


def _evaluate_points(grid: SettingsGrid, runs: Sequence[Run]) -> Iterator[GridPoint]:
    baseline_runs = [run for run in runs if run.role == ComparisonRole.BASELINE]
    by_name = group_by(runs, lambda run: run.contestant)
    criteria = StoppingCriteria(seed_count=len({run.seed for run in runs}))
    for values, recipe in grid.list_recipes().items():
        point_runs = by_name.get(recipe, [])
        test = SequentialTest([*point_runs, *baseline_runs], criteria)
        yield GridPoint(
            values=dict(zip(grid.axes, values)),
            recipe=recipe,
            **vars(test.speedup),
            hits=sum(run.hit for run in point_runs),
            runs=len(point_runs),
            by_workload={
                name: compute_geometric_mean([pair.ratio for pair in pairs])
                for name, pairs in test.strata.items()
                if pairs
            },
        )


def _plot_curve(summary: GridSummary) -> Figure:
    ((setting, values),) = summary.axes.items()
    points, ticks = summary.points, range(len(values))
    figure = plotting.create_figure(7.5, 4)
    axes = figure.subplots()
    workloads = list({**point.by_workload for point in points})
    styles = plotting.SeriesStyles(workloads)
    for name in workloads if len(workloads) > 1 else []:
        curve = [point.by_workload.get(name, np.nan) for point in points]
        axes.plot(ticks, curve, **styles.get_line_style(name), lw=0.8, label=wrap_label(name, 24))
    mean, low, high = np.array(
        [(point.speedup, point.low, point.high) for point in points], float
    ).T
    missed = np.array([point.hits < point.runs for point in points])
    if (indices := np.flatnonzero(~missed & ~np.isnan(low))).size:  # A bound has no interval.
        axes.vlines(indices, low[indices], high[indices], "#bbbbbb", lw=6, label="95% interval")
    label = wrap_label(workloads[0], 24) if len(workloads) == 1 else "all workloads"
    axes.plot(ticks, mean, "o-", color="black", linewidth=2, label=label)
    if missed.any():
        bounds = np.flatnonzero(missed), mean[missed]
        axes.plot(*bounds, "kv", markerfacecolor="white", ms=10, label="at most: runs missed")
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set_xticks(ticks, [wrap_label(value, 16) for value in values])
    axes.set(xlabel=setting, ylabel=f"speedup in {summary.metric} over the baseline")
    plotting.set_log_scale(axes, "y")
    plotting.add_legend(figure)
    return figure


def _plot_heatmap(summary: GridSummary) -> Figure:
    (x_setting, columns), (y_setting, rows) = summary.axes.items()
    shape = (len(columns), len(rows))
    ratios = np.array([point.speedup for point in summary.points], float).reshape(shape).T
    missed = np.array([point.hits < point.runs for point in summary.points]).reshape(shape).T
    figure = plotting.create_figure(max(5, 2 + 0.7 * len(columns)), 1.5 + 0.5 * len(rows))
    axes = figure.subplots()
    labels = ([wrap_label(value, 24) for value in values] for values in (rows, columns))
    plotting.draw_ratio_heatmap(axes, ratios, missed, *labels)
    title = f"Speedup in {summary.metric} over the baseline\n(≤: some runs missed)"
    axes.set(xlabel=x_setting, ylabel=y_setting, title=title)
    return figure


def grid(
    recipe: str,
    baseline: RecipeSource | None = None,
    workloads: WorkloadSource | Iterable[WorkloadSource] = (),
    *,
    points: int = 5,
    seeds: int = 2,
    **options: Unpack[MeasurementOptions],
) -> GridResult:
    """Measure `recipe` beside `baseline` on a grid over one or two of its settings.

    Parameters
    ----------
    recipe
        Text with one or two search spaces, such as "adam(lr=loguniform(0.003, 0.3))".
    baseline
        The recipe that speedups refer to. None is Adam, tuned over the standard suite.
    workloads
        Names, `Workload` objects or classes, or workload tables. By default, the standard suite.
    points
        The number of values in each range, from 2 to 30.
    seeds
        The number of draws of each workload.

    Returns
    -------
    The speedup at each point.

    Raises
    ------
    TramlabError
        For an invalid argument, or a `recipe` without one or two search spaces.
    """
    with start_workers(options) as pool:
        arguments = {"baseline": baseline, "points": points, "seeds": seeds, "workloads": workloads}
        config = Config.from_arguments("grid", [recipe], arguments | options)
        settings = SettingsGrid.from_template(format_recipe(recipe), points)
        run_configs = [
            create_run_config(config, config.baseline).with_role(ComparisonRole.BASELINE)
        ]
        run_configs += [
            replace(create_run_config(config, text), role=ComparisonRole.CANDIDATE)
            for text in settings.list_recipes().values()
        ]
        with open_session("grid", config, pool, run_configs, grid=settings.axes) as session:
            write_json(session.directory.path / GRID_FILE, settings)
            session.runner.run_paired(
                session.workloads, run_configs, range(config.seeds), "Running the grid"
            )
    result = GridResult(session.directory.path)
    result.write_report(result.folder)
    return result


def main(
    recipe: str,
    /,
    *,
    baseline: str | None = None,
    points: int = 5,
    seeds: int = 2,
    flags: MeasurementFlags = DEFAULT_MEASUREMENT,
    json: JsonFlag = False,
) -> Reply:
    """Measure a recipe on a grid over one or two settings, and plot their effect.

    Parameters
    ----------
    recipe
        With one or two search spaces, such as "adam(lr=loguniform(0.003, 0.3))".
    baseline
        By default, Adam as it was tuned over the standard suite.
    points
        How many values each range gets.
    seeds
        Draws of each workload.
    """
    return build_reply(grid(recipe, baseline, points=points, seeds=seeds, **vars(flags)))
