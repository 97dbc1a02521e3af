"""The report, from files on disk to what it writes. All scores here are made up."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmark.published import ATARI_GAMES, SCORES
from benchmark.report import figures
from benchmark.report.__main__ import main
from benchmark.report.comparisons import compare
from benchmark.report.methods import pool
from benchmark.report.runs import load_runs
from benchmark.report.tables import escape

DORMANT = "plasticity/dormant_ratio"


@pytest.fixture(autouse=True)
def in_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def drawn(monkeypatch):
    """The figures by name. They are built but not rendered, which is the slow part."""
    kept = {}

    def save(figure, path):
        kept[path.stem] = figure
        path.parent.mkdir(exist_ok=True)
        path.touch()

    monkeypatch.setattr(figures, "save", save)
    return kept


def add_run(task="boxing", seed=1, score=12.1, method="fnc", steps=100_000, repeat=4, earlier=(), args=(), **extra):
    """Write runs/NNN/result.json. `earlier` holds (agent step, score) for evaluations before the last."""
    points = [*earlier, (steps, score)] if score is not None else []
    result = {
        "format": 1,
        "suite": "dmc" if "-" in task else "atari",
        "task": task,
        "method": method,
        "seed": seed,
        "agent_steps": steps,
        "frames": steps * repeat,
        "score": score,
        "curve": [{"agent_steps": step, "frames": step * repeat, "score": value} for step, value in points],
        "wall_seconds": 60.0,
        "args": {"env_id": task, "seed": seed, "total_timesteps": steps, "action_repeat": repeat, **dict(args)},
    }
    path = Path("runs", f"{len(list(Path().glob('runs/*'))):03}", "result.json")
    return write(path, json.dumps(result | extra))


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")
    return Path(path)


def pooled(*inputs):
    methods, _ = pool(load_runs([Path(path) for path in inputs or ["runs"]])[0])
    return {method.label: [(run.task, run.score) for run in method.all_runs] for method in methods}


def report(*inputs):
    assert main([*(inputs or ["runs"]), "--out", "out"]) == 0
    return Path("out/report.md").read_text(encoding="utf-8")


def read_csv(name):
    return list(csv.reader(Path("out", name).read_text(encoding="utf-8").splitlines()))


def means():
    return {(row[0], row[1]): float(row[3]) for row in read_csv("aggregates.csv") if row[2] == "mean"}


def refusal(capsys, *argv):
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    assert main(list(argv)) == 2
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before
    return capsys.readouterr().err


# Reading


@pytest.mark.parametrize(
    ("task", "spellings"),
    [
        ("ms_pacman", ["MsPacman", "Ms. Pac-Man", "ALE/MsPacman-v5", "MsPacmanNoFrameskip-v4", " MS PACMAN "]),
        ("qbert", ["Q*bert"]),
        ("ball_in_cup-catch", ["Ball In Cup Catch", "cup_catch", "dm_control/ball_in_cup-catch-v0"]),
    ],
)
def test_names_match_however_they_are_spelled(task, spellings):
    for spelling in spellings:
        assert pooled(write("a.json", json.dumps({spelling: [1, 2]}))) == {"a": [(task, 1), (task, 2)]}


def test_a_task_outside_the_benchmark_matches_too():
    add_run("hopper-hop", score=5)
    write("a.json", '{"Hopper Hop": 7}')
    assert pooled("a.json", "runs") == {"fnc": [("hopper-hop", 5)], "a": [("hopper-hop", 7)]}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_score_files_saved_on_windows(encoding):
    Path("a.json").write_text('{"Pong": [3]}\r\n', encoding=encoding)
    assert pooled("a.json") == {"a": [("pong", 3)]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("game,score\nPong,1", "not JSON"),
        ("[[1, 2], [3, 4]]", "does not name its games"),
        ('{"Pong": []}', "holds no score"),
        ('{"Pong": [1, NaN]}', "NaN is not a finite number"),
        ('{"Pong": [true]}', "true is not a finite number"),
        ('{"Pong": ["1,5"]}', '"1,5" is not a finite number'),
        ('{"Pong": [[1, 2]]}', "[1, 2] is not a finite number"),
        ('{"Pong": [1], "Pong": [2]}', "twice"),
        ('{"Pong": [1], "ALE/Pong-v5": [2]}', "twice"),
        ('{"seed 1": [1, 2]}', "cannot tell whether 'seed 1'"),
    ],
)
def test_a_bad_score_file_is_refused(capsys, text, cause):
    write("a.json", text)
    message = refusal(capsys, "a.json")
    assert "a.json" in message and cause in message


def test_inputs_without_a_finished_run_are_refused(capsys):
    write("started/a/checkpoint.pt", "")
    Path("empty").mkdir()
    assert "Name at least one" in refusal(capsys)
    assert "typo does not exist" in refusal(capsys, "typo")
    assert "empty holds no run" in refusal(capsys, "empty")
    assert "Unfinished, left out: started/a" in refusal(capsys, "started")


def test_damaged_unfinished_and_unscored_runs_are_named_and_left_out(capsys):
    add_run()
    damaged = [add_run(seed=2, score=float("nan")), add_run(seed=3, format=2), add_run(seed=4, curve=[{}])]
    damaged += [add_run(seed=5, training={DORMANT: [1, 2]}), write("runs/cut/result.json", '{"format": 1, "su')]
    unscored = add_run(seed=6, score=None)
    write("runs/going/checkpoint.pt", "")
    for text in (report(), capsys.readouterr().err):
        assert all(f"Damaged, left out: {path}" in text for path in damaged)
        assert "Unfinished, left out: runs/going" in text
        assert f"evaluation was skipped: {unscored}" in text
    assert means() == {("atari", "fnc"): 1.0}


# Pooling


def test_only_hyperparameters_and_budgets_split_a_method():
    add_run(seed=1, score=1, args={"dnr_beta": 1, "device": "cpu", "run_dir": "a"})
    add_run(seed=2, score=2, args={"dnr_beta": 1.0, "device": "cuda", "run_dir": "b"})
    add_run(seed=3, score=3, args={"dnr_beta": 0.25})
    add_run(seed=4, score=4, args={"dnr_beta": 1}, steps=500)
    assert pooled() == {
        "fnc (dnr_beta=1, 100,000 agent steps)": [("boxing", 1), ("boxing", 2)],
        "fnc (dnr_beta=1, 500 agent steps)": [("boxing", 4)],
        "fnc (dnr_beta=0.25, 100,000 agent steps)": [("boxing", 3)],
    }


def test_many_differences_go_into_the_table_of_methods():
    for value in (1, 2):
        add_run(args={f"setting_{index}": value for index in range(9)})
    assert list(pooled()) == ["fnc (variant 1)", "fnc (variant 2)"]
    assert "| fnc (variant 2) | Atari | run directories | 100,000 agent steps | setting_0=2, setting_1=2," in report()


def test_dmcontrol_budgets_count_in_steps_or_in_frames():
    for task, repeat in [("cartpole-swingup", 8), ("walker-walk", 2)]:
        add_run(task, score=1, repeat=repeat)
        add_run(task, score=2, repeat=repeat, steps=100_000 // repeat)
    assert pooled() == {
        "fnc (100,000 agent steps)": [("cartpole-swingup", 1), ("walker-walk", 1)],
        "fnc (100,000 frames)": [("cartpole-swingup", 2), ("walker-walk", 2)],
    }


@pytest.mark.parametrize(("task", "other_task"), [("walker-walk", "walker-walk"), ("pong", "boxing")])
def test_action_repeat_must_agree_within_a_dmcontrol_task_and_across_atari(task, other_task):
    add_run(task, seed=1, repeat=2)
    add_run(other_task, seed=2, repeat=4)
    assert list(pooled()) == ["fnc (action_repeat=2)", "fnc (action_repeat=4)"]


def test_a_seed_counts_once():
    first, second = add_run(score=12.1), add_run(score=99)
    page = report("runs", str(first.parent.resolve()))
    assert means() == {("atari", "fnc"): 1.0}
    assert page.count("Duplicate") == 1 and f"Duplicate, left out: {second}" in page


def test_score_files_pool_with_nothing():
    add_run(score=1)
    files = [write(f"{folder}/fnc.json", '{"Boxing": [2]}') for folder in "ab"]
    assert list(pooled("runs", *files)) == ["fnc", "fnc (a/fnc.json)", "fnc (b/fnc.json)"]


# Comparing


def test_methods_are_compared_on_the_games_they_share():
    write("all.json", json.dumps({game: [score] * 2 for game, score in SCORES["atari"]["FNC"].items()}))
    for task, seed, score in [("boxing", 1, 12.1), ("boxing", 2, 36.1), ("freeway", 1, 0), ("tennis", 1, 5)]:
        add_run(task, seed, score)
    page = report("runs", "all.json")
    shared = ((79.8 - 0.1) / 12 + 27.1 / 29.6) / 2
    assert means() == pytest.approx({("atari", "fnc"): 1.0, ("atari", "all"): shared})
    assert "Compared on: boxing, freeway. Left out: alien," in page
    assert "fnc has no run of alien, amidar" in page
    assert "fnc on freeway lacks seed 2" in page
    assert "No human score, left out of aggregates: fnc on tennis" in page
    assert "| fnc | 100,000 agent steps | 1 to 2 | 1.000 | 1.000 | 1.000 | 0.500 |" in page
    assert "| boxing | 24.1 ± 17.0 (2) | 79.8 ± 0.0 (2) | 12.1 | 0.1 | 9.1 | 0.2 | 9.0 | 35.7 | 45.8 |" in page
    assert ["atari", "fnc", "boxing", "2", "24.1", str(np.std([12.1, 36.1], ddof=1))] in read_csv("scores.csv")

    on_shared, on_whole = page.split("Aggregates on the whole benchmark (26 tasks)")
    assert f"| *FNC (published)* | - | - | - | {shared:.3f} | {shared:.3f} | - |" in on_shared
    assert "| *FNC (published)* | - | - | 1.073 | 0.894 | 2.401 | 0.367 |" in on_whole
    assert "2.401 [2.401, 2.401]" in on_whole and "| fnc | 100,000" not in on_whole


def test_methods_with_no_game_in_common_get_no_aggregates():
    write("a.json", '{"Pong": [1], "Tennis": [1]}')
    write("b.json", '{"Alien": [1, 2], "tennis": [1]}')
    page = report("a.json", "b.json")
    assert "no task in common" in page and "b on Tennis has 1 where other tasks have up to 2" in page
    assert read_csv("aggregates.csv") == [["suite", "method", "metric", "value", "low", "high"]]


def test_dmcontrol_is_reported_at_100k_frames_and_at_the_end():
    add_run("cheetah-run", score=800, earlier=[(25_000, 300), (50_000, 500)])
    add_run("cheetah-run", score=50, method="short", steps=1000)
    write("other.json", '{"cheetah_run": [600]}')
    page = report("runs", "other.json")
    final = {("dmc", "fnc"): 800, ("dmc", "short"): 50, ("dmc", "other"): 600}
    assert means() == {("dmc_100k_frames", "fnc"): 300, **final}
    assert ["dmc", "fnc", "optimality_gap", "200.0", "", ""] in read_csv("aggregates.csv")
    assert "No score at 100,000 frames: short" in page and "No score at 100,000 frames: other" in page


def test_exported_scores_read_back_to_the_same_aggregates():
    for index, game in enumerate(ATARI_GAMES[3:6] * 2):
        add_run(game, seed=index // 3, score=index * 100)
    report()
    before = read_csv("aggregates.csv")
    exported = Path("out/scores/atari/fnc.json").rename("fnc.json")
    assert json.loads(exported.read_text()) == {"Asterix": [0, 300], "BankHeist": [100, 400], "BattleZone": [200, 500]}
    report("fnc.json")
    assert read_csv("aggregates.csv") == before


# Figures


def test_figures_show_the_runs(drawn):
    for seed, (early, final) in enumerate([(0.1, 12.1), (12.1, 36.1)]):
        training = {
            DORMANT: [[0, seed], [500, None], [1000, 0.5]],
            "charts/episodic_return": [[1, 2], [9, 4], [3000, 7]],
        }
        earlier = [(50_000, early), (60_000 + seed, 0)]
        add_run(seed=seed, score=final, earlier=earlier, training=training, wall_seconds=3600 * (1 + seed))
    add_run(method="old", score=0.1)
    page = report()

    def line(name, index=0):
        return drawn[f"atari_{name}"].axes[0].lines[index].get_xydata()

    assert line("dormant_ratio").tolist() == [[0, 0.5], [1000, 0.5]]
    assert line("training_return").tolist() == [[2500, 3], [5000, 7]]
    assert line("learning_curve") == pytest.approx(np.array([[50_000, 0.5], [100_000, 2]]))
    assert line("wall_time") == pytest.approx(np.array([[1.5, 2]]))
    assert line("aggregates") == pytest.approx(np.array([[2, 0]]))
    assert line("improvement", 1).tolist() == [[1, 0]]
    assert np.interp([0.5, 2], *line("profiles").T).tolist() == [1, 0.5]
    assert "| fnc | old | 1.00 |" in page
    assert "No curves for 1 of the 1 runs of old." in page and "Effective rank: no curves." in page


def test_seeds_are_averaged_only_where_all_have_data():
    steps, values = figures.across_seeds([np.array([[0, 0], [4, 4]]), np.array([[2, 6], [6, 10]])])
    assert steps.tolist() == [2, 4]
    assert values.tolist() == [[4, 2, 6], [6, 4, 8]]


def test_every_method_has_its_own_look():
    for index in range(28):
        add_run(method=f"m{index}")
    (comparison,), _ = compare(pool(load_runs([Path("runs")])[0])[0])
    assert len({tuple(look.values()) for look in figures.styles(comparison.scores).values()}) == 28


# Output


def test_markdown_keeps_text_as_text():
    assert escape("a|b <i> $x$ *c* _d_ e_f\n[g]") == r"a\|b &#60;i&#62; &#36;x&#36; \*c\* \_d\_ e_f \[g\]"


def test_the_command_renders_a_report_on_awkward_names():
    names = ["_a|b $\\nope{$", "../x", "..:x", "é" * 200]
    for name in names:
        add_run(method=name)
    command = [sys.executable, "-m", "benchmark.report", Path("runs").resolve(), "--out", Path("out").resolve()]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    assert [method for _, method in means()] == names
    assert len(list(Path("out/scores/atari").iterdir())) == len(names)
    assert r"| \_a\|b &#36;\\nope{&#36; | Atari |" in Path("out/report.md").read_text(encoding="utf-8")
    assert Path("out/figures/atari_profiles.png").read_bytes().startswith(b"\x89PNG")
    assert Path("out/figures/atari_profiles.pdf").read_bytes().startswith(b"%PDF")


def test_a_new_report_replaces_the_old_one_and_nothing_else():
    add_run()
    report()
    mine = write("out/figures/mine.png", "mine")
    write("a.json", '{"walker-walk": [1]}')
    report("a.json")
    assert not [path for path in Path("out").rglob("*") if path.is_file() and "atari" in str(path.relative_to("out"))]
    assert mine.read_text() == "mine"


def test_the_users_files_are_never_overwritten(capsys):
    add_run()
    report()
    write("notes/report.md", "mine")
    assert "notes/report.md is not from an earlier report" in refusal(capsys, "runs", "--out", "notes")
    assert "is a file" in refusal(capsys, "runs", "--out", "notes/report.md")
    assert "would be replaced" in refusal(capsys, "out/scores/atari/fnc.json", "--out", "out")
