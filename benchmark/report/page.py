"""Arrange the tables and figures in report.md."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmark.report import figures, tables
from benchmark.report.comparisons import SUITES, Comparison
from benchmark.report.methods import Method, group_by
from benchmark.report.runs import EVALUATION
from benchmark.report.stats import RESAMPLES
from benchmark.report.tables import escape

INTRODUCTION = f"""\
Rows and columns marked *(published)* come from the papers' tables; all others come from the methods listed below.
Brackets, bars and bands are 95% stratified-bootstrap intervals from {RESAMPLES:,} resamples, unless a caption says
otherwise. A method with a single run of some task has no interval, and one from only a few runs tends to be too narrow.
Every task counts equally, however many runs it has."""

PUBLISHED = {
    "atari": "Published: SimPLe and DER from Table 1 of van Hasselt et al., the others from Table 1 of Yang et al., "
    "all after 100,000 agent steps.",
    "dmc": "Published: Table 2 of Yang et al. Its baselines had 100,000 frames. "
    "Its FNC column may have had 100,000 agent steps, which is 2 to 8 times as many frames.",
}


def write_page(directory: Path, methods: Sequence[Method], comparisons: Sequence[Comparison], notes: list[str]) -> None:
    """Write report.md and figures/ into `directory`."""
    blocks = ["# Report", INTRODUCTION, tables.methods_table(methods)]
    if notes:
        blocks += ["## Missing and left out", "\n".join(f"- {escape(note)}" for note in notes)]
    for suite, members in group_by(methods, lambda method: method.suite).items():
        looks = figures.styles(members)
        for comparison in comparisons:
            if comparison.suite == suite:
                blocks += _scores_section(directory, comparison, looks)
        blocks += _training_section(directory, suite, members, looks)
    (directory / "report.md").write_text("\n\n".join(blocks) + "\n", encoding="utf-8")


def _scores_section(directory: Path, comparison: Comparison, looks: figures.Styles) -> Iterator[str]:
    suite = SUITES[comparison.suite]
    yield f"## {comparison.title}"
    yield PUBLISHED[comparison.suite]
    if comparison.tasks:
        yield f"### Aggregates on the tasks that all methods share ({len(comparison.tasks)})"
        yield f"{suite.unit}. The optimality gap is the mean shortfall from {suite.optimum:g}."
        if left_out := [task for task in comparison.all_tasks if task not in comparison.tasks]:
            yield escape(f"Compared on: {', '.join(comparison.tasks)}. Left out: {', '.join(left_out)}.")
        yield tables.aggregates_table(comparison)
    else:
        yield "These methods have no task in common that can be aggregated. Report them separately to get aggregates."

    plots = [
        (figures.aggregates, "Aggregate scores."),
        (figures.profiles, "Performance profiles."),
        (figures.improvement, "Probability of improvement, for the method of highest IQM."),
    ]
    if comparison.name == comparison.suite:  # these two describe whole runs
        plots += [
            (figures.learning_curve, "IQM at the steps at which all of a method's runs were evaluated."),
            (figures.wall_time, "IQM against mean wall time, which compares only runs made on the same hardware."),
        ]
    for plot, caption in plots:
        if figure := plot(comparison, looks):
            yield _embed(directory, f"{comparison.name}_{plot.__name__}", figure, caption)
    if comparison.improvements:
        yield from ["### Probability of improvement", tables.improvement_table(comparison)]

    whole = comparison.on_whole_benchmark()
    if whole.scores and whole.tasks != comparison.tasks:
        yield f"### Aggregates on the whole benchmark ({len(whole.tasks)} tasks), for the methods that cover it"
        yield tables.aggregates_table(whole)
    yield from ["### Scores by task", "Mean ± standard deviation (runs).", tables.scores_table(comparison)]


def _training_section(directory: Path, suite: str, methods: list[Method], looks: figures.Styles) -> Iterator[str]:
    yield f"## {SUITES[suite].title} over training"
    for tag, (name, title) in figures.CURVES.items():
        figure = figures.task_curves(methods, tag, looks)
        if figure is None:
            yield f"{title}: no curves{', as no run was evaluated more than once' if tag == EVALUATION else ''}."
            continue
        caption = f"{title}. Lines are means over seeds; bands span the lowest to the highest seed."
        if tag == figures.TRAINING_RETURN:
            caption += f" Episodes are averaged in {figures.WINDOWS} equal windows."
        for method in methods:
            if lacking := sum(tag not in run.curves for run in method.all_runs):
                caption += f" No curves for {lacking} of the {len(method.all_runs)} runs of {escape(method.label)}."
        yield _embed(directory, f"{suite}_{name}", figure, caption)


def _embed(directory: Path, name: str, figure: Figure, caption: str) -> str:
    figures.save(figure, directory / "figures" / f"{name}.png")
    return f"![{name}](figures/{name}.png)\n\n{caption} ([PDF](figures/{name}.pdf))"
