"""The maze study's network, agent and models."""

import random
from unittest.mock import Mock

import numpy as np
import pytest

from benchmark.planning import algorithm, maze
from benchmark.planning.algorithm import Transition
from benchmark.planning.gridworld import GridWorld, LocalView
from benchmark.planning.network import Network


def fill_from_a_corridor(model):
    """Show `model` every transition of a corridor with three cells before the goal. Returns those cells' views."""
    env = LocalView(GridWorld(("######", "#S..G#", "######"), random.Random(0)))
    for state, action in np.ndindex(3, 4):
        env.world.state = state
        model.update(Transition(env.views[state], action, *env.step(action)))
    return env.views[:3]


def test_the_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    network = Network(3, 2, 1e-3, 1.0, rng)
    network.parameters += rng.normal(0, 0.1, network.parameters.shape)
    inputs, targets, mask = rng.normal(size=(5, 3)), rng.normal(size=(5, 2)), rng.integers(2, size=(5, 2))
    gradient, start = network.gradient(inputs, targets, mask), network.parameters.copy()

    def loss(shift):
        network.parameters[:] = start + shift
        return (mask * (network(inputs) - targets) ** 2).sum() / 2 / 5

    assert gradient == pytest.approx([(loss(h) - loss(-h)) / 2e-6 for h in 1e-6 * np.eye(len(start))], abs=1e-7)


def test_adam_matches_two_steps_worked_out_by_formula():
    network = Network(3, 2, 0.1, 1.0, np.random.default_rng(0))
    start, gradients = network.parameters.copy(), iter([2.0, -1.0])
    network.gradient = lambda *batch: next(gradients)
    network.fit(None, None)
    assert network.parameters - start == pytest.approx(-0.1)
    network.fit(None, None)
    mean, mean_square = (0.9 * 2 - 1) / 1.9, (0.999 * 4 + 1) / 1.999
    assert network.parameters - start == pytest.approx(-0.1 - 0.1 * mean / mean_square**0.5)


def test_values_stay_zero_until_the_first_reward():
    args, rng = maze.Args(), np.random.default_rng(0)
    agent, replay = maze.DoubleQLearning(args, rng), maze.Replay(args, rng)
    replay.update(Transition(np.ones(25), 1, 0.0, False, np.ones(25)))
    algorithm.plan(agent, replay, 5)
    assert agent.action_values(np.ones(25)) == [0, 0, 0, 0]


def test_the_online_network_picks_the_action_that_the_target_network_values():
    agent = maze.DoubleQLearning(maze.Args(gamma=0.5), np.random.default_rng(0))
    agent.online.layers[-1][1][:] = [0, 9, 0, 0]
    agent.target.layers[-1][1][:] = [8, 4, 0, 0]
    batch = Transition(None, None, np.array([1.0, 1.0]), np.array([0.0, 1.0]), np.zeros((2, 25)))
    assert agent.targets(batch).tolist() == [3, 1]


def test_the_target_network_is_refreshed_on_schedule():
    args, rng = maze.Args(target_network_frequency=3, output_scale=1), np.random.default_rng(0)
    agent, replay = maze.DoubleQLearning(args, rng), maze.Replay(args, rng)
    fill_from_a_corridor(replay)
    history = []
    for update in range(7):
        history.append(agent.online.parameters.copy())
        agent.update(replay.sample())
        assert np.array_equal(agent.target.parameters, history[update // 3 * 3])


def test_replay_keeps_the_latest_transitions_whole():
    replay = maze.Replay(maze.Args(buffer_size=3, batch_size=200), np.random.default_rng(0))
    for n in range(1, 6):
        replay.update(Transition(np.full(25, n), n, n, n, np.full(25, n)))
        batch = replay.sample()
        assert set(batch.action) == set(range(max(1, n - 2), n + 1))
        assert (np.column_stack(batch) == batch.action[:, None]).all()


def test_double_q_learning_finds_the_optimal_values():
    args, rng = maze.Args(gamma=0.5), np.random.default_rng(0)
    agent, replay = maze.DoubleQLearning(args, rng), maze.Replay(args, rng)
    views = fill_from_a_corridor(replay)
    algorithm.plan(agent, replay, 2000)
    optimal = np.array([[1, 1, 1, 2], [2, 2, 1, 4], [4, 4, 2, 8]]) / 8
    assert agent.online(views) == pytest.approx(optimal, abs=0.05)


def test_the_forward_model_starts_ignorant_and_learns_the_real_transitions():
    model = maze.ForwardModel(maze.Args(), np.random.default_rng(0))

    def errors():
        """Of the reward, the termination and the next state, on one minibatch that is also looked up in replay."""
        model.replay.rng = np.random.default_rng(1)
        real = model.replay.sample()
        model.replay.rng = np.random.default_rng(1)
        imagined = model.sample()
        assert np.array_equal(imagined.state, real.state) and np.array_equal(imagined.action, real.action)
        assert 0 <= imagined.terminal.min() <= imagined.terminal.max() <= 1
        return [np.abs(guess - truth).max() for guess, truth in zip(imagined[2:], real[2:], strict=True)]

    fill_from_a_corridor(model)
    assert min(errors()) > 0.5
    for _ in range(450):
        fill_from_a_corridor(model)
    assert max(errors()) < 0.1


def test_an_unfinished_run_counts_as_max_steps_and_says_so(capsys):
    assert maze.total_steps(maze.Args(max_steps=10), "replay", 1, seed=0) == 10
    assert "stopped after 0 episodes" in capsys.readouterr().out


@pytest.mark.parametrize(("method", "model"), [("replay", maze.Replay), ("forward Dyna", maze.ForwardModel)])
def test_an_agent_learns_only_by_planning_with_its_own_model(method, model, monkeypatch):
    spy = Mock(return_value=[30, 20])
    monkeypatch.setattr(algorithm, "run", spy)
    assert maze.total_steps(maze.Args(episodes=2), method, 7, seed=0) == 50
    assert type(spy.call_args.args[2]) is model
    assert (spy.call_args.kwargs["planning_steps"], spy.call_args.kwargs["learn_online"]) == (7, False)
