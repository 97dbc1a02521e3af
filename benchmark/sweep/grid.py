"""Turn a recipe into runs. The script's own parser checks each one, so bad input stops a sweep before it starts."""

import importlib
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmark.published import ATARI_GAMES, DMC_TASKS
from benchmark.recipes import Recipe
from benchmark.sweep.run import Refused, Run

BENCHMARKS = {"atari": ATARI_GAMES, "dmc": DMC_TASKS}


def plan(recipe: Recipe, variants: Sequence[str], flags: Sequence[str], out: Path, elsewhere: bool) -> list[Run]:
    """Each run of the grid once, seed by seed. `elsewhere` says that they will not run on this machine."""
    script = importlib.import_module(f"fnc_{recipe.suite}")
    cells: dict[str, tuple[list[str], Any]] = {}
    try:
        for variant in variant_flags(script, recipe, variants, flags):
            for task in recipe.tasks or BENCHMARKS[recipe.suite]:
                argv, args = parse_cell(script, task, variant, recipe.frames, elsewhere)
                name = re.sub(r"[^\w.+=-]", "_", f"{args.env_id}__{args.exp_name}")
                if cells.setdefault(name, (argv, args))[1] != args:
                    raise Refused(f"two variants would share the directories {name}__*. Give each its own name.")
        return [
            make_run(script, argv, replace(args, seed=seed, run_dir=str(out / f"{name}__{seed}")))
            for seed in dict.fromkeys(recipe.seeds)
            for name, (argv, args) in cells.items()
        ]
    except script.Refused as refusal:  # its remedies name the script's flags; name the sweep's
        message = str(refusal).replace("another --run-dir", "another --out")
        raise Refused(re.sub(r"use fnc_(\w+)\.py", r"use --suite \1", message)) from None


def variant_flags(
    script: ModuleType, recipe: Recipe, variants: Sequence[str], flags: Sequence[str]
) -> Iterator[list[str]]:
    """All the flags of each variant: the recipe's, then those after --, then its own. The last wins."""
    shared = [*recipe.flags.split(), *flags]
    variants = variants or list(recipe.variants)
    reserved = {"--env-id": "use --tasks", "--seed": "use --seeds", "--run-dir": "use --out"}
    reserved |= {"--eval-only": "call the script itself"}
    reserved |= {"--exp-name": "each variant has its name"} if variants else {}
    reserved |= {"--total-timesteps": "--frames sets this sweep's budget"} if recipe.frames else {}
    refuse_reserved(shared, reserved)
    if not variants:
        yield shared

    known = {preset: f"--preset {preset}" for preset in script.PRESETS} | recipe.variants
    for variant in variants:
        name, own = read_variant(variant, known)
        refuse_reserved(own, reserved)
        for flag, values in by_flag(own).items():
            if by_flag(flags).get(flag, values) != values:
                raise Refused(f"the variant {name} has its own {shlex.join([flag, *values])}. Drop the one after --.")
        yield [*shared, *own, "--exp-name", name]


def read_variant(variant: str, known: dict[str, str]) -> tuple[str, list[str]]:
    """'NAME FLAGS' as a name and flags. A known name brings its flags along; any other needs some."""
    try:
        name, *own = shlex.split(variant) or [""]
    except ValueError as error:
        raise Refused(f"cannot read the variant {variant!r}: {error}") from None
    if name not in known and not (name and own and own[0].startswith("--")):
        raise Refused(f"a variant is 'NAME FLAGS' in quotes, or one of {', '.join(known)}; not {variant!r}")
    return name, [*known.get(name, "").split(), *own]


def by_flag(words: Sequence[str]) -> dict[str, list[str]]:
    """The values of each flag, whether it is written --a-b 1, --a_b 1 or --a-b=1."""
    flags: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words:
        if word.startswith("--"):
            flag, *values = word.split("=", 1)
            flags[flag.replace("_", "-")] = values
        else:
            values.append(word)
    return flags


def refuse_reserved(words: Sequence[str], remedies: dict[str, str]) -> None:
    for flag in by_flag(words):
        if flag in remedies:
            raise Refused(f"{flag} cannot be passed to the script: {remedies[flag]}")


def parse_cell(
    script: ModuleType, task: str, flags: list[str], frames: int | None, elsewhere: bool
) -> tuple[list[str], Any]:
    """The command line and the settings of one variant on one task, but for the seed and the directory."""
    stand_ins = ["--run-dir", "."]
    if elsewhere:  # a login node has no GPU, so check the flags as if for a CPU
        stand_ins += ["--device", "cpu"]
    with redirect_stdout(sys.stderr):  # the script's remarks must not end up among a dry run's commands
        args = script.parse(["--env-id", task, *flags, *stand_ins])[0]
    if frames:
        steps, rest = divmod(frames, args.action_repeat)
        if rest:
            raise Refused(f"--frames must be a multiple of {args.action_repeat}, the action repeat of {args.env_id}")
        flags, args = [*flags, "--total-timesteps", str(steps)], replace(args, total_timesteps=steps)
    return ["--env-id", args.env_id, *flags], args


def make_run(script: ModuleType, argv: list[str], args: Any) -> Run:
    """Refuses a directory that holds a run with other settings, whether finished or not."""
    args, folder = script.resolve(args), Path(args.run_dir)
    for saved in (folder / "result.json", folder / "checkpoint.pt"):
        if saved.exists():
            script.refuse_differences(script.read_saved(saved)["args"], args, script.RUNTIME)
    command = (sys.executable, str(script.__file__), *argv, "--seed", str(args.seed), "--run-dir", str(folder))
    return Run(folder, command, args.total_timesteps, on_gpu=args.device == "cuda")
