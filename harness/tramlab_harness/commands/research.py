"""`tramlab research`: run the autoresearch loop or one experiment, and report on the ledger."""

from dataclasses import replace
from json import dumps
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from cyclopts.validators import Number

lazy from tramlab import Recipe, TramlabError

from ..report.formatting import Table, format_duration, format_number, format_ratio
from . import (
    DEFAULT_EXECUTION,
    VERDICT_EXIT_CODES,
    ExecutionFlags,
    ExecutionOptions,
    Flag,
    JsonFlag,
    Reply,
    start_workers,
)
from .result import Result, build_reply
lazy from ..provenance import read_local_modules
lazy from ..report.page import Section
lazy from ..report.plotting import ReportFigure, add_legend, create_figure, set_log_scale
lazy from ..report.tables import tabulate_verdict
lazy from ..research import Proposal
lazy from ..research.ledger import Experiment, Ledger, SegmentStart
lazy from ..research.loop import open_research_session
lazy from ..research.mission import ResearchMission
lazy from ..research.summary import ResearchSummary, chain_speedups, summarize_ledger
lazy from ..statistics.sequential_test import Decision
lazy from ..storage.directory import read_manifest
lazy from ..storage.tables import read_runs

_VERDICT_MARKERS = frozendict(
    rejected=("o", "#999999"), inconclusive=("s", "#EE7733"), confirmed=("D", "#0077BB")
)
_WORKLOAD_SET_NAMES = frozendict(workloads="workloads", held_out="held-out workloads")
_UNMEASURED_MARKER_HEIGHT = 0.02  # As a fraction of the axes' height.


class ResearchResult(Result):
    """A research mission, which `load` returns.

    Its `verdict` and `speedup` are those of the closing comparison between the last champion and
    the starting one, or None without that comparison.

    Parameters
    ----------
    folder
        The result directory.

    Attributes
    ----------
    champion
        The last confirmed recipe, or else the starting champion.
    experiments
        The ledger's experiments in order, as dataclasses with the keys of `--submit --json`.
    """

    summary: ResearchSummary
    _subject = "research"

    def __init__(self, folder: Path) -> None:
        self._command = read_manifest(folder).command
        self._ledger = Ledger(folder)
        self.summary = summarize_ledger(self._ledger)
        self.experiments = self._ledger.experiments
        self.champion = self.summary.champion
        self._closing_verdict = self.summary.total.get("workloads")
        super().__init__(folder, read_runs(folder))

    @property
    def verdict(self) -> Decision | None:
        return self._closing_verdict.verdict if self._closing_verdict else None

    @property
    def speedup(self) -> float | None:
        return self._closing_verdict.speedup if self._closing_verdict else None

    def tables(self) -> list[Table]:
        closing_tables = [
            tabulate_verdict(
                verdict, f"On the {_WORKLOAD_SET_NAMES[name]}: the champion / the starting champion"
            )
            for name, verdict in self.summary.total.items()
        ]
        records = [
            {
                "#": str(standing.experiment),
                "recipe": standing.recipe,
                "against the start": format_ratio(standing.speedup_over_start),
                "verdict": standing.verdict or "running",
                "last stage": standing.stage or "",
            }
            for standing in self.summary.leaderboard
        ]
        leaderboard = Table.from_records("Leaderboard (screen speedups are approximate)", records)
        return [*closing_tables, leaderboard]

    def _plot_main_figures(self) -> list[ReportFigure]:
        return [_plot_progress(self.experiments)]

    def _build_sections(self) -> list[Section]:
        return [
            Section("Result", tables=self.tables(), figures=self._plot_main_figures()),
            Section("Starting point", tables=list(map(_tabulate_noise, self._ledger.segments))),
            Section("Ledger", tables=[_tabulate_experiments(self.experiments)]),
            Section("Reproduce", code=self._command),
        ]


def _plot_progress(experiments: list[Experiment]) -> ReportFigure:
    """Plot the speedup over the starting champion of `experiments`, and of the champion."""
    points = list(chain_speedups(experiments))
    figure = create_figure(9, 4)
    axes = figure.subplots()
    champion_speedups = [1.0, *(point.champion_speedup for point in points)]
    axes.step(
        range(len(points) + 1), champion_speedups, where="post", color="black", label="champion"
    )
    for verdict, (marker, color) in _VERDICT_MARKERS.items():
        speedups = {
            experiment.experiment: speedup
            for experiment, speedup, _ in points
            if speedup and experiment.verdict == verdict
        }
        if speedups:
            axes.plot([*speedups], [*speedups.values()], marker, color=color, label=verdict, ms=5)
    if unmeasured := [point.experiment.experiment for point in points if not point.speedup]:
        axes.plot(
            unmeasured,
            [_UNMEASURED_MARKER_HEIGHT] * len(unmeasured),
            "x",
            color="#CC3311",
            label="no time: miss, failure or repeat",
            transform=axes.get_xaxis_transform(),
        )
    axes.set(title="Progress", xlabel="experiment", ylabel="speed against the starting champion")
    axes.set(yscale="log", ymargin=0.12)
    axes.autoscale()
    set_log_scale(axes, "y")
    add_legend(figure)
    return ReportFigure("progress", "Gains are chained through the confirmations.", figure)


def _tabulate_noise(segment: SegmentStart) -> Table:
    """Return the champion's median time, hits and noise at the start of `segment`."""
    records = [
        {
            "workload": estimate.workload,
            "median time": format_duration(estimate.baseline_median_s),
            "hits": f"{estimate.baseline_hits}/{estimate.pairs}",
            "SD of the log ratio": format_number(estimate.log_ratio_sd) or "not recorded",
        }
        for estimate in segment.noise
    ]
    return Table.from_records(segment.champion, records)


def _tabulate_experiments(experiments: list[Experiment]) -> Table:
    """Return the hypothesis, predicted and measured speedup, and verdict of `experiments`."""
    records = [
        {
            "#": str(experiment.experiment),
            "hypothesis": experiment.hypothesis,
            "recipe": experiment.recipe,
            "predicted": format_ratio(experiment.predicted_speedup),
            "measured": format_ratio(experiment.speedup or experiment.screen_speedup),
            "verdict": experiment.verdict or "running",
            "reason": experiment.reason or "",
        }
        for experiment in experiments
    ]
    return Table.from_records("Speedups are against the champion at that time", records)


def _attach_sources(proposal: Proposal, plugin_path: Path | None) -> Proposal:
    """Return `proposal` with the plugin at `plugin_path`, and the local modules that both use."""
    source = plugin_path.read_text("utf-8-sig") if plugin_path else None
    if source is None:
        Recipe.parse(proposal.recipe)  # A typing error should not cost an experiment.
    modules = read_local_modules(proposal.recipe, source, plugin_path and plugin_path.parent)
    return replace(proposal, plugin_source=source, module_sources=modules)


def main(
    mission: str = "autoresearch",
    /,
    *,
    submit: str | None = None,
    hypothesis: str | None = None,
    predict: Annotated[float | None, Parameter(validator=Number(gt=0, lt=1e9))] = None,
    screen_only: Flag = False,
    brief: Flag = False,
    close: Flag = False,
    new_segment: Flag = False,
    flags: ExecutionFlags = DEFAULT_EXECUTION,
    json: JsonFlag = False,
) -> Reply:
    """Run the autoresearch loop, or submit one experiment to a research mission.

    Parameters
    ----------
    mission
        A built-in research mission's name, or a TOML file.
    submit
        Run only this recipe as one experiment. With it, --plugin is that experiment's plugin file.
    hypothesis
        Why the submitted recipe should be faster.
    predict
        The speedup over the champion that you expect.
    screen_only
        Only screen the submitted recipe, which takes seconds and spends no alpha.
    brief
        Only print a proposer's input, as JSON.
    close
        End the mission, and compare the last champion with the first on new data.
    new_segment
        If the code, the data or the machine has changed, measure the champion again and continue.
    """
    if bool(submit) != bool(hypothesis) or (submit and len(flags.plugins) > 1):
        raise TramlabError(
            "An experiment needs both --submit and --hypothesis, and at most one --plugin, "
            f"got {submit=}, {hypothesis=} and {len(flags.plugins)} plugin files."
        )
    if brief + close + bool(submit) > 1 or (screen_only and not submit):
        raise TramlabError(
            "Give one of --submit, --brief and --close. --screen-only needs --submit. "
            f"Got {submit=}, {brief=}, {close=} and {screen_only=}."
        )
    experiment = None
    with start_workers(vars(flags), ExecutionOptions) as pool:
        # Only the experiment's runs load its plugin.
        mission_flags = replace(flags, plugins=()) if submit else flags
        config = ResearchMission.from_file("research", mission, vars(mission_flags))
        proposal = None
        if submit and hypothesis:
            proposal = Proposal(hypothesis, submit, predict, screen_only=screen_only)
            proposal = _attach_sources(proposal, flags.plugins[0] if flags.plugins else None)
        with open_research_session(config, pool, new_segment) as session:
            if brief:
                content = session.build_brief()
                return Reply(content, [dumps(content, indent=1)])
            if proposal:
                experiment = session.submit_from_outside(proposal)
            elif close:
                session.close_mission("it was closed from outside")
            else:
                session.run_loop()
    result = ResearchResult(session.directory.path)
    result.write_report(result.folder)
    if experiment is None or experiment.verdict is None:
        return build_reply(result)
    session.ledger.clear_submission()
    line = f"Experiment {experiment.experiment}: {experiment.verdict}: {experiment.reason}."
    return Reply(experiment, [line], VERDICT_EXIT_CODES[experiment.verdict])
