"""`tramlab run` of a field mission: rank many optimizers under one protocol."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

lazy import numpy as np
lazy import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.lines import Line2D
lazy from matplotlib.ticker import LogLocator

from ..config import Config, RecipeSource
from ..provenance import hash_code
from ..report.formatting import Table, format_number, format_ratio, format_ratio_interval
from ..statistics.leaderboard import FieldStanding, rank_field
from ..storage.field_table import BASELINE_NAME, FieldTable, read_field_table, write_field_table
from ..system import get_versions
from .result import Result, read_finished_command
lazy from ..execution.jobs import RunConfig
lazy from ..execution.pool import WorkerPool
lazy from ..execution.session import create_run_config, open_session
lazy from ..report.page import Section
lazy from ..report.plotting import ReportFigure, create_figure, draw_ratio_heatmap, set_log_scale
lazy from ..storage.serialization import to_jsonable
lazy from ..storage.tables import read_runs
lazy from ..tuning.field_protocol import FieldMember, FieldProtocol, build_baseline_entry

_LEADER_COUNT = 15
_HEATMAP_ROW_COUNT = 30
_ROWS_PER_COLUMN = 36
_ROW_HEIGHT_INCHES = 0.17
_MAX_LABEL_LENGTH = 34
_HIGHLIGHT_COLOR, _FASTER_COLOR, _TIED_COLOR, _SLOWER_COLOR = (
    "#CC3311",
    "#0077BB",
    "#777777",
    "#EE7733",
)
_METHOD = (
    "Each member ran with the baseline's batches, schedule, averaging and stopping, and with a "
    "learning rate of its own from equally many trials. Speedups are in work, which leaves out the "
    "update rule's own cost, and a miss counts as the budget. A rank's interval covers the "
    "members from which a paired test at 5% cannot distinguish it."
)


@dataclass(frozen=True, kw_only=True)
class FieldSummary:
    """The standings of a field's table. Commands print this as JSON."""

    answer: list[str]
    versions: dict[str, str]
    standings: list[FieldStanding]
    placement: Any = None  # After `rank`, the ranked recipe's `RankDetails`.


class FieldResult(Result):
    """Many optimizers, ranked by their work to the target. `run` and `load` return it.

    Parameters
    ----------
    folder
        The result directory of a finished field mission.
    """

    summary: FieldSummary
    _subject = "field"

    def __init__(self, folder: Path) -> None:
        self._command = read_finished_command(folder)
        super().__init__(folder, read_runs(folder))
        table = read_field_table(folder)
        standings = rank_field(table)
        faster_count = sum((standing.low or 0) > 1 for standing in standings)
        dropped_count = sum(standing.dropped_after is not None for standing in standings)
        answer = [
            f"{standings[0].name} leads a field of {len(standings)}, "
            f"at {format_field_speedup(standings[0])} in work.",
            f"{faster_count} are shown to beat the baseline in work, "
            f"and {dropped_count} were dropped early.",
        ]
        self.summary = FieldSummary(answer=answer, versions=table.versions, standings=standings)

    @property
    def speedup(self) -> float | None:
        """The leader's speedup in work."""
        return self.summary.standings[0].speedup

    @cached_property
    def standings(self) -> pd.DataFrame:
        """One row for each member, with its rank and its speedups."""
        return pd.json_normalize(to_jsonable(self.summary.standings))

    def tables(self) -> list[Table]:
        return [tabulate_standings("The leaders", self.summary.standings[:_LEADER_COUNT])]

    def _get_data_frames(self) -> dict[str, pd.DataFrame]:
        return {"standings": self.standings}

    def _plot_main_figures(self) -> list[ReportFigure]:
        standings, placement = self.summary.standings, self.summary.placement
        name = placement.name if placement else None
        measured = [standing for standing in standings if standing.speedup]
        leaders = [s for i, s in enumerate(measured) if i < _HEATMAP_ROW_COUNT or s.name == name]
        return [_plot_ranking(measured, len(standings), name), _plot_heatmap(leaders, name)]

    def _build_sections(self) -> list[Section]:
        finalists = [s for s in self.summary.standings if not s.dropped_after]
        dropped = [
            {
                "optimizer": standing.name,
                "dropped after": standing.dropped_after,
                "speedup in work": format_ratio(standing.speedup),
                "best rate": format_number(standing.lr),
                "first fault": standing.fault,
            }
            for standing in self.summary.standings
            if standing.dropped_after
        ]
        dropped_tables = [Table.from_records("Dropped early", dropped)] if dropped else []
        versions = ", ".join(map(" ".join, self.summary.versions.items()))
        return [
            Section("Rank", tables=self.tables() if self.summary.placement else []),
            Section("The field", _METHOD, figures=self._plot_main_figures()),
            Section("Ranks", tables=[tabulate_standings("Ranks", finalists)]),
            Section("Dropped early", f"They share rank {len(finalists) + 1}.", dropped_tables),
            Section("Reproduce", f"The table was made with {versions}.", code=self._command),
        ]


def run_field(config: Config, pool: WorkerPool) -> FieldResult:
    """Take the recipes of `config` through the protocol, and write their table and report."""
    sources = dict.fromkeys(config.recipes)
    members = [FieldMember(_configure_member(config, source)) for source in sources]
    # The directory depends on neither the members nor their plugins, so one can be added later.
    with open_session("field", config.model_copy(update={"plugin_files": ()}), pool, []) as session:
        protocol, seeds = FieldProtocol(session), range(config.seeds)
        baseline = build_baseline_entry(
            session.runner.run_paired(
                session.workloads, [protocol.baseline], seeds, "Running the baseline"
            )
        )
        protocol.tune_rates(members)
        protocol.run_draw(members, seed=0)
        protocol.run_remaining_draws(members, baseline)
        table = FieldTable(
            fingerprint=protocol.compute_fingerprint(),
            versions=get_versions(),
            protocol=config.to_stored(),
            courses=protocol.describe_workloads(),
            baseline=baseline,
            members=[member.to_entry() for member in members],
        )
        write_field_table(session.directory.path, table)
    result = FieldResult(session.directory.path)
    result.write_report(result.folder)
    return result


def _configure_member(config: Config, source: RecipeSource) -> RunConfig:
    """Return the config of `source` with only the plugin files it uses, and a digest of these."""
    run_config = create_run_config(config, source)
    recipe, pickled = run_config.recipe, run_config.recipe.pickled or b""
    files = tuple(
        f for f in config.plugin_files if f.module_name and f.module_name.encode() in pickled
    )
    if files or recipe.packages:
        code = hash_code([file.path for file in files], recipe.packages)
        recipe = replace(recipe, digest=recipe.digest + code)
    return replace(run_config, recipe=recipe, plugin_files=files)


def format_field_speedup(standing: FieldStanding) -> str:
    """Return the speedup of `standing` with its interval."""
    return format_ratio_interval(standing.speedup, standing.low, standing.high)


def tabulate_standings(title: str, standings: Sequence[FieldStanding]) -> Table:
    """Return a table with the rank and the speedups of each of `standings`."""
    records = [
        {
            "rank": str(standing.rank),
            "ranks (95%)": f"{standing.rank_low} to {standing.rank_high}",
            "optimizer": standing.name,
            "speedup in work (95%)": format_field_speedup(standing),
            "hits": f"{standing.hits}/{standing.runs}" if standing.runs else "",
            "rate": format_number(standing.lr),
            **{f"on {k}": format_ratio(standing.by_kind.get(k)) for k in ("ci", "cs", "classical")},
        }
        for standing in standings
    ]
    return Table.from_records(title, records)


def _format_label(standing: FieldStanding) -> str:
    name = f"{standing.name} (plugin)" if standing.name.isidentifier() else standing.name
    name = name.removeprefix("pytorch_optimizer.").removeprefix("schedulefree.")
    name = name.replace("torch.optim.", "torch ")
    if len(name) > _MAX_LABEL_LENGTH:
        name = name[: _MAX_LABEL_LENGTH - 1] + "…"
    return name if standing.dropped_after else f"{standing.rank}. {name}"


def _plot_ranking(
    standings: Sequence[FieldStanding], member_count: int, highlighted: str | None
) -> ReportFigure:
    """Plot each speedup with its interval, in as many columns as keep the labels legible."""
    column_count = math.ceil(len(standings) / _ROWS_PER_COLUMN)
    row_count = math.ceil(len(standings) / column_count)
    figure = create_figure(max(6, 3.9 * column_count), row_count * _ROW_HEIGHT_INCHES + 1)
    panels = figure.subplots(1, column_count, sharex=True, squeeze=False)[0]
    for column, axes in enumerate(panels):
        shown = standings[column * row_count : (column + 1) * row_count]
        for row, standing in enumerate(shown):
            _draw_standing(axes, row, standing, highlighted)
        axes.set_yticks(range(len(shown)), map(_format_label, shown), fontsize=8)
        _highlight_labels(axes, shown, highlighted)
        axes.set_ylim(row_count - 0.4, -0.6)
        axes.tick_params(axis="y", length=0)
        axes.axvline(1, color="black", linewidth=0.7)
        axes.grid(axis="y")
    set_log_scale(panels[0], "x")
    panels[0].xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    colors = {"faster": _FASTER_COLOR, "not shown to differ": _TIED_COLOR, "slower": _SLOWER_COLOR}
    handles = [Line2D([], [], marker="o", color=c, label=label) for label, c in colors.items()]
    hollow: dict[str, Any] = {"marker": "o", "markerfacecolor": "white", "linestyle": ""}
    handles.append(Line2D([], [], color=_SLOWER_COLOR, label="dropped after one draw", **hollow))
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles))
    figure.supxlabel("speedup in work over the tuned Adam", fontsize=9)
    caption = "Speedup in work over the tuned Adam, with its 95% interval."
    if member_count > len(standings):
        caption += f" {member_count - len(standings)} more were dropped in tuning."
    return ReportFigure("field", caption, figure)


def _draw_standing(axes: Axes, row: int, standing: FieldStanding, highlighted: str | None) -> None:
    assert standing.speedup is not None
    low, high = standing.low or standing.speedup, standing.high or standing.speedup
    color = _FASTER_COLOR if low > 1 else _SLOWER_COLOR if high < 1 else _TIED_COLOR
    color = {highlighted: _HIGHLIGHT_COLOR, BASELINE_NAME: "black"}.get(standing.name, color)
    axes.plot([low, high], [row] * 2, color=color, linewidth=1.2)
    fill = "white" if standing.dropped_after else color
    marker = "D" if standing.name == highlighted else "o"
    axes.plot(standing.speedup, row, marker, color=color, markerfacecolor=fill, markersize=4)


def _highlight_labels(axes: Axes, standings: Sequence[FieldStanding], name: str | None) -> None:
    """Set the tick labels of the baseline and of the member `name` in bold."""
    for standing, label in zip(standings, axes.get_yticklabels()):
        if standing.name in (name, BASELINE_NAME):
            label.set(weight="bold", color=_HIGHLIGHT_COLOR if standing.name == name else "black")


def _plot_heatmap(standings: Sequence[FieldStanding], highlighted: str | None) -> ReportFigure:
    workloads = list(standings[0].by_workload)
    ratios = np.array(
        [[standing.by_workload[name] for name in workloads] for standing in standings]
    )
    missed = np.array(
        [[name in standing.missed_on for name in workloads] for standing in standings]
    )
    figure = create_figure(3 + 0.55 * len(workloads), 1.6 + 0.22 * len(standings))
    axes = figure.subplots()
    axes.set_title("Speedup in work over the tuned Adam (≤: some runs missed)")
    draw_ratio_heatmap(axes, ratios, missed, list(map(_format_label, standings)), workloads)
    _highlight_labels(axes, standings, highlighted)
    caption = "Speedup in work on each workload, for the leaders. Each cell has only a few draws."
    return ReportFigure("field-by-workload", caption, figure)
