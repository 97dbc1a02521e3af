"""What the studies write: curves with error bands, as a figure and as a table."""

import csv
import dataclasses
import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmark.planning.flags import StudyArgs

BLUE, RED, BLACK = "#0072b2", "#d7301f", "#222222"
COLOURS = {"replay": BLUE, "forward Dyna": RED, "backward Dyna": BLACK, "search": RED, "perfect model": RED}


class Curve(NamedTuple):
    panel: str
    method: str
    x: Sequence[float]
    values: np.ndarray  # [points, seeds]

    @property
    def mean(self) -> np.ndarray:
        return self.values.mean(axis=1)

    @property
    def standard_error(self) -> np.ndarray:
        """Of the mean over seeds. One seed gives no estimate: NaN, which draws no band."""
        seeds = self.values.shape[1]
        return self.values.std(axis=1, ddof=1) / np.sqrt(seeds) if seeds > 1 else np.full(len(self.x), np.nan)


def new_figure(panels: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(3.4 * panels, 3.1), dpi=160, layout="constrained")
    return figure, list(figure.subplots(1, panels))


def draw_curves(axes: Axes, curves: list[Curve], panel: str, marker: str = "o") -> None:
    """Draw the curves that belong to `panel`: the mean over seeds, in a band of one standard error either side."""
    for curve in curves:
        if curve.panel == panel:
            colour, error = COLOURS[curve.method], curve.standard_error
            axes.plot(curve.x, curve.mean, color=colour, label=curve.method, marker=marker, markersize=3.5)
            axes.fill_between(curve.x, curve.mean - error, curve.mean + error, color=colour, alpha=0.2, linewidth=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if len(axes.lines) > 1:
        axes.legend(frameon=False, fontsize="small")


def label_log_axis(axis: Axis) -> None:
    """Plain numbers at 1, 2 and 5 times each power of ten."""
    axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter("{x:,.0f}")
    axis.set_minor_formatter("")


def draw_layout(axes: Axes, layout: tuple[str, ...]) -> None:
    walls = [[mark == "#" for mark in row] for row in layout]
    axes.pcolormesh(walls, cmap="Greys", vmin=0, vmax=1.5, edgecolors="0.75", linewidth=0.4)
    for y, row in enumerate(layout):
        for x, mark in enumerate(row):
            if mark in "SG":
                axes.text(x + 0.5, y + 0.55, mark, ha="center", va="center", weight="bold")
    axes.set(aspect="equal", ylim=(len(layout), 0))
    axes.set_axis_off()


def write_table(args: StudyArgs, name: str, header: list[str], rows: Iterable[Sequence[object]]) -> None:
    with (args.out / f"{name}.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows([f"{cell:.6g}" if isinstance(cell, float) else cell for cell in row] for row in rows)


def write_study(args: StudyArgs, name: str, curves: list[Curve], figure: Figure) -> None:
    """Write the curves to NAME.csv, the flags to NAME.json and the figure to planning_NAME.png."""
    header = ["panel", "method", "x", "mean", "standard_error", *(f"seed_{seed}" for seed in args.seeds)]
    rows = [
        (curve.panel, curve.method, x, mean, error, *values)
        for curve in curves
        for x, mean, error, values in zip(curve.x, curve.mean, curve.standard_error, curve.values, strict=True)
    ]
    write_table(args, name, header, rows)
    settings = {flag: value for flag, value in dataclasses.asdict(args).items() if flag != "out"}
    (args.out / f"{name}.json").write_text(json.dumps(settings) + "\n")
    figure.savefig(args.out / f"planning_{name}.png")
    print(f"Wrote planning_{name}.png and its numbers to {args.out}")
