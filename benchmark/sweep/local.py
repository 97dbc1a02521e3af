"""Run a sweep on this machine, a few runs at a time, each with its share of the cores and GPUs."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from queue import SimpleQueue

import psutil
import torch

from benchmark.sweep.progress import Progress
from benchmark.sweep.run import THREAD_VARIABLES, Run

BYTES_PER_RUN = 4e9  # an allowance for replay, the networks and PyTorch itself


def share_machine(runs: Sequence[Run], workers: int | None) -> list[dict[str, str]]:
    """The environment variables of each worker. With more threads than cores, PyTorch is many times slower."""
    cores = torch.get_num_threads()  # follows taskset and OMP_NUM_THREADS
    n_gpus = torch.cuda.device_count() if any(run.on_gpu for run in runs) else 0
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(n_gpus)))).split(",")[:n_gpus]
    fit_in_memory = max(int(psutil.virtual_memory().available / BYTES_PER_RUN), 1)
    workers = min(workers or min(n_gpus or cores, fit_in_memory), len(runs))
    share = dict.fromkeys(THREAD_VARIABLES, str(max(cores // workers, 1)))
    return [share | ({"CUDA_VISIBLE_DEVICES": gpus[i % n_gpus]} if gpus else {}) for i in range(workers)]


def run_here(runs: Sequence[Run], shares: Sequence[dict[str, str]], progress: Progress) -> None:
    """However this returns, every process that it started has saved its run and gone."""
    free: SimpleQueue[dict[str, str]] = SimpleQueue()
    for share in shares:
        free.put(share)
    stop = threading.Event()

    def work(run: Run) -> str | None:
        share = free.get()
        try:
            return train(run, share, stop)
        finally:
            free.put(share)

    pool = ThreadPoolExecutor(len(shares))
    try:
        futures = {pool.submit(work, run): run for run in runs}
        while futures:
            for future in wait(futures, timeout=1).done:
                progress.end(futures.pop(future), future.result())
            progress.refresh()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        stop.set()
        pool.shutdown()


def train(run: Run, share: dict[str, str], stop: threading.Event) -> str | None:
    """Train until the run ends or `stop` is set. Returns what went wrong, if anything."""
    try:
        process = run.start(env=os.environ | share)
    except OSError as error:
        return str(error)
    while (code := process.poll()) is None:
        if stop.wait(0.1):
            process.terminate()
            process.wait()
    return f"exit code {code}" if code else None
