"""Pool runs into methods: one name, one set of hyperparameters, one budget, and each seed once."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from benchmark.report.runs import BENCHMARKS, Run

# Settings that say where and how fast a run goes, not what it learns.
NOT_HYPERPARAMETERS = {
    *("env_id", "seed", "preset", "exp_name", "run_dir", "device", "precision", "compile", "cuda_graphs"),
    *("track", "wandb_project_name", "wandb_entity", "capture_video"),
    *("checkpoint_interval", "log_interval", "eval_interval", "eval_only"),
}
LONGEST_LABEL = 60


@dataclass(frozen=True, eq=False)
class Method:
    suite: str
    label: str  # unique within the suite
    budget: str
    differences: str  # from the other methods of the same name
    runs: dict[str, list[Run]]  # by task, in order of seed

    @property
    def all_runs(self) -> list[Run]:
        return [run for runs in self.runs.values() for run in runs]


def pool(runs: Sequence[Run]) -> tuple[list[Method], list[str]]:
    """The methods that `runs` make up, and notes on what was split, repeated or missing."""
    methods, notes = [], []
    for suite, suite_runs in sorted(group_by(runs, lambda run: run.suite).items()):
        labels: list[str] = []
        for name, namesakes in group_by(suite_runs, lambda run: run.method).items():
            variants = list(_variants(namesakes))
            if len(variants) > 1:
                notes.append(f"Not pooled: {name} ({suite}) has {len(variants)} sets of settings, budgets or sources")
            for number, (settings, members) in enumerate(variants, start=1):
                differences = _differences(settings, members, [other for other, _ in variants])
                label = f"{name} ({differences})" if differences else name
                if differences and len(label) > LONGEST_LABEL:
                    label = f"{name} (variant {number})"
                labels.append(unused_name(label, labels))
                by_task, repeats = _each_seed_once(members)
                methods.append(Method(suite, labels[-1], settings.get("budget", "not stated"), differences, by_task))
                notes += [*repeats, *_gaps(methods[-1])]
    return methods, notes


def group_by[Item, Key](items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def unused_name(name: str, taken: Sequence[str]) -> str:
    """`name`, numbered if it is taken. Case does not tell names apart, as on some file systems."""
    folded = {other.casefold() for other in taken}
    candidates = [name, *(f"{name} ({number})" for number in range(2, len(taken) + 2))]
    return next(candidate for candidate in candidates if candidate.casefold() not in folded)


def _variants(namesakes: list[Run]) -> Iterator[tuple[dict[str, str], list[Run]]]:
    """Split the runs of one name into groups that may be pooled, each with the settings that its runs share."""
    trained = [run for run in namesakes if not run.from_score_file]
    usual_repeat = {
        task: Counter(str(run.args.get("action_repeat")) for run in runs).most_common(1)[0][0]
        for task, runs in group_by(trained, lambda run: run.task).items()
    }

    def hyperparameters(run: Run) -> frozenset[tuple[str, str]]:
        settings = {key: _text(value) for key, value in run.args.items() if key not in NOT_HYPERPARAMETERS}
        settings.pop("total_timesteps", None)  # budgets are compared below
        if run.suite == "dmc" and str(run.args.get("action_repeat")) == usual_repeat[run.task]:
            settings.pop("action_repeat", None)  # each task has its own
        return frozenset(settings.items())

    for settings, alike in group_by(trained, hyperparameters).items():
        for budget, members in _budgets(alike):
            yield dict(settings) | {"budget": budget}, members
    for path, members in group_by((run for run in namesakes if run.from_score_file), lambda run: run.path).items():
        yield {"file": str(path)}, members


def _budgets(runs: list[Run]) -> Iterator[tuple[str, list[Run]]]:
    """Split runs by budget. It counts in agent steps, unless a number of frames unites more tasks."""
    while runs:
        candidates = group_by(runs, lambda run: f"{run.agent_steps:,} agent steps")
        candidates |= group_by((run for run in runs if run.suite == "dmc"), lambda run: f"{run.frames:,} frames")
        budget, members = max(candidates.items(), key=lambda item: len({run.task for run in item[1]}))
        yield budget, members
        runs = [run for run in runs if run not in members]


def _differences(settings: dict[str, str], members: list[Run], variants: list[dict[str, str]]) -> str:
    """What tells one variant from the others of its name, such as 'dnr_beta=0.25, 50,000 agent steps'."""
    if "file" in settings:
        return settings["file"] if len(variants) > 1 else ""
    trained = [variant for variant in variants if "file" not in variant]
    keys = {key for variant in trained for key in variant if any(other.get(key) != variant[key] for other in trained)}
    parts = [
        f"{key}={'/'.join(sorted({_text(run.args.get(key, 'unset')) for run in members}))}"
        for key in sorted(keys - {"budget"})
    ]
    return ", ".join([*parts, settings["budget"]] if "budget" in keys else parts)


def _text(value: object) -> str:
    """A setting as text, in which 2 and 2.0 are the same."""
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True).removesuffix(".0")


def _each_seed_once(members: list[Run]) -> tuple[dict[str, list[Run]], list[str]]:
    """Runs by task. Of those that share a seed the first found stays, whatever its score."""
    kept: list[Run] = []
    notes = []
    for (_, seed), (first, *others) in group_by(members, lambda run: (run.task, run.seed)).items():
        if first.from_score_file:
            kept += [first, *others]
        else:
            kept.append(first)
            notes += [f"Duplicate, left out: {other.path} repeats seed {seed} of {first.path}" for other in others]
    return group_by(sorted(kept, key=lambda run: (run.task, run.seed or 0)), lambda run: run.task), notes


def _gaps(method: Method) -> Iterator[str]:
    """Notes on the tasks, seeds and scores that a method lacks."""
    if absent := [task for task in BENCHMARKS[method.suite] if task not in method.runs]:
        yield f"Missing tasks: {method.label} has no run of {', '.join(absent)}"
    seeds = {run.seed for run in method.all_runs if run.seed is not None}
    most = max(map(len, method.runs.values()))
    for task, runs in method.runs.items():
        if lacking := sorted(seeds - {run.seed for run in runs}):
            yield f"Missing runs: {method.label} on {task} lacks seed {', '.join(map(str, lacking))}"
        elif len(runs) < most:
            yield f"Missing runs: {method.label} on {task} has {len(runs)} where other tasks have up to {most}"
    yield from (f"No score, as evaluation was skipped: {run.path}" for run in method.all_runs if run.score is None)
