"""Figures of leaderboards: learning curves, profiles, node attribution and causal errors."""

from collections.abc import Iterator, Sequence
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ..config import Metric
from ..statistics.leaderboard import (
    MAX_PROFILE_RATIO,
    Leaderboard,
    OverallRanking,
    WorkloadStanding,
    compute_cost_ratios,
    group_standings,
)
from ..storage.schema import Trace
from .formatting import to_slug
from .plotting import (
    AXIS_UNITS,
    ReportFigure,
    SeriesStyles,
    add_legend,
    create_figure,
    set_log_scale,
    wrap_label,
)
from .summary import MergedResults

MAX_PLOTTED_BOARDS = 30  # Further workloads get only their tables.
_TARGET_OVER_MIN_GAP = 30  # A log axis cannot show a gap of zero.
_MAX_GAP_IN_TARGETS = 1e4  # A diverging run must not compress the others.
_CURVE_POINT_COUNT = 80
_MISS_RATIO = 1e3  # The cost ratio of a miss when the legend is sorted.
_MAX_ATTRIBUTED_NODES = 10
_MAX_ATTRIBUTED_GAP = 1e3  # One outlying snapshot must not make up the whole area.
_FRACTION_LIMITS = (-0.02, 1.02)


class LeaderboardPlotter:
    """Draws the figures of `boards`, with one style for each recipe in `merged`."""

    def __init__(self, merged: MergedResults, boards: Sequence[Leaderboard]) -> None:
        self._merged = merged
        self.styles = SeriesStyles((run.contestant for run in merged.runs), merged.baseline)
        self._boards = [
            board
            for board in boards[:MAX_PLOTTED_BOARDS]
            if any(merged.get_traces(standing.source_runs) for standing in board.entries)
        ]

    def plot_learning_curves(self) -> Iterator[ReportFigure]:
        """Yield, for each board, the gap against cost beside each recipe's cost to the target."""
        caption = (
            "Left: the median gap over seeds. Right: the median cost to the target with its "
            "bootstrap interval, and each seed's own cost as a dot below it."
        )
        for board in self._boards:
            standings = [standing for standing in board.entries if standing.supported]
            figure = create_figure(11, max(3.6, 0.3 * len(standings) + 1))
            curve_axes, axes = figure.subplots(1, 2, width_ratios=(1.5, 1))
            self._draw_gap_curves(curve_axes, board)
            for row, standing in enumerate(standings):
                self._draw_cost_to_target(axes, row, standing)
            names = [wrap_label(standing.contestant, 38) for standing in standings]
            axes.set_yticks(range(len(names)), names, fontsize=8)
            axes.tick_params(axis="y", length=0, pad=24)
            axes.set_xlabel(f"{AXIS_UNITS[board.metric]} to the target")
            axes.set_ylim(len(names) - 0.5, -0.5)
            axes.text(1.01, 1.01, "hits", transform=axes.transAxes)
            axes.spines["left"].set_visible(False)
            left, right = curve_axes.get_xlim()
            axes.set_xlim(min(left, axes.dataLim.x0 / 1.2), max(right, axes.dataLim.x1 * 1.2))
            set_log_scale(axes, "x")
            axes.grid(axis="x")
            yield ReportFigure(f"gap-{to_slug(board.title)}", caption, figure)

    def _draw_gap_curves(self, axes: Axes, board: Leaderboard) -> None:
        min_gap, max_gap = board.practical / _TARGET_OVER_MIN_GAP, board.practical * 3
        for standing in board.entries:
            if traces := self._merged.get_traces(standing.source_runs):
                costs, gaps = _compute_median_curve(traces, board.metric)
                max_gap = max(max_gap, min(gaps[0], _MAX_GAP_IN_TARGETS * board.practical))
                gaps = np.maximum(gaps, min_gap)
                style = self.styles.get_line_style(standing.contestant)
                axes.plot(costs, gaps, **style, linewidth=1.5)
                axes.plot(costs[-1], gaps[-1], "o", color=style["color"], markersize=4)
        axes.axhline(board.practical, color="grey", linewidth=0.8)
        transform = axes.get_yaxis_transform()
        axes.text(
            0.01, board.practical, "target", color="dimgrey", va="bottom", transform=transform
        )
        axes.set(
            title=wrap_label(board.title, 70),
            xlabel=AXIS_UNITS[board.metric],
            ylabel=f"gap in NLL (floored at {min_gap:.1g})",
            ylim=(min_gap / 1.5, max_gap * 2),
        )
        set_log_scale(axes, "x")
        set_log_scale(axes, "y")

    def _draw_cost_to_target(self, axes: Axes, row: int, standing: WorkloadStanding) -> None:
        """Draw one row of the ranking. The line beside its name is the legend of the curves."""
        style, margin = self.styles.get_line_style(standing.contestant), axes.get_yaxis_transform()
        axes.plot([-0.075, -0.005], [row] * 2, **style, lw=2, transform=margin, clip_on=False)
        costs, color = [run.cost for run in standing.source_runs if run.hit], style["color"]
        axes.plot(costs, [row + 0.22] * len(costs), ".", color=color, alpha=0.6, markersize=3)
        median, low, high = standing.median_cost
        if median and low:
            axes.plot([low, high or standing.source_runs[0].budget], [row] * 2, color=color)
            axes.plot(median, row, "o", color=color)
        axes.text(1.01, row, f"{standing.hits}/{standing.runs}", va="center", transform=margin)

    def plot_profiles(self, ranking: OverallRanking) -> ReportFigure:
        """Return the fraction of solved cases against cost, beside the performance profile."""
        boards, metric = ranking.boards, ranking.metric
        ratios, standings = compute_cost_ratios(boards), group_standings(boards)
        max_budget = max(board.entries[0].source_runs[0].budget for board in boards)
        # Each run has two cases: the practical and the tight target.
        case_count = 2 * sum(max(standing.runs for standing in board.entries) for board in boards)
        factors = np.linspace(1, MAX_PROFILE_RATIO, 150)
        figure = create_figure(11, max(3.8, 0.24 * len(ratios) + 0.8))
        solved_axes, profile_axes = figure.subplots(1, 2)
        for name in sorted(ratios, key=lambda name: np.minimum(ratios[name], _MISS_RATIO).prod()):
            runs = [*standing.source_runs for standing in standings[name]]
            reached = [
                *(r.get_cost_to_practical(metric), r.get_cost_to_tight(metric)) for r in runs
            ]
            costs = [*sorted(filter(None, reached)), max_budget]
            solved = np.arange(len(costs)) / case_count
            style = self.styles.get_line_style(name) | {"where": "post"}
            label = wrap_label(name, 38)
            solved_axes.step([costs[0], *costs], [*solved, solved[-1]], label=label, **style)
            profile_axes.step(
                factors, (np.array(ratios[name]) <= factors[:, None]).mean(1), **style
            )
        solved_axes.set(
            title=f"Solved against {metric}, {ranking.track} settings",
            xlabel=AXIS_UNITS[metric],
            ylabel="fraction solved, of practical and tight targets",
            ylim=_FRACTION_LIMITS,
        )
        profile_axes.set(
            title="Performance profile",
            xlabel=f"factor of the best {metric}",
            ylabel="fraction of workloads",
            ylim=_FRACTION_LIMITS,
        )
        set_log_scale(solved_axes, "x")
        add_legend(figure)
        caption = (
            f"{ranking.machine}. Left: the fraction of all (workload, seed, target) cases solved "
            "at each cost. Right: the fraction of workloads on which a recipe's median is within "
            "a factor of the best."
        )
        return ReportFigure(f"profiles-{ranking.track}", caption, figure)

    def plot_node_attribution(self) -> Iterator[ReportFigure]:
        """Yield, for each untuned board, each node's fraction of the area under the gap curve."""
        description = "each node's fraction of the area under the gap curve"
        for board in (board for board in self._boards if board.track == "default"):
            fractions = self._compute_area_fractions(board)
            largest = fractions.mean().nlargest(_MAX_ATTRIBUTED_NODES).index
            shown = fractions.loc[:, fractions.columns.isin(largest)]
            recipe_count, node_count = shown.shape
            figure = create_figure(4.2 + 0.6 * max(3, node_count), 0.27 * recipe_count + 1.2)
            axes = figure.subplots()
            if recipe_count:
                axes.imshow(shown, cmap="Blues", vmin=0, vmax=1, aspect="auto")
            for (row, column), value in np.ndenumerate(shown.to_numpy()):
                color = "white" if value > 0.6 else "black"
                axes.text(column, row, f"{value:.0%}", ha="center", va="center", size=8, c=color)
            axes.set_xticks(range(node_count), [wrap_label(n, 12) for n in shown.columns], size=8)
            axes.set_yticks(range(recipe_count), [wrap_label(n, 50) for n in shown.index], size=8)
            title = wrap_label(board.title)
            if node_count < fractions.shape[1]:
                title += f": the worst {node_count} of {fractions.shape[1]} nodes"
            axes.set(title=title, xlabel=description)
            caption = f"What held the fit back: {description}."
            yield ReportFigure(f"nodes-{to_slug(board.title)}", caption, figure)

    def _compute_area_fractions(self, board: Leaderboard) -> pd.DataFrame:
        """Return a frame of shape (recipe_count, node_count) whose rows sum to 1."""
        fractions = {}
        for standing in board.entries:
            runs = [run for run in standing.source_runs if run.finished]
            if areas := [
                np.diff(t.get_costs(board.metric), prepend=0) @ t.gaps.clip(max=_MAX_ATTRIBUTED_GAP)
                for t in self._merged.get_traces(runs)
            ]:
                mean = pd.Series(np.mean(areas, axis=0), [node.name for node in runs[0].nodes])
                fractions[standing.contestant] = mean / (mean.sum() or 1)
        return pd.DataFrame(fractions).T

    def plot_causal_errors(self) -> Iterator[ReportFigure]:
        """Yield the causal error against the final gap, for each board that has such errors."""
        caption = "A lower NLL need not bring a better causal answer. Each mark is one run."
        for board in self._boards:
            if all(standing.causal_error is None for standing in board.entries):
                continue
            figure = create_figure(9, max(3.6, 0.24 * len(board.entries) + 0.8))
            axes = figure.subplots()
            by_name = sorted(board.entries, key=lambda standing: standing.contestant)
            for standing, marker in zip(by_name, cycle("osD^v")):
                name, min_gap = standing.contestant, board.practical / _TARGET_OVER_MIN_GAP
                if runs := [run for run in standing.source_runs if run.causal_error is not None]:
                    points = [(max(run.final_gap or 0, min_gap), run.causal_error) for run in runs]
                    color = self.styles.get_color(name)
                    axes.plot(*zip(*points), marker, color=color, label=wrap_label(name), ms=5)
            axes.set(title=wrap_label(board.title), xlabel="final gap in NLL")
            axes.set_ylabel("error of the causal answer")
            axes.set_ylim(bottom=0)
            set_log_scale(axes, "x")
            add_legend(figure)
            yield ReportFigure(f"causal-{to_slug(board.title)}", caption, figure)


def _compute_median_curve(traces: list[Trace], metric: Metric) -> tuple[np.ndarray, np.ndarray]:
    """Return a grid of costs, and at each the median over `traces` of the latest gap."""
    start, end = np.median([trace.get_costs(metric)[[0, -1]] for trace in traces], axis=0)
    costs = np.geomspace(start, end, _CURVE_POINT_COUNT)
    gaps = []
    for trace in traces:
        # The margin keeps rounding from dropping the last snapshot.
        indices = trace.get_costs(metric).searchsorted(costs * (1 + 1e-9), "right") - 1
        gaps.append(trace.gaps.sum(1)[np.maximum(indices, 0)])
    return costs, np.median(gaps, axis=0)
