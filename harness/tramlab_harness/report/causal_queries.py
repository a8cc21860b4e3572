"""Tables, figures and findings of causal queries: each recipe's errors beside its fit time."""

import math
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from ..statistics.leaderboard import Leaderboard, QueryStanding, summarize_queries
from ..statistics.runs import group_by
from ..storage.schema import Run
from .formatting import Table, format_duration, format_number, format_ratio, to_slug
lazy from .plotting import (
    ReportFigure,
    SeriesStyles,
    create_figure,
    create_panels,
    set_log_scale,
    wrap_label,
)

_ERROR_NAMES = frozendict(
    scalar="absolute", curve="maximum", density="total variation", pmf="total variation"
)
_MIN_NOTABLE_RATIO = 2  # Between two median errors, for the answer to mention them.
_MAX_GRID_PANELS = 3  # In one figure.
_LEGEND_CHARACTERS_PER_INCH, _LEGEND_HANDLE_CHARACTERS = 16, 8
_MAX_RANGE_FOR_MINOR_TICKS = 10  # Of the fit times. A small panel has room for few labels.
_MARKERS = "osD^v"
_TRUTH_COLOR = "#C4C4C4"


def _get_recipe_label(standing: QueryStanding) -> str:
    return "baseline" if standing.is_baseline else standing.contestant


def _format_error(error: float | None) -> str:
    return "not finite" if error is None else format_number(error)


def _format_truth(standing: QueryStanding) -> str:
    return format_number(standing.truth, 3) if standing.kind == "scalar" else standing.kind


def _group_by_query(board: Leaderboard) -> dict[str, list[QueryStanding]]:
    """Return the standings of each query of `board`, with the shortest fit first."""
    standings = summarize_queries(board)
    by_time = sorted(standings, key=lambda standing: standing.total_s)
    return {s.query: [] for s in standings} | group_by(by_time, lambda standing: standing.query)


def tabulate_errors(boards: Sequence[Leaderboard]) -> Iterator[Table]:
    """Yield, for each of `boards` that has queries, each recipe's fit time and median errors."""
    for board in boards:
        if not (by_query := _group_by_query(board)):
            continue
        recipes = {s.contestant: s for group in by_query.values() for s in group}
        rows = [["whole fit", "", "", *(format_duration(s.total_s) for s in recipes.values())]]
        for name, group in by_query.items():
            errors = {standing.contestant: _format_error(standing.error) for standing in group}
            cells = (errors.get(contestant, "") for contestant in recipes)
            rows.append([name, _format_truth(group[0]), _ERROR_NAMES[group[0].kind], *cells])
        columns = ["query", "truth", "error", *map(_get_recipe_label, recipes.values())]
        yield Table(f"{board.title}: time and causal errors (medians)", columns, rows)


def tabulate_estimates(boards: Sequence[Leaderboard]) -> Iterator[Table]:
    """Yield one table of every estimate on `boards` with the range of its error, if any exists."""
    records = [
        {
            "workload": board.title,
            "query": name,
            "recipe": _get_recipe_label(standing),
            "truth": _format_truth(standing),
            "estimate": format_number(standing.estimate, 3),
            "error": _format_error(standing.error),
            "range": " to ".join(map(_format_error, (standing.min_error, standing.max_error))),
            "runs": str(standing.runs),
            "whole fit": format_duration(standing.total_s),
        }
        for board in boards
        for name, group in _group_by_query(board).items()
        for standing in group
    ]
    if records:
        yield Table.from_records("Causal estimates (medians)", records)


def describe_tradeoffs(boards: Sequence[Leaderboard]) -> Iterator[str]:
    """Yield a sentence for each of `boards` whose shortest fit has a clearly larger error.

    That is at least twice another recipe's median error, with ranges that do not overlap.
    """
    for board in boards:
        candidates = []
        for fastest, *others in _group_by_query(board).values():
            error, min_error = map(_to_float, (fastest.error, fastest.min_error))
            candidates += [
                (error / other.error if other.error else math.inf, fastest, other)
                for other in others
                if _to_float(other.max_error) < min_error
                and _MIN_NOTABLE_RATIO * _to_float(other.error) <= error
            ]
        if candidates:
            _, fastest, other = max(candidates, key=lambda candidate: candidate[0])
            yield (
                f"On {board.title}, {_get_recipe_label(fastest)} fits "
                f"{format_ratio(other.total_s / fastest.total_s)} as fast as "
                f"{_get_recipe_label(other)}, but its error in {fastest.query} is "
                f"{_format_error(fastest.error)}, against {_format_error(other.error)}."
            )


def _to_float(error: float | None) -> float:
    return math.inf if error is None else error


def build_query_frame(runs: Sequence[Run]) -> pd.DataFrame:
    """Return the truth and the estimate for each of `runs`, its queries and their grid points."""
    return pd.DataFrame(
        {"workload": run.workload, "label": run.label, "seed": run.seed, "query": query.name}
        | {"x": x, "truth": truth, "estimate": estimate}
        for run in runs
        for query in run.queries or ()
        for x, truth, estimate in zip(query.grid or (None,), query.truth, query.estimate)
    )


class QueryPlotter:
    """Draws the causal queries of `boards`, with the recipes' `styles`."""

    def __init__(self, boards: Sequence[Leaderboard], styles: SeriesStyles) -> None:
        self._boards = boards
        self._styles = styles
        names = sorted({standing.contestant for board in boards for standing in board.entries})
        self._markers = dict(zip(names, cycle(_MARKERS)))

    def plot_estimates(self) -> Iterator[ReportFigure]:
        """Yield each board's curves and distributions with the truth, above their residuals."""
        caption = (
            "Top: the truth in grey, and each recipe's run with the median error. "
            "Bottom: the estimate minus the truth, with the other seeds faint."
        )
        for board in self._boards:
            groups = [g for g in _group_by_query(board).values() if g[0].kind != "scalar"]
            for start in range(0, len(groups), _MAX_GRID_PANELS):
                shown = groups[start : start + _MAX_GRID_PANELS]
                figure = create_figure(max(6, 3.6 * len(shown)), 5)
                panels = figure.subplots(
                    2, len(shown), sharex="col", squeeze=False, height_ratios=(2, 1)
                )
                for (axes, residual_axes), group in zip(panels.T, shown):
                    self._draw_estimates(axes, residual_axes, group)
                _label_figure(figure, board.title)
                yield ReportFigure(f"queries-{to_slug(board.title)}", caption, figure)

    def _draw_estimates(
        self, axes: Axes, residual_axes: Axes, standings: list[QueryStanding]
    ) -> None:
        """Draw the query of `standings` on `axes`, and its residuals on `residual_axes`."""
        first = standings[0].results[0]
        is_pmf = first.kind == "pmf"
        offsets = np.linspace(-0.35, 0.35, len(standings) + 2)[1:-1] * is_pmf
        truths = set()  # They differ between runs if the truth depends on the draw.
        for standing, offset in zip(standings, offsets):
            style: dict[str, Any] = self._styles.get_line_style(standing.contestant)
            if is_pmf:
                style |= {"linestyle": "", "marker": self._markers[standing.contestant], "ms": 4.5}
            results = sorted(standing.results, key=lambda result: _to_float(result.error))
            for index, result in enumerate(results):
                x, estimate = np.add(result.grid, offset), np.array(result.estimate, float)
                is_median = index == len(results) // 2
                style["linewidth"], style["alpha"] = (1.2, 1) if is_median else (0.7, 0.3)
                residual_axes.plot(x, estimate - result.truth, **style)
                if is_median:
                    label = wrap_label(_get_recipe_label(standing))
                    axes.plot(x, estimate, label=label, **style)
                    truths.add((result.grid, result.truth))
        for grid, truth in sorted(truths):
            if is_pmf:
                axes.bar(grid, truth, 0.7, color=_TRUTH_COLOR, label="truth")
                axes.set_xticks(grid)
            else:
                axes.plot(grid, truth, color=_TRUTH_COLOR, linewidth=5, zorder=1, label="truth")
        if first.kind != "curve":
            axes.set_ylim(bottom=0)
        axes.set(title=wrap_label(first.name, 40), ylabel=first.y_label)
        residual_axes.axhline(0, color=_TRUTH_COLOR, linewidth=1.5, zorder=1)
        residual_axes.set(xlabel=first.x_label, ylabel="estimate \N{MINUS SIGN} truth")

    def plot_errors_against_time(self) -> Iterator[ReportFigure]:
        """Yield, for each board, every query's error against the time of the whole fit."""
        caption = "Each recipe's median error and its range over the seeds. Lower left is better."
        for board in self._boards:
            if not (by_query := _group_by_query(board)):
                continue
            figure, panels = create_panels(len(by_query), 2.7, 2.3)
            for axes, (name, group) in zip(panels, by_query.items()):
                for standing in group:
                    self._draw_error_range(axes, standing)
                axes.set_title(wrap_label(name, 32), fontsize=9)
                axes.set_xlabel("whole fit in seconds")
                axes.set_ylabel(f"{_ERROR_NAMES[group[0].kind]} error")
                axes.set_xlim(group[0].total_s / 2, group[-1].total_s * 2)
                axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
                set_log_scale(axes, "x")
                if group[-1].total_s > _MAX_RANGE_FOR_MINOR_TICKS * group[0].total_s:
                    axes.locator_params(axis="x", subs=(1.0,))
            _label_figure(figure, board.title)
            yield ReportFigure(f"query-errors-{to_slug(board.title)}", caption, figure)

    def _draw_error_range(self, axes: Axes, standing: QueryStanding) -> None:
        """Draw the median error of `standing` at its fit time, on a line that spans its range."""
        color = self._styles.get_color(standing.contestant)
        low, median, high = np.array(
            [standing.min_error, standing.error, standing.max_error], float
        )
        axes.plot([standing.total_s] * 2, [low, high], color=color, linewidth=1)
        marker, label = self._markers[standing.contestant], _get_recipe_label(standing)
        axes.plot(
            standing.total_s, median, marker, color=color, label=wrap_label(label), clip_on=False
        )


def _label_figure(figure: Figure, title: str) -> None:
    """Add `title` to `figure`, and below its axes a legend with each series once."""
    handles: dict[str, Any] = {}
    for axes in figure.axes:
        for handle, label in zip(*axes.get_legend_handles_labels()):
            handles.setdefault(label, handle)
    figure.suptitle(wrap_label(title, 80), x=0.01, ha="left", fontsize=10, fontweight="bold")
    row_length = sum(len(label) + _LEGEND_HANDLE_CHARACTERS for label in handles)
    fits_one_row = row_length < _LEGEND_CHARACTERS_PER_INCH * figure.get_figwidth()
    column_count = len(handles) if fits_one_row else 2
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=column_count)
    figure.align_ylabels()
