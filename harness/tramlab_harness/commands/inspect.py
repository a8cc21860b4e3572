"""`tramlab inspect`: one fit's loss, gradient norm, update size and learning rate, by step."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from tramlab import CausalFlowDAG, FitWarning, Recipe, Status, Training, TramlabError

from ..config import Config, FilePath, RecipeSource, WorkloadSource
from ..report import page, plotting
from ..report.formatting import Table, format_number
from ..storage.directory import MANIFEST_FILE, REPORT_FILE
from ..storage.ownership import write_owned_files
from ..system import limit_threads
from ..workloads.prepared import prepare_workloads
from . import JsonFlag, PluginPaths, Reply

_PANEL_TITLES = frozendict(
    loss="loss on the batch",
    gradient_norm="gradient norm",
    update_norm="update size",
    lr="learning rate",
)
_MAX_PLOTTED_NODES = 16
_MAX_LINEAR_LOSS = 100  # Above this, the loss axis becomes logarithmic.


@dataclass(frozen=True, kw_only=True, eq=False)
class Inspection:
    """The metrics of every update in one fit. `inspect_run` returns it.

    Attributes
    ----------
    folder
        The output directory.
    curves
        One row for each node and step, with `loss`, `gradient_norm`, `update_norm` and `lr`.
    statuses
        How each node ended.
    diverged_at
        For each diverged node, the first step at which its loss was out of bounds.
    """

    folder: Path
    curves: pd.DataFrame
    statuses: dict[str, str]
    diverged_at: dict[str, int]

    @property
    def report(self) -> Path:
        """The path of the HTML page with the curves."""
        return self.folder / REPORT_FILE

    @property
    def answer(self) -> list[str]:
        """The outcome, in sentences."""
        diverged = [f"{name} diverged at step {step}." for name, step in self.diverged_at.items()]
        return diverged or ["No node diverged."]

    def tables(self) -> list[Table]:
        """Return one table, with each node's metrics at its last step."""
        records = [
            {
                "node": row.node,
                "status": self.statuses[row.node],
                "steps": str(row.step),
                "loss": f"{row.loss:.4g}",
                "gradient norm": f"{row.gradient_norm:.2g}",
                "update size": f"{row.update_norm:.2g}",
                "learning rate": format_number(row.lr),
            }
            for row in self.curves.groupby("node", sort=False).tail(1).itertuples()
        ]
        return [Table.from_records("At the last step", records)]

    def _build_section(self) -> page.Section:
        figure = _plot_curves(self.curves, self.diverged_at)
        return page.Section("Curves", tables=self.tables(), figures=[figure])

    def write(self) -> None:
        """Write the page, `curves.parquet` and the files for a paper into `folder`.

        Raises
        ------
        TramlabError
            If `folder` holds a mission's results, or a file that tramlab did not write.
        """
        if (self.folder / MANIFEST_FILE).exists():
            raise TramlabError(f"{self.folder} holds a mission's results. Choose another --out.")
        sections = [self._build_section()]
        write_owned_files(self.folder, {"curves.parquet": self.curves.to_parquet(index=False)})
        write_owned_files(self.folder / page.PAPER_DIRECTORY, page.render_paper_files(sections))
        page.write_page(self.folder, "inspection", self.answer, sections)

    def _repr_html_(self) -> str:
        return page.render_notebook_html(self.answer, self._build_section())


def inspect_run(
    recipe: RecipeSource,
    workload: WorkloadSource = "friedman",
    *,
    seed: int = 0,
    out: FilePath = "out/inspect",
    plugins: FilePath | Iterable[FilePath] = (),
) -> Inspection:
    """Fit one draw in this process, up to its work budget, and plot the metrics of every update.

    Parameters
    ----------
    recipe
        As for `compare`.
    workload
        One workload: a name, a `Workload` object or class, or a workload table.
    seed
        Selects the draw, the initial weights and the batches of the harness's run with this seed.
    out
        The output directory.
    plugins
        Plugin files to load.

    Returns
    -------
    The curves, and the step at which any node diverged.

    Raises
    ------
    TramlabError
        For a suite as `workload`, a negative `seed`, or an `out` with a mission's results.
    """
    config = Config.from_arguments("inspect", [recipe], {"workloads": workload, "plugins": plugins})
    if len(config.workloads) > 1:
        example = config.workloads[0].label
        raise TramlabError(f"A run has one workload, such as {example}, and not a suite.")
    if not (isinstance(seed, int) and seed >= 0):
        raise TramlabError(f"seed must be an integer of at least 0, got {seed!r}.")
    parsed_recipe = Recipe.parse(recipe)
    (prepared,) = prepare_workloads(config.workloads)
    records: dict[tuple[str, int], dict[str, object]] = {}  # A repeated stage overwrites its steps.

    def record_metrics(training: Training) -> bool:
        steps = training.steps()
        for name, metrics in training.readings().items():
            records[name, steps[name]] = {"node": name, "step": steps[name], **metrics._asdict()}
        return training.work() > prepared.budget_work

    (train, val, _), nodes = prepared.get_draw(seed).split, prepared.scored_nodes
    flow = CausalFlowDAG(prepared.spec, seed)
    with limit_threads(1), warnings.catch_warnings(action="ignore", category=FitWarning):
        result = flow.fit(
            train, val, parsed_recipe, nodes=nodes, seed=seed, callback=record_metrics
        )
    curves = pd.DataFrame(records.values()).astype({"lr": float})
    first_diverged = curves[curves.pop("has_diverged")].groupby("node")["step"].min()
    inspection = Inspection(
        folder=Path(out),
        curves=curves,
        statuses={name: node.status.value for name, node in result.items()},
        diverged_at={
            name: int(first_diverged.get(name, node.steps))
            for name, node in result.items()
            if node.status is Status.DIVERGED
        },
    )
    inspection.write()
    return inspection


@plotting.use_style()
def _plot_curves(curves: pd.DataFrame, diverged_at: Mapping[str, int]) -> plotting.ReportFigure:
    """Plot one panel for each metric. Of many nodes, the diverged ones are shown first."""
    nodes = list(dict.fromkeys([*diverged_at, *curves["node"].unique()]))
    shown = nodes[:_MAX_PLOTTED_NODES]
    styles, figure = plotting.SeriesStyles(shown), plotting.create_figure(10, 6)
    for axes, (column, title) in zip(
        figure.subplots(2, 2, sharex=True).flat, _PANEL_TITLES.items()
    ):
        for name in shown:
            rows = curves[curves["node"] == name]
            values = rows[column].where(np.isfinite(rows[column]))
            label = plotting.wrap_label(name, 20) if column == "loss" else None
            axes.plot(rows["step"], values, **styles.get_line_style(name), lw=0.9, label=label)
            if name in diverged_at:
                axes.axvline(diverged_at[name], color=styles.get_color(name), linestyle=":")
        axes.set_title(title)
        _set_y_scale(axes, curves[column], may_be_negative=column == "loss")
    if diverged_at:
        axes.plot([], [], color="grey", linestyle=":", label="diverged")
    figure.supxlabel("step", fontsize=9)
    plotting.add_legend(figure)
    caption = "The loss and the gradient are from before each update. Infinite values are left out."
    if nodes != shown:
        caption += f" {len(nodes) - len(shown)} more nodes are left out."
    return plotting.ReportFigure("curves", caption, figure)


def _set_y_scale(axes: Axes, values: pd.Series, may_be_negative: bool) -> None:
    if not may_be_negative and (values > 0).any():
        axes.set_yscale("log")
        axes.autoscale()
        plotting.set_log_scale(axes, "y")
    elif (values > _MAX_LINEAR_LOSS).any():
        axes.set_yscale("symlog")
        axes.autoscale()
        axes.yaxis.set_major_formatter("{x:g}")


def main(
    recipe: str,
    /,
    *,
    workload: str = "friedman",
    seed: int = 0,
    out: Path = Path("out", "inspect"),
    plugin: PluginPaths = (),
    json: JsonFlag = False,
) -> Reply:
    """Plot one run's loss, gradient norm, update size and rate by node, and find any divergence.

    Parameters
    ----------
    recipe
        Such as "torch.optim.SGD(lr=30)".
    workload
        One workload, by name.
    seed
        The draw, the initial weights and the batches, as in the harness's run with this seed.
    out
        The directory for the page, the curves and the figure.
    """
    result = inspect_run(recipe, workload, seed=seed, out=out, plugins=plugin)
    data = {"statuses": result.statuses, "diverged_at": result.diverged_at, "out": result.folder}
    return Reply(data, [*result.tables(), *result.answer, f"Report: {result.report}"])
