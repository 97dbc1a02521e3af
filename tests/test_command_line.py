"""Bad input, the files of a run, and playing a saved model."""

import json
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import fnc_atari
import fnc_dmc
from helpers import contents, differing, logged, run_main

COMMON = "--total-timesteps 40 --learning-starts 30 --batch-size 4 --log-interval 5 --eval-episodes 2"
COMMON += " --no-compile --device cpu --precision fp32"
BRIEF = {
    fnc_atari: f"{COMMON} --env-id Qbert --impala-channels 4 8 8 --hidden-size 32 --max-episode-steps 18"
    " --eval-epsilon 0.5",
    fnc_dmc: f"{COMMON} --env-id reacher_easy --channels 4 8 8 8 --hidden-size 32 --action-repeat 125",
}
BAD_FOR_BOTH = {
    "--dnr-beta 1.5": "--dnr-beta must be at least 0 and at most 1, not 1.5",
    "--dnr-beta nan": "--dnr-beta",
    "--learning-rate inf": "--learning-rate",
    "--learning-rate 0": "--learning-rate must be above 0",
    "--batch-size 0": "--batch-size",
    "--seed -1": "--seed",
    "--reset-interval -5": "--reset-interval",
    "--buffer-size 3": "--buffer-size must be at least",
    "--learning-starts 0": "--learning-starts must be at least",
    "--buffer-size 9000000000 --total-timesteps 9000000000": "Lower --buffer-size",
    "--device cuda": "no GPU",
    "--capture-video --eval-episodes 0": "--eval-episodes",
    "--eval-only": "--run-dir",
    "--eval-only --run-dir nowhere": "there is no nowhere/model.pt",
    "--preset dqn": "--preset",
    "--dnr-betta 0.5": "--dnr-betta",
}
BAD = [(script, *case) for script in BRIEF for case in BAD_FOR_BOTH.items()] + [
    (fnc_atari, "--env-id Brekout", "Did you mean breakout?"),
    (fnc_atari, "--env-id ALE/Seaqest-v5", "Did you mean seaquest?"),
    (fnc_atari, "--env-id space-invader", "Did you mean space_invaders?"),
    (fnc_atari, "--env-id joust", "unknown game"),  # for two players only
    (fnc_atari, "--env-id cheetah-run", "fnc_dmc.py"),
    (fnc_atari, "--env-id dm_control/dog-run-v0", "fnc_dmc.py"),
    (fnc_atari, "--env-id hopper_hop", "fnc_dmc.py"),
    (fnc_atari, "--impala-channels 4 0 4", "--impala-channels"),
    (fnc_dmc, "--env-id cheeta-run", "Did you mean cheetah-run?"),
    (fnc_dmc, "--env-id Cheetah", "Did you mean cheetah-run?"),
    (fnc_dmc, "--env-id BreakoutNoFrameskip-v4", "fnc_atari.py"),
    (fnc_dmc, "--env-id breakout", "fnc_atari.py"),
    (fnc_dmc, "--action-repeat 3", "must divide"),
]


@pytest.mark.parametrize(("script", "flags", "message"), BAD)
def test_bad_flags_are_refused_before_any_file_is_made(script, flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert run_main(script, *flags.split()) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def brief(script, folder, *flags):
    return run_main(script, *BRIEF[script].split(), "--run-dir", folder, *flags)


@pytest.fixture(scope="module", params=list(BRIEF), ids=["atari", "dmc"])
def finished(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    assert brief(request.param, folder, "--capture-video") == 0
    return request.param, folder


def test_the_files_of_a_finished_run(finished):
    script, folder = finished
    result = json.loads((folder / "result.json").read_text())
    suite, task, frames = ("atari", "qbert", 160) if script is fnc_atari else ("dmc", "reacher-easy", 5000)
    header = {
        "format": 1,
        "suite": suite,
        "task": task,
        "method": "fnc",
        "seed": 1,
        "agent_steps": 40,
        "frames": frames,
    }
    assert header.items() <= result.items()
    assert result["score"] == sum(result["eval_returns"]) / 2
    assert result["curve"] == [{"agent_steps": 40, "frames": frames, "score": result["score"]}]
    assert result["args"].keys() == vars(script.Args()).keys()
    assert "auto" not in result["args"].values()
    assert result["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert [step for step, _ in result["training"]["plasticity/dormant_ratio"]] == [35, 40]

    assert torch.load(folder / "model.pt")["format"] == 1
    assert not (folder / "checkpoint.pt").exists()
    tags = logged(folder)
    assert {"charts/episodic_return", "charts/SPS", "eval/episodic_return", "plasticity/effective_rank"} <= tags.keys()
    assert sum(tag.startswith("plasticity/dormant_ratio/") for tag in tags) == 8
    with Image.open(folder / "video.gif") as video:
        assert video.n_frames > 1


def test_a_finished_run_prints_its_result_and_changes_nothing(finished, capsys):
    script, folder = finished
    before = contents(folder)
    assert brief(script, folder, "--precision", "bf16") == 0
    assert f"mean score {json.loads(before[folder / 'result.json'][1])['score']:.1f}" in capsys.readouterr().out
    assert brief(script, folder, "--dnr-beta", "0.25", "--no-spu") == 2
    assert "(now 0.25), --spu True (now False)" in capsys.readouterr().err
    assert contents(folder) == before


def test_eval_only_plays_the_saved_model_with_the_saved_settings(finished, tmp_path, monkeypatch):
    script, folder = finished
    folder = shutil.copytree(folder, tmp_path / "moved")
    before, scores, play = contents(folder), [], script.play
    monkeypatch.setattr(script, "play", lambda *args: scores.append(play(*args)) or scores[-1])
    flags = ["--eval-only", "--run-dir", folder, "--no-compile", "--device", "cpu"]
    assert script.parse(list(map(str, flags)))[0].precision == "fp32"
    assert run_main(script, *flags, "--capture-video") == 0
    assert scores[0] == json.loads((folder / "result.json").read_text())["eval_returns"]
    assert (folder / "video-eval-only.gif").read_bytes() == (folder / "video.gif").read_bytes()
    assert run_main(script, *flags, "--eval-episodes", 3) == 0
    assert len(scores[1]) == 3
    assert run_main(script, *flags, "--hidden-size", 64) == 2
    assert run_main(fnc_dmc if script is fnc_atari else fnc_atari, *flags) == 2
    assert before.items() <= contents(folder).items()


def test_a_model_without_its_result_is_not_overwritten(finished, tmp_path):
    script, folder = finished
    shutil.copy(folder / "model.pt", tmp_path)
    assert brief(script, tmp_path) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt"]


def test_the_seed_decides_a_run_and_measuring_does_not(finished, tmp_path):
    script, folder = finished
    assert brief(script, tmp_path / "same", "--eval-interval", 33, "--log-interval", 1) == 0
    assert brief(script, tmp_path / "other", "--seed", 2, "--eval-episodes", 0) == 0
    first, same, other = (torch.load(path / "model.pt") for path in (folder, tmp_path / "same", tmp_path / "other"))
    assert not differing(first, same)
    assert differing(first, other)
    assert json.loads((tmp_path / "other/result.json").read_text())["score"] is None


def test_a_game_in_which_nothing_ever_moves_can_be_filmed(tmp_path):
    still = SimpleNamespace(render=lambda: np.zeros((4, 4, 3), np.uint8))
    player = SimpleNamespace(actions=[0] * 27_000, episode=0, env=still, start=int, step=int)
    fnc_atari.save_video(tmp_path / "video.gif", player, fps=15)
    with Image.open(tmp_path / "video.gif") as video:
        assert video.info["duration"] == pytest.approx(600_000, rel=0.01)


def test_the_default_directory_keeps_any_name_inside_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run_main(fnc_atari, *BRIEF[fnc_atari].split(), "--exp-name", "../my run") == 0
    [result] = tmp_path.glob("runs/qbert__.._my_run__1__*/result.json")
    assert json.loads(result.read_text())["method"] == "../my run"
    assert "a CPU needs days" in capsys.readouterr().out


def test_track_mirrors_the_logs_to_wandb_offline(tmp_path, monkeypatch, capsys):
    import wandb

    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": tmp_path,
        "CONFIG_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    assert brief(fnc_atari, tmp_path, "--track") == 0
    wandb.teardown()
    [record] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert all(
        word in record.read_bytes() for word in (b"dnr_beta", b"plasticity/dormant_ratio", b"eval/episodic_return")
    )

    monkeypatch.setitem(sys.modules, "wandb", None)
    assert brief(fnc_atari, tmp_path / "new", "--track") == 2
    assert "pip install wandb" in capsys.readouterr().err
