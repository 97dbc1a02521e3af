"""Sweeps on this machine: real training from launch to report, and how the machine is shared."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from benchmark.report.__main__ import report
from benchmark.sweep import local
from benchmark.sweep.__main__ import main
from benchmark.sweep.progress import Progress
from benchmark.sweep.run import Run

TINY = ["--preset", "der", "--no-compile", "--eval-episodes", "1", "--max-episode-steps", "20", "--batch-size", "4"]
SWEEP = [sys.executable, "-m", "benchmark.sweep"]


def launch(*argv, **environment):
    """A sweep in a process group of its own, as a shell would start it."""
    return subprocess.Popen(
        [*SWEEP, *map(str, argv)],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"OMP_NUM_THREADS": "1"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def wait_for_training(folder):
    """Until the run has taken some steps: its first game's return is in the events file."""
    events = folder / "events.out.tfevents.fnc"
    wait_until(lambda: events.exists() and events.stat().st_size)


def training_process(sweep):
    """On Python 3.14 the sweep has a second child, which tracks the lock of its progress bar."""
    [child] = [child for child in psutil.Process(sweep.pid).children() if "--run-dir" in child.cmdline()]
    return child


def test_from_launch_to_report_through_ctrl_c_and_a_failed_run(tmp_path, capsys):
    out = tmp_path / "it's 100% $HOME"
    good, bad = out / "pong__der__1", out / "pong__unstable__1"
    variants = ["--variants", "der", "unstable --learning-rate 1e18"]
    argv = ["--tasks", "Pong", "--seeds", "1", "--out", str(out), "--workers", "1"]
    flags = ["--", *TINY, "--total-timesteps", "300", "--learning-starts", "40"]

    sweep = launch(*argv, *variants, *flags)
    wait_for_training(good)
    child, descendants = training_process(sweep), psutil.Process(sweep.pid).children(recursive=True)
    os.killpg(sweep.pid, signal.SIGINT)
    output = sweep.communicate()[0]
    assert sweep.returncode == 130
    assert "0 finished, 0 failed, 2 left" in output and "Traceback" not in output
    assert not child.is_running()
    assert not psutil.wait_procs(descendants, timeout=60)[1]  # the lock's tracker ends just after the sweep
    assert not bad.exists()
    step = torch.load(good / "checkpoint.pt")["step"]
    assert 0 < step < 300

    sweep = launch(*argv, "--variants", *reversed(variants[1:]), *flags)
    output = sweep.communicate()[0]
    assert sweep.returncode == 1
    assert f"Failed: {bad.name} (exit code 1)\n  log: {bad / 'log.txt'}\n" in output
    assert "NaN or infinite" in output and "1 finished, 1 failed, 0 left" in output
    log = (good / "log.txt").read_text()
    assert f"Resuming at step {step}." in log
    assert Run(good, (), steps=300).logged_step() == 300

    assert main([*argv, *flags]) == 0
    assert "1 already finished" in capsys.readouterr().err
    assert (good / "log.txt").read_text() == log

    report([out], tmp_path / "report")
    scores = json.loads((tmp_path / "report/scores/atari/der.json").read_text())
    assert list(scores.values()) == [[json.loads((good / "result.json").read_text())["score"]]]


def test_sigterm_to_the_sweep_alone_saves_and_stops_its_runs(tmp_path):
    sweep = launch("--tasks", "pong", "--seeds", "1", "--out", tmp_path, "--", *TINY, "--total-timesteps", "2000")
    wait_for_training(tmp_path / "pong__der__1")
    child = training_process(sweep)
    sweep.terminate()
    sweep.communicate()
    assert sweep.returncode == 143
    assert not child.is_running()
    assert torch.load(tmp_path / "pong__der__1/checkpoint.pt")["step"] > 0


@pytest.mark.parametrize(
    ("cores", "gigabytes", "gpus", "visible", "n_runs", "workers", "expected"),
    [
        (4, 64, 0, None, 9, None, [("1", None)] * 4),
        (8, 64, 0, None, 2, None, [("4", None)] * 2),
        (8, 9, 0, None, 9, None, [("4", None)] * 2),
        (8, 1, 0, None, 9, None, [("8", None)]),
        (2, 64, 0, None, 9, 3, [("1", None)] * 3),
        (8, 64, 2, None, 9, None, [("4", "0"), ("4", "1")]),
        (8, 64, 2, "5,3", 9, 4, [("2", "5"), ("2", "3")] * 2),
    ],
)
def test_shares_of_the_machine(monkeypatch, cores, gigabytes, gpus, visible, n_runs, workers, expected):
    monkeypatch.setattr(torch, "get_num_threads", lambda: cores)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=gigabytes * 1e9))
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    shares = local.share_machine([Run(Path(), (), 1, on_gpu=gpus > 0)] * n_runs, workers)
    assert [(share["OMP_NUM_THREADS"], share.get("CUDA_VISIBLE_DEVICES")) for share in shares] == expected


def test_a_run_gets_a_share_that_no_other_is_using(tmp_path):
    # The first run ends only after the last has, so the other two must overlap with it and take turns on one GPU.
    note = 'echo "$CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS"'
    hold = 'for _ in $(seq 600); do [ -s "$0" ] && break; sleep 0.1; done; '
    scripts = {"first": hold + note, "second": note, "last": note}
    runs = [Run(tmp_path / name, ("sh", "-c", s, str(tmp_path / "last/log.txt")), 1) for name, s in scripts.items()]
    shares = [{"CUDA_VISIBLE_DEVICES": gpu, "OMP_NUM_THREADS": "3"} for gpu in "57"]
    progress = Progress(runs)
    local.run_here(runs, shares, progress)
    first, second, last = (run.log_tail() for run in runs)
    assert {first, second} == {"5 3", "7 3"} and last == second
    assert set(progress.finished) == set(runs)


def test_a_run_that_cannot_start_does_not_stop_the_rest(tmp_path):
    runs = [Run(tmp_path / name, ("true",), 1) for name in ("blocked", "fine")]
    runs[0].folder.touch()
    progress = Progress(runs)
    local.run_here(runs, [{}], progress)
    assert progress.finished == runs[1:]
    assert "File exists" in progress.failures[0]


def test_the_bar_counts_the_steps_in_the_logs(tmp_path):
    run = Run(tmp_path, (), steps=500)
    progress = Progress([run, Run(tmp_path / "waiting", (), steps=500)])
    run.log.write_text("\r 2%| | 10/500 [00:01<00:49]\r24%| | 120/500 [00:02<00:06]\revaluating: 3/100 [00:01<00:30]")
    progress.refresh()
    assert (progress.bar.n, progress.bar.total) == (120, 1000)
