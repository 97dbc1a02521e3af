"""Real processes, on Q*bert and reacher, are stopped in every way and must end as if they never had been."""

import json
import os
import pickle
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import fnc_atari
import fnc_dmc
from helpers import contents, differing, logged, run_main

COMMON = "--total-timesteps 90 --learning-starts 20 --reset-interval 30 --checkpoint-interval 25 --buffer-size 50"
COMMON += " --batch-size 4 --hidden-size 32 --log-interval 3 --eval-episodes 2 --eval-interval 50 --device cpu"
FLAGS = {
    fnc_atari: f"{COMMON} --env-id qbert --sticky-actions --encoder small --noisy-std 0.1 --spr-steps 2"
    " --max-episode-steps 40 --exploration-steps 20 --anneal-updates 10 --updates-per-step 0.5",
    fnc_dmc: f"{COMMON} --env-id reacher-easy --channels 4 8 8 8 --action-repeat 125",
}
# Runs the real command line, and has the process signal itself on the n-th call of one function.
SABOTEUR = """
import os, pkgutil, resource, signal, sys
script, (target, count, action) = sys.argv[1], sys.argv[2].split()
module = __import__(script)
owner, name = target.rsplit(".", 1)
owner = pkgutil.resolve_name(owner.replace("script", script))
function, calls = getattr(owner, name), []
def sabotaged(*args, **kwargs):
    calls.append(1)
    if len(calls) == int(count) and action == "FULL":
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    elif len(calls) == int(count):
        os.kill(os.getpid(), getattr(signal, action))
    return function(*args, **kwargs)
setattr(owner, name, sabotaged)
sys.argv = [module.__file__, *sys.argv[3:]]
module.main()
"""


def launch(script, sabotage, *flags, cwd=None):
    command = [sys.executable, "-c", SABOTEUR, script.__name__, sabotage, *FLAGS[script].split(), *map(str, flags)]
    environment = os.environ | {"PYTHONPATH": str(Path(script.__file__).parent)}
    return subprocess.Popen(
        command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def sabotaged(script, sabotage, *flags, cwd=None):
    process = launch(script, sabotage, *flags, cwd=cwd)
    output = process.communicate()[0]
    assert "Traceback" not in output, output
    return process.returncode, output


def eagerly(script, folder, *flags):
    return run_main(script, *FLAGS[script].split(), "--no-compile", "--run-dir", folder, *flags)


def saved_step(folder):
    return torch.load(folder / "checkpoint.pt")["step"]


def assert_same_run(a, b):
    assert not differing(torch.load(a / "model.pt"), torch.load(b / "model.pt"))
    results = [json.loads((folder / "result.json").read_text()) for folder in (a, b)]
    for key in ("eval_returns", "curve", "training"):
        assert results[0][key] == results[1][key]
    logs = logged(a), logged(b)
    assert [step for step, _ in logs[0].pop("charts/SPS")] == [step for step, _ in logs[1].pop("charts/SPS")]
    assert logs[0] == logs[1]
    assert all(len(dict(points)) == len(points) for points in logs[1].values())
    assert sorted(path.name for path in a.iterdir()) == sorted(path.name for path in b.iterdir())
    assert not (b / "checkpoint.pt").exists()


@pytest.fixture(scope="module", params=list(FLAGS), ids=["atari", "dmc"])
def script(request):
    return request.param


@pytest.mark.parametrize(
    ("script", "mode"),
    [
        (fnc_atari, "--no-compile"),
        pytest.param(fnc_atari, "--compile", marks=pytest.mark.slow),
        pytest.param(fnc_dmc, "--no-compile", marks=pytest.mark.slow),
        pytest.param(fnc_dmc, "--compile", marks=pytest.mark.slow),
    ],
)
def test_a_run_that_is_stopped_again_and_again_ends_bit_identical(script, mode, tmp_path):
    assert sabotaged(script, "script.train 0 NONE", mode, "--run-dir", tmp_path / "unbroken")[0] == 0
    assert json.loads((tmp_path / "unbroken/result.json").read_text())["args"]["compile"] == (mode == "--compile")

    code, output = sabotaged(script, "script.Player.step 26 SIGTERM", mode, cwd=tmp_path)  # mid-episode
    [folder] = (tmp_path / "runs").iterdir()
    assert (code, saved_step(folder)) == (143, 26)
    resume = shlex.split(output.splitlines()[-1])

    def killed(sabotage):
        return sabotaged(script, sabotage, mode, "--run-dir", folder)[0] == -signal.SIGKILL

    assert killed("os.fsync 2 SIGKILL")  # in the save at step 75, after two resets and an evaluation
    assert saved_step(folder) == 50
    assert killed("script.Run.finish 1 SIGKILL")  # at the end of the final evaluation
    assert saved_step(folder) == 90
    assert subprocess.run(resume, cwd=tmp_path, capture_output=True).returncode == 0
    assert_same_run(tmp_path / "unbroken", folder)


@pytest.fixture(scope="module")
def unbroken(script, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert sabotaged(script, "script.train 0 NONE", "--no-compile", "--run-dir", folder)[0] == 0
    return folder


@pytest.fixture(scope="module")
def interrupted(script, tmp_path_factory):
    """Ctrl-C in the middle of the evaluation at step 50."""
    folder = tmp_path_factory.mktemp("interrupted")
    code, output = sabotaged(script, "script.Player.step 55 SIGINT", "--no-compile", "--run-dir", folder)
    assert (code, saved_step(folder)) == (130, 50)
    assert shlex.split(output.splitlines()[-1])[-2:] == ["--run-dir", str(folder)]
    return folder


@pytest.fixture
def folder(interrupted, tmp_path):
    return shutil.copytree(interrupted, tmp_path / "run")


def test_a_full_disk_and_a_kill_between_the_last_two_files_lose_nothing(script, unbroken, folder):
    checkpoint = (folder / "checkpoint.pt").read_bytes()
    code, output = sabotaged(script, "script.Run.save 1 FULL", "--no-compile", "--run-dir", folder)
    assert code == 1
    assert "cannot write" in output
    assert "File too large" in output
    assert (folder / "checkpoint.pt").read_bytes() == checkpoint

    sabotaged(script, "os.fsync 4 SIGKILL", "--no-compile", "--run-dir", folder)
    assert [(folder / name).exists() for name in ("checkpoint.pt", "model.pt", "result.json")] == [True, True, False]
    assert sabotaged(script, "script.train 0 NONE", "--no-compile", "--run-dir", folder)[0] == 0
    assert_same_run(unbroken, folder)


def test_ctrl_c_saves_even_when_it_also_closes_the_output(script, tmp_path):
    process = launch(script, "script.Player.step 20 SIGSTOP", "--no-compile", "--run-dir", tmp_path)
    os.waitpid(process.pid, os.WUNTRACED)
    process.stdout.close()  # as `tee` does
    time.sleep(1.1)  # so that the progress bar has something to print
    process.send_signal(signal.SIGINT)
    process.send_signal(signal.SIGCONT)
    assert process.wait() != 0
    assert saved_step(tmp_path) == 20


def test_a_directory_in_use_is_refused(script, folder, capsys):
    other = launch(script, "script.prepare_machine 1 SIGSTOP", "--run-dir", folder)
    try:
        os.waitpid(other.pid, os.WUNTRACED)
        before = contents(folder)
        assert eagerly(script, folder) == 2
        assert "another process is using" in capsys.readouterr().err
        assert contents(folder) == before
    finally:
        other.kill()
        other.communicate()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[data.index(torch.load(path)["rng"]["cpu"].numpy().tobytes()) + 100] ^= 1
    path.write_bytes(data)


SPOILED = {
    "truncated": (lambda path: path.write_bytes(path.read_bytes()[:-1000]), "damaged"),
    "empty": (lambda path: path.write_bytes(b""), "damaged"),
    "one bit": (flip_a_bit, "damaged"),
    "foreign": (lambda path: torch.save({"weights": torch.ones(3)}, path), "damaged"),
    "code": (lambda path: torch.save(torch.load(path) | {"x": Trap(path.with_name("trap"))}, path), "damaged"),
    "pickle": (lambda path: path.write_bytes(pickle.dumps(Trap(path.with_name("trap")))), "damaged"),
    "newer": (lambda path: torch.save(torch.load(path) | {"format": 2}, path), "newer"),
}


@pytest.mark.parametrize(("spoil", "message"), SPOILED.values(), ids=SPOILED)
def test_a_bad_checkpoint_is_refused_and_runs_no_code(script, folder, spoil, message, capsys):
    spoil(folder / "checkpoint.pt")
    before = contents(folder)
    assert eagerly(script, folder) == 2
    assert message in capsys.readouterr().err
    assert contents(folder) == before
    assert not (folder / "trap").exists()


def test_other_hyperparameters_are_named(script, folder, capsys):
    before = contents(folder)
    assert eagerly(script, folder, "--seed", 2, "--tau", 0.5) == 2
    assert "--seed 1 (now 2), --tau 0.005 (now 0.5)" in capsys.readouterr().err
    assert contents(folder) == before


def test_a_checkpoint_whose_tensors_were_on_a_gpu_opens_on_a_cpu(script, folder, monkeypatch):
    saved = torch.load(folder / "checkpoint.pt")
    saved["rng"]["cuda"] = torch.zeros(16, dtype=torch.uint8)
    saved["args"] |= {"device": "cuda", "cuda_graphs": True}
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
        torch.save(saved, folder / "checkpoint.pt")
    assert b"cuda:0" in (folder / "checkpoint.pt").read_bytes()
    assert eagerly(script, folder) == 0


def test_a_nan_loss_stops_the_run_and_the_last_good_checkpoint_stays(script, tmp_path):
    flags = ["--no-compile", "--run-dir", tmp_path, "--learning-rate", 1e18, "--checkpoint-interval", 1]
    code, output = sabotaged(script, "script.train 0 NONE", *flags)
    assert code == 1
    assert "became NaN or infinite" in output
    saved = torch.load(tmp_path / "checkpoint.pt")
    assert 20 <= saved["step"] < 30
    assert all(weight.isfinite().all() for weight in saved["agent"]["tensors"]["target"].values())
    assert not (tmp_path / "result.json").exists()
