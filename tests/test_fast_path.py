"""bf16, torch.compile and CUDA graphs change the speed and not the answer."""

import copy
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fnc_atari
import fnc_dmc
from benchmark.speed import action_size, build, environment
from helpers import agent_and_replay, differing, flatten, small_args, update

SCRIPTS = [fnc_atari, fnc_dmc]


def real_replay(script, args):
    env = environment(script, args)
    env.action_space.seed(0)
    player, size = script.Player(env, seed=(1, 0)), action_size(env)
    _, replay = build(script, args, size)
    for _ in range(args.total_timesteps):
        frame, action = player.state[-1], env.action_space.sample().tolist()
        replay.add(frame, action, *player.step(action))
    env.close()
    return replay, size


SLOW_IF_EMULATED = () if torch.cpu._is_avx512_bf16_supported() else pytest.mark.slow


@pytest.mark.parametrize(("script", "steps"), [pytest.param(fnc_atari, 120, marks=SLOW_IF_EMULATED), (fnc_dmc, 60)])
def test_the_bf16_gradient_agrees_with_fp32_at_full_size_on_real_frames(script, steps, device):
    args = script.resolve(script.Args(total_timesteps=steps, batch_size=8, dnr=False, compile=False, device=device))
    if device == "cuda":  # torch 2.11 may compile the draws of shift and brightness in either order, so keep one
        args.intensity_noise = 0.0
    replay, size = real_replay(script, args)
    gradients = []
    for precision in ("fp32", "bf16"):
        torch.compiler.reset()
        torch.manual_seed(0)
        agent = script.Agent(replace(args, precision=precision, compile=(device, precision) == ("cuda", "bf16")), size)
        gradients.append([])
        parameters = list(agent.optimizer.state)
        agent.optimizer.step = lambda p=parameters: gradients[-1].append(
            torch.cat([x.grad.flatten() for x in p if x.grad is not None]).double()
        )
        update(agent, replay)
    for exact, fast in zip(*gradients, strict=True):  # on DMControl, the critic's and then the actor's
        assert not torch.equal(exact, fast)
        assert torch.cosine_similarity(exact, fast, dim=0) >= 0.99


def act(agent):
    if isinstance(agent, fnc_atari.Agent):
        return agent.act(np.full((1, 4, 84, 84), 128, np.uint8), epsilon=0.0)
    return agent.act(np.full((3, 64, 64), 128, np.uint8), explore=True)


def across_a_reset_and_a_resume(script, args):
    """Losses, actions and final weights over 18 updates, in which n anneals."""
    torch.manual_seed(0)
    agent, replay = agent_and_replay(script, args)
    losses, actions = [], []
    for step in range(18):
        if step == 6:
            agent.reset()
        if step == 9:
            saved = copy.deepcopy((agent.state_dict(), replay.state_dict()))
        if step == 12:
            agent.load_state_dict(saved[0])
            replay.load_state_dict(saved[1])
        with torch.compiler.set_stance("fail_on_recompile" if step and args.compile else "default"):
            actions.append(act(agent))
            update(agent, replay)
        losses.append([value.item() for value in agent.losses.values()])
    return torch.tensor(losses), torch.tensor(actions), flatten(agent.networks())


ATARI = {"encoder": "small", "anneal_updates": 5, "dnr_layers": "all", "target_network_frequency": 2}


@pytest.fixture
def deterministic():
    """A GPU may add up a gradient in any order, and after 18 updates even two eager runs can differ widely."""
    torch.use_deterministic_algorithms(torch.cuda.is_available())
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize(("script", "changes"), [(fnc_atari, ATARI), (fnc_dmc, {})], ids=["atari", "dmc"])
def test_compiled_and_captured_agree_with_eager_and_never_recompile(script, changes, device):
    args = small_args(script, device=device, **changes)
    eager = across_a_reset_and_a_resume(script, args)
    for cuda_graphs in (False, True) if device == "cuda" else (False,):
        torch.compiler.reset()
        fast = across_a_reset_and_a_resume(script, replace(args, compile=True, cuda_graphs=cuda_graphs))
        torch.testing.assert_close(fast, eager, rtol=1e-3, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize(("script", "preset"), [(s, name) for s in SCRIPTS for name in s.PRESETS])
def test_every_preset_is_captured_by_default_and_agrees_with_eager_without_a_compiler(script, preset, monkeypatch):
    args = small_args(script, preset, device="cuda")
    eager = across_a_reset_and_a_resume(script, args)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    fast = across_a_reset_and_a_resume(script, replace(args, cuda_graphs=script.PRESETS[preset].cuda_graphs))
    assert len(replays) == 2 * (18 - 3)  # acting and updating, from the fourth call on
    torch.testing.assert_close(fast, eager, rtol=0, atol=0)


@pytest.mark.parametrize(("script", "preset", "distinct"), [(fnc_atari, "der", 3), (fnc_dmc, "fnc", 40)])
def test_a_compiled_or_captured_policy_draws_new_noise_on_every_call(script, preset, distinct, device):
    torch.compiler.reset()
    args = small_args(script, preset, device=device, compile=True, cuda_graphs=device == "cuda")
    agent = script.Agent(replace(args, noisy_std=5.0) if script is fnc_atari else args, 3)
    actions = [tuple(act(agent)) for _ in range(45)]
    assert len(set(actions[5:])) == distinct  # capture begins at the fourth call


@pytest.mark.gpu
@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_the_default_agent_trains_on_a_gpu_through_a_reset_an_evaluation_and_a_resume(script, cuda_graphs, tmp_path):
    schedule = {"total_timesteps": 120, "learning_starts": 40, "reset_interval": 60, "log_interval": 10}
    limits = {"max_episode_steps": 50} if script is fnc_atari else {"action_repeat": 20}
    args = script.Args(device="cuda", cuda_graphs=cuda_graphs, run_dir=str(tmp_path), **schedule, **limits)
    args = replace(args, eval_episodes=2, eval_interval=50, checkpoint_interval=80)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(script, "reset_due", lambda step, _: step == 60 or 1 / (step - 90) == 0)  # a crash at step 90
        script.train(args)
    assert torch.load(tmp_path / "checkpoint.pt")["step"] == 80
    assert [point["agent_steps"] for point in script.train(args)["curve"]] == [50, 100, 120]
    assert torch.cuda.max_memory_reserved() < 8e9


@pytest.mark.gpu
def test_a_captured_function_draws_new_noise_on_each_replay():
    noisy = fnc_atari.captured(lambda x: x + torch.rand_like(x), enabled=True)
    values = [noisy(torch.full((1,), float(i), device="cuda")).item() for i in range(10)]
    assert [int(value) for value in values] == list(range(10))
    assert len({round(value % 1, 5) for value in values}) == 10


class DeviceWatch(TorchDispatchMode):
    """Records operations. A meta tensor has no data, so any read back to the host raises an error."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [x for x in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        assert all(x.is_meta for x in tensors), f"{function} reads a tensor on the host"
        self.operations.append((function, [x.shape for x in tensors]))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(("script", "preset"), [(s, name) for s in SCRIPTS for name in s.PRESETS])
def test_off_the_cpu_an_update_has_fixed_shapes_mixes_no_devices_and_reads_nothing_back(script, preset):
    args = small_args(script, preset, device="meta", dnr_layers="all", **({"spr_weight": 1} if preset == "fnc" else {}))
    agent, replay = agent_and_replay(script, args)
    watches = []
    for agent.updates_since_reset in (0, 4000):
        schedule = (agent.schedule(0), True) if script is fnc_atari else ()
        with DeviceWatch() as watch:
            agent.learn(replay, *schedule)
        watches.append(watch.operations)
    assert len(watches[0]) > 100
    assert watches[0] == watches[1]


@pytest.mark.gpu
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_checkpoint_from_a_gpu_resumes_on_a_cpu(script, tmp_path):
    args = small_args(script, device="cuda", run_dir=str(tmp_path))
    agent, replay = agent_and_replay(script, args)
    update(agent, replay)
    on_cpu, cpu_replay = agent_and_replay(script, replace(args, device="cpu"))
    for run_args, parts in ((args, (agent, replay)), (replace(args, device="cpu"), (on_cpu, cpu_replay))):
        with script.Run(run_args) as run:
            run.resume(agent=parts[0], replay=parts[1])
    assert not differing(
        {name: x.cpu() for name, x in flatten(agent.state_dict()).items()}, flatten(on_cpu.state_dict())
    )
    update(on_cpu, cpu_replay)


def test_with_no_compiler_it_says_so_and_runs_eagerly(tmp_path):
    flags = ["--preset", "der", "--total-timesteps", "30", "--learning-starts", "28", "--eval-episodes", "0"]
    environment = os.environ | {"CXX": "no-such-compiler", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, fnc_atari.__file__, *flags, "--run-dir", tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "C++ compiler" in done.stdout.splitlines()[0]
    assert done.stdout.splitlines()[1].endswith("eager")
