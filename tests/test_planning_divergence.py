"""Simulated divergence against the closed-form condition."""

import itertools

import numpy as np
import pytest
from scipy.stats import binom

from benchmark.planning import divergence
from benchmark.planning.divergence import END, Args


def critical_d(p, gamma=0.99):
    """Solves A = d (1 - gamma m) + 2 (1 - d) (2 - gamma m) = 0, where m = 2 - p is the mean next feature."""
    return (4 - 2 * gamma * (2 - p)) / (3 - gamma * (2 - p))


def test_a_equals_the_papers_matrix_product():
    x = np.array([1.0, 2.0])
    for d, p, gamma in np.random.default_rng(0).random((20, 3)):
        expected = x @ np.diag([d, 1 - d]) @ (np.eye(2) - gamma * np.array([[p, 1 - p]] * 2)) @ x
        table = divergence.model_table(d, divergence.dynamics(p))
        assert divergence.a_matrix(table, gamma) == pytest.approx(expected)


def test_one_td_update():
    agent = divergence.LinearTD(Args(gamma=0.5, learning_rate=0.1), (2,))
    agent.update((np.array([2.0, 2.0]), None, 0.0, np.array([False, True]), np.array([1.0, 1.0])))
    assert agent.w == pytest.approx([0.7, 0.6])


def test_transitions_are_drawn_as_their_table_says():
    table = np.array([[0.1, 0.2, 0.05], [0.4, 0.0, 0.25]])
    drawn = divergence.TableSource(np.tile(table, (40_000, 1, 1)), np.random.default_rng(0)).sample()
    shares = [[np.mean((drawn.state == x) & (drawn.next_state == next_x)) for next_x in (1, 2, 0)] for x in (1, 2)]
    assert np.array(shares) == pytest.approx(table, abs=0.01)
    assert np.array_equal(drawn.terminal, drawn.next_state == 0)


def test_td_diverges_exactly_where_the_closed_form_says():
    cells = divergence.measure_map(Args(resolution=12, num_seeds=1))
    predicted = cells["d"] > critical_d(cells["p"])
    assert np.array_equal(cells["A"] < 0, predicted)
    clear = np.abs(cells["A"]) > 0.05  # 10,000 samples estimate A to about 0.01
    assert clear.mean() > 0.85
    assert np.array_equal(cells["diverged"][clear], predicted[clear])


def test_a_weight_that_overflows_has_diverged():
    table = divergence.model_table(np.ones(1), divergence.dynamics(0.0))
    assert divergence.diverges(Args(learning_rate=1, updates=2000), table, np.random.default_rng(0)).all()


@pytest.mark.parametrize("p", [0.5, 0.25])
def test_the_likelihood_of_divergence_is_a_binomial_tail(p):
    sizes = np.array([1, 2, 5, 10])
    args = Args(num_seeds=2, buffers=300, updates=3000, p=p)
    _, model = divergence.measure_buffers(args, "samples", sizes.tolist())
    expected = binom.sf(np.floor(sizes * critical_d(p)), sizes, p)
    assert model.mean == pytest.approx(expected, abs=4 * 0.5 / 600**0.5)


def test_replay_counts_every_transition():
    table = divergence.replay_table([np.array([0, 0, 0, 1, END]), np.array([1, END])])
    assert table == pytest.approx(np.array([[2, 1, 0], [0, 0, 2]]) / 5)


def test_replay_of_any_whole_episode_has_positive_a():
    for length in range(1, 9):
        for states in itertools.product((0, 1), repeat=length):
            assert divergence.a_matrix(divergence.replay_table([np.array([*states, END])]), 0.99) > 0


def test_replay_of_an_unfinished_episode_can_have_negative_a():
    assert divergence.a_matrix(divergence.replay_table([np.array([0, 1])]), 0.99) == pytest.approx(-0.98)


def test_on_the_same_whole_episodes_replay_is_stable_and_a_perfect_model_is_not():
    replay, model = divergence.measure_buffers(Args(num_seeds=1, buffers=300, updates=2000), "episodes", [1])
    assert replay.mean[0] == 0 < model.mean[0]


def test_the_model_of_episodes_ends_them_as_often_as_the_process_does():
    args, rng = Args(end_probability=0.25), np.random.default_rng(0)
    replay, model = divergence.fill_buffer(args, "episodes", 5000, rng)
    assert replay == pytest.approx(model, abs=0.015)
    assert model[:, END].sum() == pytest.approx(0.25)
