"""The figures of a fitted flow: learning curves, shift functions and the fit check."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched, pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.scale import AsinhTransform

from tramlab import CS, CausalFlowDAG, Spec, Term, TramlabError
from tramlab.toolkit import read_columns, suggest_name

from ...report.plotting import create_panels, encode_png, escape_figure_text, use_style, wrap_label

_DATA_COLOR, _MODEL_COLOR, _VALIDATION_COLOR = "#BBBBBB", "#0077BB", "#EE7733"
_ITEMS_PER_PAGE = 24

# Learning curves.
_MAX_EPOCHS_WITH_MARKERS = 30
_CURVES = (("train", "training", _MODEL_COLOR), ("val", "validation", _VALIDATION_COLOR))

# Shift functions.
_EFFECT_LABEL = "log odds of a higher value (centred)"
_MIN_EFFECT_LIMIT = 0.5  # Of the axis, so that a negligible effect looks flat.
_CURVE_POINT_COUNT = 200
_MAX_SCATTER_POINTS = 4000
_JITTER = 0.35  # Spreads the points of one level over most of its unit interval.

# The fit check.
_SAMPLE_COUNT = 20_000
_BIN_COUNT = 40
_RANGE_QUANTILES = (0.002, 0.998)  # Otherwise, outliers would put all other values in one bin.
_SKEWED_MEDIAN_FRACTION = 0.05  # A median magnitude below this fraction of the range is skewed.
_MAX_LEVEL_TICKS = 12
_QUANTILE_COUNT = 200
_BAND_STANDARD_ERRORS = 3  # A correct model then seldom leaves the band at any quantile.


def fit_check(
    flow: CausalFlowDAG, rows: pd.DataFrame, nodes: Sequence[str] | None = None, seed: int = 0
) -> Figure:
    """Plot each node's data beside samples, and a Q-Q plot of its latents against the logistic.

    In a good fit the histograms agree, and the latents stay within the band around the diagonal.

    Parameters
    ----------
    flow
        The fitted model.
    rows
        The training rows or held-out ones, with a column for each node.
    nodes
        The names of the nodes to plot. None selects all.
    seed
        The seed of the samples, and of the latents of discrete values.

    Returns
    -------
    A matplotlib figure with two panels for each node. A notebook displays it.

    Raises
    ------
    TramlabError
        If `nodes` has an unknown name, or `rows` does not match the flow's spec.
    """
    names = [nodes] if isinstance(nodes, str) else list(nodes or flow.spec)
    for name in names:
        if name not in flow.spec:
            raise TramlabError(f"There is no node {name!r}. {suggest_name(name, flow.spec)}")
    with use_style():
        figure = _FitCheckPlotter(flow, rows, seed).plot_nodes(names)
        escape_figure_text(figure)
    vars(figure)["_repr_png_"] = partial(encode_png, figure)  # For notebooks without pyplot.
    return figure


def render_figures(flow: CausalFlowDAG, data: pd.DataFrame) -> dict[str, bytes]:
    """Return all figures of `flow` and its training `data` as PNG files, by file name."""
    names, shift_panels = list(flow.spec), list(_list_shift_panels(flow.spec))
    with use_style():
        return {
            **_render_pages("training", names, partial(_plot_learning_curves, flow)),
            **_render_pages("cs-shapes", shift_panels, partial(_plot_shifts, flow, data)),
            **_render_pages("fit-check", names, _FitCheckPlotter(flow, data).plot_nodes),
        }


def _render_pages[T](
    stem: str, items: Sequence[T], plot_page: Callable[[Sequence[T]], Figure]
) -> dict[str, bytes]:
    """Split `items` into pages, and return them as the files `stem.png`, `stem-2.png` and so on."""
    pages = enumerate(batched(items, _ITEMS_PER_PAGE, strict=False), 1)
    return {
        f"{stem}-{number}.png" if number > 1 else f"{stem}.png": encode_png(plot_page(page))
        for number, page in pages
    }


def _plot_learning_curves(flow: CausalFlowDAG, names: Sequence[str]) -> Figure:
    """Plot the NLL by epoch of each node in `names`, up to the epoch at which it was frozen."""
    figure, panels = create_panels(len(names), 2.9, 2.2)
    for axes, name in zip(panels, names):
        last_epoch = flow.history["frozen"].get(name)
        for key, label, color in _CURVES:
            epochs = enumerate(flow.history[key][:last_epoch], 1)
            points = {epoch: nlls[name] for epoch, nlls in epochs if name in nlls}
            if points:
                style = ".-" if len(points) < _MAX_EPOCHS_WITH_MARKERS else "-"
                axes.plot(list(points), list(points.values()), style, color=color, label=label)
        axes.set(title=wrap_label(name, 28), xlabel="epoch", ylabel="NLL")
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.legend()
    return figure


class _ShiftPanel(NamedTuple):
    """The shift of one `term` of `node`, against one or two of its parents."""

    node: str
    term: Term
    axis_parents: tuple[str, ...]


def _list_shift_panels(spec: Spec) -> Iterator[_ShiftPanel]:
    """Yield a panel for each `CS` term of one parent, and for adjacent parents of a joint one."""
    for name, node in spec.items():
        for term in node.terms:
            if isinstance(term, CS):
                pairs: list[tuple[str, ...]] = list(pairwise(term.parents))
                yield from (_ShiftPanel(name, term, parents) for parents in pairs or [term.parents])


def _plot_shifts(flow: CausalFlowDAG, data: pd.DataFrame, panels: Sequence[_ShiftPanel]) -> Figure:
    """Plot `panels` over the range of `data`. Up, or red, means a higher value of the node."""
    figure, all_axes = create_panels(len(panels), 3.6, 2.8)
    for axes, panel in zip(all_axes, panels):
        draw_panel = _draw_shift_curve if len(panel.axis_parents) == 1 else _draw_shift_scatter
        draw_panel(axes, flow, data, panel)
        title = f"{', '.join(panel.term.parents)} → {panel.node}"
        axes.set(title=wrap_label(title, 30), xlabel=wrap_label(panel.axis_parents[0], 30))
    return figure


def _compute_effect(
    flow: CausalFlowDAG, panel: _ShiftPanel, parent_values: pd.DataFrame
) -> tuple[np.ndarray, float]:
    """Return the centred log odds of a higher value at `parent_values`, and their axis limit."""
    shift = flow.shift_curve(panel.node, panel.term.parents, parent_values)
    effect = flow.node(panel.node).increasing_shift_sign * (shift - shift.mean())
    return effect, max(_MIN_EFFECT_LIMIT, 1.1 * np.abs(effect).max())


def _draw_shift_curve(
    axes: Axes, flow: CausalFlowDAG, data: pd.DataFrame, panel: _ShiftPanel
) -> None:
    """Draw the effect of one parent at its levels in `data`, or over the central 98% of `data`."""
    (parent,) = panel.axis_parents
    if labels := flow.spec[parent].labels:
        observed = set(data[parent])
        values = [label for label in labels if label in observed]
        positions, style = [str(label) for label in values], "o"
    else:
        low, high = data[parent].quantile([0.01, 0.99])
        values = positions = np.linspace(low, high, _CURVE_POINT_COUNT).tolist()
        style = "-"
    effect, limit = _compute_effect(flow, panel, pd.DataFrame({parent: values}))
    axes.plot(positions, effect, style, color=_MODEL_COLOR)
    axes.set(ylim=(-limit, limit), ylabel=_EFFECT_LABEL)


def _draw_shift_scatter(
    axes: Axes, flow: CausalFlowDAG, data: pd.DataFrame, panel: _ShiftPanel
) -> None:
    """Draw rows of `data` against two parents, coloured by effect, so nothing is extrapolated."""
    data = data.sample(min(len(data), _MAX_SCATTER_POINTS), random_state=0)
    effect, limit = _compute_effect(flow, panel, data)
    positions = read_columns(data, flow.spec, panel.axis_parents)
    rng = np.random.default_rng(0)
    for parent, axis in zip(panel.axis_parents, (axes.xaxis, axes.yaxis)):
        if labels := flow.spec[parent].labels:
            positions[parent] = positions[parent] + rng.uniform(-_JITTER, _JITTER, len(data))
            axis.set_ticks(range(len(labels)), [wrap_label(str(label), 12) for label in labels])
    x, y = positions.values()
    points = axes.scatter(x, y, c=effect, s=5, cmap="coolwarm", vmin=-limit, vmax=limit)
    axes.figure.colorbar(points, ax=axes, label=_EFFECT_LABEL)
    axes.set_ylabel(wrap_label(panel.axis_parents[1], 30))


class _FitCheckPlotter:
    """Computes samples of `flow` and the latents of `data` once, for any number of pages."""

    def __init__(self, flow: CausalFlowDAG, data: pd.DataFrame, seed: int = 0) -> None:
        self._spec = spec = flow.spec
        self._latents = flow.abduct(data, seed)
        self._data = read_columns(data, spec, spec)
        self._samples = read_columns(flow.sample(_SAMPLE_COUNT, seed=seed), spec, spec)

    def plot_nodes(self, names: Sequence[str]) -> Figure:
        """Return a figure with the histograms and the Q-Q plot of each node in `names`."""
        figure, panels = create_panels(2 * len(names), 2.9, 2.3)
        for name, histogram_axes, quantile_axes in zip(names, panels[::2], panels[1::2]):
            self._draw_histograms(histogram_axes, name)
            _draw_quantile_plot(quantile_axes, self._latents[name].to_numpy())
            histogram_axes.set(title=wrap_label(name, 28), ylabel="share of rows")
            quantile_axes.set(title=wrap_label(f"{name}: latents", 28))
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
        return figure

    def _draw_histograms(self, axes: Axes, name: str) -> None:
        """Draw the data and the samples of the node `name`, on the same bins."""
        values, labels = self._data[name], self._spec[name].labels
        edges = np.arange(len(labels) + 1) - 0.5 if labels else _choose_bin_edges(axes, values)
        data_fractions, sample_fractions = (
            np.histogram(column, edges)[0] / len(column) for column in (values, self._samples[name])
        )
        axes.stairs(data_fractions, edges, label="data", color=_DATA_COLOR, fill=True)
        axes.stairs(sample_fractions, edges, label="samples", color=_MODEL_COLOR, linewidth=1.3)
        if labels:
            ticks = range(0, len(labels), -(-len(labels) // _MAX_LEVEL_TICKS))
            axes.set_xticks(ticks, [wrap_label(str(labels[level]), 10) for level in ticks])


def _choose_bin_edges(axes: Axes, values: np.ndarray) -> np.ndarray:
    """Return bins of equal width on `axes`, which gets an asinh scale if `values` are skewed."""
    low, high = np.quantile(values, _RANGE_QUANTILES, method="nearest")
    if low == high:
        low, high = values.min(), values.max()
    is_integer = bool((values == np.rint(values)).all())
    if is_integer and high - low < _BIN_COUNT:
        return np.arange(low, high + 2) - 0.5
    # The margin keeps a point mass at either end inside its bin.
    margin = 0.5 if is_integer else (high - low) * 1e-9 or 1.0
    low, high = low - margin, high + margin
    magnitudes = np.abs(values[values != 0])
    first_decile, median = np.quantile(magnitudes, (0.1, 0.5)) if values.any() else (1.0, 1.0)
    if median < _SKEWED_MEDIAN_FRACTION * (high - low):
        edges = _set_asinh_scale(axes, low, high, linear_width=first_decile)
        return np.unique(np.floor(edges) + 0.5) if is_integer else edges
    width = (high - low) / _BIN_COUNT
    return low + np.arange(_BIN_COUNT + 1) * (np.ceil(width) if is_integer else width)


def _set_asinh_scale(axes: Axes, low: float, high: float, linear_width: float) -> np.ndarray:
    """Set an asinh x scale with round ticks. Return even bin edges on it, from `low` to `high`."""
    axes.set_xscale("asinh", linear_width=linear_width)
    asinh = AsinhTransform(linear_width)
    start, end = asinh.transform(np.array([low, high]))
    edges = asinh.inverted().transform(np.linspace(start, end, _BIN_COUNT + 1))
    ticks = [float(f"{edge:.1g}") for edge in edges[_BIN_COUNT // 8 :: _BIN_COUNT // 4]]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    return edges


def _draw_quantile_plot(axes: Axes, latents: np.ndarray) -> None:
    """Draw the quantiles of `latents` against the logistic's, with a pointwise confidence band."""
    row_count = len(latents)
    limit = max(np.log(row_count + 1) - 1.5, 1)  # The most extreme quantiles are too noisy.
    expected = np.linspace(-limit, limit, _QUANTILE_COUNT)
    probabilities = 1 / (1 + np.exp(-expected))
    margin = _BAND_STANDARD_ERRORS / np.sqrt(row_count * probabilities * (1 - probabilities))
    low, high = expected - margin, expected + margin
    axes.fill_between(expected, low, high, color=_DATA_COLOR, alpha=0.5, lw=0)
    axes.plot(expected, np.quantile(latents, probabilities), color=_MODEL_COLOR, linewidth=1.3)
    axes.set(xlabel="logistic quantile", ylabel="quantile of the latents")
