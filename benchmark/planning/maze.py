"""Figure 1 and Appendix B: does a learnt model make better use of extra updates than replay does?

Two double Q-learning agents learn the Dyna maze from 5x5 views. Both draw states and actions from a replay buffer.
`Replay` completes them with what really happened next, `ForwardModel` with what three networks predict.

    python -m benchmark.planning.maze --out DIR
"""

import itertools
import random
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

from benchmark.planning import algorithm, flags, output
from benchmark.planning.algorithm import Transition
from benchmark.planning.gridworld import COMPASS, MAZE, GridWorld, LocalView
from benchmark.planning.network import Network

VIEW_SIZE, NUM_ACTIONS = 25, len(COMPASS)
ONE_HOT = np.eye(NUM_ACTIONS)


@dataclass
class Args(flags.StudyArgs):
    """Replay against forward Dyna in the Dyna maze, over the number of updates per step (Figure 1)."""

    num_seeds: int = 5
    """Seeds behind each point of the figure."""
    updates_per_step: tuple[int, ...] = (1, 2, 4, 8, 16)
    """The x-axis: minibatch updates of the Q-network per environment step."""
    episodes: int = 25
    """Episodes that a run has to complete."""
    max_steps: int = 20_000
    """Environment steps after which an unfinished run is stopped. It then counts as this many."""
    gamma: float = 0.95
    """Discount per step."""
    epsilon: float = 0.1
    """Probability of a random action."""
    learning_rate: float = 1e-3
    """Adam's step size, for every network."""
    output_scale: float = 0.0
    """Multiplies each network's initial output weights. At 0 the agent walks at random until its first reward."""
    batch_size: int = 32
    """Transitions per update."""
    buffer_size: int = 10_000
    """Capacity of the replay buffer, in transitions."""
    target_network_frequency: int = 100
    """Updates between copies of the Q-network to the target network."""

    def check(self) -> None:
        super().check()
        self.require(flags.POSITIVE, "updates_per_step", "episodes", "max_steps", "batch_size", "buffer_size")
        self.require(flags.POSITIVE, "target_network_frequency")
        self.require(flags.FRACTION, "epsilon", "learning_rate")
        self.require(flags.PROBABILITY, "output_scale")
        self.require(flags.DISCOUNT, "gamma")


class DoubleQLearning:
    def __init__(self, args: Args, rng: np.random.Generator) -> None:
        self.args = args
        self.online = Network(VIEW_SIZE, NUM_ACTIONS, args.learning_rate, args.output_scale, rng)
        self.target = Network(VIEW_SIZE, NUM_ACTIONS, args.learning_rate, args.output_scale, rng)

    def action_values(self, state: np.ndarray) -> list[float]:
        return self.online(state).tolist()

    def targets(self, batch: Transition) -> np.ndarray:
        """The online network picks the next action, and the target network values it."""
        best = self.online(batch.next_state).argmax(axis=1)
        next_value = self.target(batch.next_state)[np.arange(len(best)), best]
        return batch.reward + self.args.gamma * (1 - batch.terminal) * next_value

    def update(self, batch: Transition) -> None:
        if self.online.updates % self.args.target_network_frequency == 0:
            self.target.parameters[:] = self.online.parameters
        self.online.fit(batch.state, self.targets(batch)[:, None], mask=ONE_HOT[batch.action])


class Replay:
    """Minibatches drawn uniformly from the latest real transitions."""

    def __init__(self, args: Args, rng: np.random.Generator) -> None:
        self.rng, self.batch_size, self.added = rng, args.batch_size, 0
        self.capacity = size = min(args.buffer_size, args.max_steps)
        self.columns = Transition(
            state=np.zeros((size, VIEW_SIZE)),
            action=np.zeros(size, dtype=int),
            reward=np.zeros(size),
            terminal=np.zeros(size),
            next_state=np.zeros((size, VIEW_SIZE)),
        )

    def update(self, transition: Transition) -> None:
        for column, value in zip(self.columns, transition, strict=True):
            column[self.added % self.capacity] = value
        self.added += 1

    def sample(self) -> Transition:
        rows = self.rng.integers(min(self.added, self.capacity), size=self.batch_size)
        return Transition(*(column.take(rows, axis=0) for column in self.columns))


class ForwardModel:
    """Real states and actions, followed by the predictions of the paper's m_R, m_T and m_S."""

    def __init__(self, args: Args, rng: np.random.Generator) -> None:
        self.replay = Replay(args, rng)
        self.reward = Network(VIEW_SIZE + NUM_ACTIONS, 1, args.learning_rate, args.output_scale, rng)
        self.terminal = Network(VIEW_SIZE + NUM_ACTIONS, 1, args.learning_rate, args.output_scale, rng)
        self.next_state = Network(VIEW_SIZE + NUM_ACTIONS, VIEW_SIZE, args.learning_rate, args.output_scale, rng)

    def update(self, transition: Transition) -> None:
        self.replay.update(transition)
        real, inputs = self.sample_real()
        self.reward.fit(inputs, real.reward[:, None])
        self.terminal.fit(inputs, real.terminal[:, None])
        self.next_state.fit(inputs, real.next_state)

    def sample(self) -> Transition:
        real, inputs = self.sample_real()
        terminal = self.terminal(inputs)[:, 0].clip(0, 1)  # keeps the imagined discount between 0 and gamma
        return Transition(real.state, real.action, self.reward(inputs)[:, 0], terminal, self.next_state(inputs))

    def sample_real(self) -> tuple[Transition, np.ndarray]:
        """A replayed minibatch, and its states and actions as the networks' input."""
        real = self.replay.sample()
        return real, np.concatenate([real.state, ONE_HOT[real.action]], axis=1)


MODELS: dict[str, type[Replay | ForwardModel]] = {"replay": Replay, "forward Dyna": ForwardModel}


def total_steps(args: Args, method: str, updates_per_step: int, seed: int) -> int:
    """Environment steps that one run takes to complete its episodes."""
    rng, array_rng = random.Random(seed), np.random.default_rng(seed)
    lengths = algorithm.run(
        LocalView(GridWorld(MAZE, rng)),
        DoubleQLearning(args, array_rng),
        MODELS[method](args, array_rng),
        rng,
        episodes=args.episodes,
        planning_steps=updates_per_step,
        epsilon=args.epsilon,
        learn_online=False,
        max_steps=args.max_steps,
    )
    if len(lengths) < args.episodes:
        tqdm.write(f"{method}, {updates_per_step} per step, seed {seed}: stopped after {len(lengths)} episodes")
        return args.max_steps
    return sum(lengths)


def measure(args: Args) -> list[output.Curve]:
    updates = sorted(set(args.updates_per_step))
    runs = list(itertools.product(MODELS, updates, args.seeds))
    steps = np.reshape([total_steps(args, *run) for run in tqdm(runs, unit="run")], (len(MODELS), len(updates), -1))
    return [output.Curve("total steps", method, updates, values) for method, values in zip(MODELS, steps, strict=True)]


def draw(args: Args, curves: list[output.Curve]) -> Figure:
    figure, (layout, scaling) = output.new_figure(2)
    output.draw_layout(layout, MAZE)
    output.draw_curves(scaling, curves, "total steps")
    scaling.set(xscale="log", yscale="log", xlabel="Updates per step", ylabel=f"Steps for {args.episodes} episodes")
    scaling.set_xticks(args.updates_per_step, [str(updates) for updates in args.updates_per_step])
    scaling.set_xticks([], minor=True)
    output.label_log_axis(scaling.yaxis)
    return figure


def main(argv: list[str] | None = None) -> None:
    args = flags.parse(Args, argv)
    curves = measure(args)
    output.write_study(args, "maze", curves, draw(args, curves))


if __name__ == "__main__":
    main()
