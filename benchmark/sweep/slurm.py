"""Run a sweep as a Slurm job array, one job a run, and follow it until it has left the queue."""

import json
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import submitit

from benchmark.sweep.progress import Progress
from benchmark.sweep.run import THREAD_VARIABLES, Refused, Run

DEFAULTS = {"job-name": "fnc", "gres": "gpu:1", "cpus-per-task": "4", "mem": "16G", "time": "6:00:00"}
MAX_TIMEOUTS = 20  # times that a job may be requeued at its time limit
POLL_SECONDS = 5
JOB_FILE = "slurm-job.json"  # in a run's directory: the job last submitted for it


class Job:
    """What runs on the node. On pre-emption Slurm sends SIGTERM, the script saves, and Slurm requeues the job."""

    def __call__(self, run: Run) -> None:
        # Some clusters signal every process of a job, and others only this one. SIGUSR2 would kill the script.
        self.process = run.start(preexec_fn=lambda: signal.signal(signal.SIGUSR2, signal.SIG_IGN))
        signal.signal(signal.SIGTERM, self.ask_to_save)
        if code := self.process.wait():
            sys.exit(code)

    def ask_to_save(self, *_: object) -> None:
        with suppress(psutil.NoSuchProcess):
            self.process.terminate()

    def checkpoint(self, run: Run) -> submitit.helpers.DelayedSubmission:
        """submitit calls this on SIGUSR2, shortly before the time limit, and then requeues the job."""
        self.ask_to_save()
        self.process.wait()
        return submitit.helpers.DelayedSubmission(Job(), run)


def sbatch_options(typed: Sequence[str], out: Path) -> dict[str, str | bool]:
    """The defaults, changed by KEY=VALUE, KEY for a switch, and KEY= to drop one. Slurm is asked if it accepts them."""
    if not shutil.which("sbatch"):
        raise Refused("--slurm needs Slurm's sbatch, and there is none on the PATH")
    if re.search(r"[%\\\n]", str(out)):
        raise Refused(f"Slurm would misread the %, backslash or line break in {out}. Use another --out.")
    options: dict[str, str | bool] = {**DEFAULTS, "requeue": True}
    for option in typed:
        key, equals, value = option.partition("=")
        options[key.replace("_", "-")] = value if equals else True
    options = {key: value for key, value in options.items() if value}
    flags = [f"--{key}" if value is True else f"--{key}={value}" for key, value in options.items()]
    try:
        slurm("sbatch", "--test-only", "--wrap=true", *flags)
    except OSError as error:
        raise Refused(f"{error}\nThe options were {' '.join(flags)}. Change them with --slurm KEY=VALUE.") from None
    return options


def slurm(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise OSError(done.stderr.strip())
    return done.stdout


def queue() -> set[str]:
    """The user's waiting and running jobs. submitit would ask sacct, which clusters without accounting lack."""
    return set(slurm("squeue", "--me", "--all", "--array", "--noheader", "--format=%i").split())


def already_queued(runs: Sequence[Run]) -> dict[Run, str]:
    """The jobs that an earlier call left in the queue, by run."""
    queued, jobs = queue(), {}
    for run in runs:
        file = run.folder / JOB_FILE
        if file.exists() and (job := json.loads(file.read_text()))["id"] in queued:
            if job["command"] != list(run.command):
                raise Refused(f"job {job['id']} is queued for {run.folder} with other flags. Match them, or cancel it.")
            jobs[run] = job["id"]
    return jobs


def submit(runs: Sequence[Run], options: dict[str, str | bool], workers: int | None, folder: Path) -> dict[Run, str]:
    executor = submitit.SlurmExecutor(folder, max_num_timeout=MAX_TIMEOUTS)
    executor.update_parameters(
        additional_parameters={key.replace("-", "_"): value for key, value in options.items()},
        array_parallelism=workers or len(runs),
        stderr_to_stdout=True,
        # Some versions of srun do not inherit --cpus-per-task.
        setup=[f"export {name}=${{SLURM_CPUS_PER_TASK:-1}}" for name in ("SRUN_CPUS_PER_TASK", *THREAD_VARIABLES)],
    )
    for run in runs:
        run.folder.mkdir(exist_ok=True)
    try:
        jobs = {run: job.job_id for run, job in zip(runs, executor.map_array(Job(), runs), strict=True)}
    except submitit.core.utils.FailedJobError as error:
        raise OSError(str(error).strip()) from None
    for run, job in jobs.items():
        (run.folder / JOB_FILE).write_text(json.dumps({"id": job, "command": run.command}))
    return jobs


def follow(jobs: dict[Run, str], folder: Path, progress: Progress) -> None:
    """Wait for the jobs. Ctrl-C cancels them; if this process ends in any other way, they go on."""
    waiting = dict(jobs)
    try:
        while waiting:
            time.sleep(POLL_SECONDS)
            queued = queue()
            for run in [run for run, job in waiting.items() if job not in queued]:
                slurm_log = submitit.SlurmJob(folder, waiting.pop(run)).paths.stdout
                progress.end(run, None if run.finished else f"Slurm's side is in {slurm_log}")
            progress.refresh()
    except KeyboardInterrupt:
        slurm("scancel", "--quiet", *jobs.values())
        while queue() & set(jobs.values()):  # they are saving
            time.sleep(1)
        raise
