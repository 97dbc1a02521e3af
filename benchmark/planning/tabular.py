"""Where the four-rooms agents' planning transitions come from: replay, a forward model or a backward model."""

import random

import numpy as np

from benchmark.planning.algorithm import Transition


class Dirichlet:
    """For each context, the exact posterior over a categorical outcome, from a symmetric Dirichlet prior."""

    def __init__(self, contexts: int, outcomes: int, prior: float, rng: random.Random) -> None:
        self.outcomes, self.prior, self.rng = outcomes, prior, rng
        self.seen: list[list[int]] = [[] for _ in range(contexts)]
        self.concentration = np.full((contexts, outcomes), float(prior))  # prior + counts
        self.total = self.concentration.sum(axis=1)

    def observe(self, context: int, outcome: int) -> None:
        self.seen[context].append(outcome)
        self.concentration[context, outcome] += 1
        self.total[context] += 1

    def sample(self, context: int) -> int:
        """Draw in proportion to prior + counts, in constant time: repeat a past outcome, or else ask the prior."""
        seen = self.seen[context]
        ticket = self.rng.random() * (len(seen) + self.prior * self.outcomes)
        return seen[int(ticket)] if ticket < len(seen) else self.rng.randrange(self.outcomes)

    def expectation(self, values: np.ndarray) -> np.ndarray:
        """For each context, the posterior mean of values[outcome]."""
        return self.concentration @ values / self.total


class Replay:
    """Every real transition so far, drawn uniformly."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.transitions: list[Transition] = []

    def update(self, transition: Transition) -> None:
        self.transitions.append(transition)

    def sample(self) -> Transition:
        return self.rng.choice(self.transitions)


class ForwardModel:
    """A real state and action, then Pr(r, gamma, s' | s, a) as three independent draws. Rewards are 0 or 1."""

    def __init__(self, num_states: int, num_actions: int, prior: float, rng: random.Random) -> None:
        self.num_actions, self.replay = num_actions, Replay(rng)
        pairs = num_states * num_actions
        self.reward = Dirichlet(pairs, 2, prior, rng)
        self.terminal = Dirichlet(pairs, 2, prior, rng)
        self.next_state = Dirichlet(pairs, num_states, prior, rng)

    def update(self, transition: Transition) -> None:
        self.replay.update(transition)
        pair = transition.state * self.num_actions + transition.action
        self.reward.observe(pair, int(transition.reward))
        self.terminal.observe(pair, int(transition.terminal))
        self.next_state.observe(pair, transition.next_state)

    def sample(self) -> Transition:
        real = self.replay.sample()
        pair = real.state * self.num_actions + real.action
        reward, terminal = self.reward.sample(pair), self.terminal.sample(pair)
        return Transition(real.state, real.action, reward, terminal, self.next_state.sample(pair))

    def look_ahead(self, q: np.ndarray, gamma: float, depth: int) -> np.ndarray:
        """The action values [states, actions] that a search of `depth` steps finds when it has `q` at its leaves.

        A breadth-first tree meets the same states again and again, so each level is computed once for all of them.
        """
        zero_or_one = np.array([0.0, 1.0])
        reward = self.reward.expectation(zero_or_one)
        discount = gamma * (1 - self.terminal.expectation(zero_or_one))
        for _ in range(depth):
            q = (reward + discount * self.next_state.expectation(q.max(axis=1))).reshape(q.shape)
        return q


class BackwardModel:
    """A real reward, termination and next state, then Pr(s, a | r, gamma, s').

    In a grid world the next state decides the reward and the termination, so it is the whole context.
    """

    def __init__(self, num_states: int, num_actions: int, prior: float, rng: random.Random) -> None:
        self.num_actions, self.replay = num_actions, Replay(rng)
        self.origin = Dirichlet(num_states, num_states * num_actions, prior, rng)

    def update(self, transition: Transition) -> None:
        self.replay.update(transition)
        self.origin.observe(transition.next_state, transition.state * self.num_actions + transition.action)

    def sample(self) -> Transition:
        real = self.replay.sample()
        state, action = divmod(self.origin.sample(real.next_state), self.num_actions)
        return Transition(state, action, real.reward, real.terminal, real.next_state)
