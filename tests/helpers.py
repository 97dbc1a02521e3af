"""Small agents, filled buffers and command lines that several test files use."""

import sys
from dataclasses import replace

import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import fnc_atari
import fnc_dmc
from benchmark.speed import build

PLAIN = {"device": "cpu", "precision": "fp32", "compile": False, "cuda_graphs": False}
SMALL = {
    fnc_atari: {"impala_channels": (4, 8, 8), "hidden_size": 32, "batch_size": 8, "spr_steps": 2},
    fnc_dmc: {"channels": (4, 8, 8, 8), "latent_size": 10, "hidden_size": 16, "batch_size": 8, "spr_steps": 2},
}
TASK = {fnc_atari: "qbert", fnc_dmc: "reacher-easy"}


def small_args(script, preset="fnc", **changes):
    return replace(script.PRESETS[preset], **PLAIN | SMALL[script] | {"env_id": TASK[script]} | changes)


def agent_and_replay(script, args, n_actions=3):
    """An agent, and a buffer of 60 random steps with one terminal."""
    agent, replay = build(script, replace(args, buffer_size=64), n_actions)
    for step in range(60):
        frame = torch.randint(256, (script.SIZE, script.SIZE), dtype=torch.uint8).numpy()
        action = (2 * torch.rand(n_actions) - 1).tolist() if script is fnc_dmc else step % n_actions
        replay.add(frame, action, float(step % 3 == 0), terminal=step == 25)
    return agent, replay


def update(agent, replay):
    return agent.update(replay, 0) if isinstance(agent, fnc_atari.Agent) else agent.update(replay)


def flatten(nested, prefix=""):
    """Copies of the tensors in nested dicts, by path."""
    if isinstance(nested, dict):
        return {k: v for name, value in nested.items() for k, v in flatten(value, f"{prefix}/{name}").items()}
    return {prefix[1:]: nested.detach().clone()} if isinstance(nested, torch.Tensor) else {}


def differing(a, b):
    a, b = flatten(a), flatten(b)
    assert a and a.keys() == b.keys()
    return [name for name in a if not torch.equal(a[name], b[name])]


def logged(folder):
    """Every (step, value) in a run's TensorBoard files, by tag, repeats included."""
    scalars = {}
    for path in sorted(folder.glob("events.out.tfevents.*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                scalars.setdefault(value.tag, []).append((event.step, value.simple_value))
    return scalars


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


def run_main(script, *flags):
    """The script's command line, in this process. Returns the exit code, or the message of a failure."""
    saved, sys.argv = sys.argv, [script.__file__, *map(str, flags)]
    try:
        script.main()
    except SystemExit as stop:
        return stop.code
    finally:
        sys.argv = saved
    return 0
