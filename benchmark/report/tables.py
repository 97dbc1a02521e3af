"""The report's tables, in Markdown."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from benchmark import published
from benchmark.report.comparisons import SUITES, Comparison
from benchmark.report.methods import Method
from benchmark.report.stats import METRICS, Estimate

ABSENT = "-"


def escape(text: str) -> str:
    """`text` as Markdown that shows exactly that text, on one line. An underscore inside a word needs nothing."""
    text = re.sub(r"[&<>$~]", lambda match: f"&#{ord(match[0])};", " ".join(text.split()))
    return re.sub(r"[\\`*|\[\]]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """A table of cells that are already Markdown. The columns after `text_columns` align right."""
    rule = ["---" if column < text_columns else "--:" for column in range(len(header))]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, rule, *rows])


def methods_table(methods: Sequence[Method]) -> str:
    """Where each method's runs come from."""
    rows = []
    for method in methods:
        first = method.all_runs[0]
        source = f"score file {first.path.name}" if first.from_score_file else "run directories"
        cells = [method.label, SUITES[method.suite].title, source, method.budget, method.differences or ABSENT]
        rows.append([*map(escape, cells), str(len(method.runs)), str(len(method.all_runs))])
    return table(["Method", "Suite", "Source", "Budget", "Differs from its namesakes in", "Tasks", "Runs"], rows, 5)


def aggregates_table(comparison: Comparison) -> str:
    """The four metrics of each method, and below them the papers' on the same tasks."""

    def cells(estimates: dict[str, Estimate]) -> list[str]:
        decimals = SUITES[comparison.suite].decimals
        return [_estimate(estimates[metric], decimals) if metric in estimates else ABSENT for metric in METRICS]

    rows = []
    for method, estimates in comparison.aggregates.items():
        counts = [len(runs) for runs in comparison.normalized[method]]
        runs = str(min(counts)) if min(counts) == max(counts) else f"{min(counts)} to {max(counts)}"
        rows.append([escape(method.label), method.budget, runs, *cells(estimates)])
    for name, estimates in comparison.published_aggregates.items():
        rows.append([_published(name), ABSENT, ABSENT, *cells(estimates)])
    return table(["Method", "Budget of the run", "Runs per task", *METRICS.values()], rows, 2)


def improvement_table(comparison: Comparison) -> str:
    """The probability of improvement for each pair of methods."""
    rows = [
        [escape(first.label), escape(second.label), _estimate(estimate, 2)]
        for (first, second), estimate in comparison.improvements.items()
    ]
    return table(["X", "Y", "Probability that X scores higher"], rows, 2)


def scores_table(comparison: Comparison) -> str:
    """Raw scores for each task: mean ± standard deviation (runs), and then the papers' columns."""
    papers = published.SCORES[comparison.suite]
    rows = [
        [
            escape(task),
            *(_spread(by_task[task]) if task in by_task else ABSENT for by_task in comparison.scores.values()),
            *(str(by_task.get(task, ABSENT)) for by_task in papers.values()),
        ]
        for task in comparison.all_tasks
    ]
    return table(["Task", *(escape(method.label) for method in comparison.scores), *map(_published, papers)], rows)


def _published(name: str) -> str:
    return f"*{name} (published)*"


def _estimate(estimate: Estimate, decimals: int) -> str:
    interval = "" if estimate.low is None else f" [{estimate.low:z.{decimals}f}, {estimate.high:z.{decimals}f}]"
    return f"{estimate.value:z.{decimals}f}{interval}"


def _spread(scores: np.ndarray) -> str:
    deviation = f" ± {scores.std(ddof=1):.1f}" if len(scores) > 1 else ""
    return f"{scores.mean():z.1f}{deviation} ({len(scores)})"
