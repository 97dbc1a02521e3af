"""Full Network Capacity (FNC) on Atari 100K, and the agents that led to it.

    python fnc_atari.py --env-id BreakoutNoFrameskip-v4 --dnr-beta 0.5

The agent is a distributional Q-learner that also learns to predict its own future latents (SPR). To keep
it from overfitting to its first games, it is partly reset every 20,000 steps. Resets leave many neurons
dormant, and FNC adds two remedies: dormant neuron reactivation (DNR) and a stable policy update (SPU).

    for each of 100,000 agent steps:
        every 20,000 steps, shrink and perturb the encoder and redraw the rest   Agent.reset
        act greedily on the momentum network (SPU, Eq. 10)                       Agent.act
        twice:
            draw a prioritized batch of n-step windows                           ReplayBuffer.sample
            score each hidden neuron by its mean activation (Eq. 8 and 9)        dormancy_scores
            move the dormant ones toward a fresh draw (DNR, Algorithm 1)         reactivate
            take an AdamW step on the Q loss plus the SPR loss                   compute_losses
            move the momentum network toward the online one (Algorithm 2)        momentum_update
        store the transition                                                     ReplayBuffer.add

Equations and tables are those of Yang et al., "Full Network Capacity Framework for Sample-Efficient Deep
Reinforcement Learning". The momentum network is called `target` here, since it also supplies the targets.
In shapes, B is the batch size, A the number of actions and K the number of steps that SPR predicts.

From Python: `train(replace(PRESETS["der"], env_id="Pong"))`.
"""

from __future__ import annotations

import argparse
import copy
import ctypes
import difflib
import importlib.metadata
import importlib.util
import json
import math
import os
import platform
import re
import shlex
import signal
import sys
import time
import uuid
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from functools import partial, reduce
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import ale_py
import cv2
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
    """Train FNC, or one of its ancestors, on an Atari game. FNC's defaults are Table 5 of the paper."""

    env_id: str = "BreakoutNoFrameskip-v4"
    """the game: BreakoutNoFrameskip-v4, ALE/Breakout-v5, Breakout and breakout all mean the same"""
    preset: Literal["rainbow", "der", "drq-eps", "spr", "sr-spr", "bbf", "fnc", "fnc-small"] = "fnc"
    """the agent whose settings are the defaults; any other flag overrides it"""
    seed: int = 1
    """decides every random draw"""
    total_timesteps: int = 100_000
    """length of training, in agent steps of 4 frames"""
    sticky_actions: bool = False
    """each frame keeps the previous action with probability 0.25"""
    max_episode_steps: int = 27_000
    """time limit of a game, in agent steps"""

    # What FNC adds
    dnr: bool = True
    """reactivate dormant neurons before every update"""
    dnr_beta: float = 0.5
    """share of its old weights that a reactivated neuron keeps (the paper's beta)"""
    dormant_threshold: float = 0.0
    """a neuron is dormant at or below this share of its layer's mean activation (the paper's delta)"""
    dnr_layers: Literal["head", "all"] = "head"
    """where DNR applies: the hidden layer of the Q head, or the convolutions as well"""
    spu: bool = True
    """act with the momentum network instead of the online one, as SR-SPR and BBF do too"""

    # Resets and annealing
    reset_interval: int = 20_000
    """agent steps between resets; 0 for none"""
    reset_keep: float = 0.5
    """share of their weights that the encoder and the transition model keep at a reset"""
    recovery_intervals: int = 1
    """reset only while this many whole intervals of training remain"""
    anneal_updates: int = 5_000
    """updates that n and gamma take to reach their final values, again after each reset; 0 fixes them"""
    n_step_start: int = 10
    """length of the return when annealing starts, in agent steps"""
    n_step: int = 3
    """final length of the return, in agent steps"""
    gamma_start: float = 0.97
    """discount per agent step when annealing starts"""
    gamma: float = 0.997
    """final discount per agent step"""

    # Network
    encoder: Literal["impala", "nature", "small"] = "impala"
    """Impala's residual network, the three convolutions of Nature DQN, or the two of DER"""
    impala_channels: tuple[int, int, int] = (64, 128, 128)
    """channels in each stage of the Impala encoder"""
    hidden_size: int = 2048
    """neurons in the hidden layer of the Q head"""
    n_atoms: int = 51
    """atoms in the distribution of returns; 1 gives a scalar Q with a Huber loss"""
    v_max: float = 10.0
    """the atoms span returns from minus this to plus this"""
    noisy_std: float = 0.0
    """initial noise scale of the Q head's noisy layers; 0 for plain layers"""

    # Learning
    learning_starts: int = 2_000
    """agent steps before the first update"""
    updates_per_step: float = 2.0
    """updates per agent step; 0.25 is one in four steps"""
    batch_size: int = 32
    """transitions per update"""
    learning_rate: float = 1e-4
    """AdamW's step size"""
    adam_eps: float = 1.5e-4
    """AdamW's epsilon"""
    weight_decay: float = 0.1
    """AdamW's decay of weights, in units of the learning rate; biases do not decay"""
    max_grad_norm: float = 10.0
    """longest gradient allowed, in L2 norm; 0 for no clipping"""
    tau: float = 0.005
    """share of the way that the momentum network moves toward the online one; 1 copies it"""
    target_network_frequency: int = 1
    """updates between those moves"""
    spr_weight: float = 5.0
    """weight of the SPR loss; 0 leaves SPR out"""
    spr_steps: int = 5
    """agent steps that SPR predicts ahead (the paper's K)"""
    max_shift: int = 4
    """largest random shift of a state, in pixels"""
    intensity_noise: float = 0.05
    """standard deviation of the random factor on a state's brightness"""

    # Replay and exploration
    buffer_size: int = 1_000_000
    """most transitions kept, at 7 kB each; a shorter run allocates only what it needs"""
    priority_exponent: float = 0.5
    """a transition is drawn in proportion to its loss to this power; 0 for uniform replay"""
    priority_correction: float = 0.4
    """exponent of the importance weights at the start; it reaches 1 at the end of training"""
    random_start: bool = True
    """act at random until learning starts; in Rainbow and DER, the noisy network acts instead"""
    end_e: float = 0.0
    """final probability of a random action in training"""
    exploration_steps: int = 2_001
    """agent steps, after any random start, in which that probability falls from 1"""

    # Evaluation
    eval_episodes: int = 100
    """whole games per evaluation; 0 skips evaluation"""
    eval_interval: int = 0
    """agent steps between evaluations; 0 evaluates only at the end"""
    eval_epsilon: float = 0.001
    """probability of a random action in evaluation"""
    eval_only: bool = False
    """play the model saved in --run-dir instead of training"""
    capture_video: bool = False
    """save one game of the final evaluation as a GIF"""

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


# Each agent is its parent plus what its paper changed. Rainbow, the root, is FNC with all of that undone.
# fmt: off
RAINBOW = replace(  # Hessel et al., 2018
    Args(), preset="rainbow", total_timesteps=50_000_000, learning_starts=20_000, updates_per_step=0.25,
    encoder="nature", hidden_size=512, learning_rate=6.25e-5, weight_decay=0.0, n_step=3, gamma=0.99,
    anneal_updates=0, tau=1.0, target_network_frequency=2_000, noisy_std=0.1, random_start=False, exploration_steps=0,
    end_e=0.01,  # the paper has 0, but noise alone can hold one action for a whole run
    max_shift=0, intensity_noise=0.0, spr_weight=0.0, reset_interval=0, spu=False, dnr=False,
    checkpoint_interval=1_000_000, log_interval=25_000,
)
DER = replace(  # van Hasselt et al., 2019: update more often, look further ahead, use a smaller network
    RAINBOW, preset="der", total_timesteps=100_000, learning_starts=1_600, updates_per_step=1.0, n_step=20,
    encoder="small", hidden_size=256, learning_rate=1e-4, checkpoint_interval=10_000, log_interval=250,
)
DRQ_EPS = replace(  # Yarats et al., 2021; Agarwal et al., 2021: augment the images, and simplify the rest
    DER, preset="drq-eps", max_shift=4, intensity_noise=0.05, encoder="nature", hidden_size=512, n_step=10,
    target_network_frequency=1, n_atoms=1, priority_exponent=0.0, noisy_std=0.0, exploration_steps=5_000,
    random_start=True,
)
SPR = replace(  # Schwarzer et al., 2021: augment, and predict future latents
    DER, preset="spr", spr_weight=5.0, max_shift=4, intensity_noise=0.05, encoder="nature", hidden_size=512, n_step=10,
    target_network_frequency=1, updates_per_step=2.0, noisy_std=0.5, learning_starts=2_000, exploration_steps=2_001,
    random_start=True, end_e=0.0,
)
SR_SPR = replace(  # D'Oro et al., 2023: reset, which makes many more updates pay
    SPR, preset="sr-spr", reset_interval=5_000, reset_keep=0.8, updates_per_step=8.0, tau=0.005, spu=True,
    noisy_std=0.0,
)
BBF = replace(  # Schwarzer et al., 2023: a larger network, harder resets, annealing, weight decay
    SR_SPR, preset="bbf", encoder="impala", hidden_size=2048, reset_interval=20_000, reset_keep=0.5,
    recovery_intervals=2, anneal_updates=10_000, n_step=3, gamma=0.997, weight_decay=0.1, updates_per_step=2.0,
)
FNC = replace(BBF, preset="fnc", dnr=True, anneal_updates=5_000, recovery_intervals=1)  # equal to Args()
FNC_SMALL = replace(FNC, preset="fnc-small", encoder="nature", hidden_size=512)  # for machines with no GPU
# fmt: on
PRESETS = {args.preset: args for args in (RAINBOW, DER, DRQ_EPS, SPR, SR_SPR, BBF, FNC, FNC_SMALL)}


# ---- Environment ----

STACK, SIZE = 4, 84  # a state is the last 4 frames, each of 84 x 84 grey pixels


class Atari(gym.Env):
    """The Atari 100K protocol: minimal actions held for 4 frames, and up to 29 no-ops to open a game."""

    def __init__(self, args: Args) -> None:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self.ale = ale_py.ALEInterface()
        self.ale.setInt("random_seed", 0)  # all chance comes from self.np_random, sticky actions included
        self.ale.setFloat("repeat_action_probability", 0.0)
        self.ale.loadROM(str(ale_py.roms.get_rom_path(args.env_id)))
        self.power_on = self.ale.cloneState(include_rng=True)
        self.moves = self.ale.getMinimalActionSet()
        self.action_space = gym.spaces.Discrete(len(self.moves))
        self.observation_space = gym.spaces.Box(0, 255, (SIZE, SIZE), np.uint8)
        self.stickiness = 0.25 if args.sticky_actions else 0.0
        self.max_steps = args.max_episode_steps

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.ale.restoreState(self.power_on)  # so that a game depends on its seed and not on earlier games
        self.ale.reset_game()
        self.steps, self.move = 0, ale_py.Action.NOOP
        screen = self.ale.getScreenGrayscale()
        for _ in range(self.np_random.integers(30)):
            screen, _ = self.hold(ale_py.Action.NOOP)
        return cv2.resize(screen, (SIZE, SIZE), interpolation=cv2.INTER_AREA), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        lives = self.ale.lives()
        screen, reward = self.hold(self.moves[action])
        self.steps += 1
        frame = cv2.resize(screen, (SIZE, SIZE), interpolation=cv2.INTER_AREA)
        return frame, reward, self.ale.game_over(), self.steps >= self.max_steps, {"died": self.ale.lives() < lives}

    def hold(self, move: ale_py.Action) -> tuple[np.ndarray, float]:
        """Play 4 frames. Sprites flicker, so each pixel is the brighter of the last two."""
        reward, screens = 0.0, []
        for frame in range(4):
            if self.np_random.random() >= self.stickiness:
                self.move = move
            reward += self.ale.act(self.move)
            if frame >= 2:
                screens.append(self.ale.getScreenGrayscale())
        return np.maximum(*screens), reward

    def render(self) -> Any:
        return self.ale.getScreenRGB()


class Player:
    """Plays numbered games, keeping the frame stack and the raw score. A game's number and actions replay it."""

    def __init__(self, env: gym.Env, seed: Sequence[int], episode: int = 0) -> None:
        self.env, self.seed = env, seed
        self.start(episode)

    def start(self, episode: int) -> None:
        frame, _ = self.env.reset(seed=int(np.random.default_rng([*self.seed, episode]).integers(2**32)))
        self.state = np.stack([np.zeros_like(frame)] * (STACK - 1) + [frame])
        self.episode, self.score, self.over = episode, 0.0, False
        self.actions: list[int] = []

    def step(self, action: int) -> tuple[float, bool]:
        """Return what learning sees: the clipped reward, and whether a life ended. The game may go on."""
        frame, reward, terminated, truncated, info = self.env.step(action)
        terminal = terminated or info.get("died", False)
        history = np.zeros_like(self.state[1:]) if terminal else self.state[1:]
        self.state = np.concatenate([history, frame[None]])
        self.score += float(reward)
        self.over = terminated or truncated
        self.actions.append(action)
        return min(max(float(reward), -1.0), 1.0), terminal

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


class Linear(nn.Linear):
    """Likewise. With `noisy_std`, a noisy layer (Fortunato et al., 2018) that draws new noise on each call."""

    def __init__(self, inputs: int, outputs: int, noisy_std: float = 0.0) -> None:
        super().__init__(inputs, outputs)
        self.noisy = noisy_std > 0
        if self.noisy:
            self.weight_sigma = nn.Parameter(torch.full_like(self.weight, noisy_std / math.sqrt(inputs)))
            self.bias_sigma = nn.Parameter(torch.full_like(self.bias, noisy_std / math.sqrt(inputs)))

    def forward(self, x: Tensor, noise: bool = True) -> Tensor:
        weight: Tensor = self.weight
        bias: Tensor = self.bias
        if self.noisy and noise:  # factorized: one draw per input and per output, not one per weight
            normal = torch.randn(sum(weight.shape), device=x.device)
            noise_out, noise_in = (normal.sign() * normal.abs().sqrt()).split(list(weight.shape))
            weight = weight + self.weight_sigma * torch.outer(noise_out, noise_in)
            bias = bias + self.bias_sigma * noise_out
        return F.linear(x, weight.to(x.dtype), bias.to(x.dtype))


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv0 = Conv(channels, channels, 3, padding=1)
        self.conv1 = Conv(channels, channels, 3, padding=1)

    def forward(self, x: Tensor, seen: Activations) -> Tensor:
        seen[self.conv0] = F.relu(self.conv0(F.relu(x)))
        return x + self.conv1(seen[self.conv0])


class ImpalaStage(nn.Module):
    def __init__(self, inputs: int, channels: int) -> None:
        super().__init__()
        self.conv = Conv(inputs, channels, 3, padding=1)
        self.block0, self.block1 = ResidualBlock(channels), ResidualBlock(channels)

    def forward(self, x: Tensor, seen: Activations) -> Tensor:
        x = F.max_pool2d(self.conv(x), 3, stride=2, padding=1)
        return self.block1(self.block0(x, seen), seen)


class ImpalaEncoder(nn.Module):
    def __init__(self, channels: tuple[int, int, int]) -> None:
        super().__init__()
        self.stage0 = ImpalaStage(STACK, channels[0])  # 84 x 84 -> 42 x 42
        self.stage1 = ImpalaStage(channels[0], channels[1])  # -> 21 x 21
        self.stage2 = ImpalaStage(channels[1], channels[2])  # -> 11 x 11

    def forward(self, x: Tensor, seen: Activations) -> Tensor:
        return F.relu(self.stage2(self.stage1(self.stage0(x, seen), seen), seen))


class PlainEncoder(nn.Sequential):
    def forward(self, x: Tensor, seen: Activations) -> Tensor:  # type: ignore[override]
        for conv in self:
            x = seen[conv] = F.relu(conv(x))
        return x


class TileEncoder(PlainEncoder):
    """Two 5 x 5 convolutions of stride 5. Their windows never overlap, so each is one quick matrix product."""

    def forward(self, x: Tensor, seen: Activations) -> Tensor:  # type: ignore[override]
        # Each of the 3 x 3 outputs reads 5 x 5 tiles of 5 x 5 pixels. The last 9 rows and columns reach no output.
        x = x[:, :, :75, :75].view(-1, STACK, 3, 5, 5, 3, 5, 5).permute(0, 2, 5, 3, 6, 4, 7, 1).reshape(-1, 25 * STACK)
        for conv, row_length in zip(self.children(), (25 * 32, 64), strict=True):
            weight, bias = (parameter.to(x.dtype) for parameter in conv.parameters())
            x = F.relu(F.linear(x, weight.movedim(1, 3).flatten(1), bias).view(-1, row_length))
            seen[conv] = x.view(-1, len(bias))
        return x.view(-1, 3, 3, 64).movedim(3, 1)


def make_encoder(args: Args) -> nn.Module:
    if args.encoder == "impala":
        return ImpalaEncoder(args.impala_channels)
    if args.encoder == "nature":
        return PlainEncoder(Conv(STACK, 32, 8, stride=4), Conv(32, 64, 4, stride=2), Conv(64, 64, 3))
    return TileEncoder(Conv(STACK, 32, 5, stride=5), Conv(32, 64, 5, stride=5))


def rescale(latent: Tensor) -> Tensor:
    """Stretch each sample to [0, 1], so that encoded and predicted latents share a scale."""
    x = latent.float()
    flat = x.movedim(1, 3).flatten(1)  # in the order that it lies in memory
    # Not amin and amax: their gradients test for equality, which compiled bf16 code can round away.
    low, high = flat.min(1).values.view(-1, 1, 1, 1), flat.max(1).values.view(-1, 1, 1, 1)
    return ((x - low) / (high - low + 1e-5)).to(latent.dtype)


class TransitionModel(nn.Module):
    """Predicts the next latent from a latent and an action, which enters as one-hot planes."""

    def __init__(self, channels: int, n_actions: int) -> None:
        super().__init__()
        self.n_actions = n_actions
        self.conv0 = Conv(channels + n_actions, channels, 3, padding=1)
        self.conv1 = Conv(channels, channels, 3, padding=1)

    def forward(self, latent: Tensor, action: Tensor, seen: Activations) -> Tensor:
        one_hot = action[:, None] == torch.arange(self.n_actions, device=action.device)
        planes = one_hot[:, :, None, None].expand(-1, -1, *latent.shape[2:]).to(latent.dtype)
        seen[self.conv0] = F.relu(self.conv0(torch.cat([latent, planes], dim=1)))
        return rescale(F.relu(self.conv1(seen[self.conv0])))


class QNetwork(nn.Module):
    """pixels -> encoder -> latent -> projection -> dueling heads. SPR adds a transition model and a predictor."""

    support: Tensor

    def __init__(self, args: Args, n_actions: int) -> None:
        super().__init__()
        self.spr = args.spr_weight > 0
        self.register_buffer("support", torch.linspace(-args.v_max, args.v_max, args.n_atoms), persistent=False)
        self.encoder = make_encoder(args)
        latent = self.encoder(torch.zeros(1, STACK, SIZE, SIZE), {})
        self.projection = Linear(latent.numel(), args.hidden_size, args.noisy_std)
        self.advantage = Linear(args.hidden_size, n_actions * args.n_atoms, args.noisy_std)
        self.value = Linear(args.hidden_size, args.n_atoms, args.noisy_std)
        if self.spr:
            self.transition = TransitionModel(latent.shape[1], n_actions)
            self.predictor = Linear(args.hidden_size, args.hidden_size)
        for layer in self.modules():
            if isinstance(layer, Conv | Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.get_parameter("bias"))
        self.to(args.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def encode(self, pixels: Tensor, seen: Activations) -> Tensor:
        """(B, 4, 84, 84) -> (B, channels, height, width)"""
        latent = self.encoder(pixels, seen)
        return rescale(latent) if self.spr else latent

    def logits(self, latent: Tensor) -> Tensor:
        """-> (B, A, atoms), in fp32: in bf16, small advantages would be lost when the value is added."""
        hidden = F.relu(self.projection(latent.flatten(1)))
        advantage = self.advantage(hidden).float().unflatten(1, (-1, len(self.support)))
        return self.value(hidden.float())[:, None] + advantage - advantage.mean(1, keepdim=True)

    def forward(self, pixels: Tensor) -> Tensor:
        """Q values, (B, A): the mean of each action's distribution of returns."""
        logits = self.logits(self.encode(pixels, {}))
        return (logits.softmax(2) * self.support).sum(2) if len(self.support) > 1 else logits[:, :, 0]

    def activations(self, pixels: Tensor, action: Tensor, everywhere: bool) -> Activations:
        """The output of the Q head's hidden layer, or of every layer in `readers`."""
        seen: Activations = {}
        latent = self.encode(pixels, seen if everywhere else {})
        if everywhere and self.spr:
            self.transition(latent, action, seen)
        seen[self.projection] = F.relu(self.projection(latent.flatten(1), noise=False))
        return seen

    def readers(self) -> dict[nn.Module, list[Any]]:
        """For each hidden layer, the layers that read it. A residual stream belongs to no one layer, so is absent."""
        pairs = [module for module in self.modules() if isinstance(module, ResidualBlock | TransitionModel)]
        readers: dict[nn.Module, list[Any]] = {pair.conv0: [pair.conv1] for pair in pairs}
        if isinstance(self.encoder, PlainEncoder):
            readers |= {conv: [following] for conv, following in pairwise(self.encoder)}
            readers[self.encoder[-1]] = [self.projection] + ([self.transition.conv0] if self.spr else [])
        readers[self.projection] = [self.advantage, self.value] + ([self.predictor] if self.spr else [])
        return readers


# ---- Replay ----


class Batch(NamedTuple):
    states: Tensor  # (K + 2, B, 4, 84, 84) uint8: s_t, then s_t+1 to s_t+K for SPR, then s_t+n to bootstrap from
    actions: Tensor  # (K + 1, B): a_t to a_t+K
    returns: Tensor  # (B,): the discounted sum of n rewards
    discounts: Tensor  # (B,): gamma^n, or 0 if the life ended within those n steps
    spr_mask: Tensor  # (K, B): whether s_t+k is still in the same life
    weights: Tensor  # (B,): importance weights
    slots: Tensor  # (B,): where the transitions are stored


class ReplayBuffer:
    """A ring of single frames. Stacks, returns and SPR windows are put together when a batch is drawn."""

    def __init__(self, capacity: int, max_n: int, spr_steps: int, device: str) -> None:
        self.capacity, self.spr_steps, self.device = capacity, spr_steps, device
        self.horizon = max(max_n, spr_steps)  # how many slots ahead a sample may look
        self.frames = torch.zeros(capacity, SIZE, SIZE, dtype=torch.uint8, device=device)
        self.actions = torch.zeros(capacity, dtype=torch.long, device=device)
        self.rewards = torch.zeros(capacity, device=device)
        self.terminals = torch.zeros(capacity, dtype=torch.bool, device=device)
        self.ages = torch.zeros(capacity, dtype=torch.long, device=device)  # steps since this life began
        self.priorities = torch.zeros(capacity, dtype=torch.float64, device=device)  # 0 is never drawn
        self.max_priority = torch.ones((), dtype=torch.float64, device=device)
        self.count, self.age = 0, 0

    def add(self, frame: np.ndarray, action: int, reward: float, terminal: bool) -> None:
        """Store the newest frame of a state, the action taken there, and what came of it."""
        slot = self.count % self.capacity
        self.frames[slot].copy_(torch.from_numpy(frame), non_blocking=True)
        self.actions[slot].fill_(action)
        self.rewards[slot].fill_(reward)
        self.terminals[slot].fill_(terminal)
        self.ages[slot].fill_(self.age)
        for later in range(STACK):  # these slots' stacks held the frame just overwritten
            self.priorities[(slot + later) % self.capacity].zero_()
        if self.count >= self.horizon:  # this slot's window has just become complete; a last frame is never drawn
            ready = slot - self.horizon
            self.priorities[ready] = self.max_priority * (self.actions[ready] >= 0)
        self.count += 1
        self.age = 0 if terminal else self.age + 1

    def add_last_frame(self, frame: np.ndarray) -> None:
        """A time limit is no terminal: keep the frame that it cut off, to bootstrap from. Its action is -1."""
        self.add(frame, action=-1, reward=0.0, terminal=False)
        self.age = 0

    def sample(self, size: int, n: Tensor, gamma: Tensor, correction: Tensor) -> Batch:
        """Windows have a fixed length and are masked, so no shape depends on n or on where a life ends."""
        # One draw from each of `size` equal parts of (0, total]: every draw lands on a positive priority.
        cumulative = self.priorities.cumsum(0)
        parts = torch.arange(1, size + 1, dtype=torch.float64, device=self.device)
        draws = (parts - torch.rand_like(parts)) / size * cumulative[-1]
        slots = torch.searchsorted(cumulative, draws).clamp(max=self.capacity - 1)  # in range even after a NaN
        priorities = self.priorities[slots]
        weights = ((priorities.min() / priorities) ** correction).float()

        k = torch.arange(self.horizon + 1, device=self.device)[:, None]  # steps ahead
        window = (slots + k) % self.capacity  # (horizon + 1, B)
        same_life = self.ages[window] == self.ages[slots] + k  # k slots on is k steps older, or in another life
        summed = same_life & (k < n)
        returns = (summed * gamma**k * self.rewards[window]).sum(0)
        ended = (summed & self.terminals[window]).any(0)
        steps = (same_life & (k <= n)).sum(0) - 1  # n, unless the life ends or the time limit comes first
        discounts = ~ended * gamma**steps

        near = slice(self.spr_steps + 1)
        window = torch.where(same_life, window, slots)[near]  # what SPR will mask is filled with s_t
        states = channels_last(self.stacks(torch.cat([window, (slots + steps)[None]])))
        return Batch(states, self.actions[window], returns, discounts, same_life[near][1:], weights, slots)

    def stacks(self, slots: Tensor) -> Tensor:
        """(...) -> (..., 4, 84, 84), with zeros for frames from before the life began."""
        back = torch.arange(STACK - 1, -1, -1, device=self.device)
        alive = back <= self.ages[slots % self.capacity][..., None]
        return self.frames[(slots[..., None] - back) % self.capacity] * alive[..., None, None]

    def set_priorities(self, slots: Tensor, priorities: Tensor) -> None:
        priorities = priorities.double()  # a slot drawn twice keeps the larger
        self.priorities.scatter_reduce_(0, slots, priorities, "amax", include_self=False)
        self.max_priority.clamp_(min=priorities.max())

    def state_dict(self) -> dict[str, Any]:
        names = ("frames", "actions", "rewards", "terminals", "ages", "priorities")
        slots = {name: first_rows(getattr(self, name), self.count) for name in names}
        return {"count": self.count, "age": self.age, "max_priority": self.max_priority, "slots": slots}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.count, self.age = saved["count"], saved["age"]
        self.max_priority.copy_(saved["max_priority"])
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


def bellman_target(next_logits: Tensor, returns: Tensor, discounts: Tensor, support: Tensor) -> Tensor:
    """The distribution of return + discount * Z, given Z's logits (B, atoms). With one atom, just its value."""
    if len(support) == 1:
        return returns[:, None] + discounts[:, None] * next_logits
    moved = (returns[:, None] + discounts[:, None] * support).clamp(support[0], support[-1])
    # Each moved atom shares its mass between the atoms on either side (Bellemare et al., 2017, Eq. 7).
    position = (moved - support[0]) / (support[-1] - support[0]) * (len(support) - 1)
    below = position.long().clamp(max=len(support) - 2)
    mass, upward = next_logits.softmax(1), position - below
    return torch.zeros_like(mass).scatter_add(1, below, mass * (1 - upward)).scatter_add(1, below + 1, mass * upward)


def q_loss(logits: Tensor, target: Tensor) -> Tensor:
    """Per sample: cross-entropy between distributions, or the Huber loss between scalars."""
    if logits.shape[1] == 1:
        return F.huber_loss(logits, target, reduction="none")[:, 0]
    return -(target * logits.log_softmax(1)).sum(1)


def spr_loss(predictions: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
    """Per sample: the squared distance between (K, B, size) vectors scaled to length 1, averaged over K."""
    difference = F.normalize(predictions.float(), dim=2) - F.normalize(targets.float(), dim=2)
    return (difference.square().sum(2) * mask).mean(0)


def compute_losses(online: QNetwork, target: QNetwork, batch: Batch, args: Args) -> tuple[Tensor, Tensor, Tensor]:
    """The loss to minimize, and each sample's Q loss and SPR loss."""
    size = len(batch.returns)
    each = torch.arange(size, device=batch.returns.device)
    images = augment(batch.states.flatten(0, 1), args.max_shift, args.intensity_noise)
    states = as_input(images, args.precision).unflatten(0, (-1, size))
    current, later, bootstrap = states[0], states[1:], states[-1]

    with torch.no_grad():
        later_latents = target.encode(later.flatten(0, 1), {}).unflatten(0, (-1, size))  # one pass serves both losses
        future_latents, bootstrap_latent = later_latents[:-1], later_latents[-1]
        best = online(bootstrap).argmax(1)  # double Q-learning: one network chooses, the other evaluates
        next_logits = target.logits(bootstrap_latent)[each, best]
        target_distribution = bellman_target(next_logits, batch.returns, batch.discounts, target.support)

    latent = online.encode(current, {})
    q_losses = q_loss(online.logits(latent)[each, batch.actions[0]], target_distribution)

    spr_losses = torch.zeros_like(q_losses)
    if online.spr:  # imagine the next K latents, and match the momentum network's view of the real ones
        imagined = []
        for action in batch.actions[:-1]:
            latent = online.transition(latent, action, {})
            imagined.append(latent.flatten(1))
        predictions = online.predictor(online.projection(torch.stack(imagined), noise=False))
        spr_losses = spr_loss(predictions, target.projection(future_latents.flatten(2), noise=False), batch.spr_mask)

    loss = (batch.weights * (q_losses + args.spr_weight * spr_losses)).mean()
    return loss, q_losses.detach(), spr_losses.detach()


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


def anneal(updates_since_reset: int, args: Args) -> tuple[int, float]:
    """n and gamma. A fresh network learns fastest from long, heavily discounted returns, but ends better without."""
    done = min(updates_since_reset / args.anneal_updates, 1.0) if args.anneal_updates else 1.0
    n = args.n_step_start ** (1 - done) * args.n_step**done
    return round(n), 1 - (1 - args.gamma_start) ** (1 - done) * (1 - args.gamma) ** done


def epsilon(step: int, args: Args) -> float:
    """The probability of a random action: 1 during a random start, then a straight line down to `end_e`."""
    last_random_step = args.learning_starts if args.random_start else -1
    left = 1 - (step - last_random_step) / max(args.exploration_steps, 1)
    return args.end_e + (1 - args.end_e) * min(max(left, 0.0), 1.0)


def updates_due(step: int, args: Args) -> int:
    learning = step - args.learning_starts
    return int((learning + 1) * args.updates_per_step) - int(learning * args.updates_per_step) if learning >= 0 else 0


def is_due(step: int, interval: int) -> bool:
    return interval > 0 and step > 0 and step % interval == 0


def reset_due(step: int, args: Args) -> bool:
    recovered = step + args.recovery_intervals * args.reset_interval
    return is_due(step, args.reset_interval) and recovered <= args.total_timesteps


# ---- Agent ----


def make_optimizer(groups: list[dict[str, Any]], lr: float, eps: float, capturable: bool) -> torch.optim.Optimizer:
    """AdamW with its state made now, not at the first step, so that DNR, resets and resuming can edit it in place."""
    optimizer = torch.optim.AdamW(groups, lr, eps=eps, weight_decay=0.0, fused=True, capturable=capturable)
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": parameter.new_zeros(()), **moments}
    return optimizer


class Agent:
    def __init__(self, args: Args, n_actions: int) -> None:
        self.args, self.n_actions = args, n_actions
        self.online = QNetwork(args, n_actions)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.policy = self.target if args.spu else self.online  # SPU, Eq. 10
        self.readers = self.online.readers()
        self.parameters: list[Tensor] = list(self.online.parameters())
        weights = {"params": [p for p in self.parameters if p.dim() > 1], "weight_decay": args.weight_decay}
        biases = {"params": [p for p in self.parameters if p.dim() == 1]}
        graphs = args.cuda_graphs and args.device == "cuda"
        self.optimizer = make_optimizer([weights, biases], args.learning_rate, args.adam_eps, graphs)
        self.updates, self.updates_since_reset = 0, 0
        self.losses: dict[str, Tensor] = {}  # of the latest update

        # Each fast_ function computes the same as the one that it wraps. See "Speed", below the training loop.
        self.fast_sample = compiled(ReplayBuffer.sample, args.compile)
        self.fast_dormant = compiled(self.dormant, args.compile)
        self.fast_losses = compiled(compute_losses, args.compile)
        self.fast_greedy = captured(compiled(self.greedy, args.compile), graphs)
        self.fast_learn = captured(self.learn, graphs)

    def greedy(self, states: Tensor) -> Tensor:
        return self.policy(as_input(states, self.args.precision)).argmax(1)

    @torch.no_grad()
    def act(self, states: np.ndarray, epsilon: float) -> list[int]:
        """An epsilon-greedy action for each of (N, 4, 84, 84) states."""
        actions, explore = torch.randint(self.n_actions, (len(states),)), torch.rand(len(states)) < epsilon
        if epsilon < 1:
            greedy = self.fast_greedy if len(states) == 1 else self.greedy  # evaluation's batch keeps changing size
            actions = actions.where(explore, greedy(torch.from_numpy(states).to(self.args.device)).cpu())
        return actions.tolist()

    def schedule(self, step: int) -> Tensor:
        """n, gamma and the importance exponent. As a tensor, they can change without recompiling anything."""
        start = self.args.priority_correction
        correction = start + (1 - start) * step / self.args.total_timesteps
        values = [*anneal(self.updates_since_reset, self.args), correction]
        return torch.tensor(values).to(self.args.device, non_blocking=True)

    def update(self, replay: ReplayBuffer, step: int) -> None:
        move_target = (self.updates + 1) % self.args.target_network_frequency == 0
        self.losses = self.fast_learn(replay, self.schedule(step), move_target)
        self.updates += 1
        self.updates_since_reset += 1

    def learn(self, replay: ReplayBuffer, schedule: Tensor, move_target: bool) -> dict[str, Tensor]:
        """One update: sample, reactivate, take a gradient step, and move the momentum network."""
        args = self.args
        n, gamma, correction = schedule
        batch = self.fast_sample(replay, args.batch_size, n, gamma, correction)

        if args.dnr:
            for layer, dormant in self.fast_dormant(batch.states[0], batch.actions[0]).items():
                reactivate(dormant, layer, self.readers[layer], self.optimizer, args.dnr_beta)

        loss, q_losses, spr_losses = self.fast_losses(self.online, self.target, batch, args)
        self.optimizer.zero_grad()
        loss.backward()
        grad_norm = nn.utils.clip_grad_norm_(self.parameters, args.max_grad_norm or math.inf)
        self.optimizer.step()

        if move_target:
            momentum_update(list(self.target.parameters()), self.parameters, args.tau)
        if args.priority_exponent:
            replay.set_priorities(batch.slots, (q_losses + 1e-10) ** args.priority_exponent)
        return {"loss": loss.detach(), "q_loss": q_losses.mean(), "spr_loss": spr_losses.mean(), "grad_norm": grad_norm}

    @torch.no_grad()
    def dormant(self, states: Tensor, actions: Tensor) -> dict[nn.Module, Tensor]:
        """Eq. 9: which neurons are dormant on these states, in each layer that DNR treats."""
        everywhere = self.args.dnr_layers == "all"
        seen = self.online.activations(as_input(states, self.args.precision), actions, everywhere)
        return {layer: dormancy_scores(output) <= self.args.dormant_threshold for layer, output in seen.items()}

    @torch.no_grad()
    def reset(self) -> None:
        """Shrink and perturb the convolutions, and redraw the rest. Each network gets its own draw."""
        for network in (self.online, self.target):
            fresh = QNetwork(self.args, self.n_actions).state_dict()
            for name, parameter in network.named_parameters():
                keep = self.args.reset_keep if name.startswith(("encoder.", "transition.")) else 0.0
                parameter.lerp_(fresh[name], 1 - keep)
                for key, value in self.optimizer.state.get(parameter, {}).items():
                    if key == "step" or not keep:  # Adam starts over, but keeps the moments of weights that stay
                        value.zero_()
        self.updates_since_reset = 0

    @torch.no_grad()
    def plasticity(self, replay: ReplayBuffer, step: int) -> dict[str, float]:
        """Dormant ratios and effective rank, on a batch that DNR has not just treated."""
        with own_random_numbers(step, self.args.device):
            batch = replay.sample(self.args.batch_size, *self.schedule(step))
        pixels = as_input(batch.states[0], self.args.precision)
        seen = self.online.activations(pixels, batch.actions[0], everywhere=True)
        ratios = dormant_ratios(self.online, seen, self.args.dormant_threshold)
        rank = effective_rank(seen[self.online.projection]).item()
        return {"dormant_ratio": ratios["dormant_ratio/projection"], "effective_rank": rank, **ratios}

    def networks(self) -> dict[str, dict[str, Tensor]]:
        return {"online": self.online.state_dict(), "target": self.target.state_dict()}

    def state_dict(self) -> dict[str, Any]:
        adam = {name: self.optimizer.state[parameter] for name, parameter in self.online.named_parameters()}
        counts = {"updates": self.updates, "updates_since_reset": self.updates_since_reset}
        return {"tensors": {**self.networks(), "adam": adam}, "losses": self.losses, **counts}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        copy_into(self.state_dict()["tensors"], saved["tensors"])
        self.updates, self.updates_since_reset = saved["updates"], saved["updates_since_reset"]
        self.losses = saved["losses"]


# ---- Training ----

MakeEnv = Callable[[Args], gym.Env]


def train(args: Args, make_env: MakeEnv = Atari) -> dict[str, Any]:
    """Train, or resume training, and return the contents of result.json."""
    args = resolve(args)
    with Run(args) as run:
        if run.finished:
            return run.saved
        prepare_machine(args)
        torch.manual_seed(args.seed)
        env: Any = make_env(args)
        player = Player(env, seed=(args.seed, 0))  # evaluation plays the episodes of (seed, 1)
        agent = Agent(args, int(env.action_space.n))
        replay = ReplayBuffer(*replay_shape(args), args.device)
        run.resume(agent=agent, replay=replay, player=player)

        for step in run.steps():
            if is_due(step, args.eval_interval):
                run.log_evaluation(evaluate(agent, make_env, run.stop_if_asked), frames=4 * step)
            if reset_due(step, args):
                agent.reset()

            state = player.state
            [action] = agent.act(state[None], epsilon(step, args))
            for _ in range(updates_due(step, args)):  # a GPU works through these while the emulator steps
                agent.update(replay, step)
            reward, terminal = player.step(action)
            replay.add(state[-1], action, reward, terminal)
            check_finite(agent.losses)

            if player.over:
                if not terminal:
                    replay.add_last_frame(player.state[-1])
                run.log("charts", {"episodic_return": player.score, "episodic_length": len(player.actions)})
                player.start(player.episode + 1)
            if is_due(step + 1, args.log_interval) and step >= args.learning_starts:
                run.log("charts", {"SPS": run.speed(), "epsilon": epsilon(step, args)})
                run.log("losses", agent.losses)
                run.log("plasticity", agent.plasticity(replay, step))

        scores = evaluate(agent, make_env, run.stop_if_asked, video="video.gif")
        return run.finish(agent.networks(), scores, frames=4 * args.total_timesteps)


def replay_shape(args: Args) -> tuple[int, int, int]:
    """The buffer's capacity, the longest return and the number of SPR steps."""
    max_n = max(args.n_step, anneal(0, args)[0])
    return min(args.buffer_size, args.total_timesteps), max_n, args.spr_steps if args.spr_weight else 0


def evaluate(agent: Agent, make_env: MakeEnv, each_step: Callable[[], None], video: str | None = None) -> list[float]:
    """The raw scores of whole games, played side by side so that the network sees one batch a step."""
    args = agent.args
    players = [Player(make_env(args), seed=(args.seed, 1), episode=i) for i in range(args.eval_episodes)]
    with own_random_numbers(args.seed, args.device), tqdm(desc="evaluating", total=len(players), leave=False) as bar:
        while playing := [player for player in players if not player.over]:
            each_step()
            bar.update(len(players) - len(playing) - bar.n)
            actions = agent.act(np.stack([player.state for player in playing]), args.eval_epsilon)
            for player, action in zip(playing, actions, strict=True):
                player.step(action)
    if video and args.capture_video:
        save_video(Path(str(args.run_dir), video), players[0], fps=15)
    return [player.score for player in players]


# ---- Plumbing. The algorithm ends here. ----

SUITE = "atari"
POSITIVE = """total_timesteps max_episode_steps n_step_start n_step impala_channels hidden_size n_atoms v_max batch_size
    updates_per_step learning_rate adam_eps tau target_network_frequency spr_steps buffer_size log_interval"""
FRACTIONS = "dnr_beta reset_keep gamma_start gamma tau priority_exponent priority_correction end_e eval_epsilon"


def resolve(args: Args) -> Args:
    """Refuse bad settings, and fill in those left open."""
    check_ranges(args)
    roms = [spec.kwargs["game"] for spec in gym.registry.values() if spec.namespace == "ALE"]
    games = {spelling(rom): rom for rom in roms}
    if spelling(args.env_id) not in games:
        hint = suggest(args.env_id, games) or "For a DMControl task, use fnc_dmc.py."
        raise Refused(f"unknown game {args.env_id!r}. {hint}")
    if re.search(r"-v\d$", args.env_id) and not args.env_id.endswith("NoFrameskip-v4"):
        print(f"{args.env_id} only picks the game: the protocol is Atari 100K's, and --sticky-actions is its own flag.")
    capacity, max_n, spr_steps = replay_shape(args)
    args = fill_in(replace(args, env_id=games[spelling(args.env_id)]))
    check_replay(args, window=max(max_n, spr_steps) + 1, n_bytes=capacity * SIZE * SIZE)
    return args


def spelling(env_id: str) -> str:
    return re.sub(r"^ale/|(noframeskip|deterministic)?(-v\d)?$|[\s_.'*-]", "", env_id.strip().lower())


def describe(args: Args) -> str:
    slow = args.device == "cpu" and args.encoder == "impala"
    return "At full size a CPU needs days. --preset fnc-small takes hours, and --preset der minutes." if slow else ""


def versions() -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in ("torch", "numpy", "gymnasium", "ale-py")}


def play(args: Args, networks: dict[str, Any]) -> list[float]:
    """--eval-only"""
    env: Any = Atari(args)
    agent = Agent(args, int(env.action_space.n))
    copy_into(agent.networks(), networks)
    return evaluate(agent, Atari, lambda: None, video="video-eval-only.gif")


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
