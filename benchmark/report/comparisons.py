"""Set methods side by side: on one suite, at one point of training, and on the same tasks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np

from benchmark import published
from benchmark.report import stats
from benchmark.report.methods import Method, group_by
from benchmark.report.runs import BENCHMARKS, EVALUATION, Run
from benchmark.report.stats import Estimate

HUMAN, RANDOM = published.SCORES["atari"]["Human"], published.SCORES["atari"]["Random"]


@dataclass(frozen=True)
class Suite:
    title: str
    unit: str  # of aggregates
    optimum: float
    decimals: int


SUITES = {"atari": Suite("Atari", "Human-normalized score", 1.0, 3), "dmc": Suite("DMControl", "Return", 1000.0, 1)}


@dataclass(frozen=True)
class Comparison:
    suite: str
    name: str  # in CSV files and file names
    title: str
    scores: dict[Method, dict[str, np.ndarray]]  # raw, by task; no array is empty

    @cached_property
    def all_tasks(self) -> list[str]:
        return sorted({task for by_task in self.scores.values() for task in by_task})

    @cached_property
    def tasks(self) -> list[str]:
        """The tasks behind every statistic: those that all methods have, and whose scores can be normalized."""
        shared = [task for task in self.all_tasks if all(task in by_task for by_task in self.scores.values())]
        return [task for task in shared if self.suite == "dmc" or task in HUMAN]

    @cached_property
    def normalized(self) -> dict[Method, stats.Scores]:
        """The scores on `tasks`. Empty, like all that follows from it, if there is no such task."""
        return {
            method: [normalize(self.suite, task, by_task[task]) for task in self.tasks]
            for method, by_task in self.scores.items()
            if self.tasks
        }

    @cached_property
    def aggregates(self) -> dict[Method, dict[str, Estimate]]:
        optimum = SUITES[self.suite].optimum
        return {method: stats.aggregates(scores, optimum) for method, scores in self.normalized.items()}

    @cached_property
    def improvements(self) -> dict[tuple[Method, Method], Estimate]:
        """The probability of improvement for each pair, with the method of higher IQM first."""
        ranked = sorted(self.aggregates, key=lambda method: -self.aggregates[method]["iqm"].value)
        return {
            (first, second): stats.probability_of_improvement(self.normalized[first], self.normalized[second])
            for first, second in combinations(ranked, 2)
        }

    @cached_property
    def published_aggregates(self) -> dict[str, dict[str, Estimate]]:
        """The papers' figures on `tasks`: as printed, or else the median and mean of their per-task scores."""
        if not self.tasks or not set(self.tasks) <= set(BENCHMARKS[self.suite]):
            return {}
        printed = published.AGGREGATES[self.suite] if len(self.tasks) == len(BENCHMARKS[self.suite]) else {}
        rows = {}
        for name, by_task in published.SCORES[self.suite].items():
            if name not in ("Human", "Random"):
                means = [normalize(self.suite, task, np.array(by_task[task])) for task in self.tasks]
                values = printed.get(name, {"median": float(np.median(means)), "mean": float(np.mean(means))})
                rows[name] = {metric: Estimate(value) for metric, value in values.items()}
        return rows

    def on_whole_benchmark(self) -> "Comparison":
        """Only the benchmark's tasks, and only the methods that have them all."""
        tasks = BENCHMARKS[self.suite]
        complete = {method: by_task for method, by_task in self.scores.items() if set(tasks) <= set(by_task)}
        return replace(self, scores={method: {task: complete[method][task] for task in tasks} for method in complete})

    def runs(self, method: Method) -> list[Run]:
        """The runs behind a method's final aggregates."""
        return [run for task in self.tasks for run in method.runs[task] if run.score is not None]

    def learning_curve(self, method: Method) -> dict[int, Estimate]:
        """The IQM at each agent step at which all of a method's runs were evaluated."""
        runs = self.runs(method)
        evaluations = {run: dict(run.curves[EVALUATION]) if EVALUATION in run.curves else {} for run in runs}
        steps = sorted(set.intersection(*map(set, evaluations.values())))
        by_task = group_by(runs, lambda run: run.task)
        curve = {}
        for step in steps:
            raw = {task: np.array([evaluations[run][step] for run in by_task[task]]) for task in by_task}
            curve[int(step)] = stats.aggregates([normalize(self.suite, task, raw[task]) for task in raw])["iqm"]
        return curve


def normalize(suite: str, task: str, scores: np.ndarray) -> np.ndarray:
    """On Atari, 0 is random play and 1 is human. DMControl's returns already share a scale."""
    return (scores - RANDOM[task]) / (HUMAN[task] - RANDOM[task]) if suite == "atari" else scores


def compare(methods: Sequence[Method]) -> tuple[list[Comparison], list[str]]:
    """Atari's and DMControl's final scores and DMControl's at 100,000 frames, and notes on what they leave out."""
    comparisons = [
        _comparison(methods, "atari", "atari", "Atari", lambda run: run.score),
        _comparison(methods, "dmc", "dmc_100k_frames", "DMControl at 100,000 frames", _score_at_100k_frames),
        _comparison(methods, "dmc", "dmc", "DMControl at the end of training", lambda run: run.score),
    ]
    notes = []
    for method in methods:
        if method.suite == "atari" and (unknown := [task for task in method.runs if task not in HUMAN]):
            notes.append(f"No human score, left out of aggregates: {method.label} on {', '.join(unknown)}")
        if method.suite == "dmc" and (short := [run for run in method.all_runs if _score_at_100k_frames(run) is None]):
            which = "any run" if short == method.all_runs else ", ".join(f"{r.task} seed {r.seed}" for r in short)
            notes.append(f"No score at 100,000 frames: {method.label}, for {which}")
    return [comparison for comparison in comparisons if comparison.scores], notes


def _score_at_100k_frames(run: Run) -> float | None:
    return run.score if run.frames == 100_000 else run.score_at_frames.get(100_000)


def _comparison(
    methods: Sequence[Method], suite: str, name: str, title: str, score: Callable[[Run], float | None]
) -> Comparison:
    scores = {}
    for method in methods:
        scored = group_by((run for run in method.all_runs if score(run) is not None), lambda run: run.task)
        if method.suite == suite and scored:
            scores[method] = {task: np.array([score(run) for run in runs]) for task, runs in scored.items()}
    return Comparison(suite, name, title, scores)
