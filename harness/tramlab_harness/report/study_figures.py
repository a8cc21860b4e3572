"""Figures of the freezing, fusion and Optuna studies."""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np
import pandas as pd

from ..config import Metric
from ..statistics.runs import group_by
from ..statistics.studies import FreezingEntry, FusionEntry, FusionStudy, Study
from ..storage.schema import TrialRecord, TuningRecord
from .plotting import (
    AXIS_UNITS,
    ReportFigure,
    SeriesStyles,
    create_figure,
    create_panels,
    set_log_scale,
    wrap_label,
)

_MAX_LABELED_NODES = 8
_MAX_SHOWN_SETTINGS = 6
_BAR_HEIGHT = 0.4


def plot_study(study: Study) -> list[ReportFigure]:
    """Return the figures of the freezing or fusion `study`."""
    if not study.entries:
        return []
    if isinstance(study, FusionStudy):
        return [_plot_fusion_map(study.entries)]
    return [_plot_freezing_savings(study.entries), _plot_freezing_timeline(study.entries)]


def _label_entries(entries: list[FreezingEntry]) -> list[str]:
    if len({entry.label for entry in entries}) == 1:
        return [wrap_label(entry.workload) for entry in entries]
    return [wrap_label(f"{entry.workload}: {entry.label}") for entry in entries]


def _plot_freezing_savings(entries: list[FreezingEntry]) -> ReportFigure:
    figure = create_figure(10, 0.45 * len(entries) + 1.4)
    speed_axes, gap_axes = figure.subplots(1, 2, sharey=True)
    rows = np.arange(len(entries))
    for axes, side, attribute, color, label in (
        (speed_axes, -1, "fewer_epochs", "#0077BB", "fewer epochs"),
        (speed_axes, 1, "cheaper_epochs", "#EE7733", "cheaper epochs"),
        (gap_axes, -1, "final_gap", "#009988", "with freezing"),
        (gap_axes, 1, "baseline_gap", "#BBBBBB", "without"),
    ):
        values = [getattr(entry, attribute) for entry in entries]
        bars = axes.barh(
            rows + side * _BAR_HEIGHT / 2, values, _BAR_HEIGHT, color=color, label=label
        )
        axes.bar_label(bars, fmt="{:.2f}x" if axes is speed_axes else "{:.2g}", padding=2, size=8)
    speed_axes.axvline(1, color="grey", linewidth=0.8)
    speed_axes.set_yticks(rows, _label_entries(entries))
    speed_axes.set_ylim(len(entries) - 0.4, -0.6)
    speed_axes.set(title="What freezing saves", xlabel="factor", xmargin=0.12)
    gap_axes.set(title="What it costs", xlabel="final gap in NLL", xmargin=0.12)
    figure.legend(loc="outside lower center", ncols=4)
    caption = "The two factors multiply to the speedup of the whole fit."
    return ReportFigure("freezing-savings", caption, figure)


def _plot_freezing_timeline(entries: list[FreezingEntry]) -> ReportFigure:
    heights = [min(len(entry.frozen_at), _MAX_LABELED_NODES) + 1.5 for entry in entries]
    figure = create_figure(8, 0.2 * sum(heights) + 0.8)
    panels = figure.subplots(len(entries), 1, sharex=True, squeeze=False, height_ratios=heights)
    for axes, entry, label in zip(panels.flat, entries, _label_entries(entries)):
        epochs = pd.Series(entry.frozen_at).sort_values(ascending=False)
        axes.barh(range(len(epochs)), epochs, color="#0077BB")
        axes.axvline(entry.baseline_epochs, color="black", linewidth=1)
        if len(epochs) <= _MAX_LABELED_NODES:
            axes.set_yticks(range(len(epochs)), [wrap_label(n, 16) for n in epochs.index], size=8)
            axes.set_title(label, fontsize=9)
        else:
            axes.set_yticks([])
            axes.set_title(f"{label} ({len(epochs)} nodes)", fontsize=9)
    panels.flat[-1].set_xlabel("epoch")
    caption = (
        "The median epoch at which each node froze. "
        "The line marks where the fit without freezing ends."
    )
    return ReportFigure("freezing-timeline", caption, figure)


def _plot_fusion_map(entries: list[FusionEntry]) -> ReportFigure:
    modes = pd.DataFrame(entries).groupby("mode")
    figure = create_figure(3.6 * len(modes), 3.2)
    for axes, (mode, frame) in zip(figure.subplots(1, len(modes), squeeze=False).flat, modes):
        grid = frame.pivot_table(index="nodes", columns="batch_size", values="speedup")
        axes.imshow(np.log2(grid), cmap="RdBu", vmin=-3.5, vmax=3.5, origin="lower", aspect="auto")
        for (row, column), value in np.ndenumerate(grid.to_numpy()):
            color = "white" if abs(np.log2(value)) > 2 else "black"
            axes.text(column, row, f"{value:.2f}x", ha="center", va="center", color=color)
        axes.set_xticks(range(grid.shape[1]), grid.columns)
        axes.set_yticks(range(grid.shape[0]), grid.index)
        axes.set(title=str(mode), xlabel="batch size", ylabel="nodes")
    caption = "Speedup of the whole fit over one node after another. Blue is above 1, red below."
    return ReportFigure("fusion-map", caption, figure)


def plot_tuning(
    record: TuningRecord, styles: SeriesStyles, metric: Metric
) -> Iterator[ReportFigure]:
    """Yield the history of all searches, and the importance in those with several settings."""
    if record.trials:
        yield _plot_tuning_history(record.trials, styles, metric)
    summaries = record.summaries.items()
    if importances := {name: s.importance for name, s in summaries if len(s.importance) > 1}:
        yield _plot_importances(importances, styles)


def _plot_tuning_history(
    all_trials: list[TrialRecord], styles: SeriesStyles, metric: Metric
) -> ReportFigure:
    searches = group_by(all_trials, lambda trial: trial.label)
    figure, panels = create_panels(len(searches), 2.8, 1.9, sharey=True)
    for axes, (name, trials) in zip(panels, searches.items()):
        color = styles.get_color(name)
        completed = [trial for trial in trials if trial.state == "complete"]
        for shown, fill in ((trials, "none"), (completed, color)):
            numbers, costs = [t.trial for t in shown], [t.objective_s for t in shown]
            axes.plot(numbers, costs, "o", color=color, markersize=3, markerfacecolor=fill)
        best = list(accumulate((trial.objective_s for trial in completed), min))
        edges = [trial.trial for trial in (*completed, trials[-1])]
        axes.step(edges, [*best, best[-1]], where="post", color=color)
        axes.set_title(wrap_label(name, 36), fontsize=8)
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    set_log_scale(panels[0], "y")
    figure.supxlabel("trial (hollow: pruned)", fontsize=9)
    figure.supylabel(f"{AXIS_UNITS[metric]},\nor a miss's penalty", fontsize=8)
    caption = "Each trial's cost, and the best so far. A miss counts as more than twice the budget."
    return ReportFigure("tuning-history", caption, figure)


def _plot_importances(by_recipe: dict[str, dict[str, float]], styles: SeriesStyles) -> ReportFigure:
    figure, panels = create_panels(len(by_recipe), 2.8, 1.7, sharex=True)
    for axes, (name, importance) in zip(panels, by_recipe.items()):
        settings = sorted(importance, key=importance.__getitem__)[-_MAX_SHOWN_SETTINGS:]
        rows = range(len(settings))
        axes.barh(rows, [importance[setting] for setting in settings], color=styles.get_color(name))
        axes.set_yticks(rows, [".".join(setting.split(".")[-2:]) for setting in settings], size=8)
        axes.set_title(wrap_label(name, 24), fontsize=8)
    figure.supxlabel("fraction of the importance", fontsize=9)
    caption = "Parameter importance by PED-ANOVA. With few trials it is rough."
    return ReportFigure("tuning-importance", caption, figure)
