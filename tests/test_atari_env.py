"""The Atari 100K protocol, on the real emulator."""

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch

import fnc_atari
from benchmark.published import ATARI_GAMES
from fnc_atari import Args, Atari, Player
from helpers import small_args

FIRE = 1


def random_play(player, steps, seed=0):
    rng, states = np.random.default_rng(seed), []
    while not player.over and len(states) < steps:
        player.step(int(rng.integers(player.env.action_space.n)))
        states.append(player.state)
    return np.stack(states)


def test_every_spelling_of_the_26_games():
    assert len(ATARI_GAMES) == 26
    for game in ATARI_GAMES:
        camel = game.title().replace("_", "")
        for env_id in (f"{camel}NoFrameskip-v4", f"ALE/{camel}-v5", camel, game, camel.lower()):
            assert fnc_atari.resolve(Args(env_id)).env_id == game
    for typed, game in {"Q*bert": "qbert", "Ms. Pac-Man": "ms_pacman", " Pong-v4 ": "pong"}.items():
        assert fnc_atari.resolve(Args(typed)).env_id == game


def test_every_single_player_game_loads_and_steps():
    roms = [
        rom
        for rom in ale_py.roms.get_all_rom_ids()
        if ale_py.ALEInterface.isSupportedROM(ale_py.roms.get_rom_path(rom))
    ]
    assert len(roms) > 100
    for rom in roms:
        assert random_play(Player(Atari(fnc_atari.resolve(Args(rom))), seed=(1, 0)), 2).shape == (2, 4, 84, 84)


def test_an_id_of_another_protocol_is_pointed_out(capsys):
    fnc_atari.resolve(Args("BreakoutNoFrameskip-v4"))
    assert not capsys.readouterr().out
    assert not fnc_atari.resolve(Args("ALE/Breakout-v5")).sticky_actions
    assert "only picks the game" in capsys.readouterr().out


def test_frames_and_rewards_equal_gymnasium_s_preprocessing():
    ours = Atari(Args("alien"))
    ours.reset(seed=3)
    theirs = gym.wrappers.AtariPreprocessing(gym.make("AlienNoFrameskip-v4"), noop_max=0)
    theirs.reset(seed=0)
    for _ in range(ours.ale.getEpisodeFrameNumber() // 4):
        theirs.step(0)
    assert ours.action_space == theirs.action_space
    total = 0
    for action in np.random.default_rng(0).integers(18, size=150):
        (frame, reward, *_), (expected_frame, expected_reward, *_) = ours.step(action), theirs.step(action)
        assert np.array_equal(frame, expected_frame)
        assert reward == expected_reward
        total += reward
    assert total > 0


def test_a_game_opens_with_0_to_29_no_op_agent_steps():
    env, openings = Atari(Args("breakout")), set()
    for seed in range(200):
        env.reset(seed=seed)
        openings.add(env.ale.getEpisodeFrameNumber())
    assert openings == set(range(0, 120, 4))


@pytest.mark.parametrize(
    ("game", "sticky", "varied"), [("breakout", False, False), ("breakout", True, True), ("pong", False, True)]
)
def test_the_no_ops_vary_pong_but_only_sticky_actions_vary_breakout(game, sticky, varied):
    env, videos = Atari(Args(game, sticky_actions=sticky)), set()
    for seed in range(8):
        env.reset(seed=seed)
        videos.add(b"".join(env.step(action)[0].tobytes() for action in np.random.default_rng(0).integers(4, size=50)))
    assert (len(videos) > 1) == varied


def test_a_lost_life_is_a_terminal_and_clears_the_stack_but_the_game_goes_on():
    player, lives = Player(Atari(Args("breakout")), seed=(1, 0)), []
    assert not player.state[:3].any()
    while not player.over:
        _, terminal = player.step(FIRE)
        if terminal:
            lives.append(player.env.ale.lives())
            assert not player.state[:3].any()
        assert player.state[2].any() != terminal
    assert lives == [4, 3, 2, 1, 0]


def test_rewards_are_clipped_for_learning_only():
    player = Player(Atari(Args("ms_pacman")), seed=(1, 0))
    rewards = [player.step(3)[0] for _ in range(120)]
    assert max(rewards) == 1
    assert player.score == 10 * sum(rewards)


def test_a_time_limit_is_no_terminal():
    player = Player(Atari(Args("breakout", max_episode_steps=9)), seed=(1, 0))
    assert [(player.step(0)[1], player.over) for _ in range(9)] == [(False, False)] * 8 + [(False, True)]


@pytest.mark.parametrize("game", ["qbert", "assault", "tennis"])  # the last two remember past games across a reset
@pytest.mark.parametrize("sticky", [False, True])
def test_a_game_depends_only_on_its_number_and_actions(game, sticky):
    args = Args(game, sticky_actions=sticky)
    used = Player(Atari(args), seed=(1, 0))
    for episode in (1, 2):
        random_play(used, 100)
        used.start(episode)
    random_play(used, 60)
    new = Player(Atari(args), seed=(1, 0))
    new.load_state_dict(used.state_dict())
    assert np.array_equal(random_play(new, 100, seed=1), random_play(used, 100, seed=1))
    assert new.score == used.score
    assert np.array_equal(new.env.ale.getRAM(), used.env.ale.getRAM())


@pytest.mark.parametrize(("sticky", "share"), [(False, 0), (True, 0.25)])
def test_sticky_actions_keep_the_last_move_on_a_quarter_of_frames(sticky, share):
    class Recorder:
        def act(self, move):
            moves.append(move)
            return 0

        def getScreenGrayscale(self):
            return np.zeros(1)

    env, moves = Atari(Args("pong", sticky_actions=sticky)), []
    env.reset(seed=0)
    env.ale = Recorder()
    for move in range(4000):
        env.hold(move)
    assert np.mean(np.array(moves[4::4]) != np.arange(1, 4000)) == pytest.approx(share, abs=0.02)


def test_evaluation_plays_whole_games_for_raw_scores_and_leaves_training_s_random_numbers():
    envs = []

    def make_env(args):
        envs.append(gym.wrappers.RecordEpisodeStatistics(Atari(args)))
        return envs[-1]

    agent = fnc_atari.Agent(small_args(fnc_atari, "der", eval_episodes=3, eval_epsilon=0.5), n_actions=6)
    before = torch.get_rng_state()
    scores = fnc_atari.evaluate(agent, make_env, lambda: None)
    assert torch.equal(torch.get_rng_state(), before)
    assert [list(env.return_queue) for env in envs] == [[score] for score in scores]
    assert len(scores) == 3
    assert max(scores) > 0
    assert all(score % 25 == 0 for score in scores)  # as all of Q*bert's unclipped rewards are
    assert all(env.unwrapped.ale.game_over() for env in envs)
    assert len({env.length_queue[0] for env in envs}) > 1
