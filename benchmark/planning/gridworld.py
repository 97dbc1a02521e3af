"""The two grid worlds. In a layout, # is a wall, S the start and G the goal."""

import random

import numpy as np

# Sutton and Barto's Dyna maze.
MAZE = (
    "###########",
    "#.......#G#",
    "#..#....#.#",
    "#S.#....#.#",
    "#..#......#",
    "#.....#...#",
    "#.........#",
    "###########",
)

# Sutton, Precup and Singh's four rooms. It has no S: episodes start anywhere.
FOUR_ROOMS = (
    "#############",
    "#.....#.....#",
    "#.....#.....#",
    "#...........#",
    "#.....#.....#",
    "#.....#.....#",
    "##.####.....#",
    "#.....###.###",
    "#.....#.....#",
    "#.....#..G..#",
    "#...........#",
    "#.....#.....#",
    "#############",
)

COMPASS = ((-1, 0), (1, 0), (0, -1), (0, 1))  # up, down, left, right, as (row, column)
STAY = (0, 0)


class GridWorld:
    """States number the free cells. Reaching the goal pays 1 and ends the episode; a move into a wall does nothing.

    With probability `slip`, the action is ignored and the agent lands on one of the adjacent free cells.
    """

    def __init__(self, layout: tuple[str, ...], rng: random.Random, can_stay: bool = False, slip: float = 0.0) -> None:
        self.rng, self.slip = rng, slip
        self.walls = np.array([[mark == "#" for mark in row] for row in layout])
        self.cells = [(y, x) for y, row in enumerate(layout) for x, mark in enumerate(row) if mark != "#"]
        marks = [layout[y][x] for y, x in self.cells]
        self.goal = marks.index("G")
        self.starts = [marks.index("S")] if "S" in marks else [s for s, mark in enumerate(marks) if mark != "G"]

        moves = (*COMPASS, STAY) if can_stay else COMPASS
        self.num_states, self.num_actions = len(self.cells), len(moves)
        state_at = {cell: state for state, cell in enumerate(self.cells)}
        self.successors = [[state_at.get((y + dy, x + dx), s) for dy, dx in moves] for (y, x), s in state_at.items()]
        self.state = self.starts[0]

    def reset(self) -> int:
        self.state = self.rng.choice(self.starts)
        return self.state

    def step(self, action: int) -> tuple[float, bool, int]:
        successors = self.successors[self.state]
        if self.rng.random() < self.slip:
            self.state = self.rng.choice([state for state in successors if state != self.state])
        else:
            self.state = successors[action]
        terminal = self.state == self.goal
        return float(terminal), terminal, self.state


class LocalView:
    """A grid world seen through a 5x5 window centred on the agent: 25 numbers, 1 for a wall and 0 for a free cell."""

    def __init__(self, world: GridWorld) -> None:
        self.world = world
        padded = np.pad(world.walls, 2, constant_values=True)
        self.views = np.array([padded[y : y + 5, x : x + 5].ravel() for y, x in world.cells], dtype=float)

    def reset(self) -> np.ndarray:
        return self.views[self.world.reset()]

    def step(self, action: int) -> tuple[float, bool, np.ndarray]:
        reward, terminal, state = self.world.step(action)
        return reward, terminal, self.views[state]
