"""Sweeps on a real one-node Slurm, which these tests start on 127.0.0.1 and stop again.

Run with `pytest -m slurm`, as root, with Debian's slurmctld, slurmd and slurm-client installed.
"""

import getpass
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest
import torch
from test_sweep_local import TINY, launch, wait_for_training, wait_until

from benchmark.report.__main__ import report
from benchmark.sweep.__main__ import main
from benchmark.sweep.slurm import queue, slurm

pytestmark = pytest.mark.slurm

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=127.0.0.1 CPUs=1 RealMemory=16384
PartitionName=ordinary Nodes=ALL PriorityTier=1 Default=YES
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
NODE = ["--slurm", "gres=", "cpus-per-task=1"]


@pytest.fixture(scope="module", autouse=True)
def cluster():
    assert shutil.which("slurmctld") and shutil.which("slurmd"), "apt-get install slurmctld slurmd slurm-client"
    host = socket.gethostname().split(".")[0]
    assert socket.gethostbyname(host) == "127.0.0.1", "Slurm listens on the address of the host's name"
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
        ports = [server.getsockname()[1] for server in (one, two)]
    # Not pytest's temporary folder, whose path may be too long for Slurm's sockets.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        config = Path(folder, "slurm.conf")
        config.write_text(CONFIG.format(host=host, ports=ports, user=getpass.getuser(), folder=folder))
        patch.setenv("SLURM_CONF", str(config))
        daemons = [psutil.Popen([name, "-D"]) for name in ("slurmctld", "slurmd")]
        try:
            wait_until(lambda: "idle\n" in subprocess.getoutput("sinfo --noheader --format=%T") + "\n", seconds=60)
            assert {port.laddr.ip for daemon in daemons for port in daemon.net_connections()} == {"127.0.0.1"}
            yield
            if jobs := queue():
                slurm("scancel", *jobs)
            wait_until(lambda: not queue())
        finally:
            for daemon in daemons:
                daemon.terminate()
                daemon.wait()


def state(job):
    return slurm("squeue", "--array", "--noheader", "--format=%T", "--jobs", job).strip()


def job_of(folder):
    wait_until((folder / "slurm-job.json").exists)
    return json.loads((folder / "slurm-job.json").read_text())["id"]


def release_when_requeued(job):
    """Slurm holds a requeued job back for two minutes. Within the same second, the node would reject it."""
    wait_until(lambda: state(job) == "PENDING")
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now+3")


def training_process(folder):
    return next(process for process in psutil.process_iter(["cmdline"]) if str(folder) in process.info["cmdline"])


def saved_step(folder):
    return torch.load(folder / "checkpoint.pt")["step"]


def test_a_job_survives_preemption_and_its_time_limit(tmp_path):
    out = tmp_path / """it's "mine" $HOME"""
    good, bad = out / "pong__der__1", out / "pong__unstable__1"
    variants = ["--variants", "der", "unstable --learning-rate 1e18"]
    flags = ["--", *TINY, "--total-timesteps", "1000", "--learning-starts", "40"]
    sweep = launch("--tasks", "pong", "--seeds", "1", "--out", out, *variants, *NODE, *flags, OMP_NUM_THREADS="2")
    job = job_of(good)
    assert job.endswith("_0")  # of an array
    wait_for_training(good)
    assert training_process(good).environ()["OMP_NUM_THREADS"] == "1"

    slurm("sbatch", "--partition=urgent", "--output=/dev/null", "--wrap=true")
    release_when_requeued(job)
    first = saved_step(good)
    assert first > 0

    events = good / "events.out.tfevents.fnc"
    size = events.stat().st_size
    wait_until(lambda: events.stat().st_size > size)
    slurm("scancel", "--signal=USR2", job)  # what Slurm sends before the time limit
    release_when_requeued(job)
    second = saved_step(good)
    assert first < second < 1000

    output = sweep.communicate()[0]
    assert sweep.returncode == 1
    assert f"Failed: {bad.name}" in output and str(bad / "log.txt") in output and "NaN or infinite" in output
    assert "1 finished, 1 failed, 0 left" in output
    log = (good / "log.txt").read_text()
    assert f"Resuming at step {first}." in log and f"Resuming at step {second}." in log
    assert "Requeued job" in (out / f"slurm/{job}_0_log.out").read_text()

    report([out], tmp_path / "report")
    scores = json.loads((tmp_path / "report/scores/atari/der.json").read_text())
    assert list(scores.values()) == [[json.loads((good / "result.json").read_text())["score"]]]


def test_sigterm_reaches_the_script_where_slurm_signals_only_its_parent(tmp_path):
    sweep = launch("--tasks", "pong", "--seeds", "1", "--out", tmp_path, *NODE, "--", *TINY)
    folder = tmp_path / "pong__der__1"
    wait_for_training(folder)
    training_process(folder).parent().terminate()
    sweep.communicate(timeout=60)
    assert saved_step(folder) > 0


def test_jobs_outlive_the_terminal_and_are_followed_again_until_ctrl_c(tmp_path, capsys):
    argv = ["--tasks", "pong", "--seeds", "1", "2", "--out", str(tmp_path), *NODE, "--", *TINY]
    sweep = launch(*argv)
    jobs = {job_of(tmp_path / f"pong__der__{seed}") for seed in (1, 2)}
    wait_for_training(tmp_path / "pong__der__1")
    os.killpg(sweep.pid, signal.SIGHUP)
    sweep.communicate()

    assert main([*argv, "--no-cuda-graphs"]) == 2
    assert "is queued for" in capsys.readouterr().err

    sweep = launch(*argv)
    assert any("Submitted 0 job(s), and 2 were queued" in line for line in sweep.stdout)
    sweep.stdout.read(5)  # the progress bar is up
    assert queue() == jobs
    assert slurm("squeue", "--array", "--noheader", "--format=%j").split() == ["fnc", "fnc"]
    os.killpg(sweep.pid, signal.SIGINT)
    sweep.communicate()
    assert sweep.returncode == 130
    assert not queue()
    assert saved_step(tmp_path / "pong__der__1") > 0


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("out", [*NODE, "partition=absent"], "invalid partition"),
        ("out", [*NODE, "tiem=5"], "--tiem"),
        ("out", ["--slurm"], "gres=gpu:1"),
        ("100%a", NODE, "misread the %"),
    ],
)
def test_what_slurm_would_not_take_is_refused(tmp_path, capsys, name, options, cause):
    assert main(["--tasks", "pong", "--out", str(tmp_path / name), *options]) == 2
    assert cause in capsys.readouterr().err
    assert not any(tmp_path.iterdir())
