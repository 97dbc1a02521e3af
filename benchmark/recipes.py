"""Named experiments for `python -m benchmark.sweep --recipe NAME`.

fnc-* are from Yang et al., der-* from van Hasselt et al., and cpu-* are small checks that the agents learn.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

Suite = Literal["atari", "dmc"]


@dataclass(frozen=True)
class Recipe:
    """A grid of tasks, seeds and variants."""

    suite: Suite = "atari"
    tasks: Sequence[str] = ()  # none means the whole benchmark
    seeds: Sequence[int] = (1, 2, 3, 4, 5)
    flags: str = ""  # of every run
    variants: dict[str, str] = field(default_factory=dict)  # each method's name and its own flags
    frames: int | None = None  # a DMControl budget in simulator frames


RECIPES = {
    "fnc-table1": Recipe(),
    "fnc-table1-baselines": Recipe(
        variants={
            "drq-eps": "--preset drq-eps",
            "spr": "--preset spr",
            "sr-spr": "--preset sr-spr --updates-per-step 16",
            "bbf": "--preset bbf",
        },
    ),
    "fnc-table2": Recipe(suite="dmc"),
    "fnc-table3": Recipe(
        tasks=("freeway", "gopher", "kangaroo", "kung_fu_master"),
        seeds=(1, 2, 3),
        variants={
            "fnc": "",  # both the row beta = 0.5 and the row delta = 0
            **{f"fnc-beta-{beta}": f"--dnr-beta {beta}" for beta in (0, 0.25, 0.75, 1)},
            **{f"fnc-delta-{delta}": f"--dormant-threshold {delta}" for delta in (0.1, 0.2)},
        },
    ),
    "fnc-figure7": Recipe(
        variants={
            "fnc": "",
            "fnc-no-dnr": "--no-dnr",
            "fnc-no-spu": "--no-spu",
            "fnc-no-dnr-no-spu": "--no-dnr --no-spu",
        },
    ),
    "der-table1": Recipe(flags="--preset der"),
    "der-figure5": Recipe(
        flags="--preset der --eval-interval 20000",
        variants={
            "der": "",
            "der-n-5": "--n-step 5",
            "der-n-10": "--n-step 10",
            "der-every-4": "--updates-per-step 0.25",
            "der-every-4-batch-128": "--updates-per-step 0.25 --batch-size 128",
        },
    ),
    "cpu-der": Recipe(seeds=(1,), flags="--preset der"),
    "cpu-dnr": Recipe(
        tasks=("boxing", "breakout"),
        seeds=(1,),
        flags="--preset fnc-small",
        variants={"fnc-small": "", "fnc-small-no-dnr": "--no-dnr"},
    ),
    "cpu-dnr-short": Recipe(
        tasks=("breakout",),
        seeds=(1,),
        flags="--preset fnc-small --total-timesteps 9000 --reset-interval 3000 --log-interval 50",
        variants={"fnc-small": "", "fnc-small-no-dnr": "--no-dnr"},
    ),
    "cpu-dmc": Recipe(suite="dmc", tasks=("cartpole-swingup", "ball_in_cup-catch"), seeds=(1,), frames=100_000),
}
