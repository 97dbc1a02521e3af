"""Algorithm 1 of the paper. Replay, forward Dyna and backward Dyna differ only in the `Model` given to it."""

import math
import random
from typing import Any, NamedTuple, Protocol


class Transition(NamedTuple):
    """One transition or, with an array in each field, a batch of them."""

    state: Any
    action: Any
    reward: Any
    terminal: Any  # the paper's discount on this transition is gamma * (1 - terminal)
    next_state: Any


class Environment(Protocol):
    def reset(self) -> Any:
        """Start an episode and return its first state."""

    def step(self, action: int) -> tuple[float, bool, Any]:
        """Return the reward, whether the episode has ended, and the next state."""


class Learner(Protocol):
    def update(self, transition: Transition) -> None:
        """UpdateAgent."""


class Agent(Learner, Protocol):
    def action_values(self, state: Any) -> list[float]:
        """The values that the agent acts on."""


class Source(Protocol):
    def sample(self) -> Transition:
        """Lines 16 and 17: a transition to plan with."""


class Model(Source, Protocol):
    def update(self, transition: Transition) -> None:
        """UpdateModel."""


def run(
    env: Environment,
    agent: Agent,
    model: Model,
    rng: random.Random,
    *,
    episodes: int,
    planning_steps: int,
    epsilon: float,
    learn_online: bool = True,
    max_steps: float = math.inf,
) -> list[int]:
    """Algorithm 1 with M = 1 and P = `planning_steps`. Returns the length of each finished episode."""
    lengths: list[int] = []
    steps = episode_start = 0
    state = env.reset()  # line 6
    while len(lengths) < episodes and steps < max_steps:
        action = epsilon_greedy(agent.action_values(state), epsilon, rng)  # line 9
        reward, terminal, next_state = env.step(action)  # line 10
        transition = Transition(state, action, reward, terminal, next_state)
        model.update(transition)  # line 11
        if learn_online:
            agent.update(transition)  # line 12, which has no effect in DQN and its relatives
        state = env.reset() if terminal else next_state  # line 13
        plan(agent, model, planning_steps)

        steps += 1
        if terminal:
            lengths.append(steps - episode_start)
            episode_start = steps
    return lengths


def plan(agent: Learner, source: Source, planning_steps: int) -> None:
    """Lines 15 to 19."""
    for _ in range(planning_steps):
        agent.update(source.sample())


def epsilon_greedy(values: list[float], epsilon: float, rng: random.Random) -> int:
    """Ties are broken at random, so an agent whose values are all zero takes a random walk."""
    if rng.random() < epsilon:
        return rng.randrange(len(values))
    best = max(values)
    return rng.choice([action for action, value in enumerate(values) if value == best])
