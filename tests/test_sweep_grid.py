"""Which runs a sweep's command line stands for, and which command lines it refuses. Nothing is launched."""

import json
import shlex
from collections import Counter
from dataclasses import replace

import pytest
import torch

import fnc_atari
import fnc_dmc
from benchmark.recipes import RECIPES
from benchmark.sweep.__main__ import main


@pytest.fixture
def out(tmp_path):
    return tmp_path / "it's 100% $HOME"


@pytest.fixture
def dry_run(out, capsys):
    def commands(line):
        assert main(["--out", str(out), "--dry-run", *shlex.split(line)]) == 0
        return [shlex.split(command) for command in capsys.readouterr().out.splitlines()]

    return commands


@pytest.fixture
def settings(dry_run):
    """What the scripts make of each command that a dry run prints."""
    scripts = {script.__file__: script for script in (fnc_atari, fnc_dmc)}
    return lambda line: [scripts[script].parse(argv)[0] for _, script, *argv in dry_run(line)]


@pytest.fixture
def refusal(out, capsys):
    def message(line):
        before = sorted(out.parent.rglob("*"))
        try:
            code = main(["--out", str(out), *shlex.split(line)])
        except SystemExit as stop:
            code = stop.code
        assert code == 2
        assert sorted(out.parent.rglob("*")) == before
        return capsys.readouterr().err

    return message


@pytest.fixture(autouse=True)
def no_training(monkeypatch):
    monkeypatch.setattr("benchmark.sweep.local.run_here", lambda *_: pytest.fail("the sweep was launched"))


def save(out, file, **changes):
    args = fnc_atari.resolve(replace(fnc_atari.DER, env_id="pong", **changes))
    saved = {"format": 1, "args": fnc_atari.settings(args), "step": 0, "eval_returns": []}
    path = out / "pong__der__1" / file
    path.parent.mkdir(parents=True)
    if file == "result.json":
        path.write_text(json.dumps(saved))
    else:
        torch.save(saved, path)
    return path


def test_a_grid_holds_each_run_once_seed_by_seed(settings, out):
    runs = settings("--tasks Pong ALE/Pong-v5 'Bank Heist' pong --seeds 2 1 2 --variants der der -- --batch-size 8")
    assert [(run.env_id, run.seed) for run in runs] == [("pong", 2), ("bank_heist", 2), ("pong", 1), ("bank_heist", 1)]
    assert {(run.preset, run.batch_size) for run in runs} == {("der", 8)}
    assert runs[0].run_dir == str(out / "pong__der__2")
    assert not out.exists()


@pytest.mark.parametrize(("suite", "tasks"), [("atari", 26), ("dmc", 6)])
def test_the_default_is_the_whole_benchmark(dry_run, suite, tasks):
    commands = dry_run(f"--suite {suite}")
    assert Counter(command[-1][-6:] for command in commands) == {f"fnc__{seed}": tasks for seed in range(1, 6)}


def test_variants_are_presets_or_names_with_flags(settings, out):
    runs = settings("""--tasks pong --seeds 1 --variants spr 'der --n-step 5' "'β/2; 50%' --dnr-beta 0.25" """)
    assert [(run.exp_name, run.preset, run.n_step, run.dnr_beta) for run in runs] == [
        ("spr", "spr", 10, 0.5),
        ("der", "der", 5, 0.5),
        ("β/2; 50%", "fnc", 3, 0.25),
    ]
    assert runs[2].run_dir == str(out / "pong__β_2__50___1")


def test_a_budget_in_frames_follows_each_action_repeat(settings):
    line = "--suite dmc --tasks cartpole-swingup cheetah_run walker-walk --seeds 1 --frames 100000"
    assert [run.total_timesteps for run in settings(line)] == [12_500, 25_000, 50_000]
    assert [run.total_timesteps for run in settings(line + " -- --action-repeat 4")] == [25_000] * 3


def test_a_login_node_needs_no_gpu(dry_run):
    [command] = dry_run("--tasks pong --seeds 1 --slurm -- --device cuda --cuda-graphs")
    assert command[2:-4] == ["--env-id", "pong", "--device", "cuda", "--cuda-graphs"]


def test_recipes_have_the_size_of_their_experiments(dry_run):
    assert {name: len(dry_run(f"--recipe {name}")) for name in RECIPES} == {
        "fnc-table1": 26 * 5,
        "fnc-table1-baselines": 26 * 5 * 4,
        "fnc-table2": 6 * 5,
        "fnc-table3": 4 * 3 * 7,
        "fnc-figure7": 26 * 5 * 4,
        "der-table1": 26 * 5,
        "der-figure5": 26 * 5 * 5,
        "cpu-der": 26,
        "cpu-dnr": 4,
        "cpu-dnr-short": 2,
        "cpu-dmc": 2,
    }


@pytest.mark.parametrize(
    ("recipe", "names", "values"),
    [
        (
            "fnc-table3",
            "dnr_beta dormant_threshold",
            {(0, 0), (0.25, 0), (0.5, 0), (0.75, 0), (1, 0), (0.5, 0.1), (0.5, 0.2)},
        ),
        ("fnc-figure7", "dnr spu", {(True, True), (True, False), (False, True), (False, False)}),
        (
            "der-figure5",
            "n_step updates_per_step batch_size",
            {(20, 1, 32), (10, 1, 32), (5, 1, 32), (20, 0.25, 32), (20, 0.25, 128)},
        ),
        ("cpu-dnr", "preset dnr", {("fnc-small", True), ("fnc-small", False)}),
    ],
)
def test_recipes_vary_what_the_papers_vary(settings, recipe, names, values):
    runs = settings(f"--recipe {recipe} --tasks pong --seeds 1")
    assert {tuple(getattr(run, name) for name in names.split()) for run in runs} == values


def test_a_recipe_can_be_cut_down_and_changed(settings):
    runs = settings("--recipe cpu-dnr --variants fnc-small-no-dnr --seeds 7 -- --preset fnc")
    assert [(run.env_id, run.seed, run.preset, run.dnr) for run in runs] == [
        ("boxing", 7, "fnc", False),
        ("breakout", 7, "fnc", False),
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--tasks pong brekout", "Did you mean breakout?"),
        ("--tasks cheetah-run", "--suite dmc"),
        ("--tasks", "--tasks needs at least one"),
        ("--tasks pong --seeds 1 -1", "at least 0"),
        ("--workers 0", "--workers must be at least 1"),
        ("--recipe table1", "fnc-table1"),
        ("--recipe fnc-table2 --suite atari", "is for --suite dmc"),
        ("--frames 100000", "--frames is for --suite dmc"),
        ("--suite dmc --frames 100004", "multiple of 8"),
        ("--recipe cpu-dmc -- --total-timesteps 5000", "--frames sets"),
        ("--preset der", "go after --"),
        ("-- --dnr-betta 1", "--dnr-betta"),
        ("-- --dnr-beta 2", "--dnr-beta must be"),
        ("-- --seed=3", "use --seeds"),
        ("-- --env_id pong", "use --tasks"),
        ("--variants 'a --run-dir b'", "use --out"),
        ("--variants der spr -- --exp-name mine", "each variant has its name"),
        ("--variants no-dnr", "NAME FLAGS"),
        ("--variants 'beta=--dnr-beta 0.2'", "NAME FLAGS"),
        ('--variants "it\'s --no-dnr"', "No closing quotation"),
        ("--variants 'a --no-dnr' 'a --no-spu'", "its own name"),
        ("--variants fnc 'a --no-dnr' -- --preset fnc-small", "has its own --preset fnc"),
    ],
)
def test_bad_input_is_refused_with_its_cause(refusal, line, cause):
    assert cause in refusal(line)


def test_a_file_cannot_be_the_output_directory(refusal, out):
    out.touch()
    assert "as --out" in refusal("--tasks pong")


def test_slurm_must_be_installed(refusal, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "sbatch" in refusal("--tasks pong --slurm")


@pytest.mark.parametrize(("file", "left"), [("result.json", ["2"]), ("checkpoint.pt", ["1", "2"])])
def test_only_finished_runs_are_skipped(dry_run, out, file, left):
    save(out, file, compile=False, log_interval=7)  # these say how a run is carried out, not what it is
    assert [command[-3] for command in dry_run("--tasks pong --seeds 1 2 -- --preset der")] == left


@pytest.mark.parametrize("file", ["result.json", "checkpoint.pt"])
def test_a_run_with_other_hyperparameters_is_not_taken_for_this_one(refusal, out, file):
    save(out, file, n_step=5)
    message = refusal("--tasks pong --seeds 1 2 -- --preset der")
    assert "pong__der__1 holds a run with --n-step 5 (now 20)" in message
    assert "another --out" in message


def test_a_damaged_result_is_named(refusal, out):
    path = save(out, "result.json")
    path.write_text("{")
    assert f"{path} is damaged" in refusal("--tasks pong -- --preset der")
