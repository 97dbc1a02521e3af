"""The three planning studies as a user runs them."""

import csv
import json

import numpy as np
import pytest

from benchmark.planning import divergence, four_rooms, maze

SMALL = {
    maze: "--updates-per-step 2 1 --episodes 1 --max-steps 200",
    four_rooms: "--depths 0 1 --search-episodes 1 --dyna-episodes 2 --window 1 --planning-steps 1",
    divergence: "--resolution 3 --samples 1 4 --episodes 1 2 --buffers 10 --updates 50",
}


def name_of(study):
    return study.__name__.rpartition(".")[2]


def run(study, out, flags):
    study.main(["--out", str(out), *SMALL[study].split(), *flags.split()])
    with (out / f"{name_of(study)}.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(("study", "points"), [(maze, 4), (four_rooms, 14), (divergence, 8)])
def test_a_study_writes_its_figure_and_numbers_and_each_seed_stands_alone(study, points, tmp_path):
    rows = run(study, tmp_path / "new" / "folder", "--num-seeds 2")
    assert len(rows) == points
    for row in rows:
        first, second = float(row["seed_0"]), float(row["seed_1"])
        assert float(row["mean"]) == pytest.approx((first + second) / 2)
        assert float(row["standard_error"]) == pytest.approx(abs(first - second) / 2)

    alone = run(study, tmp_path, "--seed 1 --num-seeds 1")
    assert [row["seed_1"] for row in alone] == [row["seed_1"] for row in rows]
    assert np.isnan(float(alone[0]["standard_error"]))
    assert json.loads((tmp_path / f"{name_of(study)}.json").read_text())["seed"] == 1
    assert (tmp_path / f"planning_{name_of(study)}.png").read_bytes().startswith(b"\x89PNG")


def test_maze_results_land_under_their_own_method_and_setting(monkeypatch):
    monkeypatch.setattr(maze, "total_steps", lambda args, method, updates, seed: f"{method} {updates} {seed}")
    for curve in maze.measure(maze.Args(updates_per_step=(4, 1, 2), num_seeds=2)):
        assert curve.values.tolist() == [[f"{curve.method} {x} {seed}" for seed in (0, 1)] for x in curve.x]


@pytest.mark.parametrize(
    ("study", "flags"),
    [
        (maze, "--num-seeds 0"),
        (maze, "--updates-per-step 1 0"),
        (maze, "--updates-per-step"),
        (maze, "--learning-rate nan"),
        (four_rooms, "--seed -1"),
        (four_rooms, "--depths -1"),
        (four_rooms, "--slip 1.5"),
        (four_rooms, "--prior inf"),
        (four_rooms, "--epsilon 0"),
        (divergence, "--num-seeds -2"),
        (divergence, "--gamma 1"),
        (divergence, "--p nan"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(study, flags, tmp_path, capsys):
    with pytest.raises(SystemExit) as stop:
        run(study, tmp_path / "out", flags)
    assert stop.value.code == 2
    assert capsys.readouterr().err.startswith(f"error: {flags.split()[0]} ")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("out", ["file", "file/below"])
def test_an_out_that_is_a_file_is_refused(out, tmp_path, capsys):
    (tmp_path / "file").write_text("keep")
    with pytest.raises(SystemExit) as stop:
        run(maze, tmp_path / out, "")
    assert stop.value.code == 2
    assert "--out must be a directory" in capsys.readouterr().err
    assert (tmp_path / "file").read_text() == "keep"
