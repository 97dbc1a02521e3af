"""DMControl tasks, with real physics and real rendering. These tests are never skipped."""

import os
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch

import fnc_dmc
from fnc_dmc import Args, DMControl, Player
from helpers import small_args

TABLE_4 = {
    "cartpole-swingup": 8,
    "reacher-easy": 4,
    "cheetah-run": 4,
    "finger-spin": 2,
    "ball_in_cup-catch": 4,
    "walker-walk": 2,
}


def make(task, **changes):
    return closing(DMControl(fnc_dmc.resolve(Args(task, **changes))))


def test_every_spelling():
    for domain, task in fnc_dmc.load_dm_control()[0].ALL_TASKS:
        for env_id in (f"{domain}-{task}", f"{domain}_{task}", f"dm_control/{domain}-{task}-v0"):
            assert fnc_dmc.resolve(Args(env_id)).env_id == f"{domain}-{task}"


@pytest.mark.parametrize(("task", "repeat"), [*TABLE_4.items(), ("pendulum-swingup", 2)])
def test_each_task_has_its_action_repeat_and_counts_frames(task, repeat, tmp_path):
    envs = []

    def make_env(args):
        envs.append(DMControl(args))
        envs[-1].close = lambda: None
        return envs[-1]

    changes = {"total_timesteps": 8, "learning_starts": 5, "eval_episodes": 0, "run_dir": str(tmp_path)}
    result = fnc_dmc.train(small_args(fnc_dmc, env_id=task, **changes), make_env)
    simulator = envs[0].env._env
    assert result["frames"] == 8 * repeat == simulator._step_count
    assert (result["task"], result["agent_steps"], result["args"]["action_repeat"]) == (task, 8, repeat)
    assert result["versions"]["renderer"] == os.environ["MUJOCO_GL"]
    for env in envs:
        DMControl.close(env)


@pytest.mark.parametrize(("task", "camera"), [("walker-walk", 0), ("quadruped-walk", 2)])
@pytest.mark.parametrize("video", [False, True])
def test_pixels_and_rewards_are_the_suite_s_own(task, camera, video):
    with make(task, capture_video=video) as env:
        env.reset(seed=5)
        plain = fnc_dmc.load_dm_control()[0].load(*task.split("-"), task_kwargs={"random": 5})
        plain.reset()
        spec = plain.action_spec()
        for action, scaled in ((1, spec.maximum), (-1, spec.minimum)):
            frame, reward, *_ = env.step(np.full(spec.shape, action))
            assert reward == pytest.approx(plain.step(scaled).reward + plain.step(scaled).reward)
        red, green, blue = plain.physics.render(64, 64, camera).transpose(2, 0, 1)
        plain.physics.free()
    assert frame.std() > 10
    assert np.abs(frame - (0.299 * red + 0.587 * green + 0.114 * blue)).max() < 1 + 1e-9


@pytest.mark.parametrize("task", ["cartpole-swingup", "lqr-lqr_2_1"])  # lqr has no time limit or action bounds
def test_an_episode_ends_after_1000_frames_and_that_is_no_terminal(task):
    with make(task, action_repeat=250) as env:
        player = Player(env, seed=(1, 0))
        assert (player.state == player.state[0]).all()
        assert [(player.step([0.3])[1], player.over) for _ in range(4)] == [(False, False)] * 3 + [(False, True)]


def test_an_episode_depends_only_on_its_number_and_actions():
    with make("reacher-easy") as first, make("reacher-easy") as second:
        used, new = Player(first, seed=(1, 0)), Player(second, seed=(1, 0))
        opening = used.state
        used.step([1.0, -1.0])
        used.start(1)
        assert not np.array_equal(used.state, opening)
        for action in torch.rand(5, 2).tolist():
            used.step(action)
        new.load_state_dict(used.state_dict())
        assert used.step([0.5, 0.5]) == new.step([0.5, 0.5])
        assert np.array_equal(used.state, new.state)


def test_evaluation_plays_whole_episodes_with_the_mean_action():
    args = fnc_dmc.resolve(small_args(fnc_dmc, env_id="cartpole-swingup", action_repeat=200, eval_episodes=3))
    agent, steps = fnc_dmc.Agent(args, 1), []
    before = torch.get_rng_state()
    scores = fnc_dmc.evaluate(agent, DMControl, lambda: steps.append(1))
    assert torch.equal(torch.get_rng_state(), before)
    assert (len(set(scores)), len(steps)) == (3, 15)
    assert min(scores) > 5  # summed over frames, where one frame gives at most 1


def test_both_budgets_are_evaluated(tmp_path):
    class Quick(DMControl):  # no physics: 100,000 real frames would take too long
        def step(self, action):
            return np.zeros((64, 64), np.uint8), 1.0, False, True, {}

        def reset(self, seed):
            return np.zeros((64, 64), np.uint8), {}

    changes = {"action_repeat": 500, "total_timesteps": 210, "learning_starts": 300, "eval_interval": 150}
    result = fnc_dmc.train(small_args(fnc_dmc, run_dir=str(tmp_path), **changes), Quick)
    points = [(point["agent_steps"], point["frames"]) for point in result["curve"]]
    assert points == [(150, 75_000), (200, 100_000), (210, 105_000)]


def train_briefly(tmp_path, **variables):
    environment = {k: v for k, v in os.environ.items() if k not in ("MUJOCO_GL", "PYOPENGL_PLATFORM", "DISPLAY")}
    flags = (
        "--env-id reacher-easy --no-compile --total-timesteps 8 --learning-starts 6 --batch-size 2 --eval-episodes 0"
    )
    command = [sys.executable, fnc_dmc.__file__, *flags.split(), "--run-dir", tmp_path / "run"]
    return subprocess.run(command, env=environment | variables, capture_output=True, text=True)


def test_a_headless_machine_needs_no_settings_and_exits_cleanly(tmp_path):
    done = train_briefly(tmp_path, __EGL_VENDOR_LIBRARY_FILENAMES="none.json")  # so EGL is tried, and fails
    assert done.returncode == 0, done.stderr
    assert "rendered by osmesa" in done.stdout or sys.platform != "linux"
    assert "Traceback" not in done.stderr
    assert "DeprecationWarning" not in done.stderr
    assert "locomotion" not in done.stdout


def test_a_renderer_that_does_not_work_is_refused_with_the_package_to_install(tmp_path):
    done = train_briefly(tmp_path, MUJOCO_GL="off")
    assert done.returncode == 2
    assert "MUJOCO_GL=off" in done.stderr
    assert "libosmesa6" in done.stderr
    assert not (tmp_path / "run").exists()


def test_without_dm_control_or_any_renderer_the_script_says_what_it_needs(monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], 1))
    with pytest.raises(fnc_dmc.Refused, match=r"no renderer.*libosmesa6"):
        fnc_dmc.load_dm_control.__wrapped__()
    monkeypatch.setitem(sys.modules, "dm_control", None)
    with pytest.raises(fnc_dmc.Refused, match="pip install --no-deps dm-control"):
        fnc_dmc.load_dm_control.__wrapped__()
