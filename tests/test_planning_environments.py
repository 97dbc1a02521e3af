"""The grid worlds of the planning studies."""

import random
from collections import Counter

import numpy as np
import pytest

from benchmark.planning.gridworld import FOUR_ROOMS, MAZE, GridWorld, LocalView

UP, DOWN, LEFT, RIGHT, STAY = range(5)


def distances_from(env, start):
    distances, queue = {start: 0}, [start]
    for state in queue:
        for successor in env.successors[state]:
            if successor not in distances:
                distances[successor] = distances[state] + 1
                queue.append(successor)
    return distances


def step_from(env, cell, action):
    env.state = env.cells.index(cell)
    return env.cells[env.step(action)[2]]


def test_the_maze_has_47_cells_and_a_shortest_path_of_14():
    env = GridWorld(MAZE, random.Random(0))
    distances = distances_from(env, env.reset())
    assert (len(distances), env.num_actions, distances[env.goal]) == (47, 4, 14)


def test_only_the_last_step_to_the_goal_pays_and_ends_the_episode():
    env = GridWorld(MAZE, random.Random(0))
    env.reset()
    path = [DOWN] * 2 + [RIGHT] * 3 + [UP] + [RIGHT] * 5 + [UP] * 3
    assert [env.step(action)[:2] for action in path] == [(0, False)] * 13 + [(1, True)]
    assert env.cells[env.reset()] == (3, 1)


def test_walls_block_and_the_fifth_action_stays():
    env = GridWorld(FOUR_ROOMS, random.Random(0), can_stay=True)
    assert [step_from(env, (1, 1), action) for action in range(5)] == [(1, 1), (2, 1), (1, 1), (1, 2), (1, 1)]
    assert step_from(env, (3, 3), STAY) == (3, 3)


def test_four_rooms_has_104_connected_cells_and_starts_anywhere_but_the_goal():
    env = GridWorld(FOUR_ROOMS, random.Random(0), can_stay=True)
    assert len(distances_from(env, env.goal)) == env.num_states == 104
    assert {env.reset() for _ in range(3000)} == set(range(104)) - {env.goal}


@pytest.mark.parametrize(
    ("cell", "action", "expected"),
    [
        ((3, 3), UP, {(2, 3): 0.85, (4, 3): 0.05, (3, 2): 0.05, (3, 4): 0.05}),
        ((3, 6), STAY, {(3, 6): 0.8, (3, 5): 0.1, (3, 7): 0.1}),  # a doorway has two neighbours
    ],
)
def test_a_slip_lands_on_a_random_free_neighbour(cell, action, expected):
    env = GridWorld(FOUR_ROOMS, random.Random(0), can_stay=True, slip=0.2)
    counts = Counter(step_from(env, cell, action) for _ in range(20_000))
    assert {cell: count / 20_000 for cell, count in counts.items()} == pytest.approx(expected, abs=0.012)


def test_the_view_is_centred_on_the_agent_and_tells_all_cells_apart():
    env = LocalView(GridWorld(MAZE, random.Random(0)))
    assert env.reset().reshape(5, 5).tolist() == [[1, 1, 0, 0, 0]] + [[1, 1, 0, 0, 1]] * 3 + [[1, 1, 0, 0, 0]]
    assert env.step(RIGHT)[2].reshape(5, 5)[2].tolist() == [1, 0, 0, 1, 0]
    assert len(np.unique(env.views, axis=0)) == 47
