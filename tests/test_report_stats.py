"""The report's statistics, against the papers' figures, hand calculations and SciPy."""

import numpy as np
import pytest
import scipy.stats

from benchmark import published
from benchmark.report import stats
from benchmark.report.comparisons import normalize


def published_aggregates(suite, name):
    by_task = published.SCORES[suite][name]
    return stats.aggregates([normalize(suite, task, np.array([score])) for task, score in by_task.items()])


def test_the_papers_headline_figures_follow_from_their_per_game_scores():
    assert round(published_aggregates("atari", "FNC")["mean"].value, 3) == 2.401
    assert round(published_aggregates("atari", "DER")["median"].value, 3) == 0.161
    assert (len(published.ATARI_GAMES), len(published.DMC_TASKS)) == (26, 6)


@pytest.mark.parametrize(("suite", "tolerance"), [("atari", 0.0015), ("dmc", 0.05)])
def test_printed_medians_and_means_agree_with_the_printed_scores(suite, tolerance):
    # Atari's per-game scores are rounded to 0.1, which is 0.004 of the human range on Boxing.
    for name, printed in published.AGGREGATES[suite].items():
        for metric in ("median", "mean"):
            assert published_aggregates(suite, name)[metric].value == pytest.approx(printed[metric], abs=tolerance)


def plain_aggregates(matrix):
    """The usual definitions, on an array of shape (..., tasks, runs)."""
    pooled = matrix.reshape(*matrix.shape[:-2], -1)
    return {
        "iqm": scipy.stats.trim_mean(pooled, 0.25, axis=-1),
        "median": np.median(matrix.mean(axis=-1), axis=-1),
        "mean": pooled.mean(axis=-1),
        "optimality_gap": 1 - np.minimum(pooled, 1).mean(axis=-1),
    }


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (3, 5), (5, 3), (26, 1), (26, 5), (4, 4)])
def test_aggregates_equal_the_usual_definitions(shape):
    matrix = np.random.default_rng(0).lognormal(size=shape).round(1)
    estimates = stats.aggregates(list(matrix))
    assert {metric: estimate.value for metric, estimate in estimates.items()} == pytest.approx(plain_aggregates(matrix))


def test_intervals_equal_those_of_a_plain_stratified_bootstrap():
    rng = np.random.default_rng(0)
    matrix = rng.normal(np.linspace(0, 2, 7)[:, None], 0.3, size=(7, 10))
    resamples = np.take_along_axis(matrix[None], rng.integers(10, size=(20_000, 7, 10)), axis=-1)
    estimates = stats.aggregates(list(matrix))
    for metric, values in plain_aggregates(resamples).items():
        # A 2.5% quantile of 2,000 draws has a standard error of 0.06 deviations; a 90% interval would be 0.3 off.
        assert estimates[metric][1:] == pytest.approx(np.percentile(values, [2.5, 97.5]), abs=0.2 * values.std())


def test_runs_are_resampled_only_within_their_task():
    assert stats.aggregates([np.zeros(3), np.full(5, 4.0)])["mean"] == pytest.approx((2, 2, 2))


def test_intervals_are_seeded():
    scores = list(np.random.default_rng(0).random((4, 5)))
    first = stats.aggregates(scores)
    stats._draw_weights.cache_clear()
    assert stats.aggregates(scores) == first


def test_a_task_with_more_runs_does_not_count_for_more():
    scores = [np.array([0.0, 0.2, 0.5, 3.0]), np.array([0.4, 0.9, 1.5, 2.0])]
    uneven = [np.tile(scores[0], 3), scores[1]]
    for metric, estimate in stats.aggregates(uneven).items():
        assert estimate.value == pytest.approx(stats.aggregates(scores)[metric].value)
    assert stats.performance_profile(uneven, np.array([0.5]))[0].value == pytest.approx(0.5)


def test_one_task_with_a_single_run_rules_out_an_interval():
    single, several = [np.array([1.0, 2.0]), np.array([3.0])], [np.array([1.0, 2.0])] * 2
    estimates = [
        *stats.aggregates(single).values(),
        *stats.performance_profile(single, np.array([1.5])),
        stats.probability_of_improvement(single, several),
        stats.probability_of_improvement(several, single),
    ]
    assert {(estimate.low, estimate.high) for estimate in estimates} == {(None, None)}


def test_probability_of_improvement_is_the_mean_mann_whitney_statistic():
    rng = np.random.default_rng(0)
    first, second = (
        [rng.integers(top, size=n).astype(float) for n in sizes] for top, sizes in [(6, (3, 8)), (4, (5, 2))]
    )
    expected = [
        scipy.stats.mannwhitneyu(x, y).statistic / (x.size * y.size) for x, y in zip(first, second, strict=True)
    ]
    assert stats.probability_of_improvement(first, second).value == pytest.approx(np.mean(expected))


def test_two_methods_are_resampled_independently():
    scores = [np.arange(5.0)] * 3
    value, low, high = stats.probability_of_improvement(scores, scores)
    assert value == pytest.approx(0.5)
    assert low < 0.4 and high > 0.6
