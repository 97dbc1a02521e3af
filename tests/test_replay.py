"""Both buffers, against a plain list of episodes. Every pixel of the i-th frame stored is i."""

import random
from typing import NamedTuple

import numpy as np
import pytest
import torch

import fnc_atari
import fnc_dmc


class Step(NamedTuple):
    frame: int
    action: int | None  # None for the frame that a time limit cut off
    reward: float
    terminal: bool


def frame(script, number):
    return np.full((script.SIZE, script.SIZE), number, np.uint8)


def numbers(states):
    assert (states == states[..., :1, :1]).all()
    return states[..., 0, 0]


def sample(replay, size, n=1, gamma=0.9, correction=1.0):
    return replay.sample(size, torch.tensor(float(n)), torch.tensor(gamma), torch.tensor(correction))


def play(script, replay, steps, rng, p_end):
    """Fill the buffer, yielding the episodes so far after each step."""
    episodes, count = [[]], 0
    for _ in range(steps):
        count += 1
        ending = rng.choice(["terminal", "time limit"]) if rng.random() < p_end else None
        step = Step(count, rng.randrange(9), rng.uniform(-1, 1), ending == "terminal")
        episodes[-1].append(step)
        action = step.action if script is fnc_atari else [float(step.action)]
        replay.add(frame(script, count), action, step.reward, step.terminal)
        if ending == "time limit":
            count += 1
            episodes[-1].append(Step(count, None, 0.0, False))
            replay.add_last_frame(frame(script, count))
        if ending:
            episodes.append([])
        yield episodes, count


def drawable(script, episodes, count, capacity, horizon):
    """Transitions whose window has been played and whose stack has not been overwritten, by frame number."""
    return {
        step.frame: (episode, t)
        for episode in episodes
        for t, step in enumerate(episode)
        if step.action is not None and count - capacity + script.STACK <= step.frame <= count - horizon
    }


def stack(episode, t, depth, padding):
    return [episode[i].frame if i >= 0 else padding for i in range(t - depth + 1, t + 1)]


@pytest.mark.parametrize("seed", range(24))
def test_atari_buffer_equals_a_list(seed):
    rng = random.Random(seed)
    max_n, spr_steps = rng.randint(1, 7), rng.randint(0, 5)
    horizon = max(max_n, spr_steps)
    capacity = horizon + rng.choice([5, 6, 7, 13, 30])  # from the smallest that the script accepts
    replay = fnc_atari.ReplayBuffer(capacity, max_n, spr_steps, "cpu")
    for episodes, count in play(fnc_atari, replay, 70, rng, p_end=rng.choice([0, 0.1, 0.5])):
        if count <= horizon:
            continue
        n, expected = rng.randint(1, max_n), drawable(fnc_atari, episodes, count, capacity, horizon)
        batch = sample(replay, len(expected), n)  # equal priorities and one draw per equal part: each comes once
        states = numbers(batch.states)
        assert sorted(states[0, :, -1].tolist()) == sorted(expected)
        for b, number in enumerate(states[0, :, -1].tolist()):
            episode, t = expected[number]
            taken = [step for step in episode[t : t + n] if step.action is not None]
            assert batch.returns[b].item() == pytest.approx(
                sum(0.9**i * s.reward for i, s in enumerate(taken)), abs=1e-5
            )
            assert batch.discounts[b].item() == pytest.approx(0 if taken[-1].terminal else 0.9 ** len(taken))
            assert batch.actions[0, b] == episode[t].action
            assert states[0, b].tolist() == stack(episode, t, 4, padding=0)
            if not taken[-1].terminal:
                assert states[-1, b].tolist() == stack(episode, t + len(taken), 4, padding=0)
            for k in range(1, spr_steps + 1):
                assert batch.spr_mask[k - 1, b] == (t + k < len(episode))
                if t + k < len(episode):
                    assert states[k, b].tolist() == stack(episode, t + k, 4, padding=0)
                    assert batch.actions[k - 1, b] == episode[t + k - 1].action
            assert set(states[:, b].flatten().tolist()) <= {0, *(step.frame for step in episode)}


@pytest.mark.parametrize("seed", range(12))
def test_dmc_buffer_equals_a_list(seed):
    rng = random.Random(seed)
    horizon = rng.choice([1, 1, 2, 5])
    capacity = horizon + rng.choice([4, 5, 7, 13])
    replay = fnc_dmc.ReplayBuffer(capacity, horizon, 1, "cpu")
    for episodes, count in play(fnc_dmc, replay, 40, rng, p_end=rng.choice([0, 0.1, 0.5])):
        if count <= horizon:
            continue
        expected = drawable(fnc_dmc, episodes, count, capacity, horizon)
        assert replay.ready.sum() == len(expected)
        batch = replay.sample(24)
        states = numbers(batch.states)
        for b, number in enumerate(states[0, :, -1].tolist()):
            episode, t = expected[number]
            assert batch.rewards[b].item() == pytest.approx(episode[t].reward)
            assert batch.terminals[b] == episode[t].terminal
            assert batch.actions[0, b].item() == episode[t].action
            assert batch.spr_mask[:, b].tolist() == [t + k < len(episode) for k in range(1, horizon + 1)]
            assert batch.spr_mask[0, b] or batch.terminals[b]
            for k in range(min(horizon + 1, len(episode) - t)):
                assert states[k, b].tolist() == stack(episode, t + k, 3, padding=episode[0].frame)
                assert k == 0 or batch.actions[k - 1, b].item() == episode[t + k - 1].action
            assert set(states[:, b].flatten().tolist()) <= {step.frame for step in episode}


def counting_buffer(capacity, steps, max_n=1):
    replay = fnc_atari.ReplayBuffer(capacity, max_n, 0, "cpu")
    for t in range(1, steps + 1):
        replay.add(frame(fnc_atari, t), 0, float(t), False)
    return replay


@pytest.mark.parametrize("n", range(1, 21))
def test_return_discount_and_bootstrap_state_are_those_of_step_n(n):
    batch = sample(counting_buffer(64, 50, max_n=20), 30, n)
    t, later = numbers(batch.states)[:, :, -1].long()
    assert torch.equal(later, t + n)
    torch.testing.assert_close(batch.discounts, torch.full((30,), 0.9**n))
    torch.testing.assert_close(batch.returns, sum(0.9**i * (t + i) for i in range(n)))


def test_a_buffer_of_three_slots(monkeypatch):
    monkeypatch.setattr(fnc_atari, "STACK", 1)  # three slots cannot hold a stack of four
    replay = counting_buffer(3, 8)
    replay.set_priorities(torch.tensor([5 % 3, 6 % 3]), torch.tensor([1.0, 3.0]))
    assert sorted(numbers(sample(replay, 4).states)[:, :, 0].T.tolist()) == [[6, 7], [7, 8], [7, 8], [7, 8]]


@pytest.mark.parametrize("capacity", [7, 13, 37])
def test_draws_follow_priorities_and_weights_undo_them(capacity):
    replay = counting_buffer(capacity, 3 * capacity + 2)
    slots = replay.priorities.nonzero()[:, 0]
    replay.set_priorities(slots, torch.rand(len(slots)) + 0.1)
    batches = [sample(replay, 16, correction=0.5) for _ in range(500)]
    shares = torch.cat([batch.slots for batch in batches]).bincount(minlength=capacity) / 8000
    torch.testing.assert_close(shares.double(), replay.priorities / replay.priorities.sum(), atol=0.01, rtol=0)
    weights = replay.priorities[batches[0].slots] ** -0.5
    torch.testing.assert_close(batches[0].weights, (weights / weights.max()).float())


def test_a_new_transition_gets_the_largest_priority_so_far():
    replay = counting_buffer(20, 10)
    replay.set_priorities(torch.tensor([2, 2]), torch.tensor([7.0, 3.0]))
    replay.set_priorities(torch.tensor([2]), torch.tensor([0.5]))
    replay.add(frame(fnc_atari, 11), 0, 0.0, False)
    assert replay.priorities[[2, 8, 9, 10]].tolist() == [0.5, 1, 7, 0]


@pytest.mark.parametrize("draw", [0.0, 1 - 2**-53])
@pytest.mark.parametrize("side", [0, -1])
def test_extreme_draws_with_all_priority_beside_the_write_position(monkeypatch, draw, side):
    replay = counting_buffer(11, 23)  # slot 0 was written last, so may not be drawn
    valid = [t % 11 for t in range(15, 22)]
    replay.set_priorities(torch.tensor(valid), torch.full((7,), 1e-30))
    replay.set_priorities(torch.tensor([valid[side]]), torch.tensor([1e6]))
    monkeypatch.setattr(torch, "rand_like", lambda x: torch.full_like(x, draw))
    slots = sample(replay, 8).slots.tolist()
    assert set(slots) <= set(valid)
    assert slots.count(valid[side]) >= 7


def test_dmc_draws_are_uniform():
    replay = fnc_dmc.ReplayBuffer(13, 1, 1, "cpu")
    for t in range(30):
        replay.add(frame(fnc_dmc, t), [0.0], float(t), False)
    shares = torch.cat([replay.sample(100).rewards for _ in range(100)]).long().bincount() / 10_000
    torch.testing.assert_close(shares, torch.tensor([0.0] * 19 + [0.1] * 10), atol=0.015, rtol=0)


def test_each_frame_is_stored_once_and_no_slot_is_spare():
    for script, extra, gigabytes in ((fnc_atari, (), 0.71), (fnc_dmc, (6,), 0.42)):
        replay = script.ReplayBuffer(*script.replay_shape(script.Args()), *extra, "meta")
        assert sum(x.nbytes for x in vars(replay).values() if isinstance(x, torch.Tensor)) < gigabytes * 1e9
        assert script.replay_shape(script.Args(total_timesteps=500))[0] == 500
