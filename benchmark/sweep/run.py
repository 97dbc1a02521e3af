"""One run of a sweep: its command, its process and its log. Slurm jobs import this, so it stays free of PyTorch."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")  # PyTorch obeys the second, where a user has set it


class Refused(Exception):
    """Bad input: the sweep exits with code 2, having launched nothing."""


@dataclass(frozen=True)
class Run:
    folder: Path
    command: tuple[str, ...]
    steps: int  # its budget, in agent steps
    on_gpu: bool = False

    @property
    def finished(self) -> bool:
        return (self.folder / "result.json").exists()

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    def start(self, **options: Any) -> psutil.Popen:
        """Start or resume training. Unlike subprocess's, psutil's process may be waited for in a signal handler."""
        self.folder.mkdir(exist_ok=True)
        with self.log.open("ab") as log:
            return psutil.Popen(self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options)

    def log_tail(self) -> str:
        if not self.log.exists():
            return ""
        with self.log.open("rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - 2000, 0))
            return log.read().decode(errors="replace").strip()

    def logged_step(self) -> int:
        """The step that the script's progress bar last showed, or 0 if the log does not end with that bar."""
        return int(["0", *re.findall(rf"(\d+)/{self.steps} \[", self.log_tail())][-1])
