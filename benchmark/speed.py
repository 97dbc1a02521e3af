"""Time the real training loop of each preset and precision. Flags after -- go to the training script.

python -m benchmark.speed
python -m benchmark.speed --suite atari --presets fnc --precisions bf16 -- --dnr-layers all
python -m benchmark.speed --parts
"""

import contextlib
import importlib
import io
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import psutil
import torch
import tyro
from torch.utils.flop_counter import FlopCounterMode

WARM_UP_UPDATES = 8  # compiling, CUDA graph capture, and the heap's growth


@dataclass
class Args:
    """Time the real training loop of each preset and precision. Flags after -- go to the training script."""

    suite: Literal["atari", "dmc", "both"] = "both"
    """which script to time"""
    presets: tuple[str, ...] = ()
    """by default all of them"""
    precisions: tuple[Literal["bf16", "fp32"], ...] = ("bf16", "fp32")
    """one row for each"""
    seconds: float = 20.0
    """least time that each row is measured for"""
    parts: bool = False
    """time sampling, checkpoints and evaluation with a full buffer, instead of the loop"""


class Enough(Exception):
    pass


class Stopwatch(gym.Wrapper):
    """Notes when each agent step ends and how long the environment took, and ends training when it has enough."""

    def __init__(self, env: gym.Env, skip: int, stride: int, seconds: float) -> None:
        super().__init__(env)
        self.skip, self.stride, self.seconds = skip, stride, seconds
        self.ends: list[float] = []
        self.in_env: list[float] = []

    def step(self, action: Any) -> Any:
        start = time.perf_counter()
        outcome = self.env.step(action)
        if self.skip:
            self.skip -= 1
            return outcome
        self.ends.append(time.perf_counter())
        self.in_env.append(self.ends[-1] - start)
        if self.ends[-1] - self.ends[0] > self.seconds and (len(self.ends) - 1) % self.stride == 0:
            raise Enough
        return outcome


def seconds_per_call(function: Callable[[], object], device: str, calls: int = 20) -> float:
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        function()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def matmul_rate(device: str, precision: str) -> float:
    """FLOP/s of a large matrix product, as `@` or as a 1 x 1 convolution: in fp32, CPUs use a library for each."""
    size = 8192 if device == "cuda" else 2048
    matrix = torch.randn(size, size, device=device).to(torch.bfloat16 if precision == "bf16" else torch.float32)
    image, kernel = matrix.view(-1, 32, 32, size).movedim(3, 1), matrix[:, :, None, None]
    products = (partial(torch.mm, matrix, matrix), partial(torch.conv2d, image, kernel))
    return 2 * size**3 / min(seconds_per_call(product, device, 10) for product in products)


def action_size(env: Any) -> int:
    return int(env.action_space.n) if isinstance(env.action_space, gym.spaces.Discrete) else env.action_space.shape[0]


def build(script: Any, args: Any, size: int) -> tuple[Any, Any]:
    """An agent and an empty buffer, for `size` Atari actions or DMControl motors."""
    shape = script.replay_shape(args) + ((size,) if script.SUITE == "dmc" else ())
    return script.Agent(args, size), script.ReplayBuffer(*shape, args.device)


def flops_per_update(script: Any, args: Any, env: gym.Env) -> int:
    agent, replay = build(script, replace(args, device="meta", compile=False), action_size(env))
    with FlopCounterMode(display=False) as counter:
        agent.optimizer.step = lambda: None  # no matrix products there
        agent.update(replay, *([0] if script.SUITE == "atari" else []))
    return counter.get_total_flops()


def peak_gigabytes() -> float:
    import resource  # Unix only

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def time_loop(script: Any, args: Any, seconds: float) -> dict[str, str]:
    args.learning_starts = 300
    if script.SUITE == "atari":
        args.exploration_steps = 0  # so that the network acts at every step
    stride = int(np.ceil(1 / args.updates_per_step))
    skip = args.learning_starts + int(np.ceil(WARM_UP_UPDATES / args.updates_per_step))
    watch = Stopwatch(environment(script, args), skip, stride, seconds)
    with contextlib.suppress(Enough):
        script.train(args, lambda _: watch)
    memory = f"{peak_gigabytes():.1f}"
    if args.device == "cuda":
        memory += f" + {torch.cuda.max_memory_reserved() / 1e9:.1f} on the GPU"

    step, in_env = float(np.mean(np.diff(watch.ends))), float(np.mean(watch.in_env[1:]))
    # On a GPU the environment steps while updates run, so taking its time off would flatter the update.
    update = (step - in_env * (args.device == "cpu")) / args.updates_per_step
    flops, rate = flops_per_update(script, args, watch), matmul_rate(args.device, args.precision)
    first_step = time.time() - (time.perf_counter() - watch.ends[0])
    return {
        "start-up, s": f"{first_step - psutil.Process().create_time():.0f}",
        "step, ms": f"{step * 1e3:.1f}",
        "environment, ms": f"{in_env * 1e3:.2f}",
        "update, ms": f"{update * 1e3:.1f}",
        "GFLOP": f"{flops / 1e9:.1f}",
        "floor, ms": f"{flops / rate * 1e3:.1f}",
        "100,000 steps, h": f"{step * 100_000 / 3600:.2f}",
        "peak GB": memory,
    }


def time_parts(script: Any, args: Any) -> dict[str, str]:
    script.prepare_machine(args)
    args.eval_episodes = args.eval_episodes or 1
    env, row = environment(script, args), {}
    player = script.Player(env, seed=(args.seed, 0))
    for capacity in (1_000_000, 100_000):
        agent, replay = build(script, replace(args, buffer_size=capacity, total_timesteps=capacity), action_size(env))
        replay.count = capacity
        replay.ages += torch.arange(capacity, device=args.device)
        (replay.priorities if script.SUITE == "atari" else replay.ready).fill_(1)
        schedule = agent.schedule(0) if script.SUITE == "atari" else ()
        sample = seconds_per_call(partial(agent.fast_sample, replay, args.batch_size, *schedule), args.device, 200)
        row[f"sample of {capacity:,}, ms"] = f"{sample * 1e3:.2f}"

    def resume() -> None:
        with script.Run(args) as run:
            run.resume(agent=agent, replay=replay, player=player)

    with script.Run(args) as run:
        run.resume(agent=agent, replay=replay, player=player)
        row["save, s"] = f"{seconds_per_call(run.save, args.device, 3):.2f}"
    row["checkpoint, GB"] = f"{Path(args.run_dir, 'checkpoint.pt').stat().st_size / 1e9:.2f}"
    row["resume, s"] = f"{seconds_per_call(resume, args.device, 3):.2f}"

    calls: list[float] = []  # evaluation calls back once per step of all its games on Atari, of one on DMControl

    def each_step() -> None:
        calls.append(time.perf_counter())
        if len(calls) > 20:
            raise Enough

    start = time.perf_counter()
    with contextlib.suppress(Enough):
        script.evaluate(agent, partial(environment, script), each_step)
    row["evaluation start, s"] = f"{calls[0] - start:.1f}"
    games = args.eval_episodes if script.SUITE == "atari" else 1
    row["evaluation, ms a step"] = f"{np.median(np.diff(calls)) * 1e3 / games:.2f}"
    env.close()
    return row


def environment(script: Any, args: Any) -> gym.Env:
    return script.Atari(args) if script.SUITE == "atari" else script.DMControl(args)


def measure(suite: str, flags: list[str], options: Args) -> dict[str, str]:
    script = importlib.import_module(f"fnc_{suite}")
    with tempfile.TemporaryDirectory() as folder:
        args = script.parse([*flags, "--run-dir", folder])[0]
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            row = time_parts(script, args) if options.parts else time_loop(script, args, options.seconds)
    where = (
        f"{args.device}, {torch.get_num_threads()} threads" if args.device == "cpu" else torch.cuda.get_device_name()
    )
    return {"suite": suite, "preset": args.preset, "task": args.env_id, "precision": args.precision, "on": where} | row


def main(argv: list[str]) -> None:
    split = argv.index("--") if "--" in argv else len(argv)
    options, extra = tyro.cli(Args, args=argv[:split]), argv[split + 1 :]
    rows, known = [], set()
    for suite in ("atari", "dmc") if options.suite == "both" else (options.suite,):
        script = importlib.import_module(f"fnc_{suite}")
        known |= script.PRESETS.keys()
        for preset in (name for name in script.PRESETS if name in options.presets or not options.presets):
            rows += [
                (script, ["--preset", preset, "--precision", precision, *extra]) for precision in options.precisions
            ]
    if unknown := set(options.presets) - known:
        refuse(f"no preset {', '.join(sorted(unknown))}. There are: {', '.join(sorted(known))}")
    if not 0 < options.seconds < float("inf"):
        refuse("--seconds must be above 0 and finite")

    for i, (script, flags) in enumerate(rows):
        # Each row gets a new process, so that its start-up time and peak memory are its own.
        with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as process:
            try:
                row = process.submit(measure, script.SUITE, flags, options).result()
            except script.Refused as refusal:
                refuse(str(refusal))
        if i == 0:
            print("| " + " | ".join(row) + " |\n" + "|---" * len(row) + "|")
        print("| " + " | ".join(row.values()) + " |", flush=True)


def refuse(message: str) -> None:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


if __name__ == "__main__":
    main(sys.argv[1:])
