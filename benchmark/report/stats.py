"""The statistics of Agarwal et al. (2021), with 95% stratified-bootstrap intervals.

Scores come as one array of runs for each task. Every task counts equally, however many runs it has.

A resample is held as weights: the share of its task's draws that fell on each run. Every statistic below takes the
weights as rows and returns one value for each; the first row is the sample itself.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

RESAMPLES = 2000
METRICS = {"iqm": "IQM", "median": "Median", "mean": "Mean", "optimality_gap": "Optimality gap"}

Scores = Sequence[np.ndarray]


class Estimate(NamedTuple):
    """A value and its interval. There is no interval where a task has a single run."""

    value: float
    low: float | None = None
    high: float | None = None


def aggregates(scores: Scores, optimum: float = 1.0) -> dict[str, Estimate]:
    """Each of METRICS. The optimality gap is the mean shortfall from `optimum`."""
    task_means = np.stack([weights @ runs for weights, runs in zip(_task_weights(scores), scores, strict=True)])
    runs, weights = _pooled(scores)
    values = {
        "iqm": _interquartile_mean(runs, weights),
        "median": np.median(task_means, axis=0),
        "mean": task_means.mean(axis=0),
        "optimality_gap": weights @ np.maximum(optimum - runs, 0),
    }
    return {metric: _estimate(value, scores) for metric, value in values.items()}


def performance_profile(scores: Scores, thresholds: np.ndarray) -> list[Estimate]:
    """The fraction of runs that score above each threshold."""
    runs, weights = _pooled(scores)
    return [_estimate(fractions, scores) for fractions in (runs > thresholds[:, None]) @ weights.T]


def probability_of_improvement(first: Scores, second: Scores) -> Estimate:
    """The chance that a run of `first` beats a run of `second` on a random task. A tie counts half."""
    per_task = []
    tasks = zip(first, second, _task_weights(first), _task_weights(second, seed=1), strict=True)
    for x, y, x_weights, y_weights in tasks:
        wins = (np.sign(x[:, None] - y) + 1) / 2
        per_task.append((x_weights @ wins * y_weights).sum(axis=1))
    return _estimate(np.mean(per_task, axis=0), [*first, *second])


def _interquartile_mean(runs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    order = np.argsort(runs)
    cut = len(runs) // 4 / len(runs)  # rounded down to whole runs, as rliable does
    middle = np.diff(weights[:, order].cumsum(axis=1).clip(cut, 1 - cut), axis=1, prepend=cut)
    return middle @ runs[order] / (1 - 2 * cut)


def _pooled(scores: Scores) -> tuple[np.ndarray, np.ndarray]:
    """All runs in one array, and their weights, whose rows sum to 1."""
    return np.concatenate(scores), np.hstack(_task_weights(scores)) / len(scores)


def _task_weights(scores: Scores, seed: int = 0) -> list[np.ndarray]:
    return _draw_weights(tuple(map(len, scores)), seed)


@lru_cache(maxsize=32)
def _draw_weights(sizes: tuple[int, ...], seed: int) -> list[np.ndarray]:
    """For each task, weights of shape (1 + RESAMPLES, runs)."""
    rng = np.random.default_rng(seed)
    return [np.vstack([np.ones(n), rng.multinomial(n, np.full(n, 1 / n), RESAMPLES)]) / n for n in sizes]


def _estimate(values: np.ndarray, scores: Scores) -> Estimate:
    if min(map(len, scores)) < 2:
        return Estimate(float(values[0]))
    return Estimate(float(values[0]), *np.percentile(values[1:], [2.5, 97.5]).tolist())
