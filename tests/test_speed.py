"""The speed benchmark runs and counts the right things. No test depends on how fast anything is."""

import pytest

import fnc_atari
import fnc_dmc
from benchmark import speed


@pytest.mark.parametrize(("script", "gigaflop"), [(fnc_atari, 656), (fnc_dmc, 125)])
def test_an_update_does_the_arithmetic_that_the_algorithm_needs_and_no_more(script, gigaflop):
    args = script.resolve(script.Args())
    env = speed.environment(script, args)
    assert speed.flops_per_update(script, args, env) / 1e9 == pytest.approx(gigaflop, rel=0.01)
    env.close()


def test_a_row_comes_from_the_real_loop(capfd):
    speed.main(
        ["--presets", "der", "--precisions", "fp32", "--seconds", "0.01", "--", "--no-compile", "--env-id", "Pong"]
    )
    header, _, row = (line.strip("| ").split(" | ") for line in capfd.readouterr().out.splitlines())
    row = dict(zip(header, row, strict=True))
    assert (row["preset"], row["task"], row["precision"]) == ("der", "pong", "fp32")
    assert 0 < float(row["environment, ms"]) < float(row["step, ms"])


def test_an_unknown_preset_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        speed.main(["--presets", "dqn"])
    assert "no preset dqn" in capsys.readouterr().err
