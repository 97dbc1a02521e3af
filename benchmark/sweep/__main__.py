"""Train a grid of tasks, seeds and variants. Flags after -- go to the training script.

The same command again skips the finished runs and resumes the others.
"""

import shlex
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated

import tyro

from benchmark.recipes import RECIPES, Recipe, Suite
from benchmark.sweep import local, slurm
from benchmark.sweep.grid import plan
from benchmark.sweep.progress import Progress
from benchmark.sweep.run import Refused, Run


@dataclass
class Args:
    recipe: Annotated[str | None, tyro.conf.arg(metavar="{" + ",".join(RECIPES) + "}")] = None
    """a named experiment; --tasks, --seeds, --variants and --frames override its own"""
    suite: Suite | None = None
    """the benchmark, and so the script; None takes the recipe's, or atari"""
    tasks: list[str] | None = None
    """games or DMControl tasks, spelled as for --env-id; None takes the whole benchmark"""
    seeds: list[int] | None = None
    """None takes 1 to 5"""
    variants: list[str] | None = None
    """methods to compare: each a preset, one of the recipe's variants, or 'NAME FLAGS' in quotes"""
    frames: int | None = None
    """a DMControl budget in simulator frames, which gives each task its own --total-timesteps"""
    out: Path = Path("runs")
    """directory that gets one TASK__METHOD__SEED directory for each run"""
    workers: int | None = None
    """runs at a time; None takes one per GPU, or else per core, as memory allows, and on Slurm all"""
    slurm: list[str] | None = None
    """submit a Slurm job array, with any sbatch options as KEY=VALUE"""
    dry_run: bool = False
    """check the flags and print the commands of the unfinished runs, changing nothing"""


def choose_recipe(args: Args) -> Recipe:
    """The named recipe, or the whole benchmark, with the user's changes."""
    for name in ("tasks", "seeds", "variants"):
        if getattr(args, name) == []:
            raise Refused(f"--{name} needs at least one value")
    for name in ("frames", "workers"):
        if (value := getattr(args, name)) is not None and value < 1:
            raise Refused(f"--{name} must be at least 1, not {value}")
    if args.recipe is not None and args.recipe not in RECIPES:
        raise Refused(f"unknown recipe {args.recipe!r}. The recipes are {', '.join(RECIPES)}.")
    recipe = RECIPES[args.recipe] if args.recipe else Recipe(suite=args.suite or "atari")
    if args.suite not in (None, recipe.suite):
        raise Refused(f"the recipe {args.recipe} is for --suite {recipe.suite}")
    if args.frames and recipe.suite != "dmc":
        raise Refused("--frames is for --suite dmc. On Atari, give agent steps: -- --total-timesteps N")
    changes = {name: value for name in ("tasks", "seeds", "frames") if (value := getattr(args, name))}
    return replace(recipe, **changes)


def make_out(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refused(f"cannot use {out} as --out: {error.strerror}") from None


def watch(runs: Sequence[Run], work: Callable[[Progress], None], signals: Sequence[signal.Signals]) -> bool:
    """Do the work under a progress bar, until one of `signals` comes. Returns whether every run finished."""

    def interrupt(number: int, _: object) -> None:
        for each in signals:  # a second Ctrl-C must not cut short the wait for checkpoints
            signal.signal(each, lambda *_: None)
        raise KeyboardInterrupt(number)

    for each in signals:
        signal.signal(each, interrupt)
    progress = Progress(runs)
    try:
        work(progress)
    finally:
        progress.summarize()
    return not progress.failures


def sweep_here(runs: Sequence[Run], args: Args) -> bool:
    shares = local.share_machine(runs, args.workers)
    make_out(args.out)
    print(f"Running {len(shares)} at a time, with {shares[0]['OMP_NUM_THREADS']} thread(s) each.", flush=True)
    return watch(runs, partial(local.run_here, runs, shares), [signal.SIGINT, signal.SIGTERM])


def sweep_on_slurm(runs: Sequence[Run], args: Args) -> bool:
    options, folder = slurm.sbatch_options(args.slurm or [], args.out), args.out / "slurm"
    jobs = slurm.already_queued(runs)
    new = [run for run in runs if run not in jobs]
    make_out(args.out)
    if new:
        jobs |= slurm.submit(new, options, args.workers, folder)
    print(f"Submitted {len(new)} job(s), and {len(runs) - len(new)} were queued. Ctrl-C cancels them.", flush=True)
    return watch(runs, partial(slurm.follow, jobs, folder), [signal.SIGINT])


def sweep(args: Args, flags: Sequence[str]) -> bool:
    """Returns whether no run failed."""
    args.out = args.out.expanduser().resolve()
    grid = plan(choose_recipe(args), args.variants or [], flags, args.out, elsewhere=args.slurm is not None)
    runs = [run for run in grid if not run.finished]
    print(f"{len(grid)} run(s) in {args.out}: {len(grid) - len(runs)} already finished.", file=sys.stderr)
    if args.dry_run:
        for run in runs:
            print(shlex.join(run.command))
        return True
    if runs and not (sweep_here if args.slurm is None else sweep_on_slurm)(runs, args):
        return False
    print("Report on them with:", shlex.join(["python", "-m", "benchmark.report", str(args.out)]))
    return True


def main(argv: Sequence[str]) -> int:
    split = argv.index("--") if "--" in argv else len(argv)
    args, unknown = tyro.cli(
        Args, args=argv[:split], prog="python -m benchmark.sweep", description=__doc__, return_unknown_args=True
    )
    try:
        if unknown:
            raise Refused(f"the sweep has no {shlex.join(unknown)}. The script's flags go after --; see --help.")
        return 0 if sweep(args, argv[split + 1 :]) else 1
    except (Refused, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, Refused) else 1
    except KeyboardInterrupt as stop:
        print("Stopped. The same command resumes the sweep.", file=sys.stderr)
        return 128 + (stop.args[0] if stop.args else signal.SIGINT)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
