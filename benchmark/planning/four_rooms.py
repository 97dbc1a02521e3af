"""Figure 2 and Appendix C: two better uses for a model than imagining what follows a replayed state.

Every agent learns a table of action values by Q-learning. `search` uses a forward model only to choose actions.
`dyna` uses replay, a forward model or a backward model (see tabular.py) only for extra updates.

    python -m benchmark.planning.four_rooms --out DIR
"""

import itertools
import random
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

from benchmark.planning import algorithm, flags, output
from benchmark.planning.algorithm import Transition
from benchmark.planning.gridworld import FOUR_ROOMS, GridWorld
from benchmark.planning.tabular import BackwardModel, ForwardModel, Replay

METHODS = ("replay", "forward Dyna", "backward Dyna")


@dataclass
class Args(flags.StudyArgs):
    """Forward search, then replay against forward and backward Dyna, in the four rooms (Figure 2)."""

    num_seeds: int = 5
    """Seeds behind each point of the figure."""
    depths: tuple[int, ...] = (0, 1, 2, 3, 4)
    """Search depths, in steps. 0 is plain Q-learning."""
    search_episodes: int = 100
    """Episodes of each search run."""
    dyna_episodes: int = 2000
    """Episodes of each replay or Dyna run."""
    window: int = 20
    """Episodes averaged into one point of a learning curve."""
    planning_steps: int = 5
    """Replayed or imagined updates per environment step."""
    slip: float = 0.2
    """Probability of a random move in the stochastic rooms."""
    prior: float = 1.0
    """The Dirichlet prior, in pseudo-counts per outcome."""
    gamma: float = 0.95
    """Discount per step."""
    epsilon: float = 0.1
    """Probability of a random action."""
    learning_rate: float = 0.1
    """Q-learning's step size."""

    def check(self) -> None:
        super().check()
        self.require(flags.NOT_NEGATIVE, "depths", "planning_steps")
        self.require(flags.POSITIVE, "search_episodes", "dyna_episodes", "window", "prior")
        self.require(flags.PROBABILITY, "slip")
        self.require(flags.FRACTION, "epsilon", "learning_rate")
        self.require(flags.DISCOUNT, "gamma")


class QLearning:
    def __init__(self, args: Args, env: GridWorld) -> None:
        self.gamma, self.learning_rate = args.gamma, args.learning_rate
        self.q = [[0.0] * env.num_actions for _ in range(env.num_states)]  # lists beat arrays at one entry a time

    def action_values(self, state: int) -> list[float]:
        return self.q[state]

    def update(self, transition: Transition) -> None:
        state, action, reward, terminal, next_state = transition
        target = reward if terminal else reward + self.gamma * max(self.q[next_state])
        self.q[state][action] += self.learning_rate * (target - self.q[state][action])


class Search(QLearning):
    """Learns as Q-learning does, but acts on the values found by looking `depth` steps ahead."""

    def __init__(self, args: Args, env: GridWorld, model: ForwardModel, depth: int) -> None:
        super().__init__(args, env)
        self.model, self.depth = model, depth

    def action_values(self, state: int) -> list[float]:
        if self.depth == 0:
            return self.q[state]
        return self.model.look_ahead(np.array(self.q), self.gamma, self.depth)[state].tolist()


def search(args: Args, depth: int, seed: int) -> int:
    """Environment steps that one searching agent takes to complete its episodes."""
    rng = random.Random(seed)
    env = GridWorld(FOUR_ROOMS, rng, can_stay=True)
    model = ForwardModel(env.num_states, env.num_actions, args.prior, rng)
    agent = Search(args, env, model, depth)
    lengths = algorithm.run(
        env, agent, model, rng, episodes=args.search_episodes, planning_steps=0, epsilon=args.epsilon
    )
    return sum(lengths)


def dyna(args: Args, method: str, slip: float, seed: int) -> list[int]:
    """The episode lengths of one agent that plans with `method`."""
    rng = random.Random(seed)
    env = GridWorld(FOUR_ROOMS, rng, can_stay=True, slip=slip)
    models: dict[str, algorithm.Model] = {
        "replay": Replay(rng),
        "forward Dyna": ForwardModel(env.num_states, env.num_actions, args.prior, rng),
        "backward Dyna": BackwardModel(env.num_states, env.num_actions, args.prior, rng),
    }
    return algorithm.run(
        env,
        QLearning(args, env),
        models[method],
        rng,
        episodes=args.dyna_episodes,
        planning_steps=args.planning_steps,
        epsilon=args.epsilon,
    )


def measure_search(args: Args) -> output.Curve:
    depths = sorted(set(args.depths))
    runs = list(itertools.product(depths, args.seeds))
    steps = [search(args, *run) for run in tqdm(runs, desc="search", unit="run")]
    return output.Curve("search", "search", depths, np.reshape(steps, (len(depths), -1)))


def measure_dyna(args: Args, method: str, panel: str, slip: float) -> output.Curve:
    """Each point is the mean length of the `window` episodes that end there."""
    seeds = tqdm(args.seeds, desc=f"{method}, {panel}", unit="run")
    lengths = np.array([dyna(args, method, slip, seed) for seed in seeds])  # [seeds, episodes]
    ends = [*range(args.window, args.dyna_episodes, args.window), args.dyna_episodes]
    means = [lengths[:, start:end].mean(axis=1) for start, end in itertools.pairwise([0, *ends])]
    return output.Curve(panel, method, ends, np.array(means))


def measure(args: Args) -> list[output.Curve]:
    curves = [measure_search(args)]
    for panel, slip in (("deterministic", 0.0), ("stochastic", args.slip)):
        curves += [measure_dyna(args, method, panel, slip) for method in METHODS]
    return curves


def draw(args: Args, curves: list[output.Curve]) -> Figure:
    figure, (layout, depth, deterministic, stochastic) = output.new_figure(4)
    output.draw_layout(layout, FOUR_ROOMS)
    output.draw_curves(depth, curves, "search")
    depth.set(title="Search for behaviour", xlabel="Search depth", ylabel=f"Steps for {args.search_episodes} episodes")
    depth.set(xticks=args.depths, ylim=(0, None))
    stochastic.sharey(deterministic)
    for axes, panel, title in (
        (deterministic, "deterministic", "Deterministic"),
        (stochastic, "stochastic", f"{args.slip:.0%} random moves"),
    ):
        output.draw_curves(axes, curves, panel, marker="")
        axes.set(title=title, xlabel="Episodes", ylabel="Episode length", yscale="log")
        output.label_log_axis(axes.yaxis)
    return figure


def main(argv: list[str] | None = None) -> None:
    args = flags.parse(Args, argv)
    curves = measure(args)
    output.write_study(args, "four_rooms", curves, draw(args, curves))


if __name__ == "__main__":
    main()
