"""Figure 4, Section 3 and Appendix A: planning with a perfect model can make TD diverge.

The process has two states, with features x = 1 and x = 2, and no rewards. Each step leads to state 1 with probability
p. The value is v = w x, so w should go to 0. On average, TD multiplies w by 1 - alpha A, with A = E[x (x - gamma x')]:
it diverges when A < 0.

A source of planning transitions is a table [..., 2, 3] of the probabilities of (state, next state). The third next
state is the end of an episode. The leading axes hold independent runs, which all advance together.

    python -m benchmark.planning.divergence --out DIR
"""

from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from tqdm import tqdm

from benchmark.planning import algorithm, flags, output
from benchmark.planning.algorithm import Transition

FEATURES = np.array([1.0, 2.0, 0.0])  # of state 1, state 2 and the end of an episode
END = 2


@dataclass
class Args(flags.StudyArgs):
    """Where and how often linear TD diverges on a two-state process (Figure 4)."""

    resolution: int = 40
    """Cells along each side of the map over sampling and transition probabilities."""
    samples: tuple[int, ...] = (1, 2, 3, 5, 10, 20, 30, 50, 100)
    """Sizes of the buffers that hold one unfinished stream, in transitions."""
    episodes: tuple[int, ...] = (1, 2, 3, 5, 10)
    """Sizes of the buffers that hold whole episodes, in episodes."""
    buffers: int = 100
    """Buffers of each size, per seed."""
    p: float = 0.5
    """Probability of moving to state 1 while buffers are filled."""
    end_probability: float = 0.1
    """Probability that a step ends its episode, where there are episodes."""
    gamma: float = 0.99
    """Discount per step."""
    learning_rate: float = 0.01
    """TD's step size, alpha."""
    updates: int = 10_000
    """TD updates per run. A run has diverged if its weight is then larger than at the start."""

    def check(self) -> None:
        super().check()
        self.require(flags.POSITIVE, "resolution", "samples", "episodes", "buffers", "updates")
        self.require(flags.PROBABILITY, "p")
        self.require(flags.FRACTION, "end_probability", "learning_rate")
        self.require(flags.DISCOUNT, "gamma")


class LinearTD:
    def __init__(self, args: Args, shape: tuple[int, ...]) -> None:
        self.args, self.w = args, np.ones(shape)

    def update(self, transition: Transition) -> None:
        """Equation 1. The states in `transition` are features."""
        x, _, reward, terminal, next_x = transition
        delta = reward + self.args.gamma * (1 - terminal) * self.w * next_x - self.w * x
        self.w += self.args.learning_rate * delta * x


class TableSource:
    """Draws one transition for each run from that run's table."""

    def __init__(self, table: np.ndarray, rng: np.random.Generator) -> None:
        self.rng = rng
        cumulative = table.reshape(*table.shape[:-2], 6).cumsum(axis=-1)
        self.thresholds = np.moveaxis(cumulative[..., :-1], -1, 0).copy()  # [5, ...], contiguous for speed
        self.x, self.next_x = np.repeat(FEATURES[:END], 3), np.tile(FEATURES, 2)  # of the six entries

    def sample(self) -> Transition:
        entry = (self.rng.random(self.thresholds.shape[1:]) >= self.thresholds).sum(axis=0)
        next_x = self.next_x[entry]
        return Transition(self.x[entry], None, 0.0, next_x == FEATURES[END], next_x)


def dynamics(p: np.ndarray | float, end_probability: float = 0.0) -> np.ndarray:
    """[..., 3]: the probabilities of the next state, which are the same from both states."""
    go_on = 1 - end_probability
    return np.stack(np.broadcast_arrays(go_on * p, go_on * (1 - p), end_probability), axis=-1)


def model_table(d: np.ndarray, next_state: np.ndarray) -> np.ndarray:
    """A perfect model, asked about state 1 with probability `d` and otherwise about state 2."""
    return np.stack([d, 1 - d], axis=-1)[..., :, None] * next_state[..., None, :]


def replay_table(trajectories: list[np.ndarray]) -> np.ndarray:
    """Uniform replay of the transitions in `trajectories`, each an array of indices into FEATURES."""
    counts = np.zeros((2, 3))
    for states in trajectories:
        np.add.at(counts, (states[:-1], states[1:]), 1)
    return counts / counts.sum()


def a_matrix(table: np.ndarray, gamma: float) -> np.ndarray:
    """The paper's matrix A, here a single number."""
    x = FEATURES[:END, None]
    return (table * x * (x - gamma * FEATURES)).sum(axis=(-2, -1))


def diverges(args: Args, table: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Run TD on transitions sampled from each table, and say whether the weight grew."""
    agent = LinearTD(args, table.shape[:-2])
    with np.errstate(over="ignore", invalid="ignore"):
        algorithm.plan(agent, TableSource(table, rng), args.updates)
    return ~(np.abs(agent.w) <= 1)  # a weight that overflowed to NaN has diverged too


def stream(args: Args, steps: int, rng: np.random.Generator) -> np.ndarray:
    """The states along `steps` transitions. The first state is drawn like the others."""
    return (rng.random(steps + 1) >= args.p).astype(int)


def episode(args: Args, rng: np.random.Generator) -> np.ndarray:
    return np.append(stream(args, rng.geometric(args.end_probability) - 1, rng), END)


def fill_buffer(args: Args, panel: str, size: int, rng: np.random.Generator) -> np.ndarray:
    """[2, 2, 3]: the table of replay from a new buffer, and that of a perfect model asked about the same states."""
    if panel == "episodes":
        trajectories, end_probability = [episode(args, rng) for _ in range(size)], args.end_probability
    else:
        trajectories, end_probability = [stream(args, size, rng)], 0.0
    replay = replay_table(trajectories)
    return np.stack([replay, model_table(replay[0].sum(), dynamics(args.p, end_probability))])


def measure_buffers(args: Args, panel: str, sizes: list[int]) -> list[output.Curve]:
    """The share of buffers on which TD diverges, for each size of buffer."""
    shares = []
    for seed in tqdm(args.seeds, desc=panel, unit="seed"):
        rng = np.random.default_rng(seed)
        tables = np.array([[fill_buffer(args, panel, size, rng) for size in sizes] for _ in range(args.buffers)])
        shares.append(diverges(args, tables, rng).mean(axis=0))
    replay, model = np.transpose(shares)  # each [sizes, seeds]
    return [output.Curve(panel, "replay", sizes, replay), output.Curve(panel, "perfect model", sizes, model)]


def measure_map(args: Args) -> dict[str, np.ndarray]:
    """For each cell of the map [p, d]: A, and the share of seeds on which TD diverges."""
    centres = (np.arange(args.resolution) + 0.5) / args.resolution
    d, p = np.meshgrid(centres, centres)
    table = model_table(d, dynamics(p))
    runs = [diverges(args, table, np.random.default_rng(seed)) for seed in tqdm(args.seeds, desc="map", unit="seed")]
    return {"d": d, "p": p, "A": a_matrix(table, args.gamma), "diverged": np.mean(runs, axis=0)}


def draw_process(axes: Axes) -> None:
    for state, x, side, stay, leave in ((1, -1, -1, "$p$", "$1-p$"), (2, 1, 1, "$1-p$", "$p$")):
        axes.text(x, 0, f"$x={state}$", ha="center", va="center", bbox={"boxstyle": "circle,pad=0.5", "fc": "0.92"})
        across = ((0.6 * x, -0.3 * side), (-0.6 * x, -0.3 * side), -0.4)
        loop = ((x - 0.25, 0.45), (x + 0.25, 0.45), -2.0)
        for start, end, bend in (across, loop):
            arrow = {"arrowstyle": "-|>", "connectionstyle": f"arc3,rad={bend}", "color": output.BLACK}
            axes.annotate("", xy=end, xytext=start, arrowprops=arrow)
        axes.text(0, -0.75 * side, leave, ha="center", va="center")
        axes.text(x, 1.15, stay, ha="center", va="center")
    axes.set(xlim=(-1.7, 1.7), ylim=(-1.5, 1.7), aspect="equal")
    axes.set_axis_off()


def draw(cells: dict[str, np.ndarray], curves: list[output.Curve]) -> Figure:
    figure, (process, region, samples, episodes) = output.new_figure(4)
    draw_process(process)

    image = region.imshow(cells["diverged"], origin="lower", extent=(0, 1, 0, 1), cmap="Reds", vmin=0, vmax=1)
    figure.colorbar(image, format=PercentFormatter(1))
    if cells["A"].min() < 0 < cells["A"].max():
        region.contour(cells["d"], cells["p"], cells["A"], levels=[0], colors=output.BLUE, linestyles="dashed")
        region.plot([], [], "--", color=output.BLUE, label="$A=0$")
        region.legend(frameon=False, fontsize="small", loc="upper left")
    region.set(title="Runs that diverge", xlabel="Sampling probability $d$", ylabel="Transition probability $p$")

    episodes.sharey(samples)
    for axes, panel, title in ((samples, "samples", "One unfinished stream"), (episodes, "episodes", "Whole episodes")):
        output.draw_curves(axes, curves, panel)
        axes.set(title=title, xscale="log", xlabel=f"{panel.capitalize()} in the buffer", ylabel="Runs that diverge")
        output.label_log_axis(axes.xaxis)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure


def main(argv: list[str] | None = None) -> None:
    args = flags.parse(Args, argv)
    cells = measure_map(args)
    curves = measure_buffers(args, "samples", sorted(set(args.samples)))
    curves += measure_buffers(args, "episodes", sorted(set(args.episodes)))
    output.write_table(args, "divergence_map", list(cells), zip(*(c.ravel() for c in cells.values()), strict=True))
    output.write_study(args, "divergence", curves, draw(cells, curves))


if __name__ == "__main__":
    main()
