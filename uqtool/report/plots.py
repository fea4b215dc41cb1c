"""Small charts, each an SVG in a data address. Titles stay in the page, where they are text."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse
from matplotlib.ticker import FuncFormatter, MaxNLocator

INK, FAINT, BLUE, ORANGE = "#39424e", "#aab2bd", "#1f63d6", "#d9730d"
# Each model has a dash pattern too, for print and for colour-blind readers.
LOOKS: dict[str, dict[str, Any]] = {
    **{name: {"color": BLUE, "linestyle": "-", "zorder": 4} for name in ("fitted", "model")},
    **{
        name: {"color": "#6b7480", "linestyle": "--", "zorder": 2}
        for name in ("original", "probe", "zero-shot")
    },
    "temperature": {"color": ORANGE, "linestyle": "-.", "zorder": 3},
    "boosted": {"color": "#1d8a5a", "linestyle": ":", "zorder": 3},
}
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "uqtool",
    "font.size": 9,
    "text.parse_math": False,
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": FAINT,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceff3",
    "xtick.color": INK,
    "ytick.color": INK,
    "legend.frameon": False,
    "lines.linewidth": 1.7,
}
Series = Mapping[str, Mapping[str, Any]]  # by model: x, y, and perhaps low and high


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(STYLE)
        yield


def lines(
    series: Series,
    x_label: str,
    y_label: str,
    *,
    diagonal: bool = False,
    ticks: Sequence[float] = (),
    log: bool = False,
    point: Sequence[Any] | None = None,
) -> str:
    axes = _axes(x_label, y_label)
    if diagonal:
        _diagonal(axes, 0, 1)
    for model, points in series.items():
        x, look = points["x"], LOOKS[model]
        axes.plot(x, points["y"], label=model, marker="o" if ticks else "", markersize=3.5, **look)
        if "low" in points and model in ("fitted", "model"):
            axes.fill_between(x, points["low"], points["high"], color=BLUE, alpha=0.13, linewidth=0)
    if point is not None:
        axes.plot(*point, "o", color=BLUE, markersize=7, markeredgecolor="white", zorder=5)
    if log:
        axes.set_xscale("log")
        axes.minorticks_off()
    if ticks:
        axes.set_xticks(ticks, [f"{tick:,g}" for tick in ticks])
    axes.legend()
    return _address(axes)


def sequence(
    places: Sequence[Any], points: Mapping[str, Any], x_label: str, label: str, level: float | None
) -> str:
    """The places are whole numbers, or dates."""
    axes = _axes(x_label, label)
    axes.vlines(places, points["low"], points["high"], color=BLUE, alpha=0.3)
    axes.plot(places, points["y"], "o-", color=BLUE, markersize=3)
    if level is not None:
        axes.axhline(level, color=INK, linestyle="--", linewidth=1)
    if isinstance(places[0], int):
        axes.set_xlim(0.5, places[-1] + 0.5)
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    else:
        axes.xaxis.set_major_locator(ticks := AutoDateLocator(minticks=3, maxticks=7))
        axes.xaxis.set_major_formatter(ConciseDateFormatter(ticks))
    return _address(axes)


def reliability(points: Mapping[str, Any], model: str) -> str:
    axes, colour = _axes("", "Accuracy", height=(0.36, 0.6)), LOOKS[model]["color"]
    confidence, value = np.array(points["confidence"]), np.array(points["value"])
    _diagonal(axes, 0, 1)
    reach = [value - points["low"], points["high"] - value]
    axes.errorbar(
        confidence,
        value,
        reach,
        color=colour,
        marker="o",
        markersize=3.5,
        elinewidth=0.9,
        clip_on=False,
    )
    axes.set(xlim=(0, 1), ylim=(0, 1))
    axes.tick_params(labelbottom=False)
    counts = axes.figure.add_axes(
        (0.17, 0.14, 0.79, 0.16), xlabel="Confidence", ylabel="Count", xlim=(0, 1)
    )
    bins = np.array(points["bins"])
    centres = (np.arange(len(bins)) + 0.5) / len(bins)
    counts.bar(centres[bins > 0], bins[bins > 0], 0.06, color=colour, alpha=0.55, log=True)
    counts.set_ylim(bottom=0.7)
    counts.minorticks_off()
    counts.set_yticks([1, bins.max()])
    counts.yaxis.set_major_formatter(
        FuncFormatter(lambda n, _: f"{n / 1000:.0f}k" if n >= 1e4 else f"{n:.0f}")
    )
    return _address(axes)


def histogram(
    points: Mapping[str, Any],
    threshold: float | None,
    names: Sequence[str] = ("test rows", "outliers"),
) -> str:
    axes = _axes("Outlier score", "Share of rows")
    for key, label, colour in zip(("known", "outliers"), names, (BLUE, "#c2457b"), strict=True):
        axes.stairs(points[key], points["edges"], fill=True, alpha=0.5, color=colour, label=label)
    if threshold is not None:
        axes.axvline(threshold, color=INK, linestyle="--", linewidth=1, label="threshold")
    axes.margins(y=0.3)
    axes.set_ylim(bottom=0)
    axes.legend(loc="upper right", frameon=True, edgecolor="none")
    return _address(axes)


def predicted_against_actual(points: Mapping[str, Any]) -> str:
    axes = _axes("Actual", "Predicted")
    _diagonal(axes, points["actual"].min(), points["actual"].max())
    for inside, label, colour in (
        (points["covered"], "covered", BLUE),
        (~points["covered"], "missed", ORANGE),
    ):
        actual, mean, low, high = (points[k][inside] for k in ("actual", "mean", "low", "high"))
        axes.vlines(actual, low, high, color=colour, alpha=0.2, linewidth=0.7)
        axes.plot(actual, mean, "o", color=colour, markersize=2.2, label=label)
    axes.legend()
    return _address(axes)


def latent_space(space: Mapping[str, Any]) -> str:
    axes, colours = _axes("Latent direction 1", "Latent direction 2"), matplotlib.colormaps["tab10"]
    shown = np.unique(space["labels"])[:10]
    for number, label in enumerate(shown):
        points, colour = space["points"][space["labels"] == label], colours(number)
        axes.plot(*points.T, "o", color=colour, markersize=2, alpha=0.6)
        variances, directions = np.linalg.eigh(space["covariances"][label])
        angle = np.degrees(np.arctan2(directions[1, 0], directions[0, 0]))
        width, height = 4 * np.sqrt(variances.clip(min=0))
        centre = space["centres"][label]
        axes.add_patch(Ellipse(centre, width, height, angle=angle, fill=False, color=colour))
    return _address(axes)


def trials(gains: Sequence[float | None], outcomes: Sequence[str], y_label: str) -> str:
    axes = _axes("Trial", y_label)
    axes.axhline(0, color=FAINT, linewidth=1)
    for outcome, colour, marker in (
        ("best so far", BLUE, "o"),
        ("no better", INK, "s"),
        ("dropped", FAINT, "x"),
    ):
        points = [(n, g) for n, g in enumerate(gains) if outcomes[n] == outcome and g is not None]
        if points:
            axes.plot(
                *zip(*points, strict=True), marker, color=colour, markersize=4.5, label=outcome
            )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    return _address(axes)


def layer_bars(shares: Sequence[float]) -> str:
    axes = _axes("Layer", "Share of attention")
    axes.bar(range(len(shares)), shares, color=BLUE, alpha=0.75)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_ylim(0, max(0.1, 1.1 * max(shares)))
    return _address(axes)


def _axes(x_label: str, y_label: str, height: tuple[float, float] = (0.14, 0.82)) -> Axes:
    figure = Figure(figsize=(3.7, 3.2))
    return figure.add_axes((0.17, height[0], 0.79, height[1]), xlabel=x_label, ylabel=y_label)


def _diagonal(axes: Axes, low: float, high: float) -> None:
    axes.plot([low, high], [low, high], color=FAINT, linewidth=1, zorder=1)


def _address(axes: Axes) -> str:
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
