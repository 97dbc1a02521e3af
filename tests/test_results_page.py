"""docs/results.md says what the kept runs say."""

import json
import shutil

import pytest

from benchmark import results_page
from benchmark.report.runs import InputError


def test_the_page_is_up_to_date():
    assert results_page.rebuilt_page() == results_page.PAGE.read_text(encoding="utf-8")


def test_a_run_that_is_added_reaches_the_page_without_its_machine_s_path(tmp_path, monkeypatch):
    sweep = shutil.copytree(results_page.KEPT / "cpu-dmc", tmp_path / "cpu-dmc")
    path = sweep / "cartpole-swingup__fnc__1/result.json"
    result = json.loads(path.read_text()) | {"score": 4321.0, "eval_returns": [4321.0]}
    result["args"]["run_dir"] = str(path.parent)
    path.write_text(json.dumps(result))
    monkeypatch.setattr(results_page, "KEPT", tmp_path / "kept")
    results_page.keep(sweep)
    assert "| cartpole-swingup | 4321.0" in results_page.rebuilt_page()
    assert str(tmp_path) not in (tmp_path / "kept" / path.relative_to(tmp_path)).read_text()
    with pytest.raises(InputError, match="cpu-der"):
        results_page.keep(sweep.rename(tmp_path / "other"))
