"""Read run directories and score files."""

import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmark.published import ATARI_GAMES, DMC_TASKS

BENCHMARKS = {"atari": ATARI_GAMES, "dmc": DMC_TASKS}
EVALUATION = "eval/episodic_return"
UNRECORDED = {"atari": {"random_start": True}}  # what held in results that are older than a setting


class InputError(Exception):
    """Something that the user has to put right. The message says what."""


@dataclass(frozen=True, eq=False)
class Run:
    """One training run. A score file gives only the fields up to `score`."""

    path: Path
    suite: str
    task: str
    method: str
    score: float | None  # None if evaluation was skipped
    seed: int | None = None
    agent_steps: int = 0
    frames: int = 0
    wall_seconds: float = 0.0
    args: dict[str, Any] = field(default_factory=dict)
    score_at_frames: dict[int, float] = field(default_factory=dict)
    curves: dict[str, np.ndarray] = field(default_factory=dict)  # by tag, rows of (agent step, value); none is empty

    @property
    def from_score_file(self) -> bool:
        return self.seed is None


def load_runs(paths: Sequence[Path]) -> tuple[list[Run], list[str]]:
    """Every run under `paths`, and a note on each that is unfinished or damaged."""
    files: dict[Path, Path] = {}  # by real path, so that a file reached twice is read once
    notes = []
    for path in paths:
        results, unfinished = _search(path) if path.is_dir() else ([path], [])
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        if not results and not unfinished:
            raise InputError(f"{path} holds no run directory. Score files must be named one by one.")
        files |= {file.resolve(): file for file in results}
        notes += [f"Unfinished, left out: {directory}" for directory in unfinished]

    runs = []
    for file in files.values():
        if file.name == "result.json":
            try:
                runs.append(read_result(file))
            except (OSError, ValueError, TypeError, KeyError) as error:
                reason = f"no {error}" if isinstance(error, KeyError) else error
                notes.append(f"Damaged, left out: {file} ({reason})")
    trained = {_spelling(run.task): (run.suite, run.task) for run in runs}
    known = trained | _BENCHMARK_TASKS
    for file in files.values():
        if file.name != "result.json":
            runs += _read_score_file(file, known)
    if not runs:
        raise InputError("\n".join(["There is no finished run to report.", *notes]))
    return runs, list(dict.fromkeys(notes))


def read_result(path: Path) -> Run:
    """The run that a result.json describes."""
    result = json.loads(path.read_bytes())
    if not isinstance(result, dict) or result["format"] != 1:
        raise ValueError("not a result of format 1")
    if result["suite"] not in BENCHMARKS:
        raise ValueError(f"unknown suite {result['suite']!r}")
    evaluations = [point for point in result["curve"] if point["score"] is not None]
    series = dict(result.get("training", {}))
    series[EVALUATION] = [(point["agent_steps"], point["score"]) for point in evaluations]
    task = str(result["task"])
    return Run(
        path=path,
        suite=result["suite"],
        task=_BENCHMARK_TASKS.get(_spelling(task), (None, task))[1],
        method=str(result["method"]),
        score=None if result["score"] is None else _number(result["score"]),
        seed=int(_number(result["seed"])),
        agent_steps=int(_number(result["agent_steps"])),
        frames=int(_number(result["frames"])),
        wall_seconds=_number(result["wall_seconds"]),
        args=UNRECORDED.get(result["suite"], {}) | dict(result["args"]),
        score_at_frames={point["frames"]: _number(point["score"]) for point in evaluations},
        curves={tag: curve for tag, points in series.items() if len(curve := _curve(points))},
    )


def _read_score_file(path: Path, known: dict[str, tuple[str, str]]) -> list[Run]:
    """The runs in a file of rliable's layout. New task names join `known`, so that later files match them."""
    layout = 'A score file is JSON of the form {"Alien": [score of each run, ...], ...}.'
    try:
        entries = json.loads(path.read_bytes(), object_pairs_hook=tuple)  # a dict would hide a repeated game
    except ValueError as error:
        raise InputError(f"{path} is not JSON ({error}). {layout}") from error
    if not isinstance(entries, tuple):
        raise InputError(f"{path} does not name its games. {layout}")

    suites = {known[_spelling(name)][0] for name, _ in entries if _spelling(name) in known}
    runs = []
    names: dict[str, str] = {}
    for name, scores in entries:
        spelling = _spelling(name)
        if spelling not in known and len(suites) != 1:
            raise InputError(f"{path}: cannot tell whether {name!r} is an Atari game or a DMControl task. {layout}")
        suite, task = known.setdefault(spelling, (min(suites), name))
        if task in names:
            raise InputError(f"{path} lists one task twice, as {names[task]!r} and {name!r}. Keep one of them.")
        names[task] = name
        try:
            values = [_number(score) for score in (scores if isinstance(scores, list) else [scores])]
        except ValueError as error:
            raise InputError(f"{path}, under {name!r}: {error}. {layout}") from error
        runs += [Run(path, suite, task, path.stem, value) for value in values]
    if not runs:
        raise InputError(f"{path} holds no score. {layout}")
    return runs


def _search(root: Path) -> tuple[list[Path], list[Path]]:
    """The result files under `root`, and the directories of runs that have started but have no result."""
    results, unfinished = [], []
    for directory, _, names in sorted(os.walk(root, followlinks=True)):
        if "result.json" in names:
            results.append(Path(directory, "result.json"))
        elif any(name.startswith(("checkpoint.pt", "events.out.tfevents")) for name in names):
            unfinished.append(Path(directory))
    return results, unfinished


def _spelling(name: str) -> str:
    """What all the ways to write a task's name share: 'ALE/MsPacman-v5' and 'Ms. Pac-Man' give 'mspacman'."""
    bare = re.sub(r"^(ale|dm_control)/|(noframeskip|deterministic)?-v\d+$", "", name.strip().lower())
    return re.sub(r"[\W_]", "", bare).replace("ballincup", "cup")


_BENCHMARK_TASKS = {_spelling(task): (suite, task) for suite, tasks in BENCHMARKS.items() for task in tasks}


def _number(value: Any) -> float:
    if type(value) not in (int, float) or not math.isfinite(value):
        hint = "; numbers take no quotes" if isinstance(value, str) else ""
        raise ValueError(f"{json.dumps(value)[:40]} is not a finite number{hint}")
    return float(value)


def _curve(points: list) -> np.ndarray:
    curve = np.array(points, dtype=float).reshape(len(points), 2)
    curve = curve[np.isfinite(curve).all(axis=1)]
    return curve[np.argsort(curve[:, 0], kind="stable")]
