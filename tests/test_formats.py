"""Runs saved by earlier releases still open. The first release of format N wrote formats/N.zip: never remake it."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import fnc_atari
import fnc_dmc
from benchmark.report.runs import read_result
from helpers import flatten, run_main


@pytest.fixture(params=[fnc_atari, fnc_dmc])
def script(request):
    return request.param


@pytest.fixture(params=range(1, fnc_atari.FORMAT + 1))
def stored(request, script, tmp_path):
    """A tiny run of 30 steps, twice: `finished`, and `unfinished` at step 25."""
    shutil.unpack_archive(Path(__file__).parent / f"formats/{request.param}.zip", tmp_path)
    return tmp_path / script.SUITE


def test_a_stored_checkpoint_is_restored_whole_and_trains_on(script, stored, monkeypatch):
    saved, steps, restored = torch.load(stored / "unfinished/checkpoint.pt"), script.Run.steps, {}

    def look_first(run):
        restored.update(flatten({name: part.state_dict() for name, part in run.parts.items()}))
        return steps(run)

    monkeypatch.setattr(script.Run, "steps", look_first)
    result = script.train(script.Args(**saved["args"] | {"run_dir": str(stored / "unfinished")}))
    expected = flatten({name: saved[name] for name in ("agent", "replay")})
    torch.testing.assert_close(restored, expected, rtol=0, atol=0)
    assert [point["agent_steps"] for point in result["curve"]] == [22, 30]
    assert [step for step, _ in result["training"]["plasticity/dormant_ratio"]] == [21, 24, 27, 30]


def test_a_stored_model_plays_and_a_stored_result_is_read(script, stored):
    assert run_main(script, "--eval-only", "--run-dir", stored / "finished", "--device", "cpu", "--no-compile") == 0
    result = json.loads((stored / "finished/result.json").read_text())
    assert script.train(script.Args(**result["args"] | {"run_dir": str(stored / "finished")})) == result
    run = read_result(stored / "finished/result.json")
    assert run.score == result["score"]
    assert run.args == script.settings(script.Args(**result["args"]))  # so it pools with today's runs


def test_a_der_run_that_predates_random_start_resumes_with_the_changelog_s_flags():
    saved = fnc_atari.settings(replace(fnc_atari.DER, end_e=0.0))
    del saved["random_start"]
    with pytest.raises(fnc_atari.Refused, match=r"--random-start True \(now False\), --end-e 0.0 "):
        fnc_atari.refuse_differences(saved, fnc_atari.DER, fnc_atari.RUNTIME)
    fnc_atari.refuse_differences(saved, replace(fnc_atari.DER, random_start=True, end_e=0.0), fnc_atari.RUNTIME)
