"""The report's numbers for other programs, at full precision. No published figure is among them."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmark.report.comparisons import Comparison
from benchmark.report.methods import unused_name


def write_exports(directory: Path, comparisons: Sequence[Comparison]) -> None:
    """Write aggregates.csv, scores.csv and scores/ into `directory`."""
    _write_csv(
        directory / "aggregates.csv",
        ("suite", "method", "metric", "value", "low", "high"),
        (
            (comparison.name, method.label, metric, *estimate)
            for comparison in comparisons
            for method, estimates in comparison.aggregates.items()
            for metric, estimate in estimates.items()
        ),
    )
    _write_csv(
        directory / "scores.csv",
        ("suite", "method", "task", "runs", "mean", "std"),
        (
            (comparison.name, method.label, task, len(runs), runs.mean(), runs.std(ddof=1) if len(runs) > 1 else None)
            for comparison in comparisons
            for method, by_task in comparison.scores.items()
            for task, runs in by_task.items()
        ),
    )
    for comparison in comparisons:
        _write_score_files(directory / "scores" / comparison.name, comparison)


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def _write_score_files(directory: Path, comparison: Comparison) -> None:
    """One file of raw scores for each method, in rliable's layout and with its names for games, such as BankHeist."""
    directory.mkdir(parents=True)
    names: list[str] = []
    for method, by_task in comparison.scores.items():
        names.append(unused_name(re.sub(r"^\.|[^\w .,()=+-]", "_", method.label)[:60] or "_", names))
        scores = {
            task.title().replace("_", "") if comparison.suite == "atari" else task: runs.tolist()
            for task, runs in by_task.items()
        }
        (directory / f"{names[-1]}.json").write_text(json.dumps(scores) + "\n", encoding="utf-8")
