"""What all figures share: the style, a colour for each series, axis helpers and file encoding."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import LogLocator, NullLocator
from PIL import Image

from ..console import escape_control_characters
from .formatting import format_ratio

AXIS_UNITS = frozendict(time="seconds", work="work (forward passes of a row)")
# Paul Tol's colour-blind-safe schemes. Line styles separate the colours that look alike.
_COLORS = (
    *("#0077BB", "#EE7733", "#009988", "#CC3311", "#AA4499", "#33BBEE", "#999933", "#332288"),
    *("#EE3377", "#117733", "#DDAA33", "#882255", "#6699CC", "#997700", "#888888", "#44BB99"),
    "#EE99AA",
)
_LINE_STYLES = ("-", "--", "-.", ":")
_SERIES_PER_LINE_STYLE = 5
_MAX_PANEL_COLUMNS = 4
_MAX_RANGE_FOR_MINOR_TICKS = 300  # A log axis with a larger range has no room for 2 and 5.
_SATURATED_RATIO = 4  # At this ratio, a heatmap's cell has its darkest colour.
_WHITE_TEXT_RATIO = 2.5
_RC_PARAMS: Any = {
    "text.parse_math": False,  # A "$" in a user's name is literal.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "grid.color": "#e6e6e6",
    "axes.axisbelow": True,
    "pdf.fonttype": 42,  # Publishers reject the default, Type 3.
    "svg.hashsalt": "tramlab",
}


@contextmanager
def use_style() -> Iterator[None]:
    """Apply tramlab's matplotlib style. Figures must be both drawn and saved inside this."""
    with matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        yield


@dataclass(frozen=True)
class ReportFigure:
    """A drawn figure, with its file name (without a suffix) and caption."""

    name: str
    caption: str
    figure: Figure

    def __post_init__(self) -> None:
        escape_figure_text(self.figure)

    @cached_property
    def png(self) -> bytes:
        """The figure as a PNG file."""
        with use_style():
            return encode_png(self.figure)

    def encode_vector(self, file_format: str) -> bytes:
        """Return the figure as "pdf" or "svg". The file has no date, so it is reproducible."""
        buffer = io.BytesIO()
        metadata = {"CreationDate" if file_format == "pdf" else "Date": None}
        with use_style():
            self.figure.savefig(buffer, format=file_format, metadata=metadata)
        return buffer.getvalue()


def escape_figure_text(figure: Figure) -> None:
    """Escape the control characters in all text of `figure`. They would make its SVG invalid."""
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        ticks = list(axis.get_majorticklocs())
        # Each draw takes the labels from the formatter again.
        labels = list(map(str, axis.get_major_formatter().format_ticks(ticks)))
        if (escaped := list(map(escape_control_characters, labels))) != labels:
            axis.set_ticks(ticks, escaped)
    for text in figure.findobj(Text):
        text.set_text(escape_control_characters(text.get_text()))


def encode_png(figure: Figure) -> bytes:
    """Return `figure` as a PNG file with a palette of 256 colours, which keeps it small."""
    raw, quantized = io.BytesIO(), io.BytesIO()
    figure.savefig(raw, format="png", dpi=110, pil_kwargs={"compress_level": 0})
    Image.open(raw).convert("RGB").quantize(256, Image.Quantize.FASTOCTREE).save(quantized, "png")
    return quantized.getvalue()


class SeriesStyles:
    """Assigns a colour and a line style to each of `names`. `baseline` is black."""

    def __init__(self, names: Iterable[str], baseline: str = "") -> None:
        self._indices = {name: index for index, name in enumerate(sorted(set(names) - {baseline}))}

    def get_color(self, name: str) -> str:
        """Return the colour of the series `name`."""
        index = self._indices.get(name)
        return "black" if index is None else _COLORS[index % len(_COLORS)]

    def get_line_style(self, name: str) -> dict[str, Any]:
        """Return the `color` and `linestyle` keywords of the series `name`."""
        index = self._indices.get(name, 0) // _SERIES_PER_LINE_STYLE % len(_LINE_STYLES)
        return {"color": self.get_color(name), "linestyle": _LINE_STYLES[index]}


def wrap_label(label: str, width: int = 44) -> str:
    """Return `label` on at most two lines of `width` characters."""
    text = "\n".join(textwrap.wrap(label, width, max_lines=2, placeholder=" …"))
    # matplotlib omits a label from the legend if it begins with an underscore.
    return f" {text}" if text.startswith("_") else text


def create_figure(width: float, height: float) -> Figure:
    """Return an empty figure of `width` by `height` inches."""
    return Figure(figsize=(width, height), layout="constrained")


def create_panels(
    count: int, width: float, height: float, **options: Any
) -> tuple[Figure, list[Any]]:
    """Return a figure and its grid of axes, each `width` by `height`. `count` are visible."""
    row_count = math.ceil(count / _MAX_PANEL_COLUMNS)
    column_count = math.ceil(count / row_count)
    figure = create_figure(max(6, width * column_count), height * row_count + 0.6)
    panels = list(figure.subplots(row_count, column_count, squeeze=False, **options).flat)
    for unused in panels[count:]:
        unused.set_visible(False)
    return figure, panels


def set_log_scale(axes: Axes, axis_name: str) -> None:
    """Make the axis "x" or "y" of `axes` logarithmic, with plain numbers as tick labels."""
    getattr(axes, f"set_{axis_name}scale")("log")
    axis = getattr(axes, f"{axis_name}axis")
    low, high = sorted(axis.get_view_interval())
    ticks = (1.0,) if high > _MAX_RANGE_FOR_MINOR_TICKS * low else (1.0, 2.0, 5.0)
    axis.set_major_locator(LogLocator(subs=ticks))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(NullLocator())


def add_legend(figure: Figure) -> None:
    """Add one legend for all axes of `figure`, to its right."""
    figure.legend(loc="outside right upper", handlelength=3)


def draw_ratio_heatmap(
    axes: Axes, ratios: np.ndarray, missed: np.ndarray, rows: Sequence[str], columns: Sequence[str]
) -> None:
    """Draw the speedups `ratios`, with blue for faster. Cells where `missed` are upper bounds."""
    norm = LogNorm(1 / _SATURATED_RATIO, _SATURATED_RATIO)
    axes.pcolormesh(np.arange(len(columns)), np.arange(len(rows)), ratios, cmap="RdBu", norm=norm)
    for (row, column), ratio in np.ndenumerate(ratios):
        if not np.isnan(ratio):
            color = "black" if 1 / _WHITE_TEXT_RATIO < ratio < _WHITE_TEXT_RATIO else "white"
            text = ("≤" if missed[row, column] else "") + format_ratio(float(f"{ratio:.2g}"), "")
            axes.text(column, row, text, ha="center", va="center", fontsize=8, color=color)
    axes.set_xticks(range(len(columns)), columns, rotation=35, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(rows)), rows)
    axes.invert_yaxis()
    axes.tick_params(length=0, labelsize=8)
    axes.spines[:].set_visible(False)
