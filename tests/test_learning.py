"""Small agents learn toy pixel tasks through the real training loops."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest

import fnc_atari
import fnc_dmc
from helpers import small_args


class Doors(gym.Env):
    """A light marks one of three doors. The reward for opening it comes three steps later, so needs bootstrapping."""

    action_space = gym.spaces.Discrete(3)

    def __init__(self, args):
        pass

    def reset(self, *, seed=None):
        super().reset(seed=seed)
        self.door, self.steps = self.np_random.integers(3), 0
        frame = np.zeros((84, 84), np.uint8)
        frame[:28, 28 * self.door : 28 * (self.door + 1)] = 255
        return frame, {}

    def step(self, action):
        if self.steps == 0:
            self.right = action == self.door
        self.steps += 1
        frame = np.zeros((84, 84), np.uint8)
        frame[56:] = 255 * self.right
        return frame, float(self.right and self.steps == 4), self.steps == 4, False, {}


class Pointing(gym.Env):
    """A bar stands left, centre or right. The closer the action is to its place, the higher the reward, up to 1."""

    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, args):
        pass

    def reset(self, *, seed=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show(), {}

    def show(self):
        self.place = self.np_random.integers(3)
        frame = np.zeros((64, 64), np.uint8)
        frame[:, 21 * self.place : 21 * (self.place + 1)] = 255
        return frame

    def step(self, action):
        reward = 1 - abs(action[0] - 0.7 * (self.place - 1))
        self.steps += 1
        return self.show(), reward / 10, False, self.steps == 10, {}


def curve(result):
    return {point["agent_steps"]: point["score"] for point in result["curve"]}


def test_fnc_learns_on_atari_forgets_at_a_reset_and_recovers(tmp_path):
    schedule = {"total_timesteps": 1200, "learning_starts": 100, "reset_interval": 600, "exploration_steps": 200}
    learning = {"updates_per_step": 1, "batch_size": 16, "learning_rate": 1e-3, "tau": 0.05, "end_e": 0.2, "v_max": 2}
    returns = {"n_step_start": 2, "n_step": 1, "anneal_updates": 200, "encoder": "small", "hidden_size": 64}
    args = small_args(fnc_atari, run_dir=str(tmp_path), eval_episodes=30, eval_epsilon=0, eval_interval=300)
    args = replace(args, **schedule, **learning, **returns)
    after_reset, reset = [], fnc_atari.Agent.reset

    def reset_and_evaluate(agent):
        reset(agent)
        after_reset.append(np.mean(fnc_atari.evaluate(agent, Doors, lambda: None)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fnc_atari.Agent, "reset", reset_and_evaluate)
        scores = curve(fnc_atari.train(args, Doors))
    assert len(after_reset) == 1
    assert after_reset[0] < 0.9  # chance is 1/3
    assert scores[600] == scores[1200] == 1


@pytest.mark.parametrize("spr_weight", [0.0, 1.0])
def test_fnc_learns_on_dmc(tmp_path, spr_weight):
    schedule = {"total_timesteps": 700, "learning_starts": 200, "eval_interval": 200, "updates_per_step": 1}
    learning = {"batch_size": 32, "learning_rate": 2e-3, "tau": 0.05, "gamma": 0.5, "alpha": 0.003, "hidden_size": 64}
    args = small_args(fnc_dmc, run_dir=str(tmp_path), spr_weight=spr_weight, **schedule, **learning)
    scores = curve(fnc_dmc.train(args, Pointing))
    assert scores[200] < 0.65  # the best that ignores the picture is 0.53 on average
    assert scores[700] > 0.85
