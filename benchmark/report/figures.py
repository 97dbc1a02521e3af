"""The report's figures. Each function returns a Figure, or None if there is nothing to draw."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from benchmark.report import stats
from benchmark.report.comparisons import SUITES, Comparison
from benchmark.report.methods import Method
from benchmark.report.runs import EVALUATION
from benchmark.report.stats import Estimate

TRAINING_RETURN = "charts/episodic_return"
CURVES = {  # tag: (file name, axis label)
    EVALUATION: ("evaluation_return", "Evaluation return"),
    TRAINING_RETURN: ("training_return", "Training return"),
    "plasticity/dormant_ratio": ("dormant_ratio", "Dormant ratio"),
    "plasticity/effective_rank": ("effective_rank", "Effective rank"),
}
WINDOWS = 40  # training returns are averaged over this many equal parts of a run

# Okabe and Ito's palette, which colour-blind readers can tell apart, without its yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES = ("-", "--", ":", "-.")
MARKERS = "osD^"
ROUND = (1, 2, 5)  # distances between ticks
THOUSANDS = FuncFormatter(lambda value, _: f"{value / 1000:g}k" if abs(value) >= 1000 else f"{value:g}")
styled = matplotlib.rc_context(
    {
        "font.size": 9,
        "axes.titlesize": 9,
        "axes.titley": 1.0,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "axes.axisbelow": True,
        "grid.color": "0.92",
        "lines.linewidth": 1.3,
        "lines.markersize": 4,
        "legend.frameon": False,
        "pdf.fonttype": 42,
        "text.parse_math": False,  # a $ in a method's name is a $
    }
)

Styles = dict[Method, dict]


def styles(methods: Iterable[Method]) -> Styles:
    """A look for each method, to keep through all figures. Dashes and markers change once the colours run out."""
    result = {}
    for index, method in enumerate(methods):
        lap, colour = divmod(index, len(COLOURS))
        lap %= len(DASHES)
        result[method] = {"color": COLOURS[colour], "linestyle": DASHES[lap], "marker": MARKERS[lap]}
    return result


@styled
def save(figure: Figure, path: Path) -> None:
    """Write `path` as a PNG, and beside it a PDF."""
    path.parent.mkdir(parents=True, exist_ok=True)
    box = figure.get_tightbbox().padded(0.08)  # measured once; "tight" would draw everything twice for each format
    figure.savefig(path.with_suffix(".png"), dpi=170, bbox_inches=box)
    figure.savefig(path.with_suffix(".pdf"), bbox_inches=box, metadata={"CreationDate": None})


@styled
def aggregates(comparison: Comparison, looks: Styles) -> Figure | None:
    """One panel for each metric, one row for each method."""
    if not comparison.aggregates:
        return None
    figure, panels = _panels(1, len(stats.METRICS), 1.6, 0.15 + 0.25 * len(comparison.aggregates))
    for axes, (metric, title) in zip(panels, stats.METRICS.items(), strict=True):
        _intervals(axes, [(looks[method], row[metric]) for method, row in comparison.aggregates.items()])
        axes.set_title(title)
    panels[0].set_yticks(range(len(comparison.aggregates)), [method.label for method in comparison.aggregates])
    _label_below(figure, SUITES[comparison.suite].unit)
    return figure


@styled
def profiles(comparison: Comparison, looks: Styles) -> Figure | None:
    """The fraction of runs above each score."""
    if not comparison.normalized:
        return None
    suite = SUITES[comparison.suite]
    runs = np.concatenate([runs for scores in comparison.normalized.values() for runs in scores])
    thresholds = np.linspace(min(0, np.quantile(runs, 0.05)), max(suite.optimum, np.quantile(runs, 0.95)), 201)
    figure, (axes,) = _panels(1, 1, 4, 2.6)
    for method, scores in comparison.normalized.items():
        _line(axes, thresholds, stats.performance_profile(scores, thresholds), looks[method])
    axes.set(xlabel=f"{suite.unit} τ", ylabel="Fraction of runs with score > τ", ylim=(-0.02, 1.02), xmargin=0)
    _legend(figure, comparison.normalized, looks)
    return figure


@styled
def improvement(comparison: Comparison, looks: Styles) -> Figure | None:
    """The probability that the method of highest IQM improves on each other one."""
    if not comparison.improvements:
        return None
    best, _ = next(iter(comparison.improvements))
    rows = {other: estimate for (first, other), estimate in comparison.improvements.items() if first is best}
    figure, (axes,) = _panels(1, 1, 4, 0.15 + 0.25 * len(rows))
    axes.axvline(0.5, color="0.5", linestyle="--", linewidth=0.8)
    _intervals(axes, [(looks[other], estimate) for other, estimate in rows.items()])
    axes.set_yticks(range(len(rows)), [other.label for other in rows])
    axes.set(xlim=(-0.02, 1.02), xticks=np.linspace(0, 1, 5), xlabel=f"Probability that {best.label} scores higher")
    return figure


@styled
def learning_curve(comparison: Comparison, looks: Styles) -> Figure | None:
    """IQM over training, for the methods that were evaluated more than once."""
    curves = {method: comparison.learning_curve(method) for method in comparison.aggregates}
    curves = {method: curve for method, curve in curves.items() if len(curve) > 1}
    if not curves:
        return None
    figure, (axes,) = _panels(1, 1, 4, 2.6)
    for method, curve in curves.items():
        _line(axes, np.array(list(curve)), list(curve.values()), looks[method])
    axes.set(xlabel="Agent steps", ylabel=f"{SUITES[comparison.suite].unit} (IQM)", xlim=(0, None))
    axes.xaxis.set_major_formatter(THOUSANDS)
    _legend(figure, curves, looks)
    return figure


@styled
def wall_time(comparison: Comparison, looks: Styles) -> Figure | None:
    """Final IQM against the mean duration of a run."""
    seconds = {
        method: np.mean([run.wall_seconds for run in comparison.runs(method)])
        for method in comparison.aggregates
        if not method.all_runs[0].from_score_file
    }
    if not seconds:
        return None
    unit, length = ("hours", 3600) if max(seconds.values()) >= 3600 else ("minutes", 60)
    figure, (axes,) = _panels(1, 1, 4, 2.6)
    for method, duration in seconds.items():
        value, low, high = comparison.aggregates[method]["iqm"]
        axes.plot(duration / length, value, **looks[method])
        if low is not None and high is not None:
            axes.vlines(duration / length, low, high, color=looks[method]["color"])
    axes.update_datalim([(0, 0)])
    axes.set(xlabel=f"Wall time of a run ({unit})", ylabel=f"{SUITES[comparison.suite].unit} (IQM)", xlim=(0, None))
    _legend(figure, seconds, looks)
    return figure


@styled
def task_curves(methods: Sequence[Method], tag: str, looks: Styles) -> Figure | None:
    """One of CURVES over training, in one panel for each task: the mean of the seeds, and their range as a band."""
    curves: dict[str, dict[Method, list[np.ndarray]]] = {}
    for method in methods:
        for run in method.all_runs:
            if tag in run.curves:
                curve = windowed(run.curves[tag], run.agent_steps) if tag == TRAINING_RETURN else run.curves[tag]
                curves.setdefault(run.task, {}).setdefault(method, []).append(curve)
    if not any(len(curve) > 1 for by_method in curves.values() for seeds in by_method.values() for curve in seeds):
        return None

    columns = len(curves) if len(curves) <= 4 else math.ceil(math.sqrt(len(curves)))
    figure, panels = _panels(math.ceil(len(curves) / columns), columns, 1.7, 1.25)
    for index, (axes, task) in enumerate(zip(panels, sorted(curves), strict=False)):
        for method, seeds in curves[task].items():
            _line(axes, *across_seeds(seeds), looks[method])
        axes.set(title=task, xlim=(0, None), ylabel="" if index % columns else CURVES[tag][1])
        axes.xaxis.set(major_locator=MaxNLocator(3, steps=ROUND), major_formatter=THOUSANDS)
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=ROUND))
        if max(map(abs, axes.get_ylim())) >= 5000:
            axes.yaxis.set_major_formatter(THOUSANDS)
    for axes in panels[len(curves) :]:
        axes.remove()
    _label_below(figure, "Agent steps")
    _legend(figure, [method for method in methods if any(method in drawn for drawn in curves.values())], looks)
    return figure


def windowed(curve: np.ndarray, agent_steps: int) -> np.ndarray:
    """The mean in each of a run's WINDOWS that holds a point, placed at the window's end."""
    width = max(agent_steps / WINDOWS, 1)
    ends, window = np.unique(np.ceil(curve[:, 0] / width) * width, return_inverse=True)
    return np.column_stack([ends, np.bincount(window, curve[:, 1]) / np.bincount(window)])


def across_seeds(curves: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Steps, and rows of (mean, lowest, highest), over the stretch of training that every curve covers."""
    steps = np.unique(np.concatenate([curve[:, 0] for curve in curves]))
    steps = steps[(steps >= max(curve[0, 0] for curve in curves)) & (steps <= min(curve[-1, 0] for curve in curves))]
    values = np.array([np.interp(steps, curve[:, 0], curve[:, 1]) for curve in curves])
    return steps, np.column_stack([values.mean(axis=0), values.min(axis=0), values.max(axis=0)])


def _panels(rows: int, columns: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    """Panels of a fixed size in inches that fill the figure. Labels hang outside it, and `save` takes them in."""
    gap = 0.55
    figure = Figure(figsize=(columns * (width + gap) - gap, rows * (height + gap) - gap))
    layout = {"left": 0, "right": 1, "bottom": 0, "top": 1, "wspace": gap / width, "hspace": gap / height}
    return figure, list(figure.subplots(rows, columns, squeeze=False, gridspec_kw=layout).flat)


def _line(axes: Axes, x: np.ndarray, estimates: Sequence[Estimate] | np.ndarray, look: dict) -> None:
    value, low, high = np.array(estimates, dtype=float).reshape(-1, 3).T  # an absent bound becomes NaN: no band
    axes.plot(x, value, **(look if len(x) < 15 else look | {"marker": ""}))
    axes.fill_between(x, low, high, color=look["color"], alpha=0.15, linewidth=0)


def _intervals(axes: Axes, rows: Sequence[tuple[dict, Estimate]]) -> None:
    for row, (look, (value, low, high)) in enumerate(rows):
        if low is not None and high is not None:
            axes.hlines(row, low, high, color=look["color"], alpha=0.4, linewidth=9)
        axes.plot(value, row, **look)
    axes.set(ylim=(len(rows) - 0.3, -0.7), yticks=[], xmargin=0.1)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=ROUND))
    axes.tick_params(axis="y", length=0)
    axes.grid(False, axis="y")
    axes.spines["left"].set_visible(False)


def _label_below(figure: Figure, text: str) -> None:
    figure.text(0.5, -0.33 / figure.get_figheight(), text, ha="center", va="top")


def _legend(figure: Figure, methods: Iterable[Method], looks: Styles) -> None:
    """A legend beside a single panel, or above several in as many columns as fit."""
    handles = {f" {method.label}": Line2D([], [], **looks[method]) for method in methods}  # a leading _ would hide it
    if len(figure.axes) == 1:
        figure.legend(handles.values(), handles, loc="center left", bbox_to_anchor=(1, 0.5))
        return
    most = max(1, int(figure.get_figwidth() / (0.6 + 0.07 * max(map(len, handles)))))
    columns = math.ceil(len(handles) / math.ceil(len(handles) / most))  # rows of about equal length
    anchor = (0.5, 1 + 0.2 / figure.get_figheight())
    figure.legend(handles.values(), handles, loc="lower center", bbox_to_anchor=anchor, ncols=columns)
