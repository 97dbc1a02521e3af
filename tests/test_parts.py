"""The maths of single parts: targets, noise, augmentation, schedules."""

import math

import numpy as np
import pytest
import torch

import fnc_atari
import fnc_dmc
from helpers import agent_and_replay, differing, flatten, small_args, update

SUPPORT = torch.linspace(-10, 10, 51)


@pytest.mark.parametrize(
    ("reward", "expected"),
    [(0.0, {25: 1}), (0.4, {26: 1}), (0.1, {25: 0.75, 26: 0.25}), (10, {50: 1}), (99, {50: 1}), (-99, {0: 1})],
)
def test_a_terminal_s_target_on_between_and_beyond_the_atoms(reward, expected):
    target = fnc_atari.bellman_target(torch.randn(1, 51), torch.tensor([reward]).float(), torch.zeros(1), SUPPORT)
    assert target[0].tolist() == pytest.approx([expected.get(atom, 0) for atom in range(51)], abs=1e-5)


def test_targets_keep_their_mass_and_inside_the_support_their_mean():
    logits, returns, discounts = torch.randn(500, 51), 8 * torch.randn(500), torch.rand(500)
    returns[:100], discounts[:100] = SUPPORT[torch.randint(51, (100,))], 1  # every atom lands on an atom
    target = fnc_atari.bellman_target(logits, returns, discounts, SUPPORT)
    torch.testing.assert_close(target.sum(1), torch.ones(500))
    assert target.min() >= 0
    inside = returns.abs() + 10 * discounts < 10
    torch.testing.assert_close(
        (target @ SUPPORT)[inside], (returns + discounts * (logits.softmax(1) @ SUPPORT))[inside]
    )


def test_a_scalar_head_has_a_double_q_target_and_a_huber_loss():
    args = small_args(fnc_atari, "drq-eps", max_shift=0, intensity_noise=0.0)
    agent, replay = agent_and_replay(fnc_atari, args)
    agent.target.load_state_dict(fnc_atari.QNetwork(args, 3).state_dict())
    batch = replay.sample(32, *agent.schedule(0))
    batch = batch._replace(returns=torch.linspace(-3, 3, 32))
    state, later = batch.states / 255
    best = agent.online(later).argmax(1)
    assert (best != agent.target(later).argmax(1)).any()
    error = batch.returns + batch.discounts * agent.target(later)[range(32), best]
    error = (error - agent.online(state)[range(32), batch.actions[0]]).abs()
    assert error.min() < 1 < error.max()
    losses = fnc_atari.compute_losses(agent.online, agent.target, batch, args)[1]
    torch.testing.assert_close(losses, torch.where(error < 1, error**2 / 2, error - 0.5))


@torch.no_grad()
def test_noise_is_factorized_has_the_right_scale_and_is_new_on_each_call():
    layer = fnc_atari.Linear(16, 8, noisy_std=0.5)
    x = torch.cat([torch.zeros(1, 16), torch.eye(16)])
    noise = torch.stack([layer(x) - layer(x, noise=False) for _ in range(4000)])
    bias, weight = noise[:, 0], noise[:, 1:] - noise[:, :1]
    sigma, variance = 0.5 / 4, math.sqrt(2 / math.pi)  # of sign(z) sqrt|z|
    assert bias.std().item() == pytest.approx(sigma * variance**0.5, rel=0.02)
    assert weight.std().item() == pytest.approx(sigma * variance, rel=0.02)
    assert bias.mean(0).abs().max() < 0.01
    assert weight.mean(0).abs().max() < 0.01
    assert torch.linalg.matrix_rank(noise[0], atol=1e-5) == 1


def test_noise_scales_are_learnt():
    agent, replay = agent_and_replay(fnc_atari, small_args(fnc_atari, "der"))
    before = flatten(agent.online.state_dict())
    update(agent, replay)
    assert sum("sigma" in name for name in differing(before, agent.online.state_dict())) == 6


def test_the_target_is_copied_after_exactly_every_period():
    agent, replay = agent_and_replay(fnc_atari, small_args(fnc_atari, "der", target_network_frequency=3))
    copy = flatten(agent.online.state_dict())
    for updates in range(1, 8):
        update(agent, replay)
        if updates in (3, 6):
            copy = flatten(agent.online.state_dict())
        assert not differing(copy, agent.target.state_dict())


@pytest.mark.parametrize(("rate", "expected"), [(0.25, [0, 0, 0, 1] * 2), (1.5, [1, 2] * 4), (2, [2] * 8)])
def test_updates_per_step(rate, expected):
    args = fnc_atari.Args(learning_starts=5, updates_per_step=rate)
    assert [fnc_atari.updates_due(step, args) for step in range(13)] == [0] * 5 + expected


def test_priorities_are_each_sample_s_own_q_loss_and_gradients_are_clipped():
    agent, replay = agent_and_replay(fnc_atari, small_args(fnc_atari, dnr=False, max_grad_norm=0.1))
    with torch.random.fork_rng():
        batch = replay.sample(8, *agent.schedule(0))
        q_losses = fnc_atari.compute_losses(agent.online, agent.target, batch, agent.args)[1]
    update(agent, replay)
    assert len(batch.slots.unique()) == len(q_losses.unique()) == 8
    torch.testing.assert_close(replay.priorities[batch.slots].float(), q_losses.sqrt())
    assert agent.losses["grad_norm"] > 0.2
    assert torch.nn.utils.get_total_norm([p.grad for p in agent.parameters]).item() == pytest.approx(0.1, rel=1e-4)
    assert [agent.schedule(step)[2].item() for step in (0, 50_000, 100_000)] == pytest.approx([0.4, 0.7, 1])


def test_shifts_take_nine_offsets_each_way_and_repeat_the_edge():
    image = torch.randint(256, (2, 12, 14), dtype=torch.uint8)
    padded = np.pad(image.numpy(), ((0, 0), (4, 4), (4, 4)), mode="edge")
    crops = {padded[:, y : y + 12, x : x + 14].tobytes() for y in range(9) for x in range(9)}
    assert {shifted.numpy().tobytes() for shifted in fnc_atari.augment(image.expand(2000, -1, -1, -1), 4, 0)} == crops


def test_each_image_gets_one_clipped_brightness_factor():
    factors = fnc_atari.augment(torch.ones(4000, 2, 3, 3), 0, 0.05).flatten(1)
    assert (factors == factors[:, :1]).all()
    assert (factors.min().item(), factors.max().item()) == pytest.approx((0.9, 1.1))
    assert factors.std().item() == pytest.approx(0.05 * 0.9594, rel=0.04)  # a normal clipped at 2


@pytest.mark.parametrize("spu", [True, False])
def test_spu_decides_which_atari_network_acts(spu):
    agent = fnc_atari.Agent(small_args(fnc_atari, spu=spu), n_actions=3)
    with torch.no_grad():
        agent.online.advantage.bias.view(3, 51)[1, -1] = agent.target.advantage.bias.view(3, 51)[2, -1] = 100
    states = np.zeros((900, 4, 84, 84), np.uint8)
    greedy = 2 if spu else 1
    assert agent.act(states[:1], 0.0) == [greedy]
    agent.greedy = lambda states: torch.full((len(states),), greedy)
    assert np.mean(np.array(agent.act(states, 0.3)) != greedy) == pytest.approx(0.2, abs=0.04)


@pytest.mark.parametrize("spu", [True, False])
def test_spu_decides_which_critic_judges_the_actor(spu):
    agent, replay = agent_and_replay(fnc_dmc, small_args(fnc_dmc, spu=spu))
    with torch.no_grad():
        agent.target.q1.fc2.bias[0] = agent.target.q2.fc2.bias[0] = 100
    update(agent, replay)
    assert agent.losses["actor_loss"].item() == pytest.approx(-100 if spu else 0, abs=5)


@pytest.mark.parametrize("script", [fnc_atari, fnc_dmc])
def test_spr_trains_the_encoder_and_an_action_conditioned_model_on_unmasked_steps_only(script):
    args = small_args(script, spr_weight=2.0, max_shift=0, intensity_noise=0.0)
    agent, replay = agent_and_replay(script, args)
    batch = replay.sample(8, *(agent.schedule(0) if script is fnc_atari else ()))
    network = agent.online if script is fnc_atari else agent.critic

    def gradient(name, **changes):
        torch.manual_seed(0)
        changed = batch._replace(**changes)
        if script is fnc_atari:
            loss = script.compute_losses(network, agent.target, changed, args)[0]
        else:
            changed = changed._replace(states=changed.states / 255)
            loss = script.critic_losses(network, agent.target, agent.actor, changed, args)["critic_loss"]
        return torch.autograd.grad(loss, next(getattr(network, name).parameters()))[0]

    masked = torch.zeros_like(batch.spr_mask)
    other_actions = torch.cat([batch.actions[:1], batch.actions[1:] * 0])
    assert not gradient("transition", spr_mask=masked).any()
    assert not torch.allclose(gradient("encoder"), gradient("encoder", spr_mask=masked))
    assert not torch.allclose(gradient("transition"), gradient("transition", actions=other_actions))


def test_the_tile_encoder_equals_its_two_convolutions():
    encoder = fnc_atari.make_encoder(fnc_atari.DER).double()
    pixels, direction = torch.rand(3, 4, 84, 84).double(), torch.randn(3, 64, 3, 3).double()
    outcomes = []
    for forward in (fnc_atari.TileEncoder.forward, fnc_atari.PlainEncoder.forward):
        seen = {}
        latent = forward(encoder, pixels, seen)
        if forward is fnc_atari.PlainEncoder.forward:
            seen[encoder[0]] = seen[encoder[0]][:, :, :15, :15]  # the second convolution never reads the rest
        scores = [fnc_atari.dormancy_scores(output) for output in seen.values()]
        outcomes.append((latent, scores, torch.autograd.grad(latent, list(encoder.parameters()), direction)))
    torch.testing.assert_close(*outcomes)


@pytest.mark.parametrize("script", [fnc_atari, fnc_dmc])
def test_channels_last_moves_bytes_without_changing_them(script):
    stacks = torch.randint(256, (2, 5, script.STACK, 7, 9), dtype=torch.uint8)
    assert torch.equal(script.channels_last(stacks), stacks)
    assert script.channels_last(stacks)[0].is_contiguous(memory_format=torch.channels_last)
