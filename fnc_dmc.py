"""Full Network Capacity (FNC) on DMControl 100K, from pixels.

    python fnc_dmc.py --env-id cheetah-run

The agent is DrQ: soft actor-critic on randomly shifted images. To keep it from overfitting to its first
episodes, everything but its convolutions is reset every 20,000 steps. Resets leave many neurons dormant,
and FNC adds two remedies: dormant neuron reactivation (DNR) and a stable policy update (SPU).

    for each of 100,000 agent steps:
        every 20,000 steps, redraw everything but the convolutions               Agent.reset
        sample an action from the actor                                          Agent.act
        twice:
            draw a uniform batch                                                 ReplayBuffer.sample
            score the critic's neurons by their mean activation (Eq. 8 and 9)    dormancy_scores
            move the dormant ones toward a fresh draw (DNR, Algorithm 1)         reactivate
            take an Adam step on the critic's TD error                           critic_losses
            move the momentum critic toward the online one (Algorithm 2)         momentum_update
            improve the actor, as judged by the momentum critic (SPU, Eq. 11)    actor_losses
        store the transition                                                     ReplayBuffer.add

Equations and tables are those of Yang et al., "Full Network Capacity Framework for Sample-Efficient Deep
Reinforcement Learning". The momentum critic is called `target` here, since it also supplies the targets.
In shapes, B is the batch size, A the number of action dimensions and K the number of later states in a
sample: 1, or as many as SPR predicts.

From Python: `train(replace(PRESETS["drq"], env_id="walker-walk"))`.
"""

from __future__ import annotations

import argparse
import copy
import ctypes
import difflib
import importlib.metadata
import importlib.util
import json
import logging
import math
import os
import platform
import re
import shlex
import signal
import subprocess
import sys
import time
import uuid
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from functools import cache, partial, reduce
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import filelock
import gymnasium as gym
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import tyro
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor, nn
from tqdm import tqdm

# ---- Settings ----


@dataclass
class Args:
    """Train FNC, or DrQ, on a DeepMind Control task. FNC's defaults are Table 4 of the paper."""

    env_id: str = "cheetah-run"
    """the task: cheetah-run, cheetah_run and dm_control/cheetah-run-v0 all mean the same"""
    preset: Literal["drq", "drq-resets", "fnc"] = "fnc"
    """the agent whose settings are the defaults; any other flag overrides it"""
    seed: int = 1
    """decides every random draw"""
    total_timesteps: int = 100_000
    """length of training, in agent steps; times the action repeat, that gives simulator frames"""
    action_repeat: int | None = None
    """simulator frames per agent step; None takes the benchmark's, or 2 for other tasks"""

    # What FNC adds
    dnr: bool = True
    """reactivate the critic's dormant neurons before every update"""
    dnr_beta: float = 0.8
    """share of its old weights that a reactivated neuron keeps (the paper's beta)"""
    dormant_threshold: float = 0.0
    """a neuron is dormant at or below this share of its layer's mean activation (the paper's delta)"""
    dnr_layers: Literal["head", "all"] = "head"
    """where DNR applies: the first hidden layer of each Q head, or every ReLU layer of the critic"""
    spu: bool = True
    """train the actor against the momentum critic instead of the online one"""
    reset_interval: int = 20_000
    """agent steps between resets; 0 for none"""

    # Network
    channels: tuple[int, int, int, int] = (32, 64, 128, 256)
    """channels of each convolution"""
    latent_size: int = 50
    """numbers that the actor and the critic each reduce an image to"""
    hidden_size: int = 256
    """neurons in each hidden layer of the actor and the Q heads"""

    # Learning
    learning_starts: int = 1_000
    """agent steps of random play before the first update"""
    updates_per_step: float = 2.0
    """updates per agent step; 0.25 is one in four steps"""
    batch_size: int = 512
    """transitions per update"""
    buffer_size: int = 100_000
    """most transitions kept, at 4 kB each; a shorter run allocates only what it needs"""
    learning_rate: float = 3e-4
    """Adam's step size, for the critic, the actor and the temperature"""
    adam_eps: float = 1.5e-4
    """Adam's epsilon"""
    gamma: float = 0.99
    """discount per agent step"""
    tau: float = 0.005
    """share of the way that the momentum critic moves toward the online one at each update"""
    alpha: float = 0.1
    """the temperature (reward per nat of entropy) at the start and after each reset"""
    spr_weight: float = 0.0
    """weight of an SPR loss on the critic's latent; 0, as in the paper, leaves SPR out"""
    spr_steps: int = 5
    """agent steps that SPR predicts ahead"""
    max_shift: int = 4
    """largest random shift of a state, in pixels"""
    intensity_noise: float = 0.05
    """standard deviation of the random factor on a state's brightness"""

    # Evaluation
    eval_episodes: int = 10
    """episodes per evaluation; 0 skips evaluation"""
    eval_interval: int = 20_000
    """agent steps between evaluations, besides those at 100,000 frames and at the end; 0 for only those"""
    eval_only: bool = False
    """play the model saved in --run-dir instead of training"""
    capture_video: bool = False
    """save one episode of the final evaluation as a GIF"""

    # Files and hardware
    exp_name: str | None = None
    """the method's name in reports; None takes the preset's"""
    run_dir: str | None = None
    """where to write, and to resume from; None takes runs/{env}__{exp_name}__{seed}__{time}"""
    checkpoint_interval: int = 10_000
    """agent steps between checkpoints, which also come every 15 minutes; 0 turns both off"""
    log_interval: int = 250
    """agent steps between logs of losses, dormancy and effective rank"""
    track: bool = False
    """mirror the logs to Weights & Biases"""
    wandb_project_name: str = "fnc"
    """the Weights & Biases project"""
    wandb_entity: str | None = None
    """the Weights & Biases team"""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes a GPU if there is one; CUDA_VISIBLE_DEVICES picks which"""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """of the convolutions and the large matrix products; auto takes bf16 if the hardware has it"""
    compile: bool = True
    """use torch.compile: slower to start, faster to train"""
    cuda_graphs: bool = True
    """on a GPU, record updating and acting once, and replay them without running their Python again"""


# Each agent is its parent plus what its paper changed. DrQ, the root, is FNC with all of that undone.
DRQ = replace(Args(), preset="drq", reset_interval=0, dnr=False, spu=False)  # Yarats et al., 2021
DRQ_RESETS = replace(DRQ, preset="drq-resets", reset_interval=20_000)  # Nikishin et al., 2022
FNC = replace(DRQ_RESETS, preset="fnc", dnr=True, spu=True)  # equal to Args()
PRESETS = {args.preset: args for args in (DRQ, DRQ_RESETS, FNC)}


# ---- Environment ----

STACK, SIZE = 3, 64  # a state is the last 3 frames, each of 64 x 64 grey pixels
EPISODE_FRAMES, VIDEO_SIZE = 1_000, 256
ACTION_REPEATS = {
    "ball_in_cup-catch": 4,
    "cartpole-swingup": 8,
    "cheetah-run": 4,
    "finger-spin": 2,
    "reacher-easy": 4,
    "walker-walk": 2,
}


class DMControl(gym.Env):
    """A task of the suite, seen through one grey camera, with actions in [-1, 1] that are held for some frames."""

    def __init__(self, args: Args) -> None:
        suite, shimmy = load_dm_control()
        domain, task = args.env_id.split("-")
        simulator = suite.load(domain, task, task_kwargs={"random": 0})
        self.env = shimmy.DmControlCompatibilityV0(simulator)
        self.camera = partial(simulator.physics.render, camera_id=2 if domain == "quadruped" else 0)
        canvas = simulator.physics.model.vis.global_  # a small one is quicker to draw on
        canvas.offwidth = canvas.offheight = VIDEO_SIZE if args.capture_video else SIZE
        self.repeat = args.action_repeat or 1
        spec = simulator.action_spec()
        self.centre = (spec.maximum + spec.minimum) / 2
        self.reach = np.where(spec.maximum < 1e9, spec.maximum - self.centre, 1)  # lqr's motors have no limits
        self.action_space = gym.spaces.Box(-1, 1, spec.shape, np.float32)
        self.observation_space = gym.spaces.Box(0, 255, (SIZE, SIZE), np.uint8)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        self.env.reset(seed=seed)
        self.frames = 0
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        total = 0.0
        for _ in range(self.repeat):
            _, reward, terminated, truncated, _ = self.env.step(self.centre + self.reach * action)
            total += reward
            self.frames += 1
            if terminated or truncated:  # another step would silently start a new episode
                break
        return self.observe(), total, terminated, truncated or self.frames >= EPISODE_FRAMES, {}

    def observe(self) -> np.ndarray:
        return (self.camera(SIZE, SIZE) @ [0.299, 0.587, 0.114]).astype(np.uint8)

    def render(self) -> Any:
        return self.camera(VIDEO_SIZE, VIDEO_SIZE)

    def close(self) -> None:
        self.env.close()


class Player:
    """Plays numbered episodes, keeping the frame stack and the score. An episode's number and actions replay it."""

    def __init__(self, env: gym.Env, seed: Sequence[int], episode: int = 0) -> None:
        self.env, self.seed = env, seed
        self.start(episode)

    def start(self, episode: int) -> None:
        frame, _ = self.env.reset(seed=int(np.random.default_rng([*self.seed, episode]).integers(2**32)))
        self.state = np.stack([frame] * STACK)
        self.episode, self.score, self.over = episode, 0.0, False
        self.actions: list[list[float]] = []

    def step(self, action: list[float]) -> tuple[float, bool]:
        """Return the reward, and whether the episode ended for a reason other than time."""
        frame, reward, terminated, truncated, _ = self.env.step(np.array(action))
        self.state = np.concatenate([self.state[1:], frame[None]])
        self.score += float(reward)
        self.over = terminated or truncated
        self.actions.append(action)
        return float(reward), terminated

    def state_dict(self) -> dict[str, Any]:
        return {"episode": self.episode, "actions": self.actions}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.start(saved["episode"])
        for action in saved["actions"]:
            self.step(action)


# ---- Networks ----

# A forward pass notes each hidden layer's output in a dict called `seen`, for DNR. Other callers pass {}.
Activations = dict[nn.Module, Tensor]


def as_input(images: Tensor, precision: str) -> Tensor:
    """Pixels in 0-255 -> numbers in 0-1, in the precision that the convolutions will use."""
    return (images / 255).to(torch.bfloat16 if precision == "bf16" else torch.float32)


class Conv(nn.Conv2d):
    """Weights are kept in fp32; the layer computes in the precision of its input."""

    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, self.weight.to(x.dtype), self.get_parameter("bias").to(x.dtype))


class Encoder(nn.Module):
    """(B, 3, 64, 64) -> (B, features). It belongs to the critic; the actor reads it but does not train it."""

    def __init__(self, channels: Sequence[int]) -> None:
        super().__init__()
        for i, (inputs, outputs) in enumerate(pairwise([STACK, *channels])):
            self.add_module(f"conv{i}", orthogonal(Conv(inputs, outputs, 3, stride=2, padding=1)))

    def forward(self, x: Tensor, seen: Activations) -> Tensor:
        for conv in self.children():
            x = seen[conv] = F.relu(conv(x))
        return x.flatten(1)


def orthogonal(layer: Any, gain: float = math.sqrt(2)) -> Any:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Trunk(nn.Module):
    """What the actor and the critic each begin with: the encoder's features, squeezed to a small latent."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.latent = nn.Linear(args.channels[-1] * (SIZE // 16) ** 2, args.latent_size)
        self.norm = nn.LayerNorm(args.latent_size, eps=1e-6)
        nn.init.kaiming_normal_(self.latent.weight, nonlinearity="linear")  # LeCun normal
        nn.init.zeros_(self.latent.bias)

    def embed(self, features: Tensor) -> Tensor:
        """From here on all is fp32: bf16 is too coarse for Q values in the hundreds."""
        latent = F.linear(features, self.latent.weight.to(features.dtype)).float() + self.latent.bias
        return self.norm(latent).tanh()


class Head(nn.Module):
    """Two hidden layers on a latent and an action."""

    def __init__(self, args: Args, action_size: int, outputs: int) -> None:
        super().__init__()
        self.fc0 = orthogonal(nn.Linear(args.latent_size + action_size, args.hidden_size))
        self.fc1 = orthogonal(nn.Linear(args.hidden_size, args.hidden_size))
        self.fc2 = orthogonal(nn.Linear(args.hidden_size, outputs))

    def forward(self, latent: Tensor, action: Tensor, seen: Activations) -> Tensor:
        seen[self.fc0] = F.relu(self.fc0(torch.cat([latent, action], dim=1)))
        seen[self.fc1] = F.relu(self.fc1(seen[self.fc0]))
        return self.fc2(seen[self.fc1])


class Critic(Trunk):
    """pixels -> encoder -> latent -> two Q heads. SPR adds a transition model and a predictor."""

    def __init__(self, args: Args, action_size: int) -> None:
        super().__init__(args)
        self.spr = args.spr_weight > 0
        self.encoder = Encoder(args.channels)
        self.q1, self.q2 = Head(args, action_size, 1), Head(args, action_size, 1)
        if self.spr:
            self.transition = Head(args, action_size, args.latent_size)
            self.predictor = orthogonal(nn.Linear(args.latent_size, args.latent_size))
        self.to(args.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, latent: Tensor, action: Tensor, seen: Activations) -> Tensor:
        """Both heads' Q values, (2, B)."""
        return torch.stack([self.q1(latent, action, seen), self.q2(latent, action, seen)])[:, :, 0]

    def activations(self, pixels: Tensor, action: Tensor, everywhere: bool) -> Activations:
        """The output of each Q head's first hidden layer, or of every layer in `readers`."""
        seen: Activations = {}
        latent = self.embed(self.encoder(pixels, seen))
        self(latent, action, seen)
        if everywhere and self.spr:
            self.transition(latent, action, seen)
        return seen if everywhere else {head.fc0: seen[head.fc0] for head in (self.q1, self.q2)}

    def readers(self) -> dict[nn.Module, list[Any]]:
        """For each ReLU layer, the layer that reads it. The latent is absent: LayerNorm ties its neurons together."""
        chains = [[*self.encoder.children(), self.latent]]
        chains += [list(head.children()) for head in self.children() if isinstance(head, Head)]
        return {layer: [reader] for chain in chains for layer, reader in pairwise(chain)}


class Actor(Trunk):
    """A Gaussian squashed into [-1, 1] by tanh, and the temperature that prices its entropy."""

    def __init__(self, args: Args, action_size: int) -> None:
        super().__init__(args)
        self.fc0 = orthogonal(nn.Linear(args.latent_size, args.hidden_size))
        self.fc1 = orthogonal(nn.Linear(args.hidden_size, args.hidden_size))
        self.mean = orthogonal(nn.Linear(args.hidden_size, action_size))
        self.log_std = orthogonal(nn.Linear(args.hidden_size, action_size), gain=1.0)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(args.alpha)))
        self.to(args.device)

    def forward(self, features: Tensor, explore: bool = True) -> tuple[Tensor, Tensor]:
        """An action (B, A) and its log density (B,). Without exploring, the mean action."""
        hidden = F.relu(self.fc1(F.relu(self.fc0(self.embed(features)))))
        mean = self.mean(hidden)
        log_std = -10 + 6 * (1 + self.log_std(hidden).tanh())  # in [-10, 2]
        noise = torch.randn_like(mean) if explore else torch.zeros_like(mean)
        raw = mean + log_std.exp() * noise
        gaussian = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
        log_slope = 2 * (math.log(2) - raw - F.softplus(-2 * raw))  # log(1 - tanh(raw)^2), without rounding to log 0
        return raw.tanh(), (gaussian - log_slope).sum(1)


# ---- Replay ----


class Batch(NamedTuple):
    states: Tensor  # (K + 1, B, 3, 64, 64): s_t to s_t+K
    actions: Tensor  # (K, B, A): a_t to a_t+K-1
    rewards: Tensor  # (B,)
    terminals: Tensor  # (B,): never true for a time limit
    spr_mask: Tensor  # (K, B): whether s_t+k is still in the same episode


class ReplayBuffer:
    """A ring of single frames. Stacks and SPR windows are put together when a batch is drawn."""

    def __init__(self, capacity: int, horizon: int, action_size: int, device: str) -> None:
        self.capacity, self.horizon, self.device = capacity, horizon, device
        self.frames = torch.zeros(capacity, SIZE, SIZE, dtype=torch.uint8, device=device)
        self.actions = torch.zeros(capacity, action_size, device=device)
        self.rewards = torch.zeros(capacity, device=device)
        self.terminals = torch.zeros(capacity, dtype=torch.bool, device=device)
        self.ages = torch.zeros(capacity, dtype=torch.long, device=device)  # steps since this episode began
        self.ready = torch.zeros(capacity, dtype=torch.bool, device=device)  # whether the slot may be drawn
        self.count, self.age = 0, 0

    def add(self, frame: np.ndarray, action: list[float], reward: float, terminal: bool) -> None:
        """Store the newest frame of a state, the action taken there, and what came of it."""
        slot = self.count % self.capacity
        self.frames[slot].copy_(torch.from_numpy(frame), non_blocking=True)
        self.actions[slot].copy_(torch.tensor(action), non_blocking=True)
        self.rewards[slot].fill_(reward)
        self.terminals[slot].fill_(terminal)
        self.ages[slot].fill_(self.age)
        for later in range(STACK):  # these slots' stacks held the frame just overwritten
            self.ready[(slot + later) % self.capacity].fill_(False)
        if self.count >= self.horizon:  # this slot's window has just become complete; a last frame leads nowhere
            old = slot - self.horizon
            self.ready[old] = self.terminals[old] | (self.ages[old + 1] > 0)
        self.count += 1
        self.age = 0 if terminal else self.age + 1

    def add_last_frame(self, frame: np.ndarray) -> None:
        """A time limit is no terminal: keep the frame that it cut off, to bootstrap from. It has no action."""
        self.add(frame, action=[0.0], reward=0.0, terminal=False)
        self.age = 0

    def sample(self, size: int) -> Batch:
        """Windows have a fixed length and are masked, so no shape depends on where an episode ends."""
        cumulative = self.ready.cumsum(0)
        draws = torch.rand(size, dtype=torch.float64, device=self.device) * cumulative[-1]
        slots = torch.searchsorted(cumulative, draws.long(), right=True)

        k = torch.arange(self.horizon + 1, device=self.device)[:, None]  # steps ahead
        window = (slots + k) % self.capacity  # (K + 1, B)
        same_episode = self.ages[window] == self.ages[slots] + k  # k slots on is k steps older, or in another
        window = torch.where(same_episode, window, slots)  # what will be masked is filled with s_t
        back = torch.arange(STACK - 1, -1, -1, device=self.device).minimum(self.ages[window][..., None])
        states = self.frames[(window[..., None] - back) % self.capacity]  # an episode's first frame is repeated
        actions = self.actions[window[:-1]]
        return Batch(channels_last(states), actions, self.rewards[slots], self.terminals[slots], same_episode[1:])

    def state_dict(self) -> dict[str, Any]:
        names = ("frames", "actions", "rewards", "terminals", "ages", "ready")
        slots = {name: first_rows(getattr(self, name), self.count) for name in names}
        return {"count": self.count, "age": self.age, "slots": slots}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.count, self.age = saved["count"], saved["age"]
        for name, values in saved["slots"].items():
            getattr(self, name)[: self.count].copy_(values)


# ---- Losses ----


def augment(images: Tensor, max_shift: int, intensity_noise: float) -> Tensor:
    """Give each of (N, C, H, W) images its own shift, repeating the edge pixels, and its own brightness."""
    (n, _, height, width), device = images.shape, images.device
    if max_shift:
        down, right = torch.randint(-max_shift, max_shift + 1, (2, n, 1, 1), device=device)
        rows = (torch.arange(height, device=device)[:, None] + down).clamp(0, height - 1)
        columns = (torch.arange(width, device=device) + right).clamp(0, width - 1)
        images = images.movedim(1, 3)[torch.arange(n, device=device)[:, None, None], rows, columns].movedim(3, 1)
    if intensity_noise:
        images = images * (1 + intensity_noise * torch.randn(n, 1, 1, 1, device=device).clamp(-2, 2))
    return images


def spr_loss(predictions: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
    """Per sample: the squared distance between (K, B, size) vectors scaled to length 1, averaged over K."""
    difference = F.normalize(predictions.float(), dim=2) - F.normalize(targets.float(), dim=2)
    return (difference.square().sum(2) * mask).mean(0)


@torch.no_grad()
def td_target(next_q: Tensor, next_log_prob: Tensor, temperature: Tensor, batch: Batch, gamma: float) -> Tensor:
    """The soft Bellman target. The smaller of two Q values guards against overestimation."""
    return batch.rewards + gamma * ~batch.terminals * (next_q.amin(0) - temperature * next_log_prob)


def critic_losses(critic: Critic, target: Critic, actor: Actor, batch: Batch, args: Args) -> dict[str, Tensor]:
    """Both Q heads' squared TD errors, plus the SPR loss if there is one. The states are already augmented."""
    current, later = batch.states[0], batch.states[1:]
    with torch.no_grad():
        later_latents = target.embed(target.encoder(later.flatten(0, 1), {})).unflatten(0, later.shape[:2])
        next_action, next_log_prob = actor(critic.encoder(later[0], {}))
        next_q = target(later_latents[0], next_action, {})
        target_q = td_target(next_q, next_log_prob, actor.log_temperature.exp(), batch, args.gamma)

    latent = critic.embed(critic.encoder(current, {}))
    q = critic(latent, batch.actions[0], {})
    qf_loss = (q - target_q).square().mean(1).sum()
    if not critic.spr:
        return {"critic_loss": qf_loss, "q_values": q.detach().mean()}

    imagined = []  # imagine the next K latents, and match the momentum critic's view of the real ones
    for action in batch.actions:
        latent = critic.transition(latent, action, {}).tanh()
        imagined.append(latent)
    spr = spr_loss(critic.predictor(torch.stack(imagined)), later_latents, batch.spr_mask).mean()
    return {"critic_loss": qf_loss + args.spr_weight * spr, "q_values": q.detach().mean(), "spr_loss": spr.detach()}


def actor_losses(actor: Actor, critic: Critic, judge: Critic, states: Tensor) -> dict[str, Tensor]:
    """Eq. 11, where `judge` is the momentum critic (SPU) or the online one; and the temperature's loss."""
    with torch.no_grad():
        features = critic.encoder(states, {})
        latent = judge.embed(features if judge is critic else judge.encoder(states, {}))
    action, log_prob = actor(features)
    temperature, entropy = actor.log_temperature.exp(), -log_prob.detach().mean()
    actor_loss = (temperature.detach() * log_prob - judge(latent, action, {}).amin(0)).mean()
    alpha_loss = temperature * (entropy + action.shape[1])  # steers the entropy toward -A
    return {"actor_loss": actor_loss, "alpha_loss": alpha_loss, "alpha": temperature.detach(), "entropy": entropy}


# ---- Plasticity and schedules ----


def dormancy_scores(activations: Tensor) -> Tensor:
    """Eq. 8: each neuron's mean activation over its layer's. Neurons, or channels, lie along dimension 1."""
    means = activations.float().abs().mean([0, *range(2, activations.dim())])
    return means / (means.mean() + 1e-9)


def dormant_ratios(network: nn.Module, seen: Activations, threshold: float) -> dict[str, float]:
    names = {layer: name for name, layer in network.named_modules()}
    dormant = {names[layer]: dormancy_scores(output) <= threshold for layer, output in seen.items()}
    return {f"dormant_ratio/{name}": mask.float().mean().item() for name, mask in dormant.items()}


def effective_rank(activations: Tensor) -> Tensor:
    """Roy and Vetterli, 2007: exp of the entropy of the singular values of (B, neurons) activations."""
    singular_values = torch.linalg.svdvals(activations.float())
    return torch.special.entr(F.normalize(singular_values, p=1, dim=0)).sum().exp()


@torch.no_grad()
def reactivate(dormant: Tensor, layer: Any, readers: list[Any], optimizer: torch.optim.Optimizer, beta: float) -> None:
    """Algorithm 1, for one layer: renew the weights into and out of its dormant neurons, and zero their biases."""
    shrink_and_perturb(layer.weight, 0, dormant, optimizer, beta)
    layer.bias.masked_fill_(dormant, 0)
    for reader in readers:
        inputs = reader.weight.shape[1]
        if isinstance(reader, nn.Linear):  # it may read a flattened map, with many inputs per channel
            outgoing = dormant.repeat_interleave(inputs // len(dormant))
        else:  # a convolution may read other planes after these channels
            outgoing = F.pad(dormant, (0, inputs - len(dormant)))
        shrink_and_perturb(reader.weight, 1, outgoing, optimizer, beta)


def shrink_and_perturb(weight: Tensor, dim: int, mask: Tensor, optimizer: torch.optim.Optimizer, beta: float) -> None:
    """weight = beta * weight + (1 - beta) * fresh, in the masked rows (dim 0) or columns (dim 1). Adam forgets them."""
    # A CPU saves time by visiting only the masked neurons. A GPU would stall to list them, so it visits all.
    visit = mask.nonzero()[:, 0] if mask.is_cpu else slice(None)
    mask = mask[visit].view(-1, *[1] * (weight.dim() - 1))
    by_neuron = weight.transpose(0, dim)
    by_neuron[visit] = by_neuron[visit].lerp_(fresh_weights(weight, dim, visit), mask * (1.0 - beta))
    for moment in ("exp_avg", "exp_avg_sq"):
        optimizer.state[weight][moment].transpose(0, dim)[visit] *= ~mask


def fresh_weights(weight: Tensor, dim: int, neurons: Tensor | slice) -> Tensor:
    """A new Xavier-uniform draw for some neurons along dimension `dim` of a weight, with those neurons first."""
    bound = math.sqrt(6 / ((weight.shape[0] + weight.shape[1]) * weight[0, 0].numel()))
    return torch.empty_like(weight.transpose(0, dim)[neurons]).uniform_(-bound, bound)


@torch.no_grad()
def momentum_update(target: list[Tensor], online: list[Tensor], tau: float) -> None:
    """Algorithm 2: target = tau * online + (1 - tau) * target."""
    torch._foreach_lerp_(target, online, tau)


def updates_due(step: int, args: Args) -> int:
    learning = step - args.learning_starts
    return int((learning + 1) * args.updates_per_step) - int(learning * args.updates_per_step) if learning >= 0 else 0


def is_due(step: int, interval: int) -> bool:
    return interval > 0 and step > 0 and step % interval == 0


def reset_due(step: int, args: Args) -> bool:
    """Only while a whole interval remains to recover in."""
    return is_due(step, args.reset_interval) and step + args.reset_interval <= args.total_timesteps


# ---- Agent ----


def make_optimizer(groups: list[dict[str, Any]], lr: float, eps: float, capturable: bool) -> torch.optim.Optimizer:
    """AdamW with its state made now, not at the first step, so that DNR, resets and resuming can edit it in place."""
    optimizer = torch.optim.AdamW(groups, lr, eps=eps, weight_decay=0.0, fused=True, capturable=capturable)
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": parameter.new_zeros(()), **moments}
    return optimizer


class Agent:
    def __init__(self, args: Args, action_size: int) -> None:
        self.args, self.action_size = args, action_size
        self.actor = Actor(args, action_size)
        self.critic = Critic(args, action_size)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.judge = self.target if args.spu else self.critic  # SPU, Eq. 11
        self.readers = self.critic.readers()
        self.trained = nn.ModuleDict({"actor": self.actor, "critic": self.critic})
        parameters = {"params": self.trained.parameters()}
        graphs = args.cuda_graphs and args.device == "cuda"
        self.optimizer = make_optimizer([parameters], args.learning_rate, args.adam_eps, graphs)
        self.losses: dict[str, Tensor] = {}  # of the latest update

        # Each fast_ function computes the same as the one that it wraps. See "Speed", below the training loop.
        self.fast_sample = compiled(ReplayBuffer.sample, args.compile)
        self.fast_dormant = compiled(self.dormant, args.compile)
        self.fast_augmented = compiled(self.augmented, args.compile)
        self.fast_critic_losses = compiled(critic_losses, args.compile)
        self.fast_actor_losses = compiled(actor_losses, args.compile)
        self.fast_policy = captured(self.policy, graphs)
        self.fast_learn = captured(self.learn, graphs)

    def policy(self, states: Tensor, explore: bool) -> Tensor:
        return self.actor(self.critic.encoder(as_input(states, self.args.precision), {}), explore)[0]

    @torch.no_grad()
    def act(self, state: np.ndarray, explore: bool) -> list[float]:
        action = self.fast_policy(torch.from_numpy(state[None]).to(self.args.device), explore)[0].cpu()
        check_finite({"the action": action.sum()})
        return action.tolist()

    def update(self, replay: ReplayBuffer) -> None:
        self.losses = self.fast_learn(replay)

    def learn(self, replay: ReplayBuffer) -> dict[str, Tensor]:
        """One update: sample, reactivate, step the critic, move the momentum critic, and step the actor."""
        args = self.args
        batch = self.fast_sample(replay, args.batch_size)

        if args.dnr:
            for layer, dormant in self.fast_dormant(batch.states[0], batch.actions[0]).items():
                reactivate(dormant, layer, self.readers[layer], self.optimizer, args.dnr_beta)

        batch = batch._replace(states=self.fast_augmented(batch.states))
        losses = self.fast_critic_losses(self.critic, self.target, self.actor, batch, args)
        self.descend(losses["critic_loss"], self.critic)
        momentum_update(list(self.target.parameters()), list(self.critic.parameters()), args.tau)

        losses |= self.fast_actor_losses(self.actor, self.critic, self.judge, batch.states[0])
        self.descend(losses["actor_loss"] + losses["alpha_loss"], self.actor)
        return {name: loss.detach() for name, loss in losses.items()}

    def descend(self, loss: Tensor, network: nn.Module) -> None:
        """One Adam step on one network: Adam passes over parameters that have no gradient."""
        self.optimizer.zero_grad()
        loss.backward(inputs=list(network.parameters()))
        self.optimizer.step()

    def augmented(self, states: Tensor) -> Tensor:
        images = augment(states.flatten(0, 1), self.args.max_shift, self.args.intensity_noise)
        return as_input(images, self.args.precision).unflatten(0, states.shape[:2])

    @torch.no_grad()
    def dormant(self, states: Tensor, actions: Tensor) -> dict[nn.Module, Tensor]:
        """Eq. 9: which neurons are dormant on these states and actions, in each layer that DNR treats."""
        everywhere = self.args.dnr_layers == "all"
        seen = self.critic.activations(as_input(states, self.args.precision), actions, everywhere)
        return {layer: dormancy_scores(output) <= self.args.dormant_threshold for layer, output in seen.items()}

    @torch.no_grad()
    def reset(self) -> None:
        """Redraw all but the convolutions, and clear its Adam state. Both critics get the same new heads."""
        actor, critic = Actor(self.args, self.action_size), Critic(self.args, self.action_size)
        for network, fresh in ((self.actor, actor), (self.critic, critic), (self.target, critic)):
            for name, parameter in network.named_parameters():
                if not name.startswith("encoder."):
                    parameter.copy_(fresh.get_parameter(name))
                    for value in self.optimizer.state.get(parameter, {}).values():
                        value.zero_()

    @torch.no_grad()
    def plasticity(self, replay: ReplayBuffer, step: int) -> dict[str, float]:
        """The critic's dormant ratios and effective rank, on a batch that DNR has not just treated."""
        with own_random_numbers(step, self.args.device):
            batch = replay.sample(self.args.batch_size)
        pixels = as_input(batch.states[0], self.args.precision)
        seen = self.critic.activations(pixels, batch.actions[0], everywhere=True)
        ratios = dormant_ratios(self.critic, seen, self.args.dormant_threshold)
        ratio = (ratios["dormant_ratio/q1.fc0"] + ratios["dormant_ratio/q2.fc0"]) / 2
        rank = (effective_rank(seen[self.critic.q1.fc0]) + effective_rank(seen[self.critic.q2.fc0])).item() / 2
        return {"dormant_ratio": ratio, "effective_rank": rank, **ratios}

    def networks(self) -> dict[str, dict[str, Tensor]]:
        return {name: getattr(self, name).state_dict() for name in ("actor", "critic", "target")}

    def state_dict(self) -> dict[str, Any]:
        adam = {name: self.optimizer.state[parameter] for name, parameter in self.trained.named_parameters()}
        return {"tensors": {**self.networks(), "adam": adam}, "losses": self.losses}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        copy_into(self.state_dict()["tensors"], saved["tensors"])
        self.losses = saved["losses"]


# ---- Training ----

MakeEnv = Callable[[Args], gym.Env]


def train(args: Args, make_env: MakeEnv = DMControl) -> dict[str, Any]:
    """Train, or resume training, and return the contents of result.json."""
    args = resolve(args)
    with Run(args) as run:
        if run.finished:
            return run.saved
        prepare_machine(args)
        torch.manual_seed(args.seed)
        env: Any = run.enter_context(closing(make_env(args)))
        action_size, repeat = env.action_space.shape[0], args.action_repeat or 1
        player = Player(env, seed=(args.seed, 0))  # evaluation plays the episodes of (seed, 1)
        agent = Agent(args, action_size)
        replay = ReplayBuffer(*replay_shape(args), action_size, args.device)
        run.resume(agent=agent, replay=replay, player=player)

        for step in run.steps():
            if is_due(step, args.eval_interval) or step * repeat == 100_000:  # the budget of most published scores
                run.log_evaluation(evaluate(agent, make_env, run.stop_if_asked), frames=step * repeat)
            if reset_due(step, args):
                agent.reset()

            state = player.state
            if step < args.learning_starts:
                action = (2 * torch.rand(action_size) - 1).tolist()
            else:
                action = agent.act(state, explore=True)
            for _ in range(updates_due(step, args)):  # a GPU works through these while the simulator steps
                agent.update(replay)
            reward, terminal = player.step(action)
            replay.add(state[-1], action, reward, terminal)
            check_finite(agent.losses)

            if player.over:
                if not terminal:
                    replay.add_last_frame(player.state[-1])
                run.log("charts", {"episodic_return": player.score, "episodic_length": len(player.actions)})
                player.start(player.episode + 1)
            if is_due(step + 1, args.log_interval) and step >= args.learning_starts:
                run.log("charts", {"SPS": run.speed()})
                run.log("losses", agent.losses)
                run.log("plasticity", agent.plasticity(replay, step))

        scores = evaluate(agent, make_env, run.stop_if_asked, video="video.gif")
        return run.finish(agent.networks(), scores, frames=args.total_timesteps * repeat)


def replay_shape(args: Args) -> tuple[int, int]:
    """The buffer's capacity, and K."""
    return min(args.buffer_size, args.total_timesteps), args.spr_steps if args.spr_weight else 1


def evaluate(agent: Agent, make_env: MakeEnv, each_step: Callable[[], None], video: str | None = None) -> list[float]:
    """The scores of whole episodes with the mean action, in an environment of their own."""
    args, scores = agent.args, []
    with closing(make_env(args)) as env:
        for episode in tqdm(range(args.eval_episodes), desc="evaluating", leave=False):
            player = Player(env, seed=(args.seed, 1), episode=episode)
            while not player.over:
                each_step()
                player.step(agent.act(player.state, explore=False))
            scores.append(player.score)
            if video and args.capture_video and episode == 0:
                save_video(Path(str(args.run_dir), video), player, fps=25)
    return scores


# ---- Plumbing. The algorithm ends here. ----

SUITE = "dmc"
POSITIVE = """total_timesteps action_repeat channels latent_size hidden_size updates_per_step batch_size buffer_size
    learning_rate adam_eps tau alpha spr_steps log_interval"""
FRACTIONS = "dnr_beta gamma tau"


@cache
def load_dm_control() -> tuple[Any, Any]:
    """Import dm_control's suite, and shimmy. Importing fixes the renderer, so each is first tried in a subprocess."""
    if not all(map(importlib.util.find_spec, ("dm_control", "shimmy"))):
        raise Refused("DMControl needs: pip install -r requirements.txt && pip install --no-deps dm-control==1.0.54")
    trial = "from dm_control import suite; suite.load('pendulum', 'swingup').physics.render(8, 8)"
    chosen = os.environ.get("MUJOCO_GL")
    for renderer in [chosen] if chosen else ["egl", "osmesa", "glfw"]:
        variables = os.environ | {"MUJOCO_GL": renderer}
        if subprocess.run([sys.executable, "-c", trial], env=variables, capture_output=True).returncode == 0:
            os.environ["MUJOCO_GL"] = renderer
            logging.getLogger("absl").addFilter(lambda log: "settotalmass" not in log.getMessage())  # cheetah's own XML
            importlib.import_module("torch._dynamo")  # loads triton, which crashes if it is loaded after Mesa
            # dm_control would repeat every deprecation warning forever, and shimmy warns of tasks that we do not use.
            with warnings.catch_warnings(), redirect_stdout(None):
                return importlib.import_module("dm_control.suite"), importlib.import_module("shimmy")
    problem = f"MUJOCO_GL={chosen} cannot render here. Unset it, or install" if chosen else "no renderer works. Install"
    raise Refused(f"{problem} one: on Debian or Ubuntu, apt-get install libosmesa6")


def resolve(args: Args) -> Args:
    """Refuse bad settings, and fill in those left open."""
    check_ranges(args)
    if args.action_repeat and EPISODE_FRAMES % args.action_repeat:
        raise Refused(f"--action-repeat must divide an episode's {EPISODE_FRAMES} frames")
    tasks = {spelling(domain + task): f"{domain}-{task}" for domain, task in load_dm_control()[0].ALL_TASKS}
    if spelling(args.env_id) not in tasks:
        hint = suggest(args.env_id, tasks) or "For an Atari game, use fnc_atari.py."
        raise Refused(f"unknown task {args.env_id!r}. {hint}")
    task = tasks[spelling(args.env_id)]
    args = fill_in(replace(args, env_id=task, action_repeat=args.action_repeat or ACTION_REPEATS.get(task, 2)))
    capacity, horizon = replay_shape(args)
    check_replay(args, window=horizon + 1, n_bytes=capacity * SIZE * SIZE)
    return args


def spelling(env_id: str) -> str:
    return re.sub(r"^dm_control/|-v\d$|[\s_/-]", "", env_id.strip().lower())


def describe(args: Args) -> str:
    budget = f"{args.total_timesteps:,} agent steps are {args.total_timesteps * (args.action_repeat or 1):,} frames"
    return f"{budget}, rendered by {os.environ['MUJOCO_GL']}."


def versions() -> dict[str, str]:
    packages = ("torch", "numpy", "gymnasium", "dm-control", "mujoco", "shimmy")
    return {name: importlib.metadata.version(name) for name in packages} | {"renderer": os.environ["MUJOCO_GL"]}


def play(args: Args, networks: dict[str, Any]) -> list[float]:
    """--eval-only"""
    agent = Agent(args, action_size=len(networks["actor"]["mean.bias"]))
    copy_into(agent.networks(), networks)
    return evaluate(agent, DMControl, lambda: None, video="video-eval-only.gif")


# Everything below is the same in fnc_atari.py and fnc_dmc.py.

# ---- Speed ----


def compiled(function: Callable, enabled: bool) -> Callable:
    """torch.compile, drawing random numbers from the same generator as eager code."""
    options: dict[str, Any] = {"fallback_random": True}
    return torch.compile(function, fullgraph=True, dynamic=False, options=options) if enabled else function


def channels_last(stacks: Tensor) -> Tensor:
    """The same (..., frames, H, W) bytes, with a pixel's frames side by side in one int32, as convolutions like."""
    frames = stacks.unbind(-3)
    packed = reduce(Tensor.bitwise_or, (frame.int() << 8 * i for i, frame in enumerate(frames)))
    return packed.view(torch.uint8).unflatten(-1, (-1, 4))[..., : len(frames)].contiguous().movedim(-1, -3)


def captured(function: Callable, enabled: bool) -> Callable:
    """Replay `function` as a CUDA graph: one for each value of its arguments that are not tensors."""
    if not enabled:
        return function
    stream = torch.cuda.Stream()
    calls: Counter[tuple] = Counter()
    graphs: dict[tuple, tuple] = {}

    def replay(*inputs: Any) -> Any:
        key = tuple(x.shape if isinstance(x, Tensor) else x for x in inputs)
        calls[key] += 1
        if calls[key] <= 3:  # capturing needs a few ordinary calls first, on a side stream; they count as real ones
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                output = function(*inputs)
            torch.cuda.synchronize()
            return output
        if key not in graphs:
            graph, fixed = torch.cuda.CUDAGraph(), [x.clone() if isinstance(x, Tensor) else x for x in inputs]
            with torch.cuda.graph(graph, stream=stream):
                graphs[key] = graph, fixed, function(*fixed)
        graph, fixed, output = graphs[key]
        for old, new in zip(fixed, inputs, strict=True):
            if isinstance(new, Tensor):
                old.copy_(new)
        graph.replay()
        return output

    return replay


def prepare_machine(args: Args) -> None:
    """Set the process up for speed, find out whether compiling works, and say how the run will go."""
    if platform.libc_ver()[0] == "glibc":  # reuse freed memory; by default, each large tensor is paged in anew
        m_trim_threshold, m_mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(m_trim_threshold, -1)
        ctypes.CDLL(None).mallopt(m_mmap_max, 0)
    torch.set_flush_denormal(True)  # Adam's moments decay into denormal numbers, which a CPU is slow with
    torch.backends.cudnn.allow_tf32 = False  # on a GPU, fp32 should mean fp32
    torch.compiler.reset()  # earlier runs in this process would count against its limit on recompiling
    try:
        compiled(lambda x: x + 1, args.compile)(torch.zeros(8, device=args.device))
    except RuntimeError as error:
        print(f"torch.compile needs a working C++ compiler, so running eagerly ({str(error).splitlines()[0]:.80})")
        args.compile = False
    mode = "compiled" if args.compile else "eager"
    print(f"{args.exp_name} on {args.env_id}, seed {args.seed}; {args.device}, {args.precision}, {mode}")
    print(f"Run directory: {args.run_dir}\n{describe(args)}".strip(), flush=True)


# ---- Checkpoints, logs and results ----

FORMAT = 1  # of result.json, model.pt and checkpoint.pt
# These flags change how a run is carried out and not what it is, so they may differ when it resumes.
RUNTIME = """run_dir checkpoint_interval log_interval track wandb_project_name wandb_entity device precision compile
    cuda_graphs capture_video eval_only"""


class Run(ExitStack):
    """A run directory: its lock, logs, checkpoints and result. What it cannot use, it refuses untouched."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args, self.folder, self.signal = args, Path(str(args.run_dir)), 0
        result, self.checkpoint = self.folder / "result.json", self.folder / "checkpoint.pt"
        self.finished = result.exists()
        self.saved: dict[str, Any] = {}
        if self.finished or self.checkpoint.exists():
            self.saved = read_saved(result if self.finished else self.checkpoint)
            refuse_differences(self.saved["args"], args, RUNTIME)
        elif (self.folder / "model.pt").exists():
            raise Refused(f"{self.folder} already holds a model. Play it with --eval-only, or use another --run-dir.")
        if self.finished:
            self.checkpoint.unlink(missing_ok=True)  # still there if the run was killed in its last moment
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.enter_context(filelock.FileLock(self.folder / ".lock", blocking=False))
        except filelock.Timeout:
            raise Refused(f"another process is using {self.folder}. Stop it, or use another --run-dir.") from None
        except OSError as error:
            raise Refused(f"cannot use {self.folder} as --run-dir: {error.strerror}") from None
        self.step, self.id = self.saved.get("step", 0), self.saved.get("id", uuid.uuid4().hex)
        self.logs, self.curve = self.saved.get("logs", []), self.saved.get("curve", [])
        self.started = time.time() - self.saved.get("wall_seconds", 0.0)
        self.last_save, self.last_speed = time.time(), (self.step, time.time())

    def resume(self, **parts: Any) -> None:
        """Take charge of objects that have a state_dict, and restore them if there is a checkpoint."""
        self.parts, args = parts, self.args
        for number in (signal.SIGINT, signal.SIGTERM):
            self.callback(signal.signal, number, signal.signal(number, lambda n, _: setattr(self, "signal", n)))
        self.push(self.blame_signal)
        self.rng = rng_states(args.device) | self.saved.get("rng", {})  # as of the last whole step
        if self.saved:
            for name, part in parts.items():
                part.load_state_dict(self.saved[name])
            torch.set_rng_state(self.rng["cpu"].clone())
            if args.device == "cuda":
                torch.cuda.set_rng_state(self.rng["cuda"].clone())
            self.saved.clear()
            print(f"Resuming at step {self.step}.", flush=True)
        else:
            self.save()
        # The events file is rebuilt from the checkpoint, so steps that are about to be repeated appear once.
        self.events = RecordWriter(self.enter_context((self.folder / "events.out.tfevents.fnc").open("wb")))
        self.wandb = self.enter_context(start_wandb(args, self.id)) if args.track else None
        for entry in self.logs:
            self.publish(*entry)

    def steps(self) -> Iterator[int]:
        """Count the remaining steps, with a progress bar, and save or stop between them."""
        total, interval = self.args.total_timesteps, self.args.checkpoint_interval
        with tqdm(initial=self.step, total=total, unit="step", mininterval=1, smoothing=0.1) as bar:
            while self.step < total:
                yield self.step
                self.step, self.rng = self.step + 1, rng_states(self.args.device)
                self.stop_if_asked()  # before printing: Ctrl-C may have closed the pipe that we print to
                if interval and (self.step % interval == 0 or self.step == total or time.time() > self.last_save + 900):
                    self.save()
                bar.update()

    def stop_if_asked(self) -> None:
        if self.signal:
            self.save()
            raise KeyboardInterrupt(self.signal)

    def blame_signal(self, error: Any, *_: Any) -> None:
        if error and self.signal:  # a signal that also reaches the compiler makes it fail, mid-step
            raise KeyboardInterrupt(self.signal)

    def header(self) -> dict[str, Any]:
        return {"format": FORMAT, "args": settings(self.args), "wall_seconds": time.time() - self.started}

    def save(self) -> None:
        for weights in self.parts["agent"].networks().values():
            check_finite({name: weight.sum() for name, weight in weights.items()})
        state = {name: part.state_dict() for name, part in self.parts.items()}
        state |= {"id": self.id, "step": self.step, "rng": self.rng, "logs": self.logs, "curve": self.curve}
        write_atomically(self.checkpoint, partial(torch.save, self.header() | state))
        self.last_save = time.time()

    def log(self, group: str, values: dict[str, Any], step: int | None = None) -> None:
        scalars = {f"{group}/{name}": float(value) for name, value in values.items()}
        self.logs.append((self.step + 1 if step is None else step, time.time(), scalars))
        self.publish(*self.logs[-1])

    def publish(self, step: int, wall_time: float, scalars: dict[str, float]) -> None:
        summary = {"value": [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]}
        self.events.write(Event(step=step, wall_time=wall_time, summary=summary).SerializeToString())
        self.events.flush()
        if self.wandb and step >= self.wandb.step:
            self.wandb.log(scalars, step=step)

    def speed(self) -> float:
        """Agent steps a second since the last call."""
        (step, then), self.last_speed = self.last_speed, (self.step + 1, time.time())
        return (self.step + 1 - step) / (time.time() - then)

    def log_evaluation(self, scores: list[float], frames: int) -> None:
        if scores:
            self.curve.append({"agent_steps": self.step, "frames": frames, "score": float(np.mean(scores))})
            self.log("eval", {"episodic_return": np.mean(scores)}, self.step)

    def finish(self, networks: dict[str, Any], scores: list[float], frames: int) -> dict[str, Any]:
        self.log_evaluation(scores, frames)
        args, tags = self.args, ("charts/episodic_return", "plasticity/dormant_ratio", "plasticity/effective_rank")
        result: dict[str, Any] = {"suite": SUITE, "task": args.env_id, "method": args.exp_name, "seed": args.seed}
        result |= {"agent_steps": self.step, "frames": frames, "score": float(np.mean(scores)) if scores else None}
        result |= {"eval_returns": scores, "curve": self.curve, **self.header()}
        result["versions"] = {"python": platform.python_version(), **versions()}
        result["training"] = {tag: [[step, log[tag]] for step, _, log in self.logs if tag in log] for tag in tags}
        networks = {name: {key: value.cpu() for key, value in weights.items()} for name, weights in networks.items()}
        write_atomically(self.folder / "model.pt", partial(torch.save, self.header() | networks))
        write_atomically(self.folder / "result.json", lambda file: file.write(json.dumps(result).encode() + b"\n"))
        self.checkpoint.unlink(missing_ok=True)
        return result


def start_wandb(args: Args, run_id: str) -> Any:
    import wandb

    start = partial(wandb.init, entity=args.wandb_entity, project=args.wandb_project_name, dir=args.run_dir)
    try:
        return start(name=Path(str(args.run_dir)).name, config=settings(args), id=run_id, resume="allow")
    except wandb.Error as error:
        raise OSError(f"Weights & Biases did not start: {error}") from error


def rng_states(device: str) -> dict[str, Tensor]:
    return {"cpu": torch.get_rng_state()} | ({"cuda": torch.cuda.get_rng_state()} if device == "cuda" else {})


@contextmanager
def own_random_numbers(seed: int, device: str) -> Iterator[None]:
    """Measuring an agent must not change what it goes on to learn."""
    with torch.random.fork_rng([torch.cuda.current_device()] if device == "cuda" else []):
        torch.manual_seed(seed)
        yield


def check_finite(values: dict[str, Tensor]) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            raise FloatingPointError(f"{name} became NaN or infinite; try a lower --learning-rate, in a new --run-dir")


def copy_into(live: Any, saved: Any) -> None:
    """Load nested dicts of tensors in place: compiled code and CUDA graphs hold on to the live ones."""
    for name, value in live.items():
        if isinstance(value, dict):
            copy_into(value, saved[name])
        else:
            value.copy_(saved[name])


def first_rows(tensor: Tensor, length: int) -> Tensor:
    """tensor[:length], for saving: a plain slice would take all of the tensor's storage into the file."""
    return torch.from_numpy(tensor[:length].cpu().numpy())


def write_atomically(path: Path, write: Callable[[Any], object]) -> None:
    """Whenever the process dies, `path` holds either its old contents or all of the new."""
    partial_file = path.with_name(".partial")
    try:
        with partial_file.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial_file.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save wraps an OSError in a RuntimeError
        raise OSError(f"cannot write {path}: {error.__context__ or error}") from error
    finally:
        partial_file.unlink(missing_ok=True)


def read_saved(path: Path) -> dict[str, Any]:
    """Open a result, model or checkpoint, without running any pickled code."""
    expected = {"result.json": "eval_returns", "checkpoint.pt": "step", "model.pt": "target"}[path.name]
    try:
        if path.suffix == ".json":
            saved = json.loads(path.read_bytes())
        else:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # torch.load does not look at checksums
                    raise zipfile.BadZipFile
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        newer = saved["format"] > FORMAT
    except Exception as error:
        raise Refused(f"{path} is damaged ({type(error).__name__}). Restore it, or use another --run-dir.") from error
    if newer:
        raise Refused(f"{path} has format {saved['format']}, which is newer than this script. Update the script.")
    if not {"args", expected} <= saved.keys():
        raise Refused(f"{path} is damaged (parts are missing). Restore it, or use another --run-dir.")
    return saved


def save_video(path: Path, player: Player, fps: float) -> None:
    """Play the player's episode again, filming up to ten minutes: a GIF cannot hold a still picture for longer."""
    actions = player.actions[: int(600 * fps)]
    player.start(player.episode)

    def frames() -> Iterator[Image.Image]:
        for action in actions:
            player.step(action)
            yield Image.fromarray(np.asarray(player.env.render()))

    first = Image.fromarray(np.asarray(player.env.render()))
    write = partial(first.save, format="GIF", save_all=True, append_images=frames(), duration=1000 / fps, loop=0)
    write_atomically(path, write)


# ---- Command line ----


class Refused(Exception):
    """Bad input: the command exits with code 2, having touched nothing."""


def settings(args: Args) -> dict[str, Any]:
    return json.loads(json.dumps(asdict(args)))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def suggest(env_id: str, names: dict[str, str]) -> str:
    close = difflib.get_close_matches(spelling(env_id), names, n=1, cutoff=0.7)
    return f"Did you mean {names[close[0]]}?" if close else ""


def refuse_differences(saved: dict[str, Any], args: Args, free: str) -> None:
    saved = settings(Args()) | saved  # a setting that is newer than the file had its default
    differences = [
        f"{flag(name)} {saved[name]} (now {value})"
        for name, value in settings(args).items()
        if name not in free.split() and saved[name] != value
    ]
    if differences:
        raise Refused(f"{args.run_dir} holds a run with {', '.join(differences)}. Match it, or use another --run-dir.")


def check_ranges(args: Args) -> None:
    for name, value in asdict(args).items():
        positive, top = name in POSITIVE.split(), 1 if name in FRACTIONS.split() else 1e18
        for number in value if isinstance(value, tuple | list) else [value]:
            if isinstance(number, int | float) and not (0 <= number <= top and (number > 0 or not positive)):
                bottom = "above 0" if positive else "at least 0"
                raise Refused(f"{flag(name)} must be {bottom} and at most {top}, not {number}")
    if args.capture_video and not args.eval_episodes:
        raise Refused("--capture-video records an evaluation, so --eval-episodes must be at least 1")
    if args.track and not importlib.util.find_spec("wandb"):
        raise Refused("--track needs Weights & Biases: pip install wandb")


def check_replay(args: Args, window: int, n_bytes: int) -> None:
    if args.eval_only:
        return
    if args.learning_starts < window:
        raise Refused(f"--learning-starts must be at least {window}, the number of steps in one sample")
    for name in ("buffer_size", "total_timesteps"):
        if getattr(args, name) < window + STACK and args.learning_starts < args.total_timesteps:
            raise Refused(f"{flag(name)} must be at least {window + STACK}, for the buffer to hold a whole sample")
    memory = torch.cuda.mem_get_info()[0] if args.device == "cuda" else psutil.virtual_memory().available
    if n_bytes > memory:
        raise Refused(f"replay needs {n_bytes / 1e9:.1f} GB and {memory / 1e9:.1f} GB is free. Lower --buffer-size.")


def fill_in(args: Args) -> Args:
    """Choose the device, precision, name and directory, where the user has not."""
    if args.device == "auto":
        args.device = "cuda" if torch.cuda.is_available() else "cpu"
    if args.device == "cuda" and not torch.cuda.is_available():
        raise Refused("--device cuda, but PyTorch finds no GPU. Use --device cpu, or install a CUDA build of torch.")
    if args.precision == "auto" and args.device == "cuda":
        args.precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    elif args.precision == "auto":
        args.precision = "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
    args.exp_name = args.exp_name or args.preset
    name = re.sub(r"[^\w.+=-]", "_", f"{args.env_id}__{args.exp_name}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}")
    args.run_dir = os.path.expanduser(args.run_dir or f"runs/{name}")
    return args


def parse(argv: Sequence[str]) -> tuple[Args, dict[str, Any]]:
    """The settings, and with --eval-only the saved model. A first pass finds out which defaults apply."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--preset", choices=PRESETS, default="fnc")
    parser.add_argument("--run-dir", "--run_dir")
    parser.add_argument("--eval-only", "--eval_only", action="store_true")
    first = parser.parse_known_args(argv)[0]
    defaults, model = PRESETS[first.preset], {}
    if first.eval_only:
        path = Path(first.run_dir or "", "model.pt").expanduser()
        if not first.run_dir or not path.exists():
            raise Refused(f"--eval-only needs the --run-dir of a finished run, and there is no {path}")
        model = read_saved(path)
        if model["args"].keys() - settings(defaults).keys():
            raise Refused(f"{path} was saved by another script")
        saved = {name: value for name, value in model["args"].items() if name not in RUNTIME.split()}
        saved["precision"] = model["args"]["precision"]
        saved |= {name: tuple(value) for name, value in saved.items() if isinstance(value, list)}
        saved["eval_episodes"] = saved["eval_episodes"] or Args.eval_episodes
        defaults = Args(**saved)
    return resolve(tyro.cli(Args, args=argv, default=defaults, config=(tyro.conf.HelptextFromCommentsOff,))), model


def main() -> None:
    try:
        args, model = parse(sys.argv[1:])
        if args.eval_only:
            refuse_differences(model["args"], args, RUNTIME + " seed eval_episodes eval_epsilon")
            prepare_machine(args)
            scores = play(args, model)
        else:
            scores = train(args)["eval_returns"]
    except Refused as refusal:
        print(f"error: {refusal}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt as stop:
        if stop.args:
            folder = [] if args.run_dir in sys.argv else ["--run-dir", str(args.run_dir)]
            print(f"Stopped. Resume with:\n{shlex.join([sys.executable, *sys.argv, *folder])}", file=sys.stderr)
        sys.exit(128 + (stop.args[0] if stop.args else signal.SIGINT))
    except (OSError, FloatingPointError) as error:
        sys.exit(f"error: {error}. The run has stopped, and its last good checkpoint stays.")
    outcome = f"mean score {np.mean(scores):.1f} over {len(scores)} episodes" if scores else "no evaluation"
    print(f"Finished: {outcome}. Files are in {args.run_dir}")


if __name__ == "__main__":
    main()
