"""Algorithm 1, and the tabular agents and models against exact counts."""

import random
from collections import Counter
from unittest.mock import Mock, call

import numpy as np
import pytest

from benchmark.planning import algorithm, four_rooms
from benchmark.planning.algorithm import Transition
from benchmark.planning.gridworld import GridWorld
from benchmark.planning.tabular import BackwardModel, Dirichlet, ForwardModel, Replay

DRAWS = 20_000
TOLERANCE = 4 * 0.5 / DRAWS**0.5  # four standard errors of a frequency, at worst

# Three states and two actions: (0, 1) was tried three times, and (1, 0) once.
DATA = [Transition(0, 1, 0, False, 1)] * 2 + [Transition(0, 1, 1, True, 2), Transition(1, 0, 0, True, 1)]


def frequencies(draw):
    return {outcome: count / DRAWS for outcome, count in Counter(draw() for _ in range(DRAWS)).items()}


def fitted(model):
    for transition in DATA:
        model.update(transition)
    return model


def scripted_run(**options):
    """Episodes of two steps and one step, with every call to the agent and the model recorded in order."""
    parts = Mock()
    parts.env.reset.side_effect = ["a", "d", "f"]
    parts.env.step.side_effect = [(0, False, "b"), (1, True, "c"), (1, True, "e")]
    parts.agent.action_values.return_value = [0.0, 1.0]
    parts.model.sample.return_value = "imagined"
    lengths = algorithm.run(
        parts.env, parts.agent, parts.model, random.Random(0), episodes=2, planning_steps=2, epsilon=0, **options
    )
    return lengths, [made for made in parts.mock_calls if not made[0].startswith("env")]


@pytest.mark.parametrize("learn_online", [True, False])
def test_the_loop_follows_algorithm_1(learn_online):
    expected = []
    for real in [("a", 1, 0, False, "b"), ("b", 1, 1, True, "c"), ("d", 1, 1, True, "e")]:
        expected += [call.agent.action_values(real[0]), call.model.update(real)]
        expected += [call.agent.update(real)] * learn_online
        expected += [call.model.sample(), call.agent.update("imagined")] * 2
    assert scripted_run(learn_online=learn_online) == ([2, 1], expected)


def test_the_loop_stops_at_max_steps():
    assert [scripted_run(max_steps=steps)[0] for steps in (1, 2, 3)] == [[], [2], [2, 1]]


def test_epsilon_greedy_shares_ties_and_explores_every_action():
    rng = random.Random(0)
    seen = frequencies(lambda: algorithm.epsilon_greedy([1.0, 0.0, 1.0, 0.5], 0.2, rng))
    assert seen == pytest.approx({0: 0.45, 1: 0.05, 2: 0.45, 3: 0.05}, abs=TOLERANCE)


def test_q_learning_bootstraps_unless_the_episode_ends():
    agent = four_rooms.QLearning(four_rooms.Args(gamma=0.5, learning_rate=0.25), Mock(num_states=2, num_actions=2))
    agent.q = [[1.0, 1.0], [2.0, 8.0]]
    agent.update(Transition(0, 0, 3.0, False, 1))
    agent.update(Transition(0, 1, 3.0, True, 1))
    assert agent.q == [[2.5, 1.5], [2.0, 8.0]]


@pytest.mark.parametrize(("prior", "expected"), [(1, [3 / 6, 1 / 6, 2 / 6]), (0.25, [9 / 15, 1 / 15, 5 / 15])])
def test_the_dirichlet_posterior_is_prior_plus_counts(prior, expected):
    posterior = Dirichlet(2, 3, prior, random.Random(0))
    for outcome in (0, 2, 0):
        posterior.observe(1, outcome)
    exact = np.array([posterior.expectation(one_hot) for one_hot in np.eye(3)]).T
    assert exact == pytest.approx(np.array([[1 / 3] * 3, expected]))
    assert frequencies(lambda: posterior.sample(1)) == pytest.approx(dict(enumerate(expected)), abs=TOLERANCE)


def test_replay_draws_real_transitions_in_proportion():
    expected = {DATA[0]: 0.5, DATA[2]: 0.25, DATA[3]: 0.25}
    assert frequencies(fitted(Replay(random.Random(0))).sample) == pytest.approx(expected, abs=TOLERANCE)


def test_the_forward_model_draws_each_outcome_independently_from_its_counts():
    counts = {(0, 1): (3, [3, 2], [3, 2], [1, 3, 2]), (1, 0): (1, [2, 1], [1, 2], [1, 2, 1])}  # with the prior
    expected = {
        (*pair, r, t, s): n / 4 * rewards[r] / (n + 2) * terminals[t] / (n + 2) * states[s] / (n + 3)
        for pair, (n, rewards, terminals, states) in counts.items()
        for r, t, s in np.ndindex(2, 2, 3)
    }
    model = fitted(ForwardModel(3, 2, 1.0, random.Random(0)))
    assert frequencies(model.sample) == pytest.approx(expected, abs=TOLERANCE)


def test_the_backward_model_keeps_the_real_outcome_and_draws_its_origin_from_the_counts():
    origins = {1: [1, 3, 2, 1, 1, 1], 2: [1, 2, 1, 1, 1, 1]}  # by next state, with the prior
    expected = {
        (*pair, *outcome): share * count / sum(origins[outcome[2]])
        for outcome, share in {(0, False, 1): 0.5, (1, True, 2): 0.25, (0, True, 1): 0.25}.items()
        for pair, count in zip(np.ndindex(3, 2), origins[outcome[2]], strict=True)
    }
    model = fitted(BackwardModel(3, 2, 1.0, random.Random(0)))
    assert frequencies(model.sample) == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize("depth", range(4))
def test_search_equals_a_full_tree_over_the_counts(depth):
    q = np.random.default_rng(0).random((3, 2)).tolist()

    def tree(state, action, depth):
        if depth == 0:
            return q[state][action]
        seen = [t for t in DATA if t[:2] == (state, action)]
        reward = (1 + sum(t.reward for t in seen)) / (2 + len(seen))
        goes_on = (1 + sum(not t.terminal for t in seen)) / (2 + len(seen))
        chances = [(1 + sum(t.next_state == s for t in seen)) / (3 + len(seen)) for s in range(3)]
        values = [max(tree(s, a, depth - 1) for a in range(2)) for s in range(3)]
        return reward + 0.9 * goes_on * np.dot(chances, values)

    model = fitted(ForwardModel(3, 2, 1.0, random.Random(0)))
    agent = four_rooms.Search(four_rooms.Args(gamma=0.9), Mock(num_states=3, num_actions=2), model, depth)
    agent.q = q
    for state in range(3):
        assert agent.action_values(state) == pytest.approx([tree(state, action, depth) for action in range(2)])


def test_q_learning_with_replay_finds_the_optimal_values():
    rng = random.Random(0)
    env = GridWorld(("######", "#S..G#", "######"), rng)
    agent = four_rooms.QLearning(four_rooms.Args(gamma=0.5), env)
    algorithm.run(env, agent, Replay(rng), rng, episodes=100, planning_steps=10, epsilon=0.1)
    assert [max(values) for values in agent.q] == pytest.approx([0.25, 0.5, 1, 0])


def test_each_curve_comes_from_its_own_agent_model_and_rooms(monkeypatch):
    spy = Mock(return_value=[1])
    monkeypatch.setattr(algorithm, "run", spy)
    args = four_rooms.Args(num_seeds=1, depths=(3,), dyna_episodes=1, planning_steps=7, slip=0.3)
    labels = [curve[:2] for curve in four_rooms.measure(args)]
    runs = [(type(run.args[2]), run.args[0].slip, run.kwargs["planning_steps"]) for run in spy.call_args_list]
    assert dict(zip(labels, runs, strict=True)) == {
        ("search", "search"): (ForwardModel, 0, 0),
        ("deterministic", "replay"): (Replay, 0, 7),
        ("deterministic", "forward Dyna"): (ForwardModel, 0, 7),
        ("deterministic", "backward Dyna"): (BackwardModel, 0, 7),
        ("stochastic", "replay"): (Replay, 0.3, 7),
        ("stochastic", "forward Dyna"): (ForwardModel, 0.3, 7),
        ("stochastic", "backward Dyna"): (BackwardModel, 0.3, 7),
    }
    _, searcher, model, _ = spy.call_args_list[0].args
    assert (searcher.depth, searcher.model) == (3, model)


def test_learning_curves_average_over_windows_including_a_short_last_one(monkeypatch):
    monkeypatch.setattr(four_rooms, "dyna", lambda args, method, slip, seed: [seed, 2, 3, 5, 9])
    curve = four_rooms.measure_dyna(four_rooms.Args(num_seeds=2, dyna_episodes=5, window=2), "replay", "panel", 0)
    assert (curve.x, curve.values.tolist()) == ([2, 4, 5], [[1, 1.5], [4, 4], [9, 9]])
