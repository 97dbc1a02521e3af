"""Each preset against its source, and a brief real run of each."""

import json
import re
from dataclasses import asdict

import pytest
import torch

import fnc_atari
import fnc_dmc
from helpers import logged, run_main, small_args

# FNC is Table 5 of Yang et al.; Rainbow and DER are Table 2 of van Hasselt et al.; the rest are the configurations
# released with those methods. Rainbow's and DER's end_e is that of Dopamine's DER configuration.
ATARI = """
setting                   rainbow   der    drq-eps spr    sr-spr bbf    fnc    fnc-small
total_timesteps           50000000  100000 100000  100000 100000 100000 100000 100000
encoder                   nature    small  nature  nature nature impala impala nature
hidden_size               512       256    512     512    512    2048   2048   512
n_atoms                   51        51     1       51     51     51     51     51
noisy_std                 0.1       0.1    0       0.5    0      0      0      0
learning_starts           20000     1600   1600    2000   2000   2000   2000   2000
updates_per_step          0.25      1      1       2      8      2      2      2
learning_rate             6.25e-5   1e-4   1e-4    1e-4   1e-4   1e-4   1e-4   1e-4
weight_decay              0         0      0       0      0      0.1    0.1    0.1
n_step                    3         20     10      10     10     3      3      3
gamma                     0.99      0.99   0.99    0.99   0.99   0.997  0.997  0.997
anneal_updates            0         0      0       0      0      10000  5000   5000
tau                       1         1      1       1      0.005  0.005  0.005  0.005
target_network_frequency  2000      2000   1       1      1      1      1      1
priority_exponent         0.5       0.5    0       0.5    0.5    0.5    0.5    0.5
random_start              0         0      1       1      1      1      1      1
end_e                     0.01      0.01   0.01    0      0      0      0      0
exploration_steps         0         0      5000    2001   2001   2001   2001   2001
max_shift                 0         0      4       4      4      4      4      4
intensity_noise           0         0      0.05    0.05   0.05   0.05   0.05   0.05
spr_weight                0         0      0       5      5      5      5      5
reset_interval            0         0      0       0      5000   20000  20000  20000
reset_keep                0.5       0.5    0.5     0.5    0.8    0.5    0.5    0.5
spu                       0         0      0       0      1      1      1      1
dnr                       0         0      0       0      0      0      1      1
"""
ATARI_COMMON = {"batch_size": 32, "adam_eps": 1.5e-4, "max_grad_norm": 10, "priority_correction": 0.4, "spr_steps": 5}
ATARI_COMMON |= {"buffer_size": 1_000_000, "eval_episodes": 100, "eval_epsilon": 0.001, "max_episode_steps": 27_000}
ATARI_COMMON |= {"dnr_beta": 0.5, "dormant_threshold": 0, "impala_channels": (64, 128, 128), "sticky_actions": False}
TABLE_4 = {"buffer_size": 100_000, "learning_starts": 1000, "gamma": 0.99, "batch_size": 512, "learning_rate": 3e-4}
TABLE_4 |= {"adam_eps": 1.5e-4, "updates_per_step": 2, "tau": 0.005, "alpha": 0.1, "max_shift": 4, "dnr_beta": 0.8}
TABLE_4 |= {"intensity_noise": 0.05, "dormant_threshold": 0, "spr_weight": 0, "total_timesteps": 100_000}


def test_atari_presets():
    header, *rows = (line.split() for line in ATARI.strip().splitlines())
    assert header[1:] == list(fnc_atari.PRESETS)
    for column, name in enumerate(header[1:], start=1):
        expected = ATARI_COMMON | {row[0]: row[column] if row[0] == "encoder" else float(row[column]) for row in rows}
        assert {key: getattr(fnc_atari.PRESETS[name], key) for key in expected} == expected, name
    assert fnc_atari.PRESETS["fnc"] == fnc_atari.Args()


@pytest.mark.parametrize("preset", fnc_atari.PRESETS)
def test_only_rainbow_and_der_do_not_start_at_random(preset):
    args = fnc_atari.PRESETS[preset]
    until_learning = {fnc_atari.epsilon(step, args) for step in range(args.learning_starts + 1)}
    assert until_learning == {0.01 if preset in ("rainbow", "der") else 1}
    assert fnc_atari.epsilon(args.learning_starts + args.exploration_steps + 1, args) == pytest.approx(args.end_e)


def test_with_no_random_start_epsilon_falls_from_the_first_step():
    args = fnc_atari.Args(random_start=False, learning_starts=2, exploration_steps=4, end_e=0.2)
    assert [fnc_atari.epsilon(step, args) for step in range(6)] == pytest.approx([0.8, 0.6, 0.4, 0.2, 0.2, 0.2])


@pytest.mark.parametrize("preset", ["rainbow", "der"])
def test_a_network_that_only_ever_fires_still_finds_a_reward_in_breakout(preset):
    args = small_args(fnc_atari, preset, env_id="breakout")
    agent, player = fnc_atari.Agent(args, 4), fnc_atari.Player(fnc_atari.Atari(args), seed=(1, 0))
    agent.fast_greedy = lambda states: torch.tensor([1])  # the ball then misses the paddle in every game
    for step in range(20_000):
        player.step(*agent.act(player.state[None], fnc_atari.epsilon(step, args)))
        if player.score:
            break
        if player.over:
            player.start(player.episode + 1)
    assert player.score


def test_dmc_presets():
    switches = {"drq": (0, False, False), "drq-resets": (20_000, False, False), "fnc": (20_000, True, True)}
    assert {name: (args.reset_interval, args.dnr, args.spu) for name, args in fnc_dmc.PRESETS.items()} == switches
    assert all(TABLE_4.items() <= asdict(args).items() for args in fnc_dmc.PRESETS.values())
    assert fnc_dmc.PRESETS["fnc"] == fnc_dmc.Args()


@pytest.mark.parametrize(
    ("script", "preset", "steps"),
    [
        (fnc_atari, "fnc", range(20_000, 80_001, 20_000)),
        (fnc_atari, "bbf", range(20_000, 60_001, 20_000)),
        (fnc_atari, "sr-spr", range(5_000, 95_001, 5_000)),
        (fnc_atari, "der", []),
        (fnc_dmc, "fnc", range(20_000, 80_001, 20_000)),
        (fnc_dmc, "drq", []),
    ],
)
def test_when_resets_come(script, preset, steps):
    assert [step for step in range(100_001) if script.reset_due(step, script.PRESETS[preset])] == list(steps)
    assert not script.reset_due(20_000, script.Args(total_timesteps=39_999))


@pytest.mark.parametrize(
    ("preset", "kernels", "features"),
    [("der", [(32, 4, 5, 5), (64, 32, 5, 5)], 576), ("rainbow", [(32, 4, 8, 8), (64, 32, 4, 4), (64, 64, 3, 3)], 3136)],
)
def test_small_encoders_and_no_cost_for_parts_that_are_off(preset, kernels, features):
    args = fnc_atari.resolve(fnc_atari.PRESETS[preset] if preset == "der" else fnc_atari.PRESETS["drq-eps"])
    network = fnc_atari.QNetwork(args, 4)
    assert [tuple(conv.weight.shape) for conv in network.encoder] == kernels
    assert network.projection.in_features == features
    assert [name for name, _ in network.named_children()] == ["encoder", "projection", "advantage", "value"]
    assert any("sigma" in name for name in network.state_dict()) == (preset == "der")
    assert fnc_atari.replay_shape(args)[2] == 0


def test_help_shows_the_preset_s_values_and_a_flag_overrides_them(capsys):
    assert run_main(fnc_atari, "--preset", "der", "--help") == 0
    text = " ".join(re.sub("[│╭╮╰╯─]", " ", capsys.readouterr().out).split())
    assert "final length of the return, in agent steps (default: 20)" in text
    args = fnc_atari.parse(["--n-step", "7", "--preset=der", "--dnr"])[0]
    assert (args.n_step, args.dnr, args.hidden_size, args.exp_name) == (7, True, 256, "der")


BRIEF = "--total-timesteps 32 --learning-starts 26 --batch-size 2 --log-interval 16 --eval-episodes 1 --no-compile"
SHORT = {fnc_atari: "--max-episode-steps 20 --impala-channels 4 8 8 --env-id pong", fnc_dmc: "--action-repeat 250"}
MIXED = [
    "der --dnr --dnr-layers all --spu --reset-interval 14",
    "der --spr-weight 1 --anneal-updates 3 --n-step-start 25 --precision bf16",
    "drq-eps --spr-weight 1 --priority-exponent 0.5 --noisy-std 0.1 --encoder impala",
    "fnc-small --spr-weight 0 --dnr-layers all --dormant-threshold 5 --no-spu --n-atoms 2 --max-grad-norm 0",
]


@pytest.mark.parametrize(
    ("script", "flags"),
    [(fnc_atari, flags) for flags in [*fnc_atari.PRESETS, *MIXED]] + [(fnc_dmc, name) for name in fnc_dmc.PRESETS],
)
def test_a_brief_run(script, flags, tmp_path):
    assert run_main(script, *f"{BRIEF} {SHORT[script]} --preset {flags}".split(), "--run-dir", tmp_path) == 0
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["method"], result["agent_steps"], len(result["eval_returns"])) == (flags.split()[0], 32, 1)
    assert any(tag.startswith("losses/") for tag in logged(tmp_path))
    assert all(weight.isfinite().all() for weight in torch.load(tmp_path / "model.pt")["target"].values())
